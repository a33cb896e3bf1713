//! The local engine: it joins the core's decisions, the ledger's signatures and a store.
//!
//! Every write has one shape: load the journals, let the core decide, sign, and append if no journal has grown since.
//! If one has, start again from the load. No lock is held along the way that another process needs, so a caller that
//! stalls blocks nobody.

mod backup;
mod change;
mod comparison;
mod contracts;
mod copy;
mod crash;
mod erase;
mod export;
mod feeds;
mod guidance;
mod history;
mod indexes;
mod journal;
mod key_file;
mod keys;
mod late;
mod lineage;
mod lists;
mod memo;
mod nonces;
mod notary;
mod notes;
mod opening;
mod people;
mod processes;
mod proofs;
mod reader;
mod record_views;
mod records;
mod reports;
mod rewind;
mod runs;
mod sealer;
mod setback;
mod shelf;
mod snapshots;
mod stability;
mod swarm;
mod terms;
mod tolls;
mod transfer;
mod tree;
mod views;
mod webhooks;
mod witness;
mod workers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use onceward_core::access::Caller;
use onceward_core::account::Account;
use onceward_core::nonce::Nonces;
use onceward_core::run::Run;
use onceward_core::{Limits, Result};
use onceward_ledger::bundle::Trust;
use onceward_ledger::{LedgerId, NotaryKey};
use onceward_store::Store;

pub use self::backup::BackedUp;
pub use self::copy::Copied;
pub(crate) use self::copy::{abort_copy, copy};
use self::crash::Crash;
pub(crate) use self::key_file::KeyPlace;
use self::memo::Repeatable;
use self::notary::{Notary, Term};
pub(crate) use self::opening::{Start, has_traces, real_path};
use self::records::Queues;
use self::shelf::Shelf;
pub use self::terms::Rotated;
use self::witness::Witness;
use crate::operation::{Backend, Hello, Operation, Reply, Verified, Verify, Welcome};
use crate::{Clock, Options, audit};

/// The engine, as one caller has it. Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Engine {
    store: Arc<dyn Store>,
    notary: Arc<Notary>,
    /// For keyed hashes, which are the same under every key that the notary has. It is the term's key that signs.
    key: Arc<NotaryKey>,
    ledger: LedgerId,
    pub(crate) caller: Caller,
    /// Whether the caller is in another process, so that nothing it sends has been checked.
    is_remote: bool,
    /// Set while a request with an idempotency key is carried out.
    repeatable: Option<Repeatable>,
    /// Set while a request is carried out whose commit must be waited for without limit.
    is_patient: bool,
    witness: Option<Arc<Witness>>,
    pub(crate) limits: Limits,
    pub(crate) clock: Clock,
    crash: Crash,
    /// When it was opened, if its store may have been out of reach until then.
    opened: Option<Instant>,
    runs: Arc<Shelf<Run>>,
    accounts: Arc<Shelf<Account>>,
    nonces: Arc<Shelf<Nonces>>,
    queues: Arc<Queues>,
    known_keys: Arc<keys::Known>,
}

impl Engine {
    fn new(notary: Arc<Notary>, crash: Crash, options: &Options) -> Self {
        let term = notary.term();
        Self {
            store: Arc::clone(&notary.store),
            notary,
            key: Arc::new(term.key.clone()),
            ledger: term.ring.ledger(),
            caller: Caller::local(&options.actor),
            is_remote: false,
            repeatable: None,
            is_patient: false,
            witness: None,
            limits: options.limits,
            clock: options.clock.clone(),
            crash,
            opened: None,
            runs: Arc::default(),
            accounts: Arc::default(),
            nonces: Arc::default(),
            queues: Arc::default(),
            known_keys: Arc::default(),
        }
    }

    /// The same engine on another store of its ledger, which is in `term` or is to be.
    fn over(&self, store: Arc<dyn Store>, term: Arc<Term>) -> Self {
        let notary = Notary::new(Arc::clone(&store), self.notary.key_file.clone(), term);
        let (runs, accounts, nonces) = Default::default();
        Self { store, notary, witness: None, runs, accounts, nonces, ..self.clone() }
    }

    /// The notes that processes keep for each other are in this.
    pub(crate) fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(crate) async fn seal_pending(&self) -> Result<()> {
        self.notary.seal().await.map(drop)
    }

    pub(crate) fn newly_reachable(self) -> Self {
        Self { opened: Some(Instant::now()), ..self }
    }

    /// Whether a holder that could not renew its lease while the store was out of reach may not have had time to since.
    fn is_newly_reachable(&self) -> bool {
        self.opened.is_some_and(|opened| opened.elapsed() < Duration::from_secs(2))
    }

    fn authorize(&self, operation: &Operation) -> Result<()> {
        let row = operation.row();
        self.caller.check(row.right, row.name).map(drop)
    }

    async fn welcome(&self, Hello {}: Hello) -> Result<Welcome> {
        let term = self.notary.refresh().await?;
        let (ledger, public_key) = (self.ledger.to_string(), term.ring.current().to_string());
        let hold = term.ring.charter.hold.as_ref().map(|wait| wait.reason().to_owned());
        Ok(Welcome { caller: self.caller.clone(), ledger, public_key, hold, limits: self.limits })
    }

    async fn verify(&self, Verify {}: Verify) -> Result<Verified> {
        let mut trust = Trust::default();
        (trust.key, trust.is_own) = (Some(self.notary.term().ring.current().clone()), true);
        audit::verify(self, trust, &|_, _| {}).await
    }
}

#[async_trait]
impl Backend for Engine {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        self.authorize(&operation)?;
        if self.is_remote {
            operation.validate(&self.limits)?;
        }
        macro_rules! dispatch {
            ($($name:ident => $method:ident,)*) => {
                match operation {
                    // Boxed, so that a step's future is not as large as the largest operation's.
                    $(Operation::$name(request) => Box::pin(self.$method(request)).await.map(Reply::$name),)*
                }
            };
        }
        dispatch! {
            Start => start,
            Acquire => acquire,
            Renew => renew,
            ReportCalls => report_calls,
            UseNonce => use_nonce,
            StoreFiles => store_files,
            AddNote => add_note,
            ReadNotes => read_notes,
            End => end,
            FindDue => find_due,
            PickUp => pick_up,
            StartWorker => start_worker,
            RenewWorker => renew_worker,
            StopWorker => stop_worker,
            ListWorkers => list_workers,
            TopUp => top_up,
            Tree => tree,
            Survey => survey,
            ReadStream => read_stream,
            Events => events,
            AddWebhook => add_webhook,
            RemoveWebhook => remove_webhook,
            ListWebhooks => list_webhooks,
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
            Diff => diff,
            Entries => entries,
            List => list,
            Tally => tally,
            ShowStability => stability,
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
            Hello => welcome,
            LatestSeal => seal_view,
            ProveInclusion => prove_inclusion,
            ProveConsistency => prove_consistency,
            Export => export,
            Verify => verify,
            VerifyIndex => verify_index,
            Erase => erase,
            Prune => prune,
            Hold => hold,
            Release => release,
        }
    }

    async fn insist(&self, operation: Operation) -> Result<Reply> {
        Self { is_patient: true, ..self.clone() }.execute(operation).await
    }

    async fn wind_up(&self) {
        self.notary.wind_up().await;
    }
}
