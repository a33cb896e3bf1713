//! Who may do what.
//!
//! A caller is known by name. Its runs and records belong to that name and not to a key, so a key can be replaced.

pub mod token;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The owner of all who open a store directly.
pub(crate) const LOCAL: &str = "local";

/// What a key is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Works on its own runs and records.
    #[default]
    Agent,
    /// An agent that also drives others' runs.
    Worker,
    /// Reads, and answers questions.
    Approver,
    /// Reads.
    Auditor,
    /// Does anything, though it cannot stand in for a party to a record.
    Operator,
}

/// Whoever asks for an operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Caller {
    /// The name of its key, which is the actor of its entries.
    pub name: String,
    /// Who is accountable for it, which is the principal of its entries.
    pub owner: String,
    /// What it may do.
    pub role: Role,
}

/// A group of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Starting and driving runs.
    Drive,
    /// Reading runs.
    ReadRuns,
    /// Signalling and cancelling runs.
    Interrupt,
    /// Answering questions.
    Answer,
    /// Reading records, contracts and the ledger's name.
    ReadRecords,
    /// Being a party to records, and publishing contracts.
    Work,
    /// Sealing, exporting and verifying the ledger, and listing its keys.
    Audit,
    /// Settling, pausing, editing and forking runs, erasing, holding effects, and managing keys.
    Operate,
}

/// How far a right goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// To what is the caller's own.
    Own,
    /// To everything.
    All,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 5] = [Self::Agent, Self::Worker, Self::Approver, Self::Auditor, Self::Operator];

    /// How far the role has `right`, if it has it.
    pub fn reach(self, right: Right) -> Option<Reach> {
        use Right::*;
        match (self, right) {
            (Self::Operator, _)
            | (Self::Worker, Drive | ReadRuns)
            | (Self::Approver, Answer)
            | (Self::Approver | Self::Auditor, ReadRuns | ReadRecords | Audit) => Some(Reach::All),
            (Self::Agent | Self::Worker, Drive | ReadRuns | Interrupt | ReadRecords | Work) => Some(Reach::Own),
            _ => None,
        }
    }
}

impl Caller {
    /// Whoever can open a store and its notary key directly is an operator, and all such are one owner.
    pub fn local(name: &str) -> Self {
        Self { name: name.to_owned(), owner: LOCAL.to_owned(), role: Role::Operator }
    }

    /// Refuses a caller that lacks `right`, which it needs in order to do `what`.
    pub fn check(&self, right: Right, what: &str) -> Result<Reach> {
        self.role.reach(right).ok_or_else(|| {
            let able: Vec<_> = Role::ALL.iter().filter(|it| it.reach(right).is_some()).map(Role::to_string).collect();
            let (name, role, able) = (&self.name, self.role, able.join(" or "));
            Error::Forbidden(format!("the key {name} has the role {role}, and {what} needs the role {able}"))
        })
    }

    /// The name that counts among an approval's approvers when it answers on behalf of `by`.
    ///
    /// Anybody can claim to answer for somebody else, so that counts only from an operator, who could make that
    /// person's key anyway.
    pub fn answers_as<'a>(&'a self, by: Option<&'a str>) -> &'a str {
        by.filter(|_| self.role == Role::Operator).unwrap_or(&self.name)
    }

    /// The only name whose things `right` reaches, unless it reaches everybody's.
    pub fn confined_to(&self, right: Right) -> Option<&str> {
        (self.role.reach(right) != Some(Reach::All)).then_some(&self.name)
    }

    /// Whether `right` reaches a thing that is `whose`.
    pub fn reaches(&self, right: Right, whose: &str) -> bool {
        self.role.reach(right).is_some_and(|reach| reach == Reach::All || self.name == whose)
    }
}

crate::as_word!(Role, to_lowercase);
