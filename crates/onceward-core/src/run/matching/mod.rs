//! Matching the calls of a resumed agent against those on record.
//!
//! A call is found by what it is, not by when it comes, so concurrent tasks may replay in any order. A recorded call that
//! the agent has made again is *claimed*.
//!
//! Suppose the journal has `search("a")`, and today's code calls `search("b")`. That may be a new call, or the recorded
//! one with changed arguments. So it *stalls* until `search("a")` has been claimed, and if that never happens, the run
//! has diverged. A step stalls behind the recorded calls of its name in its scope. An effect or a question stalls behind
//! all recorded effects and questions.
//!
//! A deploy can also change a call's identity and leave its meaning: a class gains a field with a default, or a
//! function moves. So before a call stalls, the driver compares its arguments with those of its
//! [candidates](Replay::candidates), and it may [adopt](Replay::adopt) one.
//!
//! Outcomes are handed over in journal order within each frame, so a race has the same winner on every replay. Frames
//! have no order among them: a replay skips those that have ended, so nothing may depend on it.

mod fingerprint;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::{CallKey, CallKind, CallRecord, Frame, HashMap, HashSet, Progress, Site, pick_function};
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
    /// A stand-in for this call. That must go on record before the outcome is used.
    Kept(Box<CallRecord>),
    /// The call that this entry opened, which another call has adopted by a wrong guess. The run has diverged.
    Contested(Seq),
    /// None of them. It is new once it has no [`obstacle`](Replay::obstacle).
    Unmatched,
}

/// How many calls came before one at its site.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    of_all: usize,
    /// Of those with its digest. Calls that were recorded with no fingerprint or qualified name are counted so.
    of_digest: u64,
}

/// The progress of one process through a run's record.
#[derive(Clone, Debug, Default)]
pub struct Replay {
    unclaimed: BTreeMap<Seq, Box<CallRecord>>,
    by_key: HashMap<CallKey, Seq>,
    /// The identities of calls that have been claimed under another one. No later call may take them.
    spent: HashSet<CallKey>,
    /// The identities of the calls that have been adopted by a guess, and the entries that opened them.
    guessed: HashMap<CallKey, Seq>,
    /// For each name that today's code is known to give to several functions, their qualified names.
    defined: HashMap<String, BTreeSet<String>>,
    /// The qualified names that are on record.
    recorded_functions: HashSet<String>,
    /// For each frame, the recorded calls that are in it at any depth. Some may have been claimed.
    inside: BTreeMap<Frame, BTreeSet<Seq>>,
    /// For each frame that has recorded effects or questions at any depth, those of them that are unclaimed.
    effects_in: BTreeMap<Frame, BTreeSet<Seq>>,
    /// How many of them each map or loop has.
    effects_under: HashMap<Seq, usize>,
    /// The unclaimed calls that stand for an effect or a question.
    effects: BTreeSet<Seq>,
    /// Steps and loops before this entry pair as if they had asked for [`Pairing::Keep`].
    keep_before: Option<Seq>,
    /// The frame that each recorded map and loop is in.
    parents: HashMap<Seq, Option<Frame>>,
    /// The strand of each recorded call that is in one.
    strands: HashMap<Seq, String>,
    lanes: BTreeMap<Option<Frame>, Lane>,
}

#[derive(Clone, Debug, Default)]
struct Lane {
    sites: HashMap<Site, Tally>,
    /// The outcomes still to be handed over: the entry of each, and the entry that opened its call.
    order: BTreeMap<Seq, Seq>,
    /// The unclaimed calls here that are effects or questions, or have some inside. No later outcome is handed over until
    /// they have been made: it might have the agent give up a task that is only slow to get to them. Each has the
    /// entry after which it was made, and the entry that opened it.
    unmade: BTreeSet<(Seq, Seq)>,
    /// The latest outcome whose call has been closed.
    closed: Seq,
    /// The latest outcome that has been handed over.
    handed: Option<Seq>,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    /// Every recorded call here, in order.
    recorded: Vec<Seq>,
    /// Those that are unclaimed, and that a new call could be mistaken for.
    expected: BTreeSet<Seq>,
    /// Those that are unclaimed, by their counts.
    by_count: HashMap<u64, BTreeSet<Seq>>,
    made: usize,
    identical: HashMap<(CallKind, Digest, Option<Digest>, Option<String>), u64>,
    by_digest: HashMap<(CallKind, Digest), u64>,
    open: usize,
    overlapped: bool,
}

