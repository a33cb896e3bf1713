//! Remembering what has lately been done, so that it need not be done again, in a bounded amount of memory.

use std::collections::HashSet;
use std::hash::Hash;

use onceward_core::{Digest, History};
use parking_lot::Mutex;

/// A key is kept until at least this many others have been added, and at most twice as many.
const KEPT: usize = 1 << 14;

pub(crate) struct Recent<K>(Mutex<[HashSet<K>; 2]>);

impl<K> Default for Recent<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> Recent<K> {
    pub(crate) fn has(&self, key: &K) -> bool {
        self.0.lock().iter().any(|keys| keys.contains(key))
    }

    pub(crate) fn add(&self, key: K) {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() >= KEPT {
            *older = std::mem::take(newer);
        }
        newer.insert(key);
    }
}

/// The histories that have passed one check, such as that their items have a certain type.
#[derive(Default)]
pub struct CheckedHistories(Recent<Digest>);

impl CheckedHistories {
    /// How many of the first items of `history` need not be checked again.
    pub fn passed(&self, history: &History) -> usize {
        history.versions().find(|version| self.has(version.id())).map_or(0, History::len)
    }

    pub(crate) fn has(&self, id: Digest) -> bool {
        self.0.has(&id)
    }

    /// Notes that all of `history` has passed.
    pub fn add(&self, history: &History) {
        self.0.add(history.id());
    }
}
