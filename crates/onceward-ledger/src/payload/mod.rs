//! Payloads, stored so that repeated content is stored once.
//!
//! An agent's history is a result, then part of every later argument and checkpoint. Written out each time, it would
//! take quadratic space. So a payload may be a *splice*: its own bytes between ranges of the text of earlier payloads.
//!
//! Those may be splices too. Reading follows only the ranges that it needs, and `depth` bounds how far: a payload may
//! stand on a chain of splices no longer than its own size warrants. So the cost of reading a value follows the size of
//! that value, and not the length of the journal.

mod pack;
mod unpack;

use std::cell::RefCell;
use std::io::Read;

use ciborium::Value as Cbor;
use onceward_core::{Digest, Limits, Seq};

pub use pack::Packer;
pub use unpack::Unpacking;

use crate::envelope::{array, number, to_bytes};

const COMPRESSED: u8 = 1;
const SPLICED: u8 = 2;

/// No text is longer than this, so that a damaged payload cannot ask for all of memory.
const MAX_TEXT_BYTES: usize = 1 << 30;

/// Compressing less than this saves nothing.
const MIN_COMPRESSED_BYTES: usize = 96;

/// A stretch of a payload's text.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Own(Vec<u8>),
    Borrowed { from: Seq, offset: usize, len: usize },
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Borrowed { len, .. } => *len,
        }
    }

    fn from_cbor(piece: Cbor) -> Option<Self> {
        let size = |value| usize::try_from(number(value)?).ok().filter(|size| *size <= MAX_TEXT_BYTES);
        match piece {
            Cbor::Bytes(bytes) => Some(Self::Own(bytes)),
            Cbor::Array(range) => match range.as_slice() {
                [from, offset, len] => {
                    Some(Self::Borrowed { from: Seq(number(from)?), offset: size(offset)?, len: size(len)? })
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn into_cbor(self) -> Cbor {
        match self {
            Self::Own(bytes) => Cbor::Bytes(bytes),
            Self::Borrowed { from, offset, len } => [from.0, offset as u64, len as u64].map(Cbor::from).to_vec().into(),
        }
    }
}

/// A stored payload, parsed.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The length of the longest chain of splices under it, itself included.
    depth: u64,
    /// The hash of a splice's whole text. Through it, the commitment also covers what is borrowed.
    hash: Option<Digest>,
    /// Its pieces, each with the offset at which it ends.
    pieces: Vec<(usize, Piece)>,
}

impl Stored {
    /// Parses the stored form, if these bytes are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&form, body) = bytes.split_first().filter(|(form, _)| **form <= COMPRESSED | SPLICED)?;
        let body = if form & COMPRESSED == 0 { body.to_vec() } else { decompress(body, MAX_TEXT_BYTES)? };
        if form & SPLICED == 0 {
            return Some(Self { depth: 0, hash: None, pieces: vec![(body.len(), Piece::Own(body))] });
        }
        let mut items = ciborium::from_reader::<Cbor, _>(body.as_slice()).ok()?.into_array().ok()?.into_iter();
        let (depth, hash) = (number(&items.next()?)?, Digest(array(&items.next()?)?));
        let mut end = 0;
        let placed = |item| {
            let piece = Piece::from_cbor(item)?;
            end += piece.len();
            (end <= MAX_TEXT_BYTES).then_some((end, piece))
        };
        Some(Self { depth, hash: Some(hash), pieces: items.map(placed).collect::<Option<_>>()? })
    }

    /// Moves out its bytes if it is no splice, which spares a copy. What is left is enough for [`Packer::remember`].
    pub fn take_whole(&mut self) -> Option<Vec<u8>> {
        match self.pieces.pop_if(|_| self.hash.is_none())? {
            (_, Piece::Own(text)) => Some(text),
            (_, Piece::Borrowed { .. }) => None,
        }
    }

    fn len(&self) -> usize {
        self.pieces.last().map_or(0, |(end, _)| *end)
    }
}

/// The text of a payload that is no splice, if it has up to `most` bytes and can be walked on the stack.
pub(crate) fn read_whole(bytes: &[u8], most: usize) -> Option<String> {
    let body = match bytes.split_first()? {
        (0, body) => body.to_vec(),
        (&COMPRESSED, body) => decompress(body, most)?,
        _ => return None,
    };
    let mut roomy = Limits::CEILING;
    (roomy.payload_bytes, roomy.depth) = (most, roomy.depth + 16);
    String::from_utf8(body).ok().filter(|text| roomy.check_text(text).is_ok())
}

pub(crate) fn write_whole(text: &[u8]) -> Vec<u8> {
    write(0, text)
}

fn write_splice(depth: u64, text: &[u8], pieces: impl Iterator<Item = Piece>) -> Vec<u8> {
    let head = [depth.into(), Cbor::Bytes(Digest::of(text).0.to_vec())];
    write(SPLICED, &to_bytes(&Cbor::Array(head.into_iter().chain(pieces.map(Piece::into_cbor)).collect())))
}

fn write(form: u8, body: &[u8]) -> Vec<u8> {
    match compress(body).filter(|compressed| compressed.len() < body.len()) {
        Some(compressed) => [&[form | COMPRESSED], compressed.as_slice()].concat(),
        None => [&[form], body].concat(),
    }
}

// Making a context costs more than using it on a small payload.
thread_local! {
    static COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<zstd::zstd_safe::DCtx<'static>> = RefCell::default();
}

fn compress(body: &[u8]) -> Option<Vec<u8>> {
    (body.len() >= MIN_COMPRESSED_BYTES).then(|| COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(body).ok()))?
}

fn decompress(body: &[u8], most: usize) -> Option<Vec<u8>> {
    DECOMPRESSOR.with_borrow_mut(|context| {
        context.reset(zstd::zstd_safe::ResetDirective::SessionOnly).ok()?;
        // A buffer that grows leaves its earlier copies with the allocator. The frame's own word is only a hint.
        let declared = zstd::zstd_safe::get_frame_content_size(body).ok().flatten().unwrap_or(0);
        let mut text = Vec::with_capacity(declared.min(most.min(Limits::default().payload_bytes) as u64) as usize);
        zstd::Decoder::with_context(body, context).take(most as u64 + 1).read_to_end(&mut text).ok()?;
        (text.len() <= most).then_some(text)
    })
}
