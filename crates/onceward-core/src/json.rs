//! Reading and writing JSON that may hold large values, without copying them more than once.

use std::io;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, MapAccess};
use serde::{Deserializer, Serialize};
use serde_json::de::StrRead;

use crate::{Error, Result};

/// Its JSON.
pub fn write(value: &impl Serialize) -> Result<String> {
    let mut text = Text(Vec::with_capacity(128));
    serde_json::to_writer(&mut text, value).map_err(Error::internal)?;
    String::from_utf8(text.0).map_err(Error::internal)
}

/// How long its JSON would be. A [`Value`](crate::Value) of any size takes no time to count.
pub fn size(value: &impl Serialize) -> usize {
    let mut count = Count(0);
    serde_json::to_writer(&mut count, value).ok();
    count.0
}

/// Reads as `{"name": content}` would, which is how the variant of an enum is written. The caller bounds the depth.
pub fn variant<'a>(name: &'a str, content: &'a str) -> impl Deserializer<'a, Error = serde_json::Error> {
    let mut content = serde_json::Deserializer::from_str(content);
    content.disable_recursion_limit();
    MapAccessDeserializer::new(Variant { name: Some(name), content })
}

struct Variant<'a> {
    name: Option<&'a str>,
    content: serde_json::Deserializer<StrRead<'a>>,
}

impl<'a> MapAccess<'a> for Variant<'a> {
    type Error = serde_json::Error;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> serde_json::Result<Option<K::Value>> {
        self.name.take().map(|name| seed.deserialize(StrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> serde_json::Result<V::Value> {
        let value = seed.deserialize(&mut self.content)?;
        self.content.end().map(|()| value)
    }
}

/// A plain `Vec` would take a large value exactly, and then double for the brace that follows it.
struct Text(Vec<u8>);

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.0.capacity() - self.0.len() {
            self.0.reserve(bytes.len() + bytes.len() / 16);
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Count(usize);

impl io::Write for Count {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
