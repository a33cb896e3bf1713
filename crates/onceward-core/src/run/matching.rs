//! Matching the calls of a resumed agent against those on record.
//!
//! A call is found by what it is, not by when it comes, so concurrent tasks may replay in any order. The price is that a
//! call with no match is ambiguous: it may be new, or it may be a recorded call whose arguments have changed. So it is
//! held until the recorded calls that it could be mistaken for have been claimed by somebody else. For a step those are
//! the calls of its name in its scope. For an effect they are all effects. If they never are, the run has diverged.
//!
//! Outcomes are handed over in journal order within each frame, so a race has the same winner on every replay. Frames
//! have no order among them: a replay skips those that have ended, so nothing may depend on it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{CallKey, CallKind, CallRecord, Frame, Progress, Site};
use crate::{Digest, Seq};

/// Which recorded call may stand for a call whose arguments match none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pairing {
    /// None.
    #[default]
    Exact,
    /// The one with the same place in the order of calls at its site.
    Keep,
    /// The same, if it is a loop that began at a version below this one.
    Upgrade(u32),
}

/// What a call turned out to be.
#[derive(Clone, Debug, PartialEq)]
pub enum Match {
    /// A recorded call.
    Recorded(Box<CallRecord>),
    /// A stand-in for the call that this entry opened. That must go on record before the outcome is used.
    Kept(Seq),
    /// None of them. It is new once it has no [`obstacle`](Replay::obstacle).
    Unmatched,
}

/// The progress of one process through a run's record.
#[derive(Clone, Debug, Default)]
pub struct Replay {
    unclaimed: BTreeMap<Seq, CallRecord>,
    by_key: HashMap<CallKey, Seq>,
    /// The unclaimed calls that stand for an effect.
    effects: BTreeSet<Seq>,
    /// The frame that each recorded map and loop is in.
    parents: HashMap<Seq, Option<Frame>>,
    lanes: HashMap<Option<Frame>, Lane>,
}

#[derive(Clone, Debug, Default)]
struct Lane {
    sites: HashMap<Site, Tally>,
    /// The outcomes still to be handed over: the entry of each, and the entry that opened its call.
    order: BTreeMap<Seq, Seq>,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    /// Every recorded call here, in order.
    recorded: Vec<Seq>,
    /// Those that are unclaimed, and that a new call could be mistaken for.
    expected: BTreeSet<Seq>,
    made: usize,
    identical: HashMap<(CallKind, Digest), u64>,
    open: usize,
    overlapped: bool,
}

impl Replay {
    /// Starts a replay of these calls, which come oldest first.
    pub fn new(records: impl IntoIterator<Item = CallRecord>) -> Self {
        let mut replay = Self::default();
        for record in records {
            let seq = record.seq;
            let holds_calls = matches!(record.progress, Progress::Map(_) | Progress::Loop(_));
            if holds_calls {
                replay.parents.insert(seq, record.key.site.frame);
            }
            if record.last_effect().is_some() {
                replay.effects.insert(seq);
            }
            if !record.excused {
                replay.enqueue(&record);
                let tally = replay.tally(&record.key.site);
                tally.recorded.push(seq);
                if holds_calls || record.ended.is_some() || record.last_effect().is_some() {
                    tally.expected.insert(seq);
                }
            }
            replay.by_key.extend(record.keys().map(|key| (key.clone(), seq)));
            replay.unclaimed.insert(seq, record);
        }
        replay
    }

    /// Notes that the agent has made a call. Returns its identity, and how many calls came before it at its site.
    pub fn open(&mut self, kind: CallKind, site: Site, digest: Digest) -> (CallKey, usize) {
        let tally = self.tally(&site);
        tally.overlapped = tally.open > 0;
        tally.open += 1;
        tally.made += 1;
        let identical = tally.identical.entry((kind, digest)).or_default();
        *identical += 1;
        (CallKey { kind, site, digest, count: *identical - 1 }, tally.made - 1)
    }

    /// Notes that the agent no longer waits for a call.
    pub fn close(&mut self, site: &Site) {
        if let Some(tally) = self.lanes.get_mut(&site.frame).and_then(|lane| lane.sites.get_mut(site)) {
            tally.open = tally.open.saturating_sub(1);
        }
    }

    /// Whether the calls open at `site` have overlapped with others there.
    pub fn overlapped(&self, site: &Site) -> bool {
        self.tally_of(site).is_some_and(|tally| tally.overlapped)
    }

    /// Tells what a call is, and claims the recorded call that it matches.
    pub fn claim(&mut self, key: &CallKey, ordinal: usize, pairing: Pairing) -> Match {
        if let Some(record) = self.by_key.get(key).copied().and_then(|seq| self.take(seq)) {
            return Match::Recorded(Box::new(record));
        }
        let partner = self.partner(key, ordinal, pairing).and_then(|seq| self.take(seq));
        partner.map_or(Match::Unmatched, |record| Match::Kept(record.seq))
    }

    /// The unclaimed call that keeps a call with no match from being taken as new.
    pub fn obstacle(&self, key: &CallKey) -> Option<Seq> {
        let namesake = self.tally_of(&key.site).and_then(|tally| tally.expected.first());
        namesake.or(self.effects.first().filter(|_| key.kind == CallKind::Effect)).copied()
    }

