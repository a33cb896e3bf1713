//! Dying on purpose, to test recovery.
//!
//! With `ONCEWARD_CRASH=before:3` the process sends itself SIGKILL just before its third commit. With `after:3` it does
//! so once that commit is synced, before anybody hears of it.
//!
//! With `ONCEWARD_CRASH_LOG=FILE` each commit first adds a line to that file, and it is the lines that are counted, so a
//! command may be several processes.

use std::fs::File;
use std::io::{self, Write as _};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::Status;
use onceward_core::{Epoch, Error, JournalId, Result, RunId, Seq};
use onceward_ledger::Envelope;
use onceward_store::{Head, Row, RunRow, Store, Write};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;

use crate::options::variable;

/// Commits made by this process, on any store.
static COMMITS: AtomicU64 = AtomicU64::new(0);

struct Doomed {
    store: Arc<dyn Store>,
    /// The commit to die at, and whether after it.
    point: Option<(u64, bool)>,
    log: Option<String>,
}

/// Wraps `store` if the environment asks for a crash or a log.
pub(super) fn arm(store: Arc<dyn Store>) -> Result<Arc<dyn Store>> {
    let parse = |setting: String| match setting.split_once(':').map(|(side, commit)| (side, commit.parse())) {
        Some((side @ ("before" | "after"), Ok(commit @ 1..))) => Ok((commit, side == "after")),
        _ => Err(Error::Invalid(format!("ONCEWARD_CRASH must be before:N or after:N, from 1, not {setting:?}"))),
    };
    let (point, log) = (variable("ONCEWARD_CRASH").map(parse).transpose()?, variable("ONCEWARD_CRASH_LOG"));
    Ok(if point.is_none() && log.is_none() { store } else { Arc::new(Doomed { store, point, log }) })
}

/// Adds a line about the entry that says most about a commit, and returns the line's number.
fn note(log: &str, writes: &[Write]) -> io::Result<u64> {
    let entries = writes.iter().take(1).flat_map(|write| &write.entries);
    let headers = entries.filter_map(|(envelope, _)| Envelope::parse(envelope)?.header());
    let main = headers.min_by_key(|header| !header.kind.starts_with("effect."));
    let line = main.map(|it| json!({"journal": it.journal, "seq": it.seq, "kind": it.kind})).unwrap_or_default();
    let mut file = File::options().create(true).read(true).append(true).open(log)?;
    file.lock()?;
    let before = io::read_to_string(&file)?.lines().count() as u64;
    file.write_all(format!("{line}\n").as_bytes()).map(|()| before + 1)
}

#[async_trait]
impl Store for Doomed {
    async fn append(&self, writes: Vec<Write>) -> Result<bool> {
        let number = match &self.log {
            Some(log) => note(log, &writes).map_err(|error| Error::Invalid(format!("ONCEWARD_CRASH_LOG: {error}")))?,
            None => COMMITS.fetch_add(1, Ordering::SeqCst) + 1,
        };
        let Some((_, after)) = self.point.filter(|(commit, _)| *commit == number) else {
            return self.store.append(writes).await;
        };
        if after {
            self.store.append(writes).await?;
        }
        kill_process(getpid(), Signal::KILL).ok();
        std::future::pending().await
    }

    async fn head(&self, journal: &JournalId) -> Result<Option<Head>> {
        self.store.head(journal).await
    }

    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>> {
        self.store.read(journal, range).await
    }

    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>> {
        self.store.journals(after, limit).await
    }

    async fn is_driven(&self, run: &RunId) -> Result<bool> {
        self.store.is_driven(run).await
    }

    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration) -> Result<bool> {
        self.store.renew(run, epoch, ttl).await
    }

    async fn runs(&self, statuses: &[Status], before: Option<u64>, limit: usize) -> Result<Vec<RunRow>> {
        self.store.runs(statuses, before, limit).await
    }
}
