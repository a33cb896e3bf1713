//! Carrying out the core's moves for one effect.

use std::ops::ControlFlow;

use onceward_core::run::{Attempt, EffectPolicy, Fact, Finding, Move, Tries};
use onceward_core::{Error, Failure, Millis, Result, Seq, Timestamp, Wait, WaitKind};
use serde_json::json;
use tokio::time::Instant;

use super::Tolls;
use super::call::Call;
use super::spec::{Action, Policy};
use super::state::{Blocked, Slot};
use crate::operation::Receipt;
use crate::random;

impl Call {
    /// Records what a lookup found, and says what to do next.
    pub async fn looked_up(&self, finding: Finding) -> Result<Action> {
        let Policy::Effect { policy, .. } = &self.policy else { return Err(Error::Stopped) };
        let asked = self.slot(|slot| {
            slot.tries.looked_up(&finding);
            slot.called
        })?;
        self.report(Fact::LookedUp { begun: self.latest_attempt()?, finding, asked, terms: policy.terms }).await?;
        self.advance_effect(policy).await
    }

    pub(super) async fn advance_effect(&self, policy: &EffectPolicy) -> Result<Action> {
        // Even an effect that awaits approval asks to begin once: one that was left behind may stand for it.
        let mut has_asked = false;
        let (lease, mut announced) = (self.shared.client.options().lease, None::<Instant>);
        loop {
            let (now, news) = (self.shared.client.now(), self.slot(|slot| slot.news)?);
            let next = |slot: &mut Slot| match slot.record.as_ref()?.effect() {
                Some(effect) => Some((effect.next_move(policy, slot.tries, now), effect.key.clone(), effect.attempt)),
                None => slot.outcome_at().map(|at| (Move::Deliver, String::new(), at)),
            };
            let Some((next, key, attempt)) = self.slot(next)? else {
                match self.slot(|slot| slot.record.as_ref().is_some_and(|record| record.open_wait().is_some()))? {
                    true if has_asked => self.await_news(news, Blocked::OnRecord, true).await?,
                    _ => match self.begin().await? {
                        ControlFlow::Continue(sent) => announced = Some(sent),
                        ControlFlow::Break(notice) => return Ok(Action::Warn(notice)),
                    },
                }
                has_asked = true;
                continue;
            };
            match next {
                Move::Deliver => {
                    self.wait_for_lacking_files().await?;
                    return self.deliver().await.map(Action::Deliver);
                }
                // A process that stood still for that long may have lost the run, and its effect been made by another.
                Move::Execute if announced.take().is_some_and(|at| at.elapsed() > lease / 3) => {
                    self.shared.look_for_news().await.map_err(|_| Error::Stopped)?;
                }
                Move::Execute if self.shared.state.lock().halted.is_none() => {
                    return self.note_executing().map(|()| Action::Execute(Some(key)));
                }
                Move::Execute => return self.withhold(attempt, "the run was stopping").await.and(Err(Error::Stopped)),
                Move::Withhold => self.withhold(attempt, "its key ran out before it could be sent").await?,
                Move::Attempt(due) if self.is_still_due(due, news).await? => {
                    announced = Some(Instant::now());
                    match self.report(Fact::Again { after: attempt }).await? {
                        Receipt::Blocked(wait) => self.stand_by(wait, u32::MAX).await?,
                        _ => self.slot(|slot| slot.tries.attempted())?,
                    }
                }
                Move::Lookup(due) if self.is_still_due(due, news).await? => {
                    self.note_called()?;
                    return Ok(Action::Lookup(key));
                }
                Move::Attempt(_) | Move::Lookup(_) => {}
                Move::AwaitPerson | Move::GiveUp => {
                    let blocked = if next == Move::GiveUp {
                        self.slot(|slot| exhausted(slot, attempt))?
                    } else {
                        Blocked::OnRecord
                    };
                    self.await_news(news, blocked, false).await?;
                    self.slot(|slot| slot.tries = Tries::default())?;
                }
            }
        }
    }

