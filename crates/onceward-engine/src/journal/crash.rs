//! Dying on purpose, to test recovery.
//!
//! With `ONCEWARD_CRASH=before:3` the process sends itself SIGKILL just before its third commit. With `after:3` it does
//! so once that commit is synced, before anybody hears of it.
//!
//! With `ONCEWARD_CRASH_LOG=FILE` each commit first adds a line to that file, and it is the lines that are counted, so
//! a command may be several processes.

use std::fs::File;
use std::io::{self, Write as _};
use std::sync::atomic::{AtomicU64, Ordering};

use onceward_core::{Error, Result};
use onceward_ledger::Envelope;
use onceward_store::{IdempotencyRecord, Store, Write};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;

use crate::options::variable;

/// Commits made by this process, on any store.
static COMMITS: AtomicU64 = AtomicU64::new(0);

/// What the environment asks for, which is usually nothing.
#[derive(Clone)]
pub(crate) struct Crash {
    /// The commit to die at, and whether after it.
    point: Option<(u64, bool)>,
    log: Option<String>,
}

impl Crash {
    pub(crate) fn from_environment() -> Result<Self> {
        let parse = |setting: String| match setting.split_once(':').map(|(side, commit)| (side, commit.parse())) {
            Some((side @ ("before" | "after"), Ok(commit @ 1..))) => Ok((commit, side == "after")),
            _ => Err(Error::Invalid(format!("ONCEWARD_CRASH must be before:N or after:N, from 1, not {setting:?}"))),
        };
        Ok(Self { point: variable("ONCEWARD_CRASH").map(parse).transpose()?, log: variable("ONCEWARD_CRASH_LOG") })
    }

    /// Appends to `store`, and dies on the way if this is the commit.
    pub(crate) async fn append(
        &self,
        store: &dyn Store,
        writes: Vec<Write>,
        idempotency: Option<IdempotencyRecord>,
    ) -> Result<bool> {
        self.around(writes, |writes| store.append(writes, idempotency)).await
    }

    /// The same, for any way to `append`.
    pub(crate) async fn around<F: Future<Output = Result<bool>>>(
        &self,
        writes: Vec<Write>,
        append: impl FnOnce(Vec<Write>) -> F,
    ) -> Result<bool> {
        let number = match &self.log {
            Some(log) => note(log, &writes).map_err(|error| Error::Invalid(format!("ONCEWARD_CRASH_LOG: {error}")))?,
            None => COMMITS.fetch_add(1, Ordering::SeqCst) + 1,
        };
        let Some((_, after)) = self.point.filter(|(commit, _)| *commit == number) else {
            return append(writes).await;
        };
        if after {
            append(writes).await?;
        }
        kill_process(getpid(), Signal::KILL).ok();
        std::future::pending().await
    }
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
