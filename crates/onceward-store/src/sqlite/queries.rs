//! The SQL.

use std::ops::Range;
use std::time::Duration;

use onceward_core::run::{Standing, Status};
use onceward_core::{Epoch, JournalId, Seq, Timestamp};
use rusqlite::{Connection, Error, OptionalExtension, Result, params};

use crate::{Head, Row, RunRow, Write};

/// A read stops once it holds this much.
const PAGE_BYTES: usize = 8 << 20;

/// SQLite's integers are signed.
fn bounded(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

pub(super) fn append(db: &Connection, writes: &[Write], holder: Option<&str>) -> Result<bool> {
    let mut ids = Vec::with_capacity(writes.len());
    for write in writes {
        let mut find = db.prepare_cached("SELECT id, len FROM journals WHERE name = ?")?;
        let found: Option<(i64, u64)> = find.query_row([&write.journal.0], |row| row.try_into()).optional()?;
        if found.map(|(_, len)| len) != (write.at > Seq(0) && write.parent.is_none()).then_some(write.at.0) {
            return Ok(false);
        }
        ids.push(found.map(|(id, _)| id));
    }
    for (write, id) in writes.iter().zip(ids) {
        let id = grow(db, write, id)?;
        index(db, write, id, holder)?;
    }
    Ok(true)
}

fn grow(db: &Connection, write: &Write, id: Option<i64>) -> Result<i64> {
    let id = match id {
        Some(id) => id,
        None => db
            .prepare_cached(
                "INSERT INTO journals (name, secret, parent, first, len, updated_ms) VALUES (?1, ?2, ?3, ?4, ?4, 0)",
            )?
            .insert(params![
                write.journal.0,
                write.secret,
                write.parent.as_ref().map(|parent| &parent.0),
                write.at.0
            ])?,
    };
    let mut insert = db.prepare_cached("INSERT INTO entries (journal, seq, envelope, payload) VALUES (?, ?, ?, ?)")?;
    for (seq, (envelope, payload)) in (write.at.0..).zip(&write.entries) {
        insert.execute(params![id, seq, envelope, payload])?;
    }
    db.prepare_cached(
        "UPDATE journals SET len = len + ?, bookmark = coalesce(?, bookmark), updated_ms = ? WHERE id = ?",
    )?
    .execute(params![write.entries.len(), write.bookmark.map(|seq| seq.0), write.time.0, id])?;
    Ok(id)
}

fn index(db: &Connection, write: &Write, id: i64, holder: Option<&str>) -> Result<()> {
    if let Some((agent, Standing { status, waits }, leased)) = &write.run {
        db.prepare_cached(
            "INSERT INTO runs (journal, agent, status, waits) VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET agent = ?2, status = ?3, waits = ?4, holder = iif(?5, holder, NULL)",
        )?
        .execute(params![id, agent, status.to_string(), serde_json::json!(waits).to_string(), leased])?;
    }
    if let Some((epoch, ttl)) = write.lease {
        db.prepare_cached(
            "UPDATE runs SET epoch = ?, holder = ?, expires_ms = unixepoch('subsec') * 1000 + ? WHERE journal = ?",
        )?
        .execute(params![epoch.0, holder, ttl.as_secs_f64() * 1000.0, id])?;
    }
    Ok(())
}

pub(super) fn renew(db: &Connection, journal: &JournalId, epoch: Epoch, ttl: Duration) -> Result<bool> {
    let mut renew = db.prepare_cached(
        "UPDATE runs SET expires_ms = unixepoch('subsec') * 1000 + ?
         WHERE journal = (SELECT id FROM journals WHERE name = ?) AND epoch = ? AND holder IS NOT NULL",
    )?;
    Ok(renew.execute(params![ttl.as_secs_f64() * 1000.0, journal.0, epoch.0])? == 1)
}

/// The holder of a run's lease, if that has not expired.
pub(super) fn holder(db: &Connection, journal: &JournalId) -> Result<Option<String>> {
    db.prepare_cached(
        "SELECT holder FROM runs JOIN journals ON id = journal
         WHERE name = ? AND holder IS NOT NULL AND expires_ms > unixepoch('subsec') * 1000",
    )?
    .query_row([&journal.0], |row| row.get(0))
    .optional()
}

pub(super) fn head(db: &Connection, journal: &JournalId) -> Result<Option<Head>> {
    let head = |row: &rusqlite::Row<'_>| {
        let (len, bookmark, secret, parent, first): (u64, Option<u64>, [u8; 32], Option<String>, u64) =
            row.try_into()?;
        Ok(Head {
            len: Seq(len),
            bookmark: bookmark.map(Seq),
            secret,
            parent: parent.map(|name| (JournalId(name), Seq(first))),
        })
    };
    db.prepare_cached("SELECT len, bookmark, secret, parent, first FROM journals WHERE name = ?")?
        .query_row([&journal.0], head)
        .optional()
}

