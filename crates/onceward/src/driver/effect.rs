//! Carrying out the core's moves for one effect.

use std::time::Duration;

use onceward_core::run::{Attempt, EffectPolicy, Fact, Finding, Move, Tries};
use onceward_core::{Error, Failure, Millis, Result, Seq, Wait, WaitKind};
use serde_json::json;

use super::call::{Action, Call, Policy};
use super::state::{Activity, Blocked, Slot};
use crate::client::poll_pause;
use crate::operation::Receipt;
use crate::random;

/// How often a waiting call looks for news while the rest of its run goes on.
const CHECK_EVERY: Duration = Duration::from_millis(250);

impl Call {
    /// Records what a lookup found, and says what to do next.
    pub async fn looked_up(&self, finding: Finding) -> Result<Action> {
        let Policy::Effect(policy, once) = &self.policy else { return Err(Error::Stopped) };
        let asked = self.slot(|slot| {
            slot.tries.denied |= finding == Finding::NotHappened;
            slot.tries.unknowns += u32::from(finding == Finding::Unknown);
            slot.called
        })?;
        self.report(Fact::LookedUp { begun: self.latest_attempt()?, finding, asked, terms: policy.terms }).await?;
        self.advance_effect(policy, once.as_deref()).await
    }

    pub(super) async fn advance_effect(&self, policy: &EffectPolicy, once: Option<&str>) -> Result<Action> {
        loop {
            let now = self.shared.client.now();
            let next = |slot: &mut Slot| match slot.record.as_ref()?.effect() {
                Some(effect) => Some((effect.next_move(policy, slot.tries, now), effect.key.clone(), effect.attempt)),
                None => slot.outcome_at().map(|at| (Move::Deliver, String::new(), at)),
            };
            let Some((next, key, attempt)) = self.slot(next)? else {
                self.begin(policy, once).await?;
                continue;
            };
            match next {
                Move::Deliver => return self.deliver().await.map(Action::Deliver),
                Move::Execute if self.shared.state.lock().halted.is_none() => return Ok(Action::Execute(Some(key))),
                Move::Execute => {
                    // The function was never called. Saying so spares the next holder a doubt.
                    let unused =
                        Attempt::Retry(Failure::new("onceward.Stopped", "the run was stopping"), Some(Millis(0)));
                    self.report(Fact::Attempted { begun: attempt, attempt: unused }).await?;
                    return Err(Error::Stopped);
                }
                Move::Attempt(due) => {
                    self.sleep_until(due).await?;
                    self.until(|_, _| Some(())).await?;
                    self.count_attempt()?;
                    self.report(Fact::Again { after: attempt }).await?;
                }
                Move::Lookup(due) => {
                    self.sleep_until(due).await?;
                    self.until(|_, _| Some(())).await?;
                    self.note_called()?;
                    return Ok(Action::Lookup(key));
                }
                Move::AwaitPerson => self.await_news(Blocked::Doubt(attempt)).await?,
                Move::GiveUp => self.await_news(self.slot(|slot| exhausted(slot, attempt))?).await?,
            }
        }
    }

    /// Syncs the intent, after waiting for any other holder of the business key.
    async fn begin(&self, policy: &EffectPolicy, once: Option<&str>) -> Result<()> {
        let key = random::uuid()?.to_string();
        for round in 1.. {
            self.may_begin()?;
            let begin = Fact::Begin { key: key.clone(), terms: policy.terms, once: once.map(str::to_owned) };
            let Receipt::OnceHeld { run, effect, in_flight } = self.report(begin).await? else { break };
            if in_flight {
                self.set(Activity::Busy);
                self.nap(poll_pause(round)).await?;
            } else {
                let name = self.slot(|slot| slot.call.key.site.name.clone())?;
                let reason =
                    format!("the once key of {name} is held by entry {effect} of run {run}, which has no outcome yet");
                let mut wait = Wait::new(WaitKind::Held, &name, effect, json!({"reason": reason, "holder": run}));
                // The entry is another run's, so it may not tell this wait from others.
                wait.id = format!("{}-{}", wait.id, self.id);
                self.set(Activity::Waiting(Blocked::Wait(Box::new(wait))));
                self.nap(CHECK_EVERY).await?;
            }
        }
        self.shared.state.lock().occupy(&self.place, true);
        self.count_attempt()
    }

    /// Waits until somebody else has changed the call's record.
    async fn await_news(&self, blocked: Blocked) -> Result<()> {
        self.set(Activity::Waiting(blocked));
        while self.slot(|slot| matches!(slot.activity, Activity::Waiting(_)))? {
            self.nap(CHECK_EVERY).await?;
            self.report(Fact::Check).await?;
        }
        self.slot(|slot| slot.tries = Tries::default())?;
        self.rejoin().await
    }

    fn count_attempt(&self) -> Result<()> {
        self.slot(|slot| slot.tries = Tries { attempts: slot.tries.attempts + 1, ..Tries::default() })
    }

    pub(super) fn latest_attempt(&self) -> Result<Seq> {
        self.slot(|slot| Some(slot.record.as_ref()?.effect()?.attempt))?.ok_or(Error::Stopped)
    }
}

fn exhausted(slot: &Slot, attempt: Seq) -> Blocked {
    let name = &slot.call.key.site.name;
    let reason = format!("{name} has not happened after {} attempts", slot.tries.attempts);
    Blocked::Wait(Box::new(Wait::new(WaitKind::Held, name, attempt, json!({"reason": reason}))))
}
