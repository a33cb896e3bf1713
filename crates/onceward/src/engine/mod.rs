//! The local engine: it joins the core's decisions, the ledger's signatures and a store.
//!
//! Every write has one shape: load the journals, let the core decide, sign, and append if no journal has grown since.
//! If one has, start again from the load. No lock is held along the way, so a caller that stalls blocks nobody.

mod change;
mod crash;
mod journal;
mod lineage;
mod notary;
mod people;
mod reader;
mod record;
mod rewind;
mod runs;
mod views;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::run::Run;
use onceward_core::{Epoch, Error, Limits, Result, RunId};
use onceward_ledger::{LedgerId, NotaryKey};
use onceward_store::{Sqlite, Store};
use parking_lot::Mutex;

use self::journal::Journal;
use crate::operation::{Backend, Operation, Reply};
use crate::{Clock, Options};

/// Whoever can open the store and its key directly is one owner.
const LOCAL_PRINCIPAL: &str = "local";

pub(crate) struct Engine {
    store: Arc<dyn Store>,
    key: NotaryKey,
    ledger: LedgerId,
    actor: String,
    limits: Limits,
    clock: Clock,
    /// The journals of the runs leased through this engine, between their holders' operations.
    leased: Mutex<HashMap<(RunId, Epoch), Journal<Run>>>,
}

impl Engine {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let (file, create) = (options.store_file()?, options.create);
        let sqlite =
            tokio::task::spawn_blocking(move || Sqlite::open(&file, create)).await.map_err(|_| Error::Stopped)??;
        let key_file = options.key_file.clone().unwrap_or_else(|| notary::beside(sqlite.path()));
        Self::on(crash::arm(Arc::new(sqlite))?, &key_file, options).await
    }

    pub(crate) async fn on(store: Arc<dyn Store>, key_file: &Path, options: &Options) -> Result<Self> {
        notary::open(store, key_file, options).await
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
            Operation::Answer(request) => self.answer(request).await.map(Reply::Answer),
            Operation::Signal(request) => self.signal(request).await.map(Reply::Signal),
            Operation::Pause(request) => self.pause(request).await.map(Reply::Pause),
            Operation::Resume(request) => self.resume(request).await.map(Reply::Resume),
            Operation::Cancel(request) => self.cancel(request).await.map(Reply::Cancel),
            Operation::Edit(request) => self.edit(request).await.map(Reply::Edit),
            Operation::Amendable(request) => self.amendable(request).await.map(Reply::Amendable),
            Operation::Fork(request) => self.fork(request).await.map(Reply::Fork),
            Operation::Describe(request) => self.describe(request).await.map(Reply::Describe),
            Operation::Entries(request) => self.entries(request).await.map(Reply::Entries),
            Operation::List(request) => self.list(request).await.map(Reply::List),
            Operation::Verify(_) => self.verify().await.map(Reply::Verify),
        }
    }
}
