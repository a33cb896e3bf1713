//! The driver decides everything about the calls of one run, for as long as one process has that run's lease.
//!
//! Suppose that an agent calls the step `search("a")`. Its SDK [opens](Driver::open) the call and asks for the
//! [next](Request::Next) thing to do. If the journal has that call, the reply is to [deliver](Reply::Deliver) the
//! recorded outcome. If not, it is to [execute](Reply::Execute) the function. The SDK then says how that
//! [went](Request::Attempted), the driver has the outcome [written](Driver::poll_write), and once the write is
//! [acknowledged](Input::Written) it is delivered. Effects, waits, maps, races and loops all work in this way, so an SDK
//! only runs functions and encodes values.
//!
//! The driver is a state machine. It does no I/O, reads no clock and starts no task:
//!
//! - [`Driver::handle`] takes in one [`Input`], and the time.
//! - [`Driver::poll_action`] gives out the replies, and the reads that the driver needs.
//! - [`Driver::poll_write`] gives out the next write, one at a time.
//! - [`Driver::poll_timeout`] says when it next wants [`Input::Timeout`].
//!
//! `onceward::driver` connects it to tokio and a store. The model check in `tests/model` connects the same code to a
//! ledger in memory, and tries every order of inputs.
//!
//! Once the driver has halted, for whatever reason, every request fails with `Error::Stopped`. The SDK unwinds the
//! agent, and [asks why](RunRequest::Release). A halt is final, so an agent that swallows the error gets no further.
//!
//! Inside, each request that has no reply yet is a task. A task is a function that checks its conditions in order, and
//! returns early at the first that does not hold. It is simply called again, from the top, when something has changed.
//! `call/step.rs` is the shortest example. `call/` has one file for each kind of call, `run/` has what concerns the run
//! as a whole, and `budget/` has what attempts cost.

mod acquire;
mod budget;
mod call;
mod countdown;
mod driver;
mod fingerprint;
mod messages;
mod place;
mod run;
mod spec;
mod tasks;
#[cfg(test)]
mod tests;

pub use acquire::{Acquisition, AcquisitionStep};
pub use budget::{AttemptId, AttemptStatus, Estimate, ModelRequest};
pub use countdown::Countdown;
pub use driver::{Driver, Settings};
pub use messages::{
    Action, CallId, Delivery, Input, Job, LoopStart, Message, Now, Reply, Request, RunRequest, Ticket, Turn,
    WorkerStage, Write, Written,
};
pub use place::Place;
pub use run::Parting;
pub use spec::{CallOptions, CallSpec, Policy, Reconciling, WaitPolicy};
pub use tasks::poll_pause;
