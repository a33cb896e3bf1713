//! A run's life: starting it, leasing it, ending a lease, and settling a doubt by hand.
//!
//! Whether a lease is still alive is not in the journal, so callers pass it in as `driven`. Safety does not rest on that
//! answer. Taking a lease appends an entry with a higher epoch, and from then on [`Run::check_lease`] refuses the old
//! holder, dead or not.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CallRecord, Effect, Finding, Phase, Run, Stage, Witness, effect};
use crate::{Draft, Epoch, Error, Event, Outcome, Result, RunId, Seq, Value, Wait, WaitKind};

/// A run's status, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It can go on as soon as somebody runs it.
    Queued,
    /// A live process drives it.
    Running,
    /// It has waits.
    Waiting,
    /// The agent returned.
    Completed,
    /// The agent raised.
    Failed,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for Status {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_lowercase();
        Self::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(&lower))
            .map_err(|_| Error::Invalid(format!("{text:?} is not queued, running, waiting, completed or failed")))
    }
}

/// What a list of runs needs to know about one, without its payloads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// Its status if its lease, should it have one, is alive.
    pub status: Status,
    /// The kinds of its waits if nobody drives it.
    pub waits: Vec<WaitKind>,
}

impl Standing {
    /// The standing once it is known whether a live process drives the run.
    pub fn given(self, driven: bool) -> Self {
        match self.status {
            Status::Running if driven => Self { status: Status::Running, waits: Vec::new() },
            Status::Running => Self::idle(self.waits),
            _ => self,
        }
    }

    fn idle(waits: Vec<WaitKind>) -> Self {
        Self { status: if waits.is_empty() { Status::Queued } else { Status::Waiting }, waits }
    }
}

/// What comes of asking for a run's lease.
#[derive(Clone, Debug, PartialEq)]
pub enum Acquisition {
    /// These entries take it.
    Lease(Vec<Draft>),
    /// A live process has it.
    Busy,
    /// The run is over.
    Ended(Outcome),
}

/// How a holder gives its lease back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The agent returned or raised.
    Finish(Outcome),
    /// The run cannot go on.
    Park {
        /// Its waits, other than doubts.
        waits: Vec<Wait>,
        /// The attempts whose doubt it waits on.
        doubts: Vec<Seq>,
    },
    /// The process is leaving.
    Release,
}

impl Run {
    /// The entry that starts the run, or nothing if this same run has already started.
    pub fn start(&self, id: &RunId, agent: &str, input: &Value) -> Result<Option<Draft>> {
        let differs =
            |what: String| Err(Error::Conflict(format!("run {id} was started with {what}; choose another id")));
        if self.phase == Phase::Absent {
            Ok(Some(Event::RunStarted { agent: agent.to_owned(), input: input.clone() }.into()))
        } else if self.agent != agent {
            differs(format!("the agent {}, not {agent}", self.agent))
        } else if self.input != *input && self.input.digest()? != input.digest()? {
            differs("other arguments".to_owned())
        } else {
            Ok(None)
        }
    }

    /// Decides on a request for the lease. A failed run is taken up again only if `retry` is set.
    pub fn acquire(&self, id: &RunId, driven: bool, retry: bool) -> Result<Acquisition> {
        let retried = match &self.phase {
            Phase::Leased if driven => return Ok(Acquisition::Busy),
            Phase::Ended(Outcome::Error(error)) if retry => self.retry(id, error)?,
            Phase::Ended(outcome) => return Ok(Acquisition::Ended(outcome.clone())),
            _ => None,
        };
        let epoch = Some(Epoch(self.epoch.0 + 1));
        let own = [Event::RunLeased {}].into_iter().chain(retried).map(|event| Draft { epoch, settles: None, event });
        Ok(Acquisition::Lease(own.chain(self.doubt_in_flight(epoch)).collect()))
    }

    /// Refuses a writer whose lease has ended.
    pub fn check_lease(&self, id: &RunId, epoch: Epoch) -> Result<()> {
        if self.phase == Phase::Leased && self.epoch == epoch { Ok(()) } else { Err(Error::LeaseLost(id.clone())) }
    }

    /// The entries that end the lease. There are none if a park has come just after one of its waits ended.
    pub fn end(&self, ending: &Ending) -> Vec<Draft> {
        let in_doubt = |attempt: &Seq| {
            self.unsettled_effects().any(|(_, it)| it.attempt == *attempt && matches!(it.stage, Stage::InDoubt { .. }))
        };
        let event = match ending {
            Ending::Finish(_) if !self.unsettled.is_empty() => Event::RunParked { waits: self.interrupted() },
            Ending::Finish(Outcome::Result(result)) => Event::RunCompleted { result: result.clone() },
            Ending::Finish(Outcome::Error(error)) => Event::RunFailed { error: error.clone() },
            Ending::Park { doubts, .. } if !doubts.iter().all(in_doubt) => return Vec::new(),
            Ending::Park { waits, doubts } if waits.is_empty() && doubts.is_empty() => {
                Event::RunParked { waits: self.interrupted() }
            }
            Ending::Park { waits, .. } => Event::RunParked { waits: waits.clone() },
            Ending::Release => Event::RunReleased {},
        };
        let epoch = Some(self.epoch);
        self.doubt_in_flight(epoch).chain([Draft { epoch, settles: None, event }]).collect()
    }

