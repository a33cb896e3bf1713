//! The core's rules, with no store, clock or task.

mod effects;
mod folding;
mod gates;
mod records;
mod story;
mod values;
