//! What the holder of a lease reports about its calls, and which reports become entries.
//!
//! A report that is out of date, or that repeats one already recorded, writes nothing. The reporter then sees the
//! call's record as it stands and carries on from that, so sending a report twice is harmless, unless it
//! [is counted](Report::is_counted).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ApprovalTerms, Call, CallKind, CallRecord, EffectTerms, Finding, Frame, Interruption, Keys, LedgerEffect, MaxAge,
    Observation, OnceKey, Origin, ParsedCall, Progress, ReportDetails, Run, StepPolicy, step,
};
use crate::once::Holder;
use crate::{Agreement, Digest, Draft, Error, Event, Failure, Millis, Outcome, Result, Seq, Timestamp, Value};

/// How one execution of a step's or an effect's function ended.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Attempt {
    /// It returned.
    Returned(Value),
    /// It returned something that cannot be recorded, for this reason.
    Unrecordable(String),
    /// It raised an error that it declares to be final, and to mean that nothing happened.
    Failed(Failure),
    /// It said that nothing happened, and asked to be tried again, perhaps after a pause.
    Retry(Failure, Option<Millis>),
    /// It raised any other error.
    Raised(Failure),
}

impl Attempt {
    /// Whether a breaker counts it as a failure. A declared failure is an answer, and shows that the dependency is up.
    pub fn found_dependency_down(&self) -> bool {
        matches!(self, Self::Raised(_) | Self::Retry(..))
    }

    /// The same without the passwords of the URLs that its error quotes.
    pub fn without_passwords(self) -> Self {
        match self {
            Self::Returned(_) => self,
            Self::Unrecordable(why) => Self::Unrecordable(crate::hide_passwords(&why).into_owned()),
            Self::Failed(error) => Self::Failed(error.without_passwords()),
            Self::Retry(error, after) => Self::Retry(error.without_passwords(), after),
            Self::Raised(error) => Self::Raised(error.without_passwords()),
        }
    }
}

/// A fact about a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    /// The call. Its arguments may be null unless the report [needs them](Self::needs_arguments).
    pub call: Call,
    /// The fact.
    pub fact: Fact,
    /// What else goes with it.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "rider")]
    pub details: Option<Box<ReportDetails>>,
}

/// What can be reported.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the fields are those of the events that they become")]
pub enum Fact {
    /// The agent stopped waiting for the call.
    Cancelled { waited: Millis },
    /// The call takes over the record that `recorded` opened.
    Kept { recorded: Seq },
    /// The agent has made a call that was excused, perhaps after it was given a later outcome.
    Reclaimed { late: bool },
    /// A step that has a cost, a breaker or a budget over it wants to execute.
    Stepping,
    /// The call has nothing to tell but its bill.
    Billed,
    /// An attempt that is executing wants to reserve more, for a call inside it.
    Reserving,
    /// A step executed.
    Stepped { attempt: Attempt, took: Millis, policy: StepPolicy },
    /// An effect wants to begin. `once` is its business key in the clear, which is never stored. `namesakes` are
    /// the qualified names of the other functions that are defined under its name. `loosely` is its arguments
    /// with their defaults marked, if its SDK leaves such marks out of the record.
    Begin {
        key: String,
        terms: EffectTerms,
        once: Option<String>,
        approval: bool,
        /// The terms on which it asks for approval, if it has to for any reason.
        #[serde(default)]
        approval_terms: ApprovalTerms,
        #[serde(default)]
        max_ages: Vec<MaxAge>,
        #[serde(default)]
        returns: Option<Value>,
        #[serde(default)]
        namesakes: Vec<String>,
        #[serde(default)]
        loosely: Option<Value>,
        /// Whether it has yet to hear of its approval. It then does not begin, even if that has been given meanwhile,
        /// because a timeout may have come first.
        #[serde(default)]
        awaits_approval: bool,
    },
    /// An effect wants another attempt after the one that entry `after` began.
    Again { after: Seq },
    /// The attempt that entry `begun` began has ended.
    Attempted { begun: Seq, attempt: Attempt },
    /// A lookup, asked at `asked` about the attempt that entry `begun` began, answered.
    LookedUp { begun: Seq, finding: Finding, asked: Timestamp, terms: EffectTerms },
    /// A question, a `receive`, a timer or a wait for a child wants to open.
    Await { schema: Value, deadline: Option<Timestamp> },
    /// The agent's code refuses the answer or signal that ended a wait.
    Rejected { reason: String },
    /// A branch of a `first` has ended before the others.
    Decided { index: u64 },
    /// A map or a `first` wants to begin.
    MapStarted,
    /// An item returned.
    Item { index: u64, result: Value },
    /// All items have returned.
    MapCompleted,
    /// A loop wants to begin.
    LoopStarted { version: u32, schema: Value },
    /// Turn number `turn` returned a state.
    Checkpoint { turn: u64, state: Value, version: u32, schema: Value },
    /// Reality has been read for a loop.
    Observed(Box<Observation>),
    /// Turn number `turn` returned the loop's result.
    LoopCompleted { turn: u64, result: Value },
    /// A conversation's turn returned a `reply`, and left this state.
    Replied { turn: u64, reply: Value, state: Value, version: u32, schema: Value },
    /// A conversation's turn raised.
    TurnFailed { turn: u64, error: Failure },
}

