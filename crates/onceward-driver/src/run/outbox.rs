//! Everything that a driver writes goes out through here, one operation at a time.
//!
//! Reports that come while one write is under way share the next, and its sync. Receipts are taken in journal order,
//! which is what lets outcomes be delivered in that order.
//!
//! The end of a turn or an item is often *put off*: it waits in the queue for the next report, so that the two cost one
//! sync. Nothing else can be recorded without it, as the queue keeps its order. If the process dies first, the turn or
//! item is replayed from the calls that it has on record. The look for news, at least once a second, takes it along too.

use std::collections::VecDeque;

use onceward_core::run::{self, CallKind, Fact, Frame, Report, ReportDetails};
use onceward_core::{Cost, Error, History, Result, Usage, Value};
use onceward_protocol::{Receipt, ReportCalls, Reported, StreamBatch};

use crate::tasks::{Flow, Task, bug};
use crate::{Action, AttemptId, CallId, Driver, Ticket, Write, Written};

/// What a report is taken to need besides its values.
const REPORT_BYTES: usize = 2048;
/// How many other runs one write may touch. Any of them may overtake it.
const MAX_RUNS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct Outbox {
    pub(crate) queue: VecDeque<(CallId, Report, Purpose)>,
    /// Whether the queue has a report that is not put off.
    pub(crate) is_due: bool,
    /// Whether to ask for news even with nothing to report, and the tasks that wait for it.
    pub(crate) wants_news: bool,
    pub(crate) awaiting_news: Vec<Task>,
    pub(crate) writing: Writing,
}

/// What a report is for, and so what is done with its receipt.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) enum Purpose {
    /// Its call waits for the receipt.
    Call,
    /// Its call asks to begin an attempt.
    Attempt { is_retry: bool },
    /// It has the result of this item.
    Item(Frame),
    /// It has a checkpoint from which the loop has already gone on.
    Checkpoint,
    /// It asks to reserve `more` for a call inside an attempt.
    Reserve { attempt: AttemptId, inner: Ticket, more: Cost },
    /// Nothing waits for it.
    Note,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Writing {
    #[default]
    Nothing,
    Reports(Box<Sent>),
    /// The end of the lease, for this exit. The write is here until it has been polled.
    End(u64, Option<Box<Write>>),
}

/// What is kept of reports until their receipts come.
#[derive(Clone, Debug)]
pub(crate) struct Sent {
    pub(crate) reports: Vec<SentReport>,
    pub(crate) stream: Option<StreamBatch>,
    pub(crate) awaiting_news: Vec<Task>,
    pub(crate) ends_an_attempt: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct SentReport {
    pub(crate) from: CallId,
    pub(crate) purpose: Purpose,
    /// The call, if the report may make a reservation that has to be given back in its name.
    pub(crate) call: Option<run::Call>,
}

impl Purpose {
    /// The task that waits for the receipt.
    fn task(self, from: CallId) -> Option<Task> {
        match self {
            Self::Call | Self::Attempt { .. } => Some(Task::Call(from)),
            Self::Item(item) => Some(Task::Item(item)),
            Self::Reserve { inner, .. } => Some(Task::Inner(inner)),
            Self::Checkpoint | Self::Note => None,
        }
    }
}

impl Outbox {
    /// Whether any report has no receipt yet.
    pub(super) fn has_reports(&self) -> bool {
        !self.queue.is_empty() || matches!(&self.writing, Writing::Reports(sent) if !sent.reports.is_empty())
    }

    /// Whether a checkpoint that was put off has no receipt yet.
    pub(crate) fn has_checkpoint(&self) -> bool {
        let sent = if let Writing::Reports(sent) = &self.writing { sent.reports.as_slice() } else { &[] };
        let mut purposes = self.queue.iter().map(|(_, _, purpose)| *purpose).chain(sent.iter().map(|it| it.purpose));
        purposes.any(|purpose| purpose == Purpose::Checkpoint)
    }

    /// Whether nothing is being written, and no report is queued.
    pub(super) fn is_free(&self) -> bool {
        self.queue.is_empty() && matches!(self.writing, Writing::Nothing)
    }

    pub(crate) fn is_ending(&self) -> bool {
        matches!(self.writing, Writing::End(..))
    }

    pub(super) fn end_with(&mut self, exit: u64, write: Write) {
        debug_assert!(self.is_free(), "the end of a lease is its last write");
        self.writing = Writing::End(exit, Some(Box::new(write)));
    }

