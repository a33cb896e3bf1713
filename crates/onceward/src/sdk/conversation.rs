//! Conversations: defining one, and taking its turns.

use std::any::{TypeId, type_name};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward_core::run::{Missed, WhenBusy};
use onceward_core::{Budget, Error, Json, Limits, Result, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::states::States;
use super::undo::Undos;
use super::{Agent, Context, codec};
use crate::driver::{CallSpec, LoopStart, Message, Reconciling, Reply, Request, unexpected};
use crate::operation::Opening;

type Turn<S, M, O> = Arc<dyn Fn(Context, S, M) -> BoxFuture<'static, Result<(S, O)>> + Send + Sync>;
type Upgrade<S> = Arc<dyn Fn(Json, u32) -> Result<S> + Send + Sync>;
/// The agent function that takes a conversation's turns. It never returns a result.
type TakeTurns = Box<dyn Fn(Context, Json) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// An agent that takes one turn for each message. It has a state `S`, takes messages `M`, and gives replies `O`.
///
/// A turn is given the state and a message, and returns the new state and the reply. If it fails or is interrupted, the
/// state stays as it was, and the conversation goes on. The first state is `S::default()`.
///
/// ```
/// use onceward::{Context, Conversation, History, Result, Runtime};
///
/// async fn turn(cx: Context, mut said: History<String>, text: String) -> Result<(History<String>, String)> {
///     said.push(&text)?;
///     let ask = |said: History<String>| async move { Ok(format!("That makes {}.", said.len())) };
///     let reply: String = cx.step("model", said.clone()).run(ask).await?;
///     Ok((said, reply))
/// }
///
/// # #[tokio::main]
/// # async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
/// let chat = runtime.conversation("c-7", &Conversation::new("chat", turn))?;
/// chat.send("Hello").key("message-1").await?;
/// let reply = chat.send("Where is my order?").key("message-2").await?;
/// assert_eq!(reply.result().await?, "That makes 2.");
/// assert_eq!(chat.state().await?.to_vec()?, ["Hello", "Where is my order?"]);
/// # Ok(())
/// # }
/// ```
pub struct Conversation<S, M, O> {
    name: String,
    queue: Option<String>,
    budget: Option<Budget>,
    undos: Undos,
    busy: WhenBusy,
    version: u32,
    upgrade: Option<Upgrade<S>>,
    turn: Turn<S, M, O>,
    /// The type of the turn's function, which tells it from another of the same name.
    pub(super) function: (TypeId, &'static str),
}

impl<S, M, O> Clone for Conversation<S, M, O> {
    fn clone(&self) -> Self {
        let (name, queue, undos) = (self.name.clone(), self.queue.clone(), self.undos.clone());
        Self { name, queue, undos, upgrade: self.upgrade.clone(), turn: Arc::clone(&self.turn), ..*self }
    }
}

impl<S, M, O> Conversation<S, M, O>
where
    S: Default + Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    M: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
{
    /// Names `turn`, an `async fn(Context, State, Message) -> Result<(State, Reply)>`.
    pub fn new<F, R>(name: &str, turn: F) -> Self
    where
        F: Fn(Context, S, M) -> R + Send + Sync + 'static,
        R: Future<Output = Result<(S, O)>> + Send + 'static,
    {
        Self {
            name: name.to_owned(),
            queue: None,
            budget: None,
            undos: Undos::default(),
            busy: WhenBusy::Queue,
            version: 1,
            upgrade: None,
            turn: Arc::new(move |cx, state, message| Box::pin(turn(cx, state, message))),
            function: (TypeId::of::<F>(), type_name::<F>()),
        }
    }

    /// What becomes of a message that comes before the last has its reply. By default it waits for its turn.
    pub fn busy(self, busy: WhenBusy) -> Self {
        Self { busy, ..self }
    }

    /// The version of the state's type, which is 1 by default. `upgrade` makes today's state from the JSON of one at the
    /// earlier version that it is given. If that fails, the conversation waits for other code.
    pub fn version(self, version: u32, upgrade: impl Fn(Json, u32) -> Result<S> + Send + Sync + 'static) -> Self {
        Self { version, upgrade: Some(Arc::new(upgrade)), ..self }
    }

    /// Names the queue that a worker takes it from.
    pub fn queue(self, queue: &str) -> Self {
        Self { queue: Some(queue.to_owned()), ..self }
    }

    /// Gives each conversation a budget, for all its turns together.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// See [`Agent::undo`].
    pub fn undo<A, T, R>(mut self, effect: &str, undo: impl Fn(Context, A, T) -> R + Send + Sync + 'static) -> Self
    where
        A: DeserializeOwned,
        T: DeserializeOwned,
        R: Future<Output = Result<()>> + Send + 'static,
    {
        self.undos.add(effect, undo);
        self
    }

    pub(super) fn agent(&self) -> Agent<'_, TakeTurns> {
        let this = self.clone();
        let function: TakeTurns = Box::new(move |cx, _| Box::pin(this.clone().take_turns(cx)));
        let (name, queue, undos) = (self.name.as_str(), self.queue.as_deref(), self.undos.clone());
        Agent { name, queue, budget: self.budget, function, undos }
    }

    /// What the engine needs in order to start it.
    pub(super) fn opening(&self, limits: &Limits) -> Result<Opening> {
        // A first state that cannot be recorded would fail the conversation, and with it every message.
        States::of::<S>(&self.name, limits)?.checked(&S::default())?;
        let task = self.agent().task(Value::from_plain(serde_json::json!({}), limits)?);
        Ok(Opening { task, busy: self.busy, schema: Value::from_plain(schemars::schema_for!(M).to_value(), limits)? })
    }

    /// Makes today's state of one that was recorded at `version`.
    pub(super) fn read_state(&self, state: &Value, version: u32) -> Result<S> {
        let today = self.version;
        let misfit = |why: String| Error::Invalid(format!("its state has version {version}, and {why}"));
        match &self.upgrade {
            _ if version == today => codec::decode(state),
            Some(upgrade) if version < today => {
                upgrade(state.revealed()?, version).map_err(|error| misfit(format!("the upgrade failed: {error}")))
            }
            _ => Err(misfit(format!("the code has version {today}"))),
        }
    }

    async fn take_turns(self, cx: Context) -> Result<()> {
        let states = States::of::<S>(&self.name, cx.limits())?;
        let pending = cx.make(CallSpec::conversation(states.checked(&S::default())?, true))?;
        let (version, schema) = (self.version, &states.schema);
        let mut request = Request::StartLoop(LoopStart {
            version,
            schema: schema.clone(),
            can_upgrade: self.upgrade.is_some(),
            reconciling: Reconciling::default(),
            is_conversation: true,
        });
        loop {
            let now = match pending.call.ask(request).await? {
                Reply::Turn(now) => now,
                other => return Err(unexpected(&other)),
            };
            let Message { value, mut missed } = *now.message.ok_or_else(|| Error::internal("a turn has no message"))?;
            let state = match self.read_state(&now.state, now.version) {
                Ok(state) => state,
                Err(misfit) => return Err(pending.call.diverge(&misfit.to_string()).await),
            };
            // One of another type has had that error as its reply.
            missed.unanswered.retain(|message| codec::decode::<M>(message).is_ok());
            let cx = Context { missed: Some(Arc::new(missed)), ..cx.clone() };
            let ended = match codec::decode(&value) {
                Ok(message) => cx.run_code(now.place, |cx| (self.turn)(cx, state, message)).await,
                Err(misfit) => Err(Error::Invalid(format!("the message to {} cannot be read: {misfit}", self.name))),
            };
            let encode = |(state, reply)| Ok((states.checked(&state)?, codec::encode_result(&reply, cx.limits())?));
            request = match ended.and_then(encode) {
                Ok((state, reply)) => Request::Replied { reply, state, version, schema: schema.clone() },
                Err(Error::Stopped) => return Err(Error::Stopped),
                Err(error) => Request::TurnFailed(error.into()),
            };
        }
    }
}

/// An effect of a turn that failed or was interrupted. See [`Context::left_behind`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftBehind {
    /// Its name.
    pub name: String,
    /// Its arguments.
    pub args: Json,
    /// Its result.
    pub result: Json,
}

impl Context {
    /// In a conversation, the messages whose turns have failed or been interrupted since the last one completed, oldest
    /// first.
    ///
    /// ```
    /// use onceward::{Context, Result};
    ///
    /// async fn turn(cx: Context, mut prompt: Vec<String>, text: String) -> Result<(Vec<String>, ())> {
    ///     prompt.extend(cx.unanswered::<String>()?);
    ///     for effect in cx.left_behind()? {
    ///         prompt.push(format!("{} was already called with {}", effect.name, effect.args));
    ///     }
    ///     prompt.push(text);
    ///     Ok((prompt, ()))
    /// }
    /// ```
    pub fn unanswered<M: DeserializeOwned>(&self) -> Result<Vec<M>> {
        self.missed("unanswered")?.unanswered.iter().map(codec::decode).collect()
    }

    /// The effects of those turns, oldest first. The state has no trace of them, so tell the model.
    ///
    /// Until a turn completes, the same call gets the recorded result and does not fire, and the same effect with other
    /// arguments needs approval.
    pub fn left_behind(&self) -> Result<Vec<LeftBehind>> {
        let effects = self.missed("left_behind")?.left_behind.iter();
        effects
            .map(|it| Ok(LeftBehind { name: it.name.clone(), args: it.args.plain()?, result: it.result.plain()? }))
            .collect()
    }

    fn missed(&self, name: &str) -> Result<&Missed> {
        self.missed.as_deref().ok_or_else(|| Error::Invalid(format!("{name} was called outside a conversation's turn")))
    }
}
