//! G13: from every state, the runs can come to rest with no further fault and no person.
//!
//! A driver that polls for ever always has a move, so looking at one state at a time would not show that it is stuck.
//! The moves are noted as they are explored, and followed backwards afterwards.

use std::collections::{HashMap, HashSet};

/// States are known by their hashes.
#[derive(Default)]
pub(crate) struct Graph {
    /// For each state, those that lead to it by themselves.
    sources: HashMap<u64, Vec<u64>>,
    at_rest: Vec<u64>,
    restless: HashSet<u64>,
}

impl Graph {
    pub(crate) fn add_state(&mut self, state: u64, is_at_rest: bool) {
        match is_at_rest {
            true => self.at_rest.push(state),
            false => drop(self.restless.insert(state)),
        }
    }

    pub(crate) fn add_move(&mut self, from: u64, to: u64) {
        self.sources.entry(to).or_default().push(from);
    }

    /// The states from which there is no way to rest.
    pub(crate) fn stuck(mut self) -> HashSet<u64> {
        while let Some(state) = self.at_rest.pop() {
            let sources = self.sources.remove(&state).unwrap_or_default();
            self.at_rest.extend(sources.into_iter().filter(|source| self.restless.remove(source)));
        }
        self.restless
    }
}
