//! Connections, and sending a statement again until the database answers.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward_core::{Error, Millis, Result, StoreFault, Timestamp};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::acknowledged::Acknowledged;
use super::tls::{self, Distrust};
use super::{Address, fault};

/// The most connections that one store opens for statements. Listening for hints takes one more.
const CONNECTIONS: usize = 6;
/// How long to try for when a wrong address is likelier than a restart.
const BRIEFLY: Duration = Duration::from_secs(3);
/// A connection that is silent for this long is given up.
const SILENCE: Duration = Duration::from_secs(60);
/// How long after an outage the other processes may take to notice its end.
const RECOVERY: Duration = Duration::from_secs(2);

/// Is told the database's time, and how long ago that may have been.
pub type Timekeeper = Arc<dyn Fn(Timestamp, Duration) + Send + Sync>;

pub(super) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

pub(super) struct Pool {
    pub(super) address: Address,
    pub(super) patience: Duration,
    pub(super) acknowledged: Acknowledged,
    tls: MakeRustlsConnect,
    timekeeper: Timekeeper,
    room: Semaphore,
    idle: Mutex<Vec<Connection>>,
    /// When the database was last found to be away.
    missed: Mutex<Option<Instant>>,
    has_connected: AtomicBool,
    /// Whether it has one connection, in a transaction that no other could take up.
    is_pinned: bool,
}

pub(super) struct Connection {
    pub(super) client: Client,
    task: AbortHandle,
    is_busy: bool,
}

impl Drop for Connection {
    /// An idle one says goodbye by itself. A busy one could wait for its reply for ever.
    fn drop(&mut self) {
        if self.is_busy {
            self.task.abort();
        }
    }
}

impl Pool {
    pub(super) fn new(address: Address, patience: Duration, timekeeper: Timekeeper) -> Result<Self> {
        let (tls, room) = (MakeRustlsConnect::new(tls::settings(&address)?), Semaphore::new(CONNECTIONS));
        let (acknowledged, idle, missed, has_connected) = Default::default();
        Ok(Self {
            address,
            patience,
            acknowledged,
            tls,
            timekeeper,
            room,
            idle,
            missed,
            has_connected,
            is_pinned: false,
        })
    }

    /// A pool that reads the database as it is now.
    pub(super) async fn snapshot(&self) -> Result<Self> {
        let pool = Self::new(self.address.clone(), Duration::ZERO, Arc::clone(&self.timekeeper))?;
        pool.script(Instant::now(), "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT FROM @.seal").await?;
        Ok(Self { room: Semaphore::new(1), patience: self.patience, is_pinned: true, ..pool })
    }

    pub(super) fn has_just_recovered(&self) -> bool {
        self.missed.lock().is_some_and(|missed| missed.elapsed() < RECOVERY)
    }

