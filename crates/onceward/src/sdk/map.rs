//! Maps.

use std::collections::BTreeMap;

use futures_util::stream::{FuturesUnordered, StreamExt};
use onceward_core::run::Pairing;
use onceward_core::{Error, Result, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::{Call, Policy};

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
        let (mut outcomes, mut running) = (BTreeMap::new(), FuturesUnordered::new());
        let mut more = true;
        while more || !running.is_empty() {
            tokio::select! {
                biased;
                next = call.next_item(), if more => match next? {
                    Some((index, place)) => {
                        let item = items.get_mut(index as usize).and_then(Option::take).ok_or(Error::Stopped)?;
                        running.push(self.run_item(call, index, function(self.at(place), item)));
                    }
                    None => more = false,
                },
                Some(ended) = running.next() => outcomes.extend([ended?]),
            }
        }
        drop(running);
        outcomes.extend(done.into_iter().map(|(index, result)| (index, Ok(result))));

        let mut errors = outcomes.values().filter_map(|outcome| outcome.clone().err());
        if let Some(mut first) = errors.next() {
            // Running again then retries the failed steps of all the items, and not of one at a time.
            for other in errors {
                if let (Error::Failed(first), Error::Failed(other)) = (&mut first, other) {
                    first.steps.extend(other.steps);
                }
            }
            return pending.fail(first).await;
        }
        call.finish_map().await?;
        let mut results = Vec::with_capacity(outcomes.len());
        for value in outcomes.into_values().flatten() {
            results.push(pending.decode(&value).await?);
        }
        pending.answer(Ok(results)).await
    }

    async fn run_item<T: Serialize + DeserializeOwned>(
        &self,
        call: &Call,
        index: u64,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(u64, Result<Value>)> {
        let result = work.await.and_then(|result| codec::encode_result(&result, self.limits()));
        call.end_item(index, result.as_ref().ok().cloned()).await?;
        Ok((index, result))
    }
}
