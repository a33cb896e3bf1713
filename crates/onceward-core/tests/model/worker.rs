//! A process that plays the agent under a lease. The core tells it what each call is, and what to do about it.
//!
//! Whatever another process could notice is a move of its own, so a crash or a freeze can come between any two.

use onceward_core::run::{
    Acquisition, Attempt, Call, CallKey, CallKind, CallRecord, Ending, Fact, Finding, Frame, Match, MaxAge, Move,
    Pairing, Progress, Replay, Report, Site, StepPolicy, Tries,
};
use onceward_core::{Epoch, Event, Failure, Millis, Outcome, Seq, Timestamp, Wait, WaitKind};
use serde_json::json;

use crate::ledger::{Derived, value};
use crate::reality::first_turn_to_reconcile;
use crate::scenario::{Flaw, Line, Scenario, TIMEOUT};
use crate::system::System;
use crate::target::Request;

#[derive(Clone, Default, Hash, PartialEq)]
pub(crate) struct Worker {
    pub(crate) run: usize,
    pub(crate) epoch: Epoch,
    pub(crate) timeline: Option<Seq>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) replay: Derived<Replay>,
    pub(crate) reconciles_from: Option<u64>,
    code: usize,
    line: usize,
    turn: Option<Frame>,
    /// The latest outcome.
    last: String,
    /// The length of the journal when it last heard from it.
    seen: Seq,
    /// The recorded call that its code has not made.
    diverged: Option<Seq>,
    paused: bool,
    /// The state of its loop.
    believed: Derived<u64>,
    looping: Derived<Option<Task>>,
}

