//! What is kept beside the journals and followed from outside: streams, lifecycle events and webhooks.
//!
//! `waiting` has the operations with which readers wait, and `watcher` wakes them.

mod findings;
mod reading;
mod replies;
mod undone;
mod waiting;
pub(crate) mod watcher;
mod webhooks;
