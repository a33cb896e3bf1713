//! Sealing: adding the ends of the journals that have grown to the tree, and signing its new head.
//!
//! An append only marks its journal. Any process may seal, and each does so shortly after its own writes. The store
//! takes new leaves only at the size that their sealer saw, so of two that race, one has sealed and one starts again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use onceward_core::{Digest, Error, Result, StoreFault};
use onceward_ledger::tree::{self, Frontier, Query};
use onceward_ledger::{Checked, Seal, SignedSeal};
use onceward_store::{Leaf, SealRow, Unsealed};

use super::term::{Notary, Term};

/// How long after a write its sealing begins, so that one sync serves all the writes of that time.
const DELAY: Duration = Duration::from_millis(800);
/// How long a process that is ending tries for. What it leaves is sealed by the next.
const PARTING: Duration = Duration::from_secs(2);
/// The most leaves in one commit.
const PAGE: usize = 1024;

/// A seal, and its note.
pub(crate) struct Sealed {
    pub(crate) seal: Seal,
    pub(crate) note: String,
}

impl Notary {
    /// Sees to it that what has been written so far is sealed, without waiting for that.
    pub(crate) fn seal_soon(self: &Arc<Self>) {
        if self.has_written.swap(true, SeqCst) {
            return;
        }
        // It must not keep a store open that everybody else has closed.
        let notary = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep(DELAY).await;
            if let Some(notary) = notary.upgrade()
                && notary.has_written.load(SeqCst)
                && notary.seal().await.is_err_and(|error| error.is_outage())
            {
                notary.seal_soon();
            }
        });
    }

    /// Seals what this process has written, and waits for any sealing that has begun.
    pub(crate) async fn wind_up(&self) {
        let last = async {
            drop(self.sealing.lock().await);
            if self.has_written.load(SeqCst) {
                self.seal().await.ok();
            }
        };
        tokio::time::timeout(PARTING, last).await.ok();
    }

    /// Seals all that was written before the call.
    pub(crate) async fn seal(&self) -> Result<Sealed> {
        let _turn = self.sealing.lock().await;
        self.has_written.store(false, SeqCst);
        let mut after = 0;
        loop {
            // In this order: a key that is still in force after both reads cannot sign beyond its retirement.
            let (row, pending) = (self.store.seal().await?, self.store.unsealed(after, PAGE).await?);
            let term = self.refresh().await?;
            let sealed = term.believe(row)?;
            let leaves = term.genuine(&pending);
            let (sealed, is_sound) = match leaves.last() {
                None => (sealed, false),
                Some(last) => match self.extend(&term, sealed.seal, &leaves).await? {
                    Some(sealed) => (sealed, Some(*last) == pending.last()),
                    None if self.latest_seal().await?.seal.size > sealed.seal.size => continue,
                    None => return Err(altered_tree()),
                },
            };
            match pending.get(PAGE - 1) {
                // Its journal may have more.
                Some(last) => after = last.number - u64::from(is_sound),
                // Somebody else may have sealed between our two reads.
                None if leaves.is_empty() => return self.latest_seal().await,
                None => return Ok(sealed),
            }
        }
    }

    /// The same, or the latest seal of a store that takes no more writes.
    pub(crate) async fn seal_if_writable(&self) -> Result<Sealed> {
        match self.seal().await {
            Err(Error::Store { fault: StoreFault::Retired | StoreFault::ReadOnly | StoreFault::Full, .. }) => {
                self.latest_seal().await
            }
            sealed => sealed,
        }
    }

    pub(crate) async fn latest_seal(&self) -> Result<Sealed> {
        let row = self.store.seal().await?;
        self.refresh().await?.believe(row)
    }

    /// Returns nothing if another sealer got there first.
    async fn extend(&self, term: &Term, was: Seal, entries: &[&Unsealed]) -> Result<Option<Sealed>> {
        let mut tree = Frontier::new(was.size, self.hashes(Query::Peaks { size: was.size }).await?);
        // Signing on from altered hashes would make them the notary's own.
        if tree.root() != was.root {
            return Err(altered_tree());
        }
        let leaf = |entry: &&Unsealed| Leaf {
            number: tree.size(),
            journal: entry.journal.clone(),
            seq: entry.seq,
            hashes: tree::pack(&tree.push(tree::leaf_hash(&entry.envelope))),
        };
        let leaves = entries.iter().map(leaf).collect();
        let sealed = term.sign(&tree);
        // Nobody sees the note unless it is synced, so no two that differ are ever given out for one size.
        Ok(self.store.extend(leaves, sealed.note.clone()).await?.then_some(sealed))
    }

    /// Answers a question about leaves that have been sealed.
    pub(crate) async fn hashes(&self, query: Query) -> Result<Vec<Digest>> {
        let leaves = self.store.leaves(query.leaves()).await?;
        let stored: BTreeMap<_, _> = leaves.iter().map(|leaf| (leaf.number, leaf.hashes.as_slice())).collect();
        query.answer(|leaf| stored.get(&leaf).copied()).ok_or_else(altered_tree)
    }
}

impl Term {
    fn sign(&self, tree: &Frontier) -> Sealed {
        let seal = Seal { ledger: self.ring.ledger(), size: tree.size(), root: tree.root() };
        Sealed { seal, note: seal.sign(&self.key) }
    }

    fn believe(&self, row: Option<SealRow>) -> Result<Sealed> {
        let Some(SealRow { size, note }) = row else { return Ok(self.sign(&Frontier::default())) };
        let signed = SignedSeal::parse(&note).filter(|signed| signed.claim.size == size).ok_or_else(altered_tree)?;
        Ok(Sealed { seal: signed.check(&self.ring, "the store's seal")?, note })
    }

    /// Those of `pending` that the notary has signed. A damaged journal stays unsealed, and holds up no other.
    fn genuine<'a>(&self, pending: &'a [Unsealed]) -> Vec<&'a Unsealed> {
        let keys = &self.ring.keys()[self.ring.charter.retired_at.len()..];
        let is_genuine =
            |it: &&Unsealed| Checked::open(&it.envelope, self.ring.ledger(), &it.journal, it.seq, Some(keys)).is_ok();
        pending.chunk_by(|a, b| a.number == b.number).flat_map(|own| own.iter().take_while(is_genuine)).collect()
    }
}

pub(crate) fn altered_tree() -> Error {
    Error::Unverified(
        "the store's tree is not the one that was sealed; get an undamaged copy, such as a backup".to_owned(),
    )
}
