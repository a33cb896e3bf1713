//! Loops.

use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward_core::run::Pairing;
use onceward_core::{Json, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::execute;
use super::states::States;
use super::{Context, Fault, codec};
use crate::driver::{LoopStart, Policy, Reconciling, Reply, Request, unexpected};

/// What a turn returns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flow<S, T> {
    /// Checkpoint this state, and take another turn.
    Continue(S),
    /// End the loop with this result.
    Done(T),
}

type Upgrade<'a, S> = Box<dyn Fn(Json, u32) -> Result<S> + Send + Sync + 'a>;
type Reconcile<'a, S> = Box<dyn Fn(S) -> BoxFuture<'a, Result<S, Fault>> + Send + Sync + 'a>;

/// A loop, being described. See [`Context::loop_`].
#[must_use = "a loop does nothing until it is run"]
pub struct Loop<'a, S> {
    cx: &'a Context,
    name: &'a str,
    state: S,
    version: u32,
    upgrade: Option<Upgrade<'a, S>>,
    reconcile: Option<Reconcile<'a, S>>,
    reconciling: Reconciling,
}

impl Context {
    /// Takes turns on a state, which is checkpointed after each. A resumed run starts at the last checkpoint, and
    /// replays only what came after it.
    pub fn loop_<'a, S>(&'a self, name: &'a str, state: S) -> Loop<'a, S> {
        Loop { cx: self, name, state, version: 1, upgrade: None, reconcile: None, reconciling: Reconciling::default() }
    }
}

impl<'a, S: Serialize + DeserializeOwned + JsonSchema> Loop<'a, S> {
    /// The version of the state's type, which is 1 by default. `upgrade` makes today's state from the JSON of a
    /// checkpoint at the earlier version that it is given.
    pub fn version(self, version: u32, upgrade: impl Fn(Json, u32) -> Result<S> + Send + Sync + 'a) -> Self {
        Self { version, upgrade: Some(Box::new(upgrade)), ..self }
    }

    /// On each resume, `read` is given the state before the next turn that has begun no effect, and returns it as it
    /// really is. If that differs, the turn starts again from there. If `read` fails, the run waits.
    pub fn reconcile<F>(mut self, read: impl Fn(S) -> F + Send + Sync + 'a) -> Self
    where
        F: Future<Output = Result<S, Fault>> + Send + 'a,
    {
        self.reconciling.reconciles = true;
        Self { reconcile: Some(Box::new(move |state| Box::pin(read(state)))), ..self }
    }

    /// Pauses the run when reality differs, so that a person sees it before the turn starts again.
    pub fn park_on_discrepancy(mut self) -> Self {
        self.reconciling.pauses = true;
        self
    }

    /// A new effect that rests on steps of its turn which are older than this is [`Error::Stale`], and does not begin.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.reconciling.max_age = Some(age);
        self
    }

    /// Calls `turn` until it is done. A state that breaks its own JSON Schema is refused, and never stored.
    ///
    /// Finished turns are not replayed, so a turn cannot change a captured variable. Keep that in the state.
    ///
    /// ```compile_fail,E0594
    /// # async fn agent(cx: onceward::Context) {
    /// let mut count = 0;
    /// cx.loop_("turns", 0).run(|_, state: u32| {
    ///     count += 1;
    ///     async move { Ok(onceward::Flow::Done(state)) }
    /// }).await;
    /// # }
    /// ```
    pub async fn run<T, F>(self, mut turn: impl Fn(Context, S) -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<Flow<S, T>>>,
    {
        let Self { cx, name, state, version, upgrade, reconcile, reconciling } = self;
        let states = States::of::<S>(name, cx.limits())?;
        let (schema, checked) = (&states.schema, |state: &S| states.checked(state));
        checked(&state)?;
        let pairing = if upgrade.is_some() { Pairing::Upgrade(version) } else { Pairing::Exact };
        let pending = cx.open(name, &state, pairing, Policy::Loop)?;
        let start = LoopStart {
            version,
            schema: schema.clone(),
            can_upgrade: upgrade.is_some(),
            reconciling,
            is_conversation: false,
        };
        let mut request = Request::StartLoop(start);
        loop {
            let (now, read) = match pending.call.ask(request).await? {
                Reply::Deliver(delivery) => return pending.deliver(delivery).await,
                Reply::Turn(now) => (now, None),
                Reply::Reconcile(now) => (now, reconcile.as_ref()),
                other => return Err(unexpected(&other)),
            };
            let state = match upgrade.as_ref().filter(|_| now.version < version) {
                Some(upgrade) => now.state.revealed().and_then(|old| checked(&upgrade(old, now.version)?)),
                None => Ok(now.state),
            };
            if let (Ok(state), Some(read)) = (&state, read) {
                let state = pending.decode(state).await?;
                let believed = codec::encode_result(&state, cx.limits());
                let observed = execute(None, None, || read(state)).await.map_err(Fault::unrecorded);
                request = match believed.and_then(|believed| Ok((believed, checked(&observed?)?))) {
                    Ok((believed, observed)) => {
                        Request::Observed { believed, observed, version, schema: schema.clone() }
                    }
                    Err(why) => Request::Unobserved(why.to_string()),
                };
                continue;
            }
            let flow = match state {
                Ok(state) => {
                    let state = pending.decode(&state).await?;
                    // A shared borrow across the await would need `turn` to be `Sync`.
                    let turn = &mut turn;
                    cx.run_code(now.place, move |cx| turn(cx, state)).await
                }
                Err(error) => Err(error),
            };
            let flow = flow.and_then(|flow| match flow {
                Flow::Continue(state) => checked(&state).map(Flow::Continue),
                Flow::Done(result) => codec::encode_result(&result, cx.limits()).map(Flow::Done),
            });
            request = match flow {
                Ok(Flow::Continue(state)) => Request::Checkpoint { state, version, schema: schema.clone() },
                Ok(Flow::Done(result)) => Request::FinishLoop(result),
                Err(error) => {
                    pending.call.ask(Request::TurnRaised).await?;
                    return pending.answer(Err(error)).await;
                }
            };
        }
    }
}
