//! What lists are answered from. It follows from the journals, and is not signed.

use onceward_core::record::{self, RecordStatus};
use onceward_core::run::{Assignment, Executing, Origin, Phase, Run, Standing, Status};
use onceward_core::{Cost, JournalId, RecordId, RunId, Seq, Timestamp, WaitKind};
use serde::{Deserialize, Serialize};

/// What the index holds about one journal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listing {
    /// It is a run's.
    Run(RunListing),
    /// It is a record's.
    Record(record::Standing),
}

/// What the index holds about a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of the fold")]
pub struct RunListing {
    pub agent: String,
    pub queue: String,
    pub starter: String,
    pub standing: Standing,
    pub leased: bool,
    pub due: Option<Timestamp>,
    /// The run at the top of its tree, unless that is itself.
    pub root: Option<RunId>,
    pub spent: Cost,
}

impl From<&Run> for RunListing {
    fn from(run: &Run) -> Self {
        Self {
            agent: run.agent.clone(),
            queue: run.queue().to_owned(),
            starter: run.starter.clone(),
            standing: run.standing(),
            leased: run.phase == Phase::Leased,
            due: run.due(),
            root: run.ancestors.first().cloned(),
            spent: run.spent,
        }
    }
}

/// Which due runs a worker wants.
#[derive(Clone, Debug)]
pub struct Claim {
    /// Those of these agents and queues.
    pub takes: Vec<Assignment>,
    /// Those that this caller started.
    pub starter: Option<String>,
    /// Those that descend from this run.
    pub root: Option<RunId>,
    /// How many at most.
    pub limit: usize,
    /// The time.
    pub now: Timestamp,
    /// When they are due again, unless something is written about them first.
    pub until: Timestamp,
}

/// A worker that is at work. This is also the form in which it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerRow {
    /// The entry of its start, in the journal `system`.
    pub started: Seq,
    /// The time of that.
    pub since: Timestamp,
    /// What it calls itself.
    pub name: String,
    /// The runs that it takes.
    pub takes: Vec<Assignment>,
    /// The only caller whose runs it may take, unless it may take anybody's.
    pub starter: Option<String>,
}

/// What is known of whether a server or a worker is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attendance {
    /// The entry of its start, in the journal `system`.
    pub started: Seq,
    /// What it is, if it is a worker.
    pub worker: Option<WorkerRow>,
    /// When it last said that it was there.
    pub seen: Timestamp,
    /// Whether that still counts.
    pub is_alive: bool,
}

/// Which runs to list.
#[derive(Clone, Debug, Default)]
pub struct RunFilter {
    /// Those with one of these statuses, if any are given.
    pub statuses: Vec<Status>,
    /// Those that this caller started.
    pub starter: Option<String>,
    /// Those that descend from this run.
    pub root: Option<RunId>,
    /// Only those that have had a discrepancy.
    pub discrepancies: bool,
    /// Only this one.
    pub id: Option<RunId>,
    /// Those that were forked from this one.
    pub forks_of: Option<RunId>,
    /// Those whose id or agent has this in it, in any ASCII letter case.
    pub search: Option<String>,
    /// Those with one of these waits, if any are given.
    pub waits: Vec<WaitKind>,
    /// Those with a lower number.
    pub before: Option<u64>,
}

impl RunFilter {
    /// The condition of each walk of the index. Given all statuses at once, a database may sort every run that matches.
    pub(crate) fn walks(&self) -> Vec<String> {
        let walks: Vec<_> = self.statuses.iter().map(|status| format!("status = '{status}'")).collect();
        if walks.is_empty() { vec!["TRUE".to_owned()] } else { walks }
    }

