//! One atomic change to a run, and to the business keys of its effects.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use onceward_core::access::Right;
use onceward_core::once::{self, Once};
use onceward_core::run::{Phase, Run};
use onceward_core::{Digest, Draft, Epoch, Event, JournalId, Result, RunId, Timestamp};
use onceward_store::{Lease, Listing, Memo, RunListing};
use serde::Serialize;

use super::Engine;
use super::journal::Journal;
use crate::schema::validate;

pub(super) struct Change<'a> {
    engine: &'a Engine,
    pub(super) id: &'a RunId,
    pub(super) run: Journal<Run>,
    /// The time of every entry in the change, and so the time at which it is decided.
    pub(super) now: Timestamp,
    onces: BTreeMap<Digest, Journal<Once>>,
    indexed: Option<RunListing>,
    /// The lease that the change is made under, or that it takes.
    holder: Option<Epoch>,
    new_lease: Option<Duration>,
    remembered: bool,
}

impl<'a> Change<'a> {
    /// Starts from the run as the store has it.
    pub(super) async fn load(engine: &'a Engine, id: &'a RunId) -> Result<Self> {
        Self::of(engine, id, Journal::load(engine, id.journal()).await?).unless_hidden().await
    }

    /// Starts from the run as the holder of lease `epoch` last left it.
    pub(super) async fn under_lease(engine: &'a Engine, id: &'a RunId, epoch: Epoch) -> Result<Self> {
        let remembered = engine.leased.take(id, epoch);
        let change = match remembered {
            Some(run) => Self { remembered: true, ..Self::of(engine, id, run) }.unless_hidden().await?,
            None => Self::load(engine, id).await?,
        };
        if change.run.state.phase == Phase::Absent {
            return Err(engine.no_such_run(id).await);
        }
        change.run.state.check_lease(id, epoch)?;
        Ok(Self { holder: Some(epoch), ..change })
    }

    /// To a caller that may not read it, a run is not there.
    async fn unless_hidden(self) -> Result<Self> {
        let is_visible = self.engine.caller.reaches(Right::ReadRuns, &self.run.state.starter);
        if is_visible || self.run.state.phase == Phase::Absent {
            Ok(self)
        } else {
            Err(self.engine.no_such_run(self.id).await)
        }
    }

    /// Starts from a fork that the store does not have yet.
    pub(super) fn of_new(engine: &'a Engine, id: &'a RunId, run: Journal<Run>) -> Self {
        Self { indexed: None, ..Self::of(engine, id, run) }
    }

    fn of(engine: &'a Engine, id: &'a RunId, run: Journal<Run>) -> Self {
        Self {
            engine,
            id,
            now: run.now(engine),
            onces: BTreeMap::new(),
            indexed: (run.state.phase != Phase::Absent).then(|| RunListing::from(&run.state)),
            holder: None,
            new_lease: None,
            remembered: false,
            run,
        }
    }

    /// Whether a live process drives the run. This is asked after the load: if a lease is taken in between, the journal
    /// has grown and the commit fails.
    pub(super) async fn is_driven(&self) -> Result<bool> {
        Ok(self.run.state.phase == Phase::Leased && self.engine.store.is_driven(self.id).await?)
    }

    /// The state of a business key, with what this change has done to it.
    pub(super) async fn once(&mut self, key: Digest) -> Result<&mut Journal<Once>> {
        Ok(match self.onces.entry(key) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(unloaded) => unloaded.insert(Journal::load(self.engine, JournalId::once(key)).await?),
        })
    }

    /// Adds entries to the run, and what follows from them to the journals of business keys.
    pub(super) async fn push(&mut self, drafts: impl IntoIterator<Item = Draft>) -> Result<()> {
        for draft in drafts {
            let entry = self.run.push(self.engine, draft, self.now)?;
            if let Some((key, event)) = once::consequence(self.id, &self.run.state, &entry) {
                self.push_once(key, event).await?;
            }
            if let Some(key) = once::undone(&self.run.state, &entry).and_then(|effect| effect.once) {
                self.push_once(key, Event::OnceFreed {}).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn push_once(&mut self, key: Digest, event: Event) -> Result<()> {
        let (engine, now) = (self.engine, self.now);
        match self.once(key).await?.push(engine, event.into(), now) {
            // The key was read later than the run. If that has moved meanwhile, the commit will fail by itself.
            Err(_) if !self.is_current().await? => Ok(()),
            pushed => pushed.map(drop),
        }
    }

    async fn is_current(&self) -> Result<bool> {
        Ok(self.engine.store.head(&self.id.journal()).await?.is_some_and(|head| head.len == self.run.stored()))
    }

    /// Adds the entries that follow from the run and the time alone. Returns whether there were any.
    pub(super) async fn follow_up(&mut self) -> Result<bool> {
        let before = self.run.tip.next;
        while let Some(draft) = self.run.state.follow_up(self.now, validate) {
            self.push([draft]).await?;
        }
        Ok(self.run.tip.next != before)
    }

    /// Makes this process the holder of the lease that the change has just taken.
    pub(super) fn hold(&mut self, ttl: Duration) {
        (self.holder, self.new_lease) = (Some(self.run.state.epoch), Some(ttl));
    }

    /// Syncs the change, with `reply` for whoever repeats the request. Returns `false` if it was decided on a state that
    /// has since moved, and must be decided again.
    pub(super) async fn commit(self, reply: &(impl Serialize + Sync)) -> Result<bool> {
        let memo = self.engine.memo_of(self.id.journal(), reply)?;
        self.commit_with(memo).await
    }

    /// Syncs a change that is not the answer to the request.
    pub(super) async fn commit_aside(self) -> Result<bool> {
        self.commit_with(None).await
    }

    async fn commit_with(mut self, memo: Option<Memo>) -> Result<bool> {
        let (engine, remote) = (self.engine, self.engine.is_remote);
        self.run.bookmark(engine)?;
        let current = match self.run.take_write() {
            Some(mut write) => {
                write.listing = Some(RunListing::from(&self.run.state))
                    .filter(|now| self.indexed.as_ref() != Some(now))
                    .map(Listing::Run);
                write.lease = self.holder.zip(self.new_lease).map(|(epoch, ttl)| Lease { epoch, ttl, remote });
                let onces = self.onces.values_mut().filter_map(Journal::take_write);
                // Dying here leaves all of these journals grown or none, and nobody has been told either way.
                engine.append([write].into_iter().chain(onces).collect(), memo).await?
            }
            None if self.remembered && !self.is_current().await? => false,
            None => engine.append(Vec::new(), memo).await?,
        };
        if let Some(epoch) = self.holder.filter(|_| current && self.run.state.phase == Phase::Leased) {
            engine.leased.keep(self.id, epoch, self.run);
        }
        Ok(current)
    }
}
