//! Streams, awaited outcomes, lifecycle events and webhooks.

use onceward_core::notice::Notice;
use onceward_core::run::CallKey;
use onceward_core::{Outcome, Seq, Value, Wait};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::extensible::extensible;

extensible! {
    /// A piece of a run's stream.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
    pub struct Chunk {
        /// Where to go on from, having read it. These count up from 1, with no gaps.
        pub cursor: u64,
        /// Tells the call that emitted it from all others, and is the same on each attempt.
        pub call: String,
        /// That call's name.
        pub name: String,
        pub value: Value,
        /// If set, it has no value, and says that the call is being attempted again: its chunks so far are void.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub superseded: bool,
        /// In a conversation, the entry in which the turn that emitted it began.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub turn: Option<Seq>,
    }
}

/// Chunks as they are written, with the cursor after them, and the calls that have emitted and may not have returned.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StreamBatch {
    pub end: u64,
    pub chunks: Vec<Chunk>,
    pub unfinished: Vec<CallKey>,
}

/// Some of a stream, and the `cursor` to go on from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StreamPage {
    pub chunks: Vec<Chunk>,
    pub cursor: u64,
    /// Whether that is all until somebody acts: the run is over, or waits for a person or a signal.
    pub resting: bool,
    /// Whether the run is over.
    pub ended: bool,
}

/// What came of waiting for a run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// It has completed or failed.
    Ended(Outcome),
    /// It has been cancelled.
    Cancelled,
    /// It cannot go on until somebody ends one of these waits.
    Waiting(Vec<Wait>),
    /// The time is up, and it is still under way.
    Pending,
}

extensible! {
    /// A lifecycle event, and where to go on from having read it.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct EventView {
        pub cursor: u64,
        #[serde(flatten)]
        pub notice: Notice,
    }
}

/// Some events, and the `cursor` to go on from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventPage {
    pub events: Vec<EventView>,
    pub cursor: u64,
}

/// A webhook. It is `behind` by so many events, of any type, and `error` is what its last delivery met.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct WebhookView {
    pub name: String,
    pub url: String,
    pub types: Vec<String>,
    /// The address that its links lead to, if it asks for links.
    #[serde(default)]
    pub links: Option<String>,
    pub behind: u64,
    /// Whether its receiver has answered 410 Gone. Nothing more is then sent to it.
    #[serde(default)]
    pub gone: bool,
    pub error: Option<String>,
    pub secret: Option<String>,
}

impl std::fmt::Debug for WebhookView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WebhookView").field("name", &self.name).finish_non_exhaustive()
    }
}
