//! The task that keeps a run's lease alive, and that notices when nothing in the run can move.
//!
//! It runs on a thread of the engine's, so an agent that blocks its interpreter keeps its lease.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::Ending;
use onceward_core::{Error, Seq, Wait};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::Shared;
use super::divergence::{self, Mismatch};
use super::state::{Activity, Blocked, Slot, State};
use crate::operation::Renew;

/// How long a run with a wait must be still before it parks, so that its other tasks reach their own waits.
const QUIET: Duration = Duration::from_millis(50);
/// How often a run in which something is stuck is looked at.
const TICK: Duration = Duration::from_millis(20);

/// How often to look for answers, signals and pauses: while a call waits for one, and otherwise.
const LOOK_WHILE_WAITING: Duration = Duration::from_millis(100);
const LOOK_WHILE_WORKING: Duration = Duration::from_secs(1);

enum Review {
    /// Nothing is stuck, and the alarm will ring if that changes.
    Calm,
    /// Look again soon.
    Watch,
    Park(Box<Park>),
}

struct Park {
    waits: Vec<Wait>,

    mismatch: Option<Mismatch>,
    stirs: u64,
}

pub(super) async fn supervise(shared: Arc<Shared>) {
    let (lease, grace) = (shared.client.options().lease, shared.client.options().grace);
    let alarm = Arc::clone(&shared.state.lock().alarm);
    let (mut renew_at, mut looked) = (Instant::now() + lease / 3, Instant::now());
    let mut look = None::<JoinHandle<()>>;
    while !shared.state.lock().released {
        let review = review(&mut shared.state.lock(), grace);
        let look_at = looked + if matches!(review, Review::Calm) { LOOK_WHILE_WORKING } else { LOOK_WHILE_WAITING };
        match review {
            Review::Calm => drop(timeout_at(renew_at.min(look_at), alarm.notified()).await),
            Review::Watch => tokio::time::sleep_until(renew_at.min(Instant::now() + TICK)).await,
            Review::Park(park) => self::park(&shared, *park).await,
        }
        if Instant::now() >= look_at {
            // Not awaited: the wire may be busy for longer than the lease can wait.
            look = look.filter(|look| !look.is_finished()).or_else(|| Some(shared.look_for_news()));
            looked = Instant::now();
        }
        if Instant::now() >= renew_at && shared.state.lock().rehearsal.is_some() {
            renew_at += lease;
        } else if Instant::now() >= renew_at {
            renew_at = Instant::now() + lease / 3;
            let renewed =
                shared.client.execute(Renew { run: shared.run.clone(), epoch: shared.epoch, ttl: lease.into() }).await;
            // After any other error the lease may still be ours. If it is not, the next write is refused.
            if let Err(lost @ Error::LeaseLost(_)) = renewed {
                shared.state.lock().halt(lost);
            }
        }
    }
}

async fn park(shared: &Shared, Park { mut waits, mismatch, stirs }: Park) {
    if let Some(mismatch) = mismatch {
        match divergence::describe(&shared.client, &shared.run, mismatch).await {
            Ok(wait) => waits.push(wait),
            Err(error) => return shared.state.lock().halt(error),
        }
    }
    shared.end(Ending::Park { waits, seen: Seq::default() }, Some(stirs)).await;
}

fn review(state: &mut State, grace: Duration) -> Review {
    let any = |is: fn(&Activity) -> bool| state.slots.values().any(|slot| is(&slot.activity));
    let waiting = any(|it| matches!(it, Activity::Waiting(_)));
    let working = state.unanswered > 0 || state.has_working_call();
    if state.is_leaving() && state.halted.is_none() {
        if !working && !state.parking && state.stirred.0.elapsed() >= QUIET {
            state.halt(Error::Stopped);
        }
        return Review::Watch;
    }
    let mismatch = divergence::find(state);
    if state.halted.is_some() || !(waiting || mismatch.is_some() || any(|it| *it == Activity::Queued)) {
        return Review::Calm;
    }
    let (still_for, stirs) = (state.stirred.0.elapsed(), state.stirred.1);
    // An item that has begun, or an outcome on its way to the agent, will soon lead to more calls.
    let expecting =
        state.slots.values().any(|slot| slot.outcome_at().is_some() && !matches!(slot.activity, Activity::Waiting(_)))
            || state.batches.values().any(|batch| !batch.running.is_empty() || !batch.pending.is_empty());
    if any(|it| *it == Activity::Lingering) || (still_for >= grace && skip_dropped_steps(state)) || working {
        return Review::Watch;
    }
    if still_for < if expecting || mismatch.is_some() { grace } else { QUIET } || !(waiting || mismatch.is_some()) {
        return Review::Watch;
    }
    let own_wait = |slot: &Slot| match &slot.activity {
        Activity::Waiting(Blocked::Wait(wait)) => Some((**wait).clone()),
        _ => None,
    };
    let mut waits: Vec<_> = state.slots.values().filter_map(own_wait).collect();
    // Many calls may wait for one budget or breaker.
    let mut seen = HashSet::new();
    waits.retain(|wait| seen.insert((wait.id.clone(), wait.name.clone())));
    Review::Park(Box::new(Park { waits, mismatch, stirs }))
}

/// Stops waiting for recorded steps that the code no longer makes, where they only hold up the order of delivery.
fn skip_dropped_steps(state: &mut State) -> bool {
    let queued = state.slots.values().filter(|slot| slot.activity == Activity::Queued);
    let places: Vec<_> = queued.filter_map(|slot| Some((slot.frame(), slot.outcome_at()?))).collect();
    let skipped = places.into_iter().filter(|(frame, outcome)| state.replay.skip(*frame, *outcome)).count() > 0;
    if skipped {
        state.ring(|slot| slot.activity == Activity::Queued);
        state.stir();
    }
    skipped
}
