//! Making the store's schema, bringing it up to date, and keeping it closed while a copy fills it.

use onceward_core::{Error, Result, StoreFault};
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::pool::{BRIEFLY, Pool};
use super::{Postgres, fault, int};

/// Each takes the schema to the next version. One that has been released is never changed.
const MIGRATIONS: &[&str] = &[include_str!("1.sql")];

pub(super) async fn prepare(pool: &Pool, create: bool) -> Result<()> {
    let (address, schema) = (&pool.address, &pool.address.schema);
    let refuse = |fault, why: &str| Err(fault::explain(fault, address, why));
    let sql = "SELECT current_setting('fsync') = 'on', current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII'),
                   count(*) > 0, count(*) FILTER (WHERE relname = 'onceward') > 0, (date_part('epoch', now()) * 1000)::int8 AS now_ms
               FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = $1";
    let found = pool.query_until(Instant::now() + BRIEFLY, sql, &[(schema, Type::TEXT)]).await?;
    let version = match [0, 1, 2, 3].map(|column| found.first().is_some_and(|row| row.try_get(column).unwrap_or(false)))
    {
        [false, ..] => return refuse(StoreFault::Refused, "it runs with fsync off, so a power cut would lose commits"),
        [_, false, ..] => return refuse(StoreFault::Refused, "its database's encoding is not UTF8"),
        [.., true] => {
            let rows = pool.query("SELECT version FROM @.onceward", &[]).await?;
            let version = rows.first().and_then(|row| row.try_get::<_, i32>(0).ok()?.try_into().ok());
            version.ok_or_else(|| fault::unreadable(address))?
        }
        [.., true, false] => {
            let why =
                format!("its schema {schema} holds other things, and was left as it is; name another with ?schema=");
            return refuse(StoreFault::NotAStore, &why);
        }
        _ if create => 0,
        _ => {
            return Err(Error::NotFound(format!(
                "there is no store at {address}; name one with --store or ONCEWARD_STORE"
            )));
        }
    };
    if version > MIGRATIONS.len() {
        return Err(Error::newer_format(format_args!("the store {address} is in format {version}")));
    }
    for (from, migration) in MIGRATIONS.iter().enumerate().skip(version) {
        pool.script(Instant::now() + pool.patience, &once_only(schema, from, migration)).await?;
    }
    Ok(())
}

/// Wraps a migration so that, of any number of processes that race to make it, one does.
fn once_only(schema: &str, from: usize, migration: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL synchronous_commit = on;
         DO $migration$
         DECLARE
             stored integer := 0;
         BEGIN
             PERFORM pg_advisory_xact_lock(hashtextextended('onceward {schema}', 0));
             IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
                 CREATE SCHEMA @;
             ELSIF EXISTS (SELECT FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'onceward') THEN
                 SELECT version INTO stored FROM @.onceward;
             END IF;
             IF stored = {from} THEN
                 {migration}
                 UPDATE @.onceward SET version = {from} + 1;
             END IF;
         END
         $migration$;
         COMMIT"
    )
}

impl Postgres {
    /// The number of the copy that is filling the store, if one is.
    pub async fn importing(&self) -> Result<Option<i64>> {
        Ok(self.select("SELECT importing FROM @.onceward", &[], |row| row.get(0)).await?.pop().flatten())
    }

    /// Closes the store for the copy `attempt`, and clears away what an earlier one left. Returns `false` if the store
    /// has a ledger of its own.
    pub async fn begin_import(&self, attempt: i64) -> Result<bool> {
        let sql = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             LOCK @.journals;
             DO $$ BEGIN
                 UPDATE @.onceward SET importing = {attempt} WHERE importing IS NOT NULL OR NOT EXISTS (SELECT FROM @.journals);
                 IF FOUND THEN
                     DELETE FROM @.journals; DELETE FROM @.entries; DELETE FROM @.runs; DELETE FROM @.records;
                     DELETE FROM @.memos; DELETE FROM @.chunks; DELETE FROM @.leaves; DELETE FROM @.incidents;
                     UPDATE @.seal SET size = 0, note = NULL;
                 END IF;
             END $$;
             COMMIT"
        );
        self.pool.script(Instant::now() + self.pool.patience, &sql).await?;
        Ok(self.importing().await? == Some(attempt))
    }

    /// Opens the store for use, if it is the copy `attempt` that has filled it.
    pub async fn finish_import(&self, attempt: i64) -> Result<()> {
        let sql = "UPDATE @.onceward SET importing = NULL WHERE importing = $1
                   RETURNING set_config('synchronous_commit', 'on', true)";
        self.pool.query(sql, &[int(&attempt)]).await.map(drop)
    }
}
