//! The operation table: everything that can be asked of an engine, as plain data.
//!
//! The SDKs and the command line reach the engine through [`Client::execute`](crate::Client::execute) alone. They do not know whether it runs in
//! their own process, so any [`Backend`] that can carry these types serves them all.

#![allow(missing_docs, reason = "each operation and view describes its own fields")]

use async_trait::async_trait;
use onceward_core::run::{CallRecord, Ending, Finding, Report, Status};
use onceward_core::{Entry, Epoch, Millis, Outcome, Result, RunId, Seq, Timestamp, Value, Wait, WaitKind};
use serde::{Deserialize, Serialize};

/// Something that serves the table.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Carries out one operation.
    async fn execute(&self, operation: Operation) -> Result<Reply>;

    /// The time by the clock that stamps entries.
    fn now(&self) -> Timestamp;
}

/// One row of the table.
pub trait Request: Into<Operation> {
    /// What it returns.
    type Reply;

    /// Picks that out of a reply.
    fn reply(reply: Reply) -> Option<Self::Reply>;
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } -> $reply:ty;)*) => {
        /// Any request.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Operation { $($name($name),)* }

        /// The reply to the operation of the same name.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Reply { $($name($reply),)* }

        $(
            $(#[$doc])*
            #[derive(Clone, Debug, Serialize, Deserialize)]
            pub struct $name { $(pub $field: $type,)* }

            impl From<$name> for Operation {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Request for $name {
                type Reply = $reply;

                fn reply(reply: Reply) -> Option<$reply> {
                    if let Reply::$name(reply) = reply { Some(reply) } else { None }
                }
            }
        )*
    };
}

operations! {
    /// Queues a run, unless the same one exists.
    Start { run: RunId, agent: String, input: Value } -> ();
    /// Starts a run if need be, and takes its lease for `ttl`. `retry` takes up a failed run again.
    Acquire { run: RunId, agent: String, input: Value, ttl: Millis, retry: bool } -> Acquired;
    /// Makes a lease last for `ttl` from now.
    Renew { run: RunId, epoch: Epoch, ttl: Millis } -> ();
    /// Records what the holder of a lease reports, with one sync. There is a receipt for each report.
    Record { run: RunId, epoch: Epoch, reports: Vec<Report> } -> Vec<Receipt>;
    /// Gives a lease back, and returns the run's waits. Returns nothing, and keeps the lease, if a park came too late.
    End { run: RunId, epoch: Epoch, ending: Ending } -> Option<Vec<Wait>>;
    /// Says, as a person, whether an effect in doubt happened.
    Settle { run: RunId, wait: String, finding: Finding } -> ();
    /// Tells how a run stands.
    Describe { run: RunId } -> Box<RunView>;
    /// Reads up to `limit` entries of a run from `from`. It may return fewer, and returns none only at the end.
    Entries { run: RunId, from: Seq, limit: usize } -> Vec<Entry>;
    /// Lists runs, newest first, going on from the `next` of an earlier page.
    List { status: Option<Status>, before: Option<u64>, limit: usize } -> RunPage;
    /// Checks every signature, link and commitment in the store.
    Verify {} -> Verified;
}

/// The reply to [`Acquire`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Acquired {
    /// The caller has the lease, and these are the calls to replay.
    Lease { epoch: Epoch, calls: Vec<CallRecord> },
    /// A live process has it.
    Busy,
    /// The run is over.
    Ended(Outcome),
}

/// What came of one report.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Receipt {
    /// The call's record as it now stands.
    Record(Box<CallRecord>),
    /// There is nothing to send back.
    Noted,
    /// The call's turn or item has ended without it.
    TooLate,
    /// The turn or item cannot end: an effect in it has no outcome.
    Unsettled,
    /// The effect cannot begin, as the one at entry `effect` of `run` has its business key. That one is either
    /// `in_flight` in a live process, or stuck.
    OnceHeld { run: RunId, effect: Seq, in_flight: bool },
}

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
