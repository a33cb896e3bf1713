//! Tokens for browsers.

use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward_core::Result;

use super::Runtime;
use super::context::check_not_replayed;
use crate::operation::{MakeToken, TokenView};

impl Runtime {
    /// Makes a short-lived credential for the run or conversation `id`, which a browser can hold. It `can` do some of
    /// `"read"`, `"send"` and `"answer"`. Tokens are never stored.
    ///
    /// ```
    /// use std::time::Duration;
    /// # use onceward::{Conversation, Result, Runtime};
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
    /// # let chat = Conversation::new("chat", |_, (), text: String| async { Ok(((), text)) });
    /// runtime.conversation("c-7", &chat)?.open().await?;
    /// let made = runtime.token("c-7", ["read", "send"]).expires(Duration::from_secs(600)).await?;
    /// let header = format!("Authorization: Bearer {}", made.token);
    /// # Ok(())
    /// # }
    /// ```
    pub fn token<'a>(&'a self, id: &'a str, can: impl IntoIterator<Item = impl Into<String>>) -> NewToken<'a> {
        NewToken {
            runtime: self,
            id,
            can: can.into_iter().map(Into::into).collect(),
            expires: None,
            wait: None,
            by: None,
        }
    }
}

/// A token, being described. Await it to make it. See [`Runtime::token`].
#[must_use = "a token is not made until it is awaited"]
pub struct NewToken<'a> {
    runtime: &'a Runtime,
    id: &'a str,
    can: Vec<String>,
    expires: Option<Duration>,
    wait: Option<String>,
    by: Option<String>,
}

impl NewToken<'_> {
    /// How long it works for.
    pub fn expires(self, after: Duration) -> Self {
        Self { expires: Some(after), ..self }
    }

    /// The one question that it can answer.
    pub fn wait(self, wait: impl Into<String>) -> Self {
        Self { wait: Some(wait.into()), ..self }
    }

    /// The person in whose name it answers.
    pub fn by(self, name: impl Into<String>) -> Self {
        Self { by: Some(name.into()), ..self }
    }
}

impl<'a> IntoFuture for NewToken<'a> {
    type Output = Result<TokenView>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { runtime, id, can, expires, wait, by } = self;
        Box::pin(async move {
            check_not_replayed(
                "Runtime::token",
                "make it inside the effect that sends it, so that it is not recorded",
            )?;
            let (client, expires) = (runtime.client(), expires.map(Into::into));
            client.execute(MakeToken { run: client.run_id(id)?, can, expires, wait, by }).await
        })
    }
}
