//! Reading what is kept beside the journals: runs' streams, and lifecycle events.

use std::time::Duration;

use onceward_core::run::{Phase, Run};
use onceward_core::{Entry, Error, Result, RunId, Seq, WaitKind};
use onceward_protocol::{
    Chunk, EventPage, EventView, Events, Fields, ReadStream, StreamBatch, StreamPage, Survey, Surveyed, wire,
};
use onceward_store::Chunks;
use tokio::time::{Instant, sleep};

use crate::Engine;
use crate::fleet::workers::MAX_WAIT;

const STREAM_POLL: Duration = Duration::from_millis(20);
/// Descendants are looked at only once in so many polls.
const SURVEY_EVERY: u32 = 25;
const EVENT_POLL: Duration = Duration::from_millis(100);
const EVENT_PAGE: usize = 100;
/// After this many entries, a wait that still stands is told again.
const RECENT: u64 = 256;

fn parse(run: &RunId, chunks: &Chunks) -> Result<StreamBatch> {
    let batch = str::from_utf8(&chunks.data).ok().and_then(|text| wire::parse(text).ok());
    batch.ok_or_else(|| Error::tampered(&run.journal(), Seq(0), format!("its stream cannot be read at {}", chunks.end)))
}

/// Whether nothing more will come until somebody acts.
fn is_resting(run: &Run, now: onceward_core::Timestamp) -> bool {
    let needs_somebody = run.standing().waits.iter().any(|kind| !kind.passes() && *kind != WaitKind::Child);
    run.phase != Phase::Leased && (run.is_over() || needs_somebody && run.next_move().is_none_or(|due| due > now))
}

impl Engine {
    pub(crate) async fn stream_cursor(&self, run: &RunId) -> Result<u64> {
        Ok(self.store.last_chunks(run).await?.map_or(0, |chunks| chunks.end))
    }

    /// Where the stream stands, with no chunks. Asked once the lease is ours, so that no earlier holder can add to it.
    pub(crate) async fn stream_end(&self, run: &RunId) -> Result<StreamBatch> {
        let Some(last) = self.store.last_chunks(run).await? else { return Ok(StreamBatch::default()) };
        let mut batch = StreamBatch { chunks: Vec::new(), ..parse(run, &last)? };
        self.runs.read(self, run.journal(), |run| batch.unfinished.retain(|key| run.may_execute(key))).await?;
        Ok(batch)
    }

    /// Whether the run, whose journal has `len` entries, is parked for children that all need somebody.
    async fn rests_on_descendants(&self, run: &RunId, len: Seq) -> Result<bool> {
        let awaits = |run: &Run| run.phase != Phase::Leased && run.awaited().next().is_some();
        if !self.runs.read(self, run.journal(), awaits).await? {
            return Ok(false);
        }
        let Surveyed::Still { waits, .. } = self.survey(Survey { run: run.clone(), takes: None }).await? else {
            return Ok(false);
        };
        let needs_somebody = waits.iter().any(|wait| wait.kind != WaitKind::Child);
        Ok(needs_somebody && self.store.head(&run.journal()).await?.is_some_and(|head| head.len == len))
    }

    pub(crate) async fn read_stream(&self, ReadStream { run, cursor, wait }: ReadStream) -> Result<StreamPage> {
        self.check_visible(&run).await?;
        let (deadline, mut judged, mut round) = (Instant::now() + MAX_WAIT.min(wait.into()), None, 0);
        loop {
            // The run is looked at first: chunks are stored no later than the entries that follow them.
            let Some(head) = self.store.head(&run.journal()).await? else { return Err(self.no_such_run(&run).await) };
            if head.erased {
                self.existing(&run).await?;
            }
            let (resting, ended) = match judged {
                Some((len, verdict)) if len == head.len => verdict,
                _ => {
                    let verdict =
                        |run: &Run| (is_resting(run, self.clock.now()), run.is_over() && run.phase != Phase::Leased);
                    self.runs.read(self, run.journal(), verdict).await?
                }
            };
            judged = Some((head.len, (resting, ended)));
            let resting = resting || (round % SURVEY_EVERY == 0 && self.rests_on_descendants(&run, head.len).await?);
            round += 1;
            let mut chunks = Vec::new();
            for batch in self.store.chunks(&run, cursor).await? {
                let read = chunks.last().map_or(cursor, |last: &Chunk| last.cursor);
                chunks.extend(parse(&run, &batch)?.chunks.into_iter().filter(|chunk| chunk.cursor > read));
            }
            if let Some(last) = chunks.last() {
                return Ok(StreamPage { cursor: last.cursor, chunks, resting: false, ended: false });
            }
            if resting || Instant::now() >= deadline {
                let end = self.stream_cursor(&run).await?;
                return match cursor <= end {
                    true => Ok(StreamPage { chunks, cursor, resting, ended }),
                    false => Err(Error::field("/cursor", format!("the stream of run {run} goes only to {end}"))),
                };
            }
            sleep(STREAM_POLL).await;
        }
    }

    /// The run's last park, if that is shortly before its entry `len`.
    pub(crate) async fn recent_park(&self, run: &RunId, len: Seq) -> Result<Option<Entry>> {
        let (mut reader, mut found) = (self.reader(run).await?, None);
        reader.only = Some(&["run.parked"]);
        let recent = reader.lineage.first().max(Seq(len.0.saturating_sub(RECENT)))..len;
        let note = |entry, _: &_| {
            found = Some(entry);
            Ok(true)
        };
        reader.scan(recent, note).await.map(|()| found)
    }

    pub(crate) async fn events(&self, Events { cursor, wait }: Events) -> Result<EventPage> {
        let deadline = Instant::now() + MAX_WAIT.min(wait.into());
        let Some(cursor) = cursor else {
            return Ok(EventPage { events: Vec::new(), cursor: self.store.notices(0, 0).await?.1 });
        };
        loop {
            let (found, last) = self.store.notices(cursor, EVENT_PAGE).await?;
            if cursor > last {
                return Err(Error::field("/cursor", format!("this store's events go only to {last}")));
            }
            let oldest = found.first().map_or(cursor, |(number, _)| *number);
            if cursor > 0 && oldest > cursor + 1 {
                return Err(Error::NotFound(format!(
                    "events {} to {} are no longer kept; look at the runs and records themselves for what you missed, \
                     and read on from cursor 0",
                    cursor + 1,
                    oldest - 1
                )));
            }
            if !found.is_empty() || Instant::now() >= deadline {
                let cursor = found.last().map_or(cursor, |(number, _)| *number);
                let view = |(cursor, text): (u64, String)| {
                    Some(Fields::<EventView> { cursor, notice: serde_json::from_str(&text).ok()? }.build())
                };
                return Ok(EventPage { events: found.into_iter().filter_map(view).collect(), cursor });
            }
            sleep(EVENT_POLL).await;
        }
    }
}