    /// The conditions that both databases write alike, and their text parameters, which are numbered from `first`. `@.`
    /// stands for the schema, and `$` marks a parameter.
    pub(crate) fn conditions(&self, first: usize) -> (String, Vec<String>) {
        let journal = |run: &Option<RunId>| run.as_ref().map(|run| run.journal().0);
        let escaped = |text: &String| text.replace('!', "!!").replace('%', "!%").replace('_', "!_");
        let searched = "(lower(agent) LIKE $ ESCAPE '!'
            OR (SELECT lower(substr(name, 5)) FROM @.journals WHERE id = journal) LIKE $ ESCAPE '!')";
        let given = [
            ("starter = $", self.starter.clone()),
            ("root = $", self.root.as_ref().map(RunId::to_string)),
            ("journal = (SELECT id FROM @.journals WHERE name = $)", journal(&self.id)),
            ("journal IN (SELECT id FROM @.journals WHERE parent = $)", journal(&self.forks_of)),
            (searched, self.search.as_ref().map(|text| format!("%{}%", escaped(text).to_ascii_lowercase()))),
        ];
        let (mut sql, mut values) = ("TRUE".to_owned(), Vec::new());
        for (condition, value) in given.into_iter().filter_map(|(condition, value)| Some((condition, value?))) {
            sql += &format!(" AND {}", condition.replace('$', &format!("${}", first + values.len())));
            // PostgreSQL's text cannot hold a NUL, and no name has either of these.
            values.push(value.replace('\0', "\u{1}"));
        }
        if self.discrepancies {
            sql += " AND journal IN (SELECT journal FROM @.incidents WHERE kind = 'discrepancy')";
        }
        if !self.waits.is_empty() {
            let any: Vec<_> = self.waits.iter().map(|kind| format!("waits LIKE '%\"{kind}\"%'")).collect();
            sql += &format!(" AND ({})", any.join(" OR "));
        }
        (sql, values)
    }
}

/// Runs that stand alike, and that last changed in the same period.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the rest are sums over those runs")]
pub struct TallyRow {
    /// When the period began.
    pub since: Timestamp,
    pub standing: Standing,
    /// See [`RunRow::driven`]. A holder that has died counts until its lease runs out.
    pub driven: bool,
    pub runs: u64,
    pub entries: u64,
    pub tokens: u64,
    pub usd: f64,
    /// When the oldest call began, of those that were named in renewing their leases.
    pub executing_since: Option<Timestamp>,
}

/// A run in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunRow {
    /// Its place in the order in which runs were started.
    pub number: u64,
    /// Its id.
    pub id: RunId,
    /// Its agent.
    pub agent: String,
    /// Its queue.
    pub queue: String,
    /// Who started it.
    pub starter: String,
    /// The entry that it was forked at.
    pub forked_from: Option<Origin>,
    /// The run at the top of its tree, unless that is itself.
    pub root: Option<RunId>,
    /// Its status and waits, going by its journal.
    pub standing: Standing,
    /// See [`Store::is_driven`](crate::Store::is_driven).
    pub driven: bool,
    /// The calls that were named in renewing its lease, if it is driven.
    pub executing: Vec<Executing>,
    /// When a worker is to look at it.
    pub due: Option<Timestamp>,
    /// What its own calls have cost.
    pub spent: Cost,
    /// The length of its journal.
    pub entries: u64,
    /// The time of its last entry.
    pub updated: Timestamp,
}

impl RunRow {
    /// What the column `executing` holds for these calls.
    pub(crate) fn write_executing(calls: &[Executing]) -> Option<String> {
        (!calls.is_empty()).then(|| serde_json::json!(calls).to_string())
    }

    /// The reverse. A lease that has lapsed leaves its calls behind until the run is next taken.
    pub(crate) fn read_executing(cell: Option<String>, driven: bool) -> Vec<Executing> {
        cell.filter(|_| driven).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    /// Where a fork begins, from its parent's journal and the first entry that it stores itself.
    pub(crate) fn origin(parent: Option<String>, first: u64) -> Option<Origin> {
        Some(Origin { run: JournalId(parent?).run()?, seq: Seq(first.checked_sub(1)?) })
    }
}

/// Which records to list or count. One whose deadline has passed is expired, whether or not its journal says so yet.
#[derive(Clone, Debug, Default)]
pub struct RecordFilter {
    /// The time.
    pub now: Timestamp,
    /// Those of which this caller is the principal or the performer.
    pub party: Option<String>,
    /// Those that wait for somebody, or that do not.
    pub turn: Option<Turn>,
    /// Those with this status.
    pub status: Option<RecordStatus>,
    /// Only those that have stalled.
    pub stalled: bool,
    /// Only those that have expired or stalled, and whose journals do not say so yet.
    pub overdue: bool,
    /// Those delegated from this one.
    pub parent: Option<RecordId>,
    /// Not this one.
    pub except: Option<RecordId>,
    /// Those that come after the one with this number.
    pub after: Option<u64>,
}

/// Whose move it is.
#[derive(Clone, Debug)]
pub enum Turn {
    /// This caller's. These are listed oldest first, and all others newest first.
    Of(String),
    /// Anybody else's, or nobody's.
    NotOf(String),
}
