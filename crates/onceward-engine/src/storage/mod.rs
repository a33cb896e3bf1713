//! Finding, opening, backing up and copying stores.

pub(crate) mod backup;
pub(crate) mod copy;
mod default_store;
pub(crate) mod opening;
mod transfer;
