//! Whatever is done to a sealed ledger by somebody who lacks the notary's key is caught, and the first bad entry named.

use onceward_core::{Error, Seq};
use onceward_ledger::bundle::Trust;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::forge::{Forge, blamed, kept, key, verify};

const RUNS: [&str; 3] = ["run/a", "run/b", "run/c"];

/// Three runs of at least two entries, written in turns, with seals in between and perhaps a rotation.
#[derive(Clone, Debug)]
struct History(Vec<(usize, u8)>);

impl History {
    fn ledger(&self) -> Forge {
        let mut forge = Forge::new();
        RUNS.iter().for_each(|run| forge.fill(run, 2, "first"));
        for (turn, (run, then)) in self.0.iter().enumerate() {
            forge.fill(RUNS[*run], 1, "later");
            match then {
                0 => forge.rotate(key(10 + turn as u8)),
                1..6 => drop(forge.seal()),
                _ => {}
            }
        }
        forge.seal();
        assert!(forge.verify().is_ok());
        forge
    }
}

fn history() -> impl Strategy<Value = History> {
    prop::collection::vec((0..RUNS.len(), 0..16u8), 0..16).prop_map(History)
}

/// A ledger, one of its runs, and one of that run's entries.
fn victim(history: &History, (run, entry): (Index, Index)) -> (Forge, &'static str, usize) {
    let (mut forge, run) = (history.ledger(), *run.get(&RUNS));
    let at = entry.index(forge.journal(run).entries.len());
    (forge, run, at)
}

/// Makes the store's count agree with its rows, as a careful forger would.
fn recount(forge: &mut Forge) {
    forge.journals.iter_mut().for_each(|it| it.head.len = Seq(it.head.first.0 + it.entries.len() as u64));
}

