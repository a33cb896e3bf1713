//! Cutting a stream of bytes, which anybody may have made, into frames.

use onceward_core::{Error, Result};

use super::{Frame, MAGIC, Writer};
use crate::PublicKey;

const SIGNATURE_BYTES: usize = 64;

pub(super) struct Cutter {
    /// What has come, of which the first `used` bytes have been cut.
    buffer: Vec<u8>,
    used: usize,
    /// How many bytes came before the buffer.
    passed: u64,
    /// The most bytes that a frame may have.
    most: usize,
    /// Set once the first line has been read.
    hash: Option<Writer>,
}

pub(super) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::Unverified(format!("the bundle is malformed: {why}"))
}

fn not_a_bundle() -> Error {
    Error::Unverified("this is not a bundle, such as `onceward export` writes".to_owned())
}

impl Cutter {
    pub(super) fn new(most: usize) -> Self {
        Self { buffer: Vec::new(), used: 0, passed: 0, most, hash: None }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.passed += self.buffer.drain(..std::mem::take(&mut self.used)).len() as u64;
        self.buffer.extend(bytes);
    }

    /// The next frame and its size, if all of it has come.
    pub(super) fn next(&mut self) -> Result<Option<(Frame, usize)>> {
        if self.hash.is_none() && self.buffer.len() >= MAGIC.len() {
            self.read_first_line()?;
        }
        let (at, rest) = (self.passed + self.used as u64, &self.buffer[self.used..]);
        let Some((hash, (len, body))) = self.hash.as_mut().zip(rest.split_first_chunk()) else { return Ok(None) };
        let len = u32::from_be_bytes(*len) as usize;
        if len == 0 && body.len() > SIGNATURE_BYTES {
            return Err(malformed(format_args!("it goes on after its end, which is at byte {at}")));
        } else if len > self.most {
            return Err(Error::Unverified(format!(
                "the bundle has a part of {len} bytes at byte {at}, over the limit of {}; it is damaged, or else \
                 needs a higher ONCEWARD_MAX_PAYLOAD_BYTES",
                self.most
            )));
        }
        let Some(mut body) = body.get(..len).filter(|_| len > 0) else { return Ok(None) };
        let frame = ciborium::from_reader(&mut body).ok().filter(|_| body.is_empty());
        let frame = frame.ok_or_else(|| malformed(format_args!("the part at byte {at} cannot be read")))?;
        hash.absorb(&rest[..4 + len]);
        self.used += 4 + len;
        Ok(Some((frame, len)))
    }

    fn read_first_line(&mut self) -> Result<()> {
        match self.buffer.strip_prefix(&MAGIC[..MAGIC.len() - 2]) {
            Some([b'1', b'\n', ..]) => {}
            Some([b'1'..=b'9', b'0'..=b'9' | b'\n', ..]) => {
                return Err(Error::newer_format("the bundle is in a later format"));
            }
            _ => return Err(not_a_bundle()),
        }
        (self.hash, self.used) = (Some(Writer::begin(&mut Vec::new())), MAGIC.len());
        Ok(())
    }

    /// Once nothing more will come, returns a test of whether a key signed it all.
    pub(super) fn end(&self) -> Result<impl Fn(&PublicKey) -> bool> {
        let hash = self.hash.ok_or_else(not_a_bundle)?;
        let signature = self.buffer[self.used..].strip_prefix(&[0; 4]).filter(|it| it.len() == SIGNATURE_BYTES);
        let signature = signature.map(<[u8]>::to_vec).ok_or_else(|| {
            let len = self.passed + self.buffer.len() as u64;
            Error::Unverified(format!("the bundle is cut short: it stops at byte {len}, before its signature"))
        })?;
        Ok(move |key: &PublicKey| key.signed(&hash.message(), &signature))
    }
}
