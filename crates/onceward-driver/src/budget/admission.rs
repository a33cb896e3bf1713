//! Asking whether an attempt may begin, and asking again until it may.
//!
//! The engine can put an attempt off because of a budget, a breaker or a business key. If the cause will pass by itself,
//! the call polls. If it takes somebody to end it, the call has a wait, and polls only until its run parks.
//!
//! Calls that a budget delays until other attempts have ended stand in a queue for their name, and only the first keeps
//! asking. Otherwise each attempt that ended would have all of them ask again.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward_core::run::{self, Bill, CallKind, Fact, Frame, Report, ReportDetails};
use onceward_core::{Digest, Seq, Usage, Wait, WaitKind};
use onceward_protocol::Receipt;
use serde_json::json;

use super::{AttemptId, Estimate};
use crate::call::{Activity, OpenCall};
use crate::run::Purpose;
use crate::tasks::{Flow, Pause, Task, poll_pause};
use crate::{CallId, CallOptions, Driver};

/// How often a call that has a wait asks again, while the rest of its run goes on.
pub(super) const ASK_WHILE_WAITING: Duration = Duration::from_millis(250);
/// How often a call asks though it is not first in its queue. It is woken when it becomes so.
const ASK_WHILE_QUEUED: Duration = Duration::from_secs(10);
/// How many different calls are remembered in looking for one that repeats.
const MAX_REMEMBERED: usize = 10_000;

/// The attempts of one call.
#[derive(Clone, Debug)]
pub(crate) struct Metering {
    pub(super) estimate: Estimate,
    /// Whether the checks before its first attempt have been made.
    pub(crate) is_prepared: bool,
    /// Set while the engine puts it off: the uptime at which to ask again, and its wait if it has one.
    pub(crate) ask_again: Option<(Duration, Option<Box<Wait>>)>,
    /// How many times in a row it has been put off.
    round: u32,
    /// Something to tell the user about the delay.
    pub(crate) notice: Option<String>,
    /// Whether the engine has let an attempt begin, which is yet to be given to the SDK.
    pub(crate) is_admitted: bool,
    /// What has been reserved for that attempt.
    pub(super) reservation: Option<Seq>,
    /// The attempt that is executing.
    pub(crate) attempt: Option<AttemptId>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    calls: BTreeSet<CallId>,
    /// Whether the user has been told that calls of this name are delayed.
    is_told: bool,
}

/// A call's name and arguments, and the items of maps that it is in.
pub(crate) type Repeat = (String, Digest, Vec<Frame>);

impl Metering {
    pub(crate) fn new(options: &CallOptions) -> Self {
        let (is_prepared, ask_again, round, notice, is_admitted, reservation, attempt) = Default::default();
        Self { estimate: options.declared(), is_prepared, ask_again, round, notice, is_admitted, reservation, attempt }
    }

    pub(crate) fn is_asking_again(&self) -> bool {
        self.ask_again.is_some()
    }

    /// Whether closing its call now could leave a bill to send.
    pub(crate) fn may_owe(&self) -> bool {
        self.attempt.is_some() || self.reservation.is_some()
    }
}

impl OpenCall {
    /// Whether budgets count it.
    pub(super) fn is_counted(&self) -> bool {
        matches!(self.kind(), CallKind::Step | CallKind::Effect) && !self.options.is_builtin
    }
}

impl Driver {
    /// Holds the run if a call is one too many of its kind, or cannot safely be made. Otherwise works out its ceiling.
    pub(crate) fn prepare_first_attempt(&mut self, id: CallId) -> Flow {
        if std::mem::replace(&mut self.calls.get_mut(id)?.metering.is_prepared, true) {
            return Ok(());
        }
        self.check_repeats(id)?;
        let call = self.calls.get_mut(id)?;
        if let Some(wait) = call.options.refusal(call.name(), call.kind()) {
            return Err(Pause::Stuck(wait.into()));
        }
        match call.options.estimate(&call.call.args) {
            Ok(estimate) => call.metering.estimate = estimate,
            Err(error) => return Err(self.give_up(error)),
        }
        Ok(())
    }

