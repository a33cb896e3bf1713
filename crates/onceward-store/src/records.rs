//! The queries for records, in the SQL that both databases read alike.

use onceward_core::record::RecordStatus;

use crate::{RecordFilter, Turn};

/// The value of a parameter.
pub(crate) enum Value {
    Number(i64),
    Text(String),
}

/// A query in which `@` is the table, and `$1` the first of the values.
pub(crate) struct Query {
    pub(crate) sql: String,
    pub(crate) values: Vec<Value>,
}

impl Query {
    /// The number and name of each record.
    pub(crate) fn list(filter: &RecordFilter, limit: usize) -> Self {
        let order = match (filter.overdue, is_oldest_first(filter)) {
            (true, _) => "due_ms",
            (_, true) => "journal",
            (_, false) => "journal DESC",
        };
        let Self { sql, values } = Self::select("journal, name", filter);
        Self { sql: format!("{sql} ORDER BY {order} LIMIT {limit}"), values }
    }

    pub(crate) fn count(filter: &RecordFilter) -> Self {
        Self::select("count(*)", filter)
    }

    fn select(columns: &str, filter: &RecordFilter) -> Self {
        const LIVE: &str = "(expires_ms IS NULL OR expires_ms > $1)";
        let mut sql = format!("SELECT {columns} FROM @ WHERE $1 = $1");
        let mut values = vec![Value::Number(crate::bounded(filter.now.0))];
        let mut add = |condition: &str, value: Option<Value>| {
            values.extend(value);
            sql += &format!(" AND {}", condition.replace('?', &format!("${}", values.len())));
        };
        let text = |text: &str| Some(Value::Text(text.to_owned()));
        let due = format!("(principal_due = ? OR performer_due = ?) AND {LIVE}");
        match &filter.turn {
            Some(Turn::Of(name)) => add(&due, text(name)),
            Some(Turn::NotOf(name)) => add(&format!("({due}) IS NOT TRUE"), text(name)),
            None => {}
        }
        match filter.status {
            Some(RecordStatus::Expired) => add("(status = 'EXPIRED' OR expires_ms <= $1)", None),
            Some(status) => add(&format!("status = ? AND {LIVE}"), text(&status.to_string())),
            None => {}
        }
        filter.party.iter().for_each(|party| add("(principal = ? OR performer = ?)", text(party)));
        filter.parent.iter().for_each(|parent| add("parent = ?", text(&parent.0)));
        filter.except.iter().for_each(|record| add("name != ?", text(&record.0)));
        if filter.stalled {
            add(&format!("stalls_ms <= $1 AND {LIVE}"), None);
        }
        if filter.overdue {
            add("due_ms <= $1", None);
        }
        let beyond = if is_oldest_first(filter) { "journal > ?" } else { "journal < ?" };
        filter.after.iter().for_each(|after| add(beyond, Some(Value::Number(crate::bounded(*after)))));
        Self { sql, values }
    }
}

fn is_oldest_first(filter: &RecordFilter) -> bool {
    matches!(filter.turn, Some(Turn::Of(_)))
}
