//! Reading a folder into a listing, and handing over the content that is new.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ignore::WalkBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use onceward_core::workspace::{Listing, Manifest, Node, PIECE_BYTES, Piece};
use onceward_core::{Digest, Error, Result, Seq};
use rustix::fs::OFlags;

use super::{aside, trouble};
use crate::Options;
use crate::options::Database;

const MAX_PATHS: usize = 100_000;
const MAX_BYTES: u64 = 1 << 30;
/// New content is stored once there is this much of it, or this many pieces.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_PIECES: usize = 512;
/// A file that changed this lately may change again with no change to its times.
const RECENT: Duration = Duration::from_secs(2);
/// Users' patterns come after these, and so can take them back.
const IGNORED: [&str; 5] = [".git", ".onceward", ".env", ".env.*", "**/onceward/keys"];

/// What is left out.
#[derive(Clone)]
pub(super) struct Rules {
    patterns: Gitignore,
    /// How the paths of the store's files and its key begin. To open one of SQLite's would drop its locks.
    ours: Vec<String>,
}

impl Rules {
    pub(super) fn new(ignore: &[String], options: &Options) -> Result<Self> {
        let invalid = |error| Error::Invalid(format!("a pattern to ignore is invalid: {error}"));
        let mut patterns = GitignoreBuilder::new("");
        for pattern in IGNORED.into_iter().chain(ignore.iter().map(String::as_str)) {
            patterns.add_line(None, pattern).map_err(invalid)?;
        }
        let store = if let Ok(Database::Sqlite(file)) = options.database() { Some(file) } else { None };
        let ours = store.iter().chain(&options.key_file).filter_map(|file| file.canonicalize().ok());
        let ours = ours.map(|file| file.to_string_lossy().into_owned()).collect();
        Ok(Self { patterns: patterns.build().map_err(invalid)?, ours })
    }

    fn leave_out(&self, root: &Path, path: &Path, is_folder: bool) -> bool {
        let follows = |rest: &str| rest.is_empty() || rest.starts_with(['-', '.']);
        self.patterns.matched(path.strip_prefix(root).unwrap_or(path), is_folder).is_ignore()
            || self.ours.iter().any(|ours| path.to_string_lossy().strip_prefix(ours).is_some_and(follows))
    }
}

/// What changes whenever a file does.
type Stamp = (u64, u64, i64, i64);

fn stamp(found: &Metadata) -> Stamp {
    (found.ino(), found.len(), found.ctime(), found.ctime_nsec())
}

pub(super) struct Scanner {
    root: PathBuf,
    rules: Rules,
    /// The entry of each piece that is known to be in the journal.
    stored: HashMap<Digest, Seq>,
    /// Files that need not be read again, with their sizes and the digests of their pieces.
    unchanged: HashMap<String, (Stamp, u64, Vec<Digest>)>,
}

/// Content that is not in the journal yet.
#[derive(Default)]
struct Batch {
    pieces: Vec<(Digest, Piece)>,
    digests: HashSet<Digest>,
    bytes: usize,
}

