//! Seals: heads of the tree, as checkpoints (c2sp.org/tlog-checkpoint) in signed notes (c2sp.org/signed-note).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use onceward_core::{Digest, Error, Result};

use crate::{LedgerId, NotaryKey, PublicKey, Ring, tree};

/// What a note's key begins with if it is Ed25519.
const ED25519: u8 = 1;

/// A head of a ledger's tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal {
    /// The ledger.
    pub ledger: LedgerId,
    /// How many leaves the tree has.
    pub size: u64,
    /// Its root hash.
    pub root: Digest,
}

impl Seal {
    /// The note in which `key` signs it.
    pub fn sign(&self, key: &NotaryKey) -> String {
        let origin = self.origin();
        let text = format!("{origin}\n{}\n{}\n", self.size, STANDARD.encode(self.root.0));
        let signature = [&self.key_id(key.public())[..], &key.sign(text.as_bytes())].concat();
        format!("{text}\n\u{2014} {origin} {}\n", STANDARD.encode(signature))
    }

    /// `key`, in the form that libraries for signed notes take.
    pub fn verifier_key(&self, key: &PublicKey) -> String {
        let typed = STANDARD.encode([&[ED25519], &key.bytes()[..]].concat());
        format!("{}+{}+{typed}", self.origin(), hex::encode(self.key_id(key)))
    }

    /// Its size and root.
    pub fn head(&self) -> (u64, Digest) {
        (self.size, self.root)
    }

    fn origin(&self) -> String {
        format!("onceward/{}", self.ledger)
    }

    fn key_id(&self, key: &PublicKey) -> [u8; 4] {
        let [a, b, c, d, ..] = Digest::of(&[self.origin().as_bytes(), &[b'\n', ED25519], key.bytes()].concat()).0;
        [a, b, c, d]
    }
}

/// A seal that has been read, and not yet believed.
#[derive(Clone, Debug)]
pub struct SignedSeal {
    /// What it claims.
    pub claim: Seal,
    text: String,
    /// Each a key id and a signature. Those of others, such as witnesses, are passed over.
    signatures: Vec<Vec<u8>>,
}

impl SignedSeal {
    /// The most bytes that a note may have.
    pub const MAX_BYTES: usize = 64 << 10;

    /// Reads a note, if `note` is one. It may have been through an editor or a mail.
    pub fn parse(note: &str) -> Option<Self> {
        let note = Some(note).filter(|note| note.len() <= Self::MAX_BYTES)?.trim_start_matches('\u{feff}').trim();
        let lines: Vec<_> = note.lines().map(str::trim).collect();
        let [origin, size, root, "", signatures @ ..] = lines.as_slice() else { return None };
        let claim = Seal {
            ledger: LedgerId(hex::decode(origin.strip_prefix("onceward/")?).ok()?.try_into().ok()?),
            size: size.parse().ok().filter(|size| *size <= tree::MAX_SIZE)?,
            root: Digest(STANDARD.decode(root).ok()?.try_into().ok()?),
        };
        let signature = |line: &&str| STANDARD.decode(line.strip_prefix("\u{2014} ")?.split_once(' ')?.1).ok();
        let signatures = signatures.iter().map(signature).collect::<Option<_>>()?;
        Some(Self { claim, text: format!("{origin}\n{size}\n{root}\n"), signatures })
    }

    /// The seal, if the notary of `ring` signed it with a key that it had not yet retired. Errors call it `what`.
    pub fn check(&self, ring: &Ring, what: &str) -> Result<Seal> {
        let seal = self.claim;
        if seal.ledger != ring.ledger() {
            return Err(Error::Unverified(format!(
                "{what} is of ledger {}, and this is {}",
                seal.ledger,
                ring.ledger()
            )));
        }
        let signed = |(at, key): (usize, &PublicKey)| {
            let mut own = self.signatures.iter().filter_map(|it| it.strip_prefix(&seal.key_id(key)));
            ring.charter.retired_at.get(at).is_none_or(|(leaves, _)| seal.size <= *leaves)
                && own.any(|signature| key.signed(self.text.as_bytes(), signature))
        };
        ring.keys().iter().enumerate().any(signed).then_some(seal).ok_or_else(|| {
            Error::Unverified(format!(
                "{what} is not signed by a key of this ledger's notary: it has been altered, or the ledger has been \
                 rolled back to before a rotation"
            ))
        })
    }
}
