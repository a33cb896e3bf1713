//! Steps that are called inside another call.
//!
//! Such a step is a plain function, and is not recorded. But its cost still counts: it is put on the outer attempt's
//! tab, and is reserved first if the outer attempt's own ceiling does not cover it. If the budget is short, a step's run
//! parks, and the step starts again after a top-up. An effect cannot start again, so its function gets an error.

use std::time::Duration;

use onceward_core::run::{self, Bill, CallKind, Fact, Report, ReportDetails};
use onceward_core::{Cost, Error, Result, Usage, Value, Wait};
use onceward_protocol::Receipt;

use super::admission::ASK_WHILE_WAITING;
use super::attempt::Attempt;
use super::{AttemptId, Estimate};
use crate::call::Activity;
use crate::run::Purpose;
use crate::tasks::{Flow, Pause, Task};
use crate::{CallId, CallOptions, Driver, Reply, Ticket};

#[derive(Clone, Debug)]
pub(crate) struct Inner {
    attempt: AttemptId,
    /// How many other calls it is inside, not counting the attempt.
    depth: usize,
    pub(super) estimate: Estimate,
    /// What is left of its ceiling: the things of which it has not said what it used.
    pub(super) presumed: Cost,
    /// Set if it must not be made at all.
    refusal: Option<Wait>,
    stage: InnerStage,
}

#[derive(Clone, Debug, PartialEq)]
enum InnerStage {
    /// It is to ask for its reservation at this uptime.
    Asking(Duration),
    /// It has been refused, for this wait. With none, other runs are executing, and may leave enough.
    Refused(Option<Wait>),
    Reserved,
    Executing,
    Left,
}

impl Driver {
    pub(crate) fn enter(
        &mut self,
        ticket: Ticket,
        attempt_id: AttemptId,
        within: Option<Ticket>,
        name: &str,
        options: &CallOptions,
        args: &Value,
    ) -> Result<()> {
        let depth = within.and_then(|outer| self.budgets.inners.get(&outer)).map_or(0, |outer| outer.depth + 1);
        let attempt = self.budgets.attempts.get_mut(&attempt_id).ok_or(Error::Stopped)?;
        let (refusal, estimate) = (options.refusal(name, attempt.call.key.kind), options.estimate(args)?);
        let presumed = estimate.ceiling.map(|it| Cost::new(it.usd, it.tokens)).unwrap_or_default();
        let stage = InnerStage::Asking(Duration::ZERO);
        attempt.entering.push_back(ticket);
        self.budgets.inners.insert(ticket, Inner { attempt: attempt_id, depth, estimate, presumed, refusal, stage });
        self.tasks.wake(Task::Inner(ticket));
        Ok(())
    }

    fn inner_mut(&mut self, ticket: Ticket) -> Result<(&mut Inner, &mut Attempt)> {
        let inner = self.budgets.inners.get_mut(&ticket).ok_or(Error::Stopped)?;
        let attempt = self.budgets.attempts.get_mut(&inner.attempt).ok_or(Error::Stopped)?;
        Ok((inner, attempt))
    }

    pub(crate) fn wake_inners(&mut self) {
        self.budgets.inners.keys().for_each(|ticket| self.tasks.wake(Task::Inner(*ticket)));
    }

    pub(crate) fn run_inner(&mut self, ticket: Ticket) {
        let stage = self.budgets.inners.get(&ticket).map(|inner| &inner.stage);
        if matches!(stage, None | Some(InnerStage::Executing | InnerStage::Left)) {
            return;
        }
        let reply = match self.reserve_for(ticket) {
            Ok(()) => Ok(Reply::Done),
            Err(Pause::Failed(error)) => Err(error),
            Err(_) => return,
        };
        self.stop_entering(ticket);
        if let Ok((inner, attempt)) = self.inner_mut(ticket) {
            attempt.is_cut_short |= matches!(reply, Err(Error::Stopped));
            if reply.is_ok() {
                attempt.tab.presume(inner.presumed);
                (attempt.inside, inner.stage) = (attempt.inside + 1, InnerStage::Executing);
            }
        }
        self.reply(ticket, reply);
    }

    fn reserve_for(&mut self, ticket: Ticket) -> Flow {
        let (is_halted, uptime) = (self.is_halted(), self.now.uptime);
        let (inner, attempt) = self.inner_mut(ticket)?;
        if is_halted || attempt.tab.has_ended() {
            return Err(Error::Stopped.into());
        }
        if attempt.entering.front() != Some(&ticket) {
            return Err(Pause::Until(Activity::Busy));
        }
        match inner.stage.clone() {
            InnerStage::Asking(at) if uptime < at => {
                self.tasks.set_alarm(Task::Inner(ticket), at);
                Err(Pause::Until(Activity::Busy))
            }
            InnerStage::Asking(_) if inner.refusal.is_none() => self.ask_to_reserve(ticket),
            InnerStage::Asking(_) => {
                let refusal = inner.refusal.clone();
                self.stall_inner(ticket, refusal)
            }
            InnerStage::Refused(wait) => self.stall_inner(ticket, wait),
            InnerStage::Reserved | InnerStage::Executing | InnerStage::Left => Ok(()),
        }
    }

