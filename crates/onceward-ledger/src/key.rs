//! Keys and secrets. None of them has a `Debug` form that shows it.
//!
//! AWS-LC signs, as it is the faster. `ed25519-dalek` checks, as it is the stricter.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use ed25519_dalek::{Signature, SigningKey, VerifyingKey};
use hmac::{Hmac, KeyInit, Mac};
use onceward_core::{Digest, JournalId, Seq};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// What the notary holds, and the database never does.
#[derive(Clone)]
pub struct NotaryKey {
    signing: Arc<Ed25519KeyPair>,
    public: PublicKey,
    /// Hashes business keys. It is apart from the signing key so that the hashes outlive a change of that key.
    secret: Secret,
}

/// The file that holds a notary's keys. It keeps the earlier ones, so that it also opens a backup made under those.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeyFile {
    onceward_notary_key: u32,
    ed25519_seed: Hex,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier_seeds: Vec<Hex>,
    secret: Hex,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Hex(#[serde(with = "hex")] [u8; 32]);

impl KeyFile {
    /// Makes one from two independent, uniformly random strings.
    pub fn new(seed: [u8; 32], secret: [u8; 32]) -> Self {
        Self { onceward_notary_key: 1, ed25519_seed: Hex(seed), earlier_seeds: Vec::new(), secret: Hex(secret) }
    }

    /// Reads one. No reason is given for a failure, as it could quote the key.
    pub fn parse(contents: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(contents).ok().filter(|file| file.onceward_notary_key == 1)
    }

    /// Its contents.
    pub fn to_bytes(&self) -> Vec<u8> {
        format!("{}\n", serde_json::json!(self)).into_bytes()
    }

    /// Adds a key.
    pub fn add(&mut self, seed: [u8; 32]) {
        self.earlier_seeds.push(std::mem::replace(&mut self.ed25519_seed, Hex(seed)));
    }

    /// The key that was added last.
    pub fn newest(&self) -> NotaryKey {
        NotaryKey::new(self.ed25519_seed.0, self.secret.0)
    }

    /// The key whose public half is `public`.
    pub fn find(&self, public: &PublicKey) -> Option<NotaryKey> {
        let seeds = self.earlier_seeds.iter().chain([&self.ed25519_seed]).rev();
        seeds.map(|seed| NotaryKey::new(seed.0, self.secret.0)).find(|key| key.public == *public)
    }
}

impl NotaryKey {
    /// Makes a key from two independent, uniformly random strings.
    pub fn new(seed: [u8; 32], secret: [u8; 32]) -> Self {
        let public = PublicKey::new(SigningKey::from_bytes(&seed).verifying_key());
        let signing = Ed25519KeyPair::from_seed_and_public_key(&seed, public.bytes()).expect("any 32 bytes are a seed");
        Self { signing: Arc::new(signing), public, secret: Secret(secret) }
    }

    /// The half that checks signatures.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// A value by which a ledger recognises this key's secret.
    pub fn secret_check(&self) -> Digest {
        self.secret.derive(&[b"check"])
    }

    /// The name under which a key is stored: a business key, a signal's key, or the undoing of an effect.
    pub fn hash_key(&self, purpose: &str, parts: &[&str]) -> Digest {
        self.secret.derive(&[&purpose].into_iter().chain(parts).map(|part| part.as_bytes()).collect::<Vec<_>>())
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.signing.sign(message).as_ref().to_vec()
    }
}

/// A notary's public key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    key: VerifyingKey,
    id: Vec<u8>,
}

impl PublicKey {
    fn new(key: VerifyingKey) -> Self {
        Self { key, id: Sha256::digest(key.as_bytes())[..8].to_vec() }
    }

    /// Reads the form that `Display` writes.
    pub fn from_hex(text: &str) -> Option<Self> {
        VerifyingKey::try_from(hex::decode(text).ok()?.as_slice()).ok().map(Self::new)
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        self.key.as_bytes()
    }

    pub(crate) fn id(&self) -> &[u8] {
        &self.id
    }

    pub(crate) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        Signature::from_slice(signature).is_ok_and(|signature| self.key.verify_strict(message, &signature).is_ok())
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.key.as_bytes()))
    }
}

/// The secret of one unit of erasure. Without it, a commitment cannot be tested against guesses at its payload.
#[derive(Clone, Copy)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    /// The commitment to the stored payload of one entry.
    pub fn commit(&self, journal: &JournalId, seq: Seq, stored: &[u8]) -> Digest {
        Digest(Sha256::new().chain_update(self.salt(journal, seq).0).chain_update(stored).finalize().into())
    }

    /// What lets a reader test that commitment, and tells nothing about any other.
    pub fn salt(&self, journal: &JournalId, seq: Seq) -> Digest {
        self.derive(&[b"salt", journal.0.as_bytes(), &seq.0.to_be_bytes()])
    }

    /// HMAC-SHA-256 of the parts, each after its length.
    fn derive(&self, parts: &[&[u8]]) -> Digest {
        let mut mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        for part in parts {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        Digest(mac.finalize().into_bytes().into())
    }
}
