//! Noticing that nothing in a run can move, and deciding what to do about it.
//!
//! If a call waits for somebody outside the run, the run parks. The harder case is a replay that stands still, because a
//! recorded call has not been made. Either the code has changed, or it is only slow to get there, and no length of
//! silence can tell which. So the driver asks the SDK whether the agent is *idle*: whether it waits for nothing but its
//! calls, and so cannot move by itself.
//!
//! - If the agent is idle after the grace, the code has changed. A step that it has dropped is skipped, and a call that
//!   it no longer gives up goes on. Anything else parks the run as diverged.
//! - If not, the driver concludes nothing. It parks the run with a deadline, and the next try has twice the grace.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward_core::run::{CallKind, Frame, Replay};
use onceward_core::{Error, Seq, Wait};

use super::divergence::Mismatch;
use crate::call::{Activity, Obstacle, OpenCall, Stalled};
use crate::{CallId, Driver, Now, Reply, Ticket};

/// How long a run must be still before anything is made of that, so that its other tasks reach their own waits.
const QUIET: Duration = Duration::from_millis(50);
/// How long after the grace the SDK has to say whether the agent is idle. Its event loop may be blocked.
const TIME_TO_ANSWER: Duration = Duration::from_secs(10);
/// The least grace for a replay in which only plain timers are stalled.
const GRACE_FOR_TIMERS: Duration = Duration::from_secs(60);
/// The grace doubles with each try, up to so many times.
const MAX_DOUBLINGS: u32 = 12;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(crate) struct Stall {
    /// How many times something has moved, and the uptime at which it last did.
    pub(crate) progress: u64,
    pub(crate) moved_at: Duration,
    /// The uptime before which another review would come to the same.
    pub(crate) not_before: Duration,
    /// How many leases in a row have ended with a replay that stood still.
    pub(crate) tries: u32,
    pub(crate) idleness: Idleness,
    /// The SDK's request to be told of a stall, and whether it has ever made one.
    pub(crate) watcher: Option<Ticket>,
    pub(crate) is_watched: bool,
    /// See [`Input::Sequential`](crate::Input::Sequential).
    pub(crate) is_sequential: bool,
}

/// What the SDK has said about the agent, since anything last moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Idleness {
    Unknown,
    /// It is to be asked, as soon as it listens.
    Wanted,
    Asked,
    Answered(bool),
}

impl Stall {
    pub(crate) fn new(tries: u32, now: Now) -> Self {
        let (progress, not_before, watcher, is_watched, is_sequential) = Default::default();
        let (moved_at, idleness) = (now.uptime, Idleness::Unknown);
        Self { progress, moved_at, not_before, tries, idleness, watcher, is_watched, is_sequential }
    }

    pub(crate) fn note_progress(&mut self, now: Now) {
        (self.progress, self.moved_at, self.idleness) = (self.progress + 1, now.uptime, Idleness::Unknown);
        self.review_soon();
    }

    pub(super) fn review_soon(&mut self) {
        self.not_before = Duration::ZERO;
    }

    /// Has the run reviewed again, if no review is planned, without counting that as progress.
    pub(crate) fn review_again(&mut self) {
        if self.not_before == Duration::MAX {
            self.review_soon();
        }
    }

    pub(crate) fn hear(&mut self, progress: u64, is_idle: bool) {
        if progress == self.progress {
            self.idleness = Idleness::Answered(is_idle);
            self.review_soon();
        }
    }
}

impl Driver {
    /// Whether a call waits for news, or for the replay to get further. News should then be looked for more often.
    pub fn is_blocked(&self) -> bool {
        self.calls.waiting + self.calls.stalled > 0
    }

    /// The uptime at which to look whether the run has stalled, if it may have.
    pub(crate) fn next_review(&self) -> Option<Duration> {
        let may_have_stalled = self.is_blocked() || !self.frames.closing.is_empty() || self.exits.is_leaving();
        let is_working = || self.outbox.has_reports() || self.tasks.has_io() || self.has_working_call();
        let at = self.stall.not_before.max(self.stall.moved_at + QUIET);
        let is_due = may_have_stalled && at != Duration::MAX && !self.is_halted() && !self.exits.is_parking();
        (is_due && !is_working()).then_some(at)
    }

    pub(crate) fn review(&mut self) {
        if self.next_review().is_none_or(|at| at > self.now.uptime) {
            return;
        }
        if self.exits.is_leaving() {
            return self.halt(Error::Stopped);
        }
        // Unless a later time is set below, there is nothing new to find until something moves.
        self.stall.not_before = Duration::MAX;
        let (mismatch, deferred) = (self.find_mismatch(), self.stalled_as(Stalled::Deferred));
        if mismatch.is_some() || !deferred.is_empty() {
            self.review_replay(mismatch, &deferred);
        } else if let lingering @ [_, ..] = &*self.stalled_as(Stalled::Lingering) {
            // The replay has caught up since they last looked.
            self.tasks.wake_calls(lingering.iter().copied());
        } else if self.calls.waiting > 0 {
            self.review_waits();
        }
    }

