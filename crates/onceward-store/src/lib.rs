//! Where journals are kept.
//!
//! A store holds bytes that it never parses, and makes no decisions. Its one interesting operation is
//! [`append`](Store::append): several journals grow together, each only if it still has the length that the writer saw.
//! That compare-and-append is all the concurrency control there is. It fences old lease holders too, since taking a
//! lease makes the journal longer.

mod archive;
mod format;
mod index;
mod indexed;
mod postgres;
mod records;
mod sqlite;
mod watching;

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use onceward_core::run::Executing;
use onceward_core::stability::Incident;
use onceward_core::{Digest, Epoch, JournalId, RecordId, Result, RunId, Seq, Timestamp};

pub use archive::{Archive, IncidentRow, LEAF_EVERY, Leaf, Order, SealRow, Unsealed};
pub use format::Purpose;
pub use index::{Attendance, Claim, Listing, RecordFilter, RunFilter, RunListing, RunRow, TallyRow, Turn, WorkerRow};
pub use indexed::{Derived, Indexed};
pub use postgres::{Address, Postgres, Timekeeper};
pub use sqlite::{Retirement, Sqlite, lend_thread, while_blocked};
pub use watching::{Hearer, Hint, Listener, Progress, Snapshot};

/// What every database must provide.
#[async_trait]
pub trait Store: Archive {
    /// Makes all of `writes` or none, and returns only once they are synced to disk. Returns `false`, having written
    /// nothing, if a journal has grown, a [`term`](Write::term) is over or the `idempotency` key is taken.
    /// After an error they may or may not have been made.
    async fn append(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool>;

    /// The same, but it waits without limit for a database that is away. So an outage never leaves it unknown whether
    /// the writes were made.
    async fn append_patiently(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        self.append(writes, idempotency).await
    }

    /// Any sign that the store has lost commits. It is known from the opening, or once an append or a claim has come
    /// back with nothing because of it.
    fn setback(&self) -> Option<Setback> {
        None
    }

    /// Forgets that sign, once it has been acted on.
    async fn clear_setback(&self) -> Result<()> {
        Ok(())
    }

    /// The idempotency record under `key`. One is kept for at least [`IdempotencyRecord::LIFETIME`].
    async fn idempotency_record(&self, key: Digest) -> Result<Option<IdempotencyRecord>>;

    /// The end of a journal, if there is such a journal.
    async fn head(&self, journal: &JournalId) -> Result<Option<Head>>;

    /// The entries that a journal has in `range`, in order. It may stop early to bound memory, but not before the
    /// first.
    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>>;

    /// Up to `limit` journals whose names sort after `after`, in order.
    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>>;

    /// Whether a process that is still alive holds an unexpired lease on the run.
    async fn is_driven(&self, run: &RunId) -> Result<bool>;

    /// Makes a lease last for `ttl` from now, and keeps the calls that are `executing` beside it, oldest first. Returns
    /// `false` if it is no longer the run's lease.
    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration, executing: &[Executing]) -> Result<bool>;

    /// Up to `limit` runs from the index, newest first.
    async fn runs(&self, filter: RunFilter, limit: usize) -> Result<Vec<RunRow>>;

    /// Adds up the runs that have changed from `since` on, by periods of `period_ms` from then. It reads the whole index.
    async fn tally(&self, since: Timestamp, period_ms: u64) -> Result<Vec<TallyRow>>;

    /// Finds runs that are due, those that have been so for longest first, and hides them from other claims for a
    /// while. That only spares workers a race: it is the lease that makes a run theirs.
    async fn claim(&self, claim: &Claim) -> Result<Vec<RunId>>;

    /// Notes that the server or worker whose start is entry `started` of `system` is alive, and counts it so for `ttl`.
    /// Unless it is `remote`, it is this process.
    async fn attend(&self, started: Seq, worker: Option<&WorkerRow>, ttl: Duration, remote: bool) -> Result<()>;

    /// Forgets it.
    async fn dismiss(&self, started: Seq) -> Result<()>;

    /// The servers and workers that have not been dismissed, oldest first. `only_alive` may leave out the dead.
    async fn attendance(&self, only_alive: bool) -> Result<Vec<Attendance>>;

    /// The workers that are alive, oldest first.
    async fn workers(&self) -> Result<Vec<WorkerRow>> {
        Ok(self.attendance(true).await?.into_iter().filter(|it| it.is_alive).filter_map(|it| it.worker).collect())
    }

    /// The batches of a run's stream that go beyond `cursor`, in order. It may stop early, but not before the first.
    async fn chunks(&self, run: &RunId, cursor: u64) -> Result<Vec<Chunks>>;

    /// The last batch of a run's stream.
    async fn last_chunks(&self, run: &RunId) -> Result<Option<Chunks>>;

    /// Up to `limit` notices with numbers above `after`, and the highest number so far. One that is committed later
    /// never has a lower number. Each is kept for at least [`NOTICE_LIFETIME`].
    async fn notices(&self, after: u64, limit: usize) -> Result<(Vec<(u64, String)>, u64)>;

