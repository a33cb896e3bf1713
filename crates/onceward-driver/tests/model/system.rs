//! The whole system as a state machine, and the guarantees as properties of its states.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use onceward_core::run::{CallRecord, Finding, Phase, Run, Stage, Status};
use onceward_core::{Millis, Seq, Timestamp, Wait, WaitKind};
use stateright::{Model, Property};

use crate::ledger::{Journal, Ledger, hash_of, validate, value};
use crate::liveness::Graph;
use crate::people::{self, Intervention, Sighting};
use crate::reality;
use crate::scenario::{Allowance, Scenario, TIMEOUT, spend};
use crate::sdk::{Call, Doing, Sdk};
use crate::target::{Request, Response, Target};
use crate::witness::{self, Witness};
use crate::worker::{Move, Worker};

/// Faults are bounded, so a journal that grows past this is going round in circles.
const LONGEST_JOURNAL: Seq = Seq(64);

#[derive(Clone, Default, Hash, PartialEq)]
pub(crate) struct System {
    pub(crate) ledger: Ledger,
    pub(crate) target: Target,
    pub(crate) left: Allowance,
    pub(crate) sighting: Option<Sighting>,
    pub(crate) witness: Witness,
    workers: Vec<Arc<Worker>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Acquire {
        run: usize,
        code: usize,
    },
    /// The lease runs out while its holder lives on, and another worker takes it.
    Usurp {
        run: usize,
        code: usize,
    },
    Work {
        worker: usize,
        next: Move,
    },
    Arrive {
        request: usize,
    },
    /// Time passes until something that waits for it is due.
    Sleep(Timestamp),
    Rerun {
        run: usize,
        code: usize,
    },
    Tick,
    Drift,
    Crash {
        worker: usize,
    },
    Fail {
        request: usize,
        response: Response,
    },
    /// If `lapsed`, the lease has run out while its holder lives on.
    Person {
        run: usize,
        intervention: Intervention,
        lapsed: bool,
    },
}

impl System {
    pub(crate) fn is_driven(&self, run: usize) -> bool {
        self.workers.iter().any(|it| it.run == run && it.holds_the_lease(self))
    }

    /// Whether a request of `run` is on its way, or could still be sent in time.
    pub(crate) fn may_yet_arrive(&self, run: usize) -> bool {
        let is_in_time = |it: &Call| matches!(it.doing, Doing::Sending(_, lost_at) if self.ledger.now < lost_at);
        let could_send =
            |it: &Worker| (it.receipt.is_some() && it.holds_the_lease(self)) || it.calls.values().any(is_in_time);
        self.target.on_the_way.iter().any(|it| it.run == run)
            || self.workers.iter().any(|it| it.run == run && could_send(it))
    }

    /// Whether anybody who looks for work would take the run up.
    fn is_due(&self, run: usize) -> bool {
        let state = self.ledger.journals[run].run();
        matches!(state.phase, Phase::Queued | Phase::Leased)
            || state.standing().status == Status::Queued
            || state.next_move().is_some_and(|due| due <= self.ledger.now)
    }

    /// The next time that a wait ends by itself, or that a lookup which is waited for can be believed.
    fn next_deadline(&self, scenario: &Scenario) -> Option<Timestamp> {
        let (now, mut deadlines) = (self.ledger.now, Vec::new());
        for (run, state) in self.ledger.journals.iter().map(Journal::run).enumerate().filter(|it| !it.1.is_over()) {
            deadlines.extend(state.calls().filter_map(|it| it.open_wait()?.deadline).chain(state.next_move()));
            let is_too_soon = |it: &CallRecord| {
                it.effect().is_some_and(|it| matches!(it.stage, Stage::InDoubt { since, .. } if now < since + TIMEOUT))
            };
            let sleeps = |it: &Arc<Worker>| it.run == run && it.driver.poll_timeout().is_some();
            if scenario.lookup && state.calls().any(is_too_soon) && self.workers.iter().any(sleeps) {
                deadlines.push(now + Millis(1));
            }
        }
        deadlines.into_iter().filter(|due| *due > now).min()
    }

