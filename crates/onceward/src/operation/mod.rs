//! The operation table: everything that can be asked of an engine, as plain data.
//!
//! The SDKs and the command line reach the engine through [`Client::execute`](crate::Client::execute) alone. They do
//! not know whether it runs in their own process, so any [`Backend`] that can carry these types serves them all.

#![allow(missing_docs, reason = "each operation and view describes its own fields")]

mod plain;
mod views;

use async_trait::async_trait;
use onceward_core::run::{Amendment, CallRecord, Ending, Finding, ForkEffects, Report, Status};
use onceward_core::{Entry, Epoch, Error, Millis, Outcome, Result, RunId, Seq, Timestamp, Value, Wait};
use serde::{Deserialize, Serialize};

pub use self::plain::Difference;
pub use self::views::{CallView, Cancellation, EffectView, Rewound, RunPage, RunSummary, RunView, Verified};

/// Something that serves the table.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Carries out one operation.
    async fn execute(&self, operation: Operation) -> Result<Reply>;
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
    /// Records what the holder of a lease reports, with one sync, and tells it what is new since entry `seen`.
    Record { run: RunId, epoch: Epoch, seen: Seq, reports: Vec<Report> } -> Recorded;
    /// Gives a lease back, and returns the run's waits. Returns nothing, and keeps the lease, if a park came too late.
    End { run: RunId, epoch: Epoch, ending: Ending } -> Option<Vec<Wait>>;
    /// Says, as a person, whether an effect in doubt happened.
    Settle { run: RunId, wait: String, finding: Finding } -> ();
    /// Answers a question or an approval, perhaps on behalf of `by`.
    Answer { run: RunId, wait: String, answer: Value, by: Option<String> } -> ();
    /// Sends a signal, and returns its entry. Sending it again with the same `key` does nothing.
    Signal { run: RunId, name: String, value: Value, key: Option<String> } -> Seq;
    /// Lets a run's calls finish, and starts no new one.
    Pause { run: RunId, reason: Option<String> } -> ();
    /// Ends a pause. `keep_recorded` lets the steps so far stand for calls whose arguments have changed.
    Resume { run: RunId, keep_recorded: bool } -> ();
    /// Ends a run for good.
    Cancel { run: RunId, reason: Option<String> } -> Cancellation;
    /// Changes the checkpoint or step's result at `at`, or else the latest checkpoint. The run goes on from there.
    Edit { run: RunId, at: Option<Seq>, amendment: Amendment } -> Rewound;
    /// Returns what an edit at `at` would change, and the entry that holds it.
    Amendable { run: RunId, at: Option<Seq> } -> (Seq, Value);
    /// Makes the run `new`, which goes on from `at`. A `dry_run` only says what that would leave behind.
    Fork {
        run: RunId, new: RunId, at: Option<Moment>, amendment: Option<Amendment>, effects: ForkEffects, dry_run: bool
    } -> Rewound;
    /// Tells how a run stands, or how it stood `at` a moment, with the latest `calls` of those that it remembers.
    Describe { run: RunId, at: Option<Moment>, calls: usize } -> Box<RunView>;
    /// Reads up to `limit` entries of a run from `from`. It may return fewer, and returns none only at the end.
    Entries { run: RunId, from: Seq, limit: usize } -> Vec<Entry>;
    /// Lists runs, newest first, going on from the `next` of an earlier page.
    List { status: Option<Status>, before: Option<u64>, limit: usize } -> RunPage;
    /// Checks every signature, link and commitment in the store.
    Verify {} -> Verified;
}

impl Operation {
    /// Whether it can change the store.
    pub fn writes(&self) -> bool {
        !matches!(self, Self::Amendable(_) | Self::Describe(_) | Self::Entries(_) | Self::List(_) | Self::Verify(_))
    }
}

/// A point in a run: just after an entry, or the end of a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    Seq(Seq),
    Time(Timestamp),
}

/// The reply to [`Acquire`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Acquired {
    /// The caller has the lease.
    Lease(Lease),
    /// The run is paused.
    Waiting(Vec<Wait>),
    /// The run waits for nothing but this time.
    Asleep(Timestamp),
    /// A live process has it.
    Busy,
    /// The run is over.
    Ended(Outcome),
}

/// A lease on a run whose journal has `len` entries: the `calls` to replay, and the effects to undo before that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    pub epoch: Epoch,
    pub len: Seq,
    pub calls: Vec<CallRecord>,
    pub keep_before: Option<Seq>,
    pub undos: Vec<EffectView>,
}

/// A receipt for each report, and the `news`: the calls that somebody else, or time, has changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    pub receipts: Vec<Receipt>,
    pub news: Vec<CallRecord>,
    pub len: Seq,
    pub paused: bool,
    pub cancelled: Option<Error>,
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
