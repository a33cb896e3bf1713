//! Histories in a journal, where an entry has only the items that no earlier one has.
//!
//! An abridged history names the entry `at` which the version before it is. A reader that has come from there has that
//! version at hand. Any other follows those entries back, with a [`Rebuilding`].

use std::collections::HashMap;

use super::outline::{write, written_in};
use super::{History, Value};
use crate::{Digest, Event, Result, Seq};

/// Reading one more entry is taken to cost as much as this many bytes of it.
const ENTRY_BYTES: usize = 4096;
/// What an item takes in memory besides its text.
const ITEM_BYTES: usize = 512;
/// Histories that are no longer used are forgotten after this many bytes of others, or a few times the largest entry.
const WINDOW_BYTES: usize = 4 << 20;

/// How much a reader may have to read for `history`. Past that, it is written whole again. So the cost of reading it
/// follows its own size, whatever else its entries hold.
fn cost_limit(history: &History) -> usize {
    (1 << 20) + 64 * history.bytes()
}

/// The histories that the recent entries of one journal have, by their ids.
#[derive(Default)]
pub struct JournaledHistories {
    recent: HashMap<Digest, Journaled>,
    older: HashMap<Digest, Journaled>,
    recent_bytes: usize,
    largest_bytes: usize,
    total_bytes: usize,
}

#[derive(Clone)]
struct Journaled {
    history: History,
    /// The entry that has its last items.
    at: Seq,
    /// The bytes to be read in following it back, besides its items.
    cost: usize,
}

fn footprint(value: &Value) -> usize {
    value.size() + value.histories().map(History::len).sum::<usize>() * ITEM_BYTES
}

fn cost_of(event: &mut Event) -> usize {
    let besides_histories = |value: &mut Value| {
        let written = written_in(value.outline()).unwrap_or_default();
        value.outline().len() - written.iter().map(|(start, _, end)| end - start).sum::<usize>()
    };
    ENTRY_BYTES + event.values_mut().map(besides_histories).sum::<usize>()
}

impl Event {
    /// The same event with only the ids of its histories. It is for measuring, as it cannot be stored.
    pub fn outlined(&self) -> Self {
        let mut event = self.clone();
        for value in event.values_mut().filter(|value| value.histories().next().is_some()) {
            *value = Value::new(value.0.outline.clone(), Vec::new());
        }
        event
    }
}

impl JournaledHistories {
    /// The most memory that the items can take. Those forgotten here count too, as the journal's state may hold them.
    pub fn bytes(&self) -> usize {
        self.total_bytes
    }

    /// The history that has this id.
    pub fn find(&mut self, id: Digest) -> Option<History> {
        self.used(id).map(|it| it.history)
    }

    /// What to store for `event` as entry `seq`, if it has histories.
    pub fn abridge(&mut self, event: &mut Event, seq: Seq) -> Result<Option<Event>> {
        if !event.values_mut().any(|value| value.has_histories()) {
            return Ok(None);
        }
        let (mut event, cost, mut bytes) = (event.clone(), cost_of(event), 0);
        for value in event.values_mut() {
            bytes += footprint(value);
            // This also refuses a value that came abridged, which no reader could be sure to restore.
            *value = value.reading_histories(|it| it.on(None))?.rewriting_histories(|text, history| {
                let is_near = |it: &Journaled| it.history.len() == history.len() || it.cost < cost_limit(history);
                let before = history.versions().find_map(|version| self.used(version.id())).filter(is_near);
                let is_new = before.as_ref().map_or(0, |it| it.history.len()) < history.len();
                write(text, history, is_new, before.as_ref().map(|it| &it.history), before.as_ref().map(|it| it.at));
                is_new.then(|| self.add(history, seq, cost, before.as_ref()));
            })?;
        }
        self.forget_unused(bytes);
        Ok(Some(event))
    }

