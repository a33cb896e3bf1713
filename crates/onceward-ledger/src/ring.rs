//! Learning the notary's keys from the ledger's own journal, each of whose entries is signed by the key then in force.

use onceward_core::charter::Charter;
use onceward_core::{Error, Event, Fold, JournalId, Result, Seq};

use crate::{Chain, Checked, Envelope, LedgerId, PublicKey, Secret, Tip};

/// The most text in one entry of that journal.
const MAX_TEXT_BYTES: usize = 64 << 10;

/// The ledger's own journal, as far as it has been read. It vouches only for itself: to know that it is the right one,
/// find a key that you trust in it.
#[derive(Clone)]
pub struct Ring {
    /// The journal.
    pub chain: Chain,
    /// Its end.
    pub tip: Tip,
    /// What it adds up to.
    pub charter: Charter,
    /// Never empty.
    keys: Vec<PublicKey>,
}

impl Ring {
    /// Reads the first entry, under the key that it names itself.
    pub fn begin(secret: Secret, envelope: &[u8], payload: Option<&[u8]>) -> Result<Self> {
        let journal = JournalId::ledger();
        let unchecked = || {
            let envelope = Envelope::parse(envelope)?;
            let claimed = Checked { header: envelope.header()?, hash: envelope.hash };
            match claimed.standalone_entry(payload?, MAX_TEXT_BYTES).ok()?.event {
                Event::LedgerCreated { public_key, .. } => {
                    Some((claimed.header.ledger, PublicKey::from_hex(&public_key)?))
                }
                _ => None,
            }
        };
        let (ledger, key) = unchecked().ok_or_else(|| Error::tampered(&journal, Seq(0), "it cannot be read"))?;
        let chain = Chain { ledger, journal, secret };
        let mut ring = Self { chain, tip: Tip::default(), charter: Charter::default(), keys: vec![key] };
        ring.extend(envelope, payload).map(|()| ring)
    }

    /// Reads the next entry.
    pub fn extend(&mut self, envelope: &[u8], payload: Option<&[u8]>) -> Result<()> {
        let (signer, Tip { next, hash, .. }) = (std::slice::from_ref(self.current()), self.tip);
        let bad = |reason| Error::tampered(&self.chain.journal, next, reason);
        for checked in self.chain.check(signer, next, hash, &[(envelope, payload)], true)? {
            let entry = checked.standalone_entry(payload.unwrap_or_default(), MAX_TEXT_BYTES)?;
            self.charter.apply(&entry).map_err(bad)?;
            if let Event::LedgerRotated { public_key } = &entry.event {
                self.keys.push(PublicKey::from_hex(public_key).ok_or_else(|| bad("it names no key"))?);
            }
            self.tip = checked.tip();
        }
        Ok(())
    }

    /// The ledger.
    pub fn ledger(&self) -> LedgerId {
        self.chain.ledger
    }

    /// Every key that the notary has had, oldest first.
    pub fn keys(&self) -> &[PublicKey] {
        &self.keys
    }

    /// The key that signs now.
    pub fn current(&self) -> &PublicKey {
        &self.keys[self.keys.len() - 1]
    }

    /// The keys before that one, as text.
    pub fn earlier(&self) -> Vec<String> {
        self.charter.keys[..self.keys.len() - 1].to_vec()
    }
}
