//! The rules of an `auto` gate. Each compares something that was found with something that was declared up front.

use std::collections::BTreeMap;
use std::fmt;

use bigdecimal::{BigDecimal, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Data;
use crate::{Error, Result, is_default};

/// What the effects of a record's runs returned, by the effects' names.
pub type Results = BTreeMap<String, Vec<Data>>;

/// One condition for a record to be fulfilled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// A JSON Pointer to what is found, in the evidence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence: Option<String>,
    /// Or the name of an effect of the record's runs. There must be one, and the rule must hold for each.
    #[serde(default, skip_serializing_if = "is_default")]
    pub effect: Option<String>,
    /// A JSON Pointer into that effect's result. Without one, `count` counts the effects.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: Option<String>,
    /// How they are compared.
    pub op: Op,
    /// A JSON Pointer to what is expected, in the record's criteria.
    #[serde(default, skip_serializing_if = "is_default")]
    pub criteria: Option<String>,
    /// Or what is expected of every record.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "even_null")]
    pub value: Option<Data>,
    /// For `within`, the band as a percentage of what is expected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub percent: Option<Data>,
    /// Or the band as an amount.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absolute: Option<Data>,
}

/// A comparison. Numbers are exact decimals, and may be written as strings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Op {
    /// The same JSON.
    Equal,
    /// No less.
    AtLeast,
    /// No more.
    AtMost,
    /// No further off than the band.
    Within,
    /// Equal to an item of the expected array.
    OneOf,
    /// An array of the expected length.
    Count,
    /// An earlier RFC 3339 time.
    Before,
    /// A later one.
    After,
}

/// What came of one rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Check {
    /// The rule.
    pub rule: Rule,
    /// What it expected.
    pub expected: Data,
    /// What it found, or null. For an effect, this is an array with an item for each.
    pub found: Data,
    /// Whether it holds.
    pub passed: bool,
}

fn even_null<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Data>, D::Error> {
    Data::deserialize(from).map(Some)
}

fn time(data: &Data) -> Option<jiff::Timestamp> {
    data.string()?.parse().ok()
}

impl Rule {
    /// Refuses a rule that could not be applied. It is at `field` in its contract.
    pub(super) fn check_form(&self, field: &str) -> Result<()> {
        let bad = |part: &str, why: &str| Err(Error::field(&format!("{field}{part}"), why));
        for (part, pointer) in [("/evidence", &self.evidence), ("/result", &self.result), ("/criteria", &self.criteria)]
        {
            if pointer.as_ref().is_some_and(|it| !it.is_empty() && !it.starts_with('/')) {
                return bad(part, "it must be a JSON Pointer, such as /units");
            }
        }
        let bands = [("/percent", &self.percent), ("/absolute", &self.absolute)];
        let bands: Vec<_> = bands.into_iter().filter_map(|(part, band)| Some((part, band.as_ref()?))).collect();
        match (self.op, bands.as_slice()) {
            _ if self.evidence.is_some() == self.effect.is_some() => bad("", "give it either evidence or effect"),
            _ if self.criteria.is_some() == self.value.is_some() => bad("", "give it either criteria or value"),
            _ if self.result.is_some() && self.effect.is_none() => bad("/result", "it goes only with effect"),
            (Op::Within, [(part, band)]) if band.number().is_none_or(|band| band.is_negative()) => {
                bad(part, "it must be a number, and not below 0")
            }
            (Op::Within, [] | [_, _]) => bad("", "give it either percent or absolute"),
            (op, [(part, _), ..]) if op != Op::Within => bad(part, "it goes only with the op within"),
            _ => self.value.as_ref().map_or(Ok(()), |value| self.check_expected(value, &format!("{field}/value"))),
        }
    }

    /// What the rule expects of a record with these criteria. It is an error if they do not say.
    pub(super) fn expected(&self, criteria: &Data) -> Result<Data> {
        let Some(pointer) = &self.criteria else { return Ok(self.value.clone().unwrap_or_default()) };
        let field = format!("/criteria{pointer}");
        let expected = criteria.at(pointer).ok_or_else(|| Error::field(&field, "the contract's rules need it"))?;
        self.check_expected(&expected, &field).map(|()| expected)
    }

    fn check_expected(&self, expected: &Data, field: &str) -> Result<()> {
        expected.check(field)?;
        let (fits, kind) = match self.op {
            Op::Equal => (true, ""),
            Op::AtLeast | Op::AtMost | Op::Within => (expected.number().is_some(), "a number"),
            Op::Count => (expected.number().is_some_and(|it| it.is_integer() && !it.is_negative()), "a whole number"),
            Op::OneOf => (expected.items().is_some_and(|it| !it.is_empty()), "an array that is not empty"),
            Op::Before | Op::After => (time(expected).is_some(), "a time such as 2030-01-31T09:00:00Z"),
        };
        if fits { Ok(()) } else { Err(Error::field(field, format!("it must be {kind}, not {expected}"))) }
    }

