//! What a run has spent. An attempt that may cost something is reserved for before it begins, and charged when it ends.
//!
//! These entries belong to no call, since what has been spent stays spent when a turn ends or an edit goes back.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{LedgerEffect, Run};
use crate::account::Account;
use crate::breaker::Breaker;
use crate::exchange::Exchange;
use crate::{Cost, Draft, Event, Millis, Seq, Usage};

/// What a report means beyond its own call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Rider")]
pub struct ReportDetails {
    /// The most that the attempt which is to begin may cost.
    pub cost: Option<Cost>,
    /// Whether that is only a guess, as for a request to a model that sets no limit on its output.
    pub is_a_guess: bool,
    /// Why its dollars cannot be counted, if it asks a model that has no price.
    pub unpriced: Option<String>,
    /// With a request to reserve more: whether every attempt that the run is executing waits for the budget.
    pub is_stalled: bool,
    /// The dependency that the attempt uses.
    pub breaker: Option<Breaker>,
    /// What the attempt that has ended did cost.
    pub bill: Option<Bill>,
    /// What the attempt that has ended asked of models.
    pub exchanges: Vec<Exchange>,
    /// What the effect that is to begin does, if that is done inside the ledger.
    #[serde(rename = "deed")]
    pub ledger_effect: Option<LedgerEffect>,
}

/// What an attempt cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bill {
    /// The entry that reserved for it, if one did.
    pub reservation: Option<Seq>,
    /// The entries that reserved more for it as it went, for the calls inside it.
    #[serde(default)]
    pub additions: Vec<Seq>,
    /// What it said that it used.
    pub usage: Usage,
    /// How long it executed.
    pub took: Millis,
    /// Whether the attempt has been billed before, and has gone on to use this much more.
    #[serde(default)]
    pub is_late: bool,
}

/// What an attempt must reserve, given the budgets over it. Without a declared cost that is only so that calls which
/// are limited are counted.
pub fn ceiling<'a>(declared: Option<Cost>, mut accounts: impl Iterator<Item = &'a Account>) -> Option<Cost> {
    let cost = declared.or_else(|| accounts.any(|it| it.limit.calls.is_some()).then(Cost::default))?;
    Some(Cost { calls: cost.calls.max(1), ..cost })
}

impl Run {
    /// The entry that reserves `cost` for an attempt at the call `name`.
    pub fn reserve(&self, name: &str, cost: Cost, paced: bool) -> Draft {
        let event = Event::CostReserved { name: name.to_owned(), cost, spent: self.spent + cost, paced };
        Draft { epoch: Some(self.epoch), settles: None, event }
    }

    /// The entry for `bill`, with the reservation that it corrects. There is none if that has been corrected already,
    /// or if the attempt reserved nothing, and used nothing but time that `is_timed` by no budget.
    pub fn charge(&self, name: &str, bill: &Bill, is_timed: bool) -> Option<(Draft, Cost)> {
        let Bill { reservation, usage, took, is_late, .. } = *bill;
        let is_counted = is_timed || usage != Usage::default();
        let reserved = match reservation {
            Some(seq) => *self.reserved.get(&seq)?,
            None => is_counted.then(Cost::default)?,
        };
        let cost = match is_counted || reserved != Cost::default() {
            true => Cost { calls: reserved.calls.max(u64::from(!is_late)), ms: took, ..usage.or(reserved) },
            false => Cost::default(),
        };
        Some((self.charged(name, cost, reservation, reserved), reserved))
    }

    /// The entry that gives back one of a bill's additions, with what that had reserved.
    pub fn release(&self, name: &str, addition: Seq) -> Option<(Draft, Cost)> {
        let reserved = *self.reserved.get(&addition)?;
        Some((self.charged(name, Cost::default(), Some(addition), reserved), reserved))
    }

    /// The entry for a bill that comes after its lease has ended. What it had `reserved` stands, so only the rest is
    /// charged.
    pub fn charge_afterwards(&self, name: &str, bill: &Bill, reserved: Cost) -> Option<Draft> {
        let excess = bill.usage.or(Cost::default()) - reserved;
        (excess != Cost::default()).then(|| Draft { epoch: None, ..self.charged(name, excess, None, Cost::default()) })
    }

    fn charged(&self, name: &str, cost: Cost, reservation: Option<Seq>, reserved: Cost) -> Draft {
        let spent = self.spent - reserved + cost;
        let event = Event::CostCharged { name: name.to_owned(), cost, spent, reservation };
        Draft { epoch: Some(self.epoch), settles: None, event }
    }

    /// The entry that shows what an attempt at `name` asked of a model.
    pub fn answered(&self, name: &str, exchange: &Exchange) -> Draft {
        let event = Event::ModelAnswered { name: name.to_owned(), exchange: exchange.clone().shortened() };
        Draft { epoch: Some(self.epoch), settles: None, event }
    }
}