    /// Whether each run is over, or names waits that can be ended.
    fn is_at_rest(&self) -> bool {
        let is_explained = |journal: &Journal| {
            let waits = journal.run().waits(false);
            let is_over = journal.run().check_unfinished(&journal.id).is_err();
            is_over || (!waits.is_empty() && waits.iter().all(|wait| can_be_ended(journal, wait)))
        };
        self.workers.is_empty() && self.ledger.journals.iter().all(is_explained)
    }

    fn change_worker(&mut self, scenario: &Scenario, at: usize, change: impl FnOnce(&mut Sdk)) {
        let worker = Arc::unwrap_or_clone(self.workers.remove(at)).changed_by(scenario, self, change);
        self.workers.extend(worker.map(Arc::new));
    }

    fn respond(&mut self, scenario: &Scenario, request: &Request, response: Response) {
        let is_sender = |it: &Arc<Worker>| (it.run, it.epoch) == (request.run, request.epoch) && !request.abandoned;
        if let Some(at) = self.workers.iter().position(is_sender) {
            self.change_worker(scenario, at, |sdk| sdk.respond(|key| key == request.key, response));
        }
    }

    /// Lets time pass. Those who wait for requests that are lost meanwhile time out.
    fn sleep_until(&mut self, scenario: &Scenario, now: Timestamp) {
        self.ledger.now = now;
        for lost in self.target.on_the_way.extract_if(.., |it| it.lost_at <= now).collect::<Vec<_>>() {
            self.respond(scenario, &lost, Response::Silence);
        }
    }

    fn acquire(&mut self, scenario: &Scenario, run: usize, code: usize, driven: bool) -> Option<()> {
        Worker::acquire(scenario, self, run, code, driven).map(|worker| self.workers.push(Arc::new(worker)))
    }

    fn apply(&mut self, scenario: &Scenario, action: Action) -> Option<()> {
        match action {
            Action::Acquire { run, code } => self.acquire(scenario, run, code, self.is_driven(run))?,
            Action::Rerun { run, code } => {
                spend(&mut self.left.reruns).and_then(|()| self.acquire(scenario, run, code, false))?
            }
            Action::Usurp { run, code } => {
                spend(&mut self.left.freezes).and_then(|()| self.acquire(scenario, run, code, false))?
            }
            Action::Work { worker, next } => self.change_worker(scenario, worker, |sdk| sdk.make(next)),
            Action::Arrive { request } => {
                let request = self.target.on_the_way.remove(request);
                self.target.receive(request.clone(), scenario.keyed, self.ledger.now);
                self.respond(scenario, &request, Response::Paid);
            }
            Action::Fail { request, response } => {
                spend(&mut self.left.errors)?;
                let request = Some(self.target.on_the_way.remove(request)).filter(|it| !it.abandoned)?;
                self.respond(scenario, &request, response);
                if response == Response::Silence {
                    self.target.send(Request { abandoned: true, ..request });
                }
            }
            Action::Sleep(until) => self.sleep_until(scenario, until),
            Action::Tick => {
                spend(&mut self.left.ticks).map(|()| self.sleep_until(scenario, self.ledger.now + Millis(1)))?
            }
            Action::Drift => spend(&mut self.left.drifts).map(|()| self.target.drift += 10)?,
            Action::Crash { worker } => spend(&mut self.left.crashes).map(|()| drop(self.workers.remove(worker)))?,
            Action::Person { run, intervention, lapsed } => {
                if lapsed {
                    spend(&mut self.left.freezes)?;
                }
                self.act(scenario, run, intervention, self.is_driven(run) && !lapsed)?;
            }
        }
        let is_newly_deposed = |it: &Arc<Worker>| !it.is_deposed && !it.holds_the_lease(self);
        if let Some(at) = self.workers.iter().position(is_newly_deposed) {
            self.change_worker(scenario, at, |_| {});
        }
        self.workers.sort_by_key(|worker| (worker.run, worker.epoch));
        Some(())
    }
}

