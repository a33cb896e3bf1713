//! Entries: everything that can be written in a journal.
//!
//! The name of an event is the entry's signed `kind`, and its fields are the entry's payload. Both are stored for ever:
//! add to them, and never rename or remove.

use serde::{Deserialize, Serialize};

use crate::run::{Call, EffectTerms, Witness};
use crate::{
    Digest, Epoch, Error, Failure, Json, Millis, Outcome, Result, RunId, Seq, Timestamp, Value, Wait, is_default,
};

/// One immutable fact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its position in its journal.
    pub seq: Seq,
    /// When it was written. Times never fall within a journal.
    pub time: Timestamp,
    /// Who reported it.
    pub actor: String,
    /// Who is accountable for the actor.
    pub principal: String,
    /// The lease under which it was written, if it needed one.
    pub epoch: Option<Epoch>,
    /// The entry that opened the call which this one carries on.
    pub settles: Option<Seq>,
    /// What happened.
    pub event: Event,
}

impl Entry {
    /// The entry as people and scripts see it: its event is a `kind` and `data`, with values in their plain view.
    pub fn plain(&self) -> Result<Json> {
        let Self { seq, time, actor, principal, epoch, settles, event } = self;
        Ok(serde_json::json!({
            "seq": seq, "time": time, "kind": event.kind(), "actor": actor, "principal": principal, "epoch": epoch,
            "settles": settles, "data": crate::value::plain_fields(&event.payload()?)?,
        }))
    }
}

/// An entry that has been decided on, and has no place or time yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    /// See [`Entry::epoch`].
    pub epoch: Option<Epoch>,
    /// See [`Entry::settles`].
    pub settles: Option<Seq>,
    /// What happened.
    pub event: Event,
}

impl Draft {
    /// Gives the draft its place.
    pub fn stamp(self, seq: Seq, time: Timestamp, actor: &str, principal: &str) -> Entry {
        let Self { epoch, settles, event } = self;
        Entry { seq, time, actor: actor.to_owned(), principal: principal.to_owned(), epoch, settles, event }
    }
}

impl From<Event> for Draft {
    fn from(event: Event) -> Self {
        Self { epoch: None, settles: None, event }
    }
}

/// The state that a journal's entries add up to.
pub trait Fold: Default {
    /// Takes in the next entry, or says why it cannot follow those before it.
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str>;

    /// The entries that alone would fold to this state, in order. `None` means all of them.
    fn needed(&self) -> Option<Vec<Seq>> {
        None
    }
}

/// Consecutive entries, pinned by the hash of the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The first of them.
    pub first: Seq,
    /// The last of them.
    pub last: Seq,
    /// The hash of the last one's envelope.
    pub hash: Digest,
}

