//! Running a run by its id, through as many leases as that takes. [`Acquisition`] decides, and this does the I/O.

use std::sync::{Arc, OnceLock};

use onceward_core::run::Assignment;
use onceward_core::{Error, Millis, Outcome, Result, Seq};
use onceward_driver::{Acquisition, AcquisitionStep as Step, Input};
use parking_lot::Mutex;

use super::link::{Link, conclude};
use super::{Driver, Worker};
use crate::Client;
use crate::operation::{Acquire, Acquired, Calling, ReadReply, ReplyStanding, Start};

/// How often a caller that waits for a reply makes sure that there is still a worker.
pub const LOOK_FOR_WORKERS: Millis = Millis(2_000);

/// What a caller that runs a run by its id is to do next.
pub enum Next {
    /// Call the agent. Ask again if the run then finishes with a result, or if the driver halts with
    /// [`Error::LeaseLost`] or [`Error::Waiting`].
    Drive(Driver),
    /// Begin to serve the [worker](Runner::descendants) for the run's descendants, and ask again.
    DriveDescendants,
    /// The run is over.
    Ended(Outcome),
}

/// One caller's running of one run.
pub struct Runner {
    client: Client,
    start: Start,
    /// If it is a conversation, the message whose reply the caller wants.
    message: Option<Seq>,
    progress: Mutex<Progress>,
    descendants: OnceLock<Arc<Worker>>,
}

struct Progress {
    acquisition: Acquisition,
    /// The latest lease, until the acquisition has been told how it ended.
    lease: Option<Arc<Link>>,
    /// A step that has to be taken again.
    unfinished: Option<Step>,
}

impl Runner {
    /// Starts or resumes a run. A run that has failed is retried if `retry` is set.
    pub fn new(client: &Client, start: Start, retry: bool) -> Self {
        let acquisition = Acquisition::new(start.clone(), client.options().lease, retry);
        let progress = Mutex::new(Progress { acquisition, lease: None, unfinished: None });
        Self { client: client.clone(), start, message: None, progress, descendants: OnceLock::new() }
    }

    /// Waits for a conversation's reply to `message`, which is what it then ends with. It has the caller drive the
    /// conversation only while no worker would.
    pub fn for_reply(client: &Client, start: Start, message: Seq) -> Self {
        Self { message: Some(message), ..Self::new(client, start, false) }
    }

    /// The worker that takes the run's descendants, if their agents are among those that it `takes`. It is not listed,
    /// and gives its steps no time to drain. The caller must serve it, and stop it at the end.
    pub fn descendants(&self, takes: Vec<Assignment>) -> Arc<Worker> {
        let start = || Arc::new(Worker::for_descendants(&self.client, self.start.run.clone(), takes));
        Arc::clone(self.descendants.get_or_init(start))
    }

    /// Waits until there is something for the caller to do. Returns [`Error::Waiting`] if the run needs somebody else.
    pub async fn next(&self) -> Result<Next> {
        self.advance(true).await
    }

    /// The same for a caller that wants one lease, and does not drive descendants.
    pub async fn open(&self) -> Result<Next> {
        self.advance(false).await
    }

    async fn advance(&self, drives_descendants: bool) -> Result<Next> {
        let run = &self.start.run;
        let mut step = self.resume();
        if let (Some(request), Step::Acquire(_)) = (&self.client.options().replay, &step) {
            let checking = async {
                Driver::check_replay(&self.client, &self.client.run_id(&request.run)?, &self.start.agent).await
            };
            return Ok(Next::Drive(checking.await.unwrap_or_else(|error| conclude(request, &Err(error)))));
        }
        loop {
            if let Some((message, waits)) = self.message.zip(match step {
                Step::Acquire(_) => Some(true),
                Step::End(_) => Some(false),
                _ => None,
            }) && let Some(outcome) = self.reply_to(message, waits).await?
            {
                return Ok(Next::Ended(outcome));
            }
            step = match step {
                Step::Acquire(request) => match self.acquire(request).await? {
                    Ok(driver) => {
                        self.message.into_iter().for_each(|message| driver.link.tell(Input::StopAfter(message)));
                        self.progress.lock().lease = Some(Arc::clone(&driver.link));
                        return Ok(Next::Drive(driver));
                    }
                    Err(refusal) => self.progress.lock().acquisition.refused(refusal, self.client.now()),
                },
                Step::Pause(span) => {
                    tokio::time::sleep(span).await;
                    self.progress.lock().acquisition.acquire()
                }
                Step::AwaitDescendants => {
                    let settled = match self.descendants.get() {
                        Some(worker) => worker.settle().await,
                        // This process may have begun after the calls that started them.
                        None if drives_descendants && self.client.has_descendants(run).await? => {
                            self.progress.lock().unfinished = Some(Step::AwaitDescendants);
                            return Ok(Next::DriveDescendants);
                        }
                        None => Ok(false),
                    };
                    self.progress.lock().acquisition.descendants_settled(settled)
                }
                Step::End(Err(Error::Waiting { waits, .. })) => return Err(self.client.waiting(run, waits)),
                Step::End(outcome) => return outcome.map(Next::Ended),
            };
        }
    }

    /// The reply to `message`, if it has one. If the caller `waits`, there is none only when nobody else will drive.
    async fn reply_to(&self, message: Seq, waits: bool) -> Result<Option<Outcome>> {
        let (run, wait) = (&self.start.run, if waits { LOOK_FOR_WORKERS } else { Millis(0) });
        loop {
            let request =
                ReadReply { run: run.clone(), message, cursor: None, wait, follow: None, drives: Some(waits) };
            let page = self.client.read_reply(request).await?;
            match page.standing {
                ReplyStanding::Ended(outcome) => return Ok(Some(outcome)),
                _ if page.is_unattended || !waits => return Ok(None),
                ReplyStanding::Waiting(waits) => return Err(self.client.waiting(run, waits)),
                ReplyStanding::Pending => {}
            }
        }
    }

    /// The step that follows from what the caller has done since it last asked.
    fn resume(&self) -> Step {
        let Progress { acquisition, lease, unfinished } = &mut *self.progress.lock();
        let Some(lease) = lease.take() else { return unfinished.take().unwrap_or_else(|| acquisition.acquire()) };
        let halt = || lease.with(|machine, _| machine.halted_for().cloned()).unwrap_or(Error::Stopped);
        acquisition.driven(lease.outcome.get().cloned().ok_or_else(halt))
    }

    /// Asks for the lease once, and returns its driver, or else the reply.
    async fn acquire(&self, request: Acquire) -> Result<Result<Driver, Acquired>> {
        let client = self.client.clone();
        // In a task of its own, a lease that is granted after the caller has gone is dropped, and so given back.
        let asking = tokio::spawn(async move {
            let Acquire { run, agent: name, qualified, input, .. } = request.clone();
            Ok(match client.persist(request).await? {
                Acquired::Lease(lease) => Ok(Driver::leased(client, run, *lease, Calling { name, qualified, input })),
                Acquired::Asleep(due) => {
                    client.options().clock.skip_to(due);
                    Err(Acquired::Asleep(due))
                }
                refusal => Err(refusal),
            })
        });
        asking.await.map_err(|_| Error::Stopped)?
    }
}
