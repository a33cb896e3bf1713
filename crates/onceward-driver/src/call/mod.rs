//! What all calls have in common: taking a request, finding its reply, and being cancelled and closed.

mod conversation;
pub(crate) mod effect;
mod first;
mod frames;
mod gates;
mod map;
pub(crate) mod matching;
mod memory;
mod order;
pub(crate) mod plain_timer;
mod set_aside;
mod step;
pub(crate) mod table;
pub(crate) mod turns;
mod wait;

use onceward_core::run::{Attempt, Call, CallKind, CallRecord, Fact, Report};
use onceward_core::{Error, Outcome, Result};
use onceward_protocol::Receipt;

pub(crate) use self::conversation::Conversation;
pub(crate) use self::first::LOST;
pub(crate) use self::frames::{Frames, outlived};
pub(crate) use self::matching::Matcher;
pub(crate) use self::order::Order;
pub(crate) use self::plain_timer::PlainTimers;
pub(crate) use self::table::{Activity, Calls, Obstacle, OpenCall, Stalled};
use self::table::{Asker, Goal};
pub(crate) use self::turns::Inherited;
use crate::run::{Purpose, divergence};
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{CallId, Driver, Policy, Reply, Request, Ticket};

impl Driver {
    pub(crate) fn take_request(&mut self, ticket: Ticket, id: CallId, request: Request) {
        if self.calls.find(id).is_none() {
            return self.reply(ticket, Err(Error::Stopped));
        }
        // An SDK that makes a second request has given up on the first.
        self.answer(id, Err(Error::Stopped));
        match self.note_request(id, request) {
            Ok(goal) => self.pursue(id, Asker::Sdk(ticket), goal),
            Err(error) => self.reply(ticket, Err(error)),
        }
    }

    /// Takes in what a request tells, and returns what it asks for.
    fn note_request(&mut self, id: CallId, request: Request) -> Result<Goal> {
        match request {
            Request::Next => {}
            Request::HasOutcome => return Ok(Goal::HasOutcome),
            Request::Post => return Ok(Goal::Post),
            Request::TurnRaised => return Ok(Goal::Raise),
            Request::Reject(reason) => return self.reject(id, reason),
            Request::Attempted(attempt) => self.attempted(id, attempt.without_passwords())?,
            Request::LookedUp(finding) => self.looked_up(id, finding)?,
            Request::Diverge(why) => {
                self.leave_order(id);
                self.calls.stick(id, divergence::unusable(self.calls.get(id)?, &why).into());
            }
            Request::StartLoop(start) => self.start_loop(id, start)?,
            Request::Checkpoint { state, version, schema } => {
                self.end_turn(id, "the turn ended", |turn| Fact::Checkpoint { turn, state, version, schema })?;
            }
            Request::FinishLoop(result) => {
                self.end_turn(id, "the loop ended", |turn| Fact::LoopCompleted { turn, result })?;
            }
            Request::Replied { reply, state, version, schema } => {
                self.end_turn(id, "the turn ended", |turn| Fact::Replied { turn, reply, state, version, schema })?;
            }
            Request::TurnFailed(error) => {
                let error = error.without_passwords();
                self.end_turn(id, &format!("the turn raised {error}"), |turn| Fact::TurnFailed { turn, error })?;
            }
            Request::Computed(outcome) => self.computed(id, outcome)?,
            Request::Observed { believed, observed, version, schema } => {
                self.observed(id, believed, observed, version, schema)?;
            }
            Request::Unobserved(why) => self.unobserved(id, &why)?,
        }
        Ok(Goal::Next)
    }

    fn attempted(&mut self, id: CallId, attempt: Attempt) -> Result<()> {
        match self.calls.get(id)?.policy {
            Policy::Step(policy) => self.step_attempted(id, attempt, policy),
            _ => self.effect_attempted(id, attempt),
        }
    }

    fn pursue(&mut self, id: CallId, asker: Asker, goal: Goal) {
        self.calls.find_mut(id).map(|call| call.request.insert((asker, goal)));
        self.tasks.wake(Task::Call(id));
    }

