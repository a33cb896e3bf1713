//! The callers' end of the operation table.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{Assignment, Status};
use onceward_core::{Error, Millis, Outcome, Result, RunId, StoreFault, Timestamp, Wait};
use onceward_driver::poll_pause;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Options;
use crate::driver::Neighbourhood;
use crate::operation::{
    AwaitOutcome, Awaited, Backend, Chunk, EventView, Events, LONGEST_WAIT, List, Operation, ReadReply, ReadStream,
    Reply, ReplyPage, Request, RunSummary, Survey, Surveyed,
};
use crate::remote::Remote;

/// A way to the engine that serves one store. Cloning is cheap.
#[derive(Clone)]
pub struct Client {
    backend: Arc<RwLock<Option<Arc<dyn Backend>>>>,
    closing: Arc<Notify>,
    options: Arc<Options>,
    pub(crate) neighbourhood: Arc<Neighbourhood>,
}

impl Client {
    /// Opens the store that `options` names.
    pub async fn open(mut options: Options) -> Result<Self> {
        options.check()?;
        let backend: Arc<dyn Backend> = match options.is_remote() {
            true => Arc::new(Remote::connect(&mut options).await?),
            false => onceward_engine::open(&mut options).await?,
        };
        Ok(Self { neighbourhood: Neighbourhood::of_this_process(), ..Self::over(backend, options) })
    }

    /// A client of any backend. It counts as a process of its own, as in a simulation.
    pub fn over(backend: Arc<dyn Backend>, options: Options) -> Self {
        Self {
            backend: Arc::new(RwLock::new(Some(backend))),
            closing: Arc::default(),
            options: Arc::new(options),
            neighbourhood: Arc::default(),
        }
    }

    /// Closes the store, for all clones of this client. Dropping the last clone does the same.
    pub fn close(&self) {
        let backend = self.backend.write().take();
        self.closing.notify_waiters();
        drop(backend);
    }

    /// Seals what this process has written, which would otherwise be done within a second. Call it before ending.
    pub async fn wind_up(&self) {
        let backend = self.backend.read().clone();
        if let Some(backend) = backend {
            backend.wind_up().await;
        }
    }

    /// Carries out one operation.
    pub async fn execute<R: Request>(&self, request: R) -> Result<R::Reply> {
        reply_to::<R>(self.send(request.into()).await?)
    }

    /// The same for an operation on which a run depends. It waits out an outage of any length, and is made once.
    pub(crate) async fn persist<R: Request + Clone>(&self, request: R) -> Result<R::Reply> {
        while self.options.outlasts_outages() && !self.is_closed() {
            let operation = request.clone().into();
            let sent =
                if operation.is_safe_to_repeat() { self.send(operation).await } else { self.insist(operation).await };
            match sent {
                Err(error) if error.is_outage() => {}
                reply => return reply_to::<R>(reply?),
            }
            tokio::time::sleep(poll_pause(u32::MAX)).await;
        }
        self.execute(request).await
    }

    /// Leaves the waiting to the backend, which alone can tell a second try from a second request.
    async fn insist(&self, operation: Operation) -> Result<Reply> {
        let backend = self.backend_for(&operation)?;
        let mut reply = backend.insist(operation);
        while !self.is_closed() {
            if let Ok(reply) = tokio::time::timeout(Duration::from_secs(1), &mut reply).await {
                return reply;
            }
        }
        Err(closed())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.backend.read().is_none()
    }

    /// Carries out an operation whose kind is not known until the program runs.
    pub async fn send(&self, operation: Operation) -> Result<Reply> {
        self.backend_for(&operation)?.execute(operation).await
    }

    fn backend_for(&self, operation: &Operation) -> Result<Arc<dyn Backend>> {
        let backend = self.backend.read().clone().ok_or_else(closed)?;
        if self.options.replay.is_some() && operation.row().writes {
            return Err(Error::Invalid("this process was started by `onceward replay`, and may not write".to_owned()));
        }
        Ok(backend)
    }

    /// The settings that it was opened with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Accepts `id` as the id of a run.
    pub fn run_id(&self, id: &str) -> Result<RunId> {
        RunId::new(id, &self.options.limits)
    }

    /// The error by which a caller learns that `run` needs somebody else.
    pub fn waiting(&self, run: &RunId, waits: Vec<Wait>) -> Error {
        const SHOWN: usize = 10;
        let mut lines = vec![format!("run {run} is waiting")];
        for wait in waits.iter().take(SHOWN) {
            lines.push(format!("  {}: {}", wait.id, wait.reason().replace(char::is_control, " ")));
            lines.extend(
                wait.remedies(run, self.options.store_flag().as_deref()).iter().map(|remedy| format!("    {remedy}")),
            );
        }
        if waits.len() > SHOWN {
            lines.push(format!("  and {} more, which `onceward show` lists", waits.len() - SHOWN));
        }
        Error::Waiting { message: lines.join("\n"), waits }
    }

