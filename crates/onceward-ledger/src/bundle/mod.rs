//! Bundles: journals, a seal and proofs, as one stream that can be checked with nothing else.
//!
//! After a first line come frames, each a length and a CBOR item: the manifest; each journal and its entries, the
//! ledger's own first and a fork before its parent; and, if the bundle is whole, every leaf. The notary signs a hash of
//! all that, so that no byte can change. Both writing and verifying take one pass, and keep no entry for long.

mod cutter;
mod journals;
mod leaves;
mod report;
mod verifier;

use onceward_core::{Digest, JournalId, Seq};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub use self::report::Verified;
pub use self::verifier::{Trust, Verifier};
use crate::NotaryKey;

/// A bundle's first line. Its number is the version of the format.
const MAGIC: &[u8] = b"onceward bundle 1\n";

/// One part of a bundle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    /// What the bundle is.
    Manifest(Manifest),
    /// The entries that follow are this journal's.
    Journal(Journal),
    /// Its next entry.
    Entry(Entry),
    /// The next leaf of the tree.
    Leaf(Leaf),
}

/// The first frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The note of the seal that all leaves and proofs are under.
    pub seal: String,
    /// Whether it has every journal.
    pub whole: bool,
    /// The size of an earlier seal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
    /// The proof that `seal` is consistent with that one.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub proof: Option<Vec<u8>>,
    /// Unless it is whole, the same proof for the tree at each retirement of a key, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retirements: Vec<serde_bytes::ByteBuf>,
}

/// The head of a journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    /// Its name.
    pub name: JournalId,
    /// The secret from which its salts derive.
    #[serde(with = "serde_bytes")]
    pub secret: [u8; 32],
    /// The journal that it was forked from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<JournalId>,
    /// The first entry that is its own.
    pub first: Seq,
    /// The position after its last.
    pub len: Seq,
}

/// An entry, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Its envelope.
    #[serde(with = "serde_bytes")]
    pub envelope: Vec<u8>,
    /// Its payload, unless that has been erased.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub payload: Option<Vec<u8>>,
    /// The leaf that it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leaf: Option<u64>,
    /// The proof of that, unless the bundle is whole.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub proof: Option<Vec<u8>>,
}

/// A leaf. Its name is there so that an entry which has gone can be named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    /// The journal of its entry.
    pub journal: JournalId,
    /// The entry.
    pub seq: Seq,
    /// Its hash.
    #[serde(with = "serde_bytes")]
    pub hash: [u8; 32],
}

/// The hash of a bundle so far. It is all that a writer must keep between frames.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Writer(Digest);

impl Writer {
    /// Begins a bundle in `out`.
    pub fn begin(out: &mut Vec<u8>) -> Self {
        out.extend(MAGIC);
        Self(Digest::of(MAGIC))
    }

    /// Adds a frame.
    pub fn write(&mut self, out: &mut Vec<u8>, frame: &Frame) {
        let start = out.len();
        out.extend([0; 4]);
        ciborium::into_writer(frame, &mut *out).expect("CBOR can be written to memory");
        let len = u32::try_from(out.len() - start - 4).expect("no database holds a payload of 4 GiB");
        out[start..start + 4].copy_from_slice(&len.to_be_bytes());
        self.absorb(&out[start..]);
    }

    /// Ends the bundle.
    pub fn end(self, out: &mut Vec<u8>, key: &NotaryKey) {
        out.extend([0; 4].into_iter().chain(key.sign(&self.message())));
    }

    fn absorb(&mut self, frame: &[u8]) {
        self.0 = Digest(Sha256::new().chain_update(self.0.0).chain_update(frame).finalize().into());
    }

    fn message(self) -> Vec<u8> {
        [MAGIC, &self.0.0].concat()
    }
}
