//! Records of intent, and the contracts that they are judged by.

pub(crate) mod actions;
mod contracts;
mod guidance;
mod views;