impl Replay {
    /// The name of the step that stands, in the order of delivery, for an error out of a map or a loop.
    pub const RAISED: &str = "onceward.raised";

    /// The name under which the language's own timers are recorded.
    pub const PLAIN_TIMER: &str = "onceward.timer";

    /// Starts a replay of these calls, which come oldest first.
    pub fn new(records: impl IntoIterator<Item = CallRecord>, keep_before: Option<Seq>) -> Self {
        let mut replay = Self { keep_before, ..Self::default() };
        replay.expect(records);
        replay
    }

    /// Starts `frame` again, with these calls to replay in it.
    pub fn expect_again(&mut self, frame: Frame, records: impl IntoIterator<Item = CallRecord>) {
        self.lanes.remove(&Some(frame));
        self.expect(records);
    }

    fn expect(&mut self, records: impl IntoIterator<Item = CallRecord>) {
        let mut binding = Vec::new();
        for record in records {
            let seq = record.seq;
            self.strands.extend(record.key.site.strand.clone().map(|strand| (seq, strand)));
            if has_frames(&record) {
                self.parents.insert(seq, record.key.site.frame);
            }
            binding.extend(record.is_binding().then_some(seq));
            self.enqueue(&record);
            let tally = self.tally(&record.key.site);
            if !record.excused {
                tally.recorded.push(seq);
                if is_expected(&record) {
                    tally.expected.insert(seq);
                }
            }
            tally.by_count.entry(record.key.count).or_default().insert(seq);
            if let Some(function) = record.key.qualified.as_ref().filter(|it| !self.recorded_functions.contains(*it)) {
                self.recorded_functions.insert(function.clone());
            }
            self.by_key.extend(record.keys().map(|key| (key.clone(), seq)));
            for frame in std::iter::successors(record.key.site.frame, |frame| *self.parents.get(&frame.of)?) {
                self.inside.entry(frame).or_default().insert(seq);
            }
            self.unclaimed.insert(seq, Box::new(record));
        }
        for seq in binding {
            self.effects.insert(seq);
            let frames: Vec<_> = self.frames_of(seq).collect();
            for frame in &frames {
                self.effects_in.entry(*frame).or_default().insert(seq);
                *self.effects_under.entry(frame.of).or_default() += 1;
            }
            let calls = frames.iter().map(|frame| frame.of).chain([seq]).filter_map(|seq| self.unclaimed.get(&seq));
            for call in calls.filter(|call| call.ordered && !call.excused) {
                self.lanes.entry(call.key.site.frame).or_default().unmade.insert(place_of(call));
            }
        }
    }

    /// Notes that the agent has made a call, and returns `key` with its count. `namesakes` are the qualified names of
    /// the other functions that are defined under its name.
    pub fn open(&mut self, mut key: CallKey, namesakes: &[String]) -> (CallKey, Position) {
        if !self.unclaimed.is_empty() && !namesakes.is_empty() {
            self.defined
                .entry(key.site.name.clone())
                .or_default()
                .extend(namesakes.iter().chain(&key.qualified).cloned());
        }
        let identity = (key.kind, key.digest, key.fingerprint, key.qualified.clone());
        let tally = self.tally(&key.site);
        tally.overlapped = tally.open > 0;
        tally.open += 1;
        tally.made += 1;
        key.count = tally.identical.get(&identity).copied().unwrap_or(0);
        let with_digest = tally.by_digest.entry((key.kind, key.digest)).or_default();
        *with_digest += 1;
        let position = Position { of_all: tally.made - 1, of_digest: *with_digest - 1 };
        while self.spent.contains(&key) && !self.guessed.contains_key(&key) {
            key.count += 1;
        }
        self.tally(&key.site).identical.insert(identity, key.count + 1);
        (key, position)
    }

