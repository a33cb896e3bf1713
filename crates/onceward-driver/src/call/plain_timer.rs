//! The language's own timers, such as `asyncio.wait_for` and `setTimeout`, when an agent's code sets them.
//!
//! Suppose an agent races a slow step against a timeout, and the timeout wins. On a replay the step returns at once, so
//! it would win, unless the timeout had a place in the order too. So a plain timer becomes a recorded one when that
//! matters:
//!
//! - If it is cleared before it fires, as most timeouts are, it leaves no trace.
//! - If it fires, it is recorded then. A replay fires it at once, in its turn.
//! - If a wait opens while it is pending, it is recorded with its deadline. So it wakes the run if that parks, and an
//!   answer that comes later comes after it.
//! - If it has no record, it did not fire the first time. So it does not fire while the replay is catching up.
//!
//! `while True: sleep(1)` beside a question would keep the run from ever resting. So a timer *repeats* if the last one
//! that the same function set has fired, and no other call has been made since. A short timer that repeats is taken for
//! a *heartbeat*, and so is any that has repeated very often. A heartbeat neither keeps a run from parking nor wakes it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::run::{Fact, Frame, Site};
use onceward_core::{Outcome, Result, Seq, Value};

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
    pub(crate) due: Duration,
    /// How many timers in a row it follows.
    pub(crate) repeats: u32,
    pub(crate) is_short: bool,
    /// Whether a wait has been open while it was pending.
    pub(crate) has_met_a_wait: bool,
    /// Whether it is to fire though the replay has not caught up, as nothing else can move.
    pub(crate) is_forced: bool,
    /// Whether it is to be recorded though the replay has not caught up, as the run is about to park.
    pub(crate) is_parking: bool,
}

impl PlainTimer {
    fn is_heartbeat(&self) -> bool {
        self.repeats >= if self.is_short { 1 } else { MAX_RECORDED_REPEATS }
    }
}

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct PlainTimers {
    /// Those that have not met a wait.
    before_any_wait: BTreeSet<CallId>,
    /// Those that repeat, by their frames.
    repeating: BTreeSet<(Option<Frame>, CallId)>,
    /// For each frame, how many timers of each function have fired since any other call was made there.
    fired: BTreeMap<Option<Frame>, BTreeMap<Vec<String>, u32>>,
}

impl PlainTimers {
    pub(super) fn forget(&mut self, id: CallId, frame: Option<Frame>) {
        self.before_any_wait.remove(&id);
        self.repeating.remove(&(frame, id));
    }

    pub(super) fn end_frame(&mut self, frame: Frame) {
        self.fired.remove(&Some(frame));
    }
}

impl OpenCall {
    fn plain_timer(&mut self) -> Result<&mut PlainTimer> {
        if let KindState::PlainTimer(timer) = &mut self.state { Ok(timer) } else { Err(bug("a timer that is not one")) }
    }

    /// The uptime at which it fires, if it is a plain timer that has no record and is no heartbeat.
    pub(crate) fn unrecorded_timer_due(&self) -> Option<Duration> {
        match &self.state {
            KindState::PlainTimer(timer) if self.record.is_none() && !timer.is_heartbeat() => Some(timer.due),
            _ => None,
        }
    }

    /// Whether it is a heartbeat that is not being replayed. Nothing that such a call does is progress.
    pub(crate) fn is_live_heartbeat(&self, leased_at: Seq) -> bool {
        matches!(&self.state, KindState::PlainTimer(timer) if timer.is_heartbeat())
            && self.record.as_ref().is_none_or(|record| record.seq >= leased_at)
    }
}

impl Driver {
    pub(super) fn new_plain_timer(&self, site: &Site, span: Duration) -> PlainTimer {
        let repeats = self.timers.fired.get(&site.frame).and_then(|fired| fired.get(&site.scope)).copied().unwrap_or(0);
        let (due, has_met_a_wait) = (self.now.uptime.saturating_add(span), self.calls.waiting > 0);
        PlainTimer { due, repeats, is_short: span <= SHORT_TIMER, has_met_a_wait, is_forced: false, is_parking: false }
    }

