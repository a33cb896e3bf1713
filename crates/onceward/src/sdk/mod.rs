//! The Rust SDK: typed values and async closures over the driver.

mod children;
mod codec;
mod context;
mod defaults;
mod effect;
mod fault;
mod history;
mod map;
mod probe;
mod registry;
mod result_schema;
mod run;
mod runtime;
mod step;
mod tasks;
mod turns;
mod undo;
mod unrecorded;
mod waits;
mod worker;

pub use children::Child;
pub(crate) use context::check_not_replayed;
pub use context::{Context, emit, spend};
pub use effect::Effect;
pub use fault::Fault;
pub use history::History;
pub(crate) use probe::Probe;
pub use run::{Fork, Run};
pub use runtime::{Agent, Runtime};
pub use step::Step;
pub use turns::{Flow, Loop};
pub use waits::Branch;
pub use worker::Worker;
