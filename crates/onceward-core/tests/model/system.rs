//! The whole system as a state machine, and the guarantees as properties of its states.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Mutex;

use onceward_core::run::{CallRecord, Finding, Phase, Run, Stage, Status};
use onceward_core::{Epoch, Millis, Seq, Wait, WaitKind};
use stateright::{Model, Property};

use crate::ledger::{Journal, Ledger, validate, value};
use crate::people::{self, Intervention, Sighting};
use crate::reality;
use crate::scenario::{Allowance, Scenario, TIMEOUT, spend};
use crate::target::{Request, Target};
use crate::witness::{self, Witness};
use crate::worker::{Doing, Reply, Worker};

/// Faults are bounded, so a journal that grows past this is going round in circles.
const LONGEST_JOURNAL: Seq = Seq(64);

#[derive(Clone, Default, Hash, PartialEq)]
pub(crate) struct System {
    pub(crate) ledger: Ledger,
    pub(crate) target: Target,
    pub(crate) left: Allowance,
    pub(crate) sighting: Option<Sighting>,
    pub(crate) witness: Witness,
    workers: Vec<Worker>,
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
        task: usize,
    },
    Arrive {
        request: usize,
    },
    Sleep,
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
        reply: Reply,
    },
    /// If `lapsed`, the lease has run out while its holder lives on.
    Person {
        run: usize,
        intervention: Intervention,
        lapsed: bool,
    },
}

impl System {
    /// Whether the latest entry about a lease is the one that granted `epoch`.
    pub(crate) fn holds(journal: &Journal, epoch: Epoch) -> bool {
        let endings = ["run.released", "run.parked", "run.completed", "run.failed", "run.edited", "run.forked"];
        let latest =
            journal.entries().rfind(|it| it.event.kind() == "run.leased" || endings.contains(&it.event.kind()));
        latest.is_some_and(|entry| entry.event.kind() == "run.leased" && entry.epoch == Some(epoch))
    }

    pub(crate) fn is_driven(&self, run: usize) -> bool {
        self.workers.iter().any(|it| it.run == run && Self::holds(&self.ledger.journals[run], it.epoch))
    }

    /// Whether a request of `run` is on its way, or could still be sent in time.
    pub(crate) fn may_yet_arrive(&self, run: usize) -> bool {
        let journal = &self.ledger.journals[run];
        let could_send = |worker: &Worker| {
            let unsent = worker.tasks.iter().filter(|task| task.doing == Doing::Nothing);
            unsent.filter_map(|task| task.record.0.as_ref().and_then(CallRecord::effect)).any(|effect| {
                let in_time = self.ledger.now < journal.at(effect.attempt).0.time + TIMEOUT;
                matches!(effect.stage, Stage::InFlight { .. }) && (in_time || Self::holds(journal, worker.epoch))
            })
        };
        self.target.on_the_way.iter().any(|it| it.run == run)
            || self.workers.iter().any(|it| it.run == run && could_send(it))
    }

    /// Whether anybody who looks for work would take the run up.
    fn is_due(&self, run: usize) -> bool {
        let state = self.ledger.journals[run].run();
        matches!(state.phase, Phase::Queued | Phase::Leased) || state.standing().status == Status::Queued
    }

    fn reply(&mut self, request: &Request, reply: Reply) {
        let senders = self.workers.iter_mut().filter(|it| (it.run, it.epoch) == (request.run, request.epoch));
        for task in senders.flat_map(|worker| &mut worker.tasks).filter(|task| task.doing == Doing::Calling) {
            task.doing = Doing::Answered(reply);
        }
    }

    /// Lets a unit of time pass. Those who wait for requests that are lost in it time out.
    fn tick(&mut self) {
        self.ledger.now = self.ledger.now + Millis(1);
        let now = self.ledger.now;
        for lost in self.target.on_the_way.extract_if(.., |it| it.lost_at <= now).collect::<Vec<_>>() {
            self.reply(&lost, Reply::Silence);
        }
    }

