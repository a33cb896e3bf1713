//! Refusing a wait that races something which is not on record.
//!
//! Suppose an agent puts `tokio::time::timeout` round an approval. The run parks, and the timer goes with it. Whenever
//! the approval comes, the replay starts a new timer, so the payment is made however late that is. We cannot see what
//! kind of future stands beside a call, only that one does. So a wait first lets such futures end, and stops the run if
//! they outlast our patience or end the wait.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use onceward_core::{Error, Result};
use tokio::time::{Instant, interval};

use super::Context;
use super::tasks::{LOOK_EVERY, PATIENCE};
use crate::driver::{Driver, has_other_futures, unwatched};

impl Context {
    /// Returns once the code round the wait `name` awaits nothing but calls.
    pub(super) async fn outlast_other_futures(&self, name: &str) -> Result<()> {
        // What stands beside this future shows only when the code round it has been polled to its end.
        unwatched(tokio::task::yield_now()).await;
        if !has_other_futures() {
            return Ok(());
        }
        let mut refusal = Refusal { driver: Some(&self.driver), name };
        let (began, patience, mut looks) = (Instant::now(), self.patience(), interval(LOOK_EVERY));
        let is_alone = unwatched(poll_fn(|context| {
            while looks.poll_tick(context).is_ready() {}
            let is_alone = !has_other_futures();
            if is_alone || began.elapsed() > patience { Poll::Ready(is_alone) } else { Poll::Pending }
        }));
        if !is_alone.await {
            return Err(Error::Stopped);
        }
        // A timer that has just fired is polled after this future, and only then drops it.
        unwatched(tokio::task::yield_now()).await;
        refusal.driver = None;
        Ok(())
    }

    /// How long to wait for code that is not on record.
    pub(super) fn patience(&self) -> Duration {
        self.driver.grace().max(PATIENCE)
    }
}

/// Stops the run when it is dropped, as it is if the other future wins.
struct Refusal<'a> {
    driver: Option<&'a Driver>,
    name: &'a str,
}

impl Drop for Refusal<'_> {
    fn drop(&mut self) {
        let Some(driver) = self.driver else { return };
        driver.refuse(Error::Invalid(format!(
            "{} may park run {}, and is awaited together with a future that is not recorded, such as \
             tokio::time::timeout, which would start afresh on each replay; race it against cx.sleep with cx.first, \
             or move that future into a step or a task of its own",
            self.name,
            driver.run()
        )));
    }
}
