//! How many runs a worker may drive at once, when some of them are stuck.
//!
//! Nothing can tell a call that hangs from one that is slow, and a step may rightly take hours, so no call is ever cut
//! short. Instead, a run that has been stuck for a minute stops counting towards the worker's concurrency. It may only
//! be waiting for a model, so that goes for as many runs as the concurrency and no more. A run that has been stuck for
//! half an hour never counts, or hung runs would in the end fill those places too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::link::Link;

const SLOW: Duration = Duration::from_secs(60);
/// The model providers' clients give up after three tries of ten minutes.
pub(super) const HUNG: Duration = Duration::from_secs(30 * 60);

/// The runs that one worker has taken.
#[derive(Clone)]
pub(super) struct Places(watch::Sender<Table>);

#[derive(Default)]
struct Table {
    concurrency: usize,
    runs: BTreeMap<u64, Occupant>,
    next: u64,
    /// How many of the runs were slow at the latest review, and how many hung.
    slow: usize,
    hung: usize,
}

#[derive(Default)]
struct Occupant {
    /// Set once the run has been leased.
    link: Option<Arc<Link>>,
    pace: Pace,
    /// The worst pace that has been logged since it last moved.
    logged: Pace,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Pace {
    #[default]
    Moving,
    Slow,
    Hung,
}

/// One run's place. Dropping it frees that.
pub(super) struct Place(Places, u64);

impl Table {
    fn free(&self) -> usize {
        (self.concurrency + self.slow.min(self.concurrency) + self.hung).saturating_sub(self.runs.len())
    }

    /// Finds which runs are stuck, and returns what to log.
    fn review(&mut self) -> Vec<String> {
        // A slow call is worth a line only if its place is wanted.
        let (is_full, mut lines) = (self.runs.len() >= self.concurrency, Vec::new());
        (self.slow, self.hung) = (0, 0);
        for Occupant { link, pace, logged } in self.runs.values_mut() {
            let Some(link) = link else { continue };
            let (age, call) = link.with(|machine, now| machine.stuck_for(now));
            *pace = match age {
                _ if age >= HUNG => Pace::Hung,
                _ if age >= SLOW => Pace::Slow,
                _ => Pace::Moving,
            };
            self.slow += usize::from(*pace == Pace::Slow);
            self.hung += usize::from(*pace == Pace::Hung);
            if *pace > *logged && (is_full || *pace == Pace::Hung) {
                let (run, seconds) = (&link.run, age.as_secs());
                lines.push(match call {
                    Some(call) => format!(
                        "run {run} may be stuck: its {} {} has been executing for {seconds} s; if it hangs, cancel \
                         the run, and give the call a timeout",
                        call.kind, call.name
                    ),
                    None => format!("run {run} may be stuck: it has begun and ended no call for {seconds} s"),
                });
                *logged = *pace;
            }
            *logged = (*logged).min(*pace);
        }
        lines
    }
}

impl Places {
    pub(super) fn new(concurrency: usize) -> Self {
        Self(watch::Sender::new(Table { concurrency, ..Table::default() }))
    }

    /// Waits until there are free places, and returns how many.
    pub(super) async fn free(&self) -> usize {
        self.0.subscribe().wait_for(|table| table.free() > 0).await.map_or(0, |table| table.free())
    }

    /// Waits for a place. Only one task may do so.
    pub(super) async fn take(&self) -> Place {
        self.free().await;
        let mut number = 0;
        self.0.send_modify(|table| {
            (number, table.next) = (table.next, table.next + 1);
            table.runs.insert(number, Occupant::default());
        });
        Place(self.clone(), number)
    }

    pub(super) async fn emptied(&self) {
        self.0.subscribe().wait_for(|table| table.runs.is_empty()).await.ok();
    }

    /// Frees the places of runs that are stuck, and returns what to log.
    pub(super) fn review(&self) -> Vec<String> {
        let mut lines = Vec::new();
        self.0.send_modify(|table| lines = table.review());
        lines
    }
}

impl Place {
    pub(super) fn watch(&self, link: &Arc<Link>) {
        self.0.0.send_if_modified(|table| {
            table.runs.entry(self.1).and_modify(|it| it.link = Some(Arc::clone(link)));
            false
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.send_modify(|table| match table.runs.remove(&self.1).map(|it| it.pace) {
            Some(Pace::Slow) => table.slow -= 1,
            Some(Pace::Hung) => table.hung -= 1,
            _ => {}
        });
    }
}
