//! Everything that a driver writes goes out through here, one operation at a time.
//!
//! Reports that come while one is under way share the next, and its sync. Receipts are taken in journal order, which is
//! what lets outcomes be delivered in that order. A caller that stops waiting does not stop its report.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use onceward_core::run::{CallKind, Ending, Fact, Report, ReportDetails};
use onceward_core::{Error, Millis, Result, Usage, WaitKind};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Shared;
use super::shift::Parting;
use super::state::{Activity, SlotId, State};
use crate::operation::{End, Receipt, Renew, ReportCalls, Reported, Request};

/// What a report is taken to need besides its values.
const LETTER_BYTES: usize = 2048;
/// How many other runs one batch may touch. Any of them may overtake it.
const MAX_RUNS: usize = 64;
/// The least time that a write is given once the caller has been interrupted.
const LEAVE: Duration = Duration::from_secs(2);

pub(super) struct Letter {
    from: SlotId,
    report: Report,
    reply: oneshot::Sender<Receipt>,
}

impl State {
    /// Queues a report. Somebody must then [`flush`](Shared::flush).
    pub(super) fn post(&mut self, from: SlotId, report: Report) -> oneshot::Receiver<Receipt> {
        let (reply, receipt) = oneshot::channel();
        if !self.released {
            self.outbox.push(Letter { from, report, reply });
            self.unanswered += 1;
        }
        receipt
    }

    /// Takes the first letter, and those after it that fit in `room` bytes: a server bounds a request's size.
    fn take_batch(&mut self, room: usize) -> Vec<Letter> {
        let (mut bytes, mut runs) = (0, 0);
        let fits = |Letter { report, .. }: &&Letter| {
            bytes += LETTER_BYTES + report.values().map(|value| value.text().len()).sum::<usize>();
            bytes += report.details.iter().flat_map(|it| &it.exchanges).map(|it| 2 * it.bytes()).sum::<usize>();
            runs += usize::from(report.ledger_effect().is_some() || report.call.key.kind == CallKind::Child);
            bytes <= room && runs <= MAX_RUNS
        };
        let count = self.outbox.iter().take_while(fits).count().max(1).min(self.outbox.len());
        self.overflows = count < self.outbox.len();
        self.outbox.drain(..count).collect()
    }
}

impl Shared {
    /// Sends a report that has only a bill, which is heard even if the lease is over.
    pub(super) fn send_bill(self: &Arc<Self>, from: SlotId, report: Report) {
        self.post_bill(&mut self.state.lock(), from, report);
    }

    /// The same, for a caller that holds the `state`.
    pub(super) fn post_bill(self: &Arc<Self>, state: &mut State, from: SlotId, report: Report) {
        if state.released {
            return self.bill_afterwards(state, vec![report]);
        }
        drop(state.post(from, report));
        self.flush();
    }

    /// Sends the bills of reports that come too late to be recorded.
    pub(super) fn bill_afterwards(&self, state: &State, reports: Vec<Report>) {
        let only_bill = |Report { call, details, .. }| {
            let bill = details?.bill.filter(|bill| bill.usage != Usage::default())?;
            Some(Report {
                call,
                fact: Fact::Billed,
                details: Some(Box::new(ReportDetails { bill: Some(bill), ..ReportDetails::default() })),
            })
        };
        let reports: Vec<_> = reports.into_iter().filter_map(only_bill).collect();
        if !reports.is_empty() && state.rehearsal.is_none() {
            let (client, run, epoch, seen) = (self.client.clone(), self.run.clone(), self.epoch, state.seen);
            // The answer is that the lease is lost, which is no news.
            self.tasks
                .spawn(async move { client.persist(ReportCalls { run, epoch, seen, reports, stream: None }).await });
        }
    }

    fn let_go(&self, state: &mut State) {
        state.released = true;
        let unsent = std::mem::take(&mut state.outbox).into_iter().map(|letter| letter.report).collect();
        self.bill_afterwards(state, unsent);
        state.bell.notify_waiters();
    }

