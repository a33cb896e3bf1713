//! The state machine behind a lock, with the tasks that do its I/O and keep its time.
//!
//! Those tasks run on threads of our own, so an agent that blocks its interpreter keeps its lease.

use std::collections::HashMap;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use onceward_core::run::{self, Executing, Script};
use onceward_core::{Epoch, Error, Outcome, Result, RunId, Seq};
use onceward_driver::{Action, Driver as Machine, Input, Now, Reply, Settings, Ticket, WorkerStage, Write, Written};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::unwatched;
use super::workspace::Workspace;
use crate::Client;
use crate::operation::{Entries, Lease, Renew, Request};
use crate::options::ReplayRequest;

/// How often to look for answers, signals and pauses: while a call is blocked, and otherwise.
const LOOK_WHILE_BLOCKED: Duration = Duration::from_millis(100);
const LOOK_WHILE_WORKING: Duration = Duration::from_secs(1);
/// How long a call executes before it is named beside the lease, unless the lease is renewed more often than that.
const WORTH_NAMING: Duration = Duration::from_secs(10);
/// The least time that a write is given once the caller has been interrupted.
const TIME_TO_LEAVE: Duration = Duration::from_secs(2);

pub(super) struct Link {
    pub(super) client: Client,
    pub(super) run: RunId,
    pub(super) epoch: Epoch,
    pub(super) workspace: tokio::sync::Mutex<Workspace>,
    /// Set if a worker took the run.
    pub(super) worker: OnceLock<watch::Receiver<WorkerStage>>,
    /// Set once the run has finished under this lease.
    pub(super) outcome: OnceLock<Outcome>,
    state: Mutex<State>,
    created: Instant,
    tickets: AtomicU64,
    /// Tells the task that keeps time that it has to wake sooner.
    sooner: Notify,
    /// Whether it has stopped waiting for the store.
    gave_up: AtomicBool,
    tasks: Handle,
}

struct State {
    /// A write that a caller has undertaken and not begun. The caller may never come to it, as after Ctrl-C, so the
    /// next input drops it, which sends it to the background.
    unbegun: Option<Unstoppable>,
    machine: Machine,
    replies: HashMap<Ticket, oneshot::Sender<Result<Reply>>>,
    /// Whether somebody has undertaken to make the machine's next write.
    has_writer: bool,
    /// The uptimes at which news was last looked for, and at which the task that keeps time will wake.
    looked_at: Duration,
    wakes_at: Duration,
    /// The uptime at which the latest renewal that succeeded was sent.
    renewed_at: Duration,
}

/// Who makes the write that a request leads to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    Background,
    /// That saves a task and a thread switch, and suits only a caller that does nothing else meanwhile.
    Caller,
}

/// The reply to a request, if there is one at once, and otherwise a future for it.
pub enum Answer<F> {
    /// Most requests of a replay are answered so.
    Now(Result<Reply>),
    /// The reply has to be waited for.
    Later(F),
}

impl State {
    fn next_look(&self) -> Duration {
        self.looked_at + if self.machine.is_blocked() { LOOK_WHILE_BLOCKED } else { LOOK_WHILE_WORKING }
    }

    fn next_wake(&self) -> Duration {
        self.next_look().min(self.machine.poll_timeout().unwrap_or(Duration::MAX))
    }
}

impl Link {
    pub(super) fn leased(client: Client, run: RunId, agent: &str, lease: Lease) -> Arc<Self> {
        let (epoch, workspace) = (lease.epoch, lease.workspace.into());
        let now = Now { time: client.now(), uptime: Duration::ZERO };
        let machine = Machine::new(run.clone(), agent, lease, settings(&client), now);
        Self::new(client, run, epoch, workspace, machine)
    }

    pub(super) fn checking(client: Client, run: RunId, script: Script) -> Arc<Self> {
        let now = Now { time: client.now(), uptime: Duration::ZERO };
        let machine = Machine::checking(run.clone(), script, settings(&client), now);
        Self::new(client, run, Epoch(0), Workspace::default(), machine)
    }

