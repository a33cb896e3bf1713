//! Bookmarks rest on one property: the entries that a run says it needs fold to the same run as all of them.

use onceward_core::run::{
    Attempt, Call, CallKind, EffectTerms, Ending, Fact, Finding, Frame, Progress, StepPolicy, Validate,
};
use onceward_core::{Failure, Fold, Millis, Outcome, Seq, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::story::{Story, call, id, value};

const KINDS: [CallKind; 8] = {
    use CallKind::*;
    [Step, Effect, Map, Loop, First, Question, Signal, Timer]
};

const ANYTHING: Validate = |_, _, _| Ok(None);

/// Has a person do something, perhaps to `subject`.
fn intervene(story: &mut Story, subject: &Call, how: u8) {
    let (run, truth) = (&story.run, value(if how.is_multiple_of(5) { "false" } else { "true" }));
    let record = run.find(&subject.key).map(|record| record.seq).unwrap_or_default();
    let drafts = match how % 8 {
        0 => run.pause(&id(), None),
        1 | 2 => return story.write(run.resume(&id(), how % 16 == 1).unwrap_or_default()),
        3 | 4 => run.signal(&id(), "signal", &truth, 0, ANYTHING).map(Some),
        5 if how < 128 => return story.edit(record),
        _ => run.answer(
            &format!("question-{record}"),
            onceward_core::run::Answering {
                answer: &truth,
                caller: &onceward_core::access::Caller::local("person"),
                by: None,
                reason: None,
            },
            ANYTHING,
        ),
    };
    story.write(drafts.unwrap_or_default());
}

/// Makes something happen to a new call or to one on record. Much of it is refused, which is part of the test.
fn act(story: &mut Story, calls: &mut Vec<Call>, (what, which, how): (u8, usize, u8)) {
    let frames: Vec<_> = (story.run.calls().filter(|record| record.ended.is_none()))
        .filter_map(|record| match &record.progress {
            Progress::Loop(turns) => Some(Frame { of: record.seq, index: turns.turn }),
            Progress::Map(_) => Some(Frame { of: record.seq, index: u64::from(how % 3) }),
            _ => None,
        })
        .collect();
    calls.retain(|call| story.run.find(&call.key).is_some());
    let subject = match calls.get(which % (calls.len() + 2)) {
        Some(call) => call.clone(),
        None => {
            let kind = KINDS[usize::from(what / 16) % KINDS.len()];
            let frame = frames.get(which / 64 % (frames.len() + 1)).copied();
            calls.push(call(kind, frame, story.entries.len() as u64));
            calls[calls.len() - 1].clone()
        }
    };
    let error = Failure::new("Error", "");
    let attempts = [Attempt::Returned(value("1")), Attempt::Failed(error.clone()), Attempt::Raised(error.clone())];
    let attempt = attempts[usize::from(how % 3)].clone();
    let terms = EffectTerms { timeout_ms: Millis(0), keyed_ms: Some(Millis(50)), undoable: false };
    let fact = match (what % 16, story.run.find(&subject.key).map_or(&Progress::None, |record| &record.progress)) {
        (0, _) => Fact::Cancelled { waited: Millis(1) },
        (13.., _) => return intervene(story, &subject, how),
        (2, Progress::Wait(_)) => Fact::Rejected { reason: String::new() },
        (2..6, Progress::Map(_)) if subject.key.kind == CallKind::First => Fact::Decided { index: u64::from(how % 3) },
        (1, _) => {
            let mut error = error;
            error.steps = story.run.calls().rev().take(3).map(|record| record.seq).collect();
            story.end(Ending::Finish(Outcome::Error(error)));
            story.take_over();
            return;
        }
        (2..8, Progress::Effect(it)) => Fact::Attempted { begun: it.attempt, attempt },
        (8..10, Progress::Effect(it)) => Fact::Again { after: it.attempt },
        (_, Progress::Effect(it)) => {
            let finding = if how % 4 == 0 { Finding::NotHappened } else { Finding::Happened(value("2")) };
            Fact::LookedUp { begun: it.attempt, finding, asked: story.now, terms }
        }
        (_, Progress::Map(_)) => Fact::Item { index: u64::from(how % 3), result: value("3") },
        (2, Progress::Loop(it)) => Fact::LoopCompleted { turn: it.turn, result: value("4") },
        (_, Progress::Loop(it)) => Fact::Checkpoint {
            turn: it.turn,
            state: value(&how.to_string()),
            version: 1,
            schema: value(&(how % 2).to_string()),
        },
        _ => match subject.key.kind {
            CallKind::Effect => Fact::Begin {
                approval_terms: Default::default(),
                returns: None,
                namesakes: Vec::new(),
                loosely: None,
                awaits_approval: false,
                max_ages: Vec::new(),
                key: "k".into(),
                terms,
                once: None,
                approval: how % 4 == 0,
            },
            CallKind::Map | CallKind::First => Fact::MapStarted,
            CallKind::Question | CallKind::Signal | CallKind::Timer => {
                Fact::Await { schema: value("{}"), deadline: Some(story.now + Millis(how.into())) }
            }
            CallKind::Loop => Fact::LoopStarted { version: 1, schema: value("0") },
            _ => Fact::Stepped { attempt, took: Millis(0), policy: StepPolicy { retries: 1, backoff: Millis(1) } },
        },
    };
    story.report(&subject, fact);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_needed_entries_and_those_after_them_fold_to_the_same_run(
        actions in prop::collection::vec(any::<(u8, usize, u8)>(), 100..300),
        bookmark_after in 0..100usize,
    ) {
        let (mut story, mut calls) = (Story::begin(), Vec::new());
        let mut bookmark = (Vec::new(), 0);
        for (count, action) in actions.into_iter().enumerate() {
            story.now = Timestamp(count as u64);
            act(&mut story, &mut calls, action);
            while let Some(drafts) = story.run.follow_up(story.now, ANYTHING) {
                story.write(drafts);
            }
            if count == bookmark_after {
                bookmark = (story.run.needed().unwrap(), story.entries.len());
            }
        }
        for (needed, rest) in [bookmark, (story.run.needed().unwrap(), story.entries.len())] {
            // An edit is a bookmark itself, so a load never starts before one.
            if story.entries[rest..].iter().all(|entry| entry.event.rewind().is_none()) {
                let loaded = story.fold(needed.into_iter().chain((rest as u64..story.entries.len() as u64).map(Seq)));
                prop_assert_eq!(&loaded, &story.run);
            }
        }
    }
}

#[test]
fn what_a_loop_needs_does_not_grow_with_its_turns() {
    let (mut story, turns) = (Story::begin(), call(CallKind::Loop, None, 0));
    story.report(&turns, Fact::LoopStarted { version: 1, schema: value("0") });
    for turn in 0..100 {
        let step = call(CallKind::Step, Some(Frame { of: story.record(&turns).seq, index: turn }), 0);
        story.report(
            &step,
            Fact::Stepped { attempt: Attempt::Returned(value("1")), took: Millis(0), policy: StepPolicy::default() },
        );
        story.report(&turns, Fact::Checkpoint { turn, state: value("1"), version: 1, schema: value("0") });
    }
    assert_eq!((story.entries.len(), story.run.needed().unwrap().len()), (203, 4));
}
