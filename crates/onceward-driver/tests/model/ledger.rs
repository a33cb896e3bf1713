//! The journals, in memory. Every decision about them is the core's.
//!
//! An operation is atomic here, as compare-and-append makes it in the engine. The simulation checks that part.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use onceward_core::once::Once;
use onceward_core::run::{Keys, OnceKey, Origin, Report, Ruling, Run};
use onceward_core::{Digest, Draft, Entry, Epoch, Event, Fold, Json, Limits, Outcome, RunId, Seq, Timestamp, Value};
use onceward_protocol::Receipt;

use crate::scenario::{Flaw, Scenario};

pub(crate) fn value(json: impl Into<Json>) -> Value {
    Value::from_plain(json.into(), &Limits::default()).expect("the value is small")
}

/// A string without its quotes, or the JSON of anything else.
pub(crate) fn text(value: &Value) -> String {
    value.text().trim_matches('"').to_owned()
}

pub(crate) fn hash_of(thing: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    thing.hash(&mut hasher);
    hasher.finish()
}

/// Part of a state that follows from the rest, and so does not tell states apart.
#[derive(Clone, Default)]
pub(crate) struct Derived<T>(pub(crate) T);

impl<T> Hash for Derived<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl<T> PartialEq for Derived<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Each entry, with the run as it stood after it.
type History = Vec<Arc<(Entry, Run)>>;

#[derive(Clone, Hash, PartialEq)]
pub(crate) struct Journal {
    pub(crate) id: RunId,
    /// A hash of all the entries.
    chain: u64,
    history: Derived<Arc<History>>,
}

impl Journal {
    pub(crate) fn run(&self) -> &Run {
        &self.history.0.last().expect("a journal has an entry").1
    }

    pub(crate) fn len(&self) -> Seq {
        Seq(self.history.0.len() as u64)
    }

    pub(crate) fn at(&self, seq: Seq) -> &(Entry, Run) {
        &self.history.0[seq.0 as usize]
    }

    pub(crate) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.history.0.iter().map(|it| &it.0)
    }

    /// The entries that no edit has left behind, newest first. The checks read these, and not the fold.
    pub(crate) fn timeline(&self) -> impl Iterator<Item = &Entry> {
        let mut last = self.len();
        self.entries().rev().filter(move |entry| {
            let stands = entry.seq <= last;
            last = entry.event.rewind().filter(|_| stands).map_or(last, |rewind| rewind.at);
            stands
        })
    }

    /// Whether the latest entry about a lease is the one that granted `epoch`.
    pub(crate) fn is_held_by(&self, epoch: Epoch) -> bool {
        let endings = ["run.released", "run.parked", "run.completed", "run.failed", "run.edited", "run.forked"];
        let latest = self.entries().rfind(|it| it.event.kind() == "run.leased" || endings.contains(&it.event.kind()));
        latest.is_some_and(|entry| entry.event.kind() == "run.leased" && entry.epoch == Some(epoch))
    }

    /// Tells timelines apart: it is the latest edit, fork, discrepancy or retry of the run.
    pub(crate) fn rewound_at(&self) -> Option<Seq> {
        let goes_back = |it: &Event| {
            it.rewind().is_some() || matches!(it, Event::LoopDiscrepancy { .. } | Event::RunRetried { .. })
        };
        self.entries().rfind(|entry| goes_back(&entry.event)).map(|entry| entry.seq)
    }

    /// The run as a process that reads only what a bookmark would list finds it.
    pub(crate) fn reloaded(&self) -> Option<Run> {
        let mut run = Run::default();
        self.run().needed()?.into_iter().try_for_each(|seq| run.apply(&self.at(seq).0).ok())?;
        Some(run)
    }
}

#[derive(Clone, Default, Hash, PartialEq)]
pub(crate) struct Ledger {
    pub(crate) journals: Vec<Journal>,
    onces: Derived<BTreeMap<Digest, Once>>,
    pub(crate) now: Timestamp,
}

impl Ledger {
    /// Adds a journal that begins with the first `shared` entries of the first run.
    pub(crate) fn add(&mut self, shared: Seq) -> usize {
        let id = RunId::new(&format!("r{}", self.journals.len()), &Limits::default()).expect("the id is valid");
        let history = self.journals.first().map_or(&[][..], |it| &it.history.0[..shared.0 as usize]).to_vec();
        self.journals.push(Journal { id, chain: shared.0, history: Derived(Arc::new(history)) });
        self.journals.len() - 1
    }

    /// Appends to a run, and to the business keys of its effects. Then appends what follows from that.
    pub(crate) fn append(&mut self, run: usize, drafts: impl IntoIterator<Item = Draft>) {
        drafts.into_iter().for_each(|draft| self.push(run, draft));
        self.follow_up(run);
    }

