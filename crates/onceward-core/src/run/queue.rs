//! When a worker should take a run, with nobody asking it to.
//!
//! A run is *due* when driving it could get it further. Stores index that, so a run that waits costs nothing. The index
//! only says where to look: [`Run::pick_up`] decides from the journal.
//!
//! A run whose lease keeps lapsing with nothing achieved may be what kills its workers, or may only have been beside
//! the one that does. So it is first a *suspect*, which a worker keeps apart from other suspects and from other runs'
//! effects, and only then held.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Acquisition, CallRecord, Origin, Phase, Progress, Run};
use crate::{Draft, Event, Outcome, Result, RunId, Seq, Timestamp, Wait, WaitKind};

/// The queue of a run that names none.
pub const DEFAULT_QUEUE: &str = "default";
/// How many leases in a row must lapse with nothing achieved for a run to be a suspect, and for it to be held.
const SUSPECT_AFTER: u32 = 2;
const HOLD_AFTER: u32 = 5;

/// The runs of one agent in one queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Assignment {
    /// The agent's name.
    pub agent: String,
    /// The queue's.
    pub queue: String,
}

/// What comes of a worker's asking for a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Pick {
    /// These entries take its lease.
    Lease(Vec<Draft>),
    /// These entries park it.
    Hold(Vec<Draft>),
    /// It is a suspect, and the worker has not made room for one.
    Suspect,
    /// It is not due.
    Nothing,
}

impl CallRecord {
    /// The latest entry in which it, or one of its items or turns, ended.
    pub fn advanced_at(&self) -> Option<Seq> {
        let last = match &self.progress {
            Progress::Map(map) => map.items.values().map(|(seq, _)| *seq).max(),
            Progress::Loop(turns) => Some(turns.state_at),
            _ => None,
        };
        last.max(self.ended.as_ref().map(|ended| ended.seq))
    }
}

impl Run {
    /// Its queue.
    pub fn queue(&self) -> &str {
        self.queue.as_deref().unwrap_or(DEFAULT_QUEUE)
    }

    /// From when a worker should look at it, once any lease on it has lapsed. The start of time means at once.
    pub fn due(&self) -> Option<Timestamp> {
        self.due_given(self.blockers().next().is_some())
    }

    /// When its own journal next gives it something to do.
    pub fn next_move(&self) -> Option<Timestamp> {
        self.due_given(false)
    }

    fn due_given(&self, unblocked: bool) -> Option<Timestamp> {
        match self.phase {
            _ if self.cancelled.is_some() || self.paused.is_some() => None,
            Phase::Absent | Phase::Ended(_) => None,
            Phase::Parked(_) if !unblocked && !self.has_news() => self.next_deadline(),
            Phase::Queued | Phase::Leased | Phase::Parked(_) => Some(Timestamp::default()),
        }
    }

    /// The effects whose business keys it has parked for. Nothing in its own journal will say when those are free.
    pub fn blockers(&self) -> impl Iterator<Item = Origin> {
        self.parked_for().filter(|wait| wait.kind == WaitKind::Held).filter_map(|wait| {
            Some(Origin {
                run: serde_json::from_value(wait.detail.outline().get("holder")?.clone()).ok()?,
                seq: wait.seq,
            })
        })
    }

    /// Decides on a worker's request. The run is `unblocked` if one of its [`blockers`](Self::blockers) has moved on.
    pub fn pick_up(&self, id: &RunId, now: Timestamp, driven: bool, unblocked: bool, suspects: bool) -> Result<Pick> {
        if driven || self.due_given(unblocked).is_none_or(|due| due > now) {
            return Ok(Pick::Nothing);
        }
        Ok(match self.lapses_by_now() {
            lapses @ HOLD_AFTER.. => {
                let why = format!(
                    "the last {lapses} processes that drove it died or froze before it got any further, so it may be \
                     what kills them"
                );
                Pick::Hold(self.doubt_in_flight(None).chain([self.hold(&why).into()]).collect())
            }
            SUSPECT_AFTER.. if !suspects => Pick::Suspect,
            _ => match self.acquire(id, false, false)? {
                Acquisition::Lease(drafts) => Pick::Lease(drafts),
                _ => Pick::Nothing,
            },
        })
    }

    /// Whether it will be held if its latest lease lapses with nothing achieved.
    pub fn is_on_last_chance(&self) -> bool {
        self.lapses.saturating_add(1) >= HOLD_AFTER
    }

    /// The entry that keeps workers away from the run until a person has seen to it.
    pub(super) fn hold(&self, why: &str) -> Event {
        Event::RunParked { waits: vec![Wait::new(WaitKind::Held, &self.agent, self.leased_at, json!({"reason": why}))] }
    }

    /// How many leases in a row have lapsed with nothing achieved, given that nobody drives the run.
    pub(super) fn lapses_by_now(&self) -> u32 {
        let achieved = |record: &CallRecord| record.advanced_at() > Some(self.leased_at);
        match self.phase {
            Phase::Leased if self.calls().any(achieved) => 0,
            Phase::Leased => self.lapses.saturating_add(1),
            _ => 0,
        }
    }

    /// The budgets that `waits` are for, each with the entry that had then last set its limit.
    pub fn short_of(waits: &[Wait]) -> impl Iterator<Item = Origin> {
        waits.iter().filter(|wait| wait.kind == WaitKind::Budget).filter_map(|wait| {
            Some(Origin {
                run: serde_json::from_value(wait.detail.outline().get("budget")?.clone()).ok()?,
                seq: wait.seq,
            })
        })
    }

    /// The entry that puts it back in its queue after a top-up, if it is still parked for a budget.
    pub fn topped_up(&self) -> Option<Draft> {
        let waits = self.cancelled.is_none() && self.parked_for().any(|wait| wait.kind == WaitKind::Budget);
        waits.then(|| Event::RunReleased {}.into())
    }

    /// The same after the end of a hold on all effects.
    pub fn hold_ended(&self) -> Option<Draft> {
        let waits = self.cancelled.is_none() && self.parked_for().any(crate::charter::is_hold);
        waits.then(|| Event::RunReleased {}.into())
    }

    /// The entries that put a run back in its queue, if it has failed or has parked for what another try may mend.
    pub fn requeue(&self, id: &RunId) -> Result<Vec<Draft>> {
        let retried = match &self.phase {
            _ if self.cancelled.is_some() => return Ok(Vec::new()),
            Phase::Ended(Outcome::Error(error)) => self.retry(id, error)?,
            Phase::Parked(waits) if !waits.is_empty() || !self.unsettled.is_empty() => None,
            _ => return Ok(Vec::new()),
        };
        Ok(retried.into_iter().chain([Event::RunReleased {}]).map(Draft::from).collect())
    }
}
