//! The hashes of a value, worked out from a tree. Stored runs have these, so the core must always agree with them.

use std::cell::Cell;
use std::sync::LazyLock;

use onceward_core::{Digest, Json};
use serde_json::json;
use sha2::{Digest as _, Sha256};

fn tag_of(json: &Json) -> Option<&str> {
    json.as_object()?.get("$")?.as_str()
}

/// What a default argument is hashed as where it cannot be left out, such as in the middle of an array.
static UNDEFINED: LazyLock<Json> = LazyLock::new(|| json!({"$": "undefined"}));

/// Whether the part `key` of a tag only helps to rebuild a value, and does not make it another value.
fn is_incidental(key: &str) -> bool {
    matches!(key, "module" | "of" | "unset" | "defaulted" | "variant")
}

/// The digest and the fingerprint.
pub(crate) fn both(json: &Json) -> (Digest, Option<Digest>) {
    let (loose, json) = (Hashing::default(), std::slice::from_ref(json));
    let digest = loose.all(json);
    (digest, loose.left_something_out.get().then(|| Hashing { is_fingerprint: true, ..loose }.all(json)))
}

#[derive(Default)]
struct Hashing {
    is_fingerprint: bool,
    /// Whether the digest has left out something that a fingerprint covers.
    left_something_out: Cell<bool>,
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

impl Hashing {
    fn all(&self, values: &[Json]) -> Digest {
        let mut hasher = Sha256::new();
        values.iter().for_each(|value| self.feed(&mut hasher, value));
        Digest(hasher.finalize().into())
    }

    /// Whether to leave out a part, given whether it is one that only a fingerprint covers.
    fn leaves_out(&self, is_only_for_fingerprint: bool) -> bool {
        self.left_something_out.set(self.left_something_out.get() || is_only_for_fingerprint);
        is_only_for_fingerprint && !self.is_fingerprint
    }

    fn leaves_out_default(&self, json: &Json) -> bool {
        self.leaves_out(tag_of(json) == Some("default"))
    }

    fn feed(&self, hasher: &mut Sha256, json: &Json) {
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
                let length = items.iter().rposition(|item| !self.leaves_out_default(item)).map_or(0, |last| last + 1);
                open(hasher, b'a', length);
                items[..length].iter().for_each(|item| self.feed(hasher, item));
            }
            Json::Object(object) => match tag_of(json) {
                Some("default") if self.leaves_out(true) => self.feed(hasher, &UNDEFINED),
                Some("default" | "secret") => self.feed(hasher, &json["v"]),
                tag => self.feed_fields(hasher, tag, object),
            },
        }
    }

    fn feed_fields(&self, hasher: &mut Sha256, tag: Option<&str>, object: &serde_json::Map<String, Json>) {
        let matters = |(key, value): &(&String, &Json)| match tag {
            None => !self.leaves_out_default(value),
            Some(tag) => {
                let is_a_name = matches!((tag, key.as_str()), ("enum", "name") | ("tuple", "fields"));
                !is_incidental(key) && !self.leaves_out(is_a_name)
            }
        };
        let mut fields: Vec<_> = object.iter().filter(matters).collect();
        fields.sort_unstable_by_key(|(key, _)| *key);
        open(hasher, b'o', fields.len());
        for (key, value) in fields {
            text(hasher, b's', key);
            match (tag, key.as_str(), value) {
                (Some("set" | "frozenset"), "v", Json::Array(items)) => self.feed_unordered(hasher, items, 1),
                (Some("map"), "v", Json::Array(flat)) => self.feed_unordered(hasher, flat, 2),
                _ => self.feed(hasher, value),
            }
        }
    }

    fn feed_unordered(&self, hasher: &mut Sha256, flat: &[Json], width: usize) {
        let mut members: Vec<_> = flat.chunks(width).map(|member| self.all(member)).collect();
        members.sort_unstable();
        open(hasher, b'u', members.len());
        members.iter().for_each(|member| hasher.update(member.0));
    }
}
