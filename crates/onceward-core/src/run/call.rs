//! Calls: what identifies one, and what a journal knows about it.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Loop, Map, Origin, Pending};
use crate::{Agreement, Comparable, Digest, Entry, Limits, Millis, Outcome, Result, Seq, Timestamp, Value, is_default};

/// The sorts of recorded call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallKind {
    /// Safe to repeat.
    Step,
    /// Changes the world.
    Effect,
    /// Runs a function on each of several items.
    Map,
    /// Runs a function on a state until it is done.
    Loop,
    /// Runs several branches until one returns.
    First,
    /// Waits for an answer.
    Question,
    /// Waits for a signal.
    Signal,
    /// Waits for a time.
    Timer,
    /// Waits for another run.
    Child,
}

impl std::fmt::Display for CallKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One item of a map or one turn of a loop. When it ends, the calls in it are never replayed again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Frame {
    /// The entry that opened the map or loop.
    pub of: Seq,
    /// The number of the item or turn, from 0.
    pub index: u64,
}

impl Frame {
    /// All the frames of the map or loop that entry `of` opened, as a range in their order.
    pub fn all_of(of: Seq) -> RangeInclusive<Self> {
        Self { of, index: 0 }..=Self { of, index: u64::MAX }
    }
}

/// Where a call is made, and under what name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Site {
    /// The name of the function.
    pub name: String,
    /// The innermost item or turn, or none at the top of the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub frame: Option<Frame>,
    /// The named scopes within that frame, outermost first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Vec<String>,
    /// The effect that the call undoes. An undo comes before the agent, and stands apart from all that the agent does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undoes: Option<Origin>,
    /// The part of the work that it is in, if a framework resumes such parts by itself. A replay need not come back to a
    /// strand, so its calls hold none outside it, and have no order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strand: Option<String>,
}

/// A call's identity. It has no position in it, so concurrent tasks may make their calls in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct CallKey {
    /// Its sort.
    pub kind: CallKind,
    /// Its place and name.
    #[serde(flatten)]
    pub site: Site,
    /// The digest of its arguments.
    pub digest: Digest,
    /// A second hash of them, if they have defaults or names that the digest leaves out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: Option<Digest>,
    /// The qualified name of its function, such as `shop.crm:Crm.get`, if its SDK knows that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub qualified: Option<String>,
    /// How many identical calls came before it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub count: u64,
}

impl CallKey {
    /// What tells its call from all others in a stream's chunks.
    pub fn in_streams(&self) -> String {
        format!("{:.12}", Digest::of(serde_json::json!(self).to_string().as_bytes()).to_string())
    }

    /// The identity of the first call at `site` with these arguments.
    pub fn first(kind: CallKind, site: Site, args: &Value) -> Result<Self> {
        let (digest, fingerprint) = args.hashes()?;
        Ok(Self { kind, site, digest, fingerprint, qualified: None, count: 0 })
    }

    /// Whether it has more than format 1 knew of.
    pub(super) fn is_refined(&self) -> bool {
        self.fingerprint.is_some() || self.qualified.is_some()
    }
}

/// A call as the agent made it.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    /// Its identity.
    #[serde(flatten)]
    pub key: CallKey,
    /// Whether its outcome is delivered in journal order. A call that blocks its thread cannot wait for others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ordered: bool,
    /// Whether another call was open at its site at the same time, so that their order means nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlapped: bool,
    /// The entry of the latest outcome that the agent had been given in its frame when it made the call, or 0. It is
    /// noted only if other calls were open there, whose outcomes may be recorded before this call is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub made_after: Option<Seq>,
    /// Its arguments.
    pub args: Value,
}

/// A call whose arguments have been parsed, so that it can be compared with many others, wherever each was made.
#[derive(Clone, Debug)]
pub struct ParsedCall {
    name: String,
    qualified: Option<String>,
    args: Comparable,
}

impl ParsedCall {
    /// Parses the call that has this identity and these arguments.
    pub fn new(key: &CallKey, args: &Value) -> Result<Self> {
        Ok(Self { name: key.site.name.clone(), qualified: key.qualified.clone(), args: args.comparable()? })
    }

    /// Compares this call, which is on record, with a call of today's code. `namesakes` are the qualified names of the
    /// other functions that are defined under the name of today's.
    pub fn compare(&self, today: &Self, namesakes: &[String]) -> Agreement {
        // If it cannot be told which function made the call, it is safer to take it for this one than to repeat it.
        let is_anothers = || {
            let own = today.qualified.as_deref();
            let defined: Vec<_> = [own].into_iter().chain(namesakes.iter().map(|it| Some(it.as_str()))).collect();
            super::pick_function(self.qualified.as_deref(), &defined).is_some_and(|at| defined[at] != own)
        };
        match self.args.compare(&today.args) {
            agreement if agreement != Agreement::Different && self.name == today.name && !is_anothers() => agreement,
            _ => Agreement::Different,
        }
    }
}

