//! One call, from the moment that the agent makes it until the agent has its outcome.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{self, Attempt, CallKey, CallKind, Fact, Frame, Match, Progress, Report, Site, Tries};
use onceward_core::{Error, Outcome, Result, Timestamp};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::meter::Meter;
use super::spec::{Action, CallSpec, Delivery, Policy};
use super::state::{Activity, Admission, Blocked, Slot, SlotId, State, outlived};
use super::{Place, Realism, Shared, WaitPolicy, divergence};
use crate::operation::Receipt;

/// An open call. It keeps its place in the order of delivery until it is closed or dropped.
pub struct Call {
    pub(super) shared: Arc<Shared>,
    pub(super) id: SlotId,
    pub(super) policy: Policy,
    pub(super) place: Place,
    /// See [`raising`](Self::raising).
    pub(super) marker: Mutex<Option<Box<Call>>>,
    bell: Arc<Notify>,
}

impl Call {
    pub(super) fn open(shared: &Arc<Shared>, place: &Place, spec: CallSpec) -> Result<Self> {
        let CallSpec { name, args, ordered, pairing, policy, tolls } = spec;
        let (ordered, limits) =
            (ordered && place.undoes.is_none() && place.strand.is_none(), &shared.client.options().limits);
        limits.check_name("call's name", &name)?;
        place.scope.iter().chain(&place.strand).try_for_each(|scope| limits.check_name("scope's name", scope))?;
        tolls.breaker.iter().try_for_each(|breaker| limits.check_name("breaker's name", &breaker.name))?;
        let kind = match policy {
            Policy::Step(_) => CallKind::Step,
            Policy::Effect { .. } => CallKind::Effect,
            Policy::Wait(WaitPolicy { kind, .. }) => kind,
            Policy::First => CallKind::First,
            Policy::Map => CallKind::Map,
            Policy::Loop => CallKind::Loop,
        };
        let site = Site {
            name,
            frame: place.frames.last().copied(),
            scope: place.scope.clone(),
            undoes: place.undoes.clone(),
            strand: place.strand.clone(),
        };
        // Arguments are only compared, unless a loop starts from them, an undo is given them, or they name a child.
        let is_undoable = matches!(&policy, Policy::Effect { policy, .. } if policy.terms.undoable);
        let args = if is_undoable || matches!(kind, CallKind::Loop | CallKind::Child) { args } else { args.masked()? };
        let key = CallKey { qualified: tolls.qualified.clone(), ..CallKey::first(kind, site, &args)? };

        let mut state = shared.state.lock();
        if state.halted.is_some() {
            return Err(Error::Stopped);
        }
        if !place.frames.iter().all(|frame| state.frames.contains(frame)) {
            return Err(outlived(&key.site.name));
        }
        let (mut key, position) = state.replay.open(key, &tolls.namesakes);
        let (admission, record) = match state.replay.claim(&key, position, pairing) {
            Match::Recorded(mut record) => {
                // Reports name a call as its record does.
                if record.keys().all(|recorded| *recorded != key) {
                    key = record.keys().find(|it| it.digest == key.digest).unwrap_or(&record.key).clone();
                }
                (state.admission_of(&mut record), Some(*record))
            }
            Match::Kept(record) => (Admission::Kept(record.seq), Some(*record)),
            Match::Contested(recorded) => (Admission::Contested(recorded), None),
            Match::Unmatched => (Admission::Unmatched, None),
        };
        if admission != Admission::Unmatched
            && (state.held > 0 || !state.batches.is_empty())
            && state.replay.cleared_by(&key)
        {
            state.ring(|slot| slot.activity == Activity::Held || slot.call.key.kind == CallKind::Map);
        }
        if let Some((rehearsal, record)) = state.rehearsal.as_mut().zip(record.as_ref()).filter(|_| !ordered)
            && let Err(difference) = rehearsal.check_order(record)
        {
            state.halt(difference);
        }
        let (id, bell) = (state.next_slot, Arc::<Notify>::default());
        state.next_slot += 1;
        let slot = Slot {
            call: run::Call { key, ordered, overlapped: false, args },
            loosely: None,
            place: place.clone(),
            record: None,
            meter: Meter::new(tolls),
            news: 0,
            admission,
            activity: Activity::Busy,
            cancelled: false,
            has_lingered: false,
            unheard: false,
            tries: Tries::default(),
            excuse: None,
            realism: Realism::default(),
            opened: Instant::now(),
            called: Timestamp::default(),
            bell: Arc::clone(&bell),
        };
        state.slots.insert(id, slot);
        if let Some(record) = record {
            state.learn(id, record);
        }
        state.stir();
        Ok(Self { shared: Arc::clone(shared), id, policy, place: place.clone(), marker: Mutex::default(), bell })
    }

