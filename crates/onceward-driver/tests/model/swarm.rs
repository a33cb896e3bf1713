//! G10 and G11. A parent starts two children, awaits both, and hands off. Each child makes one call under the budget.
//!
//! A worker decides from the journal as it last saw it, and acts on the journal as it is. Reserving for a call,
//! executing it and paying for it are three actions.

use onceward_core::account::Account;
use onceward_core::run::{
    Acquisition, Attempt, Bill, Call, CallKey, CallKind, EffectPolicy, Ending, Fact, Keys, LedgerEffect, Phase, Report,
    ReportDetails, Ruling, Run, Site, StepPolicy, Task,
};
use onceward_core::{Budget, Cost, Draft, Epoch, Event, Fold, Millis, Outcome, Seq, Timestamp, Usage, Value, Wait};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::ledger::{Derived, Ledger, value};

const CEILING: Cost = Cost::new(onceward_core::Usd::ZERO, 4).with_calls(1);
/// What a call really uses.
const USED: u64 = 3;
/// The budget, and each top-up. It covers one ceiling at a time.
const TOKENS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    IgnoresReservations,
    RefundsTheDead,
    RepeatsLedgerEffects,
    ParksUnseeing,
}

struct Swarm(Option<Flaw>);

#[derive(Clone, Hash, PartialEq)]
struct Worker {
    run: usize,
    epoch: Epoch,
    seen: Seq,
    /// Its reservation, and whether the call has executed.
    attempt: Option<(Seq, bool)>,
}

#[derive(Clone, Default, Hash, PartialEq)]
struct World {
    ledger: Ledger,
    account: Derived<Account>,
    workers: Vec<Worker>,
    /// How many more crashes, freezes and lost replies there may be.
    faults: u8,
    /// The tokens that have been granted, and those that calls have used, as counted outside.
    granted: u64,
    used: u64,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Take(usize),
    /// Takes a run whose holder is frozen.
    Usurp(usize),
    Work(usize),
    /// The same, but the worker does not hear the reply, and will ask again.
    WorkUnheard(usize),
    Crash(usize),
    TopUp,
}

fn task(agent: &str) -> Task {
    Task { agent: agent.to_owned(), ..Task::default() }
}

fn call(kind: CallKind, args: Value) -> Call {
    let site = Site { name: format!("{kind:?}"), frame: None, scope: Vec::new(), undoes: None, strand: None };
    let key = CallKey::first(kind, site, &args).expect("it has a digest");
    Call { key, ordered: false, overlapped: false, made_after: None, args }
}

fn outcome(run: &Run, call: &Call) -> Option<Value> {
    match &run.find(&call.key)?.ended.as_ref()?.outcome {
        Outcome::Result(result) => Some(result.clone()),
        Outcome::Error(error) => panic!("nothing here fails, and yet: {error:?}"),
    }
}

impl World {
    fn run(&self, run: usize) -> &Run {
        self.ledger.journals[run].run()
    }

    fn is_driven(&self, run: usize) -> bool {
        let holds = |worker: &Worker| worker.run == run && worker.epoch == self.run(run).epoch;
        self.run(run).phase == Phase::Leased && self.workers.iter().any(holds)
    }

    fn count(&self, kind: &str) -> usize {
        self.ledger.journals.iter().flat_map(|it| it.entries()).filter(|entry| entry.event.kind() == kind).count()
    }

    fn book(&mut self, event: Option<Event>) {
        let entry = event.map(|event| Draft::from(event).stamp(Seq(0), Timestamp(0), "actor", "principal"));
        entry.inspect(|entry| self.account.0.apply(entry).expect("it can happen to a budget"));
    }

    /// Appends a reservation or a charge, to the run and to the budget.
    fn meter(&mut self, run: usize, draft: Draft, reserved: Cost) -> Seq {
        let seq = self.ledger.journals[run].len();
        self.ledger.append(run, [draft]);
        let journal = &self.ledger.journals[run];
        self.book(self.account.0.follow(&journal.id, &journal.at(seq).0, reserved, true));
        seq
    }

    /// Returns whether the report was news.
    fn report(&mut self, run: usize, call: &Call, fact: Fact, ledger_effect: Option<LedgerEffect>) -> bool {
        let report = Report {
            call: call.clone(),
            fact,
            details: Some(Box::new(ReportDetails { ledger_effect, ..ReportDetails::default() })),
        };
        let ruling = self.run(run).rule(&report, &Keys::default(), self.ledger.now).expect("the report fits");
        let Ruling::Write(drafts) = ruling else { return false };
        self.ledger.append(run, drafts);
        true
    }

    fn end(&mut self, run: usize, ending: &Ending) {
        let journal = &self.ledger.journals[run];
        self.ledger.append(run, journal.run().end(ending, journal.len()).expect("it may end"));
        if run > 0 {
            self.tell_parent(run, true);
        }
    }

