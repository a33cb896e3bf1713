//! The items of a history, which `_values/history.py` holds.

use onceward::{Limits, Value};
use pyo3::prelude::*;

use crate::json;
use crate::values::raise;

#[pyclass(frozen, eq, hash)]
#[derive(Default)]
pub(crate) struct Items(pub(crate) onceward_core::History);

impl PartialEq for Items {
    fn eq(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }
}

impl std::hash::Hash for Items {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.0.id().hash(hasher);
    }
}

#[pymethods]
impl Items {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    #[getter]
    fn id(&self) -> String {
        self.0.id().to_string()
    }

    #[getter]
    fn may_have_tags(&self) -> bool {
        self.0.may_have_tags()
    }

    fn appended(&self, data: &Bound<'_, PyAny>, with_tags: bool) -> PyResult<Option<Self>> {
        let append = |item: Value| self.0.appended(&item).map(Self).map_err(raise);
        json::value(data, with_tags, &Limits::CEILING).map_err(raise)?.map(append).transpose()
    }

    fn truncated(&self, len: usize) -> Self {
        Self(self.0.truncated(len).clone())
    }

    fn text(&self, start: usize) -> String {
        self.0.text_from(start)
    }
}

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Checked(onceward::CheckedHistories);

#[pymethods]
impl Checked {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn passed(&self, items: &Items) -> usize {
        self.0.passed(&items.0)
    }

    fn add(&self, items: &Items) {
        self.0.add(&items.0);
    }
}
