//! Conditions that several kinds of call wait for. Each returns `Ok` once it holds.

use std::time::Duration;

use onceward_core::{Error, Timestamp};

use super::{Activity, Obstacle, OpenCall};
use crate::tasks::{Flow, Pause, Task};
use crate::{CallId, Driver};

impl Driver {
    /// Fails if nobody waits for the call any more.
    pub(crate) fn check_wanted(&self, id: CallId) -> Flow {
        let call = self.calls.get(id)?;
        if call.is_cancelled { Err(Error::Stopped.into()) } else { Ok(self.check_in_time(&call.place, call.name())?) }
    }

    /// Waits until something new may begin for the call.
    pub(crate) fn may_begin(&mut self, id: CallId) -> Flow {
        self.check_wanted(id)?;
        self.wait_out_interruption(id)?;
        self.wait_out_pause(id)
    }

    /// Waits while the run is paused, or its worker is leaving.
    pub(super) fn wait_out_pause(&mut self, id: CallId) -> Flow {
        if self.is_paused || self.exits.is_leaving() {
            return self.wait_for(id, Obstacle::OnRecord);
        }
        self.rejoin(id)
    }

    /// Waits for somebody outside the run. Other items may take the places of those that the call is in.
    pub(super) fn wait_for<T>(&mut self, id: CallId, obstacle: Obstacle) -> Flow<T> {
        self.calls.get_mut(id)?.must_rejoin = true;
        Err(Pause::Until(Activity::Waiting(obstacle)))
    }

    /// Sleeps until the store's time is `due`.
    pub(super) fn sleep_until(&mut self, id: CallId, due: Timestamp) -> Flow {
        self.skip_to(due);
        let (now, call) = (self.now, self.calls.get_mut(id)?);
        // The span is worked out once, so that a clock which steps back does not lengthen it.
        let known = call.sleep.filter(|(until, _)| *until == due).map(|(_, at)| at);
        let at = known.unwrap_or(now.uptime.saturating_add(now.time.until(due).into()));
        call.sleep = Some((due, at));
        if now.time >= due { Ok(()) } else { self.pause_until(id, at, Activity::Busy) }
    }

    /// Waits until the uptime is `at`.
    pub(crate) fn pause_until(&mut self, id: CallId, at: Duration, meanwhile: Activity) -> Flow {
        if self.now.uptime >= at {
            return Ok(());
        }
        self.tasks.set_alarm(Task::Call(id), at);
        Err(Pause::Until(meanwhile))
    }

    /// The activity of a call that only lets time pass, which a worker that is leaving need not wait for.
    pub(super) fn busy_unless_leaving(&self) -> Activity {
        if self.exits.is_leaving() { Activity::Sleeping } else { Activity::Busy }
    }

    /// In a replay check, stops a call for good unless the record can take it further.
    pub(super) fn stay_on_record(&mut self, id: CallId) -> Flow {
        let (Some(check), OpenCall { call, record, .. }) = (&mut self.check, self.calls.get(id)?) else {
            return Ok(());
        };
        if record.is_none() {
            check.note_unrecorded(&call.key);
        }
        Err(Pause::Stuck(Obstacle::OnRecord))
    }
}
