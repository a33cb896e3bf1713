//! What goes in each write: the end of a turn or an item shares the next, and arguments go only once.

use onceward_core::WaitKind;

use super::story::{SECOND, Story, effect, question, step, value};
use crate::{CallId, CallSpec, Input, Place, Policy, Reply, Request};

fn end_turn(story: &mut Story, turns: CallId, state: &str) {
    story.ask(turns, Request::Checkpoint { state: value(state), version: 1, schema: value("{}") });
}

/// Plays a first turn that makes a step. Returns the loop, and the place of its second turn.
fn one_turn(story: &mut Story) -> (CallId, Place) {
    let turns = story.start_loop(&Place::default());
    let place = story.next_turn(turns, "0");
    let think = story.call_at(&place, step("think"));
    story.executes(think, "1");
    end_turn(story, turns, "1");
    (turns, story.next_turn(turns, "1"))
}

fn sizes(story: &Story) -> Vec<usize> {
    story.writes().iter().map(Vec::len).collect()
}

#[test]
fn a_checkpoint_is_on_record_before_the_next_turns_effect_executes_and_shares_its_write() {
    let mut story = Story::begin();
    let (_, place) = one_turn(&mut story);
    assert_eq!(story.count("loop.checkpoint"), 0);
    let pay = story.call_at(&place, effect("pay", "{}"));
    assert!(matches!(story.reply(pay), Some(Ok(Reply::Execute(_)))));
    assert_eq!((story.count("loop.checkpoint"), sizes(&story)), (1, vec![1, 1, 2]));
}

#[test]
fn a_turn_whose_checkpoint_is_lost_is_replayed_and_executes_nothing() {
    let mut story = Story::begin();
    one_turn(&mut story);
    story.resume();
    let turns = story.start_loop(&Place::default());
    let place = story.next_turn(turns, "0");
    let think = story.call_at(&place, step("think"));
    story.delivers(think, "1");
}

#[test]
fn a_checkpoint_waits_no_longer_than_the_next_look_for_news_or_park() {
    let mut story = Story::begin();
    one_turn(&mut story);
    story.tell(Input::LookForNews);
    assert_eq!(story.count("loop.checkpoint"), 1);

    let mut story = Story::begin();
    let (_, place) = one_turn(&mut story);
    story.call_at(&place, question());
    story.pass(SECOND);
    story.has_parked_for(&[WaitKind::Question]);
    assert_eq!(story.count("loop.checkpoint"), 1);
}

#[test]
fn the_checkpoint_of_a_turn_that_made_no_call_is_written_before_the_next_begins() {
    let mut story = Story::begin();
    let turns = story.start_loop(&Place::default());
    story.next_turn(turns, "0");
    end_turn(&mut story, turns, "1");
    assert_eq!(story.count("loop.checkpoint"), 1);
}

#[test]
fn items_in_a_row_cost_one_write_each_and_the_list_of_them_is_sent_once() {
    let mut story = Story::begin();
    let map = story.call(CallSpec::new("each", value("[7,8,9]"), true, Policy::Map { len: 3, limit: 1 }));
    for index in 0..3 {
        let place = story.next_item(map, index);
        let look = story.call_at(&place, step("look"));
        story.executes(look, "1");
        story.tell(Input::ItemEnded { call: map, index, result: Some(value("1")) });
    }
    assert!(matches!(story.reply(map), Some(Ok(Reply::Results(results))) if results.len() == 3));
    assert_eq!(sizes(&story), [1, 1, 2, 2, 1, 1]);
    assert_eq!(story.writes().concat().iter().filter(|it| it.call.args == value("[7,8,9]")).count(), 1);
}

#[test]
fn a_result_that_was_put_off_is_written_when_the_last_item_raises_without_a_call() {
    let mut story = Story::begin();
    let map = story.call(CallSpec::new("each", value("[]"), false, Policy::Map { len: 2, limit: 1 }));
    let place = story.next_item(map, 0);
    let look = story.call_at(&place, step("look"));
    story.executes(look, "1");
    story.tell(Input::ItemEnded { call: map, index: 0, result: Some(value("1")) });
    story.next_item(map, 1);
    story.tell(Input::ItemEnded { call: map, index: 1, result: None });
    assert!(matches!(story.reply(map), Some(Ok(Reply::Raise(raised))) if raised == [1]));
    assert_eq!(story.count("map.item"), 1);
}
