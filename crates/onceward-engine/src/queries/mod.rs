//! The operations that only read runs.

mod comparison;
mod history;
mod lists;
mod stability;
mod tree;
mod views;
