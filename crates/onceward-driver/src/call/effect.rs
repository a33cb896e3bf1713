//! Effects, which are recorded before and after each attempt. The core says what the next [`Move`] is, and this makes it.

use std::time::Duration;

use onceward_core::run::{Attempt, EffectPolicy, Fact, Finding, Move, Tries};
use onceward_core::{Error, Failure, Millis, Result, Seq, Timestamp, Value, Wait, WaitKind};
use serde_json::json;

use super::memory::Updating;
use super::table::KindState;
use super::{Obstacle, OpenCall};
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{Action, CallId, Driver, Job, Now, Policy, Reply};

#[derive(Clone, Debug, Default)]
pub(crate) struct EffectState {
    /// The idempotency key that it gets if it begins.
    pub(crate) key: String,
    pub(crate) tries: Tries,
    /// Whether it has asked to begin. Even one that awaits approval asks once, as one left behind may stand for it.
    pub(crate) has_asked: bool,
    /// The attempt that has been asked for, and not yet given to the SDK.
    pub(crate) announced: Option<Announced>,
    /// The move that it sleeps for, and how often its record had changed when that was chosen.
    pub(crate) planned: Option<(Move, u64)>,
    /// Set while it waits for a person, to how often its record had changed.
    pub(crate) stopped_at: Option<u64>,
    /// Why its function last asked to be tried again.
    pub(crate) last_error: Option<String>,
    pub(crate) has_checked_files: bool,
    pub(crate) updating: Updating,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Announced {
    /// At this uptime.
    At(Duration),
    /// The lease has been confirmed since.
    Confirmed,
}

impl EffectState {
    pub(super) fn new(key: String) -> Self {
        Self { key, ..Self::default() }
    }
}

impl OpenCall {
    pub(super) fn effect_state(&mut self) -> Result<&mut EffectState> {
        if let KindState::Effect(state) = &mut self.state {
            Ok(state)
        } else {
            Err(bug("an effect's request for another call"))
        }
    }

    /// Whether it has asked for an attempt that has not been given to the SDK.
    pub(crate) fn is_announced(&self) -> bool {
        matches!(&self.state, KindState::Effect(state) if state.announced.is_some())
    }

    /// The entry that began its latest attempt.
    fn latest_attempt(&self) -> Result<Seq> {
        self.effect().map(|effect| effect.attempt).ok_or_else(|| bug("an attempt at an effect that has not begun"))
    }
}

impl Driver {
    pub(super) fn advance_effect(
        &mut self,
        id: CallId,
        policy: &EffectPolicy,
        once: Option<String>,
        approval: bool,
    ) -> Flow<Reply> {
        if self.calls.get(id)?.outcome_at().is_some() {
            self.check_files(id)?;
            let delivery = self.deliver(id)?;
            return Ok(Reply::Deliver(self.as_the_agent_sees(id, delivery)?));
        }
        self.stay_on_record(id)?;
        self.prepare_first_attempt(id)?;
        if self.calls.get(id)?.effect().is_none() {
            return self.begin_effect(id, policy, once, approval);
        }
        let (next, call) = (self.choose_move(id, policy)?, self.calls.get_mut(id)?);
        let (attempt, key) = (call.latest_attempt()?, call.effect().map(|it| it.key.clone()).unwrap_or_default());
        match next {
            Move::Execute => {
                self.confirm_lease(id)?;
                self.begin_attempt(id)?;
                Ok(Reply::Execute(Some(key)))
            }
            Move::Withhold => self.withhold(id, "its key ran out before it could be sent"),
            Move::Attempt(due) => {
                if call.effect().is_some_and(|effect| effect.is_cleared()) {
                    self.wait_out_interruption(id)?;
                }
                self.wait_for_move(id, due)?;
                self.wait_for_neighbours(id)?;
                self.calls.get_mut(id)?.effect_state()?.announced = Some(Announced::At(self.now.uptime));
                self.report(id, Fact::Again { after: attempt })
            }
            Move::Lookup(due) => {
                self.wait_for_move(id, due)?;
                self.calls.get_mut(id)?.called = self.now.time;
                Ok(Reply::Lookup(key))
            }
            Move::AwaitPerson | Move::GiveUp => {
                let obstacle = if next == Move::GiveUp { exhausted(call, attempt)?.into() } else { Obstacle::OnRecord };
                call.effect_state()?.stopped_at = Some(call.changes);
                self.wait_for(id, obstacle)
            }
            Move::Deliver => Err(bug("a settled effect with no outcome").into()),
        }
    }