impl fmt::Debug for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for journal in &self.ledger.journals {
            writeln!(f, "{}: {:?}", journal.id, journal.entries().map(|it| it.event.kind()).collect::<Vec<_>>())?;
        }
        write!(f, "{:?}", self.target)
    }
}

pub(crate) struct Check {
    pub(crate) scenario: Scenario,
    /// States that an earlier search has found to be stuck, and that this one is to find a way to.
    stuck: HashSet<u64>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub(crate) struct Notes {
    /// The kinds of entry that have been written.
    pub(crate) reached: BTreeSet<&'static str>,
    pub(crate) graph: Graph,
}

impl Action {
    /// Whether it happens by itself, with no fault and no person.
    fn is_progress(self) -> bool {
        match self {
            Self::Work { next, .. } => !matches!(next, Move::WriteSlowly | Move::FailStep(_)),
            _ => matches!(self, Self::Acquire { .. } | Self::Arrive { .. } | Self::Sleep(_)),
        }
    }
}

impl Check {
    pub(crate) fn new(scenario: &Scenario, stuck: HashSet<u64>) -> Self {
        Self { scenario: scenario.clone(), stuck, notes: Mutex::default() }
    }

    pub(crate) fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().expect("no thread has panicked")
    }

    /// What happens by itself, with no fault and no person.
    fn progress(&self, system: &System) -> Vec<Action> {
        let mut actions = Vec::from_iter(system.next_deadline(&self.scenario).map(Action::Sleep));
        for (worker, it) in system.workers.iter().enumerate() {
            actions.extend(it.moves(system).into_iter().map(|next| Action::Work { worker, next }));
        }
        actions.extend((0..system.target.on_the_way.len()).map(|request| Action::Arrive { request }));
        actions.extend(self.takers(system, true).map(|(run, code)| Action::Acquire { run, code }));
        actions
    }

    /// Each version of the code with each run that is `due`, or that is not, if there is room for a worker.
    fn takers(&self, system: &System, due: bool) -> impl Iterator<Item = (usize, usize)> {
        let has_room = system.workers.len() < self.scenario.workers;
        let runs = (0..system.ledger.journals.len()).filter(move |run| has_room && system.is_due(*run) == due);
        runs.flat_map(|run| (0..self.scenario.code.len()).map(move |code| (run, code)))
    }

    /// The part of G13 that one state can show. It is noted for the rest, which is in `liveness`.
    fn never_stalls(&self, system: &System) -> bool {
        let state = hash_of(system);
        self.notes().graph.add_state(state, system.is_at_rest() || !system.witness.broken.is_empty());
        system.ledger.journals.iter().all(|journal| journal.len() <= LONGEST_JOURNAL)
            && !system.witness.broken.contains("G13")
            && !self.stuck.contains(&state)
    }
}

/// Whether the core would accept what the wait tells people to do.
fn can_be_ended(journal: &Journal, wait: &Wait) -> bool {
    let (run, id): (&Run, _) = (journal.run(), &journal.id);
    match wait.kind {
        WaitKind::Question => matches!(
            run.answer(
                &wait.id,
                onceward_core::run::Answering {
                    answer: &value(true),
                    caller: &onceward_core::access::Caller::local("person"),
                    by: None,
                    reason: None
                },
                validate
            ),
            Ok(Some(_))
        ),
        WaitKind::Doubt => run.settle(id, &wait.id, &Finding::NotHappened, false, crate::ledger::validate).is_ok(),
        WaitKind::Signal => run.signal(id, &wait.name, &value(1), 0, validate).is_ok(),
        WaitKind::Paused => run.resume(id, false).is_ok_and(|drafts| !drafts.is_empty()),
        _ => run.acquire(id, false, true).is_ok(),
    }
}

impl Model for Check {
    type State = System;
    type Action = Action;

