//! Steps.

use std::time::Duration;

use onceward_core::breaker::Breaker;
use onceward_core::run::{Pairing, StepPolicy};
use onceward_core::{Cost, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::{execute_inside, follow, is_executing, qualified_name};
use super::{Context, Fault};
use crate::driver::{CallOptions, Policy, Reply, Request, unexpected};

/// A step, being described. See [`Context::step`].
#[must_use = "a step does nothing until it is run"]
pub struct Step<'a, A> {
    cx: &'a Context,
    name: &'a str,
    args: A,
    policy: StepPolicy,
    timeout: Option<Duration>,
    pairing: Pairing,
    options: CallOptions,
}

impl Context {
    /// A call that is safe to repeat, such as a model call or a read. It is identified by `name` and `args`; whatever
    /// else its function captures (a client, a credential) is neither compared nor stored.
    pub fn step<'a, A>(&'a self, name: &'a str, args: A) -> Step<'a, A> {
        Step {
            cx: self,
            name,
            args,
            policy: StepPolicy::default(),
            timeout: None,
            pairing: Pairing::Exact,
            options: CallOptions::default(),
        }
    }

    /// One of Onceward's own steps.
    pub(super) fn builtin<'a, A>(&'a self, name: &'a str, args: A) -> Step<'a, A> {
        Step { options: CallOptions::builtin(), ..self.step(name, args) }
    }
}

impl<A: Serialize + Clone> Step<'_, A> {
    /// Attempts after the first. None by default.
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy.retries = retries;
        self
    }

    /// The first pause between attempts, which then doubles. Half a second by default.
    pub fn backoff(mut self, first: Duration) -> Self {
        self.policy.backoff = first.into();
        self
    }

    /// How long one attempt may take. Unlimited by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Takes the recorded result even if the arguments have changed since.
    pub fn keep_on_change(self) -> Self {
        Self { pairing: Pairing::Keep, ..self }
    }

    /// The most that one attempt may cost. That is reserved first, at the price of a second sync.
    pub fn cost(mut self, ceiling: Cost) -> Self {
        self.options.cost = Some(ceiling);
        self
    }

    /// Says that it makes this `request` of a model, from which its ceiling is worked out.
    #[doc(hidden)]
    pub fn asking(mut self, request: crate::model::Request) -> Self {
        self.options.model = Some(std::sync::Arc::new(request));
        self
    }

    /// The dependency that it uses. While that keeps failing, its callers wait.
    pub fn breaker(mut self, breaker: Breaker) -> Self {
        self.options.breaker = Some(breaker);
        self
    }

    /// How often it may be made with the same arguments, with no wait between, before the run is held: 100 by default.
    pub fn max_repeats(mut self, most: Option<u32>) -> Self {
        self.options.max_repeats = most;
        self
    }

    /// Returns the recorded outcome, calling `function` to get one if there is none.
    ///
    /// A replay does not call `function`, so it cannot change a captured variable. Return the change instead.
    ///
    /// ```compile_fail,E0594
    /// # async fn agent(cx: onceward::Context) {
    /// let mut count = 0;
    /// cx.step("read", ()).run(|()| {
    ///     count += 1;
    ///     async { Ok(()) }
    /// }).await;
    /// # }
    /// ```
    pub async fn run<T, F>(mut self, mut function: impl Fn(A) -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Fault>>,
    {
        if is_executing() {
            let sent = self.options.model.as_ref().map(|_| super::codec::encode(&self.args, self.cx.limits()));
            return execute_inside(self.name, self.options, sent.transpose()?.unwrap_or_default(), move || {
                function(self.args)
            })
            .await;
        }
        self.options.qualified = qualified_name(&function).filter(|_| !self.options.is_builtin);
        let pending =
            self.cx.open_with(self.name, &self.args, self.pairing, Policy::Step(self.policy), self.options)?;
        let mut request = Request::Next;
        loop {
            match follow(&pending.call, request).await? {
                Reply::Deliver(delivery) => return pending.deliver(delivery).await,
                Reply::Execute(_) => {
                    let (args, shown) = (self.args.clone(), self.cx.shown(&self.args));
                    // A shared borrow across the await would need the function to be `Sync`.
                    let function = &mut function;
                    let attempt =
                        self.cx.attempt(&pending.call, self.name, shown, self.timeout, move || function(args));
                    request = Request::Attempted(attempt.await?);
                }
                other => return Err(unexpected(&other)),
            }
        }
    }
}
