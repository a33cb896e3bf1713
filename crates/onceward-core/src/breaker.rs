//! Circuit breakers: a journal for each dependency that has failed, shared by all the runs of one owner.
//!
//! Enough failures in a row open it, and its callers wait. When the cooldown is over one of them is let through as a
//! probe, which closes it or opens it again. A dependency that never fails has no journal.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Entry, Event, Fold, Millis, Seq, Timestamp, Wait, WaitKind};

/// What a call declares about the dependency that it uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Breaker {
    /// The dependency's name.
    pub name: String,
    /// How many attempts in a row must fail for it to open.
    pub failures: u32,
    /// How long it then stays open.
    pub cooldown: Millis,
}

impl Breaker {
    /// One that opens after five failures, for thirty seconds.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), failures: 5, cooldown: Millis(30_000) }
    }

    /// Has it open after so many `failures`, for `cooldown`.
    pub fn opening(self, failures: u32, cooldown: std::time::Duration) -> Self {
        Self { failures, cooldown: cooldown.into(), ..self }
    }
}

/// The state of one dependency.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Circuit {
    failures: u32,
    until: Option<Timestamp>,
    is_probed: bool,
    at: Seq,
}

/// Whether an attempt may begin.
#[derive(Clone, Debug, PartialEq)]
pub enum Passage {
    /// It may.
    Closed,
    /// It may, as the probe, and this entry keeps the others back.
    Probe(Box<Event>),
    /// It must wait.
    Open(Wait),
}

impl Circuit {
    /// Whether callers are being kept back.
    fn is_open(&self) -> bool {
        self.until.is_some()
    }

    /// Decides on an attempt. A probe that never reports is replaced after another cooldown.
    pub fn admit(&self, Breaker { name, cooldown, .. }: &Breaker, now: Timestamp) -> Passage {
        let Some(until) = self.until else { return Passage::Closed };
        if until <= now {
            return Passage::Probe(Box::new(Event::BreakerProbed {
                name: name.clone(),
                failures: self.failures,
                until: now + *cooldown,
            }));
        }
        // A probe may succeed at any moment, so those behind it look again a few times.
        let glance = (cooldown.0 / 8).max(1);
        let deadline =
            if self.is_probed { Timestamp(until.0 - (until.0 - now.0 - 1) / glance * glance) } else { until };
        let reason = format!("{name} has failed {} times in a row, and its breaker is open", self.failures);
        Passage::Open(Wait::new(WaitKind::Breaker, name, self.at, json!({"reason": reason, "deadline": deadline})))
    }

    /// The entry for an attempt that has ended, and may have found the dependency down.
    pub fn attempted(&self, breaker: &Breaker, is_down: bool, now: Timestamp) -> Option<Event> {
        let (name, failures) = (breaker.name.clone(), self.failures.saturating_add(1));
        match is_down {
            true => {
                let until = (self.is_open() || failures >= breaker.failures).then(|| now + breaker.cooldown);
                Some(Event::BreakerFailed { name, failures, until })
            }
            false => (self.failures > 0).then_some(Event::BreakerClosed { name }),
        }
    }
}

impl Fold for Circuit {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let (failures, until, is_probed) = match entry.event {
            Event::BreakerFailed { failures, until, .. } => (failures, until, false),
            Event::BreakerProbed { failures, until, .. } => (failures, Some(until), true),
            Event::BreakerClosed { .. } => (0, None, false),
            Event::Bookmarked { .. } => return Ok(()),
            _ => return Err("it cannot happen to a breaker"),
        };
        *self = Self { failures, until, is_probed, at: entry.seq };
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        Some(vec![self.at])
    }
}
