//! Driving calls that wait for people or for time, and holding calls back during a pause.

use std::time::Duration;

use onceward_core::run::{CallKind, Fact};
use onceward_core::{Error, Result, Timestamp, Value};

use super::call::Call;
use super::spec::{Action, Delivery, Policy};
use super::state::{Activity, Blocked};

/// A timer that is due within this long is slept through in place, which is cheaper than a park and a replay.
const SHORT_TIMER: Duration = Duration::from_secs(2);

/// A question, a `receive` or a timer.
#[derive(Clone, Debug)]
pub struct WaitPolicy {
    /// Which of them.
    pub kind: CallKind,
    /// The JSON Schema of what may end it.
    pub schema: Value,
    /// When it ends by itself. Only the deadline of its first execution counts.
    pub deadline: Option<Timestamp>,
}

impl Call {
    /// Says that the agent's code refuses the answer or signal just delivered. The wait opens again for a correction,
    /// unless the run has acted on it, in which case it has diverged.
    pub async fn reject(&self, reason: &str) -> Result<Action> {
        let rejected = self.slot(|slot| slot.outcome_at())?;
        self.shared.state.lock().leave_order(self.id);
        self.set(Activity::Busy);
        self.report(Fact::Rejected { reason: reason.to_owned() }).await?;
        if self.slot(|slot| slot.outcome_at())? == rejected {
            return Err(self.diverge(reason).await);
        }
        self.advance().await
    }

    /// Puts a wait on record without waiting, and returns its outcome if it has one. It may be called again.
    pub async fn post(&self) -> Result<Option<Delivery>> {
        let Policy::Wait(WaitPolicy { schema, deadline, .. }) = &self.policy else { return Err(Error::Stopped) };
        self.admit().await?;
        if self.slot(|slot| slot.record.is_none())? {
            self.may_begin().await?;
            self.report(Fact::Await { schema: schema.clone(), deadline: *deadline }).await?;
        }
        self.set(Activity::Idle);
        if self.slot(|slot| slot.outcome_at().is_some())? { self.deliver().await.map(Some) } else { Ok(None) }
    }

    pub(super) async fn advance_wait(&self, WaitPolicy { kind, schema, deadline }: &WaitPolicy) -> Result<Action> {
        loop {
            let (news, ended, open) = self.slot(|slot| {
                let open = slot.record.as_ref().and_then(|record| record.open_wait()).map(|pending| pending.deadline);
                (slot.news, slot.outcome_at().is_some(), open)
            })?;
            let clock = &self.shared.client.options().clock;
            let is_short =
                |due: &Timestamp| Duration::from(clock.now().until(*due)) <= SHORT_TIMER && !clock.is_virtual();
            match open.map(|due| due.filter(|due| *kind == CallKind::Timer && is_short(due))) {
                _ if ended => {
                    self.shared.state.lock().repeats.clear();
                    return self.deliver().await.map(Action::Deliver);
                }
                None => {
                    self.may_begin().await?;
                    self.report(Fact::Await { schema: schema.clone(), deadline: *deadline }).await?;
                }
                Some(Some(due)) => {
                    self.sleep_until(due).await?;
                    self.check_wanted()?;
                    self.shared.look_for_news().await.map_err(|_| Error::Stopped)?;
                }
                Some(None) => self.await_news(news, Blocked::OnRecord, true).await?,
            }
        }
    }

    /// Waits until the call's record has changed more than `seen` times, or, if it is `withdrawable`, until the agent
    /// no longer wants it.
    pub(super) async fn await_news(&self, seen: u64, blocked: Blocked, withdrawable: bool) -> Result<()> {
        self.until(|state, id| {
            if let Some(unwanted) = state.unwanted(id).filter(|_| withdrawable) {
                return Some(Err(unwanted));
            }
            let changed = state.slots.get(&id)?.news != seen;
            if !changed {
                state.set(id, Activity::Waiting(blocked.clone()));
            }
            changed.then_some(Ok(()))
        })
        .await??;
        self.rejoin().await
    }

    /// Waits out a pause, and refuses to begin anything for a call that nobody waits for.
    pub(super) async fn may_begin(&self) -> Result<()> {
        self.wait_out_pause(true).await
    }

    pub(super) async fn wait_out_pause(&self, withdrawable: bool) -> Result<()> {
        let mut waited = false;
        let unpaused = self.until(|state, id| {
            if let Some(unwanted) = state.unwanted(id).filter(|_| withdrawable) {
                return Some(Err(unwanted));
            }
            let is_stopped = state.paused || state.is_leaving();
            if is_stopped {
                waited = true;
                state.set(id, Activity::Waiting(Blocked::OnRecord));
            }
            (!is_stopped).then_some(Ok::<_, Error>(()))
        });
        unpaused.await??;
        if waited { self.rejoin().await } else { Ok(()) }
    }

    fn check_wanted(&self) -> Result<()> {
        self.shared.state.lock().unwanted(self.id).map_or(Ok(()), Err)
    }
}
