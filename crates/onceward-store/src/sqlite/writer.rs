//! Group commit. One thread takes every request that is queued, and makes them durable with one sync. There is no
//! timer: a lone request is committed at once, and batches form by themselves while the disk is busy.

use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::JoinHandle;

use onceward_core::Result;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::fault;

/// Bounds how long other processes wait for the write lock.
const MAX_BATCH: usize = 1024;

/// A change that first checks whether it applies. If not, it returns `false` having written nothing.
type Change = Box<dyn Fn(&Connection) -> rusqlite::Result<bool> + Send>;
type Request = (Change, oneshot::Sender<Result<bool>>);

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
                let batch: Vec<_> = [first].into_iter().chain(requests.try_iter()).take(MAX_BATCH).collect();
                // Dying before this returns leaves all of the batch or none, and none of it acknowledged.
                let outcome = commit(&db, &batch).map_err(|error| fault::of(&file, &error));
                for (index, (_, reply)) in batch.into_iter().enumerate() {
                    reply.send(outcome.as_ref().map(|applied| applied[index]).map_err(Clone::clone)).ok();
                }
            }
        };
        let thread = std::thread::Builder::new().name("onceward-sqlite".to_owned()).spawn(serve);
        let thread = thread.map_err(|error| fault::of_io(&path, &error))?;
        Ok(Self { path, running: Some((queue, thread)) })
    }

    /// Commits `change`. Once this has been polled, dropping it does not take the change back.
    pub(super) async fn submit(
        &self,
        change: impl Fn(&Connection) -> rusqlite::Result<bool> + Send + 'static,
    ) -> Result<bool> {
        let (reply, replied) = oneshot::channel();
        if let Some((queue, _)) = &self.running {
            queue.send((Box::new(change), reply)).ok();
        }
        replied.await.map_err(|_| fault::closed(&self.path))?
    }
}

fn commit(db: &Connection, batch: &[Request]) -> rusqlite::Result<Vec<bool>> {
    db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
    let applied = batch.iter().map(|(change, _)| change(db)).collect::<rusqlite::Result<Vec<_>>>();
    let outcome = applied.and_then(|applied| db.prepare_cached("COMMIT")?.execute([]).map(|_| applied));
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