/// What a journal's entries say about one call.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct CallRecord {
    /// The entry that opened it.
    pub seq: Seq,
    /// Its identity.
    pub key: CallKey,
    /// When it did, or for a step, when it last executed.
    pub(super) time: Timestamp,
    /// Other identities that it has been kept for.
    pub aliases: Vec<CallKey>,
    /// See [`Call::ordered`].
    pub ordered: bool,
    /// See [`Call::overlapped`].
    pub overlapped: bool,
    /// See [`Call::made_after`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub made_after: Option<Seq>,
    /// Whether it followed from a failure that has since been retried, so that a replay may never make it.
    pub excused: bool,
    /// The entry at which it was last made again, having been excused.
    pub(super) reclaimed: Option<Seq>,
    /// If the agent stopped waiting for it: the entry that says so, and how long it had waited.
    pub cancelled: Option<(Seq, Millis)>,
    /// How far it has come.
    pub progress: Progress,
    /// How it ended.
    pub ended: Option<Ended>,
    /// Its entries, apart from the items and checkpoints that `progress` lists.
    pub(super) entries: Vec<Seq>,
}

/// How far a call has come.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// There is nothing to carry on from.
    None,
    /// A step that is between attempts.
    Retrying {
        /// How many attempts have failed.
        failures: u32,
        /// When the next is due.
        retry_at: Timestamp,
    },
    /// An effect that has begun.
    Effect(Box<Effect>),
    /// A wait, or an effect's approval.
    Wait(Box<Pending>),
    /// A map or a `first` that has begun.
    Map(Map),
    /// A loop that has begun.
    Loop(Box<Loop>),
}

/// A call's recorded outcome.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Ended {
    /// The entry that gives it its place in the order. That holds it, unless it was reclaimed late.
    pub seq: Seq,
    /// The result or error.
    pub outcome: Outcome,
    /// Whether a person gave it, in which case it may lack the tags of its type.
    pub by_hand: bool,
}

impl CallRecord {
    pub(super) fn open(entry: &Entry, call: &Call) -> Self {
        Self {
            seq: entry.seq,
            time: entry.time,
            key: call.key.clone(),
            aliases: Vec::new(),
            ordered: call.ordered,
            overlapped: call.overlapped,
            made_after: call.made_after,
            excused: false,
            reclaimed: None,
            cancelled: None,
            progress: Progress::None,
            ended: None,
            entries: Vec::new(),
        }
    }

    /// Its latest entry, and the one that opened it.
    pub(super) fn latest_change(&self) -> Option<(Seq, Seq)> {
        self.entries.last().map(|latest| (*latest, self.seq))
    }

    /// Every identity under which a call finds this record.
    pub fn keys(&self) -> impl Iterator<Item = &CallKey> {
        std::iter::once(&self.key).chain(&self.aliases)
    }

    /// What the agent got from the call, if it has ended. A map's results are in its items.
    pub fn outcome(&self) -> Option<Outcome> {
        let outcome = self.ended.as_ref()?.outcome.clone();
        let Progress::Map(map) = &self.progress else { return Some(outcome) };
        let winner = map.winner.map(|index| index.to_string());
        let results: Vec<_> =
            winner.as_deref().into_iter().chain(map.items.values().map(|(_, it)| it.text())).collect();
        Value::parse(format!("[{}]", results.join(",")), &Limits::CEILING).ok().map(Outcome::Result)
    }

    /// The values in it that a report has given, and that may be [abridged](Value::abridged) on their way back.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let own = match &mut self.progress {
            Progress::Effect(effect) => Some(&mut effect.args),
            Progress::Wait(pending) => Some(&mut pending.subject),
            Progress::Loop(turns) => Some(&mut turns.state),
            Progress::None | Progress::Retrying { .. } | Progress::Map(_) => None,
        };
        let result = match &mut self.ended {
            Some(Ended { outcome: Outcome::Result(result), .. }) => Some(result),
            _ => None,
        };
        own.into_iter().chain(result)
    }

    /// The state of the effect, if this is one that has begun.
    pub fn effect(&self) -> Option<&Effect> {
        match &self.progress {
            Progress::Effect(effect) => Some(effect),
            _ => None,
        }
    }

    /// The last effect that this call stands for: itself, or one in an item or turn that has ended.
    pub fn last_effect(&self) -> Option<Seq> {
        match &self.progress {
            _ if self.key.site.undoes.is_some() => None,
            Progress::Effect(effect) => Some(effect.intent),
            Progress::Map(map) => map.last_effect,
            Progress::Loop(turns) => turns.last_effect,
            Progress::None | Progress::Retrying { .. } | Progress::Wait(_) => None,
        }
    }

    /// Whether a replay that does not make this call has dropped an effect or a question.
    pub fn is_binding(&self) -> bool {
        let asked =
            matches!((self.key.kind, &self.progress), (CallKind::Question | CallKind::Effect, Progress::Wait(_)));
        self.last_effect().is_some()
            || (asked && self.cancelled.is_none() && !self.excused && self.key.site.undoes.is_none())
    }

    /// Whether this is a `first` that branch `index` has won.
    pub fn has_won(&self, index: u64) -> bool {
        matches!(&self.progress, Progress::Map(map) if map.winner == Some(index))
    }

    /// Whether this is a `first` that another branch than `index` has won.
    pub fn has_lost(&self, index: u64) -> bool {
        matches!(&self.progress, Progress::Map(map) if map.winner.is_some_and(|winner| winner != index))
    }

    pub(super) fn end(&mut self, seq: Seq, outcome: Outcome) {
        self.ended = Some(Ended { seq, outcome, by_hand: false });
    }
}
