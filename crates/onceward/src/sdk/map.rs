//! Maps.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use onceward_core::run::Pairing;
use onceward_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, codec};
use crate::driver::{Call, Policy, Reply, unexpected, unwatched};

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
        let pending = self.open(name, &items, Pairing::Exact, Policy::Map { len: items.len() as u64, limit })?;
        let values = match self.run_items(&pending.call, items, function).await? {
            Ok(Reply::Results(values)) => values,
            Ok(other) => return Err(unexpected(&other)),
            Err(error) => return pending.answer(Err(error)).await,
        };
        let mut results = Vec::with_capacity(values.len());
        for value in values {
            results.push(pending.decode(&value).await?);
        }
        pending.answer(Ok(results)).await
    }

    /// Runs the items of a map, or the branches of a race, as the driver hands them out. Returns the driver's last
    /// reply, or else the error that the agent is to get.
    pub(super) async fn run_items<I, T, F>(
        &self,
        call: &Call,
        items: impl IntoIterator<Item = I>,
        function: impl Fn(Context, I) -> F,
    ) -> Result<Result<Reply>>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        let mut items: Vec<_> = items.into_iter().map(Some).collect();
        let (mut running, mut errors, mut next) = (FuturesUnordered::new(), BTreeMap::new(), pin!(call.next()));
        let raised = loop {
            let reply = tokio::select! {
                biased;
                reply = &mut next => reply?,
                Some((index, result)) = unwatched(running.next()) => {
                    let result: Result<T> = result;
                    let result = result.and_then(|result| codec::encode_result(&result, self.limits()));
                    call.end_item(index, result.map_err(|error| errors.insert(index, error)).ok());
                    continue;
                }
            };
            let (index, place) = match reply {
                Reply::Item(index, place) => (index, place),
                Reply::Raise(raised) => break raised,
                reply => return Ok(Ok(reply)),
            };
            let item = items.get_mut(index as usize).and_then(Option::take);
            let item = item.ok_or_else(|| Error::internal("an item was handed out twice"))?;
            let code = self.run_code(place, |cx| function(cx, item));
            running.push(self.idleness.watch(code).map(move |result| (index, result)));
            next.set(call.next());
        };
        let mut errors = raised.iter().filter_map(|index| errors.remove(index));
        let mut first = errors.next().ok_or_else(|| Error::internal("no item has raised"))?;
        // Running again then retries the failed steps of all the items, and not of one at a time.
        for other in errors {
            if let (Error::Failed(first), Error::Failed(other)) = (&mut first, other) {
                first.steps.extend(other.steps);
            }
        }
        Ok(Err(first))
    }
}
