//! Telling at once whether the holder of a lease is dead.
//!
//! A process that takes leases keeps a file locked in a folder beside the store, and the system drops that lock however
//! the process ends. A wrong answer costs time and never safety: "alive" lasts only until the lease expires, and "dead"
//! leads to a takeover that fences the holder.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

/// The name of any holder that came through a server. Only its lease's running out shows that it is dead.
pub(super) const REMOTE: &str = "remote";

pub(super) struct Holders {
    folder: PathBuf,
    own: Mutex<Option<(String, File)>>,
}

impl Holders {
    pub(super) fn beside(store: &Path) -> Self {
        let mut folder = store.as_os_str().to_owned();
        folder.push("-holders");
        Self { folder: folder.into(), own: Mutex::new(None) }
    }

    /// This process's name as a holder. Its file is made on first use.
    pub(super) fn own(&self) -> io::Result<String> {
        let mut own = self.own.lock();
        if let Some((name, _)) = &*own {
            return Ok(name.clone());
        }
        fs::create_dir_all(&self.folder)?;
        self.sweep();
        let name = format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        // It gets its name only once it is locked, or another process's sweep could take it for a dead one's.
        let unnamed = self.folder.join(format!("{name}.new"));
        let file = File::create_new(&unnamed)?;
        file.lock()?;
        fs::rename(&unnamed, self.folder.join(&name))?;
        *own = Some((name.clone(), file));
        Ok(name)
    }

    pub(super) fn is_alive(&self, name: &str) -> bool {
        if !is_holder_name(name) {
            return name == REMOTE;
        }
        match File::open(self.folder.join(name)) {
            Ok(file) => file.try_lock_shared().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Removes the files of the dead. One that stays does no harm.
    fn sweep(&self) {
        for file in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if file.file_name().to_str().is_some_and(|name| is_holder_name(name) && !self.is_alive(name)) {
                fs::remove_file(file.path()).ok();
            }
        }
    }
}

fn is_holder_name(name: &str) -> bool {
    name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Drop for Holders {
    fn drop(&mut self) {
        if let Some((name, _)) = self.own.get_mut() {
            fs::remove_file(self.folder.join(name)).ok();
        }
    }
}
