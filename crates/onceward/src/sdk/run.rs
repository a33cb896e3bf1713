//! Looking after one run.

use onceward_core::run::{Amendment, Finding, ForkEffects};
use onceward_core::{Budget, Entry, Error, Json, Result, RunId, Seq, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use super::context::check_not_replayed;
use crate::Client;
use crate::operation::{self, Balance, Cancellation, Chunk, Difference, Moment, Rewound, RunView, Signalled, TreeNode};

/// A handle on one run.
#[derive(Clone)]
pub struct Run {
    pub(super) client: Client,
    pub(super) id: RunId,
}

impl Run {
    /// Its status, waits, latest checkpoint and outcome, as they are now.
    pub async fn describe(&self) -> Result<RunView> {
        self.client.execute(operation::Describe { run: self.id.clone(), at: None, calls: 0 }).await.map(|view| *view)
    }

    /// The same with its calls, as they stood `at` a moment or else now.
    pub async fn snapshot(&self, at: Option<Moment>) -> Result<RunView> {
        self.client.execute(operation::Describe { run: self.id.clone(), at, calls: usize::MAX }).await.map(|view| *view)
    }

    /// What differs between all that it had done `at` a moment, and what `other` had by the moment `to`. With no
    /// moment, that is now.
    pub async fn diff(&self, at: Option<Moment>, other: &Self, to: Option<Moment>) -> Result<Vec<Difference>> {
        self.client.execute(operation::Diff { run: self.id.clone(), at, other: other.id.clone(), to }).await
    }

    /// Waits for whoever drives it to finish it, or to find that it needs somebody else.
    pub async fn result<O: DeserializeOwned>(&self) -> Result<O> {
        codec::unwrap(
            self.client
                .outcome(&self.id, None)
                .await?
                .ok_or_else(|| Error::internal("a wait with no timeout ended without an outcome"))?,
        )
    }

    /// Up to `limit` of its entries from `from`. There may be fewer, and there are none only at the end.
    pub async fn entries(&self, from: Seq, limit: usize) -> Result<Vec<Entry>> {
        self.client.execute(operation::Entries { run: self.id.clone(), from, limit }).await
    }

    /// Says whether the effect behind the doubt `wait` happened.
    pub async fn settle<T: Serialize>(&self, wait: &str, finding: Finding<T>) -> Result<()> {
        let finding = match finding {
            Finding::Happened(result) => Finding::Happened(self.encode(&result)?),
            Finding::NotHappened => Finding::NotHappened,
            Finding::Unknown => Finding::Unknown,
        };
        self.client.execute(operation::Settle { run: self.id.clone(), wait: wait.to_owned(), finding }).await
    }

    /// Answers a question or an approval. If another answer has won, it is a [`Error::Conflict`] that says whose.
    pub async fn answer(&self, wait: &str, answer: impl Serialize) -> Result<()> {
        self.answering(wait, answer).await
    }

    /// Sends a signal, which is kept until the agent receives it. Sending it again with the same `key` does nothing.
    pub async fn signal(&self, name: &str, value: impl Serialize, key: Option<&str>) -> Result<Signalled> {
        if key.is_none() {
            check_not_replayed("Run::signal", "use Context::signal, or give it a key")?;
        }
        let (name, value, key) = (name.to_owned(), self.encode(&value)?, key.map(str::to_owned));
        self.client.execute(operation::Signal { run: self.id.clone(), name, value, key }).await
    }

    /// The next chunks of its stream after `cursor`, waiting for some. There are none only if it is over or, unless
    /// `follow` is set, if it needs somebody.
    pub async fn chunks(&self, cursor: u64, follow: bool) -> Result<Vec<Chunk>> {
        self.client.chunks(&self.id, cursor, follow).await
    }

    /// It and its descendants, each before its own children, as they stood `at` a moment or else now.
    pub async fn tree(&self, at: Option<Moment>) -> Result<Vec<TreeNode>> {
        self.client.execute(operation::Tree { run: self.id.clone(), at }).await
    }

    /// Adds to the nearest budget over it.
    pub async fn top_up(&self, more: Budget) -> Result<Balance> {
        check_not_replayed("Run::top_up", "call it in an effect")?;
        self.client.execute(operation::TopUp { run: self.id.clone(), more }).await
    }

    /// Lets its running calls finish, and starts no new one.
    pub async fn pause(&self, reason: Option<&str>) -> Result<()> {
        check_not_replayed("Run::pause", "call it in an effect")?;
        self.client.execute(operation::Pause { run: self.id.clone(), reason: reason.map(str::to_owned) }).await
    }

    /// Ends a pause.
    pub async fn resume(&self) -> Result<()> {
        check_not_replayed("Run::resume", "call it in an effect")?;
        self.client.execute(operation::Resume { run: self.id.clone(), keep_recorded: false }).await
    }

    /// Ends any pause, and lets the steps so far keep their results though their arguments have changed.
    pub async fn resume_keeping_recorded(&self) -> Result<()> {
        self.client.execute(operation::Resume { run: self.id.clone(), keep_recorded: true }).await
    }

    /// Queues a failed run again, even if it has acted on its failure, as by sending an apology. Those effects are
    /// returned as left behind: the same call gets the recorded result, and one with other arguments needs approval.
    pub async fn retry(&self) -> Result<Rewound> {
        check_not_replayed("Run::retry", "call it in an effect")?;
        self.client.execute(operation::Retry { run: self.id.clone() }).await
    }

    /// Ends it for good, with its descendants. No effect begins after this has returned.
    pub async fn cancel(&self, reason: Option<&str>) -> Result<Cancellation> {
        self.client.execute(operation::Cancel { run: self.id.clone(), reason: reason.map(str::to_owned) }).await
    }

    /// Applies a JSON Patch to the step's result or checkpoint at entry `at`, or else to the latest checkpoint. The run
    /// goes on from there.
    pub async fn edit(&self, at: Option<Seq>, patch: Json) -> Result<Rewound> {
        check_not_replayed("Run::edit", "call it in an effect")?;
        self.client.execute(operation::Edit { run: self.id.clone(), at, amendment: Amendment::Patch(patch) }).await
    }

    /// Describes a new run, `id`, that goes on from one of this run's entries.
    pub fn fork<'a>(&'a self, id: &'a str) -> Fork<'a> {
        Fork { parent: self, id, at: None, amendment: Ok(None), effects: ForkEffects::default() }
    }

    pub(super) fn encode(&self, value: &impl Serialize) -> Result<Value> {
        codec::encode(value, &self.client.options().limits)
    }
}

/// A fork, being described. See [`Run::fork`].
#[must_use = "a fork does not exist until it is created"]
pub struct Fork<'a> {
    parent: &'a Run,
    id: &'a str,
    at: Option<Moment>,
    amendment: Result<Option<Amendment>>,
    effects: ForkEffects,
}

