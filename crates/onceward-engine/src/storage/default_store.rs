//! Finding the store of a program that names none.
//!
//! A program that found no store would make a new one, and repeat its effects. So it must find the same store wherever
//! it is started from. The search goes upwards from the working folder and from the script's, each as far as the root
//! of its project. If those are two roots, a new store is made at one, and the other gets a link to it.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use onceward_core::{Error, Result, StoreFault};
use rustix::fs::{Access, access};

use super::opening::{has_traces, real_path};
use crate::options::{DEFAULT_STORE, Options};

/// The nearest folder that has one of these is a project's root.
const ROOT_MARKERS: [&str; 4] = [".git", "pyproject.toml", "package.json", "Cargo.toml"];

impl Options {
    /// Puts the path of the default store in `store`, unless one has been named.
    pub(crate) fn find_store(&mut self) -> Result<()> {
        if self.store != DEFAULT_STORE || self.unnamed.take().is_none() {
            return Ok(());
        }
        let search = Search::new(self.script.as_deref())?;
        let found = search.store(self.create)?;
        let is_here = std::path::absolute(DEFAULT_STORE).is_ok_and(|here| here == found);
        if !is_here {
            let unreadable = || Error::Invalid(format!("the path {} is not UTF-8; name the store", found.display()));
            self.store = found.to_str().ok_or_else(unreadable)?.to_owned();
        }
        self.unnamed = search.finds_without_script(&found).then(|| self.store.clone());
        Ok(())
    }
}

/// The folders in which the default store is looked for.
struct Search {
    /// The working folder and those above it, up to its root.
    working: Vec<PathBuf>,
    /// The same for the script's folder. It is empty if there is no script of the user's.
    script: Vec<PathBuf>,
}

impl Search {
    fn new(script: Option<&Path>) -> Result<Self> {
        let working = std::env::current_dir().map_err(|error| {
            refusal(format!("the working folder cannot be found ({error}), and so the default store cannot"))
        })?;
        let script = script.and_then(folder_of).filter(|folder| !is_installed(folder));
        Ok(Self { working: up_to_root(&working), script: script.as_deref().map(up_to_root).unwrap_or_default() })
    }

    /// The store that is there, or was. Failing that, the place for a new one, which is prepared if `create` is set.
    fn store(&self, create: bool) -> Result<PathBuf> {
        if let Some(found) = self.existing()? {
            return Ok(found);
        }
        let mut roots: Vec<_> = self.working.last().into_iter().chain(self.script.last()).collect();
        roots.dedup();
        // A folder that is in no project may well be a temporary one.
        roots.sort_by_key(|root| !(is_root(root) && access(*root, Access::WRITE_OK).is_ok()));
        let mut places = roots.iter().map(|root| root.join(DEFAULT_STORE));
        let new = places.next().unwrap_or(DEFAULT_STORE.into());
        // The other root may be read-only. Or a process in another working folder may have made the link first.
        match places.next().filter(|_| create).map(|other| link(&other, &new)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::AlreadyExists => Ok(self.existing()?.unwrap_or(new)),
            _ => Ok(new),
        }
    }

    /// Whether a command that is run in the working folder finds `store` without being told.
    fn finds_without_script(self, store: &Path) -> bool {
        let found = Self { script: Vec::new(), ..self }.store(false);
        found.is_ok_and(|found| real_path(&found) == real_path(store))
    }

    fn existing(&self) -> Result<Option<PathBuf>> {
        let places = self.working.iter().chain(&self.script).map(|folder| folder.join(DEFAULT_STORE));
        let mut found = None::<PathBuf>;
        for place in places {
            check_owner(&place)?;
            match &found {
                _ if !place.is_symlink() && !place.exists() && !has_traces(&place) => {}
                Some(first) if real_path(first) != real_path(&place) => {
                    return Err(refusal(format!(
                        "both {} and {} could be the default store, and each knows of its own effects only",
                        first.display(),
                        place.display()
                    )));
                }
                Some(_) => {}
                None => found = Some(place),
            }
        }
        Ok(found)
    }
}

fn refusal(why: String) -> Error {
    let message = format!("{why}; name the store that you mean with ONCEWARD_STORE, --store or the runtime's argument");
    Error::Store { fault: StoreFault::Refused, message }
}

/// Whoever can write to a store decides what a program's steps return, so another user's is never taken unasked.
fn check_owner(place: &Path) -> Result<()> {
    let is_anothers = |found: io::Result<fs::Metadata>| match found {
        Ok(found) => found.uid() != rustix::process::geteuid().as_raw(),
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied && place.parent().is_some_and(Path::exists),
    };
    match is_anothers(place.symlink_metadata()) || is_anothers(place.metadata()) {
        true => Err(refusal(format!("the default store would be {}, which is another user's", place.display()))),
        false => Ok(()),
    }
}

/// Node names a script as it was typed, which may be as its folder, or without its extension.
fn folder_of(script: &Path) -> Option<PathBuf> {
    match Some(script).filter(|script| script.is_absolute())?.canonicalize() {
        Ok(real) if real.is_dir() => Some(real),
        Ok(real) => real.parent().map(Path::to_owned),
        Err(_) => script.parent()?.canonicalize().ok(),
    }
}

/// Whether a script in `folder` was put there by a package manager, as `pytest`, `uvicorn` and `tsx` are.
fn is_installed(folder: &Path) -> bool {
    let is_pythons = |it: &Path| it.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3"));
    let is_library = |it: &Path| {
        ["site-packages", "dist-packages", "node_modules"].iter().any(|name| it.ends_with(name))
            || is_pythons(it) && it.parent().is_some_and(|above| above.ends_with("lib") || above.ends_with("lib64"))
    };
    let has_python = |it: PathBuf| fs::read_dir(it).into_iter().flatten().flatten().any(|it| is_pythons(&it.path()));
    folder.ancestors().any(is_library) || folder.ends_with("bin") && has_python(folder.with_file_name("lib"))
}

fn is_root(folder: &Path) -> bool {
    ROOT_MARKERS.iter().any(|marker| folder.join(marker).exists())
}

/// `folder` and those above it, up to the root of its project. Outside a project it is only `folder`.
fn up_to_root(folder: &Path) -> Vec<PathBuf> {
    folder.ancestors().take(folder.ancestors().position(is_root).unwrap_or(0) + 1).map(Path::to_owned).collect()
}

/// Makes `place` a link to `store`. It is relative, so that a folder which holds both can be moved or copied.
fn link(place: &Path, store: &Path) -> io::Result<()> {
    make_folder(store)?;
    make_folder(place)?;
    let (from, to) = (real_path(place), real_path(store));
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared + 1).map(|_| Component::ParentDir);
    symlink(up.chain(to.components().skip(shared)).collect::<PathBuf>(), place)
}

/// Makes the folder of a default store, which git is to ignore: the notary key will be in there.
fn make_folder(store: &Path) -> io::Result<()> {
    fs::create_dir_all(store.parent().unwrap_or(store))?;
    fs::write(store.with_file_name(".gitignore"), "*\n")
}
