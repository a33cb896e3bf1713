use super::{Match, Pairing, Replay};
use crate::run::CallKind::{self, Effect, Question, Step};
use crate::run::{CallKey, CallRecord, Ended, Frame, Map, Pending, Progress, Site};
use crate::{Limits, Millis, Outcome, Seq, Timestamp, Value};

fn key(kind: CallKind, name: &str, arg: &str) -> CallKey {
    let site = Site { name: name.to_owned(), frame: None, scope: Vec::new(), undoes: None, strand: None };
    CallKey::first(kind, site, &Value::from_plain(arg.into(), &Limits::default()).unwrap()).unwrap()
}

fn search(arg: &str) -> CallKey {
    key(Step, "search", arg)
}

/// The same call, in an item of the map or race that entry 1 opened.
fn in_item(index: u64, key: CallKey) -> CallKey {
    CallKey { site: Site { frame: Some(Frame { of: Seq(1), index }), ..key.site }, ..key }
}

/// The record of a call that entry `opened` opened, and that entry `ended` ended.
fn record(key: CallKey, opened: u64, ended: Option<u64>) -> CallRecord {
    let progress = match key.kind {
        Step => Progress::None,
        CallKind::Map | CallKind::First => Progress::Map(Map::default()),
        _ => Progress::Wait(Box::<Pending>::default()),
    };
    let ended = ended.map(|at| Ended { seq: Seq(at), outcome: Outcome::Result(Value::default()), by_hand: false });
    let (aliases, overlapped, made_after, excused, reclaimed, cancelled, entries) = Default::default();
    let (seq, time, ordered) = (Seq(opened), Timestamp(0), true);
    CallRecord {
        seq,
        key,
        time,
        aliases,
        ordered,
        overlapped,
        made_after,
        excused,
        reclaimed,
        cancelled,
        progress,
        ended,
        entries,
    }
}

fn done(key: CallKey, at: u64) -> CallRecord {
    record(key, at, Some(at))
}

fn pair(replay: &mut Replay, key: CallKey, pairing: Pairing) -> Match {
    let (key, position) = replay.open(key, &[]);
    replay.claim(&key, position, pairing)
}

/// Makes a call, and returns the entry that opened the record which it matches.
fn make(replay: &mut Replay, key: CallKey) -> Option<u64> {
    match pair(replay, key, Pairing::Exact) {
        Match::Recorded(record) => Some(record.seq.0),
        Match::Unmatched => None,
        other => panic!("it is {other:?}"),
    }
}

#[test]
fn calls_find_their_records_in_any_order_and_identical_ones_by_their_count() {
    let again = CallKey { count: 1, ..search("a") };
    let mut replay = Replay::new([done(search("a"), 1), done(search("b"), 2), done(again, 3)], None);
    assert_eq!(["b", "a", "a", "a"].map(|arg| make(&mut replay, search(arg))), [Some(2), Some(1), Some(3), None]);
}

#[test]
fn a_new_step_is_held_only_until_the_recorded_ones_of_its_name_are_made() {
    let mut replay = Replay::new([done(search("a"), 1)], None);
    assert_eq!(replay.obstacle(&search("b")), Some(Seq(1)));
    assert_eq!(replay.obstacle(&key(Step, "write", "b")), None);
    make(&mut replay, search("a"));
    assert_eq!(replay.obstacle(&search("b")), None);
}

#[test]
fn a_new_effect_is_held_by_a_recorded_question_of_any_name_unless_that_was_withdrawn() {
    let (asked, pay) = (record(key(Question, "ask", ""), 1, None), key(Effect, "pay", ""));
    assert_eq!(Replay::new([asked.clone()], None).obstacle(&pay), Some(Seq(1)));
    assert_eq!(Replay::new([asked.clone()], None).obstacle(&search("a")), None);
    let withdrawn = CallRecord { cancelled: Some((Seq(2), Millis(0))), ..asked };
    assert_eq!(Replay::new([withdrawn], None).obstacle(&pay), None);
}

#[test]
fn an_item_with_effects_of_its_own_is_not_held_by_those_of_other_items() {
    let ask = |index| in_item(index, key(Question, "ask", ""));
    let pay = |index| in_item(index, key(Effect, "pay", ""));
    let map = record(key(CallKind::Map, "each", ""), 1, None);
    let mut replay = Replay::new([map, record(ask(0), 2, None), record(ask(1), 3, None)], None);
    make(&mut replay, ask(1));
    assert_eq!((replay.obstacle(&pay(1)), replay.obstacle(&pay(2))), (None, Some(Seq(2))));
    assert!(replay.is_early(Frame { of: Seq(1), index: 2 }));
}

