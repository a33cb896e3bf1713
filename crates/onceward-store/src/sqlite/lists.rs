//! The SQL for the indexes of runs and records.

use onceward_core::run::Standing;
use onceward_core::{JournalId, RunId, Timestamp};
use rusqlite::types::Value as Sql;
use rusqlite::{Connection, Error, Result, params, params_from_iter};

use crate::records::{Query, Value};
use crate::{Listing, RunFilter, RunListing, RunRow, TallyRow, Write, bounded};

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
                "INSERT INTO runs (journal, agent, queue, starter, status, waits, due_ms, root, spent, since_ms)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?9, ?10, ?11)
                 ON CONFLICT DO UPDATE SET agent = ?2, queue = ?3, status = ?5, waits = ?6, spent = ?10,
                     holder = iif(?8, holder, NULL), executing = iif(?8, executing, NULL),
                     due_ms = iif(?8 AND holder IS NOT NULL AND ?7 IS NOT NULL, expires_ms, ?7),
                     since_ms = iif(?8 AND holder IS NOT NULL, since_ms, ?11)",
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
                serde_json::json!(spent).to_string(),
                due.filter(|due| due <= time).map(|_| bounded(time.0))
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

fn unreadable(column: usize) -> Error {
    Error::InvalidColumnType(column, "runs".to_owned(), rusqlite::types::Type::Text)
}

/// The status in a column, and the waits in the next.
fn standing(row: &rusqlite::Row<'_>, column: usize) -> Result<Standing> {
    let status = row.get::<_, String>(column)?.parse().map_err(|_| unreadable(column))?;
    let waits = serde_json::from_str(&row.get::<_, String>(column + 1)?).map_err(|_| unreadable(column + 1))?;
    Ok(Standing { status, waits })
}

pub(super) fn runs(
    db: &Connection,
    filter: &RunFilter,
    limit: usize,
    executing: &str,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Vec<RunRow>> {
    let (conditions, values) = filter.conditions(3);
    let conditions = conditions.replace("@.", "").replace('$', "?");
    let run = |row: &rusqlite::Row<'_>| {
        let driven = row.get::<_, Option<String>>(5)?.is_some_and(|holder| is_alive(&holder));
        Ok(RunRow {
            number: row.get(0)?,
            id: JournalId(row.get(1)?).run().ok_or_else(|| unreadable(1))?,
            agent: row.get(2)?,
            queue: row.get(8)?,
            starter: row.get(9)?,
            forked_from: RunRow::origin(row.get(12)?, row.get(14)?),
            root: row.get::<_, Option<String>>(13)?.and_then(|root| JournalId(format!("run/{root}")).run()),
            due: row.get::<_, Option<u64>>(10)?.map(Timestamp),
            spent: serde_json::from_str(&row.get::<_, String>(11)?).map_err(|_| unreadable(11))?,
            standing: standing(row, 3)?,
            driven,
            executing: RunRow::read_executing(row.get(15)?, driven),
            entries: row.get(6)?,
            updated: Timestamp(row.get(7)?),
        })
    };
    let bounds = [filter.before.unwrap_or(u64::MAX), limit as u64].map(|number| Sql::from(bounded(number)));
    let values: Vec<_> = bounds.into_iter().chain(values.into_iter().map(Sql::from)).collect();
    let mut found = Vec::new();
    for walk in filter.walks() {
        let mut select = db.prepare_cached(&format!(
            "SELECT journal, name, agent, status, waits, iif(expires_ms > unixepoch('subsec') * 1000, holder, NULL),
                    len, updated_ms, queue, starter, due_ms, spent, parent, root, first, {executing}
             FROM runs CROSS JOIN journals ON id = journal
             WHERE {walk} AND {conditions} AND journal < ?1 ORDER BY journal DESC LIMIT ?2"
        ))?;
        for row in select.query_map(params_from_iter(&values), run)? {
            found.push(row?);
        }
    }
    found.sort_unstable_by_key(|row| std::cmp::Reverse(row.number));
    found.truncate(limit);
    Ok(found)
}

pub(super) fn tally(db: &Connection, since: Timestamp, period_ms: u64, executing: &str) -> Result<Vec<TallyRow>> {
    let read = |row: &rusqlite::Row<'_>| {
        let (since, standing, driven) = (Timestamp(row.get(0)?), standing(row, 1)?, row.get(3)?);
        let tokens = row.get::<_, f64>(6)? as u64;
        let executing_since = row.get::<_, Option<u64>>(8)?.map(Timestamp).filter(|_| driven);
        let (runs, entries, usd) = (row.get(4)?, row.get(5)?, row.get(7)?);
        Ok(TallyRow { since, standing, driven, runs, entries, tokens, usd, executing_since })
    };
    db.prepare_cached(&format!(
        "SELECT updated_ms - (updated_ms - ?1) % ?2, status, waits,
                holder IS NOT NULL AND expires_ms > unixepoch('subsec') * 1000,
                count(*), sum(len - first), total(spent ->> 'tokens'), total(spent ->> 'usd'),
                min({executing} ->> '$[0].since')
         FROM runs JOIN journals ON id = journal WHERE updated_ms >= ?1 GROUP BY 1, 2, 3, 4 ORDER BY 1"
    ))?
    .query_map([since.0, period_ms].map(bounded), read)?
    .collect()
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
