//! What the function of a step or an effect can ask and tell while it executes.
//!
//! A step that is called inside another call is a plain function, and is not recorded. But its cost still counts: it is
//! put on the outer attempt's [tab](super::tab), and reserved first if the outer attempt's own ceiling does not cover it.

use std::sync::Arc;

use onceward_core::exchange::Exchange;
use onceward_core::run::{self, CallKind, Fact, Report, ReportDetails};
use onceward_core::{Cost, Error, Result, Seq, Timestamp, Usage, Usd, Value, Wait, nonce};
use parking_lot::Mutex;

use super::meter::{CHECK_EVERY, Tolls};
use super::state::{Activity, Blocked, Slot, SlotId, State};
use super::tab::Tab;
use super::{Call, Shared};
use crate::model::{Answer, Reading};
use crate::operation::{NonceView, Receipt, UseNonce};

/// One attempt, as its function has it. Once the attempt has ended, only what it spends is still heard.
#[derive(Clone)]
pub struct Execution {
    pub(super) shared: Arc<Shared>,
    slot: SlotId,
    attempt: Arc<Attempt>,
    /// Set if this is a call inside the attempt.
    inner: Option<Arc<Inner>>,
    /// See [`Tolls::keeps_dollars`].
    keeps_dollars: bool,
}

pub(super) struct Attempt {
    /// The call, without its arguments.
    call: run::Call,
    /// It is locked after the driver's state, or alone.
    pub(super) tab: Mutex<Tab>,
    /// Calls inside the attempt take turns to reserve.
    reserving: tokio::sync::Mutex<()>,
}

struct Inner {
    /// What is left of its ceiling: the things of which it has not said what it used.
    presumed: Mutex<Cost>,
    /// How many calls it is inside, counting itself and not the attempt.
    depth: usize,
    /// The attempt that it is inside, until it has left.
    within: Mutex<Option<Arc<Attempt>>>,
}

