//! Where two pieces of plain JSON differ.

use onceward_core::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::extensible::extensible;

extensible! {
    /// One place where two runs differ.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
    pub struct Difference {
        /// A JSON Pointer, such as `/state/city`.
        pub path: String,
        /// What the first has there, if anything.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        pub before: Option<Json>,
        /// What the second has there, if anything.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        pub after: Option<Json>,
        /// Why the two do not show the difference, if they do not.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub note: Option<String>,
    }
}

/// A `null` that is there is not the same as nothing.
fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(field).map(Some)
}

/// The JSON Pointer of `key` within `path`.
pub fn pointer(path: &str, key: &str) -> String {
    format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The places where two values differ.
pub fn differences(before: Json, after: &Json) -> Vec<Difference> {
    let mut found = Vec::new();
    find_differences("", Some(&before), Some(after), &mut found);
    found
}

/// Adds the differences between the two values that are at `path` to `found`.
pub fn find_differences(path: &str, before: Option<&Json>, after: Option<&Json>, found: &mut Vec<Difference>) {
    match (before, after) {
        (Some(Json::Array(old)), Some(Json::Array(new))) => {
            for at in 0..old.len().max(new.len()) {
                find_differences(&format!("{path}/{at}"), old.get(at), new.get(at), found);
            }
        }
        (Some(Json::Object(old)), Some(Json::Object(new))) => {
            for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
                find_differences(&pointer(path, key), old.get(key), new.get(key), found);
            }
        }
        _ if before == after => {}
        _ => {
            found.push(Difference { path: path.to_owned(), before: before.cloned(), after: after.cloned(), note: None })
        }
    }
}
