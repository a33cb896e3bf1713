//! Edits and forks: going on from an earlier entry, perhaps with something changed.
//!
//! Nothing is removed. A new entry says "the state is what it was at entry N", by listing the entries that folded to
//! that state, as a bookmark does. An edit writes it at the end of the run's own journal. A fork writes it as the first
//! entry of a new journal, whose earlier entries are its parent's. The change itself is an ordinary entry after that
//! one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::control::ABANDONED;
use super::waiting::check;
use super::{Aftermath, Answering, CallKind, CallRecord, Frame, Leftover, Origin, Phase, Progress, Run, Validate};
use crate::access::Caller;
use crate::{
    Cost, Draft, Entry, Error, Event, Json, Limits, Outcome, Result, RunId, Seq, Span, Value, Wait, WaitKind,
    is_default,
};

/// What an edit or a fork records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rewind {
    /// The entry that the run goes on from.
    pub at: Seq,
    /// The entries that fold to the state at `at`.
    pub spans: Vec<Span>,
    /// The effects that happened after `at`, and have not been undone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left_behind: Vec<Leftover>,
    /// Which other effects must be approved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gate: Gate,
    /// Where the run was forked from, if it is a fork.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Origin>,
    /// What the run has spent: all that it had before an edit, and nothing for a new fork.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spent: Cost,
}

/// Which new effects need approval, whatever their code says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "EffectGate")]
pub enum Gate {
    /// None.
    #[default]
    Open,
    /// All.
    Always,
    /// Those begun before its loop has ended this turn, or with none, before the run ends.
    During(Option<Frame>),
    /// The same, but only those that have the name of an effect that was left behind.
    Alike(Option<Frame>),
}

/// What to change at the entry that a run goes on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Amendment {
    /// Give its question this answer.
    Answer(Value),
    /// Replace the checkpoint in force.
    State(Value),
    /// Replace the result of its step.
    Result(Value),
    /// Apply this JSON Patch to the result of its step or, if it is no step's, to the checkpoint in force.
    Patch(Json),
}

/// What a fork does about effects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ForkEffects {
    /// Whether new ones fire without approval.
    pub live: bool,
    /// Whether those left behind are undone first, where they can be.
    pub undo: bool,
}

/// What an amendment is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The entry that opened its call.
    pub call: Seq,
    /// The entry to go back to.
    pub at: Seq,
}

impl Run {
    /// Finds what `amendment` would change, in the run as it stood at `entry`. Without an entry, that is the latest
    /// checkpoint.
    pub fn target(&self, entry: Option<&Entry>, amendment: &Amendment) -> Result<Target> {
        let record = entry.and_then(|entry| self.call(entry.settles.unwrap_or(entry.seq)));
        let step =
            record.filter(|it| it.key.kind == CallKind::Step).and_then(|it| Some((it.seq, it.ended.as_ref()?.seq)));
        let checkpoint = |record: &CallRecord| match &record.progress {
            Progress::Loop(turns) => Some((record.seq, turns.state_at)),
            _ => None,
        };
        let state = || record.and_then(checkpoint).or_else(|| checkpoint(self.main_loop()?));
        let question = |record: &CallRecord| match &record.progress {
            Progress::Wait(_) if record.wait_kind() == WaitKind::Question => Some((record.seq, record.seq)),
            _ => None,
        };
        let (found, lacks) = match amendment {
            Amendment::Answer(_) => (record.and_then(question), "question"),
            Amendment::Result(_) => (step, "step's outcome"),
            Amendment::State(_) => (state(), "checkpoint"),
            Amendment::Patch(_) => (step.or_else(state), "checkpoint or step's outcome"),
        };
        let place = entry.map_or("the run".to_owned(), |entry| format!("entry {} ({})", entry.seq, entry.event.kind()));
        let (call, at) =
            found.ok_or_else(|| Error::Invalid(format!("{place} has no {lacks}; `onceward log` lists the entries")))?;
        Ok(Target { call, at })
    }

    /// The checkpoint or result of `call`, which is what a patch applies to.
    pub fn amendable(&self, call: Seq) -> Option<&Value> {
        let record = self.call(call)?;
        match (&record.progress, record.ended.as_ref().map(|ended| &ended.outcome)) {
            (Progress::Loop(turns), _) => Some(&turns.state),
            (_, Some(Outcome::Result(result))) => Some(result),
            _ => None,
        }
    }

