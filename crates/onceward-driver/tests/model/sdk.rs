//! A small SDK. It opens the agent's calls, does what the driver replies, and decides nothing.
//!
//! Its event loop is a queue of jobs, which is run until it is empty after each move.

use std::collections::{BTreeMap, VecDeque};

use onceward_core::run::{Attempt, CallKind, Finding, Frame, Pairing, StepPolicy};
use onceward_core::{Error, Failure, Millis, Outcome, Result, Timestamp, Value};
use onceward_driver::{
    Action, CallId, CallSpec, Input, LoopStart, Now, Place, Policy, Reconciling, Reply, Request, RunRequest, Ticket,
    Turn, WaitPolicy,
};
use serde_json::json;

use crate::agent::{Path, Task};
use crate::ledger::{Derived, text, value};
use crate::scenario::{Flaw, Line, Scenario, TIMEOUT};
use crate::system::System;
use crate::target::{self, Response};
use crate::worker::{Stage, Worker};

/// The tickets of requests about the run. That of a request about a call is the call's path.
const ENDING: Ticket = Ticket(1);
const WATCHING: Ticket = Ticket(2);

/// An open call.
#[derive(Clone, Hash)]
pub(crate) struct Call {
    id: CallId,
    pub(crate) line: Derived<Line>,
    pub(crate) name: Derived<String>,
    pub(crate) args: String,
    pub(crate) frame: Option<Frame>,
    turn: u64,
    pub(crate) doing: Doing,
    /// Whether it is an effect that the agent has given up, and that is seen through all the same.
    is_abandoned: bool,
    /// What its items have raised.
    errors: BTreeMap<u64, Failure>,
}

#[derive(Clone, Hash, PartialEq)]
pub(crate) enum Doing {
    /// It waits for the driver, or for its turn to return.
    Nothing,
    Stepping,
    /// These three have the effect's key. Its timeout runs from when its function was called, and ends at this time.
    Sending(String, Timestamp),
    Calling(String),
    LookingUp(String),
    /// It is to read the balance, which it believes to be this.
    Reconciling(Value),
}

impl Doing {
    pub(crate) fn can_go_on(&self) -> bool {
        !matches!(self, Self::Nothing | Self::Calling(_))
    }
}

pub(crate) enum Job {
    Obey(Ticket, Result<Reply>),
    AskAgain(Path),
    /// Close this call, and give its task this.
    Hand(Path, Result<String, Failure>),
    Resume(Path, Result<String, Failure>),
    Play(Path),
}

pub(crate) struct Sdk<'a> {
    pub(crate) worker: &'a mut Worker,
    pub(crate) scenario: &'a Scenario,
    pub(crate) system: &'a mut System,
    jobs: VecDeque<Job>,
}

impl<'a> Sdk<'a> {
    /// The class of the error that unwinds a branch which has lost.
    pub(crate) const STOPPED: &'static str = "Stopped";

    pub(crate) fn new(worker: &'a mut Worker, scenario: &'a Scenario, system: &'a mut System) -> Self {
        Self { worker, scenario, system, jobs: VecDeque::new() }
    }

    pub(crate) fn start(&mut self) {
        self.tell(Input::Run { ticket: WATCHING, request: RunRequest::AwaitStall });
        self.spawn(Path::TOP, Task::top(self.scenario.code[self.worker.code]));
    }

