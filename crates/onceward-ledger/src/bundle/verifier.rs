//! Verifying a bundle as it comes.
//!
//! Nearly all the work is in signatures, and each stands alone. So frames are gathered in batches, whose entries are
//! opened on all cores and then followed in order.

use std::num::NonZero;
use std::sync::Arc;

use onceward_core::{Error, JournalId, Limits, Result, Seq};

use super::cutter::{Cutter, malformed};
use super::journals::{Journals, Opened};
use super::leaves::Leaves;
use super::{Entry, Frame, Journal, Leaf, Manifest, Verified};
use crate::{Chain, Checked, PublicKey, Ring, Secret, SignedSeal, tree};

/// A batch is checked once it has this many frames, or this many bytes.
const BATCH_FRAMES: usize = 8192;
const BATCH_BYTES: usize = 16 << 20;
/// Fewer entries than this are not worth a thread.
const MIN_SHARE: usize = 64;

/// What the verifier's user has from elsewhere than the bundle.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trust {
    /// A key that the notary has, or has had.
    pub key: Option<PublicKey>,
    /// Whether that key was read from the notary's own key file, and so is known to be the notary's in any event.
    pub is_own: bool,
    /// A seal that was kept.
    pub seal: Option<SignedSeal>,
}

/// Checks one bundle. It is of no more use after an error.
pub struct Verifier {
    trust: Trust,
    most_bytes: usize,
    cutter: Cutter,
    manifest: Option<(Manifest, SignedSeal)>,
    ring: Option<Ring>,
    /// The journal that the next entry is in, and its position.
    place: Option<(Arc<Journal>, Seq)>,
    /// Whether the list of leaves has begun.
    in_leaves: bool,
    batch: Vec<Item>,
    batch_bytes: usize,
    journals: Journals,
    leaves: Leaves,
}

enum Item {
    Journal(Arc<Journal>),
    Entry(Arc<Journal>, Seq, Entry),
    Leaf(Leaf),
}

impl Verifier {
    /// Makes one that refuses an entry which could not have been written under `limits`.
    pub fn new(trust: Trust, limits: &Limits) -> Self {
        let most_bytes = limits.entry_bytes();
        Self {
            trust,
            most_bytes,
            cutter: Cutter::new(most_bytes),
            manifest: None,
            ring: None,
            place: None,
            in_leaves: false,
            batch: Vec::new(),
            batch_bytes: 0,
            journals: Journals::default(),
            leaves: Leaves::default(),
        }
    }