impl Report {
    /// Whether it must have its call's arguments. A report that cannot put its call on record names it by its key alone.
    /// A map's arguments, for one, are all its items, which must not be sent again with each result.
    pub fn needs_arguments(&self) -> bool {
        use Fact::*;
        match self.fact {
            Cancelled { .. } | Kept { .. } | Stepped { .. } | Begin { .. } | Await { .. } => true,
            MapStarted | LoopStarted { .. } => true,
            Again { .. } | Stepping => self.ledger_effect().is_some(),
            Reclaimed { .. } | Billed | Reserving | Rejected { .. } | Attempted { .. } | LookedUp { .. } => false,
            Decided { .. } | Item { .. } | MapCompleted | Observed(_) | Checkpoint { .. } => false,
            LoopCompleted { .. } | Replied { .. } | TurnFailed { .. } => false,
        }
    }

    /// The values that it carries.
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        let own = match &self.fact {
            Fact::Stepped { attempt, .. } | Fact::Attempted { attempt, .. } => match attempt {
                Attempt::Returned(result) => [Some(result), None],
                Attempt::Failed(error) | Attempt::Retry(error, _) | Attempt::Raised(error) => {
                    [error.data.as_ref(), None]
                }
                Attempt::Unrecordable(_) => [None; 2],
            },
            Fact::LookedUp { finding: Finding::Happened(value), .. }
            | Fact::Await { schema: value, .. }
            | Fact::LoopStarted { schema: value, .. }
            | Fact::Item { result: value, .. }
            | Fact::LoopCompleted { result: value, .. } => [Some(value), None],
            Fact::Begin { returns, .. } => [returns.as_ref(), self.loosely()],
            Fact::Checkpoint { state, schema, .. } | Fact::Replied { state, schema, .. } => [Some(state), Some(schema)],
            Fact::TurnFailed { error, .. } => [error.data.as_ref(), None],
            Fact::Observed(it) => [Some(&it.believed), Some(&it.observed)],
            _ => [None; 2],
        };
        let third = match &self.fact {
            Fact::Observed(it) => Some(&it.schema),
            Fact::Replied { reply, .. } => Some(reply),
            _ => None,
        };
        let given = self.ledger_effect().into_iter().flat_map(|ledger_effect| match ledger_effect {
            LedgerEffect::Spawn(task) => vec![&task.input],
            LedgerEffect::Signal { value, .. } => vec![value],
            LedgerEffect::Remember(write) => write.values(),
        });
        own.into_iter().flatten().chain(third).chain(given).chain([&self.call.args])
    }

    /// The values that are recorded if the report is, and that may be [abridged](Value::abridged) on their way.
    pub fn recorded_values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let own = match &mut self.fact {
            Fact::Stepped { attempt: Attempt::Returned(value), .. }
            | Fact::Attempted { attempt: Attempt::Returned(value), .. }
            | Fact::Item { result: value, .. }
            | Fact::Checkpoint { state: value, .. }
            | Fact::Replied { state: value, .. }
            | Fact::LoopCompleted { result: value, .. } => Some(value),
            Fact::Begin { loosely, .. } => loosely.as_mut(),
            _ => None,
        };
        [&mut self.call.args].into_iter().chain(own)
    }

    /// For an effect that wants to begin, a function that compares it with one that is recorded elsewhere.
    pub fn comparison(&self) -> Result<impl Fn(&ParsedCall) -> Agreement> {
        let namesakes = if let Fact::Begin { namesakes, .. } = &self.fact { namesakes.as_slice() } else { &[] };
        let today = ParsedCall::new(&self.call.key, self.loosely().unwrap_or(&self.call.args))?;
        Ok(move |recorded: &ParsedCall| recorded.compare(&today, namesakes))
    }

    pub(super) fn loosely(&self) -> Option<&Value> {
        if let Fact::Begin { loosely, .. } = &self.fact { loosely.as_ref() } else { None }
    }

    /// What its effect does inside the ledger.
    pub fn ledger_effect(&self) -> Option<&LedgerEffect> {
        self.details.as_ref()?.ledger_effect.as_ref()
    }

    /// Whether recording it twice would count twice.
    pub fn is_counted(&self) -> bool {
        self.details.as_ref().is_some_and(|details| details.ledger_effect.is_none())
            || matches!(
                self.fact,
                Fact::Rejected { .. } | Fact::Stepped { attempt: Attempt::Raised(_) | Attempt::Retry(..), .. }
            )
    }
}

