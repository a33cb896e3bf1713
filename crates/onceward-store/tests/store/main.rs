//! The stores' tests.

#![allow(clippy::unwrap_used, reason = "the suite's tests are plain functions")]

mod addresses;
mod archive;
mod commits;
mod place;
mod suite;
mod watching;
