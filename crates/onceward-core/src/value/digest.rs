//! The hashes of a value. Recorded calls are found by them, so they are part of the stored format.
//!
//! The *digest* leaves out default arguments, and takes an enum by its value and a named tuple by its positions. The
//! *fingerprint* covers the defaults and the names too. A value that has none of those has no fingerprint.
//!
//! A history is hashed as a chain, one link for each item, so its hashes follow from those that it had before.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;

use sha2::{Digest as _, Sha256};

use super::scan::{Fields, Scan, is_short_integer};
use super::{History, Json, malformed};
use crate::{Digest, Error, Result};

/// The digest, and the fingerprint if there is one.
pub(super) type Hashes = (Digest, Option<Digest>);

/// The chain of a history that has no items.
pub(super) const NO_ITEMS: Digest = Digest([0; 32]);

/// Whether the part `key` of a tag only helps to rebuild a value, and does not make it another value.
pub(super) fn is_incidental(key: &str) -> bool {
    matches!(key, "module" | "of" | "unset" | "defaulted" | "variant")
}

/// The hashes of a text, which may refer to `histories`.
pub(super) fn of_text(text: &str, histories: &[(usize, History)]) -> Result<Hashes> {
    let scan = Scan::new(text)?;
    let histories = histories.iter().map(|(_, history)| (history.id().to_string(), history)).collect();
    let loose = Hashing { scan, histories, is_fingerprint: false, left_something_out: Cell::new(false) };
    let digest = loose.all([0])?;
    let fingerprint = loose.left_something_out.get().then(|| Hashing { is_fingerprint: true, ..loose }.all([0]));
    Ok((digest, fingerprint.transpose()?))
}

/// The same for a part of a tree.
pub(super) fn of_tree(json: &Json, histories: &[(usize, History)]) -> Result<Hashes> {
    of_text(&json.to_string(), histories)
}

/// Adds the hash of an item to a chain.
pub(super) fn link(chain: Digest, item: Digest) -> Digest {
    Digest(Sha256::new().chain_update(chain.0).chain_update(item.0).finalize().into())
}

struct Hashing<'a> {
    scan: Scan<'a>,
    /// By their ids.
    histories: HashMap<String, &'a History>,
    is_fingerprint: bool,
    /// Whether the digest has left out something that a fingerprint covers.
    left_something_out: Cell<bool>,
}

/// Each part opens with its type and length, so no two values feed the same bytes.
fn open(hasher: &mut Sha256, kind: u8, length: usize) {
    let mut head = [kind; 9];
    head[1..].copy_from_slice(&(length as u64).to_be_bytes());
    hasher.update(head);
}

fn text(hasher: &mut Sha256, kind: u8, text: &str) {
    open(hasher, kind, text.len());
    hasher.update(text);
}

fn number(hasher: &mut Sha256, written: &str) -> Result<()> {
    let parse = || serde_json::from_str::<serde_json::Number>(written).map_err(malformed);
    let parsed = (!is_short_integer(written)).then(parse).transpose()?;
    match parsed.filter(serde_json::Number::is_f64).and_then(|it| it.as_f64()) {
        Some(float) => {
            open(hasher, b'd', 8);
            hasher.update(float.to_be_bytes());
        }
        None => text(hasher, b'i', written),
    }
    Ok(())
}

fn field(fields: &Fields<'_>, name: &str) -> Option<usize> {
    fields.binary_search_by(|(key, _)| key.as_ref().cmp(name)).ok().map(|at| fields[at].1)
}

impl<'a> Hashing<'a> {
    fn all(&self, parts: impl IntoIterator<Item = usize>) -> Result<Digest> {
        let mut hasher = Sha256::new();
        parts.into_iter().try_for_each(|part| self.feed(&mut hasher, part))?;
        Ok(Digest(hasher.finalize().into()))
    }

    /// Whether to leave out a part, given whether it is one that only a fingerprint covers.
    fn leaves_out(&self, is_only_for_fingerprint: bool) -> bool {
        self.left_something_out.set(self.left_something_out.get() || is_only_for_fingerprint);
        is_only_for_fingerprint && !self.is_fingerprint
    }

