//! Checking the tree: that its leaves are the entries, that it has the sealed root, and that it grew from a kept seal.

use onceward_core::{Digest, Error, Result};

use super::{Leaf, Manifest};
use crate::Seal;
use crate::tree::{self, Frontier};

/// The tree of a whole bundle, built afresh.
#[derive(Default)]
pub(super) struct Leaves {
    /// The leaves that entries said they were. Once the list of leaves begins, the next one is last.
    claimed: Vec<(u64, Digest)>,
    tree: Frontier,
    /// The root when the tree had the size of the kept seal.
    then: Option<Digest>,
}

impl Leaves {
    pub(super) fn claim(&mut self, leaf: (u64, Digest)) {
        self.claimed.push(leaf);
    }

    /// `has_journal` says whether the bundle has any of the leaf's journal.
    pub(super) fn see(
        &mut self,
        Leaf { journal, seq, hash }: Leaf,
        has_journal: bool,
        kept: Option<u64>,
    ) -> Result<()> {
        if self.tree.size() == 0 {
            self.claimed.sort_unstable_by(|a, b| b.cmp(a));
        }
        let problem = match self.claimed.pop().filter(|(number, _)| *number == self.tree.size()) {
            Some((_, found)) if found.0 == hash => None,
            Some(_) => Some("another entry was sealed in its place"),
            None if has_journal => Some("it was sealed, and is now missing"),
            None => Some("it was sealed, and its whole journal is now missing"),
        };
        problem.map_or(Ok(()), |problem| Err(Error::tampered(&journal, seq, problem)))?;
        self.tree.push(Digest(hash));
        self.then = self.then.or_else(|| (kept == Some(self.tree.size())).then(|| self.tree.root()));
        Ok(())
    }

    pub(super) fn finish(self, manifest: &Manifest, seal: Seal, kept: Option<Seal>) -> Result<()> {
        let (listed, size) = (self.tree.size(), seal.size);
        if manifest.whole && ((listed, self.tree.root()) != seal.head() || !self.claimed.is_empty()) {
            return Err(Error::Unverified(format!(
                "the tree's {listed} leaves are not the {size} that were sealed: entries have been removed or \
                 replaced, and their leaves with them"
            )));
        }
        let Some(kept) = kept else { return Ok(()) };
        let grew = match &manifest.proof {
            _ if kept.size > size => {
                return Err(Error::Unverified(format!(
                    "the kept seal has {} leaves and this ledger only {size}: it has been rolled back, or this copy \
                     of it is older than the seal",
                    kept.size
                )));
            }
            _ if kept.size == size || kept.size == 0 => tree::extends(seal.head(), kept.head(), &[]),
            _ if manifest.whole => self.then == Some(kept.root),
            Some(proof) if manifest.since == Some(kept.size) => tree::extends(seal.head(), kept.head(), proof),
            _ => {
                return Err(Error::Unverified(
                    "this bundle has only some journals, and no proof that ties it to the kept seal; ask for one that \
                     is exported with that --seal, or for the whole ledger"
                        .to_owned(),
                ));
            }
        };
        grew.then_some(()).ok_or_else(|| {
            Error::Unverified(format!(
                "the ledger's first {} leaves are not those of the kept seal: it has been rolled back or rewritten",
                kept.size
            ))
        })
    }
}