    pub(crate) fn later(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    /// Runs jobs until there are none. Once the driver has halted, it unwinds the agent.
    pub(crate) fn settle(&mut self) {
        loop {
            if self.worker.stage == Stage::Playing && self.worker.driver.halted_for().is_some() {
                self.drop_task(Path::TOP);
                self.end(RunRequest::Release);
            }
            match self.jobs.pop_front() {
                Some(Job::Obey(ticket, reply)) => self.obey(ticket, reply),
                Some(Job::AskAgain(at)) => self.ask(at, Request::Next),
                Some(Job::Hand(at, outcome)) => self.hand(at, outcome),
                Some(Job::Resume(at, outcome)) => self.resume(at, outcome),
                Some(Job::Play(at)) => self.play(at),
                None => return self.system.witness.settled(self.worker),
            }
        }
    }

    fn now(&self) -> Now {
        Now { time: self.system.ledger.now, uptime: self.worker.uptime }
    }

    pub(crate) fn tell(&mut self, input: Input) {
        self.worker.driver.handle(input, self.now());
        self.take_actions();
    }

    fn take_actions(&mut self) {
        while let Some(action) = self.worker.driver.poll_action() {
            match action {
                Action::Reply(ticket, reply) => self.later(Job::Obey(ticket, reply)),
                Action::ReadCall { job, entry } => {
                    let opening = &self.system.ledger.journals[self.worker.run].at(entry).0;
                    let call = Box::new(Ok(opening.event.call().expect("the entry opens a call").clone()));
                    self.tell(Input::CallRead { job, entry, call });
                }
                other => panic!("nothing here calls for {other:?}"),
            }
        }
    }

    fn ask(&mut self, at: Path, request: Request) {
        if let Some(call) = self.worker.calls.get_mut(&at) {
            call.doing = Doing::Nothing;
            let call = call.id;
            self.tell(Input::Call { ticket: Ticket(at.0), call, request });
        }
    }

    pub(crate) fn open(&mut self, at: Path, line: Line) {
        let (task, now) = (&self.worker.tasks[&at.parent()], self.now());
        let mut spec = self.describe(line, &task.last);
        spec.ordered &= !self.scenario.has(Flaw::DeliversInAnyOrder);
        if self.scenario.has(Flaw::MatchesByPosition) {
            spec.pairing = Pairing::Keep;
        }
        let (name, args, frame, turn) = (Derived(spec.name.clone()), text(&spec.args), task.place.0.frame(), task.turn);
        let key = format!("{} {} {turn} {}", self.worker.run, self.worker.epoch, at.0);
        let opened = self.worker.driver.open(&task.place.0, spec, key, now);
        self.take_actions();
        let id = match opened {
            Ok(id) => id,
            Err(error) => return self.unwind(at, &error),
        };
        let (doing, errors) = (Doing::Nothing, BTreeMap::new());
        let call = Call { id, line: Derived(line), name, args, frame, turn, doing, is_abandoned: false, errors };
        self.worker.calls.insert(at, call);
        self.ask(at, if line == Line::Loop { self.start_loop() } else { Request::Next });
    }

    fn describe(&self, line: Line, last: &str) -> CallSpec {
        let (scenario, now) = (self.scenario, self.system.ledger.now);
        let call = |name: &str, policy| CallSpec::new(name, value(last), true, policy);
        let wait = |kind, schema, deadline| Policy::Wait(WaitPolicy { kind, schema, deadline });
        match line {
            Line::Step(name, prompt) => {
                let policy = Policy::Step(StepPolicy { retries: 1, backoff: Millis(0) });
                CallSpec::new(name, value(format!("{prompt}{last}")), true, policy)
            }
            Line::Pay => {
                let once = scenario.once.then(|| "invoice".to_owned());
                call("pay", Policy::Effect { policy: scenario.policy(), once, approval: scenario.approval })
            }
            Line::Ask => call("ask", wait(CallKind::Question, value(json!({"type": "boolean"})), None)),
            Line::Receive => call("go", wait(CallKind::Signal, integer(), None)),
            Line::Sleep(span) => {
                let span = if scenario.has(Flaw::CutsSleepsShort) { Millis(0) } else { span };
                call("sleep", wait(CallKind::Timer, Value::default(), Some(now + span)))
            }
            Line::Timer(span) => CallSpec::plain_timer(span.into()),
            Line::Loop => CallSpec::new("loop", value(0), true, Policy::Loop),
            Line::Map { limit, items } => {
                let limit = limit + usize::from(scenario.has(Flaw::OverfillsMaps));
                call("map", Policy::Map { len: items.len() as u64, limit })
            }
            Line::First(branches) => CallSpec::first(branches.len() as u64, true).expect("it has branches"),
            Line::Dawdle | Line::Raise | Line::Both(..) | Line::Either(..) => panic!("{line:?} is not a call"),
        }
    }

    fn start_loop(&self) -> Request {
        let reconciles = self.scenario.reconciles && !self.scenario.has(Flaw::SkipsReconciling);
        let max_age = self.scenario.max_age.filter(|_| !self.scenario.has(Flaw::IgnoresAge)).map(Into::into);
        let reconciling = Reconciling { reconciles, pauses: false, max_age };
        Request::StartLoop(LoopStart {
            version: 1,
            schema: integer(),
            can_upgrade: false,
            reconciling,
            is_conversation: false,
        })
    }

    fn obey(&mut self, ticket: Ticket, reply: Result<Reply>) {
        self.system.witness.expect("no bug", !matches!(reply, Err(Error::Internal(_))));
        match (ticket, reply) {
            (ENDING, reply) => {
                self.worker.stage = Stage::Ended;
                let is_usual =
                    |it: &Error| matches!(it, Error::LeaseLost(_) | Error::Waiting { .. } | Error::Cancelled(_));
                self.system.witness.expect("no bug", reply.as_ref().err().is_none_or(is_usual));
            }
            (WATCHING, Ok(Reply::Stalled(progress))) => {
                let is_busy = !self.jobs.is_empty() || self.worker.tasks.values().any(|task| task.is_dawdling);
                self.tell(Input::Idle { progress, is_idle: !is_busy || self.scenario.has(Flaw::ClaimsToBeIdle) });
                self.tell(Input::Run { ticket: WATCHING, request: RunRequest::AwaitStall });
            }
            // The driver has halted, or the call has been closed since.
            (Ticket(at), _) if !self.worker.calls.contains_key(&Path(at)) => {}
            (Ticket(at), Ok(reply)) => self.obey_about(Path(at), reply),
            (Ticket(at), Err(error)) => {
                let is_wanted = !self.worker.calls[&Path(at)].is_abandoned;
                self.give_up(Path(at));
                self.close(Path(at));
                if is_wanted {
                    self.unwind(Path(at), &error);
                }
            }
        }
    }

    /// Raises the driver's error in the task that made a call. Only a branch that has lost should ever see one.
    fn unwind(&mut self, at: Path, error: &Error) {
        let is_in_a_race =
            self.worker.calls.iter().any(|(race, call)| {
                matches!(call.line.0, Line::First(_)) && *race != at && at.is_inside(race.parent())
            });
        self.system.witness.expect("no bug", is_in_a_race && !matches!(error, Error::Internal(_)));
        self.later(Job::Resume(at.parent(), Err(Failure::new(Self::STOPPED, ""))));
    }

    fn obey_about(&mut self, at: Path, reply: Reply) {
        let call = self.worker.calls.get_mut(&at).expect("the call is open");
        match reply {
            Reply::Execute(Some(key)) => call.doing = Doing::Sending(key, self.system.ledger.now + TIMEOUT),
            Reply::Execute(None) => {
                call.doing = Doing::Stepping;
                self.system.witness.executed(&self.system.ledger.journals[self.worker.run], self.worker, at);
                // If nothing else can happen in the process meanwhile, it cannot matter how long the step takes.
                if self.worker.tasks[&at.parent()].is_alone && self.system.left.failures == 0 {
                    self.go_on(at);
                }
            }
            Reply::Lookup(key) => call.doing = Doing::LookingUp(key),
            Reply::Reconcile(turn) => call.doing = Doing::Reconciling(turn.state),
            Reply::Yield if self.scenario.has(Flaw::IgnoresYield) => self.ask(at, Request::Next),
            Reply::Yield => self.later(Job::AskAgain(at)),
            Reply::Turn(turn) => self.start_turn(at, turn),
            Reply::Item(index, place) => self.start_item(at, index, place),
            Reply::Deliver(delivery) => self.later(match delivery.outcome {
                Outcome::Result(result) => Job::Hand(at, Ok(text(&result))),
                Outcome::Error(error) => Job::Hand(at, Err(error)),
            }),
            Reply::Results(results) => {
                self.later(Job::Hand(at, Ok(Vec::from_iter(results.iter().map(text)).join(";"))))
            }
            Reply::Winner(_, result) => self.later(Job::Hand(at, Ok(text(&result)))),
            Reply::Raise(raised) => {
                let error = call.errors[&raised[0]].clone();
                self.later(Job::Hand(at, Err(error)));
            }
            other => panic!("nothing here calls for {other:?}"),
        }
    }

    /// The agent reacts only after the replies that closing the call leads to, as on another thread it might.
    fn hand(&mut self, at: Path, outcome: Result<String, Failure>) {
        let Some(call) = self.worker.calls.get(&at) else { return };
        if call.is_abandoned {
            return self.close(at);
        }
        if let Line::First(branches) = call.line.0 {
            (0..branches.len() as u64).for_each(|index| self.drop_task(at.child(index)));
        }
        self.worker.signals += u64::from(self.worker.calls[&at].line.0 == Line::Receive);
        let frame = self.worker.tasks[&at.parent()].frame;
        self.worker.tasks.entry(frame).and_modify(|task| task.handed += 1);
        self.system.witness.delivered(&self.system.ledger, self.worker, at, &outcome);
        self.close(at);
        self.later(Job::Resume(at.parent(), outcome));
    }

    /// Cancels a call. An effect is left open, until the driver has seen it through.
    pub(crate) fn give_up(&mut self, at: Path) {
        let Some(call) = self.worker.calls.get_mut(&at).filter(|call| !call.is_abandoned) else { return };
        let (id, is_effect) = (call.id, call.line.0 == Line::Pay);
        call.is_abandoned = true;
        if !self.scenario.has(Flaw::NeverCancels) {
            self.tell(Input::Cancel(id));
        }
        if !is_effect {
            self.close(at);
        }
    }

    fn close(&mut self, at: Path) {
        if let Some(call) = self.worker.calls.remove(&at) {
            self.tell(Input::Close(call.id));
        }
    }

    /// Has a call's function do the next thing that takes it time.
    pub(crate) fn go_on(&mut self, at: Path) {
        let (call, target) = (&self.worker.calls[&at], &self.system.target);
        let request = match call.doing.clone() {
            Doing::Stepping => {
                let result = format!("{}({}){}", call.name.0, call.args, self.worker.epoch);
                Request::Attempted(Attempt::Returned(value(result)))
            }
            Doing::Sending(key, lost_at) => return self.send(at, key, lost_at),
            Doing::LookingUp(key) => {
                Request::LookedUp(target.look_up(&key).map_or(Finding::NotHappened, |it| Finding::Happened(value(it))))
            }
            Doing::Reconciling(believed) => {
                Request::Observed { believed, observed: value(target.balance()), version: 1, schema: integer() }
            }
            Doing::Nothing | Doing::Calling(_) => panic!("the call waits"),
        };
        self.ask(at, request);
    }

    pub(crate) fn fail_step(&mut self, at: Path) {
        self.ask(at, Request::Attempted(Attempt::Raised(Failure::new("Error", ""))));
    }

    fn send(&mut self, at: Path, key: String, lost_at: Timestamp) {
        let (run, epoch, now) = (self.worker.run, self.worker.epoch, self.system.ledger.now);
        self.system.witness.sent(&self.system.ledger.journals[run]);
        let lost_at = if self.scenario.overdue { now + TIMEOUT } else { lost_at };
        let call = self.worker.calls.get_mut(&at).expect("the call is open");
        call.doing = Doing::Calling(key.clone());
        if now >= lost_at {
            return self.respond(|it| it == key, Response::Silence);
        }
        let (place, args) = ((call.turn, at), call.args.clone());
        self.system.target.send(target::Request { run, epoch, place, key, args, lost_at, abandoned: false });
    }

    /// Ends the attempts whose requests were sent with a key that `is_meant`.
    pub(crate) fn respond(&mut self, is_meant: impl Fn(&str) -> bool, response: Response) {
        for at in Vec::from_iter(self.worker.calls.keys().copied()) {
            let Doing::Calling(key) = &self.worker.calls[&at].doing else { continue };
            let error = Failure::new("Error", "");
            let attempt = match response {
                _ if !is_meant(key) => continue,
                Response::Paid => Attempt::Returned(value(self.system.target.look_up(key))),
                Response::Declined => Attempt::Failed(error),
                Response::ComeBack => Attempt::Retry(error, None),
                Response::Silence => Attempt::Raised(error),
            };
            self.ask(at, Request::Attempted(attempt));
        }
    }

    fn start_turn(&mut self, at: Path, Turn { place, state, .. }: Turn) {
        let (parent, frame, last) = (&self.worker.tasks[&at.parent()], at.child(0), text(&state));
        let (turn, believed) = (place.frame().expect("a turn is a frame").index, last.parse().unwrap_or_default());
        let task = parent.child(&parent.lines.0[parent.line + 1..]);
        self.spawn(
            frame,
            Task { place: Derived(place), last, turn, believed, frame, is_alone: parent.is_alone, ..task },
        );
    }

    pub(crate) fn end_turn(&mut self, at: Path, task: &Task, result: Result<String, Failure>) {
        assert!(result.is_ok(), "no turn here raises");
        let state = value(if self.scenario.reconciles { task.believed } else { 1 });
        let checkpoint = Request::Checkpoint { state, version: 1, schema: integer() };
        self.ask(at, if task.turn == 0 { checkpoint } else { Request::FinishLoop(value("done")) });
    }

    fn start_item(&mut self, at: Path, index: u64, place: Place) {
        let (Line::Map { items, .. } | Line::First(items)) = self.worker.calls[&at].line.0 else {
            panic!("the call has no items");
        };
        let (task, frame) = (self.worker.tasks[&at.parent()].child(items[index as usize]), at.child(index));
        self.spawn(frame, Task { place: Derived(place), frame, ..task });
        self.ask(at, Request::Next);
    }

    /// An item's result begins with its number.
    pub(crate) fn end_item(&mut self, at: Path, index: u64, result: Result<String, Failure>) {
        let Some(call) = self.worker.calls.get_mut(&at) else { return };
        let result = result.map(|it| value(format!("{index}:{it}"))).map_err(|it| call.errors.insert(index, it)).ok();
        let call = call.id;
        self.tell(Input::ItemEnded { call, index, result });
    }

    pub(crate) fn finish(&mut self, outcome: Outcome) {
        self.end(RunRequest::Finish(outcome));
    }

    fn end(&mut self, request: RunRequest) {
        self.worker.stage = Stage::Ending;
        self.tell(Input::Run { ticket: ENDING, request });
    }
}

fn integer() -> Value {
    value(json!({"type": "integer"}))
}
