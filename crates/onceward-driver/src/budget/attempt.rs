//! One execution of a step's or an effect's function, and what it has used.
//!
//! An attempt that has timed out may go on running, and spending. So it is remembered for as long as its function can
//! still be heard from, and what it spends after its outcome is charged by a bill of its own.

use std::collections::VecDeque;
use std::time::Duration;

use onceward_core::exchange::Exchange;
use onceward_core::run::{self, Bill, Executing, Fact, ReportDetails, Stage};
use onceward_core::{Cost, Error, Result, Usage, Usd, Value};

use super::Estimate;
use super::tab::Tab;
use crate::call::OpenCall;
use crate::tasks::Task;
use crate::{CallId, Driver, Now, Ticket};

/// One execution of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId(u64);

/// What a function may want to know about its own attempt.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttemptStatus {
    /// Whether this process wants to be done with the run, so that an attempt which could go on for long should not.
    pub is_stopping: bool,
    /// Whether it is an attempt at an effect, after an earlier one that may have happened.
    pub follows_a_doubt: bool,
    /// Whether its effect began longer ago than the `max_age` of a turn that it is in.
    pub is_overdue: bool,
    /// See [`Estimate::keeps_dollars`].
    pub keeps_dollars: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Attempt {
    pub(super) call_id: CallId,
    /// The call, without its arguments.
    pub(super) call: run::Call,
    began: Duration,
    pub(super) tab: Tab,
    keeps_dollars: bool,
    /// How many times it has been [watched](Driver::watch_attempt), and not forgotten.
    watchers: usize,
    /// How many calls are executing inside it.
    pub(super) inside: usize,
    /// The calls inside it that are yet to be reserved for. They take turns.
    pub(super) entering: VecDeque<Ticket>,
    /// Set while the first of those waits for the budget, to how many calls it is inside.
    pub(super) stalled_at: Option<usize>,
    /// Whether a call inside it was not made because the run had stopped. Its outcome is then not the step's.
    pub(super) is_cut_short: bool,
}

impl Driver {
    /// Notes that a call's function is about to be called.
    pub(crate) fn begin_attempt(&mut self, id: CallId) -> Result<()> {
        let (attempt_id, call) = (AttemptId(self.budgets.next_attempt), self.calls.get_mut(id)?);
        self.budgets.next_attempt += 1;
        let attempt = Attempt {
            call_id: id,
            call: run::Call { overlapped: false, args: Value::default(), ..call.call.clone() },
            began: self.now.uptime,
            tab: Tab::new(call.metering.estimate.ceiling, call.metering.reservation.take()),
            keeps_dollars: call.metering.estimate.keeps_dollars,
            watchers: 0,
            inside: 0,
            entering: VecDeque::new(),
            stalled_at: None,
            is_cut_short: false,
        };
        (call.metering.attempt, call.metering.is_admitted) = (Some(attempt_id), false);
        (call.called, call.sleep) = (self.now.time, None);
        self.supersede_chunks(&attempt.call.key);
        self.budgets.attempts.insert(attempt_id, attempt);
        Ok(())
    }

    /// The attempt that a call is executing. It is remembered until [`Input::Forget`](crate::Input::Forget).
    pub fn watch_attempt(&mut self, id: CallId) -> Result<AttemptId> {
        let attempt = self.calls.find(id).and_then(|call| call.metering.attempt).ok_or(Error::Stopped)?;
        self.budgets.attempts.entry(attempt).and_modify(|it| it.watchers += 1);
        Ok(attempt)
    }

    pub(crate) fn forget(&mut self, attempt: AttemptId, within: Option<Ticket>) {
        if let Some(inner) = within {
            self.leave(inner);
            self.budgets.inners.remove(&inner);
        } else if let Some(it) = self.budgets.attempts.get_mut(&attempt) {
            it.watchers = it.watchers.saturating_sub(1);
            self.drop_if_unwatched(attempt);
        }
    }

    fn drop_if_unwatched(&mut self, attempt: AttemptId) {
        if self.budgets.attempts.get(&attempt).is_some_and(|it| it.watchers == 0 && it.tab.has_ended()) {
            self.budgets.attempts.remove(&attempt);
        }
    }

    /// The call of an attempt, if that is still executing.
    pub(crate) fn executing(&self, attempt: AttemptId) -> Option<&OpenCall> {
        self.calls.find(self.budgets.attempts.get(&attempt).filter(|it| !it.tab.has_ended())?.call_id)
    }

    /// How long a call's function has been executing, if it is.
    pub(crate) fn attempt_age(&self, call: &OpenCall, now: Now) -> Option<Duration> {
        Some(now.uptime.saturating_sub(self.budgets.attempts.get(&call.metering.attempt?)?.began))
    }

    /// The calls that are executing, oldest first, each with its age.
    pub fn executing_calls(&self, now: Now) -> impl Iterator<Item = (Duration, Executing)> {
        self.budgets.attempts.keys().filter_map(move |attempt| {
            let call = self.executing(*attempt)?;
            Some((self.attempt_age(call, now)?, Executing::new(call.kind(), call.name(), call.called)))
        })
    }

    /// The age of the oldest call that is executing, with that call. If there is none, how long nothing has moved, as
    /// when the agent's own code or a lookup hangs.
    pub fn stuck_for(&self, now: Now) -> (Duration, Option<Executing>) {
        let still_for = now.uptime.saturating_sub(self.stall.moved_at);
        self.executing_calls(now).next().map_or((still_for, None), |(age, call)| (age, Some(call)))
    }

