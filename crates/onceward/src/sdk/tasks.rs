//! Finishing the work of tasks that an agent has spawned and not awaited.
//!
//! Suppose an agent gives a clone of its context to `tokio::spawn`, and returns. If the run ended then, that task's
//! calls would never be made. So an agent, a turn or an item ends only when all clones of its context are gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use onceward_core::{Error, Result};
use tokio::time::Instant;

use super::Context;
use crate::driver::Place;

/// How often to look whether the tasks have ended. Most code leaves none, and never waits.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(5);
/// How long a context may be kept with no call open, if the grace is not longer.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// How many calls such tasks may make, before they are taken to go on for ever.
const MAX_LATE_CALLS: u64 = 1000;

#[derive(Default)]
pub(super) struct Tasks {
    /// Each open call has a clone of this.
    open: Arc<()>,
    made: AtomicU64,
}

impl Tasks {
    /// The call counts as open for as long as what this returns is kept.
    pub(super) fn note_call(&self) -> Arc<()> {
        self.made.fetch_add(1, Ordering::Relaxed);
        Arc::clone(&self.open)
    }
}

impl Context {
    /// Runs an agent, a turn or an item at `place`, and then waits for the tasks that it has left running.
    pub(super) fn run_code<T, F: Future<Output = Result<T>>, C: FnOnce(Self) -> F>(
        &self,
        place: Place,
        code: C,
    ) -> impl Future<Output = Result<T>> + use<T, F, C> {
        let (tasks, patience) = (Arc::<Tasks>::default(), self.patience());
        let code = code(Self { tasks: Arc::clone(&tasks), ..self.at(place) });
        async move {
            let result = code.await;
            let (made, mut quiet_since) = (tasks.made.load(Ordering::Relaxed), None);
            let mut latest = made;
            while Arc::strong_count(&tasks) > 1 {
                let has_moved = std::mem::replace(&mut latest, tasks.made.load(Ordering::Relaxed)) != latest;
                quiet_since = quiet_since.filter(|_| !has_moved && Arc::strong_count(&tasks.open) == 1);
                if latest - made > MAX_LATE_CALLS || quiet_since.get_or_insert_with(Instant::now).elapsed() > patience {
                    let why = "a task still has a clone of the context, and may make calls, though the code that was \
                               given it has returned; await that task or abort it, and keep no context for later";
                    return result.and(Err(Error::Invalid(why.to_owned())));
                }
                tokio::time::sleep(LOOK_EVERY).await;
            }
            result
        }
    }
}
