//! The terms of an approval: by when it must be given, when to remind people of it, and who may give it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Pending, Run};
use crate::access::{Caller, Role};
use crate::{Error, Event, Limits, Millis, Result, Seq, Timestamp, Value};

/// The most reminders, and the most approvers, that one approval may have.
const MOST: usize = 100;

/// What an effect declares about its approval. The terms with which it first asked stand, whatever is deployed later.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ApprovalTerms {
    /// How long after it is asked for it can still be given.
    pub timeout: Option<Millis>,
    /// How long after it is asked for each reminder is due.
    pub remind: Vec<Millis>,
    /// The names of the keys that may answer. With none, anybody may who can answer questions.
    pub approvers: Vec<String>,
}

impl ApprovalTerms {
    /// Refuses terms that cannot be what was meant.
    pub fn check(&self) -> Result<()> {
        let refuse = |why: &str| Err(Error::Invalid(format!("an approval {why}")));
        if self.remind.len().max(self.approvers.len()) > MOST {
            refuse(&format!("may have at most {MOST} reminders and {MOST} approvers"))
        } else if self.timeout.iter().chain(&self.remind).any(|span| span.0 == 0) {
            refuse("must have a timeout and reminders of more than zero")
        } else if self.remind.iter().any(|after| self.timeout.is_some_and(|timeout| *after >= timeout)) {
            refuse("has a reminder that would come after its timeout; both count from when it is asked for")
        } else {
            self.approvers.iter().try_for_each(|name| Limits::CEILING.check_name("approver's name", name))
        }
    }

    /// The event that asks for the approval of `call`, which may be a repeat of the effect in entry `repeats`.
    ///
    /// Unless it `is_declared` by the effect's code, it guards against a repeat, or follows an edit or a fork. That is no
    /// use if the customer who would be paid twice can give it. So it is for staff, or for the effect's named approvers.
    pub(super) fn ask(&self, call: Call, repeats: Option<Seq>, is_declared: bool, now: Timestamp) -> Event {
        Event::QuestionAsked {
            schema: Value::yes_or_no(),
            deadline: self.timeout.map(|timeout| now + timeout),
            reminders: self.remind.iter().map(|after| now + *after).collect(),
            approvers: self.approvers.clone(),
            repeats,
            for_staff: !is_declared && self.approvers.is_empty(),
            call: Some(call),
        }
    }
}

impl Run {
    /// Refuses an answer from a chat's user, if the question `wait` is for staff.
    pub fn check_is_for_users(&self, wait: &str) -> Result<()> {
        match self.open_question(wait).is_some_and(|(_, pending)| pending.for_staff) {
            true => Err(Error::Forbidden(format!("{wait} is for staff to answer, and not for the user of a chat"))),
            false => Ok(()),
        }
    }
}

impl Pending {
    /// When time alone next gives it an entry: a reminder, or its end.
    pub(super) fn next_due(&self) -> Option<Timestamp> {
        self.reminders.iter().copied().chain(self.deadline).min()
    }

    /// Refuses an answer to the question `name` from a `caller` who is not among its approvers.
    ///
    /// Anybody can claim to answer on behalf of somebody else, so that counts only from an operator, who could make
    /// that person's key anyway.
    pub(super) fn check_approver(&self, name: &str, caller: &Caller, by: Option<&str>) -> Result<()> {
        let is_named = |who: &str| self.approvers.iter().any(|it| it == who);
        let who = caller.answers_as(by);
        if self.approvers.is_empty() || is_named(who) {
            return Ok(());
        }
        let hint =
            if caller.role == Role::Operator { "; an operator may answer on behalf of one, with `by`" } else { "" };
        Err(Error::Forbidden(format!("only {} may answer for {name}, not {who}{hint}", self.approvers.join(" or "))))
    }
}
