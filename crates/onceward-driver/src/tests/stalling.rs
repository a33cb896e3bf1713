//! A replay that stands still, because a recorded call has not been made.

use super::story::{GRACE, HOUR, MOMENT, Story, effect, step};

/// The steps `plan` and `write` are on record, and another process has taken over.
fn two_steps() -> Story {
    let mut story = Story::begin();
    story.records(step("plan"), "1");
    story.records(step("write"), "2");
    story.resume();
    story
}

#[test]
fn a_dropped_step_is_skipped_once_the_agent_has_been_idle_for_the_grace() {
    let mut story = two_steps();
    let write = story.call(step("write"));
    story.pass(GRACE - MOMENT);
    story.is_pending(write);
    story.pass(MOMENT);
    story.delivers(write, "2");
}

#[test]
fn no_step_is_skipped_while_the_agent_is_busy() {
    let mut story = two_steps();
    story.is_idle = false;
    story.call(step("write"));
    story.pass(HOUR);
    let (reason, retry) = story.has_diverged();
    assert!(reason.contains("records the step plan") && retry.is_some(), "{reason}");
}

#[test]
fn a_dropped_effect_is_never_skipped() {
    let mut story = Story::begin();
    story.records(effect("pay", "{}"), "1");
    story.records(step("write"), "2");
    story.resume();
    story.call(step("write"));
    story.pass(HOUR);
    let (reason, retry) = story.has_diverged();
    assert!(reason.contains("records the effect pay") && retry.is_none(), "{reason}");
}

#[test]
fn the_grace_doubles_at_each_retry_until_a_slow_agent_gets_through() {
    let mut story = two_steps();
    story.is_idle = false;
    for grace in [GRACE, 2 * GRACE, 4 * GRACE] {
        story.call(step("write"));
        story.pass(HOUR);
        assert_eq!(story.now.uptime, grace);
        story.now.time = story.has_diverged().1.unwrap();
        story.resume();
    }
    let write = story.call(step("write"));
    story.pass(7 * GRACE);
    let plan = story.call(step("plan"));
    story.is_pending(write);
    story.delivers(plan, "1");
    story.delivers(write, "2");
}
