//! The stability record: what has gone wrong, and what came of it. It names no run, key or machine, so that it can be
//! published.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::run::{Assignment, Run, Stage, Witness};
use crate::{Draft, Entry, Event, Fold, JournalId, Millis, Seq, Time, Timestamp};

/// How many interruptions are listed one by one.
const LISTED: usize = 100;

/// The sorts of entry in a run that the record is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Incident {
    /// A run was taken over from a process that had died or frozen.
    Recovery,
    /// An effect came into doubt, or out of it.
    Doubt,
    /// The world was not as a run believed.
    Discrepancy,
}

crate::as_word!(Incident, to_lowercase);

impl Incident {
    /// What `draft` is, as the next entry of `run`.
    pub fn of(run: &Run, draft: &Draft) -> Option<Self> {
        let stage = || Some(&run.call(draft.settles?)?.effect()?.stage);
        match draft.event {
            Event::RunLeased { recovers: true, .. } => Some(Self::Recovery),
            Event::LoopDiscrepancy { .. } | Event::EffectDiscrepancy { .. } => Some(Self::Discrepancy),
            Event::EffectDoubted { .. } => Some(Self::Doubt),
            Event::EffectCompleted { .. } | Event::EffectCleared { .. } => {
                matches!(stage()?, Stage::InDoubt { .. } | Stage::InFlight { doubted: true }).then_some(Self::Doubt)
            }
            _ => None,
        }
    }
}

/// The state of the journal `system`.
#[derive(Clone, Debug, Default)]
pub struct Processes {
    /// The starts that nothing has settled, with their times.
    pub open: BTreeMap<Seq, Timestamp>,
}

impl Fold for Processes {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        if matches!(entry.event, Event::ServerStarted { .. } | Event::WorkerStarted { .. }) {
            self.open.insert(entry.seq, entry.time);
        }
        entry.settles.map(|start| self.open.remove(&start));
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        Some(self.open.keys().copied().collect())
    }
}

/// How a ledger's servers, workers and runs have fared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each part describes itself")]
pub struct Stability {
    /// The start of the time that it covers.
    pub since: Time,
    /// The end.
    pub until: Time,
    pub interruptions: Interruptions,
    pub recoveries: Recoveries,
    pub doubts: Doubts,
    pub discrepancies: Discrepancies,
}

/// The times that a server or a worker stopped or was lost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Interruptions {
    /// How many there were.
    pub count: u64,
    /// How many were stops in good order.
    pub clean: u64,
    /// How many were not.
    pub unclean: u64,
    /// For how long in all some work had nobody to do it.
    pub duration_ms: Millis,
    /// The latest hundred, newest first.
    pub items: Vec<Interruption>,
}

/// One of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Interruption {
    /// `server` or `worker`.
    pub process: String,
    /// When it stopped, or was last seen.
    pub at: Time,
    /// Whether it stopped in good order.
    pub clean: bool,
    /// How long it was until another did its work. That is 0 if another already did.
    pub duration_ms: Millis,
    /// Whether none does yet.
    pub ongoing: bool,
}

/// The times that a run was taken over, each timed from the last entry of the process that had it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Recoveries {
    pub count: u64,
    pub median_ms: Option<Millis>,
    pub max_ms: Option<Millis>,
}

/// The effects that came into doubt, by what last settled each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Doubts {
    pub count: u64,
    pub by_key: u64,
    pub by_lookup: u64,
    pub by_person: u64,
    pub open: u64,
}

/// The times that the world was not as a run believed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Discrepancies {
    /// How many there were.
    pub count: u64,
    /// How many were about the state of a loop.
    pub of_state: u64,
    /// How many were about an effect in flight, as after a reorganisation of a chain.
    pub of_effects: u64,
}

/// A server or a worker.
struct Process {
    /// What a worker takes. Those with the same do each other's work, as all servers do.
    work: Option<Vec<Assignment>>,
    began: Timestamp,
    /// When it ended, and whether in good order.
    ended: Option<(Timestamp, bool)>,
}

/// Gathers entries for a [`Stability`].
#[derive(Default)]
pub struct StabilityBuilder {
    lives: BTreeMap<Seq, Process>,
    recoveries: Vec<Millis>,
    doubts: HashMap<(JournalId, Option<Seq>), Option<Witness>>,
    discrepancies: Discrepancies,
}

