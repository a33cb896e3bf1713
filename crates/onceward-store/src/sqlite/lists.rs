//! The SQL for the indexes of runs and records.

use onceward_core::run::Standing;
use onceward_core::{JournalId, RunId, Timestamp};
use rusqlite::types::Value as Sql;
use rusqlite::{Connection, Error, Result, params, params_from_iter};

use crate::records::{Query, Value};
use crate::{Listing, RunFilter, RunListing, RunRow, Write, bounded};

pub(super) fn update(db: &Connection, id: i64, Write { journal, time, .. }: &Write, listing: &Listing) -> Result<()> {
    match listing {
        Listing::Run(RunListing {
            agent,
            queue,
            starter,
            standing: Standing { status, waits },
            leased,
            due,
            root,
            spent,
        }) => db
            .prepare_cached(
                "INSERT INTO runs (journal, agent, queue, starter, status, waits, due_ms, root, spent)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?9, ?10)
                 ON CONFLICT DO UPDATE SET agent = ?2, queue = ?3, status = ?5, waits = ?6, spent = ?10,
                     holder = iif(?8, holder, NULL),
                     due_ms = max(?7, iif(?8 AND holder IS NOT NULL, expires_ms, 0))",
            )?
            .execute(params![
                id,
                agent,
                queue,
                starter,
                status.to_string(),
                serde_json::json!(waits).to_string(),
                due.map(|due| bounded(due.max(*time).0)),
                leased,
                root.as_ref().map(RunId::as_str),
                serde_json::json!(spent).to_string()
            ]),
        Listing::Record(it) => {
            db.prepare_cached("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
                id,
                journal.parts().1,
                it.status.to_string(),
                it.principal,
                it.performer,
                it.turns.0.then_some(&it.principal),
                it.turns.1.then_some(&it.performer),
                it.parent.as_ref().map(|parent| &parent.0),
                it.expires.map(|time| bounded(time.0)),
                it.stalls.map(|time| bounded(time.0)),
                it.due.map(|time| bounded(time.0)),
            ])
        }
    }
    .map(drop)
}

pub(super) fn runs(
    db: &Connection,
    RunFilter { statuses, starter, root, discrepancies, before }: &RunFilter,
    limit: usize,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Vec<RunRow>> {
    let whose = if starter.is_some() { "starter = ?4" } else { "?4 IS NULL" };
    let (tree, root) = (if root.is_some() { "root = ?5" } else { "?5 IS NULL" }, root.as_ref().map(RunId::as_str));
    let troubled =
        if *discrepancies { "journal IN (SELECT journal FROM incidents WHERE kind = 'discrepancy')" } else { "TRUE" };
    let select = |filter: &str| {
        db.prepare_cached(&format!(
            "SELECT journal, name, agent, status, waits, iif(expires_ms > unixepoch('subsec') * 1000, holder, NULL),
                    len, updated_ms, queue, starter, due_ms, spent
             FROM runs JOIN journals ON id = journal
             WHERE {filter} AND {whose} AND {tree} AND {troubled} AND journal < ?2
             ORDER BY journal DESC LIMIT ?3"
        ))
    };
    let run = |row: &rusqlite::Row<'_>| {
        let unreadable = |column| Error::InvalidColumnType(column, "runs".to_owned(), rusqlite::types::Type::Text);
        let status = row.get::<_, String>(3)?.parse().map_err(|_| unreadable(3))?;
        let waits = serde_json::from_str(&row.get::<_, String>(4)?).map_err(|_| unreadable(4))?;
        Ok(RunRow {
            number: row.get(0)?,
            id: JournalId(row.get(1)?).run().ok_or_else(|| unreadable(1))?,
            agent: row.get(2)?,
            queue: row.get(8)?,
            starter: row.get(9)?,
            due: row.get::<_, Option<u64>>(10)?.map(Timestamp),
            spent: serde_json::from_str(&row.get::<_, String>(11)?).map_err(|_| unreadable(11))?,
            standing: Standing { status, waits },
            driven: row.get::<_, Option<String>>(5)?.is_some_and(|holder| is_alive(&holder)),
            entries: row.get(6)?,
            updated: Timestamp(row.get(7)?),
        })
    };
    let before = bounded(before.unwrap_or(u64::MAX));
    if statuses.is_empty() {
        return select("?1")?.query_map(params![true, before, limit, starter, root], run)?.collect();
    }
    // One walk of the index for each status: given them all at once, SQLite would sort every run that matches.
    let mut found = Vec::new();
    for status in statuses {
        for row in select("status = ?1")?.query_map(params![status.to_string(), before, limit, starter, root], run)? {
            found.push(row?);
        }
    }
    found.sort_unstable_by_key(|row| std::cmp::Reverse(row.number));
    found.truncate(limit);
    Ok(found)
}

pub(super) fn records<T>(
    db: &Connection,
    Query { sql, values }: Query,
    read: fn(&rusqlite::Row<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let values = values.into_iter().map(|value| match value {
        Value::Number(number) => Sql::from(number),
        Value::Text(text) => Sql::from(text),
    });
    db.prepare_cached(&sql.replace('@', "records").replace('$', "?"))?
        .query_map(params_from_iter(values), read)?
        .collect()
}
