//! The errors of steps and effects.

use std::fmt::Display;
use std::time::Duration;

use onceward_core::run::Attempt;
use onceward_core::{Error, Failure, Limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;

/// Why a step's or an effect's function did not return a result.
///
/// Any error converts into one, so `?` works. For a step that means "try again, if there are retries left". For an
/// effect it means "this may or may not have happened". Use [`failed`](Self::failed) or [`retry`](Self::retry) only
/// when it is certain that nothing did.
#[derive(Debug)]
pub struct Fault(pub(super) Attempt);

impl Fault {
    /// Nothing happened, and trying again would not help. The agent gets `error` back through [`Fault::declared`].
    pub fn failed<E: Serialize + Display>(error: E) -> Self {
        let mut failure = Failure::new(short_name::<E>(), error.to_string());
        failure.data = codec::encode(&error, &Limits::default()).ok();
        Self(Attempt::Failed(failure))
    }

    /// Nothing happened, and the function should be called again: `after` this long, or else after its backoff.
    pub fn retry(after: Option<Duration>) -> Self {
        Self(Attempt::Retry(Failure::new("Retry", "the function asked to be tried again"), after.map(Into::into)))
    }

    /// The same, for a reason that is shown if the attempts run out.
    pub fn retry_because(why: impl Display) -> Self {
        Self(Attempt::Retry(Failure::new("Retry", why.to_string()), None))
    }

    /// Has a [retry](Self::retry_because) come `after` this long, if that is given, in place of its backoff.
    pub fn after(self, after: Option<Duration>) -> Self {
        match self.0 {
            Attempt::Retry(failure, _) => Self(Attempt::Retry(failure, after.map(Into::into))),
            other => Self(other),
        }
    }

    /// The `E` that was given to [`failed`](Self::failed), if `error` is that failure.
    pub fn declared<E: DeserializeOwned>(error: &Error) -> Option<E> {
        match error {
            Error::Failed(failure) if failure.class == short_name::<E>() => codec::decode(failure.data.as_ref()?).ok(),
            _ => None,
        }
    }

    pub(super) fn timed_out(timeout: Duration) -> Self {
        Self(Attempt::Raised(Failure::new("Timeout", format!("there was no outcome within {timeout:?}"))))
    }

    /// The error of a step that is called inside another, and so is not recorded.
    pub(super) fn unrecorded(self) -> Error {
        match self.0 {
            Attempt::Failed(failure) | Attempt::Retry(failure, _) | Attempt::Raised(failure) => failure.into(),
            _ => Error::Stopped,
        }
    }
}

impl<E: std::error::Error> From<E> for Fault {
    fn from(error: E) -> Self {
        Self(Attempt::Raised(Failure::new(short_name::<E>(), error.to_string())))
    }
}

/// A type's name without its module, which may change while a run is unfinished.
fn short_name<T>() -> &'static str {
    let name = std::any::type_name::<T>();
    name.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(name)
}
