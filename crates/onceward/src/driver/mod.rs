//! Connects the [driver](onceward_driver) of one run to tokio and a store. Every SDK is a thin layer over this.
//!
//! The driver is a state machine, and makes every decision about its run. `link` feeds it inputs and the time, and does
//! the I/O that it asks for, and the handles in the other files turn its requests into async functions. What concerns
//! several runs is decided here: `worker` takes them, `places` says how many, and `quarantine` keeps suspects apart.

mod call;
mod execution;
mod idle;
mod link;
mod places;
mod quarantine;
mod runner;
mod worker;
mod workspace;

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{CallKind, Script, Task};
use onceward_core::{Epoch, Error, Limits, Outcome, Result, RunId, Seq, Timestamp, Value};
pub use onceward_driver::{
    CallOptions, CallSpec, Delivery, LoopStart, Message, Place, Policy, Reconciling, Reply, Request, Turn, WaitPolicy,
};
use onceward_driver::{Input, RunRequest};
pub use onceward_store::{lend_thread, while_blocked};

pub use self::call::Call;
pub use self::execution::Execution;
pub(crate) use self::idle::{Idleness, has_other_futures, unwatched};
pub use self::link::Answer;
use self::link::{Link, Writer};
pub(crate) use self::quarantine::Neighbourhood;
pub use self::runner::{LOOK_FOR_WORKERS, Next, Runner};
pub use self::worker::{Notice, Worker, WorkerSpec};
use crate::client::Client;
use crate::operation::{Calling, EffectView, Entries, Lease};
use crate::random;

/// A lease on a run. Dropping it gives the lease back, in the background.
pub struct Driver {
    link: Arc<Link>,
    agent: Calling,
    undos: Vec<EffectView>,
}

impl Driver {
    /// `asked` is what to call, unless the lease says otherwise.
    fn leased(client: Client, run: RunId, mut lease: Lease, asked: Calling) -> Self {
        let (agent, undos) = (lease.agent.take().unwrap_or(asked), std::mem::take(&mut lease.undos));
        Self { link: Link::leased(client, run, &agent.name, lease), agent, undos }
    }

    /// Starts a replay check of `run`. It has passed if the driver then finishes, or halts with [`Error::Waiting`].
    pub async fn check_replay(client: &Client, run: &RunId, agent: &str) -> Result<Self> {
        let mut entries = Vec::new();
        loop {
            let from = Seq(entries.len() as u64);
            let page = client.execute(Entries { run: run.clone(), from, limit: usize::MAX }).await?;
            if page.is_empty() {
                break;
            }
            entries.extend(page);
        }
        let script = Script::new(run, agent, &entries)?;
        if script.run.agent != agent {
            return Err(Error::Conflict(format!("run {run} is of the agent {}, not {agent}", script.run.agent)));
        }
        let agent = Calling::from(&script.run);
        Ok(Self { link: Link::checking(client.clone(), run.clone(), script), agent, undos: Vec::new() })
    }

    /// The run's id.
    pub fn run(&self) -> &RunId {
        &self.link.run
    }

    /// The number of its lease.
    pub fn epoch(&self) -> Epoch {
        self.link.epoch
    }

    /// The name of the agent to call. After a hand-off it is not the one that the run was started with.
    pub fn agent(&self) -> &str {
        &self.agent.name
    }

    /// The qualified name that the run has on record for that agent, if it has one.
    pub fn qualified(&self) -> Option<&str> {
        self.agent.qualified.as_deref()
    }

    /// What the agent is to be called with.
    pub fn input(&self) -> &Value {
        &self.agent.input
    }

    /// The effects to undo, in this order, before the agent is called. Each undo is an effect at [`Place::undoing`].
    pub fn undos(&self) -> &[EffectView] {
        &self.undos
    }

    /// The time by the run's clock.
    pub fn now(&self) -> Timestamp {
        self.link.client.now()
    }

    /// How long a replay may stand still.
    pub fn grace(&self) -> Duration {
        self.link.client.options().grace
    }

