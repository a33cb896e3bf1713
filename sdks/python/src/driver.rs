//! The driver.

use std::path::PathBuf;
use std::time::Duration;

use onceward::driver::{self, CallSpec};
use onceward_core::RunId;
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::call::{Call, Place};
use crate::memory::Write;
use crate::op::{Op, Shared};
use crate::policy::Policy;
use crate::values::{Ending, Task, Value, raise};

#[pyclass(frozen)]
pub(crate) struct Driver(Shared<driver::Driver>);

impl Driver {
    pub(crate) fn new(driver: driver::Driver, tasks: Handle) -> Self {
        Self(Shared::new(driver, tasks))
    }

    fn open(&self, place: &Place, spec: CallSpec) -> PyResult<Call> {
        Ok(Call(Shared::new(self.0.get()?.call(&place.0, spec).map_err(raise)?, self.0.tasks.clone())))
    }

    fn id(&self, run: &str) -> PyResult<RunId> {
        RunId::new(run, self.0.get()?.limits()).map_err(raise)
    }
}

#[pymethods]
impl Driver {
    #[getter]
    fn run(&self) -> PyResult<String> {
        Ok(self.0.get()?.run().to_string())
    }

    #[getter]
    fn agent(&self) -> PyResult<String> {
        Ok(self.0.get()?.agent().to_owned())
    }

    #[getter]
    fn qualified(&self) -> PyResult<Option<String>> {
        Ok(self.0.get()?.qualified().map(str::to_owned))
    }

    #[getter]
    fn epoch(&self) -> PyResult<u64> {
        Ok(self.0.get()?.epoch().0)
    }

    fn input(&self) -> PyResult<Value> {
        Ok(Value(self.0.get()?.input().clone()))
    }

    fn undos(&self) -> PyResult<Vec<Undo>> {
        Ok(self.0.get()?.undos().iter().cloned().map(Undo).collect())
    }

    fn now_ms(&self) -> PyResult<u64> {
        Ok(self.0.get()?.now().0)
    }

    fn call(&self, place: &Place, policy: &Policy, name: String, args: Value, ordered: bool) -> PyResult<Call> {
        self.open(
            place,
            CallSpec {
                name,
                args: args.0,
                ordered,
                pairing: policy.1,
                policy: policy.0.clone(),
                options: policy.2.clone(),
            },
        )
    }

    fn spawn(&self, place: &Place, task: Task, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::spawn(task.0, task.1, ordered))
    }

    fn signal(&self, place: &Place, run: &str, name: &str, value: Value, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::signal(self.id(run)?, name, value.0, ordered).map_err(raise)?)
    }

    fn remember(&self, place: &Place, write: Write, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::remember(write.0, self.0.get()?.limits(), ordered).map_err(raise)?)
    }

    fn conversation(&self, place: &Place, state: Value, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::conversation(state.0, ordered))
    }

    fn join(&self, place: &Place, run: &str, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::join(&self.id(run)?, ordered).map_err(raise)?)
    }

    fn first(&self, place: &Place, branches: u64, ordered: bool) -> PyResult<Call> {
        self.open(place, CallSpec::first(branches, ordered).map_err(raise)?)
    }

    fn timer(&self, place: &Place, origin: &str, span_ms: u64) -> PyResult<Call> {
        let call = self.0.get()?.timer(&place.0, origin, Duration::from_millis(span_ms)).map_err(raise)?;
        Ok(Call(Shared::new(call, self.0.tasks.clone())))
    }

    fn stalled(&self) -> PyResult<Op> {
        self.0.op(|driver| async move { driver.stalled().await })
    }

    fn idle(&self, progress: u64, is_idle: bool) -> PyResult<()> {
        self.0.get().map(|driver| driver.idle(progress, is_idle))
    }

    fn blocks_event_loop(&self) -> PyResult<()> {
        self.0.get().map(|driver| driver.blocks_event_loop())
    }

    fn sequential(&self, is_sequential: bool) -> PyResult<()> {
        self.0.get().map(|driver| driver.sequential(is_sequential))
    }

    fn workspace(&self, folder: PathBuf, ignore: Vec<String>) -> PyResult<Op> {
        self.0.op(|driver| async move { driver.workspace(&folder, &ignore).await })
    }

    fn hand_off(&self, task: Task) -> PyResult<Op> {
        self.0.op(|driver| async move { driver.hand_off(task.0).await })
    }

    fn finish(&self, ending: Ending) -> PyResult<Op> {
        self.0.op(|driver| async move { driver.finish(ending.into()).await })
    }

    fn rest(&self, is_idle: bool) -> PyResult<Op> {
        self.0.op(|driver| async move { driver.rest(is_idle).await })
    }

    fn stop(&self) -> PyResult<()> {
        self.0.get().map(|driver| driver.stop())
    }

    fn blame(&self, why: &str) -> PyResult<()> {
        self.0.get().map(|driver| driver.blame(why))
    }

    fn halted(&self) -> PyResult<Op> {
        self.0.op(|driver| async move {
            driver.halted().await;
            Ok(())
        })
    }

    fn release(&self) -> PyResult<Op> {
        self.0.op(|driver| async move { Err::<(), _>(driver.release().await) })
    }
}

#[pyclass(frozen)]
pub(crate) struct Undo(onceward::operation::EffectView);

#[pymethods]
impl Undo {
    #[getter]
    fn place(&self) -> Place {
        Place(driver::Place::undoing(&self.0))
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn qualified(&self) -> Option<&str> {
        self.0.qualified.as_deref()
    }

    #[getter]
    fn args(&self) -> Value {
        Value(self.0.args.clone())
    }

    #[getter]
    fn result(&self) -> Value {
        Value(if let onceward::Outcome::Result(result) = &self.0.outcome { result.clone() } else { Default::default() })
    }
}
