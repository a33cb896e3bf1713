//! Delivering outcomes in the order in which they were recorded, so that a race has the same winner on every replay.
//!
//! Each item and turn has an order of its own, as does the top of the run. An outcome keeps its place until its call is
//! closed. By then the agent has reacted to it, so the next outcome cannot overtake that reaction.

use std::collections::BTreeSet;

use onceward_core::run::{CallKind, Frame, Progress, Replay, StepPolicy};
use onceward_core::{Error, Outcome, Seq, Value};

use super::table::{Asker, Goal};
use super::{Activity, Stalled};
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{CallId, CallOptions, CallSpec, Delivery, Driver, Policy};

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Order {
    /// The calls that wait until the outcomes before some entry of their frame have been delivered.
    behind: BTreeSet<(Option<Frame>, Seq, CallId)>,
    /// The maps, races and loops that wait until some recorded call has been made, or is no longer expected.
    pub(super) awaiting_claims: BTreeSet<CallId>,
}

impl Driver {
    /// Waits for the turn of the call's outcome.
    pub(super) fn deliver(&mut self, id: CallId) -> Flow<Delivery> {
        if self.calls.get(id)?.is_cancelled {
            return Err(Error::Stopped.into());
        }
        self.rejoin(id)?;
        let call = self.calls.get(id)?;
        let record = call.record.as_ref().ok_or_else(|| bug("a delivery with no record"))?;
        let ended = record.ended.as_ref().ok_or_else(|| bug("a delivery with no outcome"))?;
        let (frame, at) = (call.frame(), ended.seq);
        if call.call.ordered && record.ordered && record.cancelled.is_none() && !self.replay.is_due(frame, at) {
            self.order.behind.insert((frame, at, id));
            return Err(Pause::Until(Activity::Stalled(Stalled::Behind(frame, at))));
        }
        let reason = if let Progress::Wait(wait) = &record.progress { wait.reason.clone() } else { None };
        let mut delivery = Delivery { outcome: ended.outcome.clone(), by_hand: ended.by_hand, reason };
        if let (Outcome::Error(error), CallKind::Step | CallKind::Child) = (&mut delivery.outcome, record.key.kind) {
            error.steps = vec![record.seq];
        }
        self.replay.hand_over(frame, at);
        Ok(delivery)
    }

    /// The first frame round a call, from the top of the run inwards, that has yet to deliver an outcome from before entry
    /// `at`. If there is one, the call is woken when it has.
    fn frame_to_catch_up(&mut self, id: CallId, at: Seq) -> Flow<Option<Option<Frame>>> {
        let mut frames = [None].into_iter().chain(self.calls.get(id)?.place.frames.iter().copied().map(Some));
        let behind = frames.find(|frame| !self.replay.is_due(*frame, at));
        self.order.behind.extend(behind.map(|frame| (frame, at, id)));
        Ok(behind)
    }

    /// Whether the outcomes before entry `at` in the call's own frame have been delivered. If not, the call is woken when
    /// they have.
    pub(super) fn has_caught_up(&mut self, id: CallId, at: Seq) -> Flow<bool> {
        let frame = self.calls.get(id)?.frame();
        let is_due = self.replay.is_due(frame, at);
        self.order.behind.extend((!is_due).then_some((frame, at, id)));
        Ok(is_due)
    }

    /// Waits until the agent has had the outcomes before entry `at`, and has been able to react to the last of them. Those
    /// of the frames further out count too: a timeout round a map gives up all its items.
    pub(super) fn wait_for_earlier_outcomes(&mut self, id: CallId, at: Seq) -> Flow {
        let behind = self.frame_to_catch_up(id, at)?;
        behind.map_or(Ok(()), |frame| Err(Pause::Until(Activity::Stalled(Stalled::Behind(frame, at)))))
    }

    /// Takes a call's outcome out of the order.
    pub(crate) fn leave_order(&mut self, id: CallId) {
        if let Some((frame, Some(outcome))) = self.calls.find(id).map(|call| (call.frame(), call.outcome_at())) {
            self.replay.dequeue(frame, outcome);
            self.wake_next_in_order(frame);
        }
    }

    pub(crate) fn wake_next_in_order(&mut self, frame: Option<Frame>) {
        let first = |order: &Order| order.behind.range((frame, Seq(0), CallId(0))..).next().copied();
        while let Some(next @ (_, at, id)) = first(&self.order).filter(|it| it.0 == frame) {
            if !self.replay.is_due(frame, at) {
                break;
            }
            self.order.behind.remove(&next);
            if let Some(call) = self.calls.find_mut(id) {
                // A delivery lets the agent react by itself. An effect that is about to begin has to ask for that.
                call.must_yield |= call.kind() == CallKind::Effect && call.outcome_at().is_none();
                self.tasks.wake(Task::Call(id));
            }
        }
    }

    /// Waits for the turn of an error that is about to come out of a map, a race or a loop. The error itself is not
    /// recorded, as a replay makes it again, but a race must see it come at the same point. So a step stands for it.
    pub(super) fn raise(&mut self, id: CallId) -> Flow {
        let call = self.calls.get(id)?;
        let Some(seq) = call.seq().ok().filter(|_| call.call.ordered) else { return Ok(()) };
        if let Some(marker) = call.marker {
            let is_delivered = self.calls.get(marker)?.request.is_none();
            return if is_delivered { Ok(()) } else { Err(Pause::Until(Activity::Idle)) };
        }
        let spec = CallSpec::new(Replay::RAISED, Value::default(), true, Policy::Step(StepPolicy::default()));
        let (place, spec) = (call.place.scope(&seq.to_string()), CallSpec { options: CallOptions::builtin(), ..spec });
        let marker = self.insert_call(&place, spec, String::new())?;
        self.calls.get_mut(marker)?.must_yield = false;
        self.calls.get_mut(id)?.marker = Some(marker);
        self.pursue(marker, Asker::Owner(id), Goal::Next);
        Err(Pause::Until(Activity::Idle))
    }
}
