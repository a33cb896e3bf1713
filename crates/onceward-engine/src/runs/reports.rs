//! Recording what the holder of a lease reports.

use std::sync::Arc;

use onceward_core::memory::{Held, Likeness};
use onceward_core::once::Holder;
use onceward_core::run::{
    Call, CallKind, CallRecord, Fact, ForgottenSignals, Keys, LedgerEffect, OnceKey, Origin, ParsedCall, Report,
    Ruling, Run, Stage,
};
use onceward_core::{Digest, Draft, Entry, Error, Event, Failure, Outcome, Result};
use onceward_protocol::{Receipt, ReportCalls, Reported, SharedHistories};
use onceward_store::Chunks;

use super::change::Change;
use crate::Engine;
use crate::journal::Journal;
use crate::journal::reader::MAX_PAGE_BYTES;

impl Engine {
    pub(crate) async fn report_calls(
        &self,
        ReportCalls { run, epoch, seen, mut reports, stream }: ReportCalls,
    ) -> Result<Reported> {
        let shared = self.is_remote.then(|| SharedHistories::of(&mut reports));
        let begins =
            reports.iter().any(|it| matches!(it.fact, Fact::Begin { .. } | Fact::Again { .. } | Fact::Stepping));
        let data = stream.as_ref().map(serde_json::to_vec).transpose().map_err(Error::internal)?;
        let chunks = stream.zip(data).map(|(batch, data)| Chunks { end: batch.end, data });
        loop {
            let is_watching =
                (reports.is_empty() && chunks.is_none()) || reports.iter().any(|it| it.ledger_effect().is_some());
            let mut change = match Change::under_lease(self, &run, epoch, is_watching).await {
                Err(lost @ Error::LeaseLost(_)) => {
                    return Box::pin(self.take_late_reports(&run, epoch, &reports)).await.and(Err(lost));
                }
                change => change?,
            };
            if begins && change.follow_ancestors().await? {
                change.commit_aside().await?;
                continue;
            }
            change.chunks.clone_from(&chunks);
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
                let record = || record().cloned().map(Box::new);
                match refusal {
                    Some(Receipt::Begun { reservation, .. }) => Receipt::Begun { record: record(), reservation },
                    Some(refusal) => refusal,
                    None => record().map_or(Receipt::Noted, Receipt::Record),
                }
            };
            let mut reported = Reported {
                receipts: refusals.into_iter().zip(&reports).map(receipt).collect(),
                news: if others_wrote || followed || reports.iter().any(|it| it.ledger_effect().is_some()) {
                    state.changed_since(seen).cloned().collect()
                } else {
                    Vec::new()
                },
                len: change.run.tip.next,
                paused: state.paused.is_some(),
                cancelled: state.cancellation(&run),
                interruption: state.interruption(),
            };
            shared.iter().try_for_each(|shared| reported.abridge(shared))?;
            if change.commit(&reported).await? {
                return Ok(reported);
            }
        }
    }

    /// Returns a receipt only if there is more to say than how the call now stands.
    async fn take_report(&self, change: &mut Change<'_>, report: &Report) -> Result<Option<Receipt>> {
        let Some(details) = &report.details else { return self.rule_on(change, report).await };
        let name = &report.call.key.site.name;
        if let (Fact::Reserving, Some(more)) = (&report.fact, details.cost) {
            return Box::pin(change.reserve_more(report, more)).await.map(Some);
        }
        for exchange in &details.exchanges {
            change.push([change.run.state.answered(name, exchange)]).await?;
        }
        if let Some(bill) = &details.bill {
            change.charge(name, bill, &report.fact).await?;
        }
        if let (Some(breaker), Fact::Stepped { attempt, .. } | Fact::Attempted { attempt, .. }) =
            (&details.breaker, &report.fact)
        {
            change.inform(breaker, attempt).await?;
        }
        self.rule_on(change, report).await
    }

    /// Adds `drafts`, which begin an attempt, if budgets and breakers allow one.
    async fn attempt(&self, change: &mut Change<'_>, report: &Report, drafts: Vec<Draft>) -> Result<Option<Receipt>> {
        if let Some(LedgerEffect::Remember(write)) = report.ledger_effect()
            && let Some(receipt) = Box::pin(change.needs_computing(write)).await?
        {
            return Ok(Some(receipt));
        }
        let reservation = match change.admit(report).await? {
            Ok(reservation) => reservation,
            Err(blocked) => return Ok(Some(blocked)),
        };
        change.push(drafts).await?;
        if let Some((ledger_effect, record)) = report.ledger_effect().zip(change.run.state.find(&report.call.key)) {
            Box::pin(change.carry_out(record.seq, ledger_effect)).await?;
        }
        Ok(Some(Receipt::Begun { record: None, reservation }))
    }

    async fn rule_on(&self, change: &mut Change<'_>, report: &Report) -> Result<Option<Receipt>> {
        let mut keys = Keys { calls: Arc::clone(&change.run.leftover_calls), ..Keys::default() };
        // These two need the time only for the pause before a retry. For the others, the later time is the safer.
        let ends_attempt = matches!(report.fact, Fact::Stepped { .. } | Fact::Attempted { .. });
        let now = if ends_attempt { change.clock_time() } else { change.now };
        let mut unknown = Vec::new();
        loop {
            let ruling = change.run.state.rule(report, &keys, now)?;
            // The rules know a write to memory only by its key, which is not enough to tell that it is a repeat.
            if let Some(LedgerEffect::Remember(write)) = report.ledger_effect() {
                let (earlier, claims) = match &ruling {
                    Ruling::Claims(completed) => (Some(completed.clone()), true),
                    Ruling::Write(drafts) => (change.run.state.suspected_repeat(drafts), false),
                    _ => (None, false),
                };
                if let Some(earlier) = earlier {
                    let found = match Box::pin(change.likeness(write, &earlier)).await? {
                        // The others are looked at meanwhile, so that one receipt can ask for all that is needed.
                        Likeness::Unknown(held) => {
                            let has_room = unknown.iter().map(Held::size).sum::<usize>() < MAX_PAGE_BYTES;
                            unknown.push(held);
                            has_room.then_some(&mut keys.unrelated)
                        }
                        Likeness::Unrelated => Some(&mut keys.unrelated),
                        Likeness::Alike if claims => Some(&mut keys.unlike),
                        Likeness::Alike | Likeness::Same => None,
                    };
                    if found.is_some_and(|found| found.insert(earlier)) {
                        continue;
                    }
                }
            }
            if !unknown.is_empty() {
                return Ok(Some(Receipt::Compute { held: unknown, is_current: false }));
            }
            return match ruling {
                Ruling::Needs(key) => {
                    let hash = match &key {
                        OnceKey::Business(key) => self.key.hash_key("once", &[&change.run.state.owner, key]),
                        OnceKey::Undo(effect) => self.undo_key(effect),
                    };
                    let mut holder = change.once(hash).await?.state.holder.clone();
                    // An outcome can be read, and so handed on, only once it is stored.
                    if let Some(own) = holder.as_mut().filter(|holder| holder.run == change.id) {
                        own.completed.take_if(|seq| *seq >= change.run.stored());
                    }
                    keys.holders.insert(key, (hash, holder));
                    continue;
                }
                Ruling::NeedsCalls(entries) => {
                    for begun in entries {
                        let Entry { event, seq, .. } = self.entry(&begun.run, begun.seq).await?;
                        let no_call = || Error::tampered(&begun.run.journal(), seq, "it is taken to begin an effect");
                        let Call { key, args, .. } = event.call().ok_or_else(no_call)?;
                        Arc::make_mut(&mut keys.calls).insert(begun, ParsedCall::new(key, args)?);
                    }
                    change.run.leftover_calls = Arc::clone(&keys.calls);
                    continue;
                }
                Ruling::Proceed => self.attempt(change, report, Vec::new()).await,
                Ruling::Write(drafts)
                    if drafts
                        .iter()
                        .any(|it| matches!(it.event, Event::EffectBegun { .. } | Event::EffectRetried {})) =>
                {
                    match change.run.term.ring.charter.hold.clone() {
                        Some(hold) => Ok(Some(Receipt::Blocked(Some(hold)))),
                        None => self.attempt(change, report, drafts).await,
                    }
                }
                Ruling::Write(mut drafts) => {
                    if let Some(search) = drafts.iter().find_map(|draft| change.run.state.forgotten_signals(draft)) {
                        drafts.extend(Box::pin(self.find_signals(change, search)).await?);
                    }
                    let again = change.run.state.is_awaiting_again(&report.call.key);
                    change.push(drafts).await?;
                    let child = || change.run.state.find(&report.call.key)?.open_wait()?.child.clone();
                    if let Some(child) = (report.call.key.kind == CallKind::Child).then(child).flatten() {
                        Box::pin(change.look_in_on(&child, again)).await?;
                    }
                    Ok(None)
                }
                Ruling::Unchanged => Ok(None),
                Ruling::TooLate => Ok(Some(Receipt::TooLate)),
                Ruling::Unsettled => Ok(Some(Receipt::Unsettled)),
                Ruling::KeyBusy(holder) => {
                    let in_flight = self.is_in_flight(change, &holder).await?;
                    Ok(Some(Receipt::OnceHeld { run: holder.run, effect: holder.effect, in_flight }))
                }
                Ruling::Claims(completed) => self.skip(change, &report.call, completed, None, true).await,
                Ruling::Used { effect, completed } => {
                    let opened = match self.entry(&completed.run, effect).await {
                        Err(Error::Erased(_)) => None,
                        opened => Some(opened?),
                    };
                    let refusal = report.once_refusal(&completed.run, opened.as_ref());
                    self.skip(change, &report.call, completed, refusal, false).await
                }
            };
        }
    }

    /// The entries that give back the signals which `search` finds in the run's journal.
    pub(super) async fn find_signals(&self, change: &Change<'_>, mut search: ForgottenSignals) -> Result<Vec<Draft>> {
        let (mut reader, stored) = (self.reader(&change.id).await?, change.run.stored());
        reader.only = Some(ForgottenSignals::KINDS);
        let entries = search.from.min(stored)..stored;
        let see = |entry, _: &_| {
            search.see(entry);
            Ok(true)
        };
        reader.scan(entries, see).await?;
        Ok(search.give_back(&change.run.state))
    }

    /// The key under which an effect is undone, once, by whichever run gets there first.
    pub(crate) fn undo_key(&self, Origin { run, seq }: &Origin) -> Digest {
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
        let (outcome, by_hand) = match refusal {
            Some(refusal) => (Outcome::Error(refusal), false),
            None => self.outcome_in(&completed.run, completed.seq).await?,
        };
        change.push(change.run.state.skip_effect(call, completed, outcome, by_hand, claims)).await.map(|()| None)
    }

    /// Whether the holder of a business key is worth waiting for here and now.
    pub(crate) async fn is_in_flight(&self, change: &Change<'_>, holder: &Holder) -> Result<bool> {
        let stuck = |run: &Run| {
            let stage = run.call(holder.effect).and_then(CallRecord::effect).map(|effect| &effect.stage);
            matches!(stage, Some(Stage::InDoubt { .. } | Stage::Cleared { .. }))
        };
        if holder.run == change.id {
            return Ok(!stuck(&change.run.state));
        }
        // In this order, an effect that ends between the two reads is seen to be over, and not to be orphaned.
        let driven = self.store.is_driven(&holder.run).await?;
        let run = Journal::<Run>::load(self, holder.run.journal()).await?.state;
        Ok(!stuck(&run) && (driven || run.call(holder.effect).is_none_or(|record| record.ended.is_some())))
    }
}
