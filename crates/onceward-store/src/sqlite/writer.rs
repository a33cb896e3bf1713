//! Group commit. One thread takes every request that is queued, and makes them durable with one sync. There is no
//! timer: a lone request is committed at once, and batches form by themselves while the disk is busy.
//!
//! Waking that thread, and being woken by it, can cost as much as the sync. So a caller that [has nothing else to
//! do](while_blocked) commits for itself, if nobody else is writing.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use onceward_core::Result;
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::open::BUSY_TIMEOUT;
use super::{Retirement, fault, log};
use crate::format::{self, FORMAT};

/// Bounds how long other processes wait for the write lock.
const MAX_BATCH: usize = 1024;

/// A change, which is told if the store has been retired.
type Change = Box<dyn FnOnce(&Connection, Option<&Retirement>) -> rusqlite::Result<()> + Send>;
type Request = (Change, oneshot::Sender<Result<()>>);

thread_local!(static IS_BLOCKED: Cell<bool> = const { Cell::new(false) });

/// Calls `poll`, which polls a future that this thread is blocked on. That future may then use the thread for one
/// commit at a time, though never to wait for another process.
pub fn while_blocked<T>(poll: impl FnOnce() -> T) -> T {
    let was = IS_BLOCKED.replace(true);
    let polled = poll();
    IS_BLOCKED.set(was);
    polled
}

/// Lets every future that is polled on this thread do so. It suits threads that work only for a caller on another.
pub fn lend_thread() {
    IS_BLOCKED.set(true);
}

pub(super) struct Writer {
    state: Arc<WriterState>,
    running: Option<(mpsc::Sender<Request>, JoinHandle<()>)>,
}

struct WriterState {
    path: PathBuf,
    db: Mutex<Connection>,
    /// The requests that have been queued, and are not yet committed.
    queued: AtomicUsize,
    /// Whether this process has marked the log as open, and that mark may not be in the file yet.
    owes_mark: AtomicBool,
}

impl WriterState {
    fn serve(&self, requests: &mpsc::Receiver<Request>) {
        while let Ok(first) = requests.recv() {
            let db = self.db.lock();
            let (changes, replies): (Vec<_>, Vec<_>) =
                [first].into_iter().chain(requests.try_iter()).take(MAX_BATCH).unzip();
            let make = |db: &Connection, retirement: Option<&Retirement>| {
                changes.into_iter().try_for_each(|change| change(db, retirement))
            };
            let begun = Transaction::begin(&db).map_err(|error| fault::of(&self.path, &error));
            let outcome = begun.and_then(|transaction| self.commit(transaction, make));
            drop(db);
            self.queued.fetch_sub(replies.len(), SeqCst);
            replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
        }
    }

    /// Dying before this returns leaves all that `make` wrote or none of it, and none of it acknowledged.
    fn commit<T>(
        &self,
        transaction: Transaction<'_>,
        make: impl FnOnce(&Connection, Option<&Retirement>) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let (db, sql) = (transaction.0, |error| fault::of(&self.path, &error));
        let found = transaction.format().map_err(sql)?;
        if found != FORMAT {
            return Err(format::mismatch(self.path.display(), found));
        }
        self.owes_mark.fetch_or(log::open(db).map_err(sql)?, SeqCst);
        let made = Retirement::read(db).and_then(|retirement| make(db, retirement.as_ref())).map_err(sql)?;
        transaction.commit().map_err(sql)?;
        if self.owes_mark.load(SeqCst) && log::move_into_file(db) {
            self.owes_mark.store(false, SeqCst);
        }
        Ok(made)
    }

    /// If another process is writing, that one will mark the log as closed in its turn.
    fn close(&self) -> rusqlite::Result<()> {
        let db = self.db.lock();
        let transaction = Transaction::begin_at_once(&db)?;
        if transaction.format()? == FORMAT {
            log::close(&db)?;
        }
        transaction.commit()
    }
}

impl Writer {
    pub(super) fn start(path: PathBuf, db: Connection) -> Result<Self> {
        let (queue, requests) = mpsc::channel();
        let (queued, owes_mark) = Default::default();
        let state = Arc::new(WriterState { path, db: Mutex::new(db), queued, owes_mark });
        let its_desk = Arc::clone(&state);
        let thread = std::thread::Builder::new().name("onceward-sqlite".to_owned());
        let thread = thread.spawn(move || its_desk.serve(&requests));
        Ok(Self { running: Some((queue, thread.map_err(|error| fault::of_io(&state.path, &error))?)), state })
    }

    /// Commits `change`. Once this has been polled, dropping it does not take the change back.
    pub(super) async fn submit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.make(|db, retirement| retirement.map_or_else(|| change(db).map(Ok), |it| Ok(Err(it.refusal())))).await?
    }

    pub(super) async fn submit_even_if_retired<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.make(|db, _| change(db)).await
    }

    async fn make<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection, Option<&Retirement>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let WriterState { path, db, queued, .. } = &*self.state;
        if IS_BLOCKED.get()
            && queued.load(SeqCst) == 0
            && let Some(db) = db.try_lock()
            && let Ok(transaction) = Transaction::begin_at_once(&db)
        {
            return self.state.commit(transaction, change);
        }
        let ((found, finding), (reply, replied)) = (oneshot::channel(), oneshot::channel());
        let change: Change = Box::new(|db, retirement| change(db, retirement).map(|it| drop(found.send(it))));
        if let Some((queue, _)) = &self.running {
            queued.fetch_add(1, SeqCst);
            queue.send((change, reply)).ok();
        }
        replied.await.map_err(|_| fault::closed(path))??;
        finding.await.map_err(|_| fault::closed(path))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.running.take() {
            drop(queue);
            thread.join().ok();
            self.state.close().ok();
        }
    }
}

/// The write lock. Unlike rusqlite's own transaction, it does not compile its statements each time.
struct Transaction<'a>(&'a Connection);

impl<'a> Transaction<'a> {
    fn begin(db: &'a Connection) -> rusqlite::Result<Self> {
        db.prepare_cached("BEGIN IMMEDIATE")?.execute([]).map(|_| Self(db))
    }

    /// Fails if another process has the lock.
    fn begin_at_once(db: &'a Connection) -> rusqlite::Result<Self> {
        db.busy_timeout(Duration::ZERO)?;
        let begun = Self::begin(db);
        db.busy_timeout(BUSY_TIMEOUT).and(begun)
    }

    fn format(&self) -> rusqlite::Result<usize> {
        self.0.prepare_cached("PRAGMA user_version")?.query_row([], |row| row.get(0))
    }

    fn commit(self) -> rusqlite::Result<()> {
        self.0.prepare_cached("COMMIT")?.execute([]).map(drop)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.0.is_autocommit() {
            self.0.execute_batch("ROLLBACK").ok();
        }
    }
}
