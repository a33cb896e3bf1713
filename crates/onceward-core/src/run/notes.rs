//! Notes: what a framework keeps in a run for itself, such as its own checkpoints.
//!
//! The engine does not read them. A note is small, so that all of a run's can be listed quickly, and anything large goes
//! before it as an attachment. A load reads the latest attachment on each topic, so that the next can borrow from it.
//!
//! One topic is not the framework's own. On [`STATE_TOPIC`] it attaches its state as people are to see it, and that is
//! then the run's state, which is shown and edited. Going back in a run does not take its notes back, so an edit adds a
//! note that tells the framework what has become of them:
//!
//! | Note | The framework is to |
//! |---|---|
//! | `{"op": "rewound", "at": N}` | Forget the progress that it has noted since entry N |
//! | `{"op": "rewound", "at": N, "state": -1}` | Do that, and go on from the state in the entry before this note |

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Aftermath, Amendment, Gate, Phase, Progress, Rewind, Run};
use crate::{Draft, Entry, Epoch, Error, Event, Limits, Result, RunId, Seq, Value, Wait, WaitKind};

const MAX_TOPICS: usize = 32;
/// The topic of a framework's state. It is the last attachment of its note.
pub(super) const STATE_TOPIC: &str = "onceward.state";

/// A value that goes with a note. Those on one `topic` are expected to have much in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "the type says it")]
pub struct Attachment {
    pub topic: String,
    pub value: Value,
}

impl Run {
    /// The entries that add a note, the last of which is the note. One that has no `epoch` may not come between the
    /// entries of a process that is `driven`, and leaves a run that `is_new` idle.
    pub fn note(
        &self,
        id: &RunId,
        epoch: Option<Epoch>,
        note: &Value,
        attachments: &[Attachment],
        driven: bool,
        is_new: bool,
    ) -> Result<Vec<Draft>> {
        self.cancellation(id).map_or(Ok(()), Err)?;
        let mut drafts = Vec::new();
        match epoch {
            Some(epoch) => self.check_lease(id, epoch)?,
            None if driven => {
                return Err(Error::Conflict(format!("run {id} is running, and only its process may write to it")));
            }
            None if is_new => drafts.push(Event::RunParked { waits: vec![Self::idle(&self.agent, Seq(0))] }.into()),
            None if self.phase == Phase::Leased => drafts.extend(self.fence(false)),
            None => {}
        }
        let attached =
            attachments.iter().cloned().map(|Attachment { topic, value }| Event::NoteAttached { topic, value });
        let events = attached.chain([Event::NoteWritten { note: note.clone() }]);
        Ok(drafts.into_iter().chain(events.map(|event| Draft { epoch, settles: None, event })).collect())
    }

    /// The wait of a run that has done all that its program has asked of it so far.
    pub fn idle(agent: &str, seq: Seq) -> Wait {
        Wait::new(WaitKind::Idle, agent, seq, json!({"reason": "it has finished, until it is given more to do"}))
    }

    /// Whether `entry` is the one by which a process says that it has done all that was asked of the run.
    pub fn goes_idle(entry: &Entry) -> bool {
        let is_idle = |waits: &[Wait]| waits.iter().any(|wait| wait.kind == WaitKind::Idle);
        entry.epoch.is_some() && matches!(&entry.event, Event::RunParked { waits } if is_idle(waits))
    }

    pub(super) fn attach(&mut self, topic: &str, seq: Seq) {
        self.attached.retain(|(other, _)| other != topic);
        self.attached.insert(0, (topic.to_owned(), seq));
        let mut room = 0..MAX_TOPICS;
        self.attached.retain(|(topic, _)| room.next().is_some() || topic == STATE_TOPIC);
    }

    /// The entry that holds its state, if a framework keeps that in notes.
    pub fn noted_state(&self) -> Option<Seq> {
        self.attached.iter().find(|(topic, _)| topic == STATE_TOPIC).map(|(_, seq)| *seq)
    }

    /// Refuses to change the state in entry `noted` if the run has had an input since, which going back would lose.
    pub fn check_no_input_since(&self, id: &RunId, noted: Seq) -> Result<()> {
        match self.main_loop().map(|record| &record.progress) {
            Some(Progress::Loop(turns)) if turns.turn > 0 && turns.state_at > noted => Err(Error::Invalid(format!(
                "run {id} has an input (entry {}) that is not in its state yet; let it go on first, or drop that input \
                 by changing the state at entry {}",
                turns.state_at,
                noted.next()
            ))),
            _ => Ok(()),
        }
    }

    /// The entries that take the run back to `then`, and replace the `state` that a framework had noted there. A run
    /// that had nothing to do still has nothing.
    pub fn edit_noted_state(&self, then: &Run, state: Value, rewind: Rewind, since: Aftermath) -> Result<Vec<Draft>> {
        let gate = Gate::During(then.main_loop().and_then(|record| self.furthest_turn(then, record.seq)));
        let idle = self.parked_for().find(|wait| wait.kind == WaitKind::Idle);
        let idle = idle.filter(|_| self.noted_state() == then.noted_state());
        let [attached, note] = Self::replace_noted_state(state, rewind.at)?;
        let mut drafts = self.go_back(then, attached.clone(), Rewind { gate, ..rewind }, since);
        let next = drafts.iter().position(|draft| *draft == attached).map_or(drafts.len(), |at| at + 1);
        drafts.insert(next, note);
        drafts.extend(idle.map(|wait| Event::RunParked { waits: vec![wait.clone()] }.into()));
        Ok(drafts)
    }

    /// The entries that give a framework this `state`, in place of the one that it had at entry `at`.
    pub fn replace_noted_state(state: Value, at: Seq) -> Result<[Draft; 2]> {
        let note = Value::from_plain(json!({"op": "rewound", "at": at, "state": -1}), &Limits::CEILING)?;
        let attached = Event::NoteAttached { topic: STATE_TOPIC.to_owned(), value: state };
        Ok([attached.into(), Event::NoteWritten { note }.into()])
    }

    /// The entry that tells a framework, if the run has one, that an edit has gone back to entry `at`.
    pub fn note_rewinding(&self, at: Seq) -> Result<Option<Draft>> {
        let note = Value::from_plain(json!({"op": "rewound", "at": at}), &Limits::CEILING)?;
        Ok(self.noted_state().map(|_| Event::NoteWritten { note }.into()))
    }
}

impl Amendment {
    /// What it makes of a framework's `state`. There is no schema, so the fields and their kinds must stay.
    pub fn of_noted_state(&self, state: &Value, limits: &Limits) -> Result<Value> {
        let fields = |value: &Value| -> Result<Option<Vec<String>>> {
            Ok(value.plain()?.as_object().map(|fields| fields.keys().cloned().collect()))
        };
        let Some(before) = fields(state)? else {
            let why = "its framework has no state there, or one that is too large to show; change it in the framework";
            return Err(Error::Invalid(why.to_owned()));
        };
        let changed = match self {
            Self::Patch(patch) => state.patched(patch, limits)?,
            Self::State(value) => value.clone(),
            _ => return Err(Error::internal("an amendment that is not about the state")),
        };
        let after = fields(&changed)?.unwrap_or_default();
        if let Some(field) = before.iter().chain(&after).find(|it| !(before.contains(it) && after.contains(it))) {
            return Err(Error::Invalid(format!(
                "an edit cannot add or remove the field {field:?} of this state, only change the values of {before:?}"
            )));
        }
        state.check_same_shape(&changed, "the state")?;
        Ok(changed)
    }
}
