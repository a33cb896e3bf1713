//! The items of a history, which `src/history.ts` holds.

use napi::Result;
use napi::bindgen_prelude::ClassInstance;
use napi_derive::napi;
use onceward::{Limits, Value};

use crate::values::{raise, value};

#[napi]
#[derive(Default)]
pub struct Items(onceward_core::History);

/// The histories that an outline names, as JavaScript passes them.
pub type Named<'e> = Option<Vec<ClassInstance<'e, Items>>>;

/// Accepts an outline that the SDK has written.
pub fn outlined(outline: String, named: Named<'_>, limits: &Limits) -> Result<Value> {
    match named.into_iter().flatten().map(|it| it.0.clone()).collect::<Vec<_>>().as_slice() {
        [] => Value::parse(outline, limits),
        histories => Value::from_outline(outline, histories, limits),
    }
    .map_err(raise)
}

/// The outline of `value`, and the histories that it names. A tool's changes are read from the text alone, so a value
/// that has some is given whole.
pub fn outline_of(value: &Value) -> (String, Vec<Items>) {
    match value.outline().starts_with(r#"{"$":"changed""#) {
        true => (value.text().to_owned(), Vec::new()),
        false => (value.outline().to_owned(), value.histories().cloned().map(Items).collect()),
    }
}

#[napi]
impl Items {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    #[napi(getter)]
    pub fn length(&self) -> u32 {
        self.0.len() as u32
    }

    #[napi(getter)]
    pub fn id(&self) -> String {
        self.0.id().to_string()
    }

    #[napi]
    pub fn appended(&self, item: String) -> Result<Items> {
        self.0.appended(&value(item)?).map(Self).map_err(raise)
    }

    #[napi]
    pub fn truncated(&self, length: u32) -> Items {
        Self(self.0.truncated(length as usize).clone())
    }

    #[napi]
    pub fn text(&self, start: u32) -> String {
        self.0.text_from(start as usize)
    }
}

#[napi]
#[derive(Default)]
pub struct Checked(onceward::CheckedHistories);

#[napi]
impl Checked {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    #[napi]
    pub fn passed(&self, items: &Items) -> u32 {
        self.0.passed(&items.0) as u32
    }

    #[napi]
    pub fn add(&self, items: &Items) {
        self.0.add(&items.0);
    }
}