    /// Whether claiming `key` has left none of the calls that it was holding others back with.
    pub fn cleared_by(&self, key: &CallKey) -> bool {
        let none_here = self.tally_of(&key.site).is_none_or(|tally| tally.expected.is_empty());
        none_here || (key.kind != CallKind::Step && self.effects.is_empty())
    }

    /// The first unclaimed effect in `frame`, or in the whole run. While there is one, the frame may not end.
    pub fn unclaimed_effect(&self, frame: Option<Frame>) -> Option<Seq> {
        let inside = |seq: &Seq| frame.is_none_or(|frame| self.frames_of(*seq).any(|it| it == frame));
        self.effects.iter().copied().find(inside)
    }

    /// The items of a map that have recorded calls and have not ended.
    pub fn unfinished_items(&self, map: Seq) -> BTreeSet<u64> {
        self.lanes.keys().flatten().filter(|frame| frame.of == map).map(|frame| frame.index).collect()
    }

    /// Stops expecting the calls inside a map or loop that has been cancelled again.
    pub fn excuse_inside(&mut self, call: Seq) {
        let inside = |seq: &Seq| self.frames_of(*seq).any(|frame| frame.of == call);
        self.effects = self.effects.iter().copied().filter(|seq| !inside(seq)).collect();
    }

    /// Forgets a frame that has ended.
    pub fn end_frame(&mut self, frame: Frame) {
        self.lanes.remove(&Some(frame));
    }

    /// Gives a call's outcome its place in the order, if it has an outcome that the agent will see.
    pub fn enqueue(&mut self, record: &CallRecord) {
        if let (Some(ended), true, None) = (&record.ended, record.ordered, record.cancelled) {
            self.lanes.entry(record.key.site.frame).or_default().order.insert(ended.seq, record.seq);
        }
    }

    /// Takes the outcome in entry `outcome` out of the order: the agent has it, or no longer wants it.
    pub fn dequeue(&mut self, frame: Option<Frame>, outcome: Seq) {
        if let Some(lane) = self.lanes.get_mut(&frame) {
            lane.order.remove(&outcome);
        }
    }

    /// Whether no outcome in `frame` comes before the one in entry `outcome`.
    pub fn is_due(&self, frame: Option<Frame>, outcome: Seq) -> bool {
        self.lanes.get(&frame).is_none_or(|lane| lane.order.range(..outcome).next().is_none())
    }

    /// The call whose outcome is next in `frame`.
    pub fn next_due(&self, frame: Option<Frame>) -> Option<Seq> {
        self.lanes.get(&frame)?.order.values().next().copied()
    }

    /// The call whose outcome is next in `frame`, if the agent has not made it.
    pub fn blocker(&self, frame: Option<Frame>) -> Option<Seq> {
        self.next_due(frame).filter(|seq| self.unclaimed.contains_key(seq))
    }

    /// Gives up on the unclaimed calls that come before entry `outcome` in `frame`, unless they are effects. Their
    /// namesakes go too, so that a step which the code has dropped costs one grace and not one for each call of it.
    pub fn skip(&mut self, frame: Option<Frame>, outcome: Seq) -> bool {
        let Some(lane) = self.lanes.get_mut(&frame) else { return false };
        let site = |seq: &Seq| self.unclaimed.get(seq).filter(|_| !self.effects.contains(seq)).map(|it| &it.key.site);
        let dropped: Vec<_> = lane.order.range(..outcome).map_while(|(_, seq)| site(seq)).collect();
        lane.order.retain(|_, seq| site(seq).is_none_or(|site| !dropped.contains(&site)));
        !dropped.is_empty()
    }

    fn partner(&self, key: &CallKey, ordinal: usize, pairing: Pairing) -> Option<Seq> {
        let tally = self.tally_of(&key.site)?;
        let record = self.unclaimed.get(tally.recorded.get(ordinal).filter(|seq| tally.expected.contains(seq))?)?;
        let allowed = match (pairing, &record.progress) {
            (Pairing::Keep, _) => key.kind != CallKind::Effect,
            (Pairing::Upgrade(version), Progress::Loop(turns)) => turns.first_version < version,
            _ => false,
        };
        (allowed && record.key.kind == key.kind && !record.overlapped).then_some(record.seq)
    }

    fn take(&mut self, seq: Seq) -> Option<CallRecord> {
        let record = self.unclaimed.remove(&seq)?;
        for key in record.keys() {
            self.by_key.remove(key);
        }
        self.effects.remove(&seq);
        self.tally(&record.key.site).expected.remove(&seq);
        // It has no place yet if it was excused or skipped.
        self.enqueue(&record);
        Some(record)
    }

    fn frames_of(&self, unclaimed: Seq) -> impl Iterator<Item = Frame> {
        let innermost = self.unclaimed.get(&unclaimed).and_then(|record| record.key.site.frame);
        std::iter::successors(innermost, |frame| *self.parents.get(&frame.of)?)
    }

    fn tally_of(&self, site: &Site) -> Option<&Tally> {
        self.lanes.get(&site.frame)?.sites.get(site)
    }

    fn tally(&mut self, site: &Site) -> &mut Tally {
        self.lanes.entry(site.frame).or_default().sites.entry(site.clone()).or_default()
    }
}
