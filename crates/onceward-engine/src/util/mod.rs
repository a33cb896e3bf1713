//! Small helpers that know nothing of the engine.

pub(crate) mod blocking;
pub mod http;
pub mod random;
pub mod schema;
