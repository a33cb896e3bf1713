//! Group commit. The appends that are queued go in one statement, and so share a round trip and a sync.
//!
//! When a connection is lost, the statement may or may not have committed, so it is sent again. Each request has a
//! random token, which is stored with what it writes, and a second try that finds its own token has succeeded.
//! Comparing the entries would not do: two processes that take a lease in one millisecond sign the very same bytes. The
//! second try locks the rows that it finds, so it too waits for the disk and for any synchronous replica.

use std::sync::Arc;

use onceward_core::{Error, JournalId, Json, Result, Seq};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::Instant;
use tokio_postgres::types::{self, Type};

use super::acknowledged::{Receipt, Vouched};
use super::growth::Growth;
use super::pool::{Parameter, Pool};
use super::{fault, millis};
use crate::format::FORMAT;
use crate::{Chunks, IdempotencyRecord, Listing, NOTICE_LIFETIME, Write, bounded};

/// How many batches may be on their way at once.
const LANES: usize = 2;
/// A batch takes no more requests once it has this many, or this many bytes.
const MAX_REQUESTS: usize = 512;
const MAX_BYTES: usize = 16 << 20;

pub(super) struct Request {
    pub(super) writes: Vec<Write>,
    pub(super) idempotency: Option<IdempotencyRecord>,
    pub(super) token: i64,
    deadline: Instant,
    reply: oneshot::Sender<Result<bool>>,
}

impl Request {
    fn bytes(&self) -> usize {
        let of_write = |write: &Write| {
            let entries = write.entries.iter().map(|(envelope, payload)| envelope.len() + payload.len());
            let (chunks, notices) =
                (write.chunks.iter().map(|it| it.data.len()), write.notices.iter().map(String::len));
            entries.chain(chunks).chain(notices).sum::<usize>()
        };
        self.writes.iter().map(of_write).chain(self.idempotency.iter().map(|idempotency| idempotency.reply.len())).sum()
    }
}

pub(super) struct Committer {
    pool: Arc<Pool>,
    queue: mpsc::UnboundedSender<Request>,
}

impl Committer {
    pub(super) fn start(pool: Arc<Pool>) -> Self {
        let (queue, requests) = mpsc::unbounded_channel();
        tokio::spawn(dispatch(Arc::clone(&pool), requests));
        Self { pool, queue }
    }

    /// Once this has been polled, dropping it does not take the writes back. It may be called again with the same
    /// writes and `token`, and they are made once.
    pub(super) async fn submit(
        &self,
        writes: Vec<Write>,
        idempotency: Option<IdempotencyRecord>,
        token: i64,
    ) -> Result<bool> {
        let (deadline, (reply, replied)) = (Instant::now() + self.pool.patience, oneshot::channel());
        let begins_a_term = matches!(writes.as_slice(), [only] if only.journal == JournalId::ledger());
        let request = Request { writes, idempotency, token, deadline, reply };
        if begins_a_term {
            // A store that has gone back in time must still take the entry that holds its effects.
            let (pool, mut batch) = (Arc::clone(&self.pool), Batch::default());
            batch.add(request);
            tokio::spawn(async move { batch.commit(&pool, deadline, None).await });
        } else {
            self.queue.send(request).ok();
        }
        replied.await.map_err(|_| Error::Stopped)?
    }
}

pub(super) fn new_token() -> Result<i64> {
    getrandom::u64()
        .map(|token| token as i64)
        .map_err(|error| Error::Invalid(format!("there is no randomness: {error}")))
}

async fn dispatch(pool: Arc<Pool>, mut requests: mpsc::UnboundedReceiver<Request>) {
    let lanes = Arc::new(Semaphore::new(LANES));
    while let Ok(lane) = Arc::clone(&lanes).acquire_owned().await
        && let Some(first) = requests.recv().await
    {
        let (pool, deadline, mut bytes, mut taken) = (Arc::clone(&pool), first.deadline, first.bytes(), vec![first]);
        while taken.len() < MAX_REQUESTS
            && bytes < MAX_BYTES
            && let Ok(request) = requests.try_recv()
        {
            bytes += request.bytes();
            taken.push(request);
        }
        tokio::spawn(async move {
            commit(&pool, deadline, taken).await;
            drop(lane);
        });
    }
}

async fn commit(pool: &Pool, deadline: Instant, requests: Vec<Request>) {
    let vouched = pool.acknowledged.so_far();
    let grown = match Growth::of(&requests) {
        Some(growth) => pool.acknowledged.unless_refused(&vouched, growth.commit(pool, deadline, &vouched).await),
        None => Ok(None),
    };
    let is_grown = |request: &Request| matches!(&grown, Ok(Some(tokens)) if tokens.contains(&request.token));
    if let Some(receipt) = requests.iter().find(|it| is_grown(it)).and_then(|it| Receipt::of(&it.writes, it.token)) {
        pool.acknowledged.add(receipt, &vouched);
    }
    let mut batch = Batch::default();
    for request in requests {
        match &grown {
            Err(error) => drop(request.reply.send(Err(error.clone()))),
            Ok(_) if is_grown(&request) => drop(request.reply.send(Ok(true))),
            Ok(_) => batch.add(request),
        }
    }
    if !batch.replies.is_empty() {
        batch.commit(pool, deadline, Some(pool.acknowledged.so_far())).await;
    }
}

/// The arguments of the function `append`.
#[derive(Default)]
struct Batch {
    names: Vec<String>,
    requests: Vec<Json>,
    envelopes: Vec<Vec<u8>>,
    payloads: Vec<Vec<u8>>,
    receipts: Vec<Option<Receipt>>,
    replies: Vec<oneshot::Sender<Result<bool>>>,
}

