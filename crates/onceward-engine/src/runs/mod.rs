//! The operations that change runs. Each makes one [`Change`](change::Change).

mod admission;
pub(crate) mod change;
mod histories;
mod late;
mod lifecycle;
mod nonces;
mod notes;
mod reports;
mod rewind;
mod snapshots;
mod steering;
mod swarm;