    /// Waits for whoever drives `run` to finish it, or to find that it must wait. Returns `None` once `timeout` is up.
    pub async fn outcome(&self, run: &RunId, timeout: Option<Duration>) -> Result<Option<Outcome>> {
        let began = Instant::now();
        loop {
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
            let request = AwaitOutcome { run: run.clone(), wait: self.longest_wait().min(left.into()) };
            match self.until_closed(self.execute(request)).await? {
                Awaited::Ended(outcome) => return Ok(Some(outcome)),
                Awaited::Cancelled => return Err(Error::Cancelled(format!("run {run} was cancelled"))),
                Awaited::Waiting(waits) => return Err(self.waiting(run, waits)),
                Awaited::Pending if timeout.is_some_and(|timeout| began.elapsed() >= timeout) => return Ok(None),
                Awaited::Pending => {}
            }
        }
    }

    /// How long one request of a reader waits. A server that has gone silent is noticed only after that.
    fn longest_wait(&self) -> Millis {
        LONGEST_WAIT.min(self.options.patience().into())
    }

    /// Gives up `work` if the client is closed, so that a reader does not keep the store open.
    async fn until_closed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.closing.notified() => Err(closed()),
            done = work => done,
        }
    }

    /// Whether there is any run below `root`.
    pub async fn has_descendants(&self, root: &RunId) -> Result<bool> {
        let request = List { root: Some(root.clone()), ..List::newest(1) };
        Ok(!self.persist(request).await?.runs.is_empty())
    }

    /// Tells whether anything in the tree of `run` can go on, and makes sure of it if nothing can.
    pub(crate) async fn survey(&self, run: &RunId, takes: Option<Vec<Assignment>>) -> Result<Surveyed> {
        let request = Survey { run: run.clone(), takes };
        match self.persist(request.clone()).await? {
            still @ Surveyed::Still { .. } if self.persist(request).await? != still => Ok(Surveyed::Moving(None)),
            surveyed => Ok(surveyed),
        }
    }

    /// The next chunks of a run's stream after `cursor`, waiting for some. There are none only if the run is over or,
    /// unless `follow` is set, if it needs somebody.
    pub async fn chunks(&self, run: &RunId, cursor: u64, follow: bool) -> Result<Vec<Chunk>> {
        loop {
            let request = ReadStream { run: run.clone(), cursor, wait: self.longest_wait(), follow: Some(follow) };
            let page = self.until_closed(self.persist(request)).await?;
            if !page.chunks.is_empty() || page.ended || (page.resting && !follow) {
                return Ok(page.chunks);
            }
        }
    }

    /// Reads how a reply stands, and perhaps some of its chunks. It waits out an outage.
    pub async fn read_reply(&self, request: ReadReply) -> Result<ReplyPage> {
        self.until_closed(self.persist(ReadReply { wait: request.wait.min(self.longest_wait()), ..request })).await
    }

    /// The next lifecycle events after `cursor`, or else from now, waiting for some.
    pub async fn events(&self, mut cursor: Option<u64>) -> Result<Vec<EventView>> {
        loop {
            let page = self.until_closed(self.persist(Events { cursor, wait: self.longest_wait() })).await?;
            if !page.events.is_empty() {
                return Ok(page.events);
            }
            cursor = Some(page.cursor);
        }
    }

    /// Gathers the newest `limit` runs from as many pages as it takes.
    pub async fn list(&self, status: Option<Status>, limit: usize) -> Result<Vec<RunSummary>> {
        self.gather(List { status, ..List::newest(limit) }).await
    }

    /// The same, for any list.
    pub async fn gather(&self, list: List) -> Result<Vec<RunSummary>> {
        let limit = list.limit;
        let (mut runs, mut before) = (Vec::new(), list.before);
        while runs.len() < limit {
            let page = self.execute(List { before, limit: limit - runs.len(), ..list.clone() }).await?;
            runs.extend(page.runs);
            before = page.next;
            if before.is_none() {
                break;
            }
        }
        Ok(runs)
    }

    /// The time by the store's clock.
    pub fn now(&self) -> Timestamp {
        self.options.clock.now()
    }
}

#[async_trait::async_trait]
impl Backend for Client {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        self.send(operation).await
    }
}

fn reply_to<R: Request>(reply: Reply) -> Result<R::Reply> {
    R::reply(reply).ok_or_else(|| Error::internal("the engine replied to another operation"))
}

fn closed() -> Error {
    Error::Store { fault: StoreFault::Unavailable, message: "the runtime has been closed".to_owned() }
}
