//! Adding to a journal's chain, and checking a stretch of it.

use onceward_core::{Digest, Entry, Error, Event, JournalId, Result, Seq, Timestamp};

use crate::payload::{read_whole, write_whole};
use crate::{Envelope, FORMAT, Header, LedgerId, NotaryKey, Packer, PublicKey, Secret};

/// The fixed facts of one journal.
#[derive(Clone)]
pub struct Chain {
    /// The ledger that it is in.
    pub ledger: LedgerId,
    /// Its name.
    pub journal: JournalId,
    /// The secret from which its salts derive.
    pub secret: Secret,
}

/// The end of a chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tip {
    /// The position of the next entry.
    pub next: Seq,
    /// The hash of the last envelope.
    pub hash: Option<Digest>,
    /// The time of the last entry.
    pub time: Timestamp,
}

/// An entry as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signed {
    /// The signed part.
    pub envelope: Vec<u8>,
    /// The erasable part.
    pub payload: Vec<u8>,
}

/// An envelope that is known to be the notary's, and to be in its place.
#[derive(Clone, Debug)]
pub struct Checked {
    /// What it signs.
    pub header: Header,
    /// Its hash.
    pub hash: Digest,
}

impl Checked {
    /// Reads the envelope that is stored at a place. If `signers` are given, one must have signed it, and this says
    /// which.
    pub fn open(
        envelope: &[u8],
        ledger: LedgerId,
        journal: &JournalId,
        seq: Seq,
        signers: Option<&[PublicKey]>,
    ) -> Result<(Self, Option<usize>)> {
        let bad = |reason: &str| Error::tampered(journal, seq, reason);
        let envelope = Envelope::parse(envelope).ok_or_else(|| bad("its envelope cannot be read"))?;
        let signer = signers.map(|keys| envelope.signer(keys).ok_or_else(|| bad("its signature is not the notary's")));
        let signer = signer.transpose()?;
        if let Some(format) = envelope.format().filter(|format| *format > FORMAT) {
            return Err(Error::newer_format(format_args!("entry {seq} of {journal} is in format {format}")));
        }
        let header = envelope.header().ok_or_else(|| bad("its envelope lacks a field"))?;
        if header.ledger != ledger {
            return Err(bad("it was signed for another ledger"));
        }
        if (&header.journal, header.seq) != (journal, seq) {
            return Err(bad(&format!("in its place is what was signed as entry {} of {}", header.seq, header.journal)));
        }
        Ok((Self { header, hash: envelope.hash }, signer))
    }

    pub(crate) fn check_link(&self, prev: Option<Digest>) -> Result<()> {
        match self.header.prev == prev {
            true => Ok(()),
            false => {
                Err(Error::tampered(&self.header.journal, self.header.seq, "it does not follow the entry before it"))
            }
        }
    }

    /// The entry, given a stored payload that borrows from no other. A stranger may have signed it, so its text may
    /// have no more than `most` bytes.
    pub(crate) fn standalone_entry(&self, payload: &[u8], most: usize) -> Result<Entry> {
        let unreadable = || Error::tampered(&self.header.journal, self.header.seq, "its payload cannot be read");
        self.entry(&read_whole(payload, most).ok_or_else(unreadable)?)
    }

    /// The end of the chain, if this is its last entry.
    pub fn tip(&self) -> Tip {
        Tip { next: self.header.seq.next(), hash: Some(self.hash), time: self.header.time }
    }

    /// The entry, given the text of its payload.
    pub fn entry(&self, payload: &str) -> Result<Entry> {
        let Header { seq, time, kind, actor, principal, epoch, settles, .. } = &self.header;
        let draft = onceward_core::Draft { epoch: *epoch, settles: *settles, event: Event::parse(kind, payload)? };
        Ok(draft.stamp(*seq, *time, actor, principal))
    }
}

impl Chain {
    /// Packs, commits to and signs `entry`, and moves `tip` on to it.
    pub fn extend(&self, tip: &mut Tip, entry: &Entry, packer: &mut Packer, key: &NotaryKey) -> Result<Signed> {
        // Only a run repeats itself. Other payloads stand alone, so that a verifier need keep none to read the next.
        let text = entry.event.payload()?.into_bytes();
        let payload = if self.journal.parts().0 == "run" { packer.pack(entry.seq, text) } else { write_whole(&text) };
        let header = Header {
            ledger: self.ledger,
            journal: self.journal.clone(),
            seq: entry.seq,
            prev: tip.hash,
            time: entry.time,
            kind: entry.event.kind().to_owned(),
            actor: entry.actor.clone(),
            principal: entry.principal.clone(),
            epoch: entry.epoch,
            settles: entry.settles,
            commitment: self.secret.commit(&self.journal, entry.seq, &payload),
        };
        let envelope = header.sign(key);
        *tip = Checked { header, hash: Digest::of(&envelope) }.tip();
        Ok(Signed { envelope, payload })
    }

    /// Checks consecutive entries from `first`, given as envelopes and payloads. `prev` is the hash of the envelope
    /// before them, if that has been read.
    ///
    /// The last signature vouches for all the entries that are chained to it, so the others are checked only if
    /// `every_signature` is set, or in order to name the first bad entry.
    pub fn check(
        &self,
        keys: &[PublicKey],
        first: Seq,
        prev: Option<Digest>,
        stored: &[(&[u8], Option<&[u8]>)],
        every_signature: bool,
    ) -> Result<Vec<Checked>> {
        let mut checked: Vec<Checked> = Vec::with_capacity(stored.len());
        for (seq, (envelope, payload)) in (first.0..).map(Seq).zip(stored) {
            let signer = (every_signature || checked.len() + 1 == stored.len()).then_some(keys);
            match self.check_one(signer, seq, checked.last().map(|last| last.hash).or(prev), envelope, *payload) {
                Ok(entry) => checked.push(entry),
                Err(_) if !every_signature => return self.check(keys, first, prev, stored, true),
                Err(error) => return Err(error),
            }
        }
        Ok(checked)
    }

    fn check_one(
        &self,
        signers: Option<&[PublicKey]>,
        seq: Seq,
        prev: Option<Digest>,
        envelope: &[u8],
        payload: Option<&[u8]>,
    ) -> Result<Checked> {
        let (checked, _) = Checked::open(envelope, self.ledger, &self.journal, seq, signers)?;
        if prev.is_some() {
            checked.check_link(prev)?;
        }
        self.check_payload(&checked, payload).map(|()| checked)
    }

    pub(crate) fn check_payload(&self, Checked { header, .. }: &Checked, payload: Option<&[u8]>) -> Result<()> {
        let bad = |reason: &str| Error::tampered(&self.journal, header.seq, reason);
        let payload = payload.ok_or_else(|| bad("its payload is missing"))?;
        match self.secret.commit(&self.journal, header.seq, payload) == header.commitment {
            true => Ok(()),
            false => Err(bad("its payload is not the one that was signed")),
        }
    }
}