    /// Takes a call's request as far as it can go.
    pub(crate) fn run_call(&mut self, id: CallId) {
        let Some((_, goal)) = self.calls.find(id).and_then(|call| call.request.clone()) else { return };
        match self.find_reply(id, goal) {
            Ok(reply) => {
                self.set_activity(id, activity_after(&reply));
                self.answer(id, Ok(reply));
            }
            Err(Pause::Until(activity)) => self.set_activity(id, activity),
            // A call that asks once more whether it must still wait has not moved, and must not put off a park.
            Err(Pause::Io) if self.calls.find(id).is_some_and(|call| call.metering.is_asking_again()) => {}
            Err(Pause::Io) => self.set_activity(id, Activity::Busy),
            Err(Pause::Stuck(obstacle)) => {
                self.calls.stick(id, obstacle);
                self.tasks.wake(Task::Call(id));
            }
            Err(Pause::Failed(error)) => self.fail(id, error),
        }
    }

    fn find_reply(&mut self, id: CallId, goal: Goal) -> Flow<Reply> {
        // What has been done is recorded even if the driver has halted since.
        self.report_what_was_told(id)?;
        if self.is_halted() {
            self.withhold_unless_made(id)?;
            return Err(Error::Stopped.into());
        }
        let call = self.calls.get(id)?;
        match &call.stuck {
            Some(_) if call.is_cancelled && call.effect().is_none() => return Err(Error::Stopped.into()),
            Some(obstacle) => return Err(Pause::Until(Activity::Waiting(obstacle.clone()))),
            None => {}
        }
        let call = self.calls.get_mut(id)?;
        if goal == Goal::Next && std::mem::take(&mut call.must_yield) && call.has_function() {
            return Ok(Reply::Yield);
        }
        self.match_call(id)?;
        let call = self.calls.get(id)?;
        match (goal, call.policy.clone()) {
            (Goal::HasOutcome, _) => Ok(Reply::Answer(call.outcome_at().is_some())),
            (Goal::Raise, _) => self.raise(id).map(|()| Reply::Raise(Vec::new())),
            (Goal::Post, Policy::Wait(wait)) => self.post_wait(id, &wait),
            (Goal::Correction { outcome, reason }, Policy::Wait(wait)) => self.correct(id, outcome, &reason, &wait),
            (Goal::Next, Policy::Step(policy)) => self.advance_step(id, policy),
            (Goal::Next, Policy::Effect { policy, once, approval }) => self.advance_effect(id, &policy, once, approval),
            (Goal::Next, Policy::Wait(wait)) => self.advance_wait(id, &wait),
            (Goal::Next, Policy::PlainTimer(_)) => self.advance_plain_timer(id),
            (Goal::Next, Policy::Map { len, limit }) => self.advance_map(id, len, limit),
            (Goal::Next, Policy::First(len)) => self.advance_first(id, len),
            (Goal::Next, Policy::Loop) => self.advance_loop(id),
            (Goal::Post | Goal::Correction { .. }, _) => Err(bug("a request that only a wait can have").into()),
        }
    }

    fn report_what_was_told(&mut self, id: CallId) -> Flow {
        let Some(fact) = &self.calls.get(id)?.unreported else { return Ok(()) };
        if matches!(fact, Fact::Stepped { .. } | Fact::Attempted { .. }) {
            // A replay will not execute the call, so the files that it wrote go on record first.
            self.snapshot(Task::Call(id))?;
            self.snapshotted.remove(&Task::Call(id));
        }
        self.calls.get_mut(id)?.unreported.take().map_or(Ok(()), |fact| self.report(id, fact))
    }

    /// Sends a report, and pauses the call until its receipt has come. Its record is then up to date.
    pub(crate) fn report<T>(&mut self, id: CallId, fact: Fact) -> Flow<T> {
        let purpose = match fact {
            Fact::Stepping | Fact::Begin { .. } => Purpose::Attempt { is_retry: false },
            Fact::Again { .. } => Purpose::Attempt { is_retry: true },
            _ => Purpose::Call,
        };
        let report = self.report_of(id, fact)?;
        self.post(id, report, purpose)?;
        Err(self.tasks.begin_io(Task::Call(id)))
    }

