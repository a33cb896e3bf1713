//! Between Rust's types and recorded values, by way of serde's JSON.

use ciborium::Value as Cbor;
use onceward_core::run::Attempt;
use onceward_core::{Error, Json, Limits, Outcome, Result, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::history;

pub(super) fn encode<T: Serialize + ?Sized>(value: &T, limits: &Limits) -> Result<Value> {
    let (json, histories) = history::beside(Vec::new(), || serde_json::to_value(value));
    let json = json.map_err(|error| Error::Invalid(format!("the value cannot be recorded: {error}")))?;
    let encoded = history::joined(Value::from_plain(json, limits)?, &histories, limits)?;
    // serde_json writes NaN and the infinities as null without a word. CBOR keeps them, so there they can be found.
    if encoded.outline().contains("null")
        && let Some(path) = history::beside(Vec::new(), || Cbor::serialized(value)).0.ok().as_ref().and_then(non_finite)
    {
        return Err(Error::Invalid(format!("the value cannot be recorded: value{path} is not a finite number")));
    }
    Ok(encoded)
}

fn non_finite(value: &Cbor) -> Option<String> {
    match value {
        Cbor::Float(float) => (!float.is_finite()).then(String::new),
        Cbor::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| Some(format!("[{at}]{}", non_finite(item)?)))
        }
        Cbor::Map(fields) => fields
            .iter()
            .find_map(|(key, item)| Some(format!(".{}{}", key.as_text().unwrap_or("?"), non_finite(item)?))),
        _ => None,
    }
}

pub(super) fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    history::decode_apart(value).map_or_else(|| from_plain(value.revealed()?), Ok)
}

pub(super) fn from_plain<T: DeserializeOwned>(json: Json) -> Result<T> {
    let misfit = |error| Error::Invalid(format!("its value is not a {}: {error}", std::any::type_name::<T>()));
    serde_json::from_value(json).map_err(misfit)
}

/// Encodes a value that a replay will have to read back.
pub(super) fn encode_result<T: Serialize + DeserializeOwned>(value: &T, limits: &Limits) -> Result<Value> {
    let encoded = encode(value, limits)?;
    decode::<T>(&encoded).map(|_| encoded)
}

pub(super) fn returned<T: Serialize + DeserializeOwned>(value: &T, limits: &Limits) -> Attempt {
    encode_result(value, limits).map_or_else(|error| Attempt::Unrecordable(error.to_string()), Attempt::Returned)
}

pub(super) fn unwrap<T: DeserializeOwned>(outcome: Outcome) -> Result<T> {
    match outcome {
        Outcome::Result(result) => decode(&result),
        Outcome::Error(failure) => Err(failure.into()),
    }
}
