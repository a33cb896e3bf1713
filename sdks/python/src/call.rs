//! An open call.

use onceward::driver::{self, Answer, LoopStart, Reconciling, Reply, Request};
use onceward::operation::wire;
use onceward::{Finding, Usage};
use onceward_core::Millis;
use onceward_core::run::Attempt;
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::memory::Compute;
use crate::op::{Op, Shared};
use crate::policy::Policy;
use crate::process::Owned;
use crate::values::{Ending, Failure, Outcome, Value, raise};

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Place(pub(crate) driver::Place);

#[pymethods]
impl Place {
    #[new]
    fn root() -> Self {
        Self::default()
    }

    fn scope(&self, name: &str) -> Self {
        Self(self.0.scope(name))
    }

    fn strand(&self, name: &str) -> Self {
        Self(self.0.strand(name))
    }
}

#[pyclass(frozen, get_all)]
pub(crate) struct Execute {
    key: Option<String>,
}

#[pyclass(frozen, get_all)]
pub(crate) struct Lookup {
    key: String,
}

#[pyclass(frozen, get_all)]
pub(crate) struct Warn {
    message: String,
}

#[pyclass(frozen)]
pub(crate) struct Turn(driver::Turn, bool);

#[pymethods]
impl Turn {
    #[getter]
    fn place(&self) -> Place {
        Place(self.0.place.clone())
    }

    #[getter]
    fn state(&self) -> Value {
        Value(self.0.state.clone())
    }

    #[getter]
    fn version(&self) -> u32 {
        self.0.version
    }

    #[getter]
    fn reconciles(&self) -> bool {
        self.1
    }

    #[getter]
    fn by_hand(&self) -> bool {
        self.0.by_hand
    }

    #[getter]
    fn message(&self) -> Option<Message> {
        let driver::Message { value, missed } = *self.0.message.clone()?;
        let left_behind =
            missed.left_behind.into_iter().map(|it| (it.name, Value(it.args), Value(it.result))).collect();
        Some(Message {
            value: Value(value),
            unanswered: missed.unanswered.into_iter().map(Value).collect(),
            left_behind,
        })
    }
}

#[pyclass(frozen, get_all)]
pub(crate) struct Message {
    value: Value,
    unanswered: Vec<Value>,
    left_behind: Vec<(String, Value, Value)>,
}

#[pyclass(frozen)]
pub(crate) struct Yield;

#[pyclass(frozen)]
pub(crate) struct Item(u64, driver::Place);

#[pymethods]
impl Item {
    #[getter]
    fn index(&self) -> u64 {
        self.0
    }

    #[getter]
    fn place(&self) -> Place {
        Place(self.1.clone())
    }
}

/// How a map or a race has ended: with the `results` of some of its items, or with those that have `raised`.
#[pyclass(frozen, get_all)]
pub(crate) struct Ended {
    results: Vec<(u64, Value)>,
    raised: Vec<u64>,
}

#[derive(IntoPyObject)]
enum Next {
    Execute(Execute),
    Lookup(Lookup),
    Compute(Compute),
    Warn(Warn),
    Yield(Yield),
    Turn(Turn),
    Item(Item),
    Ended(Ended),
    Deliver(Outcome),
    Answer(Option<bool>),
}

