//! What a run owes to the other runs in its process.
//!
//! If the process dies, every effect that is in flight there is left in doubt. So while a worker drives a run that may
//! be what kills its processes, it has the other runs hold their effects back. Their steps go on.

use std::time::Duration;

use onceward_core::run::CallRecord;

use crate::call::{Activity, OpenCall};
use crate::tasks::{Flow, Pause, Task};
use crate::{CallId, Driver, Now};

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Neighbours {
    holds_effects: bool,
    /// See [`Input::BlocksEventLoop`](crate::Input::BlocksEventLoop).
    blocks_event_loop: bool,
    has_advanced: bool,
}

impl Driver {
    pub(crate) fn hold_effects(&mut self, is_held: bool) {
        if std::mem::replace(&mut self.neighbours.holds_effects, is_held) && !is_held {
            self.wake_everything();
        }
    }

    pub(crate) fn note_blocked_event_loop(&mut self) {
        self.neighbours.blocks_event_loop = true;
        self.wake_everything();
    }

    /// Waits until an effect may have its intent recorded. One that the ledger makes itself is never in doubt.
    pub(crate) fn wait_for_neighbours(&self, id: CallId) -> Flow {
        let call = self.calls.get(id)?;
        // Holding such a call back would stop the very run that it waits for.
        let stops_others = self.neighbours.blocks_event_loop && !call.call.ordered;
        match self.neighbours.holds_effects && call.has_function() && !stops_others {
            true => Err(Pause::Until(Activity::Busy)),
            false => Ok(()),
        }
    }

    pub(crate) fn note_advance(&mut self, record: &CallRecord) {
        self.neighbours.has_advanced |= record.advanced_at() >= Some(self.leased_at);
    }

    /// Whether the run has got further under this lease. If so, a lapse of the lease would not count against it.
    pub fn has_advanced(&self) -> bool {
        self.neighbours.has_advanced
    }

    /// The age of the oldest effect that the death of this process would leave in doubt. One that has outlasted both
    /// its timeout and `patience` may never end, and is left out.
    pub fn oldest_effect_at_risk(&self, patience: Duration, now: Now) -> Option<Duration> {
        let age_of = |(id, call): (CallId, &OpenCall)| {
            let is_beginning = call.is_announced() && self.tasks.awaits_io(Task::Call(id));
            if !(call.is_in_flight() || is_beginning) || call.is_unheard {
                return None;
            }
            let age = self.attempt_age(call, now).unwrap_or_default();
            let timeout = call.effect().map(|effect| effect.terms.timeout_ms.into()).unwrap_or_default();
            (age < patience.max(timeout)).then_some(age)
        };
        self.calls.iter().filter_map(age_of).max().filter(|_| !self.is_released())
    }
}
