//! Telling whether a Rust agent is idle: whether it waits for nothing but its calls.
//!
//! A future that is pending has given its waker to everything that can make it go on. So the agent's futures are polled
//! with a waker of ours, which our own futures swap for the real one. If nobody has kept a clone of ours, nothing but a
//! call can wake the agent. Anything that stands between, such as a `FuturesUnordered` or a spawned task that the agent
//! awaits, keeps a clone, and the agent then counts as busy. That is the safe answer.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

thread_local! {
    /// The waker that the future which is being polled on this thread was given.
    static POLLING: RefCell<Option<Arc<Relay>>> = const { RefCell::new(None) };
}

/// A waker that passes each wake on.
struct Relay {
    real: Waker,
    is_woken: AtomicBool,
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
                let relay = Arc::new(Relay { real: context.waker().clone(), is_woken: false.into() });
                *latest.lock() = Some(Arc::clone(&relay));
                let (waker, _restore) = (Waker::from(Arc::clone(&relay)), Restore(POLLING.replace(Some(relay))));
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

/// Awaits one of our own futures, which does not count as something that the agent is busy with.
pub(crate) async fn unwatched<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|context| {
        let is_given = |relay: &&Arc<Relay>| Arc::as_ptr(relay).cast() == context.waker().data();
        match POLLING.with_borrow(|relay| relay.as_ref().filter(is_given).map(|relay| relay.real.clone())) {
            Some(real) => future.as_mut().poll(&mut Context::from_waker(&real)),
            None => future.as_mut().poll(context),
        }
    })
    .await
}
