//! The Rust SDK, on a real store.

mod people;
mod runs;
mod workers;
