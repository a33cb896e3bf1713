//! A simulated process: a real engine, whose way to the disk fails, stalls and dies.

use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use onceward::{Client, Options, Runtime, Status};
use onceward_core::run::Executing;
use onceward_core::{Digest, Epoch, Error, JournalId, RecordId, Result, RunId, Seq, StoreFault};
use onceward_store::{
    Attendance, Chunks, Claim, Head, IdempotencyRecord, RecordFilter, Row, RunFilter, RunRow, Snapshot, Store,
    WorkerRow, Write,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::disk::kinds;
use crate::world::{Fault, Stall, World};

pub(crate) const LEASE: Duration = Duration::from_secs(3);

pub(crate) struct Process {
    pub(crate) world: Arc<World>,
    pub(crate) id: usize,
    thaws: Mutex<Instant>,
    killed: Notify,
}

impl Process {
    pub(crate) fn start(world: &Arc<World>) -> Arc<Self> {
        let id = world.new_process();
        Arc::new(Self { world: Arc::clone(world), id, thaws: Mutex::new(Instant::now()), killed: Notify::new() })
    }

    /// Opens the store and does `work`. Returns nothing if the process dies first.
    pub(crate) async fn main<T>(self: &Arc<Self>, work: impl AsyncFnOnce(Runtime) -> Result<T>) -> Option<Result<T>> {
        let mut options = Options::new(Some("simulated")).expect("the settings are valid");
        (options.clock, options.lease) = (self.world.clock.clone(), LEASE);
        let life = async {
            let engine = onceward_engine::open_on(Arc::clone(self) as _, self.world.key_file.clone(), &options).await?;
            work(Runtime::over(Client::over(engine, options))).await
        };
        let ended = tokio::select! {
            biased;
            () = self.killed.notified() => None,
            outcome = life => Some(outcome),
        };
        self.world.bury(self.id);
        ended
    }

    /// A moment at which the process may die or freeze. A dead one never gets past it.
    pub(crate) async fn hazard(&self) {
        if self.world.strikes(Fault::Crash) {
            self.world.bury(self.id);
            self.killed.notify_one();
        }
        if self.world.strikes(Fault::Freeze) {
            self.freeze(self.world.span(20_000));
        }
        let thaws = *self.thaws.lock();
        if thaws > Instant::now() {
            sleep_until(thaws).await;
        }
        self.unless_dead().await;
    }

    pub(crate) async fn unless_dead(&self) {
        if self.world.is_dead(self.id) {
            pending::<()>().await;
        }
    }

    pub(crate) fn freeze(&self, span: Duration) {
        *self.thaws.lock() = Instant::now() + span;
    }

    /// One leg of a trip to the disk.
    async fn travel(&self) -> Result<()> {
        let most = if self.world.strikes(Fault::Stall) { 12_000 } else { 3 };
        sleep(self.world.span(most)).await;
        self.hazard().await;
        match self.world.strikes(Fault::Error) {
            true => Err(failure()),
            false => Ok(()),
        }
    }

    /// An error on the way back leaves the caller not knowing whether `work` was done.
    pub(crate) async fn round_trip<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.travel().await?;
        let done = work();
        self.travel().await.map(|()| done)
    }
}

fn failure() -> Error {
    Error::Store { fault: StoreFault::Unavailable, message: "the disk failed".to_owned() }
}

#[async_trait]
impl Store for Process {
    async fn append(&self, writes: Vec<Write>, _: Option<IdempotencyRecord>) -> Result<bool> {
        let stall =
            self.world.stall_after.lock().take_if(|(kind, _)| writes.iter().flat_map(kinds).any(|it| it == *kind));
        let stall = stall.map(|(_, stall)| stall);
        if matches!(stall, Some(Stall::Refused)) {
            return Err(failure());
        }
        let appended = self.round_trip(|| self.world.disk.lock().append(self.id, writes, self.world.clock.now())).await;
        match stall {
            Some(Stall::Frozen(span)) => {
                self.freeze(span);
                self.hazard().await;
            }
            Some(Stall::Slow(span)) => sleep(span).await,
            Some(Stall::Lost(span)) => return sleep(span).map(|()| Err(failure())).await,
            Some(Stall::Refused) | None => {}
        }
        appended
    }

