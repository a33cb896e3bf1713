//! Opening a call, and finding out whether it is a recorded one or a new one.
//!
//! Most calls are found in the journal by their identity, or are plainly new. The core's [`Replay`] tells which. This
//! module sees to the calls that need more:
//!
//! - Suppose the journal has `ship(Order(id=7))`, and `Order` has since gained a field with a default. Today's call has
//!   another digest, and matches nothing. So its arguments are compared with those of the recorded calls of its name,
//!   which are read only then, and it may *adopt* one.
//! - Suppose the journal has `search("a")`, and the code calls `search("b")`. That may be a new call or a changed one.
//!   It stalls until `search("a")` is called too. If that never happens, the run has diverged.
//! - Suppose the agent gave up on a call the first time. The call then *lingers*, so that the agent gives up on it again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{self, CallKey, CallKind, CallRecord, Fact, Match};
use onceward_core::{Agreement, Comparable, Error, Result, Seq, Timestamp, Value};

use super::effect::EffectState;
use super::table::KindState;
use super::{Activity, OpenCall, Stalled, outlived};
use crate::budget::Metering;
use crate::run::divergence;
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{Action, CallId, CallSpec, Driver, Job, Now, Place, Policy};

#[cfg(doc)]
use onceward_core::run::Replay;

/// How long the agent's other tasks get to claim their own calls, before one of those is adopted by a guess.
const BEFORE_GUESSING: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub(crate) struct Matcher {
    /// The unclaimed calls that have been read for comparing, by the entry that opened each.
    pub(crate) candidates: BTreeMap<Seq, Arc<Candidate>>,
    /// Whether a call has been adopted by a guess.
    pub(crate) has_guessed: bool,
}

pub(crate) struct Candidate {
    call: run::Call,
    args: Comparable,
}

/// How far one call has come in being matched.
#[derive(Clone, Debug)]
pub(crate) struct Matching {
    pub(crate) stage: MatchStage,
    /// See [`Driver::compare_loosely`].
    pub(crate) loosely: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MatchStage {
    /// It is being compared with the recorded calls after entry `after`. If none is the same call, it adopts the one
    /// that has `drifted`: the first that differs only in what a default or an enum's member stands for.
    Comparing { after: Seq, drifted: Option<Seq> },
    /// It will adopt the call that this entry opened, unless another has claimed that by this uptime.
    Guessing(Seq, Duration),
    /// It has no record, and is yet to be shown to be new.
    Unmatched,
    /// It is to go on record as standing in for the call that this entry opened.
    Kept(Seq),
    /// A retry had stopped expecting it. It is to go on record as made after all, so that later replays keep its place
    /// in the order.
    Reclaimed { late: bool },
    /// Another call has been taken for this one, which that entry opened. Only other code can mend that.
    Contested(Seq),
    /// It is known to be recorded or new. If it was cancelled on record, it lingers.
    Matched,
    /// It may go on.
    Ready,
}

const COMPARING: MatchStage = MatchStage::Comparing { after: Seq(0), drifted: None };

impl Matching {
    /// Whether it is known what the call is.
    pub(super) fn is_settled(&self) -> bool {
        matches!(self.stage, MatchStage::Matched | MatchStage::Ready)
    }
}

impl Driver {
    /// Notes a call that the agent makes at `place`. An effect that begins gets `key` as its idempotency key, so that
    /// must be random. The call keeps its place in the order of delivery until it is closed.
    pub fn open(&mut self, place: &Place, spec: CallSpec, key: String, now: Now) -> Result<CallId> {
        self.now = now;
        super::conversation::check_takes_no_message(&spec)?;
        let id = self.insert_call(place, spec, key);
        self.run_tasks();
        id
    }

