//! Steps: calls that are safe to repeat, and so are recorded only after they execute.

use super::{Attempt, Call, CallRecord, Ended, Progress};
use crate::{Entry, Event, Failure, Millis, Outcome, Timestamp};

/// How a step is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub struct StepPolicy {
    /// Attempts after the first. Failures are counted in the journal, so a restart does not reset them.
    pub retries: u32,
    /// The first pause between attempts.
    pub backoff: Millis,
}

impl Default for StepPolicy {
    fn default() -> Self {
        Self { retries: 0, backoff: Millis(500) }
    }
}

fn failures(record: &CallRecord) -> u32 {
    match record.progress {
        Progress::Retrying { failures, .. } => failures,
        _ => 0,
    }
}

/// The entry for an attempt at a step.
pub(super) fn decide(
    record: Option<&CallRecord>,
    call: Option<Call>,
    attempt: &Attempt,
    took_ms: Millis,
    policy: StepPolicy,
    now: Timestamp,
) -> Event {
    let failures = record.map_or(0, failures) + 1;
    let (error, pause) = match attempt {
        Attempt::Returned(result) => return Event::StepCompleted { result: result.clone(), took_ms, call },
        Attempt::Unrecordable(why) => (Failure::new(Failure::INVALID, why), None),
        Attempt::Failed(error) => (error.clone(), None),
        Attempt::Raised(error) => (error.clone(), Some(policy.backoff.backoff(failures))),
        Attempt::Retry(error, after) => (error.clone(), Some(after.unwrap_or(policy.backoff.backoff(failures)))),
    };
    match pause.filter(|_| failures <= policy.retries) {
        Some(pause) => Event::StepRetrying { error, retry_at: now + pause, took_ms, call },
        None => Event::StepFailed { error, took_ms, call },
    }
}

pub(super) fn apply(record: &mut CallRecord, entry: &Entry) -> Result<(), &'static str> {
    // An attempt after a cancellation means that a replay waited for the step after all.
    (record.cancelled, record.time) = (None, entry.time);
    match &entry.event {
        Event::StepCompleted { result, .. } => record.end(entry.seq, Outcome::Result(result.clone())),
        Event::StepEdited { result } => {
            record.ended = Some(Ended { seq: entry.seq, outcome: Outcome::Result(result.clone()), by_hand: true });
        }
        Event::StepFailed { error, .. } => record.end(entry.seq, Outcome::Error(error.clone())),
        Event::StepRetrying { retry_at, .. } => {
            record.progress = Progress::Retrying { failures: failures(record) + 1, retry_at: *retry_at };
        }
        _ => return Err("it cannot happen to a step"),
    }
    Ok(())
}
