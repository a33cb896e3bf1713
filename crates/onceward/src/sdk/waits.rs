//! Waiting for people and for time.

use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward_core::run::{CallKind, Pairing};
use onceward_core::{Outcome, Result, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Context, codec};
use crate::driver::{CallSpec, Policy, Reply, Request, WaitPolicy, unexpected};

/// One way for a [`first`](Context::first) to end.
pub struct Branch<'a, T>(Box<dyn FnOnce(Context) -> BoxFuture<'a, Result<T>> + Send + 'a>);

impl<'a, T> Branch<'a, T> {
    /// A branch that makes its calls through the context that it is given.
    ///
    /// A race that has ended is not replayed, so a branch cannot change a captured variable. Return the change instead.
    ///
    /// ```compile_fail,E0594
    /// # async fn agent(cx: onceward::Context) {
    /// let mut count = 0;
    /// onceward::Branch::new(|_| {
    ///     count += 1;
    ///     async { Ok(()) }
    /// });
    /// # }
    /// ```
    pub fn new<F: Future<Output = Result<T>> + Send + 'a>(branch: impl Fn(Context) -> F + Send + 'a) -> Self {
        Self(Box::new(move |cx| Box::pin(branch(cx))))
    }
}

impl Context {
    /// Asks a person, and waits for an answer of type `T`. After `timeout`, it is [`Error::Expired`].
    pub async fn ask<T>(&self, name: &str, question: impl Serialize, timeout: Option<Duration>) -> Result<T>
    where
        T: DeserializeOwned + JsonSchema,
    {
        self.wait(CallKind::Question, name, question, timeout).await
    }

    /// Takes the oldest signal of this name and type, waiting for one if need be. After `timeout`, it is
    /// [`Error::Expired`].
    pub async fn receive<T: DeserializeOwned + JsonSchema>(&self, name: &str, timeout: Option<Duration>) -> Result<T> {
        self.wait(CallKind::Signal, name, (), timeout).await
    }

    /// Waits for `span` from when this was first called, however many restarts that takes.
    pub async fn sleep(&self, span: Duration) -> Result<()> {
        self.wait(CallKind::Timer, "sleep", json!({"seconds": span.as_secs_f64()}), Some(span)).await
    }

    async fn wait<T>(&self, kind: CallKind, name: &str, subject: impl Serialize, timeout: Option<Duration>) -> Result<T>
    where
        T: DeserializeOwned + JsonSchema,
    {
        self.outlast_other_futures(name).await?;
        let schema = Value::from_plain(schemars::schema_for!(T).to_value(), self.limits())?;
        let deadline = timeout.map(|timeout| self.driver.now() + timeout.into());
        let pending = self.open(name, &subject, Pairing::Exact, Policy::Wait(WaitPolicy { kind, schema, deadline }))?;
        let mut reply = pending.call.next().await?;
        let answer = loop {
            let Reply::Deliver(delivery) = reply else { return Err(unexpected(&reply)) };
            let why = match delivery.outcome {
                Outcome::Error(failure) => break Outcome::Error(failure),
                Outcome::Result(value) => match codec::decode::<T>(&value) {
                    Ok(_) => break Outcome::Result(value),
                    Err(why) => why.to_string(),
                },
            };
            reply = pending.call.ask(Request::Reject(why)).await?;
        };
        pending.answer(Ok(())).await?;
        codec::unwrap(answer)
    }

    /// Runs the branches until one returns or fails, and gives its position and its result. The winner is recorded, and
    /// the others are withdrawn: their questions close, and a signal that one took can be received again.
    pub async fn first<T: Serialize + DeserializeOwned>(&self, branches: Vec<Branch<'_, T>>) -> Result<(usize, T)> {
        let pending = self.make(CallSpec::first(branches.len() as u64, true)?)?;
        let branches = branches.into_iter().map(|Branch(branch)| branch);
        match self.run_items(&pending.call, branches, |cx, branch| branch(cx)).await? {
            Ok(Reply::Winner(index, result)) => {
                let result = pending.decode(&result).await?;
                pending.answer(Ok((index as usize, result))).await
            }
            Ok(other) => Err(unexpected(&other)),
            Err(error) => pending.answer(Err(error)).await,
        }
    }
}
