//! Users' values: JSON text with a few tags.
//!
//! JSON cannot tell a tuple from a list or hold bytes, so such a value is written as an object whose first key is `$`:
//! `{"$":"tuple","v":[1,2]}`. Data that has a `$` key of its own is written under the `map` tag, so it never passes for
//! a tag. The SDKs choose the tags. The core needs only what is the same in every language: the plain view that people
//! read, the hashes by which calls are found, how two values compare over a deploy, and which parts are secret.

mod compare;
mod digest;
mod edit;
mod history;
mod journaled;
mod labels;
mod outline;
mod parts;
mod plain;
mod plain_text;
mod scan;
mod secret;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::compare::{Agreement, Comparable};
pub use self::edit::{brief, first_difference};
pub use self::history::History;
pub use self::journaled::{JournaledHistories, Rebuilding};
pub(crate) use self::parts::read_at_most;
pub use self::parts::{SHOWN_PARTS, count_parts, has_more_parts};
use self::scan::Scan;
pub use self::secret::hide_passwords;
use crate::{Digest, Error, Limits, Result};

/// Plain JSON, with no tags.
pub type Json = serde_json::Value;

/// A user's value, kept as the text that its SDK wrote. Cloning is cheap.
#[derive(Clone, schemars::JsonSchema)]
pub struct Value(#[schemars(with = "Json")] Arc<Parts>);

struct Parts {
    /// The text, unless there are histories.
    outline: Box<RawValue>,
    /// Each with the offset at which the outline names it.
    histories: Vec<(usize, History)>,
    /// The text with the histories in it, once that has been asked for.
    whole: OnceLock<String>,
}

impl Value {
    fn new(outline: Box<RawValue>, histories: Vec<(usize, History)>) -> Self {
        Self(Arc::new(Parts { outline, histories, whole: OnceLock::new() }))
    }

    /// Accepts tagged JSON text that is within `limits`.
    pub fn parse(text: String, limits: &Limits) -> Result<Self> {
        limits.check_text(&text)?;
        RawValue::from_string(text).map(|raw| Self::new(raw, Vec::new())).map_err(malformed)
    }

    /// Refuses a value that came from elsewhere, unless it is within `limits` and has all of its views.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        self.check_limits(limits)?;
        Scan::new(self.outline()).map(drop)
    }

    fn check_limits(&self, limits: &Limits) -> Result<()> {
        limits.check_size(self.size())?;
        let deepest = self.histories().map(History::nesting).fold(Nesting::default(), Nesting::or);
        // The deepest item may not be in the deepest part of the outline, so only the whole text can be refused.
        match Nesting::of(self.outline()).around(deepest).exceeds(limits.depth) {
            true => limits.check_text(&self.whole()),
            false => Ok(()),
        }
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
        if self.0.histories.is_empty() { self.outline() } else { self.0.whole.get_or_init(|| self.whole().into()) }
    }

    /// The length of the text, which need not be put together for this.
    pub fn size(&self) -> usize {
        let whole = |history: &History| outline::EMPTY_BYTES + history.bytes().saturating_sub(1);
        self.histories().fold(self.outline().len(), |size, history| size - outline::NAMED_BYTES + whole(history))
    }

    /// The text, which is not kept for the next time.
    fn whole(&self) -> Cow<'_, str> {
        match self.0.histories.is_empty() {
            true => self.outline().into(),
            false => self.filled(|text, history| outline::write(text, history, false, None, None)).into(),
        }
    }

    /// The value without its tags: sets and tuples as arrays, objects as their fields, times and decimals as strings.
    /// Its secrets are hidden.
    pub fn plain(&self) -> Result<Json> {
        let text = self.whole();
        let mut tree = read_bounded(&text)?;
        if secret::may_contain_secret(&text) {
            secret::hide(&mut tree);
        }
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
        self.hashes().map(|(digest, _)| digest)
    }

    /// The [`digest`](Self::digest), and a second hash if the value has defaults or names that the digest leaves out.
    pub fn hashes(&self) -> Result<(Digest, Option<Digest>)> {
        check_readable(self.outline())?;
        digest::of_text(self.outline(), &self.0.histories)
    }

    /// Whether it may have tags. Two values that have none agree only if their digests do.
    pub fn may_have_tags(&self) -> bool {
        memchr::memmem::find(self.outline().as_bytes(), br#""$""#).is_some()
    }

    /// Whether these arguments may agree with recorded ones that have another digest: by a tag, or by a list that was a
    /// history then.
    pub fn may_agree_loosely(&self) -> bool {
        self.may_have_tags() || self.outline().as_bytes()[1..].contains(&b'[')
    }

    pub(crate) fn tree(&self) -> Result<Json> {
        read_bounded(&self.whole())
    }
}

