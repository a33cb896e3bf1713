//! Values that have histories in them.
//!
//! In a value's text a history is `{"$":"history","v":[…]}`, with all of its items. Writing that out at each turn would
//! cost as much as a list does. So in memory such a value is an *outline*, in which each history is only named, and the
//! text is put together for whoever asks for it. Between a driver and a server, and in a journal, it is *abridged*: each
//! history names one that the other side has, `after` which it has some more items.

use std::collections::HashMap;
use std::fmt::Write as _;

use memchr::memmem;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{History, Value, malformed};
use crate::{Digest, Error, Limits, Result, Seq};

/// How a history begins. A quote in a string is escaped, so this is never part of one.
const OPENING: &str = r#"{"$":"history","#;
/// The length of a history in an outline.
pub(super) const NAMED_BYTES: usize = r#"{"$":"history","after":"","v":[]}"#.len() + 64;
/// The length of a whole history, less its items.
pub(super) const EMPTY_BYTES: usize = r#"{"$":"history","v":[]}"#.len();

/// One history in a text, whole or abridged.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Written<'a> {
    #[serde(rename = "$")]
    _tag: serde::de::IgnoredAny,
    /// In a journal, its own id, by which later entries find it.
    pub(super) id: Option<Digest>,
    /// The id of the history that comes before its `items`.
    pub(super) after: Option<Digest>,
    /// In a journal, the entry that has that one.
    pub(super) at: Option<Seq>,
    #[serde(borrow, rename = "v")]
    items: Vec<&'a RawValue>,
}

impl Written<'_> {
    pub(super) fn items(&self) -> impl Iterator<Item = Value> {
        self.items.iter().map(|item| Value::new((*item).to_owned(), Vec::new()))
    }

    /// The history, given the one that it comes `after`.
    pub(super) fn on(&self, before: Option<History>) -> Result<History> {
        if self.after.is_some() && before.is_none() {
            return Err(Error::field(Value::UNKNOWN_HISTORY, "the value continues a history that is not known here"));
        }
        self.items().try_fold(before.unwrap_or_default(), |history, item| history.appended(&item))
    }
}

/// Writes `history`, without the items of the version that it comes `after`.
pub(super) fn write(text: &mut String, history: &History, id: bool, after: Option<&History>, at: Option<Seq>) {
    text.push_str(OPENING);
    id.then(|| write!(text, r#""id":"{}","#, history.id()));
    after.map(|after| write!(text, r#""after":"{}","#, after.id()));
    at.map(|at| write!(text, r#""at":{at},"#));
    text.push_str(r#""v":["#);
    for (index, item) in history.items(after.map_or(0, History::len)).into_iter().enumerate() {
        text.extend([if index == 0 { "" } else { "," }, item.text()]);
    }
    text.push_str("]}");
}

/// The histories in a text that are not inside others, each with its start and its end.
pub(super) fn written_in(text: &str) -> Result<Vec<(usize, Written<'_>, usize)>> {
    let (mut found, mut done) = (Vec::new(), 0);
    while let Some(start) = memmem::find(&text.as_bytes()[done..], OPENING.as_bytes()).map(|at| done + at) {
        let mut reader = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Written<'_>>();
        let Some(written) = reader.next().transpose().map_err(malformed)? else { break };
        done = start + reader.byte_offset();
        found.push((start, written, done));
    }
    Ok(found)
}

impl Value {
    /// The field that an [`Error::InvalidField`] names if an abridged value cannot be restored, and must be given whole.
    pub const UNKNOWN_HISTORY: &str = "after";

    /// Accepts an [`outline`](Self::outline) that names `histories`, if the whole value is within `limits`.
    pub fn from_outline(outline: String, histories: &[History], limits: &Limits) -> Result<Self> {
        let by_id: HashMap<_, _> = histories.iter().map(|history| (history.id(), history)).collect();
        let value = Self::parse(outline, limits)?.restored(|id| by_id.get(&id).copied().cloned())?;
        value.check_limits(limits).map(|()| value)
    }

    /// The text, but with each of its [`histories`](Self::histories) as `{"$":"history","after":ID,"v":[]}`.
    pub fn outline(&self) -> &str {
        self.0.outline.get()
    }

    /// The histories that its outline names.
    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.0.histories.iter().map(|(_, history)| history)
    }

    /// Whether it has histories in any form.
    pub fn has_histories(&self) -> bool {
        memmem::find(self.outline().as_bytes(), OPENING.as_bytes()).is_some()
    }

    /// How many items its text spells out, in histories that are whole or abridged.
    pub fn history_items_in_text(&self) -> Result<usize> {
        Ok(written_in(self.outline())?.iter().map(|(_, written, _)| written.items.len()).sum())
    }

    /// The value for somebody who has some histories already. `has` tells which, by their ids.
    pub fn abridged(&self, has: impl Fn(Digest) -> bool) -> Result<Self> {
        self.rewriting_histories(|text, history| {
            write(text, history, false, history.versions().find(|version| has(version.id())), None);
        })
    }

    /// The reverse of [`abridged`](Self::abridged). `find` gives the history that has an id.
    pub fn restored(&self, mut find: impl FnMut(Digest) -> Option<History>) -> Result<Self> {
        self.reading_histories(|written| match written.after {
            Some(id) if id == History::default().id() => written.on(Some(History::default())),
            after => written.on(after.and_then(&mut find)),
        })
    }

    /// The same value, as one text.
    pub(super) fn flattened(&self) -> Result<Self> {
        self.abridged(|_| false)
    }

    /// The outline, with what `write` writes in the place of each history.
    pub(super) fn filled(&self, mut write: impl FnMut(&mut String, &History)) -> String {
        let (outline, mut text, mut done) = (self.outline(), String::new(), 0);
        for (start, history) in &self.0.histories {
            text.push_str(&outline[done..*start]);
            write(&mut text, history);
            done = start + NAMED_BYTES;
        }
        text + &outline[done..]
    }

    pub(super) fn rewriting_histories(&self, write: impl FnMut(&mut String, &History)) -> Result<Self> {
        if self.0.histories.is_empty() {
            return Ok(self.clone());
        }
        Ok(Self::new(RawValue::from_string(self.filled(write)).map_err(malformed)?, Vec::new()))
    }

    /// Makes an outline of a text, with the histories that `read` makes of those in it.
    pub(super) fn reading_histories(&self, mut read: impl FnMut(&Written<'_>) -> Result<History>) -> Result<Self> {
        let text = self.outline();
        let found = if self.0.histories.is_empty() { written_in(text)? } else { Vec::new() };
        if found.is_empty() {
            return Ok(self.clone());
        }
        History::check_count(found.iter().map(|(_, written, _)| written.items.len()).sum())?;
        let (mut outline, mut histories, mut done) = (String::new(), Vec::new(), 0);
        for (start, written, end) in found {
            let history = read(&written)?;
            outline.push_str(&text[done..start]);
            histories.push((outline.len(), history.clone()));
            outline.push_str(&history.outline());
            done = end;
        }
        History::check_count(histories.iter().map(|(_, history)| history.len()).sum())?;
        Ok(Self::new(RawValue::from_string(outline + &text[done..]).map_err(malformed)?, histories))
    }
}
