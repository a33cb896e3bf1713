//! Memory across runs. In a run, a read is a step and a write is an effect on the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward_core::memory::{Computed, Held, MemoryChange, MemoryWrite, Namespace};
use onceward_core::run::Attempt;
use onceward_core::{Error, Json, Limits, Outcome, Result, RunId, Value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::{check_in_agent, check_not_replayed, follow};
use super::{Context, Fault, Runtime, codec};
use crate::Client;
use crate::driver::{CallSpec, Reply, Request, unexpected};
use crate::memory::{Embeddings, Search};
use crate::operation::{EraseMemory, MemoryItem, Remember, Remembering, Wanted};

/// Few enough for one request to any of the usual providers.
const TEXTS_AT_ONCE: usize = 96;

/// Values under keys, which outlive runs. See [`Context::memory`] and [`Runtime::memory`].
///
/// In a run, a read is recorded, so a replay sees what the first execution saw. A write happens exactly once.
///
/// ```
/// use onceward::{Agent, Context, Result, Runtime};
///
/// async fn greet(cx: Context, customer: String) -> Result<u32> {
///     cx.memory(["customer", &customer]).update("visits", |visits: Option<u32>| visits.unwrap_or(0) + 1).await
/// }
///
/// # #[tokio::main]
/// # async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
/// for run in ["monday", "tuesday", "tuesday"] {
///     runtime.run(run, &Agent::new("greet", greet), "7".to_owned()).await?;
/// }
/// assert_eq!(runtime.memory(["customer", "7"]).get::<u32>("visits").await?, Some(2));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Memory<'a> {
    client: &'a Client,
    /// The run that uses it, if one does.
    cx: Option<&'a Context>,
    namespace: Namespace,
}

fn namespace(parts: impl IntoIterator<Item = impl ToString>) -> Namespace {
    Namespace(parts.into_iter().map(|part| part.to_string()).collect())
}

impl Context {
    /// A namespace of memory, such as `["customer", "7"]`, for use in this run.
    pub fn memory(&self, parts: impl IntoIterator<Item = impl ToString>) -> Memory<'_> {
        Memory { client: &self.client, cx: Some(self), namespace: namespace(parts) }
    }
}

impl Runtime {
    /// A namespace of memory, such as `["customer", "7"]`, for use outside any run.
    pub fn memory(&self, parts: impl IntoIterator<Item = impl ToString>) -> Memory<'_> {
        Memory { client: self.client(), cx: None, namespace: namespace(parts) }
    }
}

