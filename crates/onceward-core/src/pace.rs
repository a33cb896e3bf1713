//! How many calls with no ceiling may execute at once under a budget.
//!
//! Suppose that an agent gathers 200 calls under a budget of $1, and nothing says what one costs. The first goes alone.
//! Each one that ends lets two more go, so the number at once doubles. But every call that is executing is expected to
//! cost as much as the dearest of its name so far, and once those expectations cover what is left, no more begin.
//!
//! This only ever delays a call until others have ended. Whether there is money left is for the account to say.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Cost, Seq};

/// A call that has ended this many times and never cost anything is taken to be free, and saves the extra sync.
const ENDINGS_TO_BE_FREE: u32 = 64;
/// How many names are remembered. One that is forgotten starts from one at a time again.
const MAX_NAMES: usize = 256;

/// What the calls of one name have cost a budget.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pace {
    /// The calls' name.
    pub name: String,
    /// How many attempts have shown what they cost.
    pub ended: u32,
    /// The most that one has used, of each thing that the budget limits.
    pub dearest: Cost,
}

/// The pace of each name, with the entry that last stated it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Paces(BTreeMap<String, (Seq, Pace)>);

impl Paces {
    fn of(&self, name: &str) -> Option<&Pace> {
        self.0.get(name).map(|(_, pace)| pace)
    }

    pub(crate) fn is_free(&self, name: &str) -> bool {
        self.of(name).is_some_and(|pace| pace.ended >= ENDINGS_TO_BE_FREE && pace.dearest == Cost::default())
    }

    /// What a call is expected to cost. For a name that is new, that is the most that any has.
    pub(crate) fn expected(&self, name: &str) -> Cost {
        let of_all = || self.0.values().fold(Cost::default(), |most, (_, pace)| most.larger(pace.dearest));
        self.of(name).map_or_else(of_all, |pace| pace.dearest)
    }

    /// Whether one more call of `name` may join those that are `executing`. Names that are new share one allowance.
    pub(crate) fn has_room<'a>(&self, name: &str, executing: impl Iterator<Item = &'a str>) -> bool {
        match self.of(name) {
            Some(pace) => executing.filter(|other| *other == name).count() <= pace.ended as usize,
            None => executing.filter(|other| self.of(other).is_none()).count() <= self.0.len(),
        }
    }

    /// The pace of `name` once one more attempt has cost `cost`.
    pub(crate) fn after(&self, name: &str, cost: Cost) -> Pace {
        let (ended, dearest) = self.of(name).map(|pace| (pace.ended, pace.dearest)).unwrap_or_default();
        Pace { name: name.to_owned(), ended: ended.saturating_add(1), dearest: dearest.larger(cost) }
    }

    pub(crate) fn insert(&mut self, seq: Seq, pace: Pace) {
        self.0.insert(pace.name.clone(), (seq, pace));
        if self.0.len() > MAX_NAMES {
            let oldest = self.entries().min();
            self.0.retain(|_, (seq, _)| Some(*seq) != oldest);
        }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Seq> {
        self.0.values().map(|(seq, _)| *seq)
    }
}
