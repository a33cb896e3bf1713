//! Hearing from a process that has lost a run, and has an effect's outcome or a bill to report all the same.

use onceward_core::run::{Attempt, Bill, Fact, Report, Run};
use onceward_core::{Entry, Epoch, Event, Result, RunId, Seq, Value};

use crate::Engine;

impl Engine {
    /// Records a discrepancy for each effect that `reports` say has happened, unless the journal says so too,
    /// and charges what their attempts have spent.
    pub(crate) async fn take_late_reports(&self, run: &RunId, epoch: Epoch, reports: &[Report]) -> Result<()> {
        for report in reports {
            if let Some(bill) = report.details.as_ref().and_then(|details| details.bill.as_ref()) {
                self.take_late_bill(run, &report.call.key.site.name, bill).await?;
            }
            match &report.fact {
                Fact::Attempted { begun, attempt: Attempt::Returned(result) } => {
                    self.take_late_outcome(run, epoch, *begun, result).await?;
                }
                Fact::Attempted { begun, attempt: Attempt::Unrecordable(why) } => {
                    let stand_in = Value::from_plain(why.as_str().into(), &self.limits)?;
                    self.take_late_outcome(run, epoch, *begun, &stand_in).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn take_late_bill(&self, run: &RunId, name: &str, bill: &Bill) -> Result<()> {
        loop {
            let mut change = self.existing(run).await?;
            if !change.charge_afterwards(name, bill).await? || change.commit_aside().await? {
                return Ok(());
            }
        }
    }

    async fn take_late_outcome(&self, run: &RunId, epoch: Epoch, begun: Seq, result: &Value) -> Result<()> {
        loop {
            let mut change = self.existing(run).await?;
            if begun >= change.run.stored() {
                return Ok(());
            }
            let attempt = self.entry(run, begun).await?;
            let is_an_attempt = matches!(attempt.event, Event::EffectBegun { .. } | Event::EffectRetried {});
            if !is_an_attempt || attempt.epoch != Some(epoch) {
                return Ok(());
            }
            let (call, mut history) = (attempt.settles.unwrap_or(begun), Vec::new());
            let keep = |entry: Entry, _: &_| {
                let about = match entry.event {
                    Event::EffectDiscrepancy { effect, .. } => effect,
                    _ => entry.settles.unwrap_or(entry.seq),
                };
                history.extend((about == call).then_some(entry));
                Ok(true)
            };
            let mut reader = self.reader(run).await?;
            reader.only = Some(Run::EFFECT_KINDS);
            reader.scan(call..change.run.stored(), keep).await?;
            let drafts = change.run.state.late_outcome(&attempt, result, &history)?;
            if drafts.is_empty() {
                return Ok(());
            }
            change.push(drafts).await?;
            if change.commit_aside().await? {
                return Ok(());
            }
        }
    }
}