    /// The entry that makes `amendment` to `call`, in the run as it stood at the target.
    pub fn amend(&self, call: Seq, amendment: &Amendment, limits: &Limits, validate: Validate) -> Result<Draft> {
        let missing = || Error::Invalid(format!("entry {call} has nothing that can be changed in that way"));
        let (record, before) = (self.call(call).ok_or_else(missing)?, self.amendable(call));
        let value = match amendment {
            Amendment::Answer(answer) => {
                if record.open_wait().is_some_and(|it| !it.approvers.is_empty()) {
                    let why = "it names its approvers; fork the run with no answer, and have one of them answer there";
                    return Err(Error::Forbidden(format!("the question at entry {call} cannot be answered so: {why}")));
                }
                let answering = Answering { answer, caller: &Caller::local(""), by: None, reason: None };
                return self.answer(&Wait::id_of(WaitKind::Question, call), answering, validate)?.ok_or_else(missing);
            }
            Amendment::State(value) | Amendment::Result(value) => {
                value.with_histories_of(&before.cloned().unwrap_or_default(), limits)?
            }
            Amendment::Patch(patch) => before.cloned().unwrap_or_default().patched(patch, limits)?,
        };
        let name = &record.key.site.name;
        let event = match &record.progress {
            Progress::Loop(turns) => {
                check(validate, &format!("the state of {name}"), &turns.schema, &value, before)?;
                Event::LoopEdited { state: value }
            }
            _ => {
                before.map(|before| before.check_same_shape(&value, &format!("the result of {name}"))).transpose()?;
                Event::StepEdited { result: value }
            }
        };
        Ok(Draft { epoch: None, settles: Some(call), event })
    }

