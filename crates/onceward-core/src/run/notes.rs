//! Notes: what a framework keeps in a run for itself, such as its own checkpoints.
//!
//! The engine does not read them. A note is small, so that all of a run's can be listed quickly, and anything large goes
//! before it as an attachment. A load reads the latest attachment on each topic, so that the next can borrow from it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Phase, Run};
use crate::{Draft, Epoch, Error, Event, Result, RunId, Seq, Value, Wait, WaitKind};

const MAX_TOPICS: usize = 32;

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

    pub(super) fn attach(&mut self, topic: &str, seq: Seq) {
        self.attached.retain(|(other, _)| other != topic);
        self.attached.insert(0, (topic.to_owned(), seq));
        self.attached.truncate(MAX_TOPICS);
    }
}
