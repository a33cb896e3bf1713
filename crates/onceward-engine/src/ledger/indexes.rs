//! Checking the unsigned indexes against the signed journals.
//!
//! No decision rests on an index, but people read their lists from one, and workers look there for their runs. An index
//! that has been edited can show a failed run as completed, or hide a run from every worker.

use futures_util::{StreamExt, TryStreamExt, stream};
use onceward_core::erasure::Erasure;
use onceward_core::record::Record;
use onceward_core::run::Run;
use onceward_core::stability::Incident;
use onceward_core::{Draft, Entry, Error, Fold, JournalId, Result, RunId, Seq};
use onceward_protocol::VerifyIndex;
use onceward_store::{Derived, Indexed, Listing};

use crate::journal::Journal;
use crate::{Clock, Engine};

const PAGE: usize = 256;
/// How many journals are read at once.
const AT_ONCE: usize = 8;

impl Engine {
    pub(crate) async fn verify_index(&self, VerifyIndex {}: VerifyIndex) -> Result<()> {
        let mut after = i64::MIN;
        loop {
            let page = self.store.indexed(after, PAGE).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.number;
            stream::iter(page).map(|indexed| self.check_indexed(indexed)).buffered(AT_ONCE).try_collect::<()>().await?;
        }
    }

    async fn check_indexed(&self, indexed: Indexed) -> Result<()> {
        let signed = match &indexed.journal {
            Some((journal, len)) => match self.derive(journal, *len, indexed.is_erased()).await {
                // It has been erased since its rows were read, and they have gone with it.
                Err(Error::Erased(_)) if !indexed.is_erased() => return Ok(()),
                signed => signed?,
            },
            None => Derived::default(),
        };
        // Leases go by the real time, even where all else goes by a virtual clock.
        match indexed.disagreement(&signed, self.clock.now().max(Clock::default().now())) {
            Some(wrong) => Err(Error::Unverified(format!(
                "the store's index has been altered, and would mislead lists and workers: {wrong}; `onceward backup` \
                 makes a copy of the store with its index made afresh"
            ))),
            None => Ok(()),
        }
    }

    /// What the indexes must hold when a journal has `len` entries. If the store says that it `is_erased`, that is
    /// checked.
    pub(crate) async fn derive(&self, journal: &JournalId, len: Seq, is_erased: bool) -> Result<Derived> {
        if is_erased {
            let last = self.reader_of(journal.clone()).await?.entry(Seq(len.0.saturating_sub(1))).await?;
            return Ok(Derived { erased: Erasure::of(&last).is_some(), ..Derived::default() });
        }
        match (journal.run(), journal.parts().0) {
            (Some(run), _) => self.derive_run(&run, len).await,
            (_, "record") => self.derive_record(journal, len).await,
            _ => Ok(Derived::default()),
        }
    }

    /// A load would pass over the turns that have ended, and so over their incidents.
    async fn derive_run(&self, id: &RunId, len: Seq) -> Result<Derived> {
        let (mut reader, mut run, mut derived) = (self.reader(id).await?, Run::default(), Derived::default());
        let mut next = reader.lineage.first();
        while next < len {
            let mut rewind = None;
            let fold = |entry: Entry, _: &_| {
                derived.updated = entry.time;
                if entry.event.rewind().is_some() {
                    return Ok(rewind.replace(entry.seq).is_some());
                }
                let draft = Draft { epoch: entry.epoch, settles: entry.settles, event: entry.event.clone() };
                derived.incidents.extend(Incident::of(&run, &draft).map(|incident| (entry.seq, entry.time, incident)));
                run.apply(&entry).map(|()| true).map_err(|reason| Error::tampered(&id.journal(), entry.seq, reason))
            };
            reader.scan(next..len, fold).await?;
            let Some(rewind) = rewind else { break };
            (run, next) = (Journal::<Run>::load_at(self, id, rewind).await?.state, rewind.next());
        }
        Ok(Derived { listing: Some(Listing::Run((&run).into())), ..derived })
    }

    async fn derive_record(&self, journal: &JournalId, len: Seq) -> Result<Derived> {
        let (mut record, mut derived) = (Record::default(), Derived::default());
        let fold = |entry: Entry, _: &_| {
            derived.updated = entry.time;
            record.apply(&entry).map(|()| true).map_err(|reason| Error::tampered(journal, entry.seq, reason))
        };
        self.reader_of(journal.clone()).await?.scan(Seq(0)..len, fold).await?;
        Ok(Derived { listing: Some(Listing::Record(record.standing())), ..derived })
    }
}
