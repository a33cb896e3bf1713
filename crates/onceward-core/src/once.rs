//! Business keys: a journal for each, which lets one effect happen under it.
//!
//! A key's entries are appended atomically with the effect's own, so the two journals never disagree. They hold only
//! pointers: the arguments and the result stay in the run, and are erased with it.
//!
//! Two other things must happen at most once, and have a journal like this each: a signal with a key, and the undoing
//! of an effect.

use crate::run::{Call, Leftover, Origin, ParsedCall, Report, Run};
use crate::{Agreement, Digest, Entry, Event, Failure, Fold, RunId, Seq};

/// What an effect takes in order to begin.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// A business key, in the clear.
    Business(String),
    /// The right to undo the effect that this entry completed.
    Undo(Origin),
}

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

/// The effect that a run's newest entry has undone. That frees its business key.
pub fn undone<'a>(run: &'a Run, entry: &Entry) -> Option<&'a Leftover> {
    let origin = run.call(entry.settles?)?.key.site.undoes.as_ref()?;
    run.leftover(origin).filter(|_| matches!(entry.event, Event::EffectCompleted { .. }))
}

/// Why `second` may not have the outcome of the effect that used its key, which `opened` records in `run` unless that
/// has been erased.
pub fn refusal(second: &Report, run: &RunId, opened: Option<&Entry>) -> Option<Failure> {
    let name = &second.call.key.site.name;
    let Some(opened) = opened else {
        let why = format!("the once key of {name} was used by run {run}, which has been erased");
        return Some(Failure::new(Failure::ALREADY_DONE, why));
    };
    let compare = |first: &Call| second.comparison().ok().zip(ParsedCall::new(&first.key, &first.args).ok());
    let same = |first| compare(first).is_some_and(|(compare, first)| compare(&first) == Agreement::Same);
    if second.call.key.site.undoes.is_some() || opened.event.call().is_some_and(same) {
        return None;
    }
    let place = format!("entry {} of run {run}", opened.seq);
    Some(Failure::new(
        Failure::ALREADY_DONE,
        format!("the once key of {name} was used for another call or other arguments, at {place}"),
    ))
}