    fn tell_parent(&mut self, child: usize, has_just_ended: bool) {
        let id = &self.ledger.journals[child].id;
        let drafts = self.run(child).ending(id).map(|outcome| self.run(0).hear(id, &outcome, has_just_ended));
        self.ledger.append(0, drafts.unwrap_or_default());
    }
}

impl Swarm {
    fn take(&self, world: &mut World, run: usize) -> Option<()> {
        let id = world.ledger.journals[run].id.clone();
        let Ok(Acquisition::Lease(drafts)) = world.run(run).acquire(&id, false, false) else { return None };
        let is_refunded = self.0 == Some(Flaw::RefundsTheDead) && world.account.0.forfeit(&id).is_some();
        let refund = Event::BudgetForfeited { run: id.clone(), spent: world.account.0.spent - CEILING };
        world.book(if is_refunded { Some(refund) } else { world.account.0.forfeit(&id) });
        world.ledger.append(run, drafts);
        let (epoch, seen) = (world.run(run).epoch, world.ledger.journals[run].len());
        world.workers.push(Worker { run, epoch, seen, attempt: None });
        Some(())
    }

    fn work(&self, world: &mut World, at: usize, is_heard: bool) {
        let mut worker = world.workers.remove(at);
        let journal = world.ledger.journals[worker.run].clone();
        match worker.attempt {
            // Executing needs no lease: a frozen worker does it when it wakes.
            Some((reservation, false)) => (worker.attempt, world.used) = (Some((reservation, true)), world.used + USED),
            _ if journal.run().check_lease(&journal.id, worker.epoch).is_err() => return,
            _ if worker.run == 0 => self.be_parent(world, &journal.at(Seq(worker.seen.0 - 1)).1, worker.seen),
            _ => self.be_child(world, &mut worker),
        }
        if is_heard {
            worker.seen = world.ledger.journals[worker.run].len();
        }
        if world.run(worker.run).phase == Phase::Leased {
            world.workers.insert(at, worker);
        }
    }

    fn be_parent(&self, world: &mut World, known: &Run, seen: Seq) {
        if known.agent == "writer" {
            return world.end(0, &Ending::Finish(Outcome::Result(value("written"))));
        }
        let mut spawns = (1..=2).map(|child| call(CallKind::Effect, value(child)));
        if let Some(spawn) = spawns.find(|spawn| outcome(known, spawn).is_none()) {
            let terms = EffectPolicy::default().terms;
            let begin = Fact::Begin {
                approval_terms: Default::default(),
                returns: None,
                namesakes: Vec::new(),
                loosely: None,
                awaits_approval: false,
                max_ages: Vec::new(),
                key: "key".to_owned(),
                terms,
                once: None,
                approval: false,
            };
            let is_news = world.report(0, &spawn, begin, Some(LedgerEffect::Spawn(task("child"))));
            if is_news || self.0 == Some(Flaw::RepeatsLedgerEffects) {
                let (child, opened) = (world.ledger.add(Seq(0)), world.run(0).find(&spawn.key).map(|it| it.seq));
                let [parent, id] = [0, child].map(|run| world.ledger.journals[run].id.clone());
                let (started, noted) = world.run(0).spawn(&parent, &id, &task("child")).expect("the task is valid");
                let done = opened
                    .filter(|_| is_news)
                    .map(|it| world.run(0).done(it, onceward_core::Outcome::Result(value(id.as_str()))));
                world.ledger.append(child, [started]);
                world.ledger.append(0, [noted].into_iter().chain(done));
            }
            return;
        }
        let mut joins = (1..=2).map(|child| (child, call(CallKind::Child, value(format!("r{child}")))));
        match joins.find(|(_, join)| outcome(known, join).is_none()) {
            None => world.end(0, &Ending::HandOff(task("writer"))),
            Some((_, join)) if known.find(&join.key).is_some() => {
                let seen = if self.0 == Some(Flaw::ParksUnseeing) { world.ledger.journals[0].len() } else { seen };
                world.end(0, &Ending::Park { waits: Vec::new(), seen });
            }
            Some((child, join)) => {
                world.report(0, &join, Fact::Await { schema: Value::default(), deadline: None }, None);
                world.tell_parent(child, false);
            }
        }
    }

    fn be_child(&self, world: &mut World, worker: &mut Worker) {
        let (run, think) = (worker.run, call(CallKind::Step, value("")));
        if let Some(result) = outcome(world.run(run), &think) {
            return world.end(run, &Ending::Finish(Outcome::Result(result)));
        }
        if let Some((reservation, _)) = worker.attempt.take() {
            let usage = Usage::new(None, Some(USED));
            let bill = Bill { reservation: Some(reservation), usage, ..Bill::default() };
            let (charged, reserved) = world.run(run).charge("think", &bill, false).expect("the reservation is open");
            world.meter(run, charged, reserved);
            let (attempt, policy) = (Attempt::Returned(value(run)), StepPolicy::default());
            world.report(run, &think, Fact::Stepped { attempt, took: Millis(0), policy }, None);
            return;
        }
        let (account, journals) = (&world.account.0, &world.ledger.journals);
        let is_live = |id: &_| journals.iter().position(|it| it.id == *id).is_some_and(|run| world.is_driven(run));
        if account.lacks(CEILING, |_| self.0 == Some(Flaw::IgnoresReservations)).is_none() {
            worker.attempt =
                Some((world.meter(run, world.run(run).reserve("think", CEILING, false), Cost::default()), false));
        } else if let Some(thing) = account.lacks(CEILING, is_live) {
            let waits: Vec<Wait> = vec![account.wait(&journals[0].id, thing, CEILING)];
            let (awaited, seen) = (Event::BudgetAwaited { run: journals[run].id.clone() }, journals[run].len());
            world.book(Some(awaited));
            world.end(run, &Ending::Park { waits, seen });
        }
    }