macro_rules! events {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($field:ident: $type:ty,)* $(; $($optional:ident: $optional_type:ty,)*)? })*) => {
        /// What an entry says. An event with a `call` opens that call; the call's later entries settle that one.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// Of the entries before this one, only these still matter to the journal's state.
    "journal.bookmarked" => Bookmarked { spans: Vec<Span>, }

    /// The run was asked for.
    "run.started" => RunStarted { agent: String, input: Value, }
    /// A process began to drive the run.
    "run.leased" => RunLeased {}
    /// The lease ended with the run unfinished.
    "run.released" => RunReleased {}
    /// The run stopped to wait: for these, and for its effects in doubt.
    "run.parked" => RunParked { ; waits: Vec<Wait>, }
    /// The agent returned.
    "run.completed" => RunCompleted { result: Value, }
    /// The agent raised.
    "run.failed" => RunFailed { error: Failure, }
    /// These failed steps will execute again, and the calls that followed from their failure need not be made again.
    "run.retried" => RunRetried { steps: Vec<Seq>, ; excused: Vec<Seq>, }

    /// A step returned.
    "step.completed" => StepCompleted { result: Value, ; took_ms: Millis, call: Option<Call>, }
    /// A step raised, and will be tried again.
    "step.retrying" => StepRetrying { error: Failure, retry_at: Timestamp, ; took_ms: Millis, call: Option<Call>, }
    /// A step raised for the last time.
    "step.failed" => StepFailed { error: Failure, ; took_ms: Millis, call: Option<Call>, }
    /// The agent stopped waiting for a call.
    "call.cancelled" => CallCancelled { waited_ms: Millis, ; call: Option<Call>, }
    /// A recorded call stands for this one too, though the arguments differ.
    "call.kept" => CallKept { alias: Call, }

    /// An effect is about to be attempted for the first time.
    "effect.begun" => EffectBegun { key: String, terms: EffectTerms, ; once: Option<Digest>, call: Option<Call>, }
    /// An effect is about to be attempted again.
    "effect.retried" => EffectRetried {}
    /// An attempt stopped, and the effect may or may not have happened.
    "effect.doubted" => EffectDoubted { reason: String, ; retry_at: Option<Timestamp>, refused: bool, }
    /// The effect has not happened so far, and may be attempted again.
    "effect.cleared" => EffectCleared { witness: Witness, ; retry_at: Option<Timestamp>, }
    /// The effect happened. The outcome is an error only if its result could not be recorded.
    "effect.completed" => EffectCompleted { witness: Witness, outcome: Outcome, }
    /// The effect did not happen, and will not.
    "effect.failed" => EffectFailed { error: Failure, }
    /// The effect was not attempted, as entry `completed` of `run` had already used its business key.
    "effect.skipped" => EffectSkipped { run: RunId, completed: Seq, outcome: Outcome, ; call: Option<Call>, }

    /// A map began.
    "map.started" => MapStarted { ; call: Option<Call>, }
    /// One item of a map returned.
    "map.item" => MapItem { index: u64, result: Value, ; last_effect: Option<Seq>, }
    /// All items of a map have returned.
    "map.completed" => MapCompleted {}
    /// A loop began. The call's arguments are its first checkpoint.
    "loop.started" => LoopStarted { version: u32, schema: Value, ; call: Option<Call>, }
    /// A turn ended, and turn number `turn` starts from this state.
    "loop.checkpoint" => LoopCheckpoint {
        turn: u64, version: u32, state: Value, ; schema: Option<Value>, last_effect: Option<Seq>,
    }
    /// A turn ended the loop.
    "loop.completed" => LoopCompleted { result: Value, ; last_effect: Option<Seq>, }

    /// The effect opened by entry `effect` of `run` took this business key.
    "once.claimed" => OnceClaimed { run: RunId, effect: Seq, }
    /// That effect happened, as entry `completed` of its run says.
    "once.used" => OnceUsed { completed: Seq, }
    /// That effect failed, and the key is free again.
    "once.freed" => OnceFreed {}
}

impl Event {
    /// The call that this event opens.
    pub fn call(&self) -> Option<&Call> {
        match self {
            Self::StepCompleted { call, .. }
            | Self::StepRetrying { call, .. }
            | Self::StepFailed { call, .. }
            | Self::CallCancelled { call, .. }
            | Self::EffectBegun { call, .. }
            | Self::EffectSkipped { call, .. }
            | Self::MapStarted { call }
            | Self::LoopStarted { call, .. } => call.as_ref(),
            _ => None,
        }
    }

    /// The event's fields, as one JSON object.
    pub fn payload(&self) -> Result<String> {
        // Serde wraps the fields as `{"kind":…}`, and the kind is stored in the envelope.
        let mut text = serde_json::to_string(self).map_err(|error| Error::Invalid(error.to_string()))?;
        text.pop();
        text.drain(..self.kind().len() + r#"{"":"#.len());
        Ok(text)
    }

    /// The reverse of [`kind`](Self::kind) and [`payload`](Self::payload).
    pub fn parse(kind: &str, payload: &str) -> Result<Self> {
        if !Self::KINDS.contains(&kind) {
            return Err(Error::newer_format(format_args!("the store has an entry of kind {kind:?}")));
        }
        let wrapped = format!(r#"{{"{kind}":{payload}}}"#);
        let mut reader = serde_json::Deserializer::from_str(&wrapped);
        // A wait's detail holds a value of full depth, a few levels down. Payloads are read only once they are believed.
        reader.disable_recursion_limit();
        Self::deserialize(&mut reader)
            .map_err(|error| Error::newer_format(format_args!("the store has a {kind} entry with {error}")))
    }
}
