//! `onceward._native`: the driver and the operation table, for Python. `_native.pyi` describes what is here.
//!
//! No thread of ours ever touches the interpreter. Whatever can wait returns an `Op`, which Python either blocks on or
//! hears about through a file descriptor, so there is nothing to go wrong when the interpreter exits.

mod call;
mod op;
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

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::call::{Call, Driver, Execute, Lookup, Place, Policy, Turn, Undo};
    #[pymodule_export]
    use super::command_line;
    #[pymodule_export]
    use super::op::{Bell, Op};
    #[pymodule_export]
    use super::store::{Moment, Store};
    #[pymodule_export]
    use super::values::{Failure, Outcome, Value};
    #[pymodule_export]
    use super::worker::Worker;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
