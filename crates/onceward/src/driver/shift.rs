//! How a run that has no outcome leaves its worker. It must not simply go back to its queue if the next worker would
//! meet the same trouble at once.

use onceward_core::{Error, hide_passwords};
use tokio::sync::watch;

use super::Driver;
use super::state::{Activity, State};

/// Where a worker is in its life. It never goes back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Working,
    Leaving,
    Dying,
}

/// What a driver knows of the worker that took its run.
pub(super) struct Shift {
    stage: watch::Receiver<Stage>,
    /// Why the agent stopped with no outcome, if its SDK has said.
    blame: Option<String>,
}

/// How a driver that has halted ends its lease.
pub(super) enum Parting {
    Release,
    /// It parks the run, for this reason.
    Hold(String),
    /// It lets the lease lapse, now or when its time is up. A run to which that keeps happening is held.
    Lapse {
        now: bool,
    },
}

impl Stage {
    pub(super) fn reach(self, worker: &watch::Sender<Self>) {
        worker.send_modify(|stage| *stage = self.max(*stage));
    }
}

impl Shift {
    pub(super) fn new(stage: watch::Receiver<Stage>) -> Self {
        Self { stage, blame: None }
    }
}

impl Driver {
    /// Says why the agent has stopped with no outcome. If a worker took the run and did not stop it, the run is held.
    pub fn blame(&self, why: &str) {
        if let Some(shift) = self.shared.state.lock().shift.as_mut().filter(|it| *it.stage.borrow() == Stage::Working) {
            shift.blame.get_or_insert_with(|| format!("{:.1000}", hide_passwords(why)));
        }
    }
}

impl State {
    fn stage(&self) -> Option<Stage> {
        self.shift.as_ref().map(|shift| *shift.stage.borrow())
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.stage() > Some(Stage::Working)
    }

    /// Whether whoever drives the run wants to be gone, more than to wait for a store that is away.
    pub(super) fn is_in_a_hurry(&self) -> bool {
        let has_effects = || self.slots.values().any(|slot| slot.activity == Activity::Affecting);
        self.halted == Some(Error::Stopped) && !(self.stage() == Some(Stage::Leaving) && has_effects())
    }

    pub(super) fn parting(&self) -> Parting {
        let Some(shift) = &self.shift else { return Parting::Release };
        let hold = |why: &dyn std::fmt::Display| Parting::Hold(format!("a worker could not drive it: {why}"));
        match (self.halted.as_ref().unwrap_or(&Error::Stopped), &shift.blame) {
            (Error::Stopped, Some(why)) => hold(why),
            (Error::Stopped, None) if self.stage() == Some(Stage::Leaving) => Parting::Release,
            (Error::Stopped, None) => Parting::Lapse { now: true },
            (Error::Store { .. }, _) => Parting::Lapse { now: false },
            (Error::LeaseLost(_) | Error::Cancelled(_) | Error::Unauthorized(_) | Error::Waiting { .. }, _) => {
                Parting::Release
            }
            (error, _) => hold(error),
        }
    }
}
