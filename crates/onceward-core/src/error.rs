//! The one error type of every layer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Failure, JournalId, RunId, Seq, Wait};

/// A result with Onceward's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something was not done. The message says what happened, to what, and what to do next.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Error {
    /// The input is malformed or over a limit. Nothing was stored.
    #[error("{0}")]
    Invalid(String),
    /// One field of the input is at fault. Nothing was stored.
    #[error("{field} is invalid: {reason}")]
    InvalidField {
        /// A JSON Pointer into the request.
        field: String,
        /// What is wrong there.
        reason: String,
    },
    /// The API key is missing, unknown or revoked.
    #[error("{0}")]
    Unauthorized(String),
    /// The caller may not do this.
    #[error("{0}")]
    Forbidden(String),
    /// An idempotency key came with another request than it first had.
    #[error("this Idempotency-Key was first used for another request; send that one again, or choose a new key")]
    KeyReused,
    /// The request contradicts what is already recorded.
    #[error("{0}")]
    Conflict(String),
    /// The conversation has yet to reply to an earlier message, so this one was not sent.
    #[error("{0}")]
    Busy(String),
    /// There is no such store, run or wait.
    #[error("{0}")]
    NotFound(String),
    /// The run or record has been erased. Its id stays taken.
    #[error("{0}")]
    Erased(String),
    /// The effect's business key was already used for something else.
    #[error("{0}")]
    AlreadyDone(String),
    /// A person refused to approve the effect.
    #[error("{0}")]
    Denied(String),
    /// No answer or signal came before the deadline.
    #[error("{0}")]
    Expired(String),
    /// The effect rests on steps that are too old, and did not begin.
    #[error("{0}")]
    Stale(String),
    /// A person cancelled the run.
    #[error("{0}")]
    Cancelled(String),
    /// A replay check found that today's code does not do what was recorded.
    #[error("{0}")]
    Diverged(String),
    /// The run cannot go on until somebody acts.
    #[error("{message}")]
    Waiting {
        /// Each wait, with the command that ends it.
        message: String,
        /// What the run waits for.
        waits: Vec<Wait>,
    },
    /// The agent, a step or an effect failed.
    #[error("{0}")]
    Failed(Box<Failure>),
    /// What the store holds is not what was signed.
    #[error("entry {seq} of {journal} is not as it was written: {reason}; get an undamaged copy, such as a backup")]
    Tampered {
        /// The damaged journal.
        journal: JournalId,
        /// The first entry found to be bad.
        seq: Seq,
        /// What is wrong with it.
        reason: String,
    },
    /// An entry is as the notary signed it, and should never have been written.
    #[error("entry {seq} of {journal} breaks a guarantee: {reason}")]
    Violation {
        /// Its journal.
        journal: JournalId,
        /// The entry.
        seq: Seq,
        /// The guarantee.
        reason: String,
    },
    /// A bundle, a seal or a key fails a check that no one entry is to blame for.
    #[error("{0}")]
    Unverified(String),
    /// The store could not be opened, read or written.
    #[error("{message}")]
    Store {
        /// The kind of trouble.
        fault: StoreFault,
        /// The trouble in words.
        message: String,
    },
    /// The notary key is missing, unreadable or not this ledger's.
    #[error("{0}")]
    Key(String),
    /// Another process has taken the run over, or the run has gone to sleep.
    #[error("this process no longer holds the lease on run {0}")]
    LeaseLost(RunId),
    /// The call will not go on, as its run is no longer being driven here. Pass this on.
    #[error("the run has stopped in this process")]
    Stopped,
    /// Something happened that Onceward takes to be impossible. It is a bug in Onceward, and not the caller's doing.
    #[error("{0}; this is a bug in Onceward, so please report it")]
    Internal(String),
}

/// The ways in which a store can be unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StoreFault {
    /// There is no room left.
    Full,
    /// This user may not write there.
    ReadOnly,
    /// Something else is at that place.
    NotAStore,
    /// The database turns this user away.
    Refused,
    /// It has been copied elsewhere, or is being.
    Retired,
    /// It had a ledger, which is gone.
    Lost,
    /// A later release wrote it.
    NewerFormat,
    /// The database reports damage.
    Corrupt,
    /// It cannot be reached just now.
    Unavailable,
}

