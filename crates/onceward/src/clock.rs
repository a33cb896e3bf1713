//! The time: the system's, or a test's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use onceward_core::{Millis, Timestamp};

/// Where entries get their time. Clones tell the same time.
#[derive(Clone, Default)]
pub struct Clock(Source);

#[derive(Clone, Default)]
enum Source {
    #[default]
    System,
    Virtual(Arc<AtomicU64>),
    #[cfg(test)]
    Simulated(Arc<dyn Fn() -> Timestamp + Send + Sync>),
}

impl Clock {
    /// A clock that stands at the present until it is advanced, or until a run has nothing to do but sleep.
    pub fn virtual_time() -> Self {
        Self(Source::Virtual(Arc::new(Self::default().now().0.into())))
    }

    #[cfg(test)]
    pub(crate) fn simulated(now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self(Source::Simulated(Arc::new(now)))
    }

    /// The time.
    pub fn now(&self) -> Timestamp {
        match &self.0 {
            Source::System => {
                Timestamp(0) + Millis::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
            }
            Source::Virtual(time) => Timestamp(time.load(Ordering::SeqCst)),
            #[cfg(test)]
            Source::Simulated(now) => now(),
        }
    }

    /// Moves a virtual clock on by `span`.
    pub fn advance(&self, span: Duration) {
        self.skip_to(self.now() + span.into());
    }

    pub(crate) fn is_virtual(&self) -> bool {
        matches!(self.0, Source::Virtual(_))
    }

    /// Moves a virtual clock on to `due`.
    pub(crate) fn skip_to(&self, due: Timestamp) {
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