    /// Asks to reserve what the attempt lacks for a call inside it.
    fn ask_to_reserve(&mut self, ticket: Ticket) -> Flow {
        let (is_stalled, is_metered) = (!self.may_free_some_budget(), self.budgets.is_metered);
        let (inner, attempt) = self.inner_mut(ticket)?;
        let (more, unpriced) = (attempt.tab.shortfall(inner.presumed), inner.estimate.unpriced.clone());
        if !is_metered || (more == Cost::default() && unpriced.is_none()) {
            return Ok(());
        }
        let details = ReportDetails { cost: Some(more), unpriced, is_stalled, ..ReportDetails::default() };
        let report = Report { call: attempt.call.clone(), fact: Fact::Reserving, details: Some(Box::new(details)) };
        let (call_id, purpose) = (attempt.call_id, Purpose::Reserve { attempt: inner.attempt, inner: ticket, more });
        self.post(call_id, report, purpose)?;
        Err(self.tasks.begin_io(Task::Inner(ticket)))
    }

    /// Takes in the engine's answer to a request for `more`, which `call` made for the call `inner` inside it.
    pub(crate) fn take_reservation(&mut self, id: CallId, call: run::Call, purpose: Purpose, receipt: &Receipt) {
        let Purpose::Reserve { attempt, inner, more } = purpose else { return };
        let attempt = self.budgets.attempts.get_mut(&attempt).filter(|attempt| !attempt.tab.has_ended());
        let stage = match (receipt, attempt) {
            (Receipt::Blocked(wait), _) => InnerStage::Refused(wait.clone()),
            (Receipt::Begun { reservation: Some(seq), .. }, Some(attempt)) => {
                attempt.tab.add_reservation(*seq, more);
                InnerStage::Reserved
            }
            (Receipt::Begun { reservation: reservation @ Some(_), .. }, None) => {
                let bill = Bill { reservation: *reservation, usage: Usage::NOTHING, is_late: true, ..Bill::default() };
                return self.send_bill(id, call, bill);
            }
            _ => InnerStage::Refused(None),
        };
        if let Some(inner) = self.budgets.inners.get_mut(&inner).filter(|it| it.stage != InnerStage::Left) {
            inner.stage = stage;
        }
    }

    /// Waits a while before asking again. With a `wait`, the run may park meanwhile.
    fn stall_inner(&mut self, ticket: Ticket, wait: Option<Wait>) -> Flow {
        let at = self.now.uptime + ASK_WHILE_WAITING;
        let (inner, attempt) = self.inner_mut(ticket)?;
        (attempt.stalled_at, inner.stage) = (Some(inner.depth), InnerStage::Asking(at));
        let (id, kind) = (attempt.call_id, attempt.call.key.kind);
        match (kind, wait.filter(|_| !self.may_free_some_budget())) {
            (CallKind::Effect, None) => {}
            (CallKind::Effect, Some(wait)) => return Err(Error::Invalid(wait.reason().to_owned()).into()),
            (_, wait) => self.set_activity(id, wait.map_or(Activity::Busy, |wait| Activity::Waiting(wait.into()))),
        }
        self.tasks.set_alarm(Task::Inner(ticket), at);
        Err(Pause::Until(Activity::Busy))
    }

    /// Whether anything is executing that may yet cost less than it has reserved.
    fn may_free_some_budget(&self) -> bool {
        let executing = self.budgets.attempts.values().filter(|attempt| !attempt.tab.has_ended());
        executing.into_iter().any(|attempt| attempt.stalled_at.is_none_or(|depth| attempt.inside > depth))
    }

    /// Gives the next call inside the attempt its turn to reserve.
    fn stop_entering(&mut self, ticket: Ticket) {
        self.budgets.inners.entry(ticket).and_modify(|inner| inner.stage = InnerStage::Left);
        self.tasks.clear_alarm(Task::Inner(ticket));
        let Ok((_, attempt)) = self.inner_mut(ticket) else { return };
        let was_stalled = attempt.entering.front() == Some(&ticket) && attempt.stalled_at.take().is_some();
        attempt.entering.retain(|other| *other != ticket);
        let (next, resumed) = (attempt.entering.front().copied(), was_stalled && !attempt.tab.has_ended());
        let id = attempt.call_id;
        next.into_iter().for_each(|next| self.tasks.wake(Task::Inner(next)));
        if resumed {
            self.set_activity(id, Activity::Busy);
        }
    }

    pub(crate) fn leave(&mut self, ticket: Ticket) {
        let Some(stage) = self.budgets.inners.get(&ticket).map(|inner| inner.stage.clone()) else { return };
        self.stop_entering(ticket);
        match stage {
            InnerStage::Executing => self.inner_mut(ticket).into_iter().for_each(|(_, attempt)| attempt.inside -= 1),
            InnerStage::Left => {}
            _ => self.reply(ticket, Err(Error::Stopped)),
        }
    }
}
