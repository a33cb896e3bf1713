//! The calls that are open, and what each is doing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::run::{self, CallKind, CallRecord, Fact, Frame, Stage};
use onceward_core::{Result, Seq, Timestamp, Wait};

use super::effect::EffectState;
use super::map::Batch;
use super::matching::Matching;
use super::plain_timer::PlainTimer;
use super::turns::LoopState;
use crate::budget::Metering;
use crate::tasks::bug;
use crate::{CallId, CallOptions, Place, Policy, Ticket};

/// A call, from the moment that the agent makes it until the agent has its outcome.
#[derive(Clone)]
pub(crate) struct OpenCall {
    pub(crate) call: run::Call,
    pub(crate) policy: Policy,
    pub(crate) options: CallOptions,
    pub(crate) place: Place,
    /// The uptime at which it was opened.
    pub(crate) opened: Duration,

    pub(crate) matching: Matching,
    pub(crate) record: Option<CallRecord>,
    /// How many times the record has changed.
    pub(crate) changes: u64,

    /// The request that has no reply yet.
    pub(crate) request: Option<(Asker, Goal)>,
    /// What that request told, which is to be reported before anything else is done.
    pub(crate) unreported: Option<Fact>,
    pub(crate) activity: Activity,
    /// Set once it can go no further under this lease.
    pub(crate) stuck: Option<Obstacle>,
    pub(crate) is_cancelled: bool,
    /// Whether its items gave up their places in their maps while it waited.
    pub(crate) must_rejoin: bool,
    /// Whether the agent's other tasks are to run before it goes on.
    pub(crate) must_yield: bool,
    /// Whether a report of it has failed. It will make no other, so a driver that is leaving must not wait for one.
    pub(crate) is_unheard: bool,
    /// Whether it is a question that its SDK does not wait on, and has last been told has no answer.
    pub(crate) is_posted: bool,
    /// The time that it sleeps until, and the uptime at which that will have come.
    pub(crate) sleep: Option<(Timestamp, Duration)>,
    /// When its function or lookup was last called.
    pub(crate) called: Timestamp,
    pub(crate) metering: Metering,
    pub(crate) state: KindState,
    /// A call that the driver makes for it: the step that stands for an error of this map or loop in the order of
    /// delivery, or the one that takes a conversation's next message.
    pub(crate) marker: Option<CallId>,
}

/// What only one kind of call keeps.
#[derive(Clone, Default)]
pub(crate) enum KindState {
    #[default]
    None,
    Effect(Box<EffectState>),
    Batch(Box<Batch>),
    Loop(Box<LoopState>),
    PlainTimer(PlainTimer),
}

/// Who gets the reply to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Asker {
    Sdk(Ticket),
    /// The map or loop whose marker this is.
    Owner(CallId),
}

/// What a request asks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Goal {
    Next,
    HasOutcome,
    Post,
    /// The turn of an error that comes out of a loop.
    Raise,
    /// The next outcome of a wait, whose outcome in entry `outcome` the code has refused.
    Correction {
        outcome: Option<Seq>,
        reason: String,
    },
}

/// What a call is doing, as far as that bears on whether the run can move.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) enum Activity {
    /// The next move is the agent's.
    Idle,
    /// It is executing, or will go on by itself.
    Busy,
    /// Its SDK is getting ready to execute it, which may take the rest of the replay. The run must not park meanwhile.
    Preparing,
    /// It is a plain timer that is no reason to park the run, nor to keep it.
    Sleeping,
    /// The replay has to get further first.
    Stalled(Stalled),
    /// It cannot go on without somebody outside the run.
    Waiting(Obstacle),
}

/// What a call needs of the replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stalled {
    /// It may be a recorded call whose arguments have changed. That call must be made, to show that it is not.
    Unmatched,
    /// The outcomes in this frame, before this entry, must be delivered.
    Behind(Option<Frame>, Seq),
    /// It was cancelled on record, and must be cancelled again.
    Lingering,
    /// It is a plain timer that did not fire the first time, or a race that lets one branch go first. It goes on
    /// anyway if nothing else can.
    Deferred,
}

/// What a call waits for.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) enum Obstacle {
    /// Something that the journal shows.
    OnRecord,
    /// This, which has to be given when the run parks.
    Wait(Box<Wait>),
}

impl From<Wait> for Obstacle {
    fn from(wait: Wait) -> Self {
        Self::Wait(Box::new(wait))
    }
}

impl OpenCall {
    pub(crate) fn name(&self) -> &str {
        &self.call.key.site.name
    }

    pub(crate) fn kind(&self) -> CallKind {
        self.call.key.kind
    }

    pub(crate) fn frame(&self) -> Option<Frame> {
        self.call.key.site.frame
    }

    /// The entry that opened it.
    pub(crate) fn seq(&self) -> Result<Seq> {
        self.record.as_ref().map(|record| record.seq).ok_or_else(|| bug("a call with no record"))
    }

    pub(crate) fn outcome_at(&self) -> Option<Seq> {
        Some(self.record.as_ref()?.ended.as_ref()?.seq)
    }

    /// Whether its SDK executes something for it. For other calls, an SDK expects no reply but the outcome.
    pub(crate) fn has_function(&self) -> bool {
        matches!(self.kind(), CallKind::Step | CallKind::Effect) && self.options.ledger_effect.is_none()
    }

    pub(crate) fn effect(&self) -> Option<&run::Effect> {
        self.record.as_ref()?.effect()
    }

    /// Whether it is an effect whose attempt is on record, and has not been reported on.
    pub(crate) fn is_in_flight(&self) -> bool {
        self.effect().is_some_and(|effect| matches!(effect.stage, Stage::InFlight { .. }))
    }
}

