//! A process that holds a lease, or believes that it does: the real driver, and the agent's code round it.
//!
//! Whatever another process could notice is a move of its own, as is whatever takes time. So a crash, a takeover or a
//! timeout can come between any two.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use onceward_core::{Epoch, Limits, Result, Seq};
use onceward_driver::{Driver, Input, Now, Settings, Written};

use crate::agent::{Path, Task};
use crate::ledger::{Derived, hash_of};
use crate::scenario::{Flaw, Scenario, spend};
use crate::sdk::{Call, Doing, Sdk};
use crate::system::System;
use crate::target::Response;

const LEASE: Duration = Duration::from_secs(3);
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Worker {
    pub(crate) run: usize,
    pub(crate) epoch: Epoch,
    /// The version of the agent that it has.
    pub(crate) code: usize,
    pub(crate) timeline: Option<Seq>,
    pub(crate) driver: Driver,
    pub(crate) uptime: Duration,
    pub(crate) tasks: BTreeMap<Path, Task>,
    pub(crate) calls: BTreeMap<Path, Call>,
    /// How many signals its agent has received.
    pub(crate) signals: u64,
    pub(crate) stage: Stage,
    /// Whether it has lost its lease, and has been hurried since.
    pub(crate) is_deposed: bool,
    /// The length of the journal at its latest write.
    pub(crate) seen: Seq,
    /// The result of a write that has been applied, on its way back, with a hash of it.
    pub(crate) receipt: Option<(u64, Derived<Result<Written>>)>,
    /// A hash of all this, as it stood after its latest move.
    fingerprint: u64,
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Stage {
    Playing,
    /// It has asked for the lease to be ended.
    Ending,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Move {
    /// The driver's next write is applied, and acknowledged at once.
    Write,
    /// It is applied, and anything can happen before the receipt arrives.
    WriteSlowly,
    /// If it `is_late`, the worker has stood still meanwhile for as long as a lease lasts.
    Receive {
        is_late: bool,
    },
    LookForNews,
    /// The driver's next timeout comes, however far off it is.
    Timeout,
    /// The function of this call, or the code of this task, does the next thing that takes it time.
    Go(Path),
    FailStep(Path),
}

impl Hash for Worker {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.fingerprint.hash(hasher);
    }
}

impl PartialEq for Worker {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Worker {
    /// Takes the lease, if the core grants it, and plays the agent until that has to wait.
    pub(crate) fn acquire(
        scenario: &Scenario,
        system: &mut System,
        run: usize,
        code: usize,
        driven: bool,
    ) -> Option<Self> {
        let lease = system.lease(scenario, run, driven)?;
        let (journal, epoch, seen) = (&system.ledger.journals[run], lease.epoch, lease.len);
        let settings = Settings { lease: LEASE, grace: GRACE, limits: Limits::default(), is_time_virtual: false };
        let now = Now { time: system.ledger.now, uptime: Duration::ZERO };
        let driver = Driver::new(journal.id.clone(), "agent", lease, settings, now);
        let (uptime, tasks, calls, signals, is_deposed, receipt, fingerprint) = Default::default();
        let (timeline, stage) = (journal.rewound_at(), Stage::Playing);
        let worker = Self {
            run,
            epoch,
            code,
            timeline,
            driver,
            uptime,
            tasks,
            calls,
            signals,
            stage,
            is_deposed,
            seen,
            receipt,
            fingerprint,
        };
        worker.changed_by(scenario, system, |sdk| sdk.start())
    }

    /// Lets `change` use the SDK, and does all that follows at once. Returns itself unless it has ended.
    pub(crate) fn changed_by(
        mut self,
        scenario: &Scenario,
        system: &mut System,
        change: impl FnOnce(&mut Sdk),
    ) -> Option<Self> {
        let mut sdk = Sdk::new(&mut self, scenario, system);
        change(&mut sdk);
        sdk.settle();
        sdk.hurry_if_deposed();
        let Self { run, epoch, code, timeline, tasks, calls, signals, stage, seen, receipt, .. } = &self;
        if *stage == Stage::Ended && !self.is_about_to_send() {
            return None;
        }
        let own = (run, epoch, code, timeline, tasks, calls, signals, stage, seen, receipt);
        self.fingerprint = hash_of((own, self.driver.fingerprint()));
        Some(self)
    }

    pub(crate) fn holds_the_lease(&self, system: &System) -> bool {
        system.ledger.journals[self.run].is_held_by(self.epoch)
    }

    fn is_about_to_send(&self) -> bool {
        self.calls.values().any(|call| matches!(call.doing, Doing::Sending(..)))
    }

    /// Whether it has a request to send, or a receipt that may lead to one.
    fn may_yet_act(&self) -> bool {
        self.receipt.is_some() || self.is_about_to_send()
    }

    /// The next move of a worker that has lost its lease, other than those by which it [may yet act](Self::may_yet_act).
    fn next_harmless_move(&self, system: &System) -> Option<Move> {
        let sends = |at: &Path| self.calls.get(at).is_some_and(|call| matches!(call.doing, Doing::Sending(..)));
        let is_harmless = |it: &Move| matches!(it, Move::Write) || matches!(it, Move::Go(at) if !sends(at));
        let only_waits = self.driver.halted_for().is_none() && !self.may_yet_act();
        self.moves(system).into_iter().find(is_harmless).or(only_waits.then_some(Move::LookForNews))
    }

    /// What it can do with no fault.
    pub(crate) fn moves(&self, system: &System) -> Vec<Move> {
        let (journal, mut moves) = (&system.ledger.journals[self.run], Vec::new());
        if self.receipt.is_some() {
            // A lease is lost only by standing still for so long.
            let holds = self.holds_the_lease(system);
            moves.push(Move::Receive { is_late: !holds });
            moves.extend((holds && system.left.freezes > 0).then_some(Move::Receive { is_late: true }));
        } else if self.driver.wants_to_write() {
            moves.push(Move::Write);
        } else if (journal.len() != self.seen || system.ledger.is_behind(self.run)) && self.holds_the_lease(system) {
            moves.push(Move::LookForNews);
        }
        let dawdlers = self.tasks.iter().filter(|(_, task)| task.is_dawdling).map(|(at, _)| *at);
        let may_time_out = system.left.overruns > 0 || dawdlers.clone().next().is_none();
        let working = self.calls.iter().filter(|(_, call)| call.doing.can_go_on()).map(|(at, _)| *at);
        moves.extend(dawdlers.chain(working).map(Move::Go));
        moves.extend(self.driver.poll_timeout().filter(|_| may_time_out).map(|_| Move::Timeout));
        moves
    }

    /// What can go wrong in it, short of a crash.
    pub(crate) fn faults(&self, system: &System) -> impl Iterator<Item = Move> {
        let steps = self.calls.iter().filter(|(_, call)| system.left.failures > 0 && call.doing == Doing::Stepping);
        let may_be_slow = system.left.delays > 0 && self.driver.wants_to_write();
        steps.map(|(at, _)| Move::FailStep(*at)).chain(may_be_slow.then_some(Move::WriteSlowly))
    }
}

impl Sdk<'_> {
    pub(crate) fn make(&mut self, next: Move) {
        match next {
            Move::Write => self.write(),
            Move::WriteSlowly => {
                spend(&mut self.system.left.delays);
                let result = self.apply_write();
                self.worker.receipt = Some((hash_of(format!("{result:?}")), Derived(result)));
            }
            Move::Receive { is_late } => {
                if is_late && !self.scenario.has(Flaw::OverlooksItsOwnFreeze) {
                    self.worker.uptime += LEASE;
                }
                let (_, Derived(result)) = self.worker.receipt.take().expect("a receipt is on its way");
                self.tell(Input::Written(result));
            }
            Move::LookForNews => {
                self.tell(Input::LookForNews);
                self.write();
            }
            Move::Timeout if self.worker.tasks.values().all(|task| task.is_alone) => self.time_out_and_write(),
            Move::Timeout => self.time_out(),
            Move::Go(at) if self.worker.calls.contains_key(&at) => self.go_on(at),
            Move::Go(at) => self.stop_dawdling(at),
            Move::FailStep(at) => {
                spend(&mut self.system.left.failures);
                self.fail_step(at);
            }
        }
    }

    fn time_out(&mut self) {
        let at = self.worker.driver.poll_timeout().expect("a timeout is set");
        let whole_seconds = Duration::from_secs(at.as_secs() + u64::from(at.subsec_nanos() > 0));
        self.worker.uptime = self.worker.uptime.max(whole_seconds);
        self.tell(Input::Timeout);
    }

    /// For an agent with only one task, a few timeouts in a row and the write that they lead to are one move. Only news
    /// could come between them, and that can still come before or after.
    fn time_out_and_write(&mut self) {
        for _ in 0..4 {
            self.time_out();
            self.settle();
            let mut moves = self.worker.moves(self.system);
            moves.retain(|it| *it != Move::LookForNews);
            match moves[..] {
                [Move::Timeout] => {}
                [Move::Write, ..] => return self.write(),
                _ => return,
            }
        }
    }

    fn write(&mut self) {
        let result = self.apply_write();
        self.tell(Input::Written(result));
    }

    fn apply_write(&mut self) -> Result<Written> {
        let (run, write) = (self.worker.run, self.worker.driver.poll_write().expect("the driver wants to write"));
        let result = self.system.write(self.scenario, run, self.worker.epoch, write);
        if result.is_ok() {
            let journal = &self.system.ledger.journals[run];
            self.worker.timeline = journal.rewound_at();
            if let Ok(Written::Reported(reported)) = &result {
                self.worker.seen = reported.len;
            }
        }
        result
    }

    /// A worker that has lost its lease never gets it back, so it cannot matter when its writes are refused. It makes
    /// every move at once, except those that may lead to a payment. That saves states, and frees its place for another worker.
    fn hurry_if_deposed(&mut self) {
        if self.worker.holds_the_lease(self.system) {
            return;
        }
        self.worker.is_deposed = true;
        self.respond(|_| true, Response::Silence);
        self.settle();
        for _ in 0..100 {
            let Some(next) = self.worker.next_harmless_move(self.system) else {
                let is_done = self.worker.stage == Stage::Ended || self.worker.may_yet_act();
                return self.system.witness.expect("G13", is_done);
            };
            self.make(next);
            self.settle();
        }
        self.system.witness.expect("G13", false);
    }
}
