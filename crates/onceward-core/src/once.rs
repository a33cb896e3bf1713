//! Business keys: a journal for each, which lets one effect happen under it.
//!
//! A key's entries are appended atomically with the effect's own, so the two journals never disagree. They hold only
//! pointers: the arguments and the result stay in the run, and are erased with it.
//!
//! Two other things must happen at most once, and have a journal like this each: a signal with a key, and the undoing
//! of an effect.

use crate::{Entry, Event, Fold, RunId, Seq};

/// The state of one business key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Once {
    /// The effect that has the key, if any does.
    pub holder: Option<Holder>,
}

/// The effect that has a business key.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    /// Its run.
    pub run: RunId,
    /// The entry that opened it.
    pub effect: Seq,
    /// The entry that says it happened.
    pub completed: Option<Seq>,
}

impl Fold for Once {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match (&entry.event, &mut self.holder) {
            (Event::OnceClaimed { run, effect }, None) => {
                self.holder = Some(Holder { run: run.clone(), effect: *effect, completed: None });
            }
            (Event::OnceUsed { completed }, Some(holder @ Holder { completed: None, .. })) => {
                holder.completed = Some(*completed);
            }
            (Event::OnceFreed {}, Some(_)) => self.holder = None,
            _ => return Err("a business key cannot go that way"),
        }
        Ok(())
    }
}