    /// The grace of this lease.
    fn grace(&self) -> Duration {
        self.settings.grace.saturating_mul(1 << self.stall.tries.min(MAX_DOUBLINGS))
    }

    /// Once a run has stood still for so long, a review comes to the same whenever it is made.
    pub(crate) fn longest_review(&self) -> Duration {
        self.grace().max(GRACE_FOR_TIMERS) + TIME_TO_ANSWER
    }

    fn end_of_grace(&self) -> Duration {
        self.stall.moved_at + self.grace()
    }

    /// Parks a run in which a call waits, unless its code is likely to be about to make other calls.
    fn review_waits(&mut self) {
        let has_items_to_run = self.calls.iter().any(|(_, call)| call.batch().is_some_and(|batch| batch.is_moving()));
        let end_of_grace = self.end_of_grace();
        if self.now.uptime < end_of_grace {
            if has_items_to_run || self.is_delivering() {
                return self.stall.not_before = end_of_grace;
            }
            if self.replay.has_unclaimed_outcomes() && self.ask_if_idle(end_of_grace) != Some(true) {
                return;
            }
        }
        if self.record_plain_timers_before_parking() {
            return self.stall.review_soon();
        }
        self.park(self.own_waits(), None);
    }

    fn review_replay(&mut self, mismatch: Option<Mismatch>, deferred: &[CallId]) {
        // A timer that is kept back does no harm while the agent is busy, so that alone is no reason to give up soon.
        let is_timer = |id: &CallId| self.calls.find(*id).is_some_and(|call| call.kind() == CallKind::Timer);
        let end_of_grace = match deferred.iter().filter(|id| is_timer(id)).count() == self.calls.stalled {
            true if !deferred.is_empty() => self.end_of_grace().max(self.stall.moved_at + GRACE_FOR_TIMERS),
            _ => self.end_of_grace(),
        };
        let is_overdue = self.now.uptime >= end_of_grace;
        let is_conclusive = mismatch.as_ref().is_some_and(Mismatch::is_conclusive);
        let is_idle = match is_conclusive {
            true => Some(false),
            false => self.ask_if_idle(end_of_grace + TIME_TO_ANSWER),
        };
        let Some(is_idle) = is_idle.map(|is_idle| is_idle && !self.is_delivering()) else { return };
        // `resume --keep-recorded` is a person's word that the code has changed.
        let is_overruled = is_overdue && mismatch.as_ref().is_some_and(|it| self.replay.is_kept(it.recorded));
        let has_changed = (is_idle && is_overdue) || is_overruled;

        if self.undefer(deferred, is_idle || is_overruled, is_overdue)
            || (is_idle
                && self.skip_recorded(|replay, frame, at| replay.skip(frame, at, |it| it == Replay::PLAIN_TIMER)))
            || (has_changed && self.skip_recorded(|replay, frame, at| replay.skip(frame, at, |_| true)))
            || (has_changed && self.skip_recorded(Replay::let_overtake))
            || (has_changed && self.skip_timers_before_cancellations())
        {
            return self.stall.note_progress(self.now);
        }
        if !is_overdue {
            return self.stall.not_before = self.stall.not_before.min(end_of_grace);
        }
        let has_timers = self.calls.iter().any(|(_, call)| call.unrecorded_timer_due() > Some(self.now.uptime));
        let lingering = self.stalled_as(Stalled::Lingering);
        match mismatch {
            // The timer is most likely the one that gave the call up, in a run that did not record its timers.
            _ if has_timers && !lingering.is_empty() => self.stall.not_before = Duration::MAX,
            _ if has_changed && !lingering.is_empty() => {
                lingering.into_iter().try_for_each(|id| self.stop_lingering(id)).unwrap_or_else(|bug| self.halt(bug));
            }
            Some(mismatch) if is_conclusive || (is_idle && !has_timers) => self.park(self.own_waits(), Some(mismatch)),
            Some(mismatch) => {
                let pause = self.grace().saturating_mul(2).min(LONGEST_RETRY_PAUSE);
                let mismatch = mismatch.with_retry(self.stall.tries.saturating_add(1), self.now.time + pause.into());
                self.park(self.own_waits(), Some(mismatch));
            }
            None if self.calls.waiting > 0 => self.park(self.own_waits(), None),
            None => {}
        }
    }

