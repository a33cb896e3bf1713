//! The ledger's own journal: which keys the notary has had, and whether effects are held.
//!
//! A rotation takes two entries. The outgoing key names the new one, and from then on the store refuses whatever was
//! decided without knowing that. Everything is then sealed, and the new key signs the head of that tree. So an
//! entry that somebody signs with the old key later can be told from a true one.

use serde_json::json;

use crate::{Digest, Entry, Event, Fold, Time, Wait, WaitKind};

/// The id of the wait of an effect that a hold keeps back.
const HOLD: &str = "held-ledger";

/// What the ledger's own journal adds up to.
#[derive(Clone, Debug, Default)]
pub struct Charter {
    /// The notary's public keys, oldest first. The last one signs.
    pub keys: Vec<String>,
    /// For each key that has been retired, the size and root of the tree under which all that it signed lies.
    pub retired_at: Vec<(u64, Digest)>,
    /// What tells the notary's secret from another.
    pub secret_check: Option<Digest>,
    /// The wait of every effect, while effects are held.
    pub hold: Option<Wait>,
}

impl Charter {
    /// Whether a rotation has had only the first of its entries.
    pub fn is_rotating(&self) -> bool {
        self.keys.len() > self.retired_at.len() + 1
    }
}

/// Whether `wait` is for the end of a hold.
pub fn is_hold(wait: &Wait) -> bool {
    wait.kind == WaitKind::Held && wait.id.split('@').next() == Some(HOLD)
}

impl Fold for Charter {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match &entry.event {
            Event::LedgerCreated { public_key, secret_check } if self.keys.is_empty() => {
                (self.keys, self.secret_check) = (vec![public_key.clone()], Some(*secret_check));
            }
            _ if self.keys.is_empty() => return Err("the ledger has not begun"),
            Event::LedgerRotated { public_key } if !self.is_rotating() && !self.keys.contains(public_key) => {
                self.keys.push(public_key.clone());
            }
            Event::KeyRetired { leaves, root } if self.is_rotating() => self.retired_at.push((*leaves, *root)),
            Event::LedgerHeld { reason } => {
                let reason = format!("all effects were held by {} at {}: {reason}", entry.actor, Time(entry.time));
                let wait = Wait::new(WaitKind::Held, "ledger", entry.seq, json!({"reason": reason}));
                self.hold = Some(Wait { id: HOLD.to_owned(), ..wait });
            }
            Event::LedgerReleased {} if self.hold.is_some() => self.hold = None,
            _ => return Err("it cannot happen to the ledger as it stands"),
        }
        Ok(())
    }
}
