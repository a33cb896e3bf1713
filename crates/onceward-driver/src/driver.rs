//! The driver's state, and the way in and out of it.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use onceward_core::run::{Replay, Script};
use onceward_core::{Epoch, Error, Limits, Result, RunId, Seq, Timestamp};
use onceward_protocol::Lease;

use crate::budget::Budgets;
use crate::call::{Calls, Conversation, Frames, Inherited, Matcher, Order, PlainTimers};
use crate::run::{Exits, Lifecycle, Neighbours, Outbox, ReplayCheck, Stall, Stream};
use crate::tasks::{Flow, Task, Tasks};
use crate::{Action, Input, Job, Now, Reply, Ticket};

/// How a process drives its runs.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long a lease lasts without being renewed.
    pub lease: Duration,
    /// How long a replay may stand still before the driver asks why.
    pub grace: Duration,
    /// The limits on what a run may record.
    pub limits: Limits,
    /// Whether the clock is a test's, which skips ahead when a call has only to sleep.
    pub is_time_virtual: bool,
}

/// One process's lease on one run. See the [crate's documentation](crate).
#[derive(Clone)]
pub struct Driver {
    pub(crate) run: RunId,
    pub(crate) epoch: Epoch,
    /// The name of the agent that is being called.
    pub(crate) agent: String,
    pub(crate) settings: Settings,
    pub(crate) now: Now,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) tasks: Tasks,
    pub(crate) actions: VecDeque<Action>,

    /// The length of the journal when the lease was taken, and when it was last heard of.
    pub(crate) leased_at: Seq,
    pub(crate) seen: Seq,
    pub(crate) is_paused: bool,
    pub(crate) has_workspace: bool,
    /// The tasks for which the workspace has been recorded.
    pub(crate) snapshotted: BTreeSet<Task>,

    pub(crate) calls: Calls,
    pub(crate) replay: Replay,
    pub(crate) matcher: Matcher,
    pub(crate) order: Order,
    pub(crate) frames: Frames,
    pub(crate) inherited: Inherited,
    pub(crate) conversation: Conversation,
    pub(crate) timers: PlainTimers,
    pub(crate) budgets: Budgets,

    pub(crate) outbox: Outbox,
    pub(crate) stream: Stream,
    pub(crate) stall: Stall,
    pub(crate) exits: Exits,
    pub(crate) neighbours: Neighbours,
    /// Set if this is a replay check, and not a lease.
    pub(crate) check: Option<Box<ReplayCheck>>,
}

impl Driver {
    /// Starts to drive `run`, whose agent is called `agent`, under `lease`.
    pub fn new(run: RunId, agent: &str, lease: Lease, settings: Settings, now: Now) -> Self {
        Self {
            epoch: lease.epoch,
            leased_at: lease.len,
            seen: lease.len,
            inherited: Inherited::from(&lease),
            conversation: Conversation { interruption: lease.interruption, ..Conversation::default() },
            budgets: Budgets::new(lease.metered),
            stall: Stall::new(lease.stalls, now),
            stream: Stream::new(lease.stream),
            ..Self::over(run, agent, Replay::new(lease.calls, lease.keep_before), settings, now)
        }
    }

    /// Starts a replay check, which plays an agent through `script` and writes nothing.
    pub fn checking(run: RunId, script: Script, settings: Settings, now: Now) -> Self {
        let driver = Self::over(run, &script.run.agent, script.replay(), settings, now);
        Self { leased_at: Seq(u64::MAX), check: Some(Box::new(ReplayCheck::new(script))), ..driver }
    }

    fn over(run: RunId, agent: &str, replay: Replay, settings: Settings, now: Now) -> Self {
        Self {
            run,
            epoch: Epoch(0),
            agent: agent.to_owned(),
            settings,
            now,
            lifecycle: Lifecycle::Running,
            tasks: Tasks::default(),
            actions: VecDeque::new(),
            leased_at: Seq(0),
            seen: Seq(0),
            is_paused: false,
            has_workspace: false,
            snapshotted: BTreeSet::new(),
            calls: Calls::default(),
            replay,
            matcher: Matcher::default(),
            order: Order::default(),
            frames: Frames::default(),
            inherited: Inherited::default(),
            conversation: Conversation::default(),
            timers: PlainTimers::default(),
            budgets: Budgets::new(false),
            outbox: Outbox::default(),
            stream: Stream::default(),
            stall: Stall::new(0, now),
            exits: Exits::default(),
            neighbours: Neighbours::default(),
            check: None,
        }
    }

