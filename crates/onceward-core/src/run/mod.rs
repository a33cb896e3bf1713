//! Runs: one execution of an agent, across however many processes it takes.
//!
//! A process takes the run's lease (`lifecycle`) and calls the agent from the top. Each call that the agent makes is
//! matched against the journal ([`Replay`]). A recorded one returns its outcome; a new one executes, and the process
//! reports what came of it (`report`). Steps (`step`) are recorded after they execute, and effects (`effect`) before
//! and after. People come in through questions and signals (`waiting`), by pausing and cancelling (`control`), and by
//! editing and forking (`rewind`, `leftover`). Workers take the runs that can go on (`queue`). Runs
//! start and await others (`child`), and what they spend is counted (`meter`). What a loop believes is checked
//! against the world (`reconcile`). A `conversation` is a run that takes a turn for each message, and the effects of
//! turns and branches that are thrown away are guarded (`discarded`).
//!
//! [`Run`] is the fold. It keeps only the calls that a replay can still make: when a turn or item ends (`frame`), the
//! calls inside it are dropped, which is why resuming a long loop costs no more than resuming a short one.

mod approval;
mod call;
mod child;
mod control;
mod conversation;
mod discarded;
mod effect;
mod executing;
mod frame;
mod give_back;
mod keys;
mod late;
mod leftover;
mod lifecycle;
mod matching;
mod meter;
mod namesakes;
mod notes;
mod once;
mod open_waits;
mod queue;
mod reconcile;
mod report;
mod retry;
mod rewind;
mod script;
mod step;
mod unread;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use approval::ApprovalTerms;
pub use call::{Call, CallKey, CallKind, CallRecord, Ended, Frame, ParsedCall, Progress, Site};
pub use child::{Descent, LedgerEffect, Task};
pub use control::Order;
pub use conversation::{Interruption, LeftBehind, MAX_WAITING_MESSAGES, MESSAGE, MessageStage, Missed, WhenBusy};
pub use discarded::{DiscardedEffects, Lost};
pub use effect::{Effect, EffectPolicy, EffectTerms, Finding, Move, Stage, Tries, Witness};
pub use executing::Executing;
pub use frame::{Loop, Map};
pub use give_back::ForgottenSignals;
pub use keys::{Keys, LeftoverCalls};
pub use leftover::{Aftermath, Leftover, Origin};
pub use lifecycle::{Acquisition, Ending, FORMAT, Standing, Status};
pub use matching::{Match, Pairing, Position, Replay};
pub use meter::{Bill, ReportDetails, ceiling};
pub use namesakes::{pick_agent, pick_function};
pub use notes::Attachment;
pub use once::OnceKey;
pub use queue::{Assignment, DEFAULT_QUEUE, Pick};
pub use reconcile::{MaxAge, Observation};
pub use report::{Attempt, Fact, Report, Ruling};
pub use retry::RetryPoint;
pub use rewind::{Amendment, ForkEffects, Gate, Rewind, Target};
pub use script::{Cue, Script};
pub use step::StepPolicy;
pub use waiting::{Answering, Pending, UnreadSignal, Validate, late_answer};

use crate::entry::Erasure;
use crate::{Cost, Entry, Epoch, Event, Fold, Outcome, RunId, Seq, Value, Wait, workspace};

/// Each call is looked up several times, by a long key, so these have a faster hash than the standard one.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
type HashSet<T> = std::collections::HashSet<T, foldhash::fast::RandomState>;

