//! Running agents, and looking after their runs.

use std::sync::Arc;

use onceward_core::run::{Status, Task};
use onceward_core::{Budget, Error, Outcome, Result, RunId, Seq, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::{IN_AGENT, RUNS, RunAddress};
use super::registry::{Descendants, Registry};
use super::undo::Undos;
use super::{Context, Probe, Run, Worker, codec, defaults};
use crate::driver::{Driver, Idleness, Next, Place, Runner};
use crate::operation::{EventView, RunSummary, Start};
use crate::records::Records;
use crate::{Client, Options};

/// An agent function, under the name that its runs are recorded with.
#[derive(Clone)]
pub struct Agent<'a, F> {
    pub(super) name: &'a str,
    pub(super) queue: Option<&'a str>,
    pub(super) budget: Option<Budget>,
    pub(super) function: F,
    pub(super) undos: Undos,
}

impl<'a, F> Agent<'a, F> {
    /// Names `function`, an `async fn(Context, Input) -> Result<Output>`.
    pub fn new<I, R>(name: &'a str, function: F) -> Self
    where
        F: Fn(Context, I) -> R,
    {
        Self { name, queue: None, budget: None, function, undos: Undos::default() }
    }

    /// Names the queue that its runs go in, and that a worker takes them from.
    pub fn queue(self, queue: &'a str) -> Self {
        Self { queue: Some(queue), ..self }
    }

    /// Gives each of its runs a budget, which that run's descendants share.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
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

impl<F> Agent<'_, F> {
    pub(super) fn task(&self, input: Value) -> Task {
        let (agent, queue) = (self.name.to_owned(), self.queue.map(str::to_owned));
        Task { agent, qualified: None, input, queue, budget: self.budget }
    }
}

/// An open store, on which runs are driven. Cloning is cheap.
#[derive(Clone)]
pub struct Runtime {
    client: Client,
    probe: Option<Arc<Probe>>,
    pub(super) registry: Arc<Registry>,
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
    #[doc(hidden)]
    pub fn over(client: Client) -> Self {
        Self { client, probe: None, registry: Arc::default() }
    }

    /// Lets [`run`](Self::run) call `agent` by its name: as a child, or after a hand-off.
    pub fn knowing<I, O, F, R>(mut self, agent: Agent<'_, F>) -> Self
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        F: Fn(Context, I) -> R + Send + Sync + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        Arc::make_mut(&mut self.registry).add(agent);
        self
    }

    /// The next lifecycle events after `cursor`, or else from now, waiting for some.
    pub async fn events(&self, cursor: Option<u64>) -> Result<Vec<EventView>> {
        self.client.events(cursor).await
    }

    /// Signed intent: records and their contracts.
    pub fn records(&self) -> Records {
        Records(self.client.clone())
    }

    /// The way to its engine, for operations that have no method here.
    #[doc(hidden)]
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn probed(self, probe: Arc<Probe>) -> Self {
        Self { probe: Some(probe), ..self }
    }

    /// Seals what has been written and closes the store, for all clones of this runtime. Nothing is lost by leaving it
    /// open, though the last second's entries then wait for another process to seal them.
    pub async fn close(&self) {
        self.client.wind_up().await;
        self.client.close();
    }

    /// Starts the run `id`, resumes it, or returns its result. If another process drives it, waits for that one's
    /// outcome, and takes over if it dies. Returns [`Error::Waiting`] when the run needs somebody else.
    ///
    /// It also drives those of the run's descendants whose agents it is [`knowing`](Self::knowing).
    pub async fn run<I, O, F, R>(&self, id: &str, agent: &Agent<'_, F>, input: I) -> Result<O>
    where
        I: Serialize + DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        self.registry.check()?;
        let (id, limits) = (self.client.run_id(id)?, &self.client.options().limits);
        let start = Start::of(id.clone(), agent.task(codec::encode_result(&input, limits)?));
        self.check_not_inside(&id)?;
        let first_step = async |start| self.first_step(Runner::new(&self.client, start, true)).await;
        let (next, descendants) = starting(start, defaults::marked(&input, limits), first_step).await?;
        let drive = |driver: Arc<Driver>, descendants| async move {
            match driver.agent() == agent.name {
                true => self.drive(driver, agent, descendants).await,
                false => self.registry.drive(self, driver, descendants).await,
            }
        };
        codec::unwrap(descendants.see_through(next, drive).await?)
    }

    /// Does what `runner` asks for the run `id`, whose agent this runtime knows.
    pub(super) async fn drive_by_name(&self, id: &RunId, runner: Runner) -> Result<Outcome> {
        self.check_not_inside(id)?;
        let (next, descendants) = self.first_step(runner).await?;
        descendants.see_through(next, |driver, descendants| self.registry.drive(self, driver, descendants)).await
    }

    async fn first_step(&self, runner: Runner) -> Result<(Next, Stopping)> {
        let descendants = Stopping(Arc::new(Descendants::new(self.clone(), runner)));
        descendants.0.runner.next().await.map(|next| (next, descendants))
    }

