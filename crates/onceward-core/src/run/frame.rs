//! Maps and loops: calls that hold other calls, in frames that end one by one. A `first` is a map of which only one
//! item is ever completed.
//!
//! The entry that ends a frame stands for everything in it. It carries `last_effect` because that is the one fact about
//! the frame's calls that still matters afterwards: code that no longer makes this map or loop has dropped an effect.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Occupied;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallRecord, Frame, Progress, Run};
use crate::{Entry, Event, Outcome, Seq, Timestamp, Value};

/// A map that has begun.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Map {
    /// The items that have returned, each with its entry.
    pub items: BTreeMap<u64, (Seq, Value)>,
    /// The branch that won, if this is a `first`.
    pub winner: Option<u64>,
    /// See [`CallRecord::last_effect`].
    pub last_effect: Option<Seq>,
}

/// A loop that has begun.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Loop {
    /// The number of the turn that starts from `state`.
    pub turn: u64,
    /// The latest checkpoint.
    pub state: Value,
    /// The entry that holds it.
    pub state_at: Seq,
    /// When it was written, or last found to be true.
    pub known: Timestamp,
    /// The entry that last found it to be true.
    pub confirmed_at: Option<Seq>,
    /// Whether a person wrote it.
    pub by_hand: bool,
    /// The version of `state`.
    pub version: u32,
    /// The version with which the loop began.
    pub first_version: u32,
    /// The JSON Schema of `state`.
    pub schema: Value,
    /// The entry that holds it.
    pub schema_at: Seq,
    /// See [`CallRecord::last_effect`].
    pub last_effect: Option<Seq>,
}

impl Loop {
    /// Why code at `version` cannot carry on from this checkpoint, if it cannot.
    pub fn mismatch(&self, version: u32, can_upgrade: bool) -> Option<String> {
        let advice = match self.version {
            stored if stored > version => "run it with the newer code",
            stored if stored < version && !can_upgrade => "give the loop an upgrade function",
            _ => return None,
        };
        Some(format!("its checkpoint has version {} and the code has version {version}; {advice}", self.version))
    }
}

/// Folds in an entry of a map or loop, and returns the frame that it ends.
pub(super) fn apply(record: &mut CallRecord, entry: &Entry) -> Result<Option<Frame>, &'static str> {
    let index = match (&entry.event, &mut record.progress) {
        (Event::MapStarted { .. }, Progress::None) => {
            (record.progress, record.cancelled) = (Progress::Map(Map::default()), None);
            None
        }
        (Event::MapItem { index, result, last_effect }, Progress::Map(map)) => {
            if map.items.insert(*index, (entry.seq, result.clone())).is_some() {
                return Err("its item has already ended");
            }
            map.last_effect = map.last_effect.max(*last_effect);
            Some(*index)
        }
        (Event::MapCompleted {}, Progress::Map(_)) => {
            record.end(entry.seq, Outcome::Result(Value::default()));
            None
        }
        (Event::LoopStarted { version, schema, call: Some(call) }, Progress::None) => {
            record.progress = Progress::Loop(Box::new(Loop {
                turn: 0,
                state: call.args.clone(),
                state_at: entry.seq,
                known: entry.time,
                confirmed_at: None,
                by_hand: false,
                version: *version,
                first_version: *version,
                schema: schema.clone(),
                schema_at: entry.seq,
                last_effect: None,
            }));
            None
        }
        (
            Event::LoopCheckpoint { turn, version, state, schema, last_effect, .. }
            | Event::LoopDiscrepancy { turn, version, observed: state, schema, last_effect, .. },
            Progress::Loop(turns),
        ) => {
            if let Some(schema) = schema {
                (turns.schema, turns.schema_at) = (schema.clone(), entry.seq);
            }
            let by_hand = matches!(entry.event, Event::LoopCheckpoint { by_hand: true, .. });
            (turns.state, turns.state_at, turns.by_hand) = (state.clone(), entry.seq, by_hand);
            (turns.version, turns.last_effect) = (*version, *last_effect);
            (turns.known, turns.confirmed_at) = (entry.time, None);
            Some(std::mem::replace(&mut turns.turn, *turn))
        }
        (Event::LoopEdited { state }, Progress::Loop(turns)) => {
            // The replaced checkpoint still gives the turn and the version.
            record.entries.push(turns.state_at);
            (turns.state, turns.state_at, turns.by_hand) = (state.clone(), entry.seq, true);
            (turns.known, turns.confirmed_at) = (entry.time, None);
            None
        }
        (Event::LoopConfirmed {}, Progress::Loop(turns)) => {
            (turns.known, turns.confirmed_at) = (entry.time, Some(entry.seq));
            None
        }
        (Event::FirstDecided { index, last_effect }, Progress::Map(map @ Map { winner: None, .. })) => {
            (map.winner, map.last_effect) = (Some(*index), *last_effect);
            None
        }
        (Event::LoopCompleted { result, last_effect }, Progress::Loop(turns)) => {
            turns.last_effect = *last_effect;
            let turn = turns.turn;
            record.end(entry.seq, Outcome::Result(result.clone()));
            Some(turn)
        }
        _ => return Err("it cannot happen to this map or loop"),
    };
    Ok(index.map(|index| Frame { of: record.seq, index }))
}

