//! The language's own timers, such as `asyncio.wait_for` and `setTimeout`, when an agent's code sets them.
//!
//! Suppose an agent races a slow step against a timeout, and the timeout wins. On a replay the step returns at once, so
//! it would win, unless the timeout had a place in the order too. So a plain timer becomes a recorded one when that can
//! matter, and costs nothing otherwise:
//!
//! - If it fires with no other call open beside it at any time, or is cleared first, it is not recorded.
//! - If it fires in a race with other calls, it is recorded then. A replay fires it at once, in its turn.
//! - If a wait opens while it is pending, it is recorded with its deadline. So it wakes the run if that parks, and an
//!   answer that comes later comes after it.
//! - If it has no record, it did not fire the first time. So it does not fire while the replay is catching up.
//!
//! A heartbeat (`while True: sleep(1)`) would wake a parked run for ever. So a timer *repeats* if the last one that the
//! same function set has fired, and no other call has been made since. Such a timer does not outlast a park.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::run::{Fact, Frame, Site};
use onceward_core::{Outcome, Result, Value};

use super::table::KindState;
use super::wait::SHORT_TIMER;
use super::{Activity, OpenCall, Stalled};
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{CallId, Delivery, Driver, Reply};

/// After so many repeats a timer is taken to be polling, and is no longer recorded at all.
const MAX_RECORDED_REPEATS: u32 = 100;

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct PlainTimer {
    /// The uptime at which it fires.
    due: Duration,
    /// How many timers in a row it follows.
    repeats: u32,
    /// Whether another call has been open in its frame.
    races: bool,
    /// Whether a wait has opened while it was pending.
    must_outlast_a_park: bool,
    /// Whether it is to fire though the replay has not caught up, as nothing else can move.
    is_forced: bool,
}

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct PlainTimers {
    /// Those that would be recorded if a wait opened.
    unrecorded: BTreeSet<CallId>,
    /// For each frame, the one that has so far been its only open call.
    alone: BTreeMap<Option<Frame>, CallId>,
    /// For each frame, how many timers of each function have fired since any other call was made there.
    fired: BTreeMap<Option<Frame>, BTreeMap<Vec<String>, u32>>,
}

impl PlainTimers {
    pub(super) fn forget(&mut self, id: CallId) {
        self.unrecorded.remove(&id);
    }

    pub(super) fn end_frame(&mut self, frame: Frame) {
        self.alone.remove(&Some(frame));
        self.fired.remove(&Some(frame));
    }
}

impl OpenCall {
    fn plain_timer(&mut self) -> Result<&mut PlainTimer> {
        if let KindState::PlainTimer(timer) = &mut self.state { Ok(timer) } else { Err(bug("a timer that is not one")) }
    }

    /// The uptime at which it fires, if it is a plain timer that has no record and does not repeat.
    pub(crate) fn unrecorded_timer_due(&self) -> Option<Duration> {
        match &self.state {
            KindState::PlainTimer(timer) if self.record.is_none() && timer.repeats == 0 => Some(timer.due),
            _ => None,
        }
    }
}

impl Driver {
    pub(super) fn new_plain_timer(&self, site: &Site, span: Duration) -> PlainTimer {
        let repeats = self.timers.fired.get(&site.frame).and_then(|fired| fired.get(&site.scope)).copied().unwrap_or(0);
        PlainTimer {
            due: self.now.uptime.saturating_add(span),
            repeats,
            races: self.calls.count_directly_in(site.frame) > 0,
            must_outlast_a_park: repeats == 0 && self.calls.waiting > 0,
            is_forced: false,
        }
    }

