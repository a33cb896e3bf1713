//! An open store, and the operations on it.

use std::time::Duration;

use onceward::driver::{self, WorkerSpec};
use onceward::operation::{
    AddNote, Answer, Cancel, Chunk, Describe, Edit, Entries, Fork, Pause, Resume, Retry, Settle, Signal, Tree, wire,
};
use onceward::{Client, Clock, Entry, Finding, Options, Result, Seq};
use onceward_core::run::{Amendment, Assignment, Attachment, DEFAULT_QUEUE, ForkEffects};
use onceward_core::{RunId, Timestamp};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::json;
use tokio::runtime::Handle;

use crate::driver::Driver;
use crate::json;
use crate::op::{Op, Shared};
use crate::process::{Opening, Owned};
use crate::values::{Outcome, Task, Value, raise};
use crate::worker::{Runner, Worker};

#[pyclass(frozen)]
pub(crate) struct Store {
    open: Owned<(Client, Mutex<Option<Opening>>)>,
    pub(crate) tasks: Handle,
}

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Moment(onceward::Moment);

#[pymethods]
impl Moment {
    #[staticmethod]
    fn seq(seq: u64) -> Self {
        Self(onceward::Moment::Seq(Seq(seq)))
    }

    #[staticmethod]
    fn time(ms: u64) -> Self {
        Self(onceward::Moment::Time(Timestamp(ms)))
    }
}

pub(crate) fn chunk_fields(chunk: Chunk) -> (u64, String, String, Value, bool) {
    (chunk.cursor, chunk.call, chunk.name, Value(chunk.value), chunk.superseded)
}

impl Store {
    pub(crate) fn client(&self) -> PyResult<&Client> {
        Ok(&self.open.get().map_err(raise)?.0)
    }

    /// An operation on one run.
    fn on<T, F>(&self, run: &str, work: impl FnOnce(Client, RunId) -> F) -> PyResult<Op>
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
    fn new(
        py: Python<'_>,
        store: Option<&str>,
        lease_ms: Option<u64>,
        grace_ms: Option<u64>,
        api_key: Option<String>,
        for_tests: bool,
    ) -> PyResult<Self> {
        let mut options = Options::new(store).map_err(raise)?;
        options.lease = lease_ms.map_or(options.lease, Duration::from_millis);
        options.grace = grace_ms.map_or(options.grace, Duration::from_millis);
        options.api_key = api_key.map(Into::into).or(options.api_key);
        // A child of `multiprocessing` imports the script under the first of these names.
        let file_of = |name: &str| py.import("sys")?.getattr("modules")?.get_item(name)?.getattr("__file__")?.extract();
        options.script = file_of("__mp_main__").or_else(|_: PyErr| file_of("__main__")).ok();
        if for_tests {
            (options.clock, options.key_file) = (Clock::virtual_time(), None);
        }
        let opening = Opening::new().map_err(raise)?;
        let tasks = opening.0.clone();
        let client = py.detach(|| tasks.block_on(Client::open(options))).map_err(raise)?;
        Ok(Self { open: Owned::new((client, Mutex::new(Some(opening)))), tasks })
    }

    fn close(&self, py: Python<'_>) {
        if let Ok((client, opening)) = self.open.get() {
            self.wind_up(py);
            py.detach(|| client.close());
            opening.lock().take();
        }
    }

    fn wind_up(&self, py: Python<'_>) {
        // The collector may call this on one of our own threads, which must not wait for itself.
        if let Ok((client, _)) = self.open.get()
            && Handle::try_current().is_err()
        {
            py.detach(|| self.tasks.block_on(client.wind_up()));
        }
    }

    #[getter]
    fn max_depth(&self) -> PyResult<usize> {
        Ok(self.client()?.options().limits.depth)
    }

    fn value(&self, text: String) -> PyResult<Value> {
        onceward::Value::parse(text, &self.client()?.options().limits).map(Value).map_err(raise)
    }

    fn write(&self, data: &Bound<'_, PyAny>, with_tags: bool) -> PyResult<Option<Value>> {
        Ok(json::value(data, with_tags, &self.client()?.options().limits).map_err(raise)?.map(Value))
    }

    fn writes_as(&self, data: &Bound<'_, PyAny>, value: &Value) -> PyResult<bool> {
        Ok(json::is_text_of(value.0.outline(), data, self.max_depth()?))
    }

    fn plain_value(&self, text: &str) -> PyResult<Value> {
        let json = serde_json::from_str(text).map_err(|error| raise(onceward::Error::Invalid(error.to_string())))?;
        onceward::Value::from_plain(json, &self.client()?.options().limits).map(Value).map_err(raise)
    }

    fn runner(&self, run: &str, task: Task) -> PyResult<Runner> {
        let client = self.client()?;
        let runner = driver::Runner::new(client, task.start(client.run_id(run).map_err(raise)?), true);
        Ok(Runner(Shared::new(runner, self.tasks.clone())))
    }

    fn start(&self, run: &str, task: Task) -> PyResult<Op> {
        self.on(run, |client, run| async move { client.execute(task.start(run)).await })
    }

    fn worker(
        &self,
        takes: Vec<(String, Option<String>)>,
        name: Option<String>,
        concurrency: Option<usize>,
        drain_ms: Option<u64>,
    ) -> PyResult<Op> {
        let (client, tasks, mut spec) = (self.client()?.clone(), self.tasks.clone(), WorkerSpec::default());
        let assign =
            |(agent, queue): (_, Option<_>)| Assignment { agent, queue: queue.unwrap_or(DEFAULT_QUEUE.to_owned()) };
        spec.takes = takes.into_iter().map(assign).collect();
        spec.name = name.unwrap_or(spec.name);
        spec.concurrency = concurrency.unwrap_or(spec.concurrency);
        spec.drain = drain_ms.map_or(spec.drain, Duration::from_millis);
        Ok(Op::new(
            &self.tasks,
            async move { Ok(Worker::new(driver::Worker::start(&client, spec).await?.into(), tasks)) },
        ))
    }