    pub(crate) fn report_of(&mut self, id: CallId, fact: Fact) -> Result<Report> {
        let details = self.details_of(id, &fact)?;
        let call = &self.calls.get(id)?.call;
        let overlapped = self.replay.overlapped(&call.key.site);
        Ok(Report { call: Call { overlapped, ..call.clone() }, fact, details })
    }

    /// Takes in the receipt of a report for which the call has paused.
    pub(crate) fn take_receipt(&mut self, id: CallId, receipt: &Receipt) {
        match (receipt, self.calls.find(id)) {
            (Receipt::TooLate, Some(_)) if self.is_halted() => self.fail(id, Error::Stopped),
            (Receipt::TooLate, Some(call)) => self.fail(id, outlived(call.name())),
            (Receipt::Unsettled, _) => self.calls.stick(id, Obstacle::OnRecord),
            _ => {}
        }
    }

    /// Ends a call's request with an error. The next move is then the agent's, unless an effect is in flight.
    pub(crate) fn fail(&mut self, id: CallId, error: Error) {
        if self.calls.find(id).is_some_and(|call| !call.is_in_flight()) {
            self.set_activity(id, Activity::Idle);
        }
        self.answer(id, Err(error));
    }

    fn answer(&mut self, id: CallId, reply: Result<Reply>) {
        match self.calls.find_mut(id).and_then(|call| call.request.take()) {
            Some((Asker::Sdk(ticket), _)) => self.reply(ticket, reply),
            Some((Asker::Owner(owner), _)) => match reply {
                Ok(_) => self.tasks.wake(Task::Call(owner)),
                Err(error) => self.fail(owner, error),
            },
            None => {}
        }
    }

    pub(crate) fn set_activity(&mut self, id: CallId, activity: Activity) {
        let had_unmatched = !self.calls.unmatched().is_empty();
        if !self.calls.set_activity(id, &activity) {
            return;
        }
        if matches!(activity, Activity::Waiting(_) | Activity::Stalled(Stalled::Unmatched)) {
            self.give_up_places(id);
            self.end_head_starts(id);
        }
        if matches!(activity, Activity::Waiting(_)) {
            self.record_plain_timers();
            self.set_aside_if_crowded(id);
        }
        if had_unmatched && self.calls.unmatched().is_empty() {
            self.tasks.wake_calls(std::mem::take(&mut self.order.awaiting_claims));
        }
        self.note_progress_of(id);
    }

    fn note_progress_of(&mut self, id: CallId) {
        match self.calls.find(id).is_some_and(|call| call.is_live_heartbeat(self.leased_at)) {
            true => self.stall.review_again(),
            false => self.stall.note_progress(self.now),
        }
    }

    /// Takes in the latest record of an open call.
    pub(crate) fn learn(&mut self, id: CallId, record: CallRecord) {
        self.note_settled(&record);
        self.note_advance(&record);
        let Some(call) = self.calls.find(id).filter(|call| call.record.as_ref() != Some(&record)) else { return };
        if !call.is_cancelled {
            self.replay.enqueue(&record);
        }
        if matches!(&record.ended, Some(it) if matches!(it.outcome, Outcome::Result(_))) {
            self.stream.finish(&record.key);
        }
        let has_once = record.effect().is_some_and(|effect| effect.once.is_some());
        let was_waiting = matches!(call.activity, Activity::Waiting(_));
        self.calls.set_record(id, record);
        let is_in_flight = self.calls.find(id).is_some_and(OpenCall::is_in_flight);
        if was_waiting || is_in_flight {
            self.set_activity(id, Activity::Busy);
        }
        if has_once && !is_in_flight {
            self.ask_again_for_keys();
        }
        if self.calls.find(id).is_some_and(|call| call.request.is_some()) {
            self.tasks.wake(Task::Call(id));
        }
        self.wake_closing_frames(id);
        self.note_progress_of(id);
    }

