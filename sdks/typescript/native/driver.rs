//! The driver, and what is declared about the calls that it opens.

use std::path::Path;
use std::sync::Arc;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, CallOptions, CallSpec, Policy, WaitPolicy};
use onceward::operation::wire;
use onceward::{Breaker, Error, model};
use onceward_core::run::{ApprovalTerms, CallKind, EffectPolicy, Pairing, StepPolicy};
use onceward_core::{Millis, RunId, Timestamp};

use crate::call::Call;
use crate::history::{Named, outlined};
use crate::memory::Write;
use crate::op::{Op, begin, spawn, tasks};
use crate::values::{Ending, Outcome, Task, raise, text, value};

#[napi]
#[derive(Default)]
pub struct Place(pub(crate) driver::Place);

#[napi]
impl Place {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    #[napi]
    pub fn scope(&self, name: String) -> Self {
        Self(self.0.scope(&name))
    }

    #[napi]
    pub fn strand(&self, name: String) -> Self {
        Self(self.0.strand(&name))
    }
}

/// What is declared about a call. Whatever is left out takes the core's default.
#[napi(object)]
pub struct Declared {
    pub kind: String,
    pub retries: Option<u32>,
    pub backoff: Option<i64>,
    pub timeout: Option<i64>,
    pub keyed: Option<i64>,
    pub keep: Option<bool>,
    pub lookup: Option<bool>,
    pub undoable: Option<bool>,
    pub once: Option<String>,
    pub approval: Option<bool>,
    pub approval_terms: Option<Approving>,
    pub cost: Option<String>,
    pub request: Option<String>,
    pub breaker: Option<(String, u32, i64)>,
    pub max_repeats: Option<u32>,
    pub schema: Option<String>,
    pub deadline: Option<i64>,
    pub length: Option<u32>,
    pub limit: Option<u32>,
    pub upgrade_to: Option<u32>,
    pub qualified: Option<String>,
    pub namesakes: Option<Vec<String>>,
    pub returns: Option<String>,
    pub builtin: Option<bool>,
}

/// The terms of an approval.
#[napi(object)]
pub struct Approving {
    pub timeout: Option<i64>,
    pub remind: Vec<i64>,
    pub approvers: Vec<String>,
}

impl From<Approving> for ApprovalTerms {
    fn from(Approving { timeout, remind, approvers }: Approving) -> Self {
        let millis = |ms: i64| Millis(ms as u64);
        Self { timeout: timeout.map(millis), remind: remind.into_iter().map(millis).collect(), approvers }
    }
}

#[napi]
pub fn check_approval(terms: Approving) -> Result<()> {
    ApprovalTerms::from(terms).check().map_err(raise)
}

/// What is [`Declared`], read once for many calls.
#[napi]
pub struct Terms(Policy, Pairing, pub(crate) CallOptions);

