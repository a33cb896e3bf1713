//! A run's whole history, laid out so that today's code can be played through it from the start.
//!
//! A resume skips the turns and items that have ended. A replay check must not, so a script keeps their calls, and what
//! each of them returned. It stands in for the engine: a report is compared with the record, and nothing is written.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{CallKey, CallKind, CallRecord, Fact, Frame, Loop, Phase, Progress, Replay, Report, Run, Task};
use crate::{Agreement, Entry, Error, Event, Fold, Outcome, Result, RunId, Seq, Value};

/// What a script makes of a report that does not contradict it.
#[derive(Clone, Debug, PartialEq)]
pub enum Cue {
    /// It is as recorded, and the call now stands so.
    Record(Box<CallRecord>),
    /// It is as recorded.
    Same,
    /// The record does not go that far.
    Beyond,
}

/// What a run did, frame by frame.
#[derive(Clone)]
pub struct Script {
    id: RunId,
    /// The run as it stands.
    pub run: Run,
    /// Every call, as it last stood.
    calls: BTreeMap<Seq, CallRecord>,
    by_key: HashMap<CallKey, Seq>,
    /// The state that each turn started from.
    starts: HashMap<Frame, Loop>,
    /// The entries that ended frames, until the code ends those frames too.
    ends: HashMap<Frame, Entry>,
    /// The turns of a conversation that failed or were interrupted. They left the state as it was, and are not played.
    skipped: HashSet<Frame>,
    /// What its other turns replied.
    replies: HashMap<Frame, Value>,
    /// The entry by which the agent handed the run off, if it did.
    handed: Option<Entry>,
}

impl Script {
    /// Lays out a run from all of its entries, in order. Those that an edit or a fork left behind are skipped. If the
    /// run was handed from agent to agent, only the last part that was `agent`'s is kept.
    pub fn new(id: &RunId, agent: &str, entries: &[Entry]) -> Result<Self> {
        let before = |entry: &&Entry| {
            let seq = entry.event.rewind().map_or(entry.seq.0.checked_sub(1), |rewind| Some(rewind.at.0))?;
            entries.get(usize::try_from(seq).ok()?)
        };
        // The agent saw nothing that came after a cancellation.
        let since_rewind = entries.iter().rev().take_while(|entry| entry.event.rewind().is_none());
        let last = since_rewind.filter(|it| matches!(it.event, Event::RunCancelled { .. })).last().or(entries.last());
        let mut timeline: Vec<_> = std::iter::successors(last, before).collect();
        let is_handoff = |entry: &&Entry| matches!(entry.event, Event::RunHandedOff { .. });
        let gives_it = |entry: &&Entry| matches!(&entry.event, Event::RunStarted { agent: to, .. } | Event::RunHandedOff { agent: to, .. } if to == agent);
        let from = timeline.iter().position(gives_it).unwrap_or(0);
        let handed =
            timeline[..from].iter().rposition(is_handoff).and_then(|at| timeline.drain(..=at).next_back()).cloned();
        let (mut run, mut calls, mut starts, mut ends) =
            (Run::default(), BTreeMap::new(), HashMap::new(), HashMap::new());
        let (mut skipped, mut replies) = (HashSet::new(), HashMap::new());
        for entry in timeline.into_iter().rev() {
            if is_handoff(&entry) {
                (calls, starts, ends) = Default::default();
            }
            let of = entry.settles.unwrap_or(entry.seq);
            let turn = |run: &Run| Some(Frame { of, index: turns(run.call(of)?)?.turn });
            let ended = match entry.event {
                Event::MapItem { index, .. } => Some(Frame { of, index }),
                Event::LoopCheckpoint { .. } | Event::LoopCompleted { .. } => turn(&run),
                _ => None,
            };
            match (&entry.event, run.present_turn_frame()) {
                (Event::TurnEnded { outcome: Outcome::Result(it), .. }, Some(turn)) => {
                    drop(replies.insert(turn, it.clone()))
                }
                (Event::TurnEnded { .. }, turn) => skipped.extend(turn),
                _ => {}
            }
            if let Some(frame) = ended.filter(|frame| !skipped.contains(frame)) {
                calls.extend(run.within(frame).into_iter().map(|record| (record.seq, record.clone())));
                ends.insert(frame, entry.clone());
            }
            run.apply(entry).map_err(|reason| Error::tampered(&id.journal(), entry.seq, reason))?;
            starts.extend(turn(&run).zip(run.call(of).and_then(turns).cloned()));
        }
        calls.extend(run.calls().map(|record| (record.seq, record.clone())));
        // The branches that lost a `first` are never played, nor is anything inside them, nor is an undo.
        let mut played = BTreeMap::<Seq, CallRecord>::new();
        for (seq, record) in calls {
            let reachable = |frame: Frame| played.get(&frame.of).is_some_and(|outer| !outer.has_lost(frame.index));
            if record.key.site.frame.is_none_or(reachable) && record.key.site.undoes.is_none() {
                played.insert(seq, record);
            }
        }
        ends.retain(|frame, _| played.get(&frame.of).is_some_and(|outer| !outer.has_lost(frame.index)));
        let by_key = played.values().flat_map(|record| record.keys().map(|key| (key.clone(), record.seq))).collect();
        Ok(Self { id: id.clone(), run, calls: played, by_key, starts, ends, skipped, replies, handed })
    }

