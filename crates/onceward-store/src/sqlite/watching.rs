//! Finding out that the file has changed, and what has.

use std::collections::HashMap;
use std::sync::Weak;
use std::time::Duration;

use onceward_core::JournalId;
use parking_lot::Mutex;
use rusqlite::{Connection, Result};

use crate::{Hearer, Hint, Progress, Snapshot};

/// How often `data_version` is read. That looks only at memory which the processes share.
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// Gives a hint whenever another connection has committed. It does not keep the store open.
pub(super) async fn listen(reader: Weak<Mutex<Connection>>, hear: Hearer) {
    let data_version = |db: &Connection| db.prepare_cached("PRAGMA data_version")?.query_row([], |row| row.get(0));
    let mut seen: Option<i64> = None;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let version = reader.upgrade().and_then(|reader| data_version(&*reader.try_lock()?).ok());
        if version.is_some() && std::mem::replace(&mut seen, version) != version {
            hear(Hint::Anything);
        }
    }
}

pub(super) fn snapshot(
    db: &Connection,
    journals: &[JournalId],
    with_events: bool,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Snapshot> {
    let instant = db.unchecked_transaction()?;
    let mut own = db.prepare_cached(
        "SELECT len, (SELECT coalesce(max(cursor), 0) FROM chunks WHERE chunks.journal = id),
                iif(status = 'running' AND expires_ms > unixepoch('subsec') * 1000, holder, NULL),
                iif(waits LIKE '%child%', coalesce(root, substr(name, 5)), NULL)
         FROM journals LEFT JOIN runs ON runs.journal = id WHERE name = ?",
    )?;
    let mut below = db.prepare_cached(
        "SELECT coalesce(sum(len), 0), coalesce(sum(id), 0) FROM runs JOIN journals ON id = journal
         WHERE root = ? AND status IN ('queued', 'running', 'waiting')",
    )?;
    let (mut snapshot, mut alive) = (Snapshot::default(), HashMap::new());
    for journal in journals {
        let found = own.query_map([&journal.0], |row| row.try_into())?.next().transpose()?;
        let (len, stream, holder, root): (_, _, Option<String>, Option<String>) = found.unwrap_or_default();
        let is_running = holder.is_some_and(|holder| *alive.entry(holder).or_insert_with_key(|it| is_alive(it)));
        let descendants = root.map_or(Ok((0, 0)), |root| below.query_row([root], |row| row.try_into()))?;
        snapshot.journals.push(Progress { len, stream, is_running, descendants });
    }
    if with_events {
        snapshot.events = super::feeds::notices(db, 0, 0)?.1;
    }
    instant.finish().map(|()| snapshot)
}