    /// Expects `record` again, if the call that has just claimed it cannot be the one that made it: the record was still
    /// open when an effect or a question was made, and the code has yet to get there. Returns whether it does.
    pub fn give_back(&mut self, record: &CallRecord) -> bool {
        let CallKey { kind, digest, fingerprint, qualified, count, site } = record.key.clone();
        let Some(Lane { sites, unmade, .. }) = self.lanes.get_mut(&site.frame) else { return false };
        let made = sites.get_mut(&site).and_then(|it| it.identical.get_mut(&(kind, digest, fingerprint, qualified)));
        let Some(made) = made.filter(|made| **made == count + 1 && !unmade.is_empty()) else { return false };
        *made = count;
        self.expect([record.clone()]);
        true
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
    pub fn claim(&mut self, key: &CallKey, position: Position, pairing: Pairing) -> Match {
        if let Some(seq) = self.guessed.get(key) {
            return Match::Contested(*seq);
        } else if self.unclaimed.is_empty() {
            return Match::Unmatched;
        }
        let unrefined = || CallKey { fingerprint: None, qualified: None, count: position.of_digest, ..key.clone() };
        let found = self.by_key.get(key).or_else(|| self.by_key.get(&key.is_refined().then(unrefined)?)).copied();
        if let Some(record) = found.and_then(|seq| self.take(seq, key)) {
            return Match::Recorded(record);
        }
        let partner = self.partner(key, position.of_all, pairing).and_then(|seq| self.take(seq, key));
        partner.map_or(Match::Unmatched, Match::Kept)
    }

    /// The unclaimed calls that a call with no match could be, should their arguments agree with its own. They come
    /// oldest first, from `after` that entry.
    pub fn candidates<'a>(&'a self, key: &'a CallKey, after: Seq) -> impl Iterator<Item = &'a CallRecord> {
        let counted_alike = self.tally_of(&key.site).and_then(|tally| tally.by_count.get(&key.count));
        let records = counted_alike
            .into_iter()
            .flat_map(move |it| it.range(after.next()..))
            .filter_map(|seq| self.unclaimed.get(seq).map(Box::as_ref));
        records.filter(|record| record.key.kind == key.kind && self.is_of_same_function(record, key) == Some(true))
    }

    /// Claims the candidate that entry `seq` opened, unless another call has. It `is_a_guess` if today's code could
    /// still make that call exactly as it was recorded. Should it do so, that call is [contested](Match::Contested).
    pub fn adopt(&mut self, seq: Seq, key: &CallKey, is_a_guess: bool) -> Option<CallRecord> {
        let record = self.take(seq, key)?;
        self.guessed.extend(is_a_guess.then(|| (record.key.clone(), seq)));
        Some(*record)
    }

    /// Whether the function that made `record` is the one that makes the call `key`, if that can be told.
    fn is_of_same_function(&self, record: &CallRecord, key: &CallKey) -> Option<bool> {
        let Some((recorded, own)) = record.key.qualified.as_ref().zip(key.qualified.as_ref()) else {
            return Some(true);
        };
        let Some(defined) = self.defined.get(&key.site.name).filter(|_| recorded != own) else { return Some(true) };
        let pick = |among: &dyn Fn(&&String) -> bool| {
            let defined: Vec<_> = defined.iter().chain([own]).filter(among).map(|it| Some(it.as_str())).collect();
            pick_function(Some(recorded), &defined).map(|at| defined[at] == Some(own))
        };
        // A function that is on record under its present name is not the one that has been renamed.
        pick(&|_| true).or_else(|| pick(&|it| !self.recorded_functions.contains(*it)))
    }

    /// The unclaimed call that keeps a call with no match from being taken as new.
    pub fn obstacle(&self, key: &CallKey) -> Option<Seq> {
        let may_be_it =
            |seq: &&Seq| self.unclaimed.get(seq).is_none_or(|it| self.is_of_same_function(it, key) != Some(false));
        let namesake = self.tally_of(&key.site).and_then(|tally| tally.expected.iter().find(may_be_it));
        let binding = matches!(key.kind, CallKind::Effect | CallKind::Question) && key.site.undoes.is_none();
        let own: Vec<_> = std::iter::successors(key.site.frame, |frame| *self.parents.get(&frame.of)?).collect();
        // Map items replay in any order. So an item that has effects on record does not wait for the other items' effects
        // to be replayed: if they share a lock, that would deadlock.
        let is_sibling =
            |frame: Frame| own.iter().any(|it| it.of == frame.of && *it != frame && self.effects_in.contains_key(it));
        let obstructs =
            |seq: &&Seq| self.strands.get(seq) == key.site.strand.as_ref() && !self.frames_of(**seq).any(is_sibling);
        let effect = || self.effects.iter().take_while(|_| binding).find(obstructs);
        namesake.or_else(effect).copied()
    }

    /// Takes in news of a recorded call that the agent has not made yet.
    pub fn update(&mut self, record: CallRecord) {
        if self.unclaimed.contains_key(&record.seq) {
            self.enqueue(&record);
            self.unclaimed.insert(record.seq, Box::new(record));
        }
    }

    /// The first call that a replay is expected to make, and has not.
    pub fn first_unclaimed(&self) -> Option<Seq> {
        let due = |record: &&CallRecord| is_expected(record) && !record.excused && record.cancelled.is_none();
        let is_the_agents = |record: &&CallRecord| ![Self::RAISED, Self::PLAIN_TIMER].contains(&&*record.key.site.name);
        self.unclaimed.values().map(Box::as_ref).filter(due).find(is_the_agents).map(|record| record.seq)
    }

    /// Whether the order has an outcome whose call the agent has not made yet.
    pub fn has_unclaimed_outcomes(&self) -> bool {
        let is_awaited = |seq: &Seq| self.unclaimed.get(seq).is_some_and(|record| !record.excused);
        !self.unclaimed.is_empty() && self.lanes.values().flat_map(|lane| lane.order.values()).any(is_awaited)
    }

    /// Whether a person has said, since entry `seq`, that the code has changed and the run is to go on all the same.
    pub fn is_kept(&self, seq: Seq) -> bool {
        self.keep_before.is_some_and(|before| seq < before)
    }

    /// Whether any branch of a `first` has an effect that has begun, and is unclaimed.
    pub fn has_begun_effects(&self, first: Seq) -> bool {
        let has_begun = |seq: &Seq| self.unclaimed.get(seq).is_some_and(|record| record.last_effect().is_some());
        self.effects_in.range(Frame::all_of(first)).flat_map(|(_, effects)| effects).any(has_begun)
    }

    /// The branches of a `first` whose waits have all ended, with those that were ready soonest first. A race inside a
    /// branch counts as one wait, which ends when any of its own branches is ready.
    pub fn ready_branches(&self, first: Seq) -> Vec<u64> {
        self.ready_since(first).into_iter().map(|(_, index)| index).collect()
    }

    /// Each of the ready branches, after the entry that made it so.
    fn ready_since(&self, first: Seq) -> BTreeSet<(Seq, u64)> {
        let is_open_race = |call: &Seq| {
            let is_open = |record: &CallRecord| matches!(&record.progress, Progress::Map(map) if map.winner.is_none());
            self.unclaimed.get(call).is_some_and(|record| record.key.kind == CallKind::First && is_open(record))
        };
        let (mut ready, mut races) = (BTreeMap::<u64, Option<Seq>>::new(), BTreeMap::new());
        let waits = self.unclaimed_in(Frame::all_of(first)).filter(|(_, it)| matches!(it.progress, Progress::Wait(_)));
        for (branch, record) in waits {
            let around = self.frames_of(record.seq).map(|frame| frame.of).take_while(|call| *call != first);
            let ended = match around.filter(is_open_race).last() {
                Some(race) => *races.entry(race).or_insert_with(|| self.ready_since(race).first().map(|it| it.0)),
                None => {
                    let closed = record.entries.last().copied().filter(|_| record.open_wait().is_none());
                    record.ended.as_ref().map(|it| it.seq).or(closed)
                }
            };
            let so_far = ready.entry(branch.index).or_insert(ended);
            *so_far = so_far.zip(ended).map(|(a, b)| a.max(b));
        }
        ready.into_iter().filter_map(|(index, ended)| Some((ended?, index))).collect()
    }

    /// Stops expecting the calls in a branch that has lost, other than its effects.
    pub fn withdraw(&mut self, branch: Frame) {
        self.excuse(branch..=branch, |record| record.last_effect().is_none());
    }

    /// Whether claiming `key` may have let stalled calls go on.
    pub fn cleared_by(&self, key: &CallKey) -> bool {
        key.kind != CallKind::Step
            || self.defined.get(&key.site.name).is_some_and(|defined| defined.len() > 1)
            || self.tally_of(&key.site).is_none_or(|tally| tally.expected.is_empty())
    }

    /// Whether `item` would only stall if it began now, behind the recorded effects of other items of its map.
    pub fn is_early(&self, item: Frame) -> bool {
        !self.effects_in.contains_key(&item) && self.effects_under.get(&item.of).is_some_and(|count| *count > 0)
    }

    /// The first unclaimed effect in `frame`, or in the whole run. While there is one, the frame may not end.
    pub fn unclaimed_effect(&self, frame: Option<Frame>) -> Option<Seq> {
        let strand = frame.and_then(|frame| self.strands.get(&frame.of));
        let effects = frame.map_or(Some(&self.effects), |frame| self.effects_in.get(&frame))?;
        effects.iter().find(|seq| self.strands.get(seq) == strand).copied()
    }

    /// The items of a map that have recorded calls and have not ended. Those with effects come first.
    pub fn unfinished_items(&self, map: Seq) -> Vec<u64> {
        let (first, last) = Frame::all_of(map).into_inner();
        let mut items: Vec<_> = self.lanes.range(Some(first)..=Some(last)).flat_map(|(item, _)| item).collect();
        items.sort_unstable_by_key(|item| (!self.effects_in.contains_key(item), item.index));
        items.into_iter().map(|item| item.index).collect()
    }

    /// Stops expecting the calls inside a map or loop that has been cancelled again.
    pub fn excuse_inside(&mut self, call: Seq) {
        self.excuse(Frame::all_of(call), |_| true);
    }

    /// The unclaimed calls that are in `frames` at any depth, each with its one of those frames.
    fn unclaimed_in(&self, frames: RangeInclusive<Frame>) -> impl Iterator<Item = (Frame, &CallRecord)> {
        let calls = self.inside.range(frames).flat_map(|(frame, calls)| calls.iter().map(|seq| (*frame, seq)));
        calls.filter_map(|(frame, seq)| Some((frame, self.unclaimed.get(seq)?.as_ref())))
    }

    fn excuse(&mut self, frames: RangeInclusive<Frame>, which: impl Fn(&CallRecord) -> bool) {
        let chosen = self.unclaimed_in(frames).filter(|(_, record)| which(record));
        for seq in chosen.map(|(_, record)| record.seq).collect::<Vec<_>>() {
            self.unbind(seq);
            self.unclaimed.entry(seq).and_modify(|record| record.excused = true);
        }
    }

    /// Forgets the calls on record in a turn that is to start again.
    pub fn restart(&mut self, turn: Frame) {
        let dropped: Vec<_> = self.unclaimed_in(turn..=turn).map(|(_, record)| record.seq).collect();
        dropped.iter().for_each(|seq| self.unbind(*seq));
        for record in dropped.iter().filter_map(|seq| self.unclaimed.remove(seq)) {
            for key in record.keys() {
                self.by_key.remove(key);
            }
            self.lanes.remove(&record.key.site.frame);
        }
    }

    /// Forgets a frame that has ended, and the effects of its strands, which it did not wait for.
    pub fn end_frame(&mut self, frame: Frame) {
        if self.effects_in.get(&frame).is_some_and(|effects| !effects.is_empty()) {
            self.excuse(frame..=frame, |_| true);
        }
        self.lanes.remove(&Some(frame));
        self.inside.remove(&frame);
    }

    /// Whether a call has been made in `frame`, or is on record there.
    pub fn has_calls_in(&self, frame: Frame) -> bool {
        self.lanes.contains_key(&Some(frame))
    }

    /// Gives a call's outcome its place in the order, if it has an outcome that the agent will see.
    pub fn enqueue(&mut self, record: &CallRecord) {
        if let (Some(ended), true, None) = (&record.ended, record.ordered && !record.excused, record.cancelled) {
            self.lanes.entry(record.key.site.frame).or_default().order.insert(ended.seq, record.seq);
        }
    }

    /// Notes that the agent is being given the outcome in entry `outcome`.
    pub fn hand_over(&mut self, frame: Option<Frame>, outcome: Seq) {
        self.lanes.entry(frame).and_modify(|lane| lane.handed = lane.handed.max(Some(outcome)));
    }

    /// Whether the agent has been given a later outcome than this call's.
    pub fn is_late(&self, record: &CallRecord) -> bool {
        let handed = self.lanes.get(&record.key.site.frame).and_then(|lane| lane.handed);
        record.ended.as_ref().is_some_and(|ended| Some(ended.seq) < handed)
    }

    /// Takes the outcome in entry `outcome` out of the order: the agent has it, or no longer wants it.
    pub fn dequeue(&mut self, frame: Option<Frame>, outcome: Seq) {
        if let Some(lane) = self.lanes.get_mut(&frame) {
            lane.order.remove(&outcome);
            lane.closed = lane.closed.max(outcome);
        }
    }

    /// The latest outcome in `frame` that the agent has had, or no longer wants.
    pub fn latest_closed(&self, frame: Option<Frame>) -> Seq {
        self.lanes.get(&frame).map(|lane| lane.closed).unwrap_or_default()
    }

    /// Whether nothing in `frame` has to come before the outcome in entry `outcome`.
    pub fn is_due(&self, frame: Option<Frame>, outcome: Seq) -> bool {
        let Some(Lane { order, unmade, .. }) = self.lanes.get(&frame) else { return true };
        order.range(..outcome).next().is_none() && unmade.first().is_none_or(|(after, _)| *after >= outcome)
    }

    /// The call that has to come next in `frame`, if the agent has not made it.
    pub fn blocker(&self, frame: Option<Frame>) -> Option<Seq> {
        let Lane { order, unmade, .. } = self.lanes.get(&frame)?;
        let (outcome, next) = order.first_key_value().unzip();
        let earlier = unmade.first().filter(|(after, _)| outcome.is_none_or(|outcome| after < outcome));
        earlier.map(|(_, call)| call).or(next).copied().filter(|seq| self.unclaimed.contains_key(seq))
    }

    /// Gives up on the unclaimed calls that come before entry `outcome` in `frame`, if `has_name` accepts them and they are
    /// not effects. Their namesakes go too, so that a dropped step costs one grace and not one for each call of it.
    pub fn skip(&mut self, frame: Option<Frame>, outcome: Seq, has_name: impl Fn(&str) -> bool) -> bool {
        let Some(lane) = self.lanes.get_mut(&frame) else { return false };
        let site = |seq: &Seq| self.unclaimed.get(seq).filter(|_| !self.effects.contains(seq)).map(|it| &it.key.site);
        let dropped: Vec<_> =
            lane.order.range(..outcome).map_while(|(_, seq)| site(seq).filter(|it| has_name(&it.name))).collect();
        lane.order.retain(|_, seq| site(seq).is_none_or(|site| !dropped.contains(&site)));
        !dropped.is_empty()
    }

    /// Lets the outcome in entry `outcome` go ahead of the effects and questions that were made before it, if only those
    /// are in its way. An answer that was corrected, for one, is recorded after the calls that follow from it.
    pub fn let_overtake(&mut self, frame: Option<Frame>, outcome: Seq) -> bool {
        let is_next = |lane: &&mut Lane| lane.order.range(..outcome).next().is_none();
        let Some(Lane { unmade, .. }) = self.lanes.get_mut(&frame).filter(is_next) else { return false };
        let before = unmade.len();
        unmade.retain(|(after, _)| *after >= outcome);
        unmade.len() < before
    }

    fn partner(&self, key: &CallKey, ordinal: usize, pairing: Pairing) -> Option<Seq> {
        let tally = self.tally_of(&key.site)?;
        let record = self.unclaimed.get(tally.recorded.get(ordinal).filter(|seq| tally.expected.contains(seq))?)?;
        let allowed = match (pairing, &record.progress) {
            _ if !matches!(key.kind, CallKind::Step | CallKind::Loop) => false,
            _ if self.is_kept(record.seq) => true,
            (Pairing::Keep, _) => true,
            (Pairing::Upgrade(version), Progress::Loop(turns)) => turns.first_version < version,
            _ => false,
        };
        let is_alike = record.key.kind == key.kind && self.is_of_same_function(record, key) == Some(true);
        (allowed && is_alike && !record.overlapped).then_some(record.seq)
    }

    fn take(&mut self, seq: Seq, under: &CallKey) -> Option<Box<CallRecord>> {
        self.unbind(seq);
        let record = self.unclaimed.remove(&seq)?;
        for key in record.keys() {
            self.by_key.remove(key);
        }
        self.spent.extend(record.keys().filter(|key| *key != under).cloned());
        let tally = self.tally(&record.key.site);
        tally.expected.remove(&seq);
        tally.by_count.get_mut(&record.key.count).map(|unclaimed| unclaimed.remove(&seq));
        // It has no place yet if it was skipped.
        self.enqueue(&record);
        Some(record)
    }

    /// Stops expecting an unclaimed effect.
    fn unbind(&mut self, seq: Seq) {
        if let Some(record) = self.unclaimed.get(&seq) {
            self.lanes.get_mut(&record.key.site.frame).map(|lane| lane.unmade.remove(&place_of(record)));
        }
        if self.effects.remove(&seq) {
            for frame in self.frames_of(seq).collect::<Vec<_>>() {
                self.effects_in.entry(frame).or_default().remove(&seq);
                self.effects_under.entry(frame.of).and_modify(|count| *count -= 1);
            }
        }
    }

    fn frames_of(&self, unclaimed: Seq) -> impl Iterator<Item = Frame> {
        let innermost = self.unclaimed.get(&unclaimed).and_then(|record| record.key.site.frame);
        std::iter::successors(innermost, |frame| *self.parents.get(&frame.of)?)
    }

    fn tally_of(&self, site: &Site) -> Option<&Tally> {
        self.lanes.get(&site.frame)?.sites.get(site)
    }

    fn tally(&mut self, site: &Site) -> &mut Tally {
        let sites = &mut self.lanes.entry(site.frame).or_default().sites;
        if !sites.contains_key(site) {
            sites.insert(site.clone(), Tally::default());
        }
        sites.get_mut(site).expect("it has just been put there")
    }
}

/// Where a call stands in [`Lane::unmade`].
fn place_of(record: &CallRecord) -> (Seq, Seq) {
    (record.made_after.unwrap_or(record.seq), record.seq)
}

fn has_frames(record: &CallRecord) -> bool {
    matches!(record.progress, Progress::Map(_) | Progress::Loop(_))
}

/// Whether a call has left something that a replay should come back for. A step between attempts has not.
fn is_expected(record: &CallRecord) -> bool {
    has_frames(record) || record.ended.is_some() || record.is_binding()
}
