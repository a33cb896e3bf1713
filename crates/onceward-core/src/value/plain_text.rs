//! Writing a value's plain view as text, for passing it on without building a tree.
//!
//! It reads the same as the tree that [`plain`](super::plain) makes, which a property test checks.

use serde_json::json;

use super::plain::{key_text, untag};
use super::scan::Scan;
use super::secret::{MASK, hide_passwords, may_contain_secret};
use super::{Json, Value, check_readable, read};
use crate::{Digest, Result};

/// A map's key that is longer than this is hashed without being parsed.
const PARSED_KEY_BYTES: usize = 64 << 10;

impl Value {
    /// The [plain view](Self::plain) as one line of JSON.
    pub fn plain_text(&self) -> Result<String> {
        let text = self.whole();
        check_readable(&text).and_then(|()| plain_text(&text, false))
    }

    /// The same for an effect's arguments, for whoever must approve it or look into it. It also has the public attributes
    /// of objects that are not fields, as the effect can read those too.
    pub(crate) fn plain_arguments(&self) -> Result<String> {
        let text = self.whole();
        check_readable(&text).and_then(|()| plain_text(&text, true))
    }
}

/// The depth of `text` is known to be bounded.
pub(super) fn plain_text(text: &str, shows_attributes: bool) -> Result<String> {
    let mut plain = String::new();
    Writer { scan: Scan::new(text)?, shows_attributes }.write(0, &mut plain)?;
    Ok(plain)
}

struct Writer<'a> {
    scan: Scan<'a>,
    shows_attributes: bool,
}

impl Writer<'_> {
    fn write(&self, start: usize, out: &mut String) -> Result<()> {
        let (kind, text) = (self.scan.kind(start), self.scan.part(start));
        match kind {
            b'"' | b'[' | b'{' if is_plain(text) => push_large(out, text),
            b'"' => push_large(out, &json!(hide_passwords(&self.scan.string(start)?)).to_string()),
            b'[' => {
                out.push('[');
                for item in self.scan.parts(start) {
                    separate(out);
                    self.write(item, out)?;
                }
                out.push(']');
            }
            b'{' => match self.tag(start)? {
                Some(tag) => self.write_tagged(&tag, start, out)?,
                None => self.write_object(start, None, out)?,
            },
            _ => out.push_str(text),
        }
        Ok(())
    }

    fn write_tagged(&self, tag: &str, start: usize, out: &mut String) -> Result<()> {
        let content = self.field(start, "v")?.map(|content| (content, self.scan.kind(content)));
        match (tag, content) {
            ("secret", _) => out.push_str(&json!(MASK).to_string()),
            (_, None) => out.push_str("null"),
            ("map", Some((flat, b'['))) => {
                out.push('{');
                for (key, value) in self.scan.pairs(flat) {
                    let mut text = String::new();
                    self.write(key, &mut text)?;
                    match text.len() <= PARSED_KEY_BYTES || text.starts_with('"') {
                        true => write_key(&key_text(read(&text)?), out),
                        false => write_key(&Digest::of(text.as_bytes()).to_string(), out),
                    }
                    self.write(value, out)?;
                }
                out.push('}');
            }
            ("object", Some((fields, b'{'))) if self.shows_attributes && self.tag(fields)?.is_none() => {
                self.write_object(fields, self.field(start, "private")?, out)?;
            }
            (_, Some((string, b'"'))) => {
                let tagged = json!({"$": tag, "v": hide_passwords(&self.scan.string(string)?)});
                push_large(out, &untag(tagged).to_string());
            }
            (_, Some((content, _))) => self.write(content, out)?,
        }
        Ok(())
    }

    fn write_object(&self, start: usize, attributes: Option<usize>, out: &mut String) -> Result<()> {
        out.push('{');
        let fields = self.scan.fields(start)?;
        let find = |name: &str| fields.binary_search_by(|field| (*field.0).cmp(name)).ok().map(|at| fields[at].1);
        for (key, value) in self.scan.pairs(start) {
            let key = self.scan.string(key)?;
            if find(&key) == Some(value) && self.tag(value)?.as_deref() != Some("undefined") {
                write_key(&hide_passwords(&key), out);
                self.write(value, out)?;
            }
        }
        if let Some(attributes) = attributes.filter(|it| self.scan.kind(*it) == b'{') {
            for (name, attribute) in self.scan.pairs(attributes) {
                let name = self.scan.string(name)?;
                if !name.starts_with(['_', '$']) && find(&name).is_none() {
                    write_key(&hide_passwords(&name), out);
                    self.write_attribute(attribute, out)?;
                }
            }
        }
        out.push('}');
        Ok(())
    }

    /// Nothing says whether the text among an object's attributes is secret, so only numbers and truth values are shown.
    fn write_attribute(&self, start: usize, out: &mut String) -> Result<()> {
        let is_tagged_number = matches!(self.tag(start)?.as_deref(), Some("int" | "float" | "decimal"));
        if is_tagged_number || matches!(self.scan.kind(start), b'-' | b'0'..=b'9' | b't' | b'f') {
            return self.write(start, out);
        }
        out.push_str(&json!(MASK).to_string());
        Ok(())
    }

    /// Where the field `name` is, if the part is an object that has one.
    fn field(&self, start: usize, name: &str) -> Result<Option<usize>> {
        let mut found = None;
        if self.scan.kind(start) == b'{' {
            for (key, value) in self.scan.pairs(start) {
                found = (self.scan.string(key)? == name).then_some(value).or(found);
            }
        }
        Ok(found)
    }

    fn tag(&self, start: usize) -> Result<Option<String>> {
        let name =
            |tag| if self.scan.kind(tag) == b'"' { self.scan.string(tag).map(Into::into) } else { Ok(String::new()) };
        self.field(start, "$")?.map(name).transpose()
    }
}

/// Whether a text is its own plain view, and on one line. An escape could spell a tag or a password.
fn is_plain(text: &str) -> bool {
    let bytes = text.as_bytes();
    memchr::memchr3(b'\\', b'\n', b'\r', bytes).is_none() && !text.contains(r#""$""#) && !may_contain_secret(text)
}

/// Leaves room for what follows, for which the string would otherwise double.
fn push_large(out: &mut String, text: &str) {
    out.reserve(text.len() + text.len() / 16);
    out.push_str(text);
}

fn separate(out: &mut String) {
    out.extend((!out.ends_with(['[', '{'])).then_some(','));
}

fn write_key(key: &str, out: &mut String) {
    separate(out);
    out.extend([&Json::from(key).to_string(), ":"]);
}
