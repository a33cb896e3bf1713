//! The workers and servers of a store: which are present, and handing them the runs that are due.

mod processes;
pub(crate) mod workers;
