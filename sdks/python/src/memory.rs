//! Memory across runs.

use std::sync::Arc;

use onceward::memory::{self, Computed, Held, MemoryChange, MemoryWrite};
use onceward::operation::{EffectUpdate, EraseMemory, MemoryItem, Remember, Remembering, Wanted};
use onceward::{Client, Error};
use onceward_core::RunId;
use onceward_core::memory::Namespace;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::op::{Op, Shared};
use crate::store::Store;
use crate::values::{Ending, Outcome, Value, raise};

/// What an update's function is to be given.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Compute(pub(crate) Held);

#[pymethods]
impl Compute {
    #[getter]
    fn held(&self) -> Option<Value> {
        if let Held::Value(value) = &self.0 { Some(Value(value.clone())) } else { None }
    }
}

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Write(pub(crate) MemoryWrite);

#[pymethods]
impl Write {
    #[new]
    fn new(namespace: Vec<String>, key: String, value: Option<Value>, is_update: bool) -> Self {
        let change = match value {
            Some(value) => MemoryChange::Put(value.0),
            None if is_update => MemoryChange::Update(Vec::new()),
            None => MemoryChange::Delete,
        };
        Self(MemoryWrite { namespace: Namespace(namespace), key, change })
    }

    fn computed(&self, from: Compute, ending: Ending) -> Self {
        let mut write = self.0.clone();
        if let MemoryChange::Update(results) = &mut write.change {
            results.push(Computed { from: from.0.digest(), outcome: ending.into() });
        }
        Self(write)
    }
}

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Embeddings(Arc<memory::Embeddings>);

#[pymethods]
impl Embeddings {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

#[pyclass(frozen)]
pub(crate) struct Search(Mutex<Option<memory::Search>>, Arc<memory::Embeddings>);

#[pymethods]
impl Search {
    #[getter]
    fn missing(&self) -> Vec<String> {
        self.0.lock().as_ref().map(|search| search.missing().to_vec()).unwrap_or_default()
    }

    fn rank(&self, vectors: Vec<Vec<f32>>, limit: usize) -> PyResult<Vec<(String, Value, f64)>> {
        let search = self.0.lock().take().ok_or_else(|| raise(Error::internal("a search was ranked twice")))?;
        let ranked = search.rank(vectors, limit, &self.1).map_err(raise)?;
        Ok(ranked.into_iter().map(|(item, score)| (item.key, Value(item.value), score)).collect())
    }
}

#[derive(IntoPyObject)]
enum Written {
    Done(Outcome),
    Compute(Compute),
}

/// One namespace, as a run sees it or else from outside.
#[pyclass(frozen)]
pub(crate) struct Memory(Shared<(Client, Vec<String>, Option<RunId>)>);

async fn recall(memory: &(Client, Vec<String>, Option<RunId>), wanted: Wanted) -> onceward::Result<Vec<MemoryItem>> {
    memory.0.recall(memory.1.clone(), wanted, memory.2.clone()).await
}

#[pymethods]
impl Memory {
    #[new]
    fn new(store: &Store, namespace: Vec<String>, run: Option<&str>) -> PyResult<Self> {
        let client = store.client()?.clone();
        let run = run.map(|run| client.run_id(run)).transpose().map_err(raise)?;
        Ok(Self(Shared::new((client, namespace, run), store.tasks.clone())))
    }

    fn get(&self, key: String) -> PyResult<Op> {
        self.0.op(|it| async move { Ok(recall(&it, Wanted::Key(key)).await?.pop().map(|item| Value(item.value))) })
    }

    fn list(&self, prefix: String) -> PyResult<Op> {
        self.0.op(|it| async move {
            let items = recall(&it, Wanted::Keys { prefix, after: None }).await?;
            Ok(items.into_iter().map(|item| (item.key, Value(item.value))).collect::<Vec<_>>())
        })
    }

    fn search(&self, query: String, prefix: String, cache: &Embeddings) -> PyResult<Op> {
        let cache = Arc::clone(&cache.0);
        self.0.op(|it| async move {
            let items = recall(&it, Wanted::Keys { prefix, after: None }).await?;
            Ok(Search(Mutex::new(Some(memory::Search::new(&query, items, &cache)?)), cache))
        })
    }

    fn write(&self, write: Write, within: Option<(String, u32, bool)>) -> PyResult<Op> {
        let within = within.map(|(effect, earlier, has_overwritten)| EffectUpdate { effect, earlier, has_overwritten });
        self.0.op(|it| async move {
            Ok(match it.0.execute(Remember { write: write.0, run: it.2.clone(), within }).await? {
                Remembering::Done(outcome) => Written::Done(outcome.into()),
                Remembering::Compute(held) => Written::Compute(Compute(held)),
            })
        })
    }

    fn erase(&self, reason: String, owner: Option<String>) -> PyResult<Op> {
        self.0.op(|it| async move {
            let erased = it.0.execute(EraseMemory { namespace: Namespace(it.1.clone()), reason, owner }).await?;
            Ok(erased.relatives.iter().map(ToString::to_string).collect::<Vec<_>>())
        })
    }
}
