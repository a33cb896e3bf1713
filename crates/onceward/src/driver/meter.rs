//! What an attempt asks before it executes, and tells afterwards, for the sake of budgets and breakers. A call that has
//! neither over it does none of this, and pays nothing for it.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::breaker::Breaker;
use onceward_core::exchange::Exchange;
use onceward_core::run::{self, Bill, CallKind, Fact, Frame, LedgerEffect, Report, ReportDetails};
use onceward_core::{Cost, Digest, Result, Seq, Usage, Usd, Value, Wait, WaitKind};
use serde_json::json;
use tokio::time::Instant;

use super::call::Call;
use super::execution::Attempt;
use super::state::{Activity, Blocked, Slot, SlotId, State};
use super::tab::Tab;
use crate::client::poll_pause;
use crate::model;
use crate::operation::Receipt;

/// How often a call that is blocked asks again, while the rest of its run goes on.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How many different calls are remembered in looking for one that repeats.
const MAX_REMEMBERED: usize = 10_000;

/// What a step or an effect declares, beyond how it is retried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tolls {
    /// The most that one attempt may cost.
    pub cost: Option<Cost>,
    /// The request that it makes of a model, from which a ceiling is worked out if it declares none.
    pub model: Option<model::Request>,
    /// The dependency that it uses.
    pub breaker: Option<Breaker>,
    /// How often it may be made with the same arguments, with no wait between, before its run is held as looping.
    pub max_repeats: Option<u32>,
    /// The qualified name of its function, such as `shop.crm:Crm.get`.
    pub qualified: Option<String>,
    /// The qualified names of the other functions that are defined under its name.
    pub namesakes: Vec<String>,
    /// The JSON Schema of an effect's result, against which one that a person gives is checked.
    pub returns: Option<Value>,
    /// Whether it is one of Onceward's own steps, such as reading the clock. No budget counts those.
    pub is_builtin: bool,
    pub(super) ledger_effect: Option<LedgerEffect>,
    /// Whether `cost` was worked out for a request that sets no limit on its output.
    pub(super) is_a_guess: bool,
    /// Why its dollars cannot be counted, if its model has no price.
    pub(super) unpriced: Option<String>,
    /// Whether the dollars that it declares stand, as the model's reply will report only a part of them.
    pub(super) keeps_dollars: bool,
    /// What is recorded of an attempt to which the model gives no reply.
    pub(super) unanswered: Option<Exchange>,
}

impl Default for Tolls {
    fn default() -> Self {
        let (cost, breaker, qualified, namesakes, returns, is_builtin, ledger_effect) = Default::default();
        let (model, is_a_guess, unpriced, keeps_dollars, unanswered) = Default::default();
        let max_repeats = Some(100);
        Self {
            cost,
            model,
            breaker,
            max_repeats,
            qualified,
            namesakes,
            returns,
            is_builtin,
            ledger_effect,
            is_a_guess,
            unpriced,
            keeps_dollars,
            unanswered,
        }
    }
}

impl Tolls {
    /// Those of one of Onceward's own steps.
    pub fn builtin() -> Self {
        Self { is_builtin: true, ..Self::default() }
    }

    pub(super) fn has_ceiling(&self) -> bool {
        self.cost.is_some() && !self.is_a_guess
    }

    /// The wait of a step in which the provider would act on the world.
    pub(super) fn refusal(&self, name: &str, kind: CallKind) -> Option<Wait> {
        let acts = self.model.as_ref()?.acts.as_ref().filter(|_| kind != CallKind::Effect)?;
        let reason = format!(
            "{name} was not sent: with {acts:.200}, the provider acts on the world, and a step is sent again after a \
             crash or an error. Declare the model's requests as effects, or make this one inside an effect"
        );
        Some(Wait::new(WaitKind::Held, name, Seq(0), json!({"reason": reason})))
    }

