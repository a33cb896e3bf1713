//! Reconciling. A loop's state is its belief about the target's balance, which may drift while nobody drives the run.

use onceward_core::run::{Fact, Frame, Loop, Observation, Progress, Report};
use onceward_core::{Draft, Event, Timestamp};
use serde_json::json;

use crate::ledger::{Journal, value};
use crate::scenario::{Flaw, Scenario};
use crate::system::System;
use crate::worker::{Doing, Worker};

/// The first turn that a worker must read reality for, if it has found a loop on record.
pub(crate) fn first_turn_to_reconcile(scenario: &Scenario, journal: &Journal) -> Option<u64> {
    let (run, reconciles) = (journal.run(), scenario.reconciles && !scenario.has(Flaw::SkipsReconciling));
    let is_under_way = !run.turns_under_way().is_empty() && !scenario.has(Flaw::RestartsTurnsThatActed);
    turns(journal).filter(|_| reconciles).map(|(turn, _)| turn.index + u64::from(is_under_way))
}

fn turns(journal: &Journal) -> Option<(Frame, &Loop)> {
    journal.run().calls().find_map(|record| match &record.progress {
        Progress::Loop(it) if record.ended.is_none() => Some((Frame { of: record.seq, index: it.turn }, &**it)),
        _ => None,
    })
}

/// Whether the world has a belief to drift away from.
pub(crate) fn is_believed(journal: &Journal) -> bool {
    turns(journal).is_some()
}

impl Worker {
    /// Records the `balance` that it has read.
    pub(crate) fn reconcile(mut self, scenario: &Scenario, system: &mut System, balance: u64) -> Option<Self> {
        let (turn, it) = turns(&system.ledger.journals[self.run]).map(|(turn, it)| (turn, it.clone()))?;
        let (believed, observed, schema) = (it.state, value(balance), value(json!({"type": "integer"})));
        let found = Observation { of: it.state_at, believed, observed, version: 1, schema, pauses: false };
        self.under_lease(scenario, system, |system| {
            let Observation { believed, observed, version, .. } = found.clone();
            if scenario.has(Flaw::RestartsTurnsThatActed) && believed != observed {
                let (since, schema, last_effect) = (it.known, None, None);
                let event = Event::LoopDiscrepancy {
                    turn: turn.index,
                    version,
                    believed,
                    observed,
                    since,
                    schema,
                    last_effect,
                };
                system.ledger.append(self.run, [Draft { epoch: Some(self.epoch), settles: Some(turn.of), event }]);
            } else {
                let (call, fact) = (self.tasks[0].call.0.clone(), Fact::Observed(Box::new(found.clone())));
                system.ledger.record(scenario, self.run, &Report { call, fact, details: None });
            }
        })?;
        self.hear(system)?;
        let timeline = system.ledger.journals[self.run].rewound_at();
        if timeline != self.timeline {
            self.replay.0.restart(turn);
        }
        (self.timeline, self.reconciles_from, self.tasks[0].doing) = (timeline, None, Doing::Nothing);
        self.play(scenario, system);
        Some(self)
    }
}

/// What the effect that has just begun rests on, going by the entries and not by the fold.
pub(crate) struct Grounds {
    /// The checkpoint, if this is the first effect of its turn.
    pub(crate) belief: Option<u64>,
    /// When the turn's first step was made, or if that is later, when its checkpoint was confirmed.
    pub(crate) read: Option<Timestamp>,
}

impl Grounds {
    pub(crate) fn of(journal: &Journal) -> Self {
        let (mut effects, mut stepped, mut confirmed) = (0, None, None);
        let state = journal.entries().rev().find_map(|entry| {
            match &entry.event {
                Event::LoopStarted { call, .. } => return call.as_ref().map(|call| &call.args),
                Event::LoopCheckpoint { state, .. } | Event::LoopDiscrepancy { observed: state, .. } => {
                    return Some(state);
                }
                Event::EffectBegun { .. } => effects += 1,
                Event::StepCompleted { .. } => stepped = Some(entry.time),
                Event::LoopConfirmed {} => confirmed = confirmed.or(Some(entry.time)),
                _ => {}
            }
            None
        });
        let belief = state.filter(|_| effects == 1).and_then(|state| state.text().parse().ok());
        Self { belief, read: stepped.and(stepped.max(confirmed)) }
    }
}
