//! An SDK's handle on one open call.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward_core::{Error, Result, Value};
use onceward_driver::{CallId, CallSpec, Countdown, Input, Place, Reply, Request};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Execution;
use super::link::{Answer, Link, Writer};

/// An open call. It keeps its place in the order of delivery until it is closed or dropped.
pub struct Call {
    link: Arc<Link>,
    id: CallId,
    is_closed: AtomicBool,
    countdown: Mutex<Countdown>,
}

impl Call {
    pub(super) fn open(link: &Arc<Link>, place: &Place, spec: CallSpec, effect_key: String) -> Result<Self> {
        let id = link.with(|machine, now| {
            let id = machine.open(place, spec, effect_key, now)?;
            if machine.is_checking() {
                let mut thread = DefaultHasher::new();
                std::thread::current().id().hash(&mut thread);
                machine.check_order(id, thread.finish());
            }
            Ok::<_, Error>(id)
        })?;
        Ok(Self { link: Arc::clone(link), id, is_closed: false.into(), countdown: Mutex::default() })
    }

    /// Makes a request, and waits for the reply.
    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let asked = Instant::now();
        let reply = self.link.ask(|ticket| Input::Call { ticket, call: self.id, request }, Writer::Background).await?;
        self.unless_stale(reply, asked).await
    }

    /// Makes a request now, for a binding. A future that this returns also makes the write which the request leads to,
    /// and the run's other writes wait for that. So block on it, give it a task of its own, or drop it.
    pub fn request(self: &Arc<Self>, request: Request) -> Answer<impl Future<Output = Result<Reply>> + Send + use<>> {
        let (asked, ticket) = (Instant::now(), self.link.ticket());
        match self.link.request(ticket, Input::Call { ticket, call: self.id, request }, Writer::Caller) {
            Answer::Now(reply) => Answer::Now(reply),
            Answer::Later(reply) => {
                let call = Arc::clone(self);
                Answer::Later(async move { call.unless_stale(reply.await?, asked).await })
            }
        }
    }

    async fn unless_stale(&self, reply: Reply, asked: Instant) -> Result<Reply> {
        // The driver made sure of the lease before it replied, but this task may have stood still for long since then.
        if matches!(reply, Reply::Execute(Some(_))) && asked.elapsed() > self.link.client.options().lease / 3 {
            Box::pin(self.link.confirm_lease()).await?;
        }
        Ok(reply)
    }

    /// The next thing to do about the call.
    pub async fn next(&self) -> Result<Reply> {
        self.ask(Request::Next).await
    }

    /// Parks the run as diverged, because today's code cannot use the recorded outcome. Returns once the driver halts.
    pub async fn diverge(&self, why: &str) -> Error {
        self.ask(Request::Diverge(why.to_owned())).await.err().unwrap_or(Error::Stopped)
    }

    /// For an SDK whose recorded values do not say which of their fields hold defaults. `marked` gives the arguments
    /// with such fields marked, and is called only if those may be needed. Call this before the first request.
    pub fn compare_loosely(&self, marked: impl FnOnce() -> Option<Value>) {
        if let Some(marked) = self.link.with(|machine, _| machine.wants_loose_arguments(self.id)).then(marked).flatten()
        {
            self.link.with(|machine, _| machine.compare_loosely(self.id, &marked));
        }
    }

    /// The attempt that is executing.
    pub fn execution(&self) -> Result<Execution> {
        self.link.with(|machine, _| machine.watch_attempt(self.id)).map(|attempt| Execution::new(&self.link, attempt))
    }

    /// Whether an effect's function must not be called after all. The SDK then asks for a retry, as nothing was sent.
    pub fn is_too_late_to_send(&self) -> bool {
        self.link.with(|machine, now| machine.is_too_late_to_send(self.id, now))
    }

    /// Starts the [`Countdown`] for its function or its lookup. Returns how long to wait before the first tick.
    pub fn start_countdown(&self, timeout: Duration) -> Duration {
        let mut countdown = self.countdown.lock();
        *countdown = Countdown::new(timeout, self.link.uptime());
        countdown.slice()
    }

    /// Returns how long to wait before the next tick, which is zero once the time is up, and anything to log.
    pub fn tick(&self) -> (Duration, Option<String>) {
        let mut countdown = self.countdown.lock();
        let may_begin_afresh = || self.link.is_lease_certain() && !self.is_too_late_to_send();
        let warning = countdown.tick(self.link.uptime(), may_begin_afresh).map(|blocked| {
            format!(
                "the event loop was blocked for {:.1} s, so a call in run {} has that much longer before it times \
                 out; move blocking work off the loop",
                blocked.as_secs_f64(),
                self.link.run
            )
        });
        (countdown.slice(), warning)
    }

    /// Whether a map or a race still waits for this item of it.
    pub fn awaits_item(&self, index: u64) -> bool {
        self.link.with(|machine, _| machine.awaits_item(self.id, index))
    }

    /// See [`Input::ItemEnded`].
    pub fn end_item(&self, index: u64, result: Option<Value>) {
        self.link.tell(Input::ItemEnded { call: self.id, index, result });
    }

    /// See [`Input::Cancel`].
    pub fn cancel(&self) {
        self.link.tell(Input::Cancel(self.id));
    }

    /// Ends the call, and lets the next outcome be delivered.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Ordering::Relaxed) {
            self.link.tell(Input::Close(self.id));
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.close();
    }
}