    pub(super) fn insert_call(&mut self, place: &Place, spec: CallSpec, effect_key: String) -> Result<CallId> {
        let CallSpec { name, args, ordered, pairing, policy, options } = spec;
        let (kind, limits) = (policy.kind(), &self.settings.limits);
        limits.check_name("call's name", &name)?;
        place.scope.iter().chain(&place.strand).try_for_each(|scope| limits.check_name("scope's name", scope))?;
        options.breaker.iter().try_for_each(|breaker| limits.check_name("breaker's name", &breaker.name))?;
        options.approval_terms.check()?;
        match policy {
            Policy::Map { limit: 0, .. } => Err(Error::Invalid("the limit of a map must be at least 1".to_owned())),
            Policy::First(0) => Err(Error::Invalid("first needs at least one branch".to_owned())),
            _ => Ok(()),
        }?;
        // Arguments are only compared, unless a loop starts from them, an undo is given them, or they name a child.
        let is_undoable = matches!(&policy, Policy::Effect { policy, .. } if policy.terms.undoable);
        let args = if is_undoable || matches!(kind, CallKind::Loop | CallKind::Child) { args } else { args.masked()? };
        let key = CallKey { qualified: options.qualified.clone(), ..CallKey::first(kind, place.site(name), &args)? };
        if self.is_halted() || self.is_being_set_aside(place) {
            return Err(Error::Stopped);
        }
        if !self.frames.are_open(place) {
            return Err(outlived(&key.site.name));
        }

        let (mut key, position) = self.replay.open(key, &options.namesakes);
        let is_plain_timer = matches!(policy, Policy::PlainTimer(_));
        let (stage, record) = match self.replay.claim(&key, position, pairing) {
            Match::Recorded(mut record) => {
                // Reports name a call as its record does.
                if record.keys().all(|recorded| *recorded != key) {
                    key = record.keys().find(|it| it.digest == key.digest).unwrap_or(&record.key).clone();
                }
                (self.stage_after_claiming(&mut record), Some(*record))
            }
            Match::Kept(record) => (MatchStage::Kept(record.seq), Some(*record)),
            Match::Contested(recorded) => (MatchStage::Contested(recorded), None),
            // Most plain timers are never recorded, so one that has no record is not a changed call.
            Match::Unmatched if is_plain_timer => (MatchStage::Ready, None),
            Match::Unmatched => (COMPARING, None),
        };
        if record.is_some() && self.replay.cleared_by(&key) {
            self.wake_after_claim();
        }
        let state = match &policy {
            Policy::Effect { .. } => KindState::Effect(Box::new(EffectState::new(effect_key))),
            Policy::PlainTimer(span) => KindState::PlainTimer(self.new_plain_timer(&key.site, *span)),
            _ => KindState::None,
        };
        let ordered = ordered && place.undoes.is_none() && place.strand.is_none();
        let may_bind = !matches!(kind, CallKind::Step | CallKind::Signal | CallKind::Timer | CallKind::Child);
        let is_overtakable = may_bind && ordered && self.calls.count_directly_in(place.frame()) > 0;
        let made_after = is_overtakable.then(|| self.replay.latest_closed(place.frame()));
        let id = self.calls.insert(OpenCall {
            call: run::Call { key, ordered, overlapped: false, made_after, args },
            policy,
            place: place.clone(),
            opened: self.now.uptime,
            matching: Matching { stage, loosely: None },
            record: None,
            changes: 0,
            request: None,
            unreported: None,
            activity: Activity::Idle,
            stuck: None,
            is_cancelled: false,
            must_rejoin: false,
            // The order does not wait for such calls, so the agent's other tasks get to make theirs before it starts.
            must_yield: matches!((stage, kind), (MatchStage::Reclaimed { .. }, CallKind::Step | CallKind::Effect)),
            is_unheard: false,
            is_posted: false,
            sleep: None,
            called: Timestamp::default(),
            metering: Metering::new(&options),
            options,
            state,
            marker: None,
        });
        self.set_activity(id, Activity::Busy);
        self.note_for_plain_timers(id)?;
        self.note_for_restart(id)?;
        if let Some(record) = record {
            self.learn(id, record);
            self.wake_next_in_order(place.frame());
        }
        Ok(id)
    }

    /// Whether [`compare_loosely`](Self::compare_loosely) could make a difference to this call.
    pub fn wants_loose_arguments(&self, id: CallId) -> bool {
        self.calls.find(id).filter(|call| call.matching.stage == COMPARING).is_some_and(|call| {
            call.kind() == CallKind::Effect || self.replay.candidates(&call.call.key, Seq(0)).next().is_some()
        })
    }

    /// For an SDK whose recorded values do not say which of their fields hold defaults. Gives a call's arguments with
    /// such fields `marked`, before its first request.
    pub fn compare_loosely(&mut self, id: CallId, marked: &Value) {
        self.calls.find_mut(id).into_iter().for_each(|call| call.matching.loosely = marked.masked().ok());
    }

