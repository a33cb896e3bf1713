//! A worker: it keeps taking the runs that are due, and hands each to its SDK with a driver.
//!
//! Asked to stop, it takes no more. Its runs finish the calls that are executing, begin no others, and go back to their
//! queues.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{Assignment, FORMAT};
use onceward_core::{Error, Millis, Result, RunId, Seq, StoreFault};
use onceward_driver::{Input, Parting, RunRequest, WorkerStage as Stage, poll_pause};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::Driver;
use super::link::{Link, Writer};
use super::places::{Place, Places};
use super::quarantine::Quarantine;
use crate::Client;
use crate::operation::{Calling, FindDue, PickUp, Picked, RenewWorker, StartWorker, StopWorker, Surveyed};

const MAX_CONCURRENCY: usize = 100_000;
/// How long one request for due runs waits, and how long to pause after one that failed.
const WAIT: Duration = Duration::from_secs(1);
/// How long the store may be silent before that is reported, or before a worker that is leaving does without it.
const SILENCE: Duration = Duration::from_secs(5);
/// How often it looks for runs that are stuck.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// What a worker takes, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerSpec {
    /// What it is listed as. By default, its machine's name and its process id.
    pub name: String,
    /// Its agents, and their queues.
    pub takes: Vec<Assignment>,
    /// How many runs it drives at once, not counting some that are stuck.
    pub concurrency: usize,
    /// How long the steps that are executing get to finish, once it is asked to stop. Effects are always waited for.
    pub drain: Duration,
}

impl Default for WorkerSpec {
    fn default() -> Self {
        let name = format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
        Self { name, takes: Vec::new(), concurrency: 16, drain: Duration::from_secs(20) }
    }
}

/// What a worker has for its SDK.
pub enum Notice {
    /// A run to drive.
    Job(Driver),
    /// Something to log. The worker goes on.
    Trouble(String),
}

/// A worker that has started. Dropping it stops it.
pub struct Worker {
    notices: Mutex<mpsc::UnboundedReceiver<Result<Notice>>>,
    stop: watch::Sender<Stage>,
    client: Client,
    takes: watch::Sender<Vec<Assignment>>,
    root: Option<RunId>,
}

#[derive(Clone)]
struct Dispatcher {
    client: Client,
    spec: Arc<WorkerSpec>,
    takes: watch::Receiver<Vec<Assignment>>,
    /// If set, it takes only the descendants of this run.
    root: Option<RunId>,
    notices: mpsc::UnboundedSender<Result<Notice>>,
    stop: watch::Receiver<Stage>,
}

impl Worker {
    /// Signs the worker's start, and begins to take runs.
    pub async fn start(client: &Client, mut spec: WorkerSpec) -> Result<Self> {
        if !(1..=MAX_CONCURRENCY).contains(&spec.concurrency) {
            return Err(Error::Invalid(format!("a worker's concurrency must be from 1 to {MAX_CONCURRENCY}")));
        }
        spec.takes.sort_unstable();
        spec.takes.dedup();
        let id = client.execute(StartWorker { name: spec.name.clone(), takes: spec.takes.clone() }).await?;
        client.execute(RenewWorker { worker: id, ttl: client.options().lease.into() }).await?;
        Ok(Self::new(client, spec, Some(id), None))
    }

    /// A worker for the descendants of `root` alone. See [`Runner::descendants`](super::Runner::descendants).
    pub(super) fn for_descendants(client: &Client, root: RunId, takes: Vec<Assignment>) -> Self {
        Self::new(client, WorkerSpec { takes, drain: Duration::ZERO, ..WorkerSpec::default() }, None, Some(root))
    }

