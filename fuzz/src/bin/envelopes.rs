//! Envelopes. The input replaces a stretch of a true one, which must then be refused.

#![no_main]

use std::sync::LazyLock;

use onceward_core::{Draft, Event, JournalId, Seq, Timestamp};
use onceward_ledger::{Chain, Envelope, LedgerId, NotaryKey, Packer, Secret, Signed, Tip};

static TRUTH: LazyLock<(NotaryKey, Chain, Signed)> = LazyLock::new(|| {
    let key = NotaryKey::new([1; 32], [2; 32]);
    let chain = Chain { ledger: LedgerId([3; 16]), journal: JournalId::system(), secret: Secret([4; 32]) };
    let entry = Draft::from(Event::RunReleased {}).stamp(Seq(0), Timestamp(5), "actor", "principal");
    let signed = chain.extend(&mut Tip::default(), &entry, &mut Packer::default(), &key).expect("it can be signed");
    (key, chain, signed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((key, chain, signed), [at, len, with @ ..]) = (&*TRUTH, bytes) else { return };
    let mut envelope = signed.envelope.clone();
    let at = envelope.len().min((*at).into());
    envelope.splice(at..envelope.len().min(at + usize::from(*len)), with.iter().copied());

    // The first entry of a ledger is read before any key is trusted.
    Envelope::parse(&envelope).and_then(|envelope| envelope.header());
    let checked =
        chain.check(std::slice::from_ref(key.public()), Seq(0), None, &[(&envelope, Some(&signed.payload))], true);
    assert_eq!(checked.is_ok(), envelope == signed.envelope);
});
