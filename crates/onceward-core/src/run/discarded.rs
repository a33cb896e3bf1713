//! The effects of work that is thrown away: a branch that loses a `first`, a conversation's turn that does not complete,
//! or a framework's unfinished step whose state a person replaces.
//!
//! The agent never hears of those effects, so it may well make them again. Suppose a branch sends a refund and loses,
//! and the code after the race sends the same refund. That may be a mistake or may be meant, and only a person can
//! tell. So within the turn or item that held the race, the second refund needs approval.
//!
//! The fold has forgotten the effects in items and turns that had already ended, so they are found in the journal.

use std::collections::{BTreeMap, HashMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::notes::STATE_TOPIC;
use super::{Aftermath, Attachment, CallKey, CallKind, CallRecord, Frame, Leftover, Origin, Run};
use crate::memory::MemoryWrite;
use crate::{Digest, Draft, Entry, Event, Outcome, RunId, Seq};

/// An effect of a branch that lost a `first`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    /// The entry that has its outcome.
    pub at: Seq,
    /// Its name.
    pub name: String,
    /// The digest of its arguments.
    pub digest: Digest,
}

/// For each turn or item that is open, and for the top of the run, the effects of the losing branches in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct LostEffects(BTreeMap<Option<Frame>, InScope>);

#[derive(Clone, Debug, Default, PartialEq)]
struct InScope {
    entries: Vec<Seq>,
    effects: HashMap<(String, Digest), Seq>,
    /// Those that are guarded whatever their arguments.
    names: HashMap<String, Seq>,
}

impl LostEffects {
    pub(super) fn add(&mut self, entry: Seq, scope: Option<Frame>, effects: &[Lost]) {
        let scope = self.0.entry(scope).or_default();
        scope.entries.push(entry);
        scope.effects.extend(effects.iter().map(|it| ((it.name.clone(), it.digest), it.at)));
    }

    /// The step starts again from another state, so it may make the same effect with other arguments.
    pub(super) fn add_by_name(&mut self, entry: Seq, scope: Frame, effects: &[Lost]) {
        self.add(entry, Some(scope), effects);
        // All the updates of memory have one name.
        let named = effects.iter().filter(|it| it.name != MemoryWrite::UPDATE).map(|it| (it.name.clone(), it.at));
        self.0.entry(Some(scope)).or_default().names.extend(named);
    }

    pub(super) fn end(&mut self, frame: Frame) {
        self.0.remove(&Some(frame));
    }

    /// Ends all the frames of the map or loop that entry `of` opened.
    pub(super) fn end_all(&mut self, of: Seq) {
        let (first, last) = Frame::all_of(of).into_inner();
        while let Some(frame) = self.0.range(Some(first)..=Some(last)).next().map(|(frame, _)| *frame) {
            self.0.remove(&frame);
        }
    }

    pub(super) fn needed(&self) -> impl Iterator<Item = Seq> {
        self.0.values().flat_map(|scope| &scope.entries).copied()
    }
}

/// A search for the effects that were made in some frames, at any depth.
pub struct DiscardedEffects {
    /// The entry to read from.
    pub from: Seq,
    frames: HashSet<Frame>,
    /// The calls that are known to be inside those frames, and that may have frames of their own.
    containers: HashSet<Seq>,
    made: Aftermath,
    /// The effects that have asked for approval.
    asking: HashMap<Seq, CallKey>,
    /// Those that took the result of an effect that was left behind.
    skipped: Vec<Lost>,
}

impl Run {
    /// The search that `draft` calls for, if it throws away work that has made an effect.
    pub fn discarded_effects(&self, draft: &Draft) -> Option<DiscardedEffects> {
        let frames = match draft.event {
            Event::FirstDecided { index, .. } => self.losers(draft.settles?, index),
            Event::TurnEnded { outcome: Outcome::Error(_), taken: Some(_), .. } => vec![self.present_turn_frame()?],
            _ => return None,
        };
        self.effects_in(frames, Seq(0))
    }

    /// The search that a person's note calls for, if its `attachments` replace the state of a framework that has made an
    /// effect since it last saved that. Also returns the turn that those effects are in.
    pub fn effects_of_unfinished_step(&self, attachments: &[Attachment]) -> Option<(DiscardedEffects, Frame)> {
        let saved = self.noted_state().filter(|_| attachments.iter().any(|it| it.topic == STATE_TOPIC))?;
        let of = self.main_loop()?.seq;
        let turn = Frame { of, index: self.present_turn(of)? };
        Some((self.effects_in(vec![turn], saved)?, turn))
    }

    fn effects_in(&self, frames: Vec<Frame>, since: Seq) -> Option<DiscardedEffects> {
        // A claim leaves no trace in the items and turns round it.
        let has_claims = self.may_have_claims();
        let inside: Vec<_> = frames.iter().flat_map(|frame| self.within(*frame)).collect();
        let may_have_acted = |it: &&&CallRecord| {
            it.last_effect().is_some() || (has_claims && !matches!(it.key.kind, CallKind::Step | CallKind::Signal))
        };
        let from = inside.iter().filter(may_have_acted).map(|record| record.seq).filter(|seq| *seq >= since).min()?;
        // An effect in an item that has not ended may be the first entry read, after the one that began its map.
        let containers = inside.iter().map(|record| record.seq).collect();
        let (made, asking, skipped) = Default::default();
        Some(DiscardedEffects { from, frames: HashSet::from_iter(frames), containers, made, asking, skipped })
    }

