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

/// `text` with its control characters, and those that reorder a line, written by `escape`.
pub fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for unit in text.chars() {
        match unit.is_control() || matches!(unit, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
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
