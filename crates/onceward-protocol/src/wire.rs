//! Operations and replies as JSON text. Their names travel apart from their bodies: in a URL, say.

use onceward_core::{Error, Limits, Result, json};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

/// The header that carries a server's time, in milliseconds since 1970.
pub const TIME_HEADER: &str = "x-onceward-time";

/// The content of an enum's variant, such as an [`Operation`](crate::Operation), without its name.
pub fn body(variant: &impl Serialize) -> Result<String> {
    let mut text = json::write(variant)?;
    text.pop();
    text.drain(..text.find(':').map_or(0, |colon| colon + 1));
    Ok(text)
}

/// The reverse of [`body`].
pub fn named<T: DeserializeOwned>(name: &str, body: &str) -> Result<T> {
    check(body)?;
    serde_path_to_error::deserialize(json::variant(name, body)).map_err(|error| at_field(&error, 1))
}

/// Reads JSON, and names the field at fault if it does not fit.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    check(text)?;
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.disable_recursion_limit();
    serde_path_to_error::deserialize(&mut reader).map_err(|error| at_field(&error, 0))
}

/// Refuses all but one piece of JSON that can be walked on the stack.
fn check(text: &str) -> Result<()> {
    let mut roomy = Limits::CEILING;
    (roomy.payload_bytes, roomy.depth) = (usize::MAX, roomy.depth + 16);
    roomy
        .check_text(text)
        .map_err(|_| Error::Invalid(format!("the JSON is nested over {} levels deep", roomy.depth)))?;
    serde_json::from_str::<&RawValue>(text)
        .map(drop)
        .map_err(|error| Error::Invalid(format!("it is not JSON: {error}")))
}

/// The error for a field that does not fit its type, leaving out the first `wrappers` steps of the way to it.
pub fn at_field(error: &serde_path_to_error::Error<impl std::fmt::Display>, wrappers: usize) -> Error {
    let why = error.inner().to_string();
    let why = why.rsplit_once(" at line ").map_or(why.as_str(), |(why, _)| why);
    let missing = why.strip_prefix("missing field `").map(|field| field.trim_end_matches('`').to_owned());
    let steps = error.path().iter().skip(wrappers).filter_map(|segment| match segment {
        Segment::Seq { index } => Some(index.to_string()),
        Segment::Map { key: name } | Segment::Enum { variant: name } => {
            Some(name.replace('~', "~0").replace('/', "~1"))
        }
        Segment::Unknown => None,
    });
    match steps.chain(missing).map(|step| format!("/{step:.64}")).collect::<String>() {
        field if field.is_empty() => Error::Invalid(format!("{why:.300}")),
        field => Error::field(&field, format_args!("{why:.300}")),
    }
}
