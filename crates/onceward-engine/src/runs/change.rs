//! One atomic change to a run, and to whatever that touches: business keys, budgets, breakers and other runs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use onceward_core::access::Right;
use onceward_core::account::Account;
use onceward_core::breaker::Circuit;
use onceward_core::notice::Notice;
use onceward_core::once::Once;
use onceward_core::run::{DiscardedEffects, Phase, Run};
use onceward_core::stability::Incident;
use onceward_core::{Digest, Draft, Epoch, Event, JournalId, Result, RunId, Seq, Timestamp};
use onceward_store::{Chunks, IdempotencyRecord, Lease, Listing, RunListing, Write};
use serde::Serialize;

use super::memory::OpenMemory;
use crate::Engine;
use crate::journal::Journal;
use crate::journal::cache::CacheGuard;
use crate::schema::validate;

pub(crate) struct Change<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) id: RunId,
    pub(crate) run: Journal<Run>,
    /// The time of every entry in the change, and so the time at which it is decided.
    pub(crate) now: Timestamp,
    /// The other runs that it touches.
    pub(crate) relatives: BTreeMap<RunId, Change<'a>>,
    /// The budgets over the run, outermost first, once they have been needed.
    pub(crate) accounts: Vec<(Journal<Account>, CacheGuard<Account>)>,
    pub(crate) circuits: BTreeMap<Digest, Journal<Circuit>>,
    /// The memory namespaces that it writes to, by their keyed hashes.
    pub(super) memories: Vec<(Digest, OpenMemory)>,
    /// Writes to other journals, such as the first entries of new budgets.
    pub(crate) others: Vec<Write>,
    pub(crate) chunks: Option<Chunks>,
    onces: BTreeMap<Digest, Journal<Once>>,
    /// Its new entries that a search for discarded effects would need. They cannot be read from the store yet.
    pub(super) unstored: Vec<onceward_core::Entry>,
    notices: Vec<String>,
    incidents: Vec<(Seq, Timestamp, Incident)>,
    /// How the run stood before.
    indexed: Option<RunListing>,
    was: (Option<Epoch>, bool),
    /// The lease that the change is made under, or that it takes.
    holder: Option<Epoch>,
    new_lease: Option<Duration>,
    guard: Option<CacheGuard<Run>>,
    /// Whether the run came from the cache unchecked.
    is_from_cache: bool,
}

/// The run's lease if it has one, and whether it is over.
fn stage(run: &Run) -> (Option<Epoch>, bool) {
    ((run.phase == Phase::Leased).then_some(run.epoch), run.is_over())
}

/// Whether the run is a conversation that may soon be leased again.
fn is_between_leases(run: &Run) -> bool {
    run.is_conversation() && run.phase != Phase::Leased && !run.is_over()
}

impl<'a> Change<'a> {
    /// Starts from the run as the store has it.
    pub(crate) async fn load(engine: &'a Engine, id: &RunId) -> Result<Self> {
        Self::unseen(engine, id).await?.unless_hidden().await
    }

    /// The same, whether or not the caller may read the run.
    pub(crate) async fn unseen(engine: &'a Engine, id: &RunId) -> Result<Self> {
        Ok(Self::of(engine, id, Journal::load(engine, id.journal()).await?))
    }

    /// The same, by way of the cache.
    pub(crate) async fn cached(engine: &'a Engine, id: &RunId) -> Result<Self> {
        let (run, guard) = engine.runs.fetch(engine, id.journal()).await?;
        Ok(Self { guard: Some(guard), ..Self::of(engine, id, run) })
    }

    /// Starts from the run as the store has it, in order to take its lease. Only a conversation is taken from the cache:
    /// it needs a lease for every turn, and loading it takes as long as its history is.
    pub(crate) async fn for_lease(engine: &'a Engine, id: &RunId) -> Result<Self> {
        let mut guard = engine.runs.borrow(id.journal()).await;
        let Some(kept) = guard.take_if(|it| is_between_leases(&it.state)) else {
            drop(guard);
            return Self::load(engine, id).await;
        };
        Self { guard: Some(guard), ..Self::of(engine, id, kept.catch_up(engine).await?) }.unless_hidden().await
    }