    /// Whether time has ended a wait, and the journal does not show it yet.
    pub(crate) fn is_behind(&self, run: usize) -> bool {
        self.journals[run].run().follow_up(self.now, validate).is_some()
    }

    /// Appends what follows from a run's entries and the time. Returns whether there was anything.
    pub(crate) fn follow_up(&mut self, run: usize) -> bool {
        let before = self.journals[run].len();
        while let Some(drafts) = self.journals[run].run().follow_up(self.now, validate) {
            drafts.into_iter().for_each(|draft| self.push(run, draft));
        }
        self.journals[run].len() != before
    }

    pub(crate) fn push(&mut self, run: usize, draft: Draft) {
        let journal = &mut self.journals[run];
        let entry = draft.stamp(journal.len(), self.now, "actor", "principal");
        let before = entry.event.rewind().map(|rewind| rewind.at.0).or(entry.seq.0.checked_sub(1));
        let mut state = before.map(|seq| journal.at(Seq(seq)).1.clone()).unwrap_or_default();
        state.apply(&entry).unwrap_or_else(|why| panic!("the core decided on {entry:?}, and {why}"));
        if let Some((key, event)) = state.once_consequence(&journal.id, &entry) {
            let entry = Draft::from(event).stamp(Seq(0), self.now, "actor", "principal");
            self.onces.0.entry(key).or_default().apply(&entry).expect("the key agrees with its effect");
        }
        let payload = entry.event.payload().expect("the event can be written");
        journal.chain = hash_of((journal.chain, entry.time, entry.epoch, entry.settles, entry.event.kind(), payload));
        Arc::make_mut(&mut journal.history.0).push(Arc::new((entry, state)));
    }

    /// Records a report. Returns a receipt only if there is more to say than how the call now stands.
    pub(crate) fn record(&mut self, scenario: &Scenario, run: usize, report: &Report) -> Option<Receipt> {
        let (state, mut keys) = (self.journals[run].run(), Keys::default());
        let entry = |run: &RunId, seq| &self.journals.iter().find(|it| it.id == *run).expect("it exists").at(seq).0;
        let skip = |completed: Origin, refusal: Option<_>, claims| {
            let Event::EffectCompleted { outcome, .. } = &entry(&completed.run, completed.seq).event else {
                panic!("{completed:?} is no effect's outcome");
            };
            state.skip_effect(&report.call, completed, refusal.map_or(outcome.clone(), Outcome::Error), false, claims)
        };
        let drafts = loop {
            match state.rule(report, &keys, self.now).expect("the report fits its call") {
                Ruling::Needs(key) => {
                    let OnceKey::Business(name) = &key else { panic!("nothing here can be undone") };
                    let owner = if scenario.has(Flaw::IgnoresBusinessKeys) { run } else { 0 };
                    let hash = Digest::of(format!("{owner} {name}").as_bytes());
                    keys.holders.insert(key, (hash, self.onces.0.get(&hash).and_then(|once| once.holder.clone())));
                }
                Ruling::NeedsCalls(_) => panic!("no deploy here changes the form of a call"),
                Ruling::Write(drafts) => break drafts,
                Ruling::Claims(completed) => break skip(completed, None, true),
                Ruling::Used { effect, completed } => {
                    let refusal = report.once_refusal(&completed.run, Some(entry(&completed.run, effect)));
                    break skip(completed, refusal, false);
                }
                Ruling::KeyBusy(it) => {
                    return Some(Receipt::OnceHeld { run: it.run, effect: it.effect, in_flight: false });
                }
                Ruling::TooLate => return Some(Receipt::TooLate),
                Ruling::Unsettled => return Some(Receipt::Unsettled),
                Ruling::Proceed => panic!("no step here has a cost"),
                Ruling::Unchanged => return None,
            }
        };
        let begins = drafts.iter().any(|it| matches!(it.event, Event::EffectBegun { .. } | Event::EffectRetried {}));
        drafts.into_iter().for_each(|draft| self.push(run, draft));
        begins.then_some(Receipt::Begun { record: None, reservation: None })
    }
}

/// Stands in for a JSON Schema validator, which the core is always given.
pub(crate) fn validate(
    schema: &Value,
    value: &Value,
    _: Option<&Value>,
) -> onceward_core::Result<Option<(String, String)>> {
    let fits = if schema.text().contains("boolean") { value.plain()?.is_boolean() } else { value.plain()?.is_u64() };
    Ok((!fits).then(|| (String::new(), "it has another type".to_owned())))
}