    /// The histories that must be rebuilt before `event`, as it was stored in entry `seq`, can be restored.
    pub fn missing(&mut self, event: &mut Event, seq: Seq) -> Result<Vec<Rebuilding>> {
        let mut missing = Vec::<Rebuilding>::new();
        for value in event.values_mut() {
            for (id, at) in written_in(value.outline())?.iter().filter_map(|(_, it, _)| it.after.zip(it.at)) {
                if at < seq && self.used(id).is_none() && missing.iter().all(|it| it.id != id) {
                    missing.push(Rebuilding { id, at, wanted: Some((id, at)), parts: Vec::new(), cost: 0 });
                }
            }
        }
        Ok(missing)
    }

    /// The reverse of [`abridge`](Self::abridge).
    pub fn restore(&mut self, event: &mut Event, seq: Seq) -> Result<()> {
        if !event.values_mut().any(|value| value.has_histories()) {
            return Ok(());
        }
        let (cost, mut bytes) = (cost_of(event), 0);
        for value in event.values_mut() {
            *value = value.reading_histories(|written| {
                let before = written.after.and_then(|id| self.used(id));
                let history = written.on(before.as_ref().map(|it| it.history.clone()))?;
                written.id.inspect(|_| self.add(&history, seq, cost, before.as_ref()));
                Ok(history)
            })?;
            bytes += footprint(value);
        }
        self.forget_unused(bytes);
        Ok(())
    }

    fn used(&mut self, id: Digest) -> Option<Journaled> {
        self.recent.extend(self.older.remove_entry(&id));
        self.recent.get(&id).cloned()
    }

    fn add(&mut self, history: &History, at: Seq, cost: usize, before: Option<&Journaled>) {
        let bytes = |history: &History| history.bytes() + history.len() * ITEM_BYTES;
        let added = bytes(history) - before.map_or(0, |it| bytes(&it.history));
        (self.recent_bytes, self.total_bytes) = (self.recent_bytes + ENTRY_BYTES + added, self.total_bytes + added);
        let cost = cost + before.map_or(0, |it| it.cost);
        self.older.remove(&history.id());
        self.recent.insert(history.id(), Journaled { history: history.clone(), at, cost });
    }

    fn forget_unused(&mut self, entry_bytes: usize) {
        self.largest_bytes = self.largest_bytes.max(entry_bytes);
        if self.recent_bytes > WINDOW_BYTES + 2 * self.largest_bytes {
            self.older = std::mem::take(&mut self.recent);
            (self.recent_bytes, self.largest_bytes) = (0, 0);
        }
    }
}

/// A history being put together from the entries that added to it, newest first. They need not be trusted, as the
/// result must have the id that was asked for. Here `None` means that one of them is damaged.
pub struct Rebuilding {
    id: Digest,
    at: Seq,
    wanted: Option<(Digest, Seq)>,
    parts: Vec<Vec<Value>>,
    cost: usize,
}

impl Rebuilding {
    /// The entry that is needed next.
    pub fn wanted(&self) -> Option<Seq> {
        self.wanted.map(|(_, at)| at)
    }

    /// Takes the wanted entry's event, as it was stored.
    pub fn supply(&mut self, mut event: Event) -> Option<()> {
        let seq = self.wanted()?;
        self.cost += cost_of(&mut event);
        for value in event.values_mut().collect::<Vec<_>>().into_iter().rev() {
            for (_, written, _) in written_in(value.outline()).ok()?.into_iter().rev() {
                if self.wanted.is_some_and(|(id, at)| (Some(id), at) == (written.id, seq)) {
                    self.parts.push(written.items().collect());
                    self.wanted = written.after.zip(written.at);
                }
            }
        }
        self.wanted().is_none_or(|next| next < seq).then_some(())
    }

    /// Adds the history to those of its journal.
    pub fn finish(self, histories: &mut JournaledHistories) -> Option<()> {
        let mut items = self.parts.iter().rev().flatten();
        let history = items.try_fold(History::default(), |history, item| history.appended(item)).ok()?;
        (history.id() == self.id).then(|| histories.add(&history, self.at, self.cost, None))
    }
}
