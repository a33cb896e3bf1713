//! The Rust SDK, on a real store.

mod deploys;
mod people;
mod runs;
mod swarms;
mod workers;
