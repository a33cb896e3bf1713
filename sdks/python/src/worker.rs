//! A worker that has started.

use std::sync::Arc;

use onceward::driver::{self, Notice};
use onceward_core::run::{Assignment, DEFAULT_QUEUE};
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::driver::Driver;
use crate::op::Op;
use crate::process::Owned;
use crate::values::raise;

#[pyclass(frozen)]
pub(crate) struct Worker(Owned<Arc<driver::Worker>>, Handle);

#[derive(IntoPyObject)]
enum News {
    Job(Driver),
    Trouble(String),
}

impl Worker {
    pub(crate) fn new(worker: driver::Worker, tasks: Handle) -> Self {
        Self(Owned::new(Arc::new(worker)), tasks)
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

    fn settle(&self) -> PyResult<Op> {
        let worker = Arc::clone(self.0.get().map_err(raise)?);
        Ok(Op::new(&self.1, async move { worker.settle().await }))
    }

    fn desert(&self) -> PyResult<()> {
        self.0.get().map(|worker| worker.desert()).map_err(raise)
    }

    fn stop(&self) -> PyResult<()> {
        self.0.get().map(|worker| worker.stop()).map_err(raise)
    }
}
