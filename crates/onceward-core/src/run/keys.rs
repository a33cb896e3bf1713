//! What stands between an effect and its beginning, beyond its own run: an effect left behind that it can stand for,
//! and another effect that has its business key.
//!
//! Both are in other journals, which the core cannot read. It names the key that it [needs](Ruling::Needs), and is
//! asked again once that has been looked up.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Fact, Leftover, OnceKey, Origin, ParsedCall, Report, Ruling, Run};
use crate::once::Holder;
use crate::{Agreement, Digest, Draft, Error, Event, Result, Timestamp};

/// What has been looked up for a ruling.
#[derive(Debug, Default)]
pub struct Keys {
    /// For each key, the hash under which it is stored, and the effect that has it.
    pub holders: HashMap<OnceKey, (Digest, Option<Holder>)>,
    /// The calls that have been read.
    pub calls: LeftoverCalls,
    /// The updates of memory that were left behind, and that this one may repeat, though it is not the same.
    pub unlike: HashSet<Origin>,
    /// The writes to memory that were left behind, and have been found to have no bearing on this one.
    pub unrelated: HashSet<Origin>,
}

/// The calls of effects that were left behind, by the entries that began them.
pub type LeftoverCalls = Arc<HashMap<Origin, ParsedCall>>;

impl Leftover {
    fn began(&self) -> Origin {
        Origin { run: self.completed.run.clone(), seq: self.begun }
    }

    /// Whether the reported call is the one that made this effect, if their hashes are enough to tell.
    fn is_made_by(&self, report: &Report, is_loose: bool) -> Option<bool> {
        let key = &report.call.key;
        match (self.digest, self.fingerprint) == (key.digest, key.fingerprint) {
            true => (self.qualified == key.qualified).then_some(true),
            false => (!is_loose && self.fingerprint.is_none()).then_some(false),
        }
    }
}

impl Run {
    /// Rules on a report from the holder of the lease.
    pub fn rule(&self, report: &Report, keys: &Keys, now: Timestamp) -> Result<Ruling> {
        let Fact::Begin { once, .. } = &report.fact else { return self.rule_alone(report, keys, None, now) };
        let has_leftovers = !self.leftovers.is_empty() || !self.conversation.left_behind().is_empty();
        let is_loose = has_leftovers && report.loosely().unwrap_or(&report.call.args).may_agree_loosely();
        let told = |verdict| {
            let stands =
                |it: &&Leftover| !keys.unlike.contains(&it.completed) && !keys.unrelated.contains(&it.completed);
            let candidates = self.leftovers_for(&report.call.key).filter(stands);
            candidates.filter(move |effect| effect.is_made_by(report, is_loose) == verdict)
        };
        // Those that a deploy may have changed are compared only if none is certain, as their calls must be read.
        let compare = told(None).next().map(|_| report.comparison()).transpose()?;
        for (effect, is_certain) in told(Some(true)).map(|it| (it, true)).chain(told(None).map(|it| (it, false))) {
            match keys.calls.get(&effect.began()) {
                _ if is_certain => {}
                None => return Ok(Ruling::NeedsCalls(told(None).map(Leftover::began).collect())),
                Some(recorded) if compare.as_ref().is_some_and(|it| it(recorded) == Agreement::Different) => continue,
                Some(_) => {}
            }
            // Another fork may have undone it since it was listed, or be in the middle of that.
            let undo = OnceKey::Undo(effect.completed.clone());
            match keys.holders.get(&undo) {
                None if effect.undoable => return Ok(Ruling::Needs(undo)),
                None | Some((_, None)) => return Ok(Ruling::Claims(effect.completed.clone())),
                Some((_, Some(undoing))) if undoing.completed.is_none() => return Ok(Ruling::KeyBusy(undoing.clone())),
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
        let undoes = undoes.map(OnceKey::Undo);
        let Some(key) = undoes.or_else(|| once.clone().map(OnceKey::Business)) else {
            return self.rule_alone(report, keys, None, now);
        };
        let Some((hash, holder)) = keys.holders.get(&key) else { return Ok(Ruling::Needs(key)) };
        let ruling = self.rule_alone(report, keys, Some(*hash), now)?;
        // One that is stale, or a repeat, still takes the outcome of another that has used its key: nothing fires for that.
        let would_begin = |it: &Draft| {
            matches!(
                it.event,
                Event::EffectBegun { .. } | Event::EffectStale { .. } | Event::QuestionAsked { repeats: Some(_), .. }
            )
        };
        let begins = matches!(&ruling, Ruling::Write(drafts) if drafts.iter().any(would_begin));
        Ok(match holder.clone().filter(|_| begins) {
            Some(Holder { run, effect, completed: Some(seq) }) => {
                Ruling::Used { effect, completed: Origin { run, seq } }
            }
            Some(holder) => Ruling::KeyBusy(holder),
            None => ruling,
        })
    }
}