    /// Takes the next bytes of the bundle.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        self.cutter.feed(bytes);
        loop {
            match self.cutter.next().and_then(|cut| cut.map(|(frame, bytes)| self.queue(frame, bytes)).transpose()) {
                Ok(None) => return Ok(()),
                Ok(Some(())) if self.batch.len() < BATCH_FRAMES && self.batch_bytes < BATCH_BYTES => {}
                Ok(Some(())) => self.check_batch()?,
                // Something before it may be wrong too, and it is the first that is wanted.
                Err(error) => return self.check_batch().and(Err(error)),
            }
        }
    }

    /// Makes the checks that are left once all of the bundle has come.
    pub fn finish(mut self) -> Result<Verified> {
        self.check_batch()?;
        let is_signed_by = self.cutter.end()?;
        let ((manifest, seal), ring) = self.manifest.zip(self.ring).ok_or_else(|| malformed("it has no journal"))?;
        if let Some(key) = self.trust.key.as_ref().filter(|key| !ring.keys().contains(key)) {
            let signer = ring.current();
            return Err(Error::Unverified(format!(
                "this ledger's notary is {signer}, and has never had the key {key}"
            )));
        }
        if ring.charter.is_rotating() && !self.trust.is_own && self.trust.key.as_ref() == Some(ring.current()) {
            return Err(Error::Unverified(
                "the pinned key has not confirmed what it took over: its rotation was cut short, or has been removed \
                 by somebody with the previous key"
                    .to_owned(),
            ));
        }
        let (tally, seal) = (self.journals.finish()?, seal.check(&ring, "the latest seal")?);
        let kept = self.trust.seal.as_ref().map(|kept| kept.check(&ring, "the kept seal")).transpose()?;
        self.leaves.finish(&manifest, seal, kept, &ring.charter.retired_at)?;
        match is_signed_by(ring.current()) {
            true => Ok(Verified::new(&ring, seal, manifest.whole, &self.trust, tally)),
            false => Err(Error::Unverified("the bundle has been changed since its notary signed it".to_owned())),
        }
    }

    fn queue(&mut self, frame: Frame, bytes: usize) -> Result<()> {
        let whole = self.manifest.as_ref().map(|(manifest, _)| manifest.whole);
        let item = match (frame, whole, &mut self.place) {
            (Frame::Manifest(manifest), None, _) => {
                let seal = SignedSeal::parse(&manifest.seal).ok_or_else(|| malformed("its seal cannot be read"))?;
                self.manifest = Some((manifest, seal));
                return Ok(());
            }
            (Frame::Journal(head), Some(_), place) if !self.in_leaves => {
                if self.ring.is_none() && (place.is_some() || head.name != JournalId::ledger()) {
                    return Err(Error::tampered(&JournalId::ledger(), Seq(0), "it is missing"));
                }
                let head = Arc::new(head);
                *place = Some((Arc::clone(&head), head.first));
                Item::Journal(head)
            }
            (Frame::Entry(entry), _, Some((head, next))) if !self.in_leaves => {
                let (envelope, payload) = (&entry.envelope, entry.payload.as_deref());
                match &mut self.ring {
                    None => self.ring = Some(Ring::begin(Secret(head.secret), envelope, payload)?),
                    Some(ring) if head.name == ring.chain.journal => ring.extend(envelope, payload)?,
                    Some(_) => {}
                }
                Item::Entry(Arc::clone(head), std::mem::replace(next, next.next()), entry)
            }
            (Frame::Leaf(leaf), Some(true), _) if self.ring.is_some() => {
                if !std::mem::replace(&mut self.in_leaves, true) {
                    let retirements = self.ring.iter().flat_map(|ring| &ring.charter.retired_at).map(|(size, _)| *size);
                    self.leaves.watch(retirements.chain(self.trust.seal.as_ref().map(|kept| kept.claim.size)));
                }
                Item::Leaf(leaf)
            }
            _ => return Err(malformed("its parts are out of order")),
        };
        self.batch.push(item);
        self.batch_bytes += bytes;
        Ok(())
    }

    fn check_batch(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        let mut opened = self.open_all(&batch).into_iter();
        self.batch_bytes = 0;
        for item in batch {
            match item {
                Item::Journal(head) => self.journals.begin(Arc::unwrap_or_clone(head))?,
                Item::Entry(head, _, Entry { payload, .. }) => {
                    let entry = opened.next().ok_or_else(|| malformed("it has an entry of no ledger"))??;
                    entry.leaf.into_iter().for_each(|(index, hash)| self.leaves.claim(index, hash));
                    // Only now is it unpacked: a batch of small payloads could unpack to any size.
                    let content = payload.filter(|_| head.name.parts().0 == "record");
                    let content = content.map(|it| entry.checked.standalone_entry(&it, self.most_bytes)).transpose()?;
                    self.journals.see(entry, content)?;
                }
                Item::Leaf(leaf) => {
                    self.journals.close()?;
                    let has_journal = self.journals.has(&leaf.journal);
                    self.leaves.see(leaf, has_journal)?;
                }
            }
        }
        Ok(())
    }

    fn open_all(&self, batch: &[Item]) -> Vec<Result<Opened>> {
        let Some(((manifest, seal), ring)) = self.manifest.as_ref().zip(self.ring.as_ref()) else { return Vec::new() };
        let opener = Opener { ring, seal: (!manifest.whole).then_some(seal) };
        let open = |share: &[Item]| -> Vec<_> {
            let open = |item: &Item| {
                if let Item::Entry(head, seq, it) = item { Some(opener.open(head, *seq, it)) } else { None }
            };
            share.iter().filter_map(open).collect()
        };
        if batch.len() <= MIN_SHARE {
            return open(batch);
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        std::thread::scope(|scope| {
            let shares = batch.chunks(batch.len().div_ceil(cores).max(MIN_SHARE));
            let threads: Vec<_> = shares.map(|share| scope.spawn(|| open(share))).collect();
            threads
                .into_iter()
                .flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }
}

/// The checks that an entry can have by itself.
struct Opener<'a> {
    ring: &'a Ring,
    /// The seal that leaves must be proved under, unless all of them will be listed.
    seal: Option<&'a SignedSeal>,
}

impl Opener<'_> {
    fn open(&self, head: &Journal, seq: Seq, Entry { envelope, payload, leaf, proof }: &Entry) -> Result<Opened> {
        let chain = Chain { ledger: self.ring.ledger(), journal: head.name.clone(), secret: Secret(head.secret) };
        let (checked, signer) = Checked::open(envelope, chain.ledger, &head.name, seq, Some(self.ring.keys()))?;
        if payload.is_some() {
            chain.check_payload(&checked, payload.as_deref())?;
        }
        if let Some((leaf, seal)) = leaf.zip(self.seal)
            && !proof.as_ref().is_some_and(|proof| tree::includes(seal.claim.head(), leaf, envelope, proof))
        {
            return Err(Error::tampered(&head.name, seq, "its proof does not lead to the seal"));
        }
        Ok(Opened {
            retired_at: signer.and_then(|key| self.ring.charter.retired_at.get(key)).map(|(leaves, _)| *leaves),
            has_payload: payload.is_some(),
            leaf: leaf.map(|leaf| (leaf, tree::leaf_hash(envelope))),
            checked,
        })
    }
}
