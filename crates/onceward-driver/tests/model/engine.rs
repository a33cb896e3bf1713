//! What the engine does for a worker: it grants leases, and answers writes. Every decision is the core's.
//!
//! Most of the flaws are put in here, by tampering with what the driver is told or with what it has asked for.

use onceward_core::run::{Acquisition, CallKind, CallRecord, Ending, Fact, Phase, Progress, Report, Stage};
use onceward_core::{Draft, Epoch, Event, Millis, Outcome, Result, Seq, WaitKind};
use onceward_driver::{Write, Written};
use onceward_protocol::{End, Lease, Receipt, ReportCalls, Reported, StreamBatch};

use crate::scenario::{Flaw, Scenario, spend};
use crate::system::System;

impl System {
    pub(crate) fn lease(&mut self, scenario: &Scenario, run: usize, driven: bool) -> Option<Lease> {
        self.ledger.follow_up(run);
        let (journal, driven) = (&self.ledger.journals[run], driven || scenario.has(Flaw::WaitsForTheDead));
        let Ok(Acquisition::Lease(mut drafts)) = journal.run().acquire(&journal.id, driven, true) else { return None };
        let stalls = journal.run().stalls();
        drafts.retain(|it| !(scenario.has(Flaw::ExecutesOrphanedAttempts) && it.event.kind() == "effect.doubted"));
        self.ledger.append(run, drafts);
        let journal = &self.ledger.journals[run];
        self.witness.recovered(journal);
        let state = journal.run();
        let mut lease = Lease {
            epoch: state.epoch,
            interruption: state.interruption(),
            len: journal.len(),
            calls: state.calls().cloned().collect(),
            keep_before: state.keep_before,
            under_way: state.turns_under_way(),
            undos: Vec::new(),
            agent: None,
            metered: false,
            stream: StreamBatch::default(),
            workspace: state.workspace,
            stalls,
            is_last_chance: false,
        };
        scenario.flaw.into_iter().for_each(|flaw| tamper_with(&mut lease, flaw));
        Some(lease)
    }

    /// Applies a write of the worker that was given `epoch`.
    pub(crate) fn write(&mut self, scenario: &Scenario, run: usize, epoch: Epoch, write: Write) -> Result<Written> {
        let before = self.ledger.journals[run].clone();
        if !scenario.has(Flaw::SkipsTheLeaseCheck) {
            before.run().check_lease(&before.id, epoch)?;
        }
        let written = match write {
            Write::Report(request) => Ok(Written::Reported(self.take_reports(scenario, run, request))),
            Write::End(End { ending, .. }) => self.end(scenario, run, ending),
            Write::Expire(_) => panic!("no worker here is stopped"),
        };
        let journal = &self.ledger.journals[run];
        if journal.len() != before.len() {
            self.witness.expect("G8", before.is_held_by(epoch));
        }
        if journal.entries().skip(before.len().0 as usize).any(|it| matches!(it.event, Event::EffectBegun { .. })) {
            self.witness.began(scenario, journal, self.target.balance(), self.ledger.now);
        }
        written
    }

    fn take_reports(
        &mut self,
        scenario: &Scenario,
        run: usize,
        ReportCalls { seen, reports, .. }: ReportCalls,
    ) -> Reported {
        let others_wrote = self.ledger.journals[run].len() != seen;
        let refusals = Vec::from_iter(reports.iter().map(|report| self.take_report(scenario, run, report.clone())));
        let followed = self.ledger.follow_up(run);
        let journal = &self.ledger.journals[run];
        let state = journal.run();
        let receipt = |(refusal, report): (Option<Receipt>, &Report)| {
            let record = state.find(&report.call.key).filter(|_| !matches!(report.fact, Fact::Item { .. }));
            let record = record.cloned().map(Box::new);
            match refusal {
                Some(Receipt::Begun { reservation, .. }) => Receipt::Begun { record, reservation },
                Some(refusal) => refusal,
                None => record.map_or(Receipt::Noted, Receipt::Record),
            }
        };
        let mut receipts = Vec::from_iter(refusals.into_iter().zip(&reports).map(receipt));
        receipts.truncate(if scenario.has(Flaw::AnswersOnlyTheFirstReport) { 1 } else { reports.len() });
        let has_news = (others_wrote || followed) && !scenario.has(Flaw::WithholdsNews);
        let news = if has_news { state.changed_since(seen).cloned().collect() } else { Vec::new() };
        let (paused, cancelled) = (state.paused.is_some(), state.cancellation(&journal.id));
        Reported { receipts, news, len: journal.len(), paused, cancelled, interruption: journal.run().interruption() }
    }

