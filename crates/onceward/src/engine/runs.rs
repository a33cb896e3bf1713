//! The operations that move a run through its life.

use onceward_core::run::{Acquisition, Phase};
use onceward_core::{Error, Result, Wait};

use super::Engine;
use super::change::Change;
use crate::operation::{Acquire, Acquired, End, Lease, Renew, Start};

impl Engine {
    pub(super) async fn start(&self, Start { run, agent, input }: Start) -> Result<()> {
        self.limits.check_name("agent's name", &agent)?;
        loop {
            let mut change = Change::load(self, &run).await?;
            change.push(change.run.state.start(&run, &agent, &input)?).await?;
            if change.commit().await? {
                return Ok(());
            }
        }
    }

    pub(super) async fn acquire(&self, Acquire { run, agent, input, ttl, retry }: Acquire) -> Result<Acquired> {
        self.limits.check_name("agent's name", &agent)?;
        // A caller that is only waiting its turn need not load the journal to hear that it must wait on.
        if !retry && self.store.is_driven(&run).await? {
            return Ok(Acquired::Busy);
        }
        loop {
            let mut change = Change::load(self, &run).await?;
            change.push(change.run.state.start(&run, &agent, &input)?).await?;
            change.follow_up().await?;
            let driven = change.is_driven().await?;
            match change.run.state.acquire(&run, driven, retry)? {
                Acquisition::Lease(drafts) => change.push(drafts).await?,
                Acquisition::Busy => return Ok(Acquired::Busy),
                Acquisition::Paused => return Ok(Acquired::Waiting(change.run.state.waits(false))),
                Acquisition::Asleep(due) => return Ok(Acquired::Asleep(due)),
                Acquisition::Ended(outcome) => return Ok(Acquired::Ended(outcome)),
            }
            change.hold(ttl.into());
            change.run.bookmark(self)?;
            let state = &change.run.state;
            let lease = Acquired::Lease(Lease {
                epoch: state.epoch,
                len: change.run.tip.next,
                calls: state.calls().cloned().collect(),
                keep_before: state.keep_before,
                undos: self.effect_views(&state.undos()).await?,
            });
            if change.commit().await? {
                return Ok(lease);
            }
        }
    }

    pub(super) async fn renew(&self, Renew { run, epoch, ttl }: Renew) -> Result<()> {
        if self.store.renew(&run, epoch, ttl.into()).await? {
            return Ok(());
        }
        self.leased.lock().remove(&(run.clone(), epoch));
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
            if change.commit().await? {
                return cancelled.map_or(Ok(waits), Err);
            }
        }
    }
}
