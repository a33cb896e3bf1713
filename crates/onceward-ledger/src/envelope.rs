//! Envelopes: tagged COSE_Sign1 messages (RFC 9052) over a small CBOR map.

use ciborium::Value as Cbor;
use coset::iana::Algorithm;
use coset::{CoseSign1, CoseSign1Builder, HeaderBuilder, RegisteredLabelWithPrivate, TaggedCborSerializable};
use onceward_core::{Digest, Epoch, JournalId, Seq, Timestamp};

use crate::{NotaryKey, PublicKey};

/// The version of the ledger format that this release writes.
pub const FORMAT: u64 = 1;

/// No envelope is longer, as it holds only three names that a user chose.
const MAX_BYTES: usize = 16 << 10;

/// COSE's two names for our signatures: -8, which we write, and the fully specified -19.
const ALGORITHMS: [Algorithm; 2] = [Algorithm::EdDSA, Algorithm::Ed25519];

/// The random name of a ledger. Signing it keeps entries from being moved between ledgers that share a notary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LedgerId(pub [u8; 16]);

impl std::fmt::Display for LedgerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// What an envelope signs. The fields that it shares with [`Entry`](onceward_core::Entry) are described there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Header {
    pub ledger: LedgerId,
    pub journal: JournalId,
    pub seq: Seq,
    /// The hash of the envelope before, unless this is the first.
    pub prev: Option<Digest>,
    pub time: Timestamp,
    pub kind: String,
    pub actor: String,
    pub principal: String,
    pub epoch: Option<Epoch>,
    pub settles: Option<Seq>,
    /// The salted hash of the stored payload.
    pub commitment: Digest,
}

impl Header {
    /// The envelope's bytes.
    pub fn sign(&self, key: &NotaryKey) -> Vec<u8> {
        let bytes = |bytes: &[u8]| Cbor::Bytes(bytes.to_vec());
        let fields = [
            Some(FORMAT.into()),
            Some(bytes(&self.ledger.0)),
            Some(self.journal.0.as_str().into()),
            Some(self.seq.0.into()),
            self.prev.map(|prev| bytes(&prev.0)),
            Some(self.time.0.into()),
            Some(self.kind.as_str().into()),
            Some(self.actor.as_str().into()),
            Some(self.principal.as_str().into()),
            self.epoch.map(|epoch| epoch.0.into()),
            self.settles.map(|seq| seq.0.into()),
            Some(bytes(&self.commitment.0)),
        ];
        let map = (0u64..).zip(fields).filter_map(|(label, field)| Some((label.into(), field?))).collect();
        let protected = HeaderBuilder::new().algorithm(Algorithm::EdDSA).key_id(key.public().id().to_vec()).build();
        CoseSign1Builder::new()
            .protected(protected)
            .payload(to_bytes(&Cbor::Map(map)))
            .create_signature(&[], |message| key.sign(message))
            .build()
            .to_tagged_vec()
            .expect("a COSE message can be written to memory")
    }
}

pub(crate) fn to_bytes(value: &Cbor) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    ciborium::into_writer(value, &mut bytes).expect("CBOR can be written to memory");
    bytes
}

pub(crate) fn number(value: &Cbor) -> Option<u64> {
    value.as_integer()?.try_into().ok()
}

pub(crate) fn array<const N: usize>(value: &Cbor) -> Option<[u8; N]> {
    value.as_bytes()?.as_slice().try_into().ok()
}

/// An envelope that has been read, and not yet believed.
pub struct Envelope {
    message: CoseSign1,
    fields: Vec<(Cbor, Cbor)>,
    /// The hash of its bytes, which the next envelope signs.
    pub hash: Digest,
}

impl Envelope {
    /// Reads an envelope, if these bytes are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let message = CoseSign1::from_tagged_slice(Some(bytes).filter(|it| it.len() <= MAX_BYTES)?).ok()?;
        let fields = ciborium::from_reader::<Cbor, _>(message.payload.as_deref()?).ok()?.into_map().ok()?;
        Some(Self { message, fields, hash: Digest::of(bytes) })
    }

    /// Which of `keys` signed it.
    pub fn signer(&self, keys: &[PublicKey]) -> Option<usize> {
        let id = &self.message.protected.header.key_id;
        keys.iter().position(|key| (id.is_empty() || id == key.id()) && self.is_signed_by(key))
    }

    /// Whether `key` signed it, and none of the bytes that a COSE signature leaves out has been added or respelled.
    fn is_signed_by(&self, key: &PublicKey) -> bool {
        ALGORITHMS
            .iter()
            .any(|ours| self.message.protected.header.alg == Some(RegisteredLabelWithPrivate::Assigned(*ours)))
            && self.message.unprotected.is_empty()
            && key.signed(&self.message.tbs_data(&[]), &self.message.signature)
            && self.message.clone().to_tagged_vec().is_ok_and(|bytes| Digest::of(&bytes) == self.hash)
    }

    /// The version of the format that it claims.
    pub fn format(&self) -> Option<u64> {
        number(self.field(0)?)
    }

    /// What it signs, if that is a header in our format.
    pub fn header(&self) -> Option<Header> {
        let text = |label| Some(self.field(label)?.as_text()?.to_owned());
        self.format().filter(|format| *format == FORMAT)?;
        Some(Header {
            ledger: LedgerId(array(self.field(1)?)?),
            journal: JournalId(text(2)?),
            seq: Seq(number(self.field(3)?)?),
            prev: self.field(4).and_then(array).map(Digest),
            time: Timestamp(number(self.field(5)?)?),
            kind: text(6)?,
            actor: text(7)?,
            principal: text(8)?,
            epoch: self.field(9).and_then(number).map(Epoch),
            settles: self.field(10).and_then(number).map(Seq),
            commitment: Digest(array(self.field(11)?)?),
        })
    }

    fn field(&self, label: u64) -> Option<&Cbor> {
        self.fields.iter().find(|(key, _)| number(key) == Some(label)).map(|(_, value)| value)
    }
}