    /// Whether a retry had stopped expecting this call. The order does not wait for its like, so an SDK lets the
    /// agent's other tasks make their calls before it starts this one.
    pub fn was_excused(&self) -> bool {
        self.slot(|slot| matches!(slot.admission, Admission::Excused { .. })).unwrap_or_default()
    }

    /// Waits until the call is known to be a recorded one or a new one, and tells whether its outcome is on record. An
    /// SDK asks this before it refuses a call, so as to spare one that is only being replayed.
    pub async fn has_outcome(&self) -> Result<bool> {
        self.admit().await?;
        self.slot(|slot| slot.outcome_at().is_some())
    }

    /// The first thing to do about a step or an effect.
    pub async fn start(&self) -> Result<Action> {
        self.admit().await?;
        self.stay_on_record(|slot| slot.outcome_at().is_some()).await?;
        self.check_repeats().await?;
        self.check_request().await?;
        self.advance().await
    }

    /// Records how an execution ended, and says what to do next.
    pub async fn attempted(&self, attempt: Attempt) -> Result<Action> {
        let is_cut_short = |slot: &mut Slot| slot.meter.attempt().is_some_and(|it| it.tab.lock().is_cut_short);
        if matches!(self.policy, Policy::Step(_)) && self.slot(is_cut_short)? {
            return Err(Error::Stopped);
        }
        let attempt = attempt.without_passwords();
        if let Attempt::Retry(failure, _) = &attempt {
            self.slot(|slot| slot.excuse = Some(failure.message.clone()).filter(|it| !it.is_empty()))?;
        }
        let now = self.shared.client.now();
        let fact = match self.policy {
            Policy::Step(policy) => Fact::Stepped { attempt, took: self.slot(|slot| slot.called.until(now))?, policy },
            _ => Fact::Attempted { begun: self.latest_attempt()?, attempt },
        };
        // An outcome is recorded even if its files cannot be.
        let snapshot = self.shared.snapshot().await;
        self.report(fact).await?;
        snapshot.map_err(|error| self.shared.give_up(error))?;
        self.advance().await
    }

    /// Notes that the agent no longer waits for the outcome. An effect that has begun must still be driven to its end.
    pub fn cancel(&self) {
        let mut state = self.shared.state.lock();
        let over = |state: &State, slot: &Slot| state.halted.is_some() || state.too_late(&slot.place, "").is_some();
        let Some(slot) = state.slots.get(&self.id).filter(|slot| !slot.cancelled) else { return };
        let fact = Fact::Cancelled { waited: slot.opened.elapsed().into() };
        let on_record = slot.record.as_ref().map(|record| (record.seq, record.cancelled.is_some()));
        let is_news =
            slot.admission == Admission::Admitted && !over(&state, slot) && !matches!(on_record, Some((_, true)));
        let report = is_news.then(|| report_of(&mut state, self.id, fact)).flatten();
        state.slots.entry(self.id).and_modify(|slot| slot.cancelled = true);
        state.leave_order(self.id);
        if let (Policy::Map | Policy::First | Policy::Loop, Some((seq, _))) = (&self.policy, on_record) {
            state.replay.excuse_inside(seq);
            state.ring(|slot| slot.activity == Activity::Held);
        }
        self.bell.notify_waiters();
        if let Some(report) = report {
            drop(state.post(self.id, report));
            self.shared.flush();
        }
    }

    /// Parks the run as diverged, because today's code cannot use the recorded outcome. Returns once the driver halts.
    pub async fn diverge(&self, why: &str) -> Error {
        let Ok(wait) = self.slot(|slot| divergence::unusable(slot, why)) else { return Error::Stopped };
        self.shared.state.lock().leave_order(self.id);
        self.wait_for_ever(Blocked::Wait(Box::new(wait))).await
    }

    /// Ends the call, and lets the next outcome be delivered.
    pub fn close(&self) {
        self.marker.lock().take();
        let mut state = self.shared.state.lock();
        // An attempt that is given up half way has still cost something.
        let is_metered = state.is_metered;
        let details = state.slots.get_mut(&self.id).and_then(|slot| slot.details(&Fact::Billed, is_metered));
        let report = details.and_then(|details| {
            Some(Report { details: Some(details), ..report_of(&mut state, self.id, Fact::Billed)? })
        });
        report.into_iter().for_each(|report| self.shared.post_bill(&mut state, self.id, report));
        state.close(self.id);
    }