    /// The entries by which a person settles the doubt `wait`.
    pub fn settle(&self, id: &RunId, wait: &str, finding: &Finding, driven: bool) -> Result<Vec<Draft>> {
        let event = effect::found(finding, Witness::Person)
            .ok_or_else(|| Error::Invalid("a doubt is settled as happened or as not happened".to_owned()))?;
        let named = |(record, effect): &(&CallRecord, &Effect)| {
            effect.doubt(&record.key.site.name, driven).is_some_and(|doubt| doubt.id == wait)
        };
        let Some((record, _)) = self.unsettled_effects().find(named) else {
            return Err(self.no_such_doubt(id, wait, driven));
        };
        let mut drafts = Vec::new();
        if self.phase == Phase::Leased && !driven {
            // The holder may only be frozen. Ending its lease keeps it from contradicting the person when it wakes.
            drafts.extend(self.doubt_in_flight(None).chain([Event::RunReleased {}.into()]));
        }
        drafts.push(Draft { epoch: None, settles: Some(record.seq), event });
        Ok(drafts)
    }

    /// Why the run is not moving, or the part of it that is not.
    pub fn waits(&self, driven: bool) -> Vec<Wait> {
        let doubts =
            self.unsettled_effects().filter_map(|(record, effect)| effect.doubt(&record.key.site.name, driven));
        doubts.chain(self.parked_for().iter().cloned()).collect()
    }

    /// What lists show of the run.
    pub fn standing(&self) -> Standing {
        let mut waits: Vec<_> = self.parked_for().iter().map(|wait| wait.kind).collect();
        if self.unsettled_effects().any(|(_, effect)| !matches!(effect.stage, Stage::Cleared { .. })) {
            waits.push(WaitKind::Doubt);
        }
        waits.sort_unstable();
        waits.dedup();
        match self.phase {
            Phase::Leased => Standing { status: Status::Running, waits },
            Phase::Ended(Outcome::Result(_)) => Standing { status: Status::Completed, waits },
            Phase::Ended(Outcome::Error(_)) => Standing { status: Status::Failed, waits },
            Phase::Absent | Phase::Queued | Phase::Parked(_) => Standing::idle(waits),
        }
    }

    fn parked_for(&self) -> &[Wait] {
        if let Phase::Parked(waits) = &self.phase { waits } else { &[] }
    }

    fn unsettled_effects(&self) -> impl Iterator<Item = (&CallRecord, &Effect)> {
        self.unsettled.iter().filter_map(|seq| self.call(*seq)).filter_map(|record| Some((record, record.effect()?)))
    }

    /// When a lease ends, nobody is left who could report on its attempts.
    fn doubt_in_flight(&self, epoch: Option<Epoch>) -> impl Iterator<Item = Draft> {
        self.unsettled_effects().filter(|(_, effect)| matches!(effect.stage, Stage::InFlight { .. })).map(
            move |(record, _)| Draft {
                epoch,
                settles: Some(record.seq),
                event: effect::doubt(effect::ORPHANED.into()),
            },
        )
    }

    /// Waits for effects that the agent walked away from between two attempts.
    fn interrupted(&self) -> Vec<Wait> {
        let wait = |(record, _): (&CallRecord, _)| {
            let name = &record.key.site.name;
            let reason = format!("{name} has not happened, and was interrupted before its next attempt");
            Wait::new(WaitKind::Held, name, record.seq, json!({"reason": reason}))
        };
        self.unsettled_effects().filter(|(_, effect)| matches!(effect.stage, Stage::Cleared { .. })).map(wait).collect()
    }

    fn no_such_doubt(&self, id: &RunId, wait: &str, driven: bool) -> Error {
        let waits = self.waits(driven);
        let open: Vec<_> = waits.iter().filter(|it| it.kind == WaitKind::Doubt).map(|it| it.id.as_str()).collect();
        let now = match open.is_empty() {
            true => format!("it is {}, with no effect in doubt", self.standing().given(driven).status),
            false => format!("its doubts are {}", open.join(", ")),
        };
        let seq = wait.strip_prefix("doubt-").and_then(|seq| seq.parse().ok()).map(Seq);
        let attempted =
            |record: &CallRecord| record.effect().is_some() && seq.is_some_and(|seq| record.entries.contains(&seq));
        match self.calls().any(attempted) {
            true => Error::Conflict(format!("the attempt behind {wait} of run {id} is not in doubt now; {now}")),
            false => Error::NotFound(format!("run {id} has no doubt {wait:?}; {now}")),
        }
    }
}
