//! Whether an update is one that has been made already, by work that was then thrown away.
//!
//! An update's function is not on record, so today's function is tried on the value that the earlier one was given.
//! Suppose a turn added 5 to a balance of 20, and failed. If the next turn's function also turns 20 into 25, it is taken
//! to be the same update. If it gives 26, it may be the same credit with another amount, which only a person can tell.
//! But two updates that add different notes to a list are simply two updates.

use std::collections::HashSet;

use super::{Held, MemoryWrite, Remembered, Updated};
use crate::{Json, Outcome, Result, RunId, Value};

/// How a write relates to one to the same key that was left behind.
#[derive(Clone, Debug, PartialEq)]
pub enum Likeness {
    /// It is that one. It gets the recorded result, and nothing is written.
    Same,
    /// It may be a repeat of it in other words.
    Alike,
    /// It is another write, which the earlier one has no bearing on.
    Unrelated,
    /// The update's function must first be given this.
    Unknown(Held),
}

impl MemoryWrite {
    /// How this update relates to the `earlier` one, which `run` made, given what the key holds `now`.
    pub fn likeness(&self, earlier: &Updated, run: &RunId, now: Option<&Remembered>) -> Result<Likeness> {
        let Updated { before, after } = earlier;
        let is_after = |value: &Value| Ok::<_, crate::Error>(value.hashes()? == after.hashes()?);
        // The run went on to take it back, as when it refunds a debit after an error.
        if let (Held::Value(before), Some(now)) = (before, now)
            && now.run.as_ref() == Some(run)
            && now.value.hashes()? == before.hashes()?
            && !is_after(before)?
        {
            return Ok(Likeness::Unrelated);
        }
        let today = match self.computed_from(before) {
            None => return Ok(Likeness::Unknown(before.clone())),
            Some(Outcome::Error(_)) => return Ok(Likeness::Unrelated),
            Some(Outcome::Result(today)) => today,
        };
        if is_after(today)? {
            if now.map_or(Ok(false), |now| is_after(&now.value))? {
                return Ok(Likeness::Same);
            }
            // The key has changed since. A function that gives the same when it is applied twice, such as one that sets a
            // field, is after a state and not a change. That state is gone, so the earlier update cannot stand for it.
            let again = Held::Value(after.clone());
            match self.computed_from(&again) {
                None => return Ok(Likeness::Unknown(again)),
                Some(Outcome::Result(twice)) if is_after(twice)? => {}
                Some(_) => return Ok(Likeness::Same),
            }
        }
        let before = if let Held::Value(before) = before { before.tree()? } else { Json::Null };
        let is_alike = both_change_a_number(&before, &after.tree()?, &today.tree()?);
        Ok(if is_alike { Likeness::Alike } else { Likeness::Unrelated })
    }
}

/// Whether some number in `before` is another in `one`, and also in `other`. All three have their tags.
fn both_change_a_number(before: &Json, one: &Json, other: &Json) -> bool {
    let is_number = |json: &Json| json.is_number() || json["$"] == "decimal" || json["$"] == "int";
    match (before, one, other) {
        _ if is_number(one) && is_number(other) => one != before && other != before,
        (_, Json::Object(one), Json::Object(_)) => {
            one.iter().any(|(key, one)| both_change_a_number(&before[key], one, &other[key]))
        }
        // An item that a list gains is no such change. Nor is one that has only moved, as when the oldest is dropped.
        (Json::Array(before), Json::Array(one), Json::Array(other)) => {
            let (old, new): (HashSet<_>, HashSet<_>) = (before.iter().collect(), one.iter().collect());
            // Among equal items, a move cannot be told from a change.
            let has_twins = old.len() < before.len();
            let is_replaced = |(it, one): &(&Json, &Json)| has_twins || !(old.contains(one) || new.contains(it));
            let mut items = before.iter().zip(one).zip(other).filter(|(pair, _)| is_replaced(pair));
            items.any(|((it, one), other)| both_change_a_number(it, one, other))
        }
        _ => false,
    }
}
