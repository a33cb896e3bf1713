//! Users' text, made fit to be shown.

use std::fmt::Display;

/// Text that can neither command a terminal nor reorder the line that it is on.
pub fn inert(text: &str) -> String {
    escaped(text, |unit| unit.escape_default().to_string())
}

/// The same for text of several lines, which keeps its tabs.
pub fn inert_lines(text: &str) -> String {
    escaped(text, |unit| if matches!(unit, '\n' | '\t') { unit.into() } else { unit.escape_default().to_string() })
}

/// `text` with its control characters, and those that hide in a line or reorder it, written by `escape`.
pub fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for unit in text.chars() {
        match unit.is_control() || is_unseen(unit) {
            true => safe += &escape(unit),
            false => safe.push(unit),
        }
    }
    safe
}

/// At most `width` characters of `text`.
pub fn clipped(text: impl Display, width: usize) -> String {
    let text = text.to_string();
    text.char_indices().nth(width).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

/// The joiners are left alone, as emoji and several scripts need them.
fn is_unseen(unit: char) -> bool {
    let reorders = matches!(u32::from(unit), 0x061c | 0x200e | 0x200f | 0x2028..=0x202e | 0x2066..=0x2069);
    reorders || matches!(u32::from(unit), 0x200b | 0x2060 | 0xfeff | 0xe0000..=0xe007f)
}

/// A character as JSON escapes it.
pub fn in_json(unit: char) -> String {
    unit.encode_utf16(&mut [0; 2]).iter().map(|half| format!("\\u{half:04x}")).collect()
}