impl Scanner {
    pub(super) fn new(root: &Path, rules: Rules, latest: Option<&Manifest>) -> Self {
        let pieces = |node: &Node| if let Node::File { pieces, .. } = node { pieces.clone() } else { Vec::new() };
        let stored = latest.iter().flat_map(|it| it.files.values()).flat_map(pieces).collect();
        Self { root: root.canonicalize().unwrap_or_else(|_| root.to_owned()), rules, stored, unchanged: HashMap::new() }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// Whether the folder holds just these files.
    pub(super) async fn finds(&self, files: &Listing) -> bool {
        let mut trial = Self { stored: self.stored.clone(), ..Self::new(&self.root, self.rules.clone(), None) };
        trial.scan(|_| std::future::ready(Err(Error::Stopped))).await.is_ok_and(|found| found == *files)
    }

    /// Lists the folder. `store` must record the pieces that it is given, and return the entry of the first.
    pub(super) async fn scan<F>(&mut self, store: impl Fn(Vec<Piece>) -> F) -> Result<Listing>
    where
        F: Future<Output = Result<Seq>>,
    {
        let (root, rules) = (self.root.clone(), self.rules.clone());
        let settled = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(RECENT).as_secs();
        let (mut listing, mut batch, mut unchanged) = (Listing::new(), Batch::default(), HashMap::new());
        for (path, found, target) in aside(move || walk(&root, rules)).await? {
            let mode = found.mode() & 0o777;
            let node = match target {
                Some(target) => Node::Link { target },
                None if found.is_dir() => Node::Folder { mode },
                None => {
                    let known = self.unchanged.remove(&path).filter(|(was, ..)| *was == stamp(&found));
                    let content = match known {
                        Some((_, size, digests)) => Some((size, digests)),
                        None => self.read(&path, &mut batch, &store).await?,
                    };
                    let Some((size, digests)) = content else { continue };
                    let pieces = digests.iter().map(|digest| (*digest, Seq(0))).collect();
                    if found.ctime().unsigned_abs() < settled {
                        unchanged.insert(path.clone(), (stamp(&found), size, digests));
                    }
                    Node::File { mode, size, pieces }
                }
            };
            listing.insert(path, node);
        }
        self.flush(&mut batch, &store).await?;
        self.unchanged = unchanged;
        for node in listing.values_mut() {
            let Node::File { pieces, .. } = node else { continue };
            for (digest, seq) in pieces {
                *seq = *self.stored.get(digest).ok_or(Error::Stopped)?;
            }
        }
        Ok(listing)
    }

    /// A file's size and the digests of its pieces, unless it has gone.
    async fn read<F>(
        &mut self,
        path: &str,
        batch: &mut Batch,
        store: impl Fn(Vec<Piece>) -> F,
    ) -> Result<Option<(u64, Vec<Digest>)>>
    where
        F: Future<Output = Result<Seq>>,
    {
        let (path, mut size, mut digests, mut file) = (self.root.join(path), 0, Vec::new(), None);
        loop {
            let path = path.clone();
            let next = aside(move || match next_piece(&path, file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                next => next.map(Some).map_err(|error| trouble(&path, &error)),
            });
            let Some((bytes, digest, rest)) = next.await? else { return Ok(None) };
            let is_last = bytes.len() < PIECE_BYTES;
            (size, file) = (size + bytes.len() as u64, Some(rest));
            digests.extend((!bytes.is_empty()).then_some(digest));
            if !bytes.is_empty() && !self.stored.contains_key(&digest) && batch.digests.insert(digest) {
                batch.bytes += bytes.len();
                batch.pieces.push((digest, Piece::new(bytes)));
            }
            if batch.bytes >= BATCH_BYTES || batch.pieces.len() >= BATCH_PIECES {
                self.flush(batch, &store).await?;
            }
            if is_last {
                return Ok(Some((size, digests)));
            }
        }
    }

    async fn flush<F>(&mut self, batch: &mut Batch, store: impl Fn(Vec<Piece>) -> F) -> Result<()>
    where
        F: Future<Output = Result<Seq>>,
    {
        let (digests, pieces): (Vec<_>, Vec<_>) = std::mem::take(batch).pieces.into_iter().unzip();
        if !pieces.is_empty() {
            self.stored.extend(digests.into_iter().zip((store(pieces).await?.0..).map(Seq)));
        }
        Ok(())
    }
}

fn next_piece(path: &Path, file: Option<File>) -> io::Result<(Vec<u8>, Digest, File)> {
    // It may have become a link or a pipe since it was listed.
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = file.map_or_else(|| File::options().read(true).custom_flags(flags).open(path), Ok)?;
    let mut bytes = Vec::new();
    (&file).take(PIECE_BYTES as u64).read_to_end(&mut bytes)?;
    let digest = Digest::of(&bytes);
    Ok((bytes, digest, file))
}

/// The folders, files and links that are not ignored, each link with its target.
fn walk(root: &Path, rules: Rules) -> Result<Vec<(String, Metadata, Option<String>)>> {
    let (mut walk, top) = (WalkBuilder::new(root), root.to_owned());
    walk.standard_filters(false).git_ignore(true).require_git(false);
    walk.filter_entry(move |it| !rules.leave_out(&top, it.path(), it.file_type().is_some_and(|it| it.is_dir())));
    let (mut paths, mut bytes) = (Vec::new(), 0);
    for entry in walk.build() {
        let (entry, found) = match entry.and_then(|entry| entry.metadata().map(|found| (entry, found))) {
            Ok((entry, _)) if entry.depth() == 0 => continue,
            Ok(found) => found,
            Err(error)
                if error.depth() != Some(0)
                    && error.io_error().is_some_and(|it| it.kind() == io::ErrorKind::NotFound) =>
            {
                continue;
            }
            Err(error) => return Err(trouble(root, &error)),
        };
        let text = |path: &Path| {
            path.to_str()
                .map(str::to_owned)
                .ok_or_else(|| trouble(entry.path(), &"its name is not UTF-8; rename it, or ignore it"))
        };
        let target = if found.is_symlink() { entry.path().read_link().ok() } else { None };
        if found.is_dir() || found.is_file() || target.is_some() {
            bytes += found.len();
            paths.push((
                text(entry.path().strip_prefix(root).unwrap_or(root))?,
                found,
                target.as_deref().map(text).transpose()?,
            ));
        }
        if paths.len() > MAX_PATHS || bytes > MAX_BYTES {
            let why = format!("with it, there are over {MAX_PATHS} paths or {} GiB; ignore some", MAX_BYTES >> 30);
            return Err(trouble(entry.path(), &why));
        }
    }
    Ok(paths)
}
