//! Users' values: JSON text with a few tags.
//!
//! JSON cannot tell a tuple from a list or hold bytes, so such a value is written as an object whose first key is `$`:
//! `{"$":"tuple","v":[1,2]}`. Data that has a `$` key of its own is written under the `map` tag, so it never passes for
//! a tag. The SDKs choose the tags. The core needs only what is the same in every language: the plain view that people
//! read, the hashes by which calls are found, how two values compare over a deploy, and which parts are secret.

mod compare;
mod digest;
mod edit;
mod labels;
mod plain;
mod secret;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::compare::{Agreement, Comparable};
pub use self::edit::{brief, first_difference};
pub use self::secret::hide_passwords;
use crate::{Digest, Error, Limits, Result};

/// Plain JSON, with no tags.
pub type Json = serde_json::Value;

/// A user's value, kept as the text that its SDK wrote. Cloning is cheap.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Value(#[schemars(with = "Json")] Arc<RawValue>);

impl Value {
    /// Accepts tagged JSON text that is within `limits`.
    pub fn parse(text: String, limits: &Limits) -> Result<Self> {
        limits.check_text(&text)?;
        RawValue::from_string(text).map(|raw| Self(raw.into())).map_err(malformed)
    }

    /// Refuses a value that came from elsewhere, unless it is within `limits` and has all of its views.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        limits.check_text(self.text())?;
        self.tree().map(drop)
    }

    /// The value whose plain view is `json`.
    pub fn from_plain(json: Json, limits: &Limits) -> Result<Self> {
        Self::parse(plain::tag(json).to_string(), limits)
    }

    /// The JSON Schema of a yes or a no.
    pub(crate) fn yes_or_no() -> Self {
        Self::parse(r#"{"type":"boolean"}"#.to_owned(), &Limits::default()).unwrap_or_default()
    }

    /// The tagged text.
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// The value without its tags: sets and tuples as arrays, objects as their fields, times and decimals as strings.
    /// Its secrets are hidden.
    pub fn plain(&self) -> Result<Json> {
        let mut tree = self.tree()?;
        if secret::may_contain_secret(self.text()) {
            secret::hide(&mut tree);
        }
        Ok(plain::untag(tree))
    }

    /// The plain view of an effect's arguments, for whoever must approve it or look into it. It also has the attributes
    /// of objects that are not fields, as the effect can read those too.
    pub(crate) fn plain_arguments(&self) -> Result<Json> {
        let mut tree = self.tree()?;
        plain::show_attributes(&mut tree);
        secret::hide(&mut tree);
        Ok(plain::untag(tree))
    }

    /// The plain view with its secrets, for code that needs the value itself. Never show this.
    pub fn revealed(&self) -> Result<Json> {
        self.tree().map(plain::untag)
    }

    /// The plain view for a JSON Schema to judge, in which a number that JSON cannot hold is the nearest one that it
    /// can.
    pub fn for_schema(&self) -> Result<Json> {
        let mut tree = self.tree()?;
        plain::approximate(&mut tree);
        Ok(plain::untag(tree))
    }

    /// A hash that is the same for equal values, whatever the order of their keys and sets.
    pub fn digest(&self) -> Result<Digest> {
        self.tree().map(|tree| digest::of(&tree))
    }

    /// The [`digest`](Self::digest), and a second hash if the value has defaults or names that the digest leaves out.
    pub fn hashes(&self) -> Result<(Digest, Option<Digest>)> {
        self.tree().map(|tree| digest::both(&tree))
    }

    /// Whether it may have tags. Two values that have none agree only if their digests do.
    pub fn may_have_tags(&self) -> bool {
        self.text().contains(r#""$""#)
    }

    fn tree(&self) -> Result<Json> {
        if deeper_than(self.text(), Limits::CEILING.depth) {
            return Err(Error::Invalid("the value is nested too deeply to be read".to_owned()));
        }
        read(self.text())
    }
}

/// The plain view of a payload. Its waits are plain already, and its other fields are values or have no `$` in them.
pub(crate) fn plain_fields(payload: &str) -> Result<Json> {
    let mut fields = read(payload)?;
    if secret::may_contain_secret(payload) {
        secret::hide(&mut fields);
    }
    for (_, field) in fields.as_object_mut().into_iter().flatten().filter(|(name, _)| *name != "waits") {
        *field = plain::untag(field.take());
    }
    Ok(fields)
}

fn tag_of(json: &Json) -> Option<&str> {
    json.as_object()?.get("$")?.as_str()
}

/// Parses JSON whose depth is known to be bounded.
fn read(text: &str) -> Result<Json> {
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.disable_recursion_limit();
    Json::deserialize(&mut reader).map_err(malformed)
}

impl Default for Value {
    /// JSON's `null`.
    fn default() -> Self {
        Self(RawValue::NULL.to_owned().into())
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl std::hash::Hash for Value {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.text().hash(hasher);
    }
}

fn malformed(error: serde_json::Error) -> Error {
    Error::Invalid(format!("the value is not valid JSON: {error}"))
}

/// Measures nesting without parsing. A tag is not a level to the user, so tags are counted apart.
pub(crate) fn deeper_than(text: &str, limit: usize) -> bool {
    let bytes = text.as_bytes();
    let mut open = Vec::new();
    let mut tags = 0;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'"' => at = end_of_string(bytes, at),
            b'[' | b'{' => {
                let is_tag = bytes[at..].starts_with(br#"{"$":"#);
                open.push(is_tag);
                tags += usize::from(is_tag);
                if open.len() - tags > limit || tags > limit + 4 {
                    return true;
                }
            }
            b']' | b'}' => tags -= usize::from(open.pop() == Some(true)),
            _ => {}
        }
        at += 1;
    }
    false
}

/// Where the string that opens at `at` closes.
fn end_of_string(bytes: &[u8], mut at: usize) -> usize {
    while let Some(found) = bytes.get(at + 1..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += 1 + found;
        if bytes[at] == b'"' {
            return at;
        }
        at += 1;
    }
    bytes.len()
}
