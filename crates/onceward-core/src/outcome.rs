//! How a call or a run ended.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Seq, Value, hide_passwords, is_default};

/// A result or an error, as recorded.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It returned this.
    Result(Value),
    /// It raised this.
    Error(Failure),
}

/// An error in users' code, in a form that outlives its process.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Failure {
    /// The name of its type.
    pub class: String,
    /// What it says.
    pub message: String,
    /// Whatever else its SDK needs to rebuild it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub data: Option<Value>,
    /// The failed steps that led to it. Running a failed run again retries these.
    #[serde(default, skip_serializing_if = "is_default")]
    pub steps: Vec<Seq>,
}

impl Failure {
    /// The class under which [`Error::Invalid`](crate::Error::Invalid) is recorded.
    pub const INVALID: &str = "onceward.Invalid";
    /// The class under which [`Error::AlreadyDone`](crate::Error::AlreadyDone) is recorded.
    pub const ALREADY_DONE: &str = "onceward.AlreadyDone";

    /// The class under which [`Error::Denied`](crate::Error::Denied) is recorded.
    pub const DENIED: &str = "onceward.Denied";
    /// The class under which [`Error::Expired`](crate::Error::Expired) is recorded.
    pub const EXPIRED: &str = "onceward.Expired";
    /// The class under which [`Error::Stale`](crate::Error::Stale) is recorded.
    pub const STALE: &str = "onceward.Stale";
    /// The class under which [`Error::Cancelled`](crate::Error::Cancelled) is recorded.
    pub const CANCELLED: &str = "onceward.Cancelled";

    /// In the message of a denial, what comes before the person's reason. The SDKs find the reason by this.
    #[doc(hidden)]
    pub const BEFORE_REASON: &str = ", who said: ";

    /// A failure with no data.
    pub fn new(class: impl Into<String>, message: impl Into<String>) -> Self {
        Self { class: class.into(), message: message.into(), data: None, steps: Vec::new() }
    }

    /// The same failure without the passwords of the URLs that it quotes.
    pub fn without_passwords(self) -> Self {
        let data = self.data.and_then(|data| data.without_passwords().ok());
        Self { message: hide_passwords(&self.message).into_owned(), data, ..self }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.message.is_empty() { f.write_str(&self.class) } else { write!(f, "{}: {}", self.class, self.message) }
    }
}
