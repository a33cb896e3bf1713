//! Bookmarks rest on one property: the entries that a run says it needs fold to the same run as all of them.

use std::collections::BTreeSet;

use onceward_core::memory::{Computed, Held, Memory, MemoryChange, MemoryRuling, MemoryWrite, Namespace};
use onceward_core::run::{
    ApprovalTerms, Attempt, Call, CallKind, EffectTerms, Ending, Fact, Finding, Frame, Interruption, MESSAGE, Progress,
    StepPolicy, Validate, WhenBusy,
};
use onceward_core::{Draft, Failure, Fold, Limits, Millis, Outcome, RunId, Seq, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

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

const TERMS: EffectTerms = EffectTerms { timeout_ms: Millis(0), keyed_ms: Some(Millis(50)), undoable: false };

fn begin(approval_terms: ApprovalTerms, approval: bool) -> Fact {
    let (returns, namesakes, loosely, awaits_approval, max_ages, once) = Default::default();
    let (key, terms) = ("k".into(), TERMS);
    Fact::Begin { key, terms, once, approval, approval_terms, max_ages, returns, namesakes, loosely, awaits_approval }
}

/// The turn of each open loop, and one item of each open map or race.
fn open_frames(story: &Story, how: u8) -> Vec<Frame> {
    (story.run.calls().filter(|record| record.ended.is_none()))
        .filter_map(|record| match &record.progress {
            Progress::Loop(turns) => Some(Frame { of: record.seq, index: turns.turn }),
            Progress::Map(_) => Some(Frame { of: record.seq, index: u64::from(how % 3) }),
            _ => None,
        })
        .collect()
}

/// Makes something happen to a new call or to one on record. Much of it is refused, which is part of the test.
fn act(story: &mut Story, calls: &mut Vec<Call>, (what, which, how): (u8, usize, u8)) {
    let frames = open_frames(story, how);
    calls.retain(|call| story.run.find(&call.key).is_some());
    let subject = match calls.get(which % (calls.len() + 2)) {
        Some(call) => call.clone(),
        None => {
            let kind = KINDS[usize::from(what / 16) % KINDS.len()];
            // A conversation makes no call outside its turns.
            let frame = frames.get(which / 64 % (frames.len() + usize::from(!story.run.is_conversation()))).copied();
            calls.push(call(kind, frame, story.entries.len() as u64));
            calls[calls.len() - 1].clone()
        }
    };
    let error = Failure::new("Error", "");
    let attempts = [Attempt::Returned(value("1")), Attempt::Failed(error.clone()), Attempt::Raised(error.clone())];
    let attempt = attempts[usize::from(how % 3)].clone();
    let fact = match (what % 16, story.run.find(&subject.key).map_or(&Progress::None, |record| &record.progress)) {
        (0, _) => Fact::Cancelled { waited: Millis(1) },
        (13.., _) => return intervene(story, &subject, how),
        (2, Progress::Wait(_)) => Fact::Rejected { reason: String::new() },
        (2..6, Progress::Map(_)) if subject.key.kind == CallKind::First => Fact::Decided { index: u64::from(how % 3) },
        (1, _) if !story.run.is_conversation() => {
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
            Fact::LookedUp { begun: it.attempt, finding, asked: story.now, terms: TERMS }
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
            CallKind::Effect => {
                let (timeout, remind) = (Some(Millis(20 + u64::from(how))), vec![Millis(3), Millis(9)]);
                begin(ApprovalTerms { timeout, remind, approvers: Vec::new() }, how % 4 == 0)
            }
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

/// Makes an effect from its beginning to its end, in one of the open turns, items or branches.
fn make_effect(story: &mut Story, which: usize, how: u8) {
    let frames = open_frames(story, how);
    let mut effect =
        call(CallKind::Effect, frames.get(which % frames.len().max(1)).copied(), story.entries.len() as u64);
    effect.key.site.name = format!("effect {}", how % 4);
    story.report(&effect, begin(ApprovalTerms::default(), false));
    if let Some(begun) = story.run.find(&effect.key).and_then(|record| record.effect()).map(|it| it.attempt) {
        story.report(&effect, Fact::Attempted { begun, attempt: Attempt::Returned(value("1")) });
    }
}

/// Makes something happen to a conversation, or in its turn. `turns` is its loop.
fn converse(story: &mut Story, turns: &Call, calls: &mut Vec<Call>, (what, which, how): (u8, usize, u8)) {
    let record = story.record(turns);
    let Progress::Loop(it) = &record.progress else { panic!("a conversation is a loop") };
    let (turn, checkpoint) = (it.turn, it.state_at);
    let mut receive = call(CallKind::Signal, Some(Frame { of: record.seq, index: turn }), 0);
    MESSAGE.clone_into(&mut receive.key.site.name);
    story.report(&receive, Fact::Await { schema: value("{}"), deadline: None });
    let has_message = story.run.find(&receive.key).is_some_and(|record| record.ended.is_some());
    let busy = [WhenBusy::Queue, WhenBusy::Interrupt, WhenBusy::Reject][usize::from(how % 3)];
    match which % 32 {
        0 => story.write(story.run.declare(busy, &value("{}"))),
        1 => story.edit(if how < 128 { checkpoint } else { Seq((which / 32 % story.entries.len()) as u64) }),
        2 => drop(story.take_over()),
        choice if choice < 6 || !has_message => {
            story.write(story.run.send(&id(), &value("1"), Some(busy), 0, ANYTHING).unwrap_or_default());
        }
        6 => {
            let (reply, state, schema) = (value("2"), value(&how.to_string()), value(&(how % 2).to_string()));
            story.report(turns, Fact::Replied { turn, reply, state, version: 1, schema });
        }
        7..10 => drop(story.report(turns, Fact::TurnFailed { turn, error: Failure::new("Error", "") })),
        10..16 => make_effect(story, which / 32, how),
        _ => act(story, calls, (what, which / 32, how)),
    }
    // A driver gives its lease back once an interruption has ended its turn.
    if story.run.interruption() == Interruption::Over && how.is_multiple_of(2) {
        story.take_over();
    }
}

fn config(cases: u32) -> ProptestConfig {
    let chosen = std::env::var("PROPTEST_CASES").ok().and_then(|cases| cases.parse().ok());
    let cases = chosen.unwrap_or(cases);
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 5_000,
        ..Default::default()
    }
}

/// Plays random stories, loading the run from the entries that it needs after every few actions. Each of the `kinds` of
/// entry must have been among those.
fn check_stories(kinds: &[&str], begin: fn() -> Story, act: impl Fn(&mut Story, &mut Vec<Call>, (u8, usize, u8))) {
    let needed_kinds = std::cell::RefCell::new(BTreeSet::new());
    let checked =
        TestRunner::new(config(128)).run(&prop::collection::vec(any::<(u8, usize, u8)>(), 1..400), |actions| {
            let (mut story, mut calls) = (begin(), Vec::new());
            for (count, action) in actions.iter().enumerate() {
                story.now = Timestamp(count as u64);
                act(&mut story, &mut calls, *action);
                while let Some(drafts) = story.run.follow_up(story.now, ANYTHING) {
                    story.write(drafts);
                }
                if (actions.len() - count) % 4 == 1 {
                    let needed = story.run.needed().expect("a run can be bookmarked");
                    needed_kinds.borrow_mut().extend(needed.iter().map(|seq| story.entries[seq.0 as usize].kind()));
                    let (loaded, kinds) =
                        (story.fold(needed), || Vec::from_iter(story.entries.iter().map(|it| it.kind()).enumerate()));
                    prop_assert!(
                        loaded == story.run,
                        "after {:?}\nloaded {:?}\nwhole {:?}",
                        kinds(),
                        loaded,
                        story.run
                    );
                }
            }
            Ok(())
        });
    checked.unwrap_or_else(|failure| panic!("{failure}"));
    assert_eq!(
        Vec::from_iter(kinds.iter().filter(|kind| !needed_kinds.borrow().contains(**kind))),
        [&""; 0],
        "never needed"
    );
}

#[test]
fn the_needed_entries_of_a_conversation_fold_to_the_same_run() {
    fn turns() -> Call {
        call(CallKind::Loop, None, u64::MAX)
    }
    let begin = || {
        let mut story = Story::begin();
        story.write(story.run.declare(WhenBusy::Queue, &value("{}")));
        story.report(&turns(), Fact::LoopStarted { version: 1, schema: value("0") });
        story
    };
    let kinds = [
        "conversation.declared",
        "turn.interrupted",
        "turn.ended",
        "leftover.claimed",
        "run.edited",
        "question.reminded",
    ];
    check_stories(&kinds, begin, |story, calls, action| converse(story, &turns(), calls, action));
}

#[test]
fn the_needed_entries_of_races_whose_losers_made_effects_fold_to_the_same_run() {
    let kinds = ["first.left_behind", "leftover.claimed", "question.reminded"];
    check_stories(&kinds, Story::begin, |story, calls, (what, which, how)| match which % 4 {
        0 => make_effect(story, which / 4, how),
        _ => act(story, calls, (what, which / 4, how)),
    });
}

proptest! {
    #![proptest_config(config(256))]

    #[test]
    fn the_needed_entries_of_a_namespace_fold_to_the_same_memory(
        actions in prop::collection::vec((0..4u8, 0..6u8, 0..40u8), 1..120),
    ) {
        let (mut memory, mut entries) = (Memory::default(), Vec::new());
        for (what, key, number) in actions {
            let (key, new) = (key.to_string(), value(&"9".repeat(1 + usize::from(number % 9))));
            let run = RunId::new(&format!("run-{number}"), &Limits::default()).unwrap();
            let from = memory.get(&key).map_or(Held::Nothing, |it| Held::Value(it.value.clone())).digest();
            let change = match what {
                0 => Some(MemoryChange::Put(new)),
                1 => Some(MemoryChange::Delete),
                2 => Some(MemoryChange::Update(vec![Computed { from, outcome: Outcome::Result(new) }])),
                _ => None,
            };
            let write = change.map(|change| MemoryWrite { namespace: Namespace(vec!["n".to_owned()]), key, change });
            let event = match write.map(|write| memory.rule(&write, Some(&run)).unwrap()) {
                Some(MemoryRuling::Done(_, event)) => event.map(|event| *event),
                Some(MemoryRuling::Compute(_)) => panic!("the update was made of what its key holds"),
                None => memory.read_by(&run),
            };
            if let Some(event) = event {
                let at = entries.len() as u64;
                entries.push(Draft::from(event).stamp(Seq(at), Timestamp(at), "actor", "principal"));
                memory.apply(&entries[at as usize]).unwrap();
            }
            let mut loaded = Memory::default();
            memory.needed().unwrap().into_iter().for_each(|seq| loaded.apply(&entries[seq.0 as usize]).unwrap());
            prop_assert_eq!(&loaded, &memory);
        }
    }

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
