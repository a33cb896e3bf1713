//! The PostgreSQL store: one schema, shared by any number of machines.
//!
//! Each operation is one statement, and no state is kept in a session. So it works behind a transaction pooler, and a
//! process that freezes holds no lock. Each is also safe to send again, which is how a lost connection is ridden out
//! (`pool`). Appends are batched (`committer`). Only `hints` has a session, and nothing depends on it.

mod acknowledged;
mod address;
mod archive;
mod certificate;
mod committer;
mod fault;
mod growth;
mod hints;
mod pool;
mod schema;
mod settings;
mod tls;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::{Executing, Standing};
use onceward_core::{Digest, Epoch, JournalId, Millis, RecordId, Result, RunId, Seq, Timestamp};
use tokio_postgres::types::{FromSql, Type};

pub use self::address::Address;
use self::committer::{Committer, new_token};
use self::hints::Announcer;
pub use self::pool::Timekeeper;
use self::pool::{Parameter, Pool};
use crate::format::{self, FORMAT};
use crate::records::{Query, Value};
use crate::{
    Attendance, CLOCK_SLACK_MS, Chunks, Claim, Head, Hearer, Hint, IdempotencyRecord, Listener, PAGE_BYTES, Progress,
    Purpose, RecordFilter, Row, RunFilter, RunRow, Setback, Snapshot, Store, TallyRow, WorkerRow, Write, bounded,
};

/// A store in one schema of a PostgreSQL database.
pub struct Postgres {
    pool: Arc<Pool>,
    committer: Committer,
    announcer: Arc<Announcer>,
    /// The format that it was in once it had been opened.
    format: usize,
}

impl Postgres {
    /// Opens the store at `address`. From then on an operation waits up to `patience` for a database that is away, and
    /// `timekeeper` is told the database's time.
    pub async fn open(address: Address, purpose: Purpose, patience: Duration, timekeeper: Timekeeper) -> Result<Self> {
        let pool = Arc::new(Pool::new(address, patience, timekeeper)?);
        let format = schema::prepare(&pool, purpose).await?;
        let store = Self { committer: Committer::start(Arc::clone(&pool)), announcer: Arc::default(), pool, format };
        if format == FORMAT && store.select("SELECT @.was_restored()", &[], |row| row.get::<bool>(0)).await? == [true] {
            *store.pool.acknowledged.setback.lock() = Some(Setback::Restored);
        }
        Ok(store)
    }

    /// Refuses to write to a store that was left in an older format.
    fn check_format(&self) -> Result<()> {
        if self.format == FORMAT { Ok(()) } else { Err(format::mismatch(&self.pool.address, self.format)) }
    }

    async fn append_as(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>, token: i64) -> Result<bool> {
        self.check_format()?;
        let ends_term = writes.iter().any(|it| it.journal == JournalId::ledger() && it.term > Some(Seq(0)));
        let made = self.committer.submit(writes, idempotency, token).await?;
        if made && ends_term {
            // This waits for the appends that began in that term, so that none of them lands after we return.
            let sql = "BEGIN; LOCK @.journals IN EXCLUSIVE MODE; COMMIT";
            self.pool.script(tokio::time::Instant::now() + self.pool.patience, sql).await?;
        }
        Ok(made)
    }

    /// The rows of a query, each as `read` makes it. One that it cannot read is damage.
    async fn select<T>(
        &self,
        sql: &str,
        values: &[Parameter<'_>],
        read: impl Fn(Cells) -> Option<T>,
    ) -> Result<Vec<T>> {
        let rows = self.pool.query(sql, values).await?;
        rows.into_iter().map(|row| read(Cells(row)).ok_or_else(|| fault::unreadable(&self.pool.address))).collect()
    }

    async fn select_records<T>(&self, Query { sql, values }: Query, read: fn(Cells) -> Option<T>) -> Result<Vec<T>> {
        let mend = |value| if let Value::Text(text) = value { Value::Text(name(&text)) } else { value };
        let values: Vec<_> = values.into_iter().map(mend).collect();
        let values = values.iter().map(|value| match value {
            Value::Number(number) => int(number),
            Value::Text(text) => (text as _, Type::TEXT),
        });
        self.select(&sql.replace('@', "@.records"), &values.collect::<Vec<_>>(), read).await
    }
}

struct Cells(tokio_postgres::Row);

impl Cells {
    fn get<'a, T: FromSql<'a>>(&'a self, column: usize) -> Option<T> {
        self.0.try_get(column).ok()
    }

    fn number(&self, column: usize) -> Option<u64> {
        self.get::<i64>(column)?.try_into().ok()
    }

