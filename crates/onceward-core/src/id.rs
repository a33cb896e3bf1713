//! What things are called and how they are numbered.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Limits, Result};

/// An entry's position in its journal, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Seq(pub u64);

impl Seq {
    /// The position after this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The number of a lease on a run. Each new lease has a higher one, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Epoch(pub u64);

/// A SHA-256 hash, or a MAC of that size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Digest(
    #[serde(with = "hex")]
    #[schemars(with = "String", pattern("^[0-9a-fA-F]{64}$"))]
    pub [u8; 32],
);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

/// The id that a caller chose for a run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct RunId(pub(crate) String);

impl RunId {
    /// Accepts `id` if it is a valid name.
    pub fn new(id: &str, limits: &Limits) -> Result<Self> {
        limits.check_name("run id", id)?;
        Ok(Self(id.to_owned()))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The journal that holds this run.
    pub fn journal(&self) -> JournalId {
        JournalId(format!("run/{}", self.0))
    }
}

/// The id that the engine gave a record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct RecordId(pub String);

impl RecordId {
    /// The id that these bytes make. It is short, since models must copy it.
    pub fn of(bytes: &[u8; 32]) -> Self {
        Self(format!("rec-{}", hex::encode(&bytes[..8])))
    }

    /// The journal that holds this record.
    pub fn journal(&self) -> JournalId {
        JournalId(format!("record/{}", self.0))
    }
}

/// The name of a journal: `ledger`, `system`, or a kind and a name, as in `run/ID`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct JournalId(pub String);

impl JournalId {
    /// The journal of the ledger itself: its notary's keys, and holds.
    pub fn ledger() -> Self {
        Self("ledger".to_owned())
    }

    /// The journal of the starts and stops of servers and workers.
    pub fn system() -> Self {
        Self("system".to_owned())
    }

    /// The journal of the business key with this keyed hash.
    pub fn once(key: Digest) -> Self {
        Self(format!("once/{key}"))
    }

    /// The journal of the API key of this name.
    pub fn api_key(name: &str) -> Self {
        Self(format!("key/{name}"))
    }

    /// The journal of the contract of this name.
    pub fn contract(name: &str) -> Self {
        Self(format!("contract/{name}"))
    }

    /// The journal of the budget that this run was given.
    pub fn budget(run: &RunId) -> Self {
        Self(format!("budget/{run}"))
    }

    /// The journal of the dependency with this keyed hash.
    pub fn breaker(key: Digest) -> Self {
        Self(format!("breaker/{key}"))
    }

    /// The journal of the nonces of the account with this keyed hash.
    pub fn nonces(key: Digest) -> Self {
        Self(format!("nonces/{key}"))
    }

    /// The journal of the memory namespace with this keyed hash, after so many `erasures` of it.
    pub fn memory(key: Digest, erasures: u64) -> Self {
        Self(format!("memory/{key}.{erasures}"))
    }

    /// The journal of the webhook of this name.
    pub fn webhook(name: &str) -> Self {
        Self(format!("webhook/{name}"))
    }

    /// Its kind and its name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or((&self.0, ""))
    }

    /// The run that this journal holds, if it holds one.
    pub fn run(&self) -> Option<RunId> {
        self.0.strip_prefix("run/").map(|id| RunId(id.to_owned()))
    }
}

macro_rules! display_inner {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_inner!(Seq, Epoch, RunId, RecordId, JournalId);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
