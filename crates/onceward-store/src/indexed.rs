//! Reading back all that the unsigned indexes hold about a journal, in order to check it against the journal.
//!
//! One statement reads a journal's length together with its rows in the indexes. They are written in one commit, so the
//! rows must be those of the first so many entries, whatever others write meanwhile. Every cell is read as text, so
//! that one which has been given a value that makes no sense is reported like any other.

use onceward_core::stability::Incident;
use onceward_core::{JournalId, Json, Millis, Seq, Timestamp};
use serde_json::json;

use crate::{Listing, RunListing, bounded};

/// How far ahead a claim may have put a run's due time. That is seconds, and the rest is for clocks that differ.
const CLAIM_ALLOWANCE: Millis = Millis(3_600_000);
/// The longest lease, and as much again for clocks.
const LEASE_ALLOWANCE: Millis = Millis(86_400_000 + CLAIM_ALLOWANCE.0);

/// The cells that are read, each with what a person would call it. `?` stands for the end of a run's lease.
const COLUMNS: [(&str, &str); 22] = [
    ("time of last change", "journals.updated_ms"),
    ("status", "runs.status"),
    ("waits", "runs.waits"),
    ("agent", "runs.agent"),
    ("queue", "runs.queue"),
    ("starter", "runs.starter"),
    ("root", "runs.root"),
    ("spending", "runs.spent"),
    ("due time", "runs.due_ms"),
    ("end of lease", "?"),
    ("record's status", "records.status"),
    ("record's id", "records.name"),
    ("principal", "records.principal"),
    ("performer", "records.performer"),
    ("principal's turn", "records.principal_due"),
    ("performer's turn", "records.performer_due"),
    ("parent record", "records.parent"),
    ("expiry", "records.expires_ms"),
    ("time of stalling", "records.stalls_ms"),
    ("record's due time", "records.due_ms"),
    (
        "incidents",
        "(SELECT string_agg(seq || ' ' || time_ms || ' ' || kind, ', ' ORDER BY id)
                    FROM @.incidents WHERE journal = page.id)",
    ),
    ("erasure", "CASE WHEN journals.erased THEN 'yes' END"),
];

type Cells = [Option<String>; COLUMNS.len()];

/// What a journal's signed entries say that the indexes must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Derived {
    /// Its listing, if it is a run's or a record's and has not been erased.
    pub listing: Option<Listing>,
    /// Its incidents, in order.
    pub incidents: Vec<(Seq, Timestamp, Incident)>,
    /// The time of its last entry, if it has a listing.
    pub updated: Timestamp,
    /// Whether it has been erased.
    pub erased: bool,
}

/// What the indexes hold under one journal's number.
#[derive(Clone, Debug)]
pub struct Indexed {
    /// The number.
    pub number: i64,
    /// The journal and its length, unless there are rows for a journal that does not exist.
    pub journal: Option<(JournalId, Seq)>,
    cells: Cells,
}

fn time(time: Timestamp) -> String {
    bounded(time.0).to_string()
}

impl Derived {
    /// In the order of `COLUMNS`.
    fn cells(&self, journal: &JournalId) -> Cells {
        let mut cells = Cells::default();
        let (updated, rest) = cells.split_at_mut(1);
        let (run, rest) = rest.split_at_mut(9);
        let (record, rest) = rest.split_at_mut(10);
        updated[0] = self.listing.as_ref().map(|_| time(self.updated));
        match self.listing.clone() {
            Some(Listing::Run(RunListing { agent, queue, starter, standing, leased: _, due, root, spent })) => run
                .clone_from_slice(&[
                    Some(standing.status.to_string()),
                    Some(json!(standing.waits).to_string()),
                    Some(agent),
                    Some(queue),
                    Some(starter),
                    root.map(|root| root.to_string()),
                    Some(json!(spent).to_string()),
                    due.map(time),
                    None,
                ]),
            Some(Listing::Record(it)) => record.clone_from_slice(&[
                Some(it.status.to_string()),
                Some(journal.parts().1.to_owned()),
                Some(it.principal.clone()),
                Some(it.performer.clone()),
                it.turns.0.then_some(it.principal),
                it.turns.1.then_some(it.performer),
                it.parent.map(|parent| parent.0),
                it.expires.map(time),
                it.stalls.map(time),
                it.due.map(time),
            ]),
            None => {}
        }
        let incidents: Vec<_> = self.incidents.iter().map(|(seq, at, kind)| format!("{seq} {} {kind}", at.0)).collect();
        rest.clone_from_slice(&[
            (!incidents.is_empty()).then(|| incidents.join(", ")),
            self.erased.then(|| "yes".into()),
        ]);
        cells
    }
}

