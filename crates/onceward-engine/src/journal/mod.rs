//! Loading, caching and appending to a journal of any kind. Every operation is built on this.

pub(crate) mod crash;
pub(crate) mod lineage;
mod loaded;
pub(crate) mod memo;
pub(crate) mod reader;
pub(crate) mod shelf;

pub(crate) use self::loaded::Journal;
