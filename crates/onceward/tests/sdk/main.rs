//! The Rust SDK, on a real store.

mod conversations;
mod deploys;
mod histories;
mod left_behind;
mod memory;
mod neighbours;
mod people;
mod runs;
mod scenarios;
mod stores;
mod swarms;
mod timing;
mod workers;