    /// Lets deferred calls go on: plain timers if the agent `is_idle`, and races also once the grace `is_overdue`, since a
    /// race that has no winner on record may be lost by being slow. Returns whether that is progress.
    fn undefer(&mut self, deferred: &[CallId], is_idle: bool, is_overdue: bool) -> bool {
        let mut has_any = false;
        for &id in deferred {
            let is_heartbeat = self.calls.find(id).is_some_and(|call| call.is_live_heartbeat(self.leased_at));
            match self.calls.find(id).map(|call| (call.kind(), call.seq())) {
                Some((CallKind::First, Ok(seq))) if is_idle || is_overdue => self.end_head_start(seq, None),
                // One at a time, since the first may be all that the replay needs.
                Some((CallKind::Timer, _)) if is_idle && !has_any => self.force_plain_timer(id),
                _ => continue,
            }
            has_any |= !is_heartbeat;
        }
        has_any
    }

    /// Stops waiting for recorded calls that the code no longer makes, where they only hold up the order of delivery.
    fn skip_recorded(&mut self, skip: impl Fn(&mut Replay, Option<Frame>, Seq) -> bool) -> bool {
        let behind = |(_, call): (_, &OpenCall)| match call.activity {
            Activity::Stalled(Stalled::Behind(frame, at)) => Some((frame, at)),
            _ => None,
        };
        let mut has_skipped = false;
        for (frame, at) in self.calls.iter().filter_map(behind).collect::<Vec<_>>() {
            has_skipped |= skip(&mut self.replay, frame, at);
            self.wake_next_in_order(frame);
        }
        has_skipped
    }

    /// Suppose a call was given up after a loop of pauses, and a deploy has removed that loop. The pauses on record would
    /// keep the call lingering, though nothing is left to give it up.
    fn skip_timers_before_cancellations(&mut self) -> bool {
        let mut has_skipped = false;
        for id in self.stalled_as(Stalled::Lingering) {
            let place = |call: &OpenCall| Some((call.frame(), call.record.as_ref()?.cancelled?.0));
            if let Some((frame, at)) = self.calls.find(id).and_then(place)
                && self.replay.skip(frame, at, |it| it == Replay::PLAIN_TIMER)
            {
                has_skipped = true;
                self.wake_next_in_order(frame);
                self.tasks.wake_calls([id]);
            }
        }
        has_skipped
    }

    pub(super) fn stalled_as(&self, how: Stalled) -> Vec<CallId> {
        self.calls.iter().filter(|(_, call)| call.activity == Activity::Stalled(how)).map(|(id, _)| id).collect()
    }

    /// Whether an outcome or an item is on its way to the agent, and so will soon lead to more calls.
    fn is_delivering(&self) -> bool {
        let has_the_move = |call: &OpenCall| {
            call.activity == Activity::Idle && call.request.is_none() && !call.is_live_heartbeat(self.leased_at)
        };
        self.calls.iter().any(|(_, call)| has_the_move(call) && (call.outcome_at().is_some() || call.batch().is_some()))
    }

    /// The waits that the journal does not show.
    fn own_waits(&self) -> Vec<Wait> {
        // Many calls may wait for one budget or breaker.
        let mut seen = BTreeSet::new();
        let own = self.calls.iter().filter_map(|(_, call)| match &call.activity {
            Activity::Waiting(Obstacle::Wait(wait)) => seen.insert((&wait.id, &wait.name)).then(|| (**wait).clone()),
            _ => None,
        });
        own.collect()
    }

    /// Whether the agent is idle. With no answer yet, the next review is when one comes, or at the uptime `at_latest`.
    fn ask_if_idle(&mut self, at_latest: Duration) -> Option<bool> {
        let is_idle = match self.stall.idleness {
            _ if self.stall.is_sequential => self.has_a_call_in_every_frame(),
            Idleness::Answered(is_idle) => is_idle,
            _ if !self.stall.is_watched || self.now.uptime >= at_latest => false,
            asked => {
                self.stall.not_before = at_latest;
                if asked == Idleness::Unknown {
                    self.stall.idleness = Idleness::Wanted;
                    self.tell_watcher();
                }
                return None;
            }
        };
        // An answer soon goes stale, so the next review asks again.
        let still_for = self.now.uptime.saturating_sub(self.stall.moved_at);
        (self.stall.idleness, self.stall.not_before) = (Idleness::Unknown, self.now.uptime + QUIET.max(still_for / 4));
        Some(is_idle)
    }

    pub(super) fn watch_for_stall(&mut self, ticket: Ticket) {
        if self.is_halted() {
            return self.reply(ticket, Err(Error::Stopped));
        }
        self.stall.is_watched = true;
        self.stall.watcher.replace(ticket).into_iter().for_each(|earlier| self.reply(earlier, Err(Error::Stopped)));
        self.tell_watcher();
    }

    fn tell_watcher(&mut self) {
        if let Some(ticket) = self.stall.watcher.take_if(|_| self.stall.idleness == Idleness::Wanted) {
            self.stall.idleness = Idleness::Asked;
            self.reply(ticket, Ok(Reply::Stalled(self.stall.progress)));
        }
    }
}
