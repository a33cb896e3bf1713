//! What the operations on the ledger as a whole return.

use onceward_core::{Digest, JournalId, RunId};
pub use onceward_ledger::bundle::Verified;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A signed head of the ledger's Merkle tree.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SealView {
    /// The C2SP signed checkpoint. This is what to keep.
    pub note: String,
    pub ledger: String,
    /// How many leaves the tree has.
    pub size: u64,
    pub root: Digest,
    /// The notary's key.
    pub public_key: String,
    /// The same, as libraries for signed notes take it.
    pub verifier_key: String,
}

/// An RFC 9162 inclusion proof.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Inclusion {
    /// In Base64, the entry's envelope and those that are chained to it, of which the last is the leaf.
    pub envelopes: Vec<String>,
    /// The leaf's index.
    pub leaf: u64,
    /// The size of the tree that the proof is for.
    pub size: u64,
    pub hashes: Vec<Digest>,
    /// The latest seal.
    pub seal: SealView,
}

/// An RFC 9162 consistency proof.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Consistency {
    pub from: u64,
    pub size: u64,
    pub hashes: Vec<Digest>,
    /// The latest seal.
    pub seal: SealView,
}

/// A part of a bundle.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExportPage {
    /// Its bytes, in Base64.
    pub data: String,
    /// How many entries there have been so far.
    pub entries: u64,
    /// About how many there will be.
    pub total: u64,
    /// The cursor of the next part, unless this is the last.
    pub next_cursor: Option<String>,
}

/// What came of an erasure.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Erasures {
    /// The journals that it erased. Those that had been already are left out.
    pub erased: Vec<JournalId>,
    /// The parents and children of those runs that have not been erased. They hold what was passed to or from them.
    pub relatives: Vec<RunId>,
}

/// What came of a pruning, or would.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Pruned {
    pub erased: Vec<JournalId>,
    /// The runs that are old and finished, but that other work needs.
    pub spared: Vec<RunId>,
}
