//! Runs that start, await, signal and hand over to other runs.
//!
//! Starting a child and sending a signal are effects, whose target is the ledger itself. Their intent, what they do and
//! their outcome are one append, so they are never in doubt, and all that holds for effects holds for them.
//!
//! A child's end is always written to its parent's journal too, awaited or not. A parent that is just then beginning to
//! wait finds that its journal has grown, and looks again, so no ending is missed. Any other run that awaits it, such
//! as a fork of its parent, gets the same effect by first writing to the child's journal.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallKind, Gate, Origin, Phase, Progress, Run, Witness};
use crate::memory::MemoryWrite;
use crate::{
    Budget, Draft, Error, Event, Failure, Outcome, Result, RunId, Seq, Value, WaitKind, check_slug, is_default,
};

/// What a run is asked for with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Task {
    /// The name of its agent.
    pub agent: String,
    /// Its qualified name, which tells it from other agents of that name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub qualified: Option<String>,
    /// The agent's arguments.
    pub input: Value,
    /// Its queue, unless that is the default one.
    pub queue: Option<String>,
    /// What it and its descendants may spend.
    pub budget: Option<Budget>,
}

/// Something that an effect does inside the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the fields are those of the events that they become")]
#[schemars(rename = "Deed")]
pub enum LedgerEffect {
    /// It starts a child, and returns its id.
    Spawn(Task),
    /// It sends a signal.
    Signal { run: RunId, name: String, value: Value },
    /// It writes to memory.
    Remember(MemoryWrite),
}

/// What a child has from its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Descent {
    /// The runs above it, from the root down to its parent.
    pub ancestors: Vec<RunId>,
    /// Whose run it is, whoever drove its parent.
    pub starter: String,
    /// Who is accountable for them.
    pub owner: String,
    /// The runs whose budgets it shares, outermost first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budgets: Vec<RunId>,
    /// Whether its effects need approval, as those of a fork do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gated: bool,
}

impl Task {
    /// The queue as it is recorded.
    pub(super) fn recorded_queue(&self) -> Result<Option<String>> {
        self.queue.as_deref().map(|queue| check_slug("/queue", queue)).transpose()?;
        Ok(self.queue.clone().filter(|queue| queue != super::DEFAULT_QUEUE))
    }

    /// The first entry of the run `id`.
    pub(super) fn started(&self, id: &RunId, descent: Option<Descent>) -> Result<Draft> {
        let (agent, input, budget) = (self.agent.clone(), self.input.clone(), self.budget.map(|_| id.clone()));
        let (queue, qualified) = (self.recorded_queue()?, self.qualified.clone());
        Ok(Event::RunStarted { agent, input, queue, budget, descent, qualified }.into())
    }
}

impl Run {
    /// The entry that makes the run `child`, and the one that notes it here.
    pub fn spawn(&self, id: &RunId, child: &RunId, task: &Task) -> Result<(Draft, Draft)> {
        let descent = Descent {
            ancestors: self.ancestors.iter().chain([id]).cloned().collect(),
            starter: self.starter.clone(),
            owner: self.owner.clone(),
            budgets: self.budgets.clone(),
            gated: self.is_gated(),
        };
        let noted = Draft { epoch: Some(self.epoch), settles: None, event: Event::ChildStarted { run: child.clone() } };
        Ok((task.started(child, Some(descent))?, noted))
    }

    pub(super) fn inherit(&mut self, Descent { ancestors, starter, owner, budgets, gated }: Descent) {
        (self.ancestors, self.starter, self.owner, self.budgets) = (ancestors, starter, owner, budgets);
        self.gate = if gated { Gate::Always } else { Gate::Open };
    }

    /// The entry that ends the effect which `call` opened, with what came of it.
    pub fn done(&self, call: Seq, outcome: Outcome) -> Draft {
        let event = match outcome {
            Outcome::Error(error) => Event::EffectFailed { error },
            outcome => Event::EffectCompleted { witness: Witness::Function, outcome },
        };
        Draft { epoch: Some(self.epoch), settles: Some(call), event }
    }

    /// Refuses a run that this one may not signal or await. That depends on whose they are, and not on who drives them.
    pub fn check_related(&self, id: &RunId, other: &Run) -> Result<()> {
        let is_local = |run: &Run| run.owner == crate::access::LOCAL;
        match other.phase != Phase::Absent && (other.starter == self.starter || is_local(self) && is_local(other)) {
            true => Ok(()),
            false => Err(Error::NotFound(format!("there is no run {id} that {} has started", self.starter))),
        }
    }

    /// What those who await this run get, once it is over.
    pub fn ending(&self, id: &RunId) -> Option<Outcome> {
        match (self.cancellation(id), &self.phase) {
            (Some(cancelled), _) => Some(Outcome::Error(Failure::new(Failure::CANCELLED, cancelled.to_string()))),
            (_, Phase::Ended(Outcome::Error(error))) => {
                Some(Outcome::Error(Failure { steps: Vec::new(), ..error.clone() }))
            }
            (_, Phase::Ended(result)) => Some(result.clone()),
            _ => None,
        }
    }

    /// The runs that are to hear of its end: its parent, and then any others that have awaited it.
    pub fn audience(&self) -> impl Iterator<Item = &RunId> {
        self.ancestors.last().into_iter().chain(self.watchers.keys())
    }

    /// The runs that it waits for, each with the entry that opened the wait.
    pub fn awaited(&self) -> impl Iterator<Item = Origin> {
        let waits = self.waiting_for(WaitKind::Child);
        waits.filter_map(|(record, pending)| Some(Origin { run: pending.child.clone()?, seq: record.seq }))
    }

    /// The entries by which it learns that `child` has ended so. Its `own` child's end is noted even if it does not
    /// wait.
    pub fn hear(&self, child: &RunId, outcome: &Outcome, own: bool) -> Vec<Draft> {
        if self.cancelled.is_some() || matches!(self.phase, Phase::Ended(Outcome::Result(_))) {
            return Vec::new();
        }
        let ended = |settles: Option<Seq>| {
            let outcome = settles.map(|_| outcome.clone());
            Draft { epoch: None, settles, event: Event::ChildEnded { run: child.clone(), outcome } }
        };
        let drafts: Vec<_> = self.open_waits.for_child(child).map(|wait| ended(Some(wait))).collect();
        if drafts.is_empty() && own { vec![ended(None)] } else { drafts }
    }

    /// Whether this wait for a child has had a failure taken back by a retry, so that the child is to be retried too.
    pub fn is_awaiting_again(&self, key: &super::CallKey) -> bool {
        let is_retried = |record: &super::CallRecord| record.progress == Progress::None && record.cancelled.is_none();
        key.kind == CallKind::Child && self.find(key).is_some_and(is_retried)
    }

    /// The event by which the run passes to another agent. Its calls so far are never replayed again.
    pub fn hand_off(task: &Task) -> Result<Event> {
        if task.budget.is_some() {
            return Err(Error::Invalid("a run keeps its budget when it is handed off, and takes no other".to_owned()));
        }
        let Task { agent, qualified, input, .. } = task.clone();
        Ok(Event::RunHandedOff { agent, input, queue: task.recorded_queue()?, qualified })
    }
}
