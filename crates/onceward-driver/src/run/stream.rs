//! The run's stream. Chunks are numbered here, and go out with the next report or a moment later, whichever is sooner.
//! So a call's outcome is never on record without its chunks.

use std::time::Duration;

use onceward_core::run::{CallKey, Interruption};
use onceward_core::{Error, Result, Value};
use onceward_protocol::{Chunk, Fields, StreamBatch};

use crate::tasks::Task;
use crate::{AttemptId, Driver, Now};

/// How long chunks gather before they are sent by themselves.
const GATHER: Duration = Duration::from_millis(20);
/// What a chunk is taken to need besides its value.
const CHUNK_BYTES: usize = 128;
/// Chunks that come to more than this are sent ahead of any reports.
const RIDES_ALONG_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct Stream {
    /// The chunks that have not been sent.
    batch: StreamBatch,
    bytes: usize,
    /// Whether they have gathered for long enough.
    pub(crate) is_due: bool,
}

impl Stream {
    pub(crate) fn new(batch: StreamBatch) -> Self {
        Self { batch, ..Self::default() }
    }

    pub(crate) fn has_chunks(&self) -> bool {
        !self.batch.chunks.is_empty()
    }

    /// What is to be sent, if anything, and whether it must go alone.
    pub(super) fn take(&mut self) -> (Option<StreamBatch>, bool) {
        let StreamBatch { end, chunks, unfinished } = &mut self.batch;
        let has_chunks = !chunks.is_empty();
        let batch = has_chunks.then(|| StreamBatch {
            end: *end,
            chunks: std::mem::take(chunks),
            unfinished: unfinished.clone(),
        });
        self.is_due = false;
        (batch, std::mem::take(&mut self.bytes) > RIDES_ALONG_BYTES)
    }

    /// Keeps the chunks of a write that failed, so that no later outcome is recorded without them. Readers skip
    /// doubles.
    pub(super) fn put_back(&mut self, unsent: StreamBatch) {
        self.batch.chunks.splice(..0, unsent.chunks);
    }

    /// Notes that a call has returned, so that its chunks stand.
    pub(crate) fn finish(&mut self, key: &CallKey) {
        self.batch.unfinished.retain(|it| it != key);
    }
}

impl Driver {
    /// Adds a chunk to the run's stream, unless the attempt has ended. It does not wait for that to be synced.
    pub fn emit(&mut self, attempt: AttemptId, value: Value, now: Now) -> Result<()> {
        self.now = now;
        // So that a step stops streaming a reply which nobody wants. No effect is in flight by then.
        if self.conversation.interruption == Interruption::Over {
            return Err(Error::Stopped);
        }
        let Some(key) = self.executing(attempt).filter(|_| !self.is_released()).map(|it| it.call.key.clone()) else {
            return Ok(());
        };
        let room = self.settings.limits.payload_bytes;
        if self.stream.bytes > room {
            let why = format!("over {room} bytes have been emitted faster than the store can take them");
            return Err(Error::Invalid(why));
        }
        self.add_chunk(&key, Some(value));
        Ok(())
    }

    /// Tells readers that the chunks of any earlier attempt at a call are void.
    pub(crate) fn supersede_chunks(&mut self, key: &CallKey) {
        if self.stream.batch.unfinished.contains(key) {
            self.add_chunk(key, None);
        }
    }

    fn add_chunk(&mut self, key: &CallKey, value: Option<Value>) {
        let Stream { batch, bytes, .. } = &mut self.stream;
        if batch.chunks.is_empty() {
            self.tasks.set_alarm(Task::Stream, self.now.uptime + GATHER);
        }
        if !batch.unfinished.contains(key) {
            batch.unfinished.push(key.clone());
        }
        let call = key.in_streams();
        *bytes += CHUNK_BYTES + key.site.name.len() + value.as_ref().map_or(0, |value| value.text().len());
        batch.end += 1;
        let (name, superseded, value) = (key.site.name.clone(), value.is_none(), value.unwrap_or_default());
        batch.chunks.push(
            Fields::<Chunk> { cursor: batch.end, call, name, value, superseded, turn: self.conversation.turn }.build(),
        );
    }
}