    /// Takes in something that has happened, and does all that follows from it.
    pub fn handle(&mut self, input: Input, now: Now) {
        self.now = now;
        match input {
            Input::Call { ticket, call, request } => self.take_request(ticket, call, request),
            Input::Run { ticket, request } => self.take_run_request(ticket, request),
            Input::ItemEnded { call, index, result } => self.item_ended(call, index, result),
            Input::Cancel(call) => self.cancel(call),
            Input::Close(call) => self.close(call),
            Input::Idle { progress, is_idle } => self.stall.hear(progress, is_idle),
            Input::Sequential(is_sequential) => self.stall.is_sequential = is_sequential,
            Input::Enter { ticket, attempt, within, name, options, args } => {
                let entered = self.enter(ticket, attempt, within, &name, &options, &args);
                entered.unwrap_or_else(|error| self.reply(ticket, Err(error)));
            }
            Input::Leave(ticket) => self.leave(ticket),
            Input::Spend { attempt, within, usage } => self.spend(attempt, within, usage),
            Input::ModelAnswered { attempt, within, exchange, usage } => {
                self.model_answered(attempt, within, *exchange, usage);
            }
            Input::Forget { attempt, within } => self.forget(attempt, within),
            Input::Timeout => {
                self.tasks.wake_those_due(now.uptime);
                self.run_tasks();
                self.review();
            }
            Input::LookForNews => self.outbox.wants_news = true,
            Input::Written(result) => self.written(result),
            Input::CallRead { job, entry, call } => {
                self.call_read(entry, *call);
                self.tasks.end_io(job.0);
            }
            Input::FilesDone { job, result } => self.files_done(job, result),
            Input::WorkspaceOpened => self.has_workspace = true,
            Input::Halt(reason) => self.halt(reason),
            Input::Blame(why) => self.exits.blame(&why),
            Input::Worker(stage) => self.worker_reached(stage),
            Input::HoldEffects(is_held) => self.hold_effects(is_held),
            Input::StopAfter(message) => self.conversation.last_wanted = Some(message),
            Input::BlocksEventLoop => self.note_blocked_event_loop(),
        }
        self.run_tasks();
    }

    /// The next thing to do, apart from writes.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The uptime at which the driver next wants [`Input::Timeout`].
    pub fn poll_timeout(&self) -> Option<Duration> {
        [self.tasks.next_alarm(), self.next_review()].into_iter().flatten().min()
    }

    /// Calls the tasks that have been woken, until all of them wait.
    pub(crate) fn run_tasks(&mut self) {
        // A park is decided on because nothing moves. So nothing may, until it is known whether the lease has ended.
        if self.outbox.is_ending() && !self.is_halted() {
            return;
        }
        loop {
            self.wake_exits();
            let mut has_run_any_but_exits = false;
            while let Some(task) = self.tasks.next() {
                has_run_any_but_exits |= !matches!(task, Task::Exit(_));
                match task {
                    Task::Call(id) => self.run_call(id),
                    Task::Item(item) => self.run_item(item),
                    Task::Inner(ticket) => self.run_inner(ticket),
                    Task::Exit(number) => self.run_exit(number),
                    Task::Stream => self.stream.is_due = self.stream.has_chunks(),
                }
            }
            if !(self.check_next_write() || (has_run_any_but_exits && self.exits.has_any())) {
                break;
            }
        }
    }

    /// Answers a request. A bug halts the driver, so that it reaches the run's caller and the agent cannot catch it.
    pub(crate) fn reply(&mut self, ticket: Ticket, mut reply: Result<Reply>) {
        if let Err(error @ Error::Internal(_)) = &mut reply {
            self.halt(std::mem::replace(error, Error::Stopped));
        }
        self.actions.push_back(Action::Reply(ticket, reply));
    }

    /// Moves a test's clock on to `due`.
    pub(crate) fn skip_to(&mut self, due: Timestamp) {
        if self.settings.is_time_virtual && self.now.time < due {
            self.now.time = due;
            self.actions.push_back(Action::SkipTo(due));
        }
    }

    /// Waits until the workspace has been recorded for `task`. That stands until it is taken out of `snapshotted`.
    pub(crate) fn snapshot(&mut self, task: Task) -> Flow {
        if !self.has_workspace || self.is_released() || self.snapshotted.contains(&task) {
            return Ok(());
        }
        // A fork from a checkpoint must not get the files of the turn after it.
        if self.outbox.has_checkpoint() {
            return self.look_for_news(task);
        }
        self.snapshotted.insert(task);
        self.actions.push_back(Action::Snapshot(Job(task)));
        Err(self.tasks.begin_io(task))
    }

    fn files_done(&mut self, Job(task): Job, result: Result<Option<onceward_core::Wait>>) {
        match (result, task) {
            // The agent must not go on with files that are not on record.
            (Err(error), _) => self.halt(error),
            (Ok(Some(wait)), Task::Call(id)) => self.calls.stick(id, wait.into()),
            (Ok(_), _) => {}
        }
        self.tasks.end_io(task);
    }
}
