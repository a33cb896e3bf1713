//! Restoring the histories that a driver in another process has sent abridged.

use onceward_core::access::Right;
use onceward_core::run::Run;
use onceward_core::{Error, Result, Value};
use onceward_protocol::ReportCalls;

use crate::Engine;
use crate::journal::Journal;

impl Engine {
    pub(crate) async fn restore_histories(&self, request: &mut ReportCalls) -> Result<()> {
        let id = request.run.journal();
        let mut restore = |run: &mut Journal<Run>| {
            let is_visible = self.caller.reaches(Right::ReadRuns, &run.state.starter);
            request.restore(|id| run.histories.find(id).filter(|_| is_visible))
        };
        let cached = self.runs.borrow(id.clone()).await.as_mut().map(&mut restore);
        match cached {
            // Another server may have taken the last report.
            Some(Err(Error::InvalidField { field, .. })) if field == Value::UNKNOWN_HISTORY => {}
            Some(restored) => return restored,
            None => {}
        }
        let (run, mut guard) = self.runs.fetch(self, id).await?;
        restore(guard.insert(run))
    }
}