impl From<Reply> for Next {
    fn from(reply: Reply) -> Self {
        let returned = |results| Self::Ended(Ended { results, raised: Vec::new() });
        match reply {
            Reply::Execute(key) => Self::Execute(Execute { key }),
            Reply::Lookup(key) => Self::Lookup(Lookup { key }),
            Reply::Compute(held) => Self::Compute(Compute(held)),
            Reply::Warn(message) => Self::Warn(Warn { message }),
            Reply::Yield => Self::Yield(Yield),
            Reply::Deliver(delivery) => Self::Deliver(delivery.into()),
            Reply::Turn(turn) => Self::Turn(Turn(turn, false)),
            Reply::Reconcile(turn) => Self::Turn(Turn(turn, true)),
            Reply::Item(index, place) => Self::Item(Item(index, place)),
            Reply::Results(results) => returned((0..).zip(results.into_iter().map(Value)).collect()),
            Reply::Winner(index, result) => returned(vec![(index, Value(result))]),
            Reply::Raise(raised) => Self::Ended(Ended { results: Vec::new(), raised }),
            Reply::Answer(answer) => Self::Answer(Some(answer)),
            Reply::Stalled(_) | Reply::Done => Self::Answer(None),
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct Execution(pub(crate) Owned<driver::Execution>, Handle);

#[pymethods]
impl Execution {
    fn emit(&self, value: Value) -> PyResult<()> {
        self.0.get().and_then(|it| it.emit(value.0)).map_err(raise)
    }

    fn spend(&self, usd: Option<&str>, tokens: Option<u64>) -> PyResult<()> {
        let usd = usd.map(str::parse).transpose().map_err(raise)?;
        self.0.get().map(|it| it.spend(Usage::new(usd, tokens))).map_err(raise)
    }

    fn answered(&self, answer: &str, is_stored: bool) -> PyResult<String> {
        let reading = self.0.get().and_then(|it| Ok(it.answered(&wire::parse(answer)?, is_stored))).map_err(raise)?;
        Ok(serde_json::json!(reading).to_string())
    }

    fn note_model(&self, model: &str, provider: Option<&str>, input: u64, output: u64) -> PyResult<()> {
        self.0.get().map(|it| it.note_model(model, provider, input, output)).map_err(raise)
    }

    fn enter(&self, name: String, policy: &Policy, args: Option<Value>) -> PyResult<Op> {
        let (outer, options) = (self.0.get().map_err(raise)?.clone(), policy.2.clone());
        let (args, tasks) = (args.map(|it| it.0).unwrap_or_default(), self.1.clone());
        Ok(Op::new(&self.1, async move { Ok(Self(Owned::new(outer.enter(&name, options, args).await?), tasks)) }))
    }

    fn leave(&self) {
        self.0.get().map(driver::Execution::leave).ok();
    }
}

#[pyclass(frozen)]
pub(crate) struct Call(pub(crate) Shared<driver::Call>);

impl Call {
    fn ask(&self, request: Request) -> PyResult<Op> {
        Ok(match self.0.get()?.request(request) {
            Answer::Now(reply) => Op::done(&self.0.tasks, reply.map(Next::from)),
            Answer::Later(reply) => Op::begun(&self.0.tasks, async move { reply.await.map(Next::from) }),
        })
    }

    fn attempted(&self, attempt: Attempt) -> PyResult<Op> {
        self.ask(Request::Attempted(attempt))
    }

    fn looked_up(&self, finding: Finding) -> PyResult<Op> {
        self.ask(Request::LookedUp(finding))
    }
}

#[pymethods]
impl Call {
    fn start(&self) -> PyResult<Op> {
        self.ask(Request::Next)
    }

    fn is_too_late_to_send(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_too_late_to_send())
    }

    fn start_countdown(&self, timeout_ms: u64) -> PyResult<f64> {
        Ok(self.0.get()?.start_countdown(Millis(timeout_ms).into()).as_secs_f64())
    }

    fn tick(&self) -> PyResult<(f64, Option<String>)> {
        let (slice, warning) = self.0.get()?.tick();
        Ok((slice.as_secs_f64(), warning))
    }

    fn has_outcome(&self) -> PyResult<Op> {
        self.ask(Request::HasOutcome)
    }

    fn post(&self) -> PyResult<Op> {
        self.ask(Request::Post)
    }

    fn execution(&self) -> PyResult<Execution> {
        Ok(Execution(Owned::new(self.0.get()?.execution().map_err(raise)?), self.0.tasks.clone()))
    }

    fn returned(&self, result: Value) -> PyResult<Op> {
        self.attempted(Attempt::Returned(result.0))
    }

    fn unrecordable(&self, why: String) -> PyResult<Op> {
        self.attempted(Attempt::Unrecordable(why))
    }

    fn raised(&self, error: Failure, declared: bool) -> PyResult<Op> {
        self.attempted(if declared { Attempt::Failed(error.into()) } else { Attempt::Raised(error.into()) })
    }

    fn retry(&self, error: Failure, after_ms: Option<u64>) -> PyResult<Op> {
        self.attempted(Attempt::Retry(error.into(), after_ms.map(Millis)))
    }

    fn happened(&self, result: Value) -> PyResult<Op> {
        self.looked_up(Finding::Happened(result.0))
    }

    fn not_happened(&self) -> PyResult<Op> {
        self.looked_up(Finding::NotHappened)
    }

    fn unknown(&self) -> PyResult<Op> {
        self.looked_up(Finding::Unknown)
    }

    fn raising(&self) -> PyResult<Op> {
        self.ask(Request::TurnRaised)
    }

    fn reject(&self, why: String) -> PyResult<Op> {
        self.ask(Request::Reject(why))
    }

    fn awaits_item(&self, index: u64) -> PyResult<bool> {
        self.0.get().map(|call| call.awaits_item(index))
    }

    fn end_item(&self, index: u64, result: Option<Value>) -> PyResult<()> {
        self.0.get().map(|call| call.end_item(index, result.map(|result| result.0)))
    }

    fn open_loop(
        &self,
        version: u32,
        schema: Value,
        can_upgrade: bool,
        reconciles: bool,
        pauses: bool,
        max_age_ms: Option<u64>,
    ) -> PyResult<Op> {
        let reconciling = Reconciling { reconciles, pauses, max_age: max_age_ms.map(|ms| Millis(ms).into()) };
        self.ask(Request::StartLoop(LoopStart {
            version,
            schema: schema.0,
            can_upgrade,
            reconciling,
            is_conversation: false,
        }))
    }

    fn open_conversation(&self, version: u32, schema: Value, can_upgrade: bool) -> PyResult<Op> {
        let (schema, reconciling) = (schema.0, Reconciling::default());
        self.ask(Request::StartLoop(LoopStart { version, schema, can_upgrade, reconciling, is_conversation: true }))
    }

    fn replied(&self, reply: Value, state: Value, version: u32, schema: Value) -> PyResult<Op> {
        self.ask(Request::Replied { reply: reply.0, state: state.0, version, schema: schema.0 })
    }

    fn turn_failed(&self, error: Failure) -> PyResult<Op> {
        self.ask(Request::TurnFailed(error.into()))
    }

    fn computed(&self, ending: Ending) -> PyResult<Op> {
        self.ask(Request::Computed(ending.into()))
    }

    fn observed(&self, believed: Value, observed: Value, version: u32, schema: Value) -> PyResult<Op> {
        self.ask(Request::Observed { believed: believed.0, observed: observed.0, version, schema: schema.0 })
    }

    fn unobserved(&self, why: String) -> PyResult<Op> {
        self.ask(Request::Unobserved(why))
    }

    fn checkpoint(&self, state: Value, version: u32, schema: Value) -> PyResult<Op> {
        self.ask(Request::Checkpoint { state: state.0, version, schema: schema.0 })
    }

    fn finish_loop(&self, result: Value) -> PyResult<Op> {
        self.ask(Request::FinishLoop(result.0))
    }

    fn diverge(&self, why: String) -> PyResult<Op> {
        self.ask(Request::Diverge(why))
    }

    fn cancel(&self) -> PyResult<()> {
        self.0.get().map(|call| call.cancel())
    }

    fn close(&self) {
        self.0.thing.get().map(|call| call.close()).ok();
    }
}
