//! Running a failed run again.
//!
//! The steps behind the failure lose their outcome and execute afresh, and its failed children are awaited again. That
//! rewrites what the agent saw, so it is allowed only if the agent has not acted on the failure: no effect may have
//! followed from it. A call follows from a failure if it came later and could have known of it. One item of a map
//! cannot know what another saw, and nor can one strand.
//!
//! If an effect has followed, such as an apology, a person can still have the run retried. That is an edit which goes
//! back to the failure, and leaves the later effects behind.

use std::collections::{HashMap, HashSet};

use super::{Aftermath, CallKind, CallRecord, Frame, Gate, Phase, Progress, Rewind, Run};
use crate::{Draft, Error, Event, Failure, Outcome, Result, RunId, Seq};

/// Where a failed run goes back to, in order to be retried though it has acted on its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPoint {
    /// The entry to go back to.
    pub at: Seq,
    /// The step that had just failed there.
    step: Option<Seq>,
    frame: Option<Frame>,
}

/// Where and when the steps behind a failure failed.
#[derive(Default)]
struct Failures {
    /// The earliest failure in each frame, at any depth.
    earliest: HashMap<Option<Frame>, Seq>,
    /// The maps and loops that a failure passed out through.
    passed: HashSet<Seq>,
    strands: HashSet<String>,
}

impl Failures {
    /// Whether what `record` did at `moment` followed from one of them.
    fn led_to(&self, run: &Run, record: &CallRecord, moment: Seq) -> bool {
        if record.key.site.strand.as_ref().is_some_and(|strand| !self.strands.contains(strand)) {
            return false;
        }
        // Seen from outside, whatever a failing map did on the side dates from when the map began.
        let dated = |call: Seq, moment| if self.passed.contains(&call) { call } else { moment };
        let after_failure = |frame, moment| self.earliest.get(&frame).is_some_and(|failed| moment > *failed);
        let mut moment = dated(record.seq, moment);
        for frame in run.frames_of(record) {
            if after_failure(Some(frame), moment) {
                return true;
            }
            moment = dated(frame.of, moment);
        }
        after_failure(None, moment)
    }
}

impl CallRecord {
    /// Its last effect, or else the entry in which it took the result of one, as after an earlier retry.
    fn effect_or_its_like(&self) -> Option<Seq> {
        let taken = self.ended.as_ref().filter(|it| matches!(it.outcome, Outcome::Result(_))).map(|it| it.seq);
        self.last_effect().or(taken.filter(|_| self.key.kind == CallKind::Effect && self.key.site.undoes.is_none()))
    }
}

impl Run {
    /// The steps behind `error`, and where they failed.
    fn failures(&self, error: &Failure) -> (Vec<Seq>, Failures) {
        let mut failures = Failures::default();
        let mut steps = Vec::new();
        for record in error.steps.iter().filter_map(|seq| self.call(*seq)) {
            let Some(ended) = &record.ended else { continue };
            if matches!(record.key.kind, CallKind::Step | CallKind::Child) && matches!(ended.outcome, Outcome::Error(_))
            {
                steps.push(record.seq);
                failures.strands.extend(record.key.site.strand.clone());
                failures.passed.extend(self.frames_of(record).map(|frame| frame.of));
                for frame in self.frames_of(record).map(Some).chain([None]) {
                    let earliest = failures.earliest.entry(frame).or_insert(ended.seq);
                    *earliest = ended.seq.min(*earliest);
                }
            }
        }
        (steps, failures)
    }

    /// Whether a person has changed a framework's state since the run failed. It then goes on from that state, so its
    /// failure is not rewritten, and going back would lose their change.
    fn was_repaired(&self) -> bool {
        self.noted_state() > Some(self.phase_at)
    }

