//! Writing and listing the notes that a framework keeps in a run.

use onceward_core::run::{Amendment, CallKind, Phase, Run, Task};
use onceward_core::{Entry, Error, Event, Result, RunId, Seq, Value};
use onceward_protocol::{AddNote, NotePage, ReadNotes};

use super::change::Change;
use crate::Engine;
use crate::journal::Journal;
use crate::journal::reader::MAX_PAGE_BYTES;

/// How many entries one page looks through.
const PAGE_ENTRIES: u64 = 4096;

/// The state that a framework has noted, as something to change.
pub(super) struct NotedState {
    /// The entry of its note.
    pub(super) at: Seq,
    /// The run as it stood there.
    pub(super) then: Journal<Run>,
    pub(super) value: Value,
}

impl Engine {
    /// The state of the run `id`, which stands as `run`.
    pub(crate) async fn state_of(&self, id: &RunId, run: &Run) -> Result<Option<Value>> {
        let Some(seq) = run.noted_state() else { return Ok(run.state().cloned()) };
        match self.entry(id, seq).await?.event {
            Event::NoteAttached { value, .. } => Ok(Some(value)),
            _ => Err(Error::tampered(&id.journal(), seq, "another entry takes it for a state")),
        }
    }

    /// What an amendment at `at` is about, if that is a framework's state.
    pub(super) async fn locate_noted_state(
        &self,
        run: &Change<'_>,
        at: Option<Seq>,
        amendment: &Amendment,
    ) -> Result<Option<NotedState>> {
        if run.run.state.noted_state().is_none() || !matches!(amendment, Amendment::Patch(_) | Amendment::State(_)) {
            return Ok(None);
        }
        let earlier = match at {
            Some(at) => Some((Journal::<Run>::load_at(self, &run.id, at).await?, self.entry(&run.id, at).await?)),
            None => None,
        };
        if let Some((then, entry)) = &earlier
            && let Some(call) = then.state.call(entry.settles.unwrap_or(entry.seq))
            && call.key.kind == CallKind::Step
            && matches!(amendment, Amendment::Patch(_))
        {
            return Ok(None);
        }
        let there = earlier.as_ref().map_or(&run.run.state, |(then, _)| &then.state);
        let missing = || Error::Invalid(format!("run {} has no state there; `onceward log` lists its entries", run.id));
        let noted = there.noted_state().ok_or_else(missing)?;
        there.check_no_input_since(&run.id, noted)?;
        let (at, value) = (noted.next(), self.state_of(&run.id, there).await?.ok_or_else(missing)?);
        // A fork may have come between the state and its note.
        if !matches!(self.entry(&run.id, at).await?.event, Event::NoteWritten { .. }) {
            return Err(missing());
        }
        Ok(Some(NotedState { at, then: Journal::load_at(self, &run.id, at).await?, value }))
    }

    pub(super) fn amend_noted_state(&self, state: &Value, amendment: &Amendment) -> Result<Value> {
        self.inspection_limits().check_parts("the value that is to be changed", state)?;
        amendment.of_noted_state(state, &self.limits)
    }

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
            let drafts = change.run.state.note(&run, epoch, &note, &attachments, driven, is_new)?;
            if epoch.is_none()
                && let Some((mut search, turn)) = change.run.state.effects_of_unfinished_step(&attachments)
            {
                Box::pin(change.find_discarded(&mut search)).await?;
                change.push(search.guard_step(&change.run.state, turn)).await?;
            }
            change.push(drafts).await?;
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