impl Batch {
    fn add(&mut self, Request { writes, idempotency, token, reply, .. }: Request) {
        self.receipts.push(Receipt::of(&writes, token));
        let writes: Vec<_> = writes.into_iter().map(|write| self.describe(write)).collect();
        let mut request = json!({"token": token, "writes": writes});
        if let Some(IdempotencyRecord { key, seal, reply, about }) = idempotency {
            let item = self.keep([(seal.0.to_vec(), reply.into_bytes())]);
            request["memo"] =
                json!({"key": key, "item": item, "about": about, "lifetime_ms": millis(IdempotencyRecord::LIFETIME)});
        }
        self.requests.push(request);
        self.replies.push(reply);
    }

    /// Adds to the two arrays, and returns the position of the first new item, from 1.
    fn keep(&mut self, items: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> usize {
        let first = self.envelopes.len() + 1;
        for (envelope, payload) in items {
            self.envelopes.push(envelope);
            self.payloads.push(payload);
        }
        first
    }

    fn describe(
        &mut self,
        Write {
            journal,
            at,
            secret,
            parent,
            term,
            erases,
            entries,
            time,
            bookmark,
            listing,
            lease,
            chunks,
            incidents,
            notices,
        }: Write,
    ) -> Json {
        let (count, item) = (entries.len(), self.keep(entries));
        let mut write = json!({"name": journal, "at": at, "item": item, "count": count, "time": time, "bookmark": bookmark, "term": term});
        // A fork locks its parent, so that this is not erased meanwhile.
        self.names.extend(parent.iter().map(|parent| parent.0.clone()));
        if erases {
            write["erases"] = hex::encode(secret).into();
        }
        match at > Seq(0) && parent.is_none() {
            true => write["expect"] = json!(at),
            false => (write["secret"], write["parent"]) = (hex::encode(secret).into(), json!(parent)),
        }
        match listing {
            Some(Listing::Run(it)) => {
                write["run"] = json!({
                    "agent": it.agent, "queue": it.queue, "starter": it.starter, "status": it.standing.status,
                    "waits": it.standing.waits, "leased": it.leased, "due": it.due.map(|due| bounded(due.max(time).0)),
                    "since": it.due.filter(|due| *due <= time).map(|_| time), "root": it.root, "spent": it.spent,
                });
            }
            Some(Listing::Record(it)) => {
                write["record"] = json!({
                    "name": journal.parts().1, "status": it.status, "principal": it.principal, "performer": it.performer,
                    "principal_due": it.turns.0.then_some(&it.principal),
                    "performer_due": it.turns.1.then_some(&it.performer), "parent": it.parent,
                    "expires_ms": it.expires.map(|at| bounded(at.0)), "stalls_ms": it.stalls.map(|at| bounded(at.0)),
                    "due_ms": it.due.map(|at| bounded(at.0)),
                });
            }
            None => {}
        }
        if let Some(lease) = lease {
            write["lease"] = json!({"epoch": lease.epoch, "ttl_ms": millis(lease.ttl)});
        }
        if !chunks.is_empty() {
            let describe = |Chunks { end, data }| json!({"end": bounded(end), "item": self.keep([(Vec::new(), data)])});
            write["chunks"] = chunks.into_iter().map(describe).collect();
        }
        if !incidents.is_empty() {
            write["incidents"] = json!(incidents);
        }
        if !notices.is_empty() {
            let item = self.keep(notices.into_iter().map(|notice| (Vec::new(), notice.into_bytes())));
            write["notices"] =
                json!({"item": item, "last": self.payloads.len(), "lifetime_ms": millis(NOTICE_LIFETIME)});
        }
        self.names.push(journal.0);
        write
    }

    /// Makes the requests, and answers them. None is made if the database cannot vouch for what it is asked to.
    async fn commit(self, pool: &Pool, deadline: Instant, vouched: Option<Vouched>) {
        let sent = self.send(pool, deadline, vouched.as_ref()).await;
        let vouched = vouched.unwrap_or_default();
        let made = pool.acknowledged.unless_refused(&vouched, sent);
        let made = made.map(|made| made.unwrap_or_else(|| vec![false; self.replies.len()]));
        let mut receipts = made.iter().flatten().zip(self.receipts).filter(|(made, _)| **made);
        if let Some(receipt) = receipts.find_map(|(_, receipt)| receipt) {
            pool.acknowledged.add(receipt, &vouched);
        }
        for (index, reply) in self.replies.into_iter().enumerate() {
            reply.send(made.as_ref().map(|made| made[index]).map_err(Clone::clone)).ok();
        }
    }

    async fn send(&self, pool: &Pool, deadline: Instant, vouched: Option<&Vouched>) -> Result<Vec<bool>> {
        let values: [Parameter<'_>; 4] = [
            (&self.names, Type::TEXT_ARRAY),
            (&types::Json(&self.requests), Type::JSONB),
            (&self.envelopes, Type::BYTEA_ARRAY),
            (&self.payloads, Type::BYTEA_ARRAY),
        ];
        let values: Vec<_> = values.into_iter().chain(vouched.into_iter().flat_map(Vouched::values)).collect();
        let vouch = if vouched.is_some() { "@.vouch($5, $6, $7)" } else { "NULL" };
        let sql = format!("SELECT @.append($1, $2, $3, $4), @.durably({FORMAT}), {vouch}, @.now_ms()");
        let rows = pool.query_until(deadline, &sql, &values).await?;
        let made = rows.first().and_then(|row| row.try_get::<_, Vec<bool>>(0).ok());
        made.filter(|made| made.len() == self.replies.len()).ok_or_else(|| fault::unreadable(&pool.address))
    }
}
