//! Finding what a new payload shares with recent ones.
//!
//! A rolling hash picks *anchors* by content, so the same text has the same anchors wherever it sits. A shared anchor
//! is only a hint: the bytes round it are compared, and the match is grown both ways. None of this is part of the
//! format.
//!
//! Most of a long history is one match. The search skips over that, and only a sample of it gets anchors, so packing
//! costs little more than comparing.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use onceward_core::Seq;

use super::{Piece, Stored, write_splice, write_whole};

/// A range shorter than this costs more to name than to repeat.
const MIN_MATCH_BYTES: usize = 48;
/// A splice carries a hash, and makes its reader fetch more: it must save this much.
const MIN_SAVED_BYTES: usize = 160;
/// Recent texts are kept up to this many bytes, or a few times the largest of them.
const WINDOW_BYTES: usize = 1 << 20;
/// A match that is longer than this is sampled: the first `SAMPLE_BYTES` of each such stretch of it get anchors.
const STRIDE_BYTES: usize = 4096;
const SAMPLE_BYTES: usize = 384;

/// A place in a text, and the hash of the bytes before it.
type Anchor = (usize, u64);

/// How long a chain of splices a text of `len` bytes may stand on. Breaking a chain costs the text once more, so this
/// adds at most 256 bytes to the average link.
fn depth_limit(len: usize) -> u64 {
    16 + len as u64 / 256
}

/// Packs the payloads of one journal, in order.
#[derive(Default)]
pub struct Packer {
    recent: VecDeque<Recent>,
    recent_bytes: usize,
    budget_bytes: usize,
    /// For each anchor, its first place in the latest text that has it. Places in dropped texts linger for a while.
    anchors: HashMap<u64, (Seq, usize)>,
}

struct Recent {
    seq: Seq,
    depth: u64,
    text: Vec<u8>,
}

/// `len` bytes at `at` in the new text, which `source` has at `offset`.
struct Shared<'a> {
    at: usize,
    len: usize,
    source: &'a Recent,
    offset: usize,
}

impl Packer {
    /// The stored form of the payload of entry `seq`.
    pub fn pack(&mut self, seq: Seq, text: Vec<u8>) -> Vec<u8> {
        let (shared, anchors) = self.shared(&text);
        let (depth, stored) = if shared.iter().map(|range| range.len).sum::<usize>() < MIN_SAVED_BYTES {
            (0, write_whole(&text))
        } else {
            let depth = 1 + shared.iter().map(|range| range.source.depth).max().unwrap_or(0);
            (depth, write_splice(depth, &text, pieces(&text, &shared).into_iter()))
        };
        self.keep(Recent { seq, depth, text }, &anchors);
        stored
    }

    /// Lets later payloads borrow from one that has been read back.
    pub fn remember(&mut self, seq: Seq, stored: &Stored, text: Vec<u8>) {
        let anchors: Vec<_> = anchors(&text, 0..text.len()).collect();
        self.keep(Recent { seq, depth: stored.depth, text }, &anchors);
    }

    /// The text of entry `seq`, if it is recent.
    pub fn text(&self, seq: Seq) -> Option<&[u8]> {
        self.find(seq).map(|recent| recent.text.as_slice())
    }

    fn find(&self, seq: Seq) -> Option<&Recent> {
        self.recent.get(self.recent.binary_search_by_key(&seq, |recent| recent.seq).ok()?)
    }

    /// What `text` shares with recent ones, and the anchors by which later ones will find it.
    fn shared(&self, text: &[u8]) -> (Vec<Shared<'_>>, Vec<Anchor>) {
        let (mut found, mut seen) = (Vec::<Shared<'_>>::new(), Vec::new());
        let mut search = anchors(text, 0..text.len());
        while let Some((at, hash)) = search.next() {
            seen.push((at, hash));
            let covered = found.last().map_or(0, |last| last.at + last.len);
            if at < covered {
                continue;
            }
            let Some(&(seq, offset)) = self.anchors.get(&hash) else { continue };
            let Some(source) = self.find(seq).filter(|source| source.depth < depth_limit(text.len())) else { continue };
            let ahead = common_prefix(&text[at..], &source.text[offset..]);
            let behind =
                text[..at].iter().rev().zip(source.text[..offset].iter().rev()).take_while(|(a, b)| a == b).count();
            if at + ahead < covered.max(at - behind) + MIN_MATCH_BYTES {
                continue;
            }
            // A long match may reach back over shorter ones that were found first.
            while found.last().is_some_and(|last| last.at >= at - behind) {
                found.pop();
            }
            let behind = behind.min(at - found.last().map_or(0, |last| last.at + last.len));
            found.push(Shared { at: at - behind, len: behind + ahead, source, offset: offset - behind });
            if ahead > STRIDE_BYTES {
                let starts = (at..at + ahead - SAMPLE_BYTES).step_by(STRIDE_BYTES);
                seen.extend(starts.flat_map(|start| anchors(text, start..start + SAMPLE_BYTES)));
                search = anchors(text, at + ahead - SAMPLE_BYTES..text.len());
            }
        }
        (found, seen)
    }

    fn keep(&mut self, recent: Recent, anchors: &[Anchor]) {
        if anchors.is_empty() {
            return;
        }
        self.anchors.extend(anchors.iter().rev().map(|&(at, hash)| (hash, (recent.seq, at))));
        self.budget_bytes = self.budget_bytes.max(WINDOW_BYTES).max(4 * recent.text.len());
        self.recent_bytes += recent.text.len();
        self.recent.push_back(recent);
        while self.recent_bytes > self.budget_bytes {
            self.recent_bytes -= self.recent.pop_front().map_or(self.recent_bytes, |oldest| oldest.text.len());
        }
        if self.anchors.len() > self.budget_bytes / 16 {
            let oldest = self.recent.front().map(|oldest| oldest.seq);
            self.anchors.retain(|_, (seq, _)| Some(*seq) >= oldest);
        }
    }
}

fn pieces(text: &[u8], shared: &[Shared<'_>]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut done = 0;
    for Shared { at, len, source, offset } in shared {
        pieces.push(Piece::Own(text[done..*at].to_vec()));
        pieces.push(Piece::Borrowed { from: source.seq, offset: *offset, len: *len });
        done = at + len;
    }
    pieces.push(Piece::Own(text[done..].to_vec()));
    pieces.retain(|piece| piece.len() > 0);
    pieces
}

/// About one place in 64 of `range`, chosen by the 32 bytes before it.
fn anchors(text: &[u8], range: Range<usize>) -> impl Iterator<Item = Anchor> {
    let (mut hash, mut earliest) = (0u64, range.start + 32);
    range.clone().zip(&text[range]).filter_map(move |(at, &byte)| {
        hash = (hash << 2).wrapping_add(GEAR[usize::from(byte)]);
        (hash >> 58 == 0 && at >= earliest).then(|| {
            earliest = at + 24;
            (at, hash)
        })
    })
}

/// A well-mixed number for each byte, from SplitMix64.
const GEAR: [u64; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        let mut z = (byte as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        table[byte] = z ^ (z >> 31);
        byte += 1;
    }
    table
};

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let blocks = a.chunks_exact(64).zip(b.chunks_exact(64)).take_while(|(a, b)| a == b).count() * 64;
    blocks + a[blocks..].iter().zip(&b[blocks..]).take_while(|(a, b)| a == b).count()
}
