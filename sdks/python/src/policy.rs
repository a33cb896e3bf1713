//! What is declared about calls.

use std::sync::Arc;

use onceward::driver::{self, CallOptions, WaitPolicy};
use onceward::operation::wire;
use onceward::{Breaker, model};
use onceward_core::run::{ApprovalTerms, CallKind, EffectPolicy, Pairing, StepPolicy};
use onceward_core::{Millis, Timestamp};
use pyo3::prelude::*;

use crate::values::{Value, raise};

/// What is declared about a call. A setting that is `None` takes the core's default.
#[pyclass(frozen)]
pub(crate) struct Policy(pub(crate) driver::Policy, pub(crate) Pairing, pub(crate) CallOptions);

impl Policy {
    fn with(&self, change: impl FnOnce(&mut CallOptions)) -> Self {
        let mut options = self.2.clone();
        change(&mut options);
        Self(self.0.clone(), self.1, options)
    }
}

#[pymethods]
impl Policy {
    #[staticmethod]
    fn step(retries: u32, backoff_ms: Option<u64>, keep: bool) -> Self {
        let backoff = backoff_ms.map_or(StepPolicy::default().backoff, Millis);
        Self(
            driver::Policy::Step(StepPolicy { retries, backoff }),
            if keep { Pairing::Keep } else { Pairing::Exact },
            CallOptions::default(),
        )
    }

    #[staticmethod]
    fn effect(
        retries: Option<u32>,
        backoff_ms: Option<u64>,
        timeout_ms: Option<u64>,
        keyed_ms: Option<u64>,
        lookup: bool,
        undoable: bool,
    ) -> Self {
        let mut policy = EffectPolicy { lookup, ..EffectPolicy::default() };
        policy.retries = retries.unwrap_or(policy.retries);
        policy.backoff = backoff_ms.map_or(policy.backoff, Millis);
        policy.terms.timeout_ms = timeout_ms.map_or(policy.terms.timeout_ms, Millis);
        policy.terms.keyed_ms = keyed_ms.map(Millis);
        policy.terms.undoable = undoable;
        Self(driver::Policy::Effect { policy, once: None, approval: false }, Pairing::Exact, CallOptions::default())
    }

    fn guarded(&self, breaker: Option<(String, u32, u64)>, max_repeats: Option<u32>) -> Self {
        let breaker =
            breaker.map(|(name, failures, cooldown)| Breaker::new(name).opening(failures, Millis(cooldown).into()));
        self.with(|options| (options.breaker, options.max_repeats) = (breaker, max_repeats))
    }

    fn costing(&self, cost: &str) -> PyResult<Self> {
        let cost = wire::parse(cost).map_err(raise)?;
        Ok(self.with(|options| options.cost = Some(cost)))
    }

    fn asking(&self, request: &str) -> PyResult<Self> {
        let request = Arc::new(wire::parse::<model::Request>(request).map_err(raise)?);
        Ok(self.with(|options| options.model = Some(request)))
    }

    fn defined_as(&self, qualified: Option<String>, namesakes: Vec<String>) -> Self {
        self.with(|options| (options.qualified, options.namesakes) = (qualified, namesakes))
    }

    fn returning(&self, schema: Value) -> Self {
        self.with(|options| options.returns = Some(schema.0))
    }

    fn approving(&self, timeout_ms: Option<u64>, remind_ms: Vec<u64>, approvers: Vec<String>) -> PyResult<Self> {
        let (timeout, remind) = (timeout_ms.map(Millis), remind_ms.into_iter().map(Millis).collect());
        let terms = ApprovalTerms { timeout, remind, approvers };
        terms.check().map_err(raise)?;
        Ok(self.with(|options| options.approval_terms = terms))
    }

    fn builtin(&self) -> Self {
        self.with(|options| options.is_builtin = true)
    }

    /// An effect's policy for one call of it.
    fn for_call(&self, once: Option<String>, approval: bool) -> Self {
        match &self.0 {
            driver::Policy::Effect { policy, .. } => {
                Self(driver::Policy::Effect { policy: *policy, once, approval }, self.1, self.2.clone())
            }
            other => Self(other.clone(), self.1, self.2.clone()),
        }
    }

    #[staticmethod]
    fn wait(kind: &str, schema: Value, deadline_ms: Option<u64>) -> Self {
        let kind = match kind {
            "question" => CallKind::Question,
            "signal" => CallKind::Signal,
            _ => CallKind::Timer,
        };
        Self(
            driver::Policy::Wait(WaitPolicy { kind, schema: schema.0, deadline: deadline_ms.map(Timestamp) }),
            Pairing::Exact,
            CallOptions::default(),
        )
    }

    #[staticmethod]
    fn map(len: u64, limit: usize) -> Self {
        Self(driver::Policy::Map { len, limit }, Pairing::Exact, CallOptions::default())
    }

    #[staticmethod]
    fn turns(upgrade_to: Option<u32>) -> Self {
        Self(driver::Policy::Loop, upgrade_to.map_or(Pairing::Exact, Pairing::Upgrade), CallOptions::default())
    }

    #[getter]
    fn timeout_ms(&self) -> Option<u64> {
        if let driver::Policy::Effect { policy, .. } = &self.0 { Some(policy.terms.timeout_ms.0) } else { None }
    }
}