    /// How far `journals` have come, and the lifecycle events if `with_events` is set, all as of one instant.
    async fn snapshot_of(&self, journals: Vec<JournalId>, with_events: bool) -> Result<Snapshot>;

    /// Passes the hints of a commit that has been made on to other processes, if they need telling. It does not wait.
    fn announce(&self, _: &[Hint]) {}

    /// Has `hear` told when another process may have changed something.
    fn listen(&self, _hear: Hearer) -> Listener {
        Box::pin(std::future::pending())
    }

    /// A note that processes keep for each other.
    async fn mark(&self, name: &str) -> Result<Option<String>>;

    /// Replaces a mark, if it is still as it `was`. No two calls may give the same new text.
    async fn set_mark(&self, name: &str, was: Option<&str>, text: &str) -> Result<bool>;

    /// Up to `limit` records from the index, each with its place in the order in which they were made.
    async fn records(&self, filter: RecordFilter, limit: usize) -> Result<Vec<(u64, RecordId)>>;

    /// How many records there are.
    async fn count_records(&self, filter: RecordFilter) -> Result<u64>;
}

/// A sign that a store has gone back in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// A SQLite file was in use, and its write-ahead log is gone.
    LogLost,
    /// A PostgreSQL schema has been restored from a dump.
    Restored,
    /// A commit that was acknowledged is gone. It was made no later than this.
    CommitLost(Timestamp),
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
    /// For a new fork, the journal that it is forked from.
    pub parent: Option<JournalId>,
    /// The length that the ledger's own journal had when this was decided, and must still have. Such a write is also
    /// refused if it forks a journal that is erased, or erases one with a fork that is not. A copy has no term.
    pub term: Option<Seq>,
    /// Whether `secret` replaces the journal's, and all is removed that the store holds of the journal but its
    /// envelopes and its last payload.
    pub erases: bool,
    /// The envelope and payload of each entry.
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
    /// The time of the last of them.
    pub time: Timestamp,
    /// The position of a bookmark among them.
    pub bookmark: Option<Seq>,
    /// What the index is to hold about the journal, if that has changed.
    pub listing: Option<Listing>,
    /// A lease that is taken on the run.
    pub lease: Option<Lease>,
    /// More of the run's stream. A write may have these and no entries.
    pub chunks: Vec<Chunks>,
    /// The entries that the stability record is made from, by their positions and times.
    pub incidents: Vec<(Seq, Timestamp, Incident)>,
    /// Lifecycle events.
    pub notices: Vec<String>,
}

impl Write {
    /// A write of nothing but `entries`, with no term.
    pub fn new(
        journal: JournalId,
        at: Seq,
        secret: [u8; 32],
        entries: Vec<(Vec<u8>, Vec<u8>)>,
        time: Timestamp,
    ) -> Self {
        let (parent, term, erases, bookmark, listing, lease, chunks, incidents, notices) = Default::default();
        Self {
            journal,
            at,
            secret,
            parent,
            term,
            erases,
            entries,
            time,
            bookmark,
            listing,
            lease,
            chunks,
            incidents,
            notices,
        }
    }
}

/// How long lifecycle events are kept.
pub const NOTICE_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

/// A batch of a run's stream. Storing one again does nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// The cursor after its last chunk.
    pub end: u64,
    /// The batch.
    pub data: Vec<u8>,
}

/// A hold on a run.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    /// Its number.
    pub epoch: Epoch,
    /// How long it lasts.
    pub ttl: Duration,
    /// Whether another process holds it, so that it does not end with this one.
    pub remote: bool,
}

/// The reply to a request that had an idempotency key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdempotencyRecord {
    /// The keyed hash of the caller and the key.
    pub key: Digest,
    /// The keyed hash of the request and the reply.
    pub seal: Digest,
    /// The reply. It is empty once its journal has been erased.
    pub reply: String,
    /// The journal whose payloads the reply may quote.
    pub about: JournalId,
}

impl IdempotencyRecord {
    /// Thirty days, and one more for clocks that differ.
    pub const LIFETIME: Duration = Duration::from_secs(31 * 86_400);
}

/// The end of a journal. Readers check it against the signed entries.
#[derive(Clone)]
pub struct Head {
    /// For a fork, the journal that it was forked from, and the first entry that it stores itself.
    pub parent: Option<(JournalId, Seq)>,
    /// How many entries it has.
    pub len: Seq,
    /// Its latest bookmark.
    pub bookmark: Option<Seq>,
    /// Its secret.
    pub secret: [u8; 32],
    /// Whether it has been erased.
    pub erased: bool,
    /// The length of the ledger's own journal.
    pub term: Seq,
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

/// A read stops once it holds this much.
const PAGE_BYTES: usize = 8 << 20;

/// How far in the future a time that was once the present must be, to show that the clock has stepped back.
const CLOCK_SLACK_MS: i64 = 1_000;

/// The databases' integers are signed.
fn bounded(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