/// A read, as the arguments of its step.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
enum Asked<'a> {
    Key { key: &'a str },
    List { prefix: &'a str },
    Search { text: &'a str, prefix: &'a str, limit: usize },
}

/// A key, its value, and its score in a search.
type Found = (String, Json, Option<f64>);

impl Memory<'_> {
    /// What `key` holds.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read(Asked::Key { key }, None).await?.pop().map(|(key, value, _)| typed(&key, value)).transpose()
    }

    /// The keys that begin with `prefix`, with their values.
    pub async fn list<T: DeserializeOwned>(&self, prefix: &str) -> Result<BTreeMap<String, T>> {
        let found = self.read(Asked::List { prefix }, None).await?;
        found.into_iter().map(|(key, value, _)| typed(&key, value).map(|value| (key, value))).collect()
    }

    /// The `limit` values that are nearest in meaning to `text`, best first, of those whose keys begin with `prefix`. It
    /// compares at most 10,000. See [`Embedder`] for an example.
    pub async fn search<T: DeserializeOwned>(
        &self,
        text: &str,
        prefix: &str,
        limit: usize,
        embedder: &Embedder,
    ) -> Result<Vec<Match<T>>> {
        let found = self.read(Asked::Search { text, prefix, limit }, Some(embedder)).await?;
        let as_match = |(key, value, score): Found| {
            Ok(Match { value: typed(&key, value)?, key, score: score.unwrap_or_default() })
        };
        found.into_iter().map(as_match).collect()
    }

    /// Has `key` hold `value`.
    pub async fn put(&self, key: &str, value: impl Serialize) -> Result<()> {
        self.write(key, MemoryChange::Put(codec::encode(&value, self.limits())?), no_function).await
    }

    /// Has `key` hold nothing. The ledger keeps what it held until the namespace is [erased](Self::erase).
    pub async fn delete(&self, key: &str) -> Result<()> {
        self.write(key, MemoryChange::Delete, no_function).await
    }

    /// Has `key` hold what `function` makes of what it holds, and returns that.
    ///
    /// If somebody else writes first, `function` is called again with their value. So it must only compute.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        function: impl Fn(Option<T>) -> T,
    ) -> Result<T> {
        let compute = move |held: &Held| {
            let old = if let Held::Value(old) = held { Some(typed(key, codec::decode(old)?)?) } else { None };
            codec::encode_result(&function(old), self.limits())
        };
        self.write(key, MemoryChange::Update(Vec::new()), compute).await
    }

    /// Removes all that the namespace has ever held, for good. It can then be used again, and starts empty. A run cannot
    /// do this.
    ///
    /// Returns the runs that have read or written it. They may hold copies, so erase those too.
    pub async fn erase(&self, reason: &str) -> Result<Vec<RunId>> {
        if self.cx.is_some() {
            return Err(Error::Invalid("a run cannot erase memory; use Runtime::memory, from outside".to_owned()));
        }
        check_outside()?;
        let request = EraseMemory { namespace: self.namespace.clone(), reason: reason.to_owned(), owner: None };
        Ok(self.client.execute(request).await?.relatives)
    }

    fn limits(&self) -> &Limits {
        &self.client.options().limits
    }

    async fn read(&self, asked: Asked<'_>, embedder: Option<&Embedder>) -> Result<Vec<Found>> {
        self.namespace.check(self.limits())?;
        let Some(cx) = self.cx else {
            check_outside()?;
            return ranked(self.recall(asked).await?, asked, embedder).await.map_err(Fault::unrecorded);
        };
        let step = cx.builtin("onceward.memory.read", serde_json::json!({"namespace": self.namespace, "asked": asked}));
        let fetch = |_| async move { ranked(self.recall(asked).await.map_err(own)?, asked, embedder).await };
        step.retries(3).run(fetch).await
    }

    async fn recall(&self, asked: Asked<'_>) -> Result<Vec<MemoryItem>> {
        let wanted = match asked {
            Asked::Key { key } => Wanted::Key(key.to_owned()),
            Asked::List { prefix } | Asked::Search { prefix, .. } => {
                Wanted::Keys { prefix: prefix.to_owned(), after: None }
            }
        };
        let run = self.cx.map(|cx| cx.driver.run().clone());
        let (client, namespace) = (self.client.clone(), self.namespace.0.clone());
        // The engine locks the namespace while it reads. In a task of its own, that ends even if the agent leaves this
        // future unpolled while it writes.
        tokio::spawn(async move { client.recall(namespace, wanted, run).await }).await.map_err(|_| Error::Stopped)?
    }

    async fn write<T: DeserializeOwned>(
        &self,
        key: &str,
        change: MemoryChange,
        compute: impl Fn(&Held) -> Result<Value>,
    ) -> Result<T> {
        let mut write = MemoryWrite { namespace: self.namespace.clone(), key: key.to_owned(), change };
        let Some(cx) = self.cx else {
            check_outside()?;
            // Each attempt of a step or an effect would repeat it.
            if matches!(write.change, MemoryChange::Update(_)) {
                check_in_agent("an update of memory")?;
            }
            loop {
                let held = match self.client.execute(Remember { write: write.clone(), run: None, within: None }).await?
                {
                    Remembering::Done(outcome) => return codec::unwrap(outcome),
                    Remembering::Compute(held) => held,
                };
                let outcome = Outcome::Result(compute(&held)?);
                write.change = MemoryChange::Update(vec![Computed { from: held.digest(), outcome }]);
            }
        };
        let (pending, mut request) = (cx.make(CallSpec::remember(write, self.limits(), true)?)?, Request::Next);
        loop {
            request = match follow(&pending.call, request).await? {
                Reply::Deliver(delivery) => return pending.deliver(delivery).await,
                Reply::Compute(held) => {
                    Request::Computed(compute(&held).map_or_else(|error| Outcome::Error(error.into()), Outcome::Result))
                }
                other => return Err(unexpected(&other)),
            };
        }
    }
}

