//! The Rust SDK, on a real store.

mod deploys;
mod people;
mod runs;
mod stores;
mod swarms;
mod workers;
