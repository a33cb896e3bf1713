//! What things are called and how they are numbered.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Limits, Result};

/// An entry's position in its journal, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seq(pub u64);

impl Seq {
    /// The position after this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The number of a lease on a run. Each new lease has a higher one, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// A SHA-256 hash, or a MAC of that size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

/// The id that a caller chose for a run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId(String);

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

/// The name of a journal: `system`, `run/ID` or `once/HASH`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JournalId(pub String);

impl JournalId {
    /// The journal of the ledger itself.
    pub fn system() -> Self {
        Self("system".to_owned())
    }

    /// The journal of the business key with this keyed hash.
    pub fn once(key: Digest) -> Self {
        Self(format!("once/{key}"))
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
display_inner!(Seq, Epoch, RunId, JournalId);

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