    /// In a replay check, stops a call here for good unless the record can take it further.
    pub(super) async fn stay_on_record(&self, covered: impl FnOnce(&Slot) -> bool) -> Result<()> {
        {
            let state = &mut *self.shared.state.lock();
            let Some((rehearsal, slot)) =
                state.rehearsal.as_mut().zip(state.slots.get(&self.id)).filter(|(_, slot)| !covered(slot))
            else {
                return Ok(());
            };
            if slot.record.is_none() {
                rehearsal.beyond.get_or_insert_with(|| slot.call.key.clone());
            }
        }
        Err(self.wait_for_ever(Blocked::OnRecord).await)
    }

    /// The next thing to do about the call.
    pub async fn advance(&self) -> Result<Action> {
        match &self.policy {
            Policy::Effect { policy, .. } => return self.advance_effect(policy).await,
            Policy::Wait(policy) => return self.advance_wait(policy).await,
            _ => {}
        }
        let progress = |slot: &mut Slot| match slot.record.as_ref().map(|record| (&record.ended, &record.progress)) {
            Some((Some(_), _)) => None,
            Some((None, Progress::Retrying { retry_at, .. })) => Some(*retry_at),
            _ => Some(Timestamp::default()),
        };
        let Some(due) = self.slot(progress)? else { return self.deliver().await.map(Action::Deliver) };
        self.sleep_until(due).await?;
        if let Some(notice) = self.pass_tolls().await? {
            return Ok(Action::Warn(notice));
        }
        self.note_called()?;
        self.note_executing()?;
        Ok(Action::Execute(None))
    }

    /// Waits until the call is known to be a recorded one or a new one, and the agent still wants it.
    pub(super) async fn admit(&self) -> Result<()> {
        self.adopt().await?;
        let mut was_held = false;
        let admission = self.until(|state, id| {
            let slot = state.slots.get(&id).filter(|_| !state.parking)?;
            if slot.admission == Admission::Unmatched {
                let refusal = state.too_late(&slot.place, &slot.call.key.site.name);
                if let Some(error) = refusal.or(slot.cancelled.then_some(Error::Stopped)) {
                    return Some(Err(error));
                }
                if state.replay.obstacle(&slot.call.key).is_some() {
                    was_held = true;
                    state.set(id, Activity::Held);
                    return None;
                }
            }
            Some(Ok(std::mem::replace(&mut state.slots.get_mut(&id)?.admission, Admission::Admitted)))
        });
        match admission.await?? {
            Admission::Kept(recorded) => drop(self.report(Fact::Kept { recorded }).await?),
            Admission::Excused { late } => drop(self.report(Fact::Reclaimed { late }).await?),
            Admission::Contested(recorded) => {
                let wait = self.slot(|slot| divergence::contested(recorded, &slot.call))?;
                return Err(self.wait_for_ever(Blocked::Wait(Box::new(wait))).await);
            }
            Admission::Unmatched | Admission::Admitted => {}
        }
        if was_held {
            self.rejoin().await?;
        }
        match self.slot(|slot| std::mem::replace(&mut slot.has_lingered, true))? {
            true => Ok(()),
            false => self.linger().await,
        }
    }

    /// A call that was cancelled on record stays pending, as it did then. If it is not cancelled again in the time that
    /// it took before, and a grace, the code has changed its mind and the call goes on.
    async fn linger(&self) -> Result<()> {
        let Some((_, waited)) = self.slot(|slot| slot.record.as_ref()?.cancelled.filter(|_| slot.call.ordered))? else {
            return Ok(());
        };
        self.set(Activity::Lingering);
        let given_up = self.until(|state, id| {
            let slot = state.slots.get(&id)?;
            (slot.cancelled || state.too_late(&slot.place, "").is_some()).then_some(())
        });
        let patience = Duration::from(waited).saturating_add(self.shared.client.options().grace);
        let outcome = tokio::time::timeout(patience, given_up).await.unwrap_or(Ok(()));
        self.set(Activity::Busy);
        outcome
    }

    /// Waits for the turn of the call's outcome.
    pub(super) async fn deliver(&self) -> Result<Delivery> {
        self.until(|state, id| {
            let slot = state.slots.get(&id)?;
            let record = slot.record.as_ref();
            let Some((record, ended)) = record.zip(record.and_then(|it| it.ended.as_ref())).filter(|_| !slot.cancelled)
            else {
                return Some(Err(Error::Stopped));
            };
            let in_order = slot.call.ordered && record.ordered && record.cancelled.is_none();
            if in_order && !state.replay.is_due(slot.frame(), ended.seq) {
                state.set(id, Activity::Queued);
                return None;
            }
            let mut outcome = ended.outcome.clone();
            if let (Outcome::Error(error), CallKind::Step | CallKind::Child) = (&mut outcome, record.key.kind) {
                error.steps = vec![record.seq];
            }
            let delivery = Delivery { outcome, by_hand: ended.by_hand };
            let (frame, at) = (slot.frame(), ended.seq);
            state.replay.hand_over(frame, at);
            state.set(id, Activity::Idle);
            Some(Ok(delivery))
        })
        .await?
    }

