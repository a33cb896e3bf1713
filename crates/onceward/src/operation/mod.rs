//! The operation table: everything that can be asked of an engine, as plain data.
//!
//! The SDKs and the command line reach the engine through [`Client::execute`](crate::Client::execute) alone. They do
//! not know whether it runs in their own process, so any [`Backend`] that can carry these types serves them all.

#![allow(missing_docs, reason = "each operation and view describes its own fields")]

mod plain;
mod records;
mod views;
pub mod wire;

use async_trait::async_trait;
use onceward_core::access::{Right, Role};
use onceward_core::record::{Action, Contract, Declaration};
use onceward_core::run::{Amendment, Assignment, CallRecord, Ending, Finding, ForkEffects, Report, Status};
use onceward_core::{Entry, Epoch, Error, Millis, Outcome, RecordId, Result, RunId, Seq, Timestamp, Value, Wait};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

pub use self::plain::Difference;
pub use self::records::{
    ContractPage, ContractView, NextStep, Outlook, RecordPage, RecordQuery, RecordView, SignedEntry, SignedPage,
};
pub use self::views::{
    CallView, Cancellation, EffectView, KeyPage, KeyView, Original, Rewound, RunPage, RunSummary, RunView, Verified,
    Welcome, WorkerView,
};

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

    /// Its row.
    const ROW: Row;

    /// Picks that out of a reply.
    fn reply(reply: Reply) -> Option<Self::Reply>;
}

/// What is known of an operation without having one.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Row {
    /// Its name on the wire.
    pub name: &'static str,
    pub summary: &'static str,
    /// What a caller needs for it.
    pub right: Right,
    /// Whether it can change the store.
    pub writes: bool,
    pub request: fn(&mut SchemaGenerator) -> Schema,
    pub reply: fn(&mut SchemaGenerator) -> Schema,
}

