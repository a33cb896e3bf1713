//! Loops.

use onceward_core::run::Pairing;
use onceward_core::{Error, Json, Result, Value};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::{LoopAt, Policy};
use crate::schema::Schema;

/// What a turn returns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flow<S, T> {
    /// Checkpoint this state, and take another turn.
    Continue(S),
    /// End the loop with this result.
    Done(T),
}

type Upgrade<'a, S> = Box<dyn Fn(Json, u32) -> Result<S> + Send + Sync + 'a>;

/// A loop, being described. See [`Context::loop_`].
#[must_use = "a loop does nothing until it is run"]
pub struct Loop<'a, S> {
    cx: &'a Context,
    name: &'a str,
    state: S,
    version: u32,
    upgrade: Option<Upgrade<'a, S>>,
}

impl Context {
    /// Takes turns on a state, which is checkpointed after each. A resumed run starts at the last checkpoint, and
    /// replays only the unfinished turn.
    pub fn loop_<'a, S>(&'a self, name: &'a str, state: S) -> Loop<'a, S> {
        Loop { cx: self, name, state, version: 1, upgrade: None }
    }
}

impl<'a, S: Serialize + DeserializeOwned + JsonSchema> Loop<'a, S> {
    /// The version of the state's type, which is 1 by default. `upgrade` makes today's state from the JSON of a
    /// checkpoint at the earlier version that it is given.
    pub fn version(self, version: u32, upgrade: impl Fn(Json, u32) -> Result<S> + Send + Sync + 'a) -> Self {
        Self { version, upgrade: Some(Box::new(upgrade)), ..self }
    }

    /// Calls `turn` until it is done. A state that breaks its own JSON Schema is refused, and never stored.
    pub async fn run<T, F>(self, mut turn: impl FnMut(Context, S) -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<Flow<S, T>>>,
    {
        let Self { cx, name, state, version, upgrade } = self;
        let schema = schemars::schema_for!(S).to_value();
        let (validator, schema) = (Schema::new(&schema)?, Value::from_plain(schema, cx.limits())?);
        let checked = |state: &S| {
            let encoded = codec::encode_result(state, cx.limits())?;
            match validator.problems(&encoded)?.first() {
                Some((path, why)) => Err(Error::Invalid(format!("the state of {name} is invalid at {path:?}: {why}"))),
                None => Ok(encoded),
            }
        };

        checked(&state)?;
        let pairing = if upgrade.is_some() { Pairing::Upgrade(version) } else { Pairing::Exact };
        let pending = cx.open(name, &state, pairing, Policy::Loop)?;
        let mut at = pending.call.open_loop(version, schema.clone(), upgrade.is_some()).await?;
        loop {
            let now = match at {
                LoopAt::Done(delivery) => return pending.deliver(delivery).await,
                LoopAt::Turn(now) => now,
            };
            let state = match upgrade.as_ref().filter(|_| now.version < version) {
                Some(upgrade) => now.state.plain().and_then(|old| checked(&upgrade(old, now.version)?)),
                None => Ok(now.state),
            };
            let flow = match state {
                Ok(state) => turn(cx.at(now.place), pending.decode(&state).await?).await,
                Err(error) => Err(error),
            };
            let flow = flow.and_then(|flow| match flow {
                Flow::Continue(state) => checked(&state).map(Flow::Continue),
                Flow::Done(result) => codec::encode_result(&result, cx.limits()).map(Flow::Done),
            });
            at = match flow {
                Ok(Flow::Continue(state)) => pending.call.checkpoint(state, version, schema.clone()).await?,
                Ok(Flow::Done(result)) => pending.call.finish_loop(result).await?,
                Err(error) => return pending.fail(error).await,
            };
        }
    }
}
