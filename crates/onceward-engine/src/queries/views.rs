//! The operations that only read runs, and finding what a caller names.

use onceward_core::access::Right;
use onceward_core::run::{Phase, Status};
use onceward_core::{Entry, Error, Event, JournalId, Limits, RecordId, Result, RunId, Seq, json};
use onceward_protocol::{CallView, Describe, Entries, Fields, Moment, RunView};
use onceward_store::{Head, RunFilter};

use crate::Engine;
use crate::fleet::workers::is_unattended;
use crate::journal::Journal;
use crate::journal::lineage::Lineage;
use crate::journal::reader::{MAX_PAGE_BYTES, Reader};
use crate::runs::change::Change;

pub(crate) const MAX_PAGE: usize = 1000;

impl Engine {
    pub(crate) async fn describe(&self, Describe { run: id, at, calls }: Describe) -> Result<Box<RunView>> {
        // Asked on both sides of the load, so that a lease which begins or ends meanwhile is not taken for a crash.
        let was_driven = self.store.is_driven(&id).await?;
        let mut change = self.existing(&id).await?;
        let forked_from = change.run.state.parent.clone();
        let (driven, journal) = match at {
            Some(moment) => (true, Journal::load_at(self, &id, self.resolve(&change, moment).await?).await?),
            None => {
                // Deadlines that have passed are shown so, though they go on record only with the next write.
                let stored = change.run.tip;
                change.follow_up().await?;
                change.run.tip = stored;
                (was_driven || change.is_driven().await?, change.run)
            }
        };
        let Journal { state: run, tip, began, .. } = &journal;
        let (mut views, lineage) = (Vec::new(), self.reader(&id).await?.lineage);
        let latest: Vec<_> = run.calls().rev().take(calls).collect();
        let mut bytes = 0;
        for record in latest.into_iter().rev() {
            let opened = Reader::new(self, lineage.clone()).entry(record.seq).await?;
            // Each call's arguments may be a whole conversation, so these can be far larger than the run.
            bytes += json::size(&opened.event);
            if self.is_remote && bytes > self.limits.entry_bytes() {
                return Err(Error::Invalid(format!(
                    "the last {calls} calls of run {id} are over the limit of {} bytes for a reply (three times \
                     ONCEWARD_MAX_PAYLOAD_BYTES, and 1 MiB); ask for fewer, or read its entries",
                    self.limits.entry_bytes()
                )));
            }
            views.push(
                Fields::<CallView> {
                    seq: record.seq,
                    kind: record.key.kind,
                    name: record.key.site.name.clone(),
                    args: opened.event.call().map(|call| call.args.clone()).unwrap_or_default(),
                    outcome: record.outcome(),
                }
                .build(),
            );
        }
        let status = run.standing().given(driven).status;
        let unattended = at.is_none()
            && status == Status::Queued
            && is_unattended(&self.store.workers().await?, status, &run.agent, run.queue(), &run.starter);
        let row = match driven && at.is_none() {
            true => self.store.runs(RunFilter { id: Some(id.clone()), ..RunFilter::default() }, 1).await?.pop(),
            false => None,
        };
        Ok(Box::new(
            Fields::<RunView> {
                id: id.clone(),
                agent: run.agent.clone(),
                queue: run.queue().to_owned(),
                status,
                unattended,
                executing: row.map(|row| row.executing).unwrap_or_default(),
                input: run.input.clone(),
                waits: run.waits(driven),
                unread_signals: run.unread_signals(),
                state: self.state_of(&id, run).await?,
                outcome: if let Phase::Ended(outcome) = &run.phase { Some(outcome.clone()) } else { None },
                entries: tip.next.0,
                started: *began,
                updated: tip.time,
                forked_from,
                parent: run.ancestors.last().cloned(),
                spent: run.spent,
                budgets: if at.is_none() { self.budget_views(run).await? } else { Vec::new() },
                calls: views,
                files: match run.workspace.latest.filter(|_| calls > 0) {
                    Some(seq) => self.files(&id, seq).await?,
                    None => Default::default(),
                },
            }
            .build(),
        ))
    }

    /// The last entry that had been written at `moment`.
    pub(crate) async fn resolve(&self, run: &Change<'_>, moment: Moment) -> Result<Seq> {
        let time = match moment {
            Moment::Seq(seq) => return Ok(seq),
            Moment::Time(time) => time,
            _ => return Err(Error::internal("the engine does not know this kind of moment")),
        };
        let lineage = self.reader(&run.id).await?.lineage;
        let (mut low, mut high) = (0, run.run.stored().0);
        while low < high {
            let middle = low.midpoint(high);
            let written = Reader::new(self, lineage.clone()).entry(Seq(middle)).await?.time <= time;
            (low, high) = if written { (middle + 1, high) } else { (low, middle) };
        }
        low.checked_sub(1)
            .map(Seq)
            .ok_or_else(|| Error::NotFound(format!("run {} had not started at that time", run.id)))
    }

