//! What the operations that people use return.

use std::collections::BTreeMap;

use onceward_core::access::{Caller, Role};
use onceward_core::run::{Assignment, CallKind, Executing, Origin, Status, UnreadSignal};
use onceward_core::{Budget, Cost, Limits, Outcome, RunId, Seq, Time, Timestamp, Value, Wait, WaitKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::extensible::extensible;

extensible! {
    /// How a run stands. `state` is its latest checkpoint, and `entries` the length of its journal.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RunView {
        pub id: RunId,
        pub agent: String,
        pub queue: String,
        pub status: Status,
        /// Whether it is queued, and no worker that is present would take it.
        pub unattended: bool,
        /// Its oldest calls, of those that have been executing for ten seconds or more.
        #[serde(default)]
        pub executing: Vec<Executing>,
        pub input: Value,
        pub waits: Vec<Wait>,
        /// The signals that it has been sent and has not received. Once it has ended, it never will.
        #[serde(default)]
        pub unread_signals: Vec<UnreadSignal>,
        pub state: Option<Value>,
        pub outcome: Option<Outcome>,
        pub entries: u64,
        pub started: Timestamp,
        pub updated: Timestamp,
        pub forked_from: Option<Origin>,
        /// The run that started it, if it is a child.
        pub parent: Option<RunId>,
        /// What its own calls have cost.
        pub spent: Cost,
        /// The budgets over it, outermost first. A past moment has none.
        pub budgets: Vec<Balance>,
        pub calls: Vec<CallView>,
        /// An outline of each file in its workspace, by path, if calls were asked for too.
        pub files: BTreeMap<String, String>,
    }
}

extensible! {
    /// The budget that `run` was given, and what the runs that share it have spent or reserved.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct Balance {
        pub run: RunId,
        pub limit: Budget,
        pub spent: Cost,
    }
}

extensible! {
    /// A run in a tree, `depth` levels below the top. `latest` is the last call that it had made.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct TreeNode {
        pub depth: usize,
        pub id: RunId,
        pub agent: String,
        pub status: Status,
        pub waits: Vec<WaitKind>,
        pub latest: Option<String>,
        pub spent: Cost,
    }
}

extensible! {
    /// A signal's entry, and the cursor from which whatever the run emits in reply will come.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
    pub struct Signalled {
        pub seq: Seq,
        pub cursor: u64,
    }
}

extensible! {
    /// A call, and how it ended if it has.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct CallView {
        pub seq: Seq,
        pub kind: CallKind,
        pub name: String,
        pub args: Value,
        pub outcome: Option<Outcome>,
    }
}

extensible! {
    /// An effect that has happened. `undo` says whether the run at hand undoes it.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct EffectView {
        pub completed: Origin,
        pub name: String,
        pub qualified: Option<String>,
        pub args: Value,
        pub outcome: Outcome,
        pub undoable: bool,
        pub undo: bool,
    }
}

/// What an edit would change, and the entry that holds it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Original {
    pub at: Seq,
    pub value: Value,
}

extensible! {
    /// The entry that a run now goes on from, and the effects since then, oldest first.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct Rewound {
        pub at: Seq,
        pub left_behind: Vec<EffectView>,
    }
}

extensible! {
    /// What a cancelled run had done. Effects `in_flight` are still executing, and will have their outcomes recorded.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct Cancellation {
        pub happened: Vec<EffectView>,
        pub in_doubt: Vec<Wait>,
        pub in_flight: Vec<Wait>,
        /// How many unfinished runs below it were cancelled with it.
        pub descendants: u64,
    }
}

/// One page of runs. If there may be more, `next` says where to go on from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RunPage {
    pub runs: Vec<RunSummary>,
    pub next: Option<u64>,
}

extensible! {
    /// A run in a list.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RunSummary {
        pub id: RunId,
        pub agent: String,
        pub queue: String,
        pub status: Status,
        /// Whether it is queued, and no worker that is present would take it.
        pub unattended: bool,
        /// Its oldest calls, of those that have been executing for ten seconds or more.
        #[serde(default)]
        pub executing: Vec<Executing>,
        pub waits: Vec<WaitKind>,
        pub spent: Cost,
        pub entries: u64,
        pub updated: Timestamp,
        pub forked_from: Option<Origin>,
        /// The run at the top of its tree, unless that is itself.
        pub root: Option<RunId>,
    }
}

/// Runs that stand alike, and that last changed in the period from `since`. `usd` is for charts, and is not exact.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TallyView {
    pub since: Timestamp,
    pub status: Status,
    pub waits: Vec<WaitKind>,
    pub runs: u64,
    pub entries: u64,
    pub tokens: u64,
    pub usd: f64,
    /// When the oldest of the calls that they are known to be executing began.
    pub executing_since: Option<Timestamp>,
}

/// A worker that is present. Its `id` is the entry of its start, in the journal `system`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkerView {
    pub id: Seq,
    pub name: String,
    pub since: Time,
    pub takes: Vec<Assignment>,
}

/// An API key. The `key` itself is there only in the reply that made it.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct KeyView {
    pub name: String,
    pub role: Role,
    pub owner: String,
    pub issued: Time,
    pub revoked: bool,
    pub key: Option<String>,
}

impl std::fmt::Debug for KeyView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeyView").field("name", &self.name).field("role", &self.role).finish_non_exhaustive()
    }
}

/// A token, and when it stops working.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub token: String,
    pub expires: Timestamp,
}

impl std::fmt::Debug for TokenView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TokenView").field("expires", &self.expires).finish_non_exhaustive()
    }
}

/// One page of keys.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyPage {
    pub items: Vec<KeyView>,
    pub next_cursor: Option<String>,
}

/// What a caller needs to know of an engine before it begins.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Welcome {
    pub caller: Caller,
    pub ledger: String,
    pub public_key: String,
    /// Why no effect may begin, if none may.
    pub hold: Option<String>,
    pub limits: Limits,
}
