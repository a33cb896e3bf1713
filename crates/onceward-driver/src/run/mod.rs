//! What concerns the run as a whole: its writes, its stream, noticing that it cannot move, and ending its lease.

pub(crate) mod divergence;
pub(crate) mod exit;
mod lifecycle;
mod neighbours;
pub(crate) mod outbox;
mod replay_check;
pub(crate) mod stall;
mod stream;

pub(crate) use self::exit::Exits;
pub(crate) use self::lifecycle::Lifecycle;
pub use self::lifecycle::Parting;
pub(crate) use self::neighbours::Neighbours;
pub(crate) use self::outbox::{Outbox, Purpose};
pub(crate) use self::replay_check::ReplayCheck;
pub(crate) use self::stall::Stall;
pub(crate) use self::stream::Stream;