    fn chunks(self) -> Option<Chunks> {
        Some(Chunks { end: self.number(0)?, data: self.get(1)? })
    }

    fn hash(&self, column: usize) -> Option<[u8; 32]> {
        self.get::<&[u8]>(column)?.try_into().ok()
    }
}

fn int(number: &i64) -> Parameter<'_> {
    (number, Type::INT8)
}

fn text(text: &String) -> Parameter<'_> {
    (text, Type::TEXT)
}

/// A name to look for. PostgreSQL's text cannot hold NUL, and no name that is stored has any control character.
fn name(asked: &str) -> String {
    asked.replace('\0', "\u{1}")
}

fn millis(span: Duration) -> i64 {
    bounded(Millis::from(span).0)
}

/// The status in a column, and the waits in the next.
fn standing(row: &Cells, column: usize) -> Option<Standing> {
    let waits = serde_json::from_str(row.get(column + 1)?).ok()?;
    Some(Standing { status: row.get::<&str>(column)?.parse().ok()?, waits })
}

#[async_trait]
impl Store for Postgres {
    async fn append(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        self.append_as(writes, idempotency, new_token()?).await
    }

    async fn append_patiently(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        let token = new_token()?;
        loop {
            match self.append_as(writes.clone(), idempotency.clone(), token).await {
                Err(error) if error.is_outage() => {}
                made => return made,
            }
        }
    }

    fn setback(&self) -> Option<Setback> {
        *self.pool.acknowledged.setback.lock()
    }

    async fn clear_setback(&self) -> Result<()> {
        if self.setback().is_some() {
            self.pool.query(&format!("SELECT @.settle_in(), @.durably({FORMAT})"), &[]).await?;
            self.pool.acknowledged.forget();
        }
        Ok(())
    }

    async fn idempotency_record(&self, key: Digest) -> Result<Option<IdempotencyRecord>> {
        let read = |row: Cells| {
            let reply = String::from_utf8(row.get(1)?).ok()?;
            Some(IdempotencyRecord { key, seal: Digest(row.hash(0)?), reply, about: JournalId(row.get(2)?) })
        };
        let sql = "SELECT seal, reply, about FROM @.memos WHERE key = $1";
        Ok(self.select(sql, &[(&key.0.as_slice(), Type::BYTEA)], read).await?.pop())
    }

    async fn head(&self, journal: &JournalId) -> Result<Option<Head>> {
        let read = |row: Cells| {
            let parent = row.get(3).map(JournalId).zip(row.number(4).map(Seq));
            let (len, bookmark, term) = (Seq(row.number(0)?), row.number(1).map(Seq), Seq(row.number(6).unwrap_or(0)));
            Some(Head { len, bookmark, secret: row.hash(2)?, parent, erased: row.get(5)?, term })
        };
        // Every decision begins here, so this is where the clock is set, even if there is no such journal.
        let sql = "SELECT len, bookmark, secret, parent, first, erased,
                          (SELECT len FROM @.journals WHERE name = 'ledger'), now_ms
                   FROM @.now_ms() LEFT JOIN @.journals ON name = $1";
        let found = |row: Cells| if row.number(0).is_some() { read(row).map(Some) } else { Some(None) };
        Ok(self.select(sql, &[text(&name(&journal.0))], found).await?.pop().flatten())
    }

    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>> {
        let sql = "SELECT seq, envelope, payload FROM (
                       SELECT *, sum(length(envelope) + coalesce(length(payload), 0))
                           OVER (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes
                       FROM @.entries WHERE journal = (SELECT id FROM @.journals WHERE name = $1) AND seq >= $2 AND seq < $3
                       ORDER BY seq LIMIT 1024
                   ) AS page WHERE coalesce(bytes, 0) < $4 ORDER BY seq";
        let (journal, from, to, most) =
            (name(&journal.0), bounded(range.start.0), bounded(range.end.0), PAGE_BYTES as i64);
        let read = |row: Cells| Some(Row { seq: Seq(row.number(0)?), envelope: row.get(1)?, payload: row.get(2)? });
        self.select(sql, &[text(&journal), int(&from), int(&to), int(&most)], read).await
    }

    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>> {
        let (after, limit) = (after.map(|journal| name(&journal.0)).unwrap_or_default(), bounded(limit as u64));
        let sql = "SELECT name FROM @.journals WHERE name > $1 ORDER BY name LIMIT $2";
        self.select(sql, &[text(&after), int(&limit)], |row| row.get(0).map(JournalId)).await
    }