    /// Waits until the call is known to be a recorded one or a new one, and may go on.
    pub(super) fn match_call(&mut self, id: CallId) -> Flow {
        loop {
            let next = match self.calls.get(id)?.matching.stage {
                MatchStage::Ready => return Ok(()),
                MatchStage::Comparing { after, drifted } => self.compare_next(id, after, drifted)?,
                MatchStage::Guessing(seq, at) => {
                    self.pause_until(id, at, Activity::Busy)?;
                    self.adopt(id, seq)?
                }
                MatchStage::Unmatched => self.show_to_be_new(id)?,
                MatchStage::Kept(recorded) => return self.report_match(id, Fact::Kept { recorded }),
                MatchStage::Reclaimed { late } => return self.report_match(id, Fact::Reclaimed { late }),
                MatchStage::Contested(seq) => {
                    return Err(Pause::Stuck(divergence::contested(seq, &self.calls.get(id)?.call).into()));
                }
                MatchStage::Matched => self.linger(id)?,
            };
            self.calls.get_mut(id)?.matching.stage = next;
        }
    }

    fn report_match(&mut self, id: CallId, fact: Fact) -> Flow {
        self.calls.get_mut(id)?.matching.stage = MatchStage::Matched;
        self.report(id, fact)
    }

    fn stage_after_claiming(&mut self, record: &mut CallRecord) -> MatchStage {
        self.matcher.candidates.remove(&record.seq);
        if !(record.excused && record.ordered) {
            return MatchStage::Matched;
        }
        // Unless it is late, it takes its old place in the order at once.
        record.excused = self.replay.is_late(record);
        MatchStage::Reclaimed { late: record.excused }
    }

    /// Wakes whatever may have been waiting for a recorded call to be made, or to be no longer expected.
    pub(super) fn wake_after_claim(&mut self) {
        self.tasks
            .wake_calls(self.calls.unmatched().iter().copied().chain(std::mem::take(&mut self.order.awaiting_claims)));
        self.frames.closing_items().for_each(|item| self.tasks.wake(Task::Item(item)));
    }

    fn show_to_be_new(&mut self, id: CallId) -> Flow<MatchStage> {
        self.check_wanted(id)?;
        let call = self.calls.get_mut(id)?;
        if self.replay.obstacle(&call.call.key).is_some() {
            call.must_rejoin = true;
            return Err(Pause::Until(Activity::Stalled(Stalled::Unmatched)));
        }
        self.end_head_starts(id);
        Ok(MatchStage::Ready)
    }

    /// Compares the call with the recorded calls after entry `after`, for as long as those have been read.
    fn compare_next(&mut self, id: CallId, mut after: Seq, mut drifted: Option<Seq>) -> Flow<MatchStage> {
        let mut parsed = None;
        let found = loop {
            let call = self.calls.get(id)?;
            let (key, args) = (&call.call.key, call.matching.loosely.as_ref().unwrap_or(&call.call.args));
            let mut records = self.replay.candidates(key, after).peekable();
            let has_tags = records.peek().is_some() && args.may_have_tags();
            let may_agree = |it: &&CallRecord| has_tags || it.key.digest == key.digest || it.key.fingerprint.is_some();
            let next = records.find(may_agree).map(|record| record.seq);
            drop(records);
            let Some(seq) = next else { break drifted };
            let Some(candidate) = self.matcher.candidates.get(&seq) else {
                self.calls.get_mut(id)?.matching.stage = MatchStage::Comparing { after, drifted };
                self.actions.push_back(Action::ReadCall { job: Job(Task::Call(id)), entry: seq });
                return Err(self.tasks.begin_io(Task::Call(id)));
            };
            let today = parsed.map_or_else(|| args.comparable(), Ok)?;
            match candidate.args.compare(&today) {
                Agreement::Same if candidate.call.key.qualified == key.qualified => return self.adopt(id, seq),
                Agreement::Same => break Some(seq),
                Agreement::Different => {}
                Agreement::Drifted(_) => drifted = drifted.or(Some(seq)),
            }
            (after, parsed) = (seq, Some(today));
        };
        let may_wait = self.calls.get(id)?.call.ordered && !self.matcher.has_guessed;
        let at = self.now.uptime + if may_wait { BEFORE_GUESSING } else { Duration::ZERO };
        Ok(found.map_or(MatchStage::Unmatched, |seq| MatchStage::Guessing(seq, at)))
    }

