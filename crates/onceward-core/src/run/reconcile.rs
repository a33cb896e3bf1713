//! Checking what a loop believes against the world, which may have moved while nobody drove the run.
//!
//! A turn that has begun no effect has changed nothing, so if its checkpoint turns out to be wrong it can start again:
//! the discrepancy is a checkpoint for the same turn, and drops that turn's calls as any checkpoint does. A turn that
//! has begun one cannot. All that is left to do there is to refuse further effects that rest on old readings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallKind, CallRecord, Frame, Loop, Progress, Ruling, Run};
use crate::{Event, Millis, Outcome, Result, Seq, Timestamp, Value};

/// What a loop's `reconcile` found.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Observation {
    /// The entry that holds the checkpoint which it is about.
    pub of: Seq,
    /// That checkpoint, as today's code has it.
    pub believed: Value,
    /// The state as it really is.
    pub observed: Value,
    /// The version of both.
    pub version: u32,
    /// Their JSON Schema.
    pub schema: Value,
    /// Whether a difference pauses the run.
    pub pauses: bool,
}

/// How old the steps of a turn may be when an effect in it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct MaxAge {
    /// The turn.
    pub turn: Frame,
    /// The age.
    pub ms: Millis,
}

impl CallRecord {
    /// Whether the agent may have learnt something of the world from it.
    fn is_a_reading(&self) -> bool {
        let own = self.key.site.name.strip_prefix("onceward.");
        let is_own = matches!(own, Some("uuid" | "random" | "run_id" | "emit" | "delay" | "raised"));
        let may_read = matches!(self.key.kind, CallKind::Step | CallKind::Map | CallKind::First | CallKind::Loop);
        may_read
            && !is_own
            && !self.excused
            && self.ended.as_ref().is_some_and(|it| matches!(it.outcome, Outcome::Result(_)))
    }
}

impl Run {
    /// The loops whose present turns cannot start again, by the entries that opened them.
    pub fn turns_under_way(&self) -> Vec<Seq> {
        let is_under_way =
            |it: &&CallRecord| matches!(&it.progress, Progress::Loop(turns) if self.has_acted(it, turns));
        self.calls().filter(is_under_way).map(|record| record.seq).collect()
    }

    /// To claim an effect that was left behind is to act, too: a second call could not claim it again.
    fn has_acted(&self, record: &CallRecord, turns: &Loop) -> bool {
        let inside = self.within(Frame { of: record.seq, index: turns.turn });
        let claimed = self.rewound_at.iter().skip(1).any(|claim| *claim > turns.state_at);
        claimed || inside.iter().any(|inner| inner.last_effect().is_some())
    }

    pub(super) fn reconcile(&self, record: &CallRecord, turns: &Loop, found: &Observation) -> Result<Ruling> {
        let Observation { of, believed, observed, version, schema, pauses } = found.clone();
        if of != turns.state_at || self.has_acted(record, turns) {
            return Ok(Ruling::Unchanged);
        } else if believed.digest()? == observed.digest()? {
            return Ok(Ruling::Write(vec![self.draft(Some(record), Event::LoopConfirmed {})]));
        }
        let (turn, since, last_effect) = (turns.turn, turns.known, turns.last_effect);
        let schema = (schema != turns.schema).then_some(schema);
        let discrepancy = Event::LoopDiscrepancy { turn, version, believed, observed, since, schema, last_effect };
        let inside = self.within(Frame { of: record.seq, index: turn });
        let signals = inside.into_iter().filter(|inner| inner.cancelled.is_none()).filter_map(CallRecord::give_back);
        // In the same commit, so that no crash lets the run go on unseen.
        let reason = || Some(format!("the state of {} was not as it believed", record.key.site.name));
        let paused = (pauses && self.paused.is_none()).then(|| Event::RunPaused { reason: reason() });
        let others = signals.chain(paused).map(|event| self.draft(None, event));
        Ok(Ruling::Write([self.draft(Some(record), discrepancy)].into_iter().chain(others).collect()))
    }

    /// The oldest reading that an effect in `frame` rests on, with its age, if that is over one of `limits`.
    ///
    /// It rests on those in its own frame and in the frames round it, as far as the turn. A map or a loop stands for
    /// the steps that were in it. A turn whose checkpoint has been confirmed counts from then.
    pub(super) fn too_old(&self, frame: Option<Frame>, limits: &[MaxAge], now: Timestamp) -> Option<(Seq, Millis)> {
        limits.iter().find_map(|MaxAge { turn, ms }| {
            let Progress::Loop(turns) = &self.call(turn.of)?.progress else { return None };
            let outer = |frame: &Frame| self.call(frame.of)?.key.site.frame.filter(|_| frame != turn);
            let calls = std::iter::successors(frame, outer).filter_map(|frame| self.by_frame.get(&frame)).flatten();
            let oldest =
                calls.filter_map(|seq| self.call(*seq)).filter(|it| it.is_a_reading()).min_by_key(|it| it.time)?;
            let age = oldest.time.max(turns.known).until(now);
            (age > *ms).then_some((oldest.seq, age))
        })
    }
}
