//! Work that would keep an async thread busy for too long.

use onceward_core::Error;
use tokio::task::JoinError;

/// The error for a blocking task that gave no result: it panicked, or the runtime is shutting down.
pub(crate) fn unfinished(error: JoinError) -> Error {
    if error.is_panic() { Error::internal(error) } else { Error::Stopped }
}
