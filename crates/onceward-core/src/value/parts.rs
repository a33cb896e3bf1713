//! Counting the parts of a JSON text, and showing one that has too many.
//!
//! A part is a number, a string, a key, a list or an object. In a tree each takes about 80 bytes or more, though `0,`
//! takes two as text. So a server counts them before it parses a user's value.

use super::scan::Scan;
use super::{Json, Value, end_of_string, read};
use crate::Result;

/// The most parts of one value that a page or a span shows.
pub const SHOWN_PARTS: usize = 50_000;

/// An object that is too large is shown field by field, down to this depth, if it has no more fields than this.
const OPENED_LEVELS: usize = 3;
const OPENED_FIELDS: usize = 32;

/// How many parts a JSON text has. It takes one pass and no memory.
pub fn count_parts(text: &str) -> usize {
    let (bytes, mut at, mut parts, mut is_expected) = (text.as_bytes(), 0, 0, true);
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b',' | b':' => is_expected = true,
            b']' | b'}' | b' ' | b'\t' | b'\n' | b'\r' => {}
            _ => (parts, is_expected) = (parts + usize::from(is_expected), matches!(byte, b'[' | b'{')),
        }
        at = 1 + if byte == b'"' { end_of_string(bytes, at).0 } else { at };
    }
    parts
}

/// Whether a JSON text has over `most` parts. A short one need not be counted.
pub fn has_more_parts(text: &str, most: usize) -> bool {
    text.len() > most && count_parts(text) > most
}

/// Parses about `most` parts of well-formed JSON. In the place of whatever does not fit is a sentence that says so.
pub(crate) fn read_at_most(text: &str, most: usize) -> Result<Json> {
    match has_more_parts(text, most) {
        true => abridge(&Scan::new(text)?, 0, most, OPENED_LEVELS),
        false => read(text),
    }
}

fn abridge(scan: &Scan<'_>, start: usize, most: usize, levels: usize) -> Result<Json> {
    let parts = count_parts(scan.part(start));
    if parts <= most.max(1) {
        return read(scan.part(start));
    }
    if levels == 0 || scan.kind(start) != b'{' || scan.pairs(start).nth(OPENED_FIELDS).is_some() {
        return Ok(format!("(too large to show here, with {parts} parts; `onceward log --json` has it)").into());
    }
    let share = most / scan.pairs(start).count().max(1);
    scan.pairs(start).map(|(key, value)| Ok((scan.string(key)?, abridge(scan, value, share, levels - 1)?))).collect()
}

impl Value {
    /// Whether it has over `most` parts. Those of its tags count too.
    pub fn has_more_parts(&self, most: usize) -> bool {
        self.size() > most && count_parts(&self.whole()) > most
    }

    /// The [plain view](Self::plain) for a page or a message. It says so where something is too large to be shown.
    pub fn shown(&self) -> Result<Json> {
        match self.has_more_parts(SHOWN_PARTS) {
            true => read_at_most(&self.plain_text()?, SHOWN_PARTS),
            false => self.plain(),
        }
    }
}