    pub(super) fn check_not_inside(&self, id: &RunId) -> Result<()> {
        match RUNS.try_with(|runs| runs.contains(&self.address_of(id))) {
            Ok(true) => {
                Err(Error::Invalid(format!("run {id} was run from inside itself, and would wait for itself for ever")))
            }
            _ => Ok(()),
        }
    }

    /// Tells a run of this runtime, and of its clones, from all others.
    fn address_of(&self, id: &RunId) -> RunAddress {
        (std::ptr::from_ref(self.client.options()).addr(), id.clone())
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
        let driver = Driver::check_replay(&self.client, &self.client.run_id(id)?, agent.name).await?;
        match self.drive(Arc::new(driver), agent, None).await {
            Ok(_) | Err(Error::Waiting { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn drive<I, O, F, R>(
        &self,
        driver: Arc<Driver>,
        agent: &Agent<'_, F>,
        descendants: Option<Arc<Descendants>>,
    ) -> Result<Outcome>
    where
        I: DeserializeOwned,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        let undos = Arc::new(agent.undos.clone());
        let outer = RUNS.try_with(|runs| runs.to_vec()).unwrap_or_default();
        let runs: Arc<[_]> = outer.into_iter().chain([self.address_of(driver.run())]).collect();
        let (place, probe, idleness, tasks) = (Place::default(), self.probe.clone(), Arc::default(), Arc::default());
        let client = self.client.clone();
        let cx = Context { driver, client, place, undos, probe, descendants, idleness, tasks, missed: None };
        let work = async {
            cx.undo_all().await?;
            let input = codec::decode(cx.driver.input())?;
            cx.run_code(Place::default(), |cx| (agent.function)(cx, input)).await
        };
        drive(&cx.driver, &cx.idleness, RUNS.scope(runs, IN_AGENT.scope((), work))).await
    }

    /// Queues the run `id` without driving it.
    pub async fn start<I: Serialize, F: Fn(Context, I) -> R, R>(
        &self,
        id: &str,
        agent: &Agent<'_, F>,
        input: I,
    ) -> Result<Run> {
        let (id, limits) = (self.client.run_id(id)?, &self.client.options().limits);
        let (start, loosely) =
            (Start::of(id.clone(), agent.task(codec::encode(&input, limits)?)), defaults::marked(&input, limits));
        starting(start, loosely, |start| self.client.execute(start)).await?;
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

/// Asks for a run. If that exists with another input, asks again with the input's defaults marked, since its type may
/// only have gained fields.
async fn starting<T, F: Future<Output = Result<T>>>(
    start: Start,
    loosely: Option<Value>,
    ask: impl Fn(Start) -> F,
) -> Result<T> {
    match (ask(start.clone()).await, loosely) {
        (Err(Error::Conflict(_)), Some(input)) => ask(Start { input, ..start }).await,
        (reply, _) => reply,
    }
}

/// Stops driving descendants when it goes out of scope.
struct Stopping(Arc<Descendants>);

impl Stopping {
    /// Takes the `next` step and all that follow, calling `drive` for each lease.
    async fn see_through<F: Future<Output = Result<Outcome>>>(
        self,
        mut next: Next,
        drive: impl Fn(Arc<Driver>, Option<Arc<Descendants>>) -> F,
    ) -> Result<Outcome> {
        let outcome = loop {
            match next {
                Next::Ended(outcome) => break Ok(outcome),
                Next::DriveDescendants => self.0.start(),
                Next::Drive(driver) => {
                    // Boxed, so that an agent's future is not copied into each of those round it.
                    let driven = Box::pin(drive(Arc::new(driver), Some(Arc::clone(&self.0)))).await;
                    if !matches!(driven, Ok(_) | Err(Error::LeaseLost(_) | Error::Waiting { .. })) {
                        break driven;
                    }
                }
            }
            next = match self.0.runner.next().await {
                Ok(next) => next,
                Err(error) => break Err(error),
            };
        };
        self.0.dismiss().await;
        outcome
    }
}

impl Drop for Stopping {
    fn drop(&mut self) {
        self.0.stop();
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
    idleness: &Idleness,
    agent: impl Future<Output = Result<O>>,
) -> Result<Outcome> {
    let mut agent = Box::pin(idleness.watch(agent));
    // It returns only when the driver halts.
    let answer_when_stalled = async {
        while let Ok(progress) = driver.stalled().await {
            driver.idle(progress, idleness.is_idle());
        }
    };
    // Dropped before the agent, so that dropping a whole run is not recorded as the agent cancelling its calls.
    let _halting = Halting(driver);
    let result = tokio::select! {
        biased;
        () = answer_when_stalled => None,
        result = &mut agent => Some(result.and_then(|result| codec::encode_result(&result, driver.limits()))),
    };
    // It is never polled again, and may hold a lock that the engine needs in order to end the lease.
    drop(agent);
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
