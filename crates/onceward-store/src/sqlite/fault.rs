//! SQLite's and the system's errors, in words that name the cause.

use std::io;
use std::path::Path;

use onceward_core::{Error, StoreFault};
use rusqlite::ErrorCode;
use rusqlite::ffi::{SQLITE_IOERR_SHMSIZE, SQLITE_IOERR_WRITE};

use super::open::BUSY_TIMEOUT;

pub(super) fn of(path: &Path, error: &rusqlite::Error) -> Error {
    let Some(code) = error.sqlite_error() else { return explain(StoreFault::Corrupt, path, error) };
    match code.code {
        ErrorCode::DiskFull => explain(StoreFault::Full, path, error),
        // A quota or a limit on file size shows as a failed write.
        _ if [SQLITE_IOERR_WRITE, SQLITE_IOERR_SHMSIZE].contains(&code.extended_code.get()) => {
            explain(StoreFault::Full, path, error)
        }
        ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied => {
            explain(StoreFault::ReadOnly, path, error)
        }
        ErrorCode::NotADatabase => not_a_store(path),
        // Our statements are fixed, so a plain SQL error or a broken constraint means that the tables were changed.
        ErrorCode::DatabaseCorrupt | ErrorCode::ConstraintViolation | ErrorCode::Unknown => {
            explain(StoreFault::Corrupt, path, error)
        }
        ErrorCode::DatabaseBusy => {
            let cause =
                format!("another process has kept it locked for {BUSY_TIMEOUT:?}; end or continue that process");
            explain(StoreFault::Unavailable, path, &cause)
        }
        _ => explain(StoreFault::Unavailable, path, error),
    }
}

pub(super) fn of_io(path: &Path, error: &io::Error) -> Error {
    let fault = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => StoreFault::Full,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => StoreFault::ReadOnly,
        _ => StoreFault::Unavailable,
    };
    explain(fault, path, error)
}

pub(super) fn not_a_store(path: &Path) -> Error {
    let message = format!("{} is not an Onceward store, and was left as it is; name another file", path.display());
    Error::Store { fault: StoreFault::NotAStore, message }
}

pub(super) fn closed(path: &Path) -> Error {
    explain(StoreFault::Unavailable, path, &"it has been closed")
}

fn explain(fault: StoreFault, path: &Path, cause: &dyn std::fmt::Display) -> Error {
    let path = path.display();
    let message = match fault {
        StoreFault::Full => format!(
            "the store {path} cannot grow: its disk is full, or at a limit ({cause}). Nothing recorded is lost; make \
             room and run again"
        ),
        StoreFault::ReadOnly => format!(
            "the store {path} or its folder is read-only for this user ({cause}); allow writing to both, or name \
             another store"
        ),
        StoreFault::Corrupt => format!("the store {path} is damaged ({cause}); restore it from a backup"),
        _ => format!("the store {path} cannot be used: {cause}"),
    };
    Error::Store { fault, message }
}
