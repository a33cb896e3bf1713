//! What a store tells those who wait for something to change.

use std::pin::Pin;

use onceward_core::run::Status;
use onceward_core::{Digest, JournalId};

use crate::{Listing, Write};

/// How far some journals, and the lifecycle events, had come at one instant.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// One for each journal that was asked about, in that order.
    pub journals: Vec<Progress>,
    /// How many lifecycle events there have been, if that was asked.
    pub events: u64,
}

/// How far one journal has come. All of it is zero if there is no such journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many entries it has.
    pub len: u64,
    /// The cursor at the end of its run's stream.
    pub stream: u64,
    /// Whether its run is running, under the lease of a live process.
    pub is_running: bool,
    /// For a run that waits for children, two sums that change when any unfinished run in its tree does.
    pub descendants: (u64, u64),
}

/// A sign that something may have changed. It only says when to look: one that is lost costs time, and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hint {
    /// Anything at all.
    Anything,
    /// The lifecycle events.
    Events,
    /// The run whose journal's name has this hash, or a run below it. The name itself is not told, since any user of a
    /// PostgreSQL database may listen.
    Run(u64),
}

/// Is told each hint.
pub type Hearer = Box<dyn Fn(Hint) + Send + Sync>;

/// Listens for hints until it is dropped.
pub type Listener = Pin<Box<dyn Future<Output = ()> + Send>>;

impl Hint {
    /// The one for a run's journal.
    pub fn about(journal: &JournalId) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = Digest::of(journal.0.as_bytes()).0;
        Self::Run(u64::from_le_bytes([a, b, c, d, e, f, g, h]))
    }

    /// Those that `writes` call for. A run that only starts, or takes a step, has nothing new for a reader, and gives none.
    pub fn of(writes: &[Write]) -> Vec<Self> {
        let mut hints = Vec::new();
        for Write { journal, erases, listing, chunks, notices, .. } in writes {
            let stopped = match listing {
                Some(Listing::Run(run)) if !matches!(run.standing.status, Status::Queued | Status::Running) => {
                    Some(run)
                }
                _ => None,
            };
            hints.extend((*erases || stopped.is_some() || !chunks.is_empty()).then(|| Self::about(journal)));
            hints.extend(stopped.and_then(|run| run.root.as_ref()).map(|root| Self::about(&root.journal())));
            hints.extend((!notices.is_empty()).then_some(Self::Events));
            hints.extend((journal.parts().0 == "key").then_some(Self::Anything));
        }
        hints
    }
}
