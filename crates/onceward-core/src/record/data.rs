//! The JSON in records: criteria, evidence and the like.
//!
//! It has no tags, and is kept as the text that was sent. So it is read back byte for byte, and its numbers never pass
//! through floating point.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bigdecimal::BigDecimal;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, Json, Limits, Result, Value};

/// The most that one request about a record or a contract may hold.
pub const MAX_BYTES: usize = 256 << 10;
/// How deeply its JSON may be nested.
pub const MAX_DEPTH: usize = 32;
/// Longer numbers, and larger exponents, are not compared: arithmetic on them could take for ever.
const MAX_DIGITS: usize = 400;

/// Plain JSON, as it was written. Cloning is cheap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Data(Arc<RawValue>);

impl Data {
    /// Accepts JSON text.
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|error| Error::Invalid(format!("it is not JSON: {error}")))
    }

    /// The text.
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// The JSON, with its numbers rounded to what a machine word holds.
    pub fn json(&self) -> Json {
        serde_json::from_str(self.text()).unwrap_or_default()
    }

    /// The JSON, in which a number that would be rounded is a string. Rules take the two alike.
    pub fn exact(&self) -> Json {
        let (text, mut exact, mut done) = (self.text(), String::new(), 0);
        for number in self.rounded_numbers() {
            exact += &format!("{}\"{}\"", &text[done..number.start], &text[number.clone()]);
            done = number.end;
        }
        serde_json::from_str(&(exact + &text[done..])).unwrap_or_default()
    }

    /// Refuses JSON with a whole number that is too large to be read as [`Json`] unchanged, such as an amount of wei.
    pub fn check_whole_numbers(&self) -> Result<()> {
        let mut rounded = self.rounded_numbers().map(|number| &self.text()[number]);
        rounded.find(|number| !number.contains(['.', 'e', 'E'])).map_or(Ok(()), |number| {
            Err(Error::Invalid(format!("{number:.40} would be rounded; give it as a string, or through an SDK")))
        })
    }

    /// Where the numbers are that [`json`](Self::json) would not give back as they are written.
    fn rounded_numbers(&self) -> impl Iterator<Item = Range<usize>> {
        // With its escapes blanked out, each quote opens or closes a string.
        let text = self.text().replace(r"\\", "__").replace(r#"\""#, "__");
        let (mut numbers, mut at, mut in_string) = (Vec::new(), 0, false);
        for word in text.split(['"', ',', ':', '[', ']', '{', '}', ' ', '\n', '\r', '\t']) {
            if !in_string && word.starts_with(|unit: char| unit == '-' || unit.is_ascii_digit()) && is_rounded(word) {
                numbers.push(at..at + word.len());
            }
            in_string ^= text.as_bytes().get(at + word.len()) == Some(&b'"');
            at += word.len() + 1;
        }
        numbers.into_iter()
    }

    /// Refuses JSON that is nested too deeply, that a schema could not judge, or that readers could take in two ways.
    pub(crate) fn check(&self, field: &str) -> Result<()> {
        let json: Json = serde_json::from_str(self.text()).map_err(|why| Error::field(field, why))?;
        if depth(&json) > MAX_DEPTH {
            return Err(Error::field(field, format!("it is nested over {MAX_DEPTH} levels deep")));
        }
        match count_keys(self.text()) == count_keys(&json.to_string()) {
            true => Ok(()),
            false => Err(Error::field(field, "an object in it has the same key twice")),
        }
    }

    pub(super) fn value(&self) -> Result<Value> {
        Value::from_plain(self.json(), &Limits::CEILING)
    }

    /// What is at a JSON Pointer.
    pub(super) fn at(&self, pointer: &str) -> Option<Self> {
        pointer.split('/').skip(1).try_fold(self.clone(), |data, step| match data.items() {
            Some(items) => items.get(step.parse::<usize>().ok()?).cloned(),
            None => data.fields()?.remove(&step.replace("~1", "/").replace("~0", "~")),
        })
    }

    pub(super) fn items(&self) -> Option<Vec<Self>> {
        serde_json::from_str(self.text()).ok()
    }

    fn fields(&self) -> Option<BTreeMap<String, Self>> {
        serde_json::from_str(self.text()).ok()
    }

    pub(super) fn string(&self) -> Option<String> {
        serde_json::from_str(self.text()).ok()
    }

    /// The number that this is, or that this string holds.
    pub(super) fn number(&self) -> Option<BigDecimal> {
        let text = self.string().unwrap_or_else(|| self.text().to_owned());
        let is_plain = text.len() <= MAX_DIGITS && text.bytes().all(|byte| b"0123456789+-.eE".contains(&byte));
        let number: BigDecimal = is_plain.then(|| text.parse().ok())??;
        (number.fractional_digit_count().unsigned_abs() <= MAX_DIGITS as u64).then_some(number)
    }

    /// Whether the two mean the same. Two strings are compared as text, so that "007" is not "7".
    pub(super) fn equals(&self, other: &Self) -> bool {
        if let Some((ours, theirs)) = self.string().zip(other.string()) {
            ours == theirs
        } else if let Some((ours, theirs)) = self.number().zip(other.number()) {
            ours == theirs
        } else if let Some((ours, theirs)) = self.items().zip(other.items()) {
            ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|(a, b)| a.equals(b))
        } else if let Some((ours, theirs)) = self.fields().zip(other.fields()) {
            ours.keys().eq(theirs.keys()) && ours.values().zip(theirs.values()).all(|(a, b)| a.equals(b))
        } else {
            self == other
        }
    }

    pub(super) fn array(items: &[Self]) -> Self {
        serde_json::value::to_raw_value(items).map(|raw| Self(raw.into())).unwrap_or_default()
    }
}

fn is_rounded(number: &str) -> bool {
    let exact = |text: &str| Data::parse(text).ok()?.number();
    let Ok(read) = number.parse::<serde_json::Number>() else { return true };
    // A whole number that is read as floating point may look the same, and yet be another.
    read.is_f64() && (!number.contains(['.', 'e', 'E']) && number != "-0" || exact(&read.to_string()) != exact(number))
}

/// In valid JSON, each colon outside a string follows a key.
fn count_keys(text: &str) -> usize {
    let unescaped = text.replace(r"\\", "").replace(r#"\""#, "");
    unescaped.split('"').step_by(2).map(|outside| outside.matches(':').count()).sum()
}

fn depth(json: &Json) -> usize {
    match json {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

impl From<Json> for Data {
    fn from(json: Json) -> Self {
        Self::parse(&json.to_string()).unwrap_or_default()
    }
}

impl Default for Data {
    /// JSON's `null`.
    fn default() -> Self {
        Self(RawValue::NULL.to_owned().into())
    }
}

impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl fmt::Display for Data {
    /// Its start, for a message.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.160}{}", self.text(), if self.text().chars().nth(160).is_some() { "…" } else { "" })
    }
}

impl JsonSchema for Data {
    fn schema_name() -> Cow<'static, str> {
        "Data".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({})
    }
}
