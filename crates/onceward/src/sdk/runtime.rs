//! Running agents, and looking after their runs.

use std::pin::pin;
use std::sync::Arc;

use onceward_core::run::{Finding, Status};
use onceward_core::{Entry, Error, Failure, Outcome, Result, RunId, Seq, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::{Driver, Opened, Place};
use crate::operation::{Describe, Entries, RunSummary, RunView, Settle, Start};
use crate::{Client, Options};

/// An agent function, under the name that its runs are recorded with.
#[derive(Clone, Copy, Debug)]
pub struct Agent<'a, F> {
    name: &'a str,
    function: F,
}

impl<'a, F> Agent<'a, F> {
    /// Names `function`, an `async fn(Context, Input) -> Result<Output>`.
    pub const fn new<I, R>(name: &'a str, function: F) -> Self
    where
        F: Fn(Context, I) -> R,
    {
        Self { name, function }
    }
}

/// An open store, on which runs are driven. Cloning is cheap.
#[derive(Clone)]
pub struct Runtime {
    client: Client,
}

impl Runtime {
    /// Opens `store`, making it if need be.
    pub async fn open(store: &str) -> Result<Self> {
        Self::with(Options::new(Some(store))?).await
    }

    /// Opens a store with other settings.
    pub async fn with(options: Options) -> Result<Self> {
        Client::open(options).await.map(Self::over)
    }

    /// A runtime on any backend.
    pub fn over(client: Client) -> Self {
        Self { client }
    }

    /// Closes the store, for all clones of this runtime. Nothing is lost by leaving it open.
    pub fn close(&self) {
        self.client.close();
    }

    /// Starts the run `id`, resumes it, or returns its result. If another process drives it, waits for that one's outcome,
    /// and takes over if it dies. Returns [`Error::Waiting`] when the run needs somebody else.
    pub async fn run<I, O, F, R>(&self, id: &str, agent: &Agent<'_, F>, input: I) -> Result<O>
    where
        I: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let (id, input) = (self.client.run_id(id)?, codec::encode_result(&input, &self.client.options().limits)?);
        let mut retry = true;
        loop {
            let outcome = match Driver::open(&self.client, &id, agent.name, &input, retry).await? {
                Opened::Ended(outcome) => Ok(outcome),
                Opened::Driving(driver) => {
                    let cx = Context { driver: Arc::new(driver), place: Place::default() };
                    drive(&cx.driver, (agent.function)(cx.clone(), codec::decode(&input)?)).await
                }
            };
            match outcome {
                Err(Error::LeaseLost(_)) => retry = false,
                outcome => return unwrap(outcome?),
            }
        }
    }

    /// Queues the run `id` without driving it.
    pub async fn start<I: Serialize, F: Fn(Context, I) -> R, R>(
        &self,
        id: &str,
        agent: &Agent<'_, F>,
        input: I,
    ) -> Result<Run> {
        let (id, input) = (self.client.run_id(id)?, codec::encode(&input, &self.client.options().limits)?);
        self.client.execute(Start { run: id.clone(), agent: agent.name.to_owned(), input }).await?;
        Ok(Run { client: self.client.clone(), id })
    }

    /// A handle on the run `id`, which must exist.
    pub async fn get(&self, id: &str) -> Result<Run> {
        let run = Run { client: self.client.clone(), id: self.client.run_id(id)? };
        run.entries(Seq(u64::MAX), 1).await.map(|_| run)
    }

    /// The newest runs, up to `limit` of them, and only those with `status` if one is given.
    pub async fn list(&self, status: Option<Status>, limit: usize) -> Result<Vec<RunSummary>> {
        self.client.list(status, limit).await
    }
}

/// Halts a driver when it goes out of scope.
struct Halting<'a>(&'a Driver);

impl Drop for Halting<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

async fn drive<O: Serialize + DeserializeOwned>(
    driver: &Driver,
    agent: impl Future<Output = Result<O>>,
) -> Result<Outcome> {
    let agent = pin!(agent);
    // Dropped before the agent, so that dropping a whole run is not recorded as the agent cancelling its calls.
    let _halting = Halting(driver);
    let result = tokio::select! {
        biased;
        () = driver.halted() => None,
        result = agent => Some(result.and_then(|result| codec::encode_result(&result, driver.limits()))),
    };
    let outcome = match result {
        None | Some(Err(Error::Stopped)) => return Err(driver.release().await),
        Some(Ok(result)) => Outcome::Result(result),
        Some(Err(Error::Failed(failure))) => Outcome::Error(*failure),
        Some(Err(Error::AlreadyDone(message))) => Outcome::Error(Failure::new(Failure::ALREADY_DONE, message)),
        Some(Err(Error::Invalid(message))) => Outcome::Error(Failure::new(Failure::INVALID, message)),
        Some(Err(error)) => Outcome::Error(Failure::new(error.code(), error.to_string())),
    };
    driver.finish(outcome.clone()).await.map(|()| outcome)
}

fn unwrap<O: DeserializeOwned>(outcome: Outcome) -> Result<O> {
    match outcome {
        Outcome::Result(result) => codec::decode(&result),
        Outcome::Error(failure) => Err(failure.into()),
    }
}

/// A handle on one run.
#[derive(Clone)]
pub struct Run {
    client: Client,
    id: RunId,
}

impl Run {
    /// Its status, waits, latest checkpoint and outcome, as they are now.
    pub async fn describe(&self) -> Result<RunView> {
        self.client.execute(Describe { run: self.id.clone() }).await.map(|view| *view)
    }

    /// Waits for whoever drives it to finish it, or to find that it must wait.
    pub async fn result<O: DeserializeOwned>(&self) -> Result<O> {
        unwrap(self.client.outcome(&self.id, None).await?.ok_or(Error::Stopped)?)
    }

    /// Up to `limit` of its entries from `from`. There may be fewer, and there are none only at the end.
    pub async fn entries(&self, from: Seq, limit: usize) -> Result<Vec<Entry>> {
        self.client.execute(Entries { run: self.id.clone(), from, limit }).await
    }

    /// Says whether the effect behind the doubt `wait` happened. The run goes on when it is next run.
    pub async fn settle<T: Serialize>(&self, wait: &str, finding: Finding<T>) -> Result<()> {
        let finding: Finding<Value> = match finding {
            Finding::Happened(result) => Finding::Happened(codec::encode(&result, &self.client.options().limits)?),
            Finding::NotHappened => Finding::NotHappened,
            Finding::Unknown => Finding::Unknown,
        };
        self.client.execute(Settle { run: self.id.clone(), wait: wait.to_owned(), finding }).await
    }
}
