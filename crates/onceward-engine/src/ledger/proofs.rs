//! The operations that give seals, and proofs under them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use onceward_core::{Error, Result, Seq};
use onceward_ledger::tree::Query;
use onceward_protocol::{Consistency, Inclusion, LatestSeal, ProveConsistency, ProveInclusion, SealView};
use onceward_store::LEAF_EVERY;

use crate::Engine;

/// The size that is asked for, if the tree has had it.
fn size_within(asked: Option<u64>, seal: &SealView) -> Result<u64> {
    let size = Some(asked.unwrap_or(seal.size)).filter(|size| *size <= seal.size);
    size.ok_or_else(|| Error::field("/size", format!("the tree has only {} leaves", seal.size)))
}

impl Engine {
    pub(crate) async fn seal_view(&self, LatestSeal {}: LatestSeal) -> Result<SealView> {
        let sealed = self.notary.seal_if_writable().await?;
        let (term, seal) = (self.notary.term(), sealed.seal);
        Ok(SealView {
            note: sealed.note,
            ledger: seal.ledger.to_string(),
            size: seal.size,
            root: seal.root,
            public_key: term.ring.current().to_string(),
            verifier_key: seal.verifier_key(term.ring.current()),
        })
    }

    pub(crate) async fn prove_inclusion(
        &self,
        ProveInclusion { journal, seq, size }: ProveInclusion,
    ) -> Result<Inclusion> {
        let seal = self.seal_view(LatestSeal {}).await?;
        let size = size_within(size, &seal)?;
        let absent = || Error::NotFound(format!("the tree of {size} leaves has no entry {seq} of {:.600}", journal.0));
        let leaves = self.store.leaves_of(&journal, seq..Seq(seq.0.saturating_add(LEAF_EVERY))).await?;
        let (last, leaf) = leaves.first().copied().filter(|(_, leaf)| *leaf < size).ok_or_else(absent)?;
        let (mut envelopes, mut next) = (Vec::new(), seq);
        while next <= last {
            // An entry that a fork shares is in its parent's journal.
            let rows = self.store.read(&journal, next..last.next()).await?;
            next.0 += rows.first().filter(|row| row.seq == next).map(|_| rows.len() as u64).ok_or_else(absent)?;
            envelopes.extend(rows.iter().map(|row| STANDARD.encode(&row.envelope)));
        }
        Ok(Inclusion {
            envelopes,
            leaf,
            size,
            hashes: self.notary.hashes(Query::Inclusion { leaf, size }).await?,
            seal,
        })
    }

    pub(crate) async fn prove_consistency(
        &self,
        ProveConsistency { from, size }: ProveConsistency,
    ) -> Result<Consistency> {
        let seal = self.seal_view(LatestSeal {}).await?;
        let size = size_within(size, &seal)?;
        if from > size {
            let why = format!("the tree has only {size} leaves; if a seal has more, the ledger has been rolled back");
            return Err(Error::field("/from", why));
        }
        Ok(Consistency { from, size, hashes: self.notary.hashes(Query::Consistency { from, size }).await?, seal })
    }
}