/// An open call.
#[derive(Clone, Hash, PartialEq)]
pub(crate) struct Task {
    pub(crate) doing: Doing,
    pub(crate) call: Derived<Call>,
    pub(crate) record: Derived<Option<CallRecord>>,
    name: &'static str,
    tries: Tries,
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub(crate) enum Doing {
    Nothing,
    Keeping,
    AwaitingApproval,
    Held,
    Calling,
    Answered(Reply),
    LookedUp(Option<String>, Timestamp),
    EndingTurn,
    Reconciling(Option<u64>),
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub(crate) enum Reply {
    Paid,
    Declined,
    ComeBack,
    Silence,
}

impl Task {
    pub(crate) fn args(&self) -> String {
        self.call.0.args.text().trim_matches('"').to_owned()
    }

    fn has_ended(&self) -> bool {
        self.doing != Doing::Keeping && self.record.0.as_ref().is_some_and(|record| record.ended.is_some())
    }

    /// The time that it sleeps until.
    pub(crate) fn due(&self, scenario: &Scenario, now: Timestamp) -> Timestamp {
        let effect = self.record.0.as_ref().and_then(CallRecord::effect).filter(|_| self.doing == Doing::Nothing);
        match effect.map(|effect| effect.next_move(&scenario.policy(), self.tries, now)) {
            Some(Move::Attempt(due) | Move::Lookup(due)) => due,
            _ => now,
        }
    }
}

impl Worker {
    /// Takes the lease, if the core grants it, and replays as far as the record goes.
    pub(crate) fn acquire(
        scenario: &Scenario,
        system: &mut System,
        run: usize,
        code: usize,
        driven: bool,
    ) -> Option<Self> {
        let journal = &system.ledger.journals[run];
        let driven = driven || scenario.has(Flaw::WaitsForTheDead);
        let Ok(Acquisition::Lease(mut drafts)) = journal.run().acquire(&journal.id, driven, true) else { return None };
        drafts.retain(|it| !(scenario.has(Flaw::ExecutesOrphanedAttempts) && it.event.kind() == "effect.doubted"));
        system.ledger.append(run, drafts);
        let journal = &system.ledger.journals[run];
        let (state, timeline, seen) = (journal.run(), journal.rewound_at(), journal.len());
        let forgotten = |record: &CallRecord| scenario.has(Flaw::ForgetsSteps) && record.key.kind == CallKind::Step;
        let replay = Derived(Replay::new(state.calls().filter(|it| !forgotten(it)).cloned(), state.keep_before));
        let mut worker = Self { run, epoch: state.epoch, timeline, code, seen, replay, ..Self::default() };
        worker.reconciles_from = first_turn_to_reconcile(scenario, journal);
        system.witness.recovered(journal);
        worker.play(scenario, system);
        Some(worker)
    }

    /// Makes its next move for one open call, or for the run if there is none. Returns itself unless it has stopped.
    pub(crate) fn work(mut self, scenario: &Scenario, system: &mut System, at: usize) -> Option<Self> {
        let Some(task) = self.tasks.get(at).filter(|_| self.diverged.is_none()).cloned() else {
            return self.finish(scenario, system);
        };
        let (now, record) = (system.ledger.now, task.record.0.as_ref());
        let is_waiting = record.is_some_and(|record| record.open_wait().is_some());
        let max_age = scenario.max_age.filter(|_| !scenario.has(Flaw::IgnoresAge));
        let fact = match (&task.doing, task.call.0.key.kind) {
            (Doing::Keeping, _) => Fact::Kept { recorded: record?.seq },
            _ if task.has_ended() => return Some(self.deliver_due(scenario, system, at)),
            (_, CallKind::Effect) if record.is_some_and(|it| it.effect().is_some()) => {
                return self.carry_on_effect(scenario, system, at);
            }
            (_, CallKind::Step) => {
                let result = value(format!("{}({}){}", task.name, task.args(), self.epoch));
                Fact::Stepped { attempt: Attempt::Returned(result), took: Millis(0), policy: StepPolicy::default() }
            }
            (Doing::Held, _) => return self.park(scenario, system, Some(WaitKind::Held)),
            _ if self.paused => return self.park(scenario, system, None),
            (Doing::Reconciling(Some(balance)), _) => return self.reconcile(scenario, system, *balance),
            (Doing::Reconciling(None), _) => {
                self.tasks[at].doing = Doing::Reconciling(Some(system.target.balance()));
                return Some(self);
            }
            (Doing::AwaitingApproval, _) | (_, CallKind::Question) if is_waiting => {
                return self.park(scenario, system, None);
            }
            (_, CallKind::Question) => Fact::Await { schema: value(json!({"type": "boolean"})), deadline: None },
            (_, CallKind::Effect) => Fact::Begin {
                returns: None,
                namesakes: Vec::new(),
                loosely: None,
                awaits_approval: false,
                max_ages: Vec::from_iter(self.turn.zip(max_age).map(|(turn, ms)| MaxAge { turn, ms })),
                key: format!("{} {} {} {now:?} {:?}", self.run, self.epoch, self.line, self.turn),
                terms: scenario.policy().terms,
                once: scenario.once.then(|| "invoice".to_owned()),
                approval: scenario.approval,
            },
            (doing, _) => {
                let (version, schema) = (1, value(json!({"type": "integer"})));
                let state = value(if scenario.reconciles { self.believed.0 } else { 1 });
                match self.turn.filter(|_| *doing == Doing::EndingTurn).map(|turn| turn.index) {
                    None => Fact::LoopStarted { version, schema },
                    Some(0) => Fact::Checkpoint { turn: 0, state, version, schema },
                    Some(turn) => Fact::LoopCompleted { turn, result: value("done") },
                }
            }
        };
        self.report(scenario, system, at, fact)
    }

    fn carry_on_effect(mut self, scenario: &Scenario, system: &mut System, at: usize) -> Option<Self> {
        let (policy, now, task) = (scenario.policy(), system.ledger.now, &mut self.tasks[at]);
        let effect = task.record.0.as_ref()?.effect()?.clone();
        let (begun, error) = (effect.attempt, Failure::new("Error", ""));
        let fact = match (task.doing.clone(), effect.next_move(&policy, task.tries, now)) {
            (Doing::Answered(reply), _) => {
                let attempt = match reply {
                    Reply::Paid => Attempt::Returned(value(system.target.look_up(&effect.key))),
                    Reply::Declined => Attempt::Failed(error),
                    Reply::ComeBack => Attempt::Retry(error, None),
                    Reply::Silence => Attempt::Raised(error),
                };
                Fact::Attempted { begun, attempt }
            }
            (Doing::LookedUp(found, asked), _) => {
                let finding = found.map_or(Finding::NotHappened, |result| Finding::Happened(value(result)));
                task.tries.looked_up(&finding);
                Fact::LookedUp { begun, finding, asked, terms: policy.terms }
            }
            (Doing::Calling, _) => return Some(self),
            (_, Move::Attempt(due) | Move::Lookup(due)) if due > now => return Some(self),
            (_, Move::Execute) => {
                let journal = &system.ledger.journals[self.run];
                let holds = System::holds(journal, self.epoch);
                let lost_at = if holds || scenario.overdue { now } else { journal.at(begun).0.time } + TIMEOUT;
                task.doing = if now < lost_at { Doing::Calling } else { Doing::Answered(Reply::Silence) };
                if now < lost_at {
                    let place = (self.turn.map_or(0, |turn| turn.index), self.line);
                    let (run, epoch, key, args) = (self.run, self.epoch, effect.key, task.args());
                    system.target.send(Request { run, epoch, place, key, args, lost_at, abandoned: false });
                }
                return Some(self);
            }
            (_, Move::Withhold) => Fact::Attempted { begun, attempt: Attempt::Retry(error, None) },
            _ if self.paused => return self.park(scenario, system, None),
            (_, Move::Attempt(_)) => {
                task.tries.attempted();
                Fact::Again { after: begun }
            }
            (_, Move::Lookup(_)) => {
                task.doing = Doing::LookedUp(system.target.look_up(&effect.key), now);
                return Some(self);
            }
            (_, Move::GiveUp) => return self.park(scenario, system, Some(WaitKind::Held)),
            (_, Move::AwaitPerson | Move::Deliver) => return self.park(scenario, system, None),
        };
        self.report(scenario, system, at, fact)
    }

    fn report(mut self, scenario: &Scenario, system: &mut System, at: usize, fact: Fact) -> Option<Self> {
        let begins = matches!(fact, Fact::Begin { .. });
        let report = Report { call: self.tasks[at].call.0.clone(), fact, details: None };
        let taken = self.under_lease(scenario, system, |system| system.ledger.record(scenario, self.run, &report))?;
        self.hear(system)?;
        let task = &mut self.tasks[at];
        let has_begun = task.record.0.as_ref().is_some_and(|record| record.effect().is_some());
        task.doing = match (taken, begins && !has_begun) {
            (false, _) => Doing::Held,
            (true, true) => Doing::AwaitingApproval,
            (true, false) => Doing::Nothing,
        };
        if begins && has_begun {
            system.witness.began(
                scenario,
                &system.ledger.journals[self.run],
                system.target.balance(),
                system.ledger.now,
            );
            task.tries.attempted();
        }
        self.play(scenario, system);
        Some(self)
    }

    pub(crate) fn under_lease<T>(
        &self,
        scenario: &Scenario,
        system: &mut System,
        write: impl Fn(&mut System) -> T,
    ) -> Option<T> {
        let before = system.ledger.journals[self.run].clone();
        if !scenario.has(Flaw::SkipsTheLeaseCheck) {
            before.run().check_lease(&before.id, self.epoch).ok()?;
        }
        let written = write(system);
        if system.ledger.journals[self.run] != before {
            system.witness.wrote(System::holds(&before, self.epoch));
        }
        Some(written)
    }

    /// Takes in the journal's news. A cancelled run is given back.
    pub(crate) fn hear(&mut self, system: &mut System) -> Option<()> {
        let journal = system.ledger.journals[self.run].clone();
        if journal.run().cancelled.is_some() {
            system.ledger.append(self.run, journal.run().end(&Ending::Release, journal.len()).expect("it may end"));
            return None;
        }
        for record in journal.run().changed_since(self.seen) {
            self.replay.0.update(record.clone());
        }
        for task in &mut self.tasks {
            task.record.0 = journal.run().find(&task.call.0.key).cloned().or(task.record.0.take());
            task.record.0.iter().for_each(|record| self.replay.0.enqueue(record));
        }
        (self.seen, self.paused) = (journal.len(), journal.run().paused.is_some());
        Some(())
    }

    fn finish(self, scenario: &Scenario, system: &mut System) -> Option<Self> {
        match self.diverged {
            Some(_) if scenario.has(Flaw::HidesDivergence) => self.park(scenario, system, None),
            Some(_) => self.park(scenario, system, Some(WaitKind::Diverged)),
            None => {
                let ending = Ending::Finish(Outcome::Result(value(self.last.as_str())));
                self.end(scenario, system, &ending)
            }
        }
    }

    fn park(self, scenario: &Scenario, system: &mut System, own: Option<WaitKind>) -> Option<Self> {
        let waits = own.map(|kind| Wait::new(kind, "call", self.diverged.unwrap_or_default(), json!({})));
        let ending = Ending::Park { waits: waits.into_iter().collect(), seen: self.seen };
        self.end(scenario, system, &ending)
    }

    fn end(mut self, scenario: &Scenario, system: &mut System, ending: &Ending) -> Option<Self> {
        let came_too_late = self.under_lease(scenario, system, |system| {
            let journal = &system.ledger.journals[self.run];
            let drafts = journal.run().end(ending, journal.len()).expect("it may end");
            let dropped = drafts.is_empty();
            system.ledger.append(self.run, drafts);
            dropped
        })?;
        came_too_late.then(|| self.hear(system))??;
        self.play(scenario, system);
        Some(self)
    }

    fn deliver_due(mut self, scenario: &Scenario, system: &mut System, at: usize) -> Self {
        let ended = self.tasks[at].record.0.as_ref().and_then(|record| record.ended.as_ref());
        if ended.is_some_and(|it| self.replay.0.is_due(self.turn, it.seq)) || scenario.has(Flaw::DeliversInAnyOrder) {
            self.deliver(system, at);
            self.play(scenario, system);
        }
        self
    }

    fn deliver(&mut self, system: &mut System, at: usize) {
        let task = self.tasks.remove(at);
        let ended = task.record.0.as_ref().and_then(|record| record.ended.as_ref()).expect("it has ended");
        self.replay.0.dequeue(task.call.0.key.site.frame, ended.seq);
        self.replay.0.close(&task.call.0.key.site);
        self.believed.0 += u64::from(task.name == "pay" && matches!(ended.outcome, Outcome::Result(_)));
        self.last = match &ended.outcome {
            Outcome::Result(result) => result.text().trim_matches('"').to_owned(),
            Outcome::Error(error) => error.class.clone(),
        };
        let place = (self.turn.map(|turn| turn.index), self.line, self.tasks.len());
        system.witness.delivered(&system.ledger.journals[self.run], self.timeline, (self.code, place), &task, ended);
    }

    /// Runs the agent's own code, until it needs something of the ledger or the target.
    pub(crate) fn play(&mut self, scenario: &Scenario, system: &mut System) {
        let code = scenario.code[self.code];
        while self.diverged.is_none() {
            match self.tasks.as_slice() {
                [task] if task.has_ended() => {
                    if task.call.0.key.kind == CallKind::Loop {
                        (self.line, self.turn) = (code.len(), None);
                    }
                    self.deliver(system, 0);
                }
                [Task { doing: Doing::Nothing, record: Derived(Some(record)), .. }] => {
                    let Progress::Loop(turns) = &record.progress else { return };
                    if self.reconciles_from.is_some_and(|first| first <= turns.turn) {
                        self.tasks[0].doing = Doing::Reconciling(None);
                        return;
                    }
                    self.believed.0 = turns.state.text().parse().unwrap_or_default();
                    self.turn = Some(Frame { of: record.seq, index: turns.turn });
                    self.last = turns.state.text().trim_matches('"').to_owned();
                    self.line = code.iter().take_while(|line| **line != Line::Loop).count() + 1;
                    self.looping.0 = self.tasks.pop();
                }
                [] if self.line == code.len() => {
                    self.diverged = self.replay.0.unclaimed_effect(self.turn);
                    self.tasks.extend(self.looping.0.take().map(|task| Task { doing: Doing::EndingTurn, ..task }));
                    return;
                }
                [] => {
                    let calls: &[_] = match code[self.line] {
                        Line::Step(name, prompt) => &[(CallKind::Step, name, prompt)],
                        Line::Race => &[(CallKind::Step, "hare", ""), (CallKind::Step, "tortoise", "")],
                        Line::Ask => &[(CallKind::Question, "ask", "")],
                        Line::Pay => &[(CallKind::Effect, "pay", "")],
                        Line::Loop => &[(CallKind::Loop, "loop", "")],
                    };
                    calls.iter().for_each(|call| self.open(scenario, system, *call));
                    self.line += 1;
                }
                _ => return,
            }
        }
    }

    fn open(&mut self, scenario: &Scenario, system: &mut System, (kind, name, prompt): (CallKind, &'static str, &str)) {
        let args = if kind == CallKind::Loop { value(0) } else { value(format!("{prompt}{}", self.last)) };
        let site = Site { name: name.to_owned(), frame: self.turn, scope: Vec::new(), undoes: None, strand: None };
        let (key, position) = self.replay.0.open(CallKey::first(kind, site, &args).expect("it has a digest"), &[]);
        let by_position = scenario.has(Flaw::MatchesByPosition);
        let pairing = if by_position { Pairing::Keep } else { Pairing::Exact };
        let (doing, record) = match self.replay.0.claim(&key, position, pairing) {
            Match::Kept(record) if !by_position => (Doing::Keeping, Some(*record)),
            Match::Kept(record) | Match::Recorded(record) => (Doing::Nothing, Some(*record)),
            Match::Contested(_) => panic!("no call here is adopted"),
            Match::Unmatched => {
                self.diverged = self.replay.0.obstacle(&key).filter(|_| !scenario.has(Flaw::TakesChangedCallsAsNew));
                (Doing::Nothing, None)
            }
        };
        let call = Call { key, ordered: true, overlapped: false, made_after: None, args };
        let journal = &system.ledger.journals[self.run];
        if kind == CallKind::Step && record.is_none() && self.diverged.is_none() {
            let recorded = |event: &Event| matches!(event, Event::StepCompleted { call: Some(it), .. } if *it == call);
            system
                .witness
                .executed(System::holds(journal, self.epoch) && journal.timeline().any(|it| recorded(&it.event)));
        }
        self.tasks.push(Task { doing, call: Derived(call), record: Derived(record), name, tries: Tries::default() });
    }
}
