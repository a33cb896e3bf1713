//! What an SDK and the driver say to each other about a call.

use onceward_core::run::{EffectPolicy, Pairing, StepPolicy};
use onceward_core::{Outcome, Value};

#[cfg(doc)]
use super::Call;
use super::WaitPolicy;

/// A call as an SDK describes it.
#[derive(Clone, Debug)]
pub struct CallSpec {
    /// The name of the function.
    pub name: String,
    /// The arguments that identify it.
    pub args: Value,
    /// Whether the caller awaits it, rather than blocking its thread on it.
    pub ordered: bool,
    /// Which recorded call may stand for it if its arguments have changed.
    pub pairing: Pairing,
    /// What sort of call it is.
    pub policy: Policy,
}

/// The sort of a call, with what is declared about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Policy {
    /// A step. Drive it from [`Call::start`].
    Step(StepPolicy),
    /// An effect. Drive it from [`Call::start`].
    Effect {
        /// What it declares.
        policy: EffectPolicy,
        /// Its business key.
        once: Option<String>,
        /// Whether this call of it needs approval.
        approval: bool,
    },
    /// A question, a `receive` or a timer. Drive it from [`Call::start`].
    Wait(WaitPolicy),
    /// A `first`. Drive it from [`Call::open_first`].
    First,
    /// A map. Drive it from [`Call::open_map`].
    Map,
    /// A loop. Drive it from [`Call::open_loop`].
    Loop,
}

/// What the SDK must do next about a step or an effect.
#[derive(Clone, Debug)]
pub enum Action {
    /// Call the function, with this key if it is an effect's, and pass what came of it to [`Call::attempted`].
    Execute(Option<String>),
    /// Call the lookup with this key, and pass what it found to [`Call::looked_up`].
    Lookup(String),
    /// Let the agent's other tasks run until they wait, close the call, and give the agent this.
    Deliver(Delivery),
}

/// An outcome whose turn has come.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The result or error.
    pub outcome: Outcome,
    /// Whether a person gave it, in which case it may lack the tags of its type.
    pub by_hand: bool,
}
