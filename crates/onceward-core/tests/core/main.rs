//! The core's rules, with no store, clock or task.

mod effects;
mod folding;
mod story;
mod values;
