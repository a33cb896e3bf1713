//! A durable runtime and signed ledger for AI agents.
//!
//! An agent is an ordinary async function. Its *steps* (safe to repeat) and *effects* (not safe to repeat) are recorded
//! as it goes. If its process dies, running the same id again calls the function from the top, and the recorded calls
//! return what they returned before without executing.
//!
//! ```
//! use std::time::Duration;
//! use onceward::{Agent, Context, Result, Runtime};
//!
//! async fn support(cx: Context, ticket: String) -> Result<String> {
//!     let cents: u64 = cx.step("decide", ticket).retries(3).run(|_ticket| async { Ok(1250) }).await?;
//!     cx.effect("refund", cents)
//!         .keyed(Duration::from_secs(24 * 3600))
//!         .run(|_idempotency_key, cents| async move { Ok(format!("refunded {cents}")) })
//!         .await
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<()> {
//! # let folder = tempfile::tempdir().unwrap();
//! # let store = folder.path().join("ledger.db").display().to_string();
//! let runtime = Runtime::open(&store).await?;
//! let receipt = runtime.run("ticket-17", &Agent::new("support", support), "Charged twice".to_owned()).await?;
//! assert_eq!(receipt, "refunded 1250");
//! # Ok(())
//! # }
//! ```
//!
//! For a chat, see [`Conversation`]. [`Approval`] has an effect wait for a person, and [`Memory`] outlives runs.
//!
//! The names at the top of this crate are the Rust SDK. [`records`] has signed intent, and [`audit`] exports and
//! verifies. What this documentation shows keeps working in later releases. The modules that it hides are what our other
//! SDKs and our server are built on, and change with them.

pub mod audit;
#[doc(hidden)]
pub mod browser;
mod client;
#[doc(hidden)]
pub mod driver;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod model;
mod prices;
mod recent;
pub mod records;
mod remote;
mod sdk;
pub mod testing;

/// What can be seen of runs.
pub mod views {
    pub use onceward_core::run::{CallKind, Executing, Origin, UnreadSignal};

    pub use crate::operation::{
        Balance, CallView, Cancellation, Chunk, Difference, EffectView, EventView, Rewound, RunSummary, RunView,
        Signalled, TokenView, TreeNode,
    };
}

#[doc(hidden)]
pub use client::Client;
#[doc(hidden)]
pub use onceward_core::Event;
pub use onceward_core::breaker::Breaker;
pub use onceward_core::run::{Finding, Status, WhenBusy};
pub use onceward_core::{
    Budget, Cost, Detail, Entry, Error, Failure, Json, Limits, Millis, Outcome, Result, RunId, Seq, StoreFault,
    Timestamp, Usage, Usd, Value, Wait, WaitKind,
};
use onceward_engine::options;
pub use onceward_engine::{Clock, Options, Secret};
#[doc(hidden)]
pub use onceward_engine::{host, http};
use onceward_engine::{random, schema};
#[doc(hidden)]
pub use onceward_protocol as operation;
pub use onceward_protocol::Moment;
pub use prices::{Price, Tokens, price, set_price};
#[doc(hidden)]
pub use recent::CheckedHistories;
pub use sdk::{
    Agent, Answering, Approval, Branch, Child, Context, Conversation, ConversationHandle, Effect, Embedder, Fault,
    Flow, Fork, History, LeftBehind, Loop, Match, Memory, NewToken, Reply, ReplyStream, Run, Runtime, Sending, Step,
    Worker, emit, spend,
};
