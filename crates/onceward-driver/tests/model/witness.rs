//! Remembers what was promised and what was seen, and notes each guarantee that is broken.
//!
//! It goes by the entries and by what the agent got, and asks neither the fold nor the driver.

use std::collections::{BTreeMap, BTreeSet};

use onceward_core::run::Replay;
use onceward_core::{Entry, Event, Failure, Seq, Timestamp, Value, Wait};

use crate::agent::Path;
use crate::ledger::{Journal, Ledger, hash_of, text};
use crate::reality::Grounds;
use crate::scenario::{Line, Scenario};
use crate::sdk::{Call, Doing};
use crate::worker::Worker;

/// Keys and values are hashes, which are cheap to copy. A *timeline* is a run between two times that it went back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Witness {
    pub(crate) broken: BTreeSet<&'static str>,
    /// For a timeline and the entry that opened a call: what people were told had been accepted for that call, and the
    /// guarantee behind that.
    promised: BTreeMap<u64, (u64, &'static str)>,
    /// For a timeline, a version of the code, a frame and a number: the outcome that came so many-th in that frame.
    handed: BTreeMap<u64, u64>,
}

impl Witness {
    pub(crate) fn expect(&mut self, guarantee: &'static str, holds: bool) {
        self.broken.extend((!holds).then_some(guarantee));
    }

    /// A step is about to execute.
    pub(crate) fn executed(&mut self, journal: &Journal, worker: &Worker, at: Path) {
        let Some(opened) = opening(journal, &worker.calls[&at]).filter(|_| journal.is_held_by(worker.epoch)) else {
            return;
        };
        let has_ended = journal.timeline().find_map(|entry| match &entry.event {
            Event::RunRetried { steps, .. } if steps.contains(&opened.seq) => Some(false),
            Event::StepCompleted { .. } | Event::StepFailed { .. } if call_of(entry) == opened.seq => Some(true),
            _ => None,
        });
        self.expect("G2", has_ended != Some(true));
    }

    /// An effect has begun, while the target had this `balance`.
    pub(crate) fn began(&mut self, scenario: &Scenario, journal: &Journal, balance: u64, now: Timestamp) {
        let Grounds { belief, read } = Grounds::of(journal);
        self.expect("reality", !scenario.reconciles || belief.is_none_or(|belief| belief == balance));
        self.expect("freshness", read.zip(scenario.max_age).is_none_or(|(read, age)| read.until(now) <= age));
    }

    /// An effect's request is being sent. Its approval must not have come after a timeout that was on record.
    pub(crate) fn sent(&mut self, journal: &Journal) {
        let approved = journal.entries().find(|it| matches!(it.event, Event::QuestionAnswered { .. }));
        let timeout =
            journal.entries().take_while(|it| Some(it.seq) < approved.map(|it| it.seq)).find_map(|entry| match &entry
                .event
            {
                Event::TimerStarted { deadline, call: Some(call) } if call.key.site.name == Replay::PLAIN_TIMER => {
                    Some(*deadline)
                }
                _ => None,
            });
        self.expect("timeouts", approved.zip(timeout).is_none_or(|(approved, timeout)| approved.time < timeout));
    }

    pub(crate) fn recovered(&mut self, journal: &Journal) {
        self.expect("G7", journal.reloaded().as_ref() == Some(journal.run()));
    }

    /// The run has just parked as diverged. Code that has not changed must be tried again, with more grace each time.
    pub(crate) fn diverged(&mut self, scenario: &Scenario, journal: &Journal, wait: &Wait) {
        if scenario.code.len() > 1 || journal.timeline().any(|it| it.event.rewind().is_some()) {
            return;
        }
        let this_lease = journal.entries().rev().skip_while(|it| it.event.kind() != "run.leased");
        let previous_lease = this_lease.skip(1).take_while(|it| it.event.kind() != "run.leased");
        let parked_for =
            previous_lease.flat_map(|it| if let Event::RunParked { waits } = &it.event { &waits[..] } else { &[] });
        let before = parked_for.filter_map(|it| it.detail["tries"].as_u64()).max();
        self.expect("patience", wait.detail["deadline"].is_u64() && wait.detail["tries"].as_u64() > before);
    }

    /// A worker has done all that it can at once. No map may have more items executing than its limit.
    pub(crate) fn settled(&mut self, worker: &Worker) {
        for (map, call) in &worker.calls {
            let Line::Map { limit, .. } = call.line.0 else { continue };
            let is_executing = |(at, it): &(&Path, &Call)| at.is_inside(map.parent()) && it.doing != Doing::Nothing;
            self.expect("limits", worker.calls.iter().filter(is_executing).count() <= limit);
        }
    }

