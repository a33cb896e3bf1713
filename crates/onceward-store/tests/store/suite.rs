//! What the engine relies on in a store. Each test runs on both databases.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::record::{self, RecordStatus};
use onceward_core::run::{Assignment, CallKind, Executing, Standing, Status};
use onceward_core::{Digest, Epoch, JournalId, Limits, RecordId, RunId, Seq, Timestamp};
use onceward_store::{
    Chunks, Claim, IdempotencyRecord, Lease, Listing, RecordFilter, RunFilter, RunListing, Turn, WorkerRow, Write,
};

use crate::place::{Place, on_both};

const HOUR: Duration = Duration::from_secs(3600);

pub(crate) fn run(id: &str) -> RunId {
    RunId::new(id, &Limits::default()).expect("the id is valid")
}

pub(crate) fn write(id: &str, at: u64, payload: &[u8]) -> Write {
    let entries = vec![(b"envelope".to_vec(), payload.to_vec())];
    Write::new(run(id).journal(), Seq(at), [7; 32], entries, Timestamp(at))
}

pub(crate) fn with_status(status: Status, write: Write) -> Write {
    Write {
        listing: Some(Listing::Run(RunListing {
            queue: "default".to_owned(),
            due: matches!(status, Status::Queued | Status::Running).then_some(Timestamp(0)),
            agent: "agent".to_owned(),
            starter: "me".to_owned(),
            standing: Standing { status, waits: Vec::new() },
            leased: status == Status::Running,
            root: None,
            spent: Default::default(),
        })),
        ..write
    }
}

fn leased(epoch: u64, ttl: Duration) -> Vec<Write> {
    vec![Write {
        lease: Some(Lease { epoch: Epoch(epoch), ttl, remote: false }),
        ..with_status(Status::Running, write("a", epoch - 1, b""))
    }]
}

async fn an_append_to_several_journals_is_whole_or_nothing(place: Place) {
    let store = place.open().await;
    assert_eq!(store.append(vec![write("a", 0, b"first")], None).await, Ok(true));
    for stale in [0, 2] {
        assert_eq!(store.append(vec![write("b", 0, b""), write("a", stale, b"")], None).await, Ok(false));
    }
    assert_eq!(store.journals(None, 10).await, Ok(vec![JournalId("run/a".into())]));
    assert_eq!(store.append(vec![write("b", 0, b""), write("a", 1, b"second")], None).await, Ok(true));
    let rows = store.read(&run("a").journal(), Seq(0)..Seq(u64::MAX)).await.unwrap();
    assert_eq!(rows.into_iter().map(|row| row.payload.unwrap()).collect::<Vec<_>>(), [b"first".as_slice(), b"second"]);
}

async fn of_many_appends_at_one_place_exactly_one_is_made(place: Place) {
    let stores = [place.open().await, place.open().await];
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..64u8 {
        let store = Arc::clone(&stores[usize::from(racer % 2)]);
        racers.spawn(async move { store.append(vec![write("a", 0, &[racer])], None).await.unwrap().then_some(racer) });
    }
    let winners: Vec<_> = racers.join_all().await.into_iter().flatten().collect();
    assert_eq!(Some(winners), stores[0].read(&run("a").journal(), Seq(0)..Seq(9)).await.unwrap()[0].payload);
}

async fn a_lease_lasts_until_it_expires_or_is_replaced(place: Place) {
    let id = run("a");
    let (first, second) = (place.open().await, place.open().await);
    first.append(leased(1, Duration::ZERO), None).await.unwrap();
    assert_eq!(second.is_driven(&id).await, Ok(false));
    assert_eq!(first.renew(&id, Epoch(1), HOUR, &[]).await, Ok(true));
    assert_eq!(second.is_driven(&id).await, Ok(true));

    second.append(leased(2, HOUR), None).await.unwrap();
    assert_eq!(first.renew(&id, Epoch(1), HOUR, &[]).await, Ok(false));

    first.append(leased(3, HOUR), None).await.unwrap();
    first.append(vec![with_status(Status::Queued, write("a", 3, b""))], None).await.unwrap();
    assert_eq!((first.is_driven(&id).await, first.renew(&id, Epoch(3), HOUR, &[]).await), (Ok(false), Ok(false)));
}

