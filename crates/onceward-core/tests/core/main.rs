//! The core's rules, with no store, clock or task.

mod deploys;
mod effects;
mod folding;
mod gates;
mod histories;
mod records;
mod secrets;
mod story;
mod tree_digest;
mod values;
