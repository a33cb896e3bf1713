//! Entries, and the folds that add them up.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, Epoch, Error, Event, JournalId, Json, Result, Seq, Time, Timestamp};

/// One immutable fact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    /// What happened. Events gain fields, so users read [`kind`](Self::kind) and [`plain`](Self::plain) instead.
    #[doc(hidden)]
    pub event: Event,
}

impl Entry {
    /// The name under which it is signed, such as `step.completed`.
    pub fn kind(&self) -> &'static str {
        self.event.kind()
    }

    /// The entry as people and scripts see it: its event is a `kind` and `data`, with values in their plain view.
    pub fn plain(&self) -> Result<Json> {
        let Self { seq, time, actor, principal, epoch, settles, event } = self;
        Ok(serde_json::json!({
            "seq": seq, "time": time, "kind": event.kind(), "actor": actor, "principal": principal, "epoch": epoch,
            "settles": settles, "data": crate::value::plain_fields(&event.payload()?)?,
        }))
    }

    /// Its plain `data` for a page, which says so where something is too large to be shown.
    #[doc(hidden)]
    pub fn shown_data(&self) -> Result<Json> {
        crate::value::shown_fields(&self.event.payload()?)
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    /// The first of them.
    pub first: Seq,
    /// The last of them.
    pub last: Seq,
    /// The hash of the last one's envelope.
    pub hash: Digest,
}

/// Who erased a journal, when and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Erasure(String);

impl Erasure {
    /// What `entry` says, if it is an erasure.
    pub fn of(entry: &Entry) -> Option<Self> {
        let Event::Erased { reason, .. } = &entry.event else { return None };
        Some(Self(format!("was erased by {} at {}: {reason}", entry.actor, Time(entry.time))))
    }

    /// The error for whoever asks for `journal`.
    pub fn refusal(&self, journal: &JournalId) -> Error {
        let (kind, id) = journal.parts();
        Error::Erased(format!("{kind} {id} {}. Its id cannot be used again", self.0))
    }
}
