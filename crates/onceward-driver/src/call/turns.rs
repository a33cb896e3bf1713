//! Loops: handing out turns, and recording the state after each.
//!
//! A loop that can read its state from the world does so once for each lease, before the first of its turns that can
//! still start again, which is one that has begun no effect.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::run::{CallRecord, Fact, Frame, Loop, MaxAge, Observation, Progress};
use onceward_core::{Millis, Result, Seq, Value, Wait, WaitKind};
use onceward_protocol::Lease;
use serde_json::json;

use super::table::KindState;
use super::{Activity, Obstacle, OpenCall};
use crate::run::{Purpose, divergence};
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{CallId, Driver, LoopStart, Reply, Turn};

/// How long after reality could not be read it is tried again.
const READ_AGAIN_AFTER: Millis = Millis(30_000);

#[derive(Clone, Debug)]
pub(crate) struct LoopState {
    start: LoopStart,
    pub(crate) stage: LoopStage,
    /// The latest checkpoint that was put off. Until its receipt comes, the loop is a turn ahead of its record.
    pub(crate) put_off: Option<Checkpoint>,
}

/// What a turn starts from.
#[derive(Clone, Debug, Hash)]
pub(crate) struct Checkpoint {
    turn: u64,
    state: Value,
    version: u32,
    by_hand: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LoopStage {
    /// It has yet to be put on record, or checked against its record.
    Starting,
    /// The next turn can be handed out, or has been.
    Turning,
    /// This turn has returned, and is closing. This fact will end it.
    Closing(Frame, Box<Fact>),
    /// The end of this turn has been reported.
    Closed(Frame),
    /// Reality has been reported for this turn, whose checkpoint was in that entry.
    Observed(Frame, Seq),
    /// Reality could not be read, and is read again at this uptime.
    Unobserved(Box<Wait>, Duration),
}

/// What a driver has taken over, and has yet to deal with.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Inherited {
    /// The loops that have not been reconciled, each with its turn that had begun an effect, if one had.
    loops: BTreeMap<Seq, Option<u64>>,
    /// The effects that had begun, and have no outcome.
    effects: BTreeSet<Seq>,
    /// Whether there were any calls. If so, even a new loop's first state may rest on what was read long ago.
    has_calls: bool,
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

impl OpenCall {
    fn loop_state(&mut self) -> Result<&mut LoopState> {
        if let KindState::Loop(state) = &mut self.state { Ok(state) } else { Err(bug("a loop that was not started")) }
    }

    fn turns(&self) -> Result<&Loop> {
        match self.record.as_ref().map(|record| &record.progress) {
            Some(Progress::Loop(turns)) => Ok(turns),
            _ => Err(bug("a loop whose record is not one")),
        }
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        let Loop { turn, state, version, by_hand, .. } = self.turns()?;
        let put_off = if let KindState::Loop(it) = &self.state { it.put_off.clone() } else { None };
        let recorded = || Checkpoint { turn: *turn, state: state.clone(), version: *version, by_hand: *by_hand };
        Ok(put_off.filter(|it| it.turn > *turn).unwrap_or_else(recorded))
    }

    fn turn(&self) -> Result<Frame> {
        Ok(Frame { of: self.seq()?, index: self.checkpoint()?.turn })
    }
}

impl Driver {
    pub(super) fn start_loop(&mut self, id: CallId, start: LoopStart) -> Result<()> {
        let state = LoopState { start, stage: LoopStage::Starting, put_off: None };
        self.calls.get_mut(id)?.state = KindState::Loop(Box::new(state));
        Ok(())
    }

    pub(super) fn advance_loop(&mut self, id: CallId) -> Flow<Reply> {
        match self.calls.get_mut(id)?.loop_state()?.stage.clone() {
            LoopStage::Starting => self.check_loop(id)?,
            LoopStage::Turning => {}
            LoopStage::Closing(turn, fact) => self.close_turn(id, turn, *fact)?,
            LoopStage::Closed(turn) => self.end_frame(turn),
            LoopStage::Observed(turn, checkpoint) => {
                self.inherited.loops.remove(&turn.of);
                if self.calls.get(id)?.turns()?.state_at != checkpoint {
                    self.replay.restart(turn);
                    self.wake_after_claim();
                }
            }
            LoopStage::Unobserved(wait, at) => {
                self.check_wanted(id)?;
                self.calls.get_mut(id)?.must_rejoin = true;
                self.pause_until(id, at, Activity::Waiting(Obstacle::Wait(wait)))?;
            }
        }
        self.calls.get_mut(id)?.loop_state()?.stage = LoopStage::Turning;
        self.next_turn(id)
    }

    /// Puts a new loop on record, and makes sure that today's code can use the checkpoint of an old one.
    fn check_loop(&mut self, id: CallId) -> Flow {
        let LoopStart { version, schema, can_upgrade, reconciling, .. } =
            self.calls.get_mut(id)?.loop_state()?.start.clone();
        self.start_frames(id, || Fact::LoopStarted { version, schema })?;
        let call = self.calls.get(id)?;
        if reconciling.reconciles && self.inherited.has_calls {
            self.inherited.loops.entry(call.seq()?).or_default();
        }
        match call.turns().ok().filter(|_| call.outcome_at().is_none()).and_then(|it| it.mismatch(version, can_upgrade))
        {
            Some(why) => Err(Pause::Stuck(divergence::unusable(call, &why).into())),
            None => Ok(()),
        }
    }