    fn chunks(&self, run: &str, cursor: u64, follow: bool) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let chunks = client.chunks(&run, cursor, follow).await?.into_iter();
            Ok(chunks.map(chunk_fields).collect::<Vec<_>>())
        })
    }

    fn events(&self, cursor: u64) -> PyResult<Op> {
        let client = self.client()?.clone();
        Ok(Op::new(&self.tasks, async move { Ok(json!(client.events(Some(cursor)).await?).to_string()) }))
    }

    fn tree(&self, run: &str, at: Option<Moment>) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            Ok(json!(client.execute(Tree { run, at: at.map(|at| at.0) }).await?).to_string())
        })
    }

    fn check_replay(&self, run: &str, agent: String) -> PyResult<Op> {
        let tasks = self.tasks.clone();
        self.on(run, |client, run| async move {
            Ok(Driver::new(driver::Driver::check_replay(&client, &run, &agent).await?, tasks))
        })
    }

    fn advance(&self, ms: u64) -> PyResult<u64> {
        let clock = &self.client()?.options().clock;
        clock.advance(Duration::from_millis(ms));
        Ok(clock.now().0)
    }

    fn describe(&self, run: &str, at: Option<Moment>, calls: usize) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            Ok(client.execute(Describe { run, at: at.map(|at| at.0), calls }).await?.plain()?.to_string())
        })
    }

    fn diff(&self, run: &str, at: Option<Moment>, other: String, to: Option<Moment>) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let (at, other, to) = (at.map(|at| at.0), client.run_id(&other)?, to.map(|to| to.0));
            Ok(json!(client.execute(onceward::operation::Diff { run, at, other, to }).await?).to_string())
        })
    }

    fn answer(
        &self,
        run: &str,
        wait: String,
        answer: Value,
        by: Option<String>,
        reason: Option<String>,
    ) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            client.execute(Answer { run, wait, answer: answer.0, by, reason, from_chat: None }).await
        })
    }

    fn signal(&self, run: &str, name: String, value: Value, key: Option<String>) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            Ok(client.execute(Signal { run, name, value: value.0, key }).await?.cursor)
        })
    }

    fn pause(&self, run: &str, reason: Option<String>) -> PyResult<Op> {
        self.on(run, |client, run| async move { client.execute(Pause { run, reason }).await })
    }

    fn resume(&self, run: &str, keep_recorded: bool) -> PyResult<Op> {
        self.on(run, |client, run| async move { client.execute(Resume { run, keep_recorded }).await })
    }

    fn retry(&self, run: &str) -> PyResult<Op> {
        self.on(run, |client, run| async move { Ok(client.execute(Retry { run }).await?.plain()?.to_string()) })
    }

    fn cancel(&self, run: &str, reason: Option<String>) -> PyResult<Op> {
        self.on(
            run,
            |client, run| async move { Ok(client.execute(Cancel { run, reason }).await?.plain()?.to_string()) },
        )
    }

    fn edit(&self, run: &str, at: Option<u64>, patch: Value) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let amendment = Amendment::Patch(patch.0.revealed()?);
            Ok(client.execute(Edit { run, at: at.map(Seq), amendment }).await?.plain()?.to_string())
        })
    }

    fn fork(
        &self,
        run: &str,
        new: String,
        at: Option<Moment>,
        change: Option<(String, Value)>,
        effects: (bool, bool),
    ) -> PyResult<Op> {
        self.on(run, |client, run| async move {
            let amendment = |(kind, Value(value)): (String, Value)| match kind.as_str() {
                "answer" => Ok(Amendment::Answer(value)),
                "result" => Ok(Amendment::Result(value)),
                "state" => Ok(Amendment::State(value)),
                _ => value.revealed().map(Amendment::Patch),
            };
            let (new, at, amendment) = (client.run_id(&new)?, at.map(|at| at.0), change.map(amendment).transpose()?);
            let effects = ForkEffects { live: effects.0, undo: effects.1 };
            Ok(client.execute(Fork { run, new, at, amendment, effects, dry_run: false }).await?.plain()?.to_string())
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

    fn add_note(&self, request: &str, attachments: Vec<(String, Value)>) -> PyResult<Op> {
        let attachments = attachments.into_iter().map(|(topic, value)| Attachment { topic, value: value.0 }).collect();
        let (client, request) =
            (self.client()?.clone(), AddNote { attachments, ..wire::parse(request).map_err(raise)? });
        Ok(Op::new(&self.tasks, async move { client.execute(request).await.map(|seq| seq.0) }))
    }

    fn send(&self, name: &str, body: &str) -> PyResult<Op> {
        let (client, operation) = (self.client()?.clone(), wire::named(name, body).map_err(raise)?);
        Ok(Op::new(&self.tasks, async move { wire::body(&client.send(operation).await?) }))
    }

    fn list(&self, status: Option<&str>, limit: usize) -> PyResult<Op> {
        let (client, status) = (self.client()?.clone(), status.map(str::parse).transpose().map_err(raise)?);
        Ok(Op::new(&self.tasks, async move { Ok(json!(client.list(status, limit).await?).to_string()) }))
    }
}
