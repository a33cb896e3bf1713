//! The Rust SDK, on a real store.

mod people;
mod runs;
mod swarms;
mod workers;