    /// A person has been told that `call` now has this answer or result.
    pub(crate) fn accepted(&mut self, journal: &Journal, call: Seq, given: &Value, guarantee: &'static str) {
        let (call, given) = (hash_of((&journal.id, journal.rewound_at(), call)), hash_of(text(given)));
        let (first, guarantee) = *self.promised.entry(call).or_insert((given, guarantee));
        self.expect(guarantee, first == given);
    }

    /// The agent is being given the outcome of the call `at`.
    pub(crate) fn delivered(&mut self, ledger: &Ledger, worker: &Worker, at: Path, outcome: &Result<String, Failure>) {
        let (journal, call, task) = (&ledger.journals[worker.run], &worker.calls[&at], &worker.tasks[&at.parent()]);
        let place = (worker.code, task.frame, task.turn, worker.tasks[&task.frame].handed);
        let got = hash_of((at, outcome.as_ref().map_err(|error| &error.class)));
        let first = *self.handed.entry(hash_of((&journal.id, worker.timeline, place))).or_insert(got);
        self.expect("G7", first == got);

        let (Ok(result), opened) = (outcome, opening(journal, call)) else { return };
        let promised = opened.and_then(|it| self.promised.get(&hash_of((&journal.id, worker.timeline, it.seq))));
        if let Some((given, guarantee)) = promised.filter(|_| !matches!(call.line.0, Line::Pay | Line::Loop)).copied() {
            self.expect(guarantee, given == hash_of(result));
        }
        match call.line.0 {
            Line::Step(..) | Line::Pay => self.expect("G9", is_its_own(journal, call, result)),
            Line::Map { items, .. } => {
                let numbers = result.split(';').map(|it| it.split_once(':').and_then(|it| it.0.parse().ok()));
                self.expect("G9", numbers.eq((0..items.len()).map(Some)));
            }
            Line::First(_) => {
                let due = opened.and_then(|race| due_to_win(journal, race.seq));
                self.expect("races", due.is_none_or(|index| result.starts_with(&format!("{index}:"))));
            }
            Line::Receive => self.expect("signals", *result == worker.signals.to_string()),
            Line::Sleep(span) => self.expect("timeouts", opened.is_some_and(|it| it.time + span <= ledger.now)),
            _ => {}
        }
    }
}

fn call_of(entry: &Entry) -> Seq {
    entry.settles.unwrap_or(entry.seq)
}

fn is_the_same(recorded: &onceward_core::run::Call, call: &Call) -> bool {
    let site = &recorded.key.site;
    site.name == call.name.0 && site.frame == call.frame && text(&recorded.args) == call.args
}

/// The entry that opened a call.
fn opening<'a>(journal: &'a Journal, call: &Call) -> Option<&'a Entry> {
    journal.timeline().find(|it| it.settles.is_none() && it.event.call().is_some_and(|it| is_the_same(it, call)))
}

/// Whether `result` came of a call with these very arguments, or else a person has said that it is to stand.
fn is_its_own(journal: &Journal, call: &Call, result: &str) -> bool {
    let on_record = |test: &dyn Fn(&Event) -> bool| journal.entries().any(|entry| test(&entry.event));
    result.starts_with(&format!("{}({})", call.name.0, call.args))
        || on_record(&|it| matches!(it, Event::StepEdited { result: given } if text(given) == result))
        || (on_record(&|it| matches!(it, Event::CallKept { alias } if is_the_same(alias, call)))
            && on_record(&|it| *it == Event::RunResumed { keep_recorded: true }))
}

/// The branch of a race whose wait ended first, if two had ended before the lease under which the race was decided.
fn due_to_win(journal: &Journal, race: Seq) -> Option<u64> {
    let undecided = journal.entries().rev().skip_while(|it| it.event.kind() != "first.decided");
    let earlier = undecided.skip_while(|it| it.event.kind() != "run.leased");
    let waits = earlier.filter(|it| matches!(it.event, Event::QuestionAnswered { .. } | Event::WaitExpired {}));
    let frames = waits.filter_map(|it| journal.at(call_of(it)).0.event.call()?.key.site.frame);
    match Vec::from_iter(frames.filter(|frame| frame.of == race))[..] {
        [_, first] => Some(first.index),
        _ => None,
    }
}

/// Whether every answer and checkpoint in the journal has its type.
pub(crate) fn is_valid(journal: &Journal) -> bool {
    journal.entries().all(|entry| match &entry.event {
        Event::QuestionAnswered { answer, .. } => answer.text().parse::<bool>().is_ok(),
        Event::LoopCheckpoint { state, .. } | Event::LoopEdited { state } => state.text().parse::<u64>().is_ok(),
        _ => true,
    })
}
