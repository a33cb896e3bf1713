//! The digest of a value. Recorded calls are found by it, so it is part of the stored format.

use sha2::{Digest as _, Sha256};

use super::Json;
use crate::Digest;

/// Parts of a tag that help to rebuild a value but do not make it another value.
const INCIDENTAL: [&str; 3] = ["module", "of", "unset"];

pub(super) fn of(json: &Json) -> Digest {
    of_all(std::slice::from_ref(json))
}

fn of_all(values: &[Json]) -> Digest {
    let mut hasher = Sha256::new();
    values.iter().for_each(|value| feed(&mut hasher, value));
    Digest(hasher.finalize().into())
}

/// Each part opens with its type and length, so no two values feed the same bytes.
fn open(hasher: &mut Sha256, kind: u8, length: usize) {
    hasher.update([kind]);
    hasher.update((length as u64).to_be_bytes());
}

fn text(hasher: &mut Sha256, kind: u8, text: &str) {
    open(hasher, kind, text.len());
    hasher.update(text);
}

fn feed(hasher: &mut Sha256, json: &Json) {
    match json {
        Json::Null => open(hasher, b'n', 0),
        Json::Bool(truth) => open(hasher, if *truth { b't' } else { b'f' }, 0),
        Json::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) => {
                open(hasher, b'd', 8);
                hasher.update(float.to_be_bytes());
            }
            None => text(hasher, b'i', &number.to_string()),
        },
        Json::String(string) => text(hasher, b's', string),
        Json::Array(items) => {
            open(hasher, b'a', items.len());
            items.iter().for_each(|item| feed(hasher, item));
        }
        Json::Object(object) => {
            let tag = object.get("$").and_then(Json::as_str);
            let matters = |key: &str| tag.is_none() || !INCIDENTAL.contains(&key);
            let mut fields: Vec<_> = object.iter().filter(|(key, _)| matters(key)).collect();
            fields.sort_unstable_by_key(|(key, _)| *key);
            open(hasher, b'o', fields.len());
            for (key, value) in fields {
                text(hasher, b's', key);
                match (tag, key.as_str(), value) {
                    (Some("set" | "frozenset"), "v", Json::Array(items)) => unordered(hasher, items, 1),
                    (Some("map"), "v", Json::Array(flat)) => unordered(hasher, flat, 2),
                    _ => feed(hasher, value),
                }
            }
        }
    }
}

fn unordered(hasher: &mut Sha256, flat: &[Json], width: usize) {
    let mut members: Vec<_> = flat.chunks(width).map(of_all).collect();
    members.sort_unstable();
    open(hasher, b'u', members.len());
    members.iter().for_each(|member| hasher.update(member.0));
}
