//! A file outside the store that names the last entry which the store has acknowledged on this machine.
//!
//! What a store loses is its latest commits. So if it still has that entry, it has all that this machine has seen.
//!
//! The file is written after each commit, and is never synced. So it can fall behind the store, or be garbled by a
//! power cut, but it is never ahead. A witness that is missing, garbled or cannot be written says nothing.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use onceward_core::{Digest, JournalId, Result, Seq, Timestamp};
use onceward_ledger::LedgerId;
use onceward_store::{Address, Store, Write};
use serde::{Deserialize, Serialize};

use super::key_file::{data_folder, with_suffix};

pub(crate) struct Witness {
    pub(crate) path: PathBuf,
    /// The SQLite file that it lies beside.
    beside: Option<PathBuf>,
    file: OnceLock<Option<File>>,
}

/// An entry that a store has acknowledged.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sighting {
    ledger: String,
    journal: JournalId,
    seq: Seq,
    pub(crate) time: Timestamp,
    /// The hash of its envelope.
    hash: Digest,
}

impl Sighting {
    /// The first entry of a commit, if it has any.
    pub(crate) fn of(ledger: LedgerId, writes: &[Write]) -> Option<Self> {
        let (write, (envelope, _)) = writes.iter().find_map(|write| Some((write, write.entries.first()?)))?;
        let (journal, hash) = (write.journal.clone(), Digest::of(envelope));
        Some(Self { ledger: ledger.to_string(), journal, seq: write.at, time: write.time, hash })
    }

    /// The entry with which the ledger in `store` begins.
    pub(crate) async fn of_beginning(ledger: LedgerId, store: &dyn Store) -> Result<Option<Self>> {
        let (journal, seq) = (JournalId::ledger(), Seq(0));
        let hash = store.read(&journal, seq..seq.next()).await?.first().map(|row| Digest::of(&row.envelope));
        Ok(hash.map(|hash| Self { ledger: ledger.to_string(), journal, seq, time: Timestamp(0), hash }))
    }

    pub(crate) fn is_of(&self, ledger: LedgerId) -> bool {
        self.ledger == ledger.to_string()
    }

    pub(crate) async fn is_in(&self, store: &dyn Store) -> Result<bool> {
        let rows = store.read(&self.journal, self.seq..self.seq.next()).await?;
        Ok(rows.first().is_some_and(|row| Digest::of(&row.envelope) == self.hash))
    }
}

impl Witness {
    pub(crate) fn beside(store: &Path) -> Self {
        Self { path: with_suffix(store, "-seen"), beside: Some(store.to_owned()), file: OnceLock::new() }
    }

    /// The witness of a database is in the user's data folder, if there is one.
    pub(crate) fn of_database(address: &Address) -> Option<Self> {
        let path = data_folder()?.join("seen").join(Digest::of(address.place().as_bytes()).to_string());
        Some(Self { path, beside: None, file: OnceLock::new() })
    }

    pub(crate) fn is_beside_its_store(&self) -> bool {
        self.beside.is_some()
    }

    pub(crate) fn read(&self) -> Option<Sighting> {
        let read = || {
            let contents = fs::read(&self.path).ok()?;
            let line = contents.split(|byte| *byte == b'\n').next()?;
            let (check, text) = str::from_utf8(line).ok()?.split_once(' ')?;
            (Digest::of(text.as_bytes()).to_string() == check).then(|| serde_json::from_str(text).ok())?
        };
        // Another process may be half way through writing it.
        (0..3).find_map(|_| read())
    }

    /// Only the first line counts, so the end of a longer one may stay behind it.
    pub(crate) fn note(&self, sighting: &Sighting) {
        if let (Some(file), Ok(text)) = (self.file.get_or_init(|| self.open().ok()), serde_json::to_string(sighting)) {
            file.write_all_at(format!("{} {text}\n", Digest::of(text.as_bytes())).as_bytes(), 0).ok();
        }
    }

    fn open(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.path.parent().unwrap_or(&self.path))?;
        let file = match File::options().write(true).create_new(true).mode(0o600).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let no_link = rustix::fs::OFlags::NOFOLLOW.bits() as i32;
                return File::options().write(true).custom_flags(no_link).open(&self.path);
            }
            made => made?,
        };
        // Whoever may write to the store must be able to write to this, even if it was root that made it.
        if let Some(store) = self.beside.as_ref().and_then(|store| store.metadata().ok()) {
            file.set_permissions(store.permissions()).ok();
            fchown(&file, Some(store.uid()), Some(store.gid())).ok();
        }
        Ok(file)
    }
}