    /// Notes that a call of any kind has been opened.
    pub(super) fn note_for_plain_timers(&mut self, id: CallId) -> Result<()> {
        let call = self.calls.get(id)?;
        let frame = call.frame();
        if let KindState::PlainTimer(timer) = call.state {
            self.timers.repeating.extend((timer.repeats > 0).then_some((frame, id)));
            self.timers.before_any_wait.extend((!timer.has_met_a_wait).then_some(id));
            return Ok(());
        }
        self.timers.fired.remove(&frame);
        // A timeout is set just before the call that it is for, so it only looked like a repeat.
        let repeating: Vec<_> = self.timers.repeating.range((frame, CallId(0))..=(frame, id)).copied().collect();
        for (frame, timer) in repeating {
            self.timers.repeating.remove(&(frame, timer));
            self.change_plain_timer(timer, |timer| timer.repeats = 0);
        }
        Ok(())
    }

    /// Has the pending timers recorded, as the run may be about to park.
    pub(super) fn record_plain_timers(&mut self) {
        for id in std::mem::take(&mut self.timers.before_any_wait) {
            self.change_plain_timer(id, |timer| timer.has_met_a_wait = true);
        }
    }

    /// Has the timers recorded that are still waiting for the replay to catch up. Returns whether there are any.
    pub(crate) fn record_plain_timers_before_parking(&mut self) -> bool {
        let is_owed = |call: &OpenCall| matches!(call.state, KindState::PlainTimer(timer) if !timer.is_parking);
        let pending = self.calls.iter().filter(|(_, call)| call.unrecorded_timer_due().is_some() && is_owed(call));
        let ids: Vec<_> = pending.map(|(id, _)| id).collect();
        ids.iter().for_each(|id| {
            self.change_plain_timer(*id, |timer| (timer.has_met_a_wait, timer.is_parking) = (true, true))
        });
        !ids.is_empty()
    }

    /// Suppose a deploy adds a timeout before the one that is on record, in the same function. The new one then takes that
    /// record, and clearing it would cancel the deadline of a later wait. So it hands the record on to the next timer.
    /// Returns whether it did.
    pub(super) fn give_back_plain_timer(&mut self, id: CallId) -> bool {
        let timer = self.calls.find(id).filter(|it| matches!(it.state, KindState::PlainTimer(_)) && !it.is_cancelled);
        let record = timer.and_then(|call| call.record.as_ref()).filter(|record| record.cancelled.is_none());
        let is_given_back = self.seen == self.leased_at && record.is_some_and(|record| self.replay.give_back(record));
        if is_given_back {
            self.calls.forget_record(id);
            self.withdraw(id);
        }
        is_given_back
    }

    pub(crate) fn force_plain_timer(&mut self, id: CallId) {
        self.change_plain_timer(id, |timer| timer.is_forced = true);
    }

    fn change_plain_timer(&mut self, id: CallId, change: impl FnOnce(&mut PlainTimer)) {
        self.calls.find_mut(id).and_then(|call| call.plain_timer().ok()).map(change);
        self.tasks.wake(Task::Call(id));
    }

    pub(super) fn advance_plain_timer(&mut self, id: CallId) -> Flow<Reply> {
        // A branch that has lost its race still needs the timers that led to its effects.
        if self.calls.get(id)?.outcome_at().is_none() {
            self.check_wanted(id)?;
        }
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
        let is_ordered = timer.repeats < MAX_RECORDED_REPEATS && !timer.is_forced;
        let must_outlast_a_park = timer.has_met_a_wait && !timer.is_heartbeat();
        let matters = is_ordered && (must_outlast_a_park || self.now.uptime >= timer.due);
        let has_caught_up = !matters || timer.is_parking || self.has_caught_up(id, self.leased_at)?;
        if matters && has_caught_up && self.check.is_none() {
            let deadline = self.now.time + timer.due.saturating_sub(self.now.uptime).into();
            return self.report(id, Fact::Await { schema: Value::default(), deadline: Some(deadline) });
        }
        let meanwhile = if timer.is_heartbeat() { Activity::Sleeping } else { self.activity_until(timer.due) };
        self.pause_until(id, timer.due, meanwhile)?;
        if !has_caught_up {
            return Err(Pause::Until(Activity::Stalled(Stalled::Deferred)));
        }
        Ok(Delivery { outcome: Outcome::Result(Value::default()), by_hand: false, reason: None })
    }

    /// A timer that fires at the uptime `at` keeps the run here only if that is soon.
    fn activity_until(&self, at: Duration) -> Activity {
        if at.saturating_sub(self.now.uptime) <= SHORT_TIMER { self.busy_unless_leaving() } else { Activity::Sleeping }
    }
}
