//! How an SDK describes a call that the agent makes.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::breaker::Breaker;
use onceward_core::memory::MemoryWrite;
use onceward_core::run::{ApprovalTerms, CallKind, EffectPolicy, LedgerEffect, Pairing, Replay, StepPolicy, Task};
use onceward_core::{Cost, Limits, Result, RunId, Timestamp, Value};

use crate::ModelRequest;

/// A call as an SDK describes it.
#[derive(Clone, Debug)]
pub struct CallSpec {
    /// The name of the function.
    pub name: String,
    /// The arguments that identify it.
    pub args: Value,
    /// Whether the caller awaits it, rather than blocking its thread on it. Only then is its outcome delivered in order.
    pub ordered: bool,
    /// Which recorded call may stand for it if its arguments have changed.
    pub pairing: Pairing,
    /// What sort of call it is.
    pub policy: Policy,
    /// What a step or an effect declares besides.
    pub options: CallOptions,
}

/// The sort of a call, with what is declared about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Policy {
    /// A step.
    Step(StepPolicy),
    /// An effect.
    Effect {
        /// What it declares.
        policy: EffectPolicy,
        /// Its business key.
        once: Option<String>,
        /// Whether this call of it needs approval.
        approval: bool,
    },
    /// A question, a `receive`, a durable sleep, or the wait for another run.
    Wait(WaitPolicy),
    /// One of the language's own timers, such as `setTimeout`, which is to fire after this long.
    PlainTimer(Duration),
    /// A race of this many branches.
    First(u64),
    /// A map.
    Map {
        /// How many items it has.
        len: u64,
        /// How many of them run at once.
        limit: usize,
    },
    /// A loop. Its first request is [`Request::StartLoop`](crate::Request::StartLoop).
    Loop,
}

/// A question, a `receive`, a durable sleep, or the wait for another run.
#[derive(Clone, Debug)]
pub struct WaitPolicy {
    /// Which of them.
    pub kind: CallKind,
    /// The JSON Schema of what may end it.
    pub schema: Value,
    /// When it ends by itself. Only the deadline of its first execution counts.
    pub deadline: Option<Timestamp>,
}

/// How a loop keeps its state true to the world outside.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reconciling {
    /// Whether it has a function that reads its state from there.
    pub reconciles: bool,
    /// Whether a discrepancy pauses the run.
    pub pauses: bool,
    /// How old the steps of a turn may be when an effect in it begins.
    pub max_age: Option<Duration>,
}

/// What a step or an effect declares, beyond how it is retried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallOptions {
    /// The most that one attempt may cost.
    pub cost: Option<Cost>,
    /// The request that it makes of a model, from which a ceiling is worked out if it declares none.
    pub model: Option<Arc<dyn ModelRequest>>,
    /// The dependency that it uses.
    pub breaker: Option<Breaker>,
    /// How often it may be made with the same arguments, with no wait between, before its run is held as looping.
    pub max_repeats: Option<u32>,
    /// The qualified name of its function, such as `shop.crm:Crm.get`.
    pub qualified: Option<String>,
    /// The qualified names of the other functions that are defined under its name.
    pub namesakes: Vec<String>,
    /// The JSON Schema of an effect's result, against which one that a person gives is checked.
    pub returns: Option<Value>,
    /// Whether it is one of Onceward's own steps, such as reading the clock. No budget counts those.
    pub is_builtin: bool,
    /// The terms on which an effect asks for approval, whenever it has to.
    pub approval_terms: ApprovalTerms,
    pub(crate) ledger_effect: Option<LedgerEffect>,
}

impl Default for CallOptions {
    fn default() -> Self {
        let (cost, model, breaker, qualified, namesakes, returns, is_builtin, ledger_effect) = Default::default();
        let (max_repeats, approval_terms) = (Some(100), ApprovalTerms::default());
        Self {
            cost,
            model,
            breaker,
            max_repeats,
            qualified,
            namesakes,
            returns,
            is_builtin,
            approval_terms,
            ledger_effect,
        }
    }
}

impl CallOptions {
    /// Those of one of Onceward's own steps.
    pub fn builtin() -> Self {
        Self { is_builtin: true, ..Self::default() }
    }
}

