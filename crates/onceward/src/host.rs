//! An engine that serves callers in other processes. A server is a face on this.

use onceward_core::access::Caller;
use onceward_core::{Limits, RecordId, Result, Seq, Timestamp};

use crate::Options;
use crate::engine::Engine;
use crate::operation::{Backend, Operation, Outlook, Reply};

/// An open store, with its notary key. Cloning is cheap.
#[derive(Clone)]
pub struct Host(Engine);

/// A host, as the bearer of one API key has it.
#[derive(Clone)]
pub struct Session(Engine);

impl Host {
    /// Opens the store that `options` names.
    pub async fn open(options: &Options) -> Result<Self> {
        options.check()?;
        Engine::open(options).await.map(Self)
    }

    /// Admits the bearer of `api_key`. A session is for one request: it does not notice a revocation.
    pub async fn authenticate(&self, api_key: &str) -> Result<Session> {
        self.0.authenticate(api_key).await.map(Session)
    }

    /// Signs that a server has begun to listen at `address`, and returns that entry.
    pub async fn started(&self, address: &str) -> Result<Seq> {
        self.0.server_started(address).await
    }

    /// Signs that the server of the entry `started` has stopped.
    pub async fn stopped(&self, started: Seq) -> Result<()> {
        self.0.server_stopped(started).await
    }

    /// Signs the expiry of the records whose deadlines have passed. They count as expired before that, too.
    pub async fn expire_records(&self) -> Result<()> {
        while self.0.expire_records().await? > 0 {}
        Ok(())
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

    /// What is left for the caller to do, beginning with `record` if one is given.
    pub async fn outlook(&self, record: Option<&RecordId>) -> Result<Outlook> {
        self.0.outlook(record).await
    }
}