    pub(crate) fn is_cut_short(&self, id: CallId) -> bool {
        let attempt = self.calls.find(id).and_then(|call| self.budgets.attempts.get(&call.metering.attempt?));
        attempt.is_some_and(|attempt| attempt.is_cut_short)
    }

    /// How an attempt stands, or the call that was entered `within` it.
    pub fn attempt_status(&self, id: AttemptId, within: Option<Ticket>, now: Now) -> AttemptStatus {
        let attempt = self.budgets.attempts.get(&id);
        let call = attempt.and_then(|attempt| self.calls.find(attempt.call_id));
        let age = call.and_then(OpenCall::effect).map(|effect| effect.begun.until(now.time));
        let inner = within.and_then(|inner| self.budgets.inners.get(&inner));
        AttemptStatus {
            is_stopping: self.is_halted() || self.exits.is_leaving(),
            follows_a_doubt: call
                .and_then(OpenCall::effect)
                .is_some_and(|it| it.stage == Stage::InFlight { doubted: true }),
            is_overdue: call.is_some_and(|call| call.place.max_ages.iter().any(|limit| age > Some(limit.ms))),
            keeps_dollars: inner.map_or(attempt.is_some_and(|it| it.keeps_dollars), |it| it.estimate.keeps_dollars),
        }
    }

    pub(crate) fn spend(&mut self, id: AttemptId, within: Option<Ticket>, usage: Usage) {
        let replaced = within.and_then(|inner| self.budgets.inners.get_mut(&inner)).map(|inner| {
            let (usd, tokens) = (inner.presumed.usd, inner.presumed.tokens);
            let left = Cost::new(usage.usd.map_or(usd, |_| Usd::ZERO), usage.tokens.map_or(tokens, |_| 0));
            std::mem::replace(&mut inner.presumed, left) - left
        });
        let Some(attempt) = self.budgets.attempts.get_mut(&id) else { return };
        attempt.tab.spend(usage, replaced.unwrap_or_default());
        if let Some(bill) = attempt.tab.late_bill() {
            let (call_id, call) = (attempt.call_id, attempt.call.clone());
            self.send_bill(call_id, call, bill);
        }
    }

    pub(crate) fn model_answered(
        &mut self,
        id: AttemptId,
        within: Option<Ticket>,
        exchange: Exchange,
        usage: Option<Usage>,
    ) {
        usage.into_iter().for_each(|usage| self.spend(id, within, usage));
        // The arguments of a call inside another are not on record, and may be secret.
        let exchange = if within.is_some() { exchange.without_messages() } else { exchange };
        self.budgets.attempts.entry(id).and_modify(|attempt| attempt.tab.note(exchange.shortened()));
    }

    /// What goes with a report of `fact`. A report that ends an attempt takes its bill along.
    pub(crate) fn details_of(&mut self, id: CallId, fact: &Fact) -> Result<Option<Box<ReportDetails>>> {
        let call = self.calls.get(id)?;
        let is_metered = self.budgets.is_metered && call.is_counted();
        let (details, must_ask) = match fact {
            Fact::Stepping | Fact::Begin { .. } | Fact::Again { .. } => {
                let Estimate { ceiling: cost, is_a_guess, unpriced, .. } = call.metering.estimate.clone();
                let (breaker, ledger_effect) = (call.options.breaker.clone(), call.options.ledger_effect.clone());
                (ReportDetails { cost, is_a_guess, unpriced, breaker, ledger_effect, ..Default::default() }, is_metered)
            }
            Fact::Stepped { .. } | Fact::Attempted { .. } => (self.end_attempt(id, is_metered)?, false),
            // An exchange is known to be a call's by the outcome that follows it, and a breaker learns only from that.
            Fact::Billed => {
                (ReportDetails { bill: self.end_attempt(id, is_metered)?.bill, ..Default::default() }, false)
            }
            _ => return Ok(None),
        };
        Ok((must_ask || details != ReportDetails::default()).then(|| Box::new(details)))
    }

    fn end_attempt(&mut self, id: CallId, is_metered: bool) -> Result<ReportDetails> {
        let call = self.calls.get_mut(id)?;
        let executing = call.metering.attempt.take();
        let Some((attempt_id, attempt)) = executing.and_then(|it| Some((it, self.budgets.attempts.get_mut(&it)?)))
        else {
            let unused =
                |reservation| Bill { reservation: Some(reservation), usage: Usage::NOTHING, ..Bill::default() };
            return Ok(ReportDetails { bill: call.metering.reservation.take().map(unused), ..Default::default() });
        };
        let (bill, mut exchanges) = attempt.tab.close(self.now.uptime.saturating_sub(attempt.began).into());
        attempt.entering.iter().for_each(|inner| self.tasks.wake(Task::Inner(*inner)));
        exchanges.extend(call.metering.estimate.unanswered.clone().filter(|_| exchanges.is_empty()));
        let is_owed = is_metered || bill.reservation.is_some() || bill.usage != Usage::default();
        let breaker = call.options.breaker.clone();
        self.drop_if_unwatched(attempt_id);
        Ok(ReportDetails { bill: is_owed.then_some(bill), exchanges, breaker, ..Default::default() })
    }
}
