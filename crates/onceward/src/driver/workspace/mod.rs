//! Keeping a run's folder in step with its journal.
//!
//! A replay does not execute recorded calls, so whatever they wrote must already be there. The folder is therefore
//! snapshotted *before* each outcome and checkpoint is recorded, if it has changed. A run that finds itself without that
//! folder restores the latest snapshot into a new one. It never writes into a folder that it has not just made.

mod claims;
mod restore;
mod scan;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onceward_core::workspace::{Home, Manifest, Standing};
use onceward_core::{Digest, Error, Event, Result, Seq};
use onceward_driver::Input;

use self::scan::{Rules, Scanner};
use super::Driver;
use super::link::Link;
use crate::operation::{Entries, StoreFiles};

/// What a driver knows of its run's workspace.
#[derive(Default)]
pub(super) struct Workspace {
    standing: Standing,
    open: Option<Open>,
}

struct Open {
    declared: PathBuf,
    scanner: Scanner,
    /// The latest snapshot on record.
    manifest: Option<Manifest>,
}

impl From<Standing> for Workspace {
    fn from(standing: Standing) -> Self {
        Self { standing, open: None }
    }
}

impl Driver {
    /// Declares the folder that the run works in, and returns where that is now: `folder`, or else a new one beside it
    /// into which the latest snapshot has been restored. `ignore` has patterns as in `.gitignore`.
    pub async fn workspace(&self, folder: &Path, ignore: &[String]) -> Result<PathBuf> {
        let declared = std::path::absolute(folder).map_err(|error| trouble(folder, &error))?;
        let in_parent = || Some(declared.parent()?.canonicalize().ok()?.join(declared.file_name()?));
        let declared = declared.canonicalize().ok().or_else(in_parent).unwrap_or_else(|| declared.clone());
        let rules = Rules::new(ignore, self.link.client.options())?;
        if self.link.with(|machine, _| machine.is_checking()) {
            return Ok(declared);
        }
        self.link.tell(Input::WorkspaceOpened);
        let mut workspace = self.link.workspace.lock().await;
        let open = match workspace.open.take() {
            Some(open) => open,
            None => Box::pin(self.link.open_workspace(declared.clone(), rules, workspace.standing))
                .await
                .map_err(|error| self.link.give_up(error))?,
        };
        match workspace.open.insert(open) {
            open if open.declared == declared => Ok(open.scanner.root().to_owned()),
            open => Err(Error::Invalid(format!("a run has one workspace, and this has {}", open.declared.display()))),
        }
    }
}

impl Link {
    async fn open_workspace(&self, declared: PathBuf, rules: Rules, standing: Standing) -> Result<Open> {
        let at = |root: &Path, manifest: Option<Manifest>| Open {
            declared: declared.clone(),
            scanner: Scanner::new(root, rules.clone(), manifest.as_ref()),
            manifest,
        };
        let latest = match standing.latest {
            Some(seq) => self.manifest(seq).await?,
            None => {
                std::fs::create_dir_all(&declared).map_err(|error| trouble(&declared, &error))?;
                let mut first = at(&declared, None);
                self.snapshot_of(&mut first, !standing.rewound).await?;
                if !standing.rewound {
                    return Ok(first);
                }
                first.manifest.unwrap_or_default()
            }
        };
        let mut kept = None;
        // If the code now declares another folder, the old one is no longer the run's to write in.
        let is_declared = |home: &&Home| {
            let rest = home.path.strip_prefix(declared.to_string_lossy().as_ref());
            rest.is_some_and(|rest| rest.is_empty() || (rest.starts_with('.') && !rest.contains('/')))
        };
        if let Some(home) = latest.home.as_ref().filter(|_| !standing.rewound).filter(is_declared) {
            let (root, open) = (Path::new(&home.path), at(Path::new(&home.path), Some(latest.clone())));
            // A disk that has moved to another machine, or a fresh checkout, is as good if nothing in it differs.
            let is_good = home_at(root).is_ok_and(|found| found == *home)
                || (root == declared && open.scanner.finds(&latest.files).await);
            kept = is_good.then_some(open);
        }
        let mut open = match kept {
            Some(open) => open,
            None => at(&self.restore(&declared, &latest).await?, Some(Manifest { home: None, ..latest })),
        };
        self.snapshot_of(&mut open, true).await.map(|()| open)
    }

    /// Records the workspace, if there is one and it has changed.
    pub(super) async fn snapshot(&self) -> Result<()> {
        match &mut self.workspace.lock().await.open {
            Some(open) => Box::pin(self.snapshot_of(open, true)).await,
            None => Ok(()),
        }
    }

    async fn snapshot_of(&self, open: &mut Open, stays: bool) -> Result<()> {
        let store =
            |pieces, manifest| self.write(StoreFiles { run: self.run.clone(), epoch: self.epoch, pieces, manifest });
        let root = open.scanner.root().to_owned();
        let home = Some(home_at(&root).map_err(|error| trouble(&root, &error))?).filter(|_| stays);
        let manifest = Some(Manifest { home, files: open.scanner.scan(|pieces| store(pieces, None)).await? });
        if manifest != open.manifest {
            // Dying before this leaves pieces that no snapshot names, and that do no harm.
            store(Vec::new(), manifest.clone()).await?;
            open.manifest = manifest;
        }
        Ok(())
    }

    async fn manifest(&self, seq: Seq) -> Result<Manifest> {
        match self
            .client
            .persist(Entries { run: self.run.clone(), from: seq, limit: 1 })
            .await?
            .pop()
            .map(|it| it.event)
        {
            Some(Event::WorkspaceSnapshot { manifest }) => Ok(manifest),
            _ => Err(Error::tampered(&self.run.journal(), seq, "it is taken for a snapshot")),
        }
    }

    /// Stops the run for its caller to hear why, as the agent must not go on with files that are not on record.
    pub(super) fn give_up(self: &Arc<Self>, error: Error) -> Error {
        self.tell(Input::Halt(error));
        Error::Stopped
    }
}

fn home_at(root: &Path) -> io::Result<Home> {
    let (found, machine) = (root.metadata()?, rustix::system::uname());
    let born = found.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let identity =
        format!("{} {} {}", machine.nodename().to_string_lossy(), found.ino(), born.unwrap_or_default().as_nanos());
    Ok(Home { path: root.to_string_lossy().into_owned(), identity: Digest::of(identity.as_bytes()) })
}

fn trouble(path: &Path, why: &dyn std::fmt::Display) -> Error {
    Error::Invalid(format!("the workspace cannot be kept, because of {}: {why}", path.display()))
}

/// Does work on files where it holds up no other task.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Stopped)?
}
