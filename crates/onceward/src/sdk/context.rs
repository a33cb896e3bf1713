//! The agent's handle on its own run.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use onceward_core::run::{Attempt, Missed, Pairing};
use onceward_core::{Error, Json, Limits, Outcome, Result, Usage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::registry::Descendants;
use super::tasks::Tasks;
use super::undo::Undos;
use super::{Fault, Probe, codec, defaults};
use crate::driver::unwatched;
use crate::driver::{
    Call, CallOptions, CallSpec, Delivery, Driver, Execution, Idleness, Place, Policy, Reply, Request,
};
use crate::{Client, random};

tokio::task_local! {
    /// Set while a step's or an effect's function runs.
    static EXECUTING: Option<(Execution, Limits)>;
    /// Set while an agent's function runs.
    pub(super) static IN_AGENT: ();
    /// The runs that the current code is inside, outermost first.
    pub(super) static RUNS: Arc<[RunAddress]>;
}

/// A run's id, with something that tells its runtime from others.
pub(super) type RunAddress = (usize, onceward_core::RunId);

/// Makes recorded calls. Cloning is cheap, and clones may go to other tasks.
#[derive(Clone)]
pub struct Context {
    pub(super) driver: Arc<Driver>,
    pub(super) client: Client,
    pub(super) place: Place,
    pub(super) undos: Arc<Undos>,
    pub(super) probe: Option<Arc<Probe>>,
    pub(super) descendants: Option<Arc<Descendants>>,
    pub(super) idleness: Arc<Idleness>,
    /// Shared by the contexts of one agent, turn or item.
    pub(super) tasks: Arc<Tasks>,
    /// In a conversation's turn, what the turns since the last one that completed have left.
    pub(super) missed: Option<Arc<Missed>>,
}

impl Context {
    /// A context whose calls are counted apart from all others. Tasks that await unrecorded things need one each in
    /// order to make identical calls.
    pub fn scope(&self, name: &str) -> Self {
        self.at(self.place.scope(name))
    }

    /// Has `folder` snapshotted with each outcome and checkpoint, and returns where the run is to work. That is a new
    /// folder, which holds the latest snapshot, if the run has been forked, edited or moved to another machine. So give
    /// calls relative names, and never this path. `ignore` has patterns as in `.gitignore`.
    pub async fn workspace(&self, folder: impl AsRef<Path>, ignore: &[String]) -> Result<PathBuf> {
        check_in_agent("workspace")?;
        self.driver.workspace(folder.as_ref(), ignore).await
    }

    /// The time, recorded.
    pub async fn now(&self) -> Result<SystemTime> {
        self.builtin("onceward.now", ())
            .run(|()| async { Ok(SystemTime::UNIX_EPOCH + Duration::from_millis(self.driver.now().0)) })
            .await
    }

    /// A random UUID, recorded.
    pub async fn uuid(&self) -> Result<Uuid> {
        self.builtin("onceward.uuid", ()).run(|()| async { Ok(random::uuid()?) }).await
    }

    /// A random number from 0 up to 1, recorded.
    pub async fn random(&self) -> Result<f64> {
        let draw = |()| async { Ok((u64::from_le_bytes(random::bytes()?) >> 11) as f64 / (1u64 << 53) as f64) };
        self.builtin("onceward.random", ()).run(draw).await
    }

    /// The id of the run, recorded. A fork that comes after this call is given its parent's.
    pub async fn run_id(&self) -> Result<String> {
        self.builtin("onceward.run_id", ()).run(|()| async { Ok(self.driver.run().to_string()) }).await
    }

    /// Adds a chunk to the run's stream, once however often the run is replayed. Inside a call, use [`emit`].
    pub async fn emit(&self, value: impl Serialize + Clone) -> Result<()> {
        self.builtin("onceward.emit", value).run(|value| std::future::ready(emit(value).map_err(Fault::from))).await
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
        call: &Call,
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
            None => execute(Some((call.execution()?, *self.limits())), timeout, work)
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
        self.open_with(name, args, pairing, policy, CallOptions::default())
    }

    pub(super) fn open_with(
        &self,
        name: &str,
        args: &impl Serialize,
        pairing: Pairing,
        policy: Policy,
        options: CallOptions,
    ) -> Result<Pending> {
        let spec = CallSpec::new(name, codec::encode(args, self.limits())?, true, policy);
        self.make_with(CallSpec { pairing, options, ..spec }, args)
    }

    /// Makes a call whose arguments are the encoding of `args`.
    pub(super) fn make_with(&self, spec: CallSpec, args: &impl Serialize) -> Result<Pending> {
        self.make(spec).inspect(|pending| pending.call.compare_loosely(|| defaults::marked(args, self.limits())))
    }

    pub(super) fn make(&self, spec: CallSpec) -> Result<Pending> {
        check_in_agent(&spec.name)?;
        let call = Arc::new(self.driver.call(&self.place, spec)?);
        Ok(Pending { call, answered: false, _open: self.tasks.note_call() })
    }
}

/// Where a step's or an effect's function is written, such as `shop::crm:Crm::get` for a closure in that method. The
/// compiler does not promise to keep such names, and one that changes is taken for a function that has moved.
pub(super) fn qualified_name<F>(_: &F) -> Option<String> {
    let name = std::any::type_name::<F>().trim_start_matches(['&', '<']).trim_start_matches("mut ");
    let path: Vec<_> = name.split("::").filter(|part| !part.starts_with('{')).collect();
    let is_a_type = |part: &&str| part.starts_with(char::is_uppercase);
    let (module, within) = path.split_at(path.iter().position(is_a_type).unwrap_or(path.len().checked_sub(1)?));
    Some(format!("{:.200}:{:.200}", module.join("::"), within.join("::")))
}

pub(super) fn is_executing() -> bool {
    EXECUTING.try_with(|_| ()).is_ok()
}

/// Refuses `what` in an agent's own code, which runs again at every replay. `instead` says what to do.
pub(crate) fn check_not_replayed(what: &str, instead: &str) -> Result<()> {
    match IN_AGENT.try_with(|()| ()).is_ok() && !is_executing() {
        true => {
            Err(Error::Invalid(format!("{what} is called in an agent, and each replay would repeat it; {instead}")))
        }
        false => Ok(()),
    }
}

pub(super) fn check_in_agent(name: &str) -> Result<()> {
    match is_executing() {
        true => Err(Error::Invalid(format!("{name} is called inside a step or an effect; call it from the agent"))),
        false => Ok(()),
    }
}

fn execution(name: &str) -> Result<(Execution, Limits)> {
    let found = EXECUTING.try_with(Clone::clone).ok().flatten();
    found.ok_or_else(|| Error::Invalid(format!("{name} was called outside the task of a step or an effect")))
}

impl Execution {
    /// The attempt at a step or an effect whose function is calling this.
    pub fn current() -> Result<Self> {
        execution("this").map(|(execution, _)| execution)
    }
}

/// Inside a step or an effect, adds a chunk to the run's stream. It does not wait for that to be synced.
pub fn emit(value: impl Serialize) -> Result<()> {
    let (execution, limits) = execution("emit")?;
    execution.emit(codec::encode(&value, &limits)?)
}

/// Inside a step or an effect, adds to what this attempt has used. That takes the place of its declared cost.
pub fn spend(usage: Usage) -> Result<()> {
    execution("spend").map(|(execution, _)| execution.spend(usage))
}

/// Runs the function of a step that is called inside another call, where it is not recorded but its cost counts.
pub(super) async fn execute_inside<T, F: Future<Output = Result<T, Fault>>>(
    name: &str,
    options: CallOptions,
    args: onceward_core::Value,
    work: impl FnOnce() -> F,
) -> Result<T> {
    let Some((outer, limits)) = execution(name).ok().filter(|_| options.cost.is_some() || options.model.is_some())
    else {
        return work().await.map_err(Fault::unrecorded);
    };
    let inner = outer.enter(name, options, args).await?;
    execute(Some((inner, limits)), None, work).await.map_err(Fault::unrecorded)
}

/// Runs a user's function for no longer than `timeout`.
pub(super) async fn execute<T, F: Future<Output = Result<T, Fault>>>(
    execution: Option<(Execution, Limits)>,
    timeout: Option<Duration>,
    work: impl FnOnce() -> F,
) -> Result<T, Fault> {
    let work = EXECUTING.sync_scope(execution.clone(), work);
    let work = EXECUTING.scope(execution, work);
    // What a call's function awaits is that call's business, and not its agent's.
    unwatched(async {
        let Some(timeout) = timeout else { return work.await };
        tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(Fault::timed_out(timeout)))
    })
    .await
}

/// Makes a request about a step or an effect, and sees to the replies that need no function to be called.
pub(super) async fn follow(call: &Call, mut request: Request) -> Result<Reply> {
    loop {
        match call.ask(request).await? {
            Reply::Warn(notice) => tracing::warn!("{notice}"),
            Reply::Yield => tokio::task::yield_now().await,
            reply => return Ok(reply),
        }
        request = Request::Next;
    }
}

/// A call that the agent awaits. Dropping the future that holds it is how Rust cancels.
pub(super) struct Pending {
    pub(super) call: Arc<Call>,
    answered: bool,
    _open: Arc<()>,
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
        unwatched(tokio::task::yield_now()).await;
        self.answered = true;
        outcome
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.answered { self.call.close() } else { self.call.cancel() }
    }
}
