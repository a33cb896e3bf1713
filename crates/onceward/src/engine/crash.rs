//! Dying on purpose, to test recovery.
//!
//! With `ONCEWARD_CRASH=before:3` the process sends itself SIGKILL just before its third commit. With `after:3` it does
//! so once that commit is synced, before anybody hears of it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::Status;
use onceward_core::{Epoch, Error, JournalId, Result, RunId, Seq};
use onceward_store::{Head, Row, RunRow, Store, Write};
use rustix::process::{Signal, getpid, kill_process};

use crate::options::variable;

/// Commits made by this process, on any store.
static COMMITS: AtomicU64 = AtomicU64::new(0);

struct Doomed {
    store: Arc<dyn Store>,
    commit: u64,
    after: bool,
}

/// Wraps `store` if the environment asks for a crash.
pub(super) fn arm(store: Arc<dyn Store>) -> Result<Arc<dyn Store>> {
    let Some(setting) = variable("ONCEWARD_CRASH") else { return Ok(store) };
    match setting.split_once(':').map(|(side, commit)| (side, commit.parse())) {
        Some((side @ ("before" | "after"), Ok(commit @ 1..))) => {
            Ok(Arc::new(Doomed { store, commit, after: side == "after" }))
        }
        _ => Err(Error::Invalid(format!("ONCEWARD_CRASH must be before:N or after:N, from 1, not {setting:?}"))),
    }
}

#[async_trait]
impl Store for Doomed {
    async fn append(&self, writes: Vec<Write>) -> Result<bool> {
        if COMMITS.fetch_add(1, Ordering::SeqCst) + 1 != self.commit {
            return self.store.append(writes).await;
        }
        if self.after {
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
