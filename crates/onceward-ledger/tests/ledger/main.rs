//! The bytes of the ledger.

#![allow(clippy::unwrap_used, reason = "some of what the tests share is plain functions")]

mod bundles;
mod chains;
mod forge;
mod guarantees;
mod payloads;
mod seals;
mod tampering;
