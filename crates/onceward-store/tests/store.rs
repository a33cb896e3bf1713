//! What the engine relies on in a store.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{Standing, Status};
use onceward_core::{Digest, Epoch, JournalId, Limits, RunId, Seq, Timestamp};
use onceward_store::{Lease, Listing, Memo, RunFilter, Sqlite, Store, Write};
use tempfile::TempDir;

const HOUR: Duration = Duration::from_secs(3600);

/// Another handle on the store in `folder`, as another process would have.
fn open(folder: &TempDir) -> Arc<dyn Store> {
    Arc::new(Sqlite::open(&folder.path().join("new folder/store"), true).expect("the store opens"))
}

fn run(id: &str) -> RunId {
    RunId::new(id, &Limits::default()).expect("the id is valid")
}

fn write(id: &str, at: u64, payload: &[u8]) -> Write {
    let entries = vec![(b"envelope".to_vec(), payload.to_vec())];
    Write {
        journal: run(id).journal(),
        at: Seq(at),
        secret: [7; 32],
        entries,
        time: Timestamp(at),
        parent: None,
        bookmark: None,
        listing: None,
        lease: None,
    }
}

fn with_status(status: Status, write: Write) -> Write {
    Write {
        listing: Some(Listing::Run {
            agent: "agent".to_owned(),
            starter: "me".to_owned(),
            standing: Standing { status, waits: Vec::new() },
            leased: status == Status::Running,
        }),
        ..write
    }
}

fn leased(epoch: u64, ttl: Duration) -> Vec<Write> {
    vec![Write {
        lease: Some(Lease { epoch: Epoch(epoch), ttl, remote: false }),
        ..with_status(Status::Running, write("a", epoch - 1, b""))
    }]
}

#[tokio::test]
async fn an_append_to_several_journals_is_whole_or_nothing() {
    let folder = TempDir::new().unwrap();
    let store = open(&folder);
    assert_eq!(store.append(vec![write("a", 0, b"first")], None).await, Ok(true));
    for stale in [0, 2] {
        assert_eq!(store.append(vec![write("b", 0, b""), write("a", stale, b"")], None).await, Ok(false));
    }
    assert_eq!(store.journals(None, 10).await, Ok(vec![JournalId("run/a".into())]));
    assert_eq!(store.append(vec![write("b", 0, b""), write("a", 1, b"second")], None).await, Ok(true));
    let rows = store.read(&run("a").journal(), Seq(0)..Seq(u64::MAX)).await.unwrap();
    assert_eq!(rows.into_iter().map(|row| row.payload.unwrap()).collect::<Vec<_>>(), [b"first".as_slice(), b"second"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_many_appends_at_one_place_exactly_one_is_made() {
    let folder = TempDir::new().unwrap();
    let stores = [open(&folder), open(&folder)];
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..64u8 {
        let store = Arc::clone(&stores[usize::from(racer % 2)]);
        racers.spawn(async move { store.append(vec![write("a", 0, &[racer])], None).await.unwrap().then_some(racer) });
    }
    let winners: Vec<_> = racers.join_all().await.into_iter().flatten().collect();
    assert_eq!(Some(winners), stores[0].read(&run("a").journal(), Seq(0)..Seq(9)).await.unwrap()[0].payload);
}

#[tokio::test]
async fn a_lease_lasts_until_it_expires_is_replaced_or_its_holder_goes() {
    let (folder, id) = (TempDir::new().unwrap(), run("a"));
    let (first, second) = (open(&folder), open(&folder));
    first.append(leased(1, Duration::ZERO), None).await.unwrap();
    assert_eq!(second.is_driven(&id).await, Ok(false));
    assert_eq!(first.renew(&id, Epoch(1), HOUR).await, Ok(true));
    assert_eq!(second.is_driven(&id).await, Ok(true));

    second.append(leased(2, HOUR), None).await.unwrap();
    assert_eq!(first.renew(&id, Epoch(1), HOUR).await, Ok(false));
    drop(second);
    assert_eq!(first.is_driven(&id).await, Ok(false));

    first.append(leased(3, HOUR), None).await.unwrap();
    first.append(vec![with_status(Status::Queued, write("a", 3, b""))], None).await.unwrap();
    assert_eq!((first.is_driven(&id).await, first.renew(&id, Epoch(3), HOUR).await), (Ok(false), Ok(false)));
}

#[tokio::test]
async fn runs_are_paged_newest_first_across_statuses() {
    let folder = TempDir::new().unwrap();
    let store = open(&folder);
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

#[tokio::test]
async fn a_memo_is_stored_with_its_writes_or_not_at_all() {
    let folder = TempDir::new().unwrap();
    let (store, key) = (open(&folder), Digest::of(b"key"));
    let memo = |reply: &str| Some(Memo { key, seal: key, reply: reply.to_owned(), about: run("a").journal() });
    assert_eq!(store.append(vec![write("a", 1, b"")], memo("stale")).await, Ok(false));
    assert_eq!(store.append(vec![write("a", 0, b"")], memo("first")).await, Ok(true));
    assert_eq!(store.append(vec![write("b", 0, b"")], memo("second")).await, Ok(false));
    assert_eq!(store.memo(key).await, Ok(memo("first")));
    assert_eq!(store.journals(None, 10).await, Ok(vec![run("a").journal()]));
}

#[tokio::test]
async fn a_lease_taken_through_a_server_outlives_the_server() {
    let folder = TempDir::new().unwrap();
    let mut writes = leased(1, HOUR);
    writes[0].lease.as_mut().unwrap().remote = true;
    open(&folder).append(writes, None).await.unwrap();
    assert_eq!(open(&folder).is_driven(&run("a")).await, Ok(true));
}
