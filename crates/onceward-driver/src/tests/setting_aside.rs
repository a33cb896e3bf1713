//! Maps in which more items wait than may keep their threads.

use onceward_core::Error;

use super::story::{Story, question, step, value};
use crate::{CallId, CallSpec, Input, Policy};

/// Each of 65 items makes a step, and then asks a question. Returns the map, and the questions.
fn crowd(story: &mut Story, ordered: bool) -> (CallId, Vec<CallId>) {
    let map = story.call(CallSpec::new("each", value("[]"), ordered, Policy::Map { len: 65, limit: 1 }));
    let run_item = |index| {
        let place = story.next_item(map, index);
        let draft = story.call_at(&place, CallSpec { ordered, ..step("draft") });
        story.executes(draft, "1");
        story.call_at(&place, CallSpec { ordered, ..question() })
    };
    (map, (0..65).map(run_item).collect())
}

/// The SDK unwinds the last item.
fn unwind(story: &mut Story, map: CallId, question: CallId) {
    assert!(matches!(story.reply(question), Some(Err(Error::Stopped))));
    story.tell(Input::Close(question));
    story.tell(Input::ItemEnded { call: map, index: 64, result: None });
}

/// The last item is handed out again, and executes nothing.
fn replay(story: &mut Story, map: CallId) {
    let place = story.next_item(map, 64);
    for (spec, result) in [(step("draft"), "1"), (question(), "true")] {
        let call = story.call_at(&place, CallSpec { ordered: false, ..spec });
        story.delivers(call, result);
    }
    story.tell(Input::ItemEnded { call: map, index: 64, result: Some(value("1")) });
    assert_eq!((story.count("step.completed"), story.count("question.asked"), story.count("map.item")), (65, 65, 1));
}

#[test]
fn the_sixty_fifth_item_that_blocks_is_unwound_and_is_replayed_when_its_wait_ends() {
    let mut story = Story::begin();
    let (map, questions) = crowd(&mut story, false);
    questions[..64].iter().for_each(|question| story.is_pending(*question));
    unwind(&mut story, map, questions[64]);
    story.is_pending(map);
    story.answer("true");
    replay(&mut story, map);
}

#[test]
fn an_answer_that_comes_while_its_item_is_being_unwound_is_not_missed() {
    let mut story = Story::begin();
    let (map, questions) = crowd(&mut story, false);
    story.answer("true");
    unwind(&mut story, map, questions[64]);
    replay(&mut story, map);
}

#[test]
fn items_that_await_have_no_threads_and_are_not_set_aside() {
    let mut story = Story::begin();
    let (_, questions) = crowd(&mut story, true);
    questions.iter().for_each(|question| story.is_pending(*question));
}
