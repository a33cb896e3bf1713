//! Remembers what was promised and what was seen, and notes each guarantee that is broken.

use std::collections::{BTreeMap, BTreeSet};

use onceward_core::run::{CallKind, Ended};
use onceward_core::{Event, Outcome, RunId, Seq, Timestamp, Value};

use crate::ledger::Journal;
use crate::reality::Grounds;
use crate::scenario::Scenario;
use crate::worker::Task;

/// A run, between two edits or discrepancies.
type Timeline = (RunId, Option<Seq>);
/// A version of the code, and a turn, a line and how many calls are still open there.
type Place = (usize, (Option<u64>, usize, usize));

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Witness {
    pub(crate) broken: BTreeSet<&'static str>,
    /// What people were told had been accepted for the call that an entry opened, and the guarantee behind that.
    promised: BTreeMap<(Timeline, Seq), (String, &'static str)>,
    /// The entry whose outcome the agent got at each place.
    handed: BTreeMap<(Timeline, Place), Seq>,
}

impl Witness {
    fn expect(&mut self, guarantee: &'static str, holds: bool) {
        self.broken.extend((!holds).then_some(guarantee));
    }

    pub(crate) fn executed(&mut self, had_an_outcome: bool) {
        self.expect("G2", !had_an_outcome);
    }

    pub(crate) fn wrote(&mut self, had_the_lease: bool) {
        self.expect("G8", had_the_lease);
    }

    /// An effect has begun, while the target had this `balance`.
    pub(crate) fn began(&mut self, scenario: &Scenario, journal: &Journal, balance: u64, now: Timestamp) {
        let Grounds { belief, read } = Grounds::of(journal);
        self.expect("reality", !scenario.reconciles || belief.is_none_or(|belief| belief == balance));
        self.expect("freshness", read.zip(scenario.max_age).is_none_or(|(read, age)| read.until(now) <= age));
    }

    pub(crate) fn recovered(&mut self, journal: &Journal) {
        self.expect("G7", journal.reloaded().as_ref() == Some(journal.run()));
    }

    /// A person has been told that `call` now has this answer or result.
    pub(crate) fn accepted(&mut self, journal: &Journal, call: Seq, given: &Value, guarantee: &'static str) {
        let (call, given) = (((journal.id.clone(), journal.rewound_at()), call), given.text().to_owned());
        let first = self.promised.entry(call).or_insert((given.clone(), guarantee));
        let (stands, guarantee) = (first.0 == given, first.1);
        self.expect(guarantee, stands);
    }

    pub(crate) fn delivered(
        &mut self,
        journal: &Journal,
        rewound_at: Option<Seq>,
        place: Place,
        task: &Task,
        ended: &Ended,
    ) {
        let (timeline, key) = ((journal.id.clone(), rewound_at), &task.call.0.key);
        let first = *self.handed.entry((timeline.clone(), place)).or_insert(ended.seq);
        self.expect("G7", first == ended.seq);

        let (Outcome::Result(result), Some(record)) = (&ended.outcome, &task.record.0) else { return };
        let promised = self.promised.get(&(timeline, record.seq)).filter(|_| key.kind != CallKind::Effect);
        if let Some((given, guarantee)) = promised.filter(|_| key.kind != CallKind::Loop).cloned() {
            self.expect(guarantee, given == result.text());
        }
        if matches!(key.kind, CallKind::Step | CallKind::Effect) {
            let on_record = |test: &dyn Fn(&Event) -> bool| journal.entries().any(|entry| test(&entry.event));
            let kept = on_record(&|it| matches!(it, Event::CallKept { alias } if alias.key == *key))
                && on_record(&|it| *it == Event::RunResumed { keep_recorded: true });
            let edited = matches!(journal.at(ended.seq).0.event, Event::StepEdited { .. });
            let its_own = result.text().starts_with(&format!("\"{}({})", key.site.name, task.args()));
            self.expect("G9", its_own || kept || edited);
        }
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
