//! What attempts cost, and whether they may begin. A call with no budget or breaker over it pays nothing for this.

mod admission;
mod attempt;
mod estimate;
mod inner;
mod tab;

use std::collections::{BTreeMap, HashMap};

pub(crate) use self::admission::Metering;
use self::admission::{Queue, Repeat};
use self::attempt::Attempt;
pub use self::attempt::{AttemptId, AttemptStatus};
pub use self::estimate::{Estimate, ModelRequest};
use self::inner::Inner;
use crate::Ticket;

#[derive(Clone, Default)]
pub(crate) struct Budgets {
    /// Whether there is a budget over the run.
    pub(crate) is_metered: bool,
    /// The attempts that are executing, and those that have ended while their functions can still spend.
    attempts: BTreeMap<AttemptId, Attempt>,
    next_attempt: u64,
    /// The calls inside those.
    pub(crate) inners: BTreeMap<Ticket, Inner>,
    /// The calls that a budget delays, by their names.
    queues: BTreeMap<String, Queue>,
    /// How often each call has been made since a wait last ended.
    pub(crate) repeats: HashMap<Repeat, u32>,
}

impl Budgets {
    pub(crate) fn new(is_metered: bool) -> Self {
        Self { is_metered, ..Self::default() }
    }

    pub(crate) fn forget_repeats(&mut self) {
        self.repeats.clear();
    }
}
