//! Memory that outlives runs: values under keys, in namespaces. Each namespace has a journal.
//!
//! A run's write is an effect on the ledger. Its intent, the entry here and its outcome are one append, so it is never
//! in doubt.
//!
//! An update applies a function of the user's, which the engine cannot call. So the writer sends what its function
//! made of some value. The engine takes that only if the key still holds that value, and otherwise replies with what
//! it holds now. No lock is taken, and no write is lost.

mod left_behind;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::left_behind::Likeness;
use crate::run::Call;
use crate::{Digest, Entry, Error, Event, Fold, Limits, Outcome, Result, RunId, Seq, Timestamp, Value};

/// The most keys, and the most bytes of values, that one namespace may hold. An engine keeps all of one in memory.
pub const MAX_KEYS: usize = 100_000;
/// See [`MAX_KEYS`].
pub const MAX_BYTES: usize = 64 << 20;
const MAX_PARTS: usize = 16;
/// How many of its latest readers a namespace knows, so that their further reads need no entry.
const RECENT_READERS: usize = 16;

/// The name of a namespace, such as `["customer", "7"]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Namespace(pub Vec<String>);

impl Namespace {
    /// Refuses a name that is empty or too long.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        if !(1..=MAX_PARTS).contains(&self.0.len()) {
            return Err(Error::Invalid(format!(
                "the name of a memory namespace must have from 1 to {MAX_PARTS} parts"
            )));
        }
        self.0.iter().try_for_each(|part| limits.check_name("part of a memory namespace's name", part))
    }
}

/// What a key holds. `Nothing` is not the same as JSON's `null`.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the type says it")]
pub enum Held {
    Nothing,
    Value(Value),
}

impl Held {
    /// The length of its value's text.
    pub fn size(&self) -> usize {
        if let Self::Value(value) = self { value.size() } else { 0 }
    }

    /// Tells it from anything else that a key could hold.
    pub fn digest(&self) -> Digest {
        Digest::of(if let Self::Value(value) = self { value.text().as_bytes() } else { &[] })
    }
}

/// What an update's function made of what a key held.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Computed {
    /// The [digest](Held::digest) of what it was given.
    pub from: Digest,
    /// The new value, or the function's error.
    pub outcome: Outcome,
}

/// What an update records as its result. With `before`, a later update can be told to be the same one or another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type says it")]
pub struct Updated {
    pub before: Held,
    pub after: Value,
}

impl Updated {
    /// Reads an update's result.
    pub fn read(result: &Value) -> Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(result.text());
        reader.disable_recursion_limit();
        Self::deserialize(&mut reader).map_err(Error::internal)
    }

    /// The reverse.
    pub fn write(&self) -> Result<Value> {
        Value::parse(crate::json::write(self)?, &Limits::CEILING)
    }
}

/// What is to become of a key.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemoryChange {
    /// It is to hold this.
    Put(Value),
    /// It is to hold nothing.
    Delete,
    /// It is to hold what a function makes of what it holds. These are the function's results so far.
    Update(Vec<Computed>),
}

/// A write to memory.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "the type says it")]
pub struct MemoryWrite {
    pub namespace: Namespace,
    pub key: String,
    pub change: MemoryChange,
}

impl MemoryWrite {
    const PUT: &str = "onceward.memory.put";
    const DELETE: &str = "onceward.memory.delete";
    /// The name of the effect that an update is.
    pub const UPDATE: &str = "onceward.memory.update";

    /// Whether an effect of this name comes to the same however often it is made.
    pub(crate) fn is_harmless_to_repeat(name: &str) -> bool {
        [Self::PUT, Self::DELETE].contains(&name)
    }

