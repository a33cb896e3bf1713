//! Calls that wait for people, for time or for other runs. A wait ends in the journal, so the driver only hears of it.

use std::time::Duration;

use onceward_core::run::{CallKind, Fact};
use onceward_core::{Result, Seq, Timestamp};

use super::table::Goal;
use super::{Activity, Obstacle};
use crate::run::divergence;
use crate::tasks::{Flow, Pause, Task};
use crate::{CallId, Driver, Reply, WaitPolicy};

/// A timer that is due within this long is slept through in place, which is cheaper than a park and a replay.
pub(super) const SHORT_TIMER: Duration = Duration::from_secs(2);

impl Driver {
    pub(super) fn advance_wait(&mut self, id: CallId, wait: &WaitPolicy) -> Flow<Reply> {
        let call = self.calls.get(id)?;
        if call.outcome_at().is_some() {
            self.budgets.forget_repeats();
            return self.deliver(id).map(Reply::Deliver);
        }
        let open = call.record.as_ref().and_then(|record| record.open_wait()).map(|pending| pending.deadline);
        self.stay_on_record(id)?;
        let Some(deadline) = open else { return self.open_wait(id, wait) };
        self.check_wanted(id)?;
        let is_short = |due: &Timestamp| Duration::from(self.now.time.until(*due)) <= SHORT_TIMER;
        match deadline.filter(|due| wait.kind == CallKind::Timer && is_short(due) && !self.settings.is_time_virtual) {
            Some(due) => self.sleep_until(id, due).and_then(|()| self.poll_for_expiry(id)),
            None => self.wait_for(id, Obstacle::OnRecord),
        }
    }

    fn open_wait<T>(&mut self, id: CallId, WaitPolicy { schema, deadline, .. }: &WaitPolicy) -> Flow<T> {
        self.may_begin(id)?;
        self.record_plain_timers();
        self.report(id, Fact::Await { schema: schema.clone(), deadline: *deadline })
    }

    /// Looks for the entry that ends a timer which is due. The store's clock may be a little behind ours.
    pub(super) fn poll_for_expiry<T>(&mut self, id: CallId) -> Flow<T> {
        self.wait_to_ask_again(id)?;
        self.stand_by(id, None);
        self.look_for_news(Task::Call(id))
    }

    pub(super) fn post_wait(&mut self, id: CallId, wait: &WaitPolicy) -> Flow<Reply> {
        let call = self.calls.get_mut(id)?;
        call.is_posted = call.outcome_at().is_none();
        match (&call.record, call.outcome_at()) {
            (None, _) => self.open_wait(id, wait),
            (Some(_), None) => Ok(Reply::Done),
            (Some(_), Some(_)) => self.deliver(id).map(Reply::Deliver),
        }
    }

    /// Whether a posted question has been answered since its SDK last looked. It says so once for each.
    pub(crate) fn take_news_of_posted(&mut self) -> Result<bool> {
        let answered = self.calls.iter().filter(|(_, call)| call.is_posted && call.outcome_at().is_some());
        let answered: Vec<_> = answered.map(|(id, _)| id).collect();
        for id in &answered {
            self.calls.get_mut(*id)?.is_posted = false;
        }
        Ok(!answered.is_empty())
    }

    pub(super) fn reject(&mut self, id: CallId, reason: String) -> Result<Goal> {
        self.leave_order(id);
        self.set_activity(id, Activity::Busy);
        let call = self.calls.get_mut(id)?;
        call.unreported = Some(Fact::Rejected { reason: reason.clone() });
        Ok(Goal::Correction { outcome: call.outcome_at(), reason })
    }

    /// Waits for another answer, if the engine has agreed to drop the one in entry `rejected`.
    pub(super) fn correct(
        &mut self,
        id: CallId,
        rejected: Option<Seq>,
        reason: &str,
        wait: &WaitPolicy,
    ) -> Flow<Reply> {
        if self.calls.get(id)?.outcome_at() != rejected {
            return self.advance_wait(id, wait);
        }
        self.leave_order(id);
        Err(Pause::Stuck(divergence::unusable(self.calls.get(id)?, reason).into()))
    }
}
