//! The operation table: everything that can be asked of an engine, as plain data.
//!
//! The SDKs and the command line reach the engine through `Client::execute` alone. They do
//! not know whether it runs in their own process, so any [`Backend`] that can carry these types serves them all.

#![allow(missing_docs, reason = "each operation and view describes its own fields")]

mod conversations;
mod difference;
mod driving;
mod extensible;
mod feeds;
mod histories;
mod ledger;
mod macros;
mod memory;
mod plain;
mod records;
mod table;
mod validate;
mod views;
pub mod wire;

use async_trait::async_trait;
use onceward_core::Result;
use onceward_core::access::Right;
use schemars::{Schema, SchemaGenerator};

pub use self::conversations::{CheckpointView, ConversationView, Opening, ReplyPage, ReplyStanding};
pub use self::difference::{Difference, differences, find_differences, pointer};
pub use self::driving::{Acquired, Calling, Lease, NonceView, NotePage, Picked, Receipt, Reported, Surveyed};
pub use self::extensible::{Extensible, Fields};
pub use self::feeds::{Awaited, Chunk, EventPage, EventView, StreamBatch, StreamPage, WebhookView};
pub use self::histories::SharedHistories;
pub use self::ledger::{Consistency, Erasures, ExportPage, Inclusion, Pruned, SealView, Verified};
pub use self::memory::{EffectUpdate, MemoryItem, MemoryPage, Remembering, Wanted};
pub use self::records::{
    ContractPage, ContractView, NextStep, Outlook, RecordPage, RecordQuery, RecordView, SignedEntry, SignedPage,
};
pub use self::table::*;
pub use self::validate::check_span;
pub use self::views::{
    Balance, CallView, Cancellation, EffectView, KeyPage, KeyView, Original, Rewound, RunPage, RunSummary, RunView,
    Signalled, TallyView, TokenView, TreeNode, Welcome, WorkerView,
};

/// Something that serves the table.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Carries out one operation.
    async fn execute(&self, operation: Operation) -> Result<Reply>;

    /// The same for an operation that must not be made twice. It waits out any outage that leaves it unknown whether
    /// the operation was made, so one that does end in an outage can be asked for again.
    async fn insist(&self, operation: Operation) -> Result<Reply> {
        self.execute(operation).await
    }

    /// Does at once what it would soon have done in the background, as the process is about to end.
    async fn wind_up(&self) {}
}

/// One row of the table.
pub trait Request: Into<Operation> {
    /// What it returns.
    type Reply;

    /// Its row.
    const ROW: Row;

    /// Picks that out of a reply.
    fn reply(reply: Reply) -> Option<Self::Reply>;
}

/// What is known of an operation without having one.
#[derive(Clone, Copy)]
pub struct Row {
    /// Its name on the wire.
    pub name: &'static str,
    pub summary: &'static str,
    /// What a caller needs for it.
    pub right: Right,
    /// Whether it can change the store.
    pub writes: bool,
    pub request: fn(&mut SchemaGenerator) -> Schema,
    pub reply: fn(&mut SchemaGenerator) -> Schema,
}
