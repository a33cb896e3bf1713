//! Whether a value on record and one from today's code mean the same, though a deploy lies between them.
//!
//! They do if today's only adds parameters or fields that hold their defaults, orders a named tuple differently, or
//! has a history where a list was, or the reverse.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::digest::Hashes;
use super::{Json, Value, digest, edit, tag_of};
use crate::Result;

/// How a recorded value and today's compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Agreement {
    /// They mean the same.
    Same,
    /// The code asks for the same, but a default or the value of an enum's member has changed, at this JSON Pointer.
    Drifted(String),
    /// They are different values.
    Different,
}

use Agreement::{Different, Drifted, Same};

/// Values with more parts than this are parsed only if their hashes cannot tell how they compare.
const PARSED_PARTS: usize = 10_000;

/// A value that is ready to be compared with many.
#[derive(Clone, Debug)]
pub struct Comparable {
    value: Value,
    tree: OnceLock<Json>,
    hashes: OnceLock<Option<Hashes>>,
}

impl Value {
    /// Readies the value for comparing.
    pub fn comparable(&self) -> Result<Comparable> {
        let (tree, hashes) = match self.has_more_parts(PARSED_PARTS) {
            true => (OnceLock::new(), Some(self.hashes()?).into()),
            false => (self.tree()?.into(), OnceLock::new()),
        };
        Ok(Comparable { value: self.clone(), tree, hashes })
    }

    /// Compares this value, which is on record, with `today`'s.
    pub fn compare(&self, today: &Self) -> Result<Agreement> {
        Ok(if self == today { Same } else { self.comparable()?.compare(&today.comparable()?) })
    }
}

impl Comparable {
    /// See [`Value::compare`].
    pub fn compare(&self, today: &Self) -> Agreement {
        let is_parsed = self.tree.get().is_some() && today.tree.get().is_some();
        if !is_parsed && self.hashes() == today.hashes() {
            Same
        } else if !is_parsed && !self.value.may_have_tags() && !today.value.may_have_tags() {
            Different
        } else {
            compare(Some(self.tree()), Some(today.tree()))
        }
    }

    /// A value that has either of its forms can be read, so the other does not fail.
    fn tree(&self) -> &Json {
        self.tree.get_or_init(|| self.value.tree().unwrap_or_default())
    }

    fn hashes(&self) -> Option<Hashes> {
        *self.hashes.get_or_init(|| self.value.hashes().ok())
    }
}

fn same_if(are_same: bool) -> Agreement {
    if are_same { Same } else { Different }
}

/// The worst of the agreements of some parts. Each comes with its key, which is empty if it has none of its own.
fn worst<K: ToString>(parts: impl IntoIterator<Item = (K, Agreement)>) -> Agreement {
    let mut worst = Same;
    for (key, part) in parts {
        match part {
            Different => return Different,
            Drifted(path) if worst == Same => {
                let key = key.to_string();
                worst = Drifted(if key.is_empty() { path } else { edit::step(&key) + &path });
            }
            _ => {}
        }
    }
    worst
}

fn is_default(json: &Json) -> bool {
    tag_of(json) == Some("default")
}

/// Whether the caller left this argument out, and so asked for whatever its default is.
fn is_omitted(json: &Json) -> bool {
    is_default(json) && json["given"] != true
}

fn unwrapped(json: &Json) -> &Json {
    if matches!(tag_of(json), Some("default" | "secret")) { unwrapped(&json["v"]) } else { json }
}

/// Compares one place in two values. Either may have nothing there.
fn compare(recorded: Option<&Json>, today: Option<&Json>) -> Agreement {
    let is_absent = |json: Option<&Json>| json.is_none_or(|json| tag_of(json) == Some("undefined"));
    match (recorded, today) {
        (_, Some(today)) if is_absent(recorded) && is_default(today) => Same,
        (Some(recorded), _) if is_absent(today) && is_omitted(recorded) => Drifted(String::new()),
        (Some(recorded), Some(today)) => match compare_contents(unwrapped(recorded), unwrapped(today)) {
            Different if is_omitted(recorded) && is_omitted(today) => Drifted(String::new()),
            agreement => agreement,
        },
        _ => same_if(recorded.is_none() && today.is_none()),
    }
}

fn compare_contents(recorded: &Json, today: &Json) -> Agreement {
    let hash = |json: &Json| match tag_of(json) {
        Some("masked") => json["digest"].clone(),
        _ => digest::of_tree(json, &[]).map_or_else(|_| json.clone(), |(digest, _)| digest.to_string().into()),
    };
    match (recorded, today) {
        _ if [recorded, today].iter().any(|it| tag_of(it) == Some("masked")) => same_if(hash(recorded) == hash(today)),
        (Json::Array(_), _) if tag_of(today) == Some("history") => compare_contents(recorded, &today["v"]),
        (_, Json::Array(_)) if tag_of(recorded) == Some("history") => compare_contents(&recorded["v"], today),
        (Json::Array(recorded), Json::Array(today)) => {
            worst((0..recorded.len().max(today.len())).map(|at| (at, compare(recorded.get(at), today.get(at)))))
        }
        (Json::Object(_), Json::Object(_)) => match (tag_of(recorded), tag_of(today)) {
            (None, None) => compare_fields(recorded, today, &Json::Null),
            (Some(tag), Some(other)) if tag == other => compare_tagged(tag, recorded, today),
            _ => Different,
        },
        // Zero is equal to its negative, and is not the same value.
        (Json::Number(recorded), Json::Number(today)) => {
            same_if(recorded == today && recorded.as_f64().map(f64::to_bits) == today.as_f64().map(f64::to_bits))
        }
        _ => same_if(recorded == today),
    }
}