#[napi]
impl Terms {
    #[napi(constructor)]
    pub fn new(it: Declared) -> Result<Self> {
        let millis = |ms: Option<i64>| ms.map(|ms| Millis(ms as u64));
        let wait = |kind| {
            let schema = value(it.schema.clone().unwrap_or("{}".to_owned()))?;
            Result::Ok(Policy::Wait(WaitPolicy { kind, schema, deadline: it.deadline.map(|ms| Timestamp(ms as u64)) }))
        };
        let policy = match it.kind.as_str() {
            "step" => {
                let backoff = millis(it.backoff).unwrap_or(StepPolicy::default().backoff);
                Policy::Step(StepPolicy { retries: it.retries.unwrap_or_default(), backoff })
            }
            "effect" => {
                let mut policy = EffectPolicy { lookup: it.lookup == Some(true), ..EffectPolicy::default() };
                policy.retries = it.retries.unwrap_or(policy.retries);
                policy.backoff = millis(it.backoff).unwrap_or(policy.backoff);
                policy.terms.timeout_ms = millis(it.timeout).unwrap_or(policy.terms.timeout_ms);
                (policy.terms.keyed_ms, policy.terms.undoable) = (millis(it.keyed), it.undoable == Some(true));
                Policy::Effect { policy, once: it.once.clone(), approval: it.approval == Some(true) }
            }
            "question" => wait(CallKind::Question)?,
            "signal" => wait(CallKind::Signal)?,
            "timer" => wait(CallKind::Timer)?,
            "map" => Policy::Map { len: it.length.unwrap_or(0).into(), limit: it.limit.unwrap_or(0) as usize },
            _ => Policy::Loop,
        };
        let unless_upgraded = if it.keep == Some(true) { Pairing::Keep } else { Pairing::Exact };
        let mut options = CallOptions::default();
        options.cost = it.cost.as_deref().map(wire::parse).transpose().map_err(raise)?;
        if let Some(request) = &it.request {
            options.model = Some(Arc::new(wire::parse::<model::Request>(request).map_err(raise)?));
        }
        options.breaker =
            it.breaker.map(|(name, failures, ms)| Breaker::new(name).opening(failures, Millis(ms as u64).into()));
        options.approval_terms = it.approval_terms.map(Into::into).unwrap_or_default();
        options.max_repeats = it.max_repeats.or(options.max_repeats).filter(|most| *most > 0);
        (options.qualified, options.namesakes) = (it.qualified, it.namesakes.unwrap_or_default());
        (options.returns, options.is_builtin) = (it.returns.map(value).transpose()?, it.builtin == Some(true));
        Ok(Self(policy, it.upgrade_to.map_or(unless_upgraded, Pairing::Upgrade), options))
    }

    #[napi(getter)]
    pub fn timeout(&self) -> Option<i64> {
        if let Policy::Effect { policy, .. } = &self.0 { Some(policy.terms.timeout_ms.0 as i64) } else { None }
    }
}

#[napi(object, object_from_js = false)]
pub struct Undo {
    pub place: Place,
    pub name: String,
    pub qualified: Option<String>,
    pub args: String,
    pub outcome: Outcome,
}

#[napi]
pub struct Driver(Arc<driver::Driver>);

impl From<driver::Driver> for Driver {
    fn from(driver: driver::Driver) -> Self {
        Self(Arc::new(driver))
    }
}

/// A worker thread that is ended drops its objects, and the wait for the halt must not then keep the lease.
impl Drop for Driver {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Driver {
    fn open(&self, place: &Place, spec: onceward::Result<CallSpec>) -> Result<Call> {
        let _inside = tasks()?.enter();
        spec.and_then(|spec| self.0.call(&place.0, spec)).map(Call::from).map_err(raise)
    }
}

#[napi]
impl Driver {
    #[napi(getter)]
    pub fn run(&self) -> String {
        self.0.run().to_string()
    }

    #[napi(getter)]
    pub fn agent(&self) -> String {
        self.0.agent().to_owned()
    }

    #[napi(getter)]
    pub fn qualified(&self) -> Option<String> {
        self.0.qualified().map(str::to_owned)
    }

    #[napi(getter)]
    pub fn epoch(&self) -> i64 {
        self.0.epoch().0 as i64
    }

    #[napi]
    pub fn input(&self) -> String {
        text(self.0.input())
    }

    #[napi]
    pub fn undos(&self) -> Vec<Undo> {
        let undo = |it: &onceward::operation::EffectView| Undo {
            place: Place(driver::Place::undoing(it)),
            name: it.name.clone(),
            qualified: it.qualified.clone(),
            args: text(&it.args),
            outcome: it.outcome.clone().into(),
        };
        self.0.undos().iter().map(undo).collect()
    }

    #[napi]
    pub fn now(&self) -> i64 {
        self.0.now().0 as i64
    }

    #[napi]
    pub fn call(&self, place: &Place, terms: &Terms, name: String, args: String, named: Named<'_>) -> Result<Call> {
        let args = outlined(args, named, &onceward::Limits::CEILING)?;
        let (policy, pairing, options) = (terms.0.clone(), terms.1, terms.2.clone());
        self.open(place, Ok(CallSpec { name, args, ordered: true, pairing, policy, options }))
    }

