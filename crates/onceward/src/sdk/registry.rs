//! The agents that a runtime knows by name, and the driving of a run's children for whoever runs it by its id.

use std::any::{TypeId, type_name};
use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use onceward_core::run::{Assignment, DEFAULT_QUEUE};
use onceward_core::{Error, Outcome, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinHandle;

use super::{Agent, Context, Runtime};
use crate::driver::{self, Driver, Notice, Runner};

type Drive =
    Arc<dyn Fn(Runtime, Arc<Driver>, Option<Arc<Descendants>>) -> BoxFuture<'static, Result<Outcome>> + Send + Sync>;

/// Agents, whatever their types.
#[derive(Clone, Default)]
pub(super) struct Registry {
    agents: HashMap<String, (TypeId, Drive)>,
    /// Why it cannot be used: it was given two functions under one name.
    clash: Option<Error>,
    pub(super) takes: Vec<Assignment>,
}

impl Registry {
    pub(super) fn add<I, O, F, R>(&mut self, agent: Agent<'_, F>)
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        F: Fn(Context, I) -> R + Send + Sync + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        self.add_as(agent, (TypeId::of::<F>(), type_name::<F>()));
    }

    /// The same for an agent that wraps the user's function, given the id and the name of that function's type.
    pub(super) fn add_as<I, O, F, R>(&mut self, agent: Agent<'_, F>, (type_id, type_name): (TypeId, &str))
    where
        I: DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        F: Fn(Context, I) -> R + Send + Sync + 'static,
        R: Future<Output = Result<O>> + Send + 'static,
    {
        let Agent { name, queue, function, undos, .. } = agent;
        self.takes.push(Assignment { agent: name.to_owned(), queue: queue.unwrap_or(DEFAULT_QUEUE).to_owned() });
        let agent = Arc::new(Agent { name: "", queue: None, budget: None, function, undos });
        let drive = move |runtime: Runtime, driver, descendants| {
            let agent = Arc::clone(&agent);
            async move { runtime.drive(driver, &agent, descendants).await }.boxed()
        };
        let earlier = self.agents.insert(name.to_owned(), (type_id, Arc::new(drive)));
        if earlier.is_some_and(|(function, _)| function != type_id) {
            let why = format!("{type_name} is the second agent that is called {name}; give each its own name");
            self.clash = Some(Error::Invalid(why));
        }
    }

    /// Refuses agents that would run each other's runs.
    pub(super) fn check(&self) -> Result<()> {
        self.clash.clone().map_or(Ok(()), Err)
    }

    /// Calls the agent that `driver` names.
    pub(super) async fn drive(
        &self,
        runtime: &Runtime,
        driver: Arc<Driver>,
        descendants: Option<Arc<Descendants>>,
    ) -> Result<Outcome> {
        if let Some((_, drive)) = self.agents.get(driver.agent()) {
            return drive(runtime.clone(), driver, descendants).await;
        }
        driver.release().await;
        let (run, agent) = (driver.run(), driver.agent());
        Err(Error::Invalid(format!(
            "run {run} has been handed to {agent}; give that to Runtime::knowing, or to a worker"
        )))
    }

    /// Drives a worker's runs until it has stopped.
    pub(super) async fn serve(
        self: &Arc<Self>,
        runtime: &Runtime,
        worker: &driver::Worker,
        log: &(dyn Fn(&str) + Sync),
    ) -> Result<()> {
        while let Some(notice) = worker.next().await? {
            match notice {
                Notice::Trouble(trouble) => log(&trouble),
                Notice::Job(driver) => drop(tokio::spawn(Arc::clone(self).contain(runtime.clone(), Arc::new(driver)))),
            }
        }
        Ok(())
    }

    /// Keeps an agent's panic to its own run.
    async fn contain(self: Arc<Self>, runtime: Runtime, driver: Arc<Driver>) {
        if let Err(panic) = AssertUnwindSafe(self.drive(&runtime, Arc::clone(&driver), None)).catch_unwind().await {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            driver.blame(&format!("its agent panicked: {}", message.unwrap_or_default()));
            driver.abandon().await;
        }
    }
}

/// Drives the descendants of one run. It does nothing until that has some.
pub(super) struct Descendants {
    runtime: Runtime,
    pub(super) runner: Runner,
    worker: OnceLock<Arc<driver::Worker>>,
    serving: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Descendants {
    pub(super) fn new(runtime: Runtime, runner: Runner) -> Self {
        Self { runtime, runner, worker: OnceLock::new(), serving: Mutex::default() }
    }

    pub(super) fn start(&self) {
        self.worker.get_or_init(|| {
            let (runtime, worker) =
                (self.runtime.clone(), self.runner.descendants(self.runtime.registry.takes.clone()));
            let serving = Arc::clone(&worker);
            let serve = async move { runtime.registry.serve(&runtime, &serving, &|_| ()).await };
            *self.serving.lock() = Some(tokio::spawn(serve));
            worker
        });
    }

    pub(super) fn stop(&self) {
        self.worker.get().inspect(|worker| worker.stop());
    }

    /// Stops it, and waits for its effects.
    pub(super) async fn dismiss(&self) {
        self.stop();
        let serving = self.serving.lock().take();
        if let Some(serving) = serving {
            serving.await.ok();
        }
    }
}
