//! The operations that move a run through its life.

use onceward_core::charter::is_hold;
use onceward_core::run::{Acquisition, Phase, Task};
use onceward_core::{Epoch, Error, Event, Millis, Result, RunId, Wait};
use onceward_protocol::{Acquire, Acquired, Calling, End, Lease, Renew, Start, StreamBatch};
use serde::Serialize;

use super::change::Change;
use crate::Engine;

/// The error for starting a run that is hidden from the caller. Ids are shared, so another's cannot just look absent.
pub(super) fn unavailable(id: &RunId, error: Error) -> Error {
    match error {
        Error::NotFound(_) => Error::Conflict(format!("the id {id} is not available to this key; choose another")),
        error => error,
    }
}

impl Engine {
    pub(crate) async fn start(&self, Start { run, agent, qualified, input, queue, budget }: Start) -> Result<()> {
        let task = Task { agent, qualified, input, queue, budget };
        loop {
            let mut change = Change::load(self, &run).await.map_err(|error| unavailable(&run, error))?;
            change.start(&task).await?;
            if change.commit(&()).await? {
                return Ok(());
            }
        }
    }

    pub(crate) async fn acquire(
        &self,
        Acquire { run, agent, qualified, input, queue, budget, ttl, retry, format }: Acquire,
    ) -> Result<Acquired> {
        let task = Task { agent, qualified, input, queue, budget };
        // A caller that is only waiting its turn need not load the journal to hear that it must wait on.
        if !retry && self.store.is_driven(&run).await? && self.check_visible(&run).await.is_ok() {
            return Ok(Acquired::Busy);
        }
        loop {
            let mut change = Change::for_lease(self, &run).await.map_err(|error| unavailable(&run, error))?;
            change.start(&task).await?;
            if change.follow_ancestors().await? {
                change.commit_aside().await?;
                continue;
            }
            change.follow_up().await?;
            let is_spared = self.is_remote && self.is_newly_reachable();
            let driven = is_spared || change.is_driven().await?;
            let stalls = change.run.state.stalls();
            match change.run.state.acquire(&run, driven, retry)? {
                Acquisition::Lease(drafts) => change.push(drafts).await?,
                Acquisition::Busy => return Ok(Acquired::Busy),
                Acquisition::Paused => return Ok(Acquired::Waiting(change.run.state.waits(false))),
                Acquisition::Asleep(due) => return Ok(Acquired::Asleep(due)),
                Acquisition::Ended(outcome) => return Ok(Acquired::Ended(outcome)),
            }
            let (state, has_children) = (&change.run.state, change.run.state.awaited().next().is_some());
            state.check_format(&run, format)?;
            // A run goes on with the input that it has on record, whose defaults may not be today's.
            let is_as_asked =
                (&state.agent, &state.qualified, &state.input) == (&task.agent, &task.qualified, &task.input);
            let recorded = (!is_as_asked).then(|| Calling::from(state));
            if let Some(lease) = self.grant(change, ttl, stalls, recorded, Acquired::Lease).await? {
                if retry && has_children {
                    self.requeue_descendants(&run).await?;
                }
                return Ok(lease);
            }
        }
    }

    /// Commits a change that has taken the run's lease, and returns the `reply` made of that, unless it was overtaken.
    pub(crate) async fn grant<T: Serialize + Sync>(
        &self,
        mut change: Change<'_>,
        ttl: Millis,
        stalls: u32,
        agent: Option<Calling>,
        reply: fn(Box<Lease>) -> T,
    ) -> Result<Option<T>> {
        change.start_lease(ttl.into());
        change.run.bookmark(self)?;
        let (run, state) = (change.id.clone(), &change.run.state);
        let mut lease = Box::new(Lease {
            epoch: state.epoch,
            len: change.run.tip.next,
            calls: state.calls().cloned().collect(),
            keep_before: state.keep_before,
            under_way: state.turns_under_way(),
            undos: self.effect_views(&state.undos()).await?,
            agent,
            metered: !state.budgets.is_empty(),
            stream: StreamBatch::default(),
            workspace: state.workspace,
            stalls,
            is_last_chance: state.is_on_last_chance(),
            interruption: state.interruption(),
        });
        let committed = if self.repeatable.is_some() {
            change.commit(&reply(lease.clone())).await?
        } else {
            change.commit_aside().await?
        };
        if committed && lease.epoch > Epoch(1) {
            lease.stream = self.stream_end(&run).await?;
        }
        Ok(committed.then(|| reply(lease)))
    }

    pub(crate) async fn renew(&self, Renew { run, epoch, ttl, executing }: Renew) -> Result<()> {
        self.check_visible(&run).await?;
        let (mut executing, now) = (executing.unwrap_or_default(), self.clock.now());
        executing.iter_mut().for_each(|call| call.since = call.since.min(now));
        executing.sort_by_key(|call| call.since);
        if self.store.renew(&run, epoch, ttl.into(), &executing).await? {
            return Ok(());
        }

        Err(Error::LeaseLost(run))
    }

    pub(crate) async fn end(&self, End { run, epoch, ending }: End) -> Result<Option<Vec<Wait>>> {
        loop {
            let mut change = Change::under_lease(self, &run, epoch, false).await?;
            let drafts = change.run.state.end(&ending, change.run.stored())?;
            let parked = match drafts.last().map(|draft| &draft.event) {
                Some(Event::RunParked { waits }) => waits.as_slice(),
                _ => &[],
            };
            let is_released = parked.iter().any(is_hold) && change.run.term.ring.charter.hold.is_none();
            if !is_released && change.await_top_up(parked).await? {
                change.push(drafts).await?;
            }
            let cancelled = change.run.state.cancellation(&run);
            if cancelled.is_some() {
                change.follow_up().await?;
            }
            let waits = (change.run.state.phase != Phase::Leased).then(|| change.run.state.waits(false));
            let committed =
                if cancelled.is_some() { change.commit_aside().await? } else { change.commit(&waits).await? };
            if committed {
                return cancelled.map_or(Ok(waits), Err);
            }
        }
    }
}