    /// Gives a request to a model its ceiling, unless one was declared. `args` are what it sends.
    pub(super) fn work_out_ceiling(&mut self, args: &Value) -> Result<()> {
        let Some(request) = self.model.take() else { return Ok(()) };
        let (ceiling, unpriced) = request.ceiling(args)?;
        let has_dollars = self.cost.is_some_and(|cost| cost.usd != Usd::ZERO || cost == Cost::default());
        self.unpriced = unpriced.filter(|_| !has_dollars);
        self.keeps_dollars = request.makes_images && self.cost.is_some_and(|cost| cost.usd != Usd::ZERO);
        self.is_a_guess = self.cost.is_none() && request.max_output_tokens.is_none();
        self.cost.get_or_insert(ceiling);
        self.unanswered =
            Some(Exchange { model: request.model, provider: request.provider, ..Exchange::default() }.shortened());
        Ok(())
    }
}

/// The attempts of one call.
#[derive(Default)]
pub(super) struct Meter {
    pub(super) tolls: Tolls,
    /// The one that is executing, and when it began.
    executing: Option<(Arc<Attempt>, Instant)>,
    /// What has been reserved for the one that is about to.
    reservation: Option<Seq>,
}

/// A call's name and arguments, and the items of maps that it is in.
pub(super) type Repeat = (String, Digest, Vec<Frame>);

impl Meter {
    pub(super) fn new(tolls: Tolls) -> Self {
        Self { tolls, ..Self::default() }
    }

    pub(super) fn attempt(&self) -> Option<&Arc<Attempt>> {
        self.executing.as_ref().map(|(attempt, _)| attempt)
    }
}

impl Slot {
    fn is_counted(&self) -> bool {
        matches!(self.call.key.kind, CallKind::Step | CallKind::Effect) && !self.meter.tolls.is_builtin
    }

    /// What goes with a report of `fact`. One that ends an attempt takes its bill along.
    pub(super) fn details(&mut self, fact: &Fact, is_metered: bool) -> Option<Box<ReportDetails>> {
        let (is_metered, meter) = (is_metered && self.is_counted(), &mut self.meter);
        let Tolls { cost, breaker, ledger_effect, is_a_guess, unpriced, unanswered, .. } = &meter.tolls;
        let details = match fact {
            Fact::Stepping | Fact::Begin { .. } | Fact::Again { .. } => {
                let (breaker, ledger_effect, unpriced) = (breaker.clone(), ledger_effect.clone(), unpriced.clone());
                let details = ReportDetails {
                    cost: *cost,
                    is_a_guess: *is_a_guess,
                    unpriced,
                    breaker,
                    ledger_effect,
                    ..ReportDetails::default()
                };
                return (is_metered || details != ReportDetails::default()).then(|| Box::new(details));
            }
            Fact::Stepped { .. } | Fact::Attempted { .. } | Fact::Billed => {
                let Some((attempt, began)) = meter.executing.take() else {
                    let bill =
                        Bill { reservation: Some(meter.reservation.take()?), usage: Usage::NOTHING, ..Bill::default() };
                    return Some(Box::new(ReportDetails { bill: Some(bill), ..ReportDetails::default() }));
                };
                let (bill, mut exchanges) = attempt.tab.lock().close(began.elapsed().into());
                exchanges.extend(unanswered.clone().filter(|_| exchanges.is_empty()));
                // An exchange is known to be a call's by the outcome that follows it.
                exchanges.retain(|_| *fact != Fact::Billed);
                let is_owed = is_metered || bill.reservation.is_some() || bill.usage != Usage::default();
                let breaker = breaker.clone().filter(|_| *fact != Fact::Billed);
                ReportDetails { bill: is_owed.then_some(bill), exchanges, breaker, ..ReportDetails::default() }
            }
            _ => return None,
        };
        (details != ReportDetails::default()).then(|| Box::new(details))
    }
}

impl State {
    /// Notes that an attempt may execute. If its call has been closed meanwhile, its reservation is given back.
    pub(super) fn begin(&mut self, id: SlotId, call: run::Call, reservation: Option<Seq>) {
        let Some(slot) = self.slots.get_mut(&id) else {
            let bill = Bill { reservation, usage: Usage::NOTHING, ..Bill::default() };
            let details = Some(Box::new(ReportDetails { bill: Some(bill), ..ReportDetails::default() }));
            if reservation.is_some() {
                drop(self.post(id, Report { call, fact: Fact::Billed, details }));
                self.overflows = true;
            }
            return;
        };
        slot.meter.reservation = reservation;
        let place = slot.place.clone();
        self.leave_line(id);
        self.set(id, Activity::Busy);
        self.occupy(&place, true);
    }
}

