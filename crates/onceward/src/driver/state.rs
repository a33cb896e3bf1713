//! What a driver knows: the calls that are open, and what each is doing.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use onceward_core::run::{self, CallKind, CallRecord, Frame, Replay, Tries};
use onceward_core::{Error, Seq, Timestamp, Value, Wait};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Place;
use super::adoption::Candidate;
use super::line::Line;
use super::meter::{Meter, Repeat};
use super::outbox::Letter;
use super::reconcile::{Inherited, Realism};
use super::rehearsal::Rehearsal;
use super::shift::Shift;
use super::stream::Stream;

pub(super) type SlotId = u64;

pub(super) struct State {
    pub(super) replay: Replay,
    /// The unclaimed calls that have been read for comparing.
    pub(super) candidates: HashMap<Seq, Arc<Candidate>>,
    /// Whether a call has been adopted by a guess.
    pub(super) has_guessed: bool,
    pub(super) slots: BTreeMap<SlotId, Slot>,
    pub(super) next_slot: SlotId,
    /// The slot of each open call that has a record.
    by_record: HashMap<Seq, SlotId>,
    /// How many slots are [`Activity::Held`].
    pub(super) held: usize,
    /// The items and turns that have begun and not ended.
    pub(super) frames: HashSet<Frame>,
    /// The frames whose code has ended, or the run itself, with how it did.
    pub(super) endings: BTreeMap<Option<Frame>, String>,
    pub(super) batches: HashMap<Seq, Batch>,
    pub(super) outbox: Vec<Letter>,
    /// Whether the last batch left letters behind.
    pub(super) overflows: bool,
    /// Reports that have no receipt yet.
    pub(super) unanswered: usize,
    /// When anything last moved, and how many times something has.
    pub(super) stirred: (Instant, u64),
    /// The length of the journal, when last heard of.
    pub(super) seen: Seq,
    pub(super) inherited: Inherited,
    pub(super) paused: bool,
    /// Whether there is a budget over the run.
    pub(super) is_metered: bool,
    /// The calls that a budget delays, by their names.
    pub(super) lines: HashMap<String, Line>,
    /// How often each call has been made since a wait last ended.
    pub(super) repeats: HashMap<Repeat, u32>,
    pub(super) stream: Stream,
    /// Set if a worker took the run.
    pub(super) shift: Option<Shift>,
    /// Set if this is a replay check.
    pub(super) rehearsal: Option<Rehearsal>,
    /// Set while a park is being written, which no new call may race.
    pub(super) parking: bool,
    pub(super) halted: Option<Error>,
    /// Whether the lease is over, so that nothing more can be written.
    pub(super) released: bool,
    /// Whether it has stopped waiting for the store.
    pub(super) gave_up: bool,
    /// Rings for those who wait on the run as a whole. Each slot has a bell of its own.
    pub(super) bell: Arc<Notify>,
    /// Rings for the supervisor.
    pub(super) alarm: Arc<Notify>,
}

/// An open call.
pub(super) struct Slot {
    pub(super) call: run::Call,
    /// See [`Call::compare_loosely`](super::Call::compare_loosely).
    pub(super) loosely: Option<Value>,
    pub(super) place: Place,
    pub(super) record: Option<CallRecord>,
    pub(super) meter: Meter,
    /// How many times the record has changed.
    pub(super) news: u64,
    pub(super) admission: Admission,
    pub(super) activity: Activity,
    pub(super) cancelled: bool,
    /// Whether it has already waited to be cancelled again, if it was cancelled on record.
    pub(super) has_lingered: bool,
    /// Whether a report of it has failed. It will make no other, so a driver that is leaving must not wait for one.
    pub(super) unheard: bool,
    pub(super) tries: Tries,
    /// Why its function last asked to be tried again.
    pub(super) excuse: Option<String>,
    /// What a loop declares about reality.
    pub(super) realism: Realism,
    pub(super) opened: Instant,
    /// When its function or lookup was last called.
    pub(super) called: Timestamp,
    pub(super) bell: Arc<Notify>,
}

