//! A worker that has started.

use std::sync::Arc;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, Next, Notice};
use onceward_core::run::{Assignment, DEFAULT_QUEUE};

use crate::driver::Driver;
use crate::op::{Abort, Op, spawn, tasks};
use crate::values::Outcome;

pub fn assignment(agent: String, queue: Option<String>) -> Assignment {
    Assignment { agent, queue: queue.unwrap_or(DEFAULT_QUEUE.to_owned()) }
}

/// A run to drive, or trouble to log.
#[napi(object, object_from_js = false)]
pub struct News {
    pub driver: Option<Driver>,
    pub trouble: Option<String>,
}

#[napi]
pub struct Worker(Arc<driver::Worker>);

impl From<driver::Worker> for Worker {
    fn from(worker: driver::Worker) -> Self {
        Self(Arc::new(worker))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.desert();
    }
}

#[napi]
impl Worker {
    #[napi]
    pub fn next<'e>(&self, env: &'e Env) -> Result<Op<'e, Option<News>>> {
        let worker = Arc::clone(&self.0);
        let news = |notice| match notice {
            Notice::Job(driver) => News { driver: Some(Driver::from(driver)), trouble: None },
            Notice::Trouble(trouble) => News { driver: None, trouble: Some(trouble) },
        };
        spawn(env, async move { Ok(worker.next().await?.map(news)) })
    }

    #[napi]
    pub fn take_also(&self, agent: String) {
        self.0.take_also(assignment(agent, None));
    }

    #[napi]
    pub fn stop(&self) {
        self.0.stop();
    }
}

/// With neither, the run's descendants are to be driven.
#[napi(object, object_from_js = false)]
pub struct Opening {
    pub driver: Option<Driver>,
    pub outcome: Option<Outcome>,
}

impl From<Next> for Opening {
    fn from(next: Next) -> Self {
        match next {
            Next::Drive(driver) => Self { driver: Some(driver.into()), outcome: None },
            Next::Ended(outcome) => Self { driver: None, outcome: Some(outcome.into()) },
            Next::DriveDescendants => Self { driver: None, outcome: None },
        }
    }
}

#[napi]
pub struct Runner(Arc<driver::Runner>);

impl From<driver::Runner> for Runner {
    fn from(runner: driver::Runner) -> Self {
        Self(Arc::new(runner))
    }
}

#[napi]
impl Runner {
    #[napi]
    pub fn next<'e>(&self, env: &'e Env, abort: &Abort) -> Result<Op<'e, Opening>> {
        let runner = Arc::clone(&self.0);
        spawn(env, abort.guard(async move { runner.next().await.map(Opening::from) }))
    }

    #[napi]
    pub fn open<'e>(&self, env: &'e Env, abort: &Abort) -> Result<Op<'e, Opening>> {
        let runner = Arc::clone(&self.0);
        spawn(env, abort.guard(async move { runner.open().await.map(Opening::from) }))
    }

    #[napi]
    pub fn descendants(&self, agents: Vec<String>) -> Result<Worker> {
        let _inside = tasks()?.enter();
        Ok(Worker(self.0.descendants(agents.into_iter().map(|it| assignment(it, None)).collect())))
    }
}
