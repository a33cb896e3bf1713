//! Noticing that a file has been parted from its write-ahead log.
//!
//! The latest commits are only in the `-wal` file, and SQLite opens a database that has lost it as if they had never
//! been made. So a process's first commit marks the log as open, and moves that mark into the file itself. Closing the
//! store marks it as closed, and a process that is still writing then marks it as open again. A file that says "open"
//! and has no log beside it has lost one.
//!
//! Another program that opens and closes the file after a crash leaves the same state, with nothing lost. The engine
//! can tell the two apart, unless the file has also been moved.

use std::path::Path;

use rusqlite::{Connection, Result};

/// Whether the log has been lost. The finding is stored, as the next commit makes a new log.
pub(super) fn is_lost(db: &Connection, path: &Path) -> Result<bool> {
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    // In this order: whoever marked it as open had written to the log by then, and our connection keeps that there.
    match state(db)?.as_str() {
        "open" if std::fs::metadata(log).map_or(0, |log| log.len()) == 0 => {
            db.execute("UPDATE log SET state = 'lost'", []).map(|_| true)
        }
        state => Ok(state == "lost"),
    }
}

fn state(db: &Connection) -> Result<String> {
    db.query_row("SELECT state FROM log", [], |row| row.get(0))
}

pub(super) fn forget_loss(db: &Connection) -> Result<()> {
    db.execute("UPDATE log SET state = 'open' WHERE state = 'lost'", []).map(drop)
}

/// Marks the log as open, as part of a commit. Returns `false` if it already was.
pub(super) fn open(db: &Connection) -> Result<bool> {
    Ok(db.prepare_cached("UPDATE log SET state = 'open' WHERE state = 'closed'")?.execute([])? > 0)
}

pub(super) fn close(db: &Connection) -> Result<()> {
    if state(db)? == "open" {
        db.execute("UPDATE log SET state = 'closed' WHERE state = 'open'", [])?;
    }
    Ok(())
}

/// Moves into the file as much of the log as readers allow, without waiting. Returns whether that was all of it.
pub(super) fn move_into_file(db: &Connection) -> bool {
    let counts = db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.try_into());
    counts.is_ok_and(|(is_busy, written, moved): (bool, i64, i64)| !is_busy && moved == written)
}
