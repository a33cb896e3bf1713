//! Writing and listing the notes that a framework keeps in a run.

use onceward_core::run::{Phase, Task};
use onceward_core::{Entry, Error, Event, Result, Seq};
use onceward_protocol::{AddNote, NotePage, ReadNotes};

use super::change::Change;
use crate::Engine;
use crate::journal::reader::MAX_PAGE_BYTES;

/// How many entries one page looks through.
const PAGE_ENTRIES: u64 = 4096;

impl Engine {
    pub(crate) async fn add_note(
        &self,
        AddNote { run, epoch, agent, budget, note, attachments }: AddNote,
    ) -> Result<Seq> {
        attachments.iter().try_for_each(|it| self.limits.check_name("topic", &it.topic))?;
        attachments.iter().map(|it| &it.value).chain([&note]).try_for_each(|value| value.check(&self.limits))?;
        loop {
            let mut change = match epoch {
                Some(epoch) => Change::under_lease(self, &run, epoch, false).await?,
                None => Change::cached(self, &run).await?.unless_hidden().await?,
            };
            let (is_new, driven) =
                (change.run.state.phase == Phase::Absent, epoch.is_none() && change.is_driven().await?);
            let budget = budget.filter(|_| is_new);
            change.start(&Task { agent: agent.clone(), budget, ..Task::default() }).await?;
            change.push(change.run.state.note(&run, epoch, &note, &attachments, driven, is_new)?).await?;
            let seq = Seq(change.run.tip.next.0 - 1);
            change.run.bookmark(self)?;
            if change.commit(&seq).await? {
                return Ok(seq);
            }
        }
    }

    pub(crate) async fn read_notes(&self, ReadNotes { run, from }: ReadNotes) -> Result<NotePage> {
        let mut page = NotePage { notes: Vec::new(), next: from, is_last: true };
        // Every new thread asks, so this does not look for ids that are like it.
        let missing = || Error::NotFound(format!("there is no run {run}"));
        let head = self.store.head(&run.journal()).await?.ok_or_else(missing)?;
        self.check_visible(&run)
            .await
            .map_err(|error| if let Error::NotFound(_) = error { missing() } else { error })?;
        if head.erased {
            self.existing(&run).await?;
        }
        let (end, mut bytes) = (head.len.min(Seq(from.0.saturating_add(PAGE_ENTRIES))), 0);
        page.next = end;
        let mut reader = self.reader(&run).await?;
        reader.only = Some(&["note.written"]);
        let keep = |entry: Entry, _: &_| {
            if let Event::NoteWritten { note } = entry.event {
                bytes += note.text().len();
                page.notes.push((entry.seq, note));
            }
            if bytes >= MAX_PAGE_BYTES {
                page.next = entry.seq.next();
            }
            Ok(bytes < MAX_PAGE_BYTES)
        };
        reader.scan(from..end, keep).await?;
        Ok(NotePage { is_last: page.next == head.len, ..page })
    }
}
