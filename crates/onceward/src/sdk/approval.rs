//! The terms of an approval, and answers that say who gives them and why.

use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward_core::run::ApprovalTerms;
use onceward_core::{Error, Result, Value};
use serde::Serialize;

use super::Run;
use crate::operation::Answer;

/// Has an effect wait for a person, on these terms. Give it to [`Effect::approval`](crate::Effect::approval).
///
/// ```
/// use std::time::Duration;
/// use onceward::{Agent, Approval, Context, Error, Result, Runtime};
///
/// async fn refund(cx: Context, cents: u64) -> Result<String> {
///     let hour = Duration::from_secs(3600);
///     let approval = Approval::when(cents > 5000).timeout(24 * hour).remind([4 * hour]).approvers(["finance"]);
///     match cx.effect("refund", cents).approval(approval).run(|_, _| async { Ok(()) }).await {
///         Ok(()) => Ok("refunded".to_owned()),
///         Err(Error::Expired(_)) => Ok("nobody answered".to_owned()),
///         Err(error @ Error::Denied(_)) => Ok(format!("refused: {}", error.denial_reason().unwrap_or("no reason"))),
///         Err(error) => Err(error),
///     }
/// }
///
/// # #[tokio::main]
/// # async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
/// let agent = Agent::new("refund", refund);
/// let Err(Error::Waiting { waits, .. }) = runtime.run("r-1", &agent, 9000).await else { panic!("it must wait") };
/// runtime.get("r-1").await?.answering(&waits[0].id, false).by("finance").reason("it was delivered").await?;
/// assert_eq!(runtime.run("r-1", &agent, 9000).await?, "refused: it was delivered");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "an approval does nothing until it is given to an effect"]
pub struct Approval {
    is_needed: bool,
    terms: ApprovalTerms,
    names_approvers: bool,
}

impl Approval {
    /// One that every call needs.
    pub fn always() -> Self {
        Self::when(true)
    }

    /// One that this call needs only if `needed`. The terms also hold if Onceward itself asks, as it does in a fork.
    pub fn when(needed: bool) -> Self {
        Self { is_needed: needed, terms: ApprovalTerms::default(), names_approvers: false }
    }

    /// How long people have to answer. After that the effect is [`Error::Expired`], and can never be approved.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.timeout = Some(timeout.into());
        self
    }

    /// How long after asking each `run.reminder` event is due.
    pub fn remind(mut self, after: impl IntoIterator<Item = Duration>) -> Self {
        self.terms.remind = after.into_iter().map(Into::into).collect();
        self
    }

    /// The names of the keys that may answer. By default, any key that may answer questions.
    pub fn approvers(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        (self.terms.approvers, self.names_approvers) = (names.into_iter().map(Into::into).collect(), true);
        self
    }

    /// Whether it is needed, and its terms.
    pub(super) fn checked(self) -> Result<(bool, ApprovalTerms)> {
        if self.names_approvers && self.terms.approvers.is_empty() {
            let why = "approvers is empty, so nobody could answer; name some, or leave it out to let anybody";
            return Err(Error::Invalid(why.to_owned()));
        }
        self.terms.check().map(|()| (self.is_needed, self.terms))
    }
}

impl From<bool> for Approval {
    fn from(needed: bool) -> Self {
        Self::when(needed)
    }
}

impl Run {
    /// Like [`answer`](Self::answer), but it can say who answers and why. See [`Approval`] for an example.
    pub fn answering<'a>(&'a self, wait: &'a str, answer: impl Serialize) -> Answering<'a> {
        Answering { run: self, wait, answer: self.encode(&answer), by: None, reason: None }
    }
}

/// An answer, being described. Await it to give it.
#[must_use = "an answer is not given until it is awaited"]
pub struct Answering<'a> {
    run: &'a Run,
    wait: &'a str,
    answer: Result<Value>,
    by: Option<String>,
    reason: Option<String>,
}

impl Answering<'_> {
    /// On whose behalf it is given. Only an operator can answer for a named approver in this way.
    pub fn by(self, name: impl Into<String>) -> Self {
        Self { by: Some(name.into()), ..self }
    }

    /// Why. It goes on the ledger, and the agent gets a denial's from [`Error::denial_reason`].
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }
}

impl<'a> IntoFuture for Answering<'a> {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'a, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { run, wait, answer, by, reason } = self;
        Box::pin(async move {
            run.client
                .execute(Answer {
                    run: run.id.clone(),
                    wait: wait.to_owned(),
                    answer: answer?,
                    by,
                    reason,
                    from_chat: None,
                })
                .await
        })
    }
}
