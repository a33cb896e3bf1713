//! Events: everything that can be written in a journal.
//!
//! The name of an event is the entry's signed `kind`, and its fields are the entry's payload. Both are stored for ever:
//! add to them, and never rename or remove.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::Role;
use crate::exchange::Exchange;
use crate::pace::Pace;
use crate::record::{Check, Data, Decision, Declaration, Terms};
use crate::run::{
    Assignment, Call, Descent, EffectTerms, Frame, Leftover, Lost, Missed, Origin, Rewind, WhenBusy, Witness,
};
use crate::workspace::{Manifest, Piece};
use crate::{
    Budget, Cost, Digest, Error, Failure, Millis, Outcome, RecordId, Result, RunId, Seq, Span, Timestamp, Value, Wait,
    is_default,
};

macro_rules! events {
    ($(
        $(#[$doc:meta])*
        $kind:literal => $name:ident { $($field:ident: $type:ty,)* $(; $($optional:ident: $optional_type:ty,)*)? }
    )*) => {
        /// What an entry says. A call's first entry has the `call`, and its later entries settle that one.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "docs/format.md describes the fields")]
        pub enum Event {$(
            $(#[$doc])*
            #[serde(rename = $kind)]
            $name {
                $($field: $type,)*
                $($(#[serde(default, skip_serializing_if = "is_default")] $optional: $optional_type,)*)?
            },
        )*}

        impl Event {
            /// Every kind that this release can read.
            pub const KINDS: &[&str] = &[$($kind),*];

            /// The kinds that have [`spans`](Self::spans).
            pub const BOOKMARKS: &[&str] = &["journal.bookmarked", "journal.erased", "run.edited", "run.forked"];

            /// The name under which the event is signed.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => $kind,)*
                }
            }
        }
    };
}

// Fields after the semicolon are left out when they are empty.
events! {
    /// The ledger began, under this notary.
    "ledger.created" => LedgerCreated { public_key: String, secret_check: Digest, }
    /// The notary hands over to this key. The outgoing key signs this, and nothing after it.
    "ledger.rotated" => LedgerRotated { public_key: String, }
    /// The new key confirms that. All that the outgoing one signed is under the first so many `leaves` of the tree.
    "ledger.key_retired" => KeyRetired { leaves: u64, root: Digest, }
    /// No effect may begin anywhere in the ledger.
    "ledger.held" => LedgerHeld { reason: String, }
    /// Effects may begin again.
    "ledger.released" => LedgerReleased {}
    /// The payloads of all the entries before this one are gone. The journal was that of these `parties`.
    "journal.erased" => Erased { reason: String, parties: Vec<String>, }
    /// Of the entries before this one, only these still matter to the journal's state.
    "journal.bookmarked" => Bookmarked { spans: Vec<Span>, }

    /// The run was asked for, perhaps by a parent. If it was given a `budget`, that has its id.
    "run.started" => RunStarted {
        agent: String, input: Value, ; queue: Option<String>, budget: Option<RunId>, descent: Option<Descent>,
        qualified: Option<String>,
    }
    /// It passed to another agent, which starts from this input.
    "run.handed_off" => RunHandedOff { agent: String, input: Value, ; queue: Option<String>, qualified: Option<String>, }
    /// Another run than its parent awaits it.
    "run.watched" => RunWatched { by: RunId, }
    /// A process began to drive the run. So many `lapses` of its lease came just before, with nothing achieved. It
    /// `recovers` the run if the last lease was never given back.
    "run.leased" => RunLeased { ; lapses: u32, recovers: bool, }
    /// The run went back to its queue, unfinished.
    "run.released" => RunReleased {}
    /// The run stopped to wait: for these, and for its effects in doubt.
    "run.parked" => RunParked { ; waits: Vec<Wait>, }
    /// The agent returned.
    "run.completed" => RunCompleted { result: Value, }
    /// The agent raised.
    "run.failed" => RunFailed { error: Failure, }
    /// These failed steps will execute again, and the calls that followed from their failure need not be made again.
    "run.retried" => RunRetried { steps: Vec<Seq>, ; excused: Vec<Seq>, }
    /// Code that went on to diverge added these calls. A replay need not make them.
    "run.excused" => CallsExcused { calls: Vec<Seq>, }
    /// A person asked that no new call begin.
    "run.paused" => RunPaused { ; reason: Option<String>, }
    /// A person ended a pause, or let the steps so far stand for changed ones.
    "run.resumed" => RunResumed { ; keep_recorded: bool, }
    /// A person ended the run.
    "run.cancelled" => RunCancelled { ; reason: Option<String>, }
    /// A person took the run back to an earlier entry, in order to change it.
    "run.edited" => RunEdited { rewind: Rewind, }
    /// The run began as a fork. The entries before this one are its parent's.
    "run.forked" => RunForked { rewind: Rewind, }
    /// A call took the result of the effect left behind that this entry completed.
    "leftover.claimed" => LeftoverClaimed { completed: Origin, }

    /// A step returned.
    "step.completed" => StepCompleted { result: Value, ; took_ms: Millis, call: Option<Call>, }
    /// A step raised, and will be tried again.
    "step.retrying" => StepRetrying { error: Failure, retry_at: Timestamp, ; took_ms: Millis, call: Option<Call>, }
    /// A step raised for the last time.
    "step.failed" => StepFailed { error: Failure, ; took_ms: Millis, call: Option<Call>, }
    /// A person replaced a step's outcome.
    "step.edited" => StepEdited { result: Value, }
    /// The agent stopped waiting for a call.
    "call.cancelled" => CallCancelled { waited_ms: Millis, ; call: Option<Call>, }
    /// A recorded call stands for this one too, though the arguments differ.
    "call.kept" => CallKept { alias: Call, }
    /// An excused call was made after all. If that was too `late` for its outcome's place in the order, it is now here.
    "call.reclaimed" => CallReclaimed { ; late: bool, }

    /// An effect is about to be attempted for the first time. `returns` is the JSON Schema of its result.
    "effect.begun" => EffectBegun {
        key: String, terms: EffectTerms, ; once: Option<Digest>, returns: Option<Value>, call: Option<Call>,
    }
    /// An effect is about to be attempted again.
    "effect.retried" => EffectRetried {}
    /// An attempt stopped with no result on record. Unless it is known to have `happened`, it may or may not have.
    "effect.doubted" => EffectDoubted { reason: String, ; retry_at: Option<Timestamp>, refused: bool, happened: bool, }
    /// The effect has not happened so far, and may be attempted again.
    "effect.cleared" => EffectCleared { witness: Witness, ; retry_at: Option<Timestamp>, }
    /// The effect happened. The outcome is an error only in older entries, where its result could not be recorded.
    "effect.completed" => EffectCompleted { witness: Witness, outcome: Outcome, }
    /// A person replaced the result that a person had given for it.
    "effect.corrected" => EffectCorrected { result: Value, }
    /// The effect did not happen, and will not.
    "effect.failed" => EffectFailed { error: Failure, }
    /// The effect was not attempted: entry `completed` of `run` had used its business key, or was left behind for it.
    "effect.skipped" => EffectSkipped {
        run: RunId, completed: Seq, outcome: Outcome, ; by_hand: bool, call: Option<Call>,
    }
    /// The effect did not begin: it rests on the call that entry `step` opened, which was this old.
    "effect.stale" => EffectStale { step: Seq, age_ms: Millis, ; call: Option<Call>, }
    /// What was `believed` of an effect `since` some time has turned out otherwise.
    "effect.discrepancy" => EffectDiscrepancy { effect: Seq, believed: Value, observed: Value, since: Timestamp, }

    /// The agent asked a question, or an effect asked for approval, perhaps as it `repeats` the one in that entry.
    /// The user of a chat may not give one that is `for_staff`.
    "question.asked" => QuestionAsked {
        schema: Value, ; deadline: Option<Timestamp>, reminders: Vec<Timestamp>, approvers: Vec<String>,
        repeats: Option<Seq>, for_staff: bool, call: Option<Call>,
    }
    /// The time came for one of its reminders, and it had no answer.
    "question.reminded" => QuestionReminded {}
    /// The actor answered, perhaps on behalf of `by`.
    "question.answered" => QuestionAnswered { answer: Value, ; by: Option<String>, reason: Option<String>, }
    /// Somebody sent the run a signal, when its stream stood at `cursor`.
    "signal.sent" => SignalSent { name: String, value: Value, ; cursor: u64, }
    /// The agent began to wait for a signal.
    "signal.awaited" => SignalAwaited { schema: Value, ; deadline: Option<Timestamp>, call: Option<Call>, }
    /// It took the signal that entry `sent` sent. If that begins a conversation's turn, the turn is told what it `missed`.
    "signal.received" => SignalReceived { sent: Seq, value: Value, ; missed: Missed, }
    /// That signal can be received again, as nothing came of its being taken.
    "signal.returned" => SignalReturned { sent: Seq, name: String, value: Value, }
    /// The agent went to sleep.
    "timer.started" => TimerStarted { deadline: Timestamp, ; call: Option<Call>, }
    /// A wait reached its deadline.
    "wait.expired" => WaitExpired {}
    /// A wait is open again: the agent's code refused what ended it, for this reason, or no longer cancels it.
    "wait.reopened" => WaitReopened { ; reason: Option<String>, }

    /// The run is a conversation, whose messages must fit this JSON Schema.
    "conversation.declared" => ConversationDeclared { busy: WhenBusy, schema: Value, }
    /// The messages that these entries sent are to be cancelled.
    "turn.interrupted" => TurnInterrupted { messages: Vec<Seq>, }
    /// The message that this entry sent has its reply. Its turn, if it had one, began in entry `taken`. If it
    /// `ends_edit`, the effects that the latest edit left behind can no longer be claimed.
    "turn.ended" => TurnEnded {
        message: Seq, outcome: Outcome, ; taken: Option<Seq>, left_behind: Vec<Leftover>, ends_edit: bool,
    }

    /// The run started this child.
    "child.started" => ChildStarted { run: RunId, }
    /// The agent began to wait for this run.
    "child.awaited" => ChildAwaited { run: RunId, ; call: Option<Call>, }
    /// This run ended. If that ends a wait, it has the `outcome`.
    "child.ended" => ChildEnded { run: RunId, ; outcome: Option<Outcome>, }
    /// An attempt at `name` may cost this much. With it, the run has `spent` so much in all. If it is `paced`, it may
    /// cost more, and so its budgets limit how many of its like execute at once.
    "cost.reserved" => CostReserved { name: String, cost: Cost, spent: Cost, ; paced: bool, }
    /// It did cost this much, which takes the place of any `reservation`.
    "cost.charged" => CostCharged { name: String, cost: Cost, spent: Cost, ; reservation: Option<Seq>, }
    /// The attempt at `name` whose outcome follows asked a model.
    "model.answered" => ModelAnswered { name: String, exchange: Exchange, }

    /// A map or a `first` began.
    "map.started" => MapStarted { ; call: Option<Call>, }
    /// One item of a map returned.
    "map.item" => MapItem { index: u64, result: Value, ; last_effect: Option<Seq>, }
    /// All items of a map have returned.
    "map.completed" => MapCompleted {}
    /// This branch of a `first` won, and the others are withdrawn.
    "first.decided" => FirstDecided { index: u64, ; last_effect: Option<Seq>, }
    /// The others had made these effects. Within the turn or item `scope`, a repeat of one needs approval.
    "first.left_behind" => FirstLeftBehind { effects: Vec<Lost>, ; scope: Option<Frame>, }
    /// A framework's state is being replaced, and its unfinished step had made these effects. Within the turn `scope`,
    /// another effect with the name of one needs approval.
    "state.left_behind" => StateLeftBehind { effects: Vec<Lost>, scope: Frame, }
    /// A loop began. The call's arguments are its first checkpoint.
    "loop.started" => LoopStarted { version: u32, schema: Value, ; call: Option<Call>, }
    /// A turn ended, perhaps that of a `message`, and turn number `turn` starts from this state. That is `by_hand` if it
    /// is still the one that a person wrote.
    "loop.checkpoint" => LoopCheckpoint {
        turn: u64, version: u32, state: Value, ; schema: Option<Value>, last_effect: Option<Seq>,
        message: Option<Seq>, by_hand: bool,
    }
    /// A person replaced the checkpoint.
    "loop.edited" => LoopEdited { state: Value, }
    /// Reality was found to be as the checkpoint has it.
    "loop.confirmed" => LoopConfirmed {}
    /// It was not as had been `believed` `since` some time. Turn number `turn` starts again, from what was `observed`.
    "loop.discrepancy" => LoopDiscrepancy {
        turn: u64, version: u32, believed: Value, observed: Value, since: Timestamp, ;
        schema: Option<Value>, last_effect: Option<Seq>,
    }
    /// A turn ended the loop.
    "loop.completed" => LoopCompleted { result: Value, ; last_effect: Option<Seq>, }
    /// Something that goes with the next note.
    "note.attached" => NoteAttached { topic: String, value: Value, }
    /// A framework keeps this in the run.
    "note.written" => NoteWritten { note: Value, }
    /// Part of a file in the run's workspace.
    "workspace.piece" => WorkspacePiece { piece: Piece, }
    /// The workspace held this.
    "workspace.snapshot" => WorkspaceSnapshot { manifest: Manifest, }

    /// The effect opened by entry `effect` of `run` took this business key.
    "once.claimed" => OnceClaimed { run: RunId, effect: Seq, }
    /// That effect happened, as entry `completed` of its run says.
    "once.used" => OnceUsed { completed: Seq, }
    /// That effect failed or was undone, and the key is free again.
    "once.freed" => OnceFreed {}

    /// A key of a memory namespace was given this value, by `run` or from outside.
    "memory.written" => MemoryWritten { key: String, value: Value, ; run: Option<RunId>, }
    /// It was deleted.
    "memory.deleted" => MemoryDeleted { key: String, ; run: Option<RunId>, }
    /// This run read the namespace, and so may hold some of it.
    "memory.read" => MemoryRead { run: RunId, }

    /// The effect of `run` that has the key `intent` has this nonce for ever, and sends under these `terms`.
    "nonce.reserved" => NonceReserved { nonce: u64, run: RunId, intent: String, terms: Data, }
    /// A message was signed under that nonce. A `filler` only uses the nonce up, so that later ones can go.
    "nonce.signed" => NonceSigned { nonce: u64, message: String, ; filler: bool, }
    /// One of the nonce's messages was seen to have landed at this place, or with none, to be there no longer.
    "nonce.landed" => NonceLanded { nonce: u64, ; place: Option<Data>, }
    /// These nonces are spent for good, and their effects have ended. The next to be reserved is `next`.
    "nonce.closed" => NoncesClosed { nonces: Vec<u64>, next: u64, }

    /// A budget was made, or topped up to this.
    "budget.set" => BudgetSet { limit: Budget, }
    /// Entry `at` of `run` reserved this much. With it, so much has been `spent` in all. `paced` is the name of
    /// its call, if that may cost more.
    "budget.reserved" => BudgetReserved { run: RunId, at: Seq, cost: Cost, spent: Cost, ; paced: Option<String>, }
    /// `run` was charged, perhaps in place of the reservation `at` that entry. `pace` is what is now known of its call.
    "budget.charged" => BudgetCharged { run: RunId, spent: Cost, ; at: Option<Seq>, pace: Option<Pace>, }
    /// The lease of `run` ended, and its reservations stand as they are.
    "budget.forfeited" => BudgetForfeited { run: RunId, spent: Cost, }
    /// `run` parked until a top-up.
    "budget.awaited" => BudgetAwaited { run: RunId, }
    /// A dependency has failed so many times in a row, and its callers may have to wait `until` some time.
    "breaker.failed" => BreakerFailed { name: String, failures: u32, ; until: Option<Timestamp>, }
    /// One caller was let through, and the others wait on.
    "breaker.probed" => BreakerProbed { name: String, failures: u32, until: Timestamp, }
    /// The dependency answered.
    "breaker.closed" => BreakerClosed { name: String, }

    /// The actor declared an intent, and is its principal.
    "record.created" => RecordCreated { declaration: Declaration, ; terms: Option<Terms>, }
    /// The principal changed the criteria, before the work was accepted.
    "record.amended" => RecordAmended { criteria: Data, }
    /// The performer agreed to do it.
    "record.accepted" => RecordAccepted {}
    /// The performer refused to.
    "record.declined" => RecordDeclined { ; reason: Option<String>, }
    /// The principal let the work begin.
    "record.activated" => RecordActivated {}
    /// The performer noted how far it has come.
    "record.progressed" => RecordProgressed { number: u64, note: String, ; data: Option<Data>, }
    /// This run does the work.
    "record.tied" => RecordTied { run: RunId, }
    /// The performer handed part of the work on, in this record.
    "record.delegated" => RecordDelegated { child: RecordId, }
    /// The performer reported it done.
    "record.submitted" => RecordSubmitted { ; evidence: Option<Data>, }
    /// The verdict on the completion that this settles: the principal's, or that of these checks.
    "record.judged" => RecordJudged { decision: Decision, ; reason: Option<String>, checks: Vec<Check>, automatic: bool, }
    /// The performer asked the principal to cancel it.
    "record.cancel_requested" => RecordCancelRequested { reason: String, }
    /// The principal refused that.
    "record.kept" => RecordKept { ; reason: Option<String>, }
    /// The principal or an operator ended it, unfinished.
    "record.cancelled" => RecordCancelled { reason: String, }
    /// The principal or an operator proposed it to another performer.
    "record.reassigned" => RecordReassigned { performer: String, ; reason: Option<String>, }
    /// It had shown no progress for too long.
    "record.stalled" => RecordStalled {}
    /// Its deadline passed.
    "record.expired" => RecordExpired {}
    /// A version of a contract.
    "contract.published" => ContractPublished { terms: Terms, }

    /// An API key with this SHA-256 was made.
    "key.created" => KeyCreated { role: Role, owner: String, hash: Digest, }
    /// Another took its place.
    "key.replaced" => KeyReplaced { hash: Digest, }
    /// It no longer works.
    "key.revoked" => KeyRevoked {}
    /// Events of these types, or of all, are to be sent to `url`. If part of that is masked, `whole` is the keyed hash of
    /// the URL, which is kept outside the ledger. With `links`, questions come with links to the server at that address.
    "webhook.added" => WebhookAdded { url: String, ; types: Vec<String>, whole: Option<Digest>, links: Option<String>, }
    /// They no longer are.
    "webhook.removed" => WebhookRemoved {}
    /// A server of this release began to listen at `address`.
    "server.started" => ServerStarted { address: String, version: String, }
    /// The server whose start this settles stopped in good order.
    "server.stopped" => ServerStopped {}
    /// A worker of this release began to take runs.
    "worker.started" => WorkerStarted { name: String, version: String, takes: Vec<Assignment>, }
    /// The worker whose start this settles stopped in good order.
    "worker.stopped" => WorkerStopped {}
    /// The server or worker whose start this settles is gone, and did not stop in good order. It was last `seen` then.
    "process.lost" => ProcessLost { seen: Timestamp, }
}

impl Event {
    /// The call that this event opens, or whose question or intent it records.
    pub fn call(&self) -> Option<&Call> {
        match self {
            Self::StepCompleted { call, .. }
            | Self::StepRetrying { call, .. }
            | Self::StepFailed { call, .. }
            | Self::CallCancelled { call, .. }
            | Self::EffectBegun { call, .. }
            | Self::EffectSkipped { call, .. }
            | Self::EffectStale { call, .. }
            | Self::QuestionAsked { call, .. }
            | Self::SignalAwaited { call, .. }
            | Self::TimerStarted { call, .. }
            | Self::ChildAwaited { call, .. }
            | Self::MapStarted { call }
            | Self::LoopStarted { call, .. } => call.as_ref(),
            _ => None,
        }
    }

    /// The values whose histories are stored abridged. Any other is stored whole. This is part of the stored format.
    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let (call, value) = match self {
            Self::StepCompleted { call, result, .. } => (call.as_mut(), Some(result)),
            Self::StepRetrying { call, .. }
            | Self::StepFailed { call, .. }
            | Self::EffectBegun { call, .. }
            | Self::QuestionAsked { call, .. }
            | Self::MapStarted { call }
            | Self::LoopStarted { call, .. } => (call.as_mut(), None),
            Self::EffectCompleted { outcome: Outcome::Result(value), .. }
            | Self::MapItem { result: value, .. }
            | Self::LoopCheckpoint { state: value, .. }
            | Self::LoopCompleted { result: value, .. }
            | Self::RunCompleted { result: value } => (None, Some(value)),
            _ => (None, None),
        };
        call.map(|call| &mut call.args).into_iter().chain(value)
    }

    /// What this event goes back to, if it is an edit or a fork.
    pub fn rewind(&self) -> Option<&Rewind> {
        if let Self::RunEdited { rewind } | Self::RunForked { rewind } = self { Some(rewind) } else { None }
    }

    /// Whether this is the rest of the change that the entry before it began, so that no fork may come between them.
    pub fn completes_previous(&self) -> bool {
        matches!(
            self,
            Self::ChildStarted { .. }
                | Self::LeftoverClaimed { .. }
                | Self::SignalReturned { .. }
                | Self::StepEdited { .. }
                | Self::LoopEdited { .. }
                | Self::FirstLeftBehind { .. }
                | Self::TurnInterrupted { .. }
                | Self::LoopCheckpoint { message: Some(_), .. }
        )
    }

    /// The only earlier entries that matter from here on, if this event lists them.
    pub fn spans(&self) -> Option<&[Span]> {
        match self {
            Self::Bookmarked { spans } => Some(spans),
            Self::Erased { .. } => Some(&[]),
            _ => self.rewind().map(|rewind| rewind.spans.as_slice()),
        }
    }

    /// The event's fields, as one JSON object.
    pub fn payload(&self) -> Result<String> {
        // Serde wraps the fields as `{"kind":…}`, and the kind is stored in the envelope.
        let mut text = crate::json::write(self)?;
        text.pop();
        text.drain(..self.kind().len() + r#"{"":"#.len());
        Ok(text)
    }

    /// The reverse of [`kind`](Self::kind) and [`payload`](Self::payload).
    pub fn parse(kind: &str, payload: &str) -> Result<Self> {
        if !Self::KINDS.contains(&kind) {
            return Err(Error::newer_format(format_args!("the store has an entry of kind {kind:?}")));
        }
        // Its depth is not bounded here: payloads are read only once they are believed.
        Self::deserialize(crate::json::variant(kind, payload))
            .map_err(|error| Error::newer_format(format_args!("the store has a {kind} entry with {error}")))
    }
}