    async fn head(&self, journal: &JournalId) -> Result<Option<Head>> {
        self.round_trip(|| self.world.disk.lock().head(journal)).await
    }

    async fn read(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<Row>> {
        self.round_trip(|| self.world.disk.lock().read(journal, &range)).await
    }

    async fn journals(&self, after: Option<&JournalId>, limit: usize) -> Result<Vec<JournalId>> {
        self.round_trip(|| self.world.disk.lock().journals(after, limit)).await
    }

    async fn is_driven(&self, run: &RunId) -> Result<bool> {
        let World { disk, clock, sees_deaths, .. } = &*self.world;
        self.round_trip(|| disk.lock().is_driven(run, clock.now(), |holder| *sees_deaths && self.world.is_dead(holder)))
            .await
    }

    async fn renew(&self, run: &RunId, epoch: Epoch, ttl: Duration, _: &[Executing]) -> Result<bool> {
        self.round_trip(|| self.world.disk.lock().renew(run, epoch, ttl.into(), self.world.clock.now())).await
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<RunId>> {
        self.round_trip(|| self.world.disk.lock().claim(claim)).await
    }

    async fn attend(&self, _: Seq, _: Option<&WorkerRow>, _: Duration, _: bool) -> Result<()> {
        self.round_trip(|| ()).await
    }

    async fn dismiss(&self, _: Seq) -> Result<()> {
        self.round_trip(|| ()).await
    }

    async fn attendance(&self, _: bool) -> Result<Vec<Attendance>> {
        Ok(Vec::new())
    }

    async fn last_chunks(&self, run: &RunId) -> Result<Option<Chunks>> {
        let last = || self.world.disk.lock().stream(&run.journal()).next_back().cloned();
        // Most runs have no stream, and are spared the trip.
        if last().is_none() { Ok(None) } else { self.round_trip(last).await }
    }

    async fn chunks(&self, run: &RunId, cursor: u64) -> Result<Vec<Chunks>> {
        let after = || self.world.disk.lock().stream(&run.journal()).filter(|it| it.end > cursor).cloned().collect();
        self.round_trip(after).await
    }

    async fn notices(&self, _: u64, _: usize) -> Result<(Vec<(u64, String)>, u64)> {
        Err(unsimulated())
    }

    async fn tally(&self, _: onceward_core::Timestamp, _: u64) -> Result<Vec<onceward_store::TallyRow>> {
        Err(unsimulated())
    }

    /// Nobody here waits for lifecycle events.
    async fn snapshot_of(&self, journals: Vec<JournalId>, _: bool) -> Result<Snapshot> {
        let World { disk, clock, sees_deaths, .. } = &*self.world;
        let is_dead = |holder| *sees_deaths && self.world.is_dead(holder);
        let progress = |journal| disk.lock().progress(journal, clock.now(), is_dead);
        self.round_trip(|| Snapshot { journals: journals.iter().map(progress).collect(), events: 0 }).await
    }

    async fn mark(&self, _: &str) -> Result<Option<String>> {
        Err(unsimulated())
    }

    async fn set_mark(&self, _: &str, _: Option<&str>, _: &str) -> Result<bool> {
        Err(unsimulated())
    }

    async fn idempotency_record(&self, _: Digest) -> Result<Option<IdempotencyRecord>> {
        Err(unsimulated())
    }

    /// Swarms are left to workers, so a run that is run by its id has no descendants. A release finds no run
    /// either, and leaves it to people to resume them. A run's view shows no calls as executing.
    async fn runs(&self, filter: RunFilter, _: usize) -> Result<Vec<RunRow>> {
        let is_expected = filter.root.is_some() || filter.id.is_some() || filter.statuses == [Status::Waiting];
        is_expected.then(Vec::new).ok_or_else(unsimulated)
    }

    async fn records(&self, _: RecordFilter, _: usize) -> Result<Vec<(u64, RecordId)>> {
        Err(unsimulated())
    }

    async fn count_records(&self, _: RecordFilter) -> Result<u64> {
        Err(unsimulated())
    }
}

pub(crate) fn unsimulated() -> Error {
    Error::Invalid("the simulated store has only journals, their tree, streams, leases and due runs".to_owned())
}
