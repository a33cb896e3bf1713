//! Where journals are kept.
//!
//! A store holds bytes that it never parses, and makes no decisions. Its one interesting operation is
//! [`append`](Store::append): several journals grow together, each only if it still has the length that the writer saw.
//! That compare-and-append is all the concurrency control there is. It fences old lease holders too, since taking a
//! lease makes the journal longer.

mod sqlite;

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::{Standing, Status};
use onceward_core::{Epoch, JournalId, Result, RunId, Seq, Timestamp};

pub use sqlite::Sqlite;

/// What every database must provide.
#[async_trait]
pub trait Store: Send + Sync {
    /// Makes all of `writes` or none, and returns only once they are synced to disk. Returns `false`, having written
    /// nothing, if a journal has grown. After an error the writes may or may not have been made.
    async fn append(&self, writes: Vec<Write>) -> Result<bool>;

    /// The end of a journal, if there is such a journal.
    async fn head(&self, journal: &JournalId) -> Result<Option<Head>>;

    /// The entries that a journal has in `range`, in order. It may stop early to bound memory, but not before the
    /// first.
    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>>;

    /// Up to `limit` journals whose names sort after `after`, in order.
    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>>;

    /// Whether a process that is still alive holds an unexpired lease on the run.
    async fn is_driven(&self, run: &RunId) -> Result<bool>;

    /// Makes a lease last for `ttl` from now. Returns `false` if it is no longer the run's lease.
    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration) -> Result<bool>;

    /// Up to `limit` runs from the index, newest first: those before `before`, with one of `statuses` if any are given.
    async fn runs(&self, statuses: &[Status], before: Option<u64>, limit: usize) -> Result<Vec<RunRow>>;
}

/// New entries for one journal.
#[derive(Clone)]
pub struct Write {
    /// The journal.
    pub journal: JournalId,
    /// The position of the first new entry, which must be the journal's length unless it is a new fork.
    pub at: Seq,
    /// The journal's secret, stored when the journal is created.
    pub secret: [u8; 32],
    /// For a new fork, the journal that stores the entry before `at`.
    pub parent: Option<JournalId>,
    /// The envelope and payload of each entry.
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
    /// The time of the last of them.
    pub time: Timestamp,
    /// The position of a bookmark among them.
    pub bookmark: Option<Seq>,
    /// The run's agent and standing, and whether it has a lease, if the journal is a run's and they have changed.
    pub run: Option<(String, Standing, bool)>,
    /// A lease that this process takes on the run, and how long it lasts.
    pub lease: Option<(Epoch, Duration)>,
}

/// The end of a journal. Readers check it against the signed entries.
#[derive(Clone)]
pub struct Head {
    /// For a fork, the journal that stores its earlier entries, and the first entry that it stores itself.
    pub parent: Option<(JournalId, Seq)>,
    /// How many entries it has.
    pub len: Seq,
    /// Its latest bookmark.
    pub bookmark: Option<Seq>,
    /// Its secret.
    pub secret: [u8; 32],
}

/// One stored entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its position.
    pub seq: Seq,
    /// Its signed part.
    pub envelope: Vec<u8>,
    /// Its erasable part.
    pub payload: Option<Vec<u8>>,
}

/// What the index holds about a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunRow {
    /// Its place in the order in which runs were started.
    pub number: u64,
    /// Its id.
    pub id: RunId,
    /// Its agent.
    pub agent: String,
    /// Its status and waits, going by its journal.
    pub standing: Standing,
    /// See [`Store::is_driven`].
    pub driven: bool,
    /// The length of its journal.
    pub entries: u64,
    /// The time of its last entry.
    pub updated: Timestamp,
}
