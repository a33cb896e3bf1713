//! Conversations: runs that take one turn for each message.
//!
//! A conversation is a loop whose every turn begins by receiving the signal [`MESSAGE`]. So messages are buffered, keyed
//! and replayed as signals are. A message is known by the entry that sent it.
//!
//! ```text
//! sent ──▶ taken ── the turn returns ──▶ reply, and a checkpoint of the new state
//!   │        ├───── the turn raises ───▶ its error, and a checkpoint of the old state
//!   └────────┴───── interrupted ───────▶ Cancelled, and the same
//! ```
//!
//! An interruption is an entry in the run's own journal, so no effect can begin in the turn once it has been
//! acknowledged. The turn then ends in the journal, whether or not anybody drives it, as soon as none of its effects is
//! in flight or in doubt. Its driver hears of that, and gives the lease back.
//!
//! A turn that fails or is interrupted is never replayed, but the world keeps what it did. So its effects are *left
//! behind* until a turn completes: one call with the same arguments gets the result, and any other needs approval.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::waiting::check;
use super::{CallKind, CallRecord, Frame, Leftover, Loop, Origin, Phase, Progress, Run, Validate};
use crate::{Draft, Entry, Error, Event, Failure, Outcome, Result, RunId, Seq, Value};

/// The name of the signal that a conversation's messages are.
pub const MESSAGE: &str = "onceward.message";
/// How many messages may wait for their turns.
pub const MAX_WAITING_MESSAGES: usize = 10_000;

/// What becomes of a message that is sent while an earlier one has no reply yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WhenBusy {
    /// It waits for its turn.
    #[default]
    Queue,
    /// The earlier messages are cancelled, and it is next.
    Interrupt,
    /// It is refused.
    Reject,
}

crate::as_word!(WhenBusy, to_lowercase);

/// What a turn is told of the turns that have failed or been interrupted since the last one completed.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Missed {
    /// Their messages, oldest first.
    pub unanswered: Vec<Value>,
    /// Their effects, oldest first.
    pub left_behind: Vec<LeftBehind>,
}

/// An effect of a turn that failed or was interrupted.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LeftBehind {
    /// Its name.
    pub name: String,
    /// Its arguments, as they are shown to people.
    pub args: Value,
    /// Its result.
    pub result: Value,
}

impl LeftBehind {
    #[doc(hidden)]
    pub fn new(name: String, args: Value, result: Value) -> Self {
        Self { name, args, result }
    }
}

impl Missed {
    /// How many messages, and how many effects, a turn is told of. Earlier ones are only in the journal.
    pub const MOST: usize = 100;

    /// Drops the oldest of what it has, until the rest fits in `bytes`.
    pub fn fitted(mut self, bytes: usize) -> Self {
        fn keep_latest<T>(items: &mut Vec<T>, mut room: usize, size: impl Fn(&T) -> usize) {
            let fits = |item: &&T| room.checked_sub(size(item)).map(|left| room = left).is_some();
            items.drain(..items.len() - items.iter().rev().take_while(fits).count());
        }
        keep_latest(&mut self.unanswered, bytes / 2, Value::size);
        keep_latest(&mut self.left_behind, bytes / 2, |it| it.args.size() + it.result.size());
        self
    }
}

/// How an interruption concerns the holder of a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    /// There is none.
    #[default]
    None,
    /// The turn may begin nothing new. It ends once its effects have outcomes.
    Pending,
    /// The turn has ended without its code. Nothing more is recorded under this lease.
    Over,
}

/// How far one message has come, as far as the fold knows.
#[derive(Clone, Debug, PartialEq)]
pub enum MessageStage {
    /// It has no reply yet. If its turn has begun, that was in this entry.
    Open(Option<Seq>),
    /// The same, but it will never get another reply than this error.
    Doomed(Option<Seq>, Failure),
    /// Its `turn.ended` is in the journal, if it is a message at all.
    Ended,
}

/// A run's part that is about its messages.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Conversation {
    declared: Option<Declared>,
    turn: Option<Taken>,
    /// The messages that are to be cancelled, each with the entry that says so.
    interrupted: BTreeMap<Seq, Seq>,
    /// The latest message whose turn has ended.
    last_ended: Option<Seq>,
    /// The entry that ended a turn without its driver, unless a turn has completed since.
    cut_at: Option<Seq>,
    unanswered: Vec<Seq>,
    left_behind: Vec<Leftover>,
    /// The effects left behind, by a turn or by an edit, that calls in this turn have taken the results of.
    claims: Vec<Claim>,
    /// The end of the last turn that completed, and the ends since.
    entries: Vec<Seq>,
}

