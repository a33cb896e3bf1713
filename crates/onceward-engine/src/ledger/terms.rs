//! The operations that begin a new term: holding effects, releasing them, and rotating the notary's key.

use onceward_core::erasure::check_reason;
use onceward_core::run::Status;
use onceward_core::{Event, Result, WaitKind};
use onceward_protocol::{Hold, Release};
use onceward_store::RunFilter;

use crate::Engine;
use crate::notary::key_file::next_key;
use crate::notary::{Term, next_entry};
use crate::runs::change::Change;

/// What came of a rotation.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Rotated {
    /// The new key.
    pub public_key: String,
    /// The one that it replaces.
    pub previous_key: String,
    /// The file that has both.
    pub key_file: std::path::PathBuf,
}

const PAGE: usize = 1000;

impl Engine {
    /// Returns `false` if `term` is over.
    async fn append_to_ledger(&self, term: &Term, event: Event) -> Result<bool> {
        let write = next_entry(&term.ring.chain, term.ring.tip, &term.key, event, &self.caller, self.clock.now())?;
        self.append(vec![write], None).await
    }

    pub(crate) async fn hold(&self, Hold { reason }: Hold) -> Result<()> {
        check_reason(&reason)?;
        loop {
            let term = self.notary.refresh().await?;
            if term.ring.charter.hold.is_some()
                || self.append_to_ledger(&term, Event::LedgerHeld { reason: reason.clone() }).await?
            {
                return Ok(());
            }
        }
    }

    /// No run can park for the hold once it has ended, so one pass finds them all. If that is cut short, asking again
    /// finishes it.
    pub(crate) async fn release(&self, Release {}: Release) -> Result<u64> {
        loop {
            let term = self.notary.refresh().await?;
            if term.ring.charter.hold.is_none() || self.append_to_ledger(&term, Event::LedgerReleased {}).await? {
                break;
            }
        }
        let (mut filter, mut woken) = (RunFilter { statuses: vec![Status::Waiting], ..RunFilter::default() }, 0);
        while let rows @ [.., last] = self.store.runs(filter.clone(), PAGE).await?.as_slice() {
            for row in rows.iter().filter(|row| row.standing.waits.contains(&WaitKind::Held)) {
                loop {
                    let mut change = Change::unseen(self, &row.id).await?;
                    let Some(requeued) = change.run.state.hold_ended() else { break };
                    change.push([requeued]).await?;
                    woken += u64::from(change.commit_aside().await?);
                }
            }
            filter.before = Some(last.number);
        }
        Ok(woken)
    }

    /// Puts the next key in the key file, and does not use it yet.
    pub(crate) async fn prepare_rotation(&self) -> Result<Rotated> {
        let term = self.notary.refresh().await?;
        let next = next_key(&self.notary.key_file, term.ring.keys())?;
        Ok(self.rotated(next.public().to_string(), term.ring.current().to_string()))
    }

    /// Hands over to the next key, or finishes doing so if that was cut short.
    pub(crate) async fn rotate(&self) -> Result<Rotated> {
        let began = self.notary.refresh().await?.ring.charter.retired_at.len();
        loop {
            let term = self.notary.refresh().await?;
            let charter = &term.ring.charter;
            if charter.retired_at.len() > began {
                return Ok(self.rotated(charter.keys[began + 1].clone(), charter.keys[began].clone()));
            }
            // The new key is on disk before it is named. Dying before that leaves it for the next try to use.
            let event = match charter.is_rotating() {
                false => {
                    let next = next_key(&self.notary.key_file, term.ring.keys())?;
                    Event::LedgerRotated { public_key: next.public().to_string() }
                }
                true => {
                    let (leaves, root) = self.notary.seal().await?.seal.head();
                    Event::KeyRetired { leaves, root }
                }
            };
            self.append_to_ledger(&term, event).await?;
        }
    }

    fn rotated(&self, public_key: String, previous_key: String) -> Rotated {
        Rotated { public_key, previous_key, key_file: self.notary.key_file.clone() }
    }
}
