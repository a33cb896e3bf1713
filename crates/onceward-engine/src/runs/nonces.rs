//! The operation by which an effect in flight reserves a nonce, and records what it signs under it.

use onceward_core::nonce::{Act, Claimant, Nonces, Slot};
use onceward_core::{Error, JournalId, Result};
use onceward_protocol::{NonceView, UseNonce};

use super::change::Change;
use crate::Engine;

/// The most nonces that one reservation closes.
const MAX_CLOSED: usize = 32;

impl Engine {
    pub(crate) async fn use_nonce(
        &self,
        UseNonce { run, epoch, account, intent, act, ahead }: UseNonce,
    ) -> Result<NonceView> {
        self.limits.check_name("account's name", &account)?;
        loop {
            // The run is held to its length, so a process that has lost its lease records nothing, and so sends nothing.
            let mut change = Change::under_lease(self, &run, epoch, true).await?;
            let effect = change.run.state.unsettled_with(&intent);
            let effect =
                effect.ok_or_else(|| Error::Conflict(format!("run {run} has no effect in flight with that key")))?;
            let id = JournalId::nonces(self.key.hash_key("nonces", &[&change.run.state.owner, &account]));
            let (mut nonces, mut place) = self.nonces.fetch(self, id).await?;
            let closed = match &act {
                Act::Reserve { spent, .. } => nonces.state.close(self.closable(&nonces.state, *spent).await?),
                _ => None,
            };
            let decided = nonces.state.decide(&run, &intent, act.clone())?;
            if let Some(event) = &decided {
                change.push(nonces.state.discrepancy(effect, event)?).await?;
            }
            change.others.extend(nonces.write(self, closed.into_iter().chain(decided).map(Into::into))?);
            if !change.commit_aside().await? {
                continue;
            }
            let nonces = &place.insert(nonces).state;
            let (own, ahead) = (nonces.of(&intent).cloned(), ahead.and_then(|nonce| nonces.slots.get(&nonce)).cloned());
            drop(place);
            let ahead = match ahead {
                Some(slot) => Some(self.claimant(&slot).await.map(|(claimant, _)| (slot, claimant))?),
                None => None,
            };
            return Ok(NonceView { own, ahead });
        }
    }

    /// Also returns whether the nonce's effect has no outcome.
    async fn claimant(&self, slot: &Slot) -> Result<(Claimant, bool)> {
        let Some(reservation) = &slot.reservation else { return Ok((Claimant::Gone, false)) };
        let holder = Change::unseen(self, &reservation.run).await?;
        let (run, driven) = (&holder.run.state, holder.is_driven().await?);
        Ok((slot.claimant(run, driven), run.unsettled_with(&reservation.intent).is_some()))
    }

    /// The newest are looked at, so that effects which stay in doubt keep no others from being closed.
    async fn closable(&self, nonces: &Nonces, spent: u64) -> Result<Vec<u64>> {
        let mut closable = Vec::new();
        for (nonce, slot) in nonces.slots.range(..spent).rev().take(MAX_CLOSED) {
            closable.extend((!self.claimant(slot).await?.1).then_some(*nonce));
        }
        Ok(closable)
    }
}
