//! Starting, awaiting and signalling other runs, and handing this one on.

use std::marker::PhantomData;

use onceward_core::run::Task;
use onceward_core::{Error, Result, RunId};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::context::{Pending, check_in_agent};
use super::{Agent, Context, codec};
use crate::driver::{CallSpec, Reply, unexpected};

/// A child whose result is an `O`. It is plain data, so it can be kept in a checkpoint.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(bound = "")]
#[schemars(bound = "", rename = "Child")]
pub struct Child<O> {
    id: RunId,
    #[serde(skip)]
    result: PhantomData<fn() -> O>,
}

impl<O> Clone for Child<O> {
    fn clone(&self) -> Self {
        Self { id: self.id.clone(), result: PhantomData }
    }
}

impl<O: DeserializeOwned> Child<O> {
    /// The id of its run.
    pub fn id(&self) -> &str {
        self.id.as_str()
    }

    /// Waits for its result, or its error. A run that has nothing else to do parks meanwhile.
    pub async fn result(&self, cx: &Context) -> Result<O> {
        cx.descendants.iter().for_each(|descendants| descendants.start());
        cx.outlast_other_futures("Child::result").await?;
        cx.make(CallSpec::join(&self.id, true)?)?.outcome().await
    }
}

impl Context {
    /// Starts a child, once however often this run is replayed. It shares this run's budgets.
    pub async fn spawn<I, O, F, R>(&self, agent: &Agent<'_, F>, input: I) -> Result<Child<O>>
    where
        I: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let pending = self.make_with(CallSpec::spawn(self.task(agent, &input)?, Vec::new(), true), &input)?;
        let id = pending.outcome().await?;
        self.descendants.iter().for_each(|descendants| descendants.start());
        Ok(Child { id, result: PhantomData })
    }

    /// Sends another run a signal, once however often this run is replayed.
    pub async fn signal(&self, run: &str, name: &str, value: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Arguments<'a, V> {
            run: &'a str,
            value: V,
        }
        let (to, encoded) = (RunId::new(run, self.limits())?, codec::encode(&value, self.limits())?);
        let pending = self.make_with(CallSpec::signal(to, name, encoded, true)?, &Arguments { run, value })?;
        pending.outcome().await
    }

    /// Passes the run to `agent`, which starts from `input` and gives the run's result. This returns only with an
    /// error, which is to be passed on.
    pub async fn handoff<I, O, F, R>(&self, agent: &Agent<'_, F>, input: I) -> Result<O>
    where
        I: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        check_in_agent("handoff")?;
        self.driver.hand_off(self.task(agent, &input)?).await.and(Err(Error::Stopped))
    }

    fn task<F>(&self, agent: &Agent<'_, F>, input: &(impl Serialize + DeserializeOwned)) -> Result<Task> {
        Ok(agent.task(codec::encode_result(input, self.limits())?))
    }
}

impl Pending {
    /// The outcome of a call that has no function to execute.
    async fn outcome<T: DeserializeOwned>(self) -> Result<T> {
        match self.call.next().await? {
            Reply::Deliver(delivery) => self.deliver(delivery).await,
            other => Err(unexpected(&other)),
        }
    }
}
