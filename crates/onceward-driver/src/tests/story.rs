//! A driver over a journal in memory, on a clock that the test moves. Writes are applied as soon as they are wanted.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward_core::run::{
    Acquisition, Attempt, CallKind, EffectPolicy, Fact, Keys, Phase, Report, Ruling, Run, StepPolicy, Task,
};
use onceward_core::{Draft, Entry, Fold, Limits, Outcome, Result, RunId, Seq, Timestamp, Value, Wait, WaitKind};
use onceward_protocol::{Lease, Receipt, Reported};

use crate::{
    Action, CallId, CallSpec, Driver, Input, LoopStart, Now, Place, Policy, Reply, Request, RunRequest, Settings,
    Ticket, WaitPolicy, Write, Written,
};

pub(super) const GRACE: Duration = Duration::from_secs(2);
pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const MOMENT: Duration = Duration::from_millis(1);
pub(super) const HOUR: Duration = Duration::from_secs(3600);
const WATCHING: Ticket = Ticket(u64::MAX);

pub(super) fn value(json: &str) -> Value {
    Value::parse(json.to_owned(), &Limits::default()).unwrap()
}

pub(super) fn id() -> RunId {
    RunId::new("r", &Limits::default()).unwrap()
}

pub(super) fn step(name: &str) -> CallSpec {
    CallSpec::new(name, value("{}"), true, Policy::Step(StepPolicy::default()))
}

pub(super) fn effect(name: &str, args: &str) -> CallSpec {
    CallSpec::new(
        name,
        value(args),
        true,
        Policy::Effect { policy: EffectPolicy::default(), once: None, approval: false },
    )
}

pub(super) fn question() -> CallSpec {
    let wait = WaitPolicy { kind: CallKind::Question, schema: value("{}"), deadline: None };
    CallSpec::new("ask", value("{}"), true, Policy::Wait(wait))
}

fn accept_anything(_: &Value, _: &Value, _: Option<&Value>) -> Result<Option<(String, String)>> {
    Ok(None)
}

#[derive(Default)]
struct Journal {
    run: Run,
    entries: Vec<Entry>,
    /// The reports of each write.
    writes: Vec<Vec<Report>>,
}

impl Journal {
    fn len(&self) -> Seq {
        Seq(self.entries.len() as u64)
    }

    /// Appends `drafts`, and what follows from them and the time.
    fn append(&mut self, drafts: impl IntoIterator<Item = Draft>, now: Timestamp) {
        let mut drafts = std::collections::VecDeque::from_iter(drafts);
        while let Some(draft) = drafts.pop_front().or_else(|| {
            drafts.extend(self.run.follow_up(now, accept_anything)?);
            drafts.pop_front()
        }) {
            let entry = draft.stamp(self.len(), now, "actor", "principal");
            self.run.apply(&entry).unwrap();
            self.entries.push(entry);
        }
    }

    fn lease(&mut self, now: Now) -> Driver {
        self.append([], now.time);
        let stalls = self.run.stalls();
        let Ok(Acquisition::Lease(drafts)) = self.run.acquire(&id(), false, false) else { panic!("there is no lease") };
        self.append(drafts, now.time);
        let (epoch, len, calls) = (self.run.epoch, self.len(), self.run.calls().cloned().collect());
        let (keep_before, under_way, undos, agent, metered, stream, workspace) = Default::default();
        let lease = Lease {
            interruption: Default::default(),
            epoch,
            len,
            calls,
            keep_before,
            under_way,
            undos,
            agent,
            metered,
            stream,
            workspace,
            stalls,
            is_last_chance: false,
        };
        let settings = Settings { lease: HOUR, grace: GRACE, limits: Limits::default(), is_time_virtual: false };
        let mut driver = Driver::new(id(), "agent", lease, settings, now);
        driver.handle(Input::Run { ticket: WATCHING, request: RunRequest::AwaitStall }, now);
        driver
    }

