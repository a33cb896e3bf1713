//! The SQL for the tree, and for the ledger as a whole.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::{Digest, Error, JournalId, Result, Seq, StoreFault, Timestamp};
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::{Sqlite, fault, log, open};
use crate::archive::LEAF_EVERY;
use crate::{
    Archive, IdempotencyRecord, IncidentRow, Indexed, Leaf, Order, Purpose, SealRow, Store, Unsealed, bounded,
};

pub(super) fn forks(db: &Connection, journal: &JournalId) -> rusqlite::Result<Vec<JournalId>> {
    db.prepare_cached("SELECT name FROM journals WHERE parent = ? AND NOT erased ORDER BY id")?
        .query_map([&journal.0], |row| row.get(0).map(JournalId))?
        .collect()
}

fn extend(db: &Connection, leaves: &[Leaf], note: &str) -> rusqlite::Result<bool> {
    let mut replace = db.prepare_cached("UPDATE seal SET size = size + ?, note = ? WHERE size = ?")?;
    if replace.execute(params![leaves.len(), note, leaves.first().map(|leaf| leaf.number)])? == 0 {
        return Ok(false);
    }
    for Leaf { number, journal, seq, hashes } in leaves {
        db.prepare_cached("INSERT INTO leaves VALUES (?, ?, ?, ?)")?
            .execute(params![number, journal.0, seq.0, hashes])?;
        db.prepare_cached("UPDATE journals SET unsealed = iif(len > ?1, ?1, NULL) WHERE name = ?2")?
            .execute(params![seq.next().0, journal.0])?;
    }
    Ok(true)
}

#[async_trait]
impl Archive for Sqlite {
    async fn seal(&self) -> Result<Option<SealRow>> {
        let read = |row: &Row<'_>| Ok(SealRow { size: row.get(0)?, note: row.get(1)? });
        let sql = "SELECT size, note FROM seal WHERE note IS NOT NULL";
        self.query(move |db| db.prepare_cached(sql)?.query_row([], read).optional()).await
    }

