//! The notary key: making it with a new ledger, and making sure that it belongs to an old one.

use std::fs::{self, File};
use std::io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onceward_core::{Entry, Error, Event, Fold, JournalId, Result, Seq};
use onceward_ledger::{Chain, Envelope, LedgerId, NotaryKey, PublicKey, Secret, Stored, Unpacking};
use onceward_store::Store;

use super::Engine;
use super::crash::Crash;
use super::journal::Journal;

use crate::{Options, random};

/// The state of the ledger's own journal, which nothing depends on but its first entry.
#[derive(Default)]
pub(super) struct System;

impl Fold for System {
    fn apply(&mut self, _: &Entry) -> Result<(), &'static str> {
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        Some(vec![Seq(0)])
    }
}

pub(super) fn beside(store: &Path) -> PathBuf {
    let mut name = store.as_os_str().to_owned();
    name.push(".key");
    name.into()
}

/// Makes an engine for the ledger in `store`, which it begins if the store is empty.
pub(super) async fn open(store: Arc<dyn Store>, key_file: &Path, options: &Options) -> Result<Engine> {
    let crash = Crash::from_environment()?;
    let engine = |key, ledger| Engine::new(Arc::clone(&store), (key, ledger), crash.clone(), options);
    if store.journals(None, 1).await?.is_empty() {
        // The key is on disk before anything is signed with it. Dying in between leaves a key for the next try to use.
        let engine = engine(read_or_make(key_file)?, LedgerId(random::bytes()?));
        let (public_key, secret_check) = (engine.key.public().to_string(), engine.key.secret_check());
        let mut system = Journal::<System>::new(&engine, JournalId::system())?;
        system.push(&engine, Event::LedgerCreated { public_key, secret_check }.into(), engine.clock.now())?;
        if engine.append(system.take_write().into_iter().collect(), None).await? {
            return Ok(engine);
        }
    }
    let (ledger, first) = first_entry(&*store).await?;
    let key = read(key_file)?.ok_or_else(|| {
        Error::Key(format!(
            "the notary key {} is missing, and this ledger cannot go on without it; put it back, or name it with \
             ONCEWARD_KEY_FILE",
            key_file.display()
        ))
    })?;
    if first != (Event::LedgerCreated { public_key: key.public().to_string(), secret_check: key.secret_check() }) {
        return Err(Error::Key(format!(
            "{} is not the notary key of this ledger; name the one that was made with it in ONCEWARD_KEY_FILE",
            key_file.display()
        )));
    }
    Ok(engine(key, ledger))
}

/// Reads the ledger's first entry, and checks it under the key that it names itself. That tells a damaged ledger from a
/// wrong key file.
async fn first_entry(store: &dyn Store) -> Result<(LedgerId, Event)> {
    let journal = JournalId::system();
    let bad = || Error::tampered(&journal, Seq(0), "it is missing or cannot be read");
    let head = store.head(&journal).await?.ok_or_else(bad)?;
    let row = store.read(&journal, Seq(0)..Seq(1)).await?.pop().ok_or_else(bad)?;
    let unchecked = || {
        let header = Envelope::parse(&row.envelope)?.header()?;
        let text = Unpacking::new(Seq(0), &Stored::parse(row.payload.as_deref()?)?)?.finish()?;
        let event = Event::parse(&header.kind, &text).ok()?;
        let Event::LedgerCreated { public_key, .. } = &event else { return None };
        Some((header.ledger, PublicKey::from_hex(public_key)?, event))
    };
    let (ledger, key, event) = unchecked().ok_or_else(bad)?;
    let chain = Chain { ledger, journal: journal.clone(), secret: Secret(head.secret) };
    chain.check(&key, (Seq(0), None), &[(&row.envelope, row.payload.as_deref())], true)?;
    Ok((ledger, event))
}

fn read(path: &Path) -> Result<Option<NotaryKey>> {
    let mut contents = Vec::new();
    match File::open(path).and_then(|file| file.take(4096).read_to_end(&mut contents)) {
        Ok(_) => NotaryKey::from_file(&contents).map(Some).ok_or_else(|| {
            Error::Key(format!("{} is not a notary key, and was left as it is; see ONCEWARD_KEY_FILE", path.display()))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::Key(format!("the notary key {} cannot be read: {error}", path.display()))),
    }
}

fn read_or_make(path: &Path) -> Result<NotaryKey> {
    let unwritten = |error| Error::Key(format!("the notary key {} cannot be written: {error}", path.display()));
    let whole = std::path::absolute(path).map_err(unwritten)?;
    let folder = whole.parent().unwrap_or(&whole);
    if read(path)?.is_none() {
        write_new(folder, &whole, &NotaryKey::new(random::bytes()?, random::bytes()?).to_file()).map_err(unwritten)?;
    }
    // Another process may have won the race to make it, or have died before syncing its name.
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // A read-only mount may refuse, and has nothing to sync.
        Err(error) if !matches!(error.kind(), ReadOnlyFilesystem | InvalidInput | PermissionDenied) => {
            Err(unwritten(error))
        }
        _ => read(path)?.ok_or_else(|| unwritten(io::ErrorKind::NotFound.into())),
    }
}

/// Makes a file that only its owner can read, whole or not at all, unless it exists.
fn write_new(folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failed) if !fs::exists(path)? => Err(failed.error),
        _ => Ok(()),
    }
}
