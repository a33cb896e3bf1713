//! The life of a driver.
//!
//! ```text
//! Running ──halt──▶ Halted ──the lease ends──▶ Released
//! ```
//!
//! A driver that has halted begins nothing, but still records the outcomes of the attempts that were executing. One that
//! is released can write nothing. A park or a finish goes through both at once.

use onceward_core::Error;

use crate::call::OpenCall;
use crate::tasks::Pause;
use crate::{Driver, Reply, WorkerStage};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Lifecycle {
    Running,
    /// For this reason. `Error::Stopped` means that the SDK asked for it, or that the run has finished.
    Halted(Error),
    Released(Error),
}

/// How a driver that has halted ends its lease. A run must not simply go back to its queue if the next worker would
/// meet the same trouble at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It gives the lease back.
    Release,
    /// It parks the run, for this reason.
    Hold(String),
    /// It lets the lease lapse. A run to which that keeps happening is held.
    Lapse {
        /// Whether at once, or when its time is up.
        now: bool,
    },
}

impl Driver {
    /// Why it has halted, if it has.
    pub fn halted_for(&self) -> Option<&Error> {
        match &self.lifecycle {
            Lifecycle::Running => None,
            Lifecycle::Halted(reason) | Lifecycle::Released(reason) => Some(reason),
        }
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.lifecycle != Lifecycle::Running
    }

    /// Whether the lease is over.
    pub fn is_released(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Released(_))
    }

    /// The first reason stands.
    pub(crate) fn halt(&mut self, reason: Error) {
        if self.is_halted() {
            return;
        }
        self.lifecycle = Lifecycle::Halted(reason);
        self.wake_everything();
        for ticket in std::mem::take(&mut self.exits.awaiting_halt) {
            self.reply(ticket, Ok(Reply::Done));
        }
        self.stall.watcher.take().into_iter().for_each(|ticket| self.reply(ticket, Err(Error::Stopped)));
    }

    /// Halts for trouble that the agent must not take for its call's own error. The run's caller hears of it.
    pub(crate) fn give_up(&mut self, error: Error) -> Pause {
        self.halt(error);
        Error::Stopped.into()
    }

    pub(super) fn let_go(&mut self) {
        self.halt(Error::Stopped);
        self.lifecycle = Lifecycle::Released(self.halted_for().cloned().unwrap_or(Error::Stopped));
        self.drop_unsent_reports();
        self.tasks.end_all_io();
        self.wake_everything();
        for ticket in std::mem::take(&mut self.exits.awaiting_release) {
            self.reply(ticket, Ok(Reply::Done));
        }
    }

    pub(crate) fn wake_everything(&mut self) {
        self.tasks.wake_calls(self.calls.inside(None));
        self.wake_inners();
        self.wake_exits();
    }

    pub(crate) fn worker_reached(&mut self, stage: WorkerStage) {
        if self.exits.worker < Some(stage) {
            self.exits.worker = Some(stage);
            self.stall.review_soon();
            self.wake_everything();
        }
    }

    /// Whether whoever drives the run wants to be gone, more than to wait for a store that is away.
    pub fn is_in_a_hurry(&self) -> bool {
        let has_effects = || self.calls.iter().any(|(_, call)| OpenCall::is_in_flight(call));
        self.halted_for() == Some(&Error::Stopped)
            && !(self.exits.worker == Some(WorkerStage::Leaving) && has_effects())
    }

    /// How the lease is to end, or has, given why the driver halted.
    pub fn parting(&self) -> Parting {
        let Some(stage) = self.exits.worker else { return Parting::Release };
        let hold = |why: &dyn std::fmt::Display| Parting::Hold(format!("a worker could not drive it: {why}"));
        match (self.halted_for().unwrap_or(&Error::Stopped), &self.exits.blame) {
            (Error::Stopped, Some(why)) => hold(why),
            (Error::Stopped, None) if stage == WorkerStage::Leaving => Parting::Release,
            (Error::Stopped, None) => Parting::Lapse { now: true },
            (Error::Store { .. }, _) => Parting::Lapse { now: false },
            (Error::LeaseLost(_) | Error::Cancelled(_) | Error::Unauthorized(_) | Error::Waiting { .. }, _) => {
                Parting::Release
            }
            (error, _) => hold(error),
        }
    }
}