    fn new(client: &Client, spec: WorkerSpec, id: Option<Seq>, root: Option<RunId>) -> Self {
        let ((notices, heard), (stop, stopping)) = (mpsc::unbounded_channel(), watch::channel(Stage::Working));
        let takes = watch::Sender::new(spec.takes.clone());
        let dispatcher = Dispatcher {
            client: client.clone(),
            spec: Arc::new(spec),
            takes: takes.subscribe(),
            root: root.clone(),
            notices,
            stop: stopping,
        };
        tokio::spawn(dispatcher.work(id, stop.clone()));
        Self { notices: Mutex::new(heard), stop, client: client.clone(), takes, root }
    }

    /// Has a worker for descendants take these runs too.
    pub fn take_also(&self, more: Assignment) {
        self.takes.send_if_modified(|takes| {
            !takes.contains(&more) && {
                takes.push(more);
                true
            }
        });
    }

    /// Waits until the root of its descendants can go on, and returns `true`; or until nothing in its tree can, and returns
    /// [`Error::Waiting`] if something there waits, and otherwise `false`.
    pub(super) async fn settle(&self) -> Result<bool> {
        let Some(root) = self.root.as_ref().filter(|_| self.client.options().replay.is_none()) else {
            return Ok(false);
        };
        for round in 1.. {
            let takes = self.takes.borrow().clone();
            match self.client.survey(root, Some(takes)).await? {
                Surveyed::Due => return Ok(true),
                Surveyed::Moving(next) => next.into_iter().for_each(|next| self.client.options().clock.skip_to(next)),
                Surveyed::Still { waits, .. } if waits.is_empty() => break,
                Surveyed::Still { waits, .. } => return Err(self.client.waiting(root, waits)),
            }
            sleep(poll_pause(round)).await;
        }
        Ok(false)
    }

    /// The next notice, or nothing once the worker has stopped and holds no run. An error is why it stopped by itself.
    pub async fn next(&self) -> Result<Option<Notice>> {
        self.notices.lock().await.recv().await.transpose()
    }

    /// Asks it to stop.
    pub fn stop(&self) {
        reach(&self.stop, Stage::Leaving);
    }

    /// Says that the process is going down with no time to drain. That counts against its runs, as a death does.
    pub fn desert(&self) {
        reach(&self.stop, Stage::Dying);
    }
}

