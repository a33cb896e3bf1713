//! An engine that serves callers in other processes. A server is a face on this.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use onceward_core::access::Caller;
use onceward_core::{Error, Limits, RecordId, Result, Seq, Timestamp};
use onceward_protocol::{Backend, ListWebhooks, Operation, Outlook, Reply, Request, WebhookView};

pub use crate::ledger::terms::Rotated;
pub use crate::options::{expand_home, may_contain_password};
pub use crate::storage::backup::BackedUp;
pub use crate::storage::copy::Copied;
use crate::storage::opening::Start;
use crate::{Engine, Options};

/// An open store, with its notary key. Cloning is cheap.
#[derive(Clone)]
pub struct Host(Engine);

/// A host, as the bearer of one API key has it.
#[derive(Clone)]
pub struct Session(Engine);

/// The same for one who only [waits for news](onceward_protocol::Row::is_for_readers). Its key is checked while it waits.
pub struct Reader(Engine);

impl Host {
    /// Opens the store that `options` names.
    pub async fn open(options: &Options) -> Result<Self> {
        options.check()?;
        // A server's callers try again by themselves, and had better hear why.
        let mut options = Options { patience: options.patience.or(Some(Duration::from_secs(15))), ..options.clone() };
        Engine::open(&mut options, Start::Ordinarily).await.map(|engine| Self(engine.newly_reachable()))
    }

    /// Admits the bearer of `api_key`. A session is for one request: it does not notice a revocation.
    pub async fn authenticate(&self, api_key: &str) -> Result<Session> {
        self.0.authenticate(api_key).await.map(Session)
    }

    /// Admits the bearer of `api_key` as a reader. If the key has been seen before, this asks nothing of the store.
    pub async fn reader(&self, api_key: &str) -> Result<Reader> {
        match self.0.recognize(api_key) {
            Some(engine) => Ok(Reader(engine)),
            None => self.0.authenticate(api_key).await.map(Reader),
        }
    }

    /// Admits whoever opened the store, who is an operator.
    pub fn owner(&self) -> Session {
        Session(self.0.clone())
    }

