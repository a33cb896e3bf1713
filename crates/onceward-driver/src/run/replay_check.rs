//! The replay check: a driver that plays an agent through its run's whole record, and executes and writes nothing.
//!
//! A script stands in for the engine. A call that would have to execute waits for ever instead, so the replay comes to
//! rest at the end of the record, and is judged there.

use std::collections::BTreeMap;

use onceward_core::run::{CallKey, Cue, Ending, Frame, Script};
use onceward_core::{Error, Result, Seq, WaitKind};
use onceward_protocol::{Receipt, Reported};

use crate::{Action, CallId, Driver, Write, Written};

#[derive(Clone)]
pub(crate) struct ReplayCheck {
    script: Script,
    /// The first call that the record lacks.
    unrecorded: Option<CallKey>,
    /// The last effect or question that each thread has blocked on, in each frame.
    latest: BTreeMap<(u64, Option<Frame>), Seq>,
}

impl ReplayCheck {
    pub(crate) fn new(script: Script) -> Self {
        Self { script, unrecorded: None, latest: BTreeMap::new() }
    }

    pub(crate) fn note_unrecorded(&mut self, key: &CallKey) {
        self.unrecorded.get_or_insert_with(|| key.clone());
    }
}

impl Driver {
    /// Whether this is a replay check.
    pub fn is_checking(&self) -> bool {
        self.check.is_some()
    }

    /// In a replay check, compares the place of a call that blocks the thread numbered `thread` with the record. Awaited
    /// calls need no such check, as they are delivered in order.
    pub fn check_order(&mut self, id: CallId, thread: u64) {
        let record = self.calls.find(id).filter(|call| !call.call.ordered).and_then(|call| call.record.as_ref());
        let Some((check, record)) = self.check.as_mut().zip(record.filter(|record| record.is_binding())) else {
            return;
        };
        let previous = check.latest.insert((thread, record.key.site.frame), record.seq);
        if let Some(Err(difference)) = previous.map(|previous| check.script.check_order(previous, record)) {
            self.halt(difference);
            self.run_tasks();
        }
    }

    /// In a replay check, has the script answer the next write. Returns whether there was one.
    pub(crate) fn check_next_write(&mut self) -> bool {
        let Some(Write::Report(request)) = self.check.is_some().then(|| self.poll_write()).flatten() else {
            return false;
        };
        let Some(check) = &mut self.check else { return false };
        let receipt = |report| {
            Ok(match check.script.rule(report)? {
                Cue::Record(record) => Receipt::Record(record),
                Cue::Same => Receipt::Noted,
                Cue::Beyond => Receipt::Unsettled,
            })
        };
        let receipts = request.reports.iter().map(receipt).collect::<Result<_>>();
        let reported = |receipts| Reported {
            receipts,
            news: Vec::new(),
            len: Seq(0),
            paused: false,
            cancelled: None,
            interruption: Default::default(),
        };
        self.written(receipts.map(reported).map(Written::Reported));
        true
    }

    /// Ends a replay check, if this is one, and returns whether its agent finished as recorded.
    pub(super) fn end_check(&mut self, ending: &Ending) -> Option<bool> {
        let halted = self.halted_for().cloned();
        let ReplayCheck { script, unrecorded, .. } = &mut **self.check.as_mut()?;
        let judge = |ended| script.judge(ended, self.replay.first_unclaimed(), unrecorded.as_ref());
        let verdict = match ending {
            Ending::Finish(outcome) => judge(Some(outcome)),
            Ending::HandOff(task) => script.judge_handoff(task, self.replay.first_unclaimed()),
            Ending::Park { waits, .. } => match waits.iter().find(|wait| wait.kind == WaitKind::Diverged) {
                Some(wait) => Err(script.differs(wait.seq, wait.reason())),
                None => judge(None),
            },
            Ending::Release | Ending::Hold(_) => Err(halted.unwrap_or(Error::Stopped)),
        };
        let is_finished = verdict.is_ok() && matches!(ending, Ending::Finish(_));
        self.actions.push_back(Action::Verdict(verdict.clone()));
        self.halt(verdict.err().unwrap_or(Error::Waiting { message: String::new(), waits: Vec::new() }));
        self.let_go();
        Some(is_finished)
    }
}