    fn next_turn(&mut self, id: CallId) -> Flow<Reply> {
        if self.calls.get(id)?.outcome_at().is_some() {
            return self.deliver(id).map(Reply::Deliver);
        }
        // A branch that has lost its race must still make the effects that it has on record.
        let call = self.calls.get(id)?;
        if call.is_cancelled || self.replay.unclaimed_effect(Some(call.turn()?)).is_none() {
            self.check_wanted(id)?;
        }
        let call = self.calls.get_mut(id)?;
        let (frame, &LoopStart { reconciling, is_conversation, .. }) = (call.turn()?, &call.loop_state()?.start);
        let Checkpoint { state, version, by_hand, .. } = call.checkpoint()?;
        let mut turn = Turn { place: call.place.enter(frame), state, version, by_hand, message: None };
        let is_owed = self.inherited.loops.get(&frame.of).is_some_and(|acted| *acted != Some(frame.index));
        if is_owed && reconciling.reconciles {
            // Any effect that is in doubt may yet change reality.
            if !self.inherited.effects.is_empty() {
                return self.wait_for(id, Obstacle::OnRecord);
            }
            return self.wait_out_pause(id).map(|()| Reply::Reconcile(turn));
        }
        self.wait_out_pause(id)?;
        turn.place.max_ages.extend(reconciling.max_age.map(|age| MaxAge { turn: frame, ms: age.into() }));
        self.frames.open.insert(frame);
        if is_conversation {
            turn.message = Some(Box::new(self.take_message(id, &turn.place)?));
        }
        Ok(Reply::Turn(turn))
    }

    /// Begins to close the turn. `fact` makes what will end it from its number.
    pub(super) fn end_turn(&mut self, id: CallId, how: &str, fact: impl FnOnce(u64) -> Fact) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        let turn = call.turn()?;
        call.loop_state()?.stage = LoopStage::Closing(turn, Box::new(fact(turn.index)));
        self.begin_closing(Some(turn), how.to_owned());
        Ok(())
    }

    /// Reports the end of a turn. It returns only if the next turn need not wait for the receipt.
    fn close_turn(&mut self, id: CallId, turn: Frame, fact: Fact) -> Flow {
        if !self.is_drained(Some(turn)) {
            self.order.awaiting_claims.insert(id);
            return Err(Pause::Until(Activity::Idle));
        }
        self.snapshot(Task::Call(id))?;
        self.snapshotted.remove(&Task::Call(id));
        self.calls.get_mut(id)?.loop_state()?.stage = LoopStage::Closed(turn);
        let (Fact::Checkpoint { state, version, .. }, true) = (&fact, self.may_put_off_checkpoint(id, turn)?) else {
            return self.report(id, fact);
        };
        let next = Checkpoint { turn: turn.index + 1, state: state.clone(), version: *version, by_hand: false };
        self.calls.get_mut(id)?.loop_state()?.put_off = Some(next);
        let report = self.report_of(id, fact)?;
        self.put_off(id, report, Purpose::Checkpoint)?;
        self.end_frame(turn);
        Ok(())
    }

    fn may_put_off_checkpoint(&mut self, id: CallId, turn: Frame) -> Result<bool> {
        let is_sure_to_be_taken = !self.frames.has_abandoned_effect && self.inherited.effects.is_empty();
        let call = self.calls.get_mut(id)?;
        let (is_on_record, reconciling) = (call.turns()?.turn == turn.index, call.loop_state()?.start.reconciling);
        // Both of these go by the checkpoint's entry.
        let needs_entry = reconciling.reconciles || reconciling.max_age.is_some();
        Ok(is_sure_to_be_taken && is_on_record && !needs_entry && self.may_put_off_end(turn))
    }

    pub(super) fn observed(
        &mut self,
        id: CallId,
        believed: Value,
        observed: Value,
        version: u32,
        schema: Value,
    ) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        let (turn, of) = (call.turn()?, call.turns()?.state_at);
        let state = call.loop_state()?;
        state.stage = LoopStage::Observed(turn, of);
        let pauses = state.start.reconciling.pauses;
        call.unreported =
            Some(Fact::Observed(Box::new(Observation { of, believed, observed, version, schema, pauses })));
        Ok(())
    }

    pub(super) fn unobserved(&mut self, id: CallId, why: &str) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        let reason = format!("reality could not be read for {}: {why:.1000}", call.name());
        let detail = json!({"reason": reason, "deadline": self.now.time + READ_AGAIN_AFTER});
        let wait = Box::new(Wait::new(WaitKind::Held, call.name(), call.seq()?, detail));
        call.loop_state()?.stage = LoopStage::Unobserved(wait, self.now.uptime + Duration::from(READ_AGAIN_AFTER));
        Ok(())
    }

    /// Notes that an effect which was in doubt when the lease was taken may no longer be.
    pub(super) fn note_settled(&mut self, record: &CallRecord) {
        let is_settled = || record.ended.is_some() || record.effect().is_some_and(|effect| effect.is_cleared());
        if !self.inherited.effects.is_empty() && is_settled() && self.inherited.effects.remove(&record.seq) {
            self.tasks.wake_calls(self.calls.containers());
        }
    }
}
