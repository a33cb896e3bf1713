//! What an attempt asks before it executes, and tells afterwards, for the sake of budgets and breakers. A call that has
//! neither over it does none of this, and pays nothing for it.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::breaker::Breaker;
use onceward_core::run::{self, Bill, CallKind, Deed, Fact, Frame, Report, Rider};
use onceward_core::{Cost, Digest, Result, Seq, Timestamp, Usage, Usd, Value, Wait, WaitKind, nonce};
use serde_json::json;
use tokio::time::Instant;

use super::Shared;
use super::call::Call;
use super::state::{Activity, Blocked, Slot, SlotId, State};
use crate::client::poll_pause;
use crate::operation::{NonceView, Receipt, UseNonce};

/// How often a call that is blocked asks again, while the rest of its run goes on.
const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How many different calls are remembered in looking for one that repeats.
const MAX_REMEMBERED: usize = 10_000;

/// What an attempt that never executed has used.
const NOTHING: Usage = Usage::new(Some(Usd::ZERO), Some(0));

/// What a step or an effect declares, beyond how it is retried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tolls {
    /// The most that one attempt may cost.
    pub cost: Option<Cost>,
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
    pub(super) deed: Option<Deed>,
}

impl Default for Tolls {
    fn default() -> Self {
        let (cost, breaker, qualified, namesakes, returns, is_builtin, deed) = Default::default();
        Self { cost, breaker, max_repeats: Some(100), qualified, namesakes, returns, is_builtin, deed }
    }
}

impl Tolls {
    /// Those of one of Onceward's own steps.
    pub fn builtin() -> Self {
        Self { is_builtin: true, ..Self::default() }
    }
}

/// The attempts of one call.
#[derive(Default)]
pub(super) struct Meter {
    pub(super) tolls: Tolls,
    /// How many have executed.
    attempts: u32,
    /// When the one that is executing began.
    executing: Option<Instant>,
    pub(super) reservation: Option<Seq>,
    usage: Usage,
}

/// A call's name and arguments, and the items of maps that it is in.
pub(super) type Repeat = (String, Digest, Vec<Frame>);

/// One attempt, as its function has it. Once the attempt has ended, whatever it is told is ignored.
#[derive(Clone)]
pub struct Execution {
    pub(super) shared: Arc<Shared>,
    pub(super) slot: SlotId,
    attempt: u32,
}

impl Meter {
    pub(super) fn new(tolls: Tolls) -> Self {
        Self { tolls, ..Self::default() }
    }
}

impl Slot {
    fn is_counted(&self) -> bool {
        matches!(self.call.key.kind, CallKind::Step | CallKind::Effect) && !self.meter.tolls.is_builtin
    }

    /// What goes with a report of `fact`. One that ends an attempt takes its bill along.
    pub(super) fn rider(&mut self, fact: &Fact, is_metered: bool) -> Option<Box<Rider>> {
        let (is_metered, meter) = (is_metered && self.is_counted(), &mut self.meter);
        let Tolls { cost, breaker, deed, .. } = &meter.tolls;
        let rider = match fact {
            Fact::Stepping | Fact::Begin { .. } | Fact::Again { .. } => {
                let rider = Rider { cost: *cost, breaker: breaker.clone(), deed: deed.clone(), bill: None };
                return (is_metered || rider != Rider::default()).then(|| Box::new(rider));
            }
            Fact::Stepped { .. } | Fact::Attempted { .. } | Fact::Billed => {
                let (began, reservation) = (meter.executing.take(), meter.reservation.take());

                let usage = if began.is_some() { std::mem::take(&mut meter.usage) } else { NOTHING };
                let is_owed = reservation.is_some() || (began.is_some() && (is_metered || usage != Usage::default()));
                let took = began.map(|began| began.elapsed().into()).unwrap_or_default();
                let bill = is_owed.then_some(Bill { reservation, usage, took });
                Rider {
                    bill,
                    breaker: breaker.clone().filter(|_| began.is_some() && *fact != Fact::Billed),
                    ..Rider::default()
                }
            }
            _ => return None,
        };
        (rider != Rider::default()).then(|| Box::new(rider))
    }
}

impl State {
    /// Notes that an attempt may execute. If its call has been closed meanwhile, its reservation is given back.
    pub(super) fn begin(&mut self, id: SlotId, call: run::Call, reservation: Option<Seq>) {
        let Some(slot) = self.slots.get_mut(&id) else {
            let bill = Bill { reservation, usage: NOTHING, ..Bill::default() };
            let rider = Some(Box::new(Rider { bill: Some(bill), ..Rider::default() }));
            if reservation.is_some() {
                drop(self.post(id, Report { call, fact: Fact::Billed, rider }));
                self.overflows = true;
            }
            return;
        };
        slot.meter.reservation = reservation;
        let place = slot.place.clone();
        self.set(id, Activity::Busy);
        self.occupy(&place, true);
    }

    /// The slot of an attempt, if that is still executing.
    pub(super) fn executing(&mut self, execution: &Execution) -> Option<&mut Slot> {
        let is_it = |slot: &&mut Slot| slot.meter.executing.is_some() && slot.meter.attempts == execution.attempt;
        self.slots.get_mut(&execution.slot).filter(is_it)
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

    /// Adds to what the attempt has used.
    pub fn spend(&self, usage: Usage) {
        if let Some(slot) = self.shared.state.lock().executing(self) {
            slot.meter.usage = slot.meter.usage + usage;
        }
    }
}

impl Call {
    /// The attempt that is executing.
    pub fn execution(&self) -> Execution {
        let attempt = self.slot(|slot| slot.meter.attempts).unwrap_or_default();
        Execution { shared: Arc::clone(&self.shared), slot: self.id, attempt }
    }

    /// Notes that the function is about to be called.
    pub(super) fn note_executing(&self) -> Result<()> {
        self.slot(|slot| {
            (slot.meter.attempts, slot.meter.executing) = (slot.meter.attempts + 1, Some(Instant::now()))
        })?;
        self.supersede();
        Ok(())
    }

    /// Waits until a step may execute.
    pub(super) async fn pass_tolls(&self) -> Result<()> {
        let is_metered = self.shared.state.lock().is_metered;
        let must_ask = self.slot(|slot| slot.rider(&Fact::Stepping, is_metered).is_some())?;
        for round in 1.. {
            self.may_begin().await?;
            if !must_ask || self.ask(Fact::Stepping, round).await? {
                break;
            }
        }
        Ok(())
    }

    /// Asks to begin an attempt, and returns whether one has begun. If that is blocked, first waits a while.
    async fn ask(&self, fact: Fact, round: u32) -> Result<bool> {
        match self.report(fact).await? {
            Receipt::Begun { .. } => Ok(true),
            Receipt::Blocked(wait) => self.stand_by(wait, round).await.map(|()| false),
            _ => self.nap(poll_pause(round)).await.map(|()| false),
        }
    }

    /// Waits before asking again: as a call that can be parked for `wait`, or else as one that will soon go on.
    pub(super) async fn stand_by(&self, wait: Option<Wait>, round: u32) -> Result<()> {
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