pub(super) fn read(db: &Connection, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>> {
    // The casts let a cell that was edited into text reach the checks that can say which entry was altered.
    let mut select = db.prepare_cached(
        "SELECT seq, CAST(envelope AS BLOB), CAST(payload AS BLOB) FROM entries
         WHERE journal = (SELECT id FROM journals WHERE name = ?) AND seq >= ? AND seq < ? ORDER BY seq",
    )?;
    let mut rows = select.query(params![journal.0, bounded(range.start.0), bounded(range.end.0)])?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let row = Row { seq: Seq(row.get(0)?), envelope: row.get(1)?, payload: row.get(2)? };
        bytes += row.envelope.len() + row.payload.as_ref().map_or(0, Vec::len);
        page.push(row);
    }
    Ok(page)
}

pub(super) fn journals(db: &Connection, after: &str, limit: usize) -> Result<Vec<JournalId>> {
    db.prepare_cached("SELECT name FROM journals WHERE name > ? ORDER BY name LIMIT ?")?
        .query_map(params![after, limit], |row| row.get(0).map(JournalId))?
        .collect()
}

pub(super) fn runs(
    db: &Connection,
    statuses: &[Status],
    before: Option<u64>,
    limit: usize,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Vec<RunRow>> {
    let select = |filter: &str| {
        db.prepare_cached(&format!(
            "SELECT journal, name, agent, status, waits, iif(expires_ms > unixepoch('subsec') * 1000, holder, NULL),
                    len, updated_ms
             FROM runs JOIN journals ON id = journal WHERE {filter} AND journal < ?2 ORDER BY journal DESC LIMIT ?3"
        ))
    };
    let run = |row: &rusqlite::Row<'_>| {
        let unreadable = |column| Error::InvalidColumnType(column, "runs".to_owned(), rusqlite::types::Type::Text);
        let status = row.get::<_, String>(3)?.parse().map_err(|_| unreadable(3))?;
        let waits = serde_json::from_str(&row.get::<_, String>(4)?).map_err(|_| unreadable(4))?;
        Ok(RunRow {
            number: row.get(0)?,
            id: JournalId(row.get(1)?).run().ok_or_else(|| unreadable(1))?,
            agent: row.get(2)?,
            standing: Standing { status, waits },
            driven: row.get::<_, Option<String>>(5)?.is_some_and(|holder| is_alive(&holder)),
            entries: row.get(6)?,
            updated: Timestamp(row.get(7)?),
        })
    };
    let before = bounded(before.unwrap_or(u64::MAX));
    if statuses.is_empty() {
        return select("?1")?.query_map(params![true, before, limit], run)?.collect();
    }
    // One walk of the index for each status: given them all at once, SQLite would sort every run that matches.
    let mut found = Vec::new();
    for status in statuses {
        for row in select("status = ?1")?.query_map(params![status.to_string(), before, limit], run)? {
            found.push(row?);
        }
    }
    found.sort_unstable_by_key(|row| std::cmp::Reverse(row.number));
    found.truncate(limit);
    Ok(found)
}
