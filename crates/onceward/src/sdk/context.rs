//! The agent's handle on its own run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use onceward_core::run::{Attempt, Pairing};
use onceward_core::{Error, Json, Limits, Outcome, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::undo::Undos;
use super::{Fault, Probe, codec};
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
    pub(super) undos: Arc<Undos>,
    pub(super) probe: Option<Arc<Probe>>,
}

impl Context {
    /// A context whose calls are counted apart from all others. Tasks that await unrecorded things need one each in
    /// order to make identical calls.
    pub fn scope(&self, name: &str) -> Self {
        self.at(self.place.scope(name))
    }

    /// The time, recorded.
    pub async fn now(&self) -> Result<SystemTime> {
        self.step("onceward.now", ())
            .run(|()| async { Ok(SystemTime::UNIX_EPOCH + Duration::from_millis(self.driver.now().0)) })
            .await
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
        Self { place, ..self.clone() }
    }

    pub(super) fn limits(&self) -> &Limits {
        self.driver.limits()
    }

    /// Makes one attempt at a step or an effect. `work` is not started if a test has a stub for it.
    pub(super) async fn attempt<T, F>(
        &self,
        name: &str,
        args: Option<Json>,
        timeout: Option<Duration>,
        work: impl FnOnce() -> F,
    ) -> Result<Attempt>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Fault>>,
    {
        let stubbed = self.probe.as_ref().zip(args).and_then(|(probe, args)| probe.before(name, args, self.limits()));
        let attempt = match stubbed {
            Some(attempt) => attempt,
            None => execute(timeout, work())
                .await
                .map_or_else(|Fault(it)| it, |result| codec::returned(&result, self.limits())),
        };
        let crashes = self.probe.as_ref().is_some_and(|probe| probe.crashes_after(name, &self.driver));
        if crashes { Err(Error::Stopped) } else { Ok(attempt) }
    }

    /// A call's arguments, if a test is watching.
    pub(super) fn shown(&self, args: &impl Serialize) -> Option<Json> {
        self.probe.as_ref().and_then(|_| serde_json::to_value(args).ok())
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

    /// Hands the agent an error out of a map or a loop.
    pub(super) async fn fail<T>(self, error: Error) -> Result<T> {
        self.call.raising().await?;
        self.answer(Err(error)).await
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
