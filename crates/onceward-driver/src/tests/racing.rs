//! Races that are cut short before their winner is on record.

use super::story::{Story, effect, value};
use crate::{CallId, CallSpec, Input, Place, Policy, Reply, Request};

/// Starts a race of two, and returns it with the place of its second branch.
fn race(story: &mut Story) -> (CallId, Place) {
    let first = story.call(CallSpec::new("first", value("{}"), true, Policy::First(2)));
    let mut places = [(); 2].map(|()| {
        let reply = story.reply(first);
        let Some(Ok(Reply::Item(index, place))) = reply else { panic!("the race got {reply:?}") };
        story.ask(first, Request::Next);
        (index, place)
    });
    places.sort_by_key(|(index, _)| *index);
    let [_, (_, second)] = places;
    (first, second)
}

#[test]
fn a_loop_in_a_losing_branch_is_given_the_turn_that_has_an_effect_on_record() {
    let mut story = Story::begin();
    let (_, branch) = race(&mut story);
    let turns = story.start_loop(&branch);
    let turn = story.next_turn(turns, "0");
    let pay = story.call_at(&turn, effect("pay", "{}"));
    story.executes(pay, "1");

    story.resume();
    let (first, branch) = race(&mut story);
    story.tell(Input::ItemEnded { call: first, index: 0, result: Some(value("7")) });
    let turns = story.start_loop(&branch);
    let turn = story.next_turn(turns, "0");
    let pay = story.call_at(&turn, effect("pay", "{}"));
    story.tell(Input::Close(pay));
    assert!(matches!(story.reply(first), Some(Ok(Reply::Winner(0, _)))));
    assert_eq!(story.count("effect.begun"), 1);
}
