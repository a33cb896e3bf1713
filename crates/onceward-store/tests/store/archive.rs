//! What sealing, erasing and backing up rely on in a store. Each test runs on both databases.

use onceward_core::run::Status;
use onceward_core::{Digest, JournalId, Seq};
use onceward_store::{Chunks, IdempotencyRecord, Leaf, Order, RunFilter, Store, Unsealed, Write};

use crate::place::{Place, on_both};
use crate::suite::{run, with_status, write};

async fn append(store: &dyn Store, write: Write) -> bool {
    store.append(vec![write], None).await.unwrap()
}

fn in_term(term: u64, write: Write) -> Write {
    Write { term: Some(Seq(term)), ..write }
}

fn leaves(first: u64, pending: &[Unsealed]) -> Vec<Leaf> {
    let leaf =
        |(it, number): (&Unsealed, _)| Leaf { number, journal: it.journal.clone(), seq: it.seq, hashes: vec![1] };
    pending.iter().zip(first..).map(leaf).collect()
}

async fn pending(store: &dyn Store) -> Vec<(String, u64)> {
    store.unsealed(0, 100).await.unwrap().into_iter().map(|it| (it.journal.0, it.seq.0)).collect()
}

async fn ends_and_milestones_stay_unsealed_until_they_are_leaves(place: Place) {
    let store = &*place.open().await;
    append(store, Write { entries: vec![Default::default(); 600], ..write("a", 0, b"") }).await;
    append(store, write("b", 0, b"")).await;
    let expected = [("run/a", 255), ("run/a", 511), ("run/a", 599), ("run/b", 0)];
    assert_eq!(pending(store).await, expected.map(|(journal, seq)| (journal.to_owned(), seq)));

    let found = store.unsealed(0, 100).await.unwrap();
    append(store, write("b", 1, b"written while it is being sealed")).await;
    assert_eq!(store.extend(leaves(0, &found), "first".into()).await, Ok(true));
    append(store, Write { entries: Vec::new(), ..write("a", 600, b"") }).await;
    assert_eq!(pending(store).await, [("run/b".to_owned(), 1)]);
    assert_eq!(store.leaves_of(&run("a").journal(), Seq(256)..Seq(600)).await, Ok(vec![(Seq(511), 1), (Seq(599), 2)]));
    assert_eq!(store.leaves(vec![3, 0, 9]).await.unwrap().iter().map(|it| it.number).collect::<Vec<_>>(), [0, 3]);
}

async fn of_racing_sealers_exactly_one_extends_the_tree(place: Place) {
    let stores = [place.open().await, place.open().await];
    append(&*stores[0], write("a", 0, b"")).await;
    let (found, mut racers) = (stores[0].unsealed(0, 100).await.unwrap(), tokio::task::JoinSet::new());
    for (racer, store) in stores.iter().cycle().take(16).cloned().enumerate() {
        let leaves = leaves(0, &found);
        racers
            .spawn(async move { store.extend(leaves, racer.to_string()).await.unwrap().then_some(racer.to_string()) });
    }
    let (winners, seal) = (racers.join_all().await, stores[1].seal().await.unwrap().unwrap());
    assert_eq!((winners.into_iter().flatten().collect::<Vec<_>>(), seal.size), (vec![seal.note], 1));
}

async fn a_write_is_refused_once_its_term_is_over(place: Place) {
    let store = &*place.open().await;
    let ledger_entry = |at| in_term(at, Write { journal: JournalId::ledger(), ..write("a", at, b"") });
    assert!(append(store, ledger_entry(0)).await && append(store, in_term(1, write("a", 0, b""))).await);
    assert!(append(store, ledger_entry(1)).await);
    assert!(
        !append(store, in_term(1, write("a", 1, b""))).await && !append(store, in_term(1, write("b", 0, b""))).await
    );
    assert_eq!(store.head(&run("a").journal()).await.unwrap().unwrap().term, Seq(2));
    assert!(append(store, in_term(2, write("a", 1, b""))).await);
}

async fn an_erasure_leaves_envelopes_and_its_own_payload(place: Place) {
    let (store, journal) = (&*place.open().await, run("a").journal());
    let (chunks, notices) = (vec![Chunks { end: 1, data: b"private".to_vec() }], vec!["private".to_owned()]);
    let idempotency = IdempotencyRecord {
        key: Digest([1; 32]),
        seal: Digest([2; 32]),
        reply: "private".into(),
        about: journal.clone(),
    };
    let first = Write { chunks, notices, ..with_status(Status::Completed, write("a", 0, b"private")) };
    assert_eq!(store.append(vec![first, write("b", 0, b"kept")], Some(idempotency)).await, Ok(true));
    assert!(append(store, Write { erases: true, secret: [8; 32], ..write("a", 1, b"why") }).await);

    let payloads =
        async |id| store.read(&run(id).journal(), Seq(0)..Seq(9)).await.unwrap().into_iter().map(|it| it.payload);
    assert!(payloads("a").await.eq([None, Some(b"why".to_vec())]) && payloads("b").await.eq([Some(b"kept".to_vec())]));
    assert!(store.head(&journal).await.unwrap().is_some_and(|head| head.erased && head.secret == [8; 32]));
    assert_eq!(store.idempotency_records(None, 9).await.unwrap()[0].reply, "");
    assert_eq!(store.notices(0, 9).await, Ok((vec![(1, String::new())], 1)));
    assert_eq!(store.chunks(&run("a"), 0).await, Ok(Vec::new()));
    assert_eq!(store.runs(RunFilter::default(), 9).await, Ok(Vec::new()));
}

async fn of_a_fork_and_an_erasure_that_race_exactly_one_is_made(place: Place) {
    let stores = [place.open().await, place.open().await];
    for id in (0..40).map(|round: u32| round.to_string()) {
        append(&*stores[0], write(&id, 0, b"")).await;
        let fork = Write { parent: Some(run(&id).journal()), ..in_term(0, write(&format!("{id} fork"), 1, b"")) };
        let erasure = Write { erases: true, ..in_term(0, write(&id, 1, b"")) };
        let (forked, erased) = tokio::join!(append(&*stores[0], fork.clone()), append(&*stores[1], erasure.clone()));
        assert_ne!(forked, erased);
        assert!(!append(&*stores[0], if forked { erasure } else { fork }).await);
    }
}

async fn a_snapshot_stands_still_while_others_write(place: Place) {
    let store = &*place.open().await;
    append(store, write("a", 0, b"")).await;
    let snapshot = store.snapshot().await.unwrap();
    assert!(append(store, write("a", 1, b"")).await && append(store, write("b", 0, b"")).await);
    assert_eq!((snapshot.count_entries().await, store.count_entries().await), (Ok(1), Ok(3)));
    assert_eq!(snapshot.journals_by_age(Order::After(0), 9).await.unwrap().len(), 1);
    assert_eq!(store.journals_by_age(Order::Before(u64::MAX), 1).await.unwrap()[0].1, run("b").journal());
}

on_both! {
    ends_and_milestones_stay_unsealed_until_they_are_leaves,
    of_racing_sealers_exactly_one_extends_the_tree,
    a_write_is_refused_once_its_term_is_over,
    an_erasure_leaves_envelopes_and_its_own_payload,
    of_a_fork_and_an_erasure_that_race_exactly_one_is_made,
    a_snapshot_stands_still_while_others_write,
}
