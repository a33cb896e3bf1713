//! Telling whether a Rust agent is idle: whether it waits for nothing but its calls.
//!
//! A future that is pending has given its waker to everything that can make it go on. So the agent's futures are polled
//! with a waker of ours, which our own futures swap for the real one. If nobody has kept a clone of ours, nothing but a
//! call can wake the agent. Anything that stands between, such as a `FuturesUnordered` or a spawned task that the agent
//! awaits, keeps a clone, and the agent then counts as busy. That is the safe answer.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

thread_local! {
    /// The waker that the future which is being polled on this thread was given.
    static POLLING: RefCell<Option<Arc<Relay>>> = const { RefCell::new(None) };
    /// Whether what is being polled there is inside one of our own futures.
    static IS_UNWATCHED: Cell<bool> = const { Cell::new(false) };
}

/// A waker that passes each wake on.
struct Relay {
    real: Waker,
    is_woken: AtomicBool,
    /// Whether a call has been polled through something that stands between, which explains a clone of this.
    has_go_between: AtomicBool,
    /// See [`has_other_futures`].
    follows_other_futures: bool,
}

/// Whether the code that is being polled, or the turn, item or agent round it, was waiting for something besides its
/// calls when its last poll ended.
pub(crate) fn has_other_futures() -> bool {
    POLLING.with_borrow(|relay| relay.as_ref().is_some_and(|relay| relay.follows_other_futures))
}

impl Relay {
    fn after(previous: Option<&Arc<Self>>, real: Waker) -> Self {
        let held = previous.filter(|it| Arc::strong_count(it) > 1);
        // What stands between need not poll any call each time.
        let has_go_between = held.is_some_and(|it| it.has_go_between.load(Ordering::SeqCst));
        let follows_other_futures = has_other_futures() || (held.is_some() && !has_go_between);
        Self { real, is_woken: false.into(), has_go_between: has_go_between.into(), follows_other_futures }
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        self.real.wake_by_ref();
    }
}

/// The waker of a future's latest poll, if it has been polled.
type Latest = Mutex<Option<Arc<Relay>>>;

/// The futures of one agent: its own, and those of its turns, items and branches.
#[derive(Default)]
pub(crate) struct Idleness(Mutex<Vec<Weak<Latest>>>);

impl Idleness {
    /// Runs some of the agent's code.
    pub(crate) fn watch<F: Future>(&self, code: F) -> impl Future<Output = F::Output> + use<F> {
        let (latest, mut all) = (Arc::<Latest>::default(), self.0.lock());
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
        }
        all.push(Arc::downgrade(&latest));
        async move {
            let mut code = pin!(code);
            unwatched(poll_fn(|context| {
                let relay = Arc::new(Relay::after(latest.lock().as_ref(), context.waker().clone()));
                *latest.lock() = Some(Arc::clone(&relay));
                let (waker, _restore) = (Waker::from(Arc::clone(&relay)), Restore(POLLING.replace(Some(relay))));
                let _watched = Unwatched::set(false);
                code.as_mut().poll(&mut Context::from_waker(&waker))
            }))
            .await
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        let is_unheld = |relay: &Arc<Relay>| Arc::strong_count(relay) == 1 && !relay.is_woken.load(Ordering::SeqCst);
        self.0.lock().iter().filter_map(Weak::upgrade).all(|latest| latest.lock().as_ref().is_some_and(is_unheld))
    }
}

struct Restore(Option<Arc<Relay>>);

impl Drop for Restore {
    fn drop(&mut self) {
        POLLING.set(self.0.take());
    }
}

/// Holds what `IS_UNWATCHED` was, and puts that back when it is dropped.
struct Unwatched(bool);

impl Unwatched {
    fn set(is_unwatched: bool) -> Self {
        Self(IS_UNWATCHED.replace(is_unwatched))
    }
}

impl Drop for Unwatched {
    fn drop(&mut self) {
        IS_UNWATCHED.set(self.0);
    }
}

/// Awaits one of our own futures, which does not count as something that the agent is busy with.
pub(crate) async fn unwatched<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|context| {
        let was_unwatched = Unwatched::set(true);
        let real = POLLING.with_borrow(|relay| {
            let relay = relay.as_ref().filter(|_| !was_unwatched.0)?;
            let is_given = Arc::as_ptr(relay).cast() == context.waker().data();
            relay.has_go_between.fetch_or(!is_given, Ordering::SeqCst);
            is_given.then(|| relay.real.clone())
        });
        match real {
            Some(real) => future.as_mut().poll(&mut Context::from_waker(&real)),
            None => future.as_mut().poll(context),
        }
    })
    .await
}
