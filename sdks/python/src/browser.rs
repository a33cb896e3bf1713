//! Replies as the streams that browsers read.

use onceward::browser::{self, Response};
use pyo3::prelude::*;
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::op::{Op, Shared};

/// A response's status, its headers, and its body as text or else as a stream.
pub(crate) type Fields = (u16, Vec<(&'static str, &'static str)>, String, Option<Relay>);

pub(crate) fn fields(Response { status, headers, text, relay }: Response, tasks: Handle) -> Fields {
    let relay = relay.map(|relay| Relay { message: relay.message().0, relay: Shared::new(Mutex::new(relay), tasks) });
    (status, headers, text, relay)
}

#[pyclass(frozen)]
pub(crate) struct Relay {
    relay: Shared<Mutex<browser::Relay>>,
    #[pyo3(get)]
    message: u64,
}

#[pymethods]
impl Relay {
    fn next(&self, drives: bool) -> PyResult<Op> {
        self.relay.op(|relay| async move {
            let mut relay = relay.lock().await;
            Ok((relay.next(drives).await?, relay.is_unattended()))
        })
    }
}