    /// Refuses to go back while it is not known what would be left behind.
    pub fn check_settled(&self, id: &RunId) -> Result<()> {
        let Some((record, _)) = self.unsettled_effects().find(|(_, it)| !it.is_cleared()) else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "the effect {} (entry {}) of run {id} is in flight or in doubt; let it finish, or settle it, first",
            record.key.site.name, record.seq
        )))
    }

    /// The entries that ready the run for an edit.
    pub fn before_edit(&self, id: &RunId, driven: bool) -> Result<Vec<Draft>> {
        self.check_mendable(id)?;
        if driven {
            return Err(Error::Conflict(format!("run {id} is running; pause it, and edit it once it is waiting")));
        }
        self.check_settled(id)?;
        Ok(self.abandon_cleared("an edit left it behind", |_| true).collect())
    }

    /// The entries that take the run back to `then`, and make the change `amended` there. The signals sent since can be
    /// received again, and people's other orders stay in force.
    pub fn edit(&self, then: &Run, amended: Draft, rewind: Rewind, since: Aftermath) -> Vec<Draft> {
        let gate = Gate::During(amended.settles.and_then(|call| self.furthest_turn(then, call)));
        self.go_back(then, amended, Rewind { gate, ..rewind }, since)
    }

    /// The same, with the gate that `rewind` has if it leaves anything behind.
    pub(super) fn go_back(&self, then: &Run, amended: Draft, mut rewind: Rewind, since: Aftermath) -> Vec<Draft> {
        (rewind.parent, rewind.spent) = (self.parent.clone(), self.spent);
        rewind.gate = match self.gate {
            Gate::Always => Gate::Always,
            _ if rewind.left_behind.is_empty() => Gate::Open,
            _ => rewind.gate,
        };
        let paused = self
            .paused
            .as_ref()
            .map(|order| Event::RunPaused { reason: Some(format!("it was paused {}", order.words)) });
        let kept = (self.keep_before > Some(rewind.at)).then_some(Event::RunResumed { keep_recorded: true });
        // The epoch is restated so that the next lease is above every earlier one.
        let edited = Draft { epoch: Some(self.epoch), settles: None, event: Event::RunEdited { rewind } };
        let change = [edited].into_iter().chain(since.signals.into_iter().map(Draft::from)).chain([amended]);
        let watched = self.watchers.keys().map(|by| Event::RunWatched { by: by.clone() });
        change
            .chain(then.revoke_approvals())
            .chain(kept.into_iter().chain(paused).chain(watched).map(Draft::from))
            .collect()
    }

    /// An approval is for one firing, and the timeline that is being left may use it, or have used it.
    fn revoke_approvals(&self) -> impl Iterator<Item = Draft> {
        let unused =
            |it: &&CallRecord| it.ended.is_none() && matches!(&it.progress, Progress::Wait(wait) if wait.approved);
        let reopened = |record: &CallRecord| Draft {
            epoch: None,
            settles: Some(record.seq),
            event: Event::WaitReopened { reason: None },
        };
        self.calls().filter(unused).map(reopened)
    }

    /// The furthest turn that the run has come to, in the innermost loop round `call` that it has not left since `then`.
    /// Until an edited run is past that, a new effect may be one that it has already made, with other arguments.
    pub(super) fn furthest_turn(&self, then: &Run, call: Seq) -> Option<Frame> {
        let mut round = std::iter::once(call).chain(then.frames_of(then.call(call)?).map(|frame| frame.of));
        let turn = round.find_map(|of| Some(Frame { of, index: self.present_turn(of)? }))?;
        // An earlier edit may have come from further on.
        match self.gate {
            Gate::During(earlier) if self.is_gated() => {
                earlier.filter(|earlier| earlier.of == turn.of).map(|earlier| earlier.max(turn))
            }
            _ => Some(turn),
        }
    }

    /// The number of the turn that the loop which entry `of` opened is in, unless it has ended.
    pub(super) fn present_turn(&self, of: Seq) -> Option<u64> {
        match self.call(of)? {
            CallRecord { progress: Progress::Loop(turns), ended: None, .. } => Some(turns.turn),
            _ => None,
        }
    }

    /// Whether a new effect needs approval because of an edit or a fork.
    pub(super) fn is_gated(&self) -> bool {
        match self.gate {
            Gate::Open | Gate::Alike(_) => false,
            Gate::Always => true,
            Gate::During(last) => self.has_yet_to_pass(last),
        }
    }

    /// The effects that a retry left behind, for as long as their namesakes need approval.
    pub(super) fn retried_over(&self) -> &[Leftover] {
        if matches!(self.gate, Gate::Alike(last) if self.has_yet_to_pass(last)) { &self.retried_over } else { &[] }
    }

    /// Whether the run has yet to pass the point that an edit or a retry came back from.
    pub(super) fn is_within_gate(&self) -> bool {
        matches!(self.gate, Gate::During(last) | Gate::Alike(last) if self.has_yet_to_pass(last))
    }

    /// Whether it will have passed that point once `turn` has ended.
    pub(super) fn is_at_end_of_gate(&self, turn: Frame) -> bool {
        let (Gate::During(Some(last)) | Gate::Alike(Some(last))) = self.gate else { return false };
        last.of != turn.of || last.index <= turn.index
    }

    fn has_yet_to_pass(&self, last: Option<Frame>) -> bool {
        last.is_none_or(|last| self.present_turn(last.of).is_some_and(|turn| turn <= last.index))
    }

    /// Folds in an edit or a fork, on the state at the entry that it goes back to.
    pub(super) fn apply_rewind(&mut self, entry: &Entry, rewind: &Rewind) {
        // Effects that were under way then have since been left behind, or have not happened. Nor have those
        // that a cancellation ended.
        let given_up =
            |record: &&CallRecord| match (&self.cancelled, record.ended.as_ref().map(|it| (it.seq, &it.outcome))) {
                (Some(order), Some((at, Outcome::Error(error)))) => at > order.seq && error.class == ABANDONED,
                _ => false,
            };
        let open: Vec<_> =
            self.calls().filter(given_up).map(|it| it.seq).chain(self.unsettled.iter().copied()).collect();
        self.drop_calls(&open);
        (self.leftovers, self.gate, self.parent) = (rewind.left_behind.clone(), rewind.gate, rewind.parent.clone());
        self.retried_over = if let Gate::Alike(_) = rewind.gate { self.leftovers.clone() } else { Vec::new() };
        (self.paused, self.cancelled, self.phase) = (None, None, Phase::Queued);
        (self.epoch, self.leased_at, self.phase_at) = (entry.epoch.unwrap_or(self.epoch), entry.seq, entry.seq);
        (self.rewound_at, self.lapses, self.workspace.rewound) = (vec![entry.seq], 0, true);
        (self.spent, self.spent_at) = (rewind.spent, entry.seq);
        self.reserved.clear();
        self.watchers.clear();
        self.ancestors.retain(|_| rewind.parent.is_none());
    }
}

impl Rewind {
    /// Goes back to `at`, where `spans` fold to the run's state.
    pub fn to(at: Seq, spans: Vec<Span>, left_behind: Vec<Leftover>) -> Self {
        Self { at, spans, left_behind, gate: Gate::Open, parent: None, spent: Cost::default() }
    }

    /// The first entries of a fork of `parent`, which stood as `then`, with the change `amended` if there is one.
    pub fn fork(mut self, parent: &RunId, then: &Run, amended: Option<Draft>, effects: ForkEffects) -> Vec<Draft> {
        self.left_behind.iter_mut().for_each(|effect| effect.undo = effects.undo && effect.undoable);
        self.gate = if effects.live { Gate::Open } else { Gate::Always };
        self.parent = Some(Origin { run: parent.clone(), seq: self.at });
        let forked = Draft { epoch: Some(then.epoch), settles: None, event: Event::RunForked { rewind: self } };
        [forked].into_iter().chain(amended).chain(then.revoke_approvals()).collect()
    }
}
