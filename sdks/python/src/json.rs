//! Writing Python's plain data as JSON. An agent's whole history passes through here several times a turn.
//!
//! This knows no tags. It gives up on anything that needs one, and `_values/encode.py` then chooses them.

use std::fmt::Write;

use onceward::{Limits, Value};
use onceward_core::History;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};

use crate::history::Items;

/// The largest integer that every reader of JSON keeps exactly.
pub(crate) const SAFE_INTEGER: u64 = (1 << 53) - 1;
/// Text is searched for what must be escaped this many bytes at a time.
const BLOCK: usize = 32;

/// The value of `data`, unless it is not plain data or is too deep. Only `with_tags` may it have `$` keys and histories.
pub(crate) fn value(data: &Bound<'_, PyAny>, with_tags: bool, limits: &Limits) -> onceward::Result<Option<Value>> {
    // Each of the user's levels may be in a tag.
    let depth = if with_tags { 3 * (limits.depth + 1) } else { limits.depth };
    let mut writer = Writer { json: String::new(), with_tags, histories: Vec::new() };
    let written = writer.value(data, depth).map(|()| match writer.histories.as_slice() {
        [] => Value::parse(writer.json, limits),
        histories => Value::from_outline(writer.json, histories, limits),
    });
    written.transpose()
}

/// Whether `data` is plain, and would be written as `text`.
pub(crate) fn is_text_of(text: &str, data: &Bound<'_, PyAny>, depth: usize) -> bool {
    let mut writer = Writer { json: Expected(text), with_tags: false, histories: Vec::new() };
    writer.value(data, depth).is_some() && writer.json.0.is_empty()
}

/// What reading the text of plain data would give. It shares its strings with the original, so it is made far faster.
#[pyfunction]
pub(crate) fn copy_plain<'py>(data: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let is_container =
        |it: &Bound<'_, PyAny>| it.is_exact_instance_of::<PyDict>() || it.is_exact_instance_of::<PyList>();
    if let Ok(dict) = data.cast_exact::<PyDict>() {
        let copy = dict.copy()?;
        for (key, item) in dict.iter().filter(|(_, item)| is_container(item)) {
            copy.set_item(key, copy_plain(item)?)?;
        }
        Ok(copy.into_any())
    } else if let Ok(list) = data.cast_exact::<PyList>() {
        Ok(PyList::new(data.py(), list.iter().map(copy_plain).collect::<PyResult<Vec<_>>>()?)?.into_any())
    } else {
        Ok(data)
    }
}

/// The rest of a text. Writing anything else to it fails.
struct Expected<'a>(&'a str);

impl Write for Expected<'_> {
    fn write_str(&mut self, written: &str) -> std::fmt::Result {
        self.0 = self.0.strip_prefix(written).ok_or(std::fmt::Error)?;
        Ok(())
    }
}

struct Writer<W> {
    json: W,
    with_tags: bool,
    histories: Vec<History>,
}

impl<W: Write> Writer<W> {
    fn value(&mut self, value: &Bound<'_, PyAny>, room: usize) -> Option<()> {
        if let Ok(text) = value.cast_exact::<PyString>() {
            self.text(text.to_str().ok()?)
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            let room = room.checked_sub(1)?;
            self.each('{', '}', dict.iter(), |writer, (key, item)| {
                let key = key.cast_exact::<PyString>().ok()?.to_str().ok()?;
                writer.text(Some(key).filter(|key| writer.with_tags || *key != "$")?)?;
                writer.json.write_char(':').ok()?;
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
        } else if let Some(items) = value.cast_exact::<Items>().ok().filter(|_| self.with_tags) {
            self.histories.push(items.get().0.clone());
            self.json.write_str(&items.get().0.outline()).ok()
        } else {
            self.json.write_str(value.is_none().then_some("null")?).ok()
        }
    }

    fn each<T>(
        &mut self,
        open: char,
        close: char,
        items: impl Iterator<Item = T>,
        write: impl Fn(&mut Self, T) -> Option<()>,
    ) -> Option<()> {
        self.json.write_char(open).ok()?;
        for (index, item) in items.enumerate() {
            self.json.write_str(if index > 0 { "," } else { "" }).ok()?;
            write(self, item)?;
        }
        self.json.write_char(close).ok()
    }

    fn text(&mut self, mut text: &str) -> Option<()> {
        self.json.write_char('"').ok()?;
        while let Some(at) = first_special(text.as_bytes()) {
            self.json.write_str(&text[..at]).ok()?;
            match text.as_bytes()[at] {
                b'"' => self.json.write_str("\\\""),
                b'\\' => self.json.write_str("\\\\"),
                b'\n' => self.json.write_str("\\n"),
                b'\r' => self.json.write_str("\\r"),
                b'\t' => self.json.write_str("\\t"),
                0x08 => self.json.write_str("\\b"),
                0x0c => self.json.write_str("\\f"),
                control => write!(self.json, "\\u{control:04x}"),
            }
            .ok()?;
            text = &text[at + 1..];
        }
        self.json.write_str(text).ok()?;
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
