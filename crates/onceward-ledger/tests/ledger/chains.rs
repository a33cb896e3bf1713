use onceward_core::{Draft, Error, Event, JournalId, Result, Seq, Timestamp};
use onceward_ledger::{Chain, LedgerId, NotaryKey, Packer, Secret, Signed, Tip};

fn key() -> NotaryKey {
    NotaryKey::new([1; 32], [2; 32])
}

fn chain() -> Chain {
    Chain { ledger: LedgerId([3; 16]), journal: JournalId("run/a".into()), secret: Secret([4; 32]) }
}

fn written(chain: &Chain, key: &NotaryKey, actor: &str) -> Vec<Signed> {
    let (mut tip, mut packer) = (Tip::default(), Packer::default());
    let entry = |seq| Draft::from(Event::RunReleased {}).stamp(Seq(seq), Timestamp(seq), actor, "principal");
    (0..3).map(|seq| chain.extend(&mut tip, &entry(seq), &mut packer, key).expect("it can be signed")).collect()
}

/// Checks as a resume does, with one signature.
fn check(entries: &[Signed]) -> Result<usize> {
    let stored: Vec<_> = entries.iter().map(|it| (it.envelope.as_slice(), Some(it.payload.as_slice()))).collect();
    chain().check(&[key().public().clone()], Seq(0), None, &stored, false).map(|checked| checked.len())
}

fn first_bad(entries: &[Signed]) -> Option<u64> {
    if let Err(Error::Tampered { seq, .. }) = check(entries) { Some(seq.0) } else { None }
}

#[test]
fn any_changed_bit_is_caught_and_located() {
    let entries = written(&chain(), &key(), "actor");
    assert_eq!(check(&entries), Ok(3));
    for (seq, Signed { envelope, payload }) in entries.iter().enumerate() {
        for bit in 0..8 * (envelope.len() + payload.len()) {
            let mut changed = entries.clone();
            let Signed { envelope, payload } = &mut changed[seq];
            *envelope.iter_mut().chain(payload).nth(bit / 8).unwrap() ^= 1 << (bit % 8);
            assert_eq!(first_bad(&changed), Some(seq as u64), "bit {bit}");
        }
    }
}

#[test]
fn an_entry_from_anywhere_else_is_caught() {
    let elsewhere = [
        written(&Chain { ledger: LedgerId([9; 16]), ..chain() }, &key(), "actor"),
        written(&Chain { journal: JournalId("run/b".into()), ..chain() }, &key(), "actor"),
        written(&chain(), &NotaryKey::new([9; 32], [2; 32]), "actor"),
        written(&chain(), &key(), "a history that was never committed"),
    ];
    for other in elsewhere {
        let mut entries = written(&chain(), &key(), "actor");
        entries[1] = other[1].clone();
        assert_eq!(first_bad(&entries), Some(1));
    }
}

#[test]
fn dropped_and_swapped_entries_are_caught() {
    let entries = written(&chain(), &key(), "actor");
    for (order, bad) in [([0, 2].as_slice(), 1), (&[1, 2], 0), (&[0, 2, 1], 1), (&[0, 1, 1, 2], 2)] {
        assert_eq!(first_bad(&order.iter().map(|at| entries[*at].clone()).collect::<Vec<_>>()), Some(bad));
    }
}

#[test]
fn equal_payloads_have_unrelated_commitments() {
    let Chain { journal, secret, .. } = chain();
    assert_ne!(secret.commit(&journal, Seq(0), b"yes"), secret.commit(&journal, Seq(1), b"yes"));
    assert_ne!(secret.commit(&journal, Seq(0), b"yes"), Secret([5; 32]).commit(&journal, Seq(0), b"yes"));
}

#[test]
fn the_fully_specified_algorithm_is_accepted_and_others_are_not() {
    use coset::{CoseSign1, CoseSign1Builder, HeaderBuilder, TaggedCborSerializable, iana::Algorithm};
    use ed25519_dalek::{Signer, SigningKey};

    for (algorithm, bad) in [(Algorithm::Ed25519, None), (Algorithm::ES256, Some(2))] {
        let mut entries = written(&chain(), &key(), "actor");
        entries[2].envelope = CoseSign1Builder::new()
            .protected(HeaderBuilder::new().algorithm(algorithm).build())
            .payload(CoseSign1::from_tagged_slice(&entries[2].envelope).unwrap().payload.unwrap())
            .create_signature(&[], |message| SigningKey::from_bytes(&[1; 32]).sign(message).to_bytes().to_vec())
            .build()
            .to_tagged_vec()
            .unwrap();
        assert_eq!(first_bad(&entries), bad);
    }
}
