//! The agent's own code: an interpreter of a scenario's lines, with one task for each list of them.

use onceward_core::{Failure, Outcome};
use onceward_driver::Place;

use crate::ledger::{Derived, value};
use crate::scenario::Line;
use crate::sdk::{Job, Sdk};

/// Names a task, or a call, by where it is in the code. It has two digits for each task that it is in: the number of the
/// line there, and then 0 for that line's call, or else the number of the task that the line has started, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Path(pub(crate) u64);

impl Path {
    /// The agent's own function.
    pub(crate) const TOP: Self = Self(1);

    fn call_on(self, line: usize) -> Self {
        Self(self.0 * 100 + line as u64 * 10)
    }

    /// The task that this call's line starts for its item, branch or turn.
    pub(crate) fn child(self, index: u64) -> Self {
        Self(self.0 + index + 1)
    }

    /// The task that made this call, or started this task.
    pub(crate) fn parent(self) -> Self {
        Self(self.0 / 100)
    }

    /// The call, or the line, that started this task, and its number there.
    pub(crate) fn origin(self) -> (Self, u64) {
        (Self(self.0 / 10 * 10), self.0 % 10 - 1)
    }

    pub(crate) fn is_inside(self, task: Self) -> bool {
        self.0 > task.0 && (self.parent() == task || self.parent().is_inside(task))
    }
}

#[derive(Clone, Hash)]
pub(crate) struct Task {
    pub(crate) lines: Derived<&'static [Line]>,
    /// The line that it is at.
    pub(crate) line: usize,
    pub(crate) place: Derived<Place>,
    /// The latest outcome.
    pub(crate) last: String,
    /// The number of the turn that it is in, and what that believes the balance to be.
    pub(crate) turn: u64,
    pub(crate) believed: u64,
    /// The task that runs its item, branch or turn. That one counts the outcomes which have been `handed` over there.
    pub(crate) frame: Path,
    pub(crate) handed: u8,
    /// Whether no other task can run beside it.
    pub(crate) is_alone: bool,
    pub(crate) is_dawdling: bool,
}

impl Task {
    pub(crate) fn top(lines: &'static [Line]) -> Self {
        let (line, place, last, turn, believed, handed, is_dawdling) = Default::default();
        let (lines, frame) = (Derived(lines), Path::TOP);
        Self { lines, line, place, last, turn, believed, frame, handed, is_alone: true, is_dawdling }
    }

    /// A task that this one starts.
    pub(crate) fn child(&self, lines: &'static [Line]) -> Self {
        Self { lines: Derived(lines), line: 0, handed: 0, is_alone: false, ..self.clone() }
    }
}

impl Sdk<'_> {
    pub(crate) fn spawn(&mut self, at: Path, task: Task) {
        self.worker.tasks.insert(at, task);
        self.later(Job::Play(at));
    }

    /// Runs a task until it has to wait.
    pub(crate) fn play(&mut self, at: Path) {
        let Some(task) = self.worker.tasks.get_mut(&at) else { return };
        let (call, line) = (at.call_on(task.line), task.lines.0.get(task.line).copied());
        match line {
            None => {
                let result = Ok(task.last.clone());
                self.end_task(at, result);
            }
            Some(Line::Dawdle) => task.is_dawdling = true,
            Some(Line::Raise) => self.end_task(at, Err(Failure::new("Raised", ""))),
            Some(Line::Both(left, right) | Line::Either(left, right)) => {
                let (left, right) = (task.child(left), task.child(right));
                self.spawn(call.child(0), left);
                self.spawn(call.child(1), right);
            }
            Some(line) => self.open(call, line),
        }
    }

    pub(crate) fn stop_dawdling(&mut self, at: Path) {
        let task = self.worker.tasks.get_mut(&at).expect("the task dawdles");
        (task.is_dawdling, task.line) = (false, task.line + 1);
        self.play(at);
    }

    /// Gives a task the outcome of the line that it is at. It catches the errors of payments, and no others.
    pub(crate) fn resume(&mut self, at: Path, outcome: Result<String, Failure>) {
        let Some(task) = self.worker.tasks.get_mut(&at) else { return };
        let line = task.lines.0[task.line];
        task.believed += u64::from(line == Line::Pay && outcome.is_ok());
        task.last = match outcome {
            Ok(result) => result,
            Err(error) if line == Line::Pay && error.class != Self::STOPPED => error.class,
            Err(error) => return self.end_task(at, Err(error)),
        };
        task.line = if line == Line::Loop { task.lines.0.len() } else { task.line + 1 };
        self.play(at);
    }

    fn end_task(&mut self, at: Path, result: Result<String, Failure>) {
        let task = self.worker.tasks.remove(&at).expect("the task is running");
        if at == Path::TOP {
            return self.finish(result.map_or_else(Outcome::Error, |result| Outcome::Result(value(result))));
        }
        let ((call, index), parent) = (at.origin(), &self.worker.tasks[&at.parent()]);
        match parent.lines.0[parent.line] {
            Line::Loop => self.end_turn(call, &task, result),
            Line::Both(..) if result.is_ok() && self.worker.tasks.contains_key(&call.child(1 - index)) => {}
            Line::Both(..) | Line::Either(..) => {
                self.drop_task(call.child(1 - index));
                self.resume(at.parent(), result);
            }
            _ => self.end_item(call, index, result),
        }
    }

    /// Drops a task with all that it has started, and gives up their calls.
    pub(crate) fn drop_task(&mut self, task: Path) {
        self.worker.tasks.retain(|at, _| *at != task && !at.is_inside(task));
        let innermost_first = Vec::from_iter(self.worker.calls.keys().rev().copied().filter(|at| at.is_inside(task)));
        innermost_first.into_iter().for_each(|call| self.give_up(call));
    }
}
