//! Workers.

use std::collections::HashMap;
use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use onceward_core::run::{Assignment, DEFAULT_QUEUE};
use onceward_core::{Error, Outcome, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::signal::unix::{SignalKind, signal};

use super::{Agent, Context, Runtime};
use crate::driver::{self, Driver, Job, Notice, WorkerSpec};

type Drive = Box<dyn Fn(Arc<Driver>) -> BoxFuture<'static, Result<Outcome>> + Send + Sync>;

/// Takes the runs of its agents as they come due: new ones, those whose waits have ended, and those of the dead.
///
/// An agent that needs a pool or a client is a closure that captures it, and nothing of that is recorded.
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    runtime: Runtime,
    spec: WorkerSpec,
    agents: HashMap<String, Drive>,
    log: Box<dyn Fn(&str) + Send + Sync>,
}

impl Worker {
    pub(super) fn new(runtime: Runtime) -> Self {
        let log =
            |trouble: &str| drop(writeln!(std::io::stderr(), "onceward: {}", trouble.replace(char::is_control, " ")));
        Self { runtime, spec: WorkerSpec::default(), agents: HashMap::new(), log: Box::new(log) }
    }

    /// Takes the runs of `agent` from its queue. Of several functions under one name, the last is called for all.
    pub fn agent<I, O, F, R>(mut self, agent: Agent<'_, F>) -> Self
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        F: Fn(Context, I) -> R + Send + Sync + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        let Agent { name, queue, function, undos } = agent;
        self.spec.takes.push(Assignment { agent: name.to_owned(), queue: queue.unwrap_or(DEFAULT_QUEUE).to_owned() });
        let both = Arc::new((self.runtime.clone(), Agent { name: "", queue: None, function, undos }));
        let drive = move |driver| {
            let both = Arc::clone(&both);
            async move { both.0.drive(driver, &both.1).await }.boxed()
        };
        self.agents.insert(name.to_owned(), Box::new(drive));
        self
    }

    /// How many runs it drives at once: 16 by default.
    pub fn concurrency(mut self, runs: usize) -> Self {
        self.spec.concurrency = runs;
        self
    }

    /// How long steps get to finish once it is asked to stop: 20 seconds by default. Effects are always waited for.
    pub fn drain(mut self, span: Duration) -> Self {
        self.spec.drain = span;
        self
    }

    /// What it is listed as. By default, its machine's name and its process id.
    pub fn name(mut self, name: &str) -> Self {
        name.clone_into(&mut self.spec.name);
        self
    }

    /// Where to tell of trouble that it works round. By default, standard error.
    pub fn log(self, log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { log: Box::new(log), ..self }
    }

    /// Works until SIGTERM or SIGINT, and then drains. A second signal makes it return at once.
    pub async fn run(self) -> Result<()> {
        let listen = |kind| signal(kind).map_err(|error| Error::Invalid(format!("signals cannot be heard: {error}")));
        let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let (stop, stopping) = tokio::sync::oneshot::channel();
        let signals = async {
            let mut next = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            next().await;
            stop.send(()).ok();
            next().await;
        };
        tokio::select! { ended = self.run_until(stopping) => ended, () = signals => Err(Error::Stopped) }
    }

    /// Works until `stop` is ready, and then drains. It installs no signal handlers.
    pub async fn run_until(self, stop: impl Future) -> Result<()> {
        let worker = driver::Worker::start(self.runtime.client(), self.spec).await?;
        let mut stop = pin!(stop.map(drop).fuse());
        loop {
            let notice = tokio::select! {
                biased;
                () = &mut stop => { worker.stop(); continue }
                notice = worker.next() => notice?,
            };
            match notice {
                None => return Ok(()),
                Some(Notice::Trouble(trouble)) => (self.log)(&trouble),
                Some(Notice::Job(Job { agent, driver, .. })) => {
                    let driver = Arc::new(driver);
                    let Some(drive) = self.agents.get(&agent) else { continue };
                    tokio::spawn(contain(drive(Arc::clone(&driver)), driver));
                }
            }
        }
    }
}

/// Keeps an agent's panic to its own run.
async fn contain(work: BoxFuture<'static, Result<Outcome>>, driver: Arc<Driver>) {
    if let Err(panic) = AssertUnwindSafe(work).catch_unwind().await {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        driver.blame(&format!("its agent panicked: {}", message.unwrap_or_default()));
        driver.abandon().await;
    }
}