    fn new(client: Client, run: RunId, epoch: Epoch, workspace: Workspace, machine: Machine) -> Arc<Self> {
        let (replies, has_writer, looked_at, wakes_at, renewed_at) = Default::default();
        let (worker, outcome, tickets, sooner, gave_up) = Default::default();
        let state = Mutex::new(State { machine, replies, unbegun: None, has_writer, looked_at, wakes_at, renewed_at });
        let (workspace, created, tasks) = (workspace.into(), Instant::now(), Handle::current());
        let link =
            Self { client, run, epoch, workspace, worker, outcome, state, created, tickets, sooner, gave_up, tasks };
        let link = Arc::new(link);
        link.client.neighbourhood.join(&link);
        link.tasks.spawn(Arc::clone(&link).keep_time());
        link
    }

    pub(super) fn ticket(&self) -> Ticket {
        Ticket(self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    /// Gives the machine an input that has no reply.
    pub(super) fn tell(self: &Arc<Self>, input: Input) {
        self.with(|machine, now| machine.handle(input, now));
    }

    /// Makes a request, and waits for its reply. A caller that stops waiting does not stop the request.
    pub(super) async fn ask(self: &Arc<Self>, input: impl FnOnce(Ticket) -> Input, writer: Writer) -> Result<Reply> {
        let ticket = self.ticket();
        match self.request(ticket, input(ticket), writer) {
            Answer::Now(reply) => reply,
            Answer::Later(reply) => reply.await,
        }
    }

    /// Makes a request now.
    pub(super) fn request(
        self: &Arc<Self>,
        ticket: Ticket,
        input: Input,
        writer: Writer,
    ) -> Answer<impl Future<Output = Result<Reply>> + Send + use<>> {
        let (answer, must_write) = self.update(writer, |state, now| {
            state.machine.handle(input, now);
            while let Some(action) = state.machine.poll_action() {
                match action {
                    Action::Reply(answered, reply) if answered == ticket => return Answer::Now(reply),
                    action => self.carry_out(state, action),
                }
            }
            let (sender, reply) = oneshot::channel();
            state.replies.insert(ticket, sender);
            Answer::Later(reply)
        });
        let work = must_write.then(|| Box::pin(Arc::clone(self).write_next(Writer::Caller)) as Work);
        let write = work.map(|work| Unstoppable { work: Some(work), tasks: self.tasks.clone() });
        match answer {
            Answer::Now(reply) => Answer::Now(reply.map_err(|error| self.explained(error))),
            Answer::Later(reply) => {
                let link = write.map(|write| {
                    self.state.lock().unbegun = Some(write);
                    Arc::clone(self)
                });
                Answer::Later(unwatched(async move {
                    if let Some(write) = link.and_then(|link| link.state.lock().unbegun.take()) {
                        write.await;
                    }
                    reply.await.unwrap_or(Err(Error::Stopped))
                }))
            }
        }
    }

    /// Lets `act` use the machine, and then does what that has led to.
    pub(super) fn with<T>(self: &Arc<Self>, act: impl FnOnce(&mut Machine, Now) -> T) -> T {
        self.update(Writer::Background, |state, now| act(&mut state.machine, now)).0
    }

    /// Also returns whether the caller has undertaken to make a write, which it only does if it is the `writer`.
    fn update<T>(self: &Arc<Self>, writer: Writer, act: impl FnOnce(&mut State, Now) -> T) -> (T, bool) {
        let state = &mut *self.state.lock();
        drop(state.unbegun.take());
        let now = Now { time: self.client.now(), uptime: self.uptime() };
        if let Some(stage) = self.worker.get().map(|stage| *stage.borrow()) {
            state.machine.handle(Input::Worker(stage), now);
        }
        let result = act(state, now);
        while let Some(action) = state.machine.poll_action() {
            self.carry_out(state, action);
        }
        let next_wake = if state.machine.is_released() { Duration::ZERO } else { state.next_wake() };
        if next_wake < state.wakes_at {
            state.wakes_at = next_wake;
            self.sooner.notify_one();
        }
        let must_write = !state.has_writer && state.machine.wants_to_write();
        state.has_writer |= must_write;
        if must_write && writer == Writer::Background {
            self.tasks.spawn(Arc::clone(self).write_in_background());
        }
        (result, must_write && writer == Writer::Caller)
    }

    fn carry_out(self: &Arc<Self>, state: &mut State, action: Action) {
        match action {
            Action::Reply(ticket, reply) => {
                if let Some(sender) = state.replies.remove(&ticket) {
                    sender.send(reply.map_err(|error| self.explained(error))).ok();
                }
            }
            Action::ReadCall { job, entry } => {
                self.spawn(async move |link| Input::CallRead {
                    job,
                    entry,
                    call: Box::new(link.read_call(entry).await),
                });
            }
            Action::Snapshot(job) => {
                self.spawn(async move |link| Input::FilesDone { job, result: link.snapshot().await.map(|()| None) });
            }
            Action::CheckFiles { job, name, skipped } => {
                self.spawn(async move |link| Input::FilesDone {
                    job,
                    result: link.lacking_files(&name, skipped).await,
                });
            }
            Action::Bill(bills) => {
                let client = self.client.clone();
                self.tasks.spawn(async move { client.persist(bills).await });
            }
            Action::SkipTo(time) => self.client.options().clock.skip_to(time),
            Action::Verdict(verdict) => {
                if let Some(request) = &self.client.options().replay {
                    conclude(request, &verdict);
                }
            }
        }
    }

    /// Gives the error of a run that waits its message, which names commands and so depends on the store.
    pub(super) fn explained(&self, error: Error) -> Error {
        if let Error::Waiting { waits, .. } = error { self.client.waiting(&self.run, waits) } else { error }
    }

    /// Does some I/O in the background, and gives the machine its result.
    fn spawn<F: Future<Output = Input> + Send + 'static>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) {
        let (link, work) = (Arc::clone(self), work(Arc::clone(self)));
        self.tasks.spawn(async move { link.tell(work.await) });
    }

    async fn read_call(&self, entry: Seq) -> Result<run::Call> {
        let entries = self.client.persist(Entries { run: self.run.clone(), from: entry, limit: 1 }).await?;
        let no_call = || Error::tampered(&self.run.journal(), entry, "it is taken to open a call, and does not");
        entries.first().and_then(|entry| entry.event.call()).cloned().ok_or_else(no_call)
    }

    fn write_in_background(self: Arc<Self>) -> Work {
        Box::pin(self.write_next(Writer::Background))
    }

    /// Makes the machine's next write. In the background it goes on for as long as there are more.
    async fn write_next(self: Arc<Self>, writer: Writer) {
        let mut next = self.update(Writer::Background, |state, _| take_write(state)).0;
        while let Some(write) = next {
            let result = match write {
                Write::Report(request) => self.write(request).await.map(Written::Reported),
                Write::End(request) => self.write(request).await.map(Written::Ended),
                Write::Expire(request) => Ok(self.write(request).await.map_or(Written::Expired, |()| Written::Expired)),
            };
            (next, _) = self.update(Writer::Background, |state, now| {
                state.machine.handle(Input::Written(result), now);
                state.has_writer = writer == Writer::Background;
                state.has_writer.then(|| take_write(state)).flatten()
            });
        }
    }

    /// A caller that has been interrupted is not kept waiting for a store that is away. Its lease is left to run out.
    pub(super) async fn write<R: Request + Clone>(&self, request: R) -> Result<R::Reply> {
        let mut written = pin!(self.client.persist(request));
        let mut was_in_a_hurry = false;
        while !self.gave_up.load(Ordering::Relaxed) {
            if let Ok(reply) = timeout(TIME_TO_LEAVE, &mut written).await {
                return reply;
            }
            let is_in_a_hurry = self.state.lock().machine.is_in_a_hurry();
            self.gave_up.fetch_or(was_in_a_hurry && is_in_a_hurry, Ordering::Relaxed);
            was_in_a_hurry = is_in_a_hurry;
        }
        Err(Error::Stopped)
    }

    /// Until the lease has ended, renews it, and tells the machine when its timeouts come and when to look for news.
    async fn keep_time(self: Arc<Self>) {
        let renew_every = self.client.options().lease / 3;
        let (mut renew_at, mut renewal) = (renew_every, None::<JoinHandle<()>>);
        let mut named = Vec::new();
        loop {
            let (wakes_at, _) = self.update(Writer::Background, |state, now| {
                if state.machine.poll_timeout().is_some_and(|at| at <= now.uptime) {
                    state.machine.handle(Input::Timeout, now);
                }
                let is_looking = state.next_look() <= now.uptime;
                if is_looking {
                    state.looked_at = now.uptime;
                    state.machine.handle(Input::LookForNews, now);
                }
                let slow_calls = || -> Vec<_> {
                    let calls = state.machine.executing_calls(now).take(Executing::MOST);
                    calls.take_while(|(age, _)| *age >= WORTH_NAMING.min(renew_every)).map(|(_, call)| call).collect()
                };
                // It renews early when the slow calls change, so that one which has ended is not shown for long.
                if renew_at <= now.uptime || (is_looking && slow_calls() != named) {
                    renew_at = now.uptime + renew_every;
                    let is_free = renewal.as_ref().is_none_or(JoinHandle::is_finished);
                    if is_free && !state.machine.is_checking() && !state.machine.is_released() {
                        named = slow_calls();
                        renewal = Some(self.tasks.spawn(Arc::clone(&self).renew(named.clone())));
                    }
                }
                state.wakes_at = state.next_wake().min(renew_at);
                (!state.machine.is_released()).then_some(state.wakes_at)
            });
            let Some(wakes_at) = wakes_at else {
                self.client.neighbourhood.leave(&self);
                return renewal.iter().for_each(JoinHandle::abort);
            };
            tokio::time::timeout_at(self.created + wakes_at, self.sooner.notified()).await.ok();
        }
    }

    /// Halts unless the lease is still ours.
    pub(super) async fn confirm_lease(self: &Arc<Self>) -> Result<()> {
        let ttl = self.client.options().lease.into();
        let request = Renew { run: self.run.clone(), epoch: self.epoch, ttl, executing: None };
        self.write(request).await.map_err(|error| self.give_up(error))
    }

    async fn renew(self: Arc<Self>, executing: Vec<Executing>) {
        let (ttl, sent_at) = (self.client.options().lease.into(), self.uptime());
        let request = Renew { run: self.run.clone(), epoch: self.epoch, ttl, executing: Some(executing) };
        match self.client.execute(request).await {
            Ok(()) => self.state.lock().renewed_at = sent_at,
            Err(lost @ Error::LeaseLost(_)) => self.tell(Input::Halt(lost)),
            // The lease may still be ours. If it is not, the next write is refused.
            Err(_) => {}
        }
    }

    pub(super) fn uptime(&self) -> Duration {
        self.created.elapsed()
    }

    /// Whether the lease was renewed so lately that nobody else can have taken the run, with a margin for clocks.
    pub(super) fn is_lease_certain(&self) -> bool {
        self.uptime() < self.state.lock().renewed_at + self.client.options().lease * 3 / 4
    }
}

fn take_write(state: &mut State) -> Option<Write> {
    let write = state.machine.poll_write();
    state.has_writer = write.is_some();
    write
}

fn settings(client: &Client) -> Settings {
    let options = client.options();
    let is_time_virtual = options.clock.is_virtual();
    Settings { lease: options.lease, grace: options.grace, limits: options.limits, is_time_virtual }
}

/// Leaves the verdict of `onceward replay`, and ends the process, so that the program does nothing on the strength of a
/// replayed result.
pub(super) fn conclude(request: &ReplayRequest, verdict: &Result<()>) -> ! {
    let written = std::fs::write(&request.verdict_file, serde_json::json!(verdict).to_string());
    std::process::exit(i32::from(verdict.is_err() || written.is_err()))
}

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Work that moves to the background if its caller drops it.
struct Unstoppable {
    work: Option<Work>,
    tasks: Handle,
}

impl Future for Unstoppable {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.work = self.work.take().and_then(|mut work| work.as_mut().poll(context).is_pending().then_some(work));
        if self.work.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Unstoppable {
    fn drop(&mut self) {
        self.work.take().map(|work| self.tasks.spawn(work));
    }
}
