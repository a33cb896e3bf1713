//! What a run's entries and reports mean for the journals of [business keys](crate::once).

use super::{Call, Leftover, Origin, ParsedCall, Report, Run};
use crate::{Agreement, Digest, Entry, Event, Failure, RunId};

/// What an effect takes in order to begin.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OnceKey {
    /// A business key, in the clear.
    Business(String),
    /// The right to undo the effect that this entry completed.
    Undo(Origin),
}

impl Run {
    /// What its newest entry, already folded in, means for a business key.
    pub fn once_consequence(&self, id: &RunId, entry: &Entry) -> Option<(Digest, Event)> {
        let effect = entry.settles.unwrap_or(entry.seq);
        let key = self.call(effect)?.effect()?.once?;
        let event = match entry.event {
            Event::EffectBegun { .. } => Event::OnceClaimed { run: id.clone(), effect },
            Event::EffectCompleted { .. } => Event::OnceUsed { completed: entry.seq },
            Event::EffectFailed { .. } => Event::OnceFreed {},
            _ => return None,
        };
        Some((key, event))
    }

    /// The effect that its newest entry has undone. That frees its business key.
    pub fn undone_by(&self, entry: &Entry) -> Option<&Leftover> {
        let origin = self.call(entry.settles?)?.key.site.undoes.as_ref()?;
        self.leftover(origin).filter(|_| matches!(entry.event, Event::EffectCompleted { .. }))
    }
}

impl Report {
    /// Why the call may not have the outcome of the effect that used its key, which `opened` records in `run` unless that
    /// has been erased.
    pub fn once_refusal(&self, run: &RunId, opened: Option<&Entry>) -> Option<Failure> {
        let name = &self.call.key.site.name;
        let Some(opened) = opened else {
            let why = format!("the once key of {name} was used by run {run}, which has been erased");
            return Some(Failure::new(Failure::ALREADY_DONE, why));
        };
        let compare = |first: &Call| self.comparison().ok().zip(ParsedCall::new(&first.key, &first.args).ok());
        let same = |first| compare(first).is_some_and(|(compare, first)| compare(&first) == Agreement::Same);
        if self.call.key.site.undoes.is_some() || opened.event.call().is_some_and(same) {
            return None;
        }
        let place = format!("entry {} of run {run}", opened.seq);
        Some(Failure::new(
            Failure::ALREADY_DONE,
            format!("the once key of {name} was used for another call or other arguments, at {place}"),
        ))
    }
}
