//! The driver: one process's hold on one run. Every SDK is a thin layer over it.
//!
//! An SDK owns the user's functions and values, and the driver owns every decision about them. The SDK opens a [`Call`]
//! for each call that the agent makes, and does as it is told: execute the function, ask the lookup, or deliver an
//! outcome. A supervisor renews the lease, and parks the run when nothing in it can move.
//!
//! Once the driver halts, for whatever reason, every call returns [`Error::Stopped`]. The SDK unwinds the agent and
//! asks [`Driver::release`] why. The halt is latched, so an agent that swallows it gets no further.

mod adoption;
mod call;
mod divergence;
mod effect;
mod execution;
mod first;
mod frame;
mod line;
mod meter;
mod outbox;
mod reconcile;
mod rehearsal;
mod shift;
mod spec;
mod state;
mod stream;
mod supervisor;
mod tab;
mod waits;
mod worker;
mod workspace;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{Ending, FORMAT, Frame, MaxAge, Origin, Replay, Run, Task};
use onceward_core::{Epoch, Error, Limits, Outcome, Result, RunId, Timestamp, Value};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub use onceward_store::{lend_thread, while_blocked};

pub use self::call::Call;
pub use self::execution::Execution;
pub use self::frame::{LoopAt, Turn};
pub use self::meter::Tolls;
pub use self::reconcile::Realism;
pub use self::spec::{Action, CallSpec, Delivery, Policy};
use self::state::{Activity, State};
pub use self::waits::WaitPolicy;
pub use self::worker::{Notice, Worker, WorkerSpec};
use self::workspace::Workspace;
use crate::client::{Client, poll_pause};
use crate::operation::{Acquire, Acquired, Calling, EffectView, Lease, Start};

/// How often a caller that sleeps through a timer looks whether the run has been paused or cancelled.
const LOOK_WHILE_ASLEEP: Duration = Duration::from_secs(1);

/// Where in a run a piece of code is. Cloning is cheap.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// The items and turns round it, outermost first.
    frames: Arc<[Frame]>,
    scope: Vec<String>,
    undoes: Option<Origin>,
    strand: Option<String>,
    /// The limits that those turns set on the age of steps.
    max_ages: Vec<MaxAge>,
}

impl Place {
    /// The place of the effect that undoes `effect`.
    pub fn undoing(effect: &EffectView) -> Self {
        Self { undoes: Some(effect.completed.clone()), ..Self::default() }
    }

    /// The named scope inside this place.
    pub fn scope(&self, name: &str) -> Self {
        Self { scope: [self.scope.as_slice(), &[name.to_owned()]].concat(), ..self.clone() }
    }

    /// The named [strand](onceward_core::run::Site::strand) of this place.
    pub fn strand(&self, name: &str) -> Self {
        Self { strand: Some(name.to_owned()), ..self.clone() }
    }

    fn enter(&self, frame: Frame) -> Self {
        Self {
            frames: self.frames.iter().copied().chain([frame]).collect(),
            max_ages: self.max_ages.clone(),
            strand: self.strand.clone(),
            ..Self::default()
        }
    }

    /// Whether it is inside `frame`. All places are inside the run itself, which is `None`.
    fn is_in(&self, frame: Option<Frame>) -> bool {
        frame.is_none_or(|frame| self.frames.contains(&frame))
    }
}

/// What comes of asking to drive a run.
pub enum Opened {
    /// The agent is to be called.
    Driving(Driver),
    /// The run is over.
    Ended(Outcome),
}

/// A lease on a run. Dropping it gives the lease back, in the background.
pub struct Driver {
    shared: Arc<Shared>,
    agent: Calling,
    undos: Vec<EffectView>,
}

struct Shared {
    client: Client,
    run: RunId,
    epoch: Epoch,
    state: Mutex<State>,
    /// Held for each write, so that the run's entries are acknowledged in their order.
    wire: tokio::sync::Mutex<()>,
    workspace: tokio::sync::Mutex<Workspace>,
    tasks: Handle,
}