async fn the_calls_beside_a_lease_go_when_it_lapses_is_replaced_or_ends(place: Place) {
    let (store, id) = (place.open().await, run("a"));
    let calls = [7, 9].map(|since| Executing::new(CallKind::Step, "search", Timestamp(since)));
    let shown = async || {
        let since = store.tally(Timestamp(0), u64::MAX).await.unwrap()[0].executing_since;
        (store.runs(RunFilter::default(), 1).await.unwrap().remove(0).executing, since)
    };
    store.append(leased(1, HOUR), None).await.unwrap();
    store.renew(&id, Epoch(1), HOUR, &calls).await.unwrap();
    assert_eq!(shown().await, (calls.to_vec(), Some(Timestamp(7))));
    store.renew(&id, Epoch(1), Duration::ZERO, &calls).await.unwrap();
    assert_eq!(shown().await, (vec![], None));
    store.append(leased(2, HOUR), None).await.unwrap();
    assert_eq!(shown().await, (vec![], None));
    store.renew(&id, Epoch(2), HOUR, &calls).await.unwrap();
    store.append(vec![with_status(Status::Queued, write("a", 2, b""))], None).await.unwrap();
    assert_eq!(shown().await, (vec![], None));
}

async fn runs_are_paged_newest_first_across_statuses(place: Place) {
    let store = place.open().await;
    for (id, status) in
        ["a", "b", "c", "d", "e"].into_iter().zip([Status::Queued, Status::Failed, Status::Completed].repeat(2))
    {
        store.append(vec![with_status(status, write(id, 0, b""))], None).await.unwrap();
    }
    let wanted = RunFilter { statuses: vec![Status::Queued, Status::Failed], ..RunFilter::default() };
    let mut rows = store.runs(wanted.clone(), 3).await.unwrap();
    rows.extend(store.runs(RunFilter { before: Some(rows[2].number), ..wanted }, 3).await.unwrap());
    assert_eq!(rows.iter().map(|row| row.id.as_str()).collect::<String>(), "edba");
}

async fn a_memo_is_stored_with_its_writes_or_not_at_all(place: Place) {
    let (store, key) = (place.open().await, Digest::of(b"key"));
    let idempotency =
        |reply: &str| Some(IdempotencyRecord { key, seal: key, reply: reply.to_owned(), about: run("a").journal() });
    assert_eq!(store.append(vec![write("a", 1, b"")], idempotency("stale")).await, Ok(false));
    assert_eq!(store.append(vec![write("a", 0, b"")], idempotency("first")).await, Ok(true));
    assert_eq!(store.append(vec![write("b", 0, b"")], idempotency("second")).await, Ok(false));
    assert_eq!(store.idempotency_record(key).await, Ok(idempotency("first")));
    assert_eq!(store.journals(None, 10).await, Ok(vec![run("a").journal()]));
}

async fn a_lease_taken_through_a_server_outlives_the_server(place: Place) {
    let mut writes = leased(1, HOUR);
    writes[0].lease.as_mut().unwrap().remote = true;
    place.open().await.append(writes, None).await.unwrap();
    assert_eq!(place.open().await.is_driven(&run("a")).await, Ok(true));
}

fn claim(now: Timestamp, limit: usize) -> Claim {
    let takes = vec![Assignment { agent: "agent".to_owned(), queue: "default".to_owned() }];
    Claim { takes, starter: None, root: None, limit, now, until: now + HOUR.into() }
}

fn now() -> Timestamp {
    Timestamp(0) + std::time::UNIX_EPOCH.elapsed().unwrap().into()
}

