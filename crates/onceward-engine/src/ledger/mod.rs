//! The operations on the ledger as a whole: proofs, exports, erasure, holds and the rotation of its key.

mod erase;
mod export;
mod indexes;
mod proofs;
mod setback;
pub(crate) mod terms;
mod verify;