    /// Applies the rule.
    pub fn judge(&self, criteria: &Data, evidence: &Data, results: &Results) -> Result<Check> {
        let expected = self.expected(criteria)?;
        let holds = |found: &Option<Data>| found.as_ref().and_then(|it| self.compare(it, &expected)).unwrap_or(false);
        let (passed, found) = match (&self.effect, &self.result) {
            (None, _) => {
                let found = self.evidence.as_ref().and_then(|pointer| evidence.at(pointer));
                (holds(&found), found.unwrap_or_default())
            }
            (Some(effect), pointer) => {
                let results = results.get(effect).into_iter().flatten();
                let each: Vec<_> = results.map(|result| result.at(pointer.as_deref().unwrap_or_default())).collect();
                let all = Data::array(&each.iter().cloned().map(Option::unwrap_or_default).collect::<Vec<_>>());
                let counts_effects = self.op == Op::Count && pointer.is_none();
                (
                    if counts_effects { holds(&Some(all.clone())) } else { !each.is_empty() && each.iter().all(holds) },
                    all,
                )
            }
        };
        Ok(Check { rule: self.clone(), expected, found, passed })
    }

    /// Whether `check` is what comes of the rule. What effects returned is in other journals, so that is taken from the
    /// check, where a missing result and a null one look alike.
    pub(super) fn gives(&self, check: &Check, criteria: &Data, evidence: &Data, runs_are_done: bool) -> bool {
        let Some(effect) = &self.effect else {
            return self.judge(criteria, evidence, &Results::new()).as_ref() == Ok(check);
        };
        let found = check.found.items().unwrap_or_default();
        let may_be_missing = found.contains(&Data::default());
        let on_found = Self { result: self.result.as_ref().map(|_| String::new()), ..self.clone() };
        on_found.judge(criteria, evidence, &Results::from([(effect.clone(), found)])).is_ok_and(|ours| {
            let agrees = check.passed == (ours.passed && runs_are_done) || (may_be_missing && !check.passed);
            agrees && check.rule == *self && check.expected == ours.expected
        })
    }

    /// Nothing means that `found` is not the kind of thing that the rule is about.
    fn compare(&self, found: &Data, expected: &Data) -> Option<bool> {
        Some(match self.op {
            Op::Equal => found.equals(expected),
            Op::AtLeast => found.number()? >= expected.number()?,
            Op::AtMost => found.number()? <= expected.number()?,
            Op::Within => {
                let off = (found.number()? - expected.number()?).abs();
                match &self.percent {
                    Some(percent) => off * BigDecimal::from(100) <= percent.number()? * expected.number()?.abs(),
                    None => off <= self.absolute.as_ref()?.number()?,
                }
            }
            Op::OneOf => expected.items()?.iter().any(|item| found.equals(item)),
            Op::Count => expected.number()? == found.items()?.len() as u64,
            Op::Before => time(found)? < time(expected)?,
            Op::After => time(found)? > time(expected)?,
        })
    }

    /// The rule in words, given what it expects.
    pub fn describe(&self, expected: &Data) -> String {
        let subject = match (&self.effect, self.result.as_deref()) {
            (None, _) => format!("evidence{}", self.evidence.as_deref().unwrap_or_default()),
            (Some(effect), None) if self.op == Op::Count => format!("the list of {effect} effects in the tied runs"),
            (Some(effect), pointer) => {
                format!("result{} of each {effect} in the tied runs", pointer.unwrap_or_default())
            }
        };
        let demand = match (self.op, &self.percent) {
            (Op::Equal, _) => "equal".to_owned(),
            (Op::AtLeast, _) => "be at least".to_owned(),
            (Op::AtMost, _) => "be at most".to_owned(),
            (Op::Within, Some(percent)) => format!("be within {percent}% of"),
            (Op::Within, None) => format!("be within {} of", self.absolute.clone().unwrap_or_default()),
            (Op::OneOf, _) => "be one of".to_owned(),
            (Op::Count, _) => "be an array of length".to_owned(),
            (Op::Before, _) => "be a time before".to_owned(),
            (Op::After, _) => "be a time after".to_owned(),
        };
        format!("{subject} must {demand} {expected}")
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, and was {}", self.rule.describe(&self.expected), self.found)
    }
}
