//! The calls that a run is executing.
//!
//! A step is not in the journal until it has ended, so one that hangs would leave no trace. The holder of a lease
//! therefore names its slow calls when it renews. They are kept beside the lease, are not signed, and end with it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CallKind;
use crate::Timestamp;

/// A step or an effect whose function has been running for a while.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Executing {
    /// Whether it is a step or an effect.
    pub kind: CallKind,
    /// Its name.
    pub name: String,
    /// When this attempt began.
    pub since: Timestamp,
}

impl Executing {
    /// The most that are kept for one run. Those are its oldest.
    #[doc(hidden)]
    pub const MOST: usize = 4;

    #[doc(hidden)]
    pub fn new(kind: CallKind, name: &str, since: Timestamp) -> Self {
        Self { kind, name: name.to_owned(), since }
    }
}