impl Fork<'_> {
    /// The entry to go on from. By default the last, or the latest checkpoint if that is being changed.
    pub fn at(self, seq: Seq) -> Self {
        Self { at: Some(Moment::Seq(seq)), ..self }
    }

    /// Gives the question at that entry this answer.
    pub fn answer(self, answer: impl Serialize) -> Self {
        Self { amendment: self.parent.encode(&answer).map(Amendment::Answer).map(Some), ..self }
    }

    /// Gives the step at that entry this result.
    pub fn result(self, result: impl Serialize) -> Self {
        Self { amendment: self.parent.encode(&result).map(Amendment::Result).map(Some), ..self }
    }

    /// Replaces the checkpoint in force at that entry.
    pub fn state(self, state: impl Serialize) -> Self {
        Self { amendment: self.parent.encode(&state).map(Amendment::State).map(Some), ..self }
    }

    /// Applies a JSON Patch to that step's result or that checkpoint.
    pub fn patch(self, patch: Json) -> Self {
        Self { amendment: Ok(Some(Amendment::Patch(patch))), ..self }
    }

    /// Lets new effects fire without approval.
    pub fn live(self) -> Self {
        Self { effects: ForkEffects { live: true, ..self.effects }, ..self }
    }

    /// Makes this a revert: when it is run, it first undoes the later effects that can be undone, newest first.
    pub fn undoing(self) -> Self {
        Self { effects: ForkEffects { undo: true, ..self.effects }, ..self }
    }

    /// Queues the fork. Returns it, with the effects that it leaves behind.
    pub async fn create(self) -> Result<(Run, Rewound)> {
        let Self { parent: Run { client, id: run }, id, at, amendment, effects } = self;
        check_not_replayed("Run::fork", "call it in an effect")?;
        let new = client.run_id(id)?;
        let fork =
            operation::Fork { run: run.clone(), new: new.clone(), at, amendment: amendment?, effects, dry_run: false };
        Ok((Run { client: client.clone(), id: new }, client.execute(fork).await?))
    }
}
