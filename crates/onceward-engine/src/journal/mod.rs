//! Loading, caching and appending to a journal of any kind. Every operation is built on this.

pub(crate) mod cache;
pub(crate) mod crash;
mod footprint;
pub(crate) mod idempotency;
pub(crate) mod lineage;
mod loaded;
pub(crate) mod reader;

pub(crate) use self::loaded::Journal;
