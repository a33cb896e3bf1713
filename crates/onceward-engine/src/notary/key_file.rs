//! The file that holds the notary key.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use onceward_core::{Error, Result};
use onceward_ledger::{KeyFile, LedgerId, NotaryKey, PublicKey};

use crate::Options;
use crate::options::variable;
use crate::random;

/// Where a ledger's key is looked for.
pub(crate) enum KeyPlace {
    File(PathBuf),
    /// In this folder, under the ledger's id.
    Folder(PathBuf),
}

impl KeyPlace {
    pub(crate) fn beside(store: &Path, options: &Options) -> Self {
        Self::File(options.key_file.clone().unwrap_or(with_suffix(store, ".key")))
    }

    pub(crate) fn for_database(options: &Options) -> Result<Self> {
        let place = options.key_file.clone().map(Self::File).or(data_folder().map(|it| Self::Folder(it.join("keys"))));
        place.ok_or_else(|| {
            Error::Key("there is no home folder for the notary key; name its file in ONCEWARD_KEY_FILE".to_owned())
        })
    }

    pub(crate) fn file(&self, ledger: LedgerId) -> PathBuf {
        match self {
            Self::File(file) => file.clone(),
            Self::Folder(folder) => folder.join(format!("{ledger}.key")),
        }
    }

    /// The key that is there, or else `key`, or else a new one. It is on disk when this returns.
    pub(crate) fn keep(&self, ledger: LedgerId, key: Option<&KeyFile>) -> Result<KeyFile> {
        let path = self.file(ledger);
        let unwritten = |error| Error::Key(format!("the notary key {} cannot be written: {error}", path.display()));
        let whole = std::path::absolute(&path).map_err(unwritten)?;
        let (folder, mut new_folders) = (whole.parent().unwrap_or(&whole), 0);
        if matches!(self, Self::Folder(_)) {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(unwritten)?;
            new_folders = 4;
        }
        if read(&path)?.is_none() {
            let fresh = KeyFile::new(random::bytes()?, random::bytes()?);
            write_new(folder, &whole, &key.unwrap_or(&fresh).to_bytes()).map_err(unwritten)?;
        }
        // Another process may have won the race to make it, or have died before syncing its name.
        match folder.ancestors().take(1 + new_folders).try_for_each(|folder| File::open(folder)?.sync_all()) {
            // A read-only mount may refuse, and has nothing to sync.
            Err(error) if !matches!(error.kind(), ReadOnlyFilesystem | InvalidInput | PermissionDenied) => {
                Err(unwritten(error))
            }
            _ => read(&path)?.ok_or_else(|| unwritten(io::ErrorKind::NotFound.into())),
        }
    }

    /// Removes the key that was made for a ledger which lost the race to exist.
    pub(crate) fn discard(&self, ledger: LedgerId) {
        if matches!(self, Self::Folder(_)) {
            fs::remove_file(self.file(ledger)).ok();
        }
    }
}

/// Where this user's machine keeps what belongs to a database.
pub(crate) fn data_folder() -> Option<PathBuf> {
    let data =
        variable("XDG_DATA_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Some(data?.join("onceward"))
}

pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub(crate) fn read(path: &Path) -> Result<Option<KeyFile>> {
    let mut contents = Vec::new();
    match File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut contents)) {
        Ok(_) => KeyFile::parse(&contents).map(Some).ok_or_else(|| {
            Error::Key(format!("{} is not a notary key, and was left as it is; see ONCEWARD_KEY_FILE", path.display()))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::Key(format!("the notary key {} cannot be read: {error}", path.display()))),
    }
}

/// The newest key in the file, unless that is among those `used`, and then a new one. It is on disk when this returns.
pub(crate) fn next_key(path: &Path, used: &[PublicKey]) -> Result<NotaryKey> {
    let unwritten = |error| Error::Key(format!("the notary key {} cannot be written: {error}", path.display()));
    let path = fs::canonicalize(path).map_err(unwritten)?;
    let folder = path.parent().unwrap_or(&path);
    // Two that add a key at once must not lose each other's.
    let lock = File::open(folder).and_then(|folder| folder.lock().map(|()| folder)).map_err(unwritten)?;
    let mut file = read(&path)?.ok_or_else(|| unwritten(io::ErrorKind::NotFound.into()))?;
    if used.contains(file.newest().public()) {
        file.add(random::bytes()?);
        let replace = || {
            let (was, new) = (fs::metadata(&path)?, draft(folder, &file.to_bytes())?);
            // Root may be doing this for the user that a server runs as.
            std::os::unix::fs::fchown(&new, Some(was.uid()), Some(was.gid()))?;
            new.as_file().set_permissions(was.permissions())?;
            new.persist(&path).map(drop).map_err(io::Error::from)
        };
        replace().map_err(unwritten)?;
        lock.sync_all().map_err(unwritten)?;
    }
    // Whoever put it there may have died before syncing its name. A read-only mount may refuse.
    lock.sync_all().ok();
    Ok(file.newest())
}

fn draft(folder: &Path, contents: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.as_file().sync_all().map(|()| draft)
}

/// Makes a file that only its owner can read, whole or not at all, unless it exists.
fn write_new(folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    match draft(folder, contents)?.persist_noclobber(path) {
        Err(failed) if !fs::exists(path)? => Err(failed.error),
        _ => Ok(()),
    }
}