    #[napi]
    pub fn spawn(&self, place: &Place, task: Task) -> Result<Call> {
        let namesakes = task.namesakes.clone().unwrap_or_default();
        self.open(place, Ok(CallSpec::spawn(task.read()?, namesakes, true)))
    }

    #[napi]
    pub fn signal(&self, place: &Place, run: String, name: String, sent: String) -> Result<Call> {
        let sent = value(sent)?;
        self.open(place, RunId::new(&run, self.0.limits()).and_then(|run| CallSpec::signal(run, &name, sent, true)))
    }

    #[napi]
    pub fn remember(&self, place: &Place, write: Write) -> Result<Call> {
        self.open(place, CallSpec::remember(write.read()?, self.0.limits(), true))
    }

    #[napi]
    pub fn conversation(&self, place: &Place, state: String) -> Result<Call> {
        self.open(place, Ok(CallSpec::conversation(value(state)?, true)))
    }

    #[napi]
    pub fn join(&self, place: &Place, run: String) -> Result<Call> {
        self.open(place, RunId::new(&run, self.0.limits()).and_then(|run| CallSpec::join(&run, true)))
    }

    #[napi]
    pub fn first(&self, place: &Place, branches: u32) -> Result<Call> {
        self.open(place, CallSpec::first(branches.into(), true))
    }

    #[napi]
    pub fn timer(&self, place: &Place, origin: String, span: i64) -> Result<Call> {
        self.0.timer(&place.0, &origin, Millis(span.max(0) as u64).into()).map(Call::from).map_err(raise)
    }

    #[napi]
    pub fn stalled<'e>(&self, env: &'e Env) -> Result<Op<'e, i64>> {
        let driver = Arc::clone(&self.0);
        begin(env, async move { driver.stalled().await.map(|progress| progress as i64) })
    }

    #[napi]
    pub fn idle(&self, progress: i64, is_idle: bool) {
        self.0.idle(progress as u64, is_idle);
    }

    #[napi]
    pub fn workspace<'e>(&self, env: &'e Env, folder: String, ignore: Vec<String>) -> Result<Op<'e, String>> {
        let driver = Arc::clone(&self.0);
        spawn(env, async move { Ok(driver.workspace(Path::new(&folder), &ignore).await?.display().to_string()) })
    }

    #[napi]
    pub fn hand_off<'e>(&self, env: &'e Env, task: Task) -> Result<Op<'e, ()>> {
        let (driver, task) = (Arc::clone(&self.0), task.read()?);
        spawn(env, async move { driver.hand_off(task).await })
    }

    #[napi]
    pub fn drain<'e>(&self, env: &'e Env) -> Result<Op<'e, ()>> {
        let driver = Arc::clone(&self.0);
        begin(env, async move { driver.drain().await })
    }

    #[napi]
    pub fn finish<'e>(&self, env: &'e Env, outcome: Ending) -> Result<Op<'e, ()>> {
        let (driver, outcome) = (Arc::clone(&self.0), outcome.read()?);
        spawn(env, async move { driver.finish(outcome).await })
    }

    #[napi]
    pub fn rest<'e>(&self, env: &'e Env, is_idle: bool) -> Result<Op<'e, bool>> {
        let driver = Arc::clone(&self.0);
        spawn(env, async move { driver.rest(is_idle).await })
    }

    #[napi]
    pub fn stop(&self) {
        self.0.stop();
    }

    #[napi]
    pub fn blame(&self, why: String) {
        self.0.blame(&why);
    }

    #[napi]
    pub fn halted<'e>(&self, env: &'e Env) -> Result<Op<'e, ()>> {
        let driver = Arc::clone(&self.0);
        begin(env, async move {
            driver.halted().await;
            Ok(())
        })
    }

    #[napi]
    pub fn release<'e>(&self, env: &'e Env) -> Result<Op<'e, ()>> {
        let driver = Arc::clone(&self.0);
        spawn(env, async move { Err::<(), Error>(driver.release().await) })
    }
}
