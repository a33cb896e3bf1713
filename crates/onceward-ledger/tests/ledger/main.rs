//! The bytes of the ledger.

mod chains;
mod payloads;
