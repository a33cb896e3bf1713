//! The Rust SDK: typed values and async closures over the driver.

mod codec;
mod context;
mod effect;
mod fault;
mod map;
mod runtime;
mod step;
mod turns;

pub use context::Context;
pub use effect::Effect;
pub use fault::Fault;
pub use runtime::{Agent, Run, Runtime};
pub use step::Step;
pub use turns::{Flow, Loop};
