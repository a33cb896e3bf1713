//! An engine that serves callers in other processes. A server is a face on this.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::access::Caller;
use onceward_core::access::token::Claims;
use onceward_core::{Error, Limits, RecordId, Result, RunId, Seq, Timestamp, Value, Wait};
use onceward_protocol::{Answer, Backend, ListWebhooks, Operation, Outlook, Reply, Request, Row, WebhookView};

use crate::access::tokens::TOKEN;
pub use crate::ledger::terms::Rotated;
pub use crate::options::{expand_home, may_contain_password};
pub use crate::storage::backup::BackedUp;
pub use crate::storage::copy::Copied;
use crate::storage::opening::Start;
use crate::{Engine, Options};

/// An open store, with its notary key. Cloning is cheap.
#[derive(Clone)]
pub struct Host(Engine);

/// A host, as the bearer of one API key or token has it.
#[derive(Clone)]
pub struct Session(Engine, #[allow(dead_code, reason = "it is only ever dropped")] Kept);

/// The same for one who only [waits for news](onceward_protocol::Row::is_for_readers). Its key is checked while it waits.
pub struct Reader(Session);

/// A host, as whoever has opened a link from a webhook's event has it.
pub struct Link(Session, Arc<Claims>);

/// Whatever a server keeps for as long as a session lasts.
type Kept = Option<Arc<dyn Send + Sync>>;

/// Whom a request is counted against. Each token is counted apart from its maker, and from other tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Requester {
    /// The key of this name.
    Key(String),
    /// The token or link that has this random number.
    Token(u64),
}

impl Host {
    /// Opens the store that `options` names.
    pub async fn open(options: &Options) -> Result<Self> {
        options.check()?;
        // A server's callers try again by themselves, and had better hear why.
        let mut options = Options { patience: options.patience.or(Some(Duration::from_secs(15))), ..options.clone() };
        Engine::open(&mut options, Start::Ordinarily).await.map(|engine| Self(engine.newly_reachable()))
    }

    /// Admits the bearer of an API key or a token. A session is for one request: it does not notice a revocation.
    pub async fn authenticate(&self, api_key: &str) -> Result<Session> {
        self.0.authenticate(api_key).await.map(|engine| Session(engine, None))
    }

    /// Admits the bearer of `api_key` as a reader. If the key has been seen before, this asks nothing of the store.
    pub async fn reader(&self, api_key: &str) -> Result<Reader> {
        match self.0.recognize(api_key) {
            Some(engine) => Ok(Reader(Session(engine, None))),
            None => self.authenticate(api_key).await.map(Reader),
        }
    }

    /// Admits whoever has opened a link, given its parameter `link`.
    pub async fn open_link(&self, link: &str) -> Result<Link> {
        let engine = self.0.admit_link(link).await?;
        let claims = engine.token.clone().ok_or_else(|| Error::internal("a link has no claims"))?;
        Ok(Link(Session(engine, None), claims))
    }

    /// Admits whoever opened the store, who is an operator.
    pub fn owner(&self) -> Session {
        Session(self.0.clone(), None)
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
    /// Whom its requests are counted against.
    pub fn requester(&self) -> Requester {
        self.0.requester()
    }

    /// The same reader, which keeps `kept` until it is dropped.
    pub fn keeping(self, kept: impl Send + Sync + 'static) -> Self {
        Self(self.0.keeping(kept))
    }

    /// Refuses an operation that is not for it, whatever the request.
    pub fn check(&self, row: Row) -> Result<()> {
        self.0.check(row)
    }

    /// Carries out one of the readers' operations.
    pub async fn execute(&self, operation: Operation) -> Result<Reply> {
        match operation.row().is_for_readers() {
            true => self.0.0.execute(operation).await,
            false => Err(Error::internal("a reader was given another's operation")),
        }
    }
}

impl Link {
    /// Whom its requests are counted against.
    pub fn requester(&self) -> Requester {
        self.0.requester()
    }

    /// The run that asks.
    pub fn run(&self) -> &RunId {
        &self.1.run
    }

    /// The approver that it was made for, if the question names any.
    pub fn by(&self) -> Option<&str> {
        self.1.by.as_deref()
    }

    /// The run's agent and the question, unless the link is spent. This writes nothing.
    pub async fn question(&self) -> Result<(String, Wait)> {
        self.0.0.linked_question(&self.1).await
    }

    /// Answers the question, unless the link is spent.
    pub async fn answer(&self, answer: Value, reason: Option<String>) -> Result<()> {
        let (run, wait) = (self.1.run.clone(), self.1.wait.clone().unwrap_or_default());
        self.0.ask(Answer { run, wait, answer, by: None, reason, from_chat: None }).await
    }
}

impl Session {
    /// Whose it is. For a token, that is its maker.
    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// Whom its requests are counted against.
    pub fn requester(&self) -> Requester {
        self.0.token.as_ref().map_or_else(|| Requester::Key(self.0.caller.name.clone()), |it| Requester::Token(it.id))
    }

    /// The same session, which keeps `kept` until it and its clones are dropped.
    pub fn keeping(self, kept: impl Send + Sync + 'static) -> Self {
        Self(self.0, Some(Arc::new(kept)))
    }

    /// Refuses an operation that is not for it, whatever the request.
    pub fn check(&self, row: Row) -> Result<()> {
        self.0.authorize_row(row)
    }

    /// The name that counts among an approval's approvers when it answers, if it may answer questions at all.
    pub fn answers_as(&self) -> Option<&str> {
        let by = self.0.token.as_ref().and_then(|claims| claims.by.as_deref());
        self.check(Answer::ROW).ok().map(|()| self.0.caller.answers_as(by))
    }

    /// What its token says, unless it has a key.
    pub fn claims(&self) -> Option<&Claims> {
        self.0.token.as_deref()
    }

    /// Refuses the bearer of a token, who has asked for `what`.
    pub fn check_has_key(&self, what: &str) -> Result<()> {
        self.0.token.as_ref().map_or(Ok(()), |claims| claims.check_ability(what, None))
    }

    /// Carries out one operation. If a write has been made under `idempotency_key` before, returns its reply instead,
    /// and `true`.
    pub async fn execute(&self, operation: Operation, idempotency_key: Option<&str>) -> Result<(Reply, bool)> {
        match (idempotency_key.filter(|_| operation.row().writes), &self.0.token) {
            // A token's bearer must not take keys from its maker, or from others. Its next token has the same ones.
            (Some(key), Some(claims)) => {
                self.0.limits.check_name("Idempotency-Key", key)?;
                let parts = [claims.run.as_str(), claims.by.as_deref().unwrap_or_default(), key];
                self.0.execute_once(operation, &self.0.key.hash_key("token's key", &parts).to_string()).await
            }
            (Some(key), None) => self.0.execute_once(operation, key).await,
            (None, _) => self.0.execute(operation).await.map(|reply| (reply, false)),
        }
    }

    /// The same for a request whose kind is known, and that has no such key.
    pub async fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        R::reply(self.0.execute(request.into()).await?)
            .ok_or_else(|| Error::internal("the engine replied to another operation"))
    }

    /// What is left for the caller to do, beginning with `record` if one is given.
    pub async fn outlook(&self, record: Option<&RecordId>) -> Result<Outlook> {
        self.check_has_key("reading records")?;
        self.0.outlook(record).await
    }
}

/// Whether a credential has the form of a token, and not of an API key.
pub fn is_token(credential: &str) -> bool {
    credential.starts_with(TOKEN.prefix)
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