/// What comes of a report.
#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    /// These entries are to be written.
    Write(Vec<Draft>),
    /// The step may execute, as far as its own run is concerned.
    Proceed,
    /// The record stands as it is.
    Unchanged,
    /// The call's turn or item has ended without it.
    TooLate,
    /// The turn or item cannot end: an effect in it has no outcome.
    Unsettled,
    /// There is no ruling until this key has been looked up.
    Needs(OnceKey),
    /// There is no ruling until the calls that these entries began have been read.
    NeedsCalls(Vec<Origin>),
    /// The effect cannot begin until this one has an outcome.
    KeyBusy(Holder),
    /// The effect is to be [skipped](Run::skip_effect), and claims the one left behind that this entry completed.
    Claims(Origin),
    /// The effect is to be skipped, as another has used its business key.
    Used {
        /// The entry that opened the other.
        effect: Seq,
        /// The entry that completed it.
        completed: Origin,
    },
}

impl Run {
    /// Rules on a report by this run's journal alone. `once` is the hash of a key that is taken to be free.
    pub(super) fn rule_alone(
        &self,
        report: &Report,
        keys: &Keys,
        once: Option<Digest>,
        now: Timestamp,
    ) -> Result<Ruling> {
        let Report { call, fact, .. } = report;
        let interruption = self.interruption();
        let is_cut_off = interruption == Interruption::Over && call.key.site.undoes.is_none();
        if is_cut_off || call.key.site.frame.is_some_and(|frame| !self.is_open(frame)) {
            return Ok(Ruling::TooLate);
        }
        let record = self.find(&call.key);
        let opening = record.is_none().then(|| call.clone());
        let is = |kind| call.key.kind == kind;
        let unbegun = record.is_none_or(|record| record.progress == Progress::None);
        let attempt_at = |begun: &Seq| record?.effect().filter(|effect| effect.attempt == *begun);
        let stopped = self.paused.is_some() || self.cancelled.is_some();
        let withdrawn = record.is_some_and(|it| matches!(it.progress, Progress::Wait(_)) && it.cancelled.is_some());
        let is_interrupted = interruption == Interruption::Pending && call.key.site.undoes.is_none();
        let event = match fact {
            // A loop's first entry must hold its first checkpoint, and one that never began has nothing to replay.
            Fact::Cancelled { .. } if unbegun && is(CallKind::Loop) => None,
            Fact::Cancelled { .. } if record.is_some_and(|record| record.cancelled.is_some()) => None,
            Fact::Cancelled { waited } => {
                let cancelled = self.draft(record, Event::CallCancelled { waited_ms: *waited, call: opening });
                let unseen = record.and_then(CallRecord::give_back).map(|event| self.draft(None, event));
                return Ok(Ruling::Write([cancelled].into_iter().chain(unseen).collect()));
            }
            Fact::Reclaimed { late } => record.filter(|it| it.excused).map(|_| Event::CallReclaimed { late: *late }),
            Fact::Rejected { reason } => {
                record.filter(|it| self.may_reopen(it)).map(|_| Event::WaitReopened { reason: Some(reason.clone()) })
            }
            _ if record.is_some_and(|record| record.ended.is_some()) => None,
            Fact::Kept { .. } if record.is_some() => None,
            Fact::Kept { recorded } => return self.keep(*recorded, call),
            Fact::Stepped { attempt, took, policy } if is(CallKind::Step) => {
                Some(step::decide(record, opening, attempt, *took, *policy, now))
            }
            Fact::Begin { .. } | Fact::Again { .. } | Fact::Stepping if stopped => None,
            Fact::Begin { .. } | Fact::Stepping | Fact::Await { .. } if is_interrupted => None,
            Fact::Replied { .. } | Fact::TurnFailed { .. } if is_interrupted => None,
            // Another attempt is still the way to settle a doubt.
            Fact::Again { after } if is_interrupted && attempt_at(after).is_some_and(|it| it.is_cleared()) => None,
            Fact::Stepping if is(CallKind::Step) => return Ok(Ruling::Proceed),
            Fact::Billed | Fact::Reserving => None,
            Fact::Begin { .. } | Fact::Await { .. } if withdrawn => Some(Event::WaitReopened { reason: None }),
            Fact::Begin { key, terms, approval, approval_terms, max_ages, returns, awaits_approval, .. }
                if is(CallKind::Effect) =>
            {
                // A child is gated itself.
                let is_exempt =
                    call.key.site.undoes.is_some() || matches!(report.ledger_effect(), Some(LedgerEffect::Spawn(_)));
                let repeats = self.repeated_by(&call.key, &keys.unrelated);
                let gated = *approval || repeats.is_some() || (self.is_gated() && !is_exempt);
                let stale = self.too_old(call.key.site.frame, max_ages, now);
                match (record.map_or(&Progress::None, |record| &record.progress), stale) {
                    (Progress::Wait(pending), _) if !pending.approved || *awaits_approval => None,
                    (Progress::None | Progress::Wait(_), Some((step, age_ms))) => {
                        Some(Event::EffectStale { step, age_ms, call: opening })
                    }
                    (Progress::None, _) if gated => Some(approval_terms.ask(call.clone(), repeats, *approval, now)),
                    (Progress::None | Progress::Wait(_), _) => Some(Event::EffectBegun {
                        key: key.clone(),
                        terms: *terms,
                        once,
                        returns: returns.clone(),
                        call: Some(call.clone()),
                    }),
                    _ => None,
                }
            }
            Fact::Await { .. } if !unbegun => None,
            Fact::Await { schema, deadline } => {
                let (schema, deadline, made) = (schema.clone(), *deadline, Some(call.clone()));
                Some(match call.key.kind {
                    CallKind::Question => {
                        let (reminders, approvers, repeats, for_staff) = Default::default();
                        Event::QuestionAsked { schema, deadline, reminders, approvers, repeats, for_staff, call: made }
                    }
                    CallKind::Signal => Event::SignalAwaited { schema, deadline, call: made },
                    CallKind::Timer => Event::TimerStarted { deadline: deadline.unwrap_or(now), call: made },
                    CallKind::Child => Event::ChildAwaited {
                        run: serde_json::from_str(call.args.text()).map_err(|_| misfit(call))?,
                        call: made,
                    },
                    _ => return Err(misfit(call)),
                })
            }
            Fact::Again { after } => {
                attempt_at(after).filter(|effect| effect.may_attempt(now)).map(|_| Event::EffectRetried {})
            }
            Fact::Attempted { begun, attempt } => attempt_at(begun).and_then(|effect| effect.attempted(attempt, now)),
            Fact::LookedUp { begun, finding, asked, terms } => {
                attempt_at(begun).and_then(|effect| effect.looked_up(finding, now.min(*asked), *terms))
            }
            Fact::MapStarted if is(CallKind::Map) || is(CallKind::First) => {
                unbegun.then_some(Event::MapStarted { call: opening })
            }
            Fact::LoopStarted { version, schema } if is(CallKind::Loop) => {
                unbegun.then(|| Event::LoopStarted { version: *version, schema: schema.clone(), call: opening })
            }
            _ => return self.rule_on_frame(record.ok_or_else(|| misfit(call))?, report),
        };
        Ok(event.map_or(Ruling::Unchanged, |event| self.write(record, event)))
    }