    fn check_repeats(&mut self, id: CallId) -> Flow {
        let call = self.calls.get(id)?;
        let Some(most) = call.options.max_repeats.filter(|_| call.record.is_none() && call.is_counted()) else {
            return Ok(());
        };
        let repeats = &mut self.budgets.repeats;
        if repeats.len() >= MAX_REMEMBERED {
            repeats.retain(|_, count| *count > 2);
            repeats.values_mut().for_each(|count| *count /= 2);
        }
        let is_item = |frame: &&Frame| {
            self.calls.opened_by(frame.of).and_then(|id| self.calls.find(id)).is_some_and(|it| it.batch().is_some())
        };
        let (name, items) = (call.name(), call.place.frames.iter().filter(is_item).copied().collect());
        let count = repeats.entry((name.to_owned(), call.call.key.digest, items)).or_default();
        *count += 1;
        if *count <= most {
            return Ok(());
        }
        let reason = format!("it is looping: {name} has been called {most} times with the same arguments");
        Err(Pause::Stuck(Wait::new(WaitKind::Held, name, self.seen, json!({"reason": reason})).into()))
    }

    /// Waits until a call that was put off is to ask again. It returns sooner with something to tell the user.
    pub(crate) fn wait_to_ask_again(&mut self, id: CallId) -> Flow<Option<String>> {
        let metering = &mut self.calls.get_mut(id)?.metering;
        let (None, Some((at, wait))) = (&metering.notice, metering.ask_again.clone()) else {
            return Ok(metering.notice.take());
        };
        let meanwhile = wait.map_or(Activity::Busy, |wait| Activity::Waiting((*wait).into()));
        self.pause_until(id, at, meanwhile).map(|()| None)
    }

    /// Has a call pause before it asks again: as one that can be parked for `wait`, or else as one that will soon go on.
    pub(crate) fn stand_by(&mut self, id: CallId, wait: Option<Wait>) {
        self.leave_queue(id);
        let Some(OpenCall { metering, .. }) = self.calls.find_mut(id) else { return };
        metering.round += 1;
        let pause = if wait.is_some() { ASK_WHILE_WAITING } else { poll_pause(metering.round) };
        metering.ask_again = Some((self.now.uptime + pause, wait.map(Box::new)));
    }

    fn ask_again_now(&mut self, id: CallId) {
        if let Some((at, _)) = self.calls.find_mut(id).and_then(|call| call.metering.ask_again.as_mut()) {
            *at = self.now.uptime;
            self.tasks.wake(Task::Call(id));
        }
    }