impl Policy {
    /// The kind that its calls are recorded as.
    pub fn kind(&self) -> CallKind {
        match self {
            Self::Step(_) => CallKind::Step,
            Self::Effect { .. } => CallKind::Effect,
            Self::Wait(wait) => wait.kind,
            Self::PlainTimer(_) => CallKind::Timer,
            Self::First(_) => CallKind::First,
            Self::Map { .. } => CallKind::Map,
            Self::Loop => CallKind::Loop,
        }
    }
}

impl CallSpec {
    /// A call with nothing but its policy.
    pub fn new(name: impl Into<String>, args: Value, ordered: bool, policy: Policy) -> Self {
        Self { name: name.into(), args, ordered, pairing: Pairing::Exact, policy, options: CallOptions::default() }
    }

    /// The effect that starts a child, and returns its id. `namesakes` are the other agents that have its agent's name.
    pub fn spawn(task: Task, namesakes: Vec<String>, ordered: bool) -> Self {
        let (name, args, qualified) = (format!("spawn {}", task.agent), task.input.clone(), task.qualified.clone());
        let mut spec = Self::on_the_ledger(name, args, LedgerEffect::Spawn(task), ordered);
        // Many children on one task is a way to sample, and not a loop.
        spec.options = CallOptions { qualified, namesakes, max_repeats: None, ..spec.options };
        spec
    }

    /// The effect that sends another run a signal.
    pub fn signal(run: RunId, name: &str, value: Value, ordered: bool) -> Result<Self> {
        let args = format!(r#"{{"run":{},"value":{}}}"#, serde_json::json!(run), value.text());
        let effect = LedgerEffect::Signal { run, name: name.to_owned(), value };
        Ok(Self::on_the_ledger(format!("signal {name}"), Value::parse(args, &Limits::CEILING)?, effect, ordered))
    }

    /// The effect that writes to memory. An update starts with no results, and is asked for them by
    /// [`Reply::Compute`](crate::Reply::Compute).
    pub fn remember(write: MemoryWrite, limits: &Limits, ordered: bool) -> Result<Self> {
        let (name, args) = write.check(limits).and_then(|()| write.call())?;
        args.check(limits)?;
        let mut spec = Self::on_the_ledger(name.to_owned(), args, LedgerEffect::Remember(write), ordered);
        // An update's arguments are the same whatever it does, so many in a row are not a loop.
        (spec.options.max_repeats, spec.options.is_builtin) = (None, true);
        Ok(spec)
    }

    /// The loop of a conversation that starts from `state`. A deploy may change that first state freely.
    pub fn conversation(state: Value, ordered: bool) -> Self {
        Self { pairing: Pairing::Keep, ..Self::new("conversation", state, ordered, Policy::Loop) }
    }

    /// The wait for the outcome of another run.
    pub fn join(run: &RunId, ordered: bool) -> Result<Self> {
        let policy = Policy::Wait(WaitPolicy { kind: CallKind::Child, schema: Value::default(), deadline: None });
        Ok(Self::new("result", Value::from_plain(run.as_str().into(), &Limits::CEILING)?, ordered, policy))
    }

    /// A race of so many `branches`.
    pub fn first(branches: u64, ordered: bool) -> Result<Self> {
        let args = Value::from_plain(serde_json::json!({"branches": branches}), &Limits::CEILING)?;
        Ok(Self::new("first", args, ordered, Policy::First(branches)))
    }

    /// One of the language's own timers. Open it in a scope that is named for the function which set it.
    pub fn plain_timer(span: Duration) -> Self {
        Self::new(Replay::PLAIN_TIMER, Value::default(), true, Policy::PlainTimer(span))
    }

    fn on_the_ledger(name: String, args: Value, effect: LedgerEffect, ordered: bool) -> Self {
        let policy = Policy::Effect { policy: EffectPolicy::default(), once: None, approval: false };
        let options = CallOptions { ledger_effect: Some(effect), ..CallOptions::default() };
        Self { options, ..Self::new(name, args, ordered, policy) }
    }
}