/// Ranks `items` if a search was asked for, and otherwise gives them all.
async fn ranked(items: Vec<MemoryItem>, asked: Asked<'_>, embedder: Option<&Embedder>) -> Result<Vec<Found>, Fault> {
    let found = |item: MemoryItem, score| Ok((item.key, codec::decode(&item.value).map_err(own)?, score));
    let (Asked::Search { text, limit, .. }, Some(Embedder { embed, cache })) = (asked, embedder) else {
        return items.into_iter().map(|item| found(item, None)).collect();
    };
    let search = Search::new(text, items, cache).map_err(own)?;
    let mut vectors = Vec::new();
    for batch in search.missing().chunks(TEXTS_AT_ONCE) {
        vectors.extend(embed(batch.to_vec()).await?);
    }
    let ranked = search.rank(vectors, limit, cache).map_err(own)?;
    ranked.into_iter().map(|(item, score)| found(item, Some(score))).collect()
}

fn check_outside() -> Result<()> {
    check_not_replayed("Runtime::memory", "use Context::memory")
}

fn no_function(_: &Held) -> Result<Value> {
    Err(Error::internal("a write that is no update was asked for its function"))
}

fn typed<T: DeserializeOwned>(key: &str, value: Json) -> Result<T> {
    codec::from_plain(value)
        .map_err(|misfit| Error::Invalid(format!("the memory key {key:?} cannot be read: {misfit}")))
}

/// One of our own errors as a step's. Only an outage is worth another attempt.
fn own(error: Error) -> Fault {
    Fault(if error.is_outage() { Attempt::Raised(error.into()) } else { Attempt::Failed(error.into()) })
}

type Embed = Arc<dyn Fn(Vec<String>) -> BoxFuture<'static, Result<Vec<Vec<f32>>, Fault>> + Send + Sync>;

/// An embedding function for [`Memory::search`], with the vectors that it has made. Keep one, or clones of it, so that
/// each value is embedded only once.
///
/// ```
/// use onceward::{Embedder, Result, Runtime};
///
/// # #[tokio::main]
/// # async fn main() -> Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let runtime = Runtime::open(&folder.path().join("ledger.db").display().to_string()).await?;
/// // A real one would ask a model.
/// let vector = |text: &String| ["tea", "train"].map(|word| text.matches(word).count() as f32).to_vec();
/// let embedder = Embedder::new(move |texts| async move { Ok(texts.iter().map(vector).collect()) });
///
/// let notes = runtime.memory(["customer", "7"]);
/// notes.put("drink", "likes green tea").await?;
/// notes.put("travel", "goes by train").await?;
/// assert_eq!(notes.search::<String>("tea or coffee?", "", 1, &embedder).await?[0].key, "drink");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Embedder {
    embed: Embed,
    cache: Arc<Embeddings>,
}

impl Embedder {
    /// `embed` takes some texts, and returns a vector for each.
    pub fn new<F>(embed: impl Fn(Vec<String>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Vec<Vec<f32>>, Fault>> + Send + 'static,
    {
        Self { embed: Arc::new(move |texts| Box::pin(embed(texts))), cache: Arc::default() }
    }
}

/// A value that a search has found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Match<T> {
    /// Its key.
    pub key: String,
    /// The value.
    pub value: T,
    /// Its cosine similarity to the text, from -1 to 1.
    pub score: f64,
}
