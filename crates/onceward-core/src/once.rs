//! Business keys: a journal for each, which lets one effect happen under it.
//!
//! A key's entries are appended atomically with the effect's own, so the two journals never disagree. They hold only
//! pointers: the arguments and the result stay in the run, and are erased with it.

use crate::run::{Call, Run};
use crate::{Digest, Entry, Event, Failure, Fold, Outcome, RunId, Seq};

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
            (Event::OnceFreed {}, Some(Holder { completed: None, .. })) => self.holder = None,
            _ => return Err("a business key cannot go that way"),
        }
        Ok(())
    }
}

/// What a run's newest entry, already folded into `run`, means for a business key.
pub fn consequence(id: &RunId, run: &Run, entry: &Entry) -> Option<(Digest, Event)> {
    let effect = entry.settles.unwrap_or(entry.seq);
    let key = run.call(effect)?.effect()?.once?;
    let event = match entry.event {
        Event::EffectBegun { .. } => Event::OnceClaimed { run: id.clone(), effect },
        Event::EffectCompleted { .. } => Event::OnceUsed { completed: entry.seq },
        Event::EffectFailed { .. } => Event::OnceFreed {},
        _ => return None,
    };
    Some((key, event))
}

/// What `second` gets when its key was used in `run`, by the effect that `opened` and `completed` record.
pub fn second_outcome(second: &Call, run: &RunId, opened: &Entry, completed: &Entry) -> Outcome {
    let name = &second.key.site.name;
    let same = |first: &Call| first.key.site.name == *name && first.key.digest == second.key.digest;
    match &completed.event {
        Event::EffectCompleted { outcome, .. } if opened.event.call().is_some_and(same) => outcome.clone(),
        _ => Outcome::Error(Failure::new(
            Failure::ALREADY_DONE,
            format!(
                "the once key of {name} was used for another call or other arguments, at entry {} of run {run}",
                opened.seq
            ),
        )),
    }
}
