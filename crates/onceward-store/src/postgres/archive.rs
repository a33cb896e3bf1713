//! The SQL for the tree, and for the ledger as a whole.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::{Digest, JournalId, Result, Seq, Timestamp};
use tokio_postgres::types::Type;

use super::committer::Committer;
use super::pool::Parameter;
use super::{Cells, Postgres, int, name, text};
use crate::archive::LEAF_EVERY;
use crate::format::FORMAT;
use crate::{Archive, IdempotencyRecord, IncidentRow, Indexed, Leaf, Order, SealRow, Store, Unsealed, bounded};

#[async_trait]
impl Archive for Postgres {
    async fn seal(&self) -> Result<Option<SealRow>> {
        let read = |row: Cells| Some(SealRow { size: row.number(0)?, note: row.get(1)? });
        Ok(self.select("SELECT size, note FROM @.seal WHERE note IS NOT NULL", &[], read).await?.pop())
    }

    async fn unsealed(&self, after: u64, limit: usize) -> Result<Vec<Unsealed>> {
        let sql = format!(
            "SELECT id, name, seq, envelope
             FROM (SELECT * FROM @.journals WHERE unsealed IS NOT NULL AND id > $1 ORDER BY id LIMIT $2) AS open,
                  LATERAL (SELECT seq, envelope FROM @.entries
                           WHERE journal = id AND seq >= unsealed AND seq < len
                               AND (seq + 1 = len OR (seq + 1) % {LEAF_EVERY} = 0)
                           ORDER BY seq LIMIT $2) AS own
             ORDER BY id, seq LIMIT $2"
        );
        let read = |row: Cells| {
            let (number, journal, seq) = (row.number(0)?, JournalId(row.get(1)?), Seq(row.number(2)?));
            Some(Unsealed { number, journal, seq, envelope: row.get(3)? })
        };
        self.select(&sql, &[int(&bounded(after)), int(&bounded(limit as u64))], read).await
    }

    async fn extend(&self, leaves: Vec<Leaf>, note: String) -> Result<bool> {
        let Some(was) = leaves.first().map(|leaf| bounded(leaf.number)) else { return Ok(false) };
        let (names, seqs, hashes): (Vec<_>, Vec<_>, Vec<_>) =
            leaves.into_iter().map(|leaf| (leaf.journal.0, bounded(leaf.seq.0), leaf.hashes)).collect();
        let values: [Parameter<'_>; 5] = [
            int(&was),
            text(&note),
            (&names, Type::TEXT_ARRAY),
            (&seqs, Type::INT8_ARRAY),
            (&hashes, Type::BYTEA_ARRAY),
        ];
        self.check_format()?;
        let sql = format!("SELECT @.extend($1, $2, $3, $4, $5), @.durably({FORMAT})");
        Ok(self.select(&sql, &values, |row| row.get::<bool>(0)).await? == [true])
    }

    async fn leaves(&self, numbers: Vec<u64>) -> Result<Vec<Leaf>> {
        let numbers: Vec<_> = numbers.into_iter().map(bounded).collect();
        let read = |row: Cells| {
            let (number, journal, seq) = (row.number(0)?, JournalId(row.get(1)?), Seq(row.number(2)?));
            Some(Leaf { number, journal, seq, hashes: row.get(3)? })
        };
        let sql = "SELECT number, journal, seq, hashes FROM @.leaves WHERE number = ANY ($1) ORDER BY number";
        self.select(sql, &[(&numbers, Type::INT8_ARRAY)], read).await
    }

    async fn leaves_of(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<(Seq, u64)>> {
        let sql = "SELECT seq, number FROM @.leaves WHERE journal = $1 AND seq >= $2 AND seq < $3 ORDER BY seq, number";
        let (journal, from, to) = (name(&journal.0), bounded(range.start.0), bounded(range.end.0));
        self.select(sql, &[text(&journal), int(&from), int(&to)], |row| Some((Seq(row.number(0)?), row.number(1)?)))
            .await
    }

    async fn journals_by_age(&self, order: Order, limit: usize) -> Result<Vec<(u64, JournalId)>> {
        let ((order, from), limit) = (order.sql(), bounded(limit as u64));
        let sql = format!("SELECT id, name FROM @.journals WHERE id {order} LIMIT $2");
        self.select(&sql, &[int(&from), int(&limit)], |row| Some((row.number(0)?, JournalId(row.get(1)?)))).await
    }

    async fn forks(&self, journal: &JournalId) -> Result<Vec<JournalId>> {
        let sql = "SELECT name FROM @.journals WHERE parent = $1 AND NOT erased ORDER BY id";
        self.select(sql, &[text(&name(&journal.0))], |row| row.get(0).map(JournalId)).await
    }

    async fn incidents(&self, since: Timestamp, after: u64, limit: usize) -> Result<Vec<IncidentRow>> {
        let read = |row: Cells| {
            let incident = (Seq(row.number(2)?), Timestamp(row.number(3)?), row.get::<&str>(4)?.parse().ok()?);
            Some(IncidentRow { number: row.number(0)?, journal: JournalId(row.get(1)?), incident })
        };
        let sql =
            "SELECT incidents.id, name, seq, time_ms, kind FROM @.incidents JOIN @.journals ON journals.id = journal
                   WHERE time_ms >= $1 AND incidents.id > $2 ORDER BY incidents.id LIMIT $3";
        self.select(sql, &[int(&bounded(since.0)), int(&bounded(after)), int(&bounded(limit as u64))], read).await
    }

    async fn indexed(&self, after: i64, limit: usize) -> Result<Vec<Indexed>> {
        let read = |row: Cells| Some(Indexed::read(row.get(0)?, row.get(1), row.number(2), |at| row.get(at)));
        self.select(&Indexed::query("runs.expires_ms"), &[int(&after), int(&bounded(limit as u64))], read).await
    }

    async fn count_entries(&self) -> Result<u64> {
        let sql = "SELECT greatest(sum(len - first), 0)::bigint FROM @.journals";
        Ok(self.select(sql, &[], |row| row.number(0)).await?.into_iter().sum())
    }

    async fn idempotency_records(
        &self,
        after: Option<&IdempotencyRecord>,
        limit: usize,
    ) -> Result<Vec<IdempotencyRecord>> {
        let (after, limit) =
            (after.map(|idempotency| idempotency.key.0.to_vec()).unwrap_or_default(), bounded(limit as u64));
        let read = |row: Cells| {
            let (key, seal, reply) = (Digest(row.hash(0)?), Digest(row.hash(1)?), String::from_utf8(row.get(2)?).ok()?);
            Some(IdempotencyRecord { key, seal, reply, about: JournalId(row.get(3)?) })
        };
        let sql = "SELECT key, seal, reply, about FROM @.memos WHERE key > $1 ORDER BY key LIMIT $2";
        self.select(sql, &[(&after, Type::BYTEA), int(&limit)], read).await
    }

    /// Old versions of rows, the log and its archives are for the database's owner to clear.
    async fn scrub(&self) -> Result<()> {
        Ok(())
    }

    async fn snapshot(&self) -> Result<Arc<dyn Store>> {
        let pool = Arc::new(self.pool.snapshot().await?);
        Ok(Arc::new(Self {
            committer: Committer::start(Arc::clone(&pool)),
            announcer: Arc::default(),
            pool,
            format: self.format,
        }))
    }
}
