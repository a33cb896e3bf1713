//! Maps.

use std::collections::BTreeMap;

use futures_util::stream::{self, TryStreamExt};
use onceward_core::run::Pairing;
use onceward_core::{Error, Result, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::Policy;

impl Context {
    /// Calls `function` on each of `items`, `limit` at a time, and returns the results in the items' order.
    ///
    /// Each item has a scope and a recorded result of its own, so finished items are never replayed. An item that waits
    /// or fails does not stop the others. If any fail, the error of the first is returned once all have ended.
    pub async fn map<I, T, F>(
        &self,
        name: &str,
        items: Vec<I>,
        limit: usize,
        function: impl Fn(Context, I) -> F,
    ) -> Result<Vec<T>>
    where
        I: Serialize,
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        let pending = self.open(name, &items, Pairing::Exact, Policy::Map)?;
        let call = &*pending.call;
        let done = call.open_map(items.len() as u64, limit).await?;
        let mut items: Vec<_> = items.into_iter().map(Some).collect();
        let turns = stream::try_unfold((), |()| async { Ok(call.next_item().await?.map(|item| (item, ()))) });
        let runs = turns.map_ok(|(index, place)| {
            let work = items.get_mut(index as usize).and_then(Option::take).map(|item| function(self.at(place), item));
            async move {
                let result =
                    work.ok_or(Error::Stopped)?.await.and_then(|result| codec::encode_result(&result, self.limits()));
                call.end_item(index, result.as_ref().ok().cloned()).await?;
                Ok::<_, Error>((index, result))
            }
        });
        let mut outcomes: BTreeMap<u64, Result<Value>> = runs.try_buffer_unordered(usize::MAX).try_collect().await?;
        outcomes.extend(done.into_iter().map(|(index, result)| (index, Ok(result))));

        let mut errors = outcomes.values().filter_map(|outcome| outcome.clone().err());
        if let Some(mut first) = errors.next() {
            // Running again then retries the failed steps of all the items, and not of one at a time.
            for other in errors {
                if let (Error::Failed(first), Error::Failed(other)) = (&mut first, other) {
                    first.steps.extend(other.steps);
                }
            }
            return pending.answer(Err(first)).await;
        }
        call.finish_map().await?;
        let mut results = Vec::with_capacity(outcomes.len());
        for value in outcomes.into_values().flatten() {
            results.push(pending.decode(&value).await?);
        }
        pending.answer(Ok(results)).await
    }
}
