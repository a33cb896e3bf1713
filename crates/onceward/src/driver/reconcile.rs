//! Having a resumed loop read reality: once for each lease, before the first of its turns that can still start again.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use onceward_core::run::{CallKind, CallRecord, Fact, Frame, Observation, Progress};
use onceward_core::{Error, Millis, Result, Seq, Value, Wait, WaitKind};
use serde_json::json;

use super::LoopAt;
use super::call::Call;
use super::frame::turns;
use super::state::{Activity, Blocked, State};
use crate::operation::Lease;

/// How long after reality could not be read it is tried again.
const AGAIN_AFTER: Millis = Millis(30_000);

/// What a loop declares about the world outside.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Realism {
    /// Whether it has a function that reads its state from there.
    pub reconciles: bool,
    /// Whether a discrepancy pauses the run.
    pub pauses: bool,
    /// How old the steps of a turn may be when an effect in it begins.
    pub max_age: Option<Duration>,
}

/// What a driver has taken over, and has yet to deal with.
#[derive(Default)]
pub(super) struct Inherited {
    /// The loops that have not been reconciled, each with its turn that had begun an effect, if one had.
    loops: HashMap<Seq, Option<u64>>,
    /// The effects that had begun, and have no outcome.
    effects: HashSet<Seq>,
    /// Whether there were any calls. If so, even a new loop's first state may rest on what was read long ago.
    has_calls: bool,
}

impl Inherited {
    pub(super) fn note_loop(&mut self, opened: Seq) {
        if self.has_calls {
            self.loops.entry(opened).or_default();
        }
    }
}

impl From<&Lease> for Inherited {
    fn from(lease: &Lease) -> Self {
        let mut inherited = Self { has_calls: !lease.calls.is_empty(), ..Self::default() };
        for record in lease.calls.iter().filter(|record| record.ended.is_none()) {
            match &record.progress {
                Progress::Loop(it) => {
                    inherited.loops.insert(record.seq, lease.under_way.contains(&record.seq).then_some(it.turn));
                }
                Progress::Effect(effect) if !effect.is_cleared() => drop(inherited.effects.insert(record.seq)),
                _ => {}
            }
        }
        inherited
    }
}

impl State {
    pub(super) fn note_settled(&mut self, record: &CallRecord) {
        let is_settled = || record.ended.is_some() || record.effect().is_some_and(|effect| effect.is_cleared());
        if !self.inherited.effects.is_empty() && is_settled() && self.inherited.effects.remove(&record.seq) {
            self.ring(|slot| slot.call.key.kind == CallKind::Loop);
        }
    }
}

impl Call {
    /// Whether reality is to be read before `turn`. If so, this first waits until the run's doubts are settled, as any
    /// of them may yet change it.
    pub(super) async fn ready_to_reconcile(&self, turn: Frame) -> Result<bool> {
        let is_owed =
            self.shared.state.lock().inherited.loops.get(&turn.of).is_some_and(|acted| *acted != Some(turn.index));
        if !is_owed || !self.slot(|slot| slot.realism.reconciles)? {
            return Ok(false);
        }
        self.until(|state, id| {
            let unwanted = state.unwanted(id).map(Err);
            if unwanted.is_none() && !state.inherited.effects.is_empty() {
                state.set(id, Activity::Waiting(Blocked::OnRecord));
                return None;
            }
            unwanted.or(Some(Ok(())))
        })
        .await??;
        self.rejoin().await.map(|()| true)
    }

    /// Records what reality is, beside the checkpoint as today's code has it.
    pub async fn observed(&self, [believed, observed]: [Value; 2], version: u32, schema: Value) -> Result<LoopAt> {
        let checkpoint = || self.slot(|slot| turns(slot).map(|turns| turns.state_at))?.ok_or(Error::Stopped);
        let (turn, of, pauses) = (self.turn()?, checkpoint()?, self.slot(|slot| slot.realism.pauses)?);
        self.report(Fact::Observed(Box::new(Observation { of, believed, observed, version, schema, pauses }))).await?;
        let starts_again = checkpoint()? != of;
        {
            let mut state = self.shared.state.lock();
            state.inherited.loops.remove(&turn.of);
            if starts_again {
                state.replay.restart(turn);
                state.ring(|slot| slot.activity == Activity::Held || slot.call.key.kind == CallKind::Map);
            }
        }
        self.loop_at().await
    }

    /// Has the loop wait, since reality could not be read, and then try again.
    pub async fn unobserved(&self, why: &str) -> Result<LoopAt> {
        let (name, due) = (self.slot(|slot| slot.call.key.site.name.clone())?, self.shared.client.now() + AGAIN_AFTER);
        let reason = format!("reality could not be read for {name}: {why:.1000}");
        let wait = Wait::new(WaitKind::Held, &name, self.seq()?, json!({"reason": reason, "deadline": due}));
        self.set(Activity::Waiting(Blocked::Wait(Box::new(wait))));
        let unwanted = self.until(|state, id| state.unwanted(id));
        match tokio::time::timeout(AGAIN_AFTER.into(), unwanted).await {
            Ok(Ok(error) | Err(error)) => Err(error),
            Err(_) => self.loop_at().await,
        }
    }
}