/// What a run's journal adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    /// The name of the agent. Empty until the run has started.
    pub agent: String,
    /// Its qualified name, if its SDK knows that.
    pub qualified: Option<String>,
    /// Who started it. It is theirs, as are its forks.
    pub starter: String,
    /// Who is accountable for them. Business keys hold among the runs of one owner.
    pub owner: String,
    /// The agent's arguments.
    pub input: Value,
    /// Where the run is in its life.
    pub phase: Phase,
    /// The latest lease.
    pub epoch: Epoch,
    /// The pause in force.
    pub paused: Option<Order>,
    /// The cancellation, if there has been one.
    pub cancelled: Option<Order>,
    /// Its erasure, after which nothing is known of it but whose it was.
    pub erased: Option<Erasure>,
    /// Steps before this entry may stand for calls whose arguments have changed.
    pub keep_before: Option<Seq>,
    /// Where the run was forked from.
    pub parent: Option<Origin>,
    /// The runs above it, from the root down to its parent. A fork has none.
    pub ancestors: Vec<RunId>,
    /// The runs whose budgets it shares, outermost first.
    pub budgets: Vec<RunId>,
    /// What its own calls have cost.
    pub spent: Cost,
    /// Where the latest snapshot of its workspace is.
    pub workspace: workspace::Standing,
    /// The latest attachment on each of the latest topics.
    attached: Vec<(String, Seq)>,
    spent_at: Seq,
    /// The reservations of this lease that have not been corrected.
    reserved: BTreeMap<Seq, Cost>,
    /// The runs other than its parent that have awaited it.
    watchers: BTreeMap<RunId, Seq>,
    /// The agent and the input that it was started with, and the entry that last handed it to another.
    began: Task,
    handed_at: Option<Seq>,
    queue: Option<String>,
    /// How many leases in a row had lapsed before the latest, with nothing achieved.
    lapses: u32,
    gate: Gate,
    /// The effects left behind that no call has claimed.
    leftovers: Vec<Leftover>,
    /// All that a retry left behind, claimed or not.
    retried_over: Vec<Leftover>,
    lost: discarded::LostEffects,
    conversation: conversation::Conversation,
    /// The latest edit or fork, and the entries since that have used up what it left behind.
    rewound_at: Vec<Seq>,
    signals: unread::Unread,
    open_waits: open_waits::OpenWaits,
    phase_at: Seq,
    leased_at: Seq,
    calls: BTreeMap<Seq, CallRecord>,
    by_key: HashMap<CallKey, Seq>,
    by_frame: BTreeMap<Frame, BTreeSet<Seq>>,
    /// For each call, its latest entry and the one that opened it.
    by_change: BTreeSet<(Seq, Seq)>,
    /// Effects that have begun and have no outcome.
    unsettled: BTreeSet<Seq>,
}

/// Where a run is in its life, as far as its journal can tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    /// There is no such run.
    #[default]
    Absent,
    /// Nobody drives it.
    Queued,
    /// A process took the lease and has not given it back. It may have died since.
    Leased,
    /// It stopped for these waits, and for its effects in doubt.
    Parked(Vec<Wait>),
    /// The agent returned or raised.
    Ended(Outcome),
}

impl Run {
    /// The call that the entry at `seq` opened, unless its turn or item has ended.
    pub fn call(&self, seq: Seq) -> Option<&CallRecord> {
        self.calls.get(&seq)
    }

    /// The call with this identity.
    pub fn find(&self, key: &CallKey) -> Option<&CallRecord> {
        self.call(*self.by_key.get(key)?)
    }

    /// Whether the step or effect with this identity may yet be executed.
    pub fn may_execute(&self, key: &CallKey) -> bool {
        let has_returned = |it: &CallRecord| matches!(&it.ended, Some(Ended { outcome: Outcome::Result(_), .. }));
        key.site.frame.is_none_or(|frame| self.is_open(frame)) && !self.find(key).is_some_and(has_returned)
    }

    /// Whether it has passed to another agent than it was started with.
    pub fn is_handed_off(&self) -> bool {
        self.handed_at.is_some()
    }

    /// The calls that a replay can still make, oldest first.
    pub fn calls(&self) -> impl DoubleEndedIterator<Item = &CallRecord> {
        self.calls.values()
    }

    /// The calls that have an entry at `seq` or after it, oldest first.
    pub fn changed_since(&self, seq: Seq) -> impl Iterator<Item = &CallRecord> {
        let changed: BTreeSet<_> = self.by_change.range((seq, Seq(0))..).map(|(_, call)| *call).collect();
        changed.into_iter().filter_map(|call| self.call(call))
    }

    /// Whether any call has changed since the run entered its present phase.
    fn has_news(&self) -> bool {
        self.by_change.last().is_some_and(|(latest, _)| *latest >= self.phase_at)
    }