    /// The entries by which an effect that has not begun takes `outcome` from the one that `completed` records: one
    /// that was left behind if `claims` is set, and otherwise the one that used its business key.
    pub fn skip_effect(
        &self,
        call: &Call,
        completed: Origin,
        outcome: Outcome,
        by_hand: bool,
        claims: bool,
    ) -> Vec<Draft> {
        let record = self.find(&call.key);
        let (run, call) = (completed.run.clone(), record.is_none().then(|| call.clone()));
        let skipped =
            self.draft(record, Event::EffectSkipped { run, completed: completed.seq, outcome, by_hand, call });
        // The claim is an entry of its own, because it must outlast the turn that made it.
        let claim = claims.then(|| self.draft(None, Event::LeftoverClaimed { completed }));
        [skipped].into_iter().chain(claim).collect()
    }

    fn write(&self, record: Option<&CallRecord>, event: Event) -> Ruling {
        Ruling::Write(vec![self.draft(record, event)])
    }

    pub(super) fn draft(&self, record: Option<&CallRecord>, event: Event) -> Draft {
        Draft { epoch: Some(self.epoch), settles: record.map(|record| record.seq), event }
    }

    /// An answer or a signal can be asked for again only if nothing can have been done on the strength of it.
    fn may_reopen(&self, record: &CallRecord) -> bool {
        let Some(ended) = record.ended.as_ref().filter(|ended| matches!(ended.outcome, Outcome::Result(_))) else {
            return false;
        };
        matches!(record.key.kind, CallKind::Question | CallKind::Signal)
            && self.calls().all(|other| other.last_effect().is_none_or(|effect| effect < ended.seq))
    }

