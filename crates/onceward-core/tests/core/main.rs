//! The core's rules, with no store, clock or task.

mod deploys;
mod effects;
mod folding;
mod gates;
mod records;
mod secrets;
mod story;
mod values;
