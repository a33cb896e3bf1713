//! Effects, and the protocol that keeps one from being repeated.
//!
//! The intent is synced, then the function runs, then its outcome is synced. Anything but a result or a declared
//! failure leaves a doubt, because a request that timed out may still have arrived.
//!
//! ```text
//!  begun ──▶ InFlight ── result, or declared failure ──▶ Settled
//!            ▲  ▲  │ └── Retry ──────────▶ Cleared          ▲
//!            │  │  ▼ crash, or other error   ▲  │           │
//!            │  │ InDoubt ── did not happen ─┘  │           │
//!            │  └──┘ └────── happened ──────────┼───────────┘
//!            │ keyed                            │
//!            └──────────────────────────────────┘
//! ```
//!
//! There are two ways back to `InFlight`, and [`Effect::may_attempt`] guards both: the target still honours the key, or
//! somebody who can know has said that nothing happened.
//!
//! An effect that returns what cannot be recorded is `InDoubt` too, and known to have happened: only its result is
//! missing. The agent must not get an error for it, which it might catch and answer by making the effect again.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::waiting::check;
use super::{Attempt, CallRecord, Ended, Progress, Validate};
use crate::{
    Detail, Digest, Entry, Error, Event, Failure, Json, Millis, Outcome, Result, Seq, Timestamp, Value, Wait, WaitKind,
    is_default,
};

/// What was promised about the target when the effect began. A later deploy cannot loosen it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct EffectTerms {
    /// How long a request may be on its way.
    pub timeout_ms: Millis,
    /// How long the target remembers a key, if it does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keyed_ms: Option<Millis>,
    /// Whether it declared a way to be undone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undoable: bool,
}

impl EffectTerms {
    /// A key that is honoured for this long never expires.
    pub const FOR_EVER: Millis = Millis(1000 * 365 * 86_400_000);

    /// Whether another attempt is always safe, so that no person need say what has happened while its run can go on.
    pub(super) fn is_keyed_for_ever(&self) -> bool {
        self.keyed_ms >= Some(Self::FOR_EVER)
    }
}

/// What today's code declares about an effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EffectPolicy {
    /// What it promises about the target.
    pub terms: EffectTerms,
    /// Whether it can ask the target what happened.
    pub lookup: bool,
    /// Further attempts, and further lookups, each time the run is driven.
    pub retries: u32,
    /// The first pause between them.
    pub backoff: Millis,
}

impl Default for EffectPolicy {
    fn default() -> Self {
        let terms = EffectTerms { timeout_ms: Millis(60_000), keyed_ms: None, undoable: false };
        Self { terms, lookup: false, retries: 3, backoff: Millis(500) }
    }
}

/// Who said whether an effect happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Witness {
    /// The effect's own function.
    Function,
    /// Its lookup.
    Lookup,
    /// A person.
    Person,
}

/// What a lookup or a person found out about an effect in doubt.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Finding<T = Value> {
    /// It happened, with this result.
    Happened(T),
    /// It did not happen.
    NotHappened,
    /// There is no telling yet.
    Unknown,
}

/// An effect that has begun.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    /// The random key that every attempt carries.
    pub key: String,
    /// What was promised when it began.
    pub terms: EffectTerms,
    /// The keyed hash of its business key.
    pub once: Option<Digest>,
    /// Its arguments, kept until it is settled for whoever must look into a doubt.
    pub args: Value,
    /// The JSON Schema of its result, if it declared one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub returns: Option<Value>,
    /// The entry that began the first attempt.
    pub intent: Seq,
    /// When it did.
    pub begun: Timestamp,
    /// The entry that began the latest attempt. Reports name it, so that one about an earlier attempt is not believed.
    pub attempt: Seq,
    /// Where it stands.
    pub stage: Stage,
}

