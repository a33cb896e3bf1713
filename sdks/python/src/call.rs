//! An open call.

use onceward::driver::{self, Action, LoopAt};
use onceward::operation::wire;
use onceward::{Finding, Usage};
use onceward_core::Millis;
use onceward_core::run::Attempt;
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::op::{Op, Shared};
use crate::policy::Policy;
use crate::process::Owned;
use crate::values::{Failure, Outcome, Value, raise};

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
}

#[derive(IntoPyObject)]
enum Next {
    Execute(Execute),
    Lookup(Lookup),
    Warn(Warn),
    Turn(Turn),
    Deliver(Outcome),
}

impl From<Action> for Next {
    fn from(action: Action) -> Self {
        match action {
            Action::Execute(key) => Self::Execute(Execute { key }),
            Action::Lookup(key) => Self::Lookup(Lookup { key }),
            Action::Warn(message) => Self::Warn(Warn { message }),
            Action::Deliver(delivery) => Self::Deliver(delivery.into()),
        }
    }
}

impl From<LoopAt> for Next {
    fn from(at: LoopAt) -> Self {
        match at {
            LoopAt::Turn(turn) => Self::Turn(Turn(turn, false)),
            LoopAt::Reconcile(turn) => Self::Turn(Turn(turn, true)),
            LoopAt::Done(delivery) => Self::Deliver(delivery.into()),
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
        let (outer, tolls) = (self.0.get().map_err(raise)?.clone(), policy.2.clone());
        let (args, tasks) = (args.map(|it| it.0).unwrap_or_default(), self.1.clone());
        Ok(Op::new(&self.1, async move { Ok(Self(Owned::new(outer.enter(&name, tolls, &args).await?), tasks)) }))
    }

    fn leave(&self) {
        self.0.get().map(driver::Execution::leave).ok();
    }
}

#[pyclass(frozen)]
pub(crate) struct Call(pub(crate) Shared<driver::Call>);

impl Call {
    fn attempted(&self, attempt: Attempt) -> PyResult<Op> {
        self.0.op(|call| async move { call.attempted(attempt).await.map(Next::from) })
    }

    fn looked_up(&self, finding: Finding) -> PyResult<Op> {
        self.0.op(|call| async move { call.looked_up(finding).await.map(Next::from) })
    }
}

#[pymethods]
impl Call {
    fn start(&self) -> PyResult<Op> {
        self.0.op(|call| async move { call.start().await.map(Next::from) })
    }

    fn advance(&self) -> PyResult<Op> {
        self.0.op(|call| async move { call.advance().await.map(Next::from) })
    }

    fn has_outcome(&self) -> PyResult<Op> {
        self.0.op(|call| async move { call.has_outcome().await })
    }

    fn post(&self) -> PyResult<Op> {
        self.0.op(|call| async move { Ok(call.post().await?.map(Outcome::from)) })
    }

    fn was_excused(&self) -> PyResult<bool> {
        Ok(self.0.get()?.was_excused())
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

    fn open_map(&self, length: u64, limit: usize) -> PyResult<Op> {
        self.0.op(|call| async move {
            Ok(call
                .open_map(length, limit)
                .await?
                .into_iter()
                .map(|(index, result)| (index, Value(result)))
                .collect::<Vec<_>>())
        })
    }

    fn open_first(&self, length: u64) -> PyResult<Op> {
        self.0
            .op(|call| async move { Ok(call.open_first(length).await?.map(|(index, result)| (index, Value(result)))) })
    }

    fn win(&self, index: u64) -> PyResult<Op> {
        self.0.op(|call| async move { call.win(index).await })
    }

    fn raising(&self) -> PyResult<Op> {
        self.0.op(|call| async move { call.raising().await })
    }

    fn reject(&self, why: String) -> PyResult<Op> {
        self.0.op(|call| async move { call.reject(&why).await.map(Next::from) })
    }

    fn next_item(&self) -> PyResult<Op> {
        self.0.op(|call| async move { Ok(call.next_item().await?.map(|(index, place)| (index, Place(place)))) })
    }

    fn end_item(&self, index: u64, result: Option<Value>) -> PyResult<Op> {
        self.0.op(|call| async move { call.end_item(index, result.map(|result| result.0)).await })
    }

    fn finish_map(&self) -> PyResult<Op> {
        self.0.op(|call| async move { call.finish_map().await })
    }

    fn open_loop(
        &self,
        version: u32,
        schema: Value,
        can_upgrade: bool,
        declared: (bool, bool, Option<u64>),
    ) -> PyResult<Op> {
        let mut realism = driver::Realism::default();
        (realism.reconciles, realism.pauses) = (declared.0, declared.1);
        realism.max_age = declared.2.map(|ms| Millis(ms).into());
        self.0.op(|call| async move { call.open_loop(version, schema.0, can_upgrade, realism).await.map(Next::from) })
    }

    fn observed(&self, believed: Value, observed: Value, version: u32, schema: Value) -> PyResult<Op> {
        self.0
            .op(|call| async move { call.observed([believed.0, observed.0], version, schema.0).await.map(Next::from) })
    }

    fn unobserved(&self, why: String) -> PyResult<Op> {
        self.0.op(|call| async move { call.unobserved(&why).await.map(Next::from) })
    }

    fn checkpoint(&self, state: Value, version: u32, schema: Value) -> PyResult<Op> {
        self.0.op(|call| async move { call.checkpoint(state.0, version, schema.0).await.map(Next::from) })
    }

    fn finish_loop(&self, result: Value) -> PyResult<Op> {
        self.0.op(|call| async move { call.finish_loop(result.0).await.map(Next::from) })
    }

    fn diverge(&self, why: String) -> PyResult<Op> {
        self.0.op(|call| async move { Err::<(), _>(call.diverge(&why).await) })
    }

    fn cancel(&self) -> PyResult<()> {
        self.0.get().map(|call| call.cancel())
    }

    fn close(&self) {
        self.0.thing.get().map(|call| call.close()).ok();
    }
}