    /// Asks for the intent to be recorded, or the request for approval.
    fn begin_effect(&mut self, id: CallId, policy: &EffectPolicy, once: Option<String>, approval: bool) -> Flow<Reply> {
        self.check_wanted(id)?;
        let call = self.calls.get_mut(id)?;
        if let Some(held) = call.effect_state()?.updating.wanted.last().cloned() {
            return Ok(Reply::Compute(held));
        }
        let awaits_approval = call.record.as_ref().is_some_and(|record| record.open_wait().is_some());
        if awaits_approval && call.effect_state()?.has_asked {
            return self.wait_for(id, Obstacle::OnRecord);
        }
        // A recorded outcome, such as a timeout, may be about to have the agent give the effect up. So those come first.
        let approved = call.record.as_ref().and_then(|record| record.approved_at());
        if call.call.ordered && !awaits_approval {
            self.wait_for_earlier_outcomes(id, self.leased_at.max(approved.unwrap_or_default()))?;
        }
        // So that what the agent's own code has written is not taken for this effect's work.
        self.snapshot(Task::Call(id))?;
        self.may_begin(id)?;
        if let Some(notice) = self.wait_to_ask_again(id)? {
            return Ok(Reply::Warn(notice));
        }
        self.wait_for_neighbours(id)?;
        if approval && self.calls.get(id)?.record.is_none() {
            self.record_plain_timers();
        }
        let call = self.calls.get_mut(id)?;
        let state = call.effect_state()?;
        state.announced = Some(Announced::At(self.now.uptime));
        let fact = Fact::Begin {
            key: state.key.clone(),
            terms: policy.terms,
            once,
            approval,
            approval_terms: call.options.approval_terms.clone(),
            max_ages: call.place.max_ages.clone(),
            returns: call.options.returns.clone(),
            namesakes: call.options.namesakes.clone(),
            loosely: call.matching.loosely.clone(),
            awaits_approval,
        };
        self.report(id, fact)
    }

    /// Notes that the engine has not put off a request to begin, or to try again.
    pub(crate) fn effect_was_heard(&mut self, id: CallId, is_retry: bool) {
        let Some(state) = self.calls.find_mut(id).and_then(|call| call.effect_state().ok()) else { return };
        if is_retry {
            return state.tries.attempted();
        }
        (state.has_asked, state.tries.attempts) = (true, 1);
        self.snapshotted.remove(&Task::Call(id));
    }

    /// The move that the effect was sleeping for, unless its record has changed since.
    fn choose_move(&mut self, id: CallId, policy: &EffectPolicy) -> Result<Move> {
        let call = self.calls.get_mut(id)?;
        let (changes, effect) = (call.changes, call.effect().cloned().ok_or_else(|| bug("an effect with no intent"))?);
        let state = call.effect_state()?;
        // A person has had a say, so it gets its attempts anew.
        if state.stopped_at.take_if(|seen| *seen != changes).is_some() {
            state.tries = Tries::default();
        }
        let planned = state.planned.filter(|(_, seen)| *seen == changes).map(|(planned, _)| planned);
        let next = planned.unwrap_or_else(|| effect.next_move(policy, state.tries, self.now.time));
        state.planned = matches!(next, Move::Attempt(_) | Move::Lookup(_)).then_some((next, changes));
        Ok(next)
    }

    /// Waits until a retry or a lookup is `due`, and allowed.
    fn wait_for_move(&mut self, id: CallId, due: Timestamp) -> Flow {
        self.sleep_until(id, due)?;
        self.wait_out_pause(id)?;
        self.wait_to_ask_again(id)?;
        let call = self.calls.get_mut(id)?;
        (call.effect_state()?.planned, call.sleep) = (None, None);
        if self.now.time + Millis(1) >= due {
            return Ok(());
        }
        // The store's clock has stepped back, so the move is chosen again.
        self.tasks.wake(Task::Call(id));
        Err(Pause::Until(super::Activity::Busy))
    }