    /// The effect of a failed turn, or from before a retry, that `drafts` ask a person about, as it may be repeated.
    pub fn suspected_repeat(&self, drafts: &[Draft]) -> Option<Origin> {
        let Event::QuestionAsked { repeats: Some(at), .. } = drafts.first()?.event else { return None };
        let mut left_behind = self.conversation.left_behind().iter().chain(self.retried_over());
        left_behind.rfind(|it| it.completed.seq == at).map(|it| it.completed.clone())
    }

    /// The entry of the earlier effect that a new one may be a repeat of, by mistake. It is none of those that are
    /// known to be `unrelated`.
    pub(super) fn repeated_by(&self, key: &CallKey, unrelated: &HashSet<Origin>) -> Option<Seq> {
        let name = &key.site.name;
        if key.site.undoes.is_some() || MemoryWrite::is_harmless_to_repeat(name) {
            return None;
        }
        // All the updates of memory have one name, and their arguments tell which key each is for.
        let is_alike = |it: &&Leftover| it.name == *name && (name != MemoryWrite::UPDATE || it.digest == key.digest);
        let left_behind = self.conversation.left_behind().iter().chain(self.retried_over());
        let left_behind = left_behind.filter(|it| !unrelated.contains(&it.completed)).rfind(is_alike);
        let lost = || {
            let scopes = std::iter::successors(key.site.frame, |frame| self.call(frame.of)?.key.site.frame);
            let mut scopes = scopes.map(Some).chain([None]).filter_map(|scope| self.lost.0.get(&scope));
            scopes.find_map(|scope| scope.effects.get(&(name.clone(), key.digest)).or(scope.names.get(name)).copied())
        };
        left_behind.map(|effect| effect.completed.seq).or_else(lost)
    }
}

impl DiscardedEffects {
    /// The kinds of entry that it needs to see.
    pub const KINDS: &[&str] =
        &["map.started", "loop.started", "question.asked", "effect.begun", "effect.completed", "effect.skipped"];

    /// Takes in the next entry. `owner` is the run that wrote it, which for a fork may be an ancestor.
    pub fn see(&mut self, owner: &RunId, entry: &Entry) {
        let is_inside = |frame: Frame| self.frames.contains(&frame) || self.containers.contains(&frame.of);
        let (call, key) = (entry.settles.unwrap_or(entry.seq), entry.event.call().map(|call| &call.key));
        match (&entry.event, key) {
            (_, Some(key)) if !key.site.frame.is_some_and(is_inside) => {}
            (Event::MapStarted { .. } | Event::LoopStarted { .. }, Some(_)) => drop(self.containers.insert(call)),
            (Event::QuestionAsked { .. }, Some(key)) => drop(self.asking.insert(call, key.clone())),
            (Event::EffectSkipped { outcome: Outcome::Result(_), .. }, key) => {
                let lost = |key: &CallKey| Lost { at: entry.seq, name: key.site.name.clone(), digest: key.digest };
                self.skipped.extend(key.or(self.asking.get(&call)).map(lost));
            }
            _ => self.made.see(owner, entry),
        }
    }

    fn made(&self) -> impl Iterator<Item = Leftover> {
        self.made.effects().into_iter().filter(|it| !MemoryWrite::is_harmless_to_repeat(&it.name))
    }

    fn lost(&self) -> Vec<Lost> {
        let lost = self.made().map(|Leftover { completed, name, digest, .. }| Lost { at: completed.seq, name, digest });
        lost.chain(self.skipped.iter().cloned()).collect()
    }

    /// The entry that guards the effects of an unfinished step in the turn `scope`, with those that are still in doubt.
    pub fn guard_step(self, run: &Run, scope: Frame) -> Option<Draft> {
        let doubted = |it: &CallRecord| Lost { at: it.seq, name: it.key.site.name.clone(), digest: it.key.digest };
        let mut effects = self.lost();
        effects.extend(run.unsettled_effects().map(|(record, _)| doubted(record)));
        (!effects.is_empty()).then(|| Event::StateLeftBehind { effects, scope }.into())
    }

    /// The entries to write in place of `draft`, given the `run` as it stands before that.
    pub fn finish(self, run: &Run, mut draft: Draft) -> Vec<Draft> {
        if let Event::TurnEnded { left_behind, .. } = &mut draft.event {
            let listed = left_behind.iter().chain(run.conversation.left_behind());
            let listed: HashSet<_> = listed.map(|it| it.completed.clone()).collect();
            left_behind.extend(self.made().filter(|it| !listed.contains(&it.completed)));
            return vec![draft];
        }
        let effects = self.lost();
        let is_a_branch = |frame: &Frame| run.call(frame.of).is_some_and(|it| it.key.kind == CallKind::First);
        let race = draft.settles.and_then(|race| run.call(race));
        let scope = race.and_then(|race| run.frames_of(race).find(|frame| !is_a_branch(frame)));
        let guard = (!effects.is_empty()).then(|| run.draft(None, Event::FirstLeftBehind { effects, scope }));
        [draft].into_iter().chain(guard).collect()
    }
}
