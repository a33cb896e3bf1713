//! A server's starts and stops, in the journal `system`. A start that nothing settles ended in a crash, unless that
//! server is still running.

use onceward_core::{Draft, Entry, Event, Fold, JournalId, Result, Seq};

use super::Engine;
use super::journal::Journal;

/// The state of that journal, which needs none of its entries.
#[derive(Default)]
struct System;

impl Fold for System {
    fn apply(&mut self, _: &Entry) -> Result<(), &'static str> {
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        Some(Vec::new())
    }
}

impl Engine {
    /// Returns the entry.
    pub(crate) async fn server_started(&self, address: &str) -> Result<Seq> {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        self.note(Event::ServerStarted { address: address.to_owned(), version }.into()).await
    }

    pub(crate) async fn server_stopped(&self, started: Seq) -> Result<()> {
        self.note(Draft { epoch: None, settles: Some(started), event: Event::ServerStopped {} }).await.map(drop)
    }

    pub(super) async fn note(&self, draft: Draft) -> Result<Seq> {
        loop {
            let mut system = Journal::<System>::load(self, JournalId::system()).await?;
            let seq = system.tip.next;
            if self.append(system.write(self, [draft.clone()])?, self.memo_of(JournalId::system(), &seq)?).await? {
                return Ok(seq);
            }
        }
    }
}
