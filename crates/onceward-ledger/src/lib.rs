//! The ledger format: how entries become bytes that anybody can check. There is no I/O here.
//!
//! An entry is stored in two parts. The *envelope* is signed, chained to the one before, and kept for ever; it holds
//! nothing that a user wrote but ids. The *payload* holds the rest, and the envelope binds it only through a salted
//! commitment, so a payload can be erased while every signature and link still verifies. `docs/format.md` gives the
//! bytes.
//!
//! A chain cannot show that it was cut short, or removed whole. So the ends of all chains go into one Merkle [`tree`],
//! whose signed head is a [`Seal`]. A [`bundle`] carries journals, a seal and proofs to somebody who has no store.

pub mod bundle;
mod chain;
mod envelope;
mod key;
mod payload;
mod ring;
mod seal;
pub mod tree;

pub use chain::{Chain, Checked, Signed, Tip};
pub use envelope::{Envelope, FORMAT, Header, LedgerId};
pub use key::{KeyFile, NotaryKey, PublicKey, Secret};
pub use payload::{Packer, Stored, Unpacking};
pub use ring::Ring;
pub use seal::{Seal, SignedSeal};