impl Inner {
    fn leave(&self) {
        if let Some(attempt) = self.within.lock().take() {
            attempt.tab.lock().inside -= 1;
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Marks an attempt while a call inside it waits for the budget.
struct Stall<'a>(&'a Execution);

impl<'a> Stall<'a> {
    fn new(execution: &'a Execution, depth: usize) -> Self {
        execution.attempt.tab.lock().stalled_at = Some(depth);
        Self(execution)
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let Execution { shared, slot, attempt, .. } = self.0;
        let mut state = shared.state.lock();
        attempt.tab.lock().stalled_at = None;
        if state.executing(self.0).is_some_and(|slot| matches!(slot.activity, Activity::Waiting(_))) {
            state.set(*slot, Activity::Busy);
        }
    }
}

/// What comes of asking to reserve for a call inside an attempt.
enum Reservation {
    Made,
    /// Other runs are executing, and may leave enough.
    Delayed,
    Refused(Wait),
}

impl Attempt {
    pub(super) fn new(call: &run::Call, tab: Tab) -> Self {
        let call =
            run::Call { key: call.key.clone(), ordered: call.ordered, overlapped: false, args: Value::default() };
        Self { call, tab: tab.into(), reserving: Default::default() }
    }
}

impl State {
    /// The slot of an attempt, if that is still executing.
    pub(super) fn executing(&mut self, execution: &Execution) -> Option<&mut Slot> {
        let is_it = |slot: &&mut Slot| slot.meter.attempt().is_some_and(|it| Arc::ptr_eq(it, &execution.attempt));
        self.slots.get_mut(&execution.slot).filter(is_it)
    }

    /// Whether anything is executing that may yet cost less than it has reserved.
    fn may_free_some_budget(&self) -> bool {
        self.slots.values().filter_map(|slot| slot.meter.attempt()).any(|attempt| {
            let tab = attempt.tab.lock();
            tab.stalled_at.is_none_or(|depth| tab.inside > depth)
        })
    }
}

impl Call {
    /// The attempt that is executing.
    pub fn execution(&self) -> Result<Execution> {
        let attempt = self.slot(|slot| slot.meter.attempt().cloned())?.ok_or(Error::Stopped)?;
        let keeps_dollars = self.slot(|slot| slot.meter.tolls.keeps_dollars)?;
        Ok(Execution { shared: Arc::clone(&self.shared), slot: self.id, attempt, inner: None, keeps_dollars })
    }
}

impl Execution {
    /// Acts on the nonces of `account` for the effect with the key `intent`. See [`UseNonce`].
    pub async fn nonce(&self, account: &str, intent: &str, act: nonce::Act, ahead: Option<u64>) -> Result<NonceView> {
        let (Shared { client, run, epoch, .. }, account, intent) =
            (&*self.shared, account.to_owned(), intent.to_owned());
        client.persist(UseNonce { run: run.clone(), epoch: *epoch, account, intent, act, ahead }).await
    }

    /// Whether this process wants to be done with the run, so that an attempt which could go on for long should not.
    pub fn is_stopping(&self) -> bool {
        let state = self.shared.state.lock();
        state.halted.is_some() || state.is_leaving()
    }

    /// Whether this is an attempt at an effect, after an earlier one that may have happened.
    pub fn follows_a_doubt(&self) -> bool {
        let state = self.shared.state.lock();
        let effect = state.slots.get(&self.slot).and_then(|slot| slot.record.as_ref()?.effect());
        effect.is_some_and(|effect| effect.stage == run::Stage::InFlight { doubted: true })
    }

    /// Whether its effect began longer ago than the `max_age` of a turn that it is in.
    pub fn is_overdue(&self) -> bool {
        let (state, now) = (self.shared.state.lock(), self.now());
        let Some(Slot { record: Some(record), place, .. }) = state.slots.get(&self.slot) else { return false };
        place.max_ages.iter().any(|limit| record.effect().is_some_and(|it| it.begun.until(now) > limit.ms))
    }

    /// The time by the run's clock.
    pub fn now(&self) -> Timestamp {
        self.shared.client.now()
    }

    /// Adds to what the attempt has used. If it has timed out or been given up meanwhile, this is charged by itself.
    pub fn spend(&self, usage: Usage) {
        let replaced = self.inner.as_ref().map(|inner| {
            let presumed = &mut *inner.presumed.lock();
            let left =
                Cost::new(usage.usd.map_or(presumed.usd, |_| Usd::ZERO), usage.tokens.map_or(presumed.tokens, |_| 0));
            std::mem::replace(presumed, left) - left
        });
        let late = {
            let mut tab = self.attempt.tab.lock();
            tab.spend(usage, replaced.unwrap_or_default());
            tab.late_bill()
        };
        if let Some(bill) = late {
            self.shared.send_bill(
                self.slot,
                self.report(Fact::Billed, ReportDetails { bill: Some(bill), ..ReportDetails::default() }),
            );
        }
    }

    /// Charges a model's reply, has it recorded with the attempt's outcome, and says how it ended.
    ///
    /// What was said is kept only if `is_stored`, and never from inside another call, whose arguments may be secret.
    pub fn answered(&self, answer: &Answer, is_stored: bool) -> Reading {
        let (reading, exchange, usage) = answer.read();
        let usage = usage.map(|usage| Usage::new(usage.usd.filter(|_| !self.keeps_dollars), usage.tokens));
        usage.into_iter().for_each(|usage| self.spend(usage));
        let exchange = if is_stored && self.inner.is_none() { exchange } else { exchange.without_messages() };
        self.attempt.tab.lock().note(exchange.shortened());
        Reading { usage, ..reading }
    }

    /// Records that the attempt has asked `model` by itself, with no adapter, and how many tokens that took.
    pub fn note_model(&self, model: &str, provider: Option<&str>, input_tokens: u64, output_tokens: u64) {
        let (model, provider) = (Some(model.to_owned()), provider.map(str::to_owned));
        let (input_tokens, output_tokens) = (Some(input_tokens), Some(output_tokens));
        let exchange = Exchange { model, provider, input_tokens, output_tokens, ..Exchange::default() };
        self.attempt.tab.lock().note(exchange.shortened());
    }

    /// Begins a call inside the attempt, once its ceiling has been reserved. It ends when it is dropped or [left](Self::leave).
    ///
    /// If the budget is short, a step's run parks, and the step starts again after a top-up. An effect cannot start
    /// again, so its function gets an error.
    pub async fn enter(&self, name: &str, tolls: Tolls, args: &Value) -> Result<Self> {
        let entered = self.enter_when_reserved(name, tolls, args).await;
        self.attempt.tab.lock().is_cut_short |= matches!(entered, Err(Error::Stopped));
        entered
    }

    async fn enter_when_reserved(&self, name: &str, mut tolls: Tolls, args: &Value) -> Result<Self> {
        let (kind, depth) = (self.attempt.call.key.kind, self.inner.as_ref().map_or(0, |it| it.depth));
        let refusal = tolls.refusal(name, kind);
        tolls.work_out_ceiling(args)?;
        let ceiling = tolls.cost.map(|it| Cost::new(it.usd, it.tokens)).unwrap_or_default();
        let _turn = self.attempt.reserving.lock().await;
        let mut stall = None;
        loop {
            let wait = match &refusal {
                Some(refusal) => Some(refusal.clone()),
                None => match self.reserve(ceiling, &tolls).await? {
                    Reservation::Made => break,
                    Reservation::Delayed => None,
                    Reservation::Refused(wait) => Some(wait),
                },
            };
            stall.get_or_insert_with(|| Stall::new(self, depth));
            self.stand_by(wait).await?;
        }
        drop(stall);
        let mut tab = self.attempt.tab.lock();
        tab.presume(ceiling);
        tab.inside += 1;
        let inner =
            Inner { presumed: ceiling.into(), depth: depth + 1, within: Some(Arc::clone(&self.attempt)).into() };
        Ok(Self { inner: Some(Arc::new(inner)), keeps_dollars: tolls.keeps_dollars, ..self.clone() })
    }

    /// Ends a call that was [entered](Self::enter).
    pub fn leave(&self) {
        self.inner.iter().for_each(|inner| inner.leave());
    }

    /// Reserves what the attempt lacks for a call with this `ceiling`.
    async fn reserve(&self, ceiling: Cost, tolls: &Tolls) -> Result<Reservation> {
        let (more, receipt) = {
            let mut state = self.shared.state.lock();
            let is_stalled = !state.may_free_some_budget();
            let tab = self.attempt.tab.lock();
            if tab.has_ended() || state.halted.is_some() {
                return Err(Error::Stopped);
            }
            let more = tab.shortfall(ceiling);
            if !state.is_metered || (more == Cost::default() && tolls.unpriced.is_none()) {
                return Ok(Reservation::Made);
            }
            let details = ReportDetails {
                cost: Some(more),
                unpriced: tolls.unpriced.clone(),
                is_stalled,
                ..ReportDetails::default()
            };
            (more, state.post(self.slot, self.report(Fact::Reserving, details)))
        };
        self.shared.flush();
        // In a task of its own, a reservation that is made after the caller has gone is still given back.
        let this = self.clone();
        let heard = self.shared.tasks.spawn(async move {
            match receipt.await {
                Ok(Receipt::Blocked(wait)) => Ok(wait.map_or(Reservation::Delayed, Reservation::Refused)),
                Ok(Receipt::Begun { reservation: Some(seq), .. }) => this.keep(seq, more).map(|()| Reservation::Made),
                _ => Err(Error::Stopped),
            }
        });
        heard.await.map_err(|_| Error::Stopped)?
    }

    /// Puts a reservation on the tab, or gives it back if the attempt has ended meanwhile.
    fn keep(&self, reservation: Seq, more: Cost) -> Result<()> {
        let mut tab = self.attempt.tab.lock();
        if !tab.has_ended() {
            tab.add_reservation(reservation, more);
            return Ok(());
        }
        drop(tab);
        let bill =
            run::Bill { reservation: Some(reservation), usage: Usage::NOTHING, is_late: true, ..Default::default() };
        self.shared.send_bill(
            self.slot,
            self.report(Fact::Billed, ReportDetails { bill: Some(bill), ..ReportDetails::default() }),
        );
        Err(Error::Stopped)
    }

    /// Waits a while before a call inside the attempt asks again. With a `wait`, the run may park meanwhile.
    async fn stand_by(&self, wait: Option<Wait>) -> Result<()> {
        {
            let mut state = self.shared.state.lock();
            if state.halted.is_some() || state.executing(self).is_none() {
                return Err(Error::Stopped);
            }
            match (self.attempt.call.key.kind, wait.filter(|_| !state.may_free_some_budget())) {
                (CallKind::Effect, None) => {}
                (CallKind::Effect, Some(wait)) => return Err(Error::Invalid(wait.reason().to_owned())),
                (_, None) => state.set(self.slot, Activity::Busy),
                (_, Some(wait)) => state.set(self.slot, Activity::Waiting(Blocked::Wait(Box::new(wait)))),
            }
        }
        let halted = self.shared.until(|state| state.halted.as_ref().map(drop));
        tokio::time::timeout(CHECK_EVERY, halted).await.map_or(Ok(()), |()| Err(Error::Stopped))
    }

    fn report(&self, fact: Fact, details: ReportDetails) -> Report {
        Report { call: self.attempt.call.clone(), fact, details: Some(Box::new(details)) }
    }
}
