//! What all the SDKs share about memory: reading every page of a list, and searching by meaning.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use onceward_core::memory::Namespace;
pub use onceward_core::memory::{Computed, Held, MemoryChange, MemoryWrite};
use onceward_core::{Digest, Error, Json, Result, RunId};
use parking_lot::Mutex;

use crate::Client;
use crate::operation::{MemoryItem, Recall, Wanted};

/// The most values that one search compares. Each is embedded once in each process, and then compared in memory.
pub const MAX_SEARCHED: usize = 10_000;
/// How many numbers one embedding function's cache keeps. That is 128 MiB.
const MAX_CACHED: usize = 32 << 20;

impl Client {
    /// Reads a key, or all the keys with a prefix. A `run` that does so is noted as a reader of the namespace.
    pub async fn recall(
        &self,
        namespace: Vec<String>,
        mut wanted: Wanted,
        run: Option<RunId>,
    ) -> Result<Vec<MemoryItem>> {
        let mut items = Vec::new();
        loop {
            let request = Recall { namespace: Namespace(namespace.clone()), wanted: wanted.clone(), run: run.clone() };
            let page = if run.is_some() { self.persist(request).await? } else { self.execute(request).await? };
            items.extend(page.items);
            match (&mut wanted, page.next) {
                (Wanted::Keys { after, .. }, Some(next)) => *after = Some(next),
                _ => return Ok(items),
            }
        }
    }
}

/// The vectors that one embedding function has made, by the digests of their texts.
#[derive(Default)]
pub struct Embeddings(Mutex<HashMap<Digest, Arc<[f32]>>>);

/// One search. Give its [`missing`](Self::missing) texts to the embedding function, and then [`rank`](Self::rank).
pub struct Search {
    items: Vec<(Digest, MemoryItem)>,
    query: Digest,
    known: HashMap<Digest, Arc<[f32]>>,
    missing: Vec<String>,
}

impl Search {
    /// A value that is text is embedded as it is, and any other as its JSON.
    pub fn new(query: &str, items: Vec<MemoryItem>, cache: &Embeddings) -> Result<Self> {
        if items.len() > MAX_SEARCHED {
            return Err(Error::Invalid(format!(
                "a search compares at most {MAX_SEARCHED} values, and this one has {}; give it a prefix, use more \
                 namespaces, or keep such data in a vector database",
                items.len()
            )));
        }
        let (cache, mut known, mut missing, mut seen) = (cache.0.lock(), HashMap::new(), Vec::new(), HashSet::new());
        let mut need = |text: String| {
            let digest = Digest::of(text.as_bytes());
            match cache.get(&digest) {
                Some(vector) => drop(known.insert(digest, Arc::clone(vector))),
                None => missing.extend(seen.insert(digest).then_some(text)),
            }
            digest
        };
        let text_of = |item: &MemoryItem| {
            item.value.plain().map(|plain| if let Json::String(text) = plain { text } else { plain.to_string() })
        };
        let items: Vec<_> = items.into_iter().map(|item| Ok((need(text_of(&item)?), item))).collect::<Result<_>>()?;
        let query = if items.is_empty() { Digest::of(&[]) } else { need(query.to_owned()) };
        Ok(Self { items, query, known, missing })
    }

    /// The texts that have no vector yet. If there are none, the function need not be called.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The `limit` values that are nearest to the query, with their cosine similarities, given `vectors` for the texts
    /// that were missing.
    pub fn rank(mut self, vectors: Vec<Vec<f32>>, limit: usize, cache: &Embeddings) -> Result<Vec<(MemoryItem, f64)>> {
        let refuse = |why: String| Err(Error::Invalid(format!("the embedding function {why}")));
        if vectors.len() != self.missing.len() {
            return refuse(format!("was given {} texts, and returned {} vectors", self.missing.len(), vectors.len()));
        }
        let size = self.known.values().map(|it| it.len()).chain(vectors.iter().map(Vec::len)).next().unwrap_or(1);
        if vectors.iter().any(|vector| vector.len() != size || size == 0 || !vector.iter().all(|it| it.is_finite())) {
            return refuse("must return vectors of finite numbers, all of one length".to_owned());
        }
        let made = self.missing.iter().map(|text| Digest::of(text.as_bytes())).zip(vectors.into_iter().map(Arc::from));
        self.known.extend(made);
        let mut cache = cache.0.lock();
        if cache.len().saturating_add(self.missing.len()).saturating_mul(size) > MAX_CACHED {
            cache.clear();
        }
        cache.extend(self.known.iter().map(|(digest, vector)| (*digest, Arc::clone(vector))));
        drop(cache);

        let vector = |digest| self.known.get(&digest).map_or(&[][..], |vector| vector);
        let mut ranked: Vec<_> =
            self.items.into_iter().map(|(digest, item)| (item, cosine(vector(self.query), vector(digest)))).collect();
        ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        ranked.truncate(limit);
        Ok(ranked)
    }
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>();
    let lengths = (dot(a, a) * dot(b, b)).sqrt();
    if lengths == 0.0 { 0.0 } else { dot(a, b) / lengths }
}