#[derive(Clone, Debug, PartialEq)]
struct Declared {
    at: Seq,
    busy: WhenBusy,
    schema: Value,
}

#[derive(Clone, Debug, PartialEq)]
struct Claim {
    at: Seq,
    completed: Origin,
    /// The effect, if an edit or a fork left it behind, with the entry of that.
    inherited: Option<(Leftover, Seq)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Taken {
    frame: Frame,
    message: Seq,
    at: Seq,
}

impl Conversation {
    pub(super) fn needed(&self) -> impl Iterator<Item = Seq> {
        let declared = self.declared.as_ref().map(|it| it.at);
        let claims = self.claims.iter().flat_map(|it| it.inherited.iter().map(|(_, listed)| *listed).chain([it.at]));
        self.entries.iter().chain(self.interrupted.values()).copied().chain(declared).chain(claims)
    }

    /// The effects left behind, whether or not this turn has claimed them.
    pub(super) fn left_behind(&self) -> &[Leftover] {
        &self.left_behind
    }

    pub(super) fn unclaimed(&self) -> impl Iterator<Item = &Leftover> {
        self.left_behind.iter().filter(|effect| self.claims.iter().all(|claim| claim.completed != effect.completed))
    }

    /// The present turn, if it has been interrupted.
    fn interrupted_turn(&self) -> Option<Taken> {
        self.turn.filter(|turn| self.interrupted.contains_key(&turn.message))
    }

    /// Folds in a claim, which lasts until the present turn ends.
    pub(super) fn claim(&mut self, at: Seq, completed: &Origin, inherited: Option<(Leftover, Seq)>) {
        self.claims.extend(self.turn.map(|_| Claim { at, completed: completed.clone(), inherited }));
    }
}

impl CallRecord {
    /// Whether it is the call by which a turn takes its message.
    pub fn is_for_a_message(&self) -> bool {
        self.key.kind == CallKind::Signal && self.key.site.name == MESSAGE
    }
}

fn interrupted() -> Failure {
    Failure::new(Failure::CANCELLED, "a later message interrupted this one")
}

impl Run {
    /// Whether messages can be sent to it.
    pub fn is_conversation(&self) -> bool {
        self.conversation.declared.is_some()
    }

    /// The entry that says what a conversation's code declares, unless that is on record already.
    pub fn declare(&self, busy: WhenBusy, schema: &Value) -> Option<Draft> {
        let is_known = self.conversation.declared.as_ref().is_some_and(|it| (it.busy, &it.schema) == (busy, schema));
        (!is_known && !self.is_over()).then(|| Event::ConversationDeclared { busy, schema: schema.clone() }.into())
    }

    /// The messages that have no reply yet, oldest first.
    pub fn open_messages(&self) -> impl Iterator<Item = Seq> {
        let waiting = self.signals.named(MESSAGE).map(|(sent, _)| sent);
        self.conversation.turn.map(|turn| turn.message).into_iter().chain(waiting)
    }

    /// The latest message whose turn has ended.
    pub fn last_ended_message(&self) -> Option<Seq> {
        self.conversation.last_ended
    }

    /// The latest checkpoint of a conversation that has begun.
    pub fn conversation_state(&self) -> Option<&Loop> {
        match &self.main_loop()?.progress {
            Progress::Loop(turns) => Some(turns),
            _ => None,
        }
    }

    /// The entries that send a message. With no `busy`, what the conversation declares decides.
    pub fn send(
        &self,
        id: &RunId,
        message: &Value,
        busy: Option<WhenBusy>,
        cursor: u64,
        validate: Validate,
    ) -> Result<Vec<Draft>> {
        self.check_unfinished(id)?;
        let Conversation { declared, interrupted, .. } = &self.conversation;
        let declared = declared.as_ref().ok_or_else(|| Error::Conflict(format!("run {id} is not a conversation")))?;
        check(validate, "the message", &declared.schema, message, None)?;
        let messages: Vec<_> = match busy.unwrap_or(declared.busy) {
            WhenBusy::Reject if self.open_messages().next().is_some() => {
                return Err(Error::Busy(format!("conversation {id} has yet to reply to an earlier message")));
            }
            WhenBusy::Queue if self.signals.count(MESSAGE) >= MAX_WAITING_MESSAGES => {
                return Err(Error::Busy(format!("conversation {id} has {MAX_WAITING_MESSAGES} messages waiting")));
            }
            WhenBusy::Interrupt => self.open_messages().filter(|it| !interrupted.contains_key(it)).collect(),
            WhenBusy::Queue | WhenBusy::Reject => Vec::new(),
        };
        let sent = Event::SignalSent { name: MESSAGE.to_owned(), value: message.clone(), cursor };
        let interruption = (!messages.is_empty()).then_some(Event::TurnInterrupted { messages });
        Ok([sent].into_iter().chain(interruption).map(Draft::from).collect())
    }

