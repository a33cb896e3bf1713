//! The SQL for the indexes of runs and records.

use onceward_core::record::RecordStatus;
use onceward_core::run::Standing;
use onceward_core::{JournalId, RecordId, Timestamp};
use rusqlite::types::Value as Sql;
use rusqlite::{Connection, Error, Result, params, params_from_iter};

use super::queries::bounded;
use crate::{Listing, RecordFilter, RunFilter, RunRow, Turn};

pub(super) fn update(db: &Connection, id: i64, journal: &JournalId, listing: &Listing) -> Result<()> {
    match listing {
        Listing::Run { agent, starter, standing: Standing { status, waits }, leased } => db
            .prepare_cached(
                "INSERT INTO runs (journal, agent, starter, status, waits) VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT DO UPDATE SET status = ?4, waits = ?5, holder = iif(?6, holder, NULL)",
            )?
            .execute(params![id, agent, starter, status.to_string(), serde_json::json!(waits).to_string(), leased]),
        Listing::Record(it) => {
            db.prepare_cached("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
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
            ])
        }
    }
    .map(drop)
}

pub(super) fn runs(
    db: &Connection,
    RunFilter { statuses, starter, before }: &RunFilter,
    limit: usize,
    is_alive: impl Fn(&str) -> bool,
) -> Result<Vec<RunRow>> {
    let whose = if starter.is_some() { "starter = ?4" } else { "?4 IS NULL" };
    let select = |filter: &str| {
        db.prepare_cached(&format!(
            "SELECT journal, name, agent, status, waits, iif(expires_ms > unixepoch('subsec') * 1000, holder, NULL),
                    len, updated_ms
             FROM runs JOIN journals ON id = journal
             WHERE {filter} AND {whose} AND journal < ?2 ORDER BY journal DESC LIMIT ?3"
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
            standing: Standing { status, waits },
            driven: row.get::<_, Option<String>>(5)?.is_some_and(|holder| is_alive(&holder)),
            entries: row.get(6)?,
            updated: Timestamp(row.get(7)?),
        })
    };
    let before = bounded(before.unwrap_or(u64::MAX));
    if statuses.is_empty() {
        return select("?1")?.query_map(params![true, before, limit, starter], run)?.collect();
    }
    // One walk of the index for each status: given them all at once, SQLite would sort every run that matches.
    let mut found = Vec::new();
    for status in statuses {
        for row in select("status = ?1")?.query_map(params![status.to_string(), before, limit, starter], run)? {
            found.push(row?);
        }
    }
    found.sort_unstable_by_key(|row| std::cmp::Reverse(row.number));
    found.truncate(limit);
    Ok(found)
}

/// The filter as SQL, and the values of its parameters.
fn conditions(filter: &RecordFilter) -> (String, Vec<Sql>) {
    const LIVE: &str = "(expires_ms IS NULL OR expires_ms > ?1)";
    let (mut sql, mut values) = ("?1 = ?1".to_owned(), vec![Sql::from(bounded(filter.now.0))]);
    let mut add = |condition: &str, value: Option<Sql>| {
        values.extend(value);
        sql += &format!(" AND {}", condition.replace('$', &format!("?{}", values.len())));
    };
    let text = |text: &str| Some(Sql::from(text.to_owned()));
    match &filter.turn {
        Some(Turn::Of(name)) => add(&format!("(principal_due = $ OR performer_due = $) AND {LIVE}"), text(name)),
        Some(Turn::NotOf(name)) => {
            add(&format!("NOT ((principal_due IS $ OR performer_due IS $) AND {LIVE})"), text(name))
        }
        None => {}
    }
    match filter.status {
        Some(RecordStatus::Expired) => add("(status = 'EXPIRED' OR expires_ms <= ?1)", None),
        Some(status) => add(&format!("status = $ AND {LIVE}"), text(&status.to_string())),
        None => {}
    }
    filter.party.iter().for_each(|party| add("(principal = $ OR performer = $)", text(party)));
    filter.parent.iter().for_each(|parent| add("parent = $", text(&parent.0)));
    filter.except.iter().for_each(|record| add("name != $", text(&record.0)));
    if filter.stalled {
        add(&format!("stalls_ms <= ?1 AND {LIVE}"), None);
    }
    if filter.overdue {
        add("expires_ms <= ?1", None);
    }
    let beyond = if is_oldest_first(filter) { "journal > $" } else { "journal < $" };
    filter.after.iter().for_each(|after| add(beyond, Some(bounded(*after).into())));
    (sql, values)
}

fn is_oldest_first(filter: &RecordFilter) -> bool {
    matches!(filter.turn, Some(Turn::Of(_)))
}

pub(super) fn records(db: &Connection, filter: &RecordFilter, limit: usize) -> Result<Vec<(u64, RecordId)>> {
    let (sql, values) = conditions(filter);
    let order = match (filter.overdue, is_oldest_first(filter)) {
        (true, _) => "expires_ms",
        (_, true) => "journal",
        (_, false) => "journal DESC",
    };
    db.prepare_cached(&format!("SELECT journal, name FROM records WHERE {sql} ORDER BY {order} LIMIT {limit}"))?
        .query_map(params_from_iter(values), |row| Ok((row.get(0)?, RecordId(row.get(1)?))))?
        .collect()
}

pub(super) fn count_records(db: &Connection, filter: &RecordFilter) -> Result<u64> {
    let (sql, values) = conditions(filter);
    db.prepare_cached(&format!("SELECT count(*) FROM records WHERE {sql}"))?
        .query_row(params_from_iter(values), |row| row.get(0))
}