/// A worker never goes back to an earlier stage.
fn reach(worker: &watch::Sender<Stage>, stage: Stage) {
    worker.send_modify(|reached| *reached = stage.max(*reached));
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Dispatcher {
    async fn work(self, id: Option<Seq>, stop: watch::Sender<Stage>) {
        let places = Places::new(self.spec.concurrency);
        let review = async {
            loop {
                sleep(REVIEW_EVERY).await;
                places.review().into_iter().for_each(|line| self.report(line));
            }
        };
        let stay_listed = async {
            let Some(worker) = id else { return pending().await };
            loop {
                sleep(self.client.options().lease / 3).await;
                // Whatever is wrong, the search for due runs meets it too.
                self.client.execute(RenewWorker { worker, ttl: self.client.options().lease.into() }).await.ok();
            }
        };
        let ended = tokio::select! {
            biased;
            () = self.stopping() => Ok(()),
            ended = self.take_runs(&places) => ended,
            never = review => never,
            never = stay_listed => never,
        };
        reach(&stop, Stage::Leaving);
        places.emptied().await;
        if let Some(worker) = id
            && !matches!(timeout(SILENCE, self.client.execute(StopWorker { worker })).await, Ok(Ok(_)))
        {
            self.report("the worker's stop could not be signed".to_owned());
        }
        ended.err().map(|error| self.notices.send(Err(error)));
    }

    async fn stopping(&self) {
        self.stop.clone().wait_for(|stage| *stage != Stage::Working).await.ok();
    }

    fn report(&self, trouble: String) {
        self.notices.send(Ok(Notice::Trouble(trouble))).ok();
    }

    /// Returns only with an error that waiting would not mend.
    async fn take_runs(&self, places: &Places) -> Result<()> {
        let mut last_trouble = None;
        // A replay check writes nothing, and so drives no descendants.
        if self.root.is_some() && self.client.options().replay.is_some() {
            return Ok(());
        }
        loop {
            self.takes.clone().wait_for(|takes| !takes.is_empty()).await.ok();
            let limit = places.free().await;
            // What a worker for descendants takes may change.
            let wait = Millis::from(if self.root.is_some() { WAIT / 10 } else { WAIT });
            let request = FindDue { takes: self.takes.borrow().clone(), root: self.root.clone(), limit, wait };
            let mut search = pin!(self.client.execute(request));
            let found = match timeout(SILENCE, &mut search).await {
                Ok(found) => found,
                Err(_) => {
                    if last_trouble.is_none() {
                        self.report("the store does not answer; runs wait until it does".to_owned());
                    }
                    search.await
                }
            };
            let trouble = found.as_ref().err().cloned();
            match found {
                Ok(runs) => {
                    for run in runs {
                        tokio::spawn(self.clone().take(run, places.take().await));
                    }
                }
                Err(error @ Error::Store { fault: StoreFault::Unavailable | StoreFault::Full, .. })
                    if !self.client.is_closed() =>
                {
                    if trouble != last_trouble {
                        self.report(error.to_string());
                    }
                    sleep(WAIT).await;
                }
                Err(error) => return Err(error),
            }
            last_trouble = trouble;
        }
    }

    /// Takes one run, and keeps its place until its lease has ended.
    async fn take(self, run: RunId, place: Place) {
        let picked = tokio::select! {
            biased;
            picked = self.pick_up(&run) => picked,
            () = async { self.stopping().await; sleep(SILENCE).await } => return,
        };
        let (driver, quarantine) = match picked {
            Ok((Picked::Lease(lease), quarantine)) => {
                let quarantine = quarantine.map(|it| (it, lease.is_last_chance));
                (Driver::leased(self.client.clone(), run.clone(), *lease, Calling::default()), quarantine)
            }
            Ok((Picked::Held, _)) => return self.report(format!("run {run} is held: its workers keep dying")),
            Ok((Picked::Suspect | Picked::Nothing, _)) => return,
            Err(error) => return self.report(format!("run {run} cannot be taken: {error}")),
        };
        let link = Arc::clone(&driver.link);
        link.worker.get_or_init(|| self.stop.clone());
        place.watch(&link);
        self.notices.send(Ok(Notice::Job(driver))).ok();
        let keep_apart = async {
            if let Some((quarantine, is_last_chance)) = quarantine {
                quarantine.keep(&link, is_last_chance).await;
            }
        };
        let watch = async {
            tokio::join!(biased; self.drain(&link), keep_apart);
            pending().await
        };
        tokio::select! {
        biased;
        _ = link.ask(|ticket| Input::Run { ticket, request: RunRequest::AwaitRelease }, Writer::Background) => {}
        () = watch => {} }
        if let Parting::Hold(why) = link.with(|machine, _| machine.parting()) {
            self.report(format!("run {} is held: {why}", link.run));
        }
    }

    async fn pick_up(&self, run: &RunId) -> Result<(Picked, Option<Quarantine>)> {
        let ask = |suspects| {
            let ttl = self.client.options().lease.into();
            self.client.execute(PickUp { run: run.clone(), ttl, suspects, format: Some(FORMAT) })
        };
        match ask(false).await? {
            Picked::Suspect => {
                let quarantine = tokio::select! {
                    biased;
                    () = self.stopping() => None,
                    quarantine = self.client.neighbourhood.quarantine() => quarantine,
                };
                Ok((if quarantine.is_some() { ask(true).await? } else { Picked::Suspect }, quarantine))
            }
            picked => Ok((picked, None)),
        }
    }

    async fn drain(&self, link: &Arc<Link>) {
        self.stopping().await;
        link.tell(Input::Worker(Stage::Leaving));
        sleep(self.spec.drain).await;
        link.tell(Input::Halt(Error::Stopped));
    }
}
