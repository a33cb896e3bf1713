//! Freeing the threads of items that wait.
//!
//! An item that is a plain function has a thread, so waiting for two thousand children would take two thousand threads. Once
//! many items wait, each further one is *set aside*: its call fails with `Error::Stopped`, which unwinds it just as a
//! park would. When its wait has ended it is handed out again, and replays the calls that it had made.

use std::collections::BTreeMap;

use onceward_core::run::{CallKind, CallRecord, Frame};
use onceward_core::{Error, Result, Seq};

use super::map::Item;
use super::{Activity, Obstacle, OpenCall};
use crate::{CallId, Driver, Place};

/// How many items of one map may keep their threads while they wait.
const MAX_WAITING_THREADS: usize = 64;

/// What it takes to start an item again.
#[derive(Clone, Debug, Default, Hash)]
pub(super) struct Restart {
    /// The records of its calls, by the entry that opened each.
    records: BTreeMap<Seq, CallRecord>,
    /// The entry that opened the call which it waits for, once it is being set aside.
    awaits: Option<Seq>,
    /// Whether it has begun a map, a race or a loop. Their calls are not kept, so it cannot start again.
    has_frames: bool,
}

impl Restart {
    /// Whether a map with so many `items` to run could set any aside.
    pub(super) fn is_needed(map: &OpenCall, items: usize) -> bool {
        map.kind() == CallKind::Map && map.place.strand.is_none() && items > MAX_WAITING_THREADS
    }
}

impl Driver {
    fn restart_of(&mut self, item: Frame) -> Option<&mut Restart> {
        let batch = self.find_batch(item.of).filter(|batch| batch.items.contains_key(&item.index))?;
        Some(batch.restarts.as_mut()?.entry(item.index).or_default())
    }

    pub(super) fn note_for_restart(&mut self, id: CallId) -> Result<()> {
        let call = self.calls.get(id)?;
        if let (CallKind::Map | CallKind::First | CallKind::Loop, Some(item)) = (call.kind(), call.frame()) {
            self.restart_of(item).into_iter().for_each(|restart| restart.has_frames = true);
        }
        Ok(())
    }

    pub(super) fn keep_for_restart(&mut self, call: &OpenCall) {
        if let Some((restart, record)) = call.frame().and_then(|item| self.restart_of(item)).zip(call.record.as_ref()) {
            restart.records.insert(record.seq, record.clone());
        }
    }

    /// Unwinds the item of a call that has begun to wait, if its map has enough items waiting.
    pub(super) fn set_aside_if_crowded(&mut self, id: CallId) {
        let Some(call) = self.calls.find(id).filter(|it| it.activity == Activity::Waiting(Obstacle::OnRecord)) else {
            return;
        };
        let awaited = call.record.as_ref().filter(|record| record.open_wait().is_some()).map(|record| record.seq);
        let is_alone = !call.call.ordered && call.request.is_some() && self.calls.count_directly_in(call.frame()) == 1;
        let (Some(item), Some(awaited), true) = (call.frame(), awaited, is_alone) else { return };
        let is_crowded = self.find_batch(item.of).is_some_and(|batch| {
            let waiting = batch.items.len().saturating_sub(batch.placed.len() + batch.dormant);
            waiting > MAX_WAITING_THREADS && batch.items.get(&item.index) == Some(&Item::Running)
        });
        let Some(restart) = self.restart_of(item).filter(|restart| is_crowded && !restart.has_frames) else { return };
        restart.awaits = Some(awaited);
        self.frames.set_aside.insert(awaited, item);
        if let Some(batch) = self.find_batch(item.of) {
            batch.items.insert(item.index, Item::Unwinding);
            // It keeps its place until its thread is free.
            batch.placed.insert(item.index);
        }
        self.fail(id, Error::Stopped);
    }

    pub(super) fn is_being_set_aside(&mut self, place: &Place) -> bool {
        let Some(item) = place.frame().filter(|_| !self.frames.set_aside.is_empty()) else { return false };
        let state = self.find_batch(item.of).and_then(|batch| batch.items.get(&item.index));
        matches!(state, Some(Item::Unwinding | Item::SetAside))
    }

    pub(super) fn finish_setting_aside(&mut self, item: Frame) {
        if let Some(batch) = self.find_batch(item.of) {
            batch.items.insert(item.index, Item::SetAside);
            batch.dormant += 1;
        }
        self.vacate(item);
        self.queue_if_its_wait_has_ended(item);
    }

    pub(super) fn hear_for_item_set_aside(&mut self, record: CallRecord) {
        let Some(&item) = self.frames.set_aside.get(&record.seq) else { return };
        self.restart_of(item).map(|restart| restart.records.insert(record.seq, record));
        self.queue_if_its_wait_has_ended(item);
    }

    fn queue_if_its_wait_has_ended(&mut self, item: Frame) {
        let awaited = self.restart_of(item).and_then(|restart| restart.records.get(&restart.awaits?));
        let Some(ended) = awaited.filter(|record| record.open_wait().is_none()).map(|record| record.seq) else {
            return;
        };
        let Some(batch) = self.find_batch(item.of).filter(|it| it.items.get(&item.index) == Some(&Item::SetAside))
        else {
            return;
        };
        batch.items.remove(&item.index);
        batch.dormant -= 1;
        batch.recorded.insert(item.index);
        batch.pending.push_front(item.index);
        self.frames.set_aside.remove(&ended);
        self.frames.open.remove(&item);
        self.tasks.wake_calls(self.calls.opened_by(item.of));
        self.stall.note_progress(self.now);
    }

    /// Has the replay expect the calls of an item again, if that is being handed out after it was set aside.
    pub(super) fn restore_calls(&mut self, item: Frame) -> Result<()> {
        let restarts = self.batch_mut(item.of)?.restarts.as_mut();
        if let Some(restart) = restarts.and_then(|restarts| restarts.remove(&item.index)) {
            self.replay.expect_again(item, restart.records.into_values());
        }
        Ok(())
    }
}