    fn acquire(&mut self, scenario: &Scenario, run: usize, code: usize, driven: bool) -> Option<()> {
        Worker::acquire(scenario, self, run, code, driven).map(|worker| self.workers.push(worker))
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
            Action::Work { worker, task } => {
                let worker = self.workers.remove(worker).work(scenario, self, task);
                self.workers.extend(worker);
            }
            Action::Arrive { request } => {
                let request = self.target.on_the_way.remove(request);
                if !request.abandoned {
                    self.reply(&request, Reply::Paid);
                }
                self.target.receive(request, scenario.keyed, self.ledger.now);
            }
            Action::Fail { request, reply } => {
                spend(&mut self.left.errors)?;
                let request = Some(self.target.on_the_way.remove(request)).filter(|it| !it.abandoned)?;
                self.reply(&request, reply);
                if reply == Reply::Silence {
                    self.target.send(Request { abandoned: true, ..request });
                }
            }
            Action::Sleep => self.tick(),
            Action::Tick => spend(&mut self.left.ticks).map(|()| self.tick())?,
            Action::Drift => spend(&mut self.left.drifts).map(|()| self.target.drift += 10)?,
            Action::Crash { worker } => spend(&mut self.left.crashes).map(|()| drop(self.workers.remove(worker)))?,
            Action::Person { run, intervention, lapsed } => {
                if lapsed {
                    spend(&mut self.left.freezes)?;
                }
                self.act(scenario, run, intervention, self.is_driven(run) && !lapsed)?;
            }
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
    /// The kinds of entry that have been written.
    pub(crate) reached: Mutex<BTreeSet<&'static str>>,
}

impl Check {
    /// What happens by itself, with no fault and no person.
    fn progress(&self, system: &System) -> Vec<Action> {
        let (mut actions, now) = (Vec::new(), system.ledger.now);
        for (worker, it) in system.workers.iter().enumerate() {
            actions.extend((0..it.tasks.len().max(1)).map(|task| Action::Work { worker, task }));
        }
        if system.workers.iter().flat_map(|it| &it.tasks).any(|task| task.due(&self.scenario, now) > now) {
            actions.push(Action::Sleep);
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

    fn never_stalls(&self, system: &System) -> bool {
        let journals = &system.ledger.journals;
        let is_explained = |journal: &Journal| {
            let waits = journal.run().waits(false);
            let is_over = journal.run().check_unfinished(&journal.id).is_err();
            is_over || (!waits.is_empty() && waits.iter().all(|wait| can_be_ended(journal, wait)))
        };
        let moves = |action| self.next_state(system, action).is_some();
        journals.iter().all(|journal| journal.len() <= LONGEST_JOURNAL)
            && (self.progress(system).into_iter().any(moves)
                || (system.workers.is_empty() && journals.iter().all(is_explained)))
    }
}

/// Whether the core would accept what the wait tells people to do.
fn can_be_ended(journal: &Journal, wait: &Wait) -> bool {
    let (run, id): (&Run, _) = (journal.run(), &journal.id);
    match wait.kind {
        WaitKind::Question => matches!(run.answer(&wait.id, &value(true), None, validate), Ok(Some(_))),
        WaitKind::Doubt => run.settle(id, &wait.id, &Finding::NotHappened, false, crate::ledger::validate).is_ok(),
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
                [Reply::Silence, Reply::Declined, Reply::ComeBack].map(|reply| Action::Fail { request, reply }),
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
        for (run, journal) in next.ledger.journals.iter().enumerate() {
            let old = system.ledger.journals.get(run).map_or(0, |it| it.len().0 as usize);
            self.reached
                .lock()
                .expect("no thread has panicked")
                .extend(journal.entries().skip(old).map(|it| it.event.kind()));
        }
        (next != *system).then_some(next)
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
            Property::always("G13", Self::never_stalls),
        ]
    }
}
