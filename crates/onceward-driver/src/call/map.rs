//! Maps: handing out items, recording their results, and delivering all of those at the end.
//!
//! Only so many items run at once. An item that waits gives up its place, and has to *rejoin* before it goes on. An item
//! that raises has no recorded result, so a replay runs it again. The others run all the same: stopping early would make
//! the set of items that ran depend on timing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use onceward_core::run::{Fact, Frame, Progress};
use onceward_core::{Error, Result, Seq, Value};
use onceward_protocol::Receipt;

use super::first::Race;
use super::set_aside::Restart;
use super::table::KindState;
use super::{Activity, Obstacle, OpenCall, outlived};
use crate::run::Purpose;
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{CallId, Driver, Reply};

/// The items of a map, or the branches of a race.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Batch {
    limit: usize,
    /// Those that are yet to be handed out, in the order in which they will be.
    pub(super) pending: VecDeque<u64>,
    /// Those that have calls on record.
    pub(super) recorded: BTreeSet<u64>,
    /// Those that have been handed out, and have not ended.
    pub(super) items: BTreeMap<u64, Item>,
    /// Those of them that count towards the limit.
    pub(super) placed: BTreeSet<u64>,
    /// Those that have asked for their places back. Some may no longer want them.
    rejoining: VecDeque<u64>,
    pub(super) results: BTreeMap<u64, Value>,
    pub(super) raised: BTreeSet<u64>,
    /// How many items cannot go on without somebody outside the run, and have no open call to say so.
    pub(super) dormant: usize,
    /// What it takes to start each item again, in a map whose items may be set aside.
    pub(super) restarts: Option<BTreeMap<u64, Restart>>,
    pub(super) race: Option<Race>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) enum Item {
    Running,
    /// It has returned this, and its frame is closing.
    Returned(Value),
    /// It cannot end, as an effect in it has no outcome.
    Unsettled,
    /// It is being unwound, so as to be set aside.
    Unwinding,
    SetAside,
}

impl Batch {
    pub(super) fn is_running(&self, index: u64) -> bool {
        matches!(self.items.get(&index), Some(Item::Running | Item::Unwinding))
    }

    /// Whether an item is about to begin, or is running and does not wait.
    pub(crate) fn is_moving(&self) -> bool {
        !self.placed.is_empty() || !self.pending.is_empty()
    }

    fn has_room_for(&self, index: u64) -> bool {
        self.placed.len() < self.limit || self.placed.contains(&index)
    }
}

impl OpenCall {
    pub(crate) fn batch(&self) -> Option<&Batch> {
        if let KindState::Batch(batch) = &self.state { Some(batch) } else { None }
    }
}

impl Driver {
    pub(super) fn advance_map(&mut self, id: CallId, len: u64, limit: usize) -> Flow<Reply> {
        let seq = self.start_batch(id, len, limit)?;
        if let Some(item) = self.next_item(id, seq)? {
            return Ok(item);
        }
        let batch = self.batch_mut(seq)?;
        if !batch.pending.is_empty() || !batch.items.is_empty() {
            return self.wait_for_items(id, seq);
        }
        if !batch.raised.is_empty() {
            let raised = batch.raised.iter().copied().collect();
            return self.raise(id).map(|()| Reply::Raise(raised));
        }
        self.complete_batch(id)?;
        Ok(Reply::Results(self.batch_mut(seq)?.results.values().cloned().collect()))
    }

    /// Puts a map or a race on record if it is new, and returns the entry that opened it.
    pub(super) fn start_batch(&mut self, id: CallId, len: u64, limit: usize) -> Flow<Seq> {
        self.start_frames(id, || Fact::MapStarted)?;
        let call = self.calls.get_mut(id)?;
        let seq = call.seq()?;
        if call.is_cancelled {
            return Err(Error::Stopped.into());
        }
        if call.batch().is_none() {
            let Some(Progress::Map(map)) = call.record.as_ref().map(|record| &record.progress) else {
                return Err(bug("a map whose record is not one").into());
            };
            let results: BTreeMap<_, _> = map.items.iter().map(|(index, (_, it))| (*index, it.clone())).collect();
            // Those with recorded calls go first.
            let first = self.replay.unfinished_items(seq);
            let recorded: BTreeSet<_> = first.iter().copied().collect();
            let fresh = (0..len).filter(|index| !results.contains_key(index) && !recorded.contains(index));
            let pending: VecDeque<_> = first.into_iter().chain(fresh).collect();
            let restarts = Restart::is_needed(call, pending.len()).then(BTreeMap::new);
            let batch = Batch { limit, pending, recorded, results, restarts, ..Batch::default() };
            call.state = KindState::Batch(Box::new(batch));
        }
        Ok(seq)
    }

