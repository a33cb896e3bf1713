//! Workers, and running a run by its id.

use std::sync::Arc;

use onceward::driver::{self, Next, Notice};
use onceward_core::run::{Assignment, DEFAULT_QUEUE};
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::driver::Driver;
use crate::op::{Op, Shared};
use crate::process::Owned;
use crate::values::{Outcome, raise};

#[pyclass(frozen)]
pub(crate) struct Worker(Owned<Arc<driver::Worker>>, Handle);

#[derive(IntoPyObject)]
enum News {
    Job(Driver),
    Trouble(String),
}

impl Worker {
    pub(crate) fn new(worker: Arc<driver::Worker>, tasks: Handle) -> Self {
        Self(Owned::new(worker), tasks)
    }
}

#[pymethods]
impl Worker {
    fn next(&self) -> PyResult<Op> {
        let (worker, tasks) = (Arc::clone(self.0.get().map_err(raise)?), self.1.clone());
        Ok(Op::new(&self.1, async move {
            Ok(worker.next().await?.map(|notice| match notice {
                Notice::Job(driver) => News::Job(Driver::new(driver, tasks)),
                Notice::Trouble(trouble) => News::Trouble(trouble),
            }))
        }))
    }

    fn take_also(&self, agent: String) -> PyResult<()> {
        self.0
            .get()
            .map(|worker| worker.take_also(Assignment { agent, queue: DEFAULT_QUEUE.to_owned() }))
            .map_err(raise)
    }

    fn desert(&self) -> PyResult<()> {
        self.0.get().map(|worker| worker.desert()).map_err(raise)
    }

    fn stop(&self) -> PyResult<()> {
        self.0.get().map(|worker| worker.stop()).map_err(raise)
    }
}

#[pyclass(frozen)]
pub(crate) struct Runner(pub(crate) Shared<driver::Runner>);

#[derive(IntoPyObject)]
enum Opened {
    Driving(Driver),
    Ended(Outcome),
}

fn opened(next: Next, tasks: Handle) -> Option<Opened> {
    match next {
        Next::Drive(driver) => Some(Opened::Driving(Driver::new(driver, tasks))),
        Next::Ended(outcome) => Some(Opened::Ended(outcome.into())),
        Next::DriveDescendants => None,
    }
}

#[pymethods]
impl Runner {
    fn next(&self) -> PyResult<Op> {
        let tasks = self.0.tasks.clone();
        self.0.op(|runner| async move { Ok(opened(runner.next().await?, tasks)) })
    }

    fn open(&self) -> PyResult<Op> {
        let tasks = self.0.tasks.clone();
        self.0.op(|runner| async move { Ok(opened(runner.open().await?, tasks)) })
    }

    fn descendants(&self, agents: Vec<String>) -> PyResult<Worker> {
        let _inside = self.0.tasks.enter();
        let takes = agents.into_iter().map(|agent| Assignment { agent, queue: DEFAULT_QUEUE.to_owned() }).collect();
        Ok(Worker::new(self.0.get()?.descendants(takes), self.0.tasks.clone()))
    }
}
