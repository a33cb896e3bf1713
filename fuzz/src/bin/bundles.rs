//! Bundles. The input replaces a stretch of a true one, which must then be refused.

#![no_main]

use std::sync::LazyLock;

use onceward_core::{Draft, Event, JournalId, Limits, Seq, Timestamp};
use onceward_ledger::bundle::{Entry, Frame, Journal, Leaf, Manifest, Trust, Verifier, Writer};
use onceward_ledger::{Chain, LedgerId, NotaryKey, Packer, Seal, Secret, Signed, Tip, tree};

static TRUTH: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (key, ledger, name, secret) =
        (NotaryKey::new([1; 32], [2; 32]), LedgerId([3; 16]), JournalId::ledger(), [4; 32]);
    let created = Event::LedgerCreated { public_key: key.public().to_string(), secret_check: key.secret_check() };
    let entry = Draft::from(created).stamp(Seq(0), Timestamp(5), "actor", "principal");
    let chain = Chain { ledger, journal: name.clone(), secret: Secret(secret) };
    let Signed { envelope, payload } =
        chain.extend(&mut Tip::default(), &entry, &mut Packer::default(), &key).expect("it can be signed");
    let root = tree::leaf_hash(&envelope);
    let seal = Seal { ledger, size: 1, root }.sign(&key);
    let frames = [
        Frame::Manifest(Manifest { seal, whole: true, since: None, proof: None, retirements: Vec::new() }),
        Frame::Journal(Journal { name: name.clone(), secret, parent: None, first: Seq(0), len: Seq(1) }),
        Frame::Entry(Entry { envelope, payload: Some(payload), leaf: Some(0), proof: None }),
        Frame::Leaf(Leaf { journal: name, seq: Seq(0), hash: root.0 }),
    ];
    let mut out = Vec::new();
    let mut writer = Writer::begin(&mut out);
    frames.iter().for_each(|frame| writer.write(&mut out, frame));
    writer.end(&mut out, &key);
    out
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [high, low, len, with @ ..] = bytes else { return };
    let mut bundle = TRUTH.clone();
    let at = usize::from(u16::from_be_bytes([*high, *low])) % (bundle.len() + 1);
    bundle.splice(at..bundle.len().min(at + usize::from(*len)), with.iter().copied());

    let mut verifier = Verifier::new(Trust::default(), &Limits::default());
    let verified = bundle.chunks(1 + usize::from(*len)).try_for_each(|part| verifier.feed(part));
    assert_eq!(verified.and_then(|()| verifier.finish()).is_ok(), bundle == *TRUTH);
});
