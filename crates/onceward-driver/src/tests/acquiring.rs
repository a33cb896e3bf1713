//! What a caller does between leases.

use std::time::Duration;

use onceward_core::run::Task;
use onceward_core::{Error, Failure, Outcome, Timestamp};
use onceward_protocol::{Acquired, Start};

use super::story::{HOUR, SECOND, id, value};
use crate::Acquisition;
use crate::AcquisitionStep::{self, Acquire, AwaitDescendants, End, Pause};

const NOW: Timestamp = Timestamp(0);

fn caller() -> Acquisition {
    Acquisition::new(Start::of(id(), Task::default()), HOUR, true)
}

fn waiting() -> Error {
    Error::Waiting { message: String::new(), waits: Vec::new() }
}

#[track_caller]
fn pause(step: AcquisitionStep) -> Duration {
    if let Pause(span) = step { span } else { panic!("it is to {step:?}") }
}

#[test]
fn a_run_that_fails_while_the_caller_waits_for_it_is_not_retried() {
    let mut caller = caller();
    assert!(matches!(caller.acquire(), Acquire(request) if request.retry));
    caller.refused(Acquired::Busy, NOW);
    assert!(matches!(caller.acquire(), Acquire(request) if !request.retry));
    let failed = Outcome::Error(Failure::new("Error", ""));
    assert!(matches!(caller.refused(Acquired::Ended(failed.clone()), NOW), End(Ok(outcome)) if outcome == failed));
}

#[test]
fn a_busy_run_is_asked_for_less_and_less_often_until_a_lease_has_been_had() {
    let mut caller = caller();
    let pauses = Vec::from_iter((0..8).map(|_| pause(caller.refused(Acquired::Busy, NOW)).as_millis()));
    assert_eq!(pauses, [2, 4, 8, 16, 32, 64, 100, 100]);
    assert!(matches!(caller.driven(Err(Error::LeaseLost(id()))), Acquire(_)));
    assert_eq!(pause(caller.refused(Acquired::Busy, NOW)).as_millis(), 2);
}

#[test]
fn a_caller_sleeps_until_the_run_is_due_and_looks_at_it_every_second() {
    assert_eq!(pause(caller().refused(Acquired::Asleep(Timestamp(300)), NOW)).as_millis(), 300);
    assert_eq!(pause(caller().refused(Acquired::Asleep(Timestamp(60_000)), NOW)), SECOND);
}

#[test]
fn a_run_that_waits_is_taken_again_only_if_its_descendants_let_it_go_on() {
    let mut caller = caller();
    assert!(matches!(caller.driven(Err(waiting())), AwaitDescendants));
    assert!(matches!(caller.descendants_settled(Ok(true)), Acquire(_)));
    assert!(matches!(caller.refused(Acquired::Waiting(Vec::new()), NOW), AwaitDescendants));
    assert!(matches!(caller.descendants_settled(Ok(false)), End(Err(Error::Waiting { .. }))));
}

#[test]
fn a_completed_run_gives_its_result_though_a_descendant_waits() {
    let (mut caller, result) = (caller(), Outcome::Result(value("1")));
    assert!(matches!(caller.driven(Ok(result.clone())), AwaitDescendants));
    assert!(matches!(caller.descendants_settled(Err(waiting())), End(Ok(outcome)) if outcome == result));
}
