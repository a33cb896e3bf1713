//! Holding the effects of a store that has gone back in time.
//!
//! Such a store does not know of the effects that have happened since, so its runs could make them again. It shows in
//! two ways: the store itself sees a [`Setback`], or it lacks the entry that the [witness](crate::notary::witness) names.
//! Either way it gets the same hold as a backup, which binds every process until an operator releases it.

use std::sync::Arc;

use onceward_core::{Error, Event, JournalId, Result, RunId, Seq, StoreFault, Timestamp};
use onceward_ledger::Envelope;
use onceward_store::{Claim, Setback};

use crate::Engine;
use crate::notary::witness::Sighting;
use crate::notary::{Term, next_entry, read_ring};

impl Engine {
    /// Looks for signs that a store which has just been opened has gone back in time.
    pub(crate) async fn check_history(&self) -> Result<()> {
        let seen = self.witness.as_ref().and_then(|witness| witness.read()).filter(|seen| seen.is_of(self.ledger));
        let setback = match (&seen, self.store.setback()) {
            (_, Some(Setback::Restored)) => Some(Setback::Restored),
            (Some(seen), _) if !seen.is_in(&*self.store).await? => Some(Setback::CommitLost(seen.time)),
            // Another program has moved the log into the file, and nothing is lost.
            (Some(_), Some(Setback::LogLost)) => None,
            (_, setback) => setback,
        };
        self.recover_from(setback).await?;
        // Nothing but its witness shows that a database has had a ledger, even on a machine that only reads it.
        if let Some(witness) = self.witness.as_ref().filter(|it| !it.is_beside_its_store())
            && witness.read().is_none_or(|seen| !seen.is_of(self.ledger))
            && let Some(beginning) = Sighting::of_beginning(self.ledger, &*self.store).await?
        {
            witness.note(&beginning);
        }
        Ok(())
    }

    /// Acts on any setback that the store has come upon while it was open.
    pub(crate) async fn heed_setback(&self) -> Result<()> {
        match self.store.setback() {
            None => Ok(()),
            setback => Box::pin(self.recover_from(setback)).await,
        }
    }

    /// Claims runs. This is how a worker with nothing to do hears of a setback.
    pub(crate) async fn claim(&self, claim: &Claim) -> Result<Vec<RunId>> {
        let found = self.store.claim(claim).await?;
        self.heed_setback().await.map(|()| found)
    }

    /// The hold comes first, so a process that dies in between leaves the signs for the next to find.
    async fn recover_from(&self, setback: Option<Setback>) -> Result<()> {
        if let Some(setback) = setback {
            // What this process remembers may be among what was lost.
            let term = self.hold_for(setback).await?;
            self.notary.go_back_to(term);
            self.runs.clear();
            self.accounts.clear();
            self.nonces.clear();
        }
        self.store.clear_setback().await
    }

    /// Returns the term that the store is then in.
    async fn hold_for(&self, setback: Setback) -> Result<Arc<Term>> {
        let cause = match setback {
            Setback::LogLost => "its -wal file is missing, which had its latest commits",
            Setback::Restored => "it has been restored from a dump",
            Setback::CommitLost(_) => "it lacks a commit that it had acknowledged",
        };
        let reason = format!(
            "this store has gone back in time, as {cause}. It may not know of effects that have happened, so check the \
             unfinished runs against their targets first"
        );
        loop {
            let ring = read_ring(&*self.store).await?;
            if ring.ledger() != self.ledger {
                let message = "the store's ledger has been replaced by another; start this process again".to_owned();
                return Err(Error::Store { fault: StoreFault::Lost, message });
            }
            let term = Term::of(ring, &self.notary.key_file)?;
            let is_held = term.ring.charter.hold.as_ref().is_some_and(|hold| hold.reason().ends_with(&reason));
            if is_held || self.was_held_since(setback, term.number()).await? {
                return Ok(Arc::new(term));
            }
            let held = Event::LedgerHeld { reason: reason.clone() };
            let write = next_entry(&term.ring.chain, term.ring.tip, &term.key, held, &self.caller, self.clock.now())?;
            self.commit(vec![write], None).await?;
        }
    }

    /// A hold that is later than the lost commit was made after the loss. So each machine that comes upon the same loss
    /// does not undo the operator's release.
    async fn was_held_since(&self, setback: Setback, len: Seq) -> Result<bool> {
        let Setback::CommitLost(lost) = setback else { return Ok(false) };
        let recent = self.store.read(&JournalId::ledger(), Seq(len.0.saturating_sub(256))..len).await?;
        let headers = recent.iter().filter_map(|row| Envelope::parse(&row.envelope)?.header());
        let latest: Option<Timestamp> = headers.filter(|it| it.kind == "ledger.held").map(|it| it.time).max();
        Ok(latest.is_some_and(|held| held > lost))
    }
}
