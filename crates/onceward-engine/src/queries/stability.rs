//! The stability record. An index says where to look, and all that is counted is read from signed entries.

use onceward_core::stability::{Incident, Stability, StabilityBuilder};
use onceward_core::{Entry, Error, JournalId, Result, Seq, StoreFault, Timestamp};
use onceward_protocol::ShowStability;
use onceward_store::IncidentRow;

use crate::Engine;

const PAGE: usize = 1000;
const DAY_MS: u64 = 86_400_000;
/// How many entries are read at a time in looking back for a holder's last.
const LOOK_BACK: u64 = 8;

impl Engine {
    pub(crate) async fn stability(&self, ShowStability { days }: ShowStability) -> Result<Stability> {
        let days =
            Some(days.unwrap_or(30)).filter(|days| *days > 0).ok_or(Error::field("/days", "it must be at least 1"))?;
        match self.note_losses().await {
            Ok(()) | Err(Error::Store { fault: StoreFault::Retired | StoreFault::ReadOnly, .. }) => {}
            Err(error) => return Err(error),
        }
        let (now, mut builder, mut after) = (self.clock.now(), StabilityBuilder::default(), 0);
        let since = Timestamp(now.0.saturating_sub(u64::from(days) * DAY_MS));
        if let Some(head) = self.store.head(&JournalId::system()).await? {
            let see = |entry: Entry, _: &_| {
                builder.see_process(&entry);
                Ok(true)
            };
            self.reader_of(JournalId::system()).await?.scan(Seq(0)..head.len, see).await?;
        }
        while let rows @ [.., last] = self.store.incidents(since, after, PAGE).await?.as_slice() {
            for row in rows {
                match self.incident(row).await {
                    Ok((entry, silent_since)) => builder.see_incident(&row.journal, &entry, silent_since),
                    Err(Error::Erased(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            after = last.number;
        }
        Ok(builder.finish(since, now))
    }

    /// Its entry, and for a recovery, the time of the last one that was written under the lease before.
    async fn incident(
        &self,
        IncidentRow { journal, incident: (seq, _, sort), .. }: &IncidentRow,
    ) -> Result<(Entry, Timestamp)> {
        let entry = self.reader_of(journal.clone()).await?.entry(*seq).await?;
        let (mut end, mut found) = (*seq, (*sort != Incident::Recovery).then_some(entry.time));
        while found.is_none() && end > Seq(0) {
            let from = Seq(end.0.saturating_sub(LOOK_BACK));
            let note = |earlier: Entry, _: &_| {
                found = earlier.epoch.map(|_| earlier.time).or(found);
                Ok(true)
            };
            self.reader_of(journal.clone()).await?.scan(from..end, note).await?;
            end = from;
        }
        let silent_since = found.unwrap_or(entry.time);
        Ok((entry, silent_since))
    }
}
