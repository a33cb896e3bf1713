//! Records: signed statements of what somebody will do, on whose authority, and how far it has come.
//!
//! ```text
//!  PROPOSED ── accept ──▶ ACCEPTED ── activate ──▶ ACTIVE ── completion ──▶ SUBMITTED ── accept ──▶ FULFILLED
//!     │                                              ▲                       │     └──── reject ──▶ REJECTED
//!     └── decline ──▶ DECLINED                       └─────── revise ────────┘
//! ```
//!
//! One's own record begins `ACTIVE`. Behind an `auto` gate (`contract`, `gate`), `ACCEPTED` and `SUBMITTED` are passed
//! at once. Any open record can be `CANCELLED`, or become `EXPIRED`.
//!
//! [`Record`] is the fold. `turn` says who may do what, and `decide` what entries that makes. What a caller is offered
//! comes from the same function as what it is allowed, so the two cannot disagree.

mod action;
mod contract;
mod data;
mod decide;
mod gate;
mod revision;
mod turn;

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use action::{Action, Decision, Declaration, Verb};
pub use contract::{Contract, Gate, Terms, Versions};
pub use data::{Data, MAX_BYTES, MAX_DEPTH};
pub use gate::{Check, Op, Results, Rule};
pub use turn::{RecordStatus, Standing};

use crate::entry::Erasure;
use crate::{Entry, Error, Event, Fold, RecordId, Result, RunId, Seq, Time, Timestamp};

/// How many notes of progress a record shows. Its entries have them all.
const RECENT_PROGRESS: usize = 50;

/// What a record's journal adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// What was declared.
    pub declaration: Declaration,
    /// The contract that it was declared under.
    pub terms: Option<Terms>,
    /// Its status, going by its journal.
    pub status: RecordStatus,
    /// Who declared it. Empty until somebody has.
    pub principal: String,
    /// Who is accountable for the principal.
    pub owner: String,
    /// Who is to do it now.
    pub performer: String,
    /// What must be met.
    pub criteria: Data,
    /// When it expires. The time that it has spent waiting for verdicts is added.
    pub deadline: Option<Timestamp>,
    /// The latest notes, oldest first.
    pub progress: VecDeque<Progress>,
    /// The runs tied to it.
    pub runs: Vec<RunId>,
    /// The records to which parts of it were delegated.
    pub children: Vec<RecordId>,
    /// The latest completion.
    pub completion: Option<Completion>,
    /// The verdict on that.
    pub verdict: Option<Verdict>,
    /// The performer's request to cancel, until the principal has decided on it.
    pub cancel_request: Option<Statement>,
    /// Who cancelled or declined it.
    pub given_up: Option<Statement>,
    /// Its erasure, after which nothing is known of it but its parties.
    pub erased: Option<Erasure>,
    /// Whether it has ever been accepted, after which its criteria cannot change.
    frozen: bool,
    /// Who last amended it.
    amended_by: Option<String>,
    /// Who last reassigned it.
    reassigned_by: Option<String>,
    /// When it last showed progress, or became active.
    stirred: Timestamp,
    /// The entry that last noted a stall, and its time.
    flagged: Option<(Seq, Timestamp)>,
    /// Its entries, apart from notes of progress.
    entries: Vec<Seq>,
}

/// A note of how far the work has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ProgressNote")]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of the action, with who did it and where that is recorded")]
pub struct Progress {
    /// Its place among the record's notes, from 1.
    pub number: u64,
    pub note: String,
    pub data: Option<Data>,
    pub by: String,
    pub at: Time,
    pub seq: Seq,
}

/// A performer's report that the work is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as above")]
pub struct Completion {
    pub evidence: Option<Data>,
    pub by: String,
    pub at: Time,
    pub seq: Seq,
}

/// What was made of a completion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as above")]
pub struct Verdict {
    pub decision: Decision,
    pub reason: Option<String>,
    /// Each rule of an `auto` gate.
    pub checks: Vec<Check>,
    /// Nobody, if it was automatic.
    pub by: Option<String>,
    pub at: Time,
    pub seq: Seq,
}

/// Somebody's reason for giving work up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as above")]
pub struct Statement {
    pub reason: Option<String>,
    pub by: String,
    pub at: Time,
}

/// Refuses a request that is over the limit, wherever it came from.
fn check_size(request: &impl Serialize) -> Result<()> {
    match serde_json::to_string(request).map_or(0, |text| text.len()) {
        bytes if bytes <= MAX_BYTES => Ok(()),
        bytes => Err(Error::Invalid(format!(
            "the request has {bytes} bytes, over the limit of {MAX_BYTES}; keep large data elsewhere, and refer to it"
        ))),
    }
}

impl Record {
    /// Whether it has been declared.
    pub fn exists(&self) -> bool {
        !self.principal.is_empty()
    }

    /// Who or what judges it. With no contract, one's own record has no rules to pass.
    pub fn gate(&self) -> Gate {
        match &self.terms {
            Some(terms) => terms.contract.gate,
            None if self.performer == self.principal => Gate::Auto,
            None => Gate::Principal,
        }
    }

    /// The rules of its gate.
    pub fn rules(&self) -> &[Rule] {
        self.terms.as_ref().map_or(&[], |terms| &terms.contract.rules)
    }