fn place(run: &str, at: usize) -> (String, u64) {
    (run.to_owned(), at as u64)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_changed_entry_is_named(history in history(), which: (Index, Index), bit: Index, in_payload: bool) {
        let (mut forge, run, at) = victim(&history, which);
        let entry = &mut forge.journal(run).entries[at];
        let bytes = if in_payload { entry.payload.as_mut().unwrap() } else { &mut entry.envelope };
        let bit = bit.index(8 * bytes.len());
        bytes[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(blamed(forge.verify()), place(run, at));
    }

    #[test]
    fn a_dropped_entry_or_payload_is_named(history in history(), which: (Index, Index), only_payload: bool) {
        let (mut forge, run, at) = victim(&history, which);
        let entries = &mut forge.journal(run).entries;
        if only_payload { entries[at].payload = None } else { drop(entries.remove(at)) }
        recount(&mut forge);
        prop_assert_eq!(blamed(forge.verify()), place(run, at));
    }

    #[test]
    fn the_first_of_two_swapped_entries_is_named(history in history(), which: (Index, Index), other: Index) {
        let (mut forge, run, at) = victim(&history, which);
        let entries = &mut forge.journal(run).entries;
        let other = (at + 1 + other.index(entries.len() - 1)) % entries.len();
        entries.swap(at, other);
        prop_assert_eq!(blamed(forge.verify()), place(run, at.min(other)));
    }

    #[test]
    fn an_entry_moved_from_an_older_journal_is_named_where_it_lands(history in history(), from: Index, to: Index) {
        let mut forge = history.ledger();
        let source = &mut forge.journal("run/a").entries;
        let entry = source.remove(from.index(source.len()));
        let target = &mut forge.journal("run/b").entries;
        let at = to.index(target.len() + 1);
        target.insert(at, entry);
        recount(&mut forge);
        prop_assert_eq!(blamed(forge.verify()), place("run/b", at));
    }

    #[test]
    fn an_appended_entry_is_named(history in history(), which: (Index, Index), is_replayed: bool) {
        let (mut forge, run, at) = victim(&history, which);
        let (notary, len) = (std::mem::replace(&mut forge.key, key(99)), forge.journal(run).entries.len());
        if is_replayed { forge.journal(run).entries.extend_from_within(at..=at) } else { forge.fill(run, 1, "forged") }
        forge.key = notary;
        recount(&mut forge);
        prop_assert_eq!(blamed(forge.verify()), place(run, len));
    }

    #[test]
    fn a_deleted_journal_or_a_cut_tail_is_named_by_its_first_lost_leaf(history in history(), which: (Index, Index)) {
        let (mut forge, run, at) = victim(&history, which);
        let lost = forge.journal(run).entries.split_off(at);
        forge.journals.retain(|journal| !journal.entries.is_empty());
        recount(&mut forge);
        prop_assert_eq!(blamed(forge.verify()), place(run, at + lost.iter().position(|it| it.leaf.is_some()).unwrap()));

        forge.leaves.retain(|(leaf, _)| leaf.journal.0 != run || leaf.seq < Seq(at as u64));
        prop_assert!(matches!(forge.verify(), Err(Error::Tampered { .. } | Error::Unverified(_))), "leaves and all");
    }

    #[test]
    fn a_rollback_by_the_notary_itself_is_caught_by_a_kept_seal(history in history(), more in 0..4usize, whole: bool) {
        let (mut honest, mut restored) = (history.ledger(), history.ledger());
        let (before, from) = (honest.note.clone(), honest.leaves.len() as u64);
        honest.fill("run/a", 1, "paid");
        let after = honest.seal();
        for _ in 0..more {
            restored.fill("run/a", 1, "not paid");
            restored.seal();
        }
        let only = (!whole).then_some(RUNS.as_slice());
        prop_assert!(verify(&restored.export(only, Some(from)), kept(&before)).is_ok());
        let caught = verify(&restored.export(only, (more > 0).then_some(from + 1)), kept(&after));
        prop_assert!(matches!(caught, Err(Error::Unverified(why)) if why.contains("rolled back")));
    }
}

#[test]
fn a_retired_key_can_add_nothing_though_what_it_signed_still_verifies() {
    for (run, bad, is_sealed) in [("run/a", 2, false), ("run/a", 2, true), ("run/new", 0, true)] {
        let mut forge = Forge::new();
        forge.fill("run/a", 2, "true");
        forge.rotate(key(5));
        assert_eq!(forge.verify().unwrap().earlier_keys, [key(1).public().to_string()]);
        forge.key = key(1);
        forge.fill(run, 1, "forged");
        forge.key = key(5);
        if is_sealed {
            forge.fill(run, 1, "true");
            forge.seal();
        }
        assert_eq!(blamed(forge.verify()), place(run, bad));
        assert_eq!(blamed(verify(&forge.export(Some(&[run]), None), Trust::default())), place(run, bad));
    }
}

#[test]
fn a_retired_key_cannot_put_another_history_under_the_rotation() {
    let [mut real, mut forged] = ["true", "forged"].map(|text| {
        let mut forge = Forge::new();
        forge.fill("run/a", 2, text);
        forge.rotate(key(5));
        forge
    });
    let retirement = real.journal("ledger").entries.pop().unwrap();
    *forged.journal("ledger").entries.last_mut().unwrap() = onceward_ledger::bundle::Entry { leaf: None, ..retirement };
    forged.unseal_last();
    forged.seal();
    for only in [None, Some(&["run/a"][..])] {
        let error = verify(&forged.export(only, None), Trust::default()).unwrap_err();
        assert!(error.to_string().contains("rewritten with a retired key"), "{error}");
    }

    // Nor can it leave out the entry that binds it.
    forged.journal("ledger").entries.pop();
    forged.unseal_last();
    recount(&mut forged);
    forged.seal();
    let mut trust = Trust::default();
    trust.key = Some(key(5).public().clone());
    assert!(forged.verify().is_ok());
    assert!(verify(&forged.export(None, None), trust).unwrap_err().to_string().contains("has not confirmed"));
}

#[test]
fn a_pinned_key_must_be_one_that_the_notary_has_had() {
    let pinned = |forge: &Forge, seed| {
        let mut trust = Trust::default();
        trust.key = Some(key(seed).public().clone());
        verify(&forge.export(None, None), trust).is_ok()
    };
    let mut forge = Forge::new();
    forge.rotate(key(5));
    assert_eq!([1, 5, 6].map(|seed| pinned(&forge, seed)), [true, true, false]);

    // Anybody can name a key as their successor.
    let mut impostor = Forge::new();
    impostor.write("ledger", onceward_core::Event::LedgerRotated { public_key: key(6).public().to_string() }.into());
    assert!(!pinned(&impostor, 6));
}

#[test]
fn a_fork_is_tied_to_the_entry_that_it_goes_on_from_even_once_both_are_erased() {
    let ledger = |text| {
        let mut forge = Forge::new();
        forge.fill("run/a", 2, text);
        forge.fork("run/a", "run/fork");
        forge.erase("run/fork");
        forge.erase("run/a");
        forge
    };
    let mut forge = ledger("one");
    assert_eq!(forge.verify().unwrap().erased, 2);
    assert_eq!(blamed(verify(&forge.export(Some(&["run/fork"]), None), Trust::default())), place("run/a", 0));
    *forge.journal("run/a") = ledger("another").journal("run/a").clone();
    assert_eq!(blamed(forge.verify()), place("run/fork", 2));
}

#[test]
fn a_journal_cannot_pass_for_a_fork_to_lose_its_beginning() {
    let mut forge = Forge::new();
    RUNS.iter().for_each(|run| forge.fill(run, 3, "text"));
    let journal = forge.journal("run/b");
    journal.entries.remove(0);
    (journal.head.first, journal.head.parent) = (Seq(1), Some(crate::forge::id("run/a")));
    assert_eq!(blamed(forge.verify()), place("run/b", 0));
}
