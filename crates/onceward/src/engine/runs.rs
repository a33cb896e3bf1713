//! The operations that move a run through its life.

use onceward_core::run::{Acquisition, Phase};
use onceward_core::{Error, Millis, Result, RunId, Wait};

use super::Engine;
use super::change::Change;
use crate::operation::{Acquire, Acquired, End, Lease, Renew, Start};

impl Engine {
    pub(super) async fn start(&self, Start { run, agent, input, queue }: Start) -> Result<()> {
        self.limits.check_name("agent's name", &agent)?;
        loop {
            let mut change = self.own_or_new(&run).await?;
            change.push(change.run.state.start(&run, &agent, &input, queue.as_deref())?).await?;
            if change.commit(&()).await? {
                return Ok(());
            }
        }
    }

    pub(super) async fn acquire(&self, Acquire { run, agent, input, queue, ttl, retry }: Acquire) -> Result<Acquired> {
        self.limits.check_name("agent's name", &agent)?;
        // A caller that is only waiting its turn need not load the journal to hear that it must wait on.
        if !retry && self.store.is_driven(&run).await? && self.check_visible(&run).await.is_ok() {
            return Ok(Acquired::Busy);
        }
        loop {
            let mut change = self.own_or_new(&run).await?;
            change.push(change.run.state.start(&run, &agent, &input, queue.as_deref())?).await?;
            change.follow_up().await?;
            let is_spared = self.is_remote && self.is_newly_reachable();
            let driven = is_spared || change.is_driven().await?;
            match change.run.state.acquire(&run, driven, retry)? {
                Acquisition::Lease(drafts) => change.push(drafts).await?,
                Acquisition::Busy => return Ok(Acquired::Busy),
                Acquisition::Paused => return Ok(Acquired::Waiting(change.run.state.waits(false))),
                Acquisition::Asleep(due) => return Ok(Acquired::Asleep(due)),
                Acquisition::Ended(outcome) => return Ok(Acquired::Ended(outcome)),
            }
            let lease = Acquired::Lease(self.grant(&mut change, ttl).await?);
            if change.commit(&lease).await? {
                return Ok(lease);
            }
        }
    }

    /// Completes a change that has taken the run's lease.
    pub(super) async fn grant(&self, change: &mut Change<'_>, ttl: Millis) -> Result<Lease> {
        change.hold(ttl.into());
        change.run.bookmark(self)?;
        let state = &change.run.state;
        Ok(Lease {
            epoch: state.epoch,
            len: change.run.tip.next,
            calls: state.calls().cloned().collect(),
            keep_before: state.keep_before,
            undos: self.effect_views(&state.undos()).await?,
        })
    }

    /// Loads a run that is to be started if it does not exist. Ids are shared, so another's cannot just look absent.
    async fn own_or_new<'a>(&'a self, id: &'a RunId) -> Result<Change<'a>> {
        Change::load(self, id).await.map_err(|error| match error {
            Error::NotFound(_) => Error::Conflict(format!("the id {id} is not available to this key; choose another")),
            error => error,
        })
    }

    pub(super) async fn renew(&self, Renew { run, epoch, ttl }: Renew) -> Result<()> {
        self.check_visible(&run).await?;
        if self.store.renew(&run, epoch, ttl.into()).await? {
            return Ok(());
        }
        self.leased.take(&run, epoch);
        Err(Error::LeaseLost(run))
    }

    pub(super) async fn end(&self, End { run, epoch, ending }: End) -> Result<Option<Vec<Wait>>> {
        loop {
            let mut change = Change::under_lease(self, &run, epoch).await?;
            change.push(change.run.state.end(&ending, change.run.stored())).await?;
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
