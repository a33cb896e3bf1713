//! Recording what the holder of a lease reports.

use onceward_core::once::{self, Holder};
use onceward_core::run::{Call, CallRecord, Fact, Origin, Report, Ruling, Run, Stage};
use onceward_core::{Event, Failure, Outcome, Result};

use super::change::Change;
use super::journal::Journal;
use super::{Engine, LOCAL_PRINCIPAL};
use crate::operation::{Receipt, Record, Recorded};

impl Engine {
    pub(super) async fn record(&self, Record { run, epoch, seen, reports }: Record) -> Result<Recorded> {
        loop {
            let mut change = Change::under_lease(self, &run, epoch).await?;
            let others_wrote = change.run.stored() != seen;
            let mut refusals = Vec::with_capacity(reports.len());
            for report in &reports {
                refusals.push(self.record_one(&mut change, report).await?);
            }
            let followed = change.follow_up().await?;
            change.run.bookmark(self)?;

            let state = &change.run.state;
            let receipt = |(refusal, report): (Option<Receipt>, &Report)| {
                // A map's record grows with its items, and the reporter of an item has no use for it.
                let record = || state.find(&report.call.key).filter(|_| !matches!(report.fact, Fact::Item { .. }));
                refusal.unwrap_or_else(|| {
                    record().map_or(Receipt::Noted, |record| Receipt::Record(Box::new(record.clone())))
                })
            };
            let recorded = Recorded {
                receipts: refusals.into_iter().zip(&reports).map(receipt).collect(),
                news: if others_wrote || followed { state.changed_since(seen).cloned().collect() } else { Vec::new() },
                len: change.run.tip.next,
                paused: state.paused.is_some(),
                cancelled: state.cancellation(&run),
            };
            if change.commit().await? {
                return Ok(recorded);
            }
        }
    }

    /// Returns a receipt only if the report could not be taken.
    async fn record_one(&self, change: &mut Change<'_>, report: &Report) -> Result<Option<Receipt>> {
        let once = match (&report.fact, &report.call.key.site.undoes) {
            (Fact::Begin { .. }, Some(undone)) => Some(self.undo_key(undone)),
            (Fact::Begin { once: Some(key), .. }, None) => Some(self.key.hash_key("once", &[LOCAL_PRINCIPAL, key])),
            _ => None,
        };
        let begins = matches!(report.fact, Fact::Begin { .. });
        let candidates: Vec<_> =
            change.run.state.leftovers_for(&report.call.key).take_while(|_| begins).cloned().collect();
        for effect in candidates {
            // Another fork may have undone it since it was listed, or be in the middle of that.
            match self.undo_of(&effect).await? {
                None => return self.skip(change, &report.call, effect.completed, None, true).await,
                Some(undo) if undo.completed.is_none() => return self.held_by(change, undo).await,
                Some(_) => {}
            }
        }
        let ruling = change.run.state.rule(report, once, change.now)?;
        if let Ruling::Write(drafts) = &ruling
            && let Some(Event::EffectBegun { once: Some(key), .. }) = drafts.first().map(|draft| &draft.event)
            && let Some(holder) = change.once(*key).await?.state.holder.clone()
        {
            let unsynced = |seq| holder.run == *change.id && seq >= change.run.stored();
            let Some(seq) = holder.completed.filter(|seq| !unsynced(*seq)) else {
                return self.held_by(change, holder).await;
            };
            let refusal = once::refusal(&report.call, &holder.run, &self.entry(&holder.run, holder.effect).await?);
            return self.skip(change, &report.call, Origin { run: holder.run, seq }, refusal, false).await;
        }
        match ruling {
            Ruling::Write(drafts) => change.push(drafts).await.map(|()| None),
            Ruling::Unchanged => Ok(None),
            Ruling::TooLate => Ok(Some(Receipt::TooLate)),
            Ruling::Unsettled => Ok(Some(Receipt::Unsettled)),
        }
    }

    /// Ends an effect without attempting it: with `refusal`, or else with the outcome that `completed` records.
    async fn skip(
        &self,
        change: &mut Change<'_>,
        call: &Call,
        completed: Origin,
        refusal: Option<Failure>,
        claims: bool,
    ) -> Result<Option<Receipt>> {
        let outcome = match refusal {
            Some(refusal) => (Outcome::Error(refusal), false),
            None => self.outcome_in(&completed.run, completed.seq).await?,
        };
        change.push(change.run.state.skip_effect(call, completed, outcome, claims)).await.map(|()| None)
    }

    async fn held_by(&self, change: &Change<'_>, holder: Holder) -> Result<Option<Receipt>> {
        let in_flight = holder.completed.is_some() || self.is_in_flight(change, &holder).await?;
        Ok(Some(Receipt::OnceHeld { run: holder.run, effect: holder.effect, in_flight }))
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
