//! Filling an empty store with the ledger of another that stands still, for a copy or a backup.

use onceward_core::run::Run;
use onceward_core::{Error, JournalId, Result, RunId, Seq};
use onceward_ledger::Envelope;
use onceward_protocol::{Verified, Verify};
use onceward_store::{Derived, Head, Order, SealRow, Write};

use crate::Engine;
use crate::journal::Journal;

/// How many journals, idempotency records or leaves are sent together, and how many bytes.
const PAGE: usize = 256;
const PAGE_BYTES: usize = 8 << 20;

/// One ledger and key, on two stores.
pub(crate) struct Transfer<'a> {
    pub(crate) old: &'a Engine,
    pub(crate) new: &'a Engine,
}

pub(crate) fn overtaken() -> Error {
    Error::Conflict("another copy of this store has taken over".to_owned())
}

impl Transfer<'_> {
    /// Copies everything but leases, workers and lifecycle events, and verifies the copy.
    pub(crate) async fn run(&self) -> Result<Verified> {
        let copied = self.copy_journals().await?;
        self.copy_tree().await?;
        self.old.copy_webhook_urls(self.new).await?;
        let mut after = None;
        while let records @ [.., last] = self.old.store.idempotency_records(after.as_ref(), PAGE).await?.as_slice() {
            let copies = records.iter().map(|record| self.new.store.append(Vec::new(), Some(record.clone())));
            futures_util::future::try_join_all(copies).await?;
            after = Some(last.clone());
        }
        let verified = self.new.verify(Verify {}).await?;
        if (verified.journals, verified.entries) == copied { Ok(verified) } else { Err(overtaken()) }
    }

    async fn copy_tree(&self) -> Result<()> {
        let Some(SealRow { size, note }) = self.old.store.seal().await? else { return Ok(()) };
        for first in (0..size).step_by(PAGE) {
            let leaves = self.old.store.leaves((first..size).take(PAGE).collect()).await?;
            self.new
                .store
                .extend(leaves, note.clone())
                .await?
                .then_some(())
                .ok_or_else(crate::notary::sealer::altered_tree)?;
        }
        Ok(())
    }

    /// A write that leaves a run's journal as it is.
    async fn nothing_for(&self, journal: JournalId) -> Result<Write> {
        Ok(Write { term: None, ..Journal::<Run>::load(self.old, journal).await?.hand_over() })
    }

    /// Keeps their order, which is that of lists. Returns how many journals and entries there are.
    async fn copy_journals(&self) -> Result<(u64, u64)> {
        let (mut after, mut copied) = (0, (0, 0));
        while let journals @ [.., (last, _)] =
            self.old.store.journals_by_age(Order::After(after), PAGE).await?.as_slice()
        {
            let (mut writes, mut bytes) = (Vec::new(), 0);
            for (_, id) in journals {
                let head = self.old.head_of(id).await?;
                let mut at = head.parent.as_ref().map_or(Seq(0), |(_, first)| *first);
                copied = (copied.0 + 1, copied.1 + head.len.0.saturating_sub(at.0));
                while at < head.len {
                    let write = self.page(id, &head, at).await?;
                    at.0 += write.entries.len() as u64;
                    bytes +=
                        write.entries.iter().map(|(envelope, payload)| envelope.len() + payload.len()).sum::<usize>();
                    writes.push(write);
                    // One append takes one write for each journal.
                    if at < head.len || bytes > PAGE_BYTES {
                        self.send(std::mem::take(&mut writes)).await?;
                        bytes = 0;
                    }
                }
            }
            self.send(writes).await?;
            for run in journals.iter().filter_map(|(_, id)| id.run()) {
                self.copy_stream(&run).await?;
            }
            after = *last;
        }
        Ok(copied)
    }

    async fn copy_stream(&self, run: &RunId) -> Result<()> {
        let mut cursor = 0;
        while let chunks @ [.., last] = self.old.store.chunks(run, cursor).await?.as_slice() {
            self.send(vec![Write { chunks: chunks.to_vec(), ..self.nothing_for(run.journal()).await? }]).await?;
            cursor = last.end;
        }
        Ok(())
    }

    /// Some entries from `at`, exactly as they are stored. The index is made afresh, from the fold.
    async fn page(&self, id: &JournalId, head: &Head, at: Seq) -> Result<Write> {
        let rows = self.old.store.read(id, at..head.len).await?;
        let last = rows.last().filter(|last| last.seq.0 + 1 == at.0 + rows.len() as u64);
        let header = last.and_then(|last| Envelope::parse(&last.envelope)?.header());
        let time =
            header.ok_or_else(|| Error::tampered(id, at, "it or one after it is missing or cannot be read"))?.time;
        let is_last = at.0 + rows.len() as u64 == head.len.0;
        let Derived { listing, incidents, .. } =
            if is_last { self.old.derive(id, head.len, head.erased).await? } else { Derived::default() };
        let entries = rows.into_iter().map(|row| (row.envelope, row.payload.unwrap_or_default())).collect();
        Ok(Write {
            parent: head.parent.clone().filter(|(_, first)| *first == at).map(|(parent, _)| parent),
            erases: is_last && head.erased,
            bookmark: head.bookmark,
            listing,
            incidents,
            ..Write::new(id.clone(), at, head.secret, entries, time)
        })
    }

    /// Not by way of the engine, which would begin to seal a tree that is yet to be copied.
    async fn send(&self, writes: Vec<Write>) -> Result<()> {
        let sent = writes.is_empty() || self.new.crash.append(&*self.new.store, writes, None).await?;
        if sent { Ok(()) } else { Err(overtaken()) }
    }
}
