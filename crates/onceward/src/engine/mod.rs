//! The local engine: it joins the core's decisions, the ledger's signatures and a store.
//!
//! Every write has one shape: load the journals, let the core decide, sign, and append if no journal has grown since. If
//! one has, start again from the load. No lock is held along the way, so a caller that stalls blocks nobody.

mod change;
mod crash;
mod journal;
mod notary;
mod reader;
mod record;
mod runs;
mod views;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use onceward_core::run::Run;
use onceward_core::{Epoch, Error, Limits, Millis, Result, RunId, Timestamp};
use onceward_ledger::{LedgerId, NotaryKey};
use onceward_store::{Sqlite, Store};
use parking_lot::Mutex;

use self::journal::Journal;
use crate::Options;
use crate::operation::{Backend, Operation, Reply};

/// Whoever can open the store and its key directly is one owner.
const LOCAL_PRINCIPAL: &str = "local";

pub(crate) struct Engine {
    store: Arc<dyn Store>,
    key: NotaryKey,
    ledger: LedgerId,
    actor: String,
    limits: Limits,
    /// The journals of the runs leased through this engine, between their holders' operations.
    leased: Mutex<HashMap<(RunId, Epoch), Journal<Run>>>,
}

impl Engine {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let (file, create) = (options.store_file()?, options.create);
        let sqlite =
            tokio::task::spawn_blocking(move || Sqlite::open(&file, create)).await.map_err(|_| Error::Stopped)??;
        let key_file = options.key_file.clone().unwrap_or_else(|| notary::beside(sqlite.path()));
        notary::open(crash::arm(Arc::new(sqlite))?, &key_file, options).await
    }
}

#[async_trait]
impl Backend for Engine {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        match operation {
            Operation::Start(request) => self.start(request).await.map(Reply::Start),
            Operation::Acquire(request) => self.acquire(request).await.map(Reply::Acquire),
            Operation::Renew(request) => self.renew(request).await.map(Reply::Renew),
            Operation::Record(request) => self.record(request).await.map(Reply::Record),
            Operation::End(request) => self.end(request).await.map(Reply::End),
            Operation::Settle(request) => self.settle(request).await.map(Reply::Settle),
            Operation::Describe(request) => self.describe(request).await.map(Reply::Describe),
            Operation::Entries(request) => self.entries(request).await.map(Reply::Entries),
            Operation::List(request) => self.list(request).await.map(Reply::List),
            Operation::Verify(_) => self.verify().await.map(Reply::Verify),
        }
    }

    fn now(&self) -> Timestamp {
        Timestamp(0) + Millis::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}