fn keys<'a>(recorded: &'a Json, today: &'a Json) -> impl Iterator<Item = &'a String> {
    let of = |json: &'a Json| json.as_object().into_iter().flat_map(|fields| fields.keys());
    of(recorded).chain(of(today).filter(|key| recorded.get(key).is_none()))
}

/// `defaulted` lists the fields of `today` that hold their defaults, and that the record therefore need not have.
fn compare_fields(recorded: &Json, today: &Json, defaulted: &Json) -> Agreement {
    let is_new = |key: &String| {
        recorded.get(key).is_none() && defaulted.as_array().is_some_and(|names| names.iter().any(|name| name == key))
    };
    worst(keys(recorded, today).filter(|key| !is_new(key)).map(|key| (key, compare(recorded.get(key), today.get(key)))))
}

fn compare_tagged(tag: &str, recorded: &Json, today: &Json) -> Agreement {
    let is_qualifier = |key: &&String| {
        !digest::is_incidental(key) && !matches!((tag, key.as_str()), (_, "v") | ("enum", "name") | ("tuple", "fields"))
    };
    let qualifiers = keys(recorded, today).filter(is_qualifier).map(|key| compare(recorded.get(key), today.get(key)));
    let qualifiers = worst(qualifiers.map(|it| ("", it)));
    if qualifiers == Different {
        return Different;
    }
    let (old, new) = (&recorded["v"], &today["v"]);
    let content = match (tag, old, new) {
        ("enum", ..) => match recorded.get("name").zip(today.get("name")) {
            Some((old_name, new_name)) if old_name != new_name => Different,
            Some(_) if compare(Some(old), Some(new)) != Same => Drifted(String::new()),
            _ => compare(Some(old), Some(new)),
        },
        ("tuple", Json::Array(old), Json::Array(new)) if today["fields"].is_array() => {
            // A record with no names can only be read by position.
            let old_names = recorded.get("fields").unwrap_or(&today["fields"]);
            match by_name(old_names, old).zip(by_name(&today["fields"], new)) {
                Some((old, new)) => compare_fields(&old, &new, &today["defaulted"]),
                None => Different,
            }
        }
        ("object", Json::Object(_), Json::Object(_)) if tag_of(old).or(tag_of(new)).is_none() => {
            compare_fields(old, new, &today["defaulted"])
        }
        ("set" | "frozenset", Json::Array(old), Json::Array(new)) => compare_unordered(old, new, 1),
        ("map", Json::Array(old), Json::Array(new)) => compare_unordered(old, new, 2),
        _ => compare(Some(old), Some(new)),
    };
    worst([("", qualifiers), ("", content)])
}

fn by_name(names: &Json, items: &[Json]) -> Option<Json> {
    let names = names.as_array().filter(|names| names.len() >= items.len())?;
    names.iter().zip(items).map(|(name, item)| Some((name.as_str()?.to_owned(), item.clone()))).collect()
}

/// Compares sets, whose members have `width` 1, or maps, whose members are a key and a value.
fn compare_unordered(recorded: &[Json], today: &[Json], width: usize) -> Agreement {
    if recorded.len() != today.len() {
        return Different;
    }
    let members = |old: &[Json], new: &[Json]| worst(old.iter().zip(new).map(|(a, b)| ("", compare(Some(a), Some(b)))));
    // Most members find their partners by hash. Only those that a deploy has changed are searched for.
    let hash = |member: &[Json]| digest::of_tree(&member[0], &[]).ok();
    let mut unpaired: HashMap<_, _> = recorded.chunks(width).enumerate().map(|(at, it)| (hash(it), (at, it))).collect();
    let (mut found, mut changed) = (Vec::new(), Vec::new());
    for new in today.chunks(width) {
        match unpaired.remove(&hash(new)) {
            Some((_, old)) => found.push(members(old, new)),
            None => changed.push(new),
        }
    }
    let mut unpaired: Vec<_> = unpaired.into_values().collect();
    unpaired.sort_unstable_by_key(|(at, _)| std::cmp::Reverse(*at));
    for new in changed {
        let Some(at) = unpaired.iter().rposition(|(_, old)| members(old, new) != Different) else { return Different };
        found.push(members(unpaired.remove(at).1, new));
    }
    worst(found.into_iter().map(|it| ("", it)))
}
