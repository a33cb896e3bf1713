//! Workers.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::{Error, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::signal::unix::{SignalKind, signal};

use super::registry::Registry;
use super::{Agent, Context, Conversation, Runtime};
use crate::driver::{self, WorkerSpec};

/// Takes the runs of its agents as they come due: new ones, those whose waits have ended, and those of the dead.
///
/// An agent that needs a pool or a client is a closure that captures it, and nothing of that is recorded.
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    runtime: Runtime,
    spec: WorkerSpec,
    registry: Registry,
    log: Box<dyn Fn(&str) + Send + Sync>,
}

impl Worker {
    pub(super) fn new(runtime: Runtime) -> Self {
        let log =
            |trouble: &str| drop(writeln!(std::io::stderr(), "onceward: {}", trouble.replace(char::is_control, " ")));
        Self { runtime, spec: WorkerSpec::default(), registry: Registry::default(), log: Box::new(log) }
    }

    /// Takes the runs of `agent` from its queue. A worker with two functions under one name refuses to run.
    pub fn agent<I, O, F, R>(mut self, agent: Agent<'_, F>) -> Self
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        F: Fn(Context, I) -> R + Send + Sync + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        self.registry.add(agent);
        self.spec.takes.clone_from(&self.registry.takes);
        self
    }

    /// Takes the turns of `conversation` as its messages come.
    pub fn conversation<S, M, O>(mut self, conversation: &Conversation<S, M, O>) -> Self
    where
        S: Default + Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        M: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        self.registry.add_as(conversation.agent(), conversation.function);
        self.spec.takes.clone_from(&self.registry.takes);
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
        self.registry.check()?;
        let worker = driver::Worker::start(self.runtime.client(), self.spec).await?;
        let stop = async {
            stop.await;
            worker.stop();
            std::future::pending().await
        };
        let registry = Arc::new(self.registry);
        tokio::select! { biased; never = stop => never, ended = registry.serve(&self.runtime, &worker, &*self.log) => ended }
    }
}
