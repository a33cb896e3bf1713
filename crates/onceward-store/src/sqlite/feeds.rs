//! The SQL for streams, lifecycle events and marks.

use onceward_core::JournalId;
use rusqlite::{Connection, OptionalExtension, Result, params};

use crate::{Chunks, NOTICE_LIFETIME, PAGE_BYTES, Write, bounded};

/// Each new notice clears away a few old ones.
pub(super) fn add(db: &Connection, id: i64, Write { chunks, notices, .. }: &Write) -> Result<()> {
    for Chunks { end, data } in chunks {
        db.prepare_cached("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)")?.execute(params![
            id,
            bounded(*end),
            data
        ])?;
    }
    for notice in notices {
        db.prepare_cached("INSERT INTO notices (journal, data, made_ms) VALUES (?, ?, unixepoch() * 1000)")?
            .execute(params![id, notice])?;
        db.prepare_cached(
            "DELETE FROM notices
             WHERE number IN (SELECT number FROM notices ORDER BY number LIMIT 2) AND made_ms < (unixepoch() - ?) * 1000",
        )?
        .execute([NOTICE_LIFETIME.as_secs()])?;
    }
    Ok(())
}

/// `order` is the SQL that follows `ORDER BY cursor`.
pub(super) fn chunks(db: &Connection, journal: &JournalId, after: u64, order: &str) -> Result<Vec<Chunks>> {
    let mut select = db.prepare_cached(&format!(
        "SELECT cursor, data FROM chunks WHERE journal = (SELECT id FROM journals WHERE name = ?) AND cursor > ?
         ORDER BY cursor {order}"
    ))?;
    let mut rows = select.query(params![journal.0, bounded(after)])?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let chunks = Chunks { end: row.get(0)?, data: row.get(1)? };
        bytes += chunks.data.len();
        page.push(chunks);
    }
    Ok(page)
}

pub(super) fn notices(db: &Connection, after: u64, limit: usize) -> Result<(Vec<(u64, String)>, u64)> {
    let found = db
        .prepare_cached("SELECT number, data FROM notices WHERE number > ? ORDER BY number LIMIT ?")?
        .query_map(params![bounded(after), limit], |row| row.try_into())?
        .collect::<Result<_>>()?;
    Ok((found, db.prepare_cached("SELECT coalesce(max(number), 0) FROM notices")?.query_row([], |row| row.get(0))?))
}

pub(super) fn mark(db: &Connection, name: &str) -> Result<Option<String>> {
    db.prepare_cached("SELECT data FROM marks WHERE name = ?")?.query_row([name], |row| row.get(0)).optional()
}

pub(super) fn set_mark(db: &Connection, name: &str, was: Option<&str>, text: &str) -> Result<bool> {
    if mark(db, name)?.as_deref() != was {
        return Ok(false);
    }
    db.prepare_cached("REPLACE INTO marks VALUES (?, ?)")?.execute([name, text]).map(|_| true)
}
