//! The operations of workers: saying that they are there, finding the runs that are due, and taking them.

use std::time::Duration;

use onceward_core::access::Right;
use onceward_core::once::Holder;
use onceward_core::run::{Assignment, Phase, Pick, Status};
use onceward_core::{Error, Event, JournalId, Millis, Result, RunId, Seq, Time, check_slug};
use onceward_protocol::check_span;
use onceward_protocol::{
    Calling, FindDue, ListWorkers, PickUp, Picked, RenewWorker, StartWorker, StopWorker, WorkerView,
};
use onceward_store::{Claim, WorkerRow};
use tokio::time::{Instant, sleep};

use crate::Engine;
use crate::journal::lineage::Lineage;
use crate::journal::reader::Reader;
use crate::runs::change::Change;

/// How often an idle worker looks for due runs. A look is one probe of an index, and works through any pooler.
const POLL: Duration = Duration::from_millis(50);
/// The longest that one request waits, so that a server can stop.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// How long a run that one worker has found is hidden from the others.
pub(crate) const HIDDEN_FOR: Millis = Millis(3_000);
/// The most runs that one request finds, and the most agents and queues that it may name.
const MAX_COUNT: usize = 1_000;

impl Engine {
    fn check_takes(&self, takes: &[Assignment]) -> Result<()> {
        if !(1..=MAX_COUNT).contains(&takes.len()) {
            return Err(Error::Invalid(format!(
                "a worker takes from 1 to {MAX_COUNT} agents, counting each once for each queue"
            )));
        }
        takes
            .iter()
            .try_for_each(|it| self.limits.check_name("agent's name", &it.agent).and(check_slug("/queue", &it.queue)))
    }

    fn starter(&self) -> Option<String> {
        self.caller.confined_to(Right::Drive).map(str::to_owned)
    }

    pub(crate) async fn find_due(&self, FindDue { takes, root, limit, wait }: FindDue) -> Result<Vec<RunId>> {
        self.check_takes(&takes)?;
        let (limit, now, deadline) =
            (limit.clamp(1, MAX_COUNT), self.clock.now(), Instant::now() + MAX_WAIT.min(wait.into()));
        let mut claim = Claim { takes, starter: self.starter(), root, limit, now, until: now + HIDDEN_FOR };
        loop {
            let found = self.claim(&claim).await?;
            if !found.is_empty() || Instant::now() >= deadline {
                return Ok(found);
            }
            sleep(POLL).await;
            claim.now = self.clock.now();
            claim.until = claim.now + HIDDEN_FOR;
        }
    }

    pub(crate) async fn pick_up(&self, PickUp { run, ttl, suspects, format }: PickUp) -> Result<Picked> {
        check_span("lease", ttl.into())?;
        loop {
            let mut change = self.unless_absent(Change::for_lease(self, &run).await?).await?;
            if change.follow_ancestors().await? {
                change.commit_aside().await?;
                continue;
            }
            change.follow_up().await?;
            let is_spared = change.run.state.phase == Phase::Leased && self.is_newly_reachable();
            let (driven, mut unblocked) = (is_spared || change.is_driven().await?, false);
            for blocker in change.run.state.blockers().collect::<Vec<_>>() {
                let holder = Holder { run: blocker.run, effect: blocker.seq, completed: None };
                unblocked = unblocked || self.is_in_flight(&change, &holder).await?;
            }
            let picked = match change.run.state.pick_up(&run, change.clock_time(), driven, unblocked, suspects)? {
                Pick::Nothing => Some(Picked::Nothing),
                Pick::Suspect => Some(Picked::Suspect),
                Pick::Hold(drafts) => {
                    change.push(drafts).await?;
                    change.commit(&Picked::Held).await?.then_some(Picked::Held)
                }
                Pick::Lease(drafts) => {
                    change.run.state.check_format(&run, format)?;
                    let stalls = change.run.state.stalls();
                    change.push(drafts).await?;
                    let agent = Calling::from(&change.run.state);
                    self.grant(change, ttl, stalls, Some(agent), Picked::Lease).await?
                }
            };
            if let Some(picked) = picked {
                return Ok(picked);
            }
        }
    }

    pub(crate) async fn start_worker(&self, StartWorker { name, takes }: StartWorker) -> Result<Seq> {
        self.limits.check_name("worker's name", &name)?;
        self.check_takes(&takes)?;
        self.note_start(Event::WorkerStarted { name, version: env!("CARGO_PKG_VERSION").to_owned(), takes }).await
    }

    pub(crate) async fn renew_worker(&self, RenewWorker { worker, ttl }: RenewWorker) -> Result<()> {
        check_span("lease", ttl.into())?;
        self.store.attend(worker, Some(&self.own_worker(worker).await?), ttl.into(), self.is_remote).await
    }

    pub(crate) async fn stop_worker(&self, StopWorker { worker }: StopWorker) -> Result<Seq> {
        self.own_worker(worker).await?;
        self.note_stop(worker, Event::WorkerStopped {}).await
    }

    /// The worker whose start the caller signed in entry `started`.
    async fn own_worker(&self, started: Seq) -> Result<WorkerRow> {
        let missing = || Error::NotFound(format!("you have started no worker {started}"));
        let head =
            self.store.head(&JournalId::system()).await?.filter(|head| started < head.len).ok_or_else(missing)?;
        let entry = Reader::new(self, Lineage::trace(self, JournalId::system(), &head).await?).entry(started).await?;
        match entry.event {
            Event::WorkerStarted { name, takes, .. } if entry.actor == self.caller.name => {
                Ok(WorkerRow { started, since: entry.time, name, takes, starter: self.starter() })
            }
            _ => Err(missing()),
        }
    }

    pub(crate) async fn list_workers(&self, ListWorkers {}: ListWorkers) -> Result<Vec<WorkerView>> {
        let view =
            |WorkerRow { started, since, name, takes, .. }| WorkerView { id: started, name, since: Time(since), takes };
        Ok(self.store.workers().await?.into_iter().map(view).collect())
    }
}

/// Whether a run is queued where none of `workers` will take it.
pub(crate) fn is_unattended(workers: &[WorkerRow], status: Status, agent: &str, queue: &str, starter: &str) -> bool {
    let takes_it = |worker: &WorkerRow| {
        worker.starter.as_ref().is_none_or(|only| only == starter)
            && worker.takes.iter().any(|it| it.agent == agent && it.queue == queue)
    };
    status == Status::Queued && !workers.iter().any(takes_it)
}
