//! The SQL for due runs, and for the workers that take them.

use std::time::Duration;

use onceward_core::run::Assignment;
use onceward_core::{JournalId, Millis, RunId, Seq, Timestamp};
use rusqlite::{Connection, Result, params};

use crate::{Attendance, CLOCK_SLACK_MS, Claim, bounded};

/// Which times to check for a step of the clock.
#[derive(Clone, Copy)]
pub(super) enum Times {
    /// Those of leases, which are kept by the system's clock.
    OfLeases,
    /// Those of all runs. The engine's clock, which tests can set ahead of the system's, shows this.
    All(Timestamp),
}

const NOW: &str = "max(?1, CAST(unixepoch('subsec') * 1000 AS INTEGER))";

impl Times {
    /// The condition for a run whose times are ahead of the clock, and the value of its parameter.
    fn ahead(self) -> (String, i64) {
        match self {
            Self::OfLeases => (format!("since_ms > {NOW} + {CLOCK_SLACK_MS} AND +holder IS NOT NULL"), 0),
            Self::All(now) => (format!("since_ms > {NOW} + {CLOCK_SLACK_MS}"), bounded(now.0)),
        }
    }
}

pub(super) fn is_ahead(db: &Connection, times: Times) -> Result<bool> {
    let (ahead, now) = times.ahead();
    db.prepare_cached(&format!("SELECT 1 FROM runs WHERE {ahead}"))?.exists([now])
}

/// Moves those times back, as if they had been worked out just now. So a lease gets its whole span again.
pub(super) fn bring_back(db: &Connection, times: Times) -> Result<()> {
    let (ahead, now) = times.ahead();
    let sql = format!(
        "UPDATE runs SET due_ms = due_ms - since_ms + {NOW}, expires_ms = expires_ms - since_ms + {NOW},
             since_ms = {NOW}
         WHERE {ahead}"
    );
    db.execute(&sql, [now]).map(drop)
}

/// The holders of leases that have died.
pub(super) fn dead_holders(db: &Connection, is_alive: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let mut next = db.prepare_cached("SELECT min(holder) FROM runs WHERE holder > ?")?;
    let (mut dead, mut last) = (Vec::new(), String::new());
    while let Some(holder) = next.query_row([&last], |row| row.get::<_, Option<String>>(0))? {
        dead.extend((!is_alive(&holder)).then(|| holder.clone()));
        last = holder;
    }
    Ok(dead)
}

/// Makes the runs of a dead holder due now, and not only when its leases run out.
pub(super) fn evict(db: &Connection, holder: &str) -> Result<()> {
    let mut evict = db.prepare_cached(
        "UPDATE runs SET holder = NULL, executing = NULL, due_ms = min(due_ms, updated_ms),
             since_ms = min(due_ms, updated_ms)
         FROM journals WHERE id = journal AND holder = ?",
    )?;
    evict.execute([holder]).map(drop)
}

/// The runs that `claim` would get, each with the number of its journal.
pub(super) fn due(db: &Connection, claim: &Claim) -> Result<Vec<(i64, RunId)>> {
    let mut select = db.prepare_cached(
        "SELECT due_ms, journal, name FROM runs INDEXED BY runs_by_due JOIN journals ON id = journal
         WHERE queue = ?1 AND agent = ?2 AND due_ms <= ?3 AND (?4 IS NULL OR starter = ?4)
             AND (?6 IS NULL OR root = ?6)
         ORDER BY due_ms LIMIT ?5",
    )?;
    let mut found: Vec<(i64, i64, String)> = Vec::new();
    for Assignment { agent, queue } in &claim.takes {
        let values = params![
            queue,
            agent,
            bounded(claim.now.0),
            claim.starter,
            claim.limit,
            claim.root.as_ref().map(RunId::as_str)
        ];
        for row in select.query_map(values, |row| row.try_into())? {
            found.push(row?);
        }
    }
    found.sort_unstable();
    found.dedup();
    Ok(found.into_iter().take(claim.limit).filter_map(|(_, id, name)| Some((id, JournalId(name).run()?))).collect())
}

pub(super) fn claim(db: &Connection, claim: &Claim) -> Result<Vec<RunId>> {
    let mut hide = db.prepare_cached("UPDATE runs SET due_ms = ?, since_ms = ? WHERE journal = ?")?;
    let (until, now) = (bounded(claim.until.0), bounded(claim.now.0));
    due(db, claim)?.into_iter().map(|(id, run)| hide.execute([until, now, id]).map(|_| run)).collect()
}

pub(super) fn attend(db: &Connection, started: Seq, about: Option<&str>, holder: &str, ttl: Duration) -> Result<()> {
    db.prepare_cached(
        "REPLACE INTO processes SELECT ?, ?, ?, now, now + ? FROM (SELECT CAST(unixepoch('subsec') * 1000 AS INTEGER) AS now)",
    )?
    .execute(params![started.0, about, holder, bounded(Millis::from(ttl).0)])
    .map(drop)
}

pub(super) fn attendance(
    db: &Connection,
    only_alive: bool,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Vec<Attendance>> {
    let read = |row: &rusqlite::Row<'_>| {
        let (started, about, holder, seen, is_recent): (_, Option<String>, String, _, bool) = row.try_into()?;
        let worker = about.and_then(|about| serde_json::from_str(&about).ok());
        Ok(Attendance {
            started: Seq(started),
            worker,
            seen: Timestamp(seen),
            is_alive: is_recent && is_alive(&holder),
        })
    };
    db.prepare_cached(
        "SELECT started, about, holder, seen_ms, expires_ms > unixepoch('subsec') * 1000 AS recent FROM processes
         WHERE recent OR NOT ? ORDER BY started",
    )?
    .query_map([only_alive], read)?
    .collect()
}
