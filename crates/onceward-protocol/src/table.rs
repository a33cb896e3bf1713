//! The table. A row gives an operation's name on the wire, whether it reads or writes, the right that it needs, its
//! request and its reply. Then it says two more things, and does not compile without them:
//!
//! - `safe_to_repeat`: whether making it twice is the same as making it once.
//! - `validate`: a rule from [`validate`](crate::validate) for each field, in the order in which they are checked.

use onceward_core::access::{Right, Role};
use onceward_core::memory::{MemoryWrite, Namespace};
use onceward_core::record::{Action, Contract, Declaration};
use onceward_core::run::{
    Amendment, Assignment, Attachment, Ending, Executing, Finding, ForkEffects, Report, Status, Task, WhenBusy,
};
use onceward_core::stability::Stability;
use onceward_core::workspace::{Manifest, Piece};
use onceward_core::{
    Budget, Entry, Epoch, JournalId, Limits, Millis, RecordId, Result, RunId, Seq, Timestamp, Value, Wait, WaitKind,
    nonce,
};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::macros::operations;
use crate::validate::*;
use crate::{
    Acquired, Awaited, Balance, Cancellation, Consistency, ContractPage, ContractView, ConversationView, Difference,
    EffectUpdate, Erasures, EventPage, ExportPage, Inclusion, KeyPage, KeyView, MemoryPage, NonceView, NotePage,
    Opening, Original, Picked, Pruned, RecordPage, RecordQuery, RecordView, Remembering, ReplyPage, Reported, Request,
    Rewound, Row, RunPage, RunView, SealView, Signalled, SignedPage, StreamBatch, StreamPage, Surveyed, TallyView,
    TokenView, TreeNode, Verified, Wanted, WebhookView, Welcome, WorkerView,
};

