//! Pausing, resuming and cancelling.
//!
//! None of these needs the lease. They go into the run's own journal, so the holder's next append fails, and on
//! deciding again it meets them. That is why no effect can begin after a pause or a cancel has been acknowledged.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Phase, Run, Validate};
use crate::{Draft, Entry, Error, Event, Failure, Outcome, Result, RunId, Seq, Timestamp};

/// The class of the error that ends an effect which has not happened, and is no longer wanted.
pub(super) const ABANDONED: &str = "onceward.Abandoned";

/// A person's order that stands over a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Order {
    /// The entry that gave it.
    pub seq: Seq,
    /// Who gave it and why, to follow "paused" or "cancelled".
    pub words: String,
}

impl Order {
    pub(super) fn of(entry: &Entry, reason: Option<&String>) -> Self {
        let why = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        Self { seq: entry.seq, words: format!("by {}{why}", entry.actor) }
    }
}

impl Run {
    /// Refuses to act on a run that is over, and says how it ended.
    pub fn check_unfinished(&self, id: &RunId) -> Result<()> {
        let how = match (&self.cancelled, &self.phase) {
            (Some(order), _) => format!("was cancelled {}", order.words),
            (_, Phase::Ended(Outcome::Result(_))) => "has completed".to_owned(),
            (_, Phase::Ended(Outcome::Error(error))) => format!("has failed with {error}"),
            _ => return Ok(()),
        };
        Err(Error::Conflict(format!("run {id} {how}; to go on from one of its entries, fork it")))
    }

    /// Like [`check_unfinished`](Self::check_unfinished), but a failed run can be mended and run again.
    pub(super) fn check_mendable(&self, id: &RunId) -> Result<()> {
        if matches!(self.phase, Phase::Ended(Outcome::Error(_))) { Ok(()) } else { self.check_unfinished(id) }
    }

    /// The error for whoever drives or awaits a cancelled run.
    pub fn cancellation(&self, id: &RunId) -> Option<Error> {
        self.cancelled.as_ref().map(|order| Error::Cancelled(format!("run {id} was cancelled {}", order.words)))
    }

    /// The entry that pauses the run, unless it is paused.
    pub fn pause(&self, id: &RunId, reason: Option<&str>) -> Result<Option<Draft>> {
        self.check_unfinished(id)?;
        Ok(self.paused.is_none().then(|| Event::RunPaused { reason: reason.map(str::to_owned) }.into()))
    }

    /// The entries that end a pause, and have workers try again a run that is stuck or has failed. With
    /// `keep_recorded`, they also let the steps so far stand for changed ones.
    pub fn resume(&self, id: &RunId, keep_recorded: bool) -> Result<Vec<Draft>> {
        self.check_mendable(id)?;
        let resumed = (keep_recorded || self.paused.is_some()).then(|| Event::RunResumed { keep_recorded }.into());
        Ok(resumed.into_iter().chain(self.requeue(id)?).collect())
    }

    /// The entries that cancel the run, unless it is cancelled.
    pub fn cancel(&self, id: &RunId, reason: Option<&str>, driven: bool) -> Result<Vec<Draft>> {
        if self.cancelled.is_some() {
            return Ok(self.fence(driven).collect());
        }
        self.check_unfinished(id)?;
        Ok(self.fence(driven).chain([Event::RunCancelled { reason: reason.map(str::to_owned) }.into()]).collect())
    }

    /// The next entries that follow from the journal and the time alone. The engine writes these with every change.
    pub fn follow_up(&self, now: Timestamp, validate: Validate) -> Option<Vec<Draft>> {
        let interrupted = if self.is_over() { None } else { self.end_interrupted() };
        interrupted.or_else(|| self.next_follow_up(now, validate).map(|draft| vec![draft]))
    }

    fn next_follow_up(&self, now: Timestamp, validate: Validate) -> Option<Draft> {
        match (&self.cancelled, &self.phase) {
            (None, Phase::Ended(_)) | (Some(_), Phase::Leased) => None,
            (None, _) => self.next_wait_to_end(now, validate).or_else(|| {
                // A replay that stood still stays parked until it is taken, so that the lease can count its tries.
                let is_due = self.parked_until().is_some_and(|due| due <= now) && self.stalls() == 0;
                is_due.then(|| Event::RunReleased {}.into())
            }),
            (Some(_), _) => self.abandon_cleared("its run was cancelled", |_| true).next(),
        }
    }

    /// Ends the effects that have not happened and now never will, which frees their business keys.
    pub(crate) fn abandon_cleared(&self, why: &str, which: impl Fn(Seq) -> bool) -> impl Iterator<Item = Draft> {
        self.unsettled_effects().filter(move |(record, effect)| effect.is_cleared() && which(record.seq)).map(
            move |(record, _)| {
                let event = Event::EffectFailed { error: Failure::new(ABANDONED, why) };
                Draft { epoch: None, settles: Some(record.seq), event }
            },
        )
    }
}
