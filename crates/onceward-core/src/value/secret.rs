//! Keeping secrets out of the ledger, and out of sight.
//!
//! A secret is whatever an SDK has wrapped in the tag `secret`, and the password of any URL in any string. A call's
//! arguments are only ever compared, so there each secret is replaced by the tag `masked`, which holds its digest. An
//! input or a result must come back whole, so there it is stored, and only hidden from the plain view.

use std::borrow::Cow;
use std::ops::Range;

use memchr::memmem;
use serde_json::json;

use super::{History, Json, Value, digest, read_bounded, tag_of};
use crate::{Limits, Result};

/// What is shown in the place of a secret.
pub(super) const MASK: &str = "***";

impl Value {
    /// The same value with a digest in the place of each secret. It can still be compared with others.
    pub fn masked(&self) -> Result<Self> {
        let has_secret = may_contain_secret(self.outline());
        if !has_secret && self.histories().all(|history| history.masked().id() == history.id()) {
            return Ok(self.clone());
        }
        let mut outline = read_bounded(self.outline())?;
        mask(&mut outline, &self.0.histories)?;
        let outline = Self::parse(outline.to_string(), &Limits::CEILING)?;
        if self.0.histories.is_empty() {
            return Ok(outline);
        }
        outline.reading_histories(|it| {
            it.on(self.histories().find(|history| Some(history.id()) == it.after).map(History::masked).cloned())
        })
    }

    /// The same value with the passwords of its URLs gone for good.
    pub(crate) fn without_passwords(&self) -> Result<Self> {
        if !may_contain_secret(&self.whole()) {
            return Ok(self.clone());
        }
        let mut tree = self.tree()?;
        hide_in(&mut tree, false);
        Self::parse(tree.to_string(), &Limits::CEILING)
    }
}

/// A quick look at JSON text, which spares most values a walk.
pub(super) fn may_contain_secret(text: &str) -> bool {
    memmem::find(text.as_bytes(), br#""secret""#).is_some() || !passwords(text).is_empty()
}

/// Replaces each secret with what people are shown of it.
pub(super) fn hide(json: &mut Json) {
    hide_in(json, true);
}

fn hide_in(json: &mut Json, also_tagged: bool) {
    if also_tagged && tag_of(json) == Some("secret") {
        *json = MASK.into();
    }
    match json {
        Json::String(text) => *text = hide_passwords(text).into_owned(),
        Json::Array(items) => items.iter_mut().for_each(|item| hide_in(item, also_tagged)),
        Json::Object(fields) => {
            fields.values_mut().for_each(|field| hide_in(field, also_tagged));
            if fields.keys().any(|key| !passwords(key).is_empty()) {
                let hidden = |(key, field): (String, _)| (hide_passwords(&key).into_owned(), field);
                *fields = std::mem::take(fields).into_iter().map(hidden).collect();
            }
        }
        _ => {}
    }
}

fn mask(json: &mut Json, histories: &[(usize, History)]) -> Result<()> {
    let is_secret = match &*json {
        Json::String(text) => !passwords(text).is_empty(),
        Json::Object(_) if tag_of(json) == Some("masked") => return Ok(()),
        Json::Object(fields) => tag_of(json) == Some("secret") || fields.keys().any(|key| !passwords(key).is_empty()),
        _ => false,
    };
    match json {
        _ if is_secret => {
            let (digest, _) = digest::of_tree(json, histories)?;
            hide(json);
            *json = json!({"$": "masked", "v": json.take(), "digest": digest});
        }
        Json::Array(items) => items.iter_mut().try_for_each(|item| mask(item, histories))?,
        Json::Object(fields) => fields.values_mut().try_for_each(|field| mask(field, histories))?,
        _ => {}
    }
    Ok(())
}

/// Gives `postgres://shop:***@db/orders` for `postgres://shop:hunter2@db/orders`, wherever that is in `text`.
pub fn hide_passwords(text: &str) -> Cow<'_, str> {
    replace_passwords(text, |_| MASK.to_owned())
}

pub(super) fn replace_passwords(text: &str, mut replace: impl FnMut(&str) -> String) -> Cow<'_, str> {
    let (mut hidden, mut done) = (String::new(), 0);
    for password in passwords(text) {
        if password.start >= done {
            hidden.extend([&text[done..password.start], &replace(&text[password.clone()])]);
        }
        done = done.max(password.end);
    }
    if done == 0 { text.into() } else { (hidden + &text[done..]).into() }
}

/// Where the passwords of URLs are, in order: before a host, or in a query's `password`.
fn passwords(text: &str) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let length = |from: usize, also_ends: &[u8]| {
        let ends = |byte: &u8| byte.is_ascii_whitespace() || b"\"<>".contains(byte) || also_ends.contains(byte);
        bytes[from..].iter().take_while(|byte| !ends(byte)).count()
    };
    let before_host = memmem::find_iter(bytes, b"://").filter_map(|scheme_end| {
        let start = scheme_end + 3;
        let (user, password) = text[start..start + length(start, b"/")].rsplit_once('@')?.0.split_once(':')?;
        // In `host:8080?to=a@b`, what looks like a password is a port and a query.
        let is_port = password.split_once(['?', '#']).is_some_and(|(port, _)| port.parse::<u16>().is_ok());
        let at = start + user.len() + 1;
        (!user.contains(['?', '#', '[', ',', ';', '|', '\'']) && !is_port).then_some(at..at + password.len())
    });
    let in_query = memmem::find_iter(bytes, b"password=")
        .filter(|at| text[..*at].ends_with(['?', '&']))
        .map(|at| at + "password=".len())
        .map(|at| at..at + length(at, b"&?'"));
    let mut found: Vec<_> = before_host.chain(in_query).filter(|it| !["", MASK].contains(&&text[it.clone()])).collect();
    found.sort_unstable_by_key(|password| password.start);
    found
}