#[test]
fn a_changed_step_is_paired_only_if_its_code_or_a_person_says_so() {
    let is_kept = |record: CallRecord, keep_before, pairing| {
        matches!(pair(&mut Replay::new([record], keep_before), search("new"), pairing), Match::Kept(_))
    };
    let old = || done(search("old"), 5);
    assert!(!is_kept(old(), None, Pairing::Exact));
    assert!(is_kept(old(), None, Pairing::Keep));
    assert!(is_kept(old(), Some(Seq(6)), Pairing::Exact));
    assert!(!is_kept(old(), Some(Seq(4)), Pairing::Exact), "the person spoke before it was recorded");
    assert!(!is_kept(CallRecord { overlapped: true, ..old() }, None, Pairing::Keep), "its place means nothing");
}

#[test]
fn a_changed_effect_is_never_paired() {
    let mut replay = Replay::new([done(key(Effect, "pay", "old"), 1)], Some(Seq(9)));
    assert_eq!(pair(&mut replay, key(Effect, "pay", "new"), Pairing::Keep), Match::Unmatched);
}

#[test]
fn a_call_whose_record_was_adopted_by_a_guess_is_contested() {
    let mut replay = Replay::new([done(search("a"), 1)], None);
    let (today, _) = replay.open(search("b"), &[]);
    assert_eq!(Vec::from_iter(replay.candidates(&today, Seq(0)).map(|it| it.seq)), [Seq(1)]);
    assert!(replay.adopt(Seq(1), &today, true).is_some());
    assert_eq!(replay.adopt(Seq(1), &search("c"), true), None);
    assert_eq!(pair(&mut replay, search("a"), Pairing::Exact), Match::Contested(Seq(1)));
}

#[test]
fn outcomes_are_due_in_the_order_in_which_they_ended_in_their_own_frame() {
    let (slow, quick) = (record(search("b"), 2, Some(5)), done(search("a"), 4));
    let mut replay = Replay::new([slow, done(in_item(0, search("a")), 3), quick], None);
    assert!(replay.is_due(None, Seq(4)) && !replay.is_due(None, Seq(5)));
    assert_eq!(replay.blocker(None), Some(Seq(4)));
    make(&mut replay, search("a"));
    assert!(!replay.is_due(None, Seq(5)), "the agent has yet to be given the first");
    replay.dequeue(None, Seq(4));
    assert!(replay.is_due(None, Seq(5)));
}

#[test]
fn skipping_drops_a_step_with_its_namesakes_and_stops_at_an_effect() {
    let records = [done(search("a"), 1), done(key(Effect, "pay", ""), 2), done(search("b"), 3)];
    let mut replay = Replay::new(records, None);
    assert!(!replay.skip(None, Seq(2), |name| name == Replay::PLAIN_TIMER));
    assert!(replay.skip(None, Seq(2), |_| true));
    assert!(!replay.skip(None, Seq(4), |_| true));
    assert_eq!(replay.blocker(None), Some(Seq(2)));
    replay.dequeue(None, Seq(2));
    assert!(!replay.is_due(None, Seq(4)), "the effect has yet to be made");
    make(&mut replay, key(Effect, "pay", ""));
    replay.dequeue(None, Seq(2));
    assert!(replay.is_due(None, Seq(4)));
}

#[test]
fn the_branches_of_a_race_are_ready_in_the_order_in_which_their_waits_ended() {
    let ready = |ends: [Option<u64>; 2]| {
        let wait = |index: u64| record(in_item(index, key(Question, "ask", "")), 2 + index, ends[index as usize]);
        let mut waits = [wait(0), wait(1)];
        waits.iter_mut().for_each(|it| it.entries.push(it.seq));
        let race = record(key(CallKind::First, "first", ""), 1, None);
        Replay::new([race].into_iter().chain(waits), None).ready_branches(Seq(1))
    };
    assert_eq!(ready([Some(5), Some(4)]), [1, 0]);
    assert_eq!(ready([Some(5), None]), [0]);
    assert!(ready([None, None]).is_empty());
}

#[test]
fn a_turn_that_starts_again_forgets_its_calls() {
    let records = [done(in_item(0, search("a")), 2), record(in_item(0, key(Question, "ask", "")), 3, None)];
    let mut replay = Replay::new(records, None);
    replay.restart(Frame { of: Seq(1), index: 0 });
    assert_eq!((make(&mut replay, in_item(0, search("a"))), replay.unclaimed_effect(None)), (None, None));
}
