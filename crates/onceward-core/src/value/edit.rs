//! Changing a value through its plain view, and comparing plain views.

use serde_json::json;

use super::labels::Labels;
use super::plain::{tag, untag};
use super::{Json, Value, tag_of};
use crate::{Error, Limits, Result};

impl Value {
    /// The plain view for a person to edit. Each secret has a mask of its own, such as `***#1`, which stands for it
    /// wherever the edit puts that.
    pub fn editable(&self) -> Result<Json> {
        Ok(untag(Labels::put_on(self)?.0))
    }

    /// Applies a JSON Patch (RFC 6902) to the [`editable`](Self::editable) view. What the patch leaves alone keeps its
    /// tags, and so its type.
    pub fn patched(&self, patch: &Json, limits: &Limits) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::Invalid(format!("the patch cannot be applied: {why}"));
        let patch: json_patch::Patch = serde_json::from_value(patch.clone()).map_err(|why| invalid(&why))?;
        let (old, labels) = Labels::put_on(self)?;
        let mut plain = untag(old.clone());
        json_patch::patch(&mut plain, &patch).map_err(|why| invalid(&why))?;
        let new = labels.take_off(retag(old, plain, "").map_err(|why| invalid(&why))?).map_err(|why| invalid(&why))?;
        Self::parse(new.to_string(), limits)
    }

    /// This replacement for `old`, in which each array that stands where `old` had a history is a history too.
    pub fn with_histories_of(&self, old: &Self, limits: &Limits) -> Result<Self> {
        if !old.has_histories() {
            return Ok(self.clone());
        }
        let mut new = self.tree()?;
        keep_histories(&old.tree()?, &mut new);
        Self::parse(new.to_string(), limits)
    }

    /// For want of a schema, refuses a replacement that has another kind of thing where this value has one.
    pub fn check_same_shape(&self, new: &Self, what: &str) -> Result<()> {
        let (old, new) = (self.revealed()?, new.revealed()?);
        let clash = |old: Option<&Json>, new: Option<&Json>| {
            old.zip(new).is_some_and(|(old, new)| !old.is_null() && !new.is_null() && kind(old) != kind(new))
        };
        let Some(path) = find(Some(&old), Some(&new), &clash) else { return Ok(()) };
        let [was, is] = [&old, &new].map(|value| value.pointer(&path).map_or("nothing", kind));
        let place = if path.is_empty() { String::new() } else { format!(" at {path}") };
        Err(Error::Invalid(format!("{what} is invalid{place}: it was {was}, and cannot become {is}")))
    }
}

fn keep_histories(old: &Json, new: &mut Json) {
    match (tag_of(old), tag_of(new).is_some(), new) {
        (Some("history"), _, new @ Json::Array(_)) => *new = json!({"$": "history", "v": new.take()}),
        (Some("history"), ..) => {}
        (Some(_), false, new) => keep_histories(&old["v"], new),
        (_, _, Json::Object(fields)) => fields.iter_mut().for_each(|(key, new)| keep_histories(&old[key], new)),
        (_, _, Json::Array(items)) => items.iter_mut().enumerate().for_each(|(at, new)| keep_histories(&old[at], new)),
        _ => {}
    }
}

fn kind(json: &Json) -> &'static str {
    match json {
        Json::Null => "null",
        Json::Bool(_) => "true or false",
        Json::Number(_) => "a number",
        Json::String(_) => "a string",
        Json::Array(_) => "an array",
        Json::Object(_) => "an object",
    }
}

pub(super) fn step(key: &str) -> String {
    format!("/{}", key.replace('~', "~0").replace('/', "~1"))
}

fn retag(old: Json, new: Json, path: &str) -> Result<Json, String> {
    let plain = untag(old.clone());
    if plain == new {
        return Ok(old);
    }
    Ok(match (old, new) {
        (mut old, new) if tag_of(&old) == Some("secret") => {
            old["v"] = retag(old["v"].take(), new, path)?;
            old
        }
        (Json::Object(mut old), new) if old.contains_key("$") => {
            if matches!(old["$"].as_str(), Some("map" | "int" | "str" | "float")) || kind(&plain) != kind(&new) {
                return Ok(tag(new));
            }
            let added = new.as_object().and_then(|fields| fields.keys().find(|field| plain.get(field).is_none()));
            if let (Some(class), Some(field), true) = (old.get("class"), added, old["$"] == "object") {
                return Err(format!("the class {class} has no field {path}{}", step(field)));
            }
            // These qualify the old content, and would misdescribe the new.
            old.retain(|key, _| !["zone", "label", "fold", "unset", "defaulted"].contains(&key.as_str()));
            if old["$"] == "enum" {
                old.shift_remove("name");
            }
            let content = retag(old.get_mut("v").map(Json::take).unwrap_or_default(), new, path)?;
            old.insert("v".to_owned(), content);
            old.into()
        }
        (Json::Object(mut old), Json::Object(new)) if !new.contains_key("$") => {
            let field = |(key, new): (String, _)| {
                let value = retag(old.swap_remove(&key).unwrap_or_default(), new, &format!("{path}{}", step(&key)))?;
                Ok((key, value))
            };
            new.into_iter().map(field).collect::<Result<_, String>>()?
        }
        (Json::Array(old), Json::Array(new)) => {
            let (plain, in_place) = (plain.as_array().map_or(&[][..], Vec::as_slice), old.len() == new.len());
            let item = |(at, new): (usize, Json)| {
                let same = if plain.get(at) == Some(&new) { Some(at) } else { plain.iter().position(|it| *it == new) };
                retag(
                    same.or(in_place.then_some(at)).map_or(Json::Null, |at| old[at].clone()),
                    new,
                    &format!("{path}/{at}"),
                )
            };
            new.into_iter().enumerate().map(item).collect::<Result<_, String>>()?
        }
        (_, new) => tag(new),
    })
}

/// The JSON Pointer of the first place where two values differ.
pub fn first_difference(a: &Json, b: &Json) -> Option<String> {
    find(Some(a), Some(b), &|a, b| a != b)
}

/// Walks two values together, and returns the first place below which they cannot be walked, and where `test` holds.
fn find(a: Option<&Json>, b: Option<&Json>, test: &impl Fn(Option<&Json>, Option<&Json>) -> bool) -> Option<String> {
    match (a, b) {
        (Some(Json::Array(a)), Some(Json::Array(b))) => {
            (0..a.len().max(b.len())).find_map(|at| Some(format!("/{at}{}", find(a.get(at), b.get(at), test)?)))
        }
        (Some(Json::Object(a)), Some(Json::Object(b))) => {
            let added = b.keys().filter(|key| !a.contains_key(*key));
            a.keys().chain(added).find_map(|key| find(a.get(key), b.get(key), test).map(|rest| step(key) + &rest))
        }
        _ => test(a, b).then(String::new),
    }
}

/// The start of a value's JSON, for a message.
pub fn brief(json: &Json) -> String {
    let text = json.to_string();
    text.char_indices().nth(160).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}
