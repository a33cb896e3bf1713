//! What is kept beside the journals and followed from outside: streams, lifecycle events and webhooks.

mod reading;
mod webhooks;
