//! Ending the lease: because the agent has ended, because the run parks, or because the driver has halted.
//!
//! Several of these can be wanted at once, as when a worker is stopped while its run is parking. Each is a task that
//! first gets ready, then waits until everything that was reported has been written, and then writes the end. Whichever
//! gets there first ends the lease, and the others find that it is over.

use std::collections::BTreeMap;

use onceward_core::run::{Ending, Run};
use onceward_core::{Error, Millis, Outcome, Result, Seq, Wait, WaitKind, hide_passwords};
use onceward_protocol::{End, Renew};

use super::divergence::Mismatch;
use super::{Lifecycle, Parting};
use crate::call::Activity;
use crate::tasks::{Flow, Pause, Task, bug};
use crate::{Driver, Reply, RunRequest, Ticket, WorkerStage, Write};

/// The pause of an exit. Exits are few, so all of them are woken after every input.
const LATER: Pause = Pause::Until(Activity::Idle);

#[derive(Clone, Debug, Default)]
pub(crate) struct Exits {
    pub(crate) wanted: BTreeMap<u64, Exit>,
    pub(crate) next: u64,
    pub(crate) awaiting_halt: Vec<Ticket>,
    pub(crate) awaiting_release: Vec<Ticket>,
    /// Set if a worker took the run.
    pub(crate) worker: Option<WorkerStage>,
    /// Why the agent stopped with no outcome, if its SDK has said.
    pub(crate) blame: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Exit {
    /// A park that the driver decides on has none.
    pub(crate) ticket: Option<Ticket>,
    pub(crate) goal: Goal,
    pub(crate) stage: Stage,
}

#[derive(Clone, Debug)]
pub(crate) enum Goal {
    Drain,
    /// The agent has finished, or hands the run off.
    End(Ending),
    Rest {
        is_idle: bool,
    },
    /// A park, unless the run has moved since it had made so much `progress`.
    Park {
        waits: Vec<Wait>,
        mismatch: Option<Mismatch>,
        progress: u64,
    },
    Release {
        awaits_effects: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Preparing,
    /// It is to write this, once all that was reported has been written.
    Ready(Ending),
    /// The lease has not ended by it. The driver had halted, or there was news.
    Overtaken,
    /// The lease has ended by it.
    Written {
        is_finished: bool,
    },
}

impl Exits {
    pub(crate) fn has_any(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub(super) fn is_parking(&self) -> bool {
        self.wanted.values().any(|exit| matches!(exit.goal, Goal::Park { .. }))
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.worker > Some(WorkerStage::Working)
    }

    pub(crate) fn blame(&mut self, why: &str) {
        if self.worker == Some(WorkerStage::Working) {
            self.blame.get_or_insert_with(|| format!("{:.1000}", hide_passwords(why)));
        }
    }

    fn add(&mut self, ticket: Option<Ticket>, goal: Goal) {
        self.wanted.insert(self.next, Exit { ticket, goal, stage: Stage::Preparing });
        self.next += 1;
    }

    fn get_mut(&mut self, number: u64) -> Result<&mut Exit> {
        self.wanted.get_mut(&number).ok_or_else(|| bug("an ending that nobody wants"))
    }
}

impl Driver {
    pub(crate) fn take_run_request(&mut self, ticket: Ticket, request: RunRequest) {
        let (goal, how) = match request {
            RunRequest::AwaitHalt if self.is_halted() => return self.reply(ticket, Ok(Reply::Done)),
            RunRequest::AwaitHalt => return self.exits.awaiting_halt.push(ticket),
            RunRequest::AwaitRelease if self.is_released() => return self.reply(ticket, Ok(Reply::Done)),
            RunRequest::AwaitRelease => return self.exits.awaiting_release.push(ticket),
            RunRequest::AwaitStall => return self.watch_for_stall(ticket),
            RunRequest::Drain => (Goal::Drain, Some("the agent returned".to_owned())),
            RunRequest::Finish(Outcome::Error(error)) => {
                let error = error.without_passwords();
                let how = format!("the agent raised {error}");
                (Goal::End(Ending::Finish(Outcome::Error(error))), Some(how))
            }
            RunRequest::Finish(result) => (Goal::End(Ending::Finish(result)), Some("the agent returned".to_owned())),
            RunRequest::HandOff(_) if self.conversation.turn.is_some() => {
                let why = "a conversation cannot be handed off; keep who is speaking in its state, or spawn a child";
                return self.reply(ticket, Err(Error::Invalid(why.to_owned())));
            }
            RunRequest::HandOff(task) => {
                // What the core would refuse must not halt the driver: it is the agent's error.
                if let Err(error) =
                    self.settings.limits.check_name("agent's name", &task.agent).and(Run::hand_off(&task))
                {
                    return self.reply(ticket, Err(error));
                }
                let how = format!("the agent handed the run to {}", task.agent);
                (Goal::End(Ending::HandOff(task)), Some(how))
            }
            RunRequest::Rest { is_idle } => (Goal::Rest { is_idle }, None),
            RunRequest::Release | RunRequest::Abandon => {
                self.halt(Error::Stopped);
                (Goal::Release { awaits_effects: matches!(request, RunRequest::Release) }, None)
            }
        };
        how.into_iter().for_each(|how| self.begin_closing(None, how));
        self.exits.add(Some(ticket), goal);
    }

