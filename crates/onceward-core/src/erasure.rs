//! Forgetting: what may be erased, and what is left of it.
//!
//! An erased journal keeps its envelopes, and ends in an entry that says who erased it and why. That entry alone folds
//! to a tombstone, which keeps the id taken.

use std::collections::{HashMap, HashSet};

pub use crate::entry::Erasure;
use crate::record::Record;
use crate::run::{Phase, Run};
use crate::{Draft, Entry, Error, Event, Failure, Outcome, RecordId, Result, RunId};

/// The most bytes that a reason may have. It is kept for ever.
const MAX_REASON_BYTES: usize = 1024;

/// Refuses a reason, for an erasure, a hold or an answer, that is empty or too long.
pub fn check_reason(reason: &str) -> Result<()> {
    match !reason.trim().is_empty() && reason.len() <= MAX_REASON_BYTES {
        true => Ok(()),
        false => Err(Error::field("/reason", format!("it must say something, in up to {MAX_REASON_BYTES} bytes"))),
    }
}

impl Run {
    /// The entries that must be stored before the run is erased. They free the business keys of effects that never
    /// happened.
    pub fn before_erasure(&self, id: &RunId, driven: bool) -> Result<Vec<Draft>> {
        if driven || !self.is_over() {
            return Err(Error::Conflict(format!("run {id} has not ended; let it finish, or cancel it, first")));
        }
        self.check_settled(id)?;
        Ok(self.abandon_cleared("its run was erased", |_| true).collect())
    }

    /// The entry that erases it.
    pub fn erasure(&self, reason: &str) -> Event {
        Event::Erased { reason: reason.to_owned(), parties: vec![self.starter.clone(), self.owner.clone()] }
    }

    /// To a run that awaits it, an erased run has failed.
    pub(crate) fn tombstone(entry: &Entry, parties: &[String]) -> Self {
        let mut run = Self::default();
        [run.starter, run.owner] = [0, 1].map(|at| parties.get(at).cloned().unwrap_or_default());
        run.phase = Phase::Ended(Outcome::Error(Failure::new(Failure::INVALID, "the run has been erased")));
        run.erased = Erasure::of(entry);
        run
    }
}

impl Record {
    /// The entry that erases it.
    pub fn erasure(&self, id: &RecordId, reason: &str) -> Result<Event> {
        if self.status.is_open() {
            return Err(Error::Conflict(format!("record {id} is {}; finish or cancel it first", self.status)));
        }
        Ok(Event::Erased { reason: reason.to_owned(), parties: vec![self.principal.clone(), self.performer.clone()] })
    }
}

/// Works out which runs a pruning must spare. The runs of a tree go or stay together, and a tree that stays keeps the
/// runs that it was forked from or waits for.
#[derive(Default)]
pub struct Retention {
    roots: HashMap<RunId, RunId>,
    /// By the root of each tree, the runs that it needs.
    needs: HashMap<RunId, Vec<RunId>>,
    kept: Vec<RunId>,
    /// The roots of the trees that are known to stay.
    trees: HashSet<RunId>,
}

impl Retention {
    /// Takes note of a run.
    pub fn see(&mut self, id: &RunId, run: &Run) {
        let root = run.ancestors.first().unwrap_or(id);
        let needed = run.parent.iter().cloned().chain(run.awaited()).map(|origin| origin.run);
        needed.for_each(|needed| self.needs.entry(root.clone()).or_default().push(needed));
        self.roots.insert(id.clone(), root.clone());
    }

    /// Takes note that a run stays, as it is live or recent, or is evidence for an open record.
    pub fn keep(&mut self, id: RunId) {
        self.kept.push(id);
    }

    /// Whether a run stays, given all that has been kept so far.
    pub fn spares(&mut self, id: &RunId) -> bool {
        while let Some(run) = self.kept.pop() {
            let root = self.roots.get(&run).unwrap_or(&run);
            self.kept.extend(self.needs.remove(root).unwrap_or_default());
            self.trees.insert(root.clone());
        }
        self.roots.get(id).is_none_or(|root| self.trees.contains(root))
    }
}