impl Driver {
    /// Starts or resumes a run, waiting for as long as a live process has it or it is asleep.
    ///
    /// A failed run is retried if `retry` is set, unless it failed while we waited: that failure is our outcome too.
    pub async fn open(client: &Client, start: &Start, mut retry: bool) -> Result<Opened> {
        let Start { run, agent, qualified, input, queue, budget } = start.clone();
        if let Some(request) = &client.options().replay {
            let rehearsal = async { Self::rehearse(client, &client.run_id(&request.run)?, &agent).await }.await;
            return Ok(Opened::Driving(rehearsal.unwrap_or_else(|error| rehearsal::conclude(request, &Err(error)))));
        }
        let (mut round, ttl, format) = (0, client.options().lease.into(), Some(FORMAT));
        let first = Acquire { run, agent, qualified, input, queue, budget, ttl, retry, format };
        loop {
            let request = Acquire { retry, ..first.clone() };
            (retry, round) = (false, round + 1);
            // In a task of its own, a lease that is granted after the caller has gone is dropped, and so given back.
            let asked = tokio::spawn(Self::acquire(client.clone(), request, round));
            match asked.await.map_err(|_| Error::Stopped)?? {
                ControlFlow::Break(opened) => return Ok(opened),
                ControlFlow::Continue(pause) => tokio::time::sleep(pause).await,
            }
        }
    }

    /// Asks for the lease once. If it is too soon, says how long to pause.
    async fn acquire(client: Client, request: Acquire, round: u32) -> Result<ControlFlow<Opened, Duration>> {
        let Acquire { run, agent: name, qualified, input, .. } = request.clone();
        let agent = Calling { name, qualified, input };
        Ok(match client.persist(request).await? {
            Acquired::Busy => ControlFlow::Continue(poll_pause(round)),
            Acquired::Asleep(due) => {
                client.options().clock.skip_to(due);
                ControlFlow::Continue(Duration::from(client.now().until(due)).min(LOOK_WHILE_ASLEEP))
            }
            Acquired::Waiting(waits) => return Err(client.waiting(&run, waits)),
            Acquired::Ended(outcome) => ControlFlow::Break(Opened::Ended(outcome)),
            Acquired::Lease(lease) => ControlFlow::Break(Opened::Driving(Self::leased(client, run, *lease, agent))),
        })
    }

    /// `asked` is what to call, unless the lease says otherwise.
    fn leased(client: Client, run: RunId, lease: Lease, asked: Calling) -> Self {
        let inherited = reconcile::Inherited::from(&lease);
        let mut state = State::new(Replay::new(lease.calls, lease.keep_before), lease.len);
        state.inherited = inherited;
        (state.is_metered, state.stream) = (lease.metered, stream::Stream::from(lease.stream));
        Self::new(client, run, lease.epoch, (state, lease.workspace.into()), lease.agent.unwrap_or(asked), lease.undos)
    }

    fn new(
        client: Client,
        run: RunId,
        epoch: Epoch,
        (state, workspace): (State, Workspace),
        agent: Calling,
        undos: Vec<EffectView>,
    ) -> Self {
        let (state, workspace, tasks) = (Mutex::new(state), workspace.into(), Handle::current());
        let shared = Arc::new(Shared { client, run, epoch, state, wire: Default::default(), workspace, tasks });
        tokio::spawn(supervisor::supervise(Arc::clone(&shared)));
        Self { shared, agent, undos }
    }

    /// The run's id.
    pub fn run(&self) -> &RunId {
        &self.shared.run
    }

    /// The number of its lease.
    pub fn epoch(&self) -> Epoch {
        self.shared.epoch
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
        self.shared.client.now()
    }

    /// The limits on what the run may record.
    pub fn limits(&self) -> &Limits {
        &self.shared.client.options().limits
    }

    /// Notes a call that the agent makes at `place`.
    pub fn call(&self, place: &Place, spec: CallSpec) -> Result<Call> {
        Call::open(&self.shared, place, spec)
    }

    /// Readies the run to end: it takes no new calls, and its effects get their outcomes. [`finish`](Self::finish) does
    /// this too, so it is only for an SDK in which those outcomes can change how the agent ends.
    pub async fn drain(&self) -> Result<()> {
        self.shared.drain(&Place::default(), "the agent returned".to_owned()).await
    }

