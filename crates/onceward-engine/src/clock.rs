//! The time: the system's, a server's, or a test's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use onceward_core::{Millis, Timestamp};
use parking_lot::Mutex;

/// Where entries get their time. Clones tell the same time.
#[derive(Clone, Default)]
pub struct Clock(Source);

#[derive(Clone, Default)]
enum Source {
    #[default]
    System,
    Virtual(Arc<AtomicU64>),
    /// A server's time, and when it was so.
    Following(Arc<Mutex<(Timestamp, Instant)>>),
    Simulated(Arc<dyn Fn() -> Timestamp + Send + Sync>),
}

impl Clock {
    /// A clock that stands at the present until it is advanced, or until a run has nothing to do but sleep.
    pub fn virtual_time() -> Self {
        Self(Source::Virtual(Arc::new(Self::default().now().0.into())))
    }

    /// A clock that keeps a server's or a database's time, since that is what a run's deadlines and doubts are reckoned
    /// in.
    #[doc(hidden)]
    pub fn following() -> Self {
        Self(Source::Following(Arc::new(Mutex::new((Timestamp(0), Instant::now())))))
    }

    /// Takes in that the server's clock showed `time`, at some point in the last `since`. Like any lower bound, the
    /// result errs towards waiting longer.
    #[doc(hidden)]
    pub fn follow(&self, time: Timestamp, since: Duration) {
        if let Source::Following(known) = &self.0 {
            let now = self.now().clamp(time, time + since.into());
            *known.lock() = (now, Instant::now());
        }
    }

    #[doc(hidden)]
    pub fn simulated(now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self(Source::Simulated(Arc::new(now)))
    }

    /// The time.
    pub fn now(&self) -> Timestamp {
        match &self.0 {
            Source::System => {
                Timestamp(0) + Millis::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
            }
            Source::Virtual(time) => Timestamp(time.load(Ordering::SeqCst)),
            Source::Following(known) => {
                let (time, then) = *known.lock();
                time + Millis(then.elapsed().as_millis() as u64)
            }
            Source::Simulated(now) => now(),
        }
    }

    /// Moves a virtual clock on by `span`.
    pub fn advance(&self, span: Duration) {
        self.skip_to(self.now() + span.into());
    }

    #[doc(hidden)]
    pub fn is_virtual(&self) -> bool {
        matches!(self.0, Source::Virtual(_))
    }

    /// Moves a virtual clock on to `due`.
    #[doc(hidden)]
    pub fn skip_to(&self, due: Timestamp) {
        if let Source::Virtual(time) = &self.0 {
            time.fetch_max(due.0, Ordering::SeqCst);
        }
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").field("now", &self.now()).field("virtual", &self.is_virtual()).finish()
    }
}