    /// Withdraws the losing branches. A signal that one of them took goes back, unless an effect followed there.
    fn decide(&self, first: &CallRecord, index: u64) -> Ruling {
        let (mut drafts, mut last_effect, mut returned) = (Vec::new(), None, Vec::new());
        for inside in self.losers(first.seq, index).into_iter().map(|frame| self.within(frame)) {
            let Some(abandoned) = self.wind_up(&inside) else { return Ruling::Unsettled };
            drafts.extend(abandoned);
            let acted = inside.iter().filter_map(|inner| inner.last_effect()).max();
            let unused = inside
                .iter()
                .filter(|inner| inner.cancelled.is_none() && inner.ended.as_ref().map(|it| it.seq) > acted);
            returned.extend(unused.filter_map(|inner| inner.give_back()).map(|event| self.draft(None, event)));
            last_effect = last_effect.max(acted);
        }
        drafts.push(self.draft(Some(first), Event::FirstDecided { index, last_effect }));
        Ruling::Write([drafts, returned].concat())
    }

    /// The entries that let a frame with these calls end, unless one of them may have happened.
    pub(super) fn wind_up(&self, inside: &[&CallRecord]) -> Option<Vec<Draft>> {
        let open: Vec<_> = inside.iter().filter(|inner| self.unsettled.contains(&inner.seq)).collect();
        let abandoned =
            self.abandon_cleared("its turn or item ended without it", |seq| open.iter().any(|it| it.seq == seq));
        Some(abandoned.take(open.len()).collect::<Vec<_>>()).filter(|abandoned| abandoned.len() == open.len())
    }

