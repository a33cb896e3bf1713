//! What the operations on memory take and return.

use onceward_core::memory::Held;
use onceward_core::{Outcome, Timestamp, Value};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which keys of a namespace to read.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Key(String),
    /// Those that begin with `prefix`, going on from the `next` of an earlier page.
    Keys {
        prefix: String,
        after: Option<String>,
    },
}

/// A key, its value, and when that was written.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemoryItem {
    pub key: String,
    pub value: Value,
    pub updated: Timestamp,
}

/// Some keys in order, and the key to go on after if there are more.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemoryPage {
    pub items: Vec<MemoryItem>,
    pub next: Option<String>,
}

/// Which update of an effect's function this is. A later attempt of the effect names its updates in the same way, so
/// each of them is made once.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EffectUpdate {
    /// The key that every attempt of the effect carries.
    pub effect: String,
    /// How many times this attempt has already updated the same key of the same namespace.
    pub earlier: u32,
    /// Whether this attempt has put or deleted that key, which leaves nothing of an earlier attempt's updates.
    pub has_overwritten: bool,
}

/// What came of a write to memory from outside a run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Remembering {
    /// It has this outcome. An update's result is the new value.
    Done(Outcome),
    /// Nothing was written. The update's function must be given this, and the write asked for again.
    Compute(Held),
}