    /// A process that has stood still since it announced an attempt may have lost the run, and another may have made
    /// the effect. So after a long delay, it asks before it acts.
    fn confirm_lease(&mut self, id: CallId) -> Flow {
        let state = self.calls.get_mut(id)?.effect_state()?;
        match state.announced.take() {
            Some(Announced::At(at)) if self.now.uptime.saturating_sub(at) > self.settings.lease / 3 => {
                state.announced = Some(Announced::Confirmed);
                self.look_for_news(Task::Call(id))
            }
            _ => Ok(()),
        }
    }

    /// Whether a call's function could make an effect happen twice by sending its request now, as its key has run out
    /// or another process has the run. That can come about while an SDK's event loop is blocked.
    pub fn is_too_late_to_send(&self, id: CallId, now: Now) -> bool {
        let effect = self.calls.find(id).filter(|call| call.is_in_flight()).and_then(OpenCall::effect);
        let is_lost = self.is_released() || matches!(self.halted_for(), Some(Error::LeaseLost(_)));
        effect.is_some_and(|effect| is_lost || effect.has_outlived_key(now.time))
    }

    /// After a halt, withholds an attempt that is on record and was never given to the SDK.
    pub(super) fn withhold_unless_made(&mut self, id: CallId) -> Flow {
        let call = self.calls.get_mut(id)?;
        let is_announced = call.is_in_flight() && call.effect_state()?.announced.is_some();
        if is_announced { self.withhold(id, "the run was stopping") } else { Ok(()) }
    }

    /// Records that the function was never called for an attempt, which spares the next driver a doubt about it.
    fn withhold<T>(&mut self, id: CallId, why: &str) -> Flow<T> {
        let call = self.calls.get_mut(id)?;
        call.effect_state()?.announced = None;
        let attempt = Attempt::Retry(Failure::new("onceward.Withheld", why), Some(Millis(0)));
        let begun = call.latest_attempt()?;
        self.report(id, Fact::Attempted { begun, attempt })
    }

    /// Has the workspace checked, if the effect took its outcome from one that was made elsewhere.
    fn check_files(&mut self, id: CallId) -> Flow {
        let call = self.calls.get_mut(id)?;
        let Some(skipped) = call.outcome_at().filter(|_| self.has_workspace && call.effect().is_none()) else {
            return Ok(());
        };
        if std::mem::replace(&mut call.effect_state()?.has_checked_files, true) {
            return Ok(());
        }
        let (job, name) = (Job(Task::Call(id)), call.name().to_owned());
        self.actions.push_back(Action::CheckFiles { job, name, skipped });
        Err(self.tasks.begin_io(job.0))
    }

    pub(super) fn effect_attempted(&mut self, id: CallId, attempt: Attempt) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        if let Attempt::Retry(failure, _) = &attempt {
            call.effect_state()?.last_error = Some(failure.message.clone()).filter(|it| !it.is_empty());
        }
        call.unreported = Some(Fact::Attempted { begun: call.latest_attempt()?, attempt });
        Ok(())
    }

    pub(super) fn looked_up(&mut self, id: CallId, finding: Finding<Value>) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        call.effect_state()?.tries.looked_up(&finding);
        let Policy::Effect { policy, .. } = call.policy else { return Err(bug("a lookup that is no effect's")) };
        let (begun, asked) = (call.latest_attempt()?, call.called);
        call.unreported = Some(Fact::LookedUp { begun, finding, asked, terms: policy.terms });
        Ok(())
    }
}

fn exhausted(call: &mut OpenCall, attempt: Seq) -> Result<Wait> {
    let name = call.name().to_owned();
    let EffectState { tries, last_error, .. } = call.effect_state()?;
    let error = last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let reason = format!("{name} has not happened after {} attempts{error}", tries.attempts);
    Ok(Wait::new(WaitKind::Held, &name, attempt, json!({"reason": reason})))
}
