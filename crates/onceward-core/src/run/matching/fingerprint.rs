//! Hashing how far a replay has come, so that a model checker can tell one state of a driver from another.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Lane, Replay, Tally};

/// A hash of `items` that does not depend on their order.
fn in_any_order<T: Hash>(items: impl IntoIterator<Item = T>) -> u64 {
    let hash = |item: T| {
        let mut hasher = DefaultHasher::new();
        item.hash(&mut hasher);
        hasher.finish()
    };
    items.into_iter().map(hash).fold(0, u64::wrapping_add)
}

/// This tells apart replays that began with the same records. What follows from those records, or only indexes the
/// unclaimed ones, is left out.
impl Hash for Replay {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self {
            unclaimed,
            spent,
            guessed,
            defined,
            effects,
            keep_before,
            lanes,
            by_key: _,
            recorded_functions: _,
            inside: _,
            effects_in: _,
            effects_under: _,
            parents: _,
            strands: _,
        } = self;
        (unclaimed, effects, keep_before).hash(hasher);
        [in_any_order(spent), in_any_order(guessed), in_any_order(defined), in_any_order(lanes)].hash(hasher);
    }
}

impl Hash for Lane {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { sites, order, unmade, closed, handed } = self;
        (in_any_order(sites), order, unmade, closed, handed).hash(hasher);
    }
}

impl Hash for Tally {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { recorded, expected, made, identical, open, overlapped, by_count: _, by_digest: _ } = self;
        (recorded, expected, made, in_any_order(identical), open, overlapped).hash(hasher);
    }
}