    /// How far the message that entry `message` sent has come.
    pub fn message_stage(&self, id: &RunId, message: Seq) -> MessageStage {
        let taken = self.conversation.turn.filter(|turn| turn.message == message).map(|turn| turn.at);
        if taken.is_none() && !self.signals.contains(message, MESSAGE) {
            return MessageStage::Ended;
        }
        match self.ending(id) {
            _ if self.conversation.interrupted.contains_key(&message) => MessageStage::Doomed(taken, interrupted()),
            Some(Outcome::Error(error)) => MessageStage::Doomed(taken, error),
            Some(Outcome::Result(_)) => {
                MessageStage::Doomed(taken, Failure::new(Failure::CANCELLED, format!("run {id} has completed")))
            }
            None => MessageStage::Open(taken),
        }
    }

    /// Whether an edit or a fork has taken the run back since entry `seq` was written.
    pub fn went_back_since(&self, seq: Seq) -> bool {
        self.rewound_at.first().is_some_and(|rewound| *rewound > seq)
    }

    /// What the holder of the lease must know of interruptions.
    pub fn interruption(&self) -> Interruption {
        match self.conversation.interrupted_turn() {
            _ if self.conversation.cut_at > Some(self.leased_at) => Interruption::Over,
            Some(_) => Interruption::Pending,
            None => Interruption::None,
        }
    }

    /// Whether an interruption has closed this question or `receive`. An undo stands apart from the turn.
    pub(super) fn is_withdrawn(&self, record: &CallRecord) -> bool {
        self.conversation.interrupted_turn().is_some()
            && matches!(record.key.kind, CallKind::Effect | CallKind::Question | CallKind::Signal)
            && record.key.site.undoes.is_none()
    }

    /// What the turn that `draft` begins must be told: messages, by their entries, and effects.
    pub fn missed_by(&self, draft: &Draft) -> Option<(&[Seq], &[Leftover])> {
        fn latest<T>(all: &[T]) -> &[T] {
            &all[all.len().saturating_sub(Missed::MOST)..]
        }
        let Conversation { unanswered, left_behind, .. } = &self.conversation;
        let takes_a_message = || draft.settles.and_then(|it| self.call(it)).is_some_and(CallRecord::is_for_a_message);
        (matches!(draft.event, Event::SignalReceived { .. }) && !unanswered.is_empty() && takes_a_message())
            .then(|| (latest(unanswered), latest(left_behind)))
    }

    /// The entry in which the present turn took its message.
    pub fn present_turn_entry(&self) -> Option<Seq> {
        self.conversation.turn.map(|turn| turn.at)
    }

    /// The frame of the turn that has taken a message.
    pub(super) fn present_turn_frame(&self) -> Option<Frame> {
        self.conversation.turn.map(|turn| turn.frame)
    }

    /// The entries that end the present turn with `outcome`. With no `checkpoint` the state stays as it was. There are
    /// none while an effect in the turn may have happened, and has no outcome.
    pub(super) fn end_turn(
        &self,
        outcome: Outcome,
        checkpoint: Option<(&Value, u32, &Value)>,
        is_reported: bool,
    ) -> Option<Vec<Draft>> {
        let Taken { frame, message, at } = self.conversation.turn?;
        let record = self.call(frame.of)?;
        let Progress::Loop(turns) = &record.progress else { return None };
        let inside = self.within(frame);
        let mut drafts = self.wind_up(&inside)?;
        let (state, version, schema) = checkpoint.unwrap_or((&turns.state, turns.version, &turns.schema));
        let has_completed = matches!(outcome, Outcome::Result(_));
        let left_behind = if has_completed { Vec::new() } else { self.inherited_by_next_turn() };
        let ends_edit = has_completed && !self.leftovers.is_empty() && self.is_at_end_of_gate(frame);
        let ended = Event::TurnEnded { message, outcome, taken: Some(at), left_behind, ends_edit };
        let checkpointed = Event::LoopCheckpoint {
            turn: frame.index + 1,
            version,
            state: state.clone(),
            schema: (*schema != turns.schema).then(|| schema.clone()),
            last_effect: inside.iter().filter_map(|inner| inner.last_effect()).max().max(record.last_effect()),
            message: Some(message),
            by_hand: checkpoint.is_none() && turns.by_hand,
        };
        let epoch = is_reported.then_some(self.epoch);
        drafts.push(Draft { epoch, settles: None, event: ended });
        drafts.push(Draft { epoch, settles: Some(record.seq), event: checkpointed });
        // The next turn starts as if this one had not been, so it can receive the same signals.
        let receives = inside.iter().filter(|it| !has_completed && !it.is_for_a_message() && it.cancelled.is_none());
        drafts.extend(receives.filter_map(|it| it.give_back()).map(|event| Draft { epoch, settles: None, event }));
        Some(drafts)
    }

