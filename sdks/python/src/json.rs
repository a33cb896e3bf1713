//! Writing Python's plain data as JSON. An agent's whole history passes through here several times a turn.
//!
//! This knows no tags. It gives up on anything that needs one, and `_values/encode.py` then chooses them.

use std::fmt::Write;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};

/// The largest integer that every reader of JSON keeps exactly.
pub(crate) const SAFE_INTEGER: u64 = (1 << 53) - 1;
/// Text is searched for what must be escaped this many bytes at a time.
const BLOCK: usize = 32;

/// The JSON of `value`, unless it is not plain data or has over `depth` levels. A `$` key is plain only `with_tags`.
pub(crate) fn of(value: &Bound<'_, PyAny>, depth: usize, with_tags: bool) -> Option<String> {
    let mut writer = Writer { json: String::new(), with_tags };
    writer.value(value, depth).map(|()| writer.json)
}

struct Writer {
    json: String,
    with_tags: bool,
}

impl Writer {
    fn value(&mut self, value: &Bound<'_, PyAny>, room: usize) -> Option<()> {
        if let Ok(text) = value.cast_exact::<PyString>() {
            self.text(text.to_str().ok()?)
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            let room = room.checked_sub(1)?;
            self.each('{', '}', dict.iter(), |writer, (key, item)| {
                let key = key.cast_exact::<PyString>().ok()?.to_str().ok()?;
                writer.text(Some(key).filter(|key| writer.with_tags || *key != "$")?)?;
                writer.json.push(':');
                writer.value(&item, room)
            })
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            let room = room.checked_sub(1)?;
            self.each('[', ']', list.iter(), |writer, item| writer.value(&item, room))
        } else if value.is_exact_instance_of::<PyInt>() {
            let number = value.extract::<i64>().ok().filter(|number| number.unsigned_abs() <= SAFE_INTEGER)?;
            write!(self.json, "{number}").ok()
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            self.json.write_str(Some(number).filter(|it| it.value().is_finite())?.repr().ok()?.to_str().ok()?).ok()
        } else if let Ok(truth) = value.cast_exact::<PyBool>() {
            write!(self.json, "{}", truth.is_true()).ok()
        } else {
            value.is_none().then(|| self.json.push_str("null"))
        }
    }

    fn each<T>(
        &mut self,
        open: char,
        close: char,
        items: impl Iterator<Item = T>,
        write: impl Fn(&mut Self, T) -> Option<()>,
    ) -> Option<()> {
        self.json.push(open);
        for (index, item) in items.enumerate() {
            self.json.extend((index > 0).then_some(','));
            write(self, item)?;
        }
        self.json.write_char(close).ok()
    }

    fn text(&mut self, mut text: &str) -> Option<()> {
        self.json.reserve(text.len() + 2);
        self.json.push('"');
        while let Some(at) = first_special(text.as_bytes()) {
            self.json.push_str(&text[..at]);
            match text.as_bytes()[at] {
                b'"' => self.json.push_str("\\\""),
                b'\\' => self.json.push_str("\\\\"),
                b'\n' => self.json.push_str("\\n"),
                b'\r' => self.json.push_str("\\r"),
                b'\t' => self.json.push_str("\\t"),
                0x08 => self.json.push_str("\\b"),
                0x0c => self.json.push_str("\\f"),
                control => write!(self.json, "\\u{control:04x}").ok()?,
            }
            text = &text[at + 1..];
        }
        self.json.push_str(text);
        self.json.write_char('"').ok()
    }
}

/// Looking at a whole block, with no early exit, compiles to vector instructions. `serde_json` goes byte by byte.
fn first_special(text: &[u8]) -> Option<usize> {
    let is_special = |byte: &u8| (*byte < b' ') | (*byte == b'"') | (*byte == b'\\');
    let is_clean = |block: &&[u8; BLOCK]| block.iter().fold(0, |found, byte| found | u8::from(is_special(byte))) == 0;
    let clean = BLOCK * text.as_chunks().0.iter().take_while(is_clean).count();
    text[clean..].iter().position(is_special).map(|at| clean + at)
}
