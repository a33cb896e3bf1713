//! What stands between an effect and its beginning, beyond its own run: an effect left behind that it can stand for,
//! and another effect that has its business key.
//!
//! Both are in other journals, which the core cannot read. It names the key that it [needs](Ruling::Needs), and is
//! asked again once that has been looked up.

use std::collections::HashMap;

use super::{Fact, Origin, Report, Ruling, Run};
use crate::once::{Holder, Key};
use crate::{Digest, Draft, Error, Event, Result, Timestamp};

/// The keys that have been looked up: the hash under which each is stored, and the effect that has it.
pub type Keys = HashMap<Key, (Digest, Option<Holder>)>;

impl Run {
    /// Rules on a report from the holder of the lease.
    pub fn rule(&self, report: &Report, keys: &Keys, now: Timestamp) -> Result<Ruling> {
        let Fact::Begin { once, .. } = &report.fact else { return self.rule_alone(report, None, now) };
        for effect in self.leftovers_for(&report.call.key) {
            // Another fork may have undone it since it was listed, or be in the middle of that.
            let undo = Key::Undo(effect.completed.clone());
            match keys.get(&undo) {
                None if effect.undoable => return Ok(Ruling::Needs(undo)),
                None | Some((_, None)) => return Ok(Ruling::Claims(effect.completed.clone())),
                Some((_, Some(undoing))) if undoing.completed.is_none() => return Ok(Ruling::Held(undoing.clone())),
                Some(_) => {}
            }
        }
        let undoes = report.call.key.site.undoes.clone();
        if undoes.as_ref().is_some_and(|effect| !self.leftover(effect).is_some_and(|it| it.undo)) {
            return Err(Error::Invalid(format!(
                "{} undoes an effect that its run is not to undo",
                report.call.key.site.name
            )));
        }
        let undoes = undoes.map(Key::Undo);
        let Some(key) = undoes.or_else(|| once.clone().map(Key::Business)) else {
            return self.rule_alone(report, None, now);
        };
        let Some((hash, holder)) = keys.get(&key) else { return Ok(Ruling::Needs(key)) };
        let ruling = self.rule_alone(report, Some(*hash), now)?;
        // One that is stale still takes the outcome of another that has used its key, since nothing fires for that.
        let would_begin = |it: &Draft| matches!(it.event, Event::EffectBegun { .. } | Event::EffectStale { .. });
        let begins = matches!(&ruling, Ruling::Write(drafts) if drafts.iter().any(would_begin));
        Ok(match holder.clone().filter(|_| begins) {
            Some(Holder { run, effect, completed: Some(seq) }) => {
                Ruling::Used { effect, completed: Origin { run, seq } }
            }
            Some(holder) => Ruling::Held(holder),
            None => ruling,
        })
    }
}
