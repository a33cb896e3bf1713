//! Contracts: kinds of work, with who or what says that one is done.
//!
//! Each name has a journal, in which each entry is a version. A record holds a copy of the version that it was made
//! under, so it can be checked alone, and no later version reaches it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Data, Rule, check_size};
use crate::access::{Caller, Right};
use crate::run::Validate;
use crate::{Draft, Entry, Error, Event, Fold, Result, Value, check_slug, is_default};

const MAX_RULES: usize = 64;

/// A kind of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Contract {
    /// Up to 64 letters, digits, dots, dashes and the like.
    pub name: String,
    /// Who gives the verdict.
    #[serde(default)]
    pub gate: Gate,
    /// A JSON Schema for the evidence of a completion. It cannot refer to anything outside itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence_schema: Option<Data>,
    /// What an `auto` gate decides by. All must hold.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rules: Vec<Rule>,
}

/// Who or what gives a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Gate {
    /// The record's principal.
    #[default]
    Principal,
    /// The contract's rules.
    Auto,
}

crate::as_word!(Gate, to_lowercase);

/// One version of a contract.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Terms {
    /// From 1.
    pub version: u64,
    /// What it says.
    pub contract: Contract,
}

/// What the journal of one contract adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Versions {
    /// Who published the first.
    pub author: String,
    /// Oldest first.
    pub all: Vec<Terms>,
}

impl Contract {
    fn check(&self, validate: Validate) -> Result<()> {
        check_slug("/name", &self.name)?;
        check_size(self)?;
        if let Some(schema) = &self.evidence_schema {
            schema.check("/evidence_schema")?;
            validate(&schema.value()?, &Value::default(), None).map_err(|why| Error::field("/evidence_schema", why))?;
        }
        match (self.gate, self.rules.len()) {
            (Gate::Auto, 0) => {
                Err(Error::field("/rules", "an auto gate needs at least one, or it would pass anything"))
            }
            (Gate::Principal, 1..) => Err(Error::field("/rules", "only an auto gate has them; set gate to auto")),
            (_, count) if count > MAX_RULES => Err(Error::field("/rules", format!("there may be at most {MAX_RULES}"))),
            _ => self.rules.iter().enumerate().try_for_each(|(at, rule)| rule.check_form(&format!("/rules/{at}"))),
        }
    }
}

impl Versions {
    /// The entry that publishes `contract`, unless the latest version says the same.
    pub fn publish(&self, caller: &Caller, contract: &Contract, validate: Validate) -> Result<Option<Draft>> {
        contract.check(validate)?;
        match self.all.last() {
            Some(latest) if latest.contract == *contract => Ok(None),
            Some(_) if !caller.reaches(Right::Work, &self.author) => Err(Error::Forbidden(format!(
                "only {} or an operator may change the contract {}; choose another name",
                self.author, contract.name
            ))),
            _ => {
                let terms = Terms { version: self.all.len() as u64 + 1, contract: contract.clone() };
                Ok(Some(Event::ContractPublished { terms }.into()))
            }
        }
    }
}

impl Fold for Versions {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let Event::ContractPublished { terms } = &entry.event else { return Err("it cannot happen to a contract") };
        if self.all.is_empty() {
            self.author.clone_from(&entry.actor);
        }
        self.all.push(terms.clone());
        Ok(())
    }
}
