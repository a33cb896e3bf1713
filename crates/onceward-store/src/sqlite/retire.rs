//! Handing the ledger over to another store. The file is first frozen, which can be taken back, and then retired for
//! good. Either way it can still be read.

use onceward_core::{Error, Result, StoreFault};
use rusqlite::{Connection, OptionalExtension, params};

use super::Sqlite;

/// Why a store takes no more writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retirement {
    /// The random number of the copy that froze it.
    pub attempt: i64,
    /// Where that copy goes.
    pub target: String,
    /// Whether the copy is whole, so that this store must never be written again.
    pub is_final: bool,
}

impl Retirement {
    pub(super) fn read(db: &Connection) -> rusqlite::Result<Option<Self>> {
        let mut select = db.prepare_cached("SELECT attempt, target, final FROM handover")?;
        select
            .query_row([], |row| Ok(Self { attempt: row.get(0)?, target: row.get(1)?, is_final: row.get(2)? }))
            .optional()
    }

    /// The error for whoever tries to write.
    pub fn refusal(&self) -> Error {
        let message = match self.is_final {
            true => format!("this store has been retired, and can only be read; its ledger is now in {}", self.target),
            false => format!(
                "this store is being copied to {}, and can only be read; if that was cut short, run `onceward copy` again, or with --abort",
                self.target
            ),
        };
        Error::Store { fault: StoreFault::Retired, message }
    }
}

impl Sqlite {
    /// Stops all writing, in every process, taking over from any other copy. If the store has been retired, returns
    /// how.
    pub async fn freeze(&self, attempt: i64, target: String) -> Result<Option<Retirement>> {
        let freeze = move |db: &Connection| {
            db.execute("DELETE FROM handover WHERE NOT final", [])?;
            let retired = Retirement::read(db)?;
            if retired.is_none() {
                db.execute("INSERT INTO handover VALUES (?, ?, FALSE)", params![attempt, target])?;
            }
            Ok(retired)
        };
        self.writer.submit_even_if_retired(freeze).await
    }

    /// Takes back the freeze of `attempt`, or any freeze. It is an error if the store has been retired.
    pub async fn thaw(&self, attempt: Option<i64>) -> Result<()> {
        let thaw = move |db: &Connection| {
            db.execute("DELETE FROM handover WHERE attempt = coalesce(?, attempt) AND NOT final", [attempt])?;
            Retirement::read(db)
        };
        self.writer.submit_even_if_retired(thaw).await?.filter(|it| it.is_final).map_or(Ok(()), |it| Err(it.refusal()))
    }

    /// Makes the freeze of `attempt` final. Returns `false` if another copy has taken over.
    pub async fn retire(&self, attempt: i64) -> Result<bool> {
        let retire = move |db: &Connection| db.execute("UPDATE handover SET final = TRUE WHERE attempt = ?", [attempt]);
        self.writer.submit_even_if_retired(retire).await.map(|rows| rows == 1)
    }
}
