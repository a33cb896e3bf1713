//! Running a failed run again.
//!
//! The steps behind the failure lose their outcome and execute afresh, and its failed children are awaited again. That
//! rewrites what the agent saw, so it is allowed only if the agent has not acted on the failure: no effect may have
//! followed from it. A call follows from a failure if it came later and could have known of it. One item of a map
//! cannot know what another saw, and nor can one strand.

use std::collections::{HashMap, HashSet};

use super::{CallKind, CallRecord, Frame, Progress, Run};
use crate::{Error, Event, Failure, Outcome, Result, RunId, Seq};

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

impl Run {
    /// The entry that retries the steps behind `error`, if there are any, or the reason why the run stays failed.
    pub(super) fn retry(&self, id: &RunId, error: &Failure) -> Result<Option<Event>> {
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
        let acted = |record: &&CallRecord| record.last_effect().is_some_and(|at| failures.led_to(self, record, at));
        if let Some(CallRecord { key, seq, .. }) = self.calls().find(acted) {
            let message = format!(
                "run {id} failed with {error}. It stays failed, because the {} {} (entry {seq}) changed the world after \
                 that failure, and retrying would contradict it. To try again from before the failure, fork it: \
                 onceward fork {} NEW_ID --at {}",
                key.kind,
                key.site.name,
                crate::shell_word(id.as_str()),
                steps.iter().min().map_or(0, |seq| seq.0 - 1)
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
