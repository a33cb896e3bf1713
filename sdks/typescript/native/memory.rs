//! Memory across runs.

use std::sync::Arc;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::memory::{self, Computed, Held, MemoryChange, MemoryWrite};
use onceward::operation::{EffectUpdate, MemoryItem, Remember, Remembering, Wanted};
use onceward::{Client, Error};
use onceward_core::RunId;
use onceward_core::memory::Namespace;

use crate::call::Next;
use crate::op::{Op, spawn};
use crate::values::{raise, text, value};

/// What an update's function is to be given.
#[napi]
pub struct Compute(pub(crate) Held);

#[napi]
impl Compute {
    #[napi(getter)]
    pub fn held(&self) -> Option<String> {
        if let Held::Value(value) = &self.0 { Some(text(value)) } else { None }
    }

    #[napi(getter)]
    pub fn digest(&self) -> String {
        self.0.digest().to_string()
    }
}

/// A write. With no `value`, it is a deletion unless it `is_update`.
#[napi(object)]
pub struct Write {
    pub namespace: Vec<String>,
    pub key: String,
    pub value: Option<String>,
    pub is_update: bool,
    /// What an update's function has made so far.
    pub made: Option<Vec<Made>>,
    /// Which update it is of the effect that makes it, if one does.
    pub within: Option<Within>,
}

#[napi(object)]
#[derive(Clone)]
pub struct Within {
    pub effect: String,
    pub earlier: u32,
    pub has_overwritten: bool,
}

/// The `result` that an update's function made of the value with the digest `from`.
#[napi(object)]
pub struct Made {
    pub from: String,
    pub result: String,
}

impl Made {
    fn read(self) -> Result<Computed> {
        let from = serde_json::from_value(self.from.into()).map_err(|error| raise(Error::internal(error)))?;
        Ok(Computed { from, outcome: onceward::Outcome::Result(value(self.result)?) })
    }
}

impl Write {
    pub fn read(self) -> Result<MemoryWrite> {
        let change = match self.value {
            Some(text) => MemoryChange::Put(value(text)?),
            None if self.is_update => {
                MemoryChange::Update(self.made.into_iter().flatten().map(Made::read).collect::<Result<_>>()?)
            }
            None => MemoryChange::Delete,
        };
        Ok(MemoryWrite { namespace: Namespace(self.namespace), key: self.key, change })
    }
}

/// A key and its value. A search adds its score.
#[napi(object, object_from_js = false)]
pub struct Found {
    pub key: String,
    pub value: String,
    pub score: Option<f64>,
}

impl From<MemoryItem> for Found {
    fn from(item: MemoryItem) -> Self {
        Self { value: text(&item.value), key: item.key, score: None }
    }
}

#[napi]
#[derive(Default)]
pub struct Embeddings(Arc<memory::Embeddings>);

#[napi]
impl Embeddings {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self::default()
    }
}

#[napi]
pub struct Search(Option<memory::Search>, Arc<memory::Embeddings>);

#[napi]
impl Search {
    #[napi]
    pub fn missing(&self) -> Vec<String> {
        self.0.as_ref().map(|search| search.missing().to_vec()).unwrap_or_default()
    }

    #[napi]
    pub fn rank(&mut self, vectors: Vec<Vec<f64>>, limit: u32) -> Result<Vec<Found>> {
        let search = self.0.take().ok_or_else(|| raise(Error::internal("a search was ranked twice")))?;
        let vectors = vectors.into_iter().map(|vector| vector.into_iter().map(|it| it as f32).collect()).collect();
        let ranked = search.rank(vectors, limit as usize, &self.1).map_err(raise)?;
        Ok(ranked.into_iter().map(|(item, score)| Found { score: Some(score), ..item.into() }).collect())
    }
}

/// The memory of a store, as a run sees it or else from outside.
#[napi]
pub struct Memory(pub(crate) Client, pub(crate) Option<RunId>);

impl Memory {
    fn recall(
        &self,
        namespace: Vec<String>,
        wanted: Wanted,
    ) -> impl Future<Output = onceward::Result<Vec<MemoryItem>>> + use<> {
        let (client, run) = (self.0.clone(), self.1.clone());
        async move { client.recall(namespace, wanted, run).await }
    }

    fn find<'e>(&self, env: &'e Env, namespace: Vec<String>, wanted: Wanted) -> Result<Op<'e, Vec<Found>>> {
        let items = self.recall(namespace, wanted);
        spawn(env, async move { Ok(items.await?.into_iter().map(Found::from).collect()) })
    }
}

#[napi]
impl Memory {
    #[napi]
    pub fn get<'e>(&self, env: &'e Env, namespace: Vec<String>, key: String) -> Result<Op<'e, Vec<Found>>> {
        self.find(env, namespace, Wanted::Key(key))
    }

    #[napi]
    pub fn list<'e>(&self, env: &'e Env, namespace: Vec<String>, prefix: String) -> Result<Op<'e, Vec<Found>>> {
        self.find(env, namespace, Wanted::Keys { prefix, after: None })
    }

    #[napi]
    pub fn search<'e>(
        &self,
        env: &'e Env,
        namespace: Vec<String>,
        prefix: String,
        query: String,
        cache: &Embeddings,
    ) -> Result<Op<'e, Search>> {
        let (items, cache) = (self.recall(namespace, Wanted::Keys { prefix, after: None }), Arc::clone(&cache.0));
        spawn(env, async move {
            let search = memory::Search::new(&query, items.await?, &cache)?;
            Ok(Search(Some(search), cache))
        })
    }

    #[napi]
    pub fn write<'e>(&self, env: &'e Env, write: Write) -> Result<Op<'e, Next>> {
        let within = (write.within.clone()).map(|Within { effect, earlier, has_overwritten }| EffectUpdate {
            effect,
            earlier,
            has_overwritten,
        });
        let (client, request) = (self.0.clone(), Remember { write: write.read()?, run: self.1.clone(), within });
        spawn(env, async move {
            Ok(match client.execute(request).await? {
                Remembering::Done(outcome) => Next { outcome: Some(outcome.into()), ..Next::default() },
                Remembering::Compute(held) => Next { compute: Some(Compute(held)), ..Next::default() },
            })
        })
    }
}