    /// Has the calls that wait ask again, as one of the run's own effects may have freed their business key.
    pub(crate) fn ask_again_for_keys(&mut self) {
        let waits = |(_, call): &(_, &OpenCall)| matches!(call.activity, Activity::Waiting(_));
        let ids = self.calls.iter().take_while(|_| self.calls.waiting > 0).filter(waits).map(|(id, _)| id);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.ask_again_now(id));
    }

    /// Takes in the engine's answer to `call`, which asked to begin an attempt.
    pub(crate) fn take_admission(&mut self, id: CallId, call: run::Call, is_retry: bool, receipt: &Receipt) {
        let (name, is_step) = (&call.key.site.name, call.key.kind == CallKind::Step);
        let reservation = match receipt {
            Receipt::Blocked(None) if !is_retry => return self.join_queue(id),
            Receipt::Blocked(wait) => return self.stand_by(id, wait.clone()),
            Receipt::OnceHeld { in_flight: true, .. } => return self.stand_by(id, None),
            Receipt::OnceHeld { run, effect, .. } => {
                let reason = format!(
                    "{name} depends on the effect at entry {effect} of run {run}, which had no outcome when this run looked"
                );
                let mut wait = Wait::new(WaitKind::Held, name, *effect, json!({"reason": reason, "holder": run}));
                // The entry is another run's, so it may not tell this wait from others.
                wait.id = format!("{}-{}", wait.id, id.0);
                return self.stand_by(id, Some(wait));
            }
            Receipt::Compute { held, is_current } => return self.want_computed(id, held.clone(), *is_current),
            Receipt::Begun { reservation, .. } => *reservation,
            _ if is_step => return self.stand_by(id, None),
            _ => None,
        };
        let Some(OpenCall { metering, .. }) = self.calls.find_mut(id) else {
            // The call has been closed meanwhile, so its reservation is given back.
            let bill = Bill { reservation, usage: Usage::NOTHING, ..Bill::default() };
            return reservation.into_iter().for_each(|_| self.send_bill(id, call.clone(), bill.clone()));
        };
        (metering.is_admitted, metering.reservation) = (is_step, reservation);
        (metering.ask_again, metering.round) = (None, 0);
        self.effect_was_heard(id, is_retry);
        self.leave_queue(id);
        self.set_activity(id, Activity::Busy);
        self.take_places(id);
    }

    /// Sends a report that has only a bill. It is heard even if the lease is over.
    pub(super) fn send_bill(&mut self, id: CallId, call: run::Call, bill: Bill) {
        let details = Some(Box::new(ReportDetails { bill: Some(bill), ..ReportDetails::default() }));
        self.post(id, Report { call, fact: Fact::Billed, details }, Purpose::Note).ok();
    }

    fn join_queue(&mut self, id: CallId) {
        let Some(call) = self.calls.find_mut(id) else { return };
        let (can_warn, name, metering) = (call.has_function(), &call.call.key.site.name, &mut call.metering);
        let queue = self.budgets.queues.entry(name.clone()).or_default();
        metering.round += 1;
        if can_warn && !std::mem::replace(&mut queue.is_told, true) {
            let remedy = match metering.estimate.ceiling.is_some() && !metering.estimate.is_a_guess {
                true => "",
                false => ". To have more go at once, declare its cost (0 if it is free), or limit a model's output",
            };
            let run = &self.run;
            let notice = format!("in run {run}, {name} waits for other calls to end, to stay within a budget{remedy}");
            return (metering.notice, metering.ask_again) = (Some(notice), None);
        }
        queue.calls.insert(id);
        let pause = if queue.calls.first() == Some(&id) { poll_pause(metering.round) } else { ASK_WHILE_QUEUED };
        metering.ask_again = Some((self.now.uptime + pause, None));
    }

    pub(crate) fn leave_queue(&mut self, id: CallId) {
        let queue = self.calls.find(id).and_then(|call| self.budgets.queues.get_mut(call.name()));
        if queue.is_some_and(|queue| queue.calls.remove(&id)) {
            self.wake_queues();
        }
    }

    /// Has the first call of each queue ask again.
    pub(crate) fn wake_queues(&mut self) {
        let firsts: Vec<_> = self.budgets.queues.values().filter_map(|queue| queue.calls.first().copied()).collect();
        firsts.into_iter().for_each(|id| self.ask_again_now(id));
    }

    /// Whether any call is executing or will go on by itself. One that is in a queue will not, once an attempt ahead of
    /// it has stopped half way to wait for somebody.
    pub(crate) fn has_working_call(&self) -> bool {
        let is_waiting = |id| self.calls.find(id).is_some_and(|it| matches!(it.activity, Activity::Waiting(_)));
        let has_queues = self.calls.waiting > 0 && !self.budgets.queues.is_empty();
        if !has_queues || !self.budgets.attempts.values().any(|it| !it.tab.has_ended() && is_waiting(it.call_id)) {
            return self.calls.busy > 0;
        }
        let queued = self.budgets.queues.values().flat_map(|queue| &queue.calls);
        self.calls.busy
            > queued.filter(|id| self.calls.find(**id).is_some_and(|it| it.activity == Activity::Busy)).count()
    }
}
