//! Values, outcomes, tasks and errors, on their way to and from JavaScript.

use napi::Result;
use napi_derive::napi;
use onceward::driver::Delivery;
use onceward::operation::wire;
use onceward::{Error, Limits, Seq, Value};
use serde_json::json;

use crate::history::{Items, outline_of};

/// An error whose message is JSON, from which `src/native.ts` makes the real one.
pub fn raise(error: Error) -> napi::Error {
    let waits = if let Error::Waiting { waits, .. } = &error { waits.as_slice() } else { &[] };
    let message = if let Error::Failed(failure) = &error { failure.message.clone() } else { error.to_string() };
    napi::Error::from_reason(json!({"code": error.code(), "message": message, "waits": waits}).to_string())
}

/// Accepts text that the SDK has written, and has measured against the store's own limits.
pub fn value(text: String) -> Result<Value> {
    Value::parse(text, &Limits::CEILING).map_err(raise)
}

pub fn text(value: &Value) -> String {
    value.text().to_owned()
}

#[napi]
pub fn revealed(text: String) -> Result<String> {
    Ok(value(text)?.revealed().map_err(raise)?.to_string())
}

#[napi]
pub fn pick_agent(recorded: Option<String>, defined: Vec<Option<String>>) -> Option<u32> {
    let defined: Vec<_> = defined.iter().map(Option::as_deref).collect();
    onceward_core::run::pick_agent(recorded.as_deref(), &defined).map(|at| at as u32)
}

#[napi]
pub fn pick_function(recorded: Option<String>, defined: Vec<Option<String>>) -> Option<u32> {
    let defined: Vec<_> = defined.iter().map(Option::as_deref).collect();
    onceward_core::run::pick_function(recorded.as_deref(), &defined).map(|at| at as u32)
}

#[napi(object)]
pub struct Failure {
    pub name: String,
    pub message: String,
    pub data: Option<String>,
    pub steps: Vec<i64>,
}

impl Failure {
    pub fn read(self) -> Result<onceward::Failure> {
        let mut failure = onceward::Failure::new(self.name, self.message);
        failure.data = self.data.map(value).transpose()?;
        failure.steps = self.steps.into_iter().map(|seq| Seq(seq as u64)).collect();
        Ok(failure)
    }
}

/// It has one of `result` and `error`.
#[napi(object)]
pub struct Ending {
    pub result: Option<String>,
    pub error: Option<Failure>,
}

/// The same, on its way to JavaScript. The result is an outline, which names the `histories`.
#[napi(object, object_from_js = false)]
pub struct Outcome {
    pub result: Option<String>,
    pub histories: Option<Vec<Items>>,
    pub error: Option<Failure>,
    /// What a person gave as the reason for an answer.
    pub reason: Option<String>,
}

impl Ending {
    pub fn read(self) -> Result<onceward::Outcome> {
        match self.error {
            Some(error) => error.read().map(onceward::Outcome::Error),
            None => value(self.result.unwrap_or_default()).map(onceward::Outcome::Result),
        }
    }
}

impl From<onceward::Outcome> for Outcome {
    fn from(outcome: onceward::Outcome) -> Self {
        match outcome {
            onceward::Outcome::Result(result) => {
                let (result, histories) = outline_of(&result);
                let histories = Some(histories).filter(|it| !it.is_empty());
                Self { result: Some(result), histories, error: None, reason: None }
            }
            onceward::Outcome::Error(onceward::Failure { class, message, data, steps, .. }) => {
                let (data, steps) = (data.as_ref().map(text), steps.iter().map(|seq| seq.0 as i64).collect());
                let error = Some(Failure { name: class, message, data, steps });
                Self { result: None, histories: None, error, reason: None }
            }
        }
    }
}

impl From<Delivery> for Outcome {
    fn from(delivery: Delivery) -> Self {
        Self { reason: delivery.reason, ..delivery.outcome.into() }
    }
}

/// What a run is asked for with.
#[napi(object)]
pub struct Task {
    pub agent: String,
    pub input: String,
    pub queue: Option<String>,
    pub budget: Option<String>,
    pub qualified: Option<String>,
    pub namesakes: Option<Vec<String>>,
}

impl Task {
    pub fn read(self) -> Result<onceward_core::run::Task> {
        let budget = self.budget.as_deref().map(wire::parse).transpose().map_err(raise)?;
        let Self { agent, qualified, input, queue, .. } = self;
        Ok(onceward_core::run::Task { agent, qualified, input: value(input)?, queue, budget })
    }
}
