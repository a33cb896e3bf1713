//! Where a journal's entries are stored. A fork stores only its own: the earlier ones stay in its ancestors' journals.

use onceward_core::{Error, JournalId, Result, RunId, Seq};
use onceward_ledger::{Chain, Secret};
use onceward_store::Head;

use crate::Engine;

/// A journal and then its ancestors, each with the first entry that it stores.
#[derive(Clone)]
pub(crate) struct Lineage(Vec<(Chain, Seq)>);

impl Lineage {
    /// Follows the store's pointers to ancestors, and checks each against the hash that the fork's first entry signs.
    pub(crate) async fn trace(engine: &Engine, journal: JournalId, head: &Head) -> Result<Self> {
        engine.notary.term_from(head.term).await?;
        let (mut lineage, mut head, mut journal, mut passed) = (Self(Vec::new()), head.clone(), journal, Vec::new());
        loop {
            let chain = Chain { ledger: engine.ledger, journal: journal.clone(), secret: Secret(head.secret) };
            let first = head.parent.as_ref().map_or(Seq(0), |(_, first)| *first);
            match lineage.0.last() {
                None => lineage.0.push((chain, first)),
                Some((child, child_first)) => {
                    let broken = || Error::tampered(&child.journal, *child_first, "it does not follow its parent");
                    let before =
                        Seq(child_first.0.checked_sub(1).filter(|_| !passed.contains(&journal)).ok_or_else(broken)?);
                    // A fork of a fork may go on from an entry that both have from further up.
                    if before >= first {
                        let (last, next) =
                            (check(engine, &chain, before).await?, check(engine, child, *child_first).await?);
                        (next.header.prev == Some(last.hash)).then_some(()).ok_or_else(broken)?;
                        lineage.0.push((chain, first));
                    }
                }
            }
            // An erased journal needs nothing of its ancestors, which may have been erased too.
            let Some((parent, _)) = head.parent.filter(|_| !(head.erased && passed.is_empty())) else {
                return Ok(lineage);
            };
            head = engine.head_of(&parent).await?;
            passed.push(std::mem::replace(&mut journal, parent));
        }
    }

    /// The journal itself.
    pub(crate) fn own(&self) -> &Chain {
        &self.0[0].0
    }

    /// The first entry that it stores itself.
    pub(crate) fn first(&self) -> Seq {
        self.0[0].1
    }

    /// The run and its ancestors, each with the position at which the next one takes over.
    pub(crate) fn runs(&self) -> Vec<(RunId, Seq)> {
        self.0.iter().filter_map(|(chain, first)| Some((chain.journal.run()?, self.holder_of(*first).1))).collect()
    }

    /// The journal that stores entry `seq`, and the position at which the next one takes over.
    pub(crate) fn holder_of(&self, seq: Seq) -> (&Chain, Seq) {
        let at = self.0.iter().position(|(_, first)| *first <= seq).unwrap_or(0);
        (&self.0[at].0, at.checked_sub(1).map_or(Seq(u64::MAX), |child| self.0[child].1))
    }
}

async fn check(engine: &Engine, chain: &Chain, seq: Seq) -> Result<onceward_ledger::Checked> {
    let rows = engine.store.read(&chain.journal, seq..seq.next()).await?;
    let stored: Vec<_> = rows.iter().map(|row| (row.envelope.as_slice(), row.payload.as_deref())).collect();
    let checked = chain.check(engine.notary.term().ring.keys(), seq, None, &stored, true)?.pop();
    checked.ok_or_else(|| Error::tampered(&chain.journal, seq, "it is missing"))
}
