//! Sending a conversation its messages, and reading the replies.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward_core::run::WhenBusy;
use onceward_core::{Error, Json, Outcome, Result, RunId, Seq, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinHandle;

use super::context::check_not_replayed;
use super::registry::Registry;
use super::{Conversation, Runtime, codec};
use crate::driver::{LOOK_FOR_WORKERS, Runner};
use crate::operation::{
    Chunk, OpenConversation, Opening, ReadReply, ReplyStanding, SendMessage, ShowConversation, Start,
};

impl Runtime {
    /// A handle on the conversation `id`, which need not have started. See [`Conversation`] for an example.
    pub fn conversation<S, M, O>(
        &self,
        id: &str,
        conversation: &Conversation<S, M, O>,
    ) -> Result<ConversationHandle<S, M, O>>
    where
        S: Default + Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        M: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        let (id, opening) = (self.client().run_id(id)?, conversation.opening(&self.client().options().limits)?);
        let mut runtime = self.clone();
        let registry: &mut Registry = Arc::make_mut(&mut runtime.registry);
        registry.add_as(conversation.agent(), conversation.function);
        registry.check()?;
        Ok(ConversationHandle { address: Arc::new(Address { runtime, id, opening }), code: conversation.clone() })
    }

    /// Like [`replay`](Self::replay), for all the turns of the conversation `id`.
    pub async fn replay_conversation<S, M, O>(&self, id: &str, conversation: &Conversation<S, M, O>) -> Result<()>
    where
        S: Default + Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        M: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        self.replay::<Json, (), _, _>(id, &conversation.agent()).await
    }
}

/// One conversation, on a runtime that knows its code.
struct Address {
    runtime: Runtime,
    id: RunId,
    opening: Opening,
}

impl Address {
    /// Waits for the reply to `message`, and drives the conversation while no worker would.
    async fn outcome(self: Arc<Self>, message: Seq) -> Result<Outcome> {
        let start = Start::of(self.id.clone(), self.opening.task.clone());
        self.runtime.drive_by_name(&self.id, Runner::for_reply(self.runtime.client(), start, message)).await
    }
}

/// A handle on one conversation. Any number of processes may send to it at once. See [`Runtime::conversation`].
pub struct ConversationHandle<S, M, O> {
    address: Arc<Address>,
    code: Conversation<S, M, O>,
}

impl<S, M, O> Clone for ConversationHandle<S, M, O> {
    fn clone(&self) -> Self {
        Self { address: Arc::clone(&self.address), code: self.code.clone() }
    }
}

impl<S, M, O> ConversationHandle<S, M, O>
where
    S: Default + Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    M: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
{
    /// Starts the conversation with no message, unless it has started. Do this before giving a browser a
    /// [token](Runtime::token) for it.
    pub async fn open(&self) -> Result<()> {
        let Address { runtime, id, opening } = &*self.address;
        runtime.client().execute(OpenConversation { run: id.clone(), opening: opening.clone() }).await
    }

    /// Sends a message when it is awaited, and starts the conversation if need be. The message is then safe.
    pub fn send(&self, message: impl Into<M>) -> Sending<O> {
        let message = codec::encode_result(&message.into(), &self.address.runtime.client().options().limits);
        Sending { address: Arc::clone(&self.address), message, key: None, busy: None, reply: PhantomData }
    }

    /// The reply that has this [`id`](Reply::id).
    pub fn reply(&self, id: u64) -> Reply<O> {
        Reply { address: Arc::clone(&self.address), message: Seq(id), result: PhantomData }
    }

    /// The state after the last turn that completed.
    pub async fn state(&self) -> Result<S> {
        let Address { runtime, id, .. } = &*self.address;
        let checkpoint = match runtime.client().execute(ShowConversation { run: id.clone() }).await {
            Err(Error::NotFound(_)) => None,
            view => view?.checkpoint,
        };
        let Some(checkpoint) = checkpoint else { return Ok(S::default()) };
        let misfit = |why| Error::Invalid(format!("conversation {id} does not fit today's code: {why}"));
        self.code.read_state(&checkpoint.state, checkpoint.version).map_err(misfit)
    }
}

/// A message, being described. Await it to send it. See [`ConversationHandle::send`].
#[must_use = "a message is not sent until it is awaited"]
pub struct Sending<O> {
    address: Arc<Address>,
    message: Result<Value>,
    key: Option<String>,
    busy: Option<WhenBusy>,
    reply: PhantomData<fn() -> O>,
}

impl<O> Sending<O> {
    /// Sending the message again with this key sends nothing, and gives the same reply.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// What to do if an earlier message has no reply yet, in place of what the conversation declares.
    pub fn busy(self, busy: WhenBusy) -> Self {
        Self { busy: Some(busy), ..self }
    }
}

impl<O: 'static> IntoFuture for Sending<O> {
    type Output = Result<Reply<O>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { address, message, key, busy, .. } = self;
        Box::pin(async move {
            match key.as_deref() {
                None => check_not_replayed("ConversationHandle::send", "give it a key, or call it in an effect")?,
                Some("") => return Err(Error::Invalid("the key of a message is empty".to_owned())),
                Some(_) => {}
            }
            let (run, opening) = (address.id.clone(), Some(address.opening.clone()));
            let sent = address.runtime.client().execute(SendMessage { run, opening, message: message?, key, busy });
            let message = sent.await?.seq;
            Ok(Reply { address, message, result: PhantomData })
        })
    }
}

