//! Checking the tree: that its leaves are the entries, that it has the sealed root, and that it grew from a kept seal
//! and from what each new key took over.

use std::collections::BTreeMap;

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
    /// Its root at each of the sizes that matter.
    then: BTreeMap<u64, Option<Digest>>,
}

impl Leaves {
    pub(super) fn claim(&mut self, index: u64, hash: Digest) {
        self.claimed.push((index, hash));
    }

    /// Has the root noted when the tree comes to each of `sizes`.
    pub(super) fn watch(&mut self, sizes: impl IntoIterator<Item = u64>) {
        self.then.extend(sizes.into_iter().map(|size| (size, None)));
    }

    /// `has_journal` says whether the bundle has any of the leaf's journal.
    pub(super) fn see(&mut self, Leaf { journal, seq, hash }: Leaf, has_journal: bool) -> Result<()> {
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
        self.then.entry(self.tree.size()).and_modify(|root| *root = Some(self.tree.root()));
        Ok(())
    }

    fn had(&self, (size, root): (u64, Digest)) -> bool {
        self.then.get(&size) == Some(&Some(root))
    }

    /// `retired_at` has the head of the tree at each retirement of a key.
    pub(super) fn finish(
        self,
        manifest: &Manifest,
        seal: Seal,
        kept: Option<Seal>,
        retired_at: &[(u64, Digest)],
    ) -> Result<()> {
        let (listed, size) = (self.tree.size(), seal.size);
        if manifest.whole && ((listed, self.tree.root()) != seal.head() || !self.claimed.is_empty()) {
            return Err(Error::Unverified(format!(
                "the tree's {listed} leaves are not the {size} that were sealed: entries have been removed or \
                 replaced, and their leaves with them"
            )));
        }
        for (at, then) in retired_at.iter().enumerate() {
            let is_proved = manifest.retirements.get(at).is_some_and(|it| tree::extends(seal.head(), *then, it));
            if !self.had(*then) && !is_proved {
                return Err(Error::Unverified(format!(
                    "the ledger's first {} leaves are not those that a new key took over: it has been rolled back, or \
                     rewritten with a retired key",
                    then.0
                )));
            }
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
            _ if manifest.whole => self.had(kept.head()),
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
