//! A durable agent with no code: a [file](AgentFile) names a model and some MCP servers, and this runs them.
//!
//! It is an ordinary user of the Rust SDK. `turns` is its loop, in which a request to the `model` is a step
//! (`asking`), each call of a tool is a step or an effect (`calls`), and a long history gives way to a `summary`. `task`
//! wraps a run of it in a record.

mod asking;
mod calls;
mod conversation;
mod file;
mod model;
mod secrets;
mod servers;
mod summary;
mod task;
mod team;
mod turns;

use std::path::Path;

use onceward::{Json, Usage};

pub use self::file::AgentFile;
pub use self::task::Task;

/// What a person who is watching may be shown. Only what executes is reported, and never a replay.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Activity<'a> {
    /// More of the main agent's reply.
    Text(&'a str),
    /// A request to the model has failed for this reason, and any text from it is void.
    Setback(&'a str),
    /// A reply has ended, and has cost this.
    Replied(Usage),
    /// A tool, or a sub-agent, is being called with these arguments.
    Calling(&'a str, &'a Json),
    /// The run works in this folder, and not in the one that its file names.
    Moved(&'a Path),
    /// The history is being summarised.
    Summarising,
}
