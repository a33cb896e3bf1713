//! The short ways to commit give the same answers as the long ones.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use onceward_core::{JournalId, Seq};
use onceward_store::{Write, while_blocked};

use crate::place::{Place, on_both};
use crate::suite::{run, write};

/// One more entry and nothing else, which is what most steps append.
fn bare(id: &str, at: u64, term: u64, payload: &[u8]) -> Vec<Write> {
    vec![Write { term: Some(Seq(term)), ..write(id, at, payload) }]
}

fn to_the_ledger(at: u64) -> Write {
    Write { journal: JournalId("ledger".to_owned()), ..write("unused", at, b"") }
}

async fn of_many_bare_appends_at_one_place_exactly_one_is_made(place: Place) {
    let stores = [place.open().await, place.open().await];
    stores[0].append(vec![to_the_ledger(0), write("a", 0, b"")], None).await.unwrap();
    for at in 1..20 {
        let mut racers = tokio::task::JoinSet::new();
        for racer in 0..16u8 {
            let store = Arc::clone(&stores[usize::from(racer % 2)]);
            racers.spawn(async move { store.append(bare("a", at, 1, &[racer]), None).await.unwrap().then_some(racer) });
        }
        let winners: Vec<_> = racers.join_all().await.into_iter().flatten().collect();
        let rows = stores[0].read(&run("a").journal(), Seq(at)..Seq(99)).await.unwrap();
        assert_eq!(rows.into_iter().map(|row| row.payload).collect::<Vec<_>>(), [Some(winners)]);
    }
}

async fn a_bare_append_is_fenced_by_its_journal_and_by_the_ledgers(place: Place) {
    let store = place.open().await;
    store.append(vec![to_the_ledger(0), write("a", 0, b"")], None).await.unwrap();
    assert_eq!(store.append(bare("a", 1, 1, b""), None).await, Ok(true));
    store.append(vec![to_the_ledger(1)], None).await.unwrap();
    for (id, at, term, is_made) in
        [("a", 2, 1, false), ("a", 1, 2, false), ("a", 3, 2, false), ("b", 1, 2, false), ("a", 2, 2, true)]
    {
        assert_eq!(store.append(bare(id, at, term, b""), None).await, Ok(is_made));
    }
}

#[tokio::test]
async fn a_blocked_caller_commits_for_itself_but_never_waits_for_another_writer() {
    let place = Place::sqlite();
    let (store, Place::Sqlite(folder)) = (place.open().await, &place) else { unreachable!() };
    let mut cx = Context::from_waker(Waker::noop());
    let mut alone = store.append(vec![write("a", 0, b"")], None);
    assert_eq!(while_blocked(|| alone.as_mut().poll(&mut cx)), Poll::Ready(Ok(true)));

    let other = rusqlite::Connection::open(folder.path().join("new folder/store")).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let mut blocked = store.append(vec![write("a", 1, b"")], None);
    assert_eq!(while_blocked(|| blocked.as_mut().poll(&mut cx)), Poll::Pending);
    other.execute_batch("COMMIT").unwrap();
    assert_eq!(blocked.await, Ok(true));
}

on_both! {
    of_many_bare_appends_at_one_place_exactly_one_is_made,
    a_bare_append_is_fenced_by_its_journal_and_by_the_ledgers,
}