    /// How many reports go in the next write: the first, and those after it that fit in `room` bytes.
    fn count_that_fit(&self, room: usize) -> usize {
        let (mut bytes, mut runs, mut items) = (0, 0, 0);
        let fits = |(_, report, _): &&(_, Report, _)| {
            bytes += REPORT_BYTES + report.values().map(|value| value.size()).sum::<usize>();
            bytes += report.details.iter().flat_map(|it| &it.exchanges).map(|it| 2 * it.bytes()).sum::<usize>();
            runs += usize::from(report.ledger_effect().is_some() || report.call.key.kind == CallKind::Child);
            items += report.values().flat_map(Value::histories).map(History::len).sum::<usize>();
            bytes <= room && runs <= MAX_RUNS && items <= ReportCalls::MAX_HISTORY_ITEMS
        };
        self.queue.iter().take_while(fits).count().max(1).min(self.queue.len())
    }
}

impl Driver {
    /// Queues a report. Once the lease is over, only its bill can still be sent.
    pub(crate) fn post(&mut self, from: CallId, report: Report, purpose: Purpose) -> Result<()> {
        self.put_off(from, report, purpose).map(|()| self.flush())
    }

    /// Queues a report that is to share the next write.
    pub(crate) fn put_off(&mut self, from: CallId, mut report: Report, purpose: Purpose) -> Result<()> {
        // An effect's receipt has its arguments, and leaves out their histories only if the report names those.
        let names_histories = report.call.key.kind == CallKind::Effect && report.call.args.histories().next().is_some();
        if !report.needs_arguments() && !names_histories {
            report.call.args = Value::default();
        }
        if self.is_released() {
            self.bill_afterwards([report]);
            return Err(Error::Stopped);
        }
        self.outbox.queue.push_back((from, report, purpose));
        Ok(())
    }

    /// Has the reports written that were put off.
    pub(crate) fn flush(&mut self) {
        self.outbox.is_due = !self.outbox.queue.is_empty();
    }

    /// Whether the end of `frame` may be put off. One that has made no call could only be done again, not replayed.
    pub(crate) fn may_put_off_end(&self, frame: Frame) -> bool {
        self.replay.has_calls_in(frame) && self.check.is_none()
    }

    /// Pauses `task` until the driver has heard what others have written to the run, and what time has ended.
    pub(crate) fn look_for_news<T>(&mut self, task: Task) -> Flow<T> {
        if self.is_released() {
            return Err(Error::Stopped.into());
        }
        self.outbox.wants_news = true;
        self.outbox.awaiting_news.push(task);
        Err(self.tasks.begin_io(task))
    }

    /// Whether [`poll_write`](Self::poll_write) has something. The later that is called, the more reports share a sync.
    pub fn wants_to_write(&self) -> bool {
        let Outbox { queue, is_due, wants_news, writing, .. } = &self.outbox;
        // A run that is stopping or waiting may make no other report for a long time.
        let is_winding_down =
            || self.is_halted() || self.exits.has_any() || self.exits.is_leaving() || self.is_blocked();
        let has_reports = !queue.is_empty() && (*is_due || is_winding_down());
        match writing {
            Writing::Nothing => !self.is_released() && (has_reports || *wants_news || self.stream.is_due),
            Writing::Reports(_) => false,
            Writing::End(_, write) => write.is_some(),
        }
    }

    /// The next write. There is no other until its result has come.
    pub fn poll_write(&mut self) -> Option<Write> {
        if !self.wants_to_write() {
            return None;
        }
        if let Writing::End(_, write) = &mut self.outbox.writing {
            return write.take().map(|write| *write);
        }
        let (stream, goes_alone) = self.stream.take();
        let count = if goes_alone { 0 } else { self.outbox.count_that_fit(self.settings.limits.payload_bytes) };
        let (mut reports, mut sent) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for (from, report, purpose) in self.outbox.queue.drain(..count) {
            let may_reserve = matches!(purpose, Purpose::Attempt { .. } | Purpose::Reserve { .. });
            sent.push(SentReport { from, purpose, call: may_reserve.then(|| report.call.clone()) });
            reports.push(report);
        }
        let ends_an_attempt = reports.iter().any(|it| it.details.as_ref().is_some_and(|it| it.bill.is_some()));
        let awaiting_news = std::mem::take(&mut self.outbox.awaiting_news);
        self.outbox.wants_news = false;
        self.flush();
        self.outbox.writing =
            Writing::Reports(Box::new(Sent { reports: sent, stream: stream.clone(), awaiting_news, ends_an_attempt }));
        Some(Write::Report(ReportCalls { run: self.run.clone(), epoch: self.epoch, seen: self.seen, reports, stream }))
    }