    pub(crate) async fn entries(&self, Entries { run, from, limit }: Entries) -> Result<Vec<Entry>> {
        self.check_visible(&run).await?;
        let Some(head) = self.store.head(&run.journal()).await? else { return Err(self.no_such_run(&run).await) };
        let end = head.len.min(Seq(from.0.saturating_add(limit.clamp(1, MAX_PAGE) as u64)));
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let keep = |entry: Entry, _: &_| {
            bytes += json::size(&entry.event);
            entries.push(entry);
            Ok(bytes < MAX_PAGE_BYTES)
        };
        Reader::new(self, Lineage::trace(self, run.journal(), &head).await?).scan(from..end, keep).await?;
        Ok(entries)
    }

    /// The journals of the runs or records that a person has named.
    pub(crate) async fn journals_named(&self, ids: &[String]) -> Result<Vec<JournalId>> {
        if !(1..=MAX_PAGE).contains(&ids.len()) {
            return Err(Error::field("/ids", format!("name from 1 to {MAX_PAGE} runs or records")));
        }
        let mut journals = Vec::new();
        for id in ids {
            let run = RunId::new(id, &Limits::CEILING)?;
            let in_full = Some(JournalId(id.clone())).filter(|it| matches!(it.parts().0, "run" | "record"));
            let mut found = Vec::new();
            for journal in [run.journal(), RecordId(id.clone()).journal()].into_iter().chain(in_full) {
                found.extend(self.store.head(&journal).await?.map(|_| journal));
            }
            match found.as_slice() {
                [] if id.starts_with("rec-") => return Err(Error::NotFound(format!("there is no record {id}"))),
                [] => return Err(self.no_such_run(&run).await),
                [one] => journals.push(one.clone()),
                [one, other, ..] => return Err(Error::Conflict(format!("{id} could be {one} or {other}; say which"))),
            }
        }
        Ok(journals)
    }

    /// The head of a journal that is known to exist.
    pub(crate) async fn head_of(&self, journal: &JournalId) -> Result<Head> {
        self.store.head(journal).await?.ok_or_else(|| Error::tampered(journal, Seq(0), "it is missing"))
    }

    /// Reads an entry that another entry points to.
    pub(crate) async fn entry(&self, run: &RunId, seq: Seq) -> Result<Entry> {
        self.reader(run).await?.entry(seq).await
    }

    /// A reader of a run that is known to exist.
    pub(crate) async fn reader(&self, run: &RunId) -> Result<Reader<'_>> {
        self.reader_of(run.journal()).await
    }

    /// The same, for any journal.
    pub(crate) async fn reader_of(&self, journal: JournalId) -> Result<Reader<'_>> {
        let head = self.head_of(&journal).await?;
        Ok(Reader::new(self, Lineage::trace(self, journal, &head).await?))
    }

    /// Loads a run that must exist.
    pub(crate) async fn existing(&self, id: &RunId) -> Result<Change<'_>> {
        self.unless_absent(Change::load(self, id).await?).await
    }

    /// The same by way of the cache, for an operation that may come many times, and that borrows no other run.
    pub(crate) async fn existing_in_cache(&self, id: &RunId) -> Result<Change<'_>> {
        self.unless_absent(Change::cached(self, id).await?.unless_hidden().await?).await
    }

    pub(crate) async fn unless_absent<'a>(&self, change: Change<'a>) -> Result<Change<'a>> {
        if change.run.state.phase == Phase::Absent { Err(self.no_such_run(&change.id).await) } else { Ok(change) }
    }

    /// Hides a run that is not the caller's to read, without loading it.
    pub(crate) async fn check_visible(&self, id: &RunId) -> Result<()> {
        let Some(name) = self.caller.confined_to(Right::ReadRuns) else { return Ok(()) };
        let starter = |first: Entry| match first.event {
            Event::RunStarted { descent: Some(descent), .. } => descent.starter,
            _ => first.actor,
        };
        match self.store.head(&id.journal()).await? {
            Some(head) if head.erased => self.existing(id).await.map(drop),
            Some(_) if starter(self.entry(id, Seq(0)).await?) == name => Ok(()),
            _ => Err(self.no_such_run(id).await),
        }
    }

    pub(crate) fn own_runs(&self) -> RunFilter {
        RunFilter { starter: self.caller.confined_to(Right::ReadRuns).map(str::to_owned), ..RunFilter::default() }
    }

    pub(crate) async fn no_such_run(&self, id: &RunId) -> Error {
        let recent = self.store.runs(self.own_runs(), MAX_PAGE).await.unwrap_or_default();
        let likeness = |other: &RunId| strsim::jaro_winkler(id.as_str(), other.as_str());
        let mut near: Vec<_> =
            recent.iter().map(|row| (likeness(&row.id), &row.id)).filter(|(like, _)| *like > 0.8).collect();
        near.sort_by(|a, b| b.0.total_cmp(&a.0));
        let near: Vec<_> = near.iter().take(3).map(|(_, id)| id.as_str()).collect();
        Error::NotFound(match near.is_empty() {
            true => format!("there is no run {id} in this store; `onceward ls` lists those that there are"),
            false => format!("there is no run {id} in this store; did you mean {}?", near.join(" or ")),
        })
    }
}
