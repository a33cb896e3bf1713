//! A run's life: starting it, leasing it, ending a lease, and settling a doubt by hand.
//!
//! Whether a lease is still alive is not in the journal, so callers pass it in as `driven`. Safety does not rest on
//! that answer. Taking a lease appends an entry with a higher epoch, and from then on [`Run::check_lease`] refuses the
//! old holder, dead or not.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::namesakes::is_same_agent;
use super::{CallKind, CallRecord, Effect, Finding, Phase, Run, Stage, Task, Validate, Witness, effect};
use crate::{Agreement, Draft, Epoch, Error, Event, Outcome, Result, RunId, Seq, Timestamp, Wait, WaitKind};

/// The latest format of calls and values, which this release's SDKs read and write.
pub const FORMAT: u32 = 2;

/// A run's status, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    /// A person ended it.
    Cancelled,
}

impl Status {
    /// Every one.
    pub const ALL: [Self; 6] =
        [Self::Queued, Self::Running, Self::Waiting, Self::Completed, Self::Failed, Self::Cancelled];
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
        Self::deserialize(serde::de::value::StrDeserializer::<serde::de::value::Error>::new(&lower)).map_err(|_| {
            Error::Invalid(format!("{text:?} is not queued, running, waiting, completed, failed or cancelled"))
        })
    }
}

/// What a list of runs needs to know about one, without its payloads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
            Status::Running | Status::Cancelled if driven => {
                Self { waits: self.waits.into_iter().filter(|kind| *kind != WaitKind::Doubt).collect(), ..self }
            }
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
    /// The run is paused.
    Paused,
    /// The run waits for nothing but this time.
    Asleep(Timestamp),
}

/// How a holder gives its lease back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The agent returned or raised.
    Finish(Outcome),
    /// The agent passes the run on.
    HandOff(Task),
    /// The run cannot go on.
    Park {
        /// Its waits, other than those that its journal shows.
        waits: Vec<Wait>,
        /// The length of the journal when the holder decided so.
        seen: Seq,
    },
    /// The process is leaving.
    Release,
    /// A worker cannot drive the run, for this reason, and no other should try.
    Hold(String),
}

impl Run {
    /// The entry that starts the run, or nothing if this same run has already started, with whichever queue and budget.
    pub fn start(&self, id: &RunId, task: &Task) -> Result<Option<Draft>> {
        let differs =
            |what: String| Err(Error::Conflict(format!("run {id} was started with {what}; choose another id")));
        let Task { agent, qualified, input, .. } = &self.began;
        if self.phase == Phase::Absent {
            task.started(id, None).map(Some)
        } else if *agent != task.agent {
            differs(format!("the agent {agent}, not {}", task.agent))
        } else if !is_same_agent(qualified.as_deref(), task.qualified.as_deref()) {
            let [recorded, asked] = [qualified, &task.qualified].map(|it| it.as_deref().unwrap_or(agent));
            differs(format!("the agent {recorded}, not {asked} (if that has only moved, give it name={agent:?})"))
        } else if input.compare(&task.input)? == Agreement::Different {
            differs("other arguments".to_owned())
        } else {
            Ok(None)
        }
    }

    /// Decides on a request for the lease. A failed run is taken up again only if `retry` is set.
    pub fn acquire(&self, id: &RunId, driven: bool, retry: bool) -> Result<Acquisition> {
        self.cancellation(id).map_or(Ok(()), Err)?;
        let as_parked = matches!(self.phase, Phase::Parked(_)) && !self.has_news();
        if let Some(due) = self.asleep_until().filter(|_| as_parked) {
            return Ok(Acquisition::Asleep(due));
        }
        let retried = match &self.phase {
            Phase::Leased if driven => return Ok(Acquisition::Busy),
            Phase::Leased | Phase::Queued | Phase::Parked(_) if self.paused.is_some() => {
                return Ok(Acquisition::Paused);
            }
            Phase::Ended(Outcome::Error(error)) if retry => self.retry(id, error)?,
            Phase::Ended(outcome) => return Ok(Acquisition::Ended(outcome.clone())),
            _ => None,
        };
        let epoch = Some(Epoch(self.epoch.0 + 1));
        let leased = Event::RunLeased { lapses: self.lapses_by_now(), recovers: self.phase == Phase::Leased };
        let own = [leased].into_iter().chain(retried).map(|event| Draft { epoch, settles: None, event });
        Ok(Acquisition::Lease(own.chain(self.doubt_in_flight(epoch)).collect()))
    }

