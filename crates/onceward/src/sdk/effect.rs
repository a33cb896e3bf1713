//! Effects.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward_core::breaker::Breaker;
use onceward_core::run::{EffectPolicy, Finding, Pairing};
use onceward_core::{Cost, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::{RUNS, execute, follow, qualified_name};
use super::{Approval, Context, Fault, codec, result_schema};
use crate::driver::{CallOptions, Policy, Reply, Request, unexpected, unwatched};

type Lookup<A, T> = Box<dyn FnMut(String, A) -> BoxFuture<'static, Result<Finding<T>, Fault>> + Send>;

/// An effect, being described. See [`Context::effect`].
#[must_use = "an effect does nothing until it is run"]
pub struct Effect<'a, A, T> {
    cx: &'a Context,
    name: &'a str,
    args: A,
    policy: EffectPolicy,
    once: Option<String>,
    approval: Approval,
    lookup: Option<Lookup<A, T>>,
    options: CallOptions,
}

impl Context {
    /// A call that changes the world, such as a payment. If its outcome is lost, it is attempted again only as
    /// [`keyed`](Effect::keyed) or [`lookup`](Effect::lookup) allow. With neither, the run waits for a person.
    pub fn effect<'a, A, T>(&'a self, name: &'a str, args: A) -> Effect<'a, A, T> {
        Effect {
            cx: self,
            name,
            args,
            policy: EffectPolicy::default(),
            once: None,
            approval: false.into(),
            lookup: None,
            options: CallOptions::default(),
        }
    }
}

impl<A, T> Effect<'_, A, T>
where
    A: Serialize + Clone + Send + 'static,
    T: Serialize + DeserializeOwned + Send + 'static,
{
    /// Declares that for `window` after it first sees a key, the target acts on that key only once.
    pub fn keyed(mut self, window: Duration) -> Self {
        self.policy.terms.keyed_ms = Some(window.into());
        self
    }

    /// Gives a way to ask the target whether the attempt with a key happened.
    pub fn lookup<F>(mut self, mut lookup: impl FnMut(String, A) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Finding<T>, Fault>> + Send + 'static,
    {
        self.policy.lookup = true;
        Self { lookup: Some(Box::new(move |key, args| Box::pin(lookup(key, args)))), ..self }
    }

    /// A business key, such as `refund:1042`, under which only one effect happens in all runs.
    pub fn once(self, key: impl Into<String>) -> Self {
        Self { once: Some(key.into()), ..self }
    }

    /// If `needed`, first asks a person to approve these exact arguments. A no is [`Error::Denied`]. For a deadline,
    /// reminders or named approvers, give an [`Approval`] in place of `true`.
    pub fn approval(self, needed: impl Into<Approval>) -> Self {
        Self { approval: needed.into(), ..self }
    }

    /// How long one attempt may take, and so how long its request may still be on its way. A minute by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.policy.terms.timeout_ms = timeout.into();
        self
    }

    /// Further attempts, where those are safe, and further lookups, before the run waits. Three by default.
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy.retries = retries;
        self
    }

    /// The first pause between them, which then doubles. Half a second by default.
    pub fn backoff(mut self, first: Duration) -> Self {
        self.policy.backoff = first.into();
        self
    }

    /// The most that one attempt may cost. That is reserved first, at the price of a second sync.
    pub fn cost(mut self, ceiling: Cost) -> Self {
        self.options.cost = Some(ceiling);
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

    /// Returns the recorded outcome, calling `function` with the effect's key to get one if there is none. Once begun,
    /// the effect goes on to its end even if this future is dropped.
    pub async fn run<F>(self, mut function: impl FnMut(String, A) -> F + Send + 'static) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>> + Send + 'static,
    {
        let Self { cx, name, args, mut policy, once, approval, mut lookup, mut options } = self;
        (options.qualified, options.returns) = (qualified_name(&function), result_schema::of::<T>());
        let (approval, terms) = approval.checked()?;
        options.approval_terms = terms;
        policy.terms.undoable = cx.undos.has(name);
        if approval {
            cx.outlast_other_futures(name).await?;
        }
        let pending = cx.open_with(name, &args, Pairing::Exact, Policy::Effect { policy, once, approval }, options)?;
        let (call, limits, timeout) = (pending.call.clone(), *cx.limits(), Some(policy.terms.timeout_ms.into()));
        let (cx, name) = (Context { tasks: Arc::default(), ..cx.clone() }, name.to_owned());
        let runs = RUNS.try_with(Clone::clone).unwrap_or_default();
        let shielded = tokio::spawn(RUNS.scope(runs, async move {
            let mut request = Request::Next;
            loop {
                request = match (follow(&call, request).await?, &mut lookup) {
                    (Reply::Deliver(delivery), _) => return Ok(delivery),
                    (Reply::Execute(key), _) => {
                        let (shown, given, function) = (cx.shown(&args), args.clone(), &mut function);
                        let work = move || function(key.unwrap_or_default(), given);
                        let attempt = cx.attempt(&call, &name, shown, timeout, work).await;
                        Request::Attempted(attempt.inspect_err(|_| call.close())?)
                    }
                    (Reply::Lookup(key), Some(lookup)) => {
                        let given = args.clone();
                        Request::LookedUp(match execute(None, timeout, || lookup(key, given)).await {
                            Ok(Finding::Happened(result)) => {
                                codec::encode_result(&result, &limits).map_or(Finding::Unknown, Finding::Happened)
                            }
                            Ok(Finding::NotHappened) => Finding::NotHappened,
                            Ok(Finding::Unknown) | Err(_) => Finding::Unknown,
                        })
                    }
                    (other, _) => return Err(unexpected(&other)),
                };
            }
        }));
        match unwatched(shielded).await {
            Ok(delivery) => pending.deliver(delivery?).await,
            Err(ended) => Err(ended.try_into_panic().map_or(Error::Stopped, |panic| std::panic::resume_unwind(panic))),
        }
    }
}
