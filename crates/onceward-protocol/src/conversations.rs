//! Conversations, and the replies to their messages.

use onceward_core::run::{Task, WhenBusy};
use onceward_core::{Outcome, Seq, Value, Wait};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Chunk;

/// What a conversation's code declares: how to start it, and the JSON Schema of its messages.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Opening {
    pub task: Task,
    pub busy: WhenBusy,
    pub schema: Value,
}

/// How a conversation stands. A message is known by the entry that sent it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ConversationView {
    /// Its state after the last turn that completed, unless it has never been driven.
    pub checkpoint: Option<CheckpointView>,
    /// The messages that have no reply yet, oldest first.
    pub open: Vec<Seq>,
    /// The latest message before those.
    pub last_ended: Option<Seq>,
}

/// A state, with its version and whether a person wrote it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CheckpointView {
    pub state: Value,
    pub version: u32,
    pub by_hand: bool,
}

/// Some of a reply's stream, and the `cursor` to go on from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReplyPage {
    pub chunks: Vec<Chunk>,
    pub cursor: u64,
    /// It is `Pending` for as long as there are chunks to read.
    pub standing: ReplyStanding,
    /// For a caller that `drives`: whether nobody is driving the conversation, and no worker would.
    pub is_unattended: bool,
    /// The entry in which the message's turn began, if it has.
    pub began: Option<Seq>,
    /// The entry that holds the reply. After an edit inside the turn, that is not the first one that ended it.
    pub ended: Option<Seq>,
}

/// How a reply stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplyStanding {
    /// It is on its way.
    Pending,
    /// Its turn, or one before it, cannot go on until somebody ends one of these waits.
    Waiting(Vec<Wait>),
    /// Its turn has returned or raised. After an interruption the error's class is `onceward.Cancelled`.
    Ended(Outcome),
}
