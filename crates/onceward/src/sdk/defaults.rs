//! Marking the fields of structs that hold their type's default, so that a call recorded before such a field was added
//! is still the same call.
//!
//! JSON does not tell a struct from a map, and a map with one more entry is another value. So this walks a value a
//! second time, beside its JSON, to see where the structs are.

use onceward_core::{Json, Limits, Value};
use serde::{Serialize, Serializer, ser};
use serde_json::{Error, json};

/// The encoding of `value` with its empty fields marked as defaults, if it has any.
pub(super) fn marked<T: Serialize + ?Sized>(value: &T, limits: &Limits) -> Option<Value> {
    let encoded = super::codec::encode(value, limits).ok()?;
    let mut json: Json = serde_json::from_str(encoded.outline()).ok()?;
    let (walked, histories) = super::history::beside(Vec::new(), || value.serialize(Marker::at_top(&mut json)));
    walked.ok()?;
    Value::from_outline(json.to_string(), &histories, &Limits::CEILING).ok().filter(|marked| *marked != encoded)
}

/// Whether it is what `None`, or `#[serde(default)]` on one of the standard types, comes to.
fn is_empty(json: &Json) -> bool {
    match json {
        Json::Null => true,
        Json::Bool(truth) => !truth,
        Json::Number(number) => number.as_f64() == Some(0.0),
        Json::String(text) => text.is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(fields) => fields.values().all(|field| field["$"] == "default"),
    }
}

/// What a value turned out to be. `Some(0)` is written as a zero, and is no default.
#[derive(PartialEq)]
enum Walked {
    Some,
    Other,
}

struct Marker<'a> {
    /// The JSON of the value that is being walked. There is none inside a tag, which is left alone.
    json: Option<&'a mut Json>,
    /// The position of its next item or entry.
    next: usize,
}

impl<'a> Marker<'a> {
    fn at_top(json: &'a mut Json) -> Self {
        Self { json: Some(json), next: 0 }
    }

    fn at(json: Option<&'a mut Json>) -> Self {
        Self { json: json.filter(|it| it.get("$").is_none()), next: 0 }
    }

    fn variant(self, name: &str) -> Self {
        Self::at(self.json.and_then(|json| json.get_mut(name)))
    }

    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.next += 1;
        value.serialize(Marker::at(self.json.as_deref_mut().and_then(|json| json.get_mut(self.next - 1)))).map(drop)
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Error> {
        let Some(field) = self.json.as_deref_mut().and_then(|json| json.get_mut(name)) else { return Ok(()) };
        if value.serialize(Marker::at(Some(field)))? == Walked::Other && is_empty(field) {
            *field = json!({"$": "default", "given": true, "v": field.take()});
        }
        Ok(())
    }
}

/// Defines the methods that have nothing to do, or that only go on with the same marker.
macro_rules! methods {
    ($returns:ty, |$marker:ident| $result:expr, $($name:ident($($argument:ty),*))*) => {$(
        fn $name(self, $(_: $argument),*) -> Result<$returns, Error> {
            let $marker = self;
            Ok($result)
        }
    )*};
}

impl Serializer for Marker<'_> {
    type Ok = Walked;
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    methods! { Walked, |_marker| Walked::Other,
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_none() serialize_unit() serialize_unit_struct(&'static str)
        serialize_unit_variant(&'static str, u32, &'static str)
    }
    methods! { Self, |marker| marker,
        serialize_seq(Option<usize>) serialize_tuple(usize) serialize_tuple_struct(&'static str, usize)
        serialize_map(Option<usize>) serialize_struct(&'static str, usize)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Walked, Error> {
        value.serialize(self).map(|_| Walked::Some)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<Walked, Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<Walked, Error> {
        value.serialize(self.variant(variant))
    }

    fn serialize_tuple_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Self, Error> {
        Ok(self.variant(variant))
    }

    fn serialize_struct_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Self, Error> {
        Ok(self.variant(variant))
    }
}

/// Implements the traits for the parts of a sequence or a struct.
macro_rules! parts {
    ($($kind:ident::$method:ident($($name:ident)?) => $walk:ident;)*) => {$(
        impl ser::$kind for Marker<'_> {
            type Ok = Walked;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<(), Error> {
                self.$walk($($name,)? value)
            }

            fn end(self) -> Result<Walked, Error> {
                Ok(Walked::Other)
            }
        }
    )*};
}

parts! {
    SerializeSeq::serialize_element() => item;
    SerializeTuple::serialize_element() => item;
    SerializeTupleStruct::serialize_field() => item;
    SerializeTupleVariant::serialize_field() => item;
    SerializeStruct::serialize_field(name) => field;
    SerializeStructVariant::serialize_field(name) => field;
}

impl ser::SerializeMap for Marker<'_> {
    type Ok = Walked;
    type Error = Error;

    /// Keys and values that come apart are not followed.
    fn serialize_key<T: Serialize + ?Sized>(&mut self, _: &T) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, _: &T) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_entry<K: Serialize + ?Sized, V: Serialize + ?Sized>(
        &mut self,
        key: &K,
        value: &V,
    ) -> Result<(), Error> {
        let key = match serde_json::to_value(key)? {
            Json::String(text) => text,
            other => other.to_string(),
        };
        value.serialize(Marker::at(self.json.as_deref_mut().and_then(|json| json.get_mut(&key)))).map(drop)
    }

    fn end(self) -> Result<Walked, Error> {
        Ok(Walked::Other)
    }
}