    /// Where a person's retry goes back to. With nowhere, the run only has to be [requeued](Self::requeue).
    pub fn retry_point(&self, id: &RunId) -> Result<Option<RetryPoint>> {
        let (Phase::Ended(Outcome::Error(error)), None) = (&self.phase, &self.cancelled) else {
            return Err(Error::Conflict(format!("run {id} has not failed, so there is nothing to retry")));
        };
        if self.was_repaired() {
            return Ok(None);
        }
        let (steps, failures) = self.failures(error);
        let failed = steps.iter().filter_map(|seq| self.call(*seq)).filter_map(|it| Some((it.ended.as_ref()?.seq, it)));
        if let Some((at, step)) = failed.min_by_key(|(at, _)| *at) {
            let point = RetryPoint { at, step: Some(step.seq), frame: step.key.site.frame };
            let followed = |it: &CallRecord| it.effect_or_its_like().is_some_and(|at| failures.led_to(self, it, at));
            return Ok(self.calls().any(followed).then_some(point));
        }
        // The agent's own code failed, and nothing says when. Its last effects are those that may have followed. To go
        // back too far does no harm, as a call that is made again gets its recorded result. But if anything other than
        // steps has come after them, such as a loop, an answer or an edit, the failure came later than they did.
        let is_effect = |it: &&CallRecord| it.key.kind == CallKind::Effect && it.key.site.undoes.is_none();
        // So it did if a framework has saved its state since.
        let latest =
            self.calls().rev().take_while(|it| !self.went_back_since(it.seq) && Some(it.seq) > self.noted_state());
        let last_effects = latest.skip_while(|it| it.key.kind == CallKind::Step).take_while(is_effect);
        let first = last_effects.filter(|it| it.effect_or_its_like().is_some()).last();
        Ok(first.map(|it| RetryPoint { at: Seq(it.seq.0 - 1), step: None, frame: it.key.site.frame }))
    }

    /// The entries that take the run back to `then`, which is how it stood at `point`, and retry it from there.
    pub fn retry_from(&self, point: RetryPoint, then: &Run, rewind: Rewind, since: Aftermath) -> Vec<Draft> {
        let last = point.frame.and_then(|frame| self.furthest_turn(then, frame.of));
        let gate = if self.is_gated() { Gate::During(last) } else { Gate::Alike(last) };
        let retried = Event::RunRetried { steps: point.step.into_iter().collect(), excused: Vec::new() };
        self.go_back(then, retried.into(), Rewind { gate, ..rewind }, since)
    }

    /// The entry that retries the steps behind `error`, if there are any, or the reason why the run stays failed.
    pub(super) fn retry(&self, id: &RunId, error: &Failure) -> Result<Option<Event>> {
        let (steps, failures) = self.failures(error);
        let acted = |record: &&CallRecord| record.last_effect().is_some_and(|at| failures.led_to(self, record, at));
        if let Some(CallRecord { key, seq, .. }) = self.calls().find(acted).filter(|_| !self.was_repaired()) {
            let message = format!(
                "run {id} failed with {error}. It stays failed, because the {} {} (entry {seq}) changed the world after \
                 that failure, and retrying would contradict it. To try again all the same, without repeating that: \
                 onceward retry {}",
                key.kind,
                key.site.name,
                crate::shell_word(id.as_str()),
            );
            return Err(Error::Failed(Box::new(Failure::new("onceward.Failed", message))));
        }
        let followed =
            |record: &&CallRecord| record.entries.last().is_some_and(|at| failures.led_to(self, record, *at));
        let excused = self.calls().filter(followed).map(|record| record.seq).collect();
        Ok((!steps.is_empty()).then_some(Event::RunRetried { steps, excused }))
    }

    /// A listed call may be missing, when a load has skipped a turn or item that ended later.
    pub(super) fn apply_retry(&mut self, at: Seq, steps: &[Seq], excused: &[Seq]) {
        let calls = steps.iter().map(|seq| (seq, true)).chain(excused.iter().map(|seq| (seq, false)));
        for (seq, again) in calls {
            let Some(record) = self.calls.get_mut(seq) else { continue };
            record.latest_change().map(|change| self.by_change.remove(&change));
            record.entries.push(at);
            record.cancelled = None;
            match again {
                true => (record.progress, record.ended) = (Progress::None, None),
                false => record.excused = true,
            }
            self.reindex(*seq);
        }
    }
}
