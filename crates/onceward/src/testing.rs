//! A kit for unit tests of agents: a throwaway store, virtual time, stubs, prepared answers and crashes.
//!
//! ```
//! use std::time::Duration;
//! use onceward::testing::Harness;
//! use onceward::{Agent, Context, Result};
//!
//! async fn reminder(cx: Context, _: ()) -> Result<String> {
//!     cx.sleep(Duration::from_secs(7 * 86_400)).await?;
//!     let to: String = cx.ask("recipient", "Whom shall I remind?", None).await?;
//!     cx.effect("email", to).run(|_, _| async { Ok("really sent".to_owned()) }).await
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<()> {
//! let mut harness = Harness::new().await?;
//! harness.answer("recipient", "accounts".into());
//! harness.stub("email", |_| "not really sent".into());
//! assert_eq!(harness.run(&Agent::new("reminder", reminder), ()).await?, "not really sent");
//! assert_eq!(harness.calls(), [("email".to_owned(), "accounts".into())]);
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::sdk::Probe;
use crate::{Agent, Clock, Context, Error, Json, Options, Result, Run, Runtime, WaitKind};

const RUN: &str = "test";

/// Runs one agent, under the id `test`, on the real engine.
pub struct Harness {
    runtime: Runtime,
    clock: Clock,
    probe: Arc<Probe>,
    answers: Vec<(String, Json)>,
    _folder: TempDir,
}

impl Harness {
    /// Makes a store that goes when the harness does.
    pub async fn new() -> Result<Self> {
        let folder =
            TempDir::new().map_err(|error| Error::Invalid(format!("there is no temporary folder: {error}")))?;
        let mut options = Options::new(folder.path().join("ledger.db").to_str())?;
        (options.clock, options.key_file) = (Clock::virtual_time(), None);
        let (clock, probe) = (options.clock.clone(), Arc::<Probe>::default());
        let runtime = Runtime::with(options).await?.probed(Arc::clone(&probe));
        Ok(Self { runtime, clock, probe, answers: Vec::new(), _folder: folder })
    }

    /// Has `stub`, a function of the arguments, stand in for the step or effect `name`.
    pub fn stub(&mut self, name: &str, stub: impl FnMut(Json) -> Json + Send + 'static) {
        self.probe.stubs.lock().insert(name.to_owned(), Box::new(stub));
    }

    /// Prepares the answer to the next question, or request for approval, of this name.
    pub fn answer(&mut self, name: &str, answer: Json) {
        self.answers.push((name.to_owned(), answer));
    }

    /// Makes the run die once `name` has next executed, before its outcome is recorded. `run` returns
    /// [`Error::Stopped`].
    pub fn crash_after(&mut self, name: &str) {
        *self.probe.crash_after.lock() = Some(name.to_owned());
    }

    /// Moves the clock on. Timers and pauses between attempts move it by themselves.
    pub fn advance(&self, span: Duration) {
        self.clock.advance(span);
    }

    /// The steps and effects that have executed, with their arguments. Replayed ones are not among them.
    pub fn calls(&self) -> Vec<(String, Json)> {
        self.probe.calls.lock().clone()
    }

    /// The run's handle.
    pub async fn handle(&self) -> Result<Run> {
        self.runtime.get(RUN).await
    }

    /// Starts or resumes the run, giving it the prepared answers as it asks.
    pub async fn run<I, O, F, R>(&mut self, agent: &Agent<'_, F>, input: I) -> Result<O>
    where
        I: Serialize + DeserializeOwned + Clone,
        O: Serialize + DeserializeOwned,
        F: Fn(Context, I) -> R,
        R: Future<Output = Result<O>>,
    {
        loop {
            let outcome = self.runtime.run(RUN, agent, input.clone()).await;
            let Err(Error::Waiting { waits, .. }) = &outcome else { return outcome };
            let mut questions = waits.iter().filter(|wait| wait.kind == WaitKind::Question);
            let prepared =
                questions.find_map(|wait| Some((wait, self.answers.iter().position(|(name, _)| *name == wait.name)?)));
            let Some((wait, at)) = prepared else { return outcome };
            self.handle().await?.answer(&wait.id, self.answers.remove(at).1).await?;
        }
    }
}