    /// Puts the record before a performer, who need not agree to it if it is their own.
    fn assign(&mut self, performer: &str) -> RecordStatus {
        (self.performer, self.cancel_request) = (performer.to_owned(), None);
        if self.performer == self.principal { RecordStatus::Active } else { RecordStatus::Proposed }
    }

    /// Folds in an entry that changes the status, and returns the new one.
    fn advance(&mut self, entry: &Entry) -> Result<RecordStatus, &'static str> {
        use RecordStatus::*;
        let (by, at, seq) = (entry.actor.clone(), Time(entry.time), entry.seq);
        Ok(match (&entry.event, self.status) {
            (Event::RecordAccepted {}, Proposed) if self.gate() == Gate::Auto => Active,
            (Event::RecordAccepted {}, Proposed) => Accepted,
            (Event::RecordActivated {}, Accepted) => Active,
            (Event::RecordDeclined { reason }, Proposed) => {
                self.given_up = Some(Statement { reason: reason.clone(), by, at });
                Declined
            }
            (Event::RecordSubmitted { evidence }, Active) => {
                (self.completion, self.verdict) = (Some(Completion { evidence: evidence.clone(), by, at, seq }), None);
                self.cancel_request = None;
                Submitted
            }
            (Event::RecordJudged { decision, reason, checks, automatic }, Submitted) => {
                let submitted = self.completion.as_ref().filter(|it| Some(it.seq) == entry.settles);
                let waited = submitted.ok_or("it judges another completion")?.at.0.until(entry.time);
                self.deadline = self.deadline.map(|deadline| deadline + waited);
                let (reason, checks, by) = (reason.clone(), checks.clone(), (!automatic).then_some(by));
                self.verdict = Some(Verdict { decision: *decision, reason, checks, by, at, seq });
                match decision {
                    Decision::Accept => Fulfilled,
                    Decision::Revise => Active,
                    Decision::Reject => Rejected,
                }
            }
            (Event::RecordReassigned { performer, .. }, Proposed | Accepted | Active) => {
                self.reassigned_by = Some(by);
                self.assign(performer)
            }
            (Event::RecordCancelled { reason }, _) => {
                self.given_up = Some(Statement { reason: Some(reason.clone()), by, at });
                Cancelled
            }
            (Event::RecordExpired {}, Proposed | Accepted | Active) => Expired,
            _ => return Err("it cannot happen to the record as it stands"),
        })
    }
}

impl Fold for Record {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let (by, at, seq, before) = (entry.actor.clone(), Time(entry.time), entry.seq, self.status);
        match &entry.event {
            Event::Bookmarked { .. } => return Ok(()),
            Event::Erased { parties, .. } => {
                let [principal, performer] = [0, 1].map(|at| parties.get(at).cloned().unwrap_or_default());
                let (status, erased) = (RecordStatus::Cancelled, Erasure::of(entry));
                *self = Self { principal, performer, status, erased, ..Self::default() };
                return Ok(());
            }
            Event::RecordCreated { declaration, terms } if !self.exists() => {
                (self.declaration, self.terms) = (declaration.clone(), terms.clone());
                (self.principal, self.owner) = (by, entry.principal.clone());
                self.criteria = declaration.criteria.clone().unwrap_or_default();
                self.deadline = declaration.deadline.map(|deadline| deadline.0);
                self.status = self.assign(declaration.performer.as_ref().unwrap_or(&entry.actor));
            }
            _ if !self.exists() || !self.status.is_open() => return Err("its record is not open"),
            Event::RecordProgressed { number, note, data } => {
                self.progress.push_back(Progress {
                    number: *number,
                    note: note.clone(),
                    data: data.clone(),
                    by,
                    at,
                    seq,
                });
                self.progress.drain(..self.progress.len().saturating_sub(RECENT_PROGRESS));
                self.stirred = entry.time;
                return Ok(());
            }
            Event::RecordStalled {} => {
                self.flagged = Some((seq, entry.time));
                return Ok(());
            }
            Event::RecordAmended { criteria } if !self.frozen => {
                (self.criteria, self.amended_by) = (criteria.clone(), Some(by))
            }
            Event::RecordTied { run } => self.runs.push(run.clone()),
            Event::RecordDelegated { child } => self.children.push(child.clone()),
            Event::RecordCancelRequested { reason } => {
                self.cancel_request = Some(Statement { reason: Some(reason.clone()), by, at });
            }
            Event::RecordKept { .. } => self.cancel_request = None,
            _ => self.status = self.advance(entry)?,
        }
        let is_work = matches!(entry.event, Event::RecordTied { .. } | Event::RecordDelegated { .. });
        if is_work || self.status != before || matches!(entry.event, Event::RecordReassigned { .. }) {
            self.stirred = entry.time;
        }
        self.frozen |= self.status != RecordStatus::Proposed;
        self.cancel_request.take_if(|_| !self.status.is_open());
        self.entries.push(seq);
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed: Vec<_> = self.entries.iter().copied().chain(self.progress.iter().map(|it| it.seq)).collect();
        needed.extend(self.flagged.map(|(seq, _)| seq));
        needed.sort_unstable();
        Some(needed)
    }
}
