//! Values, outcomes and errors, on their way to and from Python.

use onceward::driver::Delivery;
use onceward::{Error, Seq};
use pyo3::prelude::*;

use crate::history::Items;

/// The Python exception for `error`.
pub(crate) fn raise(error: Error) -> PyErr {
    let waits = match &error {
        Error::Waiting { waits, .. } => serde_json::json!(waits).to_string(),
        _ => "[]".to_owned(),
    };
    let message = match &error {
        Error::Failed(failure) => failure.message.clone(),
        error => error.to_string(),
    };
    Python::attach(|py| {
        let errors = py.import("onceward._errors");
        errors
            .and_then(|errors| errors.call_method1("from_code", (error.code(), message, waits)))
            .map_or_else(|it| it, PyErr::from_value)
    })
}

#[pyclass(frozen, eq, hash, from_py_object)]
#[derive(Clone, PartialEq, Hash)]
pub(crate) struct Value(pub(crate) onceward::Value);

#[pymethods]
impl Value {
    #[getter]
    fn text(&self) -> &str {
        self.0.text()
    }

    #[getter]
    fn outline(&self) -> &str {
        self.0.outline()
    }

    #[getter]
    fn histories(&self) -> Vec<Items> {
        self.0.histories().cloned().map(Items).collect()
    }

    fn plain(&self) -> PyResult<String> {
        Ok(self.0.plain().map_err(raise)?.to_string())
    }

    fn revealed(&self) -> PyResult<String> {
        Ok(self.0.revealed().map_err(raise)?.to_string())
    }
}

#[pyclass(frozen, get_all, from_py_object)]
#[derive(Clone)]
pub(crate) struct Failure {
    name: String,
    message: String,
    data: Option<Value>,
    steps: Vec<u64>,
}

#[pymethods]
impl Failure {
    #[new]
    fn new(name: String, message: String, data: Option<Value>, steps: Vec<u64>) -> Self {
        Self { name, message, data, steps }
    }
}

impl From<Failure> for onceward::Failure {
    fn from(given: Failure) -> Self {
        let mut failure = Self::new(given.name, given.message);
        failure.data = given.data.map(|data| data.0);
        failure.steps = given.steps.into_iter().map(Seq).collect();
        failure
    }
}

#[derive(Clone, FromPyObject, IntoPyObject)]
pub(crate) enum Ending {
    Result(Value),
    Error(Failure),
}

impl From<Ending> for onceward::Outcome {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Result(result) => Self::Result(result.0),
            Ending::Error(error) => Self::Error(error.into()),
        }
    }
}

#[pyclass(frozen, get_all)]
pub(crate) struct Outcome {
    ending: Ending,
    by_hand: bool,
    reason: Option<String>,
}

impl From<onceward::Outcome> for Outcome {
    fn from(outcome: onceward::Outcome) -> Self {
        Delivery { outcome, by_hand: false, reason: None }.into()
    }
}

impl From<Delivery> for Outcome {
    fn from(Delivery { outcome, by_hand, reason }: Delivery) -> Self {
        let ending = match outcome {
            onceward::Outcome::Result(result) => Ending::Result(Value(result)),
            onceward::Outcome::Error(error) => Ending::Error(Failure {
                name: error.class,
                message: error.message,
                data: error.data.map(Value),
                steps: error.steps.iter().map(|seq| seq.0).collect(),
            }),
        };
        Self { ending, by_hand, reason }
    }
}

/// What a run is asked for with, and the qualified names of its agent's namesakes.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Task(pub(crate) onceward_core::run::Task, pub(crate) Vec<String>);

#[pymethods]
impl Task {
    #[new]
    #[pyo3(signature = (agent, input, queue, budget, qualified = None, namesakes = Vec::new()))]
    fn new(
        agent: String,
        input: Value,
        queue: Option<String>,
        budget: Option<&str>,
        qualified: Option<String>,
        namesakes: Vec<String>,
    ) -> PyResult<Self> {
        let budget = budget.map(onceward::operation::wire::parse).transpose().map_err(raise)?;
        Ok(Self(onceward_core::run::Task { agent, qualified, input: input.0, queue, budget }, namesakes))
    }
}

impl Task {
    pub(crate) fn start(self, run: onceward_core::RunId) -> onceward::operation::Start {
        onceward::operation::Start::of(run, self.0)
    }
}
