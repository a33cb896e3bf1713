//! `onceward._native`: the driver and the operation table, for Python. `_native.pyi` describes what is here.
//!
//! No thread of ours ever touches the interpreter. Whatever can wait returns an `Op`, which Python either blocks on or
//! hears about through a file descriptor, so there is nothing to go wrong when the interpreter exits.

mod browser;
mod call;
mod conversation;
mod driver;
#[cfg(feature = "evm")]
mod evm;
mod history;
mod json;
mod memory;
mod op;
mod policy;
mod process;
mod store;
mod values;
mod worker;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
fn command_line(py: Python<'_>, args: Vec<OsString>, this_program: Vec<OsString>) -> u8 {
    py.detach(|| onceward_cli::main(args, this_program))
}

#[pyfunction]
fn price(model: &str, provider: Option<&str>, tokens: [u64; 4]) -> PyResult<String> {
    let [input, output, cache_read, cache_write] = tokens;
    let usage = onceward::price(model, provider, onceward::Tokens::new(input, output).cached(cache_read, cache_write));
    Ok(usage.map_err(values::raise)?.usd.unwrap_or_default().to_string())
}

#[pyfunction]
fn set_price(model: &str, price: &str) -> PyResult<()> {
    onceward::operation::wire::parse(price).and_then(|price| onceward::set_price(model, price)).map_err(values::raise)
}

#[pyfunction]
fn pick_agent(recorded: Option<String>, defined: Vec<Option<String>>) -> Option<usize> {
    let defined: Vec<_> = defined.iter().map(Option::as_deref).collect();
    onceward_core::run::pick_agent(recorded.as_deref(), &defined)
}

#[pyfunction]
fn pick_function(recorded: Option<String>, defined: Vec<Option<String>>) -> Option<usize> {
    let defined: Vec<_> = defined.iter().map(Option::as_deref).collect();
    onceward_core::run::pick_function(recorded.as_deref(), &defined)
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::browser::Relay;
    #[pymodule_export]
    use super::call::{Call, Ended, Execute, Execution, Item, Lookup, Message, Place, Turn, Warn, Yield};
    #[pymodule_export]
    use super::conversation::Conversation;
    #[pymodule_export]
    use super::driver::{Driver, Undo};
    #[cfg(feature = "evm")]
    #[pymodule_export]
    use super::evm::{Account, Node, Sending, checksummed};
    #[pymodule_export]
    use super::history::{Checked, Items};
    #[pymodule_export]
    use super::json::copy_plain;
    #[pymodule_export]
    use super::memory::{Compute, Embeddings, Memory, Search, Write};
    #[pymodule_export]
    use super::op::{Notifier, Op};
    #[pymodule_export]
    use super::policy::Policy;
    #[pymodule_export]
    use super::store::{Moment, Store};
    #[pymodule_export]
    use super::values::{Failure, Outcome, Task, Value};
    #[pymodule_export]
    use super::worker::{Runner, Worker};
    #[pymodule_export]
    use super::{command_line, pick_agent, pick_function, price, set_price};

    #[pymodule_export]
    const SAFE_INTEGER: u64 = super::json::SAFE_INTEGER;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