    /// Returns a receipt only if there is more to say than how the call now stands.
    fn take_report(&mut self, scenario: &Scenario, run: usize, mut report: Report) -> Option<Receipt> {
        match &mut report.fact {
            // With this, a replay lingers for the least time that it can. See `Driver::fingerprint`.
            Fact::Cancelled { waited } => *waited = Millis(0),
            Fact::Observed(it) if scenario.has(Flaw::RestartsTurnsThatActed) && it.believed != it.observed => {
                let state = self.ledger.journals[run].run();
                let record = state.find(&report.call.key)?;
                let Progress::Loop(turns) = &record.progress else { return None };
                let (turn, since, believed, observed) =
                    (turns.turn, turns.known, it.believed.clone(), it.observed.clone());
                let event = Event::LoopDiscrepancy {
                    turn,
                    version: 1,
                    believed,
                    observed,
                    since,
                    schema: None,
                    last_effect: None,
                };
                self.ledger.append(run, [Draft { epoch: Some(state.epoch), settles: Some(record.seq), event }]);
                return None;
            }
            _ => {}
        }
        let mut receipt = self.ledger.record(scenario, run, &report);
        if let Some(Receipt::OnceHeld { run: holder, effect, in_flight }) = &mut receipt {
            let holder = self.ledger.journals.iter().position(|it| it.id == *holder)?;
            let stage =
                self.ledger.journals[holder].run().call(*effect).and_then(CallRecord::effect).map(|it| &it.stage);
            *in_flight = matches!(stage, Some(Stage::InFlight { .. })) && (holder == run || self.is_driven(holder));
        }
        receipt
    }

    fn end(&mut self, scenario: &Scenario, run: usize, mut ending: Ending) -> Result<Written> {
        if let Ending::Park { waits, .. } = &mut ending {
            waits.retain(|wait| !(scenario.has(Flaw::HidesDivergence) && wait.kind == WaitKind::Diverged));
            // The rest is only for people to read, and would tell apart journals that are otherwise the same.
            for wait in waits {
                let facts = wait.detail.as_object().into_iter().flatten();
                let kept = facts.filter(|(name, _)| ["deadline", "tries", "holder"].contains(&name.as_str()));
                wait.detail = kept.map(|(name, fact)| (name, fact.clone())).collect::<onceward_core::Json>().into();
            }
        }
        let journal = &self.ledger.journals[run];
        let drafts = journal.run().end(&ending, journal.len())?;
        drafts.into_iter().for_each(|draft| self.ledger.push(run, draft));
        let journal = self.ledger.journals[run].clone();
        let state = journal.run();
        if let Some(cancelled) = state.cancellation(&journal.id) {
            self.ledger.follow_up(run);
            return Err(cancelled);
        }
        if let Phase::Parked(waits) = &state.phase {
            for wait in waits.iter().filter(|wait| wait.kind == WaitKind::Diverged) {
                self.witness.diverged(scenario, &journal, wait);
                spend(&mut self.left.overruns);
            }
        }
        Ok(Written::Ended((state.phase != Phase::Leased).then(|| state.waits(false))))
    }
}

fn tamper_with(lease: &mut Lease, flaw: Flaw) {
    let has_failed = |it: &CallRecord| it.ended.as_ref().is_some_and(|it| matches!(it.outcome, Outcome::Error(_)));
    match flaw {
        Flaw::ForgetsSteps => lease.calls.retain(|it| it.key.kind != CallKind::Step),
        Flaw::ForgetsFailures => lease.calls.retain(|it| !has_failed(it)),
        Flaw::ForgetsTimers => lease.calls.retain(|it| it.key.kind != CallKind::Timer),
        // The core still finds the record of an effect that is made as before.
        Flaw::TakesChangedCallsAsNew => lease.calls.retain(|it| it.key.kind != CallKind::Effect),
        Flaw::RestartsTurnsThatActed => lease.under_way.clear(),
        Flaw::NeverLengthensTheGrace => lease.stalls = 0,
        Flaw::FavoursTheLaterWait => {
            lease.calls.iter_mut().flat_map(|it| &mut it.ended).for_each(|it| it.seq = Seq(1000 - it.seq.0));
        }
        Flaw::MixesUpItems => {
            for record in &mut lease.calls {
                if let Progress::Map(map) = &mut record.progress {
                    map.items = map.items.keys().copied().zip(map.items.values().rev().cloned()).collect();
                }
            }
        }
        _ => {}
    }
}
