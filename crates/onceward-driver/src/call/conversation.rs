//! Conversations: loops whose turns each take a message, and end with a reply.
//!
//! The driver makes the call that takes the message, so an SDK is simply given it with the turn.
//!
//! An interruption is decided in the journal, and the driver only hears of it. From then on nothing new begins. Once the
//! engine has ended the turn, the driver halts as if it had lost its lease. That unwinds the turn's code in every SDK,
//! and the next lease starts with the next message.

use onceward_core::run::{CallKind, Interruption, MESSAGE, Progress};
use onceward_core::{Error, Limits, Outcome, Seq, Value};

use super::table::{Asker, Goal};
use super::{Activity, Obstacle};
use crate::tasks::{Flow, Pause, bug};
use crate::{CallId, CallSpec, Driver, Message, Place, Policy, WaitPolicy};

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Conversation {
    pub(crate) interruption: Interruption,
    /// The entry in which the latest turn took its message.
    pub(crate) turn: Option<Seq>,
    /// See [`Input::StopAfter`](crate::Input::StopAfter).
    pub(crate) last_wanted: Option<Seq>,
}

/// Refuses a `receive` by which the agent would take a message that is meant for a turn of its own.
pub(super) fn check_takes_no_message(spec: &CallSpec) -> onceward_core::Result<()> {
    if spec.policy.kind() == CallKind::Signal && spec.name == MESSAGE {
        let why = format!("{MESSAGE} is the name of a conversation's messages, which only its turns take; use another");
        return Err(Error::Invalid(why));
    }
    Ok(())
}

impl Driver {
    /// Waits for the message of the turn at `place`, for the loop `id`.
    pub(super) fn take_message(&mut self, id: CallId, place: &Place) -> Flow<Message> {
        let Some(marker) = self.calls.get(id)?.marker else {
            // The engine has checked the message. One that today's code cannot read is to fail its own turn.
            let schema = Value::parse("{}".to_owned(), &Limits::CEILING)?;
            let policy = Policy::Wait(WaitPolicy { kind: CallKind::Signal, schema, deadline: None });
            let marker =
                self.insert_call(place, CallSpec::new(MESSAGE, Value::default(), false, policy), String::new())?;
            self.calls.get_mut(id)?.marker = Some(marker);
            self.pursue(marker, Asker::Owner(id), Goal::Next);
            return Err(Pause::Until(Activity::Idle));
        };
        let call = self.calls.get(marker)?;
        let Some(record) = call.record.as_ref().filter(|_| call.request.is_none()) else {
            return Err(Pause::Until(Activity::Idle));
        };
        let (Progress::Wait(pending), Some(ended)) = (&record.progress, &record.ended) else {
            return Err(bug("a message that was delivered before it came").into());
        };
        let (Outcome::Result(value), Some(sent)) = (&ended.outcome, pending.took) else {
            return Err(bug("a message that nobody sent").into());
        };
        let message = Message { value: value.clone(), missed: pending.missed.clone() };
        self.conversation.turn = Some(ended.seq);
        self.calls.get_mut(id)?.marker = None;
        self.close(marker);
        match self.conversation.last_wanted.is_some_and(|last| sent > last) {
            true => Err(self.give_up(Error::LeaseLost(self.run.clone()))),
            false => Ok(message),
        }
    }

    pub(crate) fn hear_of(&mut self, interruption: Interruption) {
        if std::mem::replace(&mut self.conversation.interruption, interruption) == interruption {
            return;
        }
        if interruption == Interruption::Over {
            self.halt(Error::LeaseLost(self.run.clone()));
        }
        self.wake_everything();
    }

    /// Keeps a call from beginning anything new in a turn that has been interrupted.
    pub(super) fn wait_out_interruption(&mut self, id: CallId) -> Flow {
        let is_an_undo = self.calls.get(id)?.call.key.site.undoes.is_some();
        match self.conversation.interruption == Interruption::None || is_an_undo {
            true => Ok(()),
            false => self.wait_for(id, Obstacle::OnRecord),
        }
    }
}
