//! The operations that change runs. Each makes one [`Change`](change::Change).

mod admission;
pub(crate) mod change;
mod conversations;
mod histories;
mod late;
mod lifecycle;
mod memory;
mod nonces;
mod notes;
mod reports;
mod retry;
mod rewind;
mod snapshots;
mod steering;
mod swarm;
