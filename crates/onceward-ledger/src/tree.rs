//! The ledger's Merkle tree (RFC 9162).
//!
//! A leaf is an envelope, and through its chain it covers all the earlier entries of its journal. Each leaf is stored
//! with the hashes of the perfect subtrees that it completes, which are all that any proof is made of.

use std::cell::RefCell;

use onceward_core::Digest;
use tlog_tiles::tlog::{self, Hash, HashReader};

/// No tree has more leaves, so that a size is exact in JSON and the arithmetic on it cannot overflow.
pub const MAX_SIZE: u64 = 1 << 53;

/// The hash of the leaf that is `envelope`.
pub fn leaf_hash(envelope: &[u8]) -> Digest {
    Digest(tlog::record_hash(envelope).0)
}

fn join(left: Digest, right: Digest) -> Digest {
    Digest(tlog::node_hash(Hash(left.0), Hash(right.0)).0)
}

/// Hashes, one after the other.
pub fn pack(hashes: &[Digest]) -> Vec<u8> {
    hashes.iter().flat_map(|hash| hash.0).collect()
}

fn unpack(bytes: &[u8]) -> Option<Vec<Hash>> {
    let (hashes, rest) = bytes.as_chunks();
    rest.is_empty().then(|| hashes.iter().copied().map(Hash).collect())
}

/// Whether the packed `proof` puts `envelope` at `leaf` in the tree of this size and root.
pub fn includes((size, root): (u64, Digest), leaf: u64, envelope: &[u8], proof: &[u8]) -> bool {
    let holds = |proof| tlog::check_record(&proof, size, Hash(root.0), leaf, tlog::record_hash(envelope)).is_ok();
    size <= MAX_SIZE && unpack(proof).is_some_and(holds)
}

/// Whether the packed `proof` shows that the first tree grew from the second, each given by its size and root.
pub fn extends((size, root): (u64, Digest), (from, then): (u64, Digest), proof: &[u8]) -> bool {
    let holds = |proof| tlog::check_tree(&proof, size, Hash(root.0), from, Hash(then.0)).is_ok();
    (from == 0 && then == Frontier::default().root()) || (size <= MAX_SIZE && unpack(proof).is_some_and(holds))
}

/// As much of a tree as it takes to add to it.
#[derive(Clone, Debug, Default)]
pub struct Frontier {
    size: u64,
    peaks: Vec<Digest>,
}

impl Frontier {
    /// Takes up a tree from the answer to [`Query::Peaks`].
    pub fn new(size: u64, peaks: Vec<Digest>) -> Self {
        Self { size, peaks }
    }

    /// Adds the hash of a leaf. Returns what to store with it: that, and the root of each subtree that it completes.
    pub fn push(&mut self, mut hash: Digest) -> Vec<Digest> {
        let mut completed = vec![hash];
        let joined = self.peaks.len().saturating_sub(self.size.trailing_ones() as usize);
        for left in self.peaks.drain(joined..).rev() {
            hash = join(left, hash);
            completed.push(hash);
        }
        self.peaks.push(hash);
        self.size += 1;
        completed
    }

    /// How many leaves it has.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Its root hash.
    pub fn root(&self) -> Digest {
        self.peaks.iter().copied().rev().reduce(|right, left| join(left, right)).unwrap_or(Digest(tlog::EMPTY_HASH.0))
    }
}

/// A question that stored hashes answer. The caller fetches its [`leaves`](Self::leaves).
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Query {
    /// The roots of the perfect subtrees of a tree, from the left.
    Peaks { size: u64 },
    /// An inclusion proof.
    Inclusion { leaf: u64, size: u64 },
    /// A consistency proof.
    Consistency { from: u64, size: u64 },
}

/// Finds a hash by the leaf that it is stored with, and its height.
struct Lookup<F>(F);

impl<F: Fn(u64, usize) -> Option<Hash>> HashReader for Lookup<F> {
    fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tlog::Error> {
        let find = |(height, place): (u8, u64)| self.0(((place + 1) << height) - 1, height.into());
        let found = indexes.iter().map(|index| find(tlog::split_stored_hash_index(*index)));
        found.collect::<Option<_>>().ok_or(tlog::Error::MalformedHash)
    }
}

impl Query {
    /// The leaves whose stored hashes it needs.
    pub fn leaves(self) -> Vec<u64> {
        let wanted = RefCell::new(Vec::new());
        self.work_out(&Lookup(|leaf, _| {
            wanted.borrow_mut().push(leaf);
            Some(Hash::default())
        }));
        wanted.into_inner()
    }

    /// The answer, given the packed hashes of each of those leaves. There is none if one is missing, or if the question
    /// is about a leaf beyond the tree.
    pub fn answer<'a>(self, stored: impl Fn(u64) -> Option<&'a [u8]>) -> Option<Vec<Digest>> {
        let hashes = self.work_out(&Lookup(|leaf, height| unpack(stored(leaf)?)?.get(height).copied()))?;
        Some(hashes.into_iter().map(|hash| Digest(hash.0)).collect())
    }

    fn work_out(self, hashes: &impl HashReader) -> Option<Vec<Hash>> {
        match self {
            Self::Peaks { size } | Self::Inclusion { size, .. } | Self::Consistency { size, .. } if size > MAX_SIZE => {
                None
            }
            Self::Peaks { size } => hashes.read_hashes(&tlog::sub_tree_index(0, size, Vec::new())).ok(),
            Self::Inclusion { leaf, size } => tlog::prove_record(size, leaf, hashes).ok(),
            Self::Consistency { from: 0, .. } => Some(Vec::new()),
            Self::Consistency { from, size } => tlog::prove_tree(size, from, hashes).ok(),
        }
    }
}