    fn apply_to_call(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let seq = entry.settles.unwrap_or(entry.seq);
        if let (None, Some(call)) = (entry.settles, entry.event.call()) {
            if self.by_key.insert(call.key.clone(), seq).is_some() {
                return Err("it opens a call that is already open");
            }
            self.calls.insert(seq, CallRecord::open(entry, call));
            if let Some(frame) = call.key.site.frame {
                self.by_frame.entry(frame).or_default().insert(seq);
            }
        }
        let record = self.calls.get_mut(&seq).ok_or("it belongs to no open call")?;
        record.latest_change().map(|change| self.by_change.remove(&change));
        let is_of_a_turn = matches!(
            entry.event,
            Event::LoopCheckpoint { .. } | Event::LoopConfirmed {} | Event::LoopDiscrepancy { .. }
        );
        if !(is_of_a_turn || matches!(entry.event, Event::MapItem { .. })) {
            record.entries.push(entry.seq);
        }
        let mut ended = Vec::new();
        match (&entry.event, record.key.kind) {
            (Event::CallCancelled { waited_ms, .. }, _) => record.cancelled = Some((entry.seq, *waited_ms)),
            (Event::CallKept { alias }, _) => {
                record.aliases.push(alias.key.clone());
                self.by_key.insert(alias.key.clone(), seq);
            }
            (Event::CallReclaimed { late }, _) => {
                (record.excused, record.reclaimed) = (false, Some(entry.seq));
                record.ended.iter_mut().filter(|_| *late).for_each(|ended| ended.seq = entry.seq);
            }
            (event, _) if waiting::is_about_a_wait(event) => waiting::apply(record, entry)?,
            (Event::EffectCorrected { result }, CallKind::Effect) => {
                let given = record.ended.as_mut().filter(|ended| ended.by_hand).ok_or("no person gave its result")?;
                given.outcome = Outcome::Result(result.clone());
            }
            (Event::StepEdited { .. }, CallKind::Step) => step::apply(record, entry)?,
            _ if record.ended.is_some() => return Err("its call has already ended"),
            (_, CallKind::Step) => step::apply(record, entry)?,
            (_, CallKind::Effect) => effect::apply(record, entry)?,
            _ => ended.extend(frame::apply(record, entry)?),
        }
        self.reindex(seq);
        match entry.event {
            Event::FirstDecided { index, .. } => ended = self.losers(seq, index),
            Event::SignalReceived { sent, .. } => {
                self.signals.remove(sent);
                self.note_taken(seq, sent, entry.seq);
            }
            _ => {}
        }
        ended.into_iter().for_each(|frame| self.forget(frame));
        Ok(())
    }

    /// Brings the indexes up to date with a call that has changed. It must have been taken out of `by_change` first.
    fn reindex(&mut self, seq: Seq) {
        let Some(record) = self.calls.get(&seq) else { return };
        match record.effect().is_some() && record.ended.is_none() {
            true => self.unsettled.insert(seq),
            false => self.unsettled.remove(&seq),
        };
        match self.is_withdrawn(record) {
            true => self.open_waits.remove(seq),
            false => self.open_waits.update(record),
        }
        self.by_change.extend(record.latest_change());
    }

