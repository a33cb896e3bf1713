//! Writing a snapshot into a new folder.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use onceward_core::workspace::{Manifest, Node, PIECE_BYTES};
use onceward_core::{Digest, Error, Event, Result, Seq};

use super::{aside, trouble};
use crate::driver::link::Link;
use crate::operation::Entries;

/// Pieces that lie together are read this many at a time.
const PAGE: u64 = 256;

/// Where a piece goes: its digest, a file, and an offset in that.
type Use = (Digest, PathBuf, u64);

impl Link {
    /// Returns the folder, which lies beside `declared`.
    pub(super) async fn restore(&self, declared: &Path, manifest: &Manifest) -> Result<PathBuf> {
        manifest.check()?;
        let root = new_folder(declared, self.run.as_str()).map_err(|error| trouble(declared, &error))?;
        let (folder, copy) = (root.clone(), manifest.clone());
        let mut wanted = aside(move || lay_out(&folder, &copy).map_err(|error| trouble(&folder, &error))).await?;
        while let Some(&from) = wanted.keys().next() {
            let limit = (from.0..from.0.saturating_add(PAGE)).take_while(|seq| wanted.contains_key(&Seq(*seq))).count();
            let entries = self.client.persist(Entries { run: self.run.clone(), from, limit }).await?;
            let misnamed = |seq| {
                Error::Invalid(format!("entry {seq} of run {} is not the piece that its snapshot names", self.run))
            };
            for entry in Some(entries).filter(|it| !it.is_empty()).ok_or_else(|| misnamed(from))? {
                let uses = wanted.remove(&entry.seq).unwrap_or_default();
                let bytes = if let Event::WorkspacePiece { piece } = entry.event { piece.into_bytes() } else { None };
                let is_right = |bytes: &Vec<u8>| {
                    Some(Digest::of(bytes)).is_some_and(|it| uses.iter().all(|(digest, ..)| *digest == it))
                };
                let bytes = bytes.filter(is_right).ok_or_else(|| misnamed(entry.seq))?;
                let write = move |(_, file, offset): Use| {
                    let written =
                        File::options().write(true).open(&file).and_then(|it| it.write_all_at(&bytes, offset));
                    written.map_err(|error| trouble(&file, &error))
                };
                aside(move || uses.into_iter().try_for_each(write)).await?;
            }
        }
        let (folder, copy) = (root.clone(), manifest.clone());
        aside(move || finish(&folder, &copy).map_err(|error| trouble(&folder, &error))).await.map(|()| root)
    }
}

/// Makes `declared.RUN`, or if that is taken, `declared.RUN.2` and so on.
fn new_folder(declared: &Path, run: &str) -> io::Result<PathBuf> {
    let run: String = run.chars().take(48).map(|it| if it.is_ascii_alphanumeric() { it } else { '-' }).collect();
    let name = format!("{}.{run}", declared.file_name().unwrap_or_default().display());
    declared.parent().map(fs::create_dir_all).transpose()?;
    let mut number = 1;
    loop {
        let folder = declared.with_file_name(if number == 1 { name.clone() } else { format!("{name}.{number}") });
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            made => return made.map(|()| folder),
        }
    }
}

/// Makes the folders and empty files, and returns the places of the pieces by their entries.
fn lay_out(root: &Path, manifest: &Manifest) -> io::Result<BTreeMap<Seq, Vec<Use>>> {
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    for (path, node) in &manifest.files {
        match node {
            Node::Folder { .. } => fs::create_dir(root.join(path))?,
            Node::File { pieces, .. } => {
                File::create_new(root.join(path))?;
                for ((digest, seq), offset) in pieces.iter().zip((0..).step_by(PIECE_BYTES)) {
                    wanted.entry(*seq).or_default().push((*digest, root.join(path), offset));
                }
            }
            _ => {}
        }
    }
    Ok(wanted)
}

/// Makes the links, and sets the modes from the inside out. All is synced, as the journal will now name this folder.
fn finish(root: &Path, manifest: &Manifest) -> io::Result<()> {
    for (path, node) in manifest.files.iter().rev() {
        match node {
            Node::Link { target } => symlink(target, root.join(path))?,
            Node::Folder { mode } | Node::File { mode, .. } => {
                let file = File::open(root.join(path))?;
                file.set_permissions(Permissions::from_mode(mode & 0o777)).and_then(|()| file.sync_all())?;
            }
            _ => {}
        }
    }
    File::open(root)?.sync_all()
}