fn check_readable(text: &str) -> Result<()> {
    match deeper_than(text, Limits::CEILING.depth) {
        true => Err(Error::Invalid("the value is nested too deeply to be read".to_owned())),
        false => Ok(()),
    }
}

fn read_bounded(text: &str) -> Result<Json> {
    check_readable(text).and_then(|()| read(text))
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

/// The same for a page, which says so where something is too large to be shown.
pub(crate) fn shown_fields(payload: &str) -> Result<Json> {
    match has_more_parts(payload, SHOWN_PARTS) {
        true => read_at_most(&plain_text::plain_text(payload, false)?, SHOWN_PARTS),
        false => plain_fields(payload),
    }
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
        Self::new(RawValue::NULL.to_owned(), Vec::new())
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        let is_outline = |value: &Self| !value.0.histories.is_empty();
        Arc::ptr_eq(&self.0, &other.0)
            || match is_outline(self) == is_outline(other) {
                true => self.outline() == other.outline(),
                false => self.size() == other.size() && self.whole() == other.whole(),
            }
    }
}

impl std::hash::Hash for Value {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.whole().hash(hasher);
    }
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value({})", self.whole())
    }
}

impl Serialize for Value {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.flattened().map_err(serde::ser::Error::custom)?.0.outline.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::deserialize(deserializer).map(|text| Self::new(text, Vec::new()))
    }
}

fn malformed(error: serde_json::Error) -> Error {
    Error::Invalid(format!("the value is not valid JSON: {error}"))
}

/// How deeply a text is nested. A tag is not a level to the user, so tags are counted apart.
#[derive(Clone, Copy, Default)]
struct Nesting {
    levels: usize,
    tags: usize,
}

impl Nesting {
    /// Measures it without parsing, and gives up far past any limit.
    fn of(text: &str) -> Self {
        let (bytes, mut open, mut tags, mut at) = (text.as_bytes(), Vec::new(), 0, 0);
        let mut deepest = Self::default();
        while let Some(&byte) = bytes.get(at).filter(|_| open.len() < 4 * Limits::CEILING.depth) {
            match byte {
                b'"' => at = end_of_string(bytes, at).0,
                b'[' | b'{' => {
                    let is_tag = bytes[at..].starts_with(br#"{"$":"#);
                    open.push(is_tag);
                    tags += usize::from(is_tag);
                    deepest = deepest.or(Self { levels: open.len() - tags, tags });
                }
                b']' | b'}' => tags -= usize::from(open.pop() == Some(true)),
                _ => {}
            }
            at += 1;
        }
        deepest
    }

    fn or(self, other: Self) -> Self {
        Self { levels: self.levels.max(other.levels), tags: self.tags.max(other.tags) }
    }

    fn around(self, inner: Self) -> Self {
        Self { levels: self.levels + inner.levels, tags: self.tags + inner.tags }
    }

    fn exceeds(self, limit: usize) -> bool {
        self.levels > limit || self.tags > limit + 4
    }
}

pub(crate) fn deeper_than(text: &str, limit: usize) -> bool {
    Nesting::of(text).exceeds(limit)
}

/// Where the string that opens at `at` closes, and whether it has an escape of the form `\uXXXX`.
fn end_of_string(bytes: &[u8], mut at: usize) -> (usize, bool) {
    let mut has_code_points = false;
    while let Some(found) = bytes.get(at + 1..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += 1 + found;
        if bytes[at] == b'"' {
            return (at, has_code_points);
        }
        at += 1;
        has_code_points |= bytes.get(at) == Some(&b'u');
    }
    (bytes.len(), has_code_points)
}
