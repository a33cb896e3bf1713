//! Waiting for people and for time.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use onceward_core::run::{CallKind, Pairing};
use onceward_core::{Error, Outcome, Result, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Context, codec};
use crate::driver::{Action, Call, Policy, WaitPolicy};

/// One way for a [`first`](Context::first) to end.
pub struct Branch<'a, T>(Box<dyn FnOnce(Context) -> BoxFuture<'a, Result<T>> + Send + 'a>);

impl<'a, T> Branch<'a, T> {
    /// A branch that makes its calls through the context that it is given.
    pub fn new<F: Future<Output = Result<T>> + Send + 'a>(branch: impl FnOnce(Context) -> F + Send + 'a) -> Self {
        Self(Box::new(|cx| Box::pin(branch(cx))))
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
        let schema = Value::from_plain(schemars::schema_for!(T).to_value(), self.limits())?;
        let deadline = timeout.map(|timeout| self.driver.now() + timeout.into());
        let pending = self.open(name, &subject, Pairing::Exact, Policy::Wait(WaitPolicy { kind, schema, deadline }))?;
        let mut action = pending.call.start().await?;
        let answer = loop {
            let Action::Deliver(delivery) = action else { return Err(Error::Stopped) };
            let why = match delivery.outcome {
                Outcome::Error(failure) => break Outcome::Error(failure),
                Outcome::Result(value) => match codec::decode::<T>(&value) {
                    Ok(_) => break Outcome::Result(value),
                    Err(why) => why.to_string(),
                },
            };
            action = pending.call.reject(&why).await?;
        };
        pending.answer(Ok(())).await?;
        codec::unwrap(answer)
    }

    /// Runs the branches until one returns or fails, and gives its position and its result. The winner is recorded, and
    /// the others are withdrawn: their questions close, and a signal that one took can be received again.
    pub async fn first<T: Serialize + DeserializeOwned>(&self, branches: Vec<Branch<'_, T>>) -> Result<(usize, T)> {
        if branches.is_empty() {
            return Err(Error::Invalid("first needs at least one branch".to_owned()));
        }
        let pending = self.open("first", &json!({"branches": branches.len()}), Pairing::Exact, Policy::First)?;
        let call = &*pending.call;
        let mut won = call.open_first(branches.len() as u64).await?.map(|(index, result)| (index, Ok(result)));
        let mut branches: Vec<_> = branches.into_iter().map(Some).collect();
        let (mut running, mut more) = (FuturesUnordered::new(), true);
        let (index, result) = loop {
            if let Some(won) = won {
                break won;
            }
            tokio::select! {
                biased;
                next = call.next_item(), if more => match next? {
                    Some((index, place)) => {
                        let branch = branches.get_mut(index as usize).and_then(Option::take).ok_or(Error::Stopped)?;
                        running.push(self.run_branch(call, index, branch.0(self.at(place))));
                    }
                    None => more = false,
                },
                Some(ended) = running.next() => won = ended?,
                else => return Err(Error::Stopped),
            }
        };
        drop(running);
        let result = match result {
            Ok(result) => result,
            Err(error) => return pending.fail(error).await,
        };
        call.finish_map().await?;
        let result = pending.decode(&result).await?;
        pending.answer(Ok((index as usize, result))).await
    }

    async fn run_branch<T: Serialize + DeserializeOwned>(
        &self,
        call: &Call,
        index: u64,
        work: BoxFuture<'_, Result<T>>,
    ) -> Result<Option<(u64, Result<Value>)>> {
        let result = work.await.and_then(|result| codec::encode_result(&result, self.limits()));
        if result == Err(Error::Stopped) || !call.win(index).await? {
            return Ok(None);
        }
        call.end_item(index, result.as_ref().ok().cloned()).await?;
        Ok(Some((index, result)))
    }
}