    /// Takes in a record that somebody else, or time, has changed.
    pub(crate) fn hear(&mut self, record: CallRecord) {
        self.note_settled(&record);
        match self.calls.opened_by(record.seq) {
            Some(id) => self.learn(id, record),
            None if self.frames.set_aside.contains_key(&record.seq) => self.hear_for_item_set_aside(record),
            None => self.replay.update(record),
        }
    }

    pub(crate) fn cancel(&mut self, id: CallId) {
        // An item that is unwound so as to be set aside still wants its calls.
        let place = self.calls.find(id).map(|call| call.place.clone());
        if place.is_none_or(|place| self.is_being_set_aside(&place)) || self.give_back_plain_timer(id) {
            return;
        }
        let Some(call) = self.calls.find(id).filter(|call| !call.is_cancelled) else { return };
        let (seq, is_on_record) = (call.seq().ok(), call.record.as_ref().is_some_and(|it| it.cancelled.is_some()));
        let has_frames = matches!(call.kind(), CallKind::Map | CallKind::First | CallKind::Loop);
        // A plain timer that is cleared in time leaves no trace.
        let is_traceless =
            matches!(call.policy, Policy::PlainTimer(_)) && seq.is_none() && !self.tasks.awaits_io(Task::Call(id));
        let is_over = self.is_halted() || self.check_in_time(&call.place, "").is_err();
        if call.matching.is_settled() && !is_over && !is_on_record && !is_traceless {
            let waited = self.now.uptime.saturating_sub(call.opened).into();
            self.report_of(id, Fact::Cancelled { waited }).and_then(|it| self.post(id, it, Purpose::Note)).ok();
        }
        self.withdraw(id);
        self.leave_order(id);
        if let Some(seq) = seq.filter(|_| has_frames) {
            self.replay.excuse_inside(seq);
            self.wake_after_claim();
        }
    }

    /// Has a call begin nothing more, and deliver nothing.
    fn withdraw(&mut self, id: CallId) {
        self.calls.find_mut(id).into_iter().for_each(|call| call.is_cancelled = true);
        self.tasks.wake(Task::Call(id));
    }

    pub(crate) fn close(&mut self, id: CallId) {
        let Some(call) = self.calls.find_mut(id) else { return };
        let (marker, unreported) = (call.marker.take(), call.unreported.take());
        marker.into_iter().for_each(|marker| self.close(marker));
        // An attempt that is given up half way has still cost something.
        for fact in unreported.filter(|_| !self.has_workspace).into_iter().chain([Fact::Billed]) {
            let has_news = fact != Fact::Billed || self.calls.find(id).is_some_and(|it| it.metering.may_owe());
            let report = has_news.then(|| self.report_of(id, fact).ok()).flatten();
            let report = report.filter(|it| it.fact != Fact::Billed || it.details.is_some());
            report.map(|report| self.post(id, report, Purpose::Note));
        }
        self.calls.find_mut(id).map(|call| call.request.take_if(|(asker, _)| matches!(asker, Asker::Owner(_))));
        self.answer(id, Err(Error::Stopped));
        self.set_activity(id, Activity::Idle);
        self.leave_order(id);
        self.leave_queue(id);
        self.wake_closing_frames(id);
        self.note_progress_of(id);
        self.snapshotted.remove(&Task::Call(id));
        self.tasks.clear_alarm(Task::Call(id));
        if let Some(call) = self.calls.remove(id) {
            self.replay.close(&call.call.key.site);
            self.frames.note_closed(&call);
            self.timers.forget(id, call.frame());
            self.keep_for_restart(&call);
        }
    }
}

fn activity_after(reply: &Reply) -> Activity {
    match reply {
        Reply::Execute(_) | Reply::Lookup(_) | Reply::Reconcile(_) | Reply::Compute(_) => Activity::Busy,
        // The SDK comes straight back.
        Reply::Warn(_) | Reply::Yield => Activity::Busy,
        Reply::Answer(_) => Activity::Preparing,
        _ => Activity::Idle,
    }
}
