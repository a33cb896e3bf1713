//! Group commit. One thread takes every request that is queued, and makes them durable with one sync. There is no
//! timer: a lone request is committed at once, and batches form by themselves while the disk is busy.

use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::JoinHandle;

use onceward_core::Result;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::{Retirement, fault};

/// Bounds how long other processes wait for the write lock.
const MAX_BATCH: usize = 1024;

/// A change, which is told if the store has been retired.
type Change = Box<dyn FnOnce(&Connection, Option<&Retirement>) -> rusqlite::Result<()> + Send>;
type Request = (Change, oneshot::Sender<Result<()>>);

pub(super) struct Writer {
    path: PathBuf,
    running: Option<(mpsc::Sender<Request>, JoinHandle<()>)>,
}

impl Writer {
    pub(super) fn start(path: PathBuf, db: Connection) -> Result<Self> {
        let (queue, requests) = mpsc::channel::<Request>();
        let file = path.clone();
        let serve = move || {
            while let Ok(first) = requests.recv() {
                let (changes, replies): (Vec<_>, Vec<_>) =
                    [first].into_iter().chain(requests.try_iter()).take(MAX_BATCH).unzip();
                // Dying before this returns leaves all of the batch or none, and none of it acknowledged.
                let outcome = commit(&db, changes).map_err(|error| fault::of(&file, &error));
                replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
            }
        };
        let thread = std::thread::Builder::new().name("onceward-sqlite".to_owned()).spawn(serve);
        let thread = thread.map_err(|error| fault::of_io(&path, &error))?;
        Ok(Self { path, running: Some((queue, thread)) })
    }

    /// Commits `change`. Once this has been polled, dropping it does not take the change back.
    pub(super) async fn submit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.send(|db, retirement| retirement.map_or_else(|| change(db).map(Ok), |it| Ok(Err(it.refusal())))).await?
    }

    pub(super) async fn submit_even_if_retired<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.send(|db, _| change(db)).await
    }

    async fn send<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection, Option<&Retirement>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((found, finding), (reply, replied)) = (oneshot::channel(), oneshot::channel());
        let change: Change = Box::new(|db, retirement| change(db, retirement).map(|it| drop(found.send(it))));
        if let Some((queue, _)) = &self.running {
            queue.send((change, reply)).ok();
        }
        replied.await.map_err(|_| fault::closed(&self.path))??;
        finding.await.map_err(|_| fault::closed(&self.path))
    }
}

fn commit(db: &Connection, changes: Vec<Change>) -> rusqlite::Result<()> {
    db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
    let made = Retirement::read(db).and_then(|it| changes.into_iter().try_for_each(|change| change(db, it.as_ref())));
    let outcome = made.and_then(|()| db.prepare_cached("COMMIT")?.execute([]).map(drop));
    if !db.is_autocommit() {
        db.execute_batch("ROLLBACK").ok();
    }
    outcome
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.running.take() {
            drop(queue);
            thread.join().ok();
        }
    }
}