    /// Of the effects that an edit or a fork left behind, those which a turn that does not complete passes on: the ones
    /// that it has claimed and, as it may be the last turn that an edit guards, the rest of an edit's too.
    fn inherited_by_next_turn(&self) -> Vec<Leftover> {
        let Conversation { claims, left_behind, .. } = &self.conversation;
        let claimed = claims.iter().filter_map(|claim| claim.inherited.as_ref()).map(|(effect, _)| effect);
        let unclaimed = self.leftovers.iter().filter(|_| self.is_within_gate());
        let mut listed: HashSet<_> = left_behind.iter().map(|effect| &effect.completed).collect();
        claimed.chain(unclaimed).filter(|effect| listed.insert(&effect.completed)).cloned().collect()
    }

    /// The entries that end the oldest message, if it has been interrupted and nothing stands in the way.
    pub(super) fn end_interrupted(&self) -> Option<Vec<Draft>> {
        let message = self.open_messages().next().filter(|it| self.conversation.interrupted.contains_key(it))?;
        let outcome = Outcome::Error(interrupted());
        if self.conversation.turn.is_none() {
            let (taken, left_behind, ends_edit) = Default::default();
            return Some(vec![Event::TurnEnded { message, outcome, taken, left_behind, ends_edit }.into()]);
        }
        // Whatever it had parked for belonged to that turn.
        let requeued = matches!(self.phase, Phase::Parked(_)).then(|| Event::RunReleased {}.into());
        Some(self.end_turn(outcome, None, false)?.into_iter().chain(requeued).collect())
    }

    /// Notes that the call which entry `call` opened has taken the signal that entry `sent` sent.
    pub(super) fn note_taken(&mut self, call: Seq, sent: Seq, at: Seq) {
        if let Some(frame) = self.call(call).filter(|it| it.is_for_a_message()).and_then(|it| it.key.site.frame) {
            self.conversation.turn = Some(Taken { frame, message: sent, at });
        }
    }

    pub(super) fn apply_to_conversation(&mut self, entry: &Entry) {
        let it = &mut self.conversation;
        match &entry.event {
            Event::ConversationDeclared { busy, schema } => {
                it.declared = Some(Declared { at: entry.seq, busy: *busy, schema: schema.clone() });
            }
            Event::TurnInterrupted { messages } => {
                it.interrupted.extend(messages.iter().map(|message| (*message, entry.seq)));
                self.open_waits.iter().collect::<Vec<_>>().into_iter().for_each(|wait| self.reindex(wait));
            }
            Event::TurnEnded { message, outcome, taken, left_behind, ends_edit } => {
                self.signals.remove(*message);
                if *ends_edit {
                    self.leftovers.clear();
                    self.rewound_at.push(entry.seq);
                }
                // Messages end in order, and a load may have skipped the ends of the earlier ones.
                it.interrupted = it.interrupted.split_off(&message.next());
                (it.turn, it.claims, it.last_ended) = (None, Vec::new(), Some(*message));
                if let Outcome::Result(_) = outcome {
                    (it.unanswered, it.left_behind, it.entries, it.cut_at) = Default::default();
                } else {
                    it.unanswered.push(*message);
                    it.left_behind.extend(left_behind.iter().cloned());
                    it.cut_at = taken.filter(|_| entry.epoch.is_none()).and(Some(entry.seq)).or(it.cut_at);
                }
                it.entries.push(entry.seq);
            }
            _ => {}
        }
    }
}