    fn write(&mut self, write: Write, now: Timestamp) -> Written {
        match write {
            Write::Report(request) => {
                let receipts = request.reports.iter().map(|report| self.record(report, now)).collect();
                self.append([], now);
                self.writes.push(request.reports);
                let news = self.run.changed_since(request.seen).cloned().collect();
                Written::Reported(Reported {
                    receipts,
                    news,
                    len: self.len(),
                    paused: false,
                    cancelled: None,
                    interruption: Default::default(),
                })
            }
            Write::End(end) => {
                self.append(self.run.end(&end.ending, self.len()).unwrap(), now);
                Written::Ended((self.run.phase != Phase::Leased).then(|| self.run.waits(false)))
            }
            Write::Expire(_) => Written::Expired,
        }
    }

    fn record(&mut self, report: &Report, now: Timestamp) -> Receipt {
        match self.run.rule(report, &Keys::default(), now).unwrap() {
            Ruling::Write(drafts) => self.append(drafts, now),
            ruling => assert_eq!(ruling, Ruling::Unchanged),
        }
        let record = self.run.find(&report.call.key).filter(|_| !matches!(report.fact, Fact::Item { .. }));
        record.map_or(Receipt::Noted, |record| Receipt::Record(Box::new(record.clone())))
    }
}

pub(super) struct Story {
    /// What the SDK says when it is asked whether the agent is idle.
    pub(super) is_idle: bool,
    pub(super) now: Now,
    journal: Journal,
    driver: Driver,
    /// The replies that the test has not taken. A request's ticket is the number of its call.
    replies: BTreeMap<Ticket, Result<Reply>>,
}

impl Story {
    pub(super) fn begin() -> Self {
        let (mut journal, now) = (Journal::default(), Now::default());
        let task = Task { agent: "agent".to_owned(), ..Task::default() };
        journal.append(journal.run.start(&id(), &task).unwrap(), now.time);
        Self { is_idle: true, now, driver: journal.lease(now), journal, replies: BTreeMap::new() }
    }

    /// The process dies, and another takes the lease.
    pub(super) fn resume(&mut self) {
        self.now.uptime = Duration::ZERO;
        self.driver = self.journal.lease(self.now);
        self.replies.clear();
    }

    pub(super) fn tell(&mut self, input: Input) {
        self.driver.handle(input, self.now);
        while let Some(action) = self.driver.poll_action() {
            match action {
                Action::Reply(WATCHING, Ok(Reply::Stalled(progress))) => {
                    self.tell(Input::Idle { progress, is_idle: self.is_idle });
                    self.tell(Input::Run { ticket: WATCHING, request: RunRequest::AwaitStall });
                }
                Action::Reply(ticket, reply) => drop(self.replies.insert(ticket, reply)),
                Action::ReadCall { job, entry } => {
                    let call = self.journal.entries[entry.0 as usize].event.call().unwrap().clone();
                    self.tell(Input::CallRead { job, entry, call: Box::new(Ok(call)) });
                }
                other => panic!("no story calls for {other:?}"),
            }
        }
        if let Some(write) = self.driver.poll_write() {
            let written = self.journal.write(write, self.now.time);
            self.tell(Input::Written(Ok(written)));
        }
    }

    /// Lets `span` pass, or less if the lease ends.
    pub(super) fn pass(&mut self, span: Duration) {
        let until = self.now.uptime + span;
        while !self.driver.is_released() {
            let timeout = self.driver.poll_timeout().filter(|at| *at <= until);
            let passed = timeout.unwrap_or(until).saturating_sub(self.now.uptime);
            self.now = Now { time: self.now.time + passed.into(), uptime: self.now.uptime + passed };
            let Some(_) = timeout else { return };
            self.tell(Input::Timeout);
        }
    }

    /// Opens a call at the top of the run, and asks what to do about it.
    pub(super) fn call(&mut self, spec: CallSpec) -> CallId {
        self.call_at(&Place::default(), spec)
    }

    pub(super) fn open(&mut self, place: &Place, spec: CallSpec) -> CallId {
        self.driver.open(place, spec, format!("key {}", self.journal.len()), self.now).unwrap()
    }

    pub(super) fn call_at(&mut self, place: &Place, spec: CallSpec) -> CallId {
        let call = self.open(place, spec);
        self.ask(call, Request::Next);
        call
    }

    pub(super) fn ask(&mut self, call: CallId, request: Request) {
        self.tell(Input::Call { ticket: Ticket(call.0), call, request });
    }

    pub(super) fn reply(&mut self, call: CallId) -> Option<Result<Reply>> {
        self.replies.remove(&Ticket(call.0))
    }