    /// The name and the arguments of the effect that makes it.
    pub fn call(&self) -> Result<(&'static str, Value)> {
        let (name, value) = match &self.change {
            MemoryChange::Put(value) => (Self::PUT, format!(r#","value":{}"#, value.text())),
            MemoryChange::Delete => (Self::DELETE, String::new()),
            MemoryChange::Update(_) => (Self::UPDATE, String::new()),
        };
        let (namespace, key) = (serde_json::json!(self.namespace), serde_json::json!(self.key));
        Ok((name, Value::parse(format!(r#"{{"namespace":{namespace},"key":{key}{value}}}"#), &Limits::CEILING)?))
    }

    /// Whether the effect `later` leaves this write with no trace in what its key holds. An update builds on the one
    /// before it, so it does not overwrite that.
    pub fn is_overwritten_by(&self, later: &Call) -> Result<bool> {
        let (name, is_update) = (&later.key.site.name, matches!(self.change, MemoryChange::Update(_)));
        if !Self::is_harmless_to_repeat(name) && (is_update || name != Self::UPDATE) {
            return Ok(false);
        }
        let args = later.args.plain()?;
        Ok(args["key"] == self.key.as_str() && args["namespace"] == serde_json::json!(self.namespace))
    }

    /// Refuses names that are empty or too long.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        self.namespace.check(limits).and(limits.check_name("memory key", &self.key))
    }

    /// The values that it carries.
    pub fn values(&self) -> Vec<&Value> {
        fn carried(computed: &Computed) -> Option<&Value> {
            match &computed.outcome {
                Outcome::Result(value) => Some(value),
                Outcome::Error(error) => error.data.as_ref(),
            }
        }
        match &self.change {
            MemoryChange::Put(value) => vec![value],
            MemoryChange::Delete => Vec::new(),
            MemoryChange::Update(computed) => computed.iter().filter_map(carried).collect(),
        }
    }

    /// For an update, what its function has made of `held`, if it has been given that.
    pub fn computed_from(&self, held: &Held) -> Option<&Outcome> {
        let (MemoryChange::Update(computed), digest) = (&self.change, held.digest()) else { return None };
        computed.iter().find(|it| it.from == digest).map(|it| &it.outcome)
    }
}

/// What comes of a write.
#[derive(Clone, Debug, PartialEq)]
pub enum MemoryRuling {
    /// It has this outcome, once this event is in the namespace's journal.
    Done(Outcome, Option<Box<Event>>),
    /// The update's function must first be given this.
    Compute(Held),
}

/// One value in a namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Remembered {
    /// The entry that wrote it.
    pub at: Seq,
    /// When that was.
    pub time: Timestamp,
    /// The value.
    pub value: Value,
    /// The run that wrote it, if one did.
    pub run: Option<RunId>,
}

/// What the journal of one namespace adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Whether it has been erased. The namespace then goes on, empty, in another journal.
    pub is_erased: bool,
    values: BTreeMap<String, Remembered>,
    bytes: usize,
    readers: VecDeque<(RunId, Seq)>,
}

impl Memory {
    /// The kinds of entry that name the runs which have read or written it.
    pub const KINDS: &[&str] = &["memory.read", "memory.written", "memory.deleted"];

    /// What `key` holds.
    pub fn get(&self, key: &str) -> Option<&Remembered> {
        self.values.get(key)
    }

    /// The keys that begin with `prefix` and come `after` that key, in order.
    pub fn list<'a>(
        &'a self,
        prefix: &'a str,
        after: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a String, &'a Remembered)> {
        let from = after.filter(|after| *after >= prefix).map_or(Bound::Included(prefix), Bound::Excluded);
        self.values.range::<str, _>((from, Bound::Unbounded)).take_while(move |(key, _)| key.starts_with(prefix))
    }

    /// The event that notes that `run` has read it, unless that is known.
    pub fn read_by(&self, run: &RunId) -> Option<Event> {
        self.readers.iter().all(|(reader, _)| reader != run).then(|| Event::MemoryRead { run: run.clone() })
    }

    /// Rules on a write, which `run` makes if it is given.
    pub fn rule(&self, write: &MemoryWrite, run: Option<&RunId>) -> Result<MemoryRuling> {
        let (key, run, old) = (write.key.clone(), run.cloned(), self.get(&write.key).map(|it| &it.value));
        let done = |result, event: Option<Event>| Ok(MemoryRuling::Done(Outcome::Result(result), event.map(Box::new)));
        let (value, result) = match &write.change {
            MemoryChange::Delete => return done(Value::default(), old.map(|_| Event::MemoryDeleted { key, run })),
            MemoryChange::Put(value) => (value.clone(), Value::default()),
            MemoryChange::Update(_) => {
                let before = old.cloned().map_or(Held::Nothing, Held::Value);
                match write.computed_from(&before).cloned() {
                    None => return Ok(MemoryRuling::Compute(before)),
                    Some(Outcome::Result(after)) => (after.clone(), Updated { before, after }.write()?),
                    // The error may quote what was read.
                    Some(error) => {
                        return Ok(MemoryRuling::Done(error, run.and_then(|run| self.read_by(&run)).map(Box::new)));
                    }
                }
            }
        };
        let bytes = self.bytes - old.map_or(0, Value::size) + value.size();
        if bytes > MAX_BYTES || (old.is_none() && self.values.len() >= MAX_KEYS) {
            let why = format!(
                "a memory namespace holds at most {MAX_KEYS} keys and {} MiB; delete some, or use more namespaces",
                MAX_BYTES >> 20
            );
            return Ok(MemoryRuling::Done(Outcome::Error(Error::Invalid(why).into()), None));
        }
        done(result, Some(Event::MemoryWritten { key, value, run }))
    }
}

impl Fold for Memory {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        let replaced = match &entry.event {
            _ if self.is_erased => return Err("its namespace has been erased"),
            Event::MemoryWritten { key, value, run } => {
                self.bytes += value.size();
                let written = Remembered { at: entry.seq, time: entry.time, value: value.clone(), run: run.clone() };
                self.values.insert(key.clone(), written)
            }
            Event::MemoryDeleted { key, .. } => self.values.remove(key),
            Event::MemoryRead { run } => {
                self.readers.push_front((run.clone(), entry.seq));
                self.readers.truncate(RECENT_READERS);
                None
            }
            Event::Erased { .. } => {
                *self = Self { is_erased: true, ..Self::default() };
                None
            }
            Event::Bookmarked { .. } => None,
            _ => return Err("it cannot happen to a memory namespace"),
        };
        self.bytes -= replaced.map_or(0, |it| it.value.size());
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed: Vec<_> =
            self.values.values().map(|it| it.at).chain(self.readers.iter().map(|it| it.1)).collect();
        needed.sort_unstable();
        Some(needed)
    }
}
