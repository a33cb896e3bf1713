//! The SQLite store: one file, shared by any number of processes on one machine.
//!
//! Writes go through one thread (`writer`), which commits all that is queued with one sync. Reads use a connection of
//! their own, and in WAL mode never wait for a writer.

mod archive;
mod fault;
mod feeds;
mod holders;
mod lists;
mod log;
mod open;
mod queries;
mod queue;
mod retire;
mod watching;
mod writer;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::Executing;
use onceward_core::{Digest, Epoch, JournalId, RecordId, Result, RunId, Seq, Timestamp};
use parking_lot::Mutex;
use rusqlite::Connection;

use self::holders::Holders;
pub use self::retire::Retirement;
use self::writer::Writer;
pub use self::writer::{lend_thread, while_blocked};
use crate::format::{FORMAT, executing_column};
use crate::records::Query;
use crate::{
    Attendance, Chunks, Claim, Head, Hearer, IdempotencyRecord, Listener, Purpose, RecordFilter, Row, RunFilter,
    RunRow, Setback, Snapshot, Store, TallyRow, WorkerRow, Write,
};

/// A store in one SQLite file.
pub struct Sqlite {
    path: PathBuf,
    reader: Arc<Mutex<Connection>>,
    writer: Writer,
    holders: Arc<Holders>,
    /// Whether it was in this release's format once it had been opened.
    is_current: bool,
    has_lost_log: AtomicBool,
}

impl Sqlite {
    /// Opens the store at `path`. Making one makes its folder too.
    pub fn open(path: &Path, purpose: Purpose) -> Result<Self> {
        let (path, writing, format) = open::prepare(path, purpose)?;
        let is_current = format == FORMAT;
        let has_lost_log = is_current && log::is_lost(&writing, &path).map_err(|error| fault::of(&path, &error))?;
        let reader = open::connect(&path).map_err(|error| fault::of(&path, &error))?;
        Ok(Self {
            reader: Arc::new(Mutex::new(reader)),
            writer: Writer::start(path.clone(), writing)?,
            holders: Arc::new(Holders::beside(&path)),
            is_current,
            has_lost_log: has_lost_log.into(),
            path,
        })
    }

    /// The file, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn holder(&self, remote: bool) -> Result<String> {
        if remote {
            Ok(holders::REMOTE.to_owned())
        } else {
            self.holders.own().map_err(|error| fault::of_io(&self.path, &error))
        }
    }

    /// Brings back the times in the index that were worked out before the clock stepped back.
    async fn follow_clock(&self, times: queue::Times) -> Result<()> {
        if self.is_current && self.look_up(move |db| queue::is_ahead(db, times)).await? {
            self.writer.submit_even_if_retired(move |db| queue::bring_back(db, times)).await?;
        }
        Ok(())
    }

    async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = Arc::clone(&self.reader);
        let found = tokio::task::spawn_blocking(move || query(&reader.lock())).await;
        found.map_err(|_| fault::closed(&self.path))?.map_err(|error| fault::of(&self.path, &error))
    }

    /// The same for so little work that going to another thread would be most of it.
    async fn look_up<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        if let Some(db) = self.reader.try_lock() {
            return query(&db).map_err(|error| fault::of(&self.path, &error));
        }
        self.query(query).await
    }
}

#[async_trait]
impl Store for Sqlite {
    async fn append(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        let holder = writes.iter().find_map(|write| write.lease).map(|lease| self.holder(lease.remote)).transpose()?;
        self.writer.submit(move |db| queries::append(db, &writes, idempotency.as_ref(), holder.as_deref())).await
    }

    fn setback(&self) -> Option<Setback> {
        self.has_lost_log.load(SeqCst).then_some(Setback::LogLost)
    }

    async fn clear_setback(&self) -> Result<()> {
        if self.has_lost_log.load(SeqCst) {
            self.writer.submit_even_if_retired(log::forget_loss).await?;
            self.has_lost_log.store(false, SeqCst);
        }
        Ok(())
    }

    async fn idempotency_record(&self, key: Digest) -> Result<Option<IdempotencyRecord>> {
        self.look_up(move |db| queries::idempotency_record(db, key)).await
    }

    async fn head(&self, journal: &JournalId) -> Result<Option<Head>> {
        let journal = journal.clone();
        self.look_up(move |db| queries::head(db, &journal)).await
    }

    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>> {
        let journal = journal.clone();
        self.query(move |db| queries::read(db, &journal, range)).await
    }

    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>> {
        let after = after.map(|journal| journal.0.clone()).unwrap_or_default();
        self.query(move |db| queries::journals(db, &after, limit)).await
    }

