//! Journals that are cached between operations, so that a step need not load its run, nor a child its parent.
//!
//! Borrowing one also has this process's writers of it take turns: left to race, all but one would sign for nothing. To
//! rule out a circle, a change borrows its own run, then its parent, then budgets from the outermost in, or
//! nonces.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::{Fold, JournalId, Result};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::loaded::Journal;
use crate::Engine;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// The lock on a journal's slot in the cache. Whoever takes it out puts it back only if its change is committed.
pub(crate) type CacheGuard<S> = OwnedMutexGuard<Option<Journal<S>>>;
type Slot<S> = Arc<tokio::sync::Mutex<Option<Journal<S>>>>;

#[derive(Default)]
pub(crate) struct Cache<S>(Mutex<Kept<S>>);

#[derive(Default)]
struct Kept<S> {
    slots: HashMap<JournalId, (Slot<S>, Instant)>,
    swept: Option<Instant>,
}

impl<S: Fold + Send> Cache<S> {
    fn slot(&self, id: JournalId) -> Slot<S> {
        let (mut kept, now) = (self.0.lock(), Instant::now());
        if kept.swept.is_none_or(|swept| now - swept > FORGOTTEN_AFTER) {
            kept.slots.retain(|_, (slot, used)| Arc::strong_count(slot) > 1 || now - *used < FORGOTTEN_AFTER);
            kept.swept = Some(now);
        }
        let (slot, used) = kept.slots.entry(id).or_insert_with(|| (Arc::default(), now));
        *used = now;
        Arc::clone(slot)
    }

    /// Forgets every journal.
    pub(crate) fn clear(&self) {
        self.0.lock().slots.clear();
    }

    /// What is in the slot may be out of date.
    pub(crate) async fn borrow(&self, id: JournalId) -> CacheGuard<S> {
        self.slot(id).lock_owned().await
    }

    /// The journal as the store has it now, and the lock on its slot.
    pub(crate) async fn fetch(&self, engine: &Engine, id: JournalId) -> Result<(Journal<S>, CacheGuard<S>)> {
        let mut guard = self.borrow(id.clone()).await;
        let journal = match guard.take() {
            Some(kept) => kept.catch_up(engine).await?,
            None => Journal::load(engine, id).await?,
        };
        Ok((journal, guard))
    }

    /// Looks at the journal as the store has it now.
    pub(crate) async fn read<T>(&self, engine: &Engine, id: JournalId, look: impl FnOnce(&S) -> T) -> Result<T> {
        let (journal, mut guard) = self.fetch(engine, id).await?;
        Ok(look(&guard.insert(journal).state))
    }

    /// Keeps a journal, unless its slot is in use.
    pub(crate) fn offer(&self, id: JournalId, journal: Journal<S>) {
        if let Ok(mut guard) = self.slot(id).try_lock() {
            *guard = Some(journal);
        }
    }
}