    /// Holds the run if the effect was not made here, and the workspace lacks what it wrote where it was made.
    async fn wait_for_lacking_files(&self) -> Result<()> {
        let skipped = |slot: &mut Slot| {
            let at = slot.outcome_at().filter(|_| slot.record.as_ref().is_some_and(|it| it.effect().is_none()))?;
            Some((slot.call.key.site.name.clone(), at))
        };
        let Some((name, at)) = self.slot(skipped)? else { return Ok(()) };
        match Box::pin(self.shared.lacking_files(&name, at)).await.map_err(|error| self.shared.give_up(error))? {
            Some(wait) => Err(self.wait_for_ever(Blocked::Wait(Box::new(wait))).await),
            None => Ok(()),
        }
    }

    /// Records that the function was never called for an attempt, which spares the next holder a doubt about it.
    async fn withhold(&self, begun: Seq, why: &str) -> Result<()> {
        let attempt = Attempt::Retry(Failure::new("onceward.Withheld", why), Some(Millis(0)));
        self.report(Fact::Attempted { begun, attempt }).await.map(drop)
    }

    /// Waits for `due` and for the end of any pause. Returns whether nobody has settled the effect meanwhile.
    async fn is_still_due(&self, due: Timestamp, news: u64) -> Result<bool> {
        self.sleep_until(due).await?;
        self.wait_out_pause(false).await?;
        Ok(self.slot(|slot| slot.news == news)? && self.shared.client.now() + Millis(1) >= due)
    }

    /// Syncs the intent, or the request for approval, after waiting for any other holder of the business key.
    /// Returns when it was sent, or else something to tell the user about a delay.
    async fn begin(&self) -> Result<ControlFlow<String, Instant>> {
        let Policy::Effect { policy, once, approval } = &self.policy else { return Err(Error::Stopped) };
        let key = random::uuid()?.to_string();
        // So that what the agent's own code has written is not taken for this effect's work.
        self.shared.snapshot().await.map_err(|error| self.shared.give_up(error))?;
        let mut sent = Instant::now();
        for round in 1.. {
            self.may_begin().await?;
            sent = Instant::now();
            let (key, once, max_ages) = (key.clone(), once.clone(), self.place.max_ages.clone());
            let (Tolls { returns, namesakes, .. }, loosely) =
                self.slot(|it| (it.meter.tolls.clone(), it.loosely.clone()))?;
            let (terms, approval) = (policy.terms, *approval);
            let begin = Fact::Begin { key, terms, once, approval, max_ages, returns, namesakes, loosely };
            let wait = match self.report(begin).await? {
                Receipt::Blocked(None) => match self.wait_in_line(round).await? {
                    Some(notice) => return Ok(ControlFlow::Break(notice)),
                    None => continue,
                },
                Receipt::Blocked(wait) => wait,
                Receipt::OnceHeld { in_flight: true, .. } => None,
                Receipt::OnceHeld { run, effect, .. } => {
                    let name = self.slot(|slot| slot.call.key.site.name.clone())?;
                    let reason = format!(
                        "{name} depends on the effect at entry {effect} of run {run}, which had no outcome when this run looked"
                    );
                    let mut wait = Wait::new(WaitKind::Held, &name, effect, json!({"reason": reason, "holder": run}));
                    // The entry is another run's, so it may not tell this wait from others.
                    wait.id = format!("{}-{}", wait.id, self.id);
                    Some(wait)
                }
                _ => break,
            };
            self.stand_by(wait, round).await?;
        }
        self.shared.state.lock().leave_line(self.id);
        self.shared.state.lock().occupy(&self.place, true);
        self.slot(|slot| slot.tries.attempts = 1).map(|()| ControlFlow::Continue(sent))
    }

    pub(super) fn latest_attempt(&self) -> Result<Seq> {
        self.slot(|slot| Some(slot.record.as_ref()?.effect()?.attempt))?.ok_or(Error::Stopped)
    }
}

fn exhausted(slot: &Slot, attempt: Seq) -> Blocked {
    let name = &slot.call.key.site.name;
    let excuse = slot.excuse.as_ref().map(|excuse| format!(": {excuse}")).unwrap_or_default();
    let reason = format!("{name} has not happened after {} attempts{excuse}", slot.tries.attempts);
    Blocked::Wait(Box::new(Wait::new(WaitKind::Held, name, attempt, json!({"reason": reason}))))
}
