//! The run's stream. Chunks are numbered here, and go out with the next report or a moment later, whichever is sooner.
//! So a call's outcome is never on record without its chunks.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::CallKey;
use onceward_core::{Digest, Error, Result, Value};

use super::Shared;
use super::call::Call;
use super::execution::Execution;
use crate::operation::{Chunk, Fields, StreamBatch};

/// How long chunks gather before they are sent by themselves.
const GATHER: Duration = Duration::from_millis(20);
/// What a chunk is taken to need besides its value.
const CHUNK_BYTES: usize = 128;
/// Chunks that come to more than this are sent ahead of any reports.
const RIDES_ALONG_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Stream {
    /// The chunks that have not been sent.
    batch: StreamBatch,
    bytes: usize,
}

impl Stream {
    pub(super) fn from(batch: StreamBatch) -> Self {
        Self { batch, bytes: 0 }
    }

    /// What is to be sent, if anything, and whether it must go alone.
    pub(super) fn take(&mut self) -> (Option<StreamBatch>, bool) {
        let StreamBatch { end, chunks, unfinished } = &mut self.batch;
        let batch = (!chunks.is_empty()).then(|| StreamBatch {
            end: *end,
            chunks: std::mem::take(chunks),
            unfinished: unfinished.clone(),
        });
        (batch, std::mem::take(&mut self.bytes) > RIDES_ALONG_BYTES)
    }

    /// Keeps the chunks of a write that failed, so that no later outcome is recorded without them. Readers skip
    /// doubles.
    pub(super) fn put_back(&mut self, unsent: StreamBatch) {
        self.batch.chunks.splice(..0, unsent.chunks);
    }

    /// Notes that a call has returned, so that its chunks stand.
    pub(super) fn finish(&mut self, key: &CallKey) {
        self.batch.unfinished.retain(|it| it != key);
    }

    fn add(&mut self, shared: &Arc<Shared>, key: &CallKey, value: Option<Value>) {
        if self.batch.chunks.is_empty() {
            let sender = Arc::clone(shared);
            shared.tasks.spawn(async move {
                tokio::time::sleep(GATHER).await;
                sender.flush();
            });
        }
        if !self.batch.unfinished.contains(key) {
            self.batch.unfinished.push(key.clone());
        }
        let call = format!("{:.12}", Digest::of(serde_json::json!(key).to_string().as_bytes()).to_string());
        let (name, superseded, value) = (key.site.name.clone(), value.is_none(), value.unwrap_or_default());
        self.bytes += CHUNK_BYTES + name.len() + value.text().len();
        self.batch.end += 1;
        self.batch.chunks.push(Fields::<Chunk> { cursor: self.batch.end, call, name, value, superseded }.build());
    }
}

impl Execution {
    /// Adds a chunk to the run's stream. It does not wait for that to be synced.
    pub fn emit(&self, value: Value) -> Result<()> {
        let state = &mut *self.shared.state.lock();
        let Some(key) = state.executing(self).map(|slot| slot.call.key.clone()).filter(|_| !state.released) else {
            return Ok(());
        };
        let room = self.shared.client.options().limits.payload_bytes;
        if state.stream.bytes > room {
            return Err(Error::Invalid(format!(
                "over {room} bytes have been emitted faster than the store can take them"
            )));
        }
        state.stream.add(&self.shared, &key, Some(value));
        Ok(())
    }
}

impl Call {
    /// Tells readers that the chunks of any earlier attempt are void.
    pub(super) fn supersede(&self) {
        let state = &mut *self.shared.state.lock();
        if let Some(slot) =
            state.slots.get(&self.id).filter(|slot| state.stream.batch.unfinished.contains(&slot.call.key))
        {
            state.stream.add(&self.shared, &slot.call.key, None);
        }
    }
}