    /// Reports the `start` of a map, a race or a loop, unless that is on record.
    pub(super) fn start_frames(&mut self, id: CallId, start: impl FnOnce() -> Fact) -> Flow {
        if self.calls.get(id)?.record.as_ref().is_some_and(|record| record.progress != Progress::None) {
            return Ok(());
        }
        self.stay_on_record(id)?;
        self.may_begin(id)?;
        self.report(id, start())
    }

    /// Hands out the next item, if one can begin.
    pub(super) fn next_item(&mut self, id: CallId, seq: Seq) -> Flow<Option<Reply>> {
        let Some(batch) = self.calls.get(id)?.batch() else { return Ok(None) };
        let Some(&index) = batch.pending.front().filter(|index| batch.has_room_for(**index)) else { return Ok(None) };
        let item = Frame { of: seq, index };
        // A fresh item's calls would only stall, behind those that do or behind the other items' recorded effects.
        let would_stall = !self.calls.unmatched().is_empty() && !batch.recorded.contains(&index);
        if would_stall || (batch.race.is_none() && !batch.placed.is_empty() && self.replay.is_early(item)) {
            self.order.awaiting_claims.insert(id);
            return Ok(None);
        }
        let batch = self.batch_mut(seq)?;
        batch.pending.pop_front();
        batch.placed.insert(index);
        batch.items.insert(index, Item::Running);
        self.restore_calls(item)?;
        self.frames.open.insert(item);
        self.stall.note_progress(self.now);
        Ok(Some(Reply::Item(index, self.calls.get(id)?.place.enter(item))))
    }

    pub(super) fn wait_for_items<T>(&mut self, id: CallId, seq: Seq) -> Flow<T> {
        // With no item running, no report will come to take along the results that were put off.
        if self.batch_mut(seq)?.placed.is_empty() {
            self.flush();
        }
        let batch = self.batch_mut(seq)?;
        if batch.dormant > 0 && batch.placed.is_empty() {
            return self.wait_for(id, Obstacle::OnRecord);
        }
        self.rejoin(id).and(Err(Pause::Until(Activity::Idle)))
    }

    /// Records that every item has returned, and waits for the map's turn to be delivered.
    pub(super) fn complete_batch(&mut self, id: CallId) -> Flow {
        if self.calls.get(id)?.outcome_at().is_none() {
            return self.report(id, Fact::MapCompleted);
        }
        self.deliver(id).map(drop)
    }

    pub(super) fn batch_mut(&mut self, seq: Seq) -> Result<&mut Batch> {
        self.find_batch(seq).ok_or_else(|| bug("an item with no map"))
    }

    pub(super) fn find_batch(&mut self, seq: Seq) -> Option<&mut Batch> {
        let call = self.calls.find_mut(self.calls.opened_by(seq)?)?;
        if let KindState::Batch(batch) = &mut call.state { Some(batch) } else { None }
    }

    /// Whether a map or a race still waits for item `index`. It does not if another branch has won.
    pub fn awaits_item(&self, id: CallId, index: u64) -> bool {
        let batch = self.calls.find(id).filter(|call| !call.is_cancelled).and_then(OpenCall::batch);
        batch.is_some_and(|batch| batch.is_running(index) && !matches!(batch.race, Some(Race::Won { .. })))
    }

    pub(crate) fn item_ended(&mut self, id: CallId, index: u64, result: Option<Value>) {
        // The map may have been given up, or the race decided.
        let Some(seq) = self.calls.find(id).filter(|call| !call.is_cancelled).and_then(|it| it.seq().ok()) else {
            return;
        };
        let item = Frame { of: seq, index };
        let Some(batch) = self.find_batch(seq) else { return };
        match (batch.items.get(&index), &batch.race) {
            (Some(Item::Unwinding), _) => self.finish_setting_aside(item),
            (Some(Item::Running), Some(_)) => self.branch_ended(item, result),
            (Some(Item::Running), None) => self.close_item(item, result),
            _ => {}
        }
        self.tasks.wake(Task::Call(id));
        self.stall.note_progress(self.now);
    }

    /// Has an item's result recorded, or notes that it has raised.
    pub(super) fn close_item(&mut self, item: Frame, result: Option<Value>) {
        let Some(batch) = self.find_batch(item.of) else { return };
        batch.restarts.as_mut().map(|restarts| restarts.remove(&item.index));
        if let Some(result) = result {
            batch.items.insert(item.index, Item::Returned(result));
            self.begin_closing(Some(item), "an item returned".to_owned());
            return self.tasks.wake(Task::Item(item));
        }
        batch.items.remove(&item.index);
        batch.raised.insert(item.index);
        self.vacate(item);
    }

