//! Reading what is kept beside the journals: runs' streams, and lifecycle events.

use onceward_core::{Entry, Error, Result, RunId, Seq};
use onceward_protocol::{Chunk, EventPage, EventView, Fields, StreamBatch, wire};
use onceward_store::Chunks;

use crate::Engine;

const EVENT_PAGE: usize = 100;
/// After this many entries, a wait that still stands is told again.
const RECENT: u64 = 256;

fn parse(run: &RunId, chunks: &Chunks) -> Result<StreamBatch> {
    let batch = str::from_utf8(&chunks.data).ok().and_then(|text| wire::parse(text).ok());
    batch.ok_or_else(|| Error::tampered(&run.journal(), Seq(0), format!("its stream cannot be read at {}", chunks.end)))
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

    /// A page of the chunks after `cursor`, up to `end` at most.
    pub(super) async fn chunks(&self, run: &RunId, cursor: u64, end: u64) -> Result<Vec<Chunk>> {
        let mut chunks = Vec::new();
        for batch in self.store.chunks(run, cursor).await?.into_iter().take_while(|batch| batch.end <= end) {
            let read = chunks.last().map_or(cursor, |last: &Chunk| last.cursor);
            chunks.extend(parse(run, &batch)?.chunks.into_iter().filter(|chunk| chunk.cursor > read));
        }
        Ok(chunks)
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

    /// A page of the events after `cursor`, up to `end` at most.
    pub(super) async fn event_page(&self, cursor: u64, end: u64) -> Result<EventPage> {
        let (mut found, last) = self.store.notices(cursor, EVENT_PAGE).await?;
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
        found.retain(|(number, _)| *number <= end);
        // With none left, all up to the end have been cleared away.
        let cursor = found.last().map_or(cursor.max(end), |(number, _)| *number);
        let view = |(cursor, text): (u64, String)| {
            Some(Fields::<EventView> { cursor, notice: serde_json::from_str(&text).ok()? }.build())
        };
        Ok(EventPage { events: found.into_iter().filter_map(view).collect(), cursor })
    }
}