    async fn is_driven(&self, run: &RunId) -> Result<bool> {
        let follow_clock = match self.format {
            FORMAT => format!("@.follow_clock(@.now_ms(), {CLOCK_SLACK_MS}, true)"),
            _ => "NULL".to_owned(),
        };
        let sql = format!(
            "SELECT expires_ms > @.now_ms(), {follow_clock} FROM @.runs
             WHERE journal = (SELECT id FROM @.journals WHERE name = $1) AND expires_ms IS NOT NULL"
        );
        let unexpired: Option<bool> =
            self.select(&sql, &[text(&name(&run.journal().0))], |row| row.get(0)).await?.pop();
        // Nobody can renew a lease during an outage, so its holder is given a moment to do so after one.
        Ok(unexpired.is_some_and(|unexpired| unexpired || self.pool.has_just_recovered()))
    }

    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration, executing: &[Executing]) -> Result<bool> {
        let sql = "UPDATE @.runs SET since_ms = now_ms, expires_ms = now_ms + $3, executing = $4,
                       due_ms = CASE WHEN due_ms IS NOT NULL THEN now_ms + $3 END
                   FROM @.now_ms()
                   WHERE journal = (SELECT id FROM @.journals WHERE name = $1) AND epoch = $2 AND expires_ms IS NOT NULL
                   RETURNING epoch";
        let (journal, epoch, ttl) = (name(&run.journal().0), bounded(epoch.0), millis(ttl));
        let executing = RunRow::write_executing(executing);
        Ok(!self.pool.query(sql, &[text(&journal), int(&epoch), int(&ttl), (&executing, Type::TEXT)]).await?.is_empty())
    }

    async fn runs(&self, filter: RunFilter, limit: usize) -> Result<Vec<RunRow>> {
        let (conditions, texts) = filter.conditions(3);
        let executing = format::executing_column(self.format == FORMAT);
        let walk = |walk| {
            format!(
                "(SELECT * FROM @.runs WHERE {walk} AND {conditions} AND journal < $1 ORDER BY journal DESC LIMIT $2)"
            )
        };
        let sql = format!(
            "SELECT journal, name, agent, queue, starter, status, waits, coalesce(expires_ms > @.now_ms(), false), len,
                    updated_ms, due_ms, spent, parent, root, first, {executing}
             FROM (SELECT * FROM ({}) AS walks ORDER BY journal DESC LIMIT $2) AS page,
                  LATERAL (SELECT * FROM @.journals WHERE id = journal OFFSET 0) AS own
             ORDER BY journal DESC",
            filter.walks().into_iter().map(walk).collect::<Vec<_>>().join(" UNION ALL ")
        );
        let read = |row: Cells| {
            Some(RunRow {
                number: row.number(0)?,
                id: JournalId(row.get(1)?).run()?,
                agent: row.get(2)?,
                queue: row.get(3)?,
                starter: row.get(4)?,
                forked_from: RunRow::origin(row.get(12), row.number(14)?),
                root: row.get::<&str>(13).and_then(|root| JournalId(format!("run/{root}")).run()),
                standing: standing(&row, 5)?,
                driven: row.get(7)?,
                executing: RunRow::read_executing(row.get(15), row.get(7)?),
                entries: row.number(8)?,
                updated: Timestamp(row.number(9)?),
                due: row.number(10).map(Timestamp),
                spent: serde_json::from_str(row.get(11)?).ok()?,
            })
        };
        let (before, limit) = (bounded(filter.before.unwrap_or(u64::MAX)), bounded(limit as u64));
        let texts = texts.iter().map(|text| -> Parameter<'_> { (text, Type::TEXT) });
        self.select(&sql, &[int(&before), int(&limit)].into_iter().chain(texts).collect::<Vec<_>>(), read).await
    }

    async fn tally(&self, since: Timestamp, period_ms: u64) -> Result<Vec<TallyRow>> {
        let executing = format::executing_column(self.format == FORMAT);
        let sql = format!(
            "SELECT updated_ms - (updated_ms - $1) % $2, status, waits, coalesce(expires_ms > @.now_ms(), false),
                count(*), sum(len - first)::bigint, coalesce(sum((spent::jsonb ->> 'tokens')::float8), 0),
                coalesce(sum((spent::jsonb ->> 'usd')::float8), 0), min(({executing}::jsonb -> 0 ->> 'since')::bigint)
            FROM @.runs JOIN @.journals ON id = journal WHERE updated_ms >= $1 GROUP BY 1, 2, 3, 4 ORDER BY 1"
        );
        let read = |row: Cells| {
            let (since, standing, driven) = (Timestamp(row.number(0)?), standing(&row, 1)?, row.get(3)?);
            let (runs, entries, tokens) = (row.number(4)?, row.number(5)?, row.get::<f64>(6)? as u64);
            let executing_since = row.number(8).map(Timestamp).filter(|_| driven);
            Some(TallyRow { since, standing, driven, runs, entries, tokens, usd: row.get(7)?, executing_since })
        };
        self.select(&sql, &[int(&bounded(since.0)), int(&bounded(period_ms))], read).await
    }

    async fn claim(&self, Claim { takes, starter, root, limit, now, until }: &Claim) -> Result<Vec<RunId>> {
        let (queues, agents): (Vec<_>, Vec<_>) = takes.iter().map(|it| (&it.queue, &it.agent)).unzip();
        let (limit, now, until) = (bounded(*limit as u64), bounded(now.0), bounded(until.0));
        let root = root.as_ref().map(|root| name(root.as_str()));
        let values: [Parameter<'_>; 7] = [
            (&queues, Type::TEXT_ARRAY),
            (&agents, Type::TEXT_ARRAY),
            (starter, Type::TEXT),
            (&root, Type::TEXT),
            int(&limit),
            int(&now),
            int(&until),
        ];
        let sql = format!(
            "SELECT @.claim_due($1, $2, $3, $4, $5, $6, $7), @.require_format({FORMAT}), @.vouch($8, $9, $10),
                    @.follow_clock(greatest($6, @.now_ms()), {CLOCK_SLACK_MS}, false), @.now_ms()"
        );
        let vouched = self.pool.acknowledged.so_far();
        let values = [&values[..], &vouched.values()].concat();
        let claimed = self.select(&sql, &values, |row| row.get::<Vec<String>>(0)).await;
        let names = self.pool.acknowledged.unless_refused(&vouched, claimed)?.unwrap_or_default();
        Ok(names.into_iter().flatten().filter_map(|name| JournalId(name).run()).collect())
    }

    async fn attend(&self, started: Seq, worker: Option<&WorkerRow>, ttl: Duration, _: bool) -> Result<()> {
        let sql = "INSERT INTO @.processes SELECT $1, $2, now_ms, now_ms + $3 FROM @.now_ms()
                   ON CONFLICT (started) DO UPDATE SET seen_ms = excluded.seen_ms, expires_ms = excluded.expires_ms";
        let about = worker.map(|worker| serde_json::json!(worker).to_string());
        self.pool.query(sql, &[int(&bounded(started.0)), (&about, Type::TEXT), int(&millis(ttl))]).await.map(drop)
    }

    async fn dismiss(&self, started: Seq) -> Result<()> {
        self.pool.query("DELETE FROM @.processes WHERE started = $1", &[int(&bounded(started.0))]).await.map(drop)
    }

    async fn attendance(&self, only_alive: bool) -> Result<Vec<Attendance>> {
        let sql = "SELECT started, about, seen_ms, expires_ms > now_ms FROM @.processes, @.now_ms()
                   WHERE expires_ms > now_ms OR NOT $1 ORDER BY started";
        let read = |row: Cells| {
            let worker = row.get(1).and_then(|about| serde_json::from_str(about).ok());
            // Nobody can say that they are there during an outage.
            let is_alive = row.get::<bool>(3)? || self.pool.has_just_recovered();
            Some(Attendance { started: Seq(row.number(0)?), worker, seen: Timestamp(row.number(2)?), is_alive })
        };
        self.select(sql, &[(&only_alive, Type::BOOL)], read).await
    }

    async fn chunks(&self, run: &RunId, cursor: u64) -> Result<Vec<Chunks>> {
        let sql = "SELECT cursor, data FROM (
                       SELECT *, sum(length(data)) OVER (ORDER BY cursor) - length(data) AS bytes
                       FROM @.chunks WHERE journal = (SELECT id FROM @.journals WHERE name = $1) AND cursor > $2
                       ORDER BY cursor LIMIT 1024
                   ) AS page WHERE bytes < $3 ORDER BY cursor";
        let (journal, cursor, most) = (name(&run.journal().0), bounded(cursor), PAGE_BYTES as i64);
        self.select(sql, &[text(&journal), int(&cursor), int(&most)], Cells::chunks).await
    }

    async fn last_chunks(&self, run: &RunId) -> Result<Option<Chunks>> {
        let sql = "SELECT cursor, data FROM @.chunks WHERE journal = (SELECT id FROM @.journals WHERE name = $1)
                   ORDER BY cursor DESC LIMIT 1";
        Ok(self.select(sql, &[text(&name(&run.journal().0))], Cells::chunks).await?.pop())
    }

    async fn notices(&self, after: u64, limit: usize) -> Result<(Vec<(u64, String)>, u64)> {
        let last = self.select("SELECT @.number_notices()", &[], |row| row.number(0)).await?.pop().unwrap_or(0);
        if last <= after || limit == 0 {
            return Ok((Vec::new(), last));
        }
        let sql = "SELECT number, data FROM @.notices WHERE number > $1 AND number <= $2 ORDER BY number LIMIT $3";
        let (after, until, limit) = (bounded(after), bounded(last), bounded(limit as u64));
        let read = |row: Cells| Some((row.number(0)?, String::from_utf8(row.get(1)?).ok()?));
        Ok((self.select(sql, &[int(&after), int(&until), int(&limit)], read).await?, last))
    }

    async fn snapshot_of(&self, journals: Vec<JournalId>, with_events: bool) -> Result<Snapshot> {
        // The first row is for the events. A notice that has no number yet is counted too, and is not given one here.
        let sql = "SELECT CASE WHEN $2 THEN notices + (SELECT count(*) FROM @.notices WHERE number IS NULL) ELSE 0 END,
                          0::bigint, false, 0::bigint, 0::bigint, 0::bigint AS place FROM @.onceward
                   UNION ALL
                   SELECT coalesce(len, 0), coalesce((SELECT max(cursor) FROM @.chunks WHERE journal = id), 0),
                          coalesce(status = 'running' AND (expires_ms > (SELECT @.now_ms()) OR $3), false),
                          coalesce(lens, 0)::bigint, coalesce(ids, 0)::bigint, place
                   FROM unnest($1) WITH ORDINALITY AS asked (journal_name, place)
                   LEFT JOIN LATERAL (SELECT id, len FROM @.journals WHERE name = journal_name OFFSET 0) AS own ON true
                   LEFT JOIN LATERAL (SELECT * FROM @.runs WHERE journal = id OFFSET 0) AS run ON true,
                   LATERAL (
                       SELECT sum((SELECT its.len FROM @.journals AS its WHERE its.id = below.journal)), sum(below.journal)
                       FROM @.runs AS below WHERE run.waits LIKE '%child%'
                           AND below.root = coalesce(run.root, substr(journal_name, 5))
                           AND below.status IN ('queued', 'running', 'waiting')
                   ) AS descendants (lens, ids)
                   ORDER BY place";
        let names: Vec<_> = journals.iter().map(|journal| name(&journal.0)).collect();
        let is_spared = self.pool.has_just_recovered();
        let values: [Parameter<'_>; 3] =
            [(&names, Type::TEXT_ARRAY), (&with_events, Type::BOOL), (&is_spared, Type::BOOL)];
        let read = |row: Cells| {
            let (len, stream, descendants) = (row.number(0)?, row.number(1)?, (row.number(3)?, row.number(4)?));
            Some(Progress { len, stream, is_running: row.get(2)?, descendants })
        };
        match self.select(sql, &values, read).await?.split_first() {
            Some((events, journals)) => Ok(Snapshot { journals: journals.to_vec(), events: events.len }),
            None => Err(fault::unreadable(&self.pool.address)),
        }
    }

    fn announce(&self, hints: &[Hint]) {
        self.announcer.add(&self.pool, hints);
    }

    fn listen(&self, hear: Hearer) -> Listener {
        Box::pin(hints::listen(Arc::clone(&self.pool), hear))
    }

    async fn mark(&self, mark: &str) -> Result<Option<String>> {
        Ok(self.select("SELECT data FROM @.marks WHERE name = $1", &[text(&name(mark))], |row| row.get(0)).await?.pop())
    }

    async fn set_mark(&self, mark: &str, was: Option<&str>, new: &str) -> Result<bool> {
        let sql = "INSERT INTO @.marks AS old VALUES ($1, $3)
                   ON CONFLICT (name) DO UPDATE SET data = $3 WHERE old.data IN ($2, $3) RETURNING name";
        Ok(!self.pool.query(sql, &[text(&name(mark)), (&was, Type::TEXT), (&new, Type::TEXT)]).await?.is_empty())
    }

    async fn records(&self, filter: RecordFilter, limit: usize) -> Result<Vec<(u64, RecordId)>> {
        self.select_records(Query::list(&filter, limit), |row| Some((row.number(0)?, RecordId(row.get(1)?)))).await
    }

    async fn count_records(&self, filter: RecordFilter) -> Result<u64> {
        Ok(self.select_records(Query::count(&filter), |row| row.number(0)).await?.into_iter().sum())
    }
}
