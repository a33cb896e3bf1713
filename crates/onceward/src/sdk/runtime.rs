//! Running agents, and looking after their runs.

use std::pin::pin;
use std::sync::Arc;

use onceward_core::run::Status;
use onceward_core::{Error, Outcome, Result, RunId, Seq, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::undo::Undos;
use super::{Context, Probe, Run, Worker, codec};
use crate::driver::{Driver, Opened, Place};
use crate::operation::{RunSummary, Start};
use crate::records::Records;
use crate::{Client, Options};

/// An agent function, under the name that its runs are recorded with.
#[derive(Clone)]
pub struct Agent<'a, F> {
    pub(super) name: &'a str,
    pub(super) queue: Option<&'a str>,
    pub(super) function: F,
    pub(super) undos: Undos,
}

impl<'a, F> Agent<'a, F> {
    /// Names `function`, an `async fn(Context, Input) -> Result<Output>`.
    pub fn new<I, R>(name: &'a str, function: F) -> Self
    where
        F: Fn(Context, I) -> R,
    {
        Self { name, queue: None, function, undos: Undos::default() }
    }

    /// Names the queue that its runs go in, and that a worker takes them from.
    pub fn queue(self, queue: &'a str) -> Self {
        Self { queue: Some(queue), ..self }
    }

    fn start(&self, run: RunId, input: Value) -> Start {
        Start { run, agent: self.name.to_owned(), input, queue: self.queue.map(str::to_owned) }
    }

    /// Gives a way to undo the effects called `effect`. A revert calls `undo` with an effect's arguments and result,
    /// and `undo` must make exactly one effect through the context that it is given.
    pub fn undo<A, T, R>(mut self, effect: &str, undo: impl Fn(Context, A, T) -> R + Send + Sync + 'static) -> Self
    where
        A: DeserializeOwned,
        T: DeserializeOwned,
        R: Future<Output = Result<()>> + Send + 'static,
    {
        self.undos.add(effect, undo);
        self
    }
}

/// An open store, on which runs are driven. Cloning is cheap.
#[derive(Clone)]
pub struct Runtime {
    client: Client,
    probe: Option<Arc<Probe>>,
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
        Self { client, probe: None }
    }

    /// Signed intent: records and their contracts.
    pub fn records(&self) -> Records {
        Records(self.client.clone())
    }

    /// The way to its engine, for operations that have no method here.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn probed(self, probe: Arc<Probe>) -> Self {
        Self { probe: Some(probe), ..self }
    }

    /// Closes the store, for all clones of this runtime. Nothing is lost by leaving it open.
    pub fn close(&self) {
        self.client.close();
    }

    /// Starts the run `id`, resumes it, or returns its result. If another process drives it, waits for that one's
    /// outcome, and takes over if it dies. Returns [`Error::Waiting`] when the run needs somebody else.
    pub async fn run<I, O, F, R>(&self, id: &str, agent: &Agent<'_, F>, input: I) -> Result<O>
    where
        I: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let (id, input) = (self.client.run_id(id)?, codec::encode_result(&input, &self.client.options().limits)?);
        let (start, mut retry) = (agent.start(id, input), true);
        loop {
            let outcome = match Driver::open(&self.client, &start, retry).await? {
                Opened::Ended(outcome) => Ok(outcome),
                Opened::Driving(driver) => self.drive(Arc::new(driver), agent).await,
            };
            match outcome {
                Err(Error::LeaseLost(_)) => retry = false,
                outcome => return codec::unwrap(outcome?),
            }
        }
    }

    /// Plays `agent` through the whole record of the run `id`, executing and writing nothing. The first difference is
    /// [`Error::Diverged`].
    pub async fn replay<I, O, F, R>(&self, id: &str, agent: &Agent<'_, F>) -> Result<()>
    where
        I: DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let driver = Driver::rehearse(&self.client, &self.client.run_id(id)?, agent.name).await?;
        match self.drive(Arc::new(driver), agent).await {
            Ok(_) | Err(Error::Waiting { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn drive<I, O, F, R>(&self, driver: Arc<Driver>, agent: &Agent<'_, F>) -> Result<Outcome>
    where
        I: DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let undos = Arc::new(agent.undos.clone());
        let cx = Context { driver, place: Place::default(), undos, probe: self.probe.clone() };
        let work = async {
            cx.undo_all().await?;
            let input = codec::decode(cx.driver.input())?;
            (agent.function)(cx.clone(), input).await
        };
        drive(&cx.driver, work).await
    }

    /// Queues the run `id` without driving it.
    pub async fn start<I: Serialize, F: Fn(Context, I) -> R, R>(
        &self,
        id: &str,
        agent: &Agent<'_, F>,
        input: I,
    ) -> Result<Run> {
        let (id, input) = (self.client.run_id(id)?, codec::encode(&input, &self.client.options().limits)?);
        self.client.execute(agent.start(id.clone(), input)).await?;
        Ok(Run { client: self.client.clone(), id })
    }

    /// A worker, which drives the runs of the agents that it is given as they come due.
    pub fn worker(&self) -> Worker {
        Worker::new(self.clone())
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
        None | Some(Err(Error::Stopped)) => {
            driver.blame("its agent returned Error::Stopped");
            return Err(driver.release().await);
        }
        Some(Ok(result)) => Outcome::Result(result),
        Some(Err(error)) => Outcome::Error(error.into()),
    };
    driver.finish(outcome.clone()).await.map(|()| outcome)
}