impl Error {
    /// A name for the cause that programs can rely on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Invalid(_) | Self::InvalidField { .. } => "invalid",
            Self::Unauthorized(_) => "unauthorized",
            Self::Forbidden(_) => "forbidden",
            Self::KeyReused => "idempotency_key_reused",
            Self::Conflict(_) => "conflict",
            Self::Busy(_) => "busy",
            Self::NotFound(_) => "not_found",
            Self::AlreadyDone(_) => "already_done",
            Self::Denied(_) => "denied",
            Self::Expired(_) => "expired",
            Self::Stale(_) => "stale",
            Self::Cancelled(_) => "cancelled",
            Self::Diverged(_) => "diverged",
            Self::Waiting { .. } => "waiting",
            Self::Failed(_) => "failed",
            Self::Erased(_) => "erased",
            Self::Tampered { .. } => "tampered",
            Self::Violation { .. } => "violation",
            Self::Unverified(_) => "unverified",
            Self::Store { fault: StoreFault::Full, .. } => "store_full",
            Self::Store { fault: StoreFault::ReadOnly, .. } => "store_read_only",
            Self::Store { fault: StoreFault::Refused, .. } => "store_refused",
            Self::Store { fault: StoreFault::Retired, .. } => "store_retired",
            Self::Store { fault: StoreFault::Lost, .. } => "store_lost",
            Self::Store { fault: StoreFault::NotAStore, .. } => "not_a_store",
            Self::Store { fault: StoreFault::NewerFormat, .. } => "newer_format",
            Self::Store { fault: StoreFault::Corrupt, .. } => "store_corrupt",
            Self::Store { fault: StoreFault::Unavailable, .. } => "store_unavailable",
            Self::Key(_) => "notary_key",
            Self::LeaseLost(_) => "lease_lost",
            Self::Stopped => "stopped",
            Self::Internal(_) => "internal",
        }
    }

    /// Whether the store could not be reached, so that asking again later may succeed.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Store { fault: StoreFault::Unavailable, .. })
    }

    /// Why a person denied an effect, if this is [`Denied`](Self::Denied) and they said.
    pub fn denial_reason(&self) -> Option<&str> {
        let Self::Denied(message) = self else { return None };
        message.split_once(Failure::BEFORE_REASON).map(|(_, reason)| reason)
    }

    /// Reports what is wrong at `field`, a JSON Pointer into the request.
    pub fn field(field: &str, reason: impl std::fmt::Display) -> Self {
        Self::InvalidField { field: field.to_owned(), reason: reason.to_string() }
    }

    /// Reports a bug in Onceward itself.
    #[doc(hidden)]
    pub fn internal(what: impl std::fmt::Display) -> Self {
        Self::Internal(what.to_string())
    }

    /// Reports the entry at `seq` as altered.
    pub fn tampered(journal: &JournalId, seq: Seq, reason: impl Into<String>) -> Self {
        Self::Tampered { journal: journal.clone(), seq, reason: reason.into() }
    }

    /// Reports that a later release wrote `what`.
    pub fn newer_format(what: impl std::fmt::Display) -> Self {
        let message = format!("{what}, which this release cannot read; upgrade Onceward");
        Self::Store { fault: StoreFault::NewerFormat, message }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.class.as_str() {
            Failure::INVALID => Self::Invalid(failure.message),
            Failure::ALREADY_DONE => Self::AlreadyDone(failure.message),
            Failure::DENIED => Self::Denied(failure.message),
            Failure::EXPIRED => Self::Expired(failure.message),
            Failure::STALE => Self::Stale(failure.message),
            Failure::CANCELLED => Self::Cancelled(failure.message),
            _ => Self::Failed(Box::new(failure)),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let class = match error {
            Error::Failed(failure) => return *failure,
            Error::Invalid(_) | Error::InvalidField { .. } => Self::INVALID,
            Error::AlreadyDone(_) => Self::ALREADY_DONE,
            Error::Denied(_) => Self::DENIED,
            Error::Expired(_) => Self::EXPIRED,
            Error::Stale(_) => Self::STALE,
            Error::Cancelled(_) => Self::CANCELLED,
            _ => error.code(),
        };
        Self::new(class, error.to_string())
    }
}