    /// Runs a statement in which `@` is the schema. A last column that is called `now_ms` sets the clock.
    pub(super) async fn query(&self, sql: &str, values: &[Parameter<'_>]) -> Result<Vec<Row>> {
        self.query_until(Instant::now() + self.patience, sql, values).await
    }

    pub(super) async fn query_until(&self, deadline: Instant, sql: &str, values: &[Parameter<'_>]) -> Result<Vec<Row>> {
        self.insist(deadline, BRIEFLY, &self.address.qualify(sql), Some(values)).await
    }

    /// Runs the store's first statement. A database that turns us away is soon given up on. One that is silent may be
    /// waking from sleep, so each host has its whole `connect_timeout`.
    pub(super) async fn first_query(&self, sql: &str, values: &[Parameter<'_>]) -> Result<Vec<Row>> {
        let config = &self.address.config;
        let hosts = config.get_hosts().len().try_into().unwrap_or(u32::MAX);
        let silence = config.get_connect_timeout().map_or(SILENCE, |each| each.saturating_mul(hosts)).max(BRIEFLY);
        self.insist(Instant::now() + BRIEFLY, silence, sql, Some(values)).await
    }

    /// Runs several statements, which reach the database together.
    pub(super) async fn script(&self, deadline: Instant, sql: &str) -> Result<()> {
        self.insist(deadline, BRIEFLY, &self.address.qualify(sql), None).await.map(drop)
    }

    /// Tries until `deadline`. However near that is, each attempt may take `at_least` so long.
    async fn insist(
        &self,
        deadline: Instant,
        at_least: Duration,
        sql: &str,
        values: Option<&[Parameter<'_>]>,
    ) -> Result<Vec<Row>> {
        let mut failures = 0;
        loop {
            let allowed = deadline.saturating_duration_since(Instant::now()).min(SILENCE).max(at_least);
            let attempt = timeout(allowed, self.attempt(sql, values)).await;
            match attempt.unwrap_or_else(|_| Err(fault::silent(&self.address, allowed))) {
                Err(error) if error.is_outage() => {
                    // The idle ones have most likely gone the same way.
                    self.idle.lock().clear();
                    *self.missed.lock() = Some(Instant::now());
                    if Instant::now() >= deadline {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
            failures += 1;
            sleep(Millis(5).backoff(failures).min(Millis(500)).into()).await;
        }
    }

    async fn attempt(&self, sql: &str, values: Option<&[Parameter<'_>]>) -> Result<Vec<Row>> {
        let _room = self.room.acquire().await.map_err(Error::internal)?;
        let idle = self.idle.lock().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None if self.is_pinned => {
                return Err(fault::explain(StoreFault::Refused, &self.address, "the connection was lost part way"));
            }
            None => self.connect(None).await?,
        };
        connection.is_busy = true;
        let sent = Instant::now();
        let rows = match values {
            // This names no prepared statement, which a pooler would lose.
            Some(values) => connection.client.query_typed(sql, values).await,
            None => connection.client.batch_execute(sql).await.map(|()| Vec::new()),
        };
        let rows = rows.map_err(|error| fault::of(&self.address, &error))?;
        connection.is_busy = false;
        self.idle.lock().push(connection);
        let timed = rows.first().filter(|row| row.columns().last().is_some_and(|column| column.name() == "now_ms"));
        if let Some(now) = timed.and_then(|row| row.try_get::<_, i64>(row.len() - 1).ok()?.try_into().ok()) {
            (self.timekeeper)(Timestamp(now), sent.elapsed());
        }
        Ok(rows)
    }

    /// The text of each notification that the connection gets is sent to `notified`.
    pub(super) async fn connect(&self, notified: Option<mpsc::UnboundedSender<String>>) -> Result<Connection> {
        let config = &self.address.config;
        let mut connected = config.connect(self.tls.clone()).await;
        // Where TLS is only preferred, libpq goes without it if the certificate or `pg_hba.conf` stands in the way.
        if let Err(error) = &connected
            && config.get_ssl_mode() == SslMode::Prefer
            && (Distrust::behind(error).is_some()
                || error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION))
        {
            connected = config.clone().ssl_mode(SslMode::Disable).connect(self.tls.clone()).await.or(connected);
        }
        let (client, mut link) = connected.map_err(|error| match Distrust::behind(&error) {
            // At the start, a bad certificate means a wrong setting. Later it may have expired, and be renewed.
            Some(why) if self.has_connected.load(Ordering::Relaxed) => {
                fault::explain(StoreFault::Unavailable, &self.address, why)
            }
            Some(why) => fault::explain(StoreFault::Refused, &self.address, why),
            None => fault::of_connecting(&self.address, &error),
        })?;
        self.has_connected.store(true, Ordering::Relaxed);
        let task = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| link.poll_message(context)).await {
                match (message, &notified) {
                    // A commit that stops waiting for its replica is reported as a success, after this warning.
                    (AsyncMessage::Notice(notice), _) if notice.routine() == Some("SyncRepWaitForLSN") => break,
                    (AsyncMessage::Notification(it), Some(notified)) => drop(notified.send(it.payload().to_owned())),
                    _ => {}
                }
            }
        });
        Ok(Connection { client, task: task.abort_handle(), is_busy: false })
    }
}