async fn a_claim_takes_what_has_been_due_longest_and_hides_it_for_a_while(place: Place) {
    let store = place.open().await;
    let queued = |id, change: fn(&mut RunListing)| {
        let mut write = with_status(Status::Queued, write(id, 0, b""));
        write.listing.iter_mut().for_each(|listing| {
            if let Listing::Run(listing) = listing {
                change(listing)
            }
        });
        write
    };
    let writes = vec![
        queued("second", |it| it.due = Some(Timestamp(20))),
        queued("first", |it| it.due = Some(Timestamp(10))),
        queued("later", |it| it.due = Some(Timestamp(u64::MAX))),
        queued("waiting", |it| it.due = None),
        queued("unknown", |it| it.agent.push('2')),
        queued("elsewhere", |it| it.queue.push('2')),
    ];
    store.append(writes, None).await.unwrap();
    assert_eq!(store.claim(&Claim { starter: Some("you".to_owned()), ..claim(Timestamp(30), 9) }).await, Ok(vec![]));
    assert_eq!(store.claim(&claim(Timestamp(30), 1)).await, Ok(vec![run("first")]));
    assert_eq!(store.claim(&claim(Timestamp(31), 9)).await, Ok(vec![run("second")]));
    assert_eq!(store.claim(&claim(Timestamp(32), 9)).await, Ok(vec![]));
    assert_eq!(store.claim(&claim(now(), 9)).await, Ok(vec![run("first"), run("second")]));
}

async fn racing_claims_share_no_run(place: Place) {
    let stores = [place.open().await, place.open().await];
    let writes = (0..64).map(|n| with_status(Status::Queued, write(&n.to_string(), 0, b""))).collect();
    stores[0].append(writes, None).await.unwrap();
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..32 {
        let store = Arc::clone(&stores[racer % 2]);
        racers.spawn(async move { store.claim(&claim(now(), 2)).await.unwrap() });
    }
    let mut taken = racers.join_all().await.concat();
    taken.extend(stores[0].claim(&claim(now(), 99)).await.unwrap());
    assert_eq!((taken.len(), taken.iter().collect::<std::collections::BTreeSet<_>>().len()), (64, 64));
}

async fn a_leased_run_is_due_when_its_lease_ends(place: Place) {
    let store = place.open().await;
    let due_in = async |hours: u32| !store.claim(&claim(now() + (HOUR * hours).into(), 1)).await.unwrap().is_empty();
    store.append(leased(1, 2 * HOUR), None).await.unwrap();
    store.append(vec![with_status(Status::Running, write("a", 1, b""))], None).await.unwrap();
    assert!(!due_in(1).await);
    store.renew(&run("a"), Epoch(1), 4 * HOUR, &[]).await.unwrap();
    assert!(!due_in(3).await && due_in(5).await);
}

async fn batches_that_touch_journals_in_opposite_orders_do_not_block_each_other(place: Place) {
    let stores = [place.open().await, place.open().await];
    for at in 0..20 {
        let writes: Vec<_> = (0..20).map(|n| write(&n.to_string(), at, b"")).collect();
        let backwards = writes.iter().rev().cloned().collect();
        let (one, other) = tokio::join!(stores[0].append(writes, None), stores[1].append(backwards, None));
        assert_ne!(one.unwrap(), other.unwrap());
    }
}

async fn a_fork_stores_its_own_entries_and_a_read_stops_at_a_bound(place: Place) {
    let (store, parent) = (place.open().await, run("a").journal());
    let entries = vec![(vec![0, 255], vec![0; 5 << 20]); 3];
    let fork = Write { parent: Some(parent.clone()), bookmark: Some(Seq(7)), entries, ..write("b", 7, b"") };
    assert_eq!(store.append(vec![fork.clone()], None).await, Ok(true));
    let head = store.head(&fork.journal).await.unwrap().unwrap();
    assert_eq!(
        (head.parent, head.len, head.bookmark, head.secret),
        (Some((parent, Seq(7))), Seq(10), Some(Seq(7)), [7; 32])
    );
    let rows = store.read(&fork.journal, Seq(0)..Seq(99)).await.unwrap();
    assert_eq!(
        rows.iter().map(|row| (row.seq.0, row.envelope.as_slice())).collect::<Vec<_>>(),
        [(7, [0, 255].as_slice()), (8, &[0, 255])]
    );
}