    #[track_caller]
    pub(super) fn is_pending(&self, call: CallId) {
        assert!(!self.replies.contains_key(&Ticket(call.0)), "it got {:?}", self.replies[&Ticket(call.0)]);
    }

    /// The call is told to execute, and returns `result`.
    #[track_caller]
    pub(super) fn executes(&mut self, call: CallId, result: &str) {
        let reply = self.reply(call);
        assert!(matches!(reply, Some(Ok(Reply::Execute(_)))), "it got {reply:?}");
        self.ask(call, Request::Attempted(Attempt::Returned(value(result))));
        self.delivers(call, result);
    }

    /// The call has been given `result`, and is closed.
    #[track_caller]
    pub(super) fn delivers(&mut self, call: CallId, result: &str) {
        match self.reply(call) {
            Some(Ok(Reply::Deliver(delivery))) => assert_eq!(delivery.outcome, Outcome::Result(value(result))),
            other => panic!("it got {other:?}"),
        }
        self.tell(Input::Close(call));
    }

    /// Makes a new call, whose function returns `result`.
    #[track_caller]
    pub(super) fn records(&mut self, spec: CallSpec, result: &str) {
        let call = self.call(spec);
        self.executes(call, result);
    }

    /// The map hands out item `expected`, and is asked for the next.
    #[track_caller]
    pub(super) fn next_item(&mut self, map: CallId, expected: u64) -> Place {
        let reply = self.reply(map);
        let Some(Ok(Reply::Item(index, place))) = reply else { panic!("the map got {reply:?}") };
        assert_eq!(index, expected);
        self.ask(map, Request::Next);
        place
    }

    pub(super) fn start_loop(&mut self, place: &Place) -> CallId {
        let call = self.open(place, CallSpec::new("turn", value("0"), true, Policy::Loop));
        let start = LoopStart {
            version: 1,
            schema: value("{}"),
            can_upgrade: false,
            reconciling: Default::default(),
            is_conversation: false,
        };
        self.ask(call, Request::StartLoop(start));
        call
    }

    /// The loop hands out a turn that starts from `state`.
    #[track_caller]
    pub(super) fn next_turn(&mut self, turns: CallId, state: &str) -> Place {
        let reply = self.reply(turns);
        let Some(Ok(Reply::Turn(turn))) = reply else { panic!("the loop got {reply:?}") };
        assert_eq!(turn.state, value(state));
        turn.place
    }

    pub(super) fn give_up(&mut self, call: CallId) {
        self.tell(Input::Cancel(call));
        self.tell(Input::Close(call));
    }

    /// A person answers the question that was asked last, and the driver hears of it.
    pub(super) fn answer(&mut self, answer: &str) {
        let wait = self.journal.run.waits(true).pop().unwrap();
        let answered = self
            .journal
            .run
            .answer(
                &wait.id,
                onceward_core::run::Answering {
                    answer: &value(answer),
                    caller: &onceward_core::access::Caller::local("person"),
                    by: None,
                    reason: None,
                },
                accept_anything,
            )
            .unwrap();
        self.journal.append(answered, self.now.time);
        self.tell(Input::LookForNews);
    }

    /// The reports of each write so far.
    pub(super) fn writes(&self) -> &[Vec<Report>] {
        &self.journal.writes
    }

    pub(super) fn count(&self, kind: &str) -> usize {
        self.journal.entries.iter().filter(|entry| entry.event.kind() == kind).count()
    }

    /// The run has parked, for these kinds of wait.
    #[track_caller]
    pub(super) fn has_parked_for(&self, kinds: &[WaitKind]) -> Vec<Wait> {
        let waits = self.journal.run.waits(false);
        assert!(matches!(self.journal.run.phase, Phase::Parked(_)), "it is {:?}", self.journal.run.phase);
        assert_eq!(Vec::from_iter(waits.iter().map(|wait| wait.kind)), kinds);
        waits
    }

    /// The run has parked as diverged. Returns why, and when it will be tried again, if it will.
    #[track_caller]
    pub(super) fn has_diverged(&self) -> (String, Option<Timestamp>) {
        let detail = &self.has_parked_for(&[WaitKind::Diverged])[0].detail;
        (detail["reason"].as_str().unwrap().to_owned(), detail["deadline"].as_u64().map(Timestamp))
    }
}
