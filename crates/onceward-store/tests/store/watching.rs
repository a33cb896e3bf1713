//! What a store tells those who wait.

use std::time::Duration;

use onceward_core::run::Status;
use onceward_core::{Epoch, WaitKind};
use onceward_store::{Chunks, Hint, Lease, Listing, Progress, Write};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::place::{Place, on_both};
use crate::suite::{run, with_status, write};

fn listed(status: Status, waits: &[WaitKind], root: Option<&str>, write: Write) -> Write {
    let mut write = with_status(status, write);
    if let Some(Listing::Run(listing)) = &mut write.listing {
        (listing.standing.waits, listing.root) = (waits.to_vec(), root.map(run));
    }
    write
}

async fn a_snapshot_shows_entries_chunks_events_and_the_end_of_a_lease(place: Place) {
    let store = place.open().await;
    let first = Write {
        lease: Some(Lease { epoch: Epoch(1), ttl: Duration::from_secs(3600), remote: false }),
        chunks: vec![Chunks { end: 3, data: Vec::new() }],
        notices: vec!["one".to_owned(), "two".to_owned()],
        ..with_status(Status::Running, write("a", 0, b""))
    };
    store.append(vec![first], None).await.unwrap();
    let look = async || store.snapshot_of(vec![run("absent").journal(), run("a").journal()], true).await.unwrap();
    let running = Progress { len: 1, stream: 3, is_running: true, descendants: (0, 0) };
    assert_eq!((look().await.journals, look().await.events), (vec![Progress::default(), running], 2));

    store.notices(0, 9).await.unwrap();
    store.renew(&run("a"), Epoch(1), Duration::ZERO, &[]).await.unwrap();
    assert_eq!((look().await.journals[1], look().await.events), (Progress { is_running: false, ..running }, 2));
}

async fn a_snapshot_of_a_parent_changes_with_each_move_of_a_descendant(place: Place) {
    let store = place.open().await;
    store.append(vec![listed(Status::Waiting, &[WaitKind::Child], None, write("a", 0, b""))], None).await.unwrap();
    let look = async || store.snapshot_of(vec![run("a").journal()], false).await.unwrap().journals[0];
    for (at, status) in (0..).zip([Status::Queued, Status::Waiting, Status::Completed]) {
        let before = look().await;
        store.append(vec![listed(status, &[], Some("a"), write("b", at, b""))], None).await.unwrap();
        assert_ne!(look().await, before);
    }
}

async fn a_listener_hears_of_the_commits_of_another_process(place: Place) {
    let (writer, reader) = (place.open().await, place.open().await);
    let (tell, mut heard) = mpsc::unbounded_channel();
    tokio::spawn(reader.listen(Box::new(move |hint| tell.send(hint).unwrap_or_default())));
    // It gives hints by itself until it is listening.
    while timeout(Duration::from_millis(300), heard.recv()).await.is_ok() {}

    let writes = vec![with_status(Status::Completed, write("a", 0, b""))];
    let hints = Hint::of(&writes);
    writer.append(writes, None).await.unwrap();
    writer.announce(&hints);
    let expected = if let Place::Sqlite(_) = place { Hint::Anything } else { Hint::about(&run("a").journal()) };
    timeout(Duration::from_secs(30), async { while heard.recv().await != Some(expected) {} }).await.unwrap();
}

#[test]
fn starting_a_run_and_taking_a_step_give_no_hint() {
    let started = [Status::Queued, Status::Running].map(|status| with_status(status, write("a", 0, b"")));
    assert_eq!((Hint::of(&started), Hint::of(&[write("a", 1, b"")])), (Vec::new(), Vec::new()));
}

on_both! {
    a_snapshot_shows_entries_chunks_events_and_the_end_of_a_lease,
    a_snapshot_of_a_parent_changes_with_each_move_of_a_descendant,
    a_listener_hears_of_the_commits_of_another_process,
}
