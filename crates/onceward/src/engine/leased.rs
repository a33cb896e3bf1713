//! The journals of leased runs, kept between their holders' operations so that a step need not load its run.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use onceward_core::run::Run;
use onceward_core::{Epoch, RunId};
use parking_lot::Mutex;

use super::journal::Journal;

/// A holder looks for news every second. One that has been silent for this long has died behind a server.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Leased(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    journals: HashMap<(RunId, Epoch), (Journal<Run>, Instant)>,
    swept: Option<Instant>,
}

impl Leased {
    pub(super) fn take(&self, run: &RunId, epoch: Epoch) -> Option<Journal<Run>> {
        self.0.lock().journals.remove(&(run.clone(), epoch)).map(|(journal, _)| journal)
    }

    pub(super) fn keep(&self, run: &RunId, epoch: Epoch, journal: Journal<Run>) {
        let (mut kept, now) = (self.0.lock(), Instant::now());
        kept.journals.insert((run.clone(), epoch), (journal, now));
        if kept.swept.is_none_or(|swept| now - swept > FORGOTTEN_AFTER) {
            kept.journals.retain(|_, (_, used)| now.saturating_duration_since(*used) < FORGOTTEN_AFTER);
            kept.swept = Some(now);
        }
    }
}
