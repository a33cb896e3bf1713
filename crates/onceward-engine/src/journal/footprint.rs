//! About how much memory a loaded journal takes, worked out from the sizes of its entries.

use std::collections::BTreeMap;

use onceward_core::{Entry, Event, Fold, Seq, json};

/// What a journal takes with no entries, and what an entry takes besides its text.
const JOURNAL_BYTES: usize = 4 << 10;
const ENTRY_BYTES: usize = 512;
/// An entry smaller than this is counted for as long as it is live, which spares noting its size.
const LARGE_BYTES: usize = 1 << 10;
/// A packer keeps this much of the latest texts, or four times the largest of them.
const WINDOW_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Footprint {
    /// The large entries that the state may still hold, each with its bytes.
    large: BTreeMap<Seq, usize>,
    large_bytes: usize,
    /// What `large_bytes` must come to before the state is next asked which of them it holds.
    review_at: usize,
    text_bytes: usize,
    largest_text: usize,
}

impl Footprint {
    pub(super) fn add(&mut self, Entry { seq, event, .. }: &Entry) {
        // The items of histories are counted apart, as entries share them.
        let event = &event.outlined();
        let text = json::size(event);
        (self.text_bytes, self.largest_text) = (self.text_bytes.saturating_add(text), self.largest_text.max(text));
        // A state keeps only the digest of a step's arguments, which may be a whole conversation each time.
        let is_step =
            matches!(event, Event::StepCompleted { .. } | Event::StepRetrying { .. } | Event::StepFailed { .. });
        let held = text - event.call().filter(|_| is_step).map_or(0, |call| call.args.size());
        if held >= LARGE_BYTES {
            self.large.insert(*seq, held);
            self.large_bytes += held;
        }
    }

    /// For a journal with `live` entries. Reviews get rarer as it grows, so their cost per byte stays constant.
    pub(super) fn bytes(&mut self, state: &impl Fold, live: usize) -> usize {
        let entries = live * ENTRY_BYTES;
        if self.large_bytes > self.review_at {
            if let Some(needed) = state.needed() {
                self.large.retain(|seq, _| needed.binary_search(seq).is_ok());
                self.large_bytes = self.large.values().sum();
            }
            self.review_at = self.large_bytes + (self.large_bytes + entries) / 2;
        }
        // The packer's index of its texts is about half as large as they are.
        let packed = self.text_bytes.min(WINDOW_BYTES.max(4 * self.largest_text));
        JOURNAL_BYTES + entries + self.large_bytes + packed + packed / 2
    }
}
