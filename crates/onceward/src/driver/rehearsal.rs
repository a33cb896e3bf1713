//! The replay check: a driver that plays an agent through its run's whole record, and executes and writes nothing.
//!
//! A script stands in for the engine. A call that would have to execute waits for ever instead, so the replay comes to
//! rest at the end of the record, and is judged there.

use std::collections::HashMap;
use std::thread::{self, ThreadId};

use onceward_core::run::{CallKey, CallRecord, Cue, Ending, Frame, Report, Script};
use onceward_core::{Epoch, Error, Result, RunId, Seq, WaitKind};

use super::state::State;
use super::{Driver, Shared};
use crate::Client;
use crate::operation::{Calling, Entries, Receipt, Reported};
use crate::options::ReplayRequest;

pub(super) struct Rehearsal {
    script: Script,
    /// The first call that the record lacks.
    pub(super) beyond: Option<CallKey>,
    /// The last effect or question that each thread has blocked on, in each frame.
    latest: HashMap<(ThreadId, Option<Frame>), Seq>,
}

/// Leaves the verdict and ends the process, so that the program does nothing on the strength of a replayed result.
pub(super) fn conclude(request: &ReplayRequest, verdict: &Result<()>) -> ! {
    let written = std::fs::write(&request.verdict_file, serde_json::json!(verdict).to_string());
    std::process::exit(i32::from(verdict.is_err() || written.is_err()))
}

impl Driver {
    /// Starts a replay check of `run`. It has passed if the driver then finishes, or halts with [`Error::Waiting`].
    pub async fn rehearse(client: &Client, run: &RunId, agent: &str) -> Result<Self> {
        let mut entries = Vec::new();
        loop {
            let page = client
                .execute(Entries { run: run.clone(), from: Seq(entries.len() as u64), limit: usize::MAX })
                .await?;
            if page.is_empty() {
                break;
            }
            entries.extend(page);
        }
        let script = Script::new(run, agent, &entries)?;
        if script.run.agent != agent {
            return Err(Error::Conflict(format!("run {run} is of the agent {}, not {agent}", script.run.agent)));
        }
        let (mut state, agent) = (State::new(script.replay(), Seq(0)), Calling::from(&script.run));
        state.rehearsal = Some(Rehearsal { script, beyond: None, latest: HashMap::new() });
        Ok(Self::new(client.clone(), run.clone(), Epoch(0), (state, Default::default()), agent, Vec::new()))
    }
}

impl Rehearsal {
    /// Notes a recorded call that blocks its thread. Awaited calls need no such check: they are delivered in order.
    pub(super) fn check_order(&mut self, record: &CallRecord) -> Result<()> {
        let place = (thread::current().id(), record.key.site.frame);
        let previous = record.is_binding().then(|| self.latest.insert(place, record.seq)).flatten();
        previous.map_or(Ok(()), |previous| self.script.check_order(previous, record))
    }

    pub(super) fn record(&mut self, reports: &[Report]) -> Result<Reported> {
        let receipt = |report| {
            Ok(match self.script.rule(report)? {
                Cue::Record(record) => Receipt::Record(record),
                Cue::Same => Receipt::Noted,
                Cue::Beyond => Receipt::Unsettled,
            })
        };
        let receipts = reports.iter().map(receipt).collect::<Result<_>>()?;
        Ok(Reported { receipts, news: Vec::new(), len: Seq(0), paused: false, cancelled: None })
    }
}

impl Shared {
    /// Ends a replay check, if this is one, and returns whether its agent finished as recorded.
    pub(super) fn end_rehearsal(&self, ending: &Ending) -> Option<bool> {
        let state = &mut *self.state.lock();
        let Rehearsal { script, beyond, .. } = state.rehearsal.as_mut()?;
        let judge = |ended| script.judge(ended, state.replay.first_unclaimed(), beyond.as_ref());
        let verdict = match ending {
            Ending::Finish(outcome) => judge(Some(outcome)),
            Ending::HandOff(task) => script.judge_handoff(task, state.replay.first_unclaimed()),
            Ending::Park { waits, .. } => match waits.iter().find(|wait| wait.kind == WaitKind::Diverged) {
                Some(wait) => Err(script.differs(wait.seq, wait.reason())),
                None => judge(None),
            },
            Ending::Release | Ending::Hold(_) => Err(state.halted.clone().unwrap_or(Error::Stopped)),
        };
        if let Some(request) = &self.client.options().replay {
            conclude(request, &verdict);
        }
        let finished = verdict.is_ok() && matches!(ending, Ending::Finish(_));
        state.halt(verdict.err().unwrap_or_else(|| self.client.waiting(&self.run, Vec::new())));
        state.released = true;
        Some(finished)
    }
}