impl Indexed {
    /// The rows of a store that keeps just what it is given, such as a simulated one.
    pub fn of(number: i64, journal: JournalId, len: Seq, written: &Derived) -> Self {
        Self { number, cells: written.cells(&journal), journal: Some((journal, len)) }
    }

    /// The query for up to `$2` numbers above `$1`. `@.` stands for the schema, and `lease` gives the end of a run's
    /// lease.
    pub(crate) fn query(lease: &str) -> String {
        let numbers = [("id", "journals"), ("journal", "runs"), ("journal", "records"), ("journal", "incidents")];
        let numbers = numbers.map(|(id, table)| {
            format!(
                "SELECT * FROM (SELECT DISTINCT {id} AS id FROM @.{table} WHERE {id} > $1 ORDER BY 1 LIMIT $2) AS own"
            )
        });
        let cells = COLUMNS.map(|(_, cell)| format!("CAST({} AS text)", cell.replace('?', lease)));
        format!(
            "SELECT page.id, journals.name, journals.len, {} FROM ({} ORDER BY 1 LIMIT $2) AS page
             LEFT JOIN @.journals ON journals.id = page.id
             LEFT JOIN @.runs ON runs.journal = page.id
             LEFT JOIN @.records ON records.journal = page.id
             ORDER BY page.id",
            cells.join(", "),
            numbers.join(" UNION ")
        )
    }

    /// A row of that query, given its first three columns, and the way to read any other.
    pub(crate) fn read(
        number: i64,
        name: Option<String>,
        len: Option<u64>,
        cell: impl Fn(usize) -> Option<String>,
    ) -> Self {
        let journal = name.map(JournalId).zip(len.map(Seq));
        Self { number, journal, cells: std::array::from_fn(|at| cell(3 + at)) }
    }

    /// Whether the store takes the journal for erased.
    pub fn is_erased(&self) -> bool {
        self.cells.last().is_some_and(Option::is_some)
    }

    /// The first thing that the indexes have wrong, in words. `now` is no earlier than when they were read.
    pub fn disagreement(&self, signed: &Derived, now: Timestamp) -> Option<String> {
        let Some((journal, _)) = &self.journal else {
            return Some(format!("it has a row for journal number {}, which does not exist", self.number));
        };
        let is_leased = matches!(signed.listing, Some(Listing::Run(RunListing { leased: true, .. })));
        let latest = now.max(signed.updated) + if is_leased { LEASE_ALLOWANCE } else { CLAIM_ALLOWANCE };
        let as_time = |cell: &Option<String>| cell.as_ref()?.parse().ok().map(Timestamp);
        let as_json = |cell: &Option<String>| serde_json::from_str::<Json>(cell.as_ref()?).ok();
        let fits = |name: &str, stored: &Option<String>, right: &Option<String>| match name {
            _ if stored == right => true,
            "time of last change" => right.is_none(),
            // The databases space JSON in their own ways.
            "waits" | "spending" => as_json(stored).is_some() && as_json(stored) == as_json(right),
            // Leases and claims put a run off for a while, and the journal has no word of them. A clock that steps back
            // brings it forward, which does no harm, as a worker then goes by the journal.
            "due time" => as_time(stored).zip(as_time(right)).is_some_and(|(stored, due)| stored <= latest.max(due)),
            "end of lease" => is_leased && as_time(stored).is_some_and(|end| end <= latest),
            _ => false,
        };
        let show = |cell: &Option<String>| cell.as_ref().map_or("nothing".to_owned(), |text| format!("`{text:.200}`"));
        let cells = COLUMNS.iter().zip(&self.cells).zip(signed.cells(journal));
        cells.into_iter().find(|(((name, _), stored), right)| !fits(name, stored, right)).map(
            |(((name, _), stored), right)| {
                format!(
                    "for the {name} of {journal} it has {}, where the signed entries give {}",
                    show(stored),
                    show(&right)
                )
            },
        )
    }
}
