//! What an SDK and the driver say to each other about a call.

use onceward_core::run::{CallKind, EffectPolicy, LedgerEffect, Pairing, StepPolicy, Task};
use onceward_core::{Limits, Outcome, Result, RunId, Value};

#[cfg(doc)]
use super::Call;
use super::{Tolls, WaitPolicy};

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
    /// What a step or an effect declares besides.
    pub tolls: Tolls,
}

impl CallSpec {
    /// A call with nothing but its policy.
    pub fn new(name: impl Into<String>, args: Value, ordered: bool, policy: Policy) -> Self {
        Self { name: name.into(), args, ordered, pairing: Pairing::Exact, policy, tolls: Tolls::default() }
    }

    /// The effect that starts a child, and returns its id. `namesakes` are the other agents that have its agent's name.
    pub fn spawn(task: Task, namesakes: Vec<String>, ordered: bool) -> Self {
        let qualified = task.qualified.clone();
        let mut spec = Self::ledger_effect(
            format!("spawn {}", task.agent),
            task.input.clone(),
            LedgerEffect::Spawn(task),
            ordered,
        );
        (spec.tolls.qualified, spec.tolls.namesakes) = (qualified, namesakes);
        spec
    }

    /// The effect that sends another run a signal.
    pub fn signal(run: RunId, name: &str, value: Value, ordered: bool) -> Result<Self> {
        let args = Value::parse(
            format!(r#"{{"run":{},"value":{}}}"#, serde_json::json!(run), value.text()),
            &Limits::CEILING,
        )?;
        Ok(Self::ledger_effect(
            format!("signal {name}"),
            args,
            LedgerEffect::Signal { run, name: name.to_owned(), value },
            ordered,
        ))
    }

    /// The wait for the outcome of another run.
    pub fn join(run: &RunId, ordered: bool) -> Result<Self> {
        let policy = Policy::Wait(WaitPolicy { kind: CallKind::Child, schema: Value::default(), deadline: None });
        Ok(Self::new("result", Value::from_plain(run.as_str().into(), &Limits::CEILING)?, ordered, policy))
    }

    fn ledger_effect(name: String, args: Value, ledger_effect: LedgerEffect, ordered: bool) -> Self {
        let policy = Policy::Effect { policy: EffectPolicy::default(), once: None, approval: false };
        // Many children on one task is a way to sample, and not a loop.
        let max_repeats = Tolls::default().max_repeats.filter(|_| !matches!(ledger_effect, LedgerEffect::Spawn(_)));
        Self {
            tolls: Tolls { ledger_effect: Some(ledger_effect), max_repeats, ..Tolls::default() },
            ..Self::new(name, args, ordered, policy)
        }
    }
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
    /// Log this as a warning, and call [`Call::advance`].
    Warn(String),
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