    async fn unsealed(&self, after: u64, limit: usize) -> Result<Vec<Unsealed>> {
        let read = |row: &Row<'_>| {
            let (number, journal, seq, envelope) = row.try_into()?;
            Ok(Unsealed { number, journal: JournalId(journal), seq: Seq(seq), envelope })
        };
        let sql = "SELECT journals.id, name, seq, CAST(envelope AS BLOB)
                   FROM journals INDEXED BY journals_unsealed CROSS JOIN entries ON journal = journals.id
                   WHERE unsealed IS NOT NULL AND journals.id > ? AND seq >= unsealed AND seq < len
                       AND (seq + 1 = len OR (seq + 1) % ? = 0)
                   ORDER BY journals.id, seq LIMIT ?";
        self.query(move |db| db.prepare_cached(sql)?.query_map(params![after, LEAF_EVERY, limit], read)?.collect())
            .await
    }

    async fn extend(&self, leaves: Vec<Leaf>, note: String) -> Result<bool> {
        self.writer.submit(move |db| extend(db, &leaves, &note)).await
    }

    async fn leaves(&self, numbers: Vec<u64>) -> Result<Vec<Leaf>> {
        let read = |row: &Row<'_>| {
            let (number, journal, seq, hashes) = row.try_into()?;
            Ok(Leaf { number, journal: JournalId(journal), seq: Seq(seq), hashes })
        };
        let sql = "SELECT number, journal, seq, CAST(hashes AS BLOB) FROM leaves
                   WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number";
        let numbers = serde_json::json!(numbers).to_string();
        self.query(move |db| db.prepare_cached(sql)?.query_map([numbers], read)?.collect()).await
    }

    async fn leaves_of(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<(Seq, u64)>> {
        let values = (journal.0.clone(), bounded(range.start.0), bounded(range.end.0));
        let sql = "SELECT seq, number FROM leaves WHERE journal = ? AND seq >= ? AND seq < ? ORDER BY seq, number";
        let read = |row: &Row<'_>| Ok((Seq(row.get(0)?), row.get(1)?));
        self.query(move |db| db.prepare_cached(sql)?.query_map(values, read)?.collect()).await
    }

    async fn journals_by_age(&self, order: Order, limit: usize) -> Result<Vec<(u64, JournalId)>> {
        let (order, from) = order.sql();
        let sql = format!("SELECT id, name FROM journals WHERE id {order} LIMIT $2");
        let read = |row: &Row<'_>| Ok((row.get(0)?, JournalId(row.get(1)?)));
        self.query(move |db| db.prepare_cached(&sql)?.query_map((from, limit), read)?.collect()).await
    }

    async fn forks(&self, journal: &JournalId) -> Result<Vec<JournalId>> {
        let journal = journal.clone();
        self.query(move |db| forks(db, &journal)).await
    }

    async fn incidents(&self, since: Timestamp, after: u64, limit: usize) -> Result<Vec<IncidentRow>> {
        let read = |row: &Row<'_>| {
            let (number, journal, seq, time, kind): (_, _, _, _, String) = row.try_into()?;
            let kind = kind.parse().map_err(|error| FromSqlError::Other(Box::new(error)))?;
            Ok(IncidentRow { number, journal: JournalId(journal), incident: (Seq(seq), Timestamp(time), kind) })
        };
        let sql =
            "SELECT incidents.id, name, seq, time_ms, kind FROM incidents CROSS JOIN journals ON journals.id = journal
                   WHERE time_ms >= ? AND incidents.id > ? ORDER BY incidents.id LIMIT ?";
        self.query(move |db| db.prepare_cached(sql)?.query_map((bounded(since.0), after, limit), read)?.collect()).await
    }

    async fn indexed(&self, after: i64, limit: usize) -> Result<Vec<Indexed>> {
        let sql = Indexed::query("iif(runs.holder IS NULL, NULL, CAST(runs.expires_ms AS integer))");
        let sql = sql.replace("@.", "").replace('$', "?");
        let read = |row: &Row<'_>| Ok(Indexed::read(row.get(0)?, row.get(1)?, row.get(2)?, |at| row.get(at).ok()));
        self.query(move |db| db.prepare_cached(&sql)?.query_map((after, limit), read)?.collect()).await
    }

    async fn count_entries(&self) -> Result<u64> {
        let sql = "SELECT max(CAST(total(len - first) AS INTEGER), 0) FROM journals";
        self.query(|db| db.query_row(sql, [], |row| row.get(0))).await
    }

    async fn idempotency_records(
        &self,
        after: Option<&IdempotencyRecord>,
        limit: usize,
    ) -> Result<Vec<IdempotencyRecord>> {
        let after = after.map(|idempotency| idempotency.key.0.to_vec()).unwrap_or_default();
        let read = |row: &Row<'_>| {
            let (key, seal, reply, about) = row.try_into()?;
            Ok(IdempotencyRecord { key: Digest(key), seal: Digest(seal), reply, about: JournalId(about) })
        };
        let sql = "SELECT key, seal, reply, about FROM memos WHERE key > ? ORDER BY key LIMIT ?";
        self.query(move |db| db.prepare_cached(sql)?.query_map((after, limit), read)?.collect()).await
    }

    /// Old copies of a row may be in free pages, in the unused parts of others, and in the log. Only writing the whole
    /// file afresh reaches them all.
    async fn scrub(&self) -> Result<()> {
        let path = self.path.clone();
        let scrub = move || {
            let db = open::connect(&path)?;
            db.execute_batch("VACUUM")?;
            log::close(&db)?;
            open::empty_log(&db)
        };
        let scrubbed = tokio::task::spawn_blocking(scrub).await.map_err(|_| fault::closed(&self.path))?;
        scrubbed.map_err(|error| fault::of(&self.path, &error))?.then_some(()).ok_or_else(|| Error::Store {
            fault: StoreFault::Unavailable,
            message: format!("another process keeps reading {} as it was, such as for a backup", self.path.display()),
        })
    }

    async fn snapshot(&self) -> Result<Arc<dyn Store>> {
        let path = self.path.clone();
        let opened = tokio::task::spawn_blocking(move || Self::open(&path, Purpose::Read)).await;
        let snapshot = opened.map_err(|_| fault::closed(&self.path))??;
        // All reads share one connection, whose transaction takes its view at the first of them.
        snapshot.query(|db| db.execute_batch("BEGIN")).await?;
        snapshot.seal().await?;
        Ok(Arc::new(snapshot))
    }
}