async fn names_are_text_and_sort_by_their_bytes(place: Place) {
    let (store, names) = (place.open().await, ["'); --@$1", "Z", "a\\\"{,}", "é"]);
    store.append(names.iter().rev().map(|name| write(name, 0, b"")).collect(), None).await.unwrap();
    assert_eq!(store.journals(None, 9).await, Ok(names.map(|name| run(name).journal()).into()));
    assert!(store.head(&JournalId("run/Z\0".to_owned())).await.unwrap().is_none());
}

async fn records_are_found_by_turn_status_and_time(place: Place) {
    let (store, me) = (place.open().await, || "me".to_owned());
    for (name, turns, expires, stalls) in [
        ("a", true, None, Some(5)),
        ("b", false, None, None),
        ("c", true, Some(5), None),
        ("d", true, Some(50), Some(50)),
    ] {
        let standing = record::Standing {
            status: RecordStatus::Active,
            principal: "you".to_owned(),
            performer: me(),
            parent: None,
            turns: (false, turns),
            expires: expires.map(Timestamp),
            stalls: stalls.map(Timestamp),
            due: expires.map(Timestamp),
        };
        let write = Write {
            journal: RecordId(name.to_owned()).journal(),
            listing: Some(Listing::Record(standing)),
            ..write(name, 0, b"")
        };
        store.append(vec![write], None).await.unwrap();
    }
    let all = RecordFilter { now: Timestamp(10), party: Some(me()), ..RecordFilter::default() };
    for (filter, expected) in [
        (all.clone(), "dcba"),
        (RecordFilter { turn: Some(Turn::Of(me())), ..all.clone() }, "ad"),
        (RecordFilter { turn: Some(Turn::NotOf(me())), ..all.clone() }, "cb"),
        (RecordFilter { status: Some(RecordStatus::Expired), ..all.clone() }, "c"),
        (RecordFilter { overdue: true, ..all.clone() }, "c"),
        (RecordFilter { stalled: true, ..all.clone() }, "a"),
        (RecordFilter { parent: Some(RecordId("\0".to_owned())), ..all.clone() }, ""),
    ] {
        let found = store.records(filter.clone(), 9).await.unwrap();
        assert_eq!(found.into_iter().map(|(_, id)| id.0).collect::<String>(), expected);
        assert_eq!(store.count_records(filter).await, Ok(expected.len() as u64));
    }
}

async fn chunks_are_fenced_by_their_journal_and_stored_once(place: Place) {
    let (store, id) = (place.open().await, run("a"));
    let batch = |end: u64, data: &[u8]| Chunks { end, data: data.to_vec() };
    let more = |at, chunks| vec![Write { entries: Vec::new(), chunks: vec![chunks], ..write("a", at, b"") }];
    store.append(vec![write("a", 0, b"")], None).await.unwrap();
    for (at, chunks, is_made) in [
        (1, batch(2, b"first"), true),
        (1, batch(2, b"again"), true),
        (1, batch(5, b"second"), true),
        (9, batch(6, b"stale"), false),
    ] {
        assert_eq!(store.append(more(at, chunks), None).await, Ok(is_made));
    }
    assert_eq!(store.chunks(&id, 1).await, Ok(vec![batch(2, b"first"), batch(5, b"second")]));
    assert_eq!(store.chunks(&id, 2).await.unwrap().first(), store.last_chunks(&id).await.unwrap().as_ref());
}

