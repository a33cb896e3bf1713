//! Backups. A backup is a SQLite store, whichever kind it was made from, and it is held before it has its name.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use onceward_core::{Error, Event, Result, Time};
use onceward_protocol::Verified;
use onceward_store::{Purpose, Store};

use super::opening::open_file;
use super::transfer::{Transfer, overtaken};
use crate::Engine;
use crate::notary::key_file::with_suffix;
use crate::notary::{Term, next_entry, read_ring};

/// What came of a backup.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackedUp {
    /// What it holds.
    pub verified: onceward_protocol::Verified,
    /// The notary key, which it needs and does not hold.
    pub key_file: std::path::PathBuf,
}

impl Engine {
    pub(crate) async fn backup(&self, out: &Path) -> Result<BackedUp> {
        let unwritten = |error: io::Error| Error::Invalid(format!("{} cannot be written: {error}", out.display()));
        // SQLite would play a log that is left from another file into this one.
        if let Some(taken) = [out.to_owned(), with_suffix(out, "-wal")].iter().find(|it| it.symlink_metadata().is_ok())
        {
            return Err(Error::Conflict(format!("{} exists, and was left as it is; name a new file", taken.display())));
        }
        let whole = std::path::absolute(out).map_err(unwritten)?;
        let folder = whole.parent().unwrap_or(&whole);
        let scratch = tempfile::Builder::new().prefix(".onceward-unfinished-").tempdir_in(folder).map_err(unwritten)?;
        let draft = scratch.path().join("ledger.db");

        let verified = self.fill_backup(draft.clone()).await?;
        if with_suffix(&draft, "-wal").exists() {
            return Err(unwritten(io::Error::other("its log could not be moved into it")));
        }
        let named = tempfile::TempPath::try_from_path(draft).map_err(unwritten)?.persist_noclobber(&whole);
        named.map_err(io::Error::from).and_then(|()| fs::File::open(folder)?.sync_all()).map_err(unwritten)?;
        Ok(BackedUp { verified, key_file: self.notary.key_file.clone() })
    }

    /// The file is closed when this returns.
    async fn fill_backup(&self, file: PathBuf) -> Result<Verified> {
        self.notary.seal_if_writable().await?;
        let (now, snapshot) = (self.clock.now(), self.store.snapshot().await?);
        let term = Arc::new(Term::of(read_ring(&*snapshot).await?, &self.notary.key_file)?);
        let target: Arc<dyn Store> = Arc::new(open_file(file, Purpose::Make).await?);
        let (old, new) = (self.over(snapshot, Arc::clone(&term)), self.over(Arc::clone(&target), Arc::clone(&term)));
        let verified = Transfer { old: &old, new: &new }.run().await?;

        let reason = format!("this store is a backup of {}, and does not know what has happened since", Time(now));
        let held =
            next_entry(&term.ring.chain, term.ring.tip, &term.key, Event::LedgerHeld { reason }, &self.caller, now)?;
        if target.append(vec![held], None).await? { Ok(verified) } else { Err(overtaken()) }
    }
}
