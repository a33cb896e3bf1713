//! The JSON Schema of an effect's result, as far as its type's `Deserialize` tells: which kind of JSON it is read from.

use std::fmt;

use onceward_core::{Limits, Value};
use serde::de::{self, DeserializeOwned, Visitor};
use serde_json::json;

pub(super) fn of<T: DeserializeOwned>() -> Option<Value> {
    let Asked(kinds) = T::deserialize(Question).err()?;
    Value::from_plain(json!({"type": kinds?}), &Limits::CEILING).ok()
}

/// A deserializer with no data, whose error says what it was asked for.
struct Question;

#[derive(Debug)]
struct Asked(Option<Vec<&'static str>>);

impl fmt::Display for Asked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl std::error::Error for Asked {}

impl de::Error for Asked {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }
}

macro_rules! asks_for {
    ($($kind:literal: $($method:ident($($argument:ty),*))*;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, $(_: $argument,)* _: V) -> Result<V::Value, Asked> {
            Err(Asked(Some(vec![$kind])))
        }
    )*)*};
}

impl<'de> de::Deserializer<'de> for Question {
    type Error = Asked;

    asks_for! {
        "boolean": deserialize_bool();
        "integer": deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64()
            deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64();
        "number": deserialize_f32() deserialize_f64();
        "string": deserialize_char() deserialize_str() deserialize_string();
        "null": deserialize_unit() deserialize_unit_struct(&'static str);
        "array": deserialize_seq() deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize);
        "object": deserialize_map() deserialize_struct(&'static str, &'static [&'static str]);
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Asked> {
        let or_null =
            |kinds: Vec<_>| ["null"].into_iter().chain(kinds.into_iter().filter(|it| *it != "null")).collect();
        visitor.visit_some(self).map_err(|Asked(kinds)| Asked(kinds.map(or_null)))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Asked> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Asked> {
        Err(Asked(None))
    }

    serde::forward_to_deserialize_any! { i128 u128 bytes byte_buf enum identifier ignored_any }
}
