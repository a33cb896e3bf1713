//! Idempotency keys. A request's reply is worked out before its commit and stored in it, so there is never a write
//! without its reply, or a reply without its write.

use onceward_core::{Digest, Error, JournalId, Result, json};
use onceward_protocol::{Backend, Operation, Reply, wire};
use onceward_store::{Hint, IdempotencyRecord, Write};
use serde::Serialize;

use crate::Engine;
use crate::notary::witness::Sighting;

/// A request that may be sent again.
#[derive(Clone, Copy)]
pub(crate) struct Repeatable {
    key: Digest,
    request: Digest,
}

impl Engine {
    /// Carries out `operation`, unless it has been under this key. Also returns whether it had.
    pub(crate) async fn execute_once(&self, operation: Operation, key: &str) -> Result<(Reply, bool)> {
        self.limits.check_name("Idempotency-Key", key)?;
        let row = operation.row();
        self.authorize(&operation)?;
        let key = self.key.hash_key("idempotency", &[&self.caller.name, key]);
        let request = self.key.hash_key("request", &[row.name, &wire::body(&operation)?]);
        let engine = self.with_idempotency(key, request);
        engine.unless_answered(|reply| wire::named::<Reply>(row.name, reply), engine.execute(operation)).await
    }

    /// An engine that stores its reply to `request` under `key`.
    pub(crate) fn with_idempotency(&self, key: Digest, request: Digest) -> Self {
        Self { repeatable: Some(Repeatable { key, request }), ..self.clone() }
    }

    /// Returns the stored reply to this engine's request, or else does the `work`. Also returns whether it was stored.
    pub(crate) async fn unless_answered<T>(
        &self,
        read: impl Fn(&str) -> Result<T>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, bool)> {
        if let Some(reply) = self.stored_reply().await? {
            return Ok((read(&reply)?, true));
        }
        match work.await {
            Ok(reply) => Ok((reply, false)),
            // It may have been refused because its twin got there first.
            Err(error) => Ok((read(&self.stored_reply().await?.ok_or(error)?)?, true)),
        }
    }

    async fn stored_reply(&self) -> Result<Option<String>> {
        let Some(repeatable) = self.repeatable else { return Ok(None) };
        match self.store.idempotency_record(repeatable.key).await? {
            Some(record) if record.reply.is_empty() => {
                Err(Error::Erased(format!("that request was carried out, and {} has since been erased", record.about)))
            }
            Some(record) if record.seal != self.seal(repeatable, &record.reply) => Err(Error::KeyReused),
            record => Ok(record.map(|record| record.reply)),
        }
    }

    /// An idempotency record is not signed, so this also shows that the reply is ours.
    fn seal(&self, Repeatable { key, request }: Repeatable, reply: &str) -> Digest {
        self.key.hash_key("reply", &[&key.to_string(), &request.to_string(), reply])
    }

    /// What to store with the commit that answers the request, if it has a key.
    pub(crate) fn idempotency_record_of(
        &self,
        about: JournalId,
        reply: &impl Serialize,
    ) -> Result<Option<IdempotencyRecord>> {
        let Some(repeatable) = self.repeatable else { return Ok(None) };
        let reply = json::write(reply)?;
        Ok(Some(IdempotencyRecord { key: repeatable.key, seal: self.seal(repeatable, &reply), reply, about }))
    }

    /// Syncs `writes` and the request's record. Returns `false` if a journal has grown, and they must be decided again.
    pub(crate) async fn append(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        let key = idempotency.as_ref().map(|idempotency| idempotency.key);
        if writes.is_empty() && key.is_none() {
            return Ok(true);
        }
        if self.commit(writes, idempotency).await? {
            return Ok(true);
        }
        self.heed_setback().await?;
        // It may be the term that has moved.
        self.notary.refresh().await?;
        match key {
            Some(key) if self.store.idempotency_record(key).await?.is_some() => Err(Error::KeyReused),
            _ => Ok(false),
        }
    }

    /// The same, without finding out why it returns `false`.
    pub(crate) async fn commit(&self, writes: Vec<Write>, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        let sighting = self.witness.as_ref().and_then(|witness| Some((witness, Sighting::of(self.ledger, &writes)?)));
        let append = |writes| match self.is_patient {
            true => self.store.append_patiently(writes, idempotency),
            false => self.store.append(writes, idempotency),
        };
        let hints = Hint::of(&writes);
        let made = self.crash.around(writes, append).await;
        if made == Ok(true) && !hints.is_empty() {
            self.watcher.hear(&hints);
            self.store.announce(&hints);
        }
        if let (Ok(true), Some((witness, sighting))) = (&made, sighting) {
            witness.note(&sighting);
        }
        if made != Ok(false) {
            self.notary.seal_soon();
        }
        made
    }
}
