//! Making the store's schema, bringing it up to date, and keeping it closed while a copy fills it.

use onceward_core::{Error, Result, StoreFault};
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::pool::Pool;
use super::{Postgres, fault, int};
use crate::format::{self, FORMAT, Purpose};

/// `scripts/soak postgres` tests this version.
const OLDEST_POSTGRESQL: i64 = 13;
const MIGRATIONS: [&str; FORMAT] = [include_str!("1.sql"), include_str!("2.sql")];

/// Returns the format that the store is then in.
pub(super) async fn prepare(pool: &Pool, purpose: Purpose) -> Result<usize> {
    let (address, schema) = (&pool.address, &pool.address.schema);
    let refuse = |fault, why: &str| Err(fault::explain(fault, address, why));
    // Neon runs with fsync off, as its own disk is only a cache. What makes a commit durable there is that it waits for
    // `walproposer`, which answers once a quorum of Neon's storage has it. A client cannot change that setting.
    let sql = "SELECT current_setting('server_version_num')::int / 10000 >= $2,
                   current_setting('fsync') = 'on' OR current_setting('neon.timeline_id', true) <> ''
                       AND current_setting('synchronous_standby_names') = 'walproposer',
                   current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII'),
                   count(*) > 0, count(*) FILTER (WHERE relname = 'onceward') > 0, (date_part('epoch', now()) * 1000)::int8 AS now_ms
               FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = $1";
    let found = pool.first_query(sql, &[(schema, Type::TEXT), int(&OLDEST_POSTGRESQL)]).await?;
    let is_so = |column: usize| found.first().is_some_and(|row| row.try_get(column).unwrap_or(false));
    let version = match [0, 1, 2, 3, 4].map(is_so) {
        [false, ..] => {
            return refuse(
                StoreFault::Refused,
                &format!("it needs PostgreSQL {OLDEST_POSTGRESQL} or later; upgrade it"),
            );
        }
        [_, false, ..] => {
            return refuse(
                StoreFault::Refused,
                "it runs with fsync off, so a power cut would lose commits; turn it on",
            );
        }
        [_, _, false, ..] => return refuse(StoreFault::Refused, "its database's encoding is not UTF8"),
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
        _ if purpose == Purpose::Make => 0,
        _ => {
            return Err(Error::NotFound(format!(
                "there is no store at {address}; name one with --store or ONCEWARD_STORE"
            )));
        }
    };
    match version {
        _ if version > FORMAT => return Err(format::mismatch(address, version)),
        _ if version == FORMAT || purpose == Purpose::Read => return Ok(version),
        _ => {}
    }
    match pool.script(Instant::now() + pool.patience, &migration(schema, version)).await {
        Err(Error::Store { fault: StoreFault::ReadOnly, .. }) if version > 0 => {
            let message = format!(
                "the store {address} is in format {version}, and this user may not migrate it to format {FORMAT}; run \
                 `onceward migrate` once, as the user that owns its tables"
            );
            Err(Error::Store { fault: StoreFault::ReadOnly, message })
        }
        migrated => migrated.map(|()| FORMAT),
    }
}

/// The scripts from the format `from` on, as one transaction that is sent whole. So a death leaves the store as it was,
/// a pooler cannot split it, and of processes that race the first does it all.
fn migration(schema: &str, from: usize) -> String {
    let step = |(from, script)| format!("IF stored <= {from} THEN\n{script}\nEND IF;\n");
    let steps: String = MIGRATIONS.iter().enumerate().skip(from).map(step).collect();
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL synchronous_commit = on;
         DO $migration$
         DECLARE
             stored integer := 0;
             keeper name;
         BEGIN
             PERFORM pg_advisory_xact_lock(hashtextextended('onceward {schema}', 0));
             SELECT tableowner INTO keeper FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'onceward';
             IF FOUND THEN
                 SELECT version INTO stored FROM @.onceward;
                 IF stored >= {FORMAT} THEN
                     RETURN;
                 END IF;
                 -- Whoever migrates the store, all of it stays its owner's.
                 PERFORM set_config('role', keeper, true), set_config('lock_timeout', '10s', true);
                 -- Commits that are under way end first, and later ones find the new format.
                 LOCK @.journals IN EXCLUSIVE MODE;
             ELSIF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
                 CREATE SCHEMA @;
             END IF;
             {steps}
             UPDATE @.onceward SET version = {FORMAT};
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
