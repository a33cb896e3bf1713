//! Bounds on what users hand in.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Value, has_more_parts};

/// The largest things that are accepted. They bind writing alone: whatever was stored can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of JSON text in one value.
    pub payload_bytes: usize,
    /// Containers within containers in one value.
    pub depth: usize,
    /// Bytes in an id or a name.
    pub name_bytes: usize,
    /// Numbers, strings, keys, lists and objects in one value that a server must look inside.
    #[serde(default = "default_parts")]
    pub parts: usize,
}

fn default_parts() -> usize {
    250_000
}

impl Default for Limits {
    fn default() -> Self {
        Self { payload_bytes: 64 << 20, depth: 128, name_bytes: 512, parts: default_parts() }
    }
}

impl Limits {
    /// How far each limit can be raised. An entry holds up to two values in one database cell, and values are walked on
    /// the stack.
    pub const CEILING: Self = Self { payload_bytes: 384 << 20, depth: 256, name_bytes: 2048, parts: 384 << 20 };

    /// The most bytes that one entry or request may have: a call's arguments, a value and a schema.
    pub fn entry_bytes(&self) -> usize {
        3 * self.payload_bytes + (1 << 20)
    }

    /// Refuses a name that is empty or too long, or that could not be typed back into a command.
    pub fn check_name(&self, what: &str, name: &str) -> Result<()> {
        let problem = if name.is_empty() {
            "is empty".to_owned()
        } else if name.len() > self.name_bytes {
            format!("has {} bytes, over the limit of {} (ONCEWARD_MAX_NAME_BYTES)", name.len(), self.name_bytes)
        } else if name.contains(char::is_control) {
            format!("{name:?} has a control character")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("the {what} {problem}")))
    }

    /// Refuses JSON that is too long or too deeply nested, without parsing it.
    pub fn check_text(&self, text: &str) -> Result<()> {
        self.check_size(text.len())?;
        match crate::value::deeper_than(text, self.depth) {
            true => {
                Err(Error::Invalid(format!("the value is nested over {} levels deep (ONCEWARD_MAX_DEPTH)", self.depth)))
            }
            false => Ok(()),
        }
    }

    /// Refuses a value that would take too much memory to look inside. `what` names it, as in "the answer".
    pub fn check_parts(&self, what: &str, value: &Value) -> Result<()> {
        if value.has_more_parts(self.parts) { Err(self.too_many_parts(what)) } else { Ok(()) }
    }

    /// The same for JSON that has yet to be parsed.
    pub fn check_parts_of_text(&self, what: &str, text: &str) -> Result<()> {
        if has_more_parts(text, self.parts) { Err(self.too_many_parts(what)) } else { Ok(()) }
    }

    fn too_many_parts(&self, what: &str) -> Error {
        Error::Invalid(format!(
            "{what} has over {} parts (numbers, strings, keys, lists and objects), which is the most that the server \
             looks inside; raise ONCEWARD_MAX_PARTS there, or keep large data elsewhere and pass a reference to it",
            self.parts
        ))
    }

    /// Refuses a value of `bytes` bytes if that is too many.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes <= self.payload_bytes {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "the value has {bytes} bytes, over the limit of {} (ONCEWARD_MAX_PAYLOAD_BYTES); keep large data elsewhere \
             and pass a reference to it",
            self.payload_bytes
        )))
    }
}

/// Refuses a name for a key or a contract that could not stand as it is in a URL, a header or a command.
pub fn check_slug(field: &str, name: &str) -> Result<()> {
    let is_plain = name.chars().all(|unit| unit.is_ascii_alphanumeric() || "._-@".contains(unit));
    match is_plain && name.len() <= 64 && name.starts_with(|unit: char| unit.is_ascii_alphanumeric()) {
        true => Ok(()),
        false => Err(Error::field(
            field,
            "it must be up to 64 ASCII letters, digits and . _ - @, and begin with a letter or a digit",
        )),
    }
}
