//! Reconciling. A loop's state is its belief about the target's balance, which may drift while nobody drives the run.

use onceward_core::run::Progress;
use onceward_core::{Event, Timestamp};

use crate::ledger::Journal;

/// Whether the world has a belief to drift away from.
pub(crate) fn is_believed(journal: &Journal) -> bool {
    journal.run().calls().any(|record| matches!(record.progress, Progress::Loop(_)) && record.ended.is_none())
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