    /// Refuses an SDK of an older `format` than the run needs. It would not find the run's calls, and would repeat them.
    pub fn check_format(&self, id: &RunId, format: Option<u32>) -> Result<()> {
        let has_new_tag = |tag| self.input.text().contains(&format!(r#"{{"$":"{tag}""#));
        let is_newer = || {
            self.qualified.is_some()
                || ["default", "secret", "history"].into_iter().any(has_new_tag)
                || self.calls().flat_map(CallRecord::keys).any(super::CallKey::is_refined)
                || self.calls().any(|record| record.key.site.name == super::Replay::PLAIN_TIMER)
        };
        match format < Some(FORMAT) && is_newer() {
            true => Err(Error::newer_format(format_args!("run {id} was written by a newer SDK"))),
            false => Ok(()),
        }
    }

    /// Refuses a writer whose lease has ended.
    pub fn check_lease(&self, id: &RunId, epoch: Epoch) -> Result<()> {
        if self.phase == Phase::Leased && self.epoch == epoch { Ok(()) } else { Err(Error::LeaseLost(id.clone())) }
    }

    /// The entries that end the lease, when the journal has `len` entries. There are none if a park was decided on
    /// before the last of those, which may have ended one of its waits.
    pub fn end(&self, ending: &Ending, len: Seq) -> Result<Vec<Draft>> {
        let event = match ending {
            _ if self.cancelled.is_some() => Event::RunReleased {},
            Ending::Finish(_) | Ending::HandOff(_) if self.unsettled_effects().any(|(_, it)| !it.is_cleared()) => {
                Event::RunParked { waits: Vec::new() }
            }
            Ending::Finish(Outcome::Result(result)) => Event::RunCompleted { result: result.clone() },
            Ending::Finish(Outcome::Error(error)) => Event::RunFailed { error: error.clone() },
            Ending::Park { seen, .. } if *seen != len => return Ok(Vec::new()),
            Ending::HandOff(task) => Self::hand_off(task)?,
            // Not a park, which would say that the run has nothing to do once the pause is over.
            Ending::Park { waits, .. } if waits.is_empty() && self.paused.is_some() => Event::RunReleased {},
            Ending::Park { waits, .. } => Event::RunParked { waits: waits.clone() },
            Ending::Release => Event::RunReleased {},
            Ending::Hold(why) => self.hold(why),
        };
        let epoch = Some(self.epoch);
        let mut drafts: Vec<_> = self.doubt_in_flight(epoch).collect();
        match &event {
            Event::RunCompleted { .. } => drafts.extend(self.abandon_cleared("its run completed without it", |_| true)),
            Event::RunHandedOff { .. } => drafts.extend(self.abandon_cleared("its run was handed off", |_| true)),
            // Code that diverges may be rolled back, and what it added must not then stand in the old code's way.
            Event::RunParked { waits } if waits.iter().any(|wait| wait.kind == WaitKind::Diverged) => {
                let added = self
                    .calls()
                    .filter(|it| it.reclaimed.unwrap_or(it.seq) > self.leased_at && it.key.kind != CallKind::Effect);
                let calls: Vec<_> = added.map(|record| record.seq).collect();
                drafts.extend((!calls.is_empty()).then_some(Draft {
                    epoch,
                    settles: None,
                    event: Event::CallsExcused { calls },
                }));
            }
            _ => {}
        }
        drafts.push(Draft { epoch, settles: None, event });
        Ok(drafts)
    }

    /// The entries by which a person settles the doubt `wait`.
    pub fn settle(
        &self,
        id: &RunId,
        wait: &str,
        finding: &Finding,
        driven: bool,
        validate: Validate,
    ) -> Result<Vec<Draft>> {
        let event = effect::found(finding, Witness::Person)
            .ok_or_else(|| Error::Invalid("a doubt is settled as happened or as not happened".to_owned()))?;
        let named = |(record, effect): &(&CallRecord, &Effect)| {
            effect.doubt(&record.key.site.name, driven).is_some_and(|doubt| doubt.id == wait)
        };
        let Some((record, effect)) = self.unsettled_effects().find(named) else {
            let corrected = if let Finding::Happened(it) = finding { self.correct(wait, it, validate)? } else { None };
            return corrected.ok_or_else(|| self.no_such_doubt(id, wait, driven));
        };
        if effect.terms.is_keyed_for_ever() && self.cancelled.is_none() && !effect.has_happened() {
            return Err(Error::Conflict(format!(
                "the target of {} can always be asked again, so resume run {id}; or cancel it, and then settle this",
                record.key.site.name
            )));
        }
        effect.check_finding(&record.key.site.name, finding, validate)?;
        Ok(self.fence(driven).chain([Draft { epoch: None, settles: Some(record.seq), event }]).collect())
    }

    /// Ends a lease whose holder seems dead. It may only be frozen, and must not contradict a person when it wakes.
    pub(super) fn fence(&self, driven: bool) -> impl Iterator<Item = Draft> {
        let lapsed = self.phase == Phase::Leased && !driven;
        self.doubt_in_flight(None).chain([Event::RunReleased {}.into()]).filter(move |_| lapsed)
    }

    /// Why the run is not moving, or the part of it that is not.
    pub fn waits(&self, driven: bool) -> Vec<Wait> {
        let doubts =
            self.unsettled_effects().filter_map(|(record, effect)| effect.doubt(&record.key.site.name, driven));
        let paused = self.paused.as_ref().map(|order| {
            Wait::new(
                WaitKind::Paused,
                &self.agent,
                order.seq,
                json!({"reason": format!("it was paused {}", order.words)}),
            )
        });
        let others = paused.into_iter().chain(self.describe_waits()).chain(self.parked_for().cloned());
        let mut waits: Vec<_> = doubts.chain(others.filter(|_| !self.is_over())).collect();
        // A timeout comes after what it is the timeout of.
        waits.sort_by_key(|wait| wait.kind == WaitKind::Timer && wait.name == super::Replay::PLAIN_TIMER);
        waits
    }

    /// The waits that it has parked for, other than those of its open calls.
    pub(crate) fn stuck_on(&self) -> impl Iterator<Item = Wait> {
        let doubts = self.unsettled_effects().filter_map(|(record, effect)| effect.doubt(&record.key.site.name, false));
        doubts.chain(self.parked_for().cloned())
    }

    /// What lists show of the run.
    pub fn standing(&self) -> Standing {
        let paused = self.paused.as_ref().map(|_| WaitKind::Paused);
        let kinds = self.parked_for().map(|wait| wait.kind).chain(paused).chain(self.open_waits.kinds());
        let mut waits: Vec<_> = kinds.filter(|_| !self.is_over()).collect();
        if self.unsettled_effects().any(|(_, effect)| !effect.is_cleared()) {
            waits.push(WaitKind::Doubt);
        }
        waits.sort_unstable();
        waits.dedup();
        match self.phase {
            _ if self.cancelled.is_some() => Standing { status: Status::Cancelled, waits },
            Phase::Leased => Standing { status: Status::Running, waits },
            Phase::Ended(Outcome::Result(_)) => Standing { status: Status::Completed, waits },
            Phase::Ended(Outcome::Error(_)) => Standing { status: Status::Failed, waits },
            Phase::Absent | Phase::Queued | Phase::Parked(_) => Standing::idle(waits),
        }
    }

    /// Whether it has ended, and it is known what came of each of its effects.
    pub fn is_at_rest(&self) -> bool {
        self.is_over() && self.unsettled_effects().all(|(_, effect)| effect.is_cleared())
    }

    /// Whether it has completed, failed or been cancelled.
    pub fn is_over(&self) -> bool {
        self.cancelled.is_some() || matches!(self.phase, Phase::Ended(_))
    }

    /// The waits that the holder gave when it parked, less a divergence that a person has since answered.
    pub(super) fn parked_for(&self) -> impl Iterator<Item = &Wait> {
        let waits = if let Phase::Parked(waits) = &self.phase { waits.as_slice() } else { &[] };
        waits
            .iter()
            .filter(|wait| wait.kind != WaitKind::Diverged || self.keep_before.is_none_or(|at| at < self.phase_at))
    }

    pub(super) fn unsettled_effects(&self) -> impl Iterator<Item = (&CallRecord, &Effect)> {
        self.unsettled.iter().filter_map(|seq| self.call(*seq)).filter_map(|record| Some((record, record.effect()?)))
    }

    /// The entry that opened the effect with this key, if that has no outcome.
    pub fn unsettled_with(&self, key: &str) -> Option<Seq> {
        self.unsettled_effects().find(|(_, effect)| effect.key == key).map(|(record, _)| record.seq)
    }

    /// When a lease ends, nobody is left who could report on its attempts.
    pub(super) fn doubt_in_flight(&self, epoch: Option<Epoch>) -> impl Iterator<Item = Draft> {
        self.unsettled_effects().filter(|(_, effect)| matches!(effect.stage, Stage::InFlight { .. })).map(
            move |(record, _)| Draft {
                epoch,
                settles: Some(record.seq),
                event: effect::doubt(effect::ORPHANED.into()),
            },
        )
    }

    fn no_such_doubt(&self, id: &RunId, wait: &str, driven: bool) -> Error {
        let waits = self.waits(driven);
        let open: Vec<_> = waits.iter().filter(|it| it.kind == WaitKind::Doubt).map(|it| it.id.as_str()).collect();
        let now = match open.is_empty() {
            true => format!("it is {}, with no effect in doubt", self.standing().given(driven).status),
            false => format!("its doubts are {}", open.join(", ")),
        };
        let seq = Wait::seq_in(wait, WaitKind::Doubt);
        let attempted =
            |record: &CallRecord| record.effect().is_some() && seq.is_some_and(|seq| record.entries.contains(&seq));
        match self.calls().any(attempted) {
            true => Error::Conflict(format!("the attempt behind {wait} of run {id} is not in doubt now; {now}")),
            false => Error::NotFound(format!("run {id} has no doubt {wait:?}; {now}")),
        }
    }
}
