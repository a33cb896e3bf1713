//! What is checked before an operation is looked at: the caller's role, and for a remote caller, the limits that an SDK
//! in our own process would have kept to.

use onceward_core::run::{Amendment, Ending, Finding, Report};
use onceward_core::{Error, Outcome, Result, RunId, Value};

use super::Engine;
use crate::operation::{Acquire, Answer, Edit, End, Fork, Operation, Renew, ReportCalls, Settle, Signal, Start};
use crate::options::check_span;

impl Engine {
    pub(super) fn admit(&self, operation: &Operation) -> Result<()> {
        let row = operation.row();
        self.caller.check(row.right, row.name)?;
        if self.is_remote { self.check_limits(operation) } else { Ok(()) }
    }

    fn check_limits(&self, operation: &Operation) -> Result<()> {
        let value = |value: &Value| value.check(&self.limits);
        let id = |run: &RunId| RunId::new(run.as_str(), &self.limits).map(drop);
        let amendment = |amendment: &Amendment| match amendment {
            Amendment::Answer(given) | Amendment::State(given) | Amendment::Result(given) => value(given),
            _ => Ok(()),
        };
        match operation {
            Operation::Start(Start { run, input, .. }) => id(run).and(value(input)),
            Operation::Acquire(Acquire { run, input, ttl, .. }) => {
                id(run).and(value(input)).and(check_span("lease", (*ttl).into()))
            }
            Operation::AddNote(note) => id(&note.run),
            Operation::Renew(Renew { ttl, .. }) => check_span("lease", (*ttl).into()),
            Operation::End(End { ending: Ending::HandOff(task), .. }) => {
                self.limits.check_name("agent's name", &task.agent).and(value(&task.input))
            }
            Operation::ReportCalls(ReportCalls { reports, stream, .. }) => {
                stream.iter().flat_map(|batch| &batch.chunks).try_for_each(|chunk| value(&chunk.value))?;
                reports.iter().try_for_each(|it| self.check_report(it))
            }
            Operation::End(End { ending: Ending::Finish(Outcome::Error(error)), .. }) => {
                error.data.iter().try_for_each(value)
            }
            Operation::End(End { ending: Ending::Finish(Outcome::Result(given)), .. })
            | Operation::Settle(Settle { finding: Finding::Happened(given), .. })
            | Operation::Answer(Answer { answer: given, .. })
            | Operation::Signal(Signal { value: given, .. }) => value(given),
            Operation::End(End { ending: Ending::Park { waits, .. }, .. }) => {
                // People are shown the commands that end a wait, and its detail is read as an object.
                let is_sound = |wait: &onceward_core::Wait| {
                    wait.detail.is_object() && self.limits.check_name("", &wait.id).is_ok()
                };
                if waits.iter().all(is_sound) {
                    Ok(())
                } else {
                    Err(Error::field("/ending/park/waits", "one is malformed"))
                }
            }
            Operation::End(End { ending: Ending::Hold(why), .. }) => self.limits.check_size(why.len()),
            Operation::Edit(Edit { amendment: given, .. }) => amendment(given),
            Operation::Fork(Fork { new, amendment: given, .. }) => id(new).and(given.iter().try_for_each(amendment)),
            _ => Ok(()),
        }
    }

    fn check_report(&self, report: &Report) -> Result<()> {
        let key = &report.call.key;
        self.limits.check_name("call's name", &key.site.name)?;
        key.site
            .scope
            .iter()
            .chain(&key.site.strand)
            .try_for_each(|scope| self.limits.check_name("scope's name", scope))?;
        report
            .rider
            .iter()
            .flat_map(|it| &it.breaker)
            .try_for_each(|it| self.limits.check_name("breaker's name", &it.name))?;
        report.values().try_for_each(|value| value.check(&self.limits))?;
        // An approval shows the arguments, and binds their digest.
        match report.call.args.digest()? == key.digest {
            true => Ok(()),
            false => Err(Error::Invalid(format!("the digest of {} is not that of its arguments", key.site.name))),
        }
    }
}