    /// Parks the run for these `waits`, besides those that the journal shows, unless something moves first.
    pub(super) fn park(&mut self, waits: Vec<Wait>, mismatch: Option<Mismatch>) {
        if !self.calls.iter().any(|(_, call)| call.activity == Activity::Preparing) {
            self.exits.add(None, Goal::Park { waits, mismatch, progress: self.stall.progress });
        }
    }

    pub(crate) fn wake_exits(&mut self) {
        self.exits.wanted.keys().for_each(|number| self.tasks.wake(Task::Exit(*number)));
    }

    pub(crate) fn run_exit(&mut self, number: u64) {
        let Some(Exit { ticket, goal, stage }) = self.exits.wanted.get(&number).cloned() else { return };
        let reply = match self.advance_exit(number, goal, stage) {
            Ok(Some(reply)) => Ok(reply),
            Ok(None) => return self.tasks.wake(Task::Exit(number)),
            Err(Pause::Failed(error)) => Err(error),
            Err(_) => return,
        };
        self.exits.wanted.remove(&number);
        self.snapshotted.remove(&Task::Exit(number));
        match (ticket, reply) {
            (Some(ticket), reply) => self.reply(ticket, reply),
            (None, Err(error)) => self.halt(error),
            (None, Ok(_)) => {}
        }
    }

    /// Takes an exit to its next stage, or returns its reply.
    fn advance_exit(&mut self, number: u64, goal: Goal, stage: Stage) -> Flow<Option<Reply>> {
        let next = match (stage, &goal) {
            (Stage::Preparing, Goal::Drain) if !self.is_halted() => {
                return self.drain(number).map(|()| Some(Reply::Done));
            }
            (Stage::Preparing, _) => self.prepare_exit(number, goal)?,
            (Stage::Ready(ending), _) => self.write_end(number, ending, &goal)?,
            (Stage::Written { is_finished: true }, _) => return Ok(Some(Reply::Done)),
            // The run did not finish after all. The caller is to hear why, once the lease has ended.
            (_, Goal::End(Ending::Finish(_))) => {
                self.halt(Error::Stopped);
                self.exits.get_mut(number)?.goal = Goal::Release { awaits_effects: true };
                Stage::Preparing
            }
            (_, Goal::Drain | Goal::End(_)) => return Err(Error::Stopped.into()),
            (_, Goal::Park { .. }) => return Ok(Some(Reply::Done)),
            (_, Goal::Rest { is_idle }) => {
                return match &self.lifecycle {
                    Lifecycle::Running => Ok(Some(Reply::Answer(false))),
                    Lifecycle::Released(Error::Waiting { .. }) => Ok(Some(Reply::Answer(true))),
                    // With its last question answered, it has parked for nothing.
                    Lifecycle::Released(Error::LeaseLost(_)) if !is_idle => Ok(Some(Reply::Answer(true))),
                    _ => Err(Error::Stopped.into()),
                };
            }
            (_, Goal::Release { .. }) => return Err(self.halted_for().cloned().unwrap_or(Error::Stopped).into()),
        };
        if let (Stage::Ready(_), true) = (&next, self.stream.has_chunks()) {
            self.exits.get_mut(number)?.stage = next;
            return self.look_for_news(Task::Exit(number));
        }
        self.exits.get_mut(number)?.stage = next;
        Ok(None)
    }

    /// Waits until the run's effects have ended, and its workspace is on record.
    fn drain(&mut self, number: u64) -> Flow {
        if self.is_drained(None) { self.snapshot(Task::Exit(number)) } else { Err(LATER) }
    }