impl Call {
    /// Readies a request to a model that is not on record, or holds the run if it cannot safely be made.
    pub(super) async fn check_request(&self) -> Result<()> {
        let unmade = |slot: &mut Slot| {
            let is_unmade = slot.meter.tolls.model.is_some() && slot.outcome_at().is_none();
            is_unmade.then(|| (slot.meter.tolls.clone(), slot.call.clone()))
        };
        let Some((mut tolls, call)) = self.slot(unmade)? else { return Ok(()) };
        if let Some(wait) = tolls.refusal(&call.key.site.name, call.key.kind) {
            return Err(self.wait_for_ever(Blocked::Wait(Box::new(wait))).await);
        }
        tolls.work_out_ceiling(&call.args).map_err(|error| self.shared.give_up(error))?;
        self.slot(|slot| slot.meter.tolls = tolls)
    }

    /// Notes that the function is about to be called.
    pub(super) fn note_executing(&self) -> Result<()> {
        self.slot(|slot| {
            let tab = Tab::new(slot.meter.tolls.cost, slot.meter.reservation.take());
            slot.meter.executing = Some((Arc::new(Attempt::new(&slot.call, tab)), Instant::now()));
        })?;
        self.supersede();
        Ok(())
    }

    /// Waits until a step may execute. It returns sooner if it has something to tell the user about the delay.
    pub(super) async fn pass_tolls(&self) -> Result<Option<String>> {
        let is_metered = self.shared.state.lock().is_metered;
        let must_ask = self.slot(|slot| slot.details(&Fact::Stepping, is_metered).is_some())?;
        for round in 1.. {
            self.may_begin().await?;
            match if must_ask { self.report(Fact::Stepping).await? } else { break } {
                Receipt::Begun { .. } => break,
                Receipt::Blocked(None) => {
                    if let Some(notice) = self.wait_in_line(round).await? {
                        return Ok(Some(notice));
                    }
                }
                Receipt::Blocked(wait) => self.stand_by(wait, round).await?,
                _ => self.nap(poll_pause(round)).await?,
            }
        }
        Ok(None)
    }

    /// Waits before asking again: as a call that can be parked for `wait`, or else as one that will soon go on.
    pub(super) async fn stand_by(&self, wait: Option<Wait>, round: u32) -> Result<()> {
        self.shared.state.lock().leave_line(self.id);
        let pause = if wait.is_some() { CHECK_EVERY } else { poll_pause(round) };
        self.set(wait.map_or(Activity::Busy, |wait| Activity::Waiting(Blocked::Wait(Box::new(wait)))));
        self.nap(pause).await
    }

    /// Holds the run, for as long as it is driven here, if a new call is one too many of its kind.
    pub(super) async fn check_repeats(&self) -> Result<()> {
        let looping = {
            let state = &mut *self.shared.state.lock();
            let is_new = |slot: &&Slot| slot.record.is_none() && slot.is_counted();
            let Some(slot) = state.slots.get(&self.id).filter(is_new) else { return Ok(()) };
            let Some(most) = slot.meter.tolls.max_repeats else { return Ok(()) };
            if state.repeats.len() >= MAX_REMEMBERED {
                state.repeats.retain(|_, count| *count > 2);
                state.repeats.values_mut().for_each(|count| *count /= 2);
            }
            let (name, items) =
                (&slot.call.key.site.name, self.place.frames.iter().filter(|it| state.batches.contains_key(&it.of)));
            let count =
                state.repeats.entry((name.clone(), slot.call.key.digest, items.copied().collect())).or_default();
            *count += 1;
            let reason = || format!("it is looping: {name} has been called {most} times with the same arguments");
            (*count > most).then(|| Wait::new(WaitKind::Held, name, state.seen, json!({"reason": reason()})))
        };
        match looping {
            Some(wait) => Err(self.wait_for_ever(Blocked::Wait(Box::new(wait))).await),
            None => Ok(()),
        }
    }
}