    pub(crate) fn written(&mut self, result: Result<Written>) {
        match (std::mem::take(&mut self.outbox.writing), result) {
            _ if self.is_released() => {}
            (Writing::Reports(sent), Ok(Written::Reported(reported))) => self.take_receipts(*sent, reported),
            (Writing::Reports(sent), Err(error)) => self.reports_failed(*sent, error),
            (Writing::End(exit, _), Ok(Written::Ended(waits))) => self.end_written(exit, Ok(waits)),
            (Writing::End(..), Ok(Written::Expired)) => self.let_go(),
            (Writing::End(exit, _), Err(error)) => self.end_written(exit, Err(error)),
            _ => self.halt(bug("the result of a write that it had not made")),
        }
    }

    fn take_receipts(
        &mut self,
        sent: Sent,
        Reported { receipts, news, len, paused, cancelled, interruption }: Reported,
    ) {
        if receipts.len() != sent.reports.len() {
            return self.reports_failed(sent, bug("a reply with too few receipts, or too many"));
        }
        self.seen = len;
        if std::mem::replace(&mut self.is_paused, paused) != paused {
            self.stall.note_progress(self.now);
            self.wake_everything();
        }
        news.into_iter().for_each(|record| self.hear(record));
        cancelled.into_iter().for_each(|cancelled| self.halt(cancelled));
        self.hear_of(interruption);
        for (SentReport { from, purpose, call }, receipt) in sent.reports.into_iter().zip(receipts) {
            purpose.task(from).into_iter().for_each(|task| self.tasks.end_io(task));
            match (purpose, call) {
                (Purpose::Attempt { is_retry }, Some(call)) => self.take_admission(from, call, is_retry, &receipt),
                (Purpose::Reserve { .. }, Some(call)) => self.take_reservation(from, call, purpose, &receipt),
                (Purpose::Item(item), _) => self.take_item_receipt(from, item, &receipt),
                // The loop has gone on in a turn that the journal does not have. A replay from the journal mends that.
                (Purpose::Checkpoint, _) if matches!(receipt, Receipt::Unsettled) => {
                    self.halt(Error::LeaseLost(self.run.clone()));
                }
                _ => {}
            }
            match receipt {
                Receipt::Record(record) | Receipt::Begun { record: Some(record), .. } => self.learn(from, *record),
                _ if purpose.task(from) == Some(Task::Call(from)) => self.take_receipt(from, &receipt),
                _ => {}
            }
        }
        sent.awaiting_news.into_iter().for_each(|task| self.tasks.end_io(task));
        if sent.ends_an_attempt {
            self.wake_queues();
        }
    }

    /// A write that failed may have been made. Only a fresh load can tell, so the agent must not go on from here.
    fn reports_failed(&mut self, sent: Sent, error: Error) {
        self.halt(error);
        sent.stream.into_iter().for_each(|unsent| self.stream.put_back(unsent));
        sent.awaiting_news.into_iter().for_each(|task| self.tasks.end_io(task));
        for SentReport { from, purpose, .. } in sent.reports {
            let Some(task) = purpose.task(from) else { continue };
            self.tasks.end_io(task);
            self.calls.find_mut(from).into_iter().for_each(|call| call.is_unheard |= task == Task::Call(from));
        }
    }

    pub(super) fn drop_unsent_reports(&mut self) {
        let unsent = std::mem::take(&mut self.outbox.queue);
        self.bill_afterwards(unsent.into_iter().map(|(_, report, _)| report));
    }

    /// Sends the bills of reports that come too late to be recorded.
    fn bill_afterwards(&mut self, reports: impl IntoIterator<Item = Report>) {
        let only_bill = |Report { call, details, .. }| {
            let bill = Some(details?.bill.filter(|bill| bill.usage != Usage::default())?);
            Some(Report {
                call,
                fact: Fact::Billed,
                details: Some(Box::new(ReportDetails { bill, ..Default::default() })),
            })
        };
        let reports: Vec<_> = reports.into_iter().filter_map(only_bill).collect();
        if !reports.is_empty() && self.check.is_none() {
            let (run, epoch, seen) = (self.run.clone(), self.epoch, self.seen);
            self.actions.push_back(Action::Bill(ReportCalls { run, epoch, seen, reports, stream: None }));
        }
    }
}