    /// Starts a replay with every map and loop back at its beginning.
    pub fn replay(&self) -> Replay {
        let rewound = |record| {
            let mut record = self.at_turn(record, 0);
            if let Progress::Map(map) = &mut record.progress {
                map.items.clear();
            }
            record
        };
        let mut replay = Replay::new(self.calls.values().map(rewound), self.run.keep_before);
        // A loop keeps its place in the order of outcomes, however long its turns take to play.
        self.calls.values().filter(|it| turns(it).is_some()).for_each(|record| replay.enqueue(record));
        replay
    }

    /// Whether a replay may leave `frame` unplayed: it is inside a call that was cancelled, or a race with no winner.
    fn is_abandoned(&self, frame: Frame) -> bool {
        let is_undecided = |it: &CallRecord| {
            it.key.kind == CallKind::First && matches!(&it.progress, Progress::Map(map) if map.winner.is_none())
        };
        let outer = |record: &&CallRecord| self.calls.get(&record.key.site.frame?.of);
        std::iter::successors(self.calls.get(&frame.of), outer)
            .any(|record| record.cancelled.is_some() || is_undecided(record))
    }

    fn at_turn(&self, record: &CallRecord, mut index: u64) -> CallRecord {
        while self.skipped.contains(&Frame { of: record.seq, index }) {
            index += 1;
        }
        match self.starts.get(&Frame { of: record.seq, index }) {
            Some(start) => {
                CallRecord { progress: Progress::Loop(Box::new(start.clone())), ended: None, ..record.clone() }
            }
            None => record.clone(),
        }
    }

    /// Compares a report with the record.
    pub fn rule(&mut self, Report { call, fact, .. }: &Report) -> Result<Cue> {
        if let Fact::Kept { recorded } = fact {
            self.by_key.insert(call.key.clone(), *recorded);
        }
        let Some(record) = self.by_key.get(&call.key).and_then(|seq| self.calls.get(seq)) else {
            return Ok(Cue::Beyond);
        };
        let (index, now) = match fact {
            Fact::Rejected { reason } => {
                return Err(self.differs(record.seq, &format!("the code now refuses it: {reason}")));
            }
            Fact::Kept { .. } => return Ok(Cue::Record(Box::new(self.at_turn(record, 0)))),
            Fact::Reclaimed { .. } => return Ok(Cue::Same),
            Fact::Item { index, result } | Fact::LoopCompleted { turn: index, result } => (*index, result),
            Fact::Checkpoint { turn, state, .. } | Fact::Replied { turn, state, .. } => (*turn, state),
            Fact::TurnFailed { turn, error } => {
                let end = self.ends.get(&Frame { of: record.seq, index: *turn });
                let differs = |end: &Entry| Err(self.differs(end.seq, &format!("turn {turn} now raises {error}")));
                return end.map_or(Ok(Cue::Beyond), differs);
            }
            _ => return Ok(Cue::Beyond),
        };
        let Some(end) = self.ends.remove(&Frame { of: record.seq, index }) else { return Ok(Cue::Beyond) };
        let what = format!(
            "{} {index} of {}",
            if record.key.kind == CallKind::Loop { "turn" } else { "item" },
            call.key.site.name
        );
        if let (Fact::Replied { reply, .. }, Some(then)) = (fact, self.replies.get(&Frame { of: record.seq, index })) {
            self.compare(end.seq, &what, then, reply)?;
        }
        let (then, next) = match (&end.event, fact) {
            // A state of another version cannot be compared. The next turn starts from the recorded one, upgraded.
            (
                Event::LoopCheckpoint { state, version, .. },
                Fact::Checkpoint { version: today, .. } | Fact::Replied { version: today, .. },
            ) => (if version == today { state } else { now }, Some(self.at_turn(record, index + 1))),
            (Event::LoopCompleted { result, .. }, Fact::LoopCompleted { .. }) => (result, Some(record.clone())),
            (Event::MapItem { result, .. }, _) => (result, None),
            _ => {
                return Err(
                    self.differs(end.seq, &format!("{what} now ends the loop where it went on, or the reverse"))
                );
            }
        };
        self.compare(end.seq, &what, then, now).map(|()| next.map_or(Cue::Same, |next| Cue::Record(Box::new(next))))
    }