/// Where an effect stands.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// An attempt is under way.
    InFlight {
        /// Whether an earlier attempt may have happened.
        doubted: bool,
    },
    /// It may have happened.
    InDoubt {
        /// When the latest attempt was known to have stopped.
        since: Timestamp,
        /// How it stopped.
        reason: String,
        /// When the function asked to be tried again.
        retry_at: Option<Timestamp>,
        /// Whether the target turned a later attempt down, so that sending the key again would tell us nothing.
        refused: bool,
        /// Whether it is known to have happened, so that only its result is missing.
        #[serde(default)]
        happened: bool,
    },
    /// It has not happened.
    Cleared {
        /// When this became known.
        since: Timestamp,
        /// When the function asked to be tried again.
        retry_at: Option<Timestamp>,
    },
    /// It has an outcome.
    Settled,
}

/// What has been tried for one effect since the run was last leased.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tries {
    /// Attempts made or asked for.
    pub attempts: u32,
    /// Lookups since the last attempt that could not tell.
    pub unknowns: u32,
    /// Whether a lookup since the last attempt said that it did not happen.
    pub denied: bool,
}

impl Tries {
    /// Counts another attempt, about which nothing has been looked up yet.
    pub fn attempted(&mut self) {
        *self = Self { attempts: self.attempts + 1, ..Self::default() };
    }

    /// Counts a lookup.
    pub fn looked_up(&mut self, finding: &Finding) {
        self.denied |= *finding == Finding::NotHappened;
        self.unknowns += u32::from(*finding == Finding::Unknown);
    }
}

/// What to do next about an effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    /// Call the function: the attempt is on record.
    Execute,
    /// Report that the attempt on record was never made. Its key ran out while it was being synced.
    Withhold,
    /// Ask to begin another attempt, at this time.
    Attempt(Timestamp),
    /// Call the lookup, at this time.
    Lookup(Timestamp),
    /// Wait for a person to settle the doubt.
    AwaitPerson,
    /// Nothing has happened, and the attempts are used up.
    GiveUp,
    /// Hand the outcome to the agent.
    Deliver,
}

impl Effect {
    /// Whether an attempt that begins at `at` cannot make the effect happen twice.
    pub fn may_attempt(&self, at: Timestamp) -> bool {
        match self.stage {
            Stage::Cleared { .. } => true,
            Stage::InDoubt { refused, .. } => !refused && self.key_holds(self.terms, at),
            Stage::InFlight { .. } | Stage::Settled => false,
        }
    }

    /// Whether it is known not to have happened, and is between attempts.
    pub fn is_cleared(&self) -> bool {
        matches!(self.stage, Stage::Cleared { .. })
    }

    /// Whether it is known to have happened, though it has no result yet.
    pub fn has_happened(&self) -> bool {
        matches!(self.stage, Stage::InDoubt { happened: true, .. })
    }

