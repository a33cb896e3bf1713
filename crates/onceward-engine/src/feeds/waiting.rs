//! The operations that wait: for a run's chunks, for its outcome, and for lifecycle events.
//!
//! Each decides only on what the [watcher](super::watcher) has read since the request came. A reader with nothing to
//! hear asks nothing of the store itself, so it costs the same whether it waits once or comes back every few seconds.

use std::time::Duration;

use onceward_core::access::Right;
use onceward_core::run::Status;
use onceward_core::{Error, JournalId, Millis, Result, RunId, WaitKind};
use onceward_protocol::{AwaitOutcome, Awaited, Describe, EventPage, Events, LONGEST_WAIT, ReadStream, StreamPage};
use onceward_store::Progress;
use tokio::time::Instant;

use super::findings::{Verdict, needs_somebody};
use super::watcher::{Subject, Watch};
use crate::Engine;

impl Engine {
    pub(super) fn watch(&self, subject: Subject, wait: Millis) -> (Watch<'_>, Instant) {
        let key = self.bearer.map(|_| JournalId::api_key(&self.caller.name));
        (self.watcher.watch(subject, key), Instant::now() + Duration::from(wait.min(LONGEST_WAIT)))
    }

    /// The subject's next progress, if the caller's key or token was still good then.
    pub(super) async fn next(&self, watch: &mut Watch<'_>, deadline: Instant) -> Result<Option<Progress>> {
        let Some(reading) = watch.next(deadline).await? else { return Ok(None) };
        self.token.iter().try_for_each(|claims| claims.check_time(self.clock.now()))?;
        self.check_key_is_unchanged(reading.key_len).map(|()| Some(reading.progress))
    }

    /// Asks for a round at once, unless the run was last seen as `is_quiet` wants it.
    fn hurry_unless(&self, watch: &Watch<'_>, is_quiet: impl Fn(Progress, &Verdict) -> bool) {
        let known = watch.latest.and_then(|progress| Some((progress, watch.findings.known(progress)?)));
        if !known.is_some_and(|(progress, verdict)| self.may_read(&verdict) && is_quiet(progress, &verdict)) {
            watch.hurry();
        }
    }

    fn may_read(&self, verdict: &Verdict) -> bool {
        verdict.starter.as_ref().is_some_and(|starter| self.caller.reaches(Right::ReadRuns, starter))
    }

    /// How the run stands. It is an error if the run is absent, erased or another's.
    pub(super) async fn verdict(
        &self,
        watch: &Watch<'_>,
        run: &RunId,
        progress: Progress,
        minds_rest: bool,
    ) -> Result<Verdict> {
        let verdict = watch.findings.verdict(self, run, progress, minds_rest).await?;
        if !self.may_read(&verdict) {
            Box::pin(self.existing(run)).await?;
        }
        Ok(verdict)
    }

    pub(crate) async fn read_stream(&self, ReadStream { run, cursor, wait, follow }: ReadStream) -> Result<StreamPage> {
        let ((mut watch, deadline), follows) = (self.watch(Some(run.journal()), wait), follow == Some(true));
        let is_last = |verdict: &Verdict| verdict.has_ended || (verdict.is_resting && !follows);
        self.hurry_unless(&watch, |progress, verdict| progress.stream == cursor && !is_last(verdict));
        let mut page = StreamPage { chunks: Vec::new(), cursor, resting: false, ended: false };
        while let Some(progress) = self.next(&mut watch, deadline).await? {
            let (verdict, end) = (self.verdict(&watch, &run, progress, !follows).await?, progress.stream);
            if cursor < end {
                let chunks = watch.findings.chunks.get((progress, cursor), self.chunks(&run, cursor, end)).await?;
                // With none, the run has just been erased, as the next round will find.
                if let Some(last) = chunks.last() {
                    return Ok(StreamPage { cursor: last.cursor, chunks, resting: false, ended: false });
                }
            } else if cursor > end {
                return Err(Error::field("/cursor", format!("the stream of run {run} goes only to {end}")));
            } else {
                (page.resting, page.ended) = (verdict.is_resting, verdict.has_ended);
                if is_last(&verdict) {
                    break;
                }
            }
        }
        Ok(page)
    }

    pub(crate) async fn await_outcome(&self, AwaitOutcome { run, wait }: AwaitOutcome) -> Result<Awaited> {
        let (mut watch, deadline) = self.watch(Some(run.journal()), wait);
        self.hurry_unless(&watch, |_, verdict| !verdict.may_have_outcome);
        while let Some(progress) = self.next(&mut watch, deadline).await? {
            if self.verdict(&watch, &run, progress, false).await?.may_have_outcome {
                match watch.findings.outcomes.get((progress, 0), Box::pin(self.outcome_so_far(&run))).await? {
                    Awaited::Pending => {}
                    awaited => return Ok(awaited),
                }
            }
        }
        Ok(Awaited::Pending)
    }

    pub(super) async fn outcome_so_far(&self, run: &RunId) -> Result<Awaited> {
        let view = self.describe(Describe { run: run.clone(), at: None, calls: 0 }).await?;
        let waits = match view.status {
            Status::Cancelled => return Ok(Awaited::Cancelled),
            Status::Waiting if view.waits.iter().any(|wait| needs_somebody(wait.kind)) => view.waits,
            Status::Waiting if view.waits.iter().any(|wait| wait.kind == WaitKind::Child) => {
                self.waits_below(run).await?
            }
            _ => return Ok(view.outcome.map_or(Awaited::Pending, Awaited::Ended)),
        };
        Ok(if waits.is_empty() { Awaited::Pending } else { Awaited::Waiting(waits) })
    }

    pub(crate) async fn events(&self, Events { cursor, wait }: Events) -> Result<EventPage> {
        let (mut watch, deadline) = self.watch(None, wait);
        if cursor.is_none() || watch.latest.map(|progress| progress.len) != cursor {
            watch.hurry();
        }
        while let Some(progress) = self.next(&mut watch, deadline).await? {
            match cursor {
                None => return Ok(EventPage { events: Vec::new(), cursor: self.store.notices(0, 0).await?.1 }),
                Some(cursor) if cursor == progress.len => {}
                Some(cursor) => {
                    return watch.findings.events.get((progress, cursor), self.event_page(cursor, progress.len)).await;
                }
            }
        }
        Ok(EventPage { events: Vec::new(), cursor: cursor.unwrap_or(0) })
    }
}
