//! The language's own timers, when they only pace the agent.

use onceward_core::WaitKind;

use super::story::{HOUR, SECOND, Story, question, step};
use crate::CallSpec;

/// The agent sleeps for a second, with a plain timer.
fn beat(story: &mut Story) {
    let timer = story.call(CallSpec::plain_timer(SECOND));
    story.pass(SECOND);
    story.delivers(timer, "null");
}

#[test]
fn a_timer_that_is_cleared_in_time_is_not_recorded() {
    let mut story = Story::begin();
    let timer = story.call(CallSpec::plain_timer(HOUR));
    story.records(step("search"), "1");
    story.give_up(timer);
    assert_eq!((story.count("timer.started"), story.count("call.cancelled")), (0, 0));
}

#[test]
fn a_timeout_round_a_question_wakes_the_parked_run() {
    let mut story = Story::begin();
    story.call(CallSpec::plain_timer(HOUR));
    story.call(question());
    story.pass(SECOND);
    let waits = story.has_parked_for(&[WaitKind::Question, WaitKind::Timer]);
    assert_eq!(waits[1].detail["deadline"], 3_600_000);
}

#[test]
fn a_heartbeat_neither_keeps_a_waiting_run_from_parking_nor_wakes_it() {
    let mut story = Story::begin();
    story.call(question());
    beat(&mut story);
    story.call(CallSpec::plain_timer(SECOND));
    story.pass(SECOND / 2);
    story.has_parked_for(&[WaitKind::Question]);
}

#[test]
fn a_heartbeat_beside_a_long_step_stops_being_recorded() {
    let mut story = Story::begin();
    story.call(step("train"));
    (0..120).for_each(|_| beat(&mut story));
    assert_eq!(story.count("timer.started"), 100);
}