impl StabilityBuilder {
    /// Takes in the next entry of the journal `system`.
    pub fn see_process(&mut self, entry: &Entry) {
        let life = |work| Process { work, began: entry.time, ended: None };
        let ended = match &entry.event {
            Event::ServerStarted { .. } => return drop(self.lives.insert(entry.seq, life(None))),
            Event::WorkerStarted { takes, .. } => return drop(self.lives.insert(entry.seq, life(Some(takes.clone())))),
            Event::ProcessLost { seen } => (*seen, false),
            _ => (entry.time, true),
        };
        // One that was taken for lost, and had only been frozen, may still stop.
        entry.settles.and_then(|start| self.lives.get_mut(&start)).map(|life| life.ended.get_or_insert(ended));
    }

    /// Takes in a run's next [`Incident`]. For a recovery, `silent_since` is the time of the last holder's last entry.
    pub fn see_incident(&mut self, journal: &JournalId, entry: &Entry, silent_since: Timestamp) {
        let effect = (journal.clone(), entry.settles);
        match entry.event {
            Event::RunLeased { recovers: true, .. } => self.recoveries.push(silent_since.until(entry.time)),
            Event::EffectDoubted { .. } => drop(self.doubts.insert(effect, None)),
            Event::EffectCompleted { witness, .. } | Event::EffectCleared { witness, .. } => {
                self.doubts.entry(effect).and_modify(|settled| *settled = Some(witness));
            }
            Event::LoopDiscrepancy { .. } => self.discrepancies.of_state += 1,
            Event::EffectDiscrepancy { .. } => self.discrepancies.of_effects += 1,
            _ => {}
        }
    }

    /// The record of the time from `since`, of whose incidents it has seen all.
    pub fn finish(mut self, since: Timestamp, now: Timestamp) -> Stability {
        self.recoveries.sort_unstable();
        let (count, max_ms) = (self.recoveries.len(), self.recoveries.last().copied());
        let recoveries = Recoveries { count: count as u64, median_ms: self.recoveries.get(count / 2).copied(), max_ms };
        let by = |witness| self.doubts.values().filter(|it| **it == witness).count() as u64;
        let [by_key, by_lookup, by_person] = [Witness::Function, Witness::Lookup, Witness::Person].map(Some).map(by);
        let doubts = Doubts { count: self.doubts.len() as u64, by_key, by_lookup, by_person, open: by(None) };
        let count = self.discrepancies.of_state + self.discrepancies.of_effects;
        let (interruptions, discrepancies) =
            (self.interruptions(since, now), Discrepancies { count, ..self.discrepancies });
        Stability { since: Time(since), until: Time(now), interruptions, recoveries, doubts, discrepancies }
    }

    fn interruptions(&self, since: Timestamp, now: Timestamp) -> Interruptions {
        let mut all = Interruptions::default();
        let mut peers = BTreeMap::<_, Vec<&Process>>::new();
        self.lives.values().for_each(|life| peers.entry(&life.work).or_default().push(life));
        for (work, lives) in peers {
            let mut ends: Vec<_> = lives.iter().filter_map(|life| life.ended).collect();
            ends.sort_unstable();
            for (earlier, (at, clean)) in ends.iter().copied().enumerate().filter(|(_, (at, _))| *at >= since) {
                // Once so many have ended, it takes one more start than that for any to be at work.
                let relief = lives.get(earlier + 1).map(|life| life.began);
                let (process, duration_ms) =
                    (if work.is_some() { "worker" } else { "server" }, at.until(relief.unwrap_or(now)));
                (all.count, all.clean) = (all.count + 1, all.clean + u64::from(clean));
                all.duration_ms.0 += duration_ms.0;
                all.items.push(Interruption {
                    process: process.to_owned(),
                    at: Time(at),
                    clean,
                    duration_ms,
                    ongoing: relief.is_none(),
                });
            }
        }
        all.items.sort_by_key(|it| std::cmp::Reverse(it.at.0));
        all.items.truncate(LISTED);
        Interruptions { unclean: all.count - all.clean, ..all }
    }
}
