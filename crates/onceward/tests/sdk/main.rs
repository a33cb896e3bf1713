//! The Rust SDK, on a real store.

mod deploys;
mod histories;
mod neighbours;
mod people;
mod runs;
mod scenarios;
mod stores;
mod swarms;
mod timing;
mod workers;