    /// The limits on what the run may record.
    pub fn limits(&self) -> &Limits {
        &self.link.client.options().limits
    }

    /// Notes a call that the agent makes at `place`.
    pub fn call(&self, place: &Place, spec: CallSpec) -> Result<Call> {
        let key = if spec.policy.kind() == CallKind::Effect { random::uuid()?.to_string() } else { String::new() };
        Call::open(&self.link, place, spec, key)
    }

    /// Notes one of the language's own timers, which the function called `origin` has set at `place`.
    pub fn timer(&self, place: &Place, origin: &str, span: Duration) -> Result<Call> {
        self.call(&place.scope(origin), CallSpec::plain_timer(span))
    }

    /// See [`RunRequest::Drain`].
    pub async fn drain(&self) -> Result<()> {
        self.ask(RunRequest::Drain).await.map(drop)
    }

    /// See [`RunRequest::Finish`].
    pub async fn finish(&self, outcome: Outcome) -> Result<()> {
        self.ask(RunRequest::Finish(outcome.clone())).await?;
        self.link.outcome.get_or_init(|| outcome);
        Ok(())
    }

    /// See [`RunRequest::HandOff`].
    pub async fn hand_off(&self, task: Task) -> Result<()> {
        self.ask(RunRequest::HandOff(task)).await.map(drop)
    }

    /// See [`RunRequest::Rest`]. Returns whether the run has parked.
    pub async fn rest(&self, is_idle: bool) -> Result<bool> {
        Ok(matches!(self.ask(RunRequest::Rest { is_idle }).await?, Reply::Answer(true)))
    }

    /// Waits until the driver needs to know whether the agent is idle. Pass what this returns to [`idle`](Self::idle).
    pub async fn stalled(&self) -> Result<u64> {
        match self.ask(RunRequest::AwaitStall).await? {
            Reply::Stalled(progress) => Ok(progress),
            other => Err(unexpected(&other)),
        }
    }

    /// See [`Input::Idle`].
    pub fn idle(&self, progress: u64, is_idle: bool) {
        self.link.tell(Input::Idle { progress, is_idle });
    }

    /// See [`Input::Sequential`].
    pub fn sequential(&self, is_sequential: bool) {
        self.link.tell(Input::Sequential(is_sequential));
    }

    /// See [`Input::BlocksEventLoop`].
    pub fn blocks_event_loop(&self) {
        self.link.tell(Input::BlocksEventLoop);
    }

    /// See [`Input::Blame`].
    pub fn blame(&self, why: &str) {
        self.link.tell(Input::Blame(why.to_owned()));
    }

    /// Halts the driver. From now on no call begins, and no cancellation is recorded.
    pub fn stop(&self) {
        self.link.tell(Input::Halt(Error::Stopped));
    }

    /// Halts the driver with an error for the run's caller, which the agent cannot catch.
    pub(crate) fn refuse(&self, error: Error) {
        self.link.tell(Input::Halt(error));
    }

    /// Waits until the driver halts.
    pub async fn halted(&self) {
        self.ask(RunRequest::AwaitHalt).await.ok();
    }

    /// See [`RunRequest::Abandon`].
    pub(crate) async fn abandon(&self) {
        self.ask(RunRequest::Abandon).await.ok();
    }

    /// See [`RunRequest::Release`].
    pub async fn release(&self) -> Error {
        self.ask(RunRequest::Release).await.err().unwrap_or(Error::Stopped)
    }

    async fn ask(&self, request: RunRequest) -> Result<Reply> {
        let writer = if matches!(request, RunRequest::Finish(_)) { Writer::Caller } else { Writer::Background };
        self.link.ask(|ticket| Input::Run { ticket, request }, writer).await
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let ticket = self.link.ticket();
        self.link.tell(Input::Run { ticket, request: RunRequest::Abandon });
    }
}

/// The error for a reply that the request cannot have.
pub fn unexpected(reply: &Reply) -> Error {
    let name = format!("{reply:?}");
    Error::internal(format_args!("the driver gave the reply {}", name.split('(').next().unwrap_or_default()))
}