/// What a call needs before it may go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admission {
    /// To be shown to be new.
    Unmatched,
    /// To go on record as standing in for this call.
    Kept(Seq),
    /// To go on record as having been made after all, so that later replays keep its place in the order.
    Excused { late: bool },
    /// Other code: another call has been taken for this one, which that entry opened.
    Contested(Seq),
    /// Nothing.
    Admitted,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Activity {
    /// Its next move is the agent's.
    Idle,
    /// It is executing, or will go on by itself.
    Busy,
    /// It is an effect with an attempt in flight.
    Affecting,
    /// It was cancelled on record, and waits to be cancelled again.
    Lingering,
    /// It may be a recorded call that has changed.
    Held,
    /// Its outcome waits for earlier ones to be delivered.
    Queued,
    /// It cannot go on without somebody outside the run.
    Waiting(Blocked),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Blocked {
    /// By something that the journal shows.
    OnRecord,
    /// By this.
    Wait(Box<Wait>),
}

/// A map that is handing out its items.
pub(super) struct Batch {
    pub(super) slot: SlotId,
    pub(super) limit: usize,
    pub(super) pending: VecDeque<u64>,
    /// The items with recorded calls. They go first.
    pub(super) unfinished: BTreeSet<u64>,
    /// The items that count towards the limit: those that have begun, and are neither waiting nor held.
    pub(super) running: HashSet<u64>,
    /// In a `first`, the branch that has won.
    pub(super) winner: Option<u64>,
    /// In a `first`, the branch that gets a head start, because its wait ended before the others' did.
    pub(super) favourite: Option<u64>,
}

impl Slot {
    fn is_unfinished_effect(&self) -> bool {
        self.call.key.kind == CallKind::Effect && self.outcome_at().is_none()
    }

    pub(super) fn outcome_at(&self) -> Option<Seq> {
        Some(self.record.as_ref()?.ended.as_ref()?.seq)
    }

    pub(super) fn frame(&self) -> Option<Frame> {
        self.call.key.site.frame
    }
}

impl State {
    pub(super) fn new(replay: Replay, seen: Seq) -> Self {
        Self {
            replay,
            candidates: HashMap::new(),
            has_guessed: false,
            seen,
            inherited: Inherited::default(),
            paused: false,
            is_metered: false,
            lines: HashMap::new(),
            repeats: HashMap::new(),
            stream: Stream::default(),
            shift: None,
            rehearsal: None,
            slots: BTreeMap::new(),
            next_slot: 0,
            by_record: HashMap::new(),
            held: 0,
            frames: HashSet::new(),
            endings: BTreeMap::new(),
            batches: HashMap::new(),
            outbox: Vec::new(),
            overflows: false,
            unanswered: 0,
            stirred: (Instant::now(), 0),
            parking: false,
            halted: None,
            released: false,
            gave_up: false,
            bell: Arc::default(),
            alarm: Arc::default(),
        }
    }

    pub(super) fn stir(&mut self) {
        self.stirred = (Instant::now(), self.stirred.1 + 1);
        if !self.endings.is_empty() || self.halted.is_some() {
            self.bell.notify_waiters();
        }
    }

    /// The first reason stands.
    pub(super) fn halt(&mut self, reason: Error) {
        self.halted.get_or_insert(reason);
        self.bell.notify_waiters();
        self.alarm.notify_one();
        self.ring(|_| true);
    }

    pub(super) fn ring(&self, which: impl Fn(&Slot) -> bool) {
        self.slots.values().filter(|slot| which(slot)).for_each(|slot| slot.bell.notify_waiters());
    }

    pub(super) fn set(&mut self, id: SlotId, activity: Activity) {
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.activity != activity) else { return };
        let was_held = std::mem::replace(&mut slot.activity, activity.clone()) == Activity::Held;
        self.held = self.held + usize::from(activity == Activity::Held) - usize::from(was_held);
        if matches!(activity, Activity::Held | Activity::Waiting(_)) {
            let place = slot.place.clone();
            place.frames.iter().for_each(|frame| self.vacate(*frame));
        }
        if matches!(activity, Activity::Held | Activity::Waiting(_) | Activity::Queued) {
            self.alarm.notify_one();
        }
        if was_held && self.held == 0 {
            self.ring(|slot| slot.call.key.kind == CallKind::Map);
        }
        self.stir();
    }

    /// Takes in the latest record of an open call.
    pub(super) fn learn(&mut self, id: SlotId, record: CallRecord) {
        self.note_settled(&record);
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.record.as_ref() != Some(&record)) else { return };
        if !slot.cancelled {
            self.replay.enqueue(&record);
        }
        self.by_record.insert(record.seq, id);
        if matches!(&record.ended, Some(it) if matches!(it.outcome, onceward_core::Outcome::Result(_))) {
            self.stream.finish(&record.key);
        }
        let effect = record.effect().map(|effect| (&effect.stage, effect.once.is_some()));
        let (affecting, has_once) =
            effect.map_or((false, false), |(stage, once)| (matches!(stage, run::Stage::InFlight { .. }), once));
        (slot.record, slot.news) = (Some(record), slot.news + 1);
        slot.bell.notify_waiters();
        if affecting {
            self.set(id, Activity::Affecting);
        } else if matches!(slot.activity, Activity::Waiting(_) | Activity::Affecting) {
            self.set(id, Activity::Busy);
        }
        if has_once && !affecting {
            self.ring(|slot| matches!(slot.activity, Activity::Waiting(_)));
        }
        self.stir();
    }

    /// Takes in a record that somebody else has changed.
    pub(super) fn hear(&mut self, record: CallRecord) {
        self.note_settled(&record);
        match self.by_record.get(&record.seq) {
            Some(id) => self.learn(*id, record),
            None => self.replay.update(record),
        }
    }

    /// Stops the calls in the branches that have lost a `first`. The entry that decides it stands for their
    /// cancellation.
    pub(super) fn withdraw(&mut self, losers: &[Frame]) {
        for slot in self.slots.values_mut().filter(|slot| losers.iter().any(|loser| slot.place.is_in(Some(*loser)))) {
            slot.cancelled = true;
            slot.bell.notify_waiters();
        }
    }

    /// Why nothing more may begin for a call, if nothing may.
    pub(super) fn unwanted(&self, id: SlotId) -> Option<Error> {
        match self.slots.get(&id) {
            Some(slot) if !slot.cancelled => self.too_late(&slot.place, &slot.call.key.site.name),
            _ => Some(Error::Stopped),
        }
    }

    /// Takes a call's outcome out of the order of delivery, and wakes the call whose turn it then is.
    pub(super) fn leave_order(&mut self, id: SlotId) {
        let Some((frame, Some(outcome))) = self.slots.get(&id).map(|slot| (slot.frame(), slot.outcome_at())) else {
            return;
        };
        self.replay.dequeue(frame, outcome);
        let next = self.replay.next_due(frame).and_then(|record| self.slots.get(self.by_record.get(&record)?));
        next.inspect(|slot| slot.bell.notify_waiters());
    }

    pub(super) fn close(&mut self, id: SlotId) {
        self.set(id, Activity::Idle);
        self.leave_order(id);
        self.leave_line(id);
        let Some(slot) = self.slots.remove(&id) else { return };
        self.replay.close(&slot.call.key.site);
        if let Some(record) = &slot.record {
            self.by_record.remove(&record.seq);
            self.batches.remove(&record.seq);
        }
        slot.bell.notify_waiters();
        self.stir();
    }

    /// Lets another item take the place of this one, if it is an item.
    pub(super) fn vacate(&mut self, item: Frame) {
        if let Some(batch) = self.batches.get_mut(&item.of)
            && batch.running.remove(&item.index)
        {
            let map = batch.slot;
            self.slots.get(&map).inspect(|slot| slot.bell.notify_waiters());
            self.bell.notify_waiters();
        }
    }

    /// Counts the items round `place` as running again, if their maps have room or `regardless` is set.
    pub(super) fn occupy(&mut self, place: &Place, regardless: bool) -> bool {
        let has_room = |item: &Frame| {
            self.batches.get(&item.of).is_none_or(|it| it.running.len() < it.limit || it.running.contains(&item.index))
        };
        if !regardless && !place.frames.iter().all(has_room) {
            return false;
        }
        for item in place.frames.iter().filter(|item| self.frames.contains(item)) {
            self.batches.get_mut(&item.of).map(|batch| batch.running.insert(item.index));
        }
        true
    }

    pub(super) fn begin_ending(&mut self, frame: Option<Frame>, how: String) {
        self.endings.insert(frame, how);
        self.ring(|slot| slot.place.is_in(frame));
        if self.replay.unclaimed_effect(frame).is_some() {
            self.alarm.notify_one();
        }
        self.stir();
    }

    pub(super) fn is_drained(&self, frame: Option<Frame>) -> bool {
        self.replay.unclaimed_effect(frame).is_none()
            && !self.slots.values().any(|slot| slot.is_unfinished_effect() && slot.place.is_in(frame))
    }

    pub(super) fn end_frame(&mut self, frame: Frame) {
        self.endings.remove(&Some(frame));
        self.frames.remove(&frame);
        self.replay.end_frame(frame);
        self.ring(|slot| slot.place.is_in(Some(frame)));
    }

    /// Why no new call may begin at `place`, if none may.
    pub(super) fn too_late(&self, place: &Place, name: &str) -> Option<Error> {
        if self.endings.contains_key(&None) {
            return Some(Error::Stopped);
        }
        let over = |frame: &Frame| !self.frames.contains(frame) || self.endings.contains_key(&Some(*frame));
        place.frames.iter().any(over).then(|| outlived(name))
    }
}

pub(super) fn outlived(name: &str) -> Error {
    Error::Invalid(format!("{name} outlived the turn or item that called it; await or cancel it before that returns"))
}