    /// Sends what is queued, in the background.
    pub(super) fn flush(self: &Arc<Self>) {
        self.tasks.spawn(Arc::clone(self).send());
    }

    /// Sends what is queued, on the caller's thread. That saves two thread switches, and suits only a caller that does
    /// nothing else meanwhile.
    pub(super) async fn flush_here(self: &Arc<Self>) {
        Unstoppable { work: Some(Box::pin(Arc::clone(self).send())), tasks: self.tasks.clone() }.await;
    }

    /// Hears what others have written to the run, and what time has ended. This goes on by itself, as a caller that is
    /// no longer polled would keep the wire for ever.
    pub(super) fn look_for_news(self: &Arc<Self>) -> JoinHandle<()> {
        let shared = Arc::clone(self);
        self.tasks.spawn(async move {
            let _wire = shared.wire.lock().await;
            shared.send_queued(true).await;
        })
    }

    async fn send(self: Arc<Self>) {
        let _wire = self.wire.lock().await;
        self.send_queued(false).await;
    }

    async fn send_queued(&self, even_nothing: bool) {
        self.send_batch(even_nothing).await;
        while self.state.lock().overflows {
            self.send_batch(false).await;
        }
    }

    async fn send_batch(&self, even_nothing: bool) {
        let (letters, stream, seen, released) = {
            let mut state = self.state.lock();
            let (stream, goes_alone) = state.stream.take();
            state.overflows = goes_alone;
            let letters =
                if goes_alone { Vec::new() } else { state.take_batch(self.client.options().limits.payload_bytes) };

            (letters, stream, state.seen, state.released)
        };
        if released || (letters.is_empty() && stream.is_none() && !even_nothing) {
            return;
        }
        let (reports, senders): (Vec<_>, Vec<_>) = letters
            .into_iter()
            .map(|it| {
                let begins = it.report.details.is_some() && it.report.fact != Fact::Reserving;
                let call = begins.then(|| it.report.call.clone());
                (it.report, (it.from, call, it.reply))
            })
            .unzip();
        let ends_an_attempt =
            reports.iter().any(|it| it.details.as_ref().is_some_and(|details| details.bill.is_some()));
        let rehearsed = self.state.lock().rehearsal.as_mut().map(|rehearsal| rehearsal.record(&reports));
        let recorded = match rehearsed {
            Some(recorded) => recorded,
            None => {
                self.write(ReportCalls {
                    run: self.run.clone(),
                    epoch: self.epoch,
                    seen,
                    reports,
                    stream: stream.clone(),
                })
                .await
            }
        };
        let mut state = self.state.lock();
        state.unanswered -= senders.len();
        if state.halted.is_some() {
            state.bell.notify_waiters();
        }
        let Reported { receipts, news, len, paused, cancelled } = match recorded {
            Ok(recorded) => recorded,
            // A write that failed may have been made. Only a fresh load can tell, so the agent must not go on from
            // here.
            Err(error) => {
                stream.into_iter().for_each(|unsent| state.stream.put_back(unsent));
                return state.halt(error);
            }
        };
        state.seen = len;
        if std::mem::replace(&mut state.paused, paused) != paused {
            state.stir();
            state.ring(|_| true);
        }
        news.into_iter().for_each(|record| state.hear(record));
        cancelled.into_iter().for_each(|cancelled| state.halt(cancelled));
        for ((from, call, reply), receipt) in senders.into_iter().zip(receipts) {
            let receipt = match receipt {
                Receipt::Record(record) => {
                    state.learn(from, *record);
                    Receipt::Noted
                }
                Receipt::Begun { record, reservation } => {
                    call.into_iter().for_each(|call| state.begin(from, call, reservation));
                    record.into_iter().for_each(|record| state.learn(from, *record));
                    Receipt::Begun { record: None, reservation }
                }
                receipt => receipt,
            };
            reply.send(receipt).ok();
        }
        if ends_an_attempt {
            state.wake_lines();
        }
    }

