//! The time: the system's, or a test's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use onceward_core::{Millis, Timestamp};

/// Where entries get their time. Clones tell the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<AtomicU64>>);

impl Clock {
    /// A clock that stands at the present until it is advanced, or until a run has nothing to do but sleep.
    pub fn virtual_time() -> Self {
        Self(Some(Arc::new(Self(None).now().0.into())))
    }

    /// The time.
    pub fn now(&self) -> Timestamp {
        match &self.0 {
            Some(time) => Timestamp(time.load(Ordering::SeqCst)),
            None => Timestamp(0) + Millis::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()),
        }
    }

    /// Moves a virtual clock on by `span`.
    pub fn advance(&self, span: Duration) {
        self.skip_to(self.now() + span.into());
    }

    pub(crate) fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// Moves a virtual clock on to `due`.
    pub(crate) fn skip_to(&self, due: Timestamp) {
        self.0.as_ref().map(|time| time.fetch_max(due.0, Ordering::SeqCst));
    }
}