    /// Makes the call the one that entry `seq` opened, unless another has claimed that meanwhile.
    fn adopt(&mut self, id: CallId, seq: Seq) -> Flow<MatchStage> {
        let Some(candidate) = self.matcher.candidates.get(&seq).cloned() else { return Ok(COMPARING) };
        let call = self.calls.get(id)?;
        let (today, args) = (call.call.clone(), call.matching.loosely.as_ref().unwrap_or(&call.call.args));
        let agreement = candidate.args.compare(&args.comparable()?);
        let is_a_guess = agreement != Agreement::Same || candidate.call.key.qualified != today.key.qualified;
        let Some(mut record) = self.replay.adopt(seq, &today.key, is_a_guess) else { return Ok(COMPARING) };
        let (stage, has_ended) = (self.stage_after_claiming(&mut record), record.ended.is_some());
        self.matcher.has_guessed |= is_a_guess;
        let call = self.calls.get_mut(id)?;
        (call.call.key, call.call.args, call.matching.stage) = (record.key.clone(), candidate.call.args.clone(), stage);
        self.learn(id, record);
        if self.calls.get(id)?.is_cancelled {
            self.leave_order(id);
        }
        self.wake_next_in_order(today.key.site.frame);
        self.wake_after_claim();
        match agreement {
            // It would be made with other arguments than those that were approved, or first sent.
            Agreement::Drifted(path) if today.key.kind == CallKind::Effect && !has_ended => {
                Err(Pause::Stuck(divergence::drifted(seq, &candidate.call, &today, &path).into()))
            }
            _ => Ok(stage),
        }
    }

    /// Takes in a recorded call that has been read, for comparing or for showing.
    pub(crate) fn call_read(&mut self, entry: Seq, call: Result<run::Call>) {
        match call.and_then(|call| Ok(Candidate { args: call.args.comparable()?, call })) {
            Ok(candidate) => drop(self.matcher.candidates.insert(entry, Arc::new(candidate))),
            // The agent must not take trouble with the store for its call's own error.
            Err(error) => self.halt(error),
        }
    }

    /// The call that `entry` opened, with its arguments. It is read first, if need be.
    pub(crate) fn recorded_call(&mut self, task: Task, entry: Seq) -> Flow<run::Call> {
        if let Some(candidate) = self.matcher.candidates.get(&entry) {
            return Ok(candidate.call.clone());
        }
        self.actions.push_back(Action::ReadCall { job: Job(task), entry });
        Err(self.tasks.begin_io(task))
    }

    /// A call that was cancelled on record stays pending, as it did then, for at least as long as it did then and a
    /// grace. It goes on after that only if the replay has nothing left that could lead to its cancellation.
    fn linger(&mut self, id: CallId) -> Flow<MatchStage> {
        let call = self.calls.get(id)?;
        let cancelled = call.record.as_ref().and_then(|record| record.cancelled);
        let lingers = call.call.ordered && !matches!(call.policy, Policy::PlainTimer(_));
        let Some((_, waited)) = cancelled.filter(|_| lingers && self.check_wanted(id).is_ok()) else {
            return Ok(MatchStage::Ready);
        };
        let until = call.opened.saturating_add(waited.into()).saturating_add(self.settings.grace);
        self.pause_until(id, until, self.busy_unless_leaving())?;
        match self.replay.first_unclaimed().or(self.replay.blocker(self.calls.get(id)?.frame())) {
            Some(_) => Err(Pause::Until(Activity::Stalled(Stalled::Lingering))),
            None => Ok(MatchStage::Ready),
        }
    }

    /// Lets a call that lingers go on, as the code no longer gives it up.
    pub(crate) fn stop_lingering(&mut self, id: CallId) -> Result<()> {
        let call = self.calls.find_mut(id).ok_or_else(|| bug("a lingering call that is closed"))?;
        call.matching.stage = MatchStage::Ready;
        self.tasks.wake(Task::Call(id));
        Ok(())
    }
}
