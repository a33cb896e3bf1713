//! Checking values against JSON Schemas. No reference in a schema is ever fetched.

use onceward_core::{Error, Json, Result, Value, brief};

pub(crate) struct Schema(jsonschema::Validator);

impl Schema {
    pub(crate) fn new(schema: &Json) -> Result<Self> {
        let built = jsonschema::options().should_validate_formats(false).build(schema);
        built.map(Self).map_err(|error| Error::Invalid(format!("the JSON Schema cannot be used: {error}")))
    }

    /// The ways in which `value` breaks the schema, each as a JSON Pointer and a complaint.
    pub(crate) fn problems(&self, value: &Value) -> Result<Vec<(String, String)>> {
        let plain = value.for_schema()?;
        let problem = |error: jsonschema::ValidationError<'_>| {
            (error.instance_path().to_string(), error.masked_with(brief(error.instance())).to_string())
        };
        Ok(self.0.iter_errors(&plain).map(problem).collect())
    }
}

/// The core's [`Validate`](onceward_core::run::Validate).
pub(crate) fn validate(schema: &Value, value: &Value) -> Result<Vec<(String, String)>> {
    Schema::new(&schema.plain()?)?.problems(value)
}
