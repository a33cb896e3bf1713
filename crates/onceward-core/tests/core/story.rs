//! A run's journal in memory, on a clock that the test sets.

use onceward_core::run::{
    Acquisition, Aftermath, Amendment, Call, CallKey, CallKind, CallRecord, DiscardedEffects, Ending, Fact, Frame,
    Keys, Report, Rewind, Ruling, Run, Site,
};
use onceward_core::{Draft, Entry, Event, Fold, Limits, Outcome, RunId, Seq, Timestamp, Value};

pub(crate) fn value(json: &str) -> Value {
    Value::parse(json.to_owned(), &Limits::default()).expect("the test's JSON is valid")
}

pub(crate) fn id() -> RunId {
    RunId::new("r", &Limits::default()).expect("the id is valid")
}

pub(crate) fn call(kind: CallKind, frame: Option<Frame>, count: u64) -> Call {
    let (site, args) =
        (Site { name: kind.to_string(), frame, scope: Vec::new(), undoes: None, strand: None }, value("{}"));
    let key = CallKey { count, ..CallKey::first(kind, site, &args).expect("it has a digest") };
    Call { key, ordered: true, overlapped: false, made_after: None, args }
}

#[derive(Default)]
pub(crate) struct Story {
    pub(crate) run: Run,
    pub(crate) entries: Vec<Entry>,
    pub(crate) now: Timestamp,
    /// What the run needed after each entry.
    needed: Vec<Vec<Seq>>,
}

impl Story {
    pub(crate) fn begin() -> Self {
        let mut story = Self::default();
        story.write(
            story
                .run
                .start(&id(), &onceward_core::run::Task { agent: "agent".to_owned(), ..Default::default() })
                .expect("the run is new"),
        );
        story.take_over();
        story
    }

    /// Appends entries, with the effects that they leave behind.
    pub(crate) fn write(&mut self, drafts: impl IntoIterator<Item = Draft>) {
        for draft in drafts {
            let Some(mut search) = self.run.discarded_effects(&draft) else {
                self.append(draft);
                continue;
            };
            let entries = &self.entries[search.from.0 as usize..];
            entries
                .iter()
                .filter(|it| DiscardedEffects::KINDS.contains(&it.kind()))
                .for_each(|it| search.see(&id(), it));
            search.finish(&self.run, draft).into_iter().for_each(|draft| self.append(draft));
        }
    }

    /// Appends one entry, by way of its stored form.
    fn append(&mut self, mut draft: Draft) {
        let payload = draft.event.payload().expect("the event can be written");
        draft.event = Event::parse(draft.event.kind(), &payload).expect("the event can be read");
        let entry = draft.stamp(Seq(self.entries.len() as u64), self.now, "actor", "principal");
        self.run.apply(&entry).expect("a decided entry folds");
        self.entries.push(entry);
        self.needed.extend(self.run.needed());
    }

    /// The holder dies, and another process takes the lease if it can.
    pub(crate) fn take_over(&mut self) -> bool {
        let Ok(Acquisition::Lease(drafts)) = self.run.acquire(&id(), false, true) else { return false };
        self.write(drafts);
        true
    }

    /// Returns the kind of the entry that the report became.
    pub(crate) fn report(&mut self, call: &Call, fact: Fact) -> Option<&'static str> {
        let drafts =
            match self.run.rule(&Report { call: call.clone(), fact, details: None }, &Keys::default(), self.now) {
                Ok(Ruling::Write(drafts)) => drafts,
                Ok(Ruling::Claims(it)) => self.run.skip_effect(call, it, Outcome::Result(value("1")), false, true),
                _ => return None,
            };
        let kind = drafts.last().map(|draft| draft.event.kind());
        self.write(drafts);
        kind
    }

    pub(crate) fn fold(&self, entries: impl IntoIterator<Item = Seq>) -> Run {
        let mut run = Run::default();
        for seq in entries {
            assert_eq!(run.apply(&self.entries[seq.0 as usize]), Ok(()), "entry {seq}");
        }
        run
    }

    /// Replaces the step's result or the checkpoint at entry `at`, if that can be done, and takes the lease again.
    pub(crate) fn edit(&mut self, at: Seq) {
        let (amendment, as_of) =
            (Amendment::Patch(serde_json::json!([])), |at: Seq| self.fold(self.needed[at.0 as usize].clone()));
        let Ok(target) = as_of(at).target(self.entries.get(at.0 as usize), &amendment) else { return };
        let Ok(abandoned) = self.run.before_edit(&id(), false) else { return };
        let then = as_of(target.at);
        let amended =
            then.amend(target.call, &amendment, &Limits::default(), |_, _, _| Ok(None)).expect("an empty patch fits");
        let mut since = Aftermath::since(&then);
        self.entries[target.at.0 as usize + 1..].iter().for_each(|entry| since.see(&id(), entry));
        self.write(abandoned);
        let drafts = self.run.edit(&then, amended, Rewind::to(target.at, Vec::new(), since.effects()), since);
        self.run = then;
        self.write(drafts);
        self.take_over();
    }

    pub(crate) fn end(&mut self, ending: Ending) {
        self.write(self.run.end(&ending, Seq(self.entries.len() as u64)).expect("the ending is allowed"));
    }

    pub(crate) fn record(&self, call: &Call) -> &CallRecord {
        self.run.find(&call.key).expect("the call is on record")
    }
}