/// The open calls, with the indexes that keep every change cheap however many there are.
#[derive(Clone, Default)]
pub(crate) struct Calls {
    open: BTreeMap<CallId, Box<OpenCall>>,
    next_id: u64,
    /// By the entry that opened each, if one has.
    by_record: BTreeMap<Seq, CallId>,
    /// By each item and turn that they are in, at any depth.
    by_frame: BTreeSet<(Frame, CallId)>,
    /// How many are directly in each item or turn, or at the top of the run.
    per_frame: BTreeMap<Option<Frame>, usize>,
    /// The maps, races and loops.
    containers: BTreeSet<CallId>,
    unmatched: BTreeSet<CallId>,
    pub(crate) busy: usize,
    pub(crate) stalled: usize,
    pub(crate) waiting: usize,
}

impl Calls {
    pub(crate) fn insert(&mut self, call: OpenCall) -> CallId {
        let id = CallId(self.next_id);
        self.next_id += 1;
        self.by_frame.extend(call.place.frames.iter().map(|frame| (*frame, id)));
        *self.per_frame.entry(call.frame()).or_default() += 1;
        if matches!(call.kind(), CallKind::Map | CallKind::First | CallKind::Loop) {
            self.containers.insert(id);
        }
        debug_assert_eq!(call.activity, Activity::Idle, "activities are counted as they are set");
        self.open.insert(id, Box::new(call));
        id
    }

    pub(crate) fn remove(&mut self, id: CallId) -> Option<Box<OpenCall>> {
        self.set_activity(id, &Activity::Idle);
        let call = self.open.remove(&id)?;
        for frame in call.place.frames.iter() {
            self.by_frame.remove(&(*frame, id));
        }
        match self.per_frame.get_mut(&call.frame()) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.per_frame.remove(&call.frame())),
        }
        self.containers.remove(&id);
        call.record.as_ref().map(|record| self.by_record.remove(&record.seq));
        Some(call)
    }

    /// Returns whether that is a change.
    pub(crate) fn set_activity(&mut self, id: CallId, activity: &Activity) -> bool {
        let Some(call) = self.open.get_mut(&id).filter(|call| call.activity != *activity) else { return false };
        let before = std::mem::replace(&mut call.activity, activity.clone());
        self.count_of(&before).into_iter().for_each(|count| *count -= 1);
        self.count_of(activity).into_iter().for_each(|count| *count += 1);
        match activity {
            Activity::Stalled(Stalled::Unmatched) => self.unmatched.insert(id),
            _ => self.unmatched.remove(&id),
        };
        true
    }

    fn count_of(&mut self, activity: &Activity) -> Option<&mut usize> {
        match activity {
            Activity::Busy => Some(&mut self.busy),
            Activity::Stalled(_) => Some(&mut self.stalled),
            Activity::Waiting(_) => Some(&mut self.waiting),
            Activity::Idle | Activity::Preparing | Activity::Sleeping => None,
        }
    }

    pub(crate) fn set_record(&mut self, id: CallId, record: CallRecord) {
        if let Some(call) = self.open.get_mut(&id) {
            self.by_record.insert(record.seq, id);
            (call.record, call.changes) = (Some(record), call.changes + 1);
        }
    }

    pub(super) fn forget_record(&mut self, id: CallId) {
        self.find_mut(id).and_then(|call| call.record.take()).map(|record| self.by_record.remove(&record.seq));
    }

    pub(crate) fn stick(&mut self, id: CallId, obstacle: Obstacle) {
        self.find_mut(id).map(|call| call.stuck.insert(obstacle));
    }

    pub(crate) fn find(&self, id: CallId) -> Option<&OpenCall> {
        self.open.get(&id).map(|call| &**call)
    }

    pub(crate) fn find_mut(&mut self, id: CallId) -> Option<&mut OpenCall> {
        self.open.get_mut(&id).map(|call| &mut **call)
    }

    /// A call that must be open.
    pub(crate) fn get(&self, id: CallId) -> Result<&OpenCall> {
        self.find(id).ok_or_else(|| bug("a task for a call that is closed"))
    }

    pub(crate) fn get_mut(&mut self, id: CallId) -> Result<&mut OpenCall> {
        self.find_mut(id).ok_or_else(|| bug("a task for a call that is closed"))
    }

    /// The call that entry `seq` opened.
    pub(crate) fn opened_by(&self, seq: Seq) -> Option<CallId> {
        self.by_record.get(&seq).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (CallId, &OpenCall)> {
        self.open.iter().map(|(id, call)| (*id, &**call))
    }

    /// Those that are inside `frame` at any depth. With none, all of them.
    pub(crate) fn inside(&self, frame: Option<Frame>) -> impl Iterator<Item = CallId> {
        let all = frame.is_none().then(|| self.open.keys().copied());
        let some = frame.map(|it| self.by_frame.range((it, CallId(0))..=(it, CallId(u64::MAX))).map(|(_, id)| *id));
        all.into_iter().flatten().chain(some.into_iter().flatten())
    }

    pub(crate) fn count_directly_in(&self, frame: Option<Frame>) -> usize {
        self.per_frame.get(&frame).copied().unwrap_or(0)
    }

    pub(crate) fn containers(&self) -> impl Iterator<Item = CallId> {
        self.containers.iter().copied()
    }

    /// Those that are [`Stalled::Unmatched`].
    pub(crate) fn unmatched(&self) -> &BTreeSet<CallId> {
        &self.unmatched
    }
}