    fn prepare_exit(&mut self, number: u64, goal: Goal) -> Flow<Stage> {
        let ending = match goal {
            _ if self.is_released() => return Ok(Stage::Overtaken),
            Goal::Release { awaits_effects } => return self.prepare_release(number, awaits_effects),
            _ if self.is_halted() => return Ok(Stage::Overtaken),
            Goal::Drain => return Err(bug("a drain that ends the lease").into()),
            Goal::End(ending) => self.drain(number).map(|()| ending)?,
            Goal::Rest { .. } if self.calls.iter().any(|(_, call)| call.is_in_flight()) => return Err(LATER),
            Goal::Rest { is_idle } => {
                let waits = is_idle.then(|| Run::idle(&self.agent, self.seen)).into_iter().collect();
                Ending::Park { waits, seen: Seq(0) }
            }
            Goal::Park { mut waits, mismatch, .. } => {
                if let Some(mismatch) = mismatch {
                    let recorded = self.recorded_call(Task::Exit(number), mismatch.recorded)?;
                    waits.push(mismatch.describe(&recorded));
                }
                Ending::Park { waits, seen: Seq(0) }
            }
        };
        Ok(Stage::Ready(ending))
    }

    fn prepare_release(&mut self, number: u64, awaits_effects: bool) -> Flow<Stage> {
        // A report with no receipt yet may be an intent.
        let has_effects = || self.calls.iter().any(|(_, call)| call.is_in_flight() && !call.is_unheard);
        if awaits_effects && (self.outbox.has_reports() || has_effects()) {
            return Err(LATER);
        }
        match self.parting() {
            Parting::Release => Ok(Stage::Ready(Ending::Release)),
            Parting::Hold(why) => Ok(Stage::Ready(Ending::Hold(why))),
            Parting::Lapse { now: true } if !self.outbox.is_free() => Err(LATER),
            Parting::Lapse { now: true } => {
                let renew = Renew { run: self.run.clone(), epoch: self.epoch, ttl: Millis(10), executing: None };
                self.outbox.end_with(number, Write::Expire(renew));
                Err(self.tasks.begin_io(Task::Exit(number)))
            }
            Parting::Lapse { now: false } => {
                self.let_go();
                Ok(Stage::Overtaken)
            }
        }
    }

    fn write_end(&mut self, number: u64, mut ending: Ending, goal: &Goal) -> Flow<Stage> {
        let has_moved = matches!(goal, Goal::Park { progress, .. } if *progress != self.stall.progress);
        if self.is_released() || has_moved || (self.is_halted() && !matches!(goal, Goal::Release { .. })) {
            return Ok(Stage::Overtaken);
        }
        if !self.outbox.is_free() {
            return Err(LATER);
        }
        // The engine would take the answer as seen, and so would not wake the run for it.
        if matches!(goal, Goal::Rest { is_idle: false }) && self.take_news_of_posted()? {
            return Ok(Stage::Overtaken);
        }
        if let Ending::Park { seen, .. } = &mut ending {
            *seen = self.seen;
        }
        if let Some(is_finished) = self.end_check(&ending) {
            return Ok(Stage::Written { is_finished });
        }
        self.outbox.end_with(number, Write::End(End { run: self.run.clone(), epoch: self.epoch, ending }));
        Err(self.tasks.begin_io(Task::Exit(number)))
    }

    /// Takes in the result of writing an end: the run's waits, or nothing if a park came too late.
    pub(super) fn end_written(&mut self, number: u64, result: Result<Option<Vec<Wait>>>) {
        let Ok(exit) = self.exits.get_mut(number) else { return };
        let (is_finishing, is_handing_off) = match &exit.goal {
            Goal::End(ending) => (matches!(ending, Ending::Finish(_)), matches!(ending, Ending::HandOff(_))),
            _ => (false, false),
        };
        let is_finished = is_finishing && matches!(&result, Ok(Some(waits)) if waits.is_empty());
        exit.stage = Stage::Written { is_finished };
        match result {
            Ok(None) => {
                exit.stage = Stage::Overtaken;
                self.stall.note_progress(self.now);
                // The exit ends only when the news has been heard, so that the next park is not refused for the same.
                return drop(self.look_for_news::<()>(Task::Exit(number)));
            }
            Ok(Some(_)) if is_finished => {}
            Ok(Some(waits)) => {
                // A run that needs nobody is acquired again, which sleeps through its timers.
                let needs_nobody = |it: &Wait| it.kind.passes() || (is_handing_off && it.kind == WaitKind::Paused);
                let reason = match waits.iter().all(needs_nobody) {
                    true => Error::LeaseLost(self.run.clone()),
                    false => Error::Waiting { message: String::new(), waits },
                };
                // A renewal that raced this ending may have taken it for a lost lease.
                match &mut self.lifecycle {
                    Lifecycle::Halted(lost @ Error::LeaseLost(_)) => *lost = reason,
                    _ => self.halt(reason),
                }
            }
            Err(error) => self.halt(error),
        }
        self.let_go();
    }
}
