use onceward_core::{Digest, Seq};
use onceward_ledger::{Packer, Stored, Unpacking};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Hex that nothing else has. It compresses to half.
fn noise(seed: usize, len: usize) -> String {
    let blocks = (0..len.div_ceil(64)).map(|block| Digest::of(format!("{seed} {block}").as_bytes()).to_string());
    blocks.collect::<String>()[..len].to_owned()
}

fn pack(texts: &[String]) -> Vec<Vec<u8>> {
    let mut packer = Packer::default();
    (0..).zip(texts).map(|(seq, text)| packer.pack(Seq(seq), text.clone().into_bytes())).collect()
}

/// The text of one payload, and how many others it took to read it.
fn unpack(stored: &[Vec<u8>], seq: usize) -> Option<(String, usize)> {
    let (mut unpacking, mut fetched) = (Unpacking::new(Seq(seq as u64), &Stored::parse(&stored[seq])?)?, 0);
    while let Some(wanted) = unpacking.wanted() {
        unpacking.supply(&Stored::parse(&stored[wanted.0 as usize])?)?;
        fetched += 1;
    }
    Some((unpacking.finish()?, fetched))
}

/// Each text is the one before with a stretch replaced: by new text, by a copy of another stretch, or by padding.
fn edited(edits: &[(usize, usize, usize, u8)]) -> Vec<String> {
    let mut texts = vec![noise(0, 2000)];
    for (seed, &(at, cut, len, how)) in (1..).zip(edits) {
        let mut text = texts[texts.len() - 1].clone();
        let at = at % (text.len() + 1);
        let new = [noise(seed, len), text[..len.min(text.len())].to_owned(), "ab".repeat(len)];
        text.replace_range(at..(at + cut).min(text.len()), &new[usize::from(how % 3)]);
        texts.push(text);
    }
    texts
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_payload_reads_back_as_it_was(edits in prop::collection::vec((any::<usize>(), 0..600usize, 0..600usize, any::<u8>()), 1..40)) {
        let texts = edited(&edits);
        let stored = pack(&texts);
        for (seq, text) in texts.iter().enumerate() {
            prop_assert_eq!(&unpack(&stored, seq).unwrap().0, text);
        }
    }

    #[test]
    fn damage_to_a_source_never_gives_another_text(source in 0..3usize, at: usize, flip in 1..=255u8) {
        let texts = edited(&[(500, 10, 200, 0), (1500, 300, 100, 1), (100, 0, 300, 0)]);
        let mut stored = pack(&texts);
        let at = at % stored[source].len();
        stored[source][at] ^= flip;
        prop_assert!(unpack(&stored, 3).is_none_or(|(text, _)| text == texts[3]));
    }
}

#[test]
fn a_growing_history_takes_linear_space() {
    let (mut history, mut texts) = (String::new(), Vec::new());
    for turn in 0..200 {
        let message = format!(r#"{{"role":"assistant","content":"{}"}},"#, noise(turn, 1000));
        texts.push(format!(r#"{{"result":{message}"args":[{history}]}}"#));
        history += &message;
        texts.push(format!(r#"{{"turn":{turn},"state":[{history}]}}"#));
    }
    let stored = pack(&texts);
    let bytes =
        |turns: std::ops::Range<usize>| stored[2 * turns.start..2 * turns.end].iter().map(Vec::len).sum::<usize>();
    assert!(bytes(0..200) < history.len(), "{} bytes", bytes(0..200));
    assert!(bytes(150..200) < bytes(0..50) * 11 / 10);
    assert_eq!(unpack(&stored, 399).unwrap().0, texts[399]);
}

#[test]
fn a_long_text_is_still_found_after_it_has_only_been_borrowed_for_a_while() {
    // The first text leaves the window, so the last can match only what was sampled from the later ones.
    let long = noise(0, 100_000);
    let mut texts: Vec<_> = (1..20).map(|turn| format!("{long}{}", noise(turn, 100))).collect();
    texts.push(format!("{}{}{}", &long[50_000..], noise(99, 100), &long[10_000..30_000]));
    let stored = pack(&texts);
    assert!(stored[19].len() < 500, "{} bytes", stored[19].len());
    assert_eq!(unpack(&stored, 19).unwrap().0, texts[19]);
}

#[test]
fn reading_a_state_of_steady_size_does_not_walk_its_history() {
    let texts: Vec<_> = (0..1000).map(|turn| format!("{} {turn} {}", noise(1, 1024), noise(2, 1024))).collect();
    let stored = pack(&texts);
    let most_fetched = (900..1000).map(|seq| unpack(&stored, seq).unwrap().1).max().unwrap();
    assert!(most_fetched <= 64, "{most_fetched}");
    assert!(stored.iter().map(Vec::len).sum::<usize>() < 1000 * 150);
}
