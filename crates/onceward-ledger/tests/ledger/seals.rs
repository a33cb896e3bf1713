//! Seals, against another implementation of signed notes.

use onceward_ledger::SignedSeal;
use signed_note::{Note, StandardVerifier, VerifierList};

use crate::forge::{Forge, kept, key, verify};

#[test]
fn another_library_accepts_our_notes_under_our_key_alone() {
    let note = Forge::new().seal();
    let seal = SignedSeal::parse(&note).unwrap().claim;
    let accepted = |note: &str, seed| {
        let verifier = StandardVerifier::new(&seal.verifier_key(key(seed).public())).unwrap();
        Note::from_bytes(note.as_bytes()).unwrap().verify(&VerifierList::new(vec![Box::new(verifier)])).is_ok()
    };
    assert!(accepted(&note, 1));
    assert!(!accepted(&note, 2) && !accepted(&note.replace("\n1\n", "\n2\n"), 1));
    let checkpoint = tlog_tiles::Checkpoint::from_bytes(Note::from_bytes(note.as_bytes()).unwrap().text()).unwrap();
    assert_eq!((checkpoint.size(), checkpoint.hash().0), (1, seal.root.0));
}

#[test]
fn a_kept_seal_may_have_been_witnessed_or_mailed_but_not_changed() {
    let forge = Forge::new();
    let holds = |note: String| verify(&forge.export(None, None), kept(&note)).is_ok();
    assert!(holds(format!("{}\u{2014} witness.example AAAAAAAAAAAA\n", forge.note)));
    assert!(holds(format!("\u{feff}{}", forge.note.trim_end().replace('\n', "\r\n"))));
    assert!(!holds(forge.note.replace("\n1\n", "\n0\n")) && !holds(forge.note.replace("0303", "0404")));
}
