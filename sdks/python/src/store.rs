//! An open store, and the operations on it.

use std::time::Duration;

use onceward::driver::{self, Opened};
use onceward::operation::{Describe, Entries, Settle, Start};
use onceward::{Client, Entry, Finding, Options, Result, Seq};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::json;
use tokio::runtime::Handle;

use crate::call::Driver;
use crate::op::Op;
use crate::process::{Opening, Owned};
use crate::values::{Outcome, Value, raise};

#[pyclass(frozen)]
pub(crate) struct Store {
    open: Owned<(Client, Mutex<Option<Opening>>)>,
    tasks: Handle,
}

#[pyclass(frozen, get_all)]
pub(crate) struct View {
    agent: String,
    status: String,
    waits: String,
    state: Option<Value>,
}

#[derive(IntoPyObject)]
enum Either {
    Driving(Driver),
    Ended(Outcome),
}

impl Store {
    fn client(&self) -> PyResult<&Client> {
        Ok(&self.open.get().map_err(raise)?.0)
    }

    /// An operation on one run.
    fn on<T, F>(&self, run: &str, work: impl FnOnce(Client, onceward_core::RunId) -> F) -> PyResult<Op>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let client = self.client()?;
        Ok(Op::new(&self.tasks, work(client.clone(), client.run_id(run).map_err(raise)?)))
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, store: Option<&str>, lease_ms: Option<u64>, grace_ms: Option<u64>) -> PyResult<Self> {
        let mut options = Options::new(store).map_err(raise)?;
        options.lease = lease_ms.map_or(options.lease, Duration::from_millis);
        options.grace = grace_ms.map_or(options.grace, Duration::from_millis);
        let opening = Opening::new().map_err(raise)?;
        let tasks = opening.0.clone();
        let client = py.detach(|| tasks.block_on(Client::open(options))).map_err(raise)?;
        Ok(Self { open: Owned::new((client, Mutex::new(Some(opening)))), tasks })
    }

    fn close(&self, py: Python<'_>) {
        if let Ok((client, opening)) = self.open.get() {
            py.detach(|| client.close());
            opening.lock().take();
        }
    }

    #[getter]
    fn max_depth(&self) -> PyResult<usize> {
        Ok(self.client()?.options().limits.depth)
    }

    fn value(&self, text: String) -> PyResult<Value> {
        onceward::Value::parse(text, &self.client()?.options().limits).map(Value).map_err(raise)
    }

    fn plain_value(&self, text: &str) -> PyResult<Value> {
        let json = serde_json::from_str(text).map_err(|error| raise(onceward::Error::Invalid(error.to_string())))?;
        onceward::Value::from_plain(json, &self.client()?.options().limits).map(Value).map_err(raise)
    }

    fn drive(&self, run: &str, agent: String, input: Value, retry: bool) -> PyResult<Op> {
        let tasks = self.tasks.clone();
        self.on(run, |client, run| async move {
            Ok(match driver::Driver::open(&client, &run, &agent, &input.0, retry).await? {
                Opened::Driving(driver) => Either::Driving(Driver::new(driver, tasks)),
                Opened::Ended(outcome) => Either::Ended(outcome.into()),
            })
        })
    }

    fn start(&self, run: &str, agent: String, input: Value) -> PyResult<Op> {
        self.on(run, |client, run| async move { client.execute(Start { run, agent, input: input.0 }).await })
    }

    fn describe(&self, run: &str) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let view = client.execute(Describe { run }).await?;
            let (status, waits) = (view.status.to_string(), json!(view.waits).to_string());
            Ok(View { agent: view.agent, status, waits, state: view.state.map(Value) })
        })
    }

    fn outcome(&self, run: &str, timeout_ms: Option<u64>) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let outcome = client.outcome(&run, timeout_ms.map(Duration::from_millis)).await?;
            Ok(outcome.map(Outcome::from))
        })
    }

    fn entries(&self, run: &str, first: u64, limit: usize) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let entries = client.execute(Entries { run, from: Seq(first), limit }).await?;
            Ok(json!(entries.iter().map(Entry::plain).collect::<Result<Vec<_>>>()?).to_string())
        })
    }

    fn settle(&self, run: &str, wait: String, happened: Option<Value>) -> PyResult<Op> {
        let finding = happened.map_or(Finding::NotHappened, |result| Finding::Happened(result.0));
        self.on(run, |client, run| async move { client.execute(Settle { run, wait, finding }).await })
    }

    fn list(&self, status: Option<&str>, limit: usize) -> PyResult<Op> {
        let (client, status) = (self.client()?.clone(), status.map(str::parse).transpose().map_err(raise)?);
        Ok(Op::new(&self.tasks, async move { Ok(json!(client.list(status, limit).await?).to_string()) }))
    }
}