    pub(crate) fn run_item(&mut self, item: Frame) {
        let (Some(id), false) = (self.calls.opened_by(item.of), self.is_halted()) else { return };
        let returned = self.find_batch(item.of).and_then(|batch| batch.items.get(&item.index).cloned());
        let Some(Item::Returned(result)) = returned.filter(|_| self.is_drained(Some(item))) else { return };
        if self.snapshot(Task::Item(item)).is_ok() {
            self.snapshotted.remove(&Task::Item(item));
            let report = self.report_of(id, Fact::Item { index: item.index, result });
            if report.and_then(|report| self.put_off(id, report, Purpose::Item(item))).is_ok() {
                self.tasks.begin_io(Task::Item(item));
                let has_successor = self.find_batch(item.of).is_some_and(|batch| !batch.pending.is_empty());
                if has_successor && self.may_put_off_end(item) { self.vacate(item) } else { self.flush() }
            }
        }
    }

    pub(crate) fn take_item_receipt(&mut self, id: CallId, item: Frame, receipt: &Receipt) {
        let ended = self.find_batch(item.of).and_then(|batch| Some((batch.items.remove(&item.index)?, batch)));
        match (receipt, ended) {
            (Receipt::TooLate, _) => {
                let name = self.calls.find(id).map(|call| call.name().to_owned());
                self.fail(id, outlived(&name.unwrap_or_default()));
            }
            (Receipt::Unsettled, Some((_, batch))) => {
                batch.items.insert(item.index, Item::Unsettled);
                batch.dormant += 1;
            }
            (Receipt::Unsettled, None) => {}
            (_, ended) => {
                if let Some((Item::Returned(result), batch)) = ended {
                    batch.results.insert(item.index, result);
                }
                self.end_frame(item);
            }
        }
        self.vacate(item);
        self.tasks.wake(Task::Call(id));
        self.stall.note_progress(self.now);
    }

    /// Lets another item take the place of this one, if it is an item.
    pub(super) fn vacate(&mut self, item: Frame) {
        let Some(batch) = self.find_batch(item.of).filter(|batch| batch.placed.contains(&item.index)) else { return };
        batch.placed.remove(&item.index);
        self.offer_place(item.of);
    }

    /// Gives a free place to the first item that wants its own back. Failing that, the map hands out another item.
    fn offer_place(&mut self, map: Seq) {
        let has_room = |batch: &&mut Batch| batch.placed.len() < batch.limit;
        while let Some(index) = self.find_batch(map).filter(has_room).and_then(|batch| batch.rejoining.pop_front()) {
            let wants_it =
                |call: &OpenCall| call.must_rejoin && call.request.is_some() && call.activity == Activity::Idle;
            let item = Frame { of: map, index };
            if self.calls.inside(Some(item)).any(|id| self.calls.find(id).is_some_and(wants_it)) {
                self.take_place(item);
            }
        }
        self.tasks.wake_calls(self.calls.opened_by(map));
    }

    pub(super) fn give_up_places(&mut self, id: CallId) {
        let frames = self.calls.find(id).map(|call| call.place.frames.clone()).unwrap_or_default();
        frames.iter().for_each(|frame| self.vacate(*frame));
    }

    /// After a wait, takes back the places that the call's items gave up.
    pub(super) fn rejoin(&mut self, id: CallId) -> Flow {
        let call = self.calls.get(id)?;
        let Some(frames) = call.must_rejoin.then(|| call.place.frames.clone()) else { return Ok(()) };
        for item in frames.iter() {
            if let Some(batch) = self.find_batch(item.of).filter(|batch| !batch.has_room_for(item.index)) {
                batch.rejoining.push_back(item.index);
                return Err(Pause::Until(Activity::Idle));
            }
        }
        self.take_places(id);
        self.calls.get_mut(id)?.must_rejoin = false;
        Ok(())
    }

    /// Counts the items round a call as running, whether or not their maps have room.
    pub(crate) fn take_places(&mut self, id: CallId) {
        let frames = self.calls.find(id).map(|call| call.place.frames.clone()).unwrap_or_default();
        frames.iter().for_each(|item| self.take_place(*item));
    }

    fn take_place(&mut self, item: Frame) {
        let Some(batch) = self.find_batch(item.of) else { return };
        let is_unfinished = matches!(batch.items.get(&item.index), Some(Item::Running | Item::Returned(_)));
        if is_unfinished && batch.placed.insert(item.index) {
            // Any number of its calls may have been waiting for that.
            let wants_it =
                |id: &CallId| self.calls.find(*id).is_some_and(|it| it.must_rejoin && it.activity == Activity::Idle);
            self.tasks.wake_calls(self.calls.inside(Some(item)).filter(wants_it));
        }
    }
}
