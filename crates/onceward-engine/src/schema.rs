//! Checking values against JSON Schemas. No reference in a schema is ever fetched.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind;
use onceward_core::{Error, Json, Result, Value, brief};

/// A JSON Schema that is ready to be applied.
pub struct Schema(jsonschema::Validator);

impl Schema {
    /// Refuses one that is malformed, or that would take too long to apply.
    pub fn new(schema: &Json) -> Result<Self> {
        if Expansion::default().size(schema, schema, 0).is_none() {
            return Err(Error::Invalid("the JSON Schema cannot be used: its references make it too large or too deep, or lie under an $id of their own".to_owned()));
        }
        let built = jsonschema::options().offline().should_validate_formats(false).build(schema);
        built.map(Self).map_err(|error| Error::Invalid(format!("the JSON Schema cannot be used: {error}")))
    }

    /// The ways in which `value` breaks the schema, each as a JSON Pointer and a complaint.
    pub fn problems(&self, value: &Value) -> Result<Vec<(String, String)>> {
        Ok(self.0.iter_errors(&value.for_schema()?).map(describer(value)).collect())
    }

    /// The first of them. To list them all can take hundreds of times the value's size.
    fn first_problem(&self, value: &Value) -> Result<Option<(String, String)>> {
        Ok(self.0.validate(&value.for_schema()?).err().map(describer(value)))
    }
}

/// Words the errors in `value` without quoting its secrets.
fn describer(value: &Value) -> impl Fn(ValidationError<'_>) -> (String, String) {
    let shown = OnceCell::new();
    move |error| {
        let path = match error.kind() {
            ValidationErrorKind::Required { property: Json::String(name) } => error.instance_path().join(name),
            _ => error.instance_path().clone(),
        };
        // A value that is itself inside a secret is not in the plain view at all.
        let shown = shown.get_or_init(|| value.plain().unwrap_or_default()).pointer(error.instance_path().as_str());
        (path.to_string(), error.masked_with(shown.map_or("***".to_owned(), brief)).to_string())
    }
}

/// Measures a schema as if its references were written out. A few lines that each refer twice to the next would take
/// years to apply, and a long chain of them would overflow the stack.
#[derive(Default)]
struct Expansion<'a> {
    /// A reference that is being followed counts as nothing, so that a schema may be recursive.
    sizes: HashMap<&'a str, u64>,
    /// References that are not plain pointers. What they lead to is not known, so there may be only a few.
    opaque: u64,
}

impl<'a> Expansion<'a> {
    const MAX_SIZE: u64 = 1_000_000;
    const MAX_DEPTH: usize = 512;
    const MAX_OPAQUE: u64 = 16;

    fn size(&mut self, root: &'a Json, part: &'a Json, depth: usize) -> Option<u64> {
        let mut size = 1;
        for item in part.as_array().into_iter().flatten() {
            size += self.size(root, item, Self::deeper(depth)?)?;
        }
        for (keyword, inner) in part.as_object().into_iter().flatten() {
            size += match (keyword.as_str(), inner.as_str()) {
                // It would change what the pointers under it mean.
                ("$id", Some(_)) if !std::ptr::eq(part, root) && part.to_string().contains("\"$ref\"") => return None,
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(reference)) => self.follow(root, reference, depth)?,
                _ => self.size(root, inner, Self::deeper(depth)?)?,
            };
        }
        (size <= Self::MAX_SIZE).then_some(size)
    }

    fn follow(&mut self, root: &'a Json, reference: &'a str, depth: usize) -> Option<u64> {
        let Some(target) = reference.strip_prefix('#').filter(|it| !it.contains('%')).and_then(|it| root.pointer(it))
        else {
            self.opaque += 1;
            return (self.opaque <= Self::MAX_OPAQUE).then_some(0);
        };
        if let Some(size) = self.sizes.get(reference) {
            return Some(*size);
        }
        self.sizes.insert(reference, 0);
        let size = self.size(root, target, Self::deeper(depth)?)?;
        self.sizes.insert(reference, size);
        Some(size)
    }

    fn deeper(depth: usize) -> Option<usize> {
        (depth < Self::MAX_DEPTH).then_some(depth + 1)
    }
}

/// The core's [`Validate`](onceward_core::run::Validate).
pub(crate) fn validate(schema: &Value, value: &Value, before: Option<&Value>) -> Result<Option<(String, String)>> {
    let schema = Schema::new(&schema.revealed()?)?;
    match (schema.first_problem(value)?, before) {
        (Some(_), Some(before)) if schema.first_problem(before)?.is_some() => {
            let known: HashSet<_> = schema.problems(before)?.into_iter().collect();
            Ok(schema.problems(value)?.into_iter().find(|problem| !known.contains(problem)))
        }
        (first, _) => Ok(first),
    }
}
