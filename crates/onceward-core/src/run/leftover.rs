//! Effects that an edit or a fork leaves behind.
//!
//! Going back in a journal does not take the world back. So an effect that happened after the chosen point stays on the
//! books: one later call with its name and arguments gets its result, and does not fire. An undo takes it off them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallKey, CallRecord, EffectTerms, Run};
use crate::{Digest, Entry, Event, Outcome, RunId, Seq, is_default};

/// An entry of some run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    /// The run.
    pub run: RunId,
    /// The entry.
    pub seq: Seq,
}

/// An effect that has happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Leftover {
    /// The entry that says so. This is its identity, in whichever run it is listed.
    pub completed: Origin,
    /// The entry of that run that began it, and holds its arguments.
    pub begun: Seq,
    /// Its name.
    pub name: String,
    /// The digest of its arguments.
    pub digest: Digest,
    /// See [`CallKey::fingerprint`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: Option<Digest>,
    /// See [`CallKey::qualified`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub qualified: Option<String>,
    /// The keyed hash of its business key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub once: Option<Digest>,
    /// Whether it declared an undo.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undoable: bool,
    /// Whether the run that lists it is to undo it, before doing anything else.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undo: bool,
}

/// Gathers what has happened since some entry, from the entries after it.
#[derive(Debug, Default)]
pub struct Aftermath {
    begun: HashMap<Seq, (Seq, CallKey, EffectTerms, Option<Digest>)>,
    effects: Vec<Leftover>,
    /// The signals sent since, as entries that would put them back in a buffer, and the interruptions among them.
    pub(super) signals: Vec<Event>,
}

impl Aftermath {
    /// The kinds of entry that it needs to see.
    pub const KINDS: &[&str] = &["effect.begun", "effect.completed", "run.forked", "signal.sent", "turn.interrupted"];

    /// Starts from the run as it stood at that entry.
    pub fn since(then: &Run) -> Self {
        let begun = then
            .unsettled_effects()
            .map(|(record, it)| (record.seq, (it.intent, record.key.clone(), it.terms, it.once)));
        Self { begun: begun.collect(), effects: then.leftovers.clone(), signals: Vec::new() }
    }

    /// Takes in the next entry. `owner` is the run that wrote it, which for a fork may be an ancestor.
    pub fn see(&mut self, owner: &RunId, entry: &Entry) {
        let call = entry.settles.unwrap_or(entry.seq);
        match &entry.event {
            Event::EffectBegun { terms, once, call: Some(made), .. } => {
                self.begun.insert(call, (entry.seq, made.key.clone(), *terms, *once));
            }
            Event::EffectCompleted { .. } => {
                let Some((begun, key, terms, once)) = self.begun.remove(&call).filter(|it| it.1.site.undoes.is_none())
                else {
                    return;
                };
                let completed = Origin { run: owner.clone(), seq: entry.seq };
                let CallKey { site, digest, fingerprint, qualified, .. } = key;
                let (name, undoable, undo) = (site.name, terms.undoable, false);
                self.effects.push(Leftover {
                    completed,
                    begun,
                    name,
                    digest,
                    fingerprint,
                    qualified,
                    once,
                    undoable,
                    undo,
                });
            }
            // Only a fork brings in effects that this journal has not seen happen.
            Event::RunForked { rewind } => self.effects.extend(rewind.left_behind.iter().cloned()),
            Event::SignalSent { name, value, .. } => {
                self.signals.push(Event::SignalReturned { sent: entry.seq, name: name.clone(), value: value.clone() });
            }
            Event::TurnInterrupted { .. } => self.signals.push(entry.event.clone()),
            _ => {}
        }
    }

    /// The effects, oldest first, each once.
    pub fn effects(&self) -> Vec<Leftover> {
        let mut seen = std::collections::HashSet::new();
        self.effects.iter().filter(|effect| seen.insert(&effect.completed)).cloned().collect()
    }
}

impl Run {
    pub(crate) fn leftover(&self, completed: &Origin) -> Option<&Leftover> {
        self.leftovers.iter().find(|effect| effect.completed == *completed)
    }

    /// The effects left behind that have the name of a call which wants to begin, oldest first. A call that has asked
    /// for approval, or been given it, can still stand for one.
    pub(super) fn leftovers_for<'a>(&'a self, key: &'a CallKey) -> impl Iterator<Item = &'a Leftover> {
        let same = |it: &&Leftover| !it.undo && it.name == key.site.name;
        self.leftovers.iter().chain(self.conversation.unclaimed()).filter(same).filter(|_| {
            let unbegun = self.find(key).is_none_or(|record| record.ended.is_none() && record.effect().is_none());
            unbegun && key.site.undoes.is_none() && key.site.frame.is_none_or(|frame| self.is_open(frame))
        })
    }

    /// Whether an edit or a fork has left behind a call of `name`, with arguments of this `digest`, later than `after`.
    pub fn has_later_leftover(&self, after: &Origin, name: &str, digest: Digest) -> bool {
        let mut later = self.leftovers.iter().skip_while(|it| it.completed != *after);
        later.any(|it| it.name == name && it.digest == digest)
    }

    /// Whether a call may have claimed an effect that was left behind.
    pub(super) fn may_have_claims(&self) -> bool {
        let has_claimed_since_rewind = self.rewound_at.len() > 1;
        has_claimed_since_rewind || !self.conversation.left_behind().is_empty()
    }

    /// The first entry of the run `id` that comes after both the effect in `completed` and the latest edit or fork.
    pub fn first_entry_after(&self, id: &RunId, completed: &Origin) -> Seq {
        let own = (completed.run == *id).then_some(completed.seq);
        own.max(self.rewound_at.first().copied()).map_or(Seq(0), Seq::next)
    }

    pub(super) fn apply_claim(&mut self, at: Seq, completed: &Origin) {
        let inherited =
            self.leftovers.iter().position(|it| it.completed == *completed).map(|it| self.leftovers.remove(it));
        self.rewound_at.extend(inherited.as_ref().and(Some(at)));
        self.conversation.claim(at, completed, inherited.zip(self.rewound_at.first().copied()));
    }

    /// The effects that this run has still to undo, newest first.
    pub fn undos(&self) -> Vec<Leftover> {
        let done = |origin: &Origin| {
            let happened =
                |record: &CallRecord| matches!(&record.ended, Some(it) if matches!(it.outcome, Outcome::Result(_)));
            self.calls().any(|record| record.key.site.undoes.as_ref() == Some(origin) && happened(record))
        };
        self.leftovers.iter().rev().filter(|it| it.undo && !done(&it.completed)).cloned().collect()
    }
}
