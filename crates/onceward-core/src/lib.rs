//! The rules of Onceward, as pure functions over journals.
//!
//! Everything is a journal, state is a [`Fold`] of it, and a decision maps a state and a request to new entries or a
//! refusal. Nothing here reads a clock, draws a random number or waits: the engine passes those things in. So the same
//! journal always gives the same decisions, whoever asks.

pub mod access;
pub mod account;
pub mod api_key;
pub mod audit;
pub mod breaker;
pub mod charter;
mod cost;
mod detail;
mod entry;
pub mod erasure;
mod error;
mod event;
pub mod exchange;
mod id;
pub mod json;
mod limits;
pub mod memory;
pub mod nonce;
pub mod notice;
pub mod once;
mod outcome;
pub mod pace;
pub mod record;
pub mod run;
pub mod stability;
pub mod text;
mod time;
mod value;
mod wait;
pub mod webhook;
pub mod workspace;

pub use cost::{Budget, Cost, Usage, Usd};
pub use detail::Detail;
pub use entry::{Draft, Entry, Fold, Span};
pub use error::{Error, Result, StoreFault};
pub use event::Event;
pub use id::{Digest, Epoch, JournalId, RecordId, RunId, Seq};
pub use limits::{Limits, check_slug};
pub use outcome::{Failure, Outcome};
pub use time::{Millis, Time, Timestamp};
pub use value::{
    Agreement, Comparable, History, JournaledHistories, Json, Rebuilding, SHOWN_PARTS, Value, brief, count_parts,
    first_difference, has_more_parts, hide_passwords,
};
pub use wait::{Wait, WaitKind, shell_word};

/// Lets a stored form leave out a field that says nothing.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Has an enum written and read as the word that serde gives it, in any letter case.
macro_rules! as_word {
    ($name:ty, $case:ident) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = serde::de::value::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                serde::Deserialize::deserialize(serde::de::value::StrDeserializer::new(&text.$case()))
            }
        }
    };
}
use as_word;