operations! {
    /// Queues a run, unless the same one exists.
    "start" writes Drive: Start {
        run: RunId, agent: String, qualified: Option<String>, input: Value, queue: Option<String>,
        budget: Option<Budget>
    } -> (),
        safe_to_repeat: always,
        validate: { run: new_run, agent: any, qualified: each(lookup), input: payload, queue: any, budget: any };
    /// Starts a run if need be, and takes its lease for `ttl`. `retry` takes up a failed run again.
    "acquire" writes Drive: Acquire {
        run: RunId, agent: String, qualified: Option<String>, input: Value, queue: Option<String>,
        budget: Option<Budget>, ttl: Millis, retry: bool, format: Option<u32>
    } -> Acquired,
        // A lease that nobody heard of runs out. Keeping the reply would store the run's calls a second time.
        safe_to_repeat: always,
        validate: {
            run: new_run, agent: any, qualified: each(lookup), input: payload, queue: any, budget: any, ttl: lease,
            retry: any, format: any
        };
    /// Makes a lease last for `ttl` from now, and keeps the oldest calls that are `executing` beside it.
    "renew" writes Drive: Renew { run: RunId, epoch: Epoch, ttl: Millis, executing: Option<Vec<Executing>> } -> (),
        safe_to_repeat: always,
        validate: { run: existing_run, epoch: any, ttl: lease, executing: each(slow_calls) };
    /// Records what the holder of a lease reports, with one sync, and tells it what is new since entry `seen`.
    "report_calls" writes Drive: ReportCalls {
        run: RunId, epoch: Epoch, seen: Seq, reports: Vec<Report>, stream: Option<StreamBatch>
    } -> Reported,
        safe_to_repeat: unless_counted,
        validate: { run: existing_run, epoch: any, seen: any, stream: each(stream_batch), reports: each(report) };
    /// Acts for an effect in flight on the nonces of an `account`. Returns its own nonce, and the one `ahead`.
    "nonce" writes Drive: UseNonce {
        run: RunId, epoch: Epoch, account: String, intent: String, act: nonce::Act, ahead: Option<u64>
    } -> NonceView,
        safe_to_repeat: always,
        validate: { run: existing_run, epoch: any, account: any, intent: lookup, act: any, ahead: any };
    /// Records `pieces` of a workspace's files, and then a snapshot of it. Returns the first of those entries.
    "store_files" writes Drive: StoreFiles {
        run: RunId, epoch: Epoch, pieces: Vec<Piece>, manifest: Option<Manifest>
    } -> Seq,
        safe_to_repeat: never,
        validate: { run: existing_run, epoch: any, pieces: each(piece), manifest: any };
    /// Keeps a framework's note in a run of `agent`, which is started if need be. Returns the note's entry.
    "add_note" writes Drive: AddNote {
        run: RunId, epoch: Option<Epoch>, agent: String, budget: Option<Budget>, note: Value,
        attachments: Vec<Attachment>
    } -> Seq,
        safe_to_repeat: never,
        validate: { run: new_run, epoch: any, agent: any, budget: any, note: any, attachments: any };
    /// Reads a run's notes from entry `from`, without their attachments.
    "read_notes" reads ReadRuns: ReadNotes { run: RunId, from: Seq } -> NotePage,
        safe_to_repeat: always,
        validate: { run: existing_run, from: any };
    /// Gives a lease back, and returns the run's waits. Returns nothing, and keeps the lease, if a park came too late.
    "end" writes Drive: End { run: RunId, epoch: Epoch, ending: Ending } -> Option<Vec<Wait>>,
        safe_to_repeat: always,
        validate: { run: existing_run, epoch: any, ending: run_ending };
    /// Finds up to `limit` runs that are due, waiting up to two seconds for one. Each is briefly hidden from others.
    "find_due" writes Drive: FindDue {
        takes: Vec<Assignment>, root: Option<RunId>, limit: usize, wait: Millis
    } -> Vec<RunId>,
        safe_to_repeat: always,
        validate: { takes: any, root: each(existing_run), limit: any, wait: any };
    /// Takes a run's lease for `ttl`, if it is due. Unless `suspects` is set, not if it may be what kills workers.
    "pick_up" writes Drive: PickUp { run: RunId, ttl: Millis, suspects: bool, format: Option<u32> } -> Picked,
        // A lease that nobody heard of runs out. Keeping the reply would store the run's calls a second time.
        safe_to_repeat: always,
        validate: { run: existing_run, ttl: any, suspects: any, format: any };
    /// Signs that a worker has started. That entry is its id.
    "start_worker" writes Drive: StartWorker { name: String, takes: Vec<Assignment> } -> Seq,
        safe_to_repeat: never,
        validate: { name: any, takes: any };
    /// Counts a worker as present for `ttl` from now.
    "renew_worker" writes Drive: RenewWorker { worker: Seq, ttl: Millis } -> (),
        safe_to_repeat: always,
        validate: { worker: any, ttl: any };
    /// Signs that a worker has stopped, and returns that entry.
    "stop_worker" writes Drive: StopWorker { worker: Seq } -> Seq,
        safe_to_repeat: never,
        validate: { worker: any };
    /// Lists the workers that are present.
    "list_workers" reads Audit: ListWorkers {} -> Vec<WorkerView>,
        safe_to_repeat: always,
        validate: {};
    /// Says, as a person, whether an effect in doubt happened.
    "settle" writes Operate: Settle { run: RunId, wait: String, finding: Finding } -> (),
        safe_to_repeat: never,
        validate: { run: existing_run, wait: lookup, finding: settlement };
    /// Answers a question or an approval, perhaps on behalf of `by`. A user `from_chat` cannot answer for staff.
    "answer" writes Answer: Answer {
        run: RunId, wait: String, answer: Value, by: Option<String>, reason: Option<String>, from_chat: Option<bool>
    } -> (),
        safe_to_repeat: never,
        validate: {
            run: existing_run, wait: lookup, answer: inspected("the answer"), by: any, reason: any, from_chat: any
        };
    /// Sends a signal. Sending it again with the same `key` does nothing.
    "signal" writes Interrupt: Signal { run: RunId, name: String, value: Value, key: Option<String> } -> Signalled,
        safe_to_repeat: never,
        // Only a hash of the key is stored.
        validate: { run: existing_run, name: any, value: inspected("the signal"), key: any };
    /// Starts a conversation, unless it has started, and records what its code declares.
    "open_conversation" writes Drive: OpenConversation { run: RunId, opening: Opening } -> (),
        safe_to_repeat: always,
        validate: { run: new_run, opening: conversation_opening };
    /// Sends a conversation a message, having opened it if there is an `opening`. The same `key` gives the same reply.
    "send" writes Interrupt: SendMessage {
        run: RunId, opening: Option<Opening>, message: Value, key: Option<String>, busy: Option<WhenBusy>
    } -> Signalled,
        safe_to_repeat: never,
        validate: {
            run: new_run, opening: each(conversation_opening), message: inspected("the message"), key: any, busy: any
        };
    /// Gives a conversation's state, and its messages that have no reply yet.
    "conversation" reads ReadRuns: ShowConversation { run: RunId } -> ConversationView,
        safe_to_repeat: always,
        validate: { run: existing_run };
    /// Waits up to 30 s for the reply to a message or, with a `cursor`, for its chunks. `follow` waits through waits.
    "read_reply" reads ReadRuns: ReadReply {
        run: RunId, message: Seq, cursor: Option<u64>, wait: Millis, follow: Option<bool>, drives: Option<bool>
    } -> ReplyPage,
        safe_to_repeat: always,
        validate: { run: existing_run, message: any, cursor: any, wait: any, follow: any, drives: any };
    /// Reads memory: the caller's owner's, or that of the owner of `run`, which is then noted as one of its readers.
    "recall" writes Drive: Recall { namespace: Namespace, wanted: Wanted, run: Option<RunId> } -> MemoryPage,
        safe_to_repeat: always,
        validate: { namespace: any, wanted: wanted_keys, run: each(existing_run) };
    /// Writes to memory from outside a run, or from `within` an effect of `run`.
    "remember" writes Drive: Remember {
        write: MemoryWrite, run: Option<RunId>, within: Option<EffectUpdate>
    } -> Remembering,
        safe_to_repeat: never,
        validate: { write: memory_write, run: each(existing_run), within: any };
    /// Removes all that a memory namespace has ever held, and lists the runs that read or wrote it.
    "erase_memory" writes Operate: EraseMemory {
        namespace: Namespace, reason: String, owner: Option<String>
    } -> Erasures,
        safe_to_repeat: never,
        validate: { namespace: any, reason: any, owner: each(lookup) };
    /// Lets a run's calls finish, and starts no new one.
    "pause" writes Operate: Pause { run: RunId, reason: Option<String> } -> (),
        safe_to_repeat: never,
        validate: { run: existing_run, reason: any };
    /// Ends a pause, and requeues a stuck or failed run. `keep_recorded` lets the steps so far stand for changed ones.
    "resume" writes Operate: Resume { run: RunId, keep_recorded: bool } -> (),
        safe_to_repeat: never,
        validate: { run: existing_run, keep_recorded: any };
    /// Requeues a failed run, even if it has acted on its failure. Those effects are left behind, and not repeated.
    "retry" writes Operate: Retry { run: RunId } -> Rewound,
        safe_to_repeat: never,
        validate: { run: existing_run };
    /// Ends a run for good, and its descendants.
    "cancel" writes Interrupt: Cancel { run: RunId, reason: Option<String> } -> Cancellation,
        safe_to_repeat: never,
        validate: { run: existing_run, reason: any };
    /// Changes the checkpoint or step's result at `at`, or else the latest checkpoint. The run goes on from there.
    "edit" writes Operate: Edit { run: RunId, at: Option<Seq>, amendment: Amendment } -> Rewound,
        safe_to_repeat: never,
        validate: { run: existing_run, at: any, amendment: edit };
    /// Returns what an edit at `at` would change, and the entry that holds it.
    "amendable" reads ReadRuns: Amendable { run: RunId, at: Option<Seq> } -> Original,
        safe_to_repeat: always,
        validate: { run: existing_run, at: any };
    /// Makes the run `new`, which goes on from `at`. A `dry_run` only says what that would leave behind.
    "fork" writes Operate: Fork {
        run: RunId, new: RunId, at: Option<Moment>, amendment: Option<Amendment>, effects: ForkEffects, dry_run: bool
    } -> Rewound,
        safe_to_repeat: never,
        validate: { run: existing_run, new: new_run, at: any, amendment: each(edit), effects: any, dry_run: any };
    /// Tells how a run stands, or how it stood `at` a moment, with the latest `calls` of those that it remembers.
    "describe" reads ReadRuns: Describe { run: RunId, at: Option<Moment>, calls: usize } -> Box<RunView>,
        safe_to_repeat: always,
        validate: { run: existing_run, at: any, calls: any };
    /// Compares all that a run had done `at` a moment with what the `other` had by the moment `to`, by default now.
    "diff" reads ReadRuns: Diff { run: RunId, at: Option<Moment>, other: RunId, to: Option<Moment> } -> Vec<Difference>,
        safe_to_repeat: always,
        validate: { run: existing_run, at: any, other: existing_run, to: any };
    /// Reads up to `limit` entries of a run from `from`. It may return fewer, and returns none only at the end.
    "entries" reads ReadRuns: Entries { run: RunId, from: Seq, limit: usize } -> Vec<Entry>,
        safe_to_repeat: always,
        validate: { run: existing_run, from: any, limit: any };
    /// Lists a run and its descendants, each before its own children, as they stand or as they stood `at` a moment.
    "tree" reads ReadRuns: Tree { run: RunId, at: Option<Moment> } -> Vec<TreeNode>,
        safe_to_repeat: always,
        validate: { run: existing_run, at: any };
    /// Tells whether anything in a run's tree can go on. A caller that drives some of it itself says what it `takes`.
    "survey" reads ReadRuns: Survey { run: RunId, takes: Option<Vec<Assignment>> } -> Surveyed,
        safe_to_repeat: always,
        validate: { run: existing_run, takes: any };
    /// Adds to the nearest budget over a run, and wakes the runs that wait for it.
    "top_up" writes Operate: TopUp { run: RunId, more: Budget } -> Balance,
        safe_to_repeat: never,
        validate: { run: existing_run, more: any };
    /// Reads a run's stream from `cursor`, waiting up to 30 s for a chunk. With `follow` it waits while the run rests too.
    "read_stream" reads ReadRuns: ReadStream { run: RunId, cursor: u64, wait: Millis, follow: Option<bool> } -> StreamPage,
        safe_to_repeat: always,
        validate: { run: existing_run, cursor: any, wait: any, follow: any };
    /// Waits up to 30 s for a run to end, or to need somebody.
    "await_outcome" reads ReadRuns: AwaitOutcome { run: RunId, wait: Millis } -> Awaited,
        safe_to_repeat: always,
        validate: { run: existing_run, wait: any };
    /// Reads the lifecycle events after `cursor`, waiting up to 30 s for one. With no cursor, gives the latest.
    "events" reads Audit: Events { cursor: Option<u64>, wait: Millis } -> EventPage,
        safe_to_repeat: always,
        validate: { cursor: any, wait: any };
    /// Has servers send events to `url`. Its secret is shown only now. With `links`, questions link to the server there.
    "add_webhook" writes Operate: AddWebhook {
        name: String, url: String, types: Option<Vec<String>>, links: Option<String>
    } -> WebhookView,
        safe_to_repeat: never,
        validate: { name: any, url: any, types: any, links: any };
    /// Stops that.
    "remove_webhook" writes Operate: RemoveWebhook { name: String } -> (),
        safe_to_repeat: never,
        validate: { name: lookup };
    /// Lists the webhooks, and how far behind each is.
    "list_webhooks" reads Operate: ListWebhooks {} -> Vec<WebhookView>,
        safe_to_repeat: always,
        validate: {};
    /// Lists runs from the index, newest first, going on from the `next` of an earlier page. Each filter narrows it.
    "list" reads ReadRuns: List {
        status: Option<Status>, before: Option<u64>, limit: usize, root: Option<RunId>, discrepancies: Option<bool>,
        id: Option<RunId>, forks_of: Option<RunId>, search: Option<String>, waits: Option<Vec<WaitKind>>
    } -> RunPage,
        safe_to_repeat: always,
        validate: {
            status: any, before: any, limit: any, root: each(existing_run), discrepancies: any, id: each(existing_run),
            forks_of: each(existing_run), search: any, waits: any
        };
    /// Adds up the runs that have changed `since` some time, by how they stand and by the `period` of their last change.
    "tally" reads Audit: Tally { since: Option<Timestamp>, period: Option<Millis> } -> Vec<TallyView>,
        safe_to_repeat: always,
        validate: { since: any, period: any };
    /// Gives the stability record of the last so many `days`, by default 30.
    "status" reads Audit: ShowStability { days: Option<u32> } -> Stability,
        safe_to_repeat: always,
        validate: { days: any };

    /// Declares an intent. The caller is its principal.
    "declare" writes Work: Declare { declaration: Declaration } -> Box<RecordView>,
        safe_to_repeat: never,
        validate: { declaration: any };
    /// Takes one of the next steps of a record.
    "act" writes Work: Act { record: RecordId, action: Action } -> Box<RecordView>,
        safe_to_repeat: never,
        validate: { record: existing_record, action: any };
    /// Reads a record, with what the caller may do next.
    "show_record" reads ReadRecords: ShowRecord { record: RecordId } -> Box<RecordView>,
        safe_to_repeat: always,
        validate: { record: existing_record };
    /// Lists records. Those that wait for the caller come first.
    "list_records" reads ReadRecords: ListRecords { query: RecordQuery } -> RecordPage,
        safe_to_repeat: always,
        validate: { query: record_query };
    /// Reads a record's signed envelopes and its payloads, exactly as they were written.
    "record_entries" reads ReadRecords: RecordEntries {
        record: RecordId, from: Option<Seq>, limit: Option<usize>
    } -> SignedPage,
        safe_to_repeat: always,
        validate: { record: existing_record, from: any, limit: any };
    /// Publishes a contract, or a new version of one.
    "publish" writes Work: Publish { contract: Contract } -> ContractView,
        safe_to_repeat: never,
        validate: { contract: any };
    /// Reads a version of a contract, by default the latest.
    "show_contract" reads ReadRecords: ShowContract { name: String, version: Option<u64> } -> ContractView,
        safe_to_repeat: always,
        validate: { name: lookup, version: any };
    /// Lists the names of contracts, in order.
    "list_contracts" reads ReadRecords: ListContracts { cursor: Option<String> } -> ContractPage,
        safe_to_repeat: always,
        validate: { cursor: each(lookup) };

    /// Makes an API key, which is shown only in this reply. Its owner is by default the caller's.
    "create_key" writes Operate: CreateKey { name: String, role: Option<Role>, owner: Option<String> } -> KeyView,
        safe_to_repeat: never,
        validate: { name: any, role: any, owner: any };
    /// Gives a name a new key, and ends its old one. Its runs and records stay its own.
    "replace_key" writes Operate: ReplaceKey { name: String } -> KeyView,
        safe_to_repeat: never,
        validate: { name: lookup };
    /// Ends a key at once.
    "revoke_key" writes Operate: RevokeKey { name: String } -> KeyView,
        safe_to_repeat: never,
        validate: { name: lookup };
    /// Lists keys, in the order of their names.
    "list_keys" reads Audit: ListKeys { cursor: Option<String> } -> KeyPage,
        safe_to_repeat: always,
        validate: { cursor: each(lookup) };
    /// Makes a token that `can` read, send to or answer one run, for 15 minutes or as `expires` says. It is not stored.
    "token" reads ReadRuns: MakeToken {
        run: RunId, can: Vec<String>, expires: Option<Millis>, wait: Option<String>, by: Option<String>
    } -> TokenView,
        safe_to_repeat: always,
        validate: { run: existing_run, can: any, expires: any, wait: each(lookup), by: any };
    /// Tells who the caller is, which ledger this is, and what its limits are.
    "hello" reads ReadRecords: Hello {} -> Welcome,
        safe_to_repeat: always,
        validate: {};

    /// Gives the latest seal, which covers all that has been written so far.
    "seal" reads Audit: LatestSeal {} -> SealView,
        safe_to_repeat: always,
        validate: {};
    /// Proves that an entry is in the tree of `size` leaves, by default the latest.
    "prove_inclusion" reads Audit: ProveInclusion { journal: JournalId, seq: Seq, size: Option<u64> } -> Inclusion,
        safe_to_repeat: always,
        validate: { journal: existing_journal, seq: any, size: any };
    /// Proves that the tree of `size` leaves, by default the latest, grew from that of `from`.
    "prove_consistency" reads Audit: ProveConsistency { from: u64, size: Option<u64> } -> Consistency,
        safe_to_repeat: always,
        validate: { from: any, size: any };
    /// Gives a part of a bundle: of the runs and records `ids`, tied to the seal of size `since`, or of everything.
    "export" reads Audit: Export { ids: Option<Vec<String>>, since: Option<u64>, cursor: Option<String> } -> ExportPage,
        safe_to_repeat: always,
        validate: { ids: any, since: any, cursor: any };
    /// Has the engine verify its own ledger. An auditor verifies an export instead.
    "verify" reads Audit: Verify {} -> Verified,
        safe_to_repeat: always,
        validate: {};
    /// Has the engine check the indexes behind its lists and queues against its journals. `verify` does this too.
    "verify_index" reads Audit: VerifyIndex {} -> (),
        safe_to_repeat: always,
        validate: {};
    /// Removes the payloads of finished runs or records for good, and those of their `forks` only if that is set.
    "erase" writes Operate: Erase { ids: Vec<String>, reason: String, forks: Option<bool> } -> Erasures,
        safe_to_repeat: never,
        validate: { ids: any, reason: any, forks: any };
    /// Erases the finished work that has not changed for `older_than`, and that nothing which stays needs.
    "prune" writes Operate: Prune { older_than: Millis, dry_run: Option<bool> } -> Pruned,
        safe_to_repeat: never,
        validate: { older_than: any, dry_run: any };
    /// Lets no effect begin, in any run.
    "hold" writes Operate: Hold { reason: String } -> (),
        safe_to_repeat: never,
        validate: { reason: any };
    /// Ends that, and requeues the runs that have parked for it. Returns how many.
    "release" writes Operate: Release {} -> u64,
        safe_to_repeat: never,
        validate: {};
}

fn always<R>(_: &R) -> bool {
    true
}

fn never<R>(_: &R) -> bool {
    false
}

/// Repeating a report that is counted would, say, charge a bill twice.
fn unless_counted(request: &ReportCalls) -> bool {
    !request.reports.iter().any(Report::is_counted)
}

/// The longest that a reader's request waits. Proxies commonly cut a connection that is silent for a minute.
pub const LONGEST_WAIT: Millis = Millis(30_000);

impl Row {
    /// Whether it is one with which a reader waits for news.
    pub fn is_for_readers(&self) -> bool {
        [ReadStream::ROW.name, ReadReply::ROW.name, AwaitOutcome::ROW.name, Events::ROW.name].contains(&self.name)
    }
}

impl Operation {
    /// How long it may wait for news. That is no time at all unless it is a reader's.
    pub fn wait(&self) -> Millis {
        match self {
            Self::ReadStream(ReadStream { wait, .. })
            | Self::ReadReply(ReadReply { wait, .. })
            | Self::AwaitOutcome(AwaitOutcome { wait, .. })
            | Self::Events(Events { wait, .. }) => LONGEST_WAIT.min(*wait),
            _ => Millis(0),
        }
    }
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
