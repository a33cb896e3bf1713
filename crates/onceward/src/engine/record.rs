//! Recording what the holder of a lease reports.

use onceward_core::once::{self, Holder};
use onceward_core::run::{CallRecord, Fact, Report, Ruling, Run, Stage};
use onceward_core::{Event, Result};

use super::change::Change;
use super::journal::Journal;
use super::{Engine, LOCAL_PRINCIPAL};
use crate::operation::{Receipt, Record};

impl Engine {
    pub(super) async fn record(&self, Record { run, epoch, reports }: Record) -> Result<Vec<Receipt>> {
        loop {
            let mut change = Change::under_lease(self, &run, epoch).await?;
            let mut receipts = Vec::with_capacity(reports.len());
            for report in &reports {
                receipts.push(self.record_one(&mut change, report).await?);
            }
            if change.commit().await? {
                return Ok(receipts);
            }
        }
    }

    async fn record_one(&self, change: &mut Change<'_>, report: &Report) -> Result<Receipt> {
        let once = match &report.fact {
            Fact::Begin { once: Some(key), .. } => Some(self.key.hash_once_key(LOCAL_PRINCIPAL, key)),
            _ => None,
        };
        let mut ruling = change.run.state.rule(report, once, change.now)?;
        if let Ruling::Write(draft) = &ruling
            && let Event::EffectBegun { once: Some(key), .. } = draft.event
            && let Some(holder) = change.once(key).await?.state.holder.clone()
        {
            let unsynced = |seq| holder.run == *change.id && seq >= change.run.stored();
            let Some(completed) = holder.completed.filter(|seq| !unsynced(*seq)) else {
                let in_flight = holder.completed.is_some() || self.is_in_flight(change, &holder).await?;
                return Ok(Receipt::OnceHeld { run: holder.run, effect: holder.effect, in_flight });
            };
            let (opened, ended) =
                (self.entry(&holder.run, holder.effect).await?, self.entry(&holder.run, completed).await?);
            let outcome = once::second_outcome(&report.call, &holder.run, &opened, &ended);
            ruling = change.run.state.skip_effect(&report.call, holder.run, completed, outcome);
        }
        match ruling {
            Ruling::Write(draft) => change.push([*draft]).await?,
            Ruling::Unchanged => {}
            Ruling::TooLate => return Ok(Receipt::TooLate),
            Ruling::Unsettled => return Ok(Receipt::Unsettled),
        }
        // A map's record grows with its items, and the reporter of an item has no use for it.
        let record = change.run.state.find(&report.call.key).filter(|_| !matches!(report.fact, Fact::Item { .. }));
        Ok(record.map_or(Receipt::Noted, |record| Receipt::Record(Box::new(record.clone()))))
    }

    /// Whether the holder of a business key is worth waiting for here and now.
    async fn is_in_flight(&self, change: &Change<'_>, holder: &Holder) -> Result<bool> {
        let stuck = |run: &Run| {
            let stage = run.call(holder.effect).and_then(CallRecord::effect).map(|effect| &effect.stage);
            matches!(stage, Some(Stage::InDoubt { .. } | Stage::Cleared { .. }))
        };
        if holder.run == *change.id {
            return Ok(!stuck(&change.run.state));
        }
        // In this order, an effect that ends between the two reads is seen to be over, and not to be orphaned.
        let driven = self.store.is_driven(&holder.run).await?;
        let run = Journal::<Run>::load(self, holder.run.journal()).await?.state;
        Ok(!stuck(&run) && (driven || run.call(holder.effect).is_none_or(|record| record.ended.is_some())))
    }
}
