//! What a run has spent. An attempt that may cost something is reserved for before it begins, and charged when it ends.
//!
//! These entries belong to no call, since what has been spent stays spent when a turn ends or an edit goes back.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Deed, Run};
use crate::account::Account;
use crate::breaker::Breaker;
use crate::{Cost, Draft, Event, Millis, Seq, Usage};

/// What a report means beyond its own call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rider {
    /// The most that the attempt which is to begin may cost.
    pub cost: Option<Cost>,
    /// The dependency that the attempt uses.
    pub breaker: Option<Breaker>,
    /// What the attempt that has ended did cost.
    pub bill: Option<Bill>,
    /// What the effect that is to begin does, if that is done inside the ledger.
    pub deed: Option<Deed>,
}

/// What an attempt cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bill {
    /// The entry that reserved for it, if one did.
    pub reservation: Option<Seq>,
    /// What it said that it used.
    pub usage: Usage,
    /// How long it executed.
    pub took: Millis,
}

/// What an attempt must reserve, given the budgets over it. Without a declared cost that is only so that calls which
/// are limited are counted.
pub fn ceiling<'a>(declared: Option<Cost>, mut accounts: impl Iterator<Item = &'a Account>) -> Option<Cost> {
    let cost = declared.or_else(|| accounts.any(|it| it.limit.calls.is_some()).then(Cost::default))?;
    Some(Cost { calls: cost.calls.max(1), ..cost })
}

impl Run {
    /// The entry that reserves `cost` for an attempt at the call `name`.
    pub fn reserve(&self, name: &str, cost: Cost) -> Draft {
        let event = Event::CostReserved { name: name.to_owned(), cost, spent: self.spent + cost };
        Draft { epoch: Some(self.epoch), settles: None, event }
    }

    /// The entry for `bill`, with the reservation that it corrects. There is none if that has been corrected already,
    /// or if the attempt used nothing but time and that `is_timed` by no budget.
    pub fn charge(&self, name: &str, Bill { reservation, usage, took }: Bill, is_timed: bool) -> Option<(Draft, Cost)> {
        let reserved = match reservation {
            Some(seq) => *self.reserved.get(&seq)?,
            None => (is_timed || usage != Usage::default()).then(Cost::default)?,
        };
        let (usd, tokens) = (usage.usd.unwrap_or(reserved.usd), usage.tokens.unwrap_or(reserved.tokens));
        let cost = Cost { usd, tokens, calls: reserved.calls.max(1), ms: took };
        let event =
            Event::CostCharged { name: name.to_owned(), cost, spent: self.spent - reserved + cost, reservation };
        Some((Draft { epoch: Some(self.epoch), settles: None, event }, reserved))
    }
}
