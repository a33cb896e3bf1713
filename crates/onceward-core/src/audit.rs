//! Checking after the fact that a journal kept the guarantees.
//!
//! The folds enforce these as entries are written. This states them a second time, on purpose, and from envelopes
//! alone: so it catches a fault in a fold, and holds for an erased run too. Only verdicts need payloads.

use std::collections::{HashMap, HashSet};

use crate::record::Record;
use crate::{Entry, Epoch, Fold, Seq};

/// The signed fields of an entry that an audit goes by. They are described at [`Entry`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Outline<'a> {
    pub seq: Seq,
    pub kind: &'a str,
    pub epoch: Option<Epoch>,
    pub settles: Option<Seq>,
}

/// What has been seen of one journal. A fork's audit begins at its own first entry.
#[derive(Default)]
pub struct Audit {
    epoch: Epoch,
    is_leased: bool,
    /// The effects with no outcome, and whether an attempt at each is under way.
    effects: HashMap<Seq, bool>,
    /// The calls that began their effect in a later entry than their first, as after an approval.
    begun: HashSet<Seq>,
    answered: HashSet<Seq>,
    /// For a business key that is claimed, whether it has been used.
    once: Option<bool>,
    record: Record,
    has_ended: bool,
    is_erased: bool,
}

fn unless(holds: bool, complaint: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(complaint) }
}

impl Audit {
    /// Takes in the next entry, or names the guarantee that it breaks.
    pub fn see(&mut self, entry: Outline<'_>) -> Result<(), &'static str> {
        unless(!self.is_erased, "it follows an erasure")?;
        self.see_lease(entry)?;
        self.see_call(entry)?;
        self.once = match (entry.kind, self.once) {
            ("once.claimed", None) => Some(false),
            ("once.used", Some(false)) => Some(true),
            ("once.freed", Some(_)) => None,
            ("once.claimed" | "once.used" | "once.freed", _) => return Err("a business key is used twice"),
            (_, once) => once,
        };
        self.has_ended |= matches!(entry.kind, "run.completed" | "run.cancelled");
        self.is_erased = entry.kind == "journal.erased";
        Ok(())
    }

    fn see_lease(&mut self, Outline { kind, epoch, .. }: Outline<'_>) -> Result<(), &'static str> {
        let is_current = match kind {
            "run.leased" => epoch > Some(self.epoch),
            "run.edited" | "run.forked" => epoch >= Some(self.epoch),
            "effect.begun" | "effect.retried" => self.is_leased && epoch == Some(self.epoch),
            _ => epoch.is_none_or(|epoch| self.is_leased && epoch == self.epoch),
        };
        unless(is_current, "it was written under a lease that had ended")?;
        self.epoch = epoch.unwrap_or(self.epoch);
        self.is_leased = match kind {
            "run.leased" => true,
            "run.released" | "run.parked" | "run.completed" | "run.failed" | "run.handed_off" | "run.edited" => false,
            _ => self.is_leased,
        };
        Ok(())
    }

    fn see_call(&mut self, Outline { seq, kind, settles, .. }: Outline<'_>) -> Result<(), &'static str> {
        const ENDED: &str = "its effect already had an outcome, or had not begun";
        let call = settles.unwrap_or(seq);
        match kind {
            "effect.begun" => {
                let is_first = settles.is_none_or(|call| self.begun.insert(call));
                unless(is_first && self.effects.insert(call, true).is_none(), "its effect had already begun")
            }
            "effect.retried" => {
                unless(!self.effects.insert(call, true).ok_or(ENDED)?, "an attempt at its effect was under way")
            }
            "effect.doubted" | "effect.cleared" => unless(self.effects.insert(call, false).is_some(), ENDED),
            "effect.completed" | "effect.failed" => unless(self.effects.remove(&call).is_some(), ENDED),
            "question.answered" => unless(self.answered.insert(call), "its question had already been answered"),
            "wait.reopened" => {
                self.answered.remove(&call);
                Ok(())
            }
            "run.edited" => {
                (self.effects, self.begun, self.answered) = Default::default();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Takes in the payload too, of an entry of a record.
    pub fn see_record(&mut self, entry: &Entry) -> Result<(), &'static str> {
        unless(self.record.warrants(&entry.event), "its verdict does not follow from the record's rules")?;
        self.record.apply(entry)?;
        self.has_ended = !self.record.status.is_open();
        Ok(())
    }

    /// Whether the last entry was an erasure.
    pub fn is_erased(&self) -> bool {
        self.is_erased
    }

    /// Whether the run or record has ended for good, so that no later entry could add to what it did.
    pub fn is_finished(&self) -> bool {
        self.is_erased || (self.has_ended && self.effects.is_empty())
    }
}
