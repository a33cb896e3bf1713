//! What the operations that people use return.

use onceward_core::run::{CallKind, Origin, Status};
use onceward_core::{Outcome, RunId, Seq, Timestamp, Value, Wait, WaitKind};
use serde::{Deserialize, Serialize};

/// How a run stands. `state` is its latest checkpoint, and `entries` the length of its journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunView {
    pub id: RunId,
    pub agent: String,
    pub status: Status,
    pub input: Value,
    pub waits: Vec<Wait>,
    pub state: Option<Value>,
    pub outcome: Option<Outcome>,
    pub entries: u64,
    pub started: Timestamp,
    pub updated: Timestamp,
    pub forked_from: Option<Origin>,
    pub calls: Vec<CallView>,
}

/// A call, and how it ended if it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallView {
    pub seq: Seq,
    pub kind: CallKind,
    pub name: String,
    pub args: Value,
    pub outcome: Option<Outcome>,
}

/// An effect that has happened. `undo` says whether the run at hand undoes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EffectView {
    pub completed: Origin,
    pub name: String,
    pub args: Value,
    pub outcome: Outcome,
    pub undoable: bool,
    pub undo: bool,
}

/// The entry that a run now goes on from, and the effects since then, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rewound {
    pub at: Seq,
    pub left_behind: Vec<EffectView>,
}

/// What a cancelled run had done. Effects `in_flight` are still executing, and will have their outcomes recorded.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cancellation {
    pub happened: Vec<EffectView>,
    pub in_doubt: Vec<Wait>,
    pub in_flight: Vec<Wait>,
}

/// One page of runs. If there may be more, `next` says where to go on from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunPage {
    pub runs: Vec<RunSummary>,
    pub next: Option<u64>,
}

/// A run in a list.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunSummary {
    pub id: RunId,
    pub agent: String,
    pub status: Status,
    pub waits: Vec<WaitKind>,
    pub entries: u64,
    pub updated: Timestamp,
}

/// What was checked, and under which public key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    pub ledger: String,
    pub public_key: String,
    pub journals: u64,
    pub entries: u64,
}
