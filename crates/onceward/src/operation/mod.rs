//! The operation table: everything that can be asked of an engine, as plain data.
//!
//! The SDKs and the command line reach the engine through [`Client::execute`](crate::Client::execute) alone. They do
//! not know whether it runs in their own process, so any [`Backend`] that can carry these types serves them all.

#![allow(missing_docs, reason = "each operation and view describes its own fields")]

mod difference;
mod driving;
mod feeds;
mod ledger;
mod plain;
mod records;
mod views;
pub mod wire;

use async_trait::async_trait;
use onceward_core::access::{Right, Role};
use onceward_core::record::{Action, Contract, Declaration};
use onceward_core::run::{Amendment, Assignment, Attachment, Ending, Finding, ForkEffects, Report, Status, Task};
use onceward_core::stability::Stability;
use onceward_core::workspace::{Manifest, Piece};
use onceward_core::{
    Budget, Entry, Epoch, JournalId, Millis, RecordId, Result, RunId, Seq, Timestamp, Value, Wait, WaitKind, nonce,
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

pub use self::difference::{Difference, differences};
pub(crate) use self::difference::{find_differences, pointer};
pub use self::driving::{Acquired, Calling, Lease, NonceView, NotePage, Picked, Receipt, Reported, Surveyed};
pub use self::feeds::{Chunk, EventPage, EventView, StreamBatch, StreamPage, WebhookView};
pub use self::ledger::{Consistency, Erasures, ExportPage, Inclusion, Pruned, SealView, Verified};
pub use self::records::{
    ContractPage, ContractView, NextStep, Outlook, RecordPage, RecordQuery, RecordView, SignedEntry, SignedPage,
};
pub use self::views::{
    Balance, CallView, Cancellation, EffectView, KeyPage, KeyView, Original, Rewound, RunPage, RunSummary, RunView,
    Signalled, TallyView, TreeNode, Welcome, WorkerView,
};

/// Something that serves the table.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Carries out one operation.
    async fn execute(&self, operation: Operation) -> Result<Reply>;

    /// The same for an operation that must not be made twice. It waits out any outage that leaves it unknown whether
    /// the operation was made, so one that does end in an outage can be asked for again.
    async fn insist(&self, operation: Operation) -> Result<Reply> {
        self.execute(operation).await
    }

    /// Does at once what it would soon have done in the background, as the process is about to end.
    async fn wind_up(&self) {}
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
    "start" writes Drive: Start {
        run: RunId, agent: String, qualified: Option<String>, input: Value, queue: Option<String>, budget: Option<Budget>
    } -> ();
    /// Starts a run if need be, and takes its lease for `ttl`. `retry` takes up a failed run again.
    "acquire" writes Drive: Acquire {
        run: RunId, agent: String, qualified: Option<String>, input: Value, queue: Option<String>,
        budget: Option<Budget>, ttl: Millis, retry: bool, format: Option<u32>
    } -> Acquired;
    /// Makes a lease last for `ttl` from now.
    "renew" writes Drive: Renew { run: RunId, epoch: Epoch, ttl: Millis } -> ();
    /// Records what the holder of a lease reports, with one sync, and tells it what is new since entry `seen`.
    "report_calls" writes Drive: ReportCalls {
        run: RunId, epoch: Epoch, seen: Seq, reports: Vec<Report>, stream: Option<StreamBatch>
    } -> Reported;
    /// Acts for an effect in flight on the nonces of an `account`. Returns its own nonce, and the one `ahead`.
    "nonce" writes Drive: UseNonce {
        run: RunId, epoch: Epoch, account: String, intent: String, act: nonce::Act, ahead: Option<u64>
    } -> NonceView;
    /// Records `pieces` of a workspace's files, and then a snapshot of it. Returns the first of those entries.
    "store_files" writes Drive: StoreFiles {
        run: RunId, epoch: Epoch, pieces: Vec<Piece>, manifest: Option<Manifest>
    } -> Seq;
    /// Keeps a framework's note in a run of `agent`, which is started if need be. Returns the note's entry.
    "add_note" writes Drive: AddNote {
        run: RunId, epoch: Option<Epoch>, agent: String, budget: Option<Budget>, note: Value, attachments: Vec<Attachment>
    } -> Seq;
    /// Reads a run's notes from entry `from`, without their attachments.
    "read_notes" reads ReadRuns: ReadNotes { run: RunId, from: Seq } -> NotePage;
    /// Gives a lease back, and returns the run's waits. Returns nothing, and keeps the lease, if a park came too late.
    "end" writes Drive: End { run: RunId, epoch: Epoch, ending: Ending } -> Option<Vec<Wait>>;
    /// Finds up to `limit` runs that are due, waiting up to two seconds for one. Each is briefly hidden from others.
    "find_due" writes Drive: FindDue {
        takes: Vec<Assignment>, root: Option<RunId>, limit: usize, wait: Millis
    } -> Vec<RunId>;
    /// Takes a run's lease for `ttl`, if it is due. Unless `suspects` is set, not if it may be what kills workers.
    "pick_up" writes Drive: PickUp { run: RunId, ttl: Millis, suspects: bool, format: Option<u32> } -> Picked;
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
    /// Sends a signal. Sending it again with the same `key` does nothing.
    "signal" writes Interrupt: Signal { run: RunId, name: String, value: Value, key: Option<String> } -> Signalled;
    /// Lets a run's calls finish, and starts no new one.
    "pause" writes Operate: Pause { run: RunId, reason: Option<String> } -> ();
    /// Ends a pause, and requeues a stuck or failed run. `keep_recorded` lets the steps so far stand for changed ones.
    "resume" writes Operate: Resume { run: RunId, keep_recorded: bool } -> ();
    /// Ends a run for good, and its descendants.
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
    /// Compares all that a run had done `at` a moment with what the `other` had by the moment `to`, by default now.
    "diff" reads ReadRuns: Diff { run: RunId, at: Option<Moment>, other: RunId, to: Option<Moment> } -> Vec<Difference>;
    /// Reads up to `limit` entries of a run from `from`. It may return fewer, and returns none only at the end.
    "entries" reads ReadRuns: Entries { run: RunId, from: Seq, limit: usize } -> Vec<Entry>;
    /// Lists a run and its descendants, each before its own children, as they stand or as they stood `at` a moment.
    "tree" reads ReadRuns: Tree { run: RunId, at: Option<Moment> } -> Vec<TreeNode>;
    /// Tells whether anything in a run's tree can go on. A caller that drives some of it itself says what it `takes`.
    "survey" reads ReadRuns: Survey { run: RunId, takes: Option<Vec<Assignment>> } -> Surveyed;
    /// Adds to the nearest budget over a run, and wakes the runs that wait for it.
    "top_up" writes Operate: TopUp { run: RunId, more: Budget } -> Balance;
    /// Reads a run's stream from `cursor`, waiting up to two seconds for a chunk.
    "read_stream" reads ReadRuns: ReadStream { run: RunId, cursor: u64, wait: Millis } -> StreamPage;
    /// Reads the lifecycle events after `cursor`, waiting up to two seconds for one. With no cursor, gives the latest.
    "events" reads Audit: Events { cursor: Option<u64>, wait: Millis } -> EventPage;
    /// Has servers send events to `url` from now on. The secret that signs them is shown only in this reply.
    "add_webhook" writes Operate: AddWebhook { name: String, url: String, types: Option<Vec<String>> } -> WebhookView;
    /// Stops that.
    "remove_webhook" writes Operate: RemoveWebhook { name: String } -> ();
    /// Lists the webhooks, and how far behind each is.
    "list_webhooks" reads Operate: ListWebhooks {} -> Vec<WebhookView>;
    /// Lists runs from the index, newest first, going on from the `next` of an earlier page. Each filter narrows it.
    "list" reads ReadRuns: List {
        status: Option<Status>, before: Option<u64>, limit: usize, root: Option<RunId>, discrepancies: Option<bool>,
        id: Option<RunId>, forks_of: Option<RunId>, search: Option<String>, waits: Option<Vec<WaitKind>>
    } -> RunPage;
    /// Adds up the runs that have changed `since` some time, by how they stand and by the `period` of their last change.
    "tally" reads Audit: Tally { since: Option<Timestamp>, period: Option<Millis> } -> Vec<TallyView>;
    /// Gives the stability record of the last so many `days`, by default 30.
    "status" reads Audit: ShowStability { days: Option<u32> } -> Stability;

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

    /// Gives the latest seal, which covers all that has been written so far.
    "seal" reads Audit: LatestSeal {} -> SealView;
    /// Proves that an entry is in the tree of `size` leaves, by default the latest.
    "prove_inclusion" reads Audit: ProveInclusion { journal: JournalId, seq: Seq, size: Option<u64> } -> Inclusion;
    /// Proves that the tree of `size` leaves, by default the latest, grew from that of `from`.
    "prove_consistency" reads Audit: ProveConsistency { from: u64, size: Option<u64> } -> Consistency;
    /// Gives a part of a bundle: of the runs and records `ids`, tied to the seal of size `since`, or of everything.
    "export" reads Audit: Export { ids: Option<Vec<String>>, since: Option<u64>, cursor: Option<String> } -> ExportPage;
    /// Has the engine verify its own ledger. An auditor verifies an export instead.
    "verify" reads Audit: Verify {} -> Verified;
    /// Has the engine check the indexes behind its lists and queues against its journals. `verify` does this too.
    "verify_index" reads Audit: VerifyIndex {} -> ();
    /// Removes the payloads of finished runs or records for good, and those of their `forks` only if that is set.
    "erase" writes Operate: Erase { ids: Vec<String>, reason: String, forks: Option<bool> } -> Erasures;
    /// Erases the finished work that has not changed for `older_than`, and that nothing which stays needs.
    "prune" writes Operate: Prune { older_than: Millis, dry_run: Option<bool> } -> Pruned;
    /// Lets no effect begin, in any run.
    "hold" writes Operate: Hold { reason: String } -> ();
    /// Ends that, and requeues the runs that have parked for it. Returns how many.
    "release" writes Operate: Release {} -> u64;
}

impl Start {
    /// The request to start `task` as the run `run`.
    pub fn of(run: RunId, Task { agent, qualified, input, queue, budget }: Task) -> Self {
        Self { run, agent, qualified, input, queue, budget }
    }
}

impl List {
    /// The request for the newest `limit` runs, with no filter.
    pub fn newest(limit: usize) -> Self {
        let (status, before, root, discrepancies, id, forks_of, search, waits) = Default::default();
        Self { status, before, limit, root, discrepancies, id, forks_of, search, waits }
    }
}

/// A point in a run: just after an entry, or the end of a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Moment {
    Seq(Seq),
    Time(Timestamp),
}
