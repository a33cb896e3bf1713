//! The states of loops and conversations, which are checked against their own JSON Schemas.

use onceward_core::{Error, Limits, Result, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use crate::CheckedHistories;
use crate::schema::Schema;

/// Encodes the states of one loop or conversation.
pub(super) struct States<'a> {
    name: &'a str,
    limits: &'a Limits,
    pub(super) schema: Value,
    validator: Schema,
    valid: CheckedHistories,
}

impl<'a> States<'a> {
    pub(super) fn of<S: JsonSchema>(name: &'a str, limits: &'a Limits) -> Result<Self> {
        let schema = schemars::schema_for!(S).to_value();
        let (validator, schema) = (Schema::new(&schema)?, Value::from_plain(schema, limits)?);
        Ok(Self { name, limits, schema, validator, valid: CheckedHistories::default() })
    }

    /// Encodes `state`, unless it breaks its schema.
    pub(super) fn checked<S: Serialize + DeserializeOwned>(&self, state: &S) -> Result<Value> {
        let Self { name, limits, schema, validator, valid } = self;
        let encoded = codec::encode_result(state, limits)?;
        // A schema may bound the length of a list, so only one that does not can judge new items by themselves.
        let is_valid = |new: Value| validator.problems(&new).is_ok_and(|problems| problems.is_empty());
        let has_histories = encoded.histories().next().is_some() && !schema.text().contains("Items\":");
        let problems = match has_histories && encoded.abridged(|id| valid.has(id)).is_ok_and(is_valid) {
            true => Vec::new(),
            false => validator.problems(&encoded)?,
        };
        encoded.histories().filter(|_| problems.is_empty()).for_each(|history| valid.add(history));
        match problems.first() {
            Some((path, why)) => Err(Error::Invalid(format!("the state of {name} is invalid at {path:?}: {why}"))),
            None => Ok(encoded),
        }
    }
}
