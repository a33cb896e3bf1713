//! What every operation has to work with. The operations themselves are methods of it, in the folders beside this file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::access::Caller;
use onceward_core::access::token::Claims;
use onceward_core::account::Account;
use onceward_core::memory::Memory;
use onceward_core::nonce::Nonces;
use onceward_core::run::Run;
use onceward_core::{Error, Limits, Result, Seq};
use onceward_ledger::{LedgerId, NotaryKey};
use onceward_store::Store;

use crate::access::api_keys::Known;
use crate::feeds::watcher::Watcher;
use crate::journal::cache::Cache;
use crate::journal::crash::Crash;
use crate::journal::idempotency::Repeatable;
use crate::notary::witness::Witness;
use crate::notary::{Notary, Term};
use crate::records::actions::Queues;
use crate::{Clock, Options};

/// The engine, as one caller has it. Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) notary: Arc<Notary>,
    /// For keyed hashes, which are the same under every key that the notary has. It is the term's key that signs.
    pub(crate) key: Arc<NotaryKey>,
    pub(crate) ledger: LedgerId,
    pub(crate) caller: Caller,
    /// Whether the caller is in another process, so that nothing it sends has been checked.
    pub(crate) is_remote: bool,
    /// For the bearer of an API key, the length that the key's journal had when it was admitted.
    pub(crate) bearer: Option<Seq>,
    /// For the bearer of a token or a link, what that says. The `caller` is then its maker.
    pub(crate) token: Option<Arc<Claims>>,
    /// Set while a request with an idempotency key is carried out.
    pub(crate) repeatable: Option<Repeatable>,
    /// Set while a request is carried out whose commit must be waited for without limit.
    pub(crate) is_patient: bool,
    pub(crate) witness: Option<Arc<Witness>>,
    pub(crate) limits: Limits,
    pub(crate) clock: Clock,
    pub(crate) crash: Crash,
    /// When it was opened, if its store may have been out of reach until then.
    pub(crate) opened: Option<Instant>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) cache_bytes: usize,
    pub(crate) runs: Arc<Cache<Run>>,
    pub(crate) accounts: Arc<Cache<Account>>,
    pub(crate) nonces: Arc<Cache<Nonces>>,
    pub(crate) memories: Arc<Cache<Memory>>,
    pub(crate) queues: Arc<Queues>,
    pub(crate) known_keys: Arc<Known>,
}

type Caches = (Arc<Cache<Run>>, Arc<Cache<Account>>, Arc<Cache<Nonces>>, Arc<Cache<Memory>>);

/// Budgets and nonces are small beside runs. Memory is never leased, and a cache has only a quarter for what is not.
fn caches(bytes: usize) -> Caches {
    (Cache::new(bytes), Cache::new(bytes / 4), Cache::new(bytes / 4), Cache::new(bytes.saturating_mul(4)))
}

impl Engine {
    pub(crate) fn new(notary: Arc<Notary>, crash: Crash, options: &Options) -> Self {
        let (term, (runs, accounts, nonces, memories)) = (notary.term(), caches(options.cache_bytes));
        Self {
            store: Arc::clone(&notary.store),
            watcher: Watcher::new(Arc::clone(&notary.store)),
            notary,
            key: Arc::new(term.key.clone()),
            ledger: term.ring.ledger(),
            caller: Caller::local(&options.actor),
            is_remote: false,
            bearer: None,
            token: None,
            repeatable: None,
            is_patient: false,
            witness: None,
            limits: options.limits,
            clock: options.clock.clone(),
            crash,
            opened: None,
            cache_bytes: options.cache_bytes,
            runs,
            accounts,
            nonces,
            memories,
            queues: Arc::default(),
            known_keys: Arc::default(),
        }
    }

    /// The same engine on another store of its ledger, which is in `term` or is to be.
    pub(crate) fn over(&self, store: Arc<dyn Store>, term: Arc<Term>) -> Self {
        let notary = Notary::new(Arc::clone(&store), self.notary.key_file.clone(), term);
        let (watcher, (runs, accounts, nonces, memories)) =
            (Watcher::new(Arc::clone(&store)), caches(self.cache_bytes));
        Self { store, notary, witness: None, watcher, runs, accounts, nonces, memories, ..self.clone() }
    }

    /// The notes that processes keep for each other are in this.
    pub(crate) fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(crate) async fn seal_pending(&self) -> Result<()> {
        self.notary.seal().await.map(drop)
    }

    /// Leaves nothing that has been erased in the store's files.
    pub(crate) async fn scrub(&self) -> Result<()> {
        self.store.scrub().await.map_err(|error| {
            Error::Conflict(format!(
                "the erasure is on record, but the store's files may still hold the old bytes, as {error}; ask again"
            ))
        })
    }

    pub(crate) fn newly_reachable(self) -> Self {
        Self { opened: Some(Instant::now()), ..self }
    }

    /// Whether a holder that could not renew its lease while the store was out of reach may not have had time to since.
    pub(crate) fn is_newly_reachable(&self) -> bool {
        self.opened.is_some_and(|opened| opened.elapsed() < Duration::from_secs(2))
    }
}
