//! The SQL for journals, leases and idempotency records, which are in the table `memos`.

use std::ops::Range;
use std::time::Duration;

use onceward_core::{Digest, Epoch, JournalId, Seq};
use rusqlite::{Connection, OptionalExtension, Result, params};

use super::{archive, feeds, lists};
use crate::{Head, IdempotencyRecord, Lease, PAGE_BYTES, Row, Write, bounded};

pub(super) fn append(
    db: &Connection,
    writes: &[Write],
    idempotency: Option<&IdempotencyRecord>,
    holder: Option<&str>,
) -> Result<bool> {
    let mut rows = Vec::with_capacity(writes.len());
    for write in writes {
        let mut find = db.prepare_cached(
            "SELECT id, len, unsealed IS NOT NULL, coalesce((SELECT len FROM journals WHERE name = 'ledger'), 0)
             FROM (SELECT ? AS wanted) LEFT JOIN journals ON name = wanted",
        )?;
        let (id, len, is_unsealed, term): (Option<i64>, Option<u64>, bool, u64) =
            find.query_row([&write.journal.0], |row| row.try_into())?;
        let expected = (write.at > Seq(0) && write.parent.is_none()).then_some(write.at.0);
        if len != expected || !is_timely(db, write, Seq(term))? {
            return Ok(false);
        }
        rows.push((id, is_unsealed));
    }
    if let Some(idempotency) = idempotency
        && !remember(db, idempotency)?
    {
        return Ok(false);
    }
    for (write, (id, is_unsealed)) in writes.iter().zip(rows) {
        let id = grow(db, write, id)?;
        // By itself, so that the index is written once for each seal and not for each entry.
        if !is_unsealed && !write.entries.is_empty() {
            db.prepare_cached("UPDATE journals SET unsealed = ? WHERE id = ?")?.execute(params![write.at.0, id])?;
        }
        write.listing.iter().try_for_each(|listing| lists::update(db, id, write, listing))?;
        write.lease.iter().try_for_each(|lease| grant(db, id, write, lease, holder))?;
        feeds::add(db, id, write)?;
        for (seq, time, kind) in &write.incidents {
            db.prepare_cached("INSERT INTO incidents VALUES (NULL, ?, ?, ?, ?)")?.execute(params![
                id,
                seq.0,
                time.0,
                kind.to_string()
            ])?;
        }
        if write.erases {
            erase(db, id, write)?;
        }
    }
    Ok(true)
}

/// See [`Write::term`].
fn is_timely(db: &Connection, Write { term, journal, parent, erases, .. }: &Write, present: Seq) -> Result<bool> {
    let Some(term) = term else { return Ok(true) };
    let is_erased = |journal| Ok::<_, rusqlite::Error>(head(db, journal)?.is_some_and(|head| head.erased));
    Ok(*term == present
        && !parent.as_ref().map_or(Ok(false), is_erased)?
        && (!erases || archive::forks(db, journal)?.is_empty()))
}

fn erase(db: &Connection, id: i64, Write { journal, secret, at, entries, .. }: &Write) -> Result<()> {
    let last = (at.0 + entries.len() as u64).saturating_sub(1);
    db.execute("UPDATE journals SET erased = TRUE, secret = ? WHERE id = ?", params![secret, id])?;
    db.execute("UPDATE entries SET payload = NULL WHERE journal = ? AND seq < ?", params![id, last])?;
    db.execute("UPDATE memos SET reply = '' WHERE about = ?", [&journal.0])?;
    db.execute("UPDATE notices SET data = '' WHERE journal = ?", [id])?;
    let tables = ["runs", "records", "chunks", "incidents"];
    tables.iter().try_for_each(|table| db.execute(&format!("DELETE FROM {table} WHERE journal = ?"), [id]).map(drop))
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

fn grant(db: &Connection, id: i64, write: &Write, lease: &Lease, holder: Option<&str>) -> Result<()> {
    db.prepare_cached("UPDATE runs SET epoch = ?, holder = ? WHERE journal = ?")?.execute(params![
        lease.epoch.0,
        holder,
        id
    ])?;
    renew(db, &write.journal, lease.epoch, lease.ttl, None).map(drop)
}

/// Returns `false` if the key is taken. Each new record clears away a few old ones.
fn remember(db: &Connection, IdempotencyRecord { key, seal, reply, about }: &IdempotencyRecord) -> Result<bool> {
    let mut insert = db.prepare_cached(
        "INSERT INTO memos (key, seal, reply, about, made_ms) VALUES (?, ?, ?, ?, unixepoch() * 1000)
         ON CONFLICT DO NOTHING",
    )?;
    if insert.execute(params![key.0, seal.0, reply, about.0])? == 0 {
        return Ok(false);
    }
    let mut clear = db.prepare_cached(
        "DELETE FROM memos WHERE id IN (SELECT id FROM memos ORDER BY id LIMIT 4) AND made_ms < (unixepoch() - ?) * 1000",
    )?;
    clear.execute([IdempotencyRecord::LIFETIME.as_secs()]).map(|_| true)
}

pub(super) fn idempotency_record(db: &Connection, key: Digest) -> Result<Option<IdempotencyRecord>> {
    let idempotency = |row: &rusqlite::Row<'_>| {
        Ok(IdempotencyRecord { key, seal: Digest(row.get(0)?), reply: row.get(1)?, about: JournalId(row.get(2)?) })
    };
    db.prepare_cached("SELECT seal, reply, about FROM memos WHERE key = ?")?.query_row([key.0], idempotency).optional()
}

pub(super) fn renew(
    db: &Connection,
    journal: &JournalId,
    epoch: Epoch,
    ttl: Duration,
    executing: Option<&str>,
) -> Result<bool> {
    let mut renew = db.prepare_cached(
        "UPDATE runs SET since_ms = unixepoch('subsec') * 1000, expires_ms = unixepoch('subsec') * 1000 + ?1,
             due_ms = iif(due_ms IS NULL, NULL, unixepoch('subsec') * 1000 + ?1), executing = ?4
         WHERE journal = (SELECT id FROM journals WHERE name = ?2) AND epoch = ?3 AND holder IS NOT NULL",
    )?;
    Ok(renew.execute(params![ttl.as_secs_f64() * 1000.0, journal.0, epoch.0, executing])? == 1)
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
        let (len, bookmark, secret, parent, first, erased, term): (_, Option<_>, _, Option<_>, _, _, _) =
            row.try_into()?;
        let parent = parent.map(|name| (JournalId(name), Seq(first)));
        Ok(Head { len: Seq(len), bookmark: bookmark.map(Seq), secret, parent, erased, term: Seq(term) })
    };
    db.prepare_cached(
        "SELECT len, bookmark, secret, parent, first, erased,
                (SELECT coalesce(max(len), 0) FROM journals WHERE name = 'ledger')
         FROM journals WHERE name = ?",
    )?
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
