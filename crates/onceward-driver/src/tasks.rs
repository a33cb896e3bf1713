//! The driver's unfinished work, and what each piece of it waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use onceward_core::run::Frame;
use onceward_core::{Error, Millis};

use crate::call::{Activity, Obstacle};
use crate::{CallId, Ticket};

/// A piece of work that goes on in steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Task {
    /// Finding the reply to a call's request.
    Call(CallId),
    /// Recording the result of an item or a branch.
    Item(Frame),
    /// Reserving for a call inside an attempt.
    Inner(Ticket),
    /// Ending the lease.
    Exit(u64),
    /// Sending the chunks that have gathered.
    Stream,
}

/// Why a task has returned early.
#[derive(Clone, Debug)]
pub(crate) enum Pause {
    /// A condition does not hold. Whoever changes it wakes the task. Meanwhile its call counts as doing this.
    Until(Activity),
    /// It has asked for I/O, and is not called again until the result has come.
    Io,
    /// It can go no further under this lease.
    Stuck(Obstacle),
    /// Its request has failed.
    Failed(Error),
}

pub(crate) type Flow<T = ()> = Result<T, Pause>;

impl From<Error> for Pause {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The failure for something that cannot happen unless the driver or its SDK has a bug.
pub(crate) fn bug(what: &str) -> Error {
    Error::Internal(format!("the driver found {what}"))
}

/// How long to pause before looking again at what another process is doing: briefly at first, as most things are quick.
pub fn poll_pause(round: u32) -> Duration {
    Millis(2).backoff(round).min(Millis(100)).into()
}

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Tasks {
    pub(crate) ready: VecDeque<Task>,
    is_ready: BTreeSet<Task>,
    pub(crate) awaiting_io: BTreeSet<Task>,
    /// The uptime at which each task is to be woken, and the same by time.
    alarm_of: BTreeMap<Task, Duration>,
    pub(crate) alarms: BTreeSet<(Duration, Task)>,
}

impl Tasks {
    /// Has `task` called again. That is always harmless.
    pub(crate) fn wake(&mut self, task: Task) {
        // Mostly one task is ready at a time, and the set is then not needed.
        if self.ready.front().is_none_or(|first| *first != task && self.is_ready.insert(task)) {
            self.ready.push_back(task);
        }
    }

    pub(crate) fn wake_calls(&mut self, calls: impl IntoIterator<Item = CallId>) {
        calls.into_iter().for_each(|id| self.wake(Task::Call(id)));
    }

    /// The next task to call. Its alarm is cleared, so it must set that again if it still wants it.
    pub(crate) fn next(&mut self) -> Option<Task> {
        while let Some(task) = self.ready.pop_front() {
            self.is_ready.remove(&task);
            self.clear_alarm(task);
            if !self.awaiting_io.contains(&task) {
                return Some(task);
            }
        }
        None
    }

    pub(crate) fn begin_io(&mut self, task: Task) -> Pause {
        self.awaiting_io.insert(task);
        Pause::Io
    }

    pub(crate) fn end_io(&mut self, task: Task) {
        self.awaiting_io.remove(&task);
        self.wake(task);
    }

    pub(crate) fn awaits_io(&self, task: Task) -> bool {
        self.awaiting_io.contains(&task)
    }

    pub(crate) fn has_io(&self) -> bool {
        !self.awaiting_io.is_empty()
    }

    pub(crate) fn end_all_io(&mut self) {
        std::mem::take(&mut self.awaiting_io).into_iter().for_each(|task| self.wake(task));
    }

    pub(crate) fn set_alarm(&mut self, task: Task, at: Duration) {
        self.clear_alarm(task);
        self.alarm_of.insert(task, at);
        self.alarms.insert((at, task));
    }

    pub(crate) fn clear_alarm(&mut self, task: Task) {
        if let Some(at) = self.alarm_of.remove(&task) {
            self.alarms.remove(&(at, task));
        }
    }

    pub(crate) fn next_alarm(&self) -> Option<Duration> {
        self.alarms.first().map(|(at, _)| *at)
    }

    pub(crate) fn wake_those_due(&mut self, uptime: Duration) {
        while let Some(&(_, task)) = self.alarms.first().filter(|(at, _)| *at <= uptime) {
            self.clear_alarm(task);
            self.wake(task);
        }
    }
}
