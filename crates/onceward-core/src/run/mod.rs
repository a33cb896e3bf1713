//! Runs: one execution of an agent, across however many processes it takes.
//!
//! A process takes the run's lease (`lifecycle`) and calls the agent from the top. Each call that the agent makes is
//! matched against the journal ([`Replay`]). A recorded one returns its outcome; a new one executes, and the process
//! reports what came of it (`report`). Steps (`step`) are recorded after they execute, and effects (`effect`) before
//! and after.
//!
//! [`Run`] is the fold. It keeps only the calls that a replay can still make: when a turn or item ends (`frame`), the
//! calls inside it are dropped, which is why resuming a long loop costs no more than resuming a short one.

mod call;
mod effect;
mod frame;
mod lifecycle;
mod matching;
mod report;
mod retry;
mod step;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

pub use call::{Call, CallKey, CallKind, CallRecord, Ended, Frame, Progress, Site};
pub use effect::{Effect, EffectPolicy, EffectTerms, Finding, Move, Stage, Tries, Witness};
pub use frame::{Loop, Map};
pub use lifecycle::{Acquisition, Ending, Standing, Status};
pub use matching::{Match, Pairing, Replay};
pub use report::{Attempt, Fact, Report, Ruling};
pub use step::StepPolicy;

use crate::{Entry, Epoch, Event, Fold, Outcome, Seq, Value, Wait};

/// What a run's journal adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    /// The name of the agent. Empty until the run has started.
    pub agent: String,
    /// The agent's arguments.
    pub input: Value,
    /// Where the run is in its life.
    pub phase: Phase,
    /// The latest lease.
    pub epoch: Epoch,
    phase_at: Seq,
    leased_at: Seq,
    calls: BTreeMap<Seq, CallRecord>,
    by_key: HashMap<CallKey, Seq>,
    by_frame: HashMap<Frame, Vec<Seq>>,
    /// Effects that have begun and have no outcome.
    unsettled: BTreeSet<Seq>,
}

/// Where a run is in its life, as far as its journal can tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// There is no such run.
    #[default]
    Absent,
    /// Nobody drives it.
    Queued,
    /// A process took the lease and has not given it back. It may have died since.
    Leased,
    /// It stopped for these waits, and for its effects in doubt.
    Parked(Vec<Wait>),
    /// The agent returned or raised.
    Ended(Outcome),
}

impl Run {
    /// The call that the entry at `seq` opened, unless its turn or item has ended.
    pub fn call(&self, seq: Seq) -> Option<&CallRecord> {
        self.calls.get(&seq)
    }

    /// The call with this identity.
    pub fn find(&self, key: &CallKey) -> Option<&CallRecord> {
        self.call(*self.by_key.get(key)?)
    }

    /// The calls that a replay can still make, oldest first.
    pub fn calls(&self) -> impl DoubleEndedIterator<Item = &CallRecord> {
        self.calls.values()
    }

    fn apply_to_call(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let seq = entry.settles.unwrap_or(entry.seq);
        if let Some(call) = entry.event.call() {
            if entry.settles.is_some() || self.by_key.insert(call.key.clone(), seq).is_some() {
                return Err("it opens a call that is already open");
            }
            self.calls.insert(seq, CallRecord::open(seq, call));
            if let Some(frame) = call.key.site.frame {
                self.by_frame.entry(frame).or_default().push(seq);
            }
        }
        let record = self.calls.get_mut(&seq).ok_or("it belongs to no open call")?;
        if !matches!(entry.event, Event::MapItem { .. } | Event::LoopCheckpoint { .. }) {
            record.entries.push(entry.seq);
        }
        match &entry.event {
            Event::CallCancelled { waited_ms, .. } => record.cancelled = Some((entry.seq, *waited_ms)),
            Event::CallKept { alias } => {
                record.aliases.push(alias.key.clone());
                self.by_key.insert(alias.key.clone(), seq);
            }
            _ if record.ended.is_some() => return Err("its call has already ended"),
            _ => match record.key.kind {
                CallKind::Step => step::apply(record, entry)?,
                CallKind::Effect => {
                    effect::apply(record, entry)?;
                    match record.ended {
                        None => self.unsettled.insert(seq),
                        Some(_) => self.unsettled.remove(&seq),
                    };
                }
                CallKind::Map | CallKind::Loop => {
                    if let Some(ended) = frame::apply(record, entry)? {
                        self.forget(ended);
                    }
                }
            },
        }
        Ok(())
    }
}

impl Fold for Run {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        if entry.epoch.is_some_and(|epoch| epoch < self.epoch) {
            return Err("it was written under an old lease");
        }
        self.phase = match &entry.event {
            Event::RunStarted { agent, input } => {
                (self.agent, self.input) = (agent.clone(), input.clone());
                Phase::Queued
            }
            Event::RunLeased {} => {
                (self.epoch, self.leased_at) = (entry.epoch.ok_or("a lease has no epoch")?, entry.seq);
                Phase::Leased
            }
            Event::RunReleased {} => Phase::Queued,
            Event::RunParked { waits } => Phase::Parked(waits.clone()),
            Event::RunCompleted { result } => Phase::Ended(Outcome::Result(result.clone())),
            Event::RunFailed { error } => Phase::Ended(Outcome::Error(error.clone())),
            Event::RunRetried { steps, excused } => {
                self.apply_retry(entry.seq, steps, excused);
                return Ok(());
            }
            Event::Bookmarked { .. } => return Ok(()),
            _ => return self.apply_to_call(entry),
        };
        self.phase_at = entry.seq;
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed = vec![Seq(0), self.leased_at, self.phase_at];
        for record in self.calls() {
            needed.extend(&record.entries);
            match &record.progress {
                Progress::Map(map) => needed.extend(map.items.values().map(|(seq, _)| seq)),
                Progress::Loop(turns) => needed.extend([turns.schema_at, turns.state_at]),
                _ => {}
            }
        }
        needed.sort_unstable();
        needed.dedup();
        Some(needed)
    }
}