    /// Records how the agent ended, once its effects have. An error means that the run did not end so after all.
    pub async fn finish(&self, outcome: Outcome) -> Result<()> {
        let outcome =
            if let Outcome::Error(error) = outcome { Outcome::Error(error.without_passwords()) } else { outcome };
        let how = match &outcome {
            Outcome::Result(_) => "the agent returned".to_owned(),
            Outcome::Error(error) => format!("the agent raised {error}"),
        };
        if self.shared.drain(&Place::default(), how).await.is_ok()
            && self.shared.end(Ending::Finish(outcome), None).await
        {
            return Ok(());
        }
        Err(self.release().await)
    }

    /// Passes the run to another agent, once its effects have ended. Returns when the driver has halted.
    pub async fn hand_off(&self, task: Task) -> Result<()> {
        // What the core would refuse must not halt the driver: it is the agent's error.
        self.limits().check_name("agent's name", &task.agent).and(Run::hand_off(&task))?;
        self.shared.drain(&Place::default(), format!("the agent handed the run to {}", task.agent)).await?;
        self.shared.end(Ending::HandOff(task), None).await;
        Err(Error::Stopped)
    }

    /// Parks the run at once, for the questions that have been [posted](Call::post), or because it `is_idle`. Returns
    /// `false`, and keeps the lease, if there has been news: one of them may now have its answer.
    pub async fn rest(&self, is_idle: bool) -> Result<bool> {
        let affecting = |state: &State| state.slots.values().any(|slot| slot.activity == Activity::Affecting);
        let seen = self.shared.until(|state| (state.halted.is_some() || !affecting(state)).then_some(state.seen)).await;
        let waits = is_idle.then(|| Run::idle(self.agent(), seen)).into_iter().collect();
        self.shared.end(Ending::Park { waits, seen }, None).await;
        let state = self.shared.state.lock();
        match &state.halted {
            None => Ok(false),
            Some(Error::Waiting { .. }) => Ok(true),
            // With its last question answered, it has parked for nothing.
            Some(Error::LeaseLost(_)) if state.released && !is_idle => Ok(true),
            Some(_) => Err(Error::Stopped),
        }
    }

    /// Halts the driver. From now on no call begins, and no cancellation is recorded.
    pub fn stop(&self) {
        self.shared.state.lock().halt(Error::Stopped);
    }

    /// Waits until the driver halts.
    pub async fn halted(&self) {
        self.shared.until(|state| state.halted.as_ref().map(drop)).await;
    }

    /// Halts and gives the lease back, when the code that would record its effects' outcomes is gone.
    pub(crate) async fn abandon(&self) {
        self.stop();
        self.shared.leave().await;
    }

    /// Halts, lets the effects that are executing record their outcomes, and gives the lease back. Returns why the
    /// driver halted. After [`Error::LeaseLost`], the caller should open the run again.
    pub async fn release(&self) -> Error {
        self.stop();
        // A report with no receipt yet may be an intent.
        let affecting = |state: &State| {
            state.unanswered > 0
                || state.slots.values().any(|slot| slot.activity == Activity::Affecting && !slot.unheard)
        };
        self.shared.until(|state| (state.released || !affecting(state)).then_some(())).await;
        self.shared.leave().await;
        self.shared.state.lock().halted.clone().unwrap_or(Error::Stopped)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
        if !self.shared.state.lock().released {
            let shared = Arc::clone(&self.shared);
            self.shared.tasks.spawn(async move { shared.leave().await });
        }
    }
}

impl Shared {
    /// Waits until `ready` has an answer, asking again whenever the run's bell rings.
    async fn until<T>(&self, ready: impl FnMut(&mut State) -> Option<T>) -> T {
        let bell = Arc::clone(&self.state.lock().bell);
        self.until_rung(&bell, ready).await
    }

    async fn until_rung<T>(&self, bell: &Notify, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let rung = bell.notified();
            if let Some(answer) = ready(&mut self.state.lock()) {
                return answer;
            }
            rung.await;
        }
    }

    /// Readies the innermost frame of `place`, or else the run, to end: it takes no new calls, its effects get their
    /// outcomes, and its recorded effects are all claimed. If they never are, the supervisor halts the driver.
    async fn drain(&self, place: &Place, how: String) -> Result<()> {
        let frame = place.frames.last().copied();
        self.state.lock().begin_ending(frame, how);
        self.until(|state| match state.halted {
            Some(_) => Some(Err(Error::Stopped)),
            None => state.is_drained(frame).then_some(Ok(())),
        })
        .await?;
        self.snapshot().await.map_err(|error| self.give_up(error))
    }
}