    /// Starts from the run as the holder of lease `epoch` last left it, or as it is now if others may well have
    /// written.
    pub(crate) async fn under_lease(engine: &'a Engine, id: &RunId, epoch: Epoch, is_watching: bool) -> Result<Self> {
        let mut guard = engine.runs.borrow(id.journal()).await;
        let (run, is_from_cache) = match guard.take() {
            Some(kept)
                if !is_watching
                    && kept.state.awaited().next().is_none()
                    && kept.state.check_lease(id, epoch).is_ok() =>
            {
                (kept, true)
            }
            Some(kept) => (kept.catch_up(engine).await?, false),
            None => (Journal::load(engine, id.journal()).await?, false),
        };
        let change = Self { is_from_cache, guard: Some(guard), ..Self::of(engine, id, run) }.unless_hidden().await?;
        if change.run.state.phase == Phase::Absent {
            return Err(engine.no_such_run(id).await);
        }
        change.run.state.check_lease(id, epoch)?;
        Ok(Self { holder: Some(epoch), ..change })
    }

    /// To a caller that may not read it, a run is not there. To any other, an erased one is an error.
    pub(crate) async fn unless_hidden(self) -> Result<Self> {
        let is_visible = self.engine.caller.reaches(Right::ReadRuns, &self.run.state.starter);
        if is_visible || self.run.state.phase == Phase::Absent {
            self.run
                .state
                .erased
                .as_ref()
                .map_or(Ok(()), |erasure| Err(erasure.refusal(&self.id.journal())))
                .map(|()| self)
        } else {
            Err(self.engine.no_such_run(&self.id).await)
        }
    }

    /// Starts from a fork that the store does not have yet.
    pub(crate) fn of_new(engine: &'a Engine, id: &RunId, run: Journal<Run>) -> Self {
        Self { indexed: None, was: (None, false), ..Self::of(engine, id, run) }
    }

    fn of(engine: &'a Engine, id: &RunId, run: Journal<Run>) -> Self {
        Self {
            engine,
            id: id.clone(),
            now: run.now(engine),
            relatives: BTreeMap::new(),
            accounts: Vec::new(),
            circuits: BTreeMap::new(),
            memories: Vec::new(),
            unstored: Vec::new(),
            others: Vec::new(),
            chunks: None,
            onces: BTreeMap::new(),
            notices: Vec::new(),
            incidents: Vec::new(),
            indexed: (run.state.phase != Phase::Absent).then(|| RunListing::from(&run.state)),
            was: stage(&run.state),
            holder: None,
            new_lease: None,
            guard: None,
            is_from_cache: false,
            run,
        }
    }

    /// Whether a live process drives the run. This is asked after the load: if a lease is taken in between, the journal
    /// has grown and the commit fails.
    pub(crate) async fn is_driven(&self) -> Result<bool> {
        Ok(self.run.state.phase == Phase::Leased && self.engine.store.is_driven(&self.id).await?)
    }

