//! The version of the tables, which both databases share.
//!
//! Each database has one script for each format, `N.sql`, which takes a store there from the format before. A new store
//! runs them all, so it cannot differ from one that was migrated. To change the tables, add to the latest scripts if
//! they have not been released. Otherwise write the next two, and raise [`FORMAT`].
//!
//! Every commit checks the format, so a migration stops the writes of older processes that have the store open.

use std::fmt::Display;

use onceward_core::{Error, StoreFault};

/// The format that this release writes.
pub(crate) const FORMAT: usize = 2;

/// What a store is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To write to it, after making it if there is none.
    Make,
    /// To write to it. One in an older format is migrated.
    Write,
    /// To look at it. One in an older format is left so, for the processes that may still use it, and takes no writes.
    /// So queries that only read must work on every format.
    Read,
}

/// The error for writing to a store that is in the format `found`, and not in ours.
pub(crate) fn mismatch(store: impl Display, found: usize) -> Error {
    if found > FORMAT {
        return Error::newer_format(format_args!("the store {store} is in format {found}"));
    }
    let message =
        format!("the store {store} is in format {found}, and can only be read until `onceward migrate` is run");
    Error::Store { fault: StoreFault::ReadOnly, message }
}

/// The SQL for the column `executing` of `runs`, which format 1 lacks.
pub(crate) fn executing_column(is_current: bool) -> &'static str {
    if is_current { "executing" } else { "CAST(NULL AS text)" }
}
