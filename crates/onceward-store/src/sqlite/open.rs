//! Opening a store's file, making it or migrating it, without ever writing to a file that is something else.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onceward_core::{Error, Result, StoreFault};
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags, TransactionBehavior};

use super::fault;
use crate::format::{self, FORMAT, Purpose};

/// "Once", in the file's header.
const APPLICATION_ID: i64 = 0x4f6e_6365;
const MIGRATIONS: [&str; FORMAT] = [include_str!("1.sql"), include_str!("2.sql")];

/// How long to wait for another process to finish writing.
pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the file's real path, a connection that is ready to write to it, and its format.
pub(super) fn prepare(path: &Path, purpose: Purpose) -> Result<(PathBuf, Connection, usize)> {
    let create = purpose == Purpose::Make;
    match fs::metadata(path) {
        // SQLite takes some tiny files for empty ones, and would write over them.
        Ok(found) if !found.is_file() || (1..512).contains(&found.len()) => return Err(fault::not_a_store(path)),
        Ok(_) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(fault::of_io(path, &error)),
        Err(_) if create => make_file(path)?,
        Err(_) => return Err(no_store(path)),
    }
    let path = fs::canonicalize(path).map_err(|error| fault::of_io(path, &error))?;
    let sql = |error| fault::of(&path, &error);
    let mut db = connect(&path).map_err(sql)?;
    if format_of(&db, &path)? == 0 && !create {
        return Err(no_store(&path));
    }
    if db.is_readonly(MAIN_DB).map_err(sql)? {
        return Err(fault::of_io(&path, &io::ErrorKind::PermissionDenied.into()));
    }
    make_durable(&db, &path)?;
    match format_of(&db, &path)? {
        found if found == FORMAT || purpose == Purpose::Read => return Ok((path, db, found)),
        0 => sync_folders(&path).map_err(|error| fault::of_io(&path, &error))?,
        _ => {}
    }
    migrate(&mut db, &path)?;
    Ok((path, db, FORMAT))
}

/// It is one transaction, so a death leaves the store as it was, and of processes that race the first does it all.
fn migrate(db: &mut Connection, path: &Path) -> Result<()> {
    let sql = |error| fault::of(path, &error);
    let migration = db.transaction_with_behavior(TransactionBehavior::Immediate).map_err(sql)?;
    let from = format_of(&migration, path)?;
    if from < FORMAT {
        let stamp = format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}");
        let mut scripts = MIGRATIONS[from..].iter().copied().chain([stamp.as_str()]);
        scripts.try_for_each(|script| migration.execute_batch(script)).map_err(sql)?;
    }
    migration.commit().map_err(sql)
}

pub(super) fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    db.set_prepared_statement_cache_capacity(64);
    // Whichever connection closes last moves the log into the file, so each must sync.
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON")?;
    Ok(db)
}

/// Moves the log into the file, and cuts it to nothing. Returns `false` if others keep it in use for too long.
pub(super) fn empty_log(db: &Connection) -> rusqlite::Result<bool> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    // SQLite waits for readers and writers, but not for another checkpoint.
    while db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(true)
}

fn no_store(path: &Path) -> Error {
    Error::NotFound(format!("there is no store at {}; name one with --store or ONCEWARD_STORE", path.display()))
}

fn make_file(path: &Path) -> Result<()> {
    let io = |error| fault::of_io(path, &error);
    let path = std::path::absolute(path).map_err(io)?;
    if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
        fs::create_dir_all(folder).map_err(io)?;
        if folder.ends_with(".onceward") {
            // The notary key will be in here.
            fs::write(folder.join(".gitignore"), "*\n").map_err(io)?;
        }
    }
    // SQLite makes the file: closing a descriptor of our own would drop the locks of every connection in this process.
    Connection::open(&path).map_err(|error| fault::of(&path, &error))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).map_err(io)
}

/// Makes the way to a new store durable. Any folder on it may be the work of a process that died before doing so.
fn sync_folders(path: &Path) -> io::Result<()> {
    let device = fs::metadata(path)?.dev();
    let folders = path.ancestors().skip(1).filter_map(|folder| fs::File::open(folder).ok());
    folders.take_while(|it| it.metadata().is_ok_and(|it| it.dev() == device)).try_for_each(|folder| folder.sync_all())
}

/// The format of our database, or 0 for an empty one. It refuses any other, and one that is too new.
fn format_of(db: &Connection, path: &Path) -> Result<usize> {
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    let found: (i64, i64, i64) =
        db.query_row(sql, [], |row| row.try_into()).map_err(|error| fault::of(path, &error))?;
    match found {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, found @ 1.., _) if found <= FORMAT as i64 => Ok(found as usize),
        (APPLICATION_ID, found @ 1.., _) => Err(format::mismatch(path.display(), found as usize)),
        _ => Err(fault::not_a_store(path)),
    }
}

/// Turns on the write-ahead log, and reads the settings back: SQLite ignores those that it cannot honour.
fn make_durable(db: &Connection, path: &Path) -> Result<()> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    let mode: String = loop {
        match db.query_row("PRAGMA journal_mode = WAL", [], |row| row.get(0)) {
            // When two processes make this change at once, SQLite fails one of them without waiting.
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            mode => break mode.map_err(|error| fault::of(path, &error))?,
        }
    };
    let sync: i64 =
        db.query_row("PRAGMA synchronous", [], |row| row.get(0)).map_err(|error| fault::of(path, &error))?;
    if (mode.as_str(), sync) == ("wal", 2) {
        return Ok(());
    }
    let message =
        format!("the file system under {} cannot keep a synced write-ahead log; use a local disk", path.display());
    Err(Error::Store { fault: StoreFault::Unavailable, message })
}