    /// A caller that has been interrupted is not kept waiting for a store that is away. Its lease is left to run out.
    pub(super) async fn write<R: Request + Clone>(&self, request: R) -> Result<R::Reply> {
        let mut written = pin!(self.client.persist(request));
        let mut was_stopped = false;
        while !self.state.lock().gave_up {
            if let Ok(reply) = timeout(LEAVE, &mut written).await {
                return reply;
            }
            let mut state = self.state.lock();
            let hurries = state.is_in_a_hurry();
            (state.gave_up, was_stopped) = (was_stopped && hurries, hurries);
        }
        Err(Error::Stopped)
    }

    /// Ends the lease, and halts. Returns whether the run is now finished.
    ///
    /// `unless_stirred` makes this conditional on nothing having moved since a park was decided on.
    pub(super) async fn end(&self, mut ending: Ending, unless_stirred: Option<u64>) -> bool {
        let _wire = self.wire.lock().await;
        self.send_queued(false).await;
        {
            let mut state = self.state.lock();
            let overtaken = state.halted.is_some() && !matches!(ending, Ending::Release | Ending::Hold(_));
            if state.released || overtaken || unless_stirred.is_some_and(|stirs| stirs != state.stirred.1) {
                return false;
            }
            if let Ending::Park { seen, .. } = &mut ending {
                *seen = state.seen;
            }
            state.parking = true;
        }
        if let Some(finished) = self.end_rehearsal(&ending) {
            return finished;
        }
        let (finishing, handing) = (matches!(ending, Ending::Finish(_)), matches!(ending, Ending::HandOff(_)));
        let ended: Result<_> = self.write(End { run: self.run.clone(), epoch: self.epoch, ending }).await;
        if matches!(ended, Ok(None)) {
            self.send_queued(true).await;
        }
        let mut state = self.state.lock();
        state.parking = false;
        let finished = finishing && matches!(&ended, Ok(Some(waits)) if waits.is_empty());
        match ended {
            Ok(None) => {
                state.stir();
                state.ring(|slot| slot.activity != Activity::Queued);
                return false;
            }
            Ok(Some(_)) if finished => state.halt(Error::Stopped),
            Ok(Some(waits)) => {
                // A renewal that raced this ending may have taken it for a lost lease.
                state.halted.take_if(|reason| matches!(reason, Error::LeaseLost(_)));
                // A run that needs nobody is opened again, which sleeps through its timers.
                let needs_nobody =
                    waits.iter().all(|wait| wait.kind.passes() || (handing && wait.kind == WaitKind::Paused));
                state.halt(if needs_nobody {
                    Error::LeaseLost(self.run.clone())
                } else {
                    self.client.waiting(&self.run, waits)
                });
            }
            Err(error) => state.halt(error),
        }
        self.let_go(&mut state);
        finished
    }

    /// Ends the lease of a driver that has halted.
    pub(super) async fn leave(&self) {
        let parting = self.state.lock().parting();
        match parting {
            Parting::Release => drop(self.end(Ending::Release, None).await),
            Parting::Hold(why) => drop(self.end(Ending::Hold(why), None).await),
            Parting::Lapse { now } => {
                if now && !self.state.lock().released {
                    self.write(Renew { run: self.run.clone(), epoch: self.epoch, ttl: Millis(10) }).await.ok();
                }
                self.let_go(&mut self.state.lock());
            }
        }
    }
}

/// Work that moves to the background if its caller drops it.
struct Unstoppable {
    work: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    tasks: Handle,
}

impl Future for Unstoppable {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.work = self.work.take().and_then(|mut work| work.as_mut().poll(context).is_pending().then_some(work));
        if self.work.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Unstoppable {
    fn drop(&mut self) {
        self.work.take().map(|work| self.tasks.spawn(work));
    }
}
