//! Undoing effects, in a run that reverts another.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward_core::run::{EffectPolicy, Pairing};
use onceward_core::{Outcome, Result, Value};
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::{Place, Policy};

type Undo = Arc<dyn Fn(Context, &Value, &Value) -> Result<BoxFuture<'static, Result<()>>> + Send + Sync>;

/// An agent's ways to undo its effects, by the effects' names.
#[derive(Clone, Default)]
pub(super) struct Undos(HashMap<String, Undo>);

impl Undos {
    pub(super) fn add<A, T, F>(&mut self, effect: &str, undo: impl Fn(Context, A, T) -> F + Send + Sync + 'static)
    where
        A: DeserializeOwned,
        T: DeserializeOwned,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let typed = move |cx, args: &Value, result: &Value| -> Result<BoxFuture<'static, _>> {
            Ok(Box::pin(undo(cx, codec::decode(args)?, codec::decode(result)?)))
        };
        self.0.insert(effect.to_owned(), Arc::new(typed));
    }

    pub(super) fn has(&self, effect: &str) -> bool {
        self.0.contains_key(effect)
    }
}

impl Context {
    /// Carries out the undos that the run still owes.
    pub(super) async fn undo_all(&self) -> Result<()> {
        for effect in self.driver.undos() {
            let cx = self.at(Place::undoing(effect));
            let result = if let Outcome::Result(result) = &effect.outcome { result.clone() } else { Value::default() };
            let why = match self.undos.0.get(&effect.name).map(|undo| undo(cx.clone(), &effect.args, &result)) {
                Some(Ok(undoing)) => {
                    undoing.await?;
                    continue;
                }
                Some(Err(misfit)) => format!("it cannot be undone, as {misfit}"),
                None => "the agent has no undo for it".to_owned(),
            };
            let policy = Policy::Effect { policy: EffectPolicy::default(), once: None, approval: false };
            return Err(cx.open(&effect.name, &(), Pairing::Exact, policy)?.call.diverge(&why).await);
        }
        Ok(())
    }
}
