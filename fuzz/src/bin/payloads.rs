//! Stored payloads. The input is cut into a journal's worth of them, which are read as they are, and also packed and
//! read back.

#![no_main]

use onceward_core::{Event, Seq};
use onceward_ledger::{Packer, Stored, Unpacking};

fn unpack(journal: &[Vec<u8>], seq: usize) -> Option<String> {
    let mut unpacking = Unpacking::new(Seq(seq as u64), &Stored::parse(&journal[seq])?)?;
    while let Some(wanted) = unpacking.wanted() {
        unpacking.supply(&Stored::parse(&journal[wanted.0 as usize])?)?;
    }
    unpacking.finish()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parts: Vec<_> = bytes.split(|byte| *byte == b'\n').take(16).map(<[u8]>::to_vec).collect();
    for text in (0..parts.len()).filter_map(|seq| unpack(&parts, seq)) {
        for event in Event::KINDS.iter().filter_map(|kind| Event::parse(kind, &text).ok()) {
            let written = event.payload().expect("an event can be written");
            assert_eq!(Event::parse(event.kind(), &written), Ok(event));
        }
    }

    // Each text holds the two parts before it, as a history does.
    let text = |seq: usize| String::from_utf8_lossy(&parts[seq.saturating_sub(2)..=seq].concat()).into_owned();
    let mut packer = Packer::default();
    let packed: Vec<_> = (0..parts.len()).map(|seq| packer.pack(Seq(seq as u64), text(seq).into_bytes())).collect();
    (0..parts.len()).for_each(|seq| assert_eq!(unpack(&packed, seq), Some(text(seq))));
});
