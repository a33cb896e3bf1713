//! Histories.
//!
//! Serde has no way to pass an object through as it is. So while a value is being encoded or decoded, each history in
//! it travels beside it, and a short string stands in its place. To any other format a history is a sequence.

use std::borrow::Cow;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::LazyLock;

use onceward_core::{Digest, Error, History as Items, Json, Limits, Result, Value};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::codec;
use crate::recent::Recent;

/// A sequence that only grows, such as the messages of a conversation. Recording it costs only what was added.
///
/// An item is recorded as it is pushed, and each read makes a new copy of it. Cloning a history is cheap, and the two
/// then grow apart.
///
/// ```
/// let mut messages = onceward::History::new();
/// messages.push(&"Where is my order?".to_owned())?;
/// assert_eq!(messages.to_vec()?, ["Where is my order?"]);
/// # Ok::<(), onceward::Error>(())
/// ```
pub struct History<T>(Items, PhantomData<fn() -> T>);

impl<T> History<T> {
    /// One that has no items.
    pub fn new() -> Self {
        Self(Items::default(), PhantomData)
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: Serialize + DeserializeOwned> History<T> {
    /// One that has these items.
    pub fn of(items: &[T]) -> Result<Self> {
        let mut history = Self::new();
        history.extend(items).map(|()| history)
    }

    /// Adds an item, unless it cannot be recorded.
    pub fn push(&mut self, item: &T) -> Result<()> {
        self.extend(std::slice::from_ref(item))
    }

    /// Adds all of these items, or none if one cannot be recorded.
    pub fn extend(&mut self, items: &[T]) -> Result<()> {
        let append = |before: Items, item| before.appended(&codec::encode_result(item, &Limits::CEILING)?);
        self.0 = items.iter().try_fold(self.0.clone(), append)?;
        Ok(())
    }

    /// A copy of the item at `index`.
    pub fn get(&self, index: usize) -> Result<Option<T>> {
        self.0.truncated(index.saturating_add(1)).items(index).pop().map(codec::decode).transpose()
    }

    /// Copies of all the items.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.0.items(0).into_iter().map(codec::decode).collect()
    }
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for History<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> PartialEq for History<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }
}

impl<T> std::fmt::Debug for History<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: JsonSchema> JsonSchema for History<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}

thread_local! {
    /// The histories that travel beside the value which is being encoded or decoded.
    static BESIDE: RefCell<Option<Vec<Items>>> = const { RefCell::new(None) };
}

/// The histories whose items are known to be of a type, with the name of that.
static READABLE: LazyLock<Recent<(&'static str, Digest)>> = LazyLock::new(Recent::default);

fn stand_in(items: &Items) -> Json {
    format!("\0history {}", items.id()).into()
}

/// Does `work` with `histories` beside it, and returns those that are there afterwards.
pub(super) fn beside<R>(histories: Vec<Items>, work: impl FnOnce() -> R) -> (R, Vec<Items>) {
    struct PutBack(Option<Vec<Items>>);

    impl Drop for PutBack {
        fn drop(&mut self) {
            BESIDE.set(self.0.take());
        }
    }

    let _outer = PutBack(BESIDE.replace(Some(histories)));
    (work(), BESIDE.take().unwrap_or_default())
}

/// Puts `histories` in the places of the strings that stand for them.
pub(super) fn joined(value: Value, histories: &[Items], limits: &Limits) -> Result<Value> {
    if histories.is_empty() {
        return Ok(value);
    }
    if !histories.iter().all(|it| value.outline().contains(&stand_in(it).to_string())) {
        let why = "its `Serialize` turns a History into something else; give that code `to_vec()` of it";
        return Err(Error::Invalid(format!("the value cannot be recorded: {why}")));
    }
    let name = |text: String, it: &Items| text.replace(&stand_in(it).to_string(), &it.outline());
    Value::from_outline(histories.iter().fold(value.outline().to_owned(), name), histories, limits)
}

/// Decodes `value` without reading its histories, if it has some and `T` takes each of them as a [`History`].
pub(super) fn decode_apart<T: DeserializeOwned>(value: &Value) -> Option<T> {
    let histories = Some(value.histories().cloned().collect::<Vec<_>>()).filter(|it| !it.is_empty())?;
    let replace = |text: String, it: &Items| text.replace(&it.outline(), &stand_in(it).to_string());
    let outline = Value::parse(histories.iter().fold(value.outline().to_owned(), replace), &Limits::CEILING).ok()?;
    let (decoded, untaken) = beside(histories, || codec::from_plain(outline.revealed()?));
    decoded.ok().filter(|_| untaken.is_empty())
}

impl<T> Serialize for History<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match BESIDE.with_borrow_mut(|beside| beside.as_mut().map(|it| it.push(self.0.clone()))) {
            Some(()) => stand_in(&self.0).serialize(serializer),
            None => {
                let items: Result<Vec<_>> = self.0.items(0).into_iter().map(Value::revealed).collect();
                items.map_err(S::Error::custom)?.serialize(serializer)
            }
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for History<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Json::deserialize(deserializer)?;
        let take = |beside: &mut Vec<Items>| Some(beside.remove(beside.iter().position(|it| stand_in(it) == json)?));
        let items = match BESIDE.with_borrow_mut(|beside| take(beside.as_mut()?)) {
            Some(items) => items,
            None => {
                let append = |before: Items, item| before.appended(&Value::from_plain(item, &Limits::CEILING)?);
                let listed = Vec::<Json>::deserialize(json).map_err(D::Error::custom)?;
                listed.into_iter().try_fold(Items::default(), append).map_err(D::Error::custom)?
            }
        };
        let key = |version: &Items| (std::any::type_name::<T>(), version.id());
        let known = items.versions().find(|version| READABLE.has(&key(version))).map_or(0, Items::len);
        let read = |item| codec::decode::<T>(item).map(drop);
        items.items(known).into_iter().try_for_each(read).map_err(D::Error::custom)?;
        READABLE.add(key(&items));
        Ok(Self(items, PhantomData))
    }
}
