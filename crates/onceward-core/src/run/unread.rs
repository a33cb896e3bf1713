//! The signals that have been sent to a run, and that no `receive` has taken.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Seq, Value};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Buffered {
    pub(super) name: String,
    pub(super) value: Value,
    /// The entry that put it in the buffer.
    pub(super) at: Seq,
}

/// Each signal is known by the entry that sent it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Unread {
    all: BTreeMap<Seq, Buffered>,
    by_name: BTreeMap<String, BTreeSet<Seq>>,
}

impl Unread {
    pub(super) fn insert(&mut self, sent: Seq, signal: Buffered) {
        self.by_name.entry(signal.name.clone()).or_default().insert(sent);
        self.all.insert(sent, signal);
    }

    pub(super) fn remove(&mut self, sent: Seq) {
        let Some(Buffered { name, .. }) = self.all.remove(&sent) else { return };
        if self.by_name.get_mut(&name).is_some_and(|signals| signals.remove(&sent) && signals.is_empty()) {
            self.by_name.remove(&name);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn count(&self, name: &str) -> usize {
        self.by_name.get(name).map_or(0, BTreeSet::len)
    }

    pub(super) fn contains(&self, sent: Seq, name: &str) -> bool {
        self.all.get(&sent).is_some_and(|signal| signal.name == name)
    }

    /// All of them, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Seq, &Buffered)> {
        self.all.iter().map(|(sent, signal)| (*sent, signal))
    }

    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = (Seq, &Buffered)> {
        self.by_name.get(name).into_iter().flatten().filter_map(|sent| Some((*sent, self.all.get(sent)?)))
    }
}
