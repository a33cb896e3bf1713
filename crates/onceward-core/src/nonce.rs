//! Nonces: a journal for each outside account that numbers its messages, such as one on a blockchain.
//!
//! Such a target acts on at most one message for each nonce, which makes a nonce an idempotency key that never expires.
//! So the whole protocol is that an effect keeps the nonce that it first reserved, and that every message is on record
//! before it is sent. What a message says, and where it lands, is for the effect's own code to read.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::record::{Data, MAX_BYTES};
use crate::run::{Run, Stage};
use crate::{Draft, Entry, Error, Event, Fold, Limits, Result, RunId, Seq, Timestamp, Value};

/// The most text in one message.
const MAX_MESSAGE_BYTES: usize = 2 * MAX_BYTES;

/// The nonces of one account.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nonces {
    /// Those that may still matter.
    pub slots: BTreeMap<u64, Slot>,
    /// The lowest that has not been reserved.
    next: u64,
    closed_at: Option<Seq>,
}

/// One nonce.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Slot {
    /// Its number.
    pub nonce: u64,
    /// Who reserved it. A nonce that was used outside the ledger, and then left as a gap, has nobody.
    pub reservation: Option<Reservation>,
    /// What has been signed under it, oldest first.
    pub messages: Vec<Message>,
    /// Where one of those was last seen to have landed, and when.
    pub landed: Option<(Data, Timestamp)>,
    #[serde(skip)]
    entries: Vec<Seq>,
}

/// The hold of one effect on a nonce.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Reservation {
    /// Its run.
    pub run: RunId,
    /// Its key.
    pub intent: String,
    /// What it has settled on, such as the most that it will pay.
    pub terms: Data,
    /// When.
    pub time: Timestamp,
}

/// Something that has been signed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Message {
    /// The message.
    pub text: String,
    /// Whether it only uses the nonce up.
    pub filler: bool,
    /// When it was recorded.
    pub time: Timestamp,
}

/// What has become of the effect that has a nonce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Claimant {
    /// A live process is seeing to it.
    Driving,
    /// It has no outcome, and nobody is attempting it just now.
    Away,
    /// Nobody wants it sent any more, or nobody ever did.
    Gone,
    /// It has an outcome, which rests on one of its messages having landed.
    Done,
}

/// What an effect in flight asks of its account's journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the fields are those of the events that they become")]
pub enum Act {
    /// Nothing.
    Look,
    /// A nonce, unless it has one. The target knows of those below `floor`, and those below `spent` are spent for good.
    Reserve { floor: u64, spent: u64, terms: Data },
    /// To record a message, if the nonce still has as many as it `had`.
    Sign { nonce: u64, had: usize, message: String, filler: bool },
    /// To record where its own nonce's message now is.
    Land { place: Option<Data> },
}

impl Slot {
    /// A nonce of which nothing is on record.
    pub fn vacant(nonce: u64) -> Self {
        Self { nonce, ..Self::default() }
    }

    /// Whether a filler has been signed, after which nothing else may be.
    pub fn is_filled(&self) -> bool {
        self.messages.iter().any(|message| message.filler)
    }

    /// What has become of its effect, given that one's run, and whether a live process drives that.
    pub fn claimant(&self, run: &Run, driven: bool) -> Claimant {
        match self.reservation.as_ref().and_then(|it| run.call(run.unsettled_with(&it.intent)?)?.effect()) {
            Some(effect) if driven && matches!(effect.stage, Stage::InFlight { .. }) => Claimant::Driving,
            Some(_) if run.cancelled.is_none() => Claimant::Away,
            _ if self.landed.is_some() => Claimant::Done,
            _ => Claimant::Gone,
        }
    }
}

impl Nonces {
    /// The nonce of the effect with the key `intent`.
    pub fn of(&self, intent: &str) -> Option<&Slot> {
        self.slots.values().find(|slot| slot.reservation.as_ref().is_some_and(|it| it.intent == intent))
    }

