//! Telling other processes when to look, with `NOTIFY`.
//!
//! `NOTIFY` takes a lock on the whole cluster until its transaction has committed, so inside an append it would make all
//! appends take turns. It is sent afterwards, by itself, with the hints of all the commits since the last one.
//!
//! `LISTEN` needs a session of its own, which a transaction pooler does not give. So a listener first tests whether it
//! hears a message to itself. For as long as it cannot hear, it says at short intervals that anything may have changed.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use onceward_core::Digest;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Type;

use super::committer::new_token;
use super::pool::{Connection, Pool};
use crate::{Hearer, Hint};

/// The least time between two notifications from one process.
const PAUSE: Duration = Duration::from_millis(20);
/// A notification holds up to 8,000 bytes. In place of more hints than this, it says that anything may have changed.
const MAX_HINTS: usize = 400;
/// How often a listener that cannot hear has the store looked at.
const POLL: Duration = Duration::from_millis(50);
/// How long connecting and the test may take together.
const TEST: Duration = Duration::from_secs(5);
/// The longest pause between two tries to listen. Behind a pooler, none ever succeeds.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(600);

/// The hints that wait to be sent, for as long as there is a task that sends them.
#[derive(Default)]
pub(super) struct Announcer(Mutex<Option<HashSet<Hint>>>);

impl Announcer {
    pub(super) fn add(self: &Arc<Self>, pool: &Arc<Pool>, hints: &[Hint]) {
        let mut waiting = self.0.lock();
        if waiting.is_none() {
            tokio::spawn(Arc::clone(self).send(Arc::downgrade(pool)));
        }
        let waiting = waiting.get_or_insert_default();
        waiting.extend(hints);
        if waiting.len() > MAX_HINTS {
            *waiting = [Hint::Anything].into();
        }
    }

    fn take(&self) -> Option<HashSet<Hint>> {
        let mut waiting = self.0.lock();
        waiting.take_if(|hints| hints.is_empty());
        waiting.as_mut().map(std::mem::take)
    }

    async fn send(self: Arc<Self>, pool: Weak<Pool>) {
        while let Some(hints) = self.take() {
            let Some(pool) = pool.upgrade() else { return };
            notify(&pool, &channel(&pool), &hints.into_iter().map(word).collect::<Vec<_>>().join(" ")).await;
            drop(pool);
            sleep(PAUSE).await;
        }
    }
}

/// It is tried once, and waits for no disk.
async fn notify(pool: &Pool, channel: &str, text: &str) {
    let sql = "SELECT pg_notify($1, $2), set_config('synchronous_commit', 'off', true)";
    pool.query_until(Instant::now(), sql, &[(&channel, Type::TEXT), (&text, Type::TEXT)]).await.ok();
}

/// Each schema has its own. A schema's name may be as long as a channel's, so it is hashed.
fn channel(pool: &Pool) -> String {
    format!("onceward_{}", hex::encode(&Digest::of(pool.address.schema.as_bytes()).0[..8]))
}

fn word(hint: Hint) -> String {
    match hint {
        Hint::Anything => "*".to_owned(),
        Hint::Events => "events".to_owned(),
        Hint::Run(hash) => format!("{hash:x}"),
    }
}

fn hint(word: &str) -> Hint {
    if word == "events" { Hint::Events } else { u64::from_str_radix(word, 16).map_or(Hint::Anything, Hint::Run) }
}

pub(super) async fn listen(pool: Arc<Pool>, hear: Hearer) {
    loop {
        let (_connection, mut heard) = tokio::select! {
            session = keep_trying(&pool) => session,
            () = poll(&hear) => return,
        };
        // What was sent before it began to listen is lost.
        hear(Hint::Anything);
        while let Some(text) = heard.recv().await {
            text.split(' ').map(hint).for_each(&hear);
        }
    }
}

async fn poll(hear: &Hearer) {
    loop {
        sleep(POLL).await;
        hear(Hint::Anything);
    }
}

type Session = (Connection, mpsc::UnboundedReceiver<String>);

/// It begins with a pause, so that a process which waits only for a moment opens no connection.
async fn keep_trying(pool: &Pool) -> Session {
    let mut pause = 2 * POLL;
    loop {
        sleep(pause).await;
        if let Ok(Some(session)) = timeout(TEST, subscribe(pool)).await {
            return session;
        }
        pause = (2 * pause).min(MAX_RETRY_PAUSE);
    }
}

async fn subscribe(pool: &Pool) -> Option<Session> {
    let (tell, mut heard) = mpsc::unbounded_channel();
    let connection = pool.connect(Some(tell)).await.ok()?;
    // Behind a pooler this `LISTEN` stays in a session that others go on to use, so its channel is used only once.
    let test = format!("onceward_test_{:x}", new_token().ok()?);
    connection.client.batch_execute(&format!("LISTEN {test}")).await.ok()?;
    notify(pool, &test, "").await;
    heard.recv().await?;
    connection.client.batch_execute(&format!("UNLISTEN {test}; LISTEN {}", channel(pool))).await.ok()?;
    Some((connection, heard))
}
