//! Walking a value's text without building a tree, which would take up to forty times its size.
//!
//! The text is known to be well formed. One pass finds what a parser would still refuse, and notes where each large
//! container ends, so that later passes can step over it.

use std::borrow::Cow;

use super::{end_of_string, malformed};
use crate::{Error, Result};

/// A container that is shorter than this is read again to find its end.
const NOTED_BYTES: usize = 64;

/// A text that has been checked. A part of it is named by the offset at which it starts.
pub(super) struct Scan<'a> {
    text: &'a str,
    /// The start and the end of each large container, in order of their starts.
    containers: Vec<(u32, u32)>,
    /// Whether any string is `$`.
    pub(super) may_have_tags: bool,
}

/// An object's keys, each with its value.
pub(super) type Fields<'a> = Vec<(Cow<'a, str>, usize)>;

impl<'a> Scan<'a> {
    /// Refuses a number that is out of range, and half of a surrogate pair.
    pub(super) fn new(text: &'a str) -> Result<Self> {
        u32::try_from(text.len()).map_err(|_| Error::Invalid("the value is too large to be read".to_owned()))?;
        let mut scan = Self { text, containers: Vec::new(), may_have_tags: false };
        let (bytes, mut open, mut at) = (text.as_bytes(), Vec::new(), 0);
        while let Some(&byte) = bytes.get(at) {
            let mut end = at + 1;
            match byte {
                b'[' | b'{' => {
                    open.push(scan.containers.len());
                    scan.containers.push((at as u32, 0));
                }
                b']' | b'}' => match open.pop() {
                    Some(own) if end - (scan.containers[own].0 as usize) < NOTED_BYTES => scan.containers.truncate(own),
                    Some(own) => scan.containers[own].1 = end as u32,
                    None => {}
                },
                b'"' => end = scan.check_string(at)?,
                b'-' | b'0'..=b'9' => {
                    end = scan.end(at);
                    if !is_short_integer(&text[at..end]) {
                        serde_json::from_str::<serde_json::Number>(&text[at..end]).map_err(malformed)?;
                    }
                }
                _ => {}
            }
            at = end;
        }
        Ok(scan)
    }

    fn check_string(&mut self, start: usize) -> Result<usize> {
        let (end, has_code_points) = end_of_string(self.text.as_bytes(), start);
        let string = if has_code_points { self.string(start)? } else { self.text[start + 1..end].into() };
        self.may_have_tags |= string == "$";
        Ok(end + 1)
    }

    /// The first byte of a part, which tells its type.
    pub(super) fn kind(&self, start: usize) -> u8 {
        self.text.as_bytes().get(start).copied().unwrap_or_default()
    }

    /// The text of a part.
    pub(super) fn part(&self, start: usize) -> &'a str {
        &self.text[start..self.end(start)]
    }

    /// What a string says.
    pub(super) fn string(&self, start: usize) -> Result<Cow<'a, str>> {
        let rest = &self.text[start + 1..];
        match memchr::memchr2(b'"', b'\\', rest.as_bytes()) {
            Some(end) if rest.as_bytes()[end] == b'"' => Ok(rest[..end].into()),
            _ => serde_json::from_str::<String>(self.part(start)).map(Cow::Owned).map_err(malformed),
        }
    }

    /// The items of an array, or the keys and values of an object in turn.
    pub(super) fn parts(&self, container: usize) -> impl Iterator<Item = usize> {
        let from = |at: usize| {
            let is_between = |byte: &&u8| matches!(byte, b',' | b':' | b' ' | b'\t' | b'\n' | b'\r');
            let start = at + self.text.as_bytes()[at..].iter().take_while(is_between).count();
            (!matches!(self.kind(start), b']' | b'}' | 0)).then_some(start)
        };
        std::iter::successors(from(container + 1), move |last| from(self.end(*last)))
    }

    /// The parts of a container, two at a time.
    pub(super) fn pairs(&self, container: usize) -> impl Iterator<Item = (usize, usize)> {
        let mut parts = self.parts(container);
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    /// The fields of an object, sorted by key. Of those with one key, the last counts.
    pub(super) fn fields(&self, object: usize) -> Result<Fields<'a>> {
        let mut fields = Fields::new();
        for (key, value) in self.pairs(object) {
            fields.push((self.string(key)?, value));
        }
        fields.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        fields.dedup_by(|later, first| later.0 == first.0);
        Ok(fields)
    }

    fn end(&self, start: usize) -> usize {
        let bytes = self.text.as_bytes();
        match self.kind(start) {
            b'"' => end_of_string(bytes, start).0 + 1,
            b'[' | b'{' => match self.containers.binary_search_by_key(&start, |it| it.0 as usize) {
                Ok(noted) => self.containers[noted].1 as usize,
                Err(_) => end_of_container(bytes, start),
            },
            _ => {
                let goes_on = |byte: &&u8| !matches!(byte, b',' | b']' | b'}' | b' ' | b'\t' | b'\n' | b'\r');
                start + bytes[start..].iter().take_while(goes_on).count()
            }
        }
    }
}

fn end_of_container(bytes: &[u8], mut at: usize) -> usize {
    let mut open = 0;
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => at = end_of_string(bytes, at).0,
            b'[' | b'{' => open += 1,
            b']' | b'}' if open == 1 => return at + 1,
            b']' | b'}' => open -= 1,
            _ => {}
        }
        at += 1;
    }
    bytes.len()
}

/// Whether a number surely fits 64 bits. `-0` is a float.
pub(super) fn is_short_integer(number: &str) -> bool {
    let digits = number.strip_prefix('-').unwrap_or(number);
    digits.len() <= 18 && number != "-0" && digits.bytes().all(|byte| byte.is_ascii_digit())
}