impl Run {
    /// The newest loop that is not inside another, or else the newest loop.
    pub(super) fn main_loop(&self) -> Option<&CallRecord> {
        let loops = self.calls().filter(|record| matches!(record.progress, Progress::Loop(_)));
        loops.max_by_key(|record| record.key.site.frame.is_none())
    }

    /// That loop's latest checkpoint, or else what the run was handed off with.
    pub fn state(&self) -> Option<&Value> {
        self.main_loop().map_or(self.handed_at.and(Some(&self.input)), |record| self.amendable(record.seq))
    }

    /// Whether calls can still be recorded in `frame`.
    pub(super) fn is_open(&self, frame: Frame) -> bool {
        self.call(frame.of).is_some_and(|record| match &record.progress {
            _ if record.ended.is_some() => false,
            Progress::Map(map) => !map.items.contains_key(&frame.index) && !record.has_lost(frame.index),
            Progress::Loop(turns) => turns.turn == frame.index,
            _ => false,
        })
    }

    /// The frames round a call, innermost first.
    pub(super) fn frames_of(&self, record: &CallRecord) -> impl Iterator<Item = Frame> {
        std::iter::successors(record.key.site.frame, |frame| self.call(frame.of)?.key.site.frame)
    }

    /// The calls in `frame`, at any depth.
    pub(super) fn within(&self, frame: Frame) -> Vec<&CallRecord> {
        let mut found = Vec::new();
        let mut frames = vec![frame];
        while let Some(frame) = frames.pop() {
            for record in self.by_frame.get(&frame).into_iter().flatten().filter_map(|seq| self.call(*seq)) {
                match &record.progress {
                    _ if record.ended.is_some() => {}
                    Progress::Loop(turns) => frames.push(Frame { of: record.seq, index: turns.turn }),
                    Progress::Map(_) => frames.extend(self.frames_with_calls(record.seq)),
                    _ => {}
                }
                found.push(record);
            }
        }
        found
    }

    /// The branches of a `first` that have calls, apart from `winner`.
    pub(super) fn losers(&self, first: Seq, winner: u64) -> Vec<Frame> {
        self.frames_with_calls(first).filter(|branch| branch.index != winner).collect()
    }

    fn frames_with_calls(&self, map: Seq) -> impl Iterator<Item = Frame> {
        self.by_frame.range(Frame::all_of(map)).map(|(frame, _)| *frame)
    }

    /// Drops the calls of a frame that has ended.
    pub(super) fn forget(&mut self, frame: Frame) {
        self.lost.end(frame);
        self.drop_calls(&self.within(frame).iter().map(|record| record.seq).collect::<Vec<_>>());
    }

    pub(super) fn drop_calls(&mut self, calls: &[Seq]) {
        for record in calls.iter().filter_map(|seq| self.calls.remove(seq)) {
            for key in record.keys() {
                self.by_key.remove(key);
            }
            self.unsettled.remove(&record.seq);
            self.lost.end_all(record.seq);
            self.open_waits.remove(record.seq);
            record.latest_change().map(|change| self.by_change.remove(&change));
            if let Some(Occupied(mut siblings)) = record.key.site.frame.map(|frame| self.by_frame.entry(frame)) {
                siblings.get_mut().remove(&record.seq);
                if siblings.get().is_empty() {
                    siblings.remove();
                }
            }
        }
    }
}