    fn init_states(&self) -> Vec<System> {
        let mut system = System { left: self.scenario.allowance, ..System::default() };
        for _ in 0..=self.scenario.other_runs {
            let run = system.ledger.add(Seq(0));
            let started = Run::default().start(
                &system.ledger.journals[run].id,
                &onceward_core::run::Task { agent: "agent".to_owned(), ..Default::default() },
            );
            system.ledger.append(run, started.expect("the run is new"));
        }
        vec![system]
    }

    fn actions(&self, system: &System, actions: &mut Vec<Action>) {
        if !system.witness.broken.is_empty() || system.ledger.journals.iter().any(|it| it.len() > LONGEST_JOURNAL) {
            return;
        }
        let left = system.left;
        actions.extend(self.progress(system));
        for (worker, it) in system.workers.iter().enumerate() {
            actions.extend(it.faults(system).map(|next| Action::Work { worker, next }));
        }
        // Time matters only to an effect that has no outcome, and to steps that may grow too old.
        let is_open = |it: &CallRecord| it.effect().is_some() && it.ended.is_none();
        let time_matters = system.ledger.journals.iter().any(|journal| journal.run().calls().any(is_open));
        actions.extend((left.ticks > 0 && (time_matters || self.scenario.max_age.is_some())).then_some(Action::Tick));
        let may_drift = left.drifts > 0 && !system.is_driven(0) && reality::is_believed(&system.ledger.journals[0]);
        actions.extend(may_drift.then_some(Action::Drift));
        actions.extend(
            self.takers(system, false).filter(|_| left.reruns > 0).map(|(run, code)| Action::Rerun { run, code }),
        );
        actions.extend((0..system.workers.len()).filter(|_| left.crashes > 0).map(|worker| Action::Crash { worker }));
        let may_lapse = |run| left.freezes > 0 && system.is_driven(run);
        actions.extend(
            self.takers(system, true).filter(|it| may_lapse(it.0)).map(|(run, code)| Action::Usurp { run, code }),
        );
        for request in (0..system.target.on_the_way.len()).filter(|_| left.errors > 0) {
            actions.extend(
                [Response::Silence, Response::Declined, Response::ComeBack]
                    .map(|response| Action::Fail { request, response }),
            );
        }
        for run in 0..system.ledger.journals.len() {
            for intervention in people::interventions(system, run) {
                actions.push(Action::Person { run, intervention, lapsed: false });
                let minds_the_lease = matches!(
                    intervention,
                    Intervention::Look(_) | Intervention::Settle | Intervention::Cancel | Intervention::Edit(..)
                );
                actions.extend((minds_the_lease && may_lapse(run)).then_some(Action::Person {
                    run,
                    intervention,
                    lapsed: true,
                }));
            }
        }
    }

    fn next_state(&self, system: &System, action: Action) -> Option<System> {
        let mut next = system.clone();
        next.apply(&self.scenario, action)?;
        let mut notes = self.notes();
        for (run, journal) in next.ledger.journals.iter().enumerate() {
            let old = system.ledger.journals.get(run).map_or(0, |it| it.len().0 as usize);
            notes.reached.extend(journal.entries().skip(old).map(|it| it.event.kind()));
        }
        if action.is_progress() {
            notes.graph.add_move(hash_of(system), hash_of(&next));
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        macro_rules! witnessed {
            ($guarantee:literal) => {
                Property::always($guarantee, |_, system: &System| !system.witness.broken.contains($guarantee))
            };
        }
        vec![
            witnessed!("G2"),
            Property::always("G3", |check: &Self, system: &System| !system.target.paid_twice(check.scenario.once)),
            witnessed!("G4"),
            witnessed!("G5"),
            Property::always("G6", |_, system: &System| system.ledger.journals.iter().all(witness::is_valid)),
            witnessed!("G7"),
            witnessed!("G8"),
            witnessed!("G9"),
            witnessed!("reality"),
            witnessed!("freshness"),
            witnessed!("limits"),
            witnessed!("races"),
            witnessed!("signals"),
            witnessed!("timeouts"),
            witnessed!("patience"),
            witnessed!("no bug"),
            Property::always("G13", Self::never_stalls),
        ]
    }
}