    fn apply(&self, world: &mut World, action: Action) -> Option<()> {
        if matches!(action, Action::Usurp(_) | Action::WorkUnheard(_) | Action::Crash(_)) {
            world.faults = world.faults.checked_sub(1)?;
        }
        match action {
            Action::Take(run) | Action::Usurp(run) => self.take(world, run)?,
            Action::Work(at) => self.work(world, at, true),
            Action::WorkUnheard(at) => self.work(world, at, false),
            Action::Crash(at) => drop(world.workers.remove(at)),
            Action::TopUp => {
                let (raised, waiting) = world.account.0.top_up(budget()).expect("tokens are limited");
                let is_waiting = |run: &usize| waiting.contains(&world.ledger.journals[*run].id);
                let waiting: Vec<_> = (0..world.ledger.journals.len()).filter(is_waiting).collect();
                // Nobody tops up a budget that no run waits for.
                waiting.first()?;
                world.book(Some(raised));
                world.granted += TOKENS;
                waiting.into_iter().for_each(|run| world.ledger.append(run, world.run(run).topped_up()));
            }
        }
        world.workers.sort_by_key(|worker| (worker.run, worker.epoch));
        Some(())
    }

    /// Each child is started once, the run is handed off once with the right results, and nothing stops short of that.
    fn hands_off_once(&self, world: &World) -> bool {
        let mut actions = Vec::new();
        self.actions(world, &mut actions);
        let is_progress = |action: &Action| matches!(action, Action::Take(_) | Action::Work(_) | Action::TopUp);
        let can_go_on = || actions.into_iter().filter(is_progress).any(|it| self.next_state(world, it).is_some());
        let is_right = |child: usize| {
            let heard = outcome(world.run(0), &call(CallKind::Child, value(format!("r{child}"))));
            heard.is_none_or(|result| result == value(child) && world.run(child).is_over())
        };
        let is_once = world.ledger.journals.len() <= 3 && world.count("run.handed_off") <= 1;
        is_once && (1..=2).all(is_right) && (world.count("run.completed") == 3 || can_go_on())
    }
}

fn budget() -> Budget {
    Budget::default().with_tokens(TOKENS)
}

impl Model for Swarm {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let mut world = World { faults: 1 + crate::depth(), granted: TOKENS, ..World::default() };
        world.ledger.add(Seq(0));
        let planner = Task { budget: Some(budget()), ..task("planner") };
        let started = Run::default().start(&world.ledger.journals[0].id, &planner).expect("the run is new");
        world.ledger.append(0, started);
        world.book(Some(Event::BudgetSet { limit: budget() }));
        vec![world]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        let due = (0..world.ledger.journals.len()).filter(|run| world.run(*run).due().is_some());
        let take = |run| if world.is_driven(run) { Action::Usurp(run) } else { Action::Take(run) };
        actions.extend(due.filter(|_| world.workers.len() < 3).map(take));
        for at in 0..world.workers.len() {
            actions.extend([Action::Work(at), Action::WorkUnheard(at), Action::Crash(at)]);
        }
        actions.push(Action::TopUp);
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut next = world.clone();
        self.apply(&mut next, action)?;
        (next != *world).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("G10", |_, world: &World| world.used <= world.granted),
            Property::always("G11", Self::hands_off_once),
            Property::sometimes("a top-up is needed", |_, world: &World| world.granted > TOKENS),
        ]
    }
}

#[test]
fn budgets_hold_and_hand_offs_happen_once() {
    let checker = Swarm(None).checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    let found: Vec<_> = checker.discoveries().into_iter().map(|(name, path)| (name, path.into_actions())).collect();
    assert!(matches!(found[..], [("a top-up is needed", _)]), "{found:?}");
    println!("swarms: {} states", checker.unique_state_count());
}

#[test]
fn the_checker_catches_each_flaw() {
    use Flaw::*;
    let flaws =
        [(IgnoresReservations, "G10"), (RefundsTheDead, "G10"), (RepeatsLedgerEffects, "G11"), (ParksUnseeing, "G11")];
    for (flaw, guarantee) in flaws {
        let until = HasDiscoveries::AnyOf([guarantee].into());
        let checker = Swarm(Some(flaw)).checker().finish_when(until).spawn_dfs().join();
        assert!(checker.discovery(guarantee).is_some(), "{flaw:?} was missed");
    }
}
