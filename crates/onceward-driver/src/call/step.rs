//! Steps, which are safe to repeat, and so are recorded only after they have executed.

use onceward_core::run::{Attempt, Fact, Progress, StepPolicy};
use onceward_core::{Error, Result, Value};

use super::table::Asker;
use crate::tasks::Flow;
use crate::{CallId, Driver, Reply};

impl Driver {
    pub(super) fn advance_step(&mut self, id: CallId, policy: StepPolicy) -> Flow<Reply> {
        if self.calls.get(id)?.outcome_at().is_some() {
            return self.deliver(id).map(Reply::Deliver);
        }
        self.stay_on_record(id)?;
        self.prepare_first_attempt(id)?;
        if !self.calls.get(id)?.metering.is_admitted {
            self.check_wanted(id)?;
            if let Some(Progress::Retrying { retry_at, .. }) =
                self.calls.get(id)?.record.as_ref().map(|it| &it.progress)
            {
                self.sleep_until(id, *retry_at)?;
            }
            self.wait_out_pause(id)?;
            if let Some(notice) = self.wait_to_ask_again(id)? {
                return Ok(Reply::Warn(notice));
            }
            if self.details_of(id, &Fact::Stepping)?.is_some() {
                return self.report(id, Fact::Stepping);
            }
        }
        if matches!(self.calls.get(id)?.request, Some((Asker::Owner(_), _))) {
            // A marker has no function.
            let attempt = Attempt::Returned(Value::default());
            return self.report(id, Fact::Stepped { attempt, took: Default::default(), policy });
        }
        self.begin_attempt(id)?;
        Ok(Reply::Execute(None))
    }

    pub(super) fn step_attempted(&mut self, id: CallId, attempt: Attempt, policy: StepPolicy) -> Result<()> {
        if self.is_cut_short(id) {
            return Err(Error::Stopped);
        }
        let call = self.calls.get_mut(id)?;
        call.unreported = Some(Fact::Stepped { attempt, took: call.called.until(self.now.time), policy });
        Ok(())
    }
}
