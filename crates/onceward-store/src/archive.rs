//! What a store provides about the ledger as a whole: its tree, and the means to export, copy and erase.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::stability::Incident;
use onceward_core::{JournalId, Result, Seq, Timestamp};

use crate::{IdempotencyRecord, Indexed, Store};

/// An entry becomes a leaf if it is the last of its journal, or if this divides the position after it. So the way
/// from any entry to a leaf is short.
pub const LEAF_EVERY: u64 = 256;

/// The part of a [`Store`] that no run waits for.
#[async_trait]
pub trait Archive: Send + Sync {
    /// The latest seal.
    async fn seal(&self) -> Result<Option<SealRow>>;

    /// Up to `limit` entries that are to become leaves, in order, from the journals with numbers above `after`.
    async fn unsealed(&self, after: u64, limit: usize) -> Result<Vec<Unsealed>>;

    /// Adds consecutive leaves and replaces the seal's note, with one sync. Returns `false`, having done nothing,
    /// unless the first of them is the tree's next.
    async fn extend(&self, leaves: Vec<Leaf>, note: String) -> Result<bool>;

    /// Those of these leaves that it has, in order.
    async fn leaves(&self, numbers: Vec<u64>) -> Result<Vec<Leaf>>;

    /// The entries in `range` that are leaves, in order, each with its leaf's number.
    async fn leaves_of(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<(Seq, u64)>>;

    /// Up to `limit` journals, each with its number, which is higher the later it was made.
    async fn journals_by_age(&self, order: Order, limit: usize) -> Result<Vec<(u64, JournalId)>>;

    /// The forks of a journal that have not been erased.
    async fn forks(&self, journal: &JournalId) -> Result<Vec<JournalId>>;

    /// Up to `limit` incidents with numbers above `after`, from the time `since` on, in order.
    async fn incidents(&self, since: Timestamp, after: u64, limit: usize) -> Result<Vec<IncidentRow>>;

    /// What the indexes hold under up to `limit` journals' numbers above `after`, in order.
    async fn indexed(&self, after: i64, limit: usize) -> Result<Vec<Indexed>>;

    /// How many entries there are.
    async fn count_entries(&self) -> Result<u64>;

    /// Up to `limit` idempotency records that come after `after`, in the order of their keys.
    async fn idempotency_records(
        &self,
        after: Option<&IdempotencyRecord>,
        limit: usize,
    ) -> Result<Vec<IdempotencyRecord>>;

    /// Leaves nothing that has been erased in the database's files, as far as the database allows.
    async fn scrub(&self) -> Result<()>;

    /// The store as it is now, to be read while others go on writing.
    async fn snapshot(&self) -> Result<Arc<dyn Store>>;
}

/// A seal, as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SealRow {
    /// How many leaves there are.
    pub size: u64,
    /// The signed note.
    pub note: String,
}

/// An entry that is to become a leaf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsealed {
    /// The number of its journal.
    pub number: u64,
    /// Its journal.
    pub journal: JournalId,
    /// Its position.
    pub seq: Seq,
    /// Its envelope.
    pub envelope: Vec<u8>,
}

/// A leaf of the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// Its place, from 0.
    pub number: u64,
    /// The journal of its entry.
    pub journal: JournalId,
    /// The entry.
    pub seq: Seq,
    /// Its hash, and those of the subtrees that it completes.
    pub hashes: Vec<u8>,
}

/// An entry that the stability record is made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IncidentRow {
    /// Its number, which is higher than those of the earlier ones in its journal.
    pub number: u64,
    /// Its journal.
    pub journal: JournalId,
    /// Its position, its time and its sort.
    pub incident: (Seq, Timestamp, Incident),
}

/// Which way to list journals, and from where.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// Oldest first, from above this number.
    After(u64),
    /// Newest first, from below this number.
    Before(u64),
}

impl Order {
    /// The SQL that follows `WHERE id`, and the value of its one parameter.
    pub(crate) fn sql(self) -> (&'static str, i64) {
        match self {
            Self::After(number) => ("> $1 ORDER BY id", crate::bounded(number)),
            Self::Before(number) => ("< $1 ORDER BY id DESC", crate::bounded(number)),
        }
    }
}
