//! Recording what the holder of a lease reports.

use onceward_core::once::{self, Holder, Key};
use onceward_core::run::{Call, CallRecord, Fact, Keys, Origin, Report, Ruling, Run, Stage};
use onceward_core::{Digest, Failure, Outcome, Result};

use super::Engine;
use super::change::Change;
use super::journal::Journal;
use crate::operation::{Receipt, ReportCalls, Reported};

impl Engine {
    pub(super) async fn report_calls(
        &self,
        ReportCalls { run, epoch, seen, reports }: ReportCalls,
    ) -> Result<Reported> {
        loop {
            let mut change = Change::under_lease(self, &run, epoch).await?;
            let others_wrote = change.run.stored() != seen;
            let mut refusals = Vec::with_capacity(reports.len());
            for report in &reports {
                refusals.push(self.take_report(&mut change, report).await?);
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
            let reported = Reported {
                receipts: refusals.into_iter().zip(&reports).map(receipt).collect(),
                news: if others_wrote || followed { state.changed_since(seen).cloned().collect() } else { Vec::new() },
                len: change.run.tip.next,
                paused: state.paused.is_some(),
                cancelled: state.cancellation(&run),
            };
            if change.commit(&reported).await? {
                return Ok(reported);
            }
        }
    }

    /// Returns a receipt only if the report could not be taken.
    async fn take_report(&self, change: &mut Change<'_>, report: &Report) -> Result<Option<Receipt>> {
        let mut keys = Keys::new();
        loop {
            return match change.run.state.rule(report, &keys, change.now)? {
                Ruling::Needs(key) => {
                    let hash = match &key {
                        Key::Business(key) => self.key.hash_key("once", &[&change.run.state.owner, key]),
                        Key::Undo(effect) => self.undo_key(effect),
                    };
                    let mut holder = change.once(hash).await?.state.holder.clone();
                    // An outcome can be read, and so handed on, only once it is stored.
                    if let Some(own) = holder.as_mut().filter(|holder| holder.run == *change.id) {
                        own.completed.take_if(|seq| *seq >= change.run.stored());
                    }
                    keys.insert(key, (hash, holder));
                    continue;
                }
                Ruling::Write(drafts) => change.push(drafts).await.map(|()| None),
                Ruling::Unchanged => Ok(None),
                Ruling::TooLate => Ok(Some(Receipt::TooLate)),
                Ruling::Unsettled => Ok(Some(Receipt::Unsettled)),
                Ruling::Held(holder) => {
                    let in_flight = self.is_in_flight(change, &holder).await?;
                    Ok(Some(Receipt::OnceHeld { run: holder.run, effect: holder.effect, in_flight }))
                }
                Ruling::Claims(completed) => self.skip(change, &report.call, completed, None, true).await,
                Ruling::Used { effect, completed } => {
                    let refusal =
                        once::refusal(&report.call, &completed.run, &self.entry(&completed.run, effect).await?);
                    self.skip(change, &report.call, completed, refusal, false).await
                }
            };
        }
    }

    /// The key under which an effect is undone, once, by whichever run gets there first.
    pub(super) fn undo_key(&self, Origin { run, seq }: &Origin) -> Digest {
        self.key.hash_key("undo", &[run.as_str(), &seq.to_string()])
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

    /// Whether the holder of a business key is worth waiting for here and now.
    pub(super) async fn is_in_flight(&self, change: &Change<'_>, holder: &Holder) -> Result<bool> {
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