    /// Sends a report and waits for its receipt. The call's record is up to date when this returns.
    pub(super) async fn report(&self, fact: Fact) -> Result<Receipt> {
        let item = if let Fact::Item { index, .. } = fact { Some(index) } else { None };
        let (receipt, ordered) = {
            let mut state = self.shared.state.lock();
            let report = report_of(&mut state, self.id, fact).ok_or(Error::Stopped)?;
            if state.released {
                self.shared.bill_afterwards(&state, vec![report.clone()]);
            }
            let ordered = report.call.ordered;
            (state.post(self.id, report), ordered)
        };
        if ordered {
            self.shared.flush()
        } else {
            self.shared.flush_here().await
        }
        let Ok(receipt) = receipt.await else {
            self.slot(|slot| slot.unheard = true)?;
            self.shared.state.lock().stir();
            return Err(Error::Stopped);
        };
        match receipt {
            Receipt::TooLate => Err(self.slot(|slot| outlived(&slot.call.key.site.name))?),
            Receipt::Unsettled => {
                // An item that cannot end gives up its place, like any other that waits.
                if let Some((of, index)) = self.seq().ok().zip(item) {
                    self.shared.state.lock().vacate(Frame { of, index });
                }
                Err(self.wait_for_ever(Blocked::OnRecord).await)
            }
            receipt => Ok(receipt),
        }
    }

    /// After a wait, takes back the places that the call's items gave up.
    pub(super) async fn rejoin(&self) -> Result<()> {
        self.set(Activity::Idle);
        self.shared.until(|state| (state.halted.is_some() || state.occupy(&self.place, false)).then_some(())).await;
        self.until(|state, id| (!state.parking).then(|| state.set(id, Activity::Busy))).await
    }

    pub(super) async fn wait_for_ever(&self, blocked: Blocked) -> Error {
        let stay = |state: &mut State, id| {
            state.set(id, Activity::Waiting(blocked.clone()));
            state
                .slots
                .get(&id)
                .filter(|slot| slot.cancelled && slot.record.as_ref().is_none_or(|it| it.effect().is_none()))
                .map(|_| Error::Stopped)
        };
        self.until(stay).await.unwrap_or_else(|stopped| stopped)
    }

    /// Sleeps until `due`, or until the call's record changes.
    pub(super) async fn sleep_until(&self, due: Timestamp) -> Result<()> {
        self.shared.client.options().clock.skip_to(due);
        let span = Duration::from(self.shared.client.now().until(due));
        if span.is_zero() {
            return Ok(());
        }
        let seen = self.slot(|slot| (slot.news, slot.cancelled))?;
        let changed =
            self.until(|state, id| state.slots.get(&id).filter(|slot| (slot.news, slot.cancelled) != seen).map(drop));
        tokio::time::timeout(span, changed).await.unwrap_or(Ok(()))
    }

    /// Sleeps for `span`, or until there may be news.
    pub(super) async fn nap(&self, span: Duration) -> Result<()> {
        let mut rung = false;
        let news = self.until(|_, _| std::mem::replace(&mut rung, true).then_some(()));
        tokio::time::timeout(span, news).await.unwrap_or(Ok(()))
    }

    /// Waits until `ready` has an answer, or the call is closed, or the driver halts.
    pub(super) async fn until<T>(&self, mut ready: impl FnMut(&mut State, SlotId) -> Option<T>) -> Result<T> {
        let alive = |state: &mut State| match state.halted.is_none() && state.slots.contains_key(&self.id) {
            true => ready(state, self.id).map(Ok),
            false => Some(Err(Error::Stopped)),
        };
        self.shared.until_rung(&self.bell, alive).await
    }

    pub(super) fn note_called(&self) -> Result<()> {
        self.slot(|slot| slot.called = self.shared.client.now())
    }

    pub(super) fn set(&self, activity: Activity) {
        self.shared.state.lock().set(self.id, activity);
    }

    pub(super) fn slot<T>(&self, look: impl FnOnce(&mut Slot) -> T) -> Result<T> {
        self.shared.state.lock().slots.get_mut(&self.id).map(look).ok_or(Error::Stopped)
    }
}

fn report_of(state: &mut State, id: SlotId, fact: Fact) -> Option<Report> {
    let slot = state.slots.get_mut(&id)?;
    let call = run::Call { overlapped: state.replay.overlapped(&slot.call.key.site), ..slot.call.clone() };
    Some(Report { call, details: slot.details(&fact, state.is_metered), fact })
}

impl Drop for Call {
    fn drop(&mut self) {
        self.close();
    }
}
