//! The agent's handle on its own run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use onceward_core::run::Pairing;
use onceward_core::{Error, Limits, Outcome, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::{Fault, codec};
use crate::driver::{Call, CallSpec, Delivery, Driver, Place, Policy};
use crate::random;

tokio::task_local! {
    /// Set while a step's or an effect's function runs.
    static EXECUTING: ();
}

/// Makes recorded calls. Cloning is cheap, and clones may go to other tasks.
#[derive(Clone)]
pub struct Context {
    pub(super) driver: Arc<Driver>,
    pub(super) place: Place,
}

impl Context {
    /// A context whose calls are counted apart from all others. Tasks that await unrecorded things need one each in
    /// order to make identical calls.
    pub fn scope(&self, name: &str) -> Self {
        self.at(self.place.scope(name))
    }

    /// The time, recorded.
    pub async fn now(&self) -> Result<SystemTime> {
        self.step("onceward.now", ()).run(|()| async { Ok(SystemTime::now()) }).await
    }

    /// A random UUID, recorded.
    pub async fn uuid(&self) -> Result<Uuid> {
        self.step("onceward.uuid", ()).run(|()| async { Ok(random::uuid()?) }).await
    }

    /// A random number from 0 up to 1, recorded.
    pub async fn random(&self) -> Result<f64> {
        let draw = |()| async { Ok((u64::from_le_bytes(random::bytes()?) >> 11) as f64 / (1u64 << 53) as f64) };
        self.step("onceward.random", ()).run(draw).await
    }

    pub(super) fn at(&self, place: Place) -> Self {
        Self { driver: Arc::clone(&self.driver), place }
    }

    pub(super) fn limits(&self) -> &Limits {
        self.driver.limits()
    }

    pub(super) fn open(&self, name: &str, args: &impl Serialize, pairing: Pairing, policy: Policy) -> Result<Pending> {
        if is_executing() {
            return Err(Error::Invalid(format!("{name} is called inside a step or an effect; call it from the agent")));
        }
        let spec = CallSpec {
            name: name.to_owned(),
            args: codec::encode(args, self.limits())?,
            ordered: true,
            pairing,
            policy,
        };
        Ok(Pending { call: Arc::new(self.driver.call(&self.place, spec)?), answered: false })
    }
}

pub(super) fn is_executing() -> bool {
    EXECUTING.try_with(|()| ()).is_ok()
}

/// Runs a user's function for no longer than `timeout`.
pub(super) async fn execute<T>(
    timeout: Option<Duration>,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let work = EXECUTING.scope((), work);
    match timeout {
        Some(timeout) => tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(Fault::timed_out(timeout))),
        None => work.await,
    }
}

/// A call that the agent awaits. Dropping the future that holds it is how Rust cancels.
pub(super) struct Pending {
    pub(super) call: Arc<Call>,
    answered: bool,
}

impl Pending {
    /// Hands the agent a recorded outcome.
    pub(super) async fn deliver<T: DeserializeOwned>(self, delivery: Delivery) -> Result<T> {
        let outcome = match delivery.outcome {
            Outcome::Error(failure) => Err(failure.into()),
            Outcome::Result(value) => Ok(self.decode(&value).await?),
        };
        self.answer(outcome).await
    }

    /// Reads a recorded value. If today's type does not fit it, the run has diverged.
    pub(super) async fn decode<T: DeserializeOwned>(&self, value: &onceward_core::Value) -> Result<T> {
        let why = match codec::decode(value) {
            Ok(value) => return Ok(value),
            Err(error) => error.to_string(),
        };
        Err(self.call.diverge(&why).await)
    }

    pub(super) async fn answer<T>(mut self, outcome: Result<T>) -> Result<T> {
        // Two outcomes must never become ready in one poll, or `select!` could pick either.
        tokio::task::yield_now().await;
        self.answered = true;
        outcome
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.answered { self.call.close() } else { self.call.cancel() }
    }
}