    async fn is_driven(&self, run: &RunId) -> Result<bool> {
        self.follow_clock(queue::Times::OfLeases).await?;
        let (journal, holders) = (run.journal(), Arc::clone(&self.holders));
        self.query(move |db| Ok(queries::holder(db, &journal)?.is_some_and(|holder| holders.is_alive(&holder)))).await
    }

    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration, executing: &[Executing]) -> Result<bool> {
        let (journal, executing) = (run.journal(), RunRow::write_executing(executing));
        self.writer.submit(move |db| queries::renew(db, &journal, epoch, ttl, executing.as_deref())).await
    }

    async fn runs(&self, filter: RunFilter, limit: usize) -> Result<Vec<RunRow>> {
        let (holders, executing) = (Arc::clone(&self.holders), executing_column(self.is_current));
        self.query(move |db| lists::runs(db, &filter, limit, executing, |holder| holders.is_alive(holder))).await
    }

    async fn tally(&self, since: Timestamp, period_ms: u64) -> Result<Vec<TallyRow>> {
        let executing = executing_column(self.is_current);
        self.query(move |db| lists::tally(db, since, period_ms, executing)).await
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<RunId>> {
        self.follow_clock(queue::Times::All(claim.now)).await?;
        // Mostly nothing is due, and finding that out takes no lock.
        let (holders, looking, claim) = (Arc::clone(&self.holders), claim.clone(), claim.clone());
        let look = move |db: &Connection| {
            Ok((queue::dead_holders(db, |holder| holders.is_alive(holder))?, queue::due(db, &looking)?))
        };
        let (dead, due) = self.look_up(look).await?;
        if dead.is_empty() && due.is_empty() {
            return Ok(Vec::new());
        }
        self.writer
            .submit(move |db| {
                dead.iter().try_for_each(|holder| queue::evict(db, holder))?;
                queue::claim(db, &claim)
            })
            .await
    }

    async fn attend(&self, started: Seq, worker: Option<&WorkerRow>, ttl: Duration, remote: bool) -> Result<()> {
        let (about, holder) = (worker.map(|worker| serde_json::json!(worker).to_string()), self.holder(remote)?);
        self.writer.submit(move |db| queue::attend(db, started, about.as_deref(), &holder, ttl)).await
    }

    async fn dismiss(&self, started: Seq) -> Result<()> {
        self.writer.submit(move |db| db.execute("DELETE FROM processes WHERE started = ?", [started.0]).map(drop)).await
    }

    async fn attendance(&self, only_alive: bool) -> Result<Vec<Attendance>> {
        let holders = Arc::clone(&self.holders);
        self.query(move |db| queue::attendance(db, only_alive, |holder| holders.is_alive(holder))).await
    }

    async fn chunks(&self, run: &RunId, cursor: u64) -> Result<Vec<Chunks>> {
        let journal = run.journal();
        self.query(move |db| feeds::chunks(db, &journal, cursor, "LIMIT 1024")).await
    }

    async fn last_chunks(&self, run: &RunId) -> Result<Option<Chunks>> {
        let journal = run.journal();
        Ok(self.query(move |db| feeds::chunks(db, &journal, 0, "DESC LIMIT 1")).await?.pop())
    }

    async fn notices(&self, after: u64, limit: usize) -> Result<(Vec<(u64, String)>, u64)> {
        self.query(move |db| feeds::notices(db, after, limit)).await
    }

    async fn snapshot_of(&self, journals: Vec<JournalId>, with_events: bool) -> Result<Snapshot> {
        let holders = Arc::clone(&self.holders);
        self.query(move |db| watching::snapshot(db, &journals, with_events, |holder| holders.is_alive(holder))).await
    }

    fn listen(&self, hear: Hearer) -> Listener {
        Box::pin(watching::listen(Arc::downgrade(&self.reader), hear))
    }

    async fn mark(&self, name: &str) -> Result<Option<String>> {
        let name = name.to_owned();
        self.query(move |db| feeds::mark(db, &name)).await
    }

    async fn set_mark(&self, name: &str, was: Option<&str>, text: &str) -> Result<bool> {
        let (name, was, text) = (name.to_owned(), was.map(str::to_owned), text.to_owned());
        self.writer.submit(move |db| feeds::set_mark(db, &name, was.as_deref(), &text)).await
    }

    async fn records(&self, filter: RecordFilter, limit: usize) -> Result<Vec<(u64, RecordId)>> {
        let query = Query::list(&filter, limit);
        self.query(|db| lists::records(db, query, |row| Ok((row.get(0)?, RecordId(row.get(1)?))))).await
    }

    async fn count_records(&self, filter: RecordFilter) -> Result<u64> {
        let query = Query::count(&filter);
        Ok(self.query(|db| lists::records(db, query, |row| row.get::<_, u64>(0))).await?.into_iter().sum())
    }
}
