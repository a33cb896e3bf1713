//! Journals that are cached between operations, so that a step need not load its run, nor a child its parent.
//!
//! Borrowing one also has this process's writers of it take turns: left to race, all but one would sign for nothing. To
//! rule out a circle, a change borrows its own run, then its parent, then budgets from the outermost in, and then
//! nonces or one memory namespace.
//!
//! A cache is bounded by bytes, and drops first what was used longest ago. It is divided into [shares](Share), so that
//! a crowd of parked runs cannot push out one that is taking steps. The latest journal in a share stays whatever its
//! size, since loading a large run again for each of its steps would take as much memory, and far more time.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::account::Account;
use onceward_core::memory::Memory;
use onceward_core::nonce::Nonces;
use onceward_core::run::{Phase, Run};
use onceward_core::{Fold, JournalId, Result};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::loaded::Journal;
use crate::Engine;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// A part of a cache that has a limit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Share {
    /// Runs that this process drives. It has no limit: their agents hold the same values, and a worker's concurrency
    /// bounds how many there are.
    DrivenHere,
    /// Runs that a server's clients drive. It has three quarters of the cache.
    DrivenByClient,
    /// All other journals. It has one quarter.
    Resting,
}

/// The state of a journal that is worth caching.
pub(crate) trait Cached: Fold + Send {
    fn is_leased(&self) -> bool {
        false
    }
}

impl Cached for Run {
    fn is_leased(&self) -> bool {
        self.phase == Phase::Leased
    }
}

impl Cached for Account {}
impl Cached for Memory {}
impl Cached for Nonces {}

type Place<S> = Arc<tokio::sync::Mutex<Option<Journal<S>>>>;

pub(crate) struct Cache<S>(Arc<Mutex<Kept<S>>>);

struct Kept<S> {
    slots: HashMap<JournalId, Slot<S>>,
    shares: [Usage; 3],
    uses: u64,
    swept: Instant,
}

struct Slot<S> {
    place: Place<S>,
    used: Instant,
    /// The share that counts its journal, and the number of its last use.
    counted: Option<(Share, u64)>,
}

/// The journals in one share, by their last use, each with its bytes.
struct Usage {
    journals: BTreeMap<u64, (JournalId, usize)>,
    bytes: usize,
    limit_bytes: usize,
}

impl<S> Kept<S> {
    fn uncount(&mut self, id: &JournalId) {
        if let Some((share, last_use)) = self.slots.get_mut(id).and_then(|slot| slot.counted.take()) {
            let usage = &mut self.shares[share as usize];
            usage.bytes -= usage.journals.remove(&last_use).map_or(0, |(_, bytes)| bytes);
        }
    }

    /// One that is borrowed keeps its slot, and is counted again when it comes back.
    fn evict(&mut self, id: &JournalId) -> Option<Slot<S>> {
        self.uncount(id);
        if Arc::strong_count(&self.slots.get(id)?.place) == 1 { self.slots.remove(id) } else { None }
    }

    /// Counts a journal as just used, and returns those that must make room for it.
    fn count(&mut self, id: &JournalId, share: Share, bytes: usize) -> Vec<Slot<S>> {
        self.uses += 1;
        self.slots.entry(id.clone()).and_modify(|slot| slot.counted = Some((share, self.uses)));
        self.shares[share as usize].journals.insert(self.uses, (id.clone(), bytes));
        self.shares[share as usize].bytes += bytes;
        let mut evicted = Vec::new();
        while let Usage { journals, bytes, limit_bytes } = &self.shares[share as usize]
            && bytes > limit_bytes
            && let Some((oldest, _)) = journals.values().next().filter(|(oldest, _)| oldest != id)
        {
            evicted.extend(self.evict(&oldest.clone()));
        }
        evicted
    }

    fn forget_unused(&mut self, now: Instant) {
        let unused = self.slots.iter().filter(|(_, slot)| now - slot.used >= FORGOTTEN_AFTER);
        for id in unused.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.evict(&id);
        }
        self.swept = now;
    }
}

/// The lock on a journal's slot in the cache. Whoever takes it out puts it back only if its change is committed.
pub(crate) struct CacheGuard<S: Cached> {
    lock: OwnedMutexGuard<Option<Journal<S>>>,
    id: JournalId,
    kept: Arc<Mutex<Kept<S>>>,
}

impl<S: Cached> Deref for CacheGuard<S> {
    type Target = Option<Journal<S>>;

    fn deref(&self) -> &Self::Target {
        &self.lock
    }
}

impl<S: Cached> DerefMut for CacheGuard<S> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.lock
    }
}

impl<S: Cached> Drop for CacheGuard<S> {
    fn drop(&mut self) {
        let size = self.lock.as_mut().map(|journal| {
            (if journal.state.is_leased() { journal.share_if_leased } else { Share::Resting }, journal.bytes())
        });
        let (place, mut kept) = (OwnedMutexGuard::mutex(&self.lock), self.kept.lock());
        // The cache may have been cleared meanwhile.
        if kept.slots.get(&self.id).is_some_and(|slot| Arc::ptr_eq(&slot.place, place)) {
            kept.uncount(&self.id);
            let evicted = match size {
                Some((share, bytes)) => kept.count(&self.id, share, bytes),
                None if Arc::strong_count(place) == 2 => kept.slots.remove(&self.id).into_iter().collect(),
                None => Vec::new(),
            };
            // Freeing a large journal takes a while, so others are let in first.
            drop((kept, evicted));
        }
    }
}

impl<S: Cached> Cache<S> {
    pub(crate) fn new(bytes: usize) -> Arc<Self> {
        let usage = |limit_bytes| Usage { journals: BTreeMap::new(), bytes: 0, limit_bytes };
        let shares = [usize::MAX, bytes - bytes / 4, bytes / 4].map(usage);
        Arc::new(Self(Arc::new(Mutex::new(Kept { slots: HashMap::new(), shares, uses: 0, swept: Instant::now() }))))
    }

    fn place(&self, id: &JournalId) -> Place<S> {
        let (mut kept, now) = (self.0.lock(), Instant::now());
        if now - kept.swept > FORGOTTEN_AFTER {
            kept.forget_unused(now);
        }
        let slot =
            kept.slots.entry(id.clone()).or_insert_with(|| Slot { place: Arc::default(), used: now, counted: None });
        slot.used = now;
        Arc::clone(&slot.place)
    }

    /// Forgets every journal.
    pub(crate) fn clear(&self) {
        let mut kept = self.0.lock();
        kept.slots.clear();
        kept.shares.iter_mut().for_each(|usage| (usage.journals, usage.bytes) = Default::default());
    }

    /// What is in the slot may be out of date.
    pub(crate) async fn borrow(&self, id: JournalId) -> CacheGuard<S> {
        let lock = self.place(&id).lock_owned().await;
        CacheGuard { lock, id, kept: Arc::clone(&self.0) }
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
        if let Ok(lock) = self.place(&id).try_lock_owned() {
            CacheGuard { lock, id, kept: Arc::clone(&self.0) }.replace(journal);
        }
    }
}
