use onceward_core::{Agreement, Digest, Event, History, JournaledHistories, Limits, Seq, Value};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::story::value;

const ITEMS: [&str; 6] = [
    r#"{"role":"user","content":"{\"$\":\"history\","}"#,
    r#"{"$":"enum","class":"A","name":"B","v":1}"#,
    r#"{"key":{"$":"secret","v":"hunter2"}}"#,
    r#""postgres://shop:hunter2@db""#,
    r#"[{"$":"history","v":[1,2]}]"#,
    "7",
];

fn history<'a>(items: impl IntoIterator<Item = &'a str>) -> History {
    items.into_iter().fold(History::default(), |before, item| before.appended(&value(item)).expect("it is valid"))
}

fn holding(histories: &[History]) -> Value {
    let outline = format!("[{}]", histories.iter().map(History::outline).collect::<Vec<_>>().join(","));
    Value::from_outline(outline, histories, &Limits::default()).expect("it is valid")
}

fn completed(result: Value) -> Event {
    Event::RunCompleted { result }
}

/// Reads entry `seq` as one does who has read no other, and counts the entries that this takes.
fn read_alone(journal: &[Event], seq: usize) -> Option<(Event, usize)> {
    let (mut histories, mut event, mut count) = (JournaledHistories::default(), journal[seq].clone(), 1);
    for mut missing in histories.missing(&mut event, Seq(seq as u64)).ok()? {
        while let Some(wanted) = missing.wanted() {
            missing.supply(journal[wanted.0 as usize].clone())?;
            count += 1;
        }
        missing.finish(&mut histories)?;
    }
    histories.restore(&mut event, Seq(seq as u64)).ok().map(|()| (event, count))
}

fn write(values: impl IntoIterator<Item = Value>) -> Vec<Event> {
    let mut histories = JournaledHistories::default();
    let stored = |(value, seq)| histories.abridge(&mut completed(value), Seq(seq)).ok().flatten().expect("it is valid");
    values.into_iter().zip(0..).map(stored).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn branching_histories_read_as_their_whole_texts_do(moves in prop::collection::vec(any::<[Index; 3]>(), 1..30)) {
        let (mut all, mut values) = (vec![History::default()], Vec::new());
        for [from, item, other] in moves {
            all.push(from.get(&all).appended(&value(ITEMS[item.index(ITEMS.len())])).unwrap());
            values.push(holding(&[other.get(&all).clone(), all[all.len() - 1].clone()]));
        }
        let (journal, mut reader) = (write(values.clone()), JournaledHistories::default());
        for (seq, outlined) in values.iter().enumerate() {
            let whole = value(outlined.text());
            prop_assert_eq!((outlined.size(), outlined.hashes()), (whole.size(), whole.hashes()));
            prop_assert_eq!(outlined.masked().unwrap(), whole.masked().unwrap());
            prop_assert_eq!(outlined.masked().unwrap().hashes(), whole.masked().unwrap().hashes());
            prop_assert_eq!(serde_json::to_string(outlined).unwrap(), whole.text());

            let mut in_order = journal[seq].clone();
            reader.restore(&mut in_order, Seq(seq as u64)).unwrap();
            prop_assert_eq!(&in_order, &completed(whole));
            prop_assert_eq!(read_alone(&journal, seq).unwrap().0, in_order);
        }
    }
}

#[test]
fn the_digest_of_a_history_is_the_one_that_the_format_describes() {
    let chain =
        ["1", "2"].iter().fold([0; 32], |chain, item| Digest::of(&[chain, value(item).digest().unwrap().0].concat()).0);
    let fed = [b"h".as_slice(), &2u64.to_be_bytes(), &chain].concat();
    assert_eq!(value(r#"{"$":"history","v":[1,2]}"#).digest(), Ok(Digest::of(&fed)));
}

#[test]
fn an_entry_has_only_what_was_added_and_a_change_to_that_is_found() {
    let long = history(vec![r#""message""#; 500]);
    let mut journal = write((499..=500).map(|len| holding(&[long.truncated(len).clone()])));
    assert_eq!(journal[1].payload().unwrap().matches("message").count(), 1);

    journal[0] =
        Event::parse("run.completed", &journal[0].payload().unwrap().replacen("message", "massage", 1)).unwrap();
    assert_eq!(read_alone(&journal, 1), None);
}

#[test]
fn a_small_history_is_not_read_through_all_of_its_large_entries() {
    let (long, ballast) = (history(vec!["1"; 100]), format!("{:?}", "x".repeat(100_000)));
    let beside_ballast = |len| {
        let history = long.truncated(len).clone();
        Value::from_outline(format!("[{ballast},{}]", history.outline()), &[history], &Limits::default()).unwrap()
    };
    let (_, entries_read) = read_alone(&write((1..=100).map(beside_ballast)), 99).unwrap();
    assert!(entries_read < 15, "{entries_read}");
}

#[test]
fn a_value_that_has_only_a_part_of_a_history_is_never_stored() {
    let part = value(&history(["1"]).outline());
    assert!(part.digest().is_err());
    assert!(JournaledHistories::default().abridge(&mut completed(part), Seq(0)).is_err());
}

#[test]
fn the_limits_count_the_items_of_a_history() {
    let (mut small, mut shallow) = (Limits::default(), Limits::default());
    (small.payload_bytes, shallow.depth) = (200, 3);
    let value = holding(&[history(vec!["[[1]]"; 100])]);
    assert!(value.check(&Limits::default()).is_ok() && value.check(&small).is_err() && value.check(&shallow).is_err());
}

#[test]
fn a_history_is_the_same_argument_as_the_list_that_it_replaces() {
    let today = holding(&[history(["1", "2"])]);
    assert_eq!(value("[[1,2]]").compare(&today), Ok(Agreement::Same));
    assert_eq!(value("[[1,3]]").compare(&today), Ok(Agreement::Different));
}

#[test]
fn a_long_history_gives_any_item_and_is_dropped_without_overflowing_the_stack() {
    let numbers: Vec<_> = (0..50_000).map(|number| number.to_string()).collect();
    let long = history(numbers.iter().map(String::as_str));
    assert!(numbers.iter().enumerate().all(|(at, number)| long.truncated(at + 1).items(at)[0].text() == number));
}

#[test]
fn a_text_with_too_many_items_is_refused_before_they_take_memory() {
    let text = format!(r#"{{"$":"history","v":[{}0]}}"#, "0,".repeat(History::MAX_ITEMS / 2));
    let refusal = value(&format!("[{text},{text}]")).restored(|_| None).unwrap_err();
    assert!(refusal.to_string().contains("at most 200000 items"), "{refusal}");
}

#[test]
fn the_memory_of_a_journal_counts_each_item_once() {
    let (long, mut histories) =
        (history(vec![format!("{:?}", "x".repeat(10_000)).as_str(); 100]), JournaledHistories::default());
    for len in 1..=100 {
        let mut event = completed(holding(&[long.truncated(len).clone()]));
        histories.abridge(&mut event, Seq(len as u64)).unwrap();
        assert!(onceward_core::json::size(&event.outlined()) < 200);
    }
    assert!((1_000_000..1_100_000).contains(&histories.bytes()));
}