    fn leaves_out_default(&self, part: usize) -> bool {
        let is_default = || self.scan.fields(part).is_ok_and(|it| self.string(&it, "$").as_deref() == Some("default"));
        self.leaves_out(self.scan.may_have_tags && self.scan.kind(part) == b'{' && is_default())
    }

    fn string(&self, fields: &Fields<'_>, name: &str) -> Option<Cow<'a, str>> {
        self.scan.string(field(fields, name).filter(|part| self.scan.kind(*part) == b'"')?).ok()
    }

    fn feed(&self, hasher: &mut Sha256, part: usize) -> Result<()> {
        match self.scan.kind(part) {
            kind @ (b'n' | b't' | b'f') => open(hasher, kind, 0),
            b'"' => text(hasher, b's', &self.scan.string(part)?),
            b'[' => {
                let kept = self.scan.parts(part).zip(1..).filter(|(item, _)| !self.leaves_out_default(*item));
                let length = kept.last().map_or(0, |(_, length)| length);
                open(hasher, b'a', length);
                self.scan.parts(part).take(length).try_for_each(|item| self.feed(hasher, item))?;
            }
            b'{' => self.feed_object(hasher, self.scan.fields(part)?)?,
            _ => number(hasher, self.scan.part(part))?,
        }
        Ok(())
    }

    fn feed_object(&self, hasher: &mut Sha256, fields: Fields<'_>) -> Result<()> {
        match (self.string(&fields, "$").as_deref(), field(&fields, "v")) {
            // It cannot be left out here, as in the middle of an array, so it is written as `{"$":"undefined"}`.
            (Some("default"), _) if self.leaves_out(true) => {
                open(hasher, b'o', 1);
                ["$", "undefined"].iter().for_each(|it| text(hasher, b's', it));
            }
            (Some("default" | "secret"), Some(content)) => self.feed(hasher, content)?,
            (Some("default" | "secret"), None) => open(hasher, b'n', 0),
            (Some("history"), Some(items)) if self.scan.kind(items) == b'[' => {
                self.feed_history(hasher, self.string(&fields, "after").as_deref(), items)?;
            }
            (tag, _) => self.feed_fields(hasher, tag, fields)?,
        }
        Ok(())
    }

    fn feed_fields(&self, hasher: &mut Sha256, tag: Option<&str>, mut fields: Fields<'_>) -> Result<()> {
        fields.retain(|(key, value)| match tag {
            None => !self.leaves_out_default(*value),
            Some(tag) => {
                let is_a_name = matches!((tag, key.as_ref()), ("enum", "name") | ("tuple", "fields"));
                !is_incidental(key) && !self.leaves_out(is_a_name)
            }
        });
        open(hasher, b'o', fields.len());
        for (key, value) in fields {
            text(hasher, b's', &key);
            match (tag, key.as_ref(), self.scan.kind(value)) {
                (Some("set" | "frozenset"), "v", b'[') => self.feed_unordered(hasher, value, 1)?,
                (Some("map"), "v", b'[') => self.feed_unordered(hasher, value, 2)?,
                _ => self.feed(hasher, value)?,
            }
        }
        Ok(())
    }

    fn feed_unordered(&self, hasher: &mut Sha256, flat: usize, width: usize) -> Result<()> {
        let (mut parts, mut members) = (self.scan.parts(flat).peekable(), Vec::new());
        while parts.peek().is_some() {
            members.push(self.all(parts.by_ref().take(width))?);
        }
        members.sort_unstable();
        open(hasher, b'u', members.len());
        members.iter().for_each(|member| hasher.update(member.0));
        Ok(())
    }

    fn feed_history(&self, hasher: &mut Sha256, after: Option<&str>, items: usize) -> Result<()> {
        let (mut chain, mut length) = (NO_ITEMS, 0);
        if let Some(id) = after {
            let known = self.histories.get(id);
            let known = known.ok_or_else(|| Error::Invalid("the value has only a part of a history".to_owned()))?;
            let (digest, fingerprint) = known.hashes();
            let is_loose = self.leaves_out(fingerprint.is_some());
            (chain, length) = (fingerprint.filter(|_| !is_loose).unwrap_or(digest), known.len());
        }
        for item in self.scan.parts(items) {
            (chain, length) = (link(chain, self.all([item])?), length + 1);
        }
        open(hasher, b'h', length);
        hasher.update(chain.0);
        Ok(())
    }
}
