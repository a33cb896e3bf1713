//! A bundle as a file, which anything may have happened to.

use onceward_core::{Error, Limits};
use onceward_ledger::bundle::{Trust, Verifier};

use crate::forge::{Forge, blamed, kept, verify};

fn ledger() -> Forge {
    let mut forge = Forge::new();
    forge.fill("run/a", 2, "text");
    forge.erase("run/b");
    forge.seal();
    forge
}

fn refusal(bundle: &[u8]) -> String {
    verify(bundle, Trust::default()).unwrap_err().to_string()
}

#[test]
fn no_byte_can_change_unnoticed() {
    for bundle in [ledger().export(None, None), ledger().export(Some(&["run/a"]), Some(1))] {
        assert!(verify(&bundle, Trust::default()).is_ok());
        for (at, flip) in (0..bundle.len()).flat_map(|at| [(at, 1 << (at % 8)), (at, 0xff)]) {
            let mut changed = bundle.clone();
            changed[at] ^= flip;
            assert!(verify(&changed, Trust::default()).is_err(), "byte {at}");
        }
    }
}

#[test]
fn one_that_is_cut_anywhere_or_added_to_is_refused() {
    let bundle = ledger().export(None, None);
    for len in 0..bundle.len() {
        assert!(refusal(&bundle[..len]).contains(if len < 18 { "not a bundle" } else { "cut short" }), "{len}");
    }
    assert!(refusal(&[&bundle[..], b"\n"].concat()).contains("goes on after its end"));
}

#[test]
fn what_is_no_bundle_or_has_too_large_a_part_is_refused_at_its_first_bytes() {
    let first = |bytes: &[u8]| Verifier::new(Trust::default(), &Limits::default()).feed(bytes).unwrap_err().to_string();
    assert!(first(b"SQLite format 3\0 and so on").contains("not a bundle"));
    assert!(first(b"onceward bundle 2\n").contains("upgrade Onceward"));
    assert!(first(b"onceward bundle 1\n\xff\xff\xff\xff").contains("over the limit"));
    let nested = [b"onceward bundle 1\n\0\x01\0\0\xa1\x68manifest\xa1\x61x".as_slice(), &[0x81; 1 << 16]].concat();
    assert!(first(&nested).contains("cannot be read"));
}

#[test]
fn a_payload_that_would_unpack_beyond_the_limit_is_refused() {
    let (mut forge, mut limits) = (Forge::new(), Limits::default());
    forge.fill("record/r", 1, &"x".repeat(2 << 20));
    limits.payload_bytes = 1;
    let mut verifier = Verifier::new(Trust::default(), &limits);
    let refused = verifier.feed(&forge.export(None, None)).and_then(|()| verifier.finish());
    assert!(matches!(refused, Err(Error::Tampered { reason, .. }) if reason == "its payload cannot be read"));
}

#[test]
fn the_first_bad_entry_is_named_however_the_work_is_shared() {
    let mut forge = Forge::new();
    forge.fill("run/a", 9000, "text");
    assert_eq!(forge.verify().unwrap().entries, 9001);
    [8500, 8000, 300].iter().for_each(|at| forge.journal("run/a").entries[*at].payload = Some(vec![0]));
    assert_eq!(blamed(forge.verify()), ("run/a".to_owned(), 300));
}

#[test]
fn a_report_says_what_it_could_not_prove() {
    let mut forge = ledger();
    let doubts = |bundle: Vec<u8>, trust| verify(&bundle, trust).unwrap().unproved.join(" ");
    let partial = doubts(forge.export(Some(&["run/a"]), None), Trust::default());
    assert!(["no key was pinned", "no kept seal", "complete (1): run/a"].iter().all(|it| partial.contains(it)));

    let mut trust = kept(&forge.note);
    trust.key = Some(forge.key.public().clone());
    assert_eq!(doubts(forge.export(Some(&[]), None), trust.clone()).matches('.').count(), 1);
    forge.say("run/a", ("run.cancelled", None, None, "{}"));
    let partial = doubts(forge.export(Some(&["run/a"]), None), trust.clone());
    assert!(partial.contains("not yet sealed (1)") && !partial.contains("unfinished"));

    forge.seal();
    assert!(verify(&forge.export(Some(&["run/a"]), None), trust).unwrap_err().to_string().contains("no proof"));
}