    /// The state of a business key, with what this change has done to it.
    pub(crate) async fn once(&mut self, key: Digest) -> Result<&mut Journal<Once>> {
        Ok(match self.onces.entry(key) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(unloaded) => unloaded.insert(Journal::load(self.engine, JournalId::once(key)).await?),
        })
    }

    /// The part of this change that is to the run `id`, which may be this one.
    pub(crate) async fn reach(&mut self, id: &RunId) -> Result<&mut Self> {
        if *id == self.id {
            return Ok(self);
        }
        Ok(match self.relatives.entry(id.clone()) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(unloaded) => unloaded.insert(Self::unseen(self.engine, id).await?),
        })
    }

    /// Adds entries to the run, and what follows from them to the journals of business keys.
    pub(crate) async fn push(&mut self, drafts: impl IntoIterator<Item = Draft>) -> Result<()> {
        // An erased run takes no news of its relatives, which must go on without it.
        if self.run.state.erased.is_some() {
            return Ok(());
        }
        let mut returned = Vec::new();
        for mut draft in drafts {
            if let Some(search) = self.run.state.signals_of_failed_turn(&draft) {
                let found = Box::pin(self.engine.find_signals(self, search)).await?;
                returned.extend(found.into_iter().map(|it| Draft { epoch: draft.epoch, ..it }));
            }
            if self.run.state.missed_by(&draft).is_some() {
                Box::pin(self.add_missed(&mut draft)).await?;
            }
            match self.run.state.discarded_effects(&draft) {
                Some(search) => Box::pin(self.push_discarding(search, draft)).await?,
                None => self.push_one(draft).await?,
            }
        }
        for draft in returned {
            self.push_one(draft).await?;
        }
        Ok(())
    }

    /// Adds an entry that throws work away, with the effects that `search` finds in that work.
    async fn push_discarding(&mut self, mut search: DiscardedEffects, draft: Draft) -> Result<()> {
        self.find_discarded(&mut search).await?;
        for draft in search.finish(&self.run.state, draft) {
            self.push_one(draft).await?;
        }
        Ok(())
    }

    pub(super) async fn find_discarded(&self, search: &mut DiscardedEffects) -> Result<()> {
        let (mut reader, from, stored) = (self.engine.reader(&self.id).await?, search.from, self.run.stored());
        reader.only = Some(DiscardedEffects::KINDS);
        let see = |entry, checked: &onceward_ledger::Checked| {
            search.see(checked.header.journal.run().as_ref().unwrap_or(&self.id), &entry);
            Ok(true)
        };
        reader.scan(from.min(stored)..stored, see).await?;
        self.unstored.iter().filter(|it| it.seq >= from).for_each(|entry| search.see(&self.id, entry));
        Ok(())
    }

    async fn push_one(&mut self, draft: Draft) -> Result<()> {
        let incident = Incident::of(&self.run.state, &draft);
        let entry = self.run.push(self.engine, draft, self.now)?;
        self.incidents.extend(incident.map(|incident| (entry.seq, entry.time, incident)));
        if let Some((key, event)) = self.run.state.once_consequence(&self.id, &entry) {
            self.push_once(key, event).await?;
        }
        if let Some(key) = self.run.state.undone_by(&entry).and_then(|effect| effect.once) {
            self.push_once(key, Event::OnceFreed {}).await?;
        }
        let mut notices = Notice::of_run(&self.id, &self.run.state, &entry, None);
        if !notices.is_empty() && matches!(entry.event, Event::RunParked { .. }) {
            let earlier = Box::pin(self.engine.recent_park(&self.id, self.run.stored())).await?;
            notices = Notice::of_run(&self.id, &self.run.state, &entry, earlier.as_ref());
        }
        self.notices.extend(notices.iter().map(|notice| serde_json::json!(notice).to_string()));
        self.unstored.extend(DiscardedEffects::KINDS.contains(&entry.kind()).then_some(entry));
        Ok(())
    }

    pub(crate) async fn push_once(&mut self, key: Digest, event: Event) -> Result<()> {
        let (engine, now) = (self.engine, self.now);
        match self.once(key).await?.push(engine, event.into(), now) {
            // The key was read later than the run. If that has moved meanwhile, the commit will fail by itself.
            Err(_) if !self.is_current().await? => Ok(()),
            pushed => pushed.map(drop),
        }
    }

    async fn is_current(&self) -> Result<bool> {
        Ok(self.engine.store.head(&self.id.journal()).await?.map_or(Seq(0), |head| head.len) == self.run.stored())
    }

    /// The time by which waits and pauses are measured. It is earlier than [`now`](Self::now) if the clock has stepped
    /// back, since a journal's time never does.
    pub(crate) fn clock_time(&self) -> Timestamp {
        self.now.min(self.engine.clock.now())
    }

    /// Adds the entries that follow from the run and the time alone. Returns whether there were any.
    pub(crate) async fn follow_up(&mut self) -> Result<bool> {
        let before = self.run.tip.next;
        while let Some(drafts) = self.run.state.follow_up(self.clock_time(), validate) {
            self.push(drafts).await?;
        }
        Ok(self.run.tip.next != before)
    }

    /// Makes this process the holder of the lease that the change has just taken.
    pub(crate) fn start_lease(&mut self, ttl: Duration) {
        (self.holder, self.new_lease) = (Some(self.run.state.epoch), Some(ttl));
    }

    /// Syncs the change, with `reply` for whoever repeats the request. Returns `false` if it was decided on a state
    /// that has since moved, and must be decided again.
    pub(crate) async fn commit(self, reply: &(impl Serialize + Sync)) -> Result<bool> {
        let idempotency = self.engine.idempotency_record_of(self.id.journal(), reply)?;
        self.commit_with(idempotency).await
    }

    /// Syncs a change that is not the answer to the request.
    pub(crate) async fn commit_aside(self) -> Result<bool> {
        self.commit_with(None).await
    }

    async fn commit_with(mut self, idempotency: Option<IdempotencyRecord>) -> Result<bool> {
        let (engine, (lease, is_over)) = (self.engine, stage(&self.run.state));
        if is_over && !self.was.1 {
            Box::pin(self.announce_end()).await?;
        }
        if self.was.0.is_some() && self.was.0 != lease {
            Box::pin(self.forfeit()).await?;
        }
        let mut writes = self.writes()?;
        for relative in self.relatives.values_mut() {
            writes.extend(relative.writes()?);
        }
        // Dying here leaves all of these journals grown or none, and nobody has been told either way.
        let is_stale = writes.is_empty() && self.is_from_cache && !self.is_current().await?;
        if is_stale || !engine.append(writes, idempotency).await? {
            return Ok(false);
        }
        std::mem::take(&mut self.relatives).into_values().chain([self]).for_each(Self::return_to_cache);
        Ok(true)
    }

    fn writes(&mut self) -> Result<Vec<Write>> {
        let (engine, mut writes) = (self.engine, Vec::new());
        self.run.bookmark(engine)?;
        for (account, _) in &mut self.accounts {
            writes.extend(account.write(engine, [])?);
        }
        for circuit in self.circuits.values_mut() {
            writes.extend(circuit.write(engine, [])?);
        }
        for (_, memory) in &mut self.memories {
            writes.extend(memory.journal.write(engine, [])?);
        }
        writes.extend(self.onces.values_mut().filter_map(Journal::take_write).chain(self.others.drain(..)));
        // All of it was decided on the run as it was loaded, so the run is held to that even if it gets no entry.
        if self.run.has_staged() || self.chunks.is_some() || !writes.is_empty() {
            let listing = Some(RunListing::from(&self.run.state)).filter(|now| self.indexed.as_ref() != Some(now));
            let lease =
                self.holder.zip(self.new_lease).map(|(epoch, ttl)| Lease { epoch, ttl, remote: engine.is_remote });
            let (chunks, notices) = (self.chunks.take().into_iter().collect(), std::mem::take(&mut self.notices));
            let incidents = std::mem::take(&mut self.incidents);
            writes.insert(
                0,
                Write { listing: listing.map(Listing::Run), lease, chunks, incidents, notices, ..self.run.hand_over() },
            );
        }
        Ok(writes)
    }

    fn return_to_cache(self) {
        self.accounts.into_iter().for_each(|(account, mut guard)| *guard = Some(account));
        self.memories.into_iter().for_each(|(_, memory)| memory.return_to_cache());
        let is_leased = self.run.state.phase == Phase::Leased;
        let is_needed_soon = self.run.state.awaited().next().is_some() || is_between_leases(&self.run.state);
        match self.guard {
            Some(mut guard) if is_leased || self.holder.is_none() || is_needed_soon => *guard = Some(self.run),
            None if is_leased && self.holder.is_some() => self.engine.runs.offer(self.id.journal(), self.run),
            _ => {}
        }
    }
}