async fn a_reader_of_notices_misses_none_however_their_commits_race(place: Place) {
    let stores = [place.open().await, place.open().await, place.open().await];
    let mut writers = tokio::task::JoinSet::new();
    for writer in 0..8 {
        let store = Arc::clone(&stores[writer % 3]);
        writers.spawn(async move {
            for at in 0..25 {
                let write = Write { notices: vec![format!("{writer} {at:02}")], ..write(&writer.to_string(), at, b"") };
                store.append(vec![write], None).await.unwrap();
            }
        });
    }
    let (mut seen, mut cursor) = (std::collections::BTreeSet::new(), 0);
    loop {
        while writers.try_join_next().is_some() {}
        let (was_done, (page, last)) = (writers.is_empty(), stores[seen.len() % 3].notices(cursor, 7).await.unwrap());
        for (number, notice) in page {
            assert!(number > cursor && seen.insert(notice));
            cursor = number;
        }
        if was_done && cursor == last {
            break;
        }
    }
    assert_eq!(seen.len(), 200);
}

async fn a_mark_changes_only_from_what_it_was(place: Place) {
    let store = place.open().await;
    for (was, new, is_set) in [(None, "a", true), (None, "b", false), (Some("b"), "c", false), (Some("a"), "d", true)] {
        assert_eq!(store.set_mark("m", was, new).await, Ok(is_set));
    }
    assert_eq!(store.mark("m").await, Ok(Some("d".to_owned())));
}

async fn a_worker_is_listed_for_as_long_as_it_says(place: Place) {
    let store = place.open().await;
    let worker =
        WorkerRow { started: Seq(3), since: now(), name: "w".to_owned(), takes: claim(now(), 1).takes, starter: None };
    store.attend(Seq(3), Some(&worker), HOUR, false).await.unwrap();
    store.attend(Seq(4), None, HOUR, false).await.unwrap();
    assert_eq!(store.workers().await, Ok(vec![worker.clone()]));
    store.attend(Seq(3), Some(&worker), Duration::ZERO, false).await.unwrap();
    assert_eq!(store.workers().await, Ok(vec![]));
    store.dismiss(Seq(4)).await.unwrap();
    assert!(matches!(&store.attendance(false).await.unwrap()[..], [only] if only.started == Seq(3) && !only.is_alive));
}

#[tokio::test]
async fn on_sqlite_a_lease_ends_with_its_holder() {
    let place = Place::sqlite();
    let (holder, other) = (place.open().await, place.open().await);
    holder.append(leased(1, HOUR), None).await.unwrap();
    assert_eq!(other.claim(&claim(now(), 1)).await, Ok(vec![]));
    drop(holder);
    assert_eq!(other.is_driven(&run("a")).await, Ok(false));
    assert_eq!(other.claim(&claim(now(), 1)).await, Ok(vec![run("a")]));
}

on_both! {
    chunks_are_fenced_by_their_journal_and_stored_once,
    a_reader_of_notices_misses_none_however_their_commits_race,
    a_mark_changes_only_from_what_it_was,
    an_append_to_several_journals_is_whole_or_nothing,
    of_many_appends_at_one_place_exactly_one_is_made,
    a_lease_lasts_until_it_expires_or_is_replaced,
    the_calls_beside_a_lease_go_when_it_lapses_is_replaced_or_ends,
    runs_are_paged_newest_first_across_statuses,
    a_memo_is_stored_with_its_writes_or_not_at_all,
    a_lease_taken_through_a_server_outlives_the_server,
    a_claim_takes_what_has_been_due_longest_and_hides_it_for_a_while,
    racing_claims_share_no_run,
    a_leased_run_is_due_when_its_lease_ends,
    batches_that_touch_journals_in_opposite_orders_do_not_block_each_other,
    a_fork_stores_its_own_entries_and_a_read_stops_at_a_bound,
    names_are_text_and_sort_by_their_bytes,
    records_are_found_by_turn_status_and_time,
    a_worker_is_listed_for_as_long_as_it_says,
}