    /// Notes that a call of any kind has been opened.
    pub(super) fn note_for_plain_timers(&mut self, id: CallId) -> Result<()> {
        let frame = self.calls.get(id)?.frame();
        if let Some(other) = self.timers.alone.remove(&frame) {
            self.calls.find_mut(other).and_then(|it| it.plain_timer().ok()).into_iter().for_each(|it| it.races = true);
            self.tasks.wake(Task::Call(other));
        }
        let KindState::PlainTimer(timer) = self.calls.get(id)?.state else {
            self.timers.fired.remove(&frame);
            return Ok(());
        };
        self.timers.alone.extend((!timer.races).then_some((frame, id)));
        self.timers.unrecorded.extend((timer.repeats == 0).then_some(id));
        Ok(())
    }

    /// Has the pending timers recorded, as the run may be about to park.
    pub(super) fn record_plain_timers(&mut self) {
        for id in std::mem::take(&mut self.timers.unrecorded) {
            let timer = self.calls.find_mut(id).and_then(|call| call.plain_timer().ok());
            timer.into_iter().for_each(|timer| timer.must_outlast_a_park = true);
            self.tasks.wake(Task::Call(id));
        }
    }

    pub(crate) fn force_plain_timer(&mut self, id: CallId) {
        self.calls.find_mut(id).and_then(|it| it.plain_timer().ok()).into_iter().for_each(|it| it.is_forced = true);
        self.tasks.wake(Task::Call(id));
    }

    pub(super) fn advance_plain_timer(&mut self, id: CallId) -> Flow<Reply> {
        self.check_wanted(id)?;
        let record = self.calls.get(id)?.record.as_ref().filter(|record| record.cancelled.is_none());
        let delivery = match record.map(|it| (it.ended.is_some(), it.open_wait().and_then(|wait| wait.deadline))) {
            Some((true, _)) => self.deliver(id)?,
            Some((false, Some(_))) if self.check.is_some() => return Err(Pause::Until(Activity::Sleeping)),
            Some((false, Some(deadline))) => {
                let (now, call) = (self.now, self.calls.get_mut(id)?);
                let at = now.uptime.saturating_add(now.time.until(deadline).into());
                let (_, at) = *call.sleep.get_or_insert((deadline, at));
                self.pause_until(id, at, self.activity_until(at))?;
                self.skip_to(deadline);
                return self.poll_for_expiry(id);
            }
            _ => self.fire_or_record(id)?,
        };
        let site = &self.calls.get(id)?.call.key.site;
        *self.timers.fired.entry(site.frame).or_default().entry(site.scope.clone()).or_default() += 1;
        Ok(Reply::Deliver(delivery))
    }

    /// Sees to a timer that has no record, or was cleared on record.
    fn fire_or_record(&mut self, id: CallId) -> Flow<Delivery> {
        let timer = *self.calls.get_mut(id)?.plain_timer()?;
        let is_ordered = timer.races && timer.repeats < MAX_RECORDED_REPEATS && !timer.is_forced;
        let has_caught_up = self.has_caught_up(id, self.leased_at)?;
        let must_be_recorded = timer.must_outlast_a_park || (is_ordered && self.now.uptime >= timer.due);
        if must_be_recorded && has_caught_up && self.check.is_none() && !timer.is_forced {
            let deadline = self.now.time + timer.due.saturating_sub(self.now.uptime).into();
            return self.report(id, Fact::Await { schema: Value::default(), deadline: Some(deadline) });
        }
        let meanwhile = match timer {
            PlainTimer { repeats: 1.., .. } => Activity::Sleeping,
            PlainTimer { races: false, .. } => self.busy_unless_leaving(),
            PlainTimer { due, .. } => self.activity_until(due),
        };
        self.pause_until(id, timer.due, meanwhile)?;
        if is_ordered && !has_caught_up {
            return Err(Pause::Until(Activity::Stalled(Stalled::Deferred)));
        }
        Ok(Delivery { outcome: Outcome::Result(Value::default()), by_hand: false })
    }

    /// A timer that fires at the uptime `at` keeps the run here only if that is soon.
    fn activity_until(&self, at: Duration) -> Activity {
        if at.saturating_sub(self.now.uptime) <= SHORT_TIMER { self.busy_unless_leaving() } else { Activity::Sleeping }
    }
}