    /// How far the follower `name` has come through the lifecycle events.
    pub async fn cursor(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.0.store().mark(&format!("cursor/{name}")).await?.and_then(|text| text.parse().ok()))
    }

    /// Moves that on, unless it is no longer as it `was`.
    pub async fn advance(&self, name: &str, was: Option<u64>, to: u64) -> Result<bool> {
        let was = was.map(|cursor| cursor.to_string());
        self.0.store().set_mark(&format!("cursor/{name}"), was.as_deref(), &to.to_string()).await
    }

    /// Seals what this process has written. Call it before ending.
    pub async fn wind_up(&self) {
        self.0.wind_up().await;
    }

    /// Signs that a server has begun to listen at `address`, and returns that entry.
    pub async fn started(&self, address: &str) -> Result<Seq> {
        self.0.server_started(address).await
    }

    /// Says that the server of the entry `started` is still there, as it must every few seconds.
    pub async fn attend(&self, started: Seq) -> Result<()> {
        self.0.server_lives(started).await
    }

    /// Signs that the server of the entry `started` has stopped.
    pub async fn stopped(&self, started: Seq) -> Result<()> {
        self.0.server_stopped(started).await?;
        self.0.wind_up().await;
        Ok(())
    }

    /// Seals whatever is not, such as the last entries of a process that has died.
    pub async fn seal(&self) -> Result<()> {
        self.0.seal_pending().await
    }

    /// Writes a held copy of the store as it is now to the new SQLite file `out`, and verifies it. Others may go on
    /// writing.
    pub async fn backup(&self, out: &Path) -> Result<BackedUp> {
        self.0.backup(out).await
    }

    /// Adds the notary's next key to the key file without using it, so that the file can first go to every machine.
    pub async fn prepare_rotation(&self) -> Result<Rotated> {
        self.0.prepare_rotation().await
    }

    /// Has the notary sign with a new key from now on. If it is cut short, calling it again finishes it.
    pub async fn rotate(&self) -> Result<Rotated> {
        let rotated = self.0.rotate().await;
        self.0.wind_up().await;
        rotated
    }

    /// Signs the expiry or the stall of the records for which that is due. They count as such before that, too.
    pub async fn expire_records(&self) -> Result<()> {
        while self.0.expire_records().await? > 0 {}
        Ok(())
    }

    /// Sends webhooks the events that they are owed, for ever. It waits out trouble with the store. `report` is told
    /// once of each webhook that is gone.
    pub async fn deliver_events(&self, report: impl Fn(&WebhookView)) {
        let (mut senders, mut reported) = (HashMap::<String, AbortOnDrop>::new(), Vec::new());
        loop {
            senders.retain(|_, sender| !sender.0.is_finished());
            let all = self.0.list_webhooks(ListWebhooks {}).await.unwrap_or_default();
            let (gone, owed): (Vec<_>, Vec<_>) = all.into_iter().partition(|webhook| webhook.gone);
            gone.iter().filter(|webhook| !reported.contains(&webhook.name)).for_each(&report);
            reported = gone.into_iter().map(|webhook| webhook.name).collect();
            for webhook in owed.into_iter().filter(|webhook| webhook.behind > 0) {
                let (engine, name) = (self.0.clone(), webhook.name.clone());
                senders.entry(webhook.name).or_insert_with(|| {
                    AbortOnDrop(tokio::spawn(async move { engine.deliver(&name).await }).abort_handle())
                });
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// The time by the engine's clock.
    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    /// The largest input that it accepts.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }
}

struct AbortOnDrop(tokio::task::AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Reader {
    /// Whose it is.
    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// Carries out one of the readers' operations.
    pub async fn execute(&self, operation: Operation) -> Result<Reply> {
        match operation.row().is_for_readers() {
            true => self.0.execute(operation).await,
            false => Err(Error::internal("a reader was given another's operation")),
        }
    }
}

impl Session {
    /// Whose it is.
    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// Carries out one operation. If a write has been made under `idempotency_key` before, returns its reply instead,
    /// and `true`.
    pub async fn execute(&self, operation: Operation, idempotency_key: Option<&str>) -> Result<(Reply, bool)> {
        match idempotency_key.filter(|_| operation.row().writes) {
            Some(key) => self.0.execute_once(operation, key).await,
            None => self.0.execute(operation).await.map(|reply| (reply, false)),
        }
    }

    /// The same for a request whose kind is known, and that has no such key.
    pub async fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        R::reply(self.0.execute(request.into()).await?)
            .ok_or_else(|| Error::internal("the engine replied to another operation"))
    }

    /// What is left for the caller to do, beginning with `record` if one is given.
    pub async fn outlook(&self, record: Option<&RecordId>) -> Result<Outlook> {
        self.0.outlook(record).await
    }
}

/// Makes a new, empty ledger in the store that `options` names, even if one has been lost there. It keeps a notary key
/// that is there, and refuses a store that has a ledger. Returns the store's name, less any password.
pub async fn start_afresh(options: &Options) -> Result<String> {
    options.check()?;
    let mut options = Options { create: true, migrate: true, ..options.clone() };
    Engine::open(&mut options, Start::Afresh).await?.wind_up().await;
    Ok(options.shown_store())
}

/// Moves the ledger in the SQLite store that `from` names into the PostgreSQL store `to`, checks every entry there, and
/// retires the source. At no time can both be written. If it is cut short, calling it again finishes the move.
pub async fn copy(from: &Options, to: &str) -> Result<Copied> {
    from.check()?;
    crate::storage::copy::copy(from, to).await
}

/// Makes the source of a [`copy`] that was cut short writable again, unless it has been retired.
pub async fn abort_copy(from: &Options) -> Result<()> {
    crate::storage::copy::abort_copy(from).await
}
