//! Whose turn it is, and who may do what.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Record, Verb};
use crate::access::{Caller, Right};
use crate::{Error, Millis, RecordId, Result, Timestamp};

const STALL_AFTER_SECONDS: u32 = 3_600;

/// Where a record is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the module's diagram shows them")]
pub enum RecordStatus {
    #[default]
    Proposed,
    Accepted,
    Active,
    Submitted,
    Fulfilled,
    Rejected,
    Declined,
    Cancelled,
    Expired,
}

impl RecordStatus {
    /// Whether anything can still happen to the record.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Proposed | Self::Accepted | Self::Active | Self::Submitted)
    }
}

crate::as_word!(RecordStatus, to_uppercase);

/// What lists need to know of a record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the others are the record's own")]
pub struct Standing {
    pub status: RecordStatus,
    pub principal: String,
    pub performer: String,
    pub parent: Option<RecordId>,
    /// Whether it is the principal's turn, and whether it is the performer's.
    pub turns: (bool, bool),
    /// When it expires, if its deadline is running.
    pub expires: Option<Timestamp>,
    /// When it counts as stalled, if it is active.
    pub stalls: Option<Timestamp>,
    /// When time alone next gives it an entry: its expiry, or a stall that has not been noted.
    pub due: Option<Timestamp>,
}

impl Record {
    /// What lists need to know of it.
    pub fn standing(&self) -> Standing {
        use RecordStatus::*;
        let patience = Millis(u64::from(self.declaration.stall_after_seconds.unwrap_or(STALL_AFTER_SECONDS)) * 1_000);
        let principals = matches!(self.status, Accepted | Submitted) || self.cancel_request.is_some();
        let expires = self.deadline.filter(|_| matches!(self.status, Proposed | Accepted | Active));
        let stalls = (self.status == Active).then(|| self.stirred + patience);
        let unflagged = stalls.filter(|stalls| self.flagged.is_none_or(|(_, time)| time < *stalls));
        Standing {
            status: self.status,
            principal: self.principal.clone(),
            performer: self.performer.clone(),
            parent: self.declaration.parent.clone(),
            turns: (principals, matches!(self.status, Proposed | Active)),
            expires,
            stalls,
            due: expires.into_iter().chain(unflagged).min(),
        }
    }

    /// Those whose turn it is.
    pub fn waiting_on(&self) -> Vec<&str> {
        let (principals, performers) = self.standing().turns;
        let parties = [(performers, &self.performer), (principals, &self.principal)];
        parties.into_iter().filter(|(is_due, _)| *is_due).map(|(_, name)| name.as_str()).collect()
    }

    /// Whether `caller` may know that it exists.
    pub fn is_visible_to(&self, caller: &Caller) -> bool {
        self.exists() && [&self.principal, &self.performer].iter().any(|it| caller.reaches(Right::ReadRecords, it))
    }

    /// Whether `caller` has the principal's power to take the work away.
    pub(super) fn is_overseen_by(&self, caller: &Caller) -> bool {
        caller.reaches(Right::Work, &self.principal)
    }

    /// Refuses `verb` unless `caller` may do it now. The refusal says whose turn it is.
    pub fn may(&self, id: &RecordId, caller: &Caller, verb: Verb) -> Result<()> {
        use RecordStatus::*;
        caller.check(Right::Work, verb.word())?;
        let (status, overseer) = (self.status, self.is_overseen_by(caller));
        let principal = (caller.name == self.principal, format!("its principal, {}", self.principal));
        let performer = (caller.name == self.performer, format!("its performer, {}", self.performer));
        let ((is_theirs, whose), is_timely) = match verb {
            Verb::Accept | Verb::Decline => (performer, status == Proposed),
            Verb::Completion | Verb::Progress | Verb::Tie => (performer, status == Active),
            Verb::Activate => (principal, status == Accepted),
            Verb::Verdict => (principal, status == Submitted),
            Verb::Keep => (principal, self.cancel_request.is_some()),
            Verb::Amend => (principal, !self.frozen),
            Verb::Reassign => ((overseer, principal.1), matches!(status, Proposed | Accepted | Active)),
            Verb::Cancel if overseer => ((true, principal.1), status.is_open()),
            Verb::Cancel => (performer, matches!(status, Accepted | Active) && self.cancel_request.is_none()),
        };
        match (is_theirs, is_timely) {
            (true, true) => Ok(()),
            (false, _) => Err(Error::Forbidden(format!("{verb} is for {whose}. {}", self.whose_turn(id)))),
            (true, false) if verb == Verb::Amend => {
                Err(Error::Conflict(format!("criteria cannot change once work is accepted. {}", self.whose_turn(id))))
            }
            (true, false) => Err(Error::Conflict(format!("{verb} is not possible now. {}", self.whose_turn(id)))),
        }
    }

    /// The record's status and whose move it is, in a sentence or two.
    pub fn whose_turn(&self, id: &RecordId) -> String {
        let (status, principal, performer) = (self.status, &self.principal, &self.performer);
        let turn = match status {
            RecordStatus::Proposed => format!("its performer, {performer}, to accept or decline it"),
            RecordStatus::Accepted => format!("its principal, {principal}, to activate it"),
            RecordStatus::Active => format!("its performer, {performer}, to complete it"),
            RecordStatus::Submitted => format!("its principal, {principal}, to give a verdict"),
            RecordStatus::Fulfilled => return format!("Record {id} is {status}: the work is complete."),
            _ => return format!("Record {id} is {status}: it has ended, and the work was NOT completed."),
        };
        let request = self.cancel_request.as_ref().map(|request| {
            format!(
                " {} has asked to cancel it, but it is NOT cancelled or completed until {principal} decides.",
                request.by
            )
        });
        format!("Record {id} is {status}: it is the turn of {turn}.{}", request.unwrap_or_default())
    }
}
