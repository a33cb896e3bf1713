//! Rebuilding the text of a payload from the earlier ones that it borrows from.

use std::collections::BTreeMap;

use onceward_core::{Digest, Seq};

use super::{Piece, Stored};

/// A text being put together. The caller fetches each payload that is [`wanted`](Self::wanted), until none is.
///
/// Sources are wanted newest first and borrow only from older ones, so each is wanted once. They need not be trusted:
/// the finished text is checked against the hash in the payload itself.
pub struct Unpacking {
    text: Vec<u8>,
    hash: Option<Digest>,
    gaps: BTreeMap<Seq, Vec<Gap>>,
}

/// `len` bytes at `at` in the text, which are at `offset` in a source.
#[derive(Clone, Copy)]
struct Gap {
    at: usize,
    offset: usize,
    len: usize,
}

impl Unpacking {
    /// Starts on the payload of entry `seq`. Here and below, `None` means that a payload is damaged.
    pub fn new(seq: Seq, stored: &Stored) -> Option<Self> {
        let mut unpacking = Self { text: vec![0; stored.len()], hash: stored.hash, gaps: BTreeMap::new() };
        unpacking.fill(seq, stored, Gap { at: 0, offset: 0, len: stored.len() })?;
        Some(unpacking)
    }

    /// The entry whose payload is needed next.
    pub fn wanted(&self) -> Option<Seq> {
        self.gaps.keys().next_back().copied()
    }

    /// Takes the wanted payload in its stored form.
    pub fn supply(&mut self, source: &Stored) -> Option<()> {
        let (seq, gaps) = self.gaps.pop_last()?;
        gaps.into_iter().try_for_each(|gap| self.fill(seq, source, gap))
    }

    /// Takes the whole text of the wanted payload.
    pub fn supply_text(&mut self, source: &[u8]) -> Option<()> {
        for Gap { at, offset, len } in self.gaps.pop_last()?.1 {
            self.text[at..at + len].copy_from_slice(source.get(offset..offset + len)?);
        }
        Some(())
    }

    /// The text.
    pub fn finish(self) -> Option<String> {
        let whole = self.gaps.is_empty() && self.hash.is_none_or(|hash| hash == Digest::of(&self.text));
        String::from_utf8(self.text).ok().filter(|_| whole)
    }

    fn fill(&mut self, seq: Seq, source: &Stored, mut gap: Gap) -> Option<()> {
        let first = source.pieces.partition_point(|(end, _)| *end <= gap.offset);
        for (end, piece) in &source.pieces[first..] {
            if gap.len == 0 {
                break;
            }
            let skip = gap.offset - (end - piece.len());
            let len = gap.len.min(end - gap.offset);
            match *piece {
                Piece::Own(ref bytes) => self.text[gap.at..gap.at + len].copy_from_slice(&bytes[skip..skip + len]),
                Piece::Borrowed { from, offset, .. } if from < seq => {
                    self.gaps.entry(from).or_default().push(Gap { at: gap.at, offset: offset + skip, len });
                }
                Piece::Borrowed { .. } => return None,
            }
            gap = Gap { at: gap.at + len, offset: gap.offset + len, len: gap.len - len };
        }
        (gap.len == 0).then_some(())
    }
}