    /// The entry for what the effect of `run` with the key `intent` asks, unless that changes nothing.
    pub fn decide(&self, run: &RunId, intent: &str, act: Act) -> Result<Option<Event>> {
        let own = self.of(intent);
        Ok(match act {
            Act::Reserve { floor: u64::MAX, .. } => return Err(Error::field("/act/reserve/floor", "it is too high")),
            Act::Reserve { floor, terms, .. } if own.is_none() => {
                let (run, intent) = (run.clone(), intent.to_owned());
                terms.check("/act/reserve/terms")?;
                Some(Event::NonceReserved { nonce: self.next.max(floor), run, intent, terms })
            }
            Act::Sign { message, .. } if message.len() > MAX_MESSAGE_BYTES => {
                return Err(Error::field("/act/sign/message", format!("it is over {MAX_MESSAGE_BYTES} bytes")));
            }
            // An effect may see to a nonce before its own, which would otherwise hold it up for ever.
            Act::Sign { nonce, had, message, filler } if own.is_some_and(|own| nonce <= own.nonce) => {
                let slot = self.slots.get(&nonce);
                let may_be_meant = slot.is_some_and(|slot| slot.reservation.is_some() && !slot.is_filled());
                let is_next = slot.map_or(0, |slot| slot.messages.len()) == had;
                (is_next && (filler || may_be_meant)).then_some(Event::NonceSigned { nonce, message, filler })
            }
            Act::Land { place } => {
                place.iter().try_for_each(|place| place.check("/act/land/place"))?;
                let has_moved = |own: &&Slot| own.landed.as_ref().map(|(was, _)| was) != place.as_ref();
                own.filter(has_moved).map(|own| Event::NonceLanded { nonce: own.nonce, place: place.clone() })
            }
            _ => None,
        })
    }

    /// The entry for the effect's own run, if `event` takes back what had been seen. `effect` opened its call.
    pub fn discrepancy(&self, effect: Seq, event: &Event) -> Result<Option<Draft>> {
        let Event::NonceLanded { nonce, place } = event else { return Ok(None) };
        let Some((was, since)) = self.slots.get(nonce).and_then(|slot| slot.landed.clone()) else { return Ok(None) };
        let value = |data: Data| Value::from_plain(data.json(), &Limits::CEILING);
        let (believed, observed) = (value(was)?, value(place.clone().unwrap_or_default())?);
        Ok(Some(Event::EffectDiscrepancy { effect, believed, observed, since }.into()))
    }

    /// The entry that forgets `nonces`. An effect with no outcome must never lose its own, or it would take another.
    pub fn close(&self, nonces: Vec<u64>) -> Option<Event> {
        (!nonces.is_empty()).then_some(Event::NoncesClosed { nonces, next: self.next })
    }
}

impl Fold for Nonces {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let (Event::NonceReserved { nonce, .. } | Event::NonceSigned { nonce, .. } | Event::NonceLanded { nonce, .. }) =
            entry.event
        else {
            if let Event::NoncesClosed { nonces, next } = &entry.event {
                self.slots.retain(|nonce, _| !nonces.contains(nonce));
                (self.next, self.closed_at) = (self.next.max(*next), Some(entry.seq));
            }
            return Ok(());
        };
        let (slot, time) = (self.slots.entry(nonce).or_insert(Slot::vacant(nonce)), entry.time);
        match entry.event.clone() {
            Event::NonceReserved { run, intent, terms, .. } if nonce >= self.next => {
                (slot.reservation, self.next) =
                    (Some(Reservation { run, intent, terms, time }), nonce.saturating_add(1));
            }
            Event::NonceSigned { message, filler, .. } => slot.messages.push(Message { text: message, filler, time }),
            Event::NonceLanded { place, .. } => slot.landed = place.map(|place| (place, time)),
            _ => return Err("its nonce has already been reserved"),
        }
        slot.entries.push(entry.seq);
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed: Vec<_> =
            self.slots.values().flat_map(|slot| &slot.entries).copied().chain(self.closed_at).collect();
        needed.sort_unstable();
        Some(needed)
    }
}