macro_rules! operations {
    ($(
        #[doc = $doc:literal]
        $wire:literal $access:ident $right:ident: $name:ident { $($field:ident: $type:ty),* } -> $reply:ty;
    )*) => {
        /// Any request.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Operation { $(#[serde(rename = $wire)] $name($name),)* }

        /// The reply to the operation of the same name.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reply { $(#[serde(rename = $wire)] $name($reply),)* }

        impl Operation {
            /// Every row.
            pub const TABLE: &[Row] = &[$($name::ROW),*];

            /// Its row.
            pub fn row(&self) -> Row {
                match self { $(Self::$name(_) => $name::ROW,)* }
            }
        }

        $(
            #[doc = $doc]
            #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            pub struct $name { $(pub $field: $type,)* }

            impl From<$name> for Operation {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Request for $name {
                type Reply = $reply;

                const ROW: Row = Row {
                    name: $wire,
                    summary: $doc.trim_ascii(),
                    right: Right::$right,
                    writes: operations!(@$access),
                    request: Self::json_schema,
                    reply: SchemaGenerator::subschema_for::<$reply>,
                };

                fn reply(reply: Reply) -> Option<$reply> {
                    if let Reply::$name(reply) = reply { Some(reply) } else { None }
                }
            }
        )*
    };
    (@reads) => { false };
    (@writes) => { true };
}

operations! {
    /// Queues a run, unless the same one exists.
    "start" writes Drive: Start { run: RunId, agent: String, input: Value, queue: Option<String> } -> ();
    /// Starts a run if need be, and takes its lease for `ttl`. `retry` takes up a failed run again.
    "acquire" writes Drive: Acquire {
        run: RunId, agent: String, input: Value, queue: Option<String>, ttl: Millis, retry: bool
    } -> Acquired;
    /// Makes a lease last for `ttl` from now.
    "renew" writes Drive: Renew { run: RunId, epoch: Epoch, ttl: Millis } -> ();
    /// Records what the holder of a lease reports, with one sync, and tells it what is new since entry `seen`.
    "report_calls" writes Drive: ReportCalls { run: RunId, epoch: Epoch, seen: Seq, reports: Vec<Report> } -> Reported;
    /// Gives a lease back, and returns the run's waits. Returns nothing, and keeps the lease, if a park came too late.
    "end" writes Drive: End { run: RunId, epoch: Epoch, ending: Ending } -> Option<Vec<Wait>>;
    /// Finds up to `limit` runs that are due, waiting up to two seconds for one. No other caller finds them for a moment.
    "find_due" writes Drive: FindDue { takes: Vec<Assignment>, limit: usize, wait: Millis } -> Vec<RunId>;
    /// Takes a run's lease for `ttl`, if it is due. Unless `suspects` is set, not if it may be what kills workers.
    "pick_up" writes Drive: PickUp { run: RunId, ttl: Millis, suspects: bool } -> Picked;
    /// Signs that a worker has started. That entry is its id.
    "start_worker" writes Drive: StartWorker { name: String, takes: Vec<Assignment> } -> Seq;
    /// Counts a worker as present for `ttl` from now.
    "renew_worker" writes Drive: RenewWorker { worker: Seq, ttl: Millis } -> ();
    /// Signs that a worker has stopped, and returns that entry.
    "stop_worker" writes Drive: StopWorker { worker: Seq } -> Seq;
    /// Lists the workers that are present.
    "list_workers" reads Audit: ListWorkers {} -> Vec<WorkerView>;
    /// Says, as a person, whether an effect in doubt happened.
    "settle" writes Operate: Settle { run: RunId, wait: String, finding: Finding } -> ();
    /// Answers a question or an approval, perhaps on behalf of `by`.
    "answer" writes Answer: Answer { run: RunId, wait: String, answer: Value, by: Option<String> } -> ();
    /// Sends a signal, and returns its entry. Sending it again with the same `key` does nothing.
    "signal" writes Interrupt: Signal { run: RunId, name: String, value: Value, key: Option<String> } -> Seq;
    /// Lets a run's calls finish, and starts no new one.
    "pause" writes Operate: Pause { run: RunId, reason: Option<String> } -> ();
    /// Ends a pause, and queues a stuck or failed run again. `keep_recorded` lets the steps so far stand for changed ones.
    "resume" writes Operate: Resume { run: RunId, keep_recorded: bool } -> ();
    /// Ends a run for good.
    "cancel" writes Interrupt: Cancel { run: RunId, reason: Option<String> } -> Cancellation;
    /// Changes the checkpoint or step's result at `at`, or else the latest checkpoint. The run goes on from there.
    "edit" writes Operate: Edit { run: RunId, at: Option<Seq>, amendment: Amendment } -> Rewound;
    /// Returns what an edit at `at` would change, and the entry that holds it.
    "amendable" reads ReadRuns: Amendable { run: RunId, at: Option<Seq> } -> Original;
    /// Makes the run `new`, which goes on from `at`. A `dry_run` only says what that would leave behind.
    "fork" writes Operate: Fork {
        run: RunId, new: RunId, at: Option<Moment>, amendment: Option<Amendment>, effects: ForkEffects, dry_run: bool
    } -> Rewound;
    /// Tells how a run stands, or how it stood `at` a moment, with the latest `calls` of those that it remembers.
    "describe" reads ReadRuns: Describe { run: RunId, at: Option<Moment>, calls: usize } -> Box<RunView>;
    /// Reads up to `limit` entries of a run from `from`. It may return fewer, and returns none only at the end.
    "entries" reads ReadRuns: Entries { run: RunId, from: Seq, limit: usize } -> Vec<Entry>;
    /// Lists runs, newest first, going on from the `next` of an earlier page.
    "list" reads ReadRuns: List { status: Option<Status>, before: Option<u64>, limit: usize } -> RunPage;

    /// Declares an intent. The caller is its principal.
    "declare" writes Work: Declare { declaration: Declaration } -> Box<RecordView>;
    /// Takes one of the next steps of a record.
    "act" writes Work: Act { record: RecordId, action: Action } -> Box<RecordView>;
    /// Reads a record, with what the caller may do next.
    "show_record" reads ReadRecords: ShowRecord { record: RecordId } -> Box<RecordView>;
    /// Lists records. Those that wait for the caller come first.
    "list_records" reads ReadRecords: ListRecords { query: RecordQuery } -> RecordPage;
    /// Reads a record's signed envelopes and its payloads, exactly as they were written.
    "record_entries" reads ReadRecords: RecordEntries { record: RecordId, from: Option<Seq>, limit: Option<usize> } -> SignedPage;
    /// Publishes a contract, or a new version of one.
    "publish" writes Work: Publish { contract: Contract } -> ContractView;
    /// Reads a version of a contract, by default the latest.
    "show_contract" reads ReadRecords: ShowContract { name: String, version: Option<u64> } -> ContractView;
    /// Lists the names of contracts, in order.
    "list_contracts" reads ReadRecords: ListContracts { cursor: Option<String> } -> ContractPage;

    /// Makes an API key, which is shown only in this reply. Its owner is by default the caller's.
    "create_key" writes Operate: CreateKey { name: String, role: Option<Role>, owner: Option<String> } -> KeyView;
    /// Gives a name a new key, and ends its old one. Its runs and records stay its own.
    "replace_key" writes Operate: ReplaceKey { name: String } -> KeyView;
    /// Ends a key at once.
    "revoke_key" writes Operate: RevokeKey { name: String } -> KeyView;
    /// Lists keys, in the order of their names.
    "list_keys" reads Audit: ListKeys { cursor: Option<String> } -> KeyPage;
    /// Tells who the caller is, which ledger this is, and what its limits are.
    "hello" reads ReadRecords: Hello {} -> Welcome;
    /// Checks every signature, link and commitment in the store.
    "verify" reads Audit: Verify {} -> Verified;
}

/// A point in a run: just after an entry, or the end of a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    Seq(Seq),
    Time(Timestamp),
}

/// The reply to [`Acquire`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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

/// The reply to [`PickUp`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Picked {
    /// The caller has the lease.
    Lease { agent: String, input: Value, lease: Lease },
    /// The run may be what kills workers, and is given only to one that asks for it as such.
    Suspect,
    /// It has killed too many, and has now been parked.
    Held,
    /// It is not due.
    Nothing,
}

/// A lease on a run whose journal has `len` entries: the `calls` to replay, and the effects to undo before that.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lease {
    pub epoch: Epoch,
    pub len: Seq,
    pub calls: Vec<CallRecord>,
    pub keep_before: Option<Seq>,
    pub undos: Vec<EffectView>,
}

/// A receipt for each report, and the `news`: the calls that somebody else, or time, has changed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reported {
    pub receipts: Vec<Receipt>,
    pub news: Vec<CallRecord>,
    pub len: Seq,
    pub paused: bool,
    pub cancelled: Option<Error>,
}

/// What came of one report.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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
