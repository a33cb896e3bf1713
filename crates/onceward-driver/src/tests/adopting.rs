//! Deploys that change a call's identity, and not its meaning.

use super::story::{HOUR, SECOND, Story, effect};
use crate::{CallOptions, CallSpec};

fn ship(fields: &str, defaulted: &str) -> CallSpec {
    let order =
        format!(r#"{{"$":"object","class":"Order","module":"shop","defaulted":[{defaulted}],"v":{{{fields}}}}}"#);
    effect("ship", &order)
}

fn pay_in(module: &str) -> CallSpec {
    let options = CallOptions { qualified: Some(format!("{module}:pay")), ..CallOptions::default() };
    CallSpec { options, ..effect("pay", "{}") }
}

fn after_recording(spec: CallSpec) -> Story {
    let mut story = Story::begin();
    story.records(spec, "1");
    story.resume();
    story
}

#[test]
fn an_effect_keeps_its_result_when_its_argument_gains_a_field_with_a_default() {
    let mut story = after_recording(ship(r#""id":7"#, ""));
    let ship = story.call(ship(r#""id":7,"gift":false"#, r#""gift""#));
    story.delivers(ship, "1");
}

#[test]
fn it_diverges_if_the_new_field_is_given_a_value() {
    let mut story = after_recording(ship(r#""id":7"#, ""));
    story.call(ship(r#""id":7,"gift":true"#, ""));
    story.pass(HOUR);
    let (reason, retry) = story.has_diverged();
    assert!(reason.contains("differs at /gift") && retry.is_none(), "{reason}");
    assert_eq!(story.count("effect.begun"), 1);
}

#[test]
fn a_function_that_has_moved_adopts_its_record_after_a_moment() {
    let mut story = after_recording(pay_in("old"));
    let moved = story.call(pay_in("new"));
    story.is_pending(moved);
    story.pass(SECOND);
    story.delivers(moved, "1");
}

#[test]
fn the_recorded_function_keeps_its_record_if_it_is_called_in_that_moment() {
    let mut story = after_recording(pay_in("old"));
    let (other, recorded) = (story.call(pay_in("new")), story.call(pay_in("old")));
    story.delivers(recorded, "1");
    story.pass(SECOND);
    story.executes(other, "2");
}

#[test]
fn a_wrong_guess_stops_the_run_and_does_not_repeat_the_effect() {
    let mut story = after_recording(pay_in("old"));
    let other = story.call(pay_in("new"));
    story.pass(SECOND);
    story.delivers(other, "1");
    story.call(pay_in("old"));
    story.pass(HOUR);
    assert!(story.has_diverged().0.contains("two calls that could be that one"));
    assert_eq!(story.count("effect.begun"), 1);
}

#[test]
fn an_unfinished_effect_is_not_carried_on_with_a_default_that_has_changed() {
    let pay = |cents: u32| effect("pay", &format!(r#"{{"cents":{{"$":"default","v":{cents}}}}}"#));
    let mut story = Story::begin();
    story.call(pay(5));
    story.resume();
    story.call(pay(9));
    story.pass(HOUR);
    let waits = story.has_parked_for(&[onceward_core::WaitKind::Doubt, onceward_core::WaitKind::Diverged]);
    assert!(waits[1].reason().contains("with 5 at /cents"), "{waits:?}");
}
