//! Replaying a call that the agent gave up on.

use super::story::{GRACE, HOUR, MOMENT, SECOND, Story, step};
use crate::Reply;

/// The agent waited five seconds for `search`, gave up, and perhaps called `guess`. Another process has taken over.
fn given_up(has_guessed: bool) -> Story {
    let mut story = Story::begin();
    let search = story.call(step("search"));
    story.pass(5 * SECOND);
    story.give_up(search);
    if has_guessed {
        story.records(step("guess"), "1");
    }
    story.resume();
    story
}

#[test]
fn a_call_that_was_given_up_stays_pending_so_that_it_is_given_up_again() {
    let mut story = given_up(true);
    let search = story.call(step("search"));
    story.pass(5 * SECOND);
    story.is_pending(search);
    story.give_up(search);
    let guess = story.call(step("guess"));
    story.delivers(guess, "1");
    assert_eq!(story.count("call.cancelled"), 1);
}

#[test]
fn it_executes_after_as_long_as_before_and_a_grace_if_nothing_followed() {
    let mut story = given_up(false);
    let search = story.call(step("search"));
    story.pass(5 * SECOND + GRACE - MOMENT);
    story.is_pending(search);
    story.pass(MOMENT);
    story.executes(search, "2");
}

#[test]
fn if_something_followed_it_executes_only_once_the_agent_has_been_idle_for_another_grace() {
    let mut story = given_up(true);
    let search = story.call(step("search"));
    story.pass(5 * SECOND + 2 * GRACE - MOMENT);
    story.is_pending(search);
    story.pass(MOMENT);
    assert!(matches!(story.reply(search), Some(Ok(Reply::Execute(None)))));
}

#[test]
fn a_busy_agent_that_has_not_given_it_up_is_tried_again_later() {
    let mut story = given_up(true);
    story.is_idle = false;
    story.call(step("search"));
    story.pass(HOUR);
    let (reason, retry) = story.has_diverged();
    assert!(reason.contains("still waits for the step search") && retry.is_some(), "{reason}");
}