    /// Folds in an entry that leaves the phase as it is.
    fn apply_within_phase(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let buffered =
            |name: &String, value: &Value| unread::Buffered { name: name.clone(), value: value.clone(), at: entry.seq };
        match &entry.event {
            Event::RunRetried { steps, excused } => self.apply_retry(entry.seq, steps, excused),
            Event::CallsExcused { calls } => self.apply_retry(entry.seq, &[], calls),
            Event::RunPaused { reason } => self.paused = Some(Order::of(entry, reason.as_ref())),
            Event::RunCancelled { reason } => self.cancelled = Some(Order::of(entry, reason.as_ref())),
            Event::RunResumed { keep_recorded } => {
                self.paused = None;
                self.keep_before = keep_recorded.then_some(entry.seq).or(self.keep_before);
            }
            Event::RunEdited { rewind } | Event::RunForked { rewind } => self.apply_rewind(entry, rewind),
            Event::LeftoverClaimed { completed } => self.apply_claim(entry.seq, completed),
            Event::FirstLeftBehind { effects, scope } => self.lost.add(entry.seq, *scope, effects),
            Event::StateLeftBehind { effects, scope } => self.lost.add_by_name(entry.seq, *scope, effects),
            Event::ConversationDeclared { .. } | Event::TurnInterrupted { .. } | Event::TurnEnded { .. } => {
                self.apply_to_conversation(entry);
            }
            Event::RunWatched { by } => drop(self.watchers.insert(by.clone(), entry.seq)),
            Event::CostReserved { cost, spent, .. } => {
                self.reserved.insert(entry.seq, *cost);
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::CostCharged { spent, reservation, .. } => {
                reservation.map(|seq| self.reserved.remove(&seq));
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::SignalSent { name, value, .. } => self.signals.insert(entry.seq, buffered(name, value)),
            Event::SignalReturned { sent, name, value } => self.signals.insert(*sent, buffered(name, value)),
            Event::WorkspaceSnapshot { .. } => {
                self.workspace = workspace::Standing { latest: Some(entry.seq), rewound: false }
            }
            Event::NoteAttached { topic, .. } => self.attach(topic, entry.seq),
            Event::Bookmarked { .. }
            | Event::ModelAnswered { .. }
            | Event::NoteWritten { .. }
            | Event::WorkspacePiece { .. }
            | Event::EffectDiscrepancy { .. }
            | Event::ChildStarted { .. }
            | Event::ChildEnded { outcome: None, .. } => {}
            _ => return self.apply_to_call(entry),
        }
        Ok(())
    }
}

impl Fold for Run {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        if entry.epoch.is_some_and(|epoch| epoch < self.epoch) {
            return Err("it was written under an old lease");
        }
        self.phase = match &entry.event {
            _ if self.erased.is_some() => return Err("its run has been erased"),
            Event::Erased { parties, .. } => {
                *self = Self::tombstone(entry, parties);
                return Ok(());
            }
            Event::RunStarted { agent, input, queue, budget, descent, qualified } => {
                (self.agent, self.input, self.queue) = (agent.clone(), input.clone(), queue.clone());
                self.qualified.clone_from(qualified);
                self.began = Task {
                    agent: agent.clone(),
                    qualified: qualified.clone(),
                    input: input.clone(),
                    ..Task::default()
                };
                (self.starter, self.owner) = (entry.actor.clone(), entry.principal.clone());
                descent.iter().for_each(|descent| self.inherit(descent.clone()));
                self.budgets.extend(budget.clone());
                Phase::Queued
            }
            Event::RunHandedOff { agent, input, queue, qualified } => {
                self.qualified.clone_from(qualified);
                (self.agent, self.input, self.queue) = (agent.clone(), input.clone(), queue.clone());
                // An undo is the run's, and not its agent's.
                self.drop_calls(
                    &self.calls().filter(|it| it.key.site.undoes.is_none()).map(|it| it.seq).collect::<Vec<_>>(),
                );
                self.handed_at = Some(entry.seq);
                Phase::Queued
            }
            Event::RunLeased { lapses, .. } => {
                self.lapses = *lapses;
                (self.epoch, self.leased_at) = (entry.epoch.ok_or("a lease has no epoch")?, entry.seq);
                Phase::Leased
            }
            Event::RunReleased {} => Phase::Queued,
            Event::RunParked { waits } => Phase::Parked(waits.clone()),
            Event::RunCompleted { result } => Phase::Ended(Outcome::Result(result.clone())),
            Event::RunFailed { error } => Phase::Ended(Outcome::Error(error.clone())),
            _ => return self.apply_within_phase(entry),
        };
        self.phase_at = entry.seq;
        self.reserved.clear();
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed = vec![Seq(0), self.leased_at, self.phase_at, self.spent_at];
        needed.extend(
            self.reserved.keys().chain(self.watchers.values()).chain(&self.handed_at).chain(&self.workspace.latest),
        );
        needed.extend(self.paused.iter().chain(&self.cancelled).map(|order| order.seq).chain(self.keep_before));
        needed.extend(self.rewound_at.iter().copied().chain(self.signals.iter().map(|(_, signal)| signal.at)));
        needed.extend(self.attached.iter().map(|(_, seq)| seq));
        needed.extend(self.lost.needed().chain(self.conversation.needed()));
        for record in self.calls() {
            needed.extend(&record.entries);
            match &record.progress {
                Progress::Map(map) => needed.extend(map.items.values().map(|(seq, _)| seq)),
                Progress::Loop(turns) => {
                    needed.extend([turns.schema_at, turns.state_at].into_iter().chain(turns.confirmed_at))
                }
                _ => {}
            }
        }
        needed.sort_unstable();
        needed.dedup();
        Some(needed)
    }
}
