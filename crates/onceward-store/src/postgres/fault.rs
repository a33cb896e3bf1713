//! PostgreSQL's errors, in words that name the cause. Those that may pass are `Unavailable`, and are tried again.

use std::error::Error as _;
use std::fmt::Display;
use std::time::Duration;

use onceward_core::{Error, StoreFault};
use tokio_postgres::error::SqlState;

use super::Address;

/// For an error on the way in. No statement has run yet, so it cannot be a sign of damage.
pub(super) fn of_connecting(address: &Address, error: &tokio_postgres::Error) -> Error {
    match (of(address, error), error.as_db_error()) {
        (Error::Store { fault: StoreFault::Corrupt, .. }, Some(said)) => {
            // Neon's proxy gives its own errors this code, as when the database is slow to wake.
            let may_pass = *said.code() == SqlState::INTERNAL_ERROR;
            explain(if may_pass { StoreFault::Unavailable } else { StoreFault::Refused }, address, said.message())
        }
        (error, _) => error,
    }
}

pub(super) fn of(address: &Address, error: &tokio_postgres::Error) -> Error {
    let Some(said) = error.as_db_error() else {
        let cause = std::iter::successors(error.source(), |error| (*error).source()).last();
        let cause = cause.map_or(error.to_string(), |cause| format!("{error}: {cause}"));
        return explain(StoreFault::Unavailable, address, cause);
    };
    // The codes are those of the manual's appendix A. A pooler gives all of its own errors as 08P01.
    let fault = match said.code().code().split_at_checked(2).unwrap_or_default() {
        // Our own functions raise these two.
        ("OW", "001") => StoreFault::NewerFormat,
        ("OW", "002") => StoreFault::Lost,
        ("53", "100") => StoreFault::Full,
        // A standby, which may yet be promoted; a lock that was waited for in vain; two makers of one journal.
        ("25", "006") | ("55", "P03") | ("23", "505") => StoreFault::Unavailable,
        ("08" | "40" | "53" | "57" | "58", _) => StoreFault::Unavailable,
        ("42", "501") => StoreFault::ReadOnly,
        // Our statements are fixed, so one that makes no sense means that the tables were changed.
        ("42" | "23" | "3F" | "XX", _) => StoreFault::Corrupt,
        _ => StoreFault::Refused,
    };
    // Only the main message is quoted: its detail may quote a row.
    explain(fault, address, said.message())
}

pub(super) fn silent(address: &Address, span: Duration) -> Error {
    explain(StoreFault::Unavailable, address, format_args!("it did not answer for {} s", span.as_secs()))
}

pub(super) fn unreadable(address: &Address) -> Error {
    explain(StoreFault::Corrupt, address, "a row cannot be read")
}

pub(super) fn explain(fault: StoreFault, address: &Address, cause: impl Display) -> Error {
    let message = match fault {
        StoreFault::Full => {
            format!("the store {address} cannot grow ({cause}). Nothing recorded is lost; make room and run again")
        }
        StoreFault::ReadOnly => format!(
            "the user of the store {address} lacks a right ({cause}). Making a store takes CREATE on the database, or \
             on the schema {0} if that exists. Using one takes USAGE on {0}, and SELECT, INSERT, UPDATE and DELETE on \
             its tables",
            address.schema
        ),
        StoreFault::Corrupt => format!("the store {address} is damaged ({cause}); restore it from a backup"),
        _ => format!("the store {address} cannot be used: {cause}"),
    };
    Error::Store { fault, message }
}