    fn keep(&self, recorded: Seq, call: &Call) -> Result<Ruling> {
        let fits = |record: &&CallRecord| {
            (record.key.kind, &record.key.site) == (call.key.kind, &call.key.site) && call.key.kind != CallKind::Effect
        };
        let record = self.call(recorded).filter(fits).ok_or_else(|| misfit(call))?;
        Ok(self.write(Some(record), Event::CallKept { alias: call.clone() }))
    }

    fn rule_on_frame(&self, record: &CallRecord, Report { call, fact, .. }: &Report) -> Result<Ruling> {
        let index = match (fact, &record.progress) {
            (Fact::MapCompleted, Progress::Map(_)) => return Ok(self.write(Some(record), Event::MapCompleted {})),
            (Fact::Decided { .. }, Progress::Map(map)) if map.winner.is_some() => return Ok(Ruling::Unchanged),
            (Fact::Decided { index }, Progress::Map(_)) => return Ok(self.decide(record, *index)),
            (Fact::Observed(observation), Progress::Loop(turns)) => return self.reconcile(record, turns, observation),
            (Fact::Item { index, .. }, Progress::Map(_)) => *index,
            (Fact::Checkpoint { turn, .. } | Fact::LoopCompleted { turn, .. }, Progress::Loop(_)) => *turn,
            (Fact::Replied { turn, .. } | Fact::TurnFailed { turn, .. }, Progress::Loop(_)) => *turn,
            _ => return Err(misfit(call)),
        };
        let frame = Frame { of: record.seq, index };
        if !self.is_open(frame) {
            return Ok(Ruling::Unchanged);
        }
        let ending = match fact {
            Fact::Replied { reply, state, version, schema, .. } => {
                Some((Outcome::Result(reply.clone()), Some((state, *version, schema))))
            }
            Fact::TurnFailed { error, .. } => Some((Outcome::Error(error.clone()), None)),
            _ => None,
        };
        if ending.is_some() != (self.present_turn_frame() == Some(frame)) {
            return Err(misfit(call));
        } else if let Some((outcome, checkpoint)) = ending {
            return Ok(self.end_turn(outcome, checkpoint, true).map_or(Ruling::Unsettled, Ruling::Write));
        }
        let inside = self.within(frame);
        let Some(mut drafts) = self.wind_up(&inside) else { return Ok(Ruling::Unsettled) };
        let in_frame = inside.iter().filter_map(|inner| inner.last_effect()).max();
        let last_effect = in_frame.max(record.last_effect());
        let event = match (fact, &record.progress) {
            (Fact::Item { result, .. }, _) => Event::MapItem { index, result: result.clone(), last_effect: in_frame },
            (Fact::Checkpoint { state, version, schema, .. }, Progress::Loop(turns)) => Event::LoopCheckpoint {
                turn: index + 1,
                version: *version,
                state: state.clone(),
                schema: (*schema != turns.schema).then(|| schema.clone()),
                last_effect,
                message: None,
                by_hand: false,
            },
            (Fact::LoopCompleted { result, .. }, _) => Event::LoopCompleted { result: result.clone(), last_effect },
            _ => return Err(misfit(call)),
        };
        drafts.push(self.draft(Some(record), event));
        Ok(Ruling::Write(drafts))
    }
}

fn misfit(call: &Call) -> Error {
    Error::Invalid(format!("the report does not fit the {} {}", call.key.kind, call.key.site.name))
}
