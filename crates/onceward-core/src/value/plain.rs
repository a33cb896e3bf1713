//! Between tagged and plain JSON.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::Json;
use crate::Digest;

/// Whole numbers beyond this lose digits in JavaScript, so they travel as text.
const SAFE_INTEGER: u64 = (1 << 53) - 1;

pub(super) fn tag(json: Json) -> Json {
    match json {
        Json::Array(items) => items.into_iter().map(tag).collect(),
        Json::Object(fields) if fields.contains_key("$") => {
            let flat: Json = fields.into_iter().flat_map(|(key, value)| [key.into(), tag(value)]).collect();
            json!({"$": "map", "v": flat})
        }
        Json::Object(fields) => fields.into_iter().map(|(key, value)| (key, tag(value))).collect(),
        Json::Number(number) if number.as_i128().is_some_and(|n| n.unsigned_abs() > SAFE_INTEGER.into()) => {
            json!({"$": "int", "v": number.to_string()})
        }
        scalar => scalar,
    }
}

pub(super) fn untag(json: Json) -> Json {
    match json {
        Json::Array(items) => items.into_iter().map(untag).collect(),
        Json::Object(mut fields) => match fields.swap_remove("$") {
            Some(tag) => content(tag.as_str().unwrap_or_default(), fields.swap_remove("v").unwrap_or_default()),
            None => {
                // As in JavaScript's own JSON, and so that a schema sees an optional field as missing.
                let defined = fields.into_iter().filter(|(_, value)| value["$"] != "undefined");
                defined.map(|(key, value)| (key, untag(value))).collect()
            }
        },
        scalar => scalar,
    }
}

/// All tags but three read as their `v`, so a tag that this release has never met still has a plain view.
fn content(tag: &str, content: Json) -> Json {
    match (tag, content) {
        ("map", Json::Array(flat)) => {
            let mut flat = flat.into_iter().map(untag);
            std::iter::from_fn(|| flat.next().zip(flat.next())).map(|(key, value)| (key_text(key), value)).collect()
        }
        ("int", Json::String(digits)) => {
            digits.parse().ok().and_then(serde_json::Number::from_i128).map_or(Json::String(digits), Json::Number)
        }
        ("str", Json::String(encoded)) => String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap_or_default()).into(),
        (_, content) => untag(content),
    }
}

/// A key that is not a string reads as its JSON, or as the hash of that if it is long: keys within keys would otherwise
/// double their escapes at each level.
pub(super) fn key_text(key: Json) -> String {
    let Json::String(text) = key else {
        let json = key.to_string();
        return if json.len() <= 4096 { json } else { Digest::of(json.as_bytes()).to_string() };
    };
    text
}

pub(super) fn approximate(json: &mut Json) {
    let number = match (json.get("$").and_then(Json::as_str), json.get("v").and_then(Json::as_str)) {
        (Some("int"), Some(digits)) if digits.parse::<i64>().is_ok() || digits.parse::<u64>().is_ok() => return,
        (Some("int" | "float"), Some(text)) => text.parse::<f64>().ok(),
        _ => None,
    };
    match (number, json) {
        (Some(number), json) => *json = json!(if number.is_nan() { 0.0 } else { number.clamp(f64::MIN, f64::MAX) }),
        (None, Json::Array(items)) => items.iter_mut().for_each(approximate),
        (None, Json::Object(fields)) => fields.values_mut().for_each(approximate),
        (None, _) => {}
    }
}
