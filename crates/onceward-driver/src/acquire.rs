//! The sequence by which a caller runs a run by its id.
//!
//! It asks for the lease, and waits for as long as a live process has that or the run is asleep. If it loses the lease,
//! or the run parks for nothing but time, it asks again. If the run waits, the caller's worker drives its descendants as
//! far as they can go, since they may end that wait. They are driven after the run has completed too.

use std::time::Duration;

use onceward_core::run::FORMAT;
use onceward_core::{Error, Outcome, Result, Timestamp};
use onceward_protocol::{Acquire, Acquired, Start};

use crate::poll_pause;
use crate::tasks::bug;

/// How often a caller that sleeps through a timer looks whether the run has been paused or cancelled.
const LOOK_WHILE_ASLEEP: Duration = Duration::from_secs(1);

/// One caller's attempts to see a run through.
#[derive(Clone, Debug)]
pub struct Acquisition {
    request: Acquire,
    /// How many times in a row the lease has been refused.
    refusals: u32,
    /// What the caller gets, unless the run's descendants let it go on.
    ending: Option<Result<Outcome>>,
}

/// What the caller is to do next.
#[derive(Clone, Debug)]
pub enum AcquisitionStep {
    /// Send this. With a lease, drive the run and call [`Acquisition::driven`]. Otherwise call [`Acquisition::refused`].
    Acquire(Acquire),
    /// Wait so long, and call [`Acquisition::acquire`].
    Pause(Duration),
    /// Wait until the run can go on or nothing below it can, and call [`Acquisition::descendants_settled`].
    AwaitDescendants,
    /// Return this.
    End(Result<Outcome>),
}

impl Acquisition {
    /// Starts or resumes a run, with leases that last for `ttl`.
    ///
    /// A failed run is retried if `retry` is set, unless it failed while we waited: that failure is our outcome too.
    pub fn new(start: Start, ttl: Duration, retry: bool) -> Self {
        let Start { run, agent, qualified, input, queue, budget } = start;
        let (ttl, format) = (ttl.into(), Some(FORMAT));
        let request = Acquire { run, agent, qualified, input, queue, budget, ttl, retry, format };
        Self { request, refusals: 0, ending: None }
    }

    /// The first step, and the one after a pause.
    pub fn acquire(&mut self) -> AcquisitionStep {
        let retry = std::mem::take(&mut self.request.retry);
        AcquisitionStep::Acquire(Acquire { retry, ..self.request.clone() })
    }

    /// Takes in a reply that is not a lease.
    pub fn refused(&mut self, reply: Acquired, now: Timestamp) -> AcquisitionStep {
        self.refusals += 1;
        match reply {
            Acquired::Busy => AcquisitionStep::Pause(poll_pause(self.refusals)),
            Acquired::Asleep(due) => AcquisitionStep::Pause(Duration::from(now.until(due)).min(LOOK_WHILE_ASLEEP)),
            Acquired::Waiting(waits) => self.driven(Err(Error::Waiting { message: String::new(), waits })),
            Acquired::Ended(outcome) => self.driven(Ok(outcome)),
            Acquired::Lease(_) => AcquisitionStep::End(Err(bug("a lease among the refusals"))),
        }
    }

    /// Takes in how a lease ended: with the run's outcome, or with the reason why its driver halted.
    pub fn driven(&mut self, ending: Result<Outcome>) -> AcquisitionStep {
        self.refusals = 0;
        match ending {
            Err(Error::LeaseLost(_)) => self.acquire(),
            Err(Error::Waiting { .. }) | Ok(Outcome::Result(_)) => {
                self.ending = Some(ending);
                AcquisitionStep::AwaitDescendants
            }
            ending => AcquisitionStep::End(ending),
        }
    }

    /// Takes in whether the run can now go on. `Error::Waiting` has the waits of all its descendants.
    pub fn descendants_settled(&mut self, can_go_on: Result<bool>) -> AcquisitionStep {
        match (self.ending.take(), can_go_on) {
            (Some(Err(_)), Ok(true)) => self.acquire(),
            // A run that has completed does not wait for its children.
            (Some(ending @ Ok(_)), Err(Error::Waiting { .. })) | (Some(ending), Ok(_)) => AcquisitionStep::End(ending),
            (_, Err(error)) => AcquisitionStep::End(Err(error)),
            (None, Ok(_)) => AcquisitionStep::End(Err(bug("descendants that nobody waited for"))),
        }
    }
}