/// The reply to one message, which may be yet to come.
pub struct Reply<O> {
    address: Arc<Address>,
    message: Seq,
    result: PhantomData<fn() -> O>,
}

impl<O> Clone for Reply<O> {
    fn clone(&self) -> Self {
        Self { address: Arc::clone(&self.address), ..*self }
    }
}

impl<O> std::fmt::Debug for Reply<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reply {} of {}", self.message, self.address.id)
    }
}

impl<O: DeserializeOwned> Reply<O> {
    /// Tells its message from the conversation's others. [`ConversationHandle::reply`] finds it again by this.
    pub fn id(&self) -> u64 {
        self.message.0
    }

    /// Waits for the turn, and returns its reply. If no worker would drive the conversation, this does.
    ///
    /// The error is the turn's own, [`Error::Cancelled`] if it was interrupted, or [`Error::Waiting`] if it needs
    /// somebody.
    pub async fn result(&self) -> Result<O> {
        codec::unwrap(Arc::clone(&self.address).outcome(self.message).await?)
    }

    /// What its turn [emits](crate::emit) after `cursor`, which is 0 at first. Like [`result`](Self::result), reading it
    /// drives the conversation if no worker would.
    ///
    /// ```
    /// use onceward::{Context, Conversation, Result, Runtime, emit};
    ///
    /// async fn echo(cx: Context, (): (), text: String) -> Result<((), ())> {
    ///     let speak = |text: String| async move { Ok(text.split(' ').try_for_each(emit)?) };
    ///     Ok(((), cx.step("speak", text).run(speak).await?))
    /// }
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
    /// let reply = runtime.conversation("c-7", &Conversation::new("echo", echo))?.send("good morning").await?;
    /// let (mut stream, mut words) = (reply.stream(0), Vec::new());
    /// while let Some(chunk) = stream.next().await? {
    ///     words.push(chunk.value.plain()?);
    /// }
    /// assert_eq!(words, ["good", "morning"]);
    /// # Ok(())
    /// # }
    /// ```
    pub fn stream(&self, cursor: u64) -> ReplyStream {
        let (address, message, unread) = (Arc::clone(&self.address), self.message, VecDeque::new());
        ReplyStream { address, message, cursor, follow: false, unread, driving: None, has_driven: false }
    }
}

/// Reads the chunks of one turn. If it is dropped, the turn goes on. See [`Reply::stream`].
#[must_use = "a stream does nothing until it is read"]
pub struct ReplyStream {
    address: Arc<Address>,
    message: Seq,
    cursor: u64,
    follow: bool,
    unread: VecDeque<Chunk>,
    /// The task that drives the conversation while no worker would.
    driving: Option<JoinHandle<Result<Outcome>>>,
    has_driven: bool,
}

impl ReplyStream {
    /// Has it go on waiting when the turn needs somebody, as for an approval.
    pub fn follow(self) -> Self {
        Self { follow: true, ..self }
    }

    /// The next chunk. There is none once the turn has ended or, unless it [follows](Self::follow), needs somebody.
    /// [`Reply::result`] then says which.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        while self.unread.is_empty() {
            if self.driving.as_ref().is_some_and(JoinHandle::is_finished) {
                self.join().await?;
            }
            let Address { runtime, id, .. } = &*self.address;
            runtime.check_not_inside(id)?;
            let (run, message, cursor) = (id.clone(), self.message, Some(self.cursor));
            let (follow, drives) = (Some(self.follow), Some(self.driving.is_none()));
            let request = ReadReply { run, message, cursor, wait: LOOK_FOR_WORKERS, follow, drives };
            let page = runtime.client().read_reply(request).await?;
            (self.cursor, self.unread) = (page.cursor, page.chunks.into());
            let is_pending = page.standing == ReplyStanding::Pending;
            match page.standing {
                _ if !self.unread.is_empty() => {}
                _ if page.is_unattended && (is_pending || !self.has_driven) => {
                    self.has_driven = true;
                    self.driving = Some(tokio::spawn(Arc::clone(&self.address).outcome(message)));
                }
                ReplyStanding::Pending => {}
                _ if self.driving.is_some() => self.join().await?,
                ReplyStanding::Waiting(_) if self.follow => {}
                ReplyStanding::Waiting(_) | ReplyStanding::Ended(_) => break,
            }
        }
        Ok(self.unread.pop_front())
    }

    /// Returns whatever has stopped the conversation from being driven.
    async fn join(&mut self) -> Result<()> {
        let Some(driving) = &mut self.driving else { return Ok(()) };
        let ended = driving.await;
        self.driving = None;
        match ended {
            Ok(Ok(_) | Err(Error::Waiting { .. })) => Ok(()),
            Ok(Err(error)) => Err(error),
            Err(ended) => Err(ended.try_into_panic().map_or(Error::Stopped, |panic| std::panic::resume_unwind(panic))),
        }
    }
}
