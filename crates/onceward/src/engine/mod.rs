//! The local engine: it joins the core's decisions, the ledger's signatures and a store.
//!
//! Every write has one shape: load the journals, let the core decide, sign, and append if no journal has grown since.
//! If one has, start again from the load. No lock is held along the way that another process needs, so a caller that
//! stalls blocks nobody.

mod admit;
mod change;
mod contracts;
mod crash;
mod guidance;
mod journal;
mod keys;
mod leased;
mod lineage;
mod memo;
mod notary;
mod people;
mod reader;
mod record_views;
mod records;
mod reports;
mod rewind;
mod runs;
mod servers;
mod views;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::access::Caller;
use onceward_core::{Error, Limits, Result};
use onceward_ledger::{LedgerId, NotaryKey};
use onceward_store::{Sqlite, Store};

use self::crash::Crash;
use self::leased::Leased;
use self::memo::Repeatable;
use self::records::Queues;
use crate::operation::{Backend, Operation, Reply, Welcome};
use crate::{Clock, Options};

/// The engine, as one caller has it. Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Engine {
    store: Arc<dyn Store>,
    key: Arc<NotaryKey>,
    ledger: LedgerId,
    pub(crate) caller: Caller,
    /// Whether the caller is in another process, so that nothing it sends has been checked.
    is_remote: bool,
    /// Set while a request with an idempotency key is carried out.
    repeatable: Option<Repeatable>,
    pub(crate) limits: Limits,
    pub(crate) clock: Clock,
    crash: Crash,
    leased: Arc<Leased>,
    queues: Arc<Queues>,
    known_keys: Arc<keys::Known>,
}

impl Engine {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let (file, create) = (options.store_file()?, options.create);
        let sqlite =
            tokio::task::spawn_blocking(move || Sqlite::open(&file, create)).await.map_err(|_| Error::Stopped)??;
        let key_file = options.key_file.clone().unwrap_or_else(|| notary::beside(sqlite.path()));
        Self::on(Arc::new(sqlite), &key_file, options).await
    }

    pub(crate) async fn on(store: Arc<dyn Store>, key_file: &Path, options: &Options) -> Result<Self> {
        notary::open(store, key_file, options).await
    }

    fn new(store: Arc<dyn Store>, (key, ledger): (NotaryKey, LedgerId), crash: Crash, options: &Options) -> Self {
        Self {
            store,
            key: Arc::new(key),
            ledger,
            caller: Caller::local(&options.actor),
            is_remote: false,
            repeatable: None,
            limits: options.limits,
            clock: options.clock.clone(),
            crash,
            leased: Arc::default(),
            queues: Arc::default(),
            known_keys: Arc::default(),
        }
    }

    fn welcome(&self) -> Welcome {
        let (ledger, public_key) = (self.ledger.to_string(), self.key.public().to_string());
        Welcome { caller: self.caller.clone(), ledger, public_key, limits: self.limits }
    }
}

#[async_trait]
impl Backend for Engine {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        self.admit(&operation)?;
        macro_rules! dispatch {
            ($($name:ident => $method:ident,)*) => {
                match operation {
                    // Boxed, so that a step's future is not as large as the largest operation's.
                    $(Operation::$name(request) => Box::pin(self.$method(request)).await.map(Reply::$name),)*
                    Operation::Hello(_) => Ok(Reply::Hello(self.welcome())),
                    Operation::Verify(_) => Box::pin(self.verify()).await.map(Reply::Verify),
                }
            };
        }
        dispatch! {
            Start => start,
            Acquire => acquire,
            Renew => renew,
            ReportCalls => report_calls,
            End => end,
            Settle => settle,
            Answer => answer,
            Signal => signal,
            Pause => pause,
            Resume => resume,
            Cancel => cancel,
            Edit => edit,
            Amendable => amendable,
            Fork => fork,
            Describe => describe,
            Entries => entries,
            List => list,
            Declare => declare,
            Act => act,
            ShowRecord => show_record,
            ListRecords => list_records,
            RecordEntries => record_entries,
            Publish => publish,
            ShowContract => show_contract,
            ListContracts => list_contracts,
            CreateKey => create_key,
            ReplaceKey => replace_key,
            RevokeKey => revoke_key,
            ListKeys => list_keys,
        }
    }
}
