//! The ledger format: how entries become bytes that anybody can check. There is no I/O here.
//!
//! An entry is stored in two parts. The *envelope* is signed, chained to the one before, and kept for ever; it holds
//! nothing that a user wrote but ids. The *payload* holds the rest, and the envelope binds it only through a salted
//! commitment, so a payload can be erased while every signature and link still verifies. `docs/format.md` gives the
//! bytes.

mod chain;
mod envelope;
mod key;
mod payload;

pub use chain::{Chain, Checked, Signed, Tip};
pub use envelope::{Envelope, FORMAT, Header, LedgerId};
pub use key::{NotaryKey, PublicKey, Secret};
pub use payload::{Packer, Stored, Unpacking};