    /// Judges a replay that has stopped. `ended` is how the agent ended, if it did; `unclaimed` is the first recorded
    /// call that it did not make; and `beyond` names a call that it made and the record lacks.
    pub fn judge(&self, ended: Option<&Outcome>, unclaimed: Option<Seq>, beyond: Option<&CallKey>) -> Result<()> {
        let instead = match (ended, beyond) {
            (Some(Outcome::Error(error)), _) => format!("the code raises {error}"),
            (Some(Outcome::Result(_)), _) => "the code returns".to_owned(),
            (None, Some(key)) => format!("the code calls the {} {}, which is not on record", key.kind, key.site.name),
            (None, None) => "the code waits".to_owned(),
        };
        let call = unclaimed
            .and_then(|seq| self.calls.get(&seq))
            .map(|it| (it.seq, format!("the {} {}", it.key.kind, it.key.site.name)));
        let ends = self.ends.iter().filter(|(frame, _)| !self.is_abandoned(**frame));
        let ends = ends.map(|(_, end)| (end.seq, format!("a {}", end.event.kind())));
        if let Some((seq, recorded)) = call.into_iter().chain(ends).min() {
            return Err(self.differs(seq, &format!("the record has {recorded}, but {instead}")));
        }
        if let Some(handed) = &self.handed {
            return Err(self.differs(handed.seq, &format!("the run was handed off, but {instead}")));
        }
        match (&self.run.phase, ended) {
            (Phase::Ended(Outcome::Result(then)), Some(Outcome::Result(now))) => {
                self.compare(self.run.phase_at, "the agent", then, now)
            }
            (Phase::Ended(Outcome::Result(_)), _) => {
                Err(self.differs(self.run.phase_at, &format!("the run completed, but {instead}")))
            }
            (Phase::Ended(Outcome::Error(then)), Some(Outcome::Error(now))) if then.class != now.class => {
                Err(self.differs(self.run.phase_at, &format!("the run failed with {then}, but {instead}")))
            }
            // Code that mends a failure goes on beyond the record.
            (Phase::Ended(Outcome::Error(_)), _) => Ok(()),
            (_, Some(Outcome::Error(error))) if error.steps.is_empty() => {
                Err(self.differs(self.run.phase_at, &format!("the run is unfinished, but {instead}")))
            }
            _ => Ok(()),
        }
    }

    /// Judges a replay whose agent hands the run off.
    pub fn judge_handoff(&mut self, task: &Task, unclaimed: Option<Seq>) -> Result<()> {
        match self.handed.take().map(|entry| (entry.seq, entry.event)) {
            Some((seq, Event::RunHandedOff { agent, .. })) if agent != task.agent => {
                Err(self.differs(seq, &format!("the run was handed to {agent}, and now is to {}", task.agent)))
            }
            Some((seq, Event::RunHandedOff { input, .. })) => {
                self.compare(seq, "the hand-off", &input, &task.input)?;
                self.judge(None, unclaimed, None)
            }
            _ => self.judge(None, unclaimed, None),
        }
    }

    /// Refuses an effect or question that one thread makes after `previous`, if it had ended before that one began.
    pub fn check_order(&self, previous: Seq, record: &CallRecord) -> Result<()> {
        let inverted = record.ended.as_ref().is_some_and(|ended| ended.seq < previous);
        let Some(previous) =
            self.calls.get(&previous).filter(|it| inverted && it.key.site.scope == record.key.site.scope)
        else {
            return Ok(());
        };
        let (first, second) = (&record.key.site.name, &previous.key.site.name);
        Err(self.differs(record.seq, &format!("{first} came before {second}, and the code now calls it after")))
    }

    fn compare(&self, seq: Seq, what: &str, then: &Value, now: &Value) -> Result<()> {
        if then.compare(now)? != Agreement::Different || then.revealed()? == now.revealed()? {
            return Ok(());
        }
        let (then, now) = (then.plain()?, now.plain()?);
        let Some(path) = crate::first_difference(&then, &now) else {
            return Err(self.differs(seq, &format!("{what} now returns another secret")));
        };
        let show = |value: &crate::Json| value.pointer(&path).map_or("nothing".to_owned(), crate::brief);
        let place = if path.is_empty() { String::new() } else { format!(" at {path}") };
        Err(self.differs(seq, &format!("{what} returned {}{place}, and now returns {}", show(&then), show(&now))))
    }

    /// The error for a difference at entry `seq`.
    pub fn differs(&self, seq: Seq, how: &str) -> Error {
        Error::Diverged(format!("run {} differs at entry {seq}: {how}", self.id))
    }
}

fn turns(record: &CallRecord) -> Option<&Loop> {
    if let Progress::Loop(turns) = &record.progress { Some(turns) } else { None }
}