    /// Refuses what a person says of the effect `name`, if that cannot be so.
    pub(super) fn check_finding(&self, name: &str, finding: &Finding, validate: Validate) -> Result<()> {
        match (finding, &self.returns) {
            (Finding::Happened(result), Some(schema)) => {
                check(validate, &format!("the result of {name}"), schema, result, None)
            }
            (Finding::NotHappened, _) if self.has_happened() => Err(Error::Conflict(format!(
                "{name} is known to have happened; settle it as happened, with its result"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the attempt in flight, if it were sent at `now`, could arrive after the target has forgotten its key, and
    /// so repeat an earlier attempt.
    pub fn has_outlived_key(&self, now: Timestamp) -> bool {
        self.stage == Stage::InFlight { doubted: true } && !self.key_holds(self.terms, now)
    }

    fn key_holds(&self, terms: EffectTerms, at: Timestamp) -> bool {
        terms.keyed_ms.is_some_and(|window| at + terms.timeout_ms <= self.begun + window)
    }

    /// Picks the first way forward that applies.
    pub fn next_move(&self, policy: &EffectPolicy, tries: Tries, now: Timestamp) -> Move {
        let pause = |failures| if failures == 0 { Millis(0) } else { policy.backoff.backoff(failures) };
        // An entry's time is in the future if the clock has stepped back.
        let backed_off = |since: Timestamp| since.min(now) + pause(tries.attempts);
        let due = |since: Timestamp, asked: Option<Timestamp>| asked.unwrap_or(backed_off(since)).max(now);
        let attempts_left = tries.attempts <= policy.retries;
        match self.stage {
            Stage::Settled => Move::Deliver,
            Stage::InFlight { .. } if self.has_outlived_key(now) => Move::Withhold,
            Stage::InFlight { .. } => Move::Execute,
            Stage::Cleared { since, retry_at } if attempts_left => Move::Attempt(due(since, retry_at)),
            Stage::Cleared { .. } => Move::GiveUp,
            Stage::InDoubt { since, retry_at, .. } => {
                let at = due(since, retry_at);
                if attempts_left && self.may_attempt(at) && self.key_holds(policy.terms, at) {
                    Move::Attempt(at)
                } else if policy.lookup && tries.unknowns <= policy.retries && !(tries.denied && self.has_happened()) {
                    let believable = if tries.denied { since + self.patience(policy.terms) } else { now };
                    Move::Lookup(believable.max(now + pause(tries.unknowns)))
                } else {
                    Move::AwaitPerson
                }
            }
        }
    }

    /// How long after an attempt stopped its request may still arrive.
    fn patience(&self, today: EffectTerms) -> Millis {
        self.terms.timeout_ms.max(today.timeout_ms)
    }

    /// The entry for the end of the attempt in flight.
    pub(super) fn attempted(&self, attempt: &Attempt, now: Timestamp) -> Option<Event> {
        let Stage::InFlight { doubted } = self.stage else { return None };
        let witness = Witness::Function;
        let later = |error| format!("an attempt had no known outcome, and a later one raised {error}");
        Some(match attempt {
            Attempt::Returned(result) => Event::EffectCompleted { witness, outcome: Outcome::Result(result.clone()) },
            Attempt::Unrecordable(why) => happened(why.clone()),
            Attempt::Raised(error) => doubt(format!("it raised {error}")),
            // That this attempt changed nothing says nothing about an earlier one.
            Attempt::Failed(error) if doubted => {
                Event::EffectDoubted { reason: later(error), retry_at: None, refused: true, happened: false }
            }
            Attempt::Retry(error, after) if doubted => {
                let retry_at = after.map(|after| now + after);
                Event::EffectDoubted { reason: later(error), retry_at, refused: false, happened: false }
            }
            Attempt::Failed(error) => Event::EffectFailed { error: error.clone() },
            Attempt::Retry(_, after) => Event::EffectCleared { witness, retry_at: after.map(|after| now + after) },
        })
    }

    /// The entry for what a lookup found, if it can be believed.
    pub(super) fn looked_up(&self, finding: &Finding, asked: Timestamp, today: EffectTerms) -> Option<Event> {
        let Stage::InDoubt { since, .. } = self.stage else { return None };
        let may_deny = asked >= since + self.patience(today) && !self.has_happened();
        found(finding, Witness::Lookup).filter(|_| may_deny || *finding != Finding::NotHappened)
    }

    /// The wait that this effect amounts to. An attempt in flight is one only if nobody drives the run.
    pub(super) fn doubt(&self, name: &str, driven: bool) -> Option<Wait> {
        let reason = match &self.stage {
            Stage::InDoubt { reason, .. } => reason,
            Stage::InFlight { .. } if !driven => ORPHANED,
            _ => return None,
        };
        let state =
            if self.has_happened() { "has happened, and needs a result" } else { "may or may not have happened" };
        let reason = format!("{name} {state}: {reason}");
        let mut detail = json!({"reason": reason, "args": null, "key": self.key});
        let mut texts = vec![("args", self.args.plain_arguments().ok())];
        if let Some(schema) = &self.returns {
            detail["schema"] = Json::Null;
            texts.push(("schema", schema.plain_text().ok()));
        }
        if self.has_happened() {
            detail["happened"] = true.into();
        } else if self.terms.is_keyed_for_ever() {
            detail["keyed_for_ever"] = true.into();
        }
        Some(Wait::new(WaitKind::Doubt, name, self.attempt, Detail::with_texts(&detail, &texts)))
    }
}

pub(super) const ORPHANED: &str = "its process stopped before recording the outcome";

pub(super) fn doubt(reason: String) -> Event {
    Event::EffectDoubted { reason, retry_at: None, refused: false, happened: false }
}

/// The entry for an effect that has happened, and has no result that could be recorded.
pub(super) fn happened(reason: String) -> Event {
    Event::EffectDoubted { reason, retry_at: None, refused: true, happened: true }
}

pub(super) fn found(finding: &Finding, witness: Witness) -> Option<Event> {
    match finding {
        Finding::Happened(result) => Some(Event::EffectCompleted { witness, outcome: Outcome::Result(result.clone()) }),
        Finding::NotHappened => Some(Event::EffectCleared { witness, retry_at: None }),
        Finding::Unknown => None,
    }
}

pub(super) fn apply(record: &mut CallRecord, entry: &Entry) -> Result<(), &'static str> {
    let Progress::Effect(effect) = &mut record.progress else { return apply_first(record, entry) };
    let since = entry.time;
    let mut settle = |outcome, by_hand| {
        record.ended = Some(Ended { seq: entry.seq, outcome, by_hand });
        Stage::Settled
    };
    effect.stage = match &entry.event {
        Event::EffectRetried {} if effect.may_attempt(entry.time) => {
            effect.attempt = entry.seq;
            Stage::InFlight { doubted: matches!(effect.stage, Stage::InDoubt { .. }) }
        }
        Event::EffectDoubted { reason, retry_at, refused, happened } => {
            let (reason, retry_at) = (reason.clone(), *retry_at);
            Stage::InDoubt { since, reason, retry_at, refused: *refused, happened: *happened }
        }
        Event::EffectCleared { retry_at, .. } => Stage::Cleared { since, retry_at: *retry_at },
        Event::EffectCompleted { witness, outcome } => settle(outcome.clone(), *witness == Witness::Person),
        Event::EffectFailed { error } => settle(Outcome::Error(error.clone()), false),
        _ => return Err("it cannot happen to this effect"),
    };
    if effect.stage == Stage::Settled {
        effect.args = Value::default();
    }
    Ok(())
}

fn apply_first(record: &mut CallRecord, entry: &Entry) -> Result<(), &'static str> {
    record.cancelled = None;
    match &entry.event {
        Event::EffectBegun { .. } if matches!(&record.progress, Progress::Wait(pending) if !pending.approved) => {
            return Err("its effect has not been approved");
        }
        Event::EffectBegun { key, terms, once, returns, call } => {
            record.progress = Progress::Effect(Box::new(Effect {
                key: key.clone(),
                terms: *terms,
                once: *once,
                args: call.as_ref().map(|call| call.args.clone()).unwrap_or_default(),
                returns: returns.clone(),
                intent: entry.seq,
                begun: entry.time,
                attempt: entry.seq,
                stage: Stage::InFlight { doubted: false },
            }));
        }
        Event::EffectSkipped { outcome, by_hand, .. } => {
            record.ended = Some(Ended { seq: entry.seq, outcome: outcome.clone(), by_hand: *by_hand });
        }
        Event::EffectStale { step, age_ms, .. } => {
            let (name, age) = (&record.key.site.name, age_ms.0 as f64 / 1000.0);
            let why = format!(
                "{name} did not begin: it rests on what was read at entry {step}, {age} s before; catch this, and begin a new turn"
            );
            record.end(entry.seq, Outcome::Error(Failure::new(Failure::STALE, why)));
        }
        _ => return Err("its effect has not begun"),
    }
    Ok(())
}
