//! Frames: the items of maps, the branches of races and the turns of loops. Once one has ended it is never replayed.
//!
//! So a frame cannot end the moment that its code returns. It first *closes*: it takes no new calls, its effects get
//! their outcomes, and the code makes all the effects that it has on record. The run itself closes in the same way.

use std::collections::{BTreeMap, BTreeSet};

use onceward_core::run::{CallKind, Frame};
use onceward_core::{Error, Result, Seq};

use super::{LOST, OpenCall};
use crate::tasks::Task;
use crate::{CallId, Driver, Place};

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Frames {
    /// Those that have begun and not ended.
    pub(super) open: BTreeSet<Frame>,
    /// Those whose code has ended, or with `None` the run itself, and how it did.
    pub(crate) closing: BTreeMap<Option<Frame>, String>,
    /// For each item that has been set aside, the entry that opened the call which it waits for.
    pub(super) set_aside: BTreeMap<Seq, Frame>,
    /// Whether an effect has been given up with no outcome. The engine may then refuse to end the frame round it.
    pub(super) has_abandoned_effect: bool,
}

impl Frames {
    pub(super) fn are_open(&self, place: &Place) -> bool {
        place.frames.iter().all(|frame| self.open.contains(frame))
    }

    pub(super) fn closing_items(&self) -> impl Iterator<Item = Frame> {
        self.closing.keys().flatten().copied()
    }

    /// Notes that a call has been closed. The frames of a map or a loop are then no longer closing.
    pub(super) fn note_closed(&mut self, call: &OpenCall) {
        self.has_abandoned_effect |= call.kind() == CallKind::Effect && call.outcome_at().is_none();
        if let (Some(record), CallKind::Map | CallKind::First | CallKind::Loop) = (&call.record, call.kind()) {
            let own: Vec<_> = self.closing_items().filter(|frame| frame.of == record.seq).collect();
            for frame in own {
                self.closing.remove(&Some(frame));
                self.open.remove(&frame);
            }
            self.set_aside.retain(|_, item| item.of != record.seq);
        }
    }
}

impl Driver {
    /// Fails if the call `name` may not begin at `place`, because the code round it has ended.
    pub(super) fn check_in_time(&self, place: &Place, name: &str) -> Result<()> {
        let Frames { open, closing, .. } = &self.frames;
        if closing.contains_key(&None) {
            return Err(Error::Stopped);
        }
        let is_over = |frame: &Frame| !open.contains(frame) || closing.contains_key(&Some(*frame));
        if place.frames.iter().any(is_over) { Err(outlived(name)) } else { Ok(()) }
    }

    /// Notes that the code of `frame`, or else of the agent, has ended. `how` is told if that turns out to be too soon.
    pub(crate) fn begin_closing(&mut self, frame: Option<Frame>, how: String) {
        self.frames.closing.insert(frame, how);
        self.tasks.wake_calls(self.calls.inside(frame));
        self.stall.note_progress(self.now);
    }

    /// Whether the frame, or else the run, has no effect left to wait for.
    pub(crate) fn is_drained(&self, frame: Option<Frame>) -> bool {
        let is_unfinished = |call: &OpenCall| call.kind() == CallKind::Effect && call.outcome_at().is_none();
        self.replay.unclaimed_effect(frame).is_none()
            && !self.calls.inside(frame).filter_map(|id| self.calls.find(id)).any(is_unfinished)
    }

    pub(super) fn end_frame(&mut self, frame: Frame) {
        self.frames.closing.remove(&Some(frame));
        self.frames.open.remove(&frame);
        self.timers.end_frame(frame);
        self.replay.end_frame(frame);
        self.wake_next_in_order(Some(frame));
        self.tasks.wake_calls(self.calls.inside(Some(frame)));
    }

    /// Has the frames round a call that has changed look again whether they can end.
    pub(super) fn wake_closing_frames(&mut self, id: CallId) {
        let Some(call) = self.calls.find(id).filter(|_| !self.frames.closing.is_empty()) else { return };
        for frame in call.place.frames.iter().filter(|frame| self.frames.closing.contains_key(&Some(**frame))) {
            self.tasks.wake(Task::Item(*frame));
            self.tasks.wake_calls(self.calls.opened_by(frame.of));
        }
    }

    /// Whether each frame whose code is running has a call open. If no call is working, and each frame has one thread,
    /// that shows that the agent cannot move.
    pub(crate) fn has_a_call_in_every_frame(&self) -> bool {
        let running = self.frames.open.iter().filter(|frame| self.is_running(**frame)).map(|frame| Some(*frame));
        let has_ended = |frame| self.frames.closing.get(&frame).is_some_and(|how| how != LOST);
        let is_blocked = |frame| has_ended(frame) || self.calls.count_directly_in(frame) > 0;
        running.chain([None]).all(is_blocked)
    }

    /// Whether the SDK has been given the frame, and has not said that its code has ended.
    fn is_running(&self, frame: Frame) -> bool {
        let owner = self.calls.opened_by(frame.of).and_then(|id| self.calls.find(id));
        owner.is_some_and(|owner| owner.batch().is_none_or(|batch| batch.is_running(frame.index)))
    }
}

pub(crate) fn outlived(name: &str) -> Error {
    Error::Invalid(format!("{name} outlived the turn or item that called it; await or cancel it before that returns"))
}
