//! Voiding the chunks of the steps that an edit takes out of a conversation's turn.
//!
//! An edit inside a turn keeps that turn, and so its stream. Without this, a reader would be given the text from before
//! the edit and then the text from after it, as one reply.

use std::collections::HashSet;

use onceward_core::run::{CallKind, Run};
use onceward_core::{Entry, Error, Result, Seq, Value};
use onceward_protocol::{Chunk, Fields};
use onceward_store::Chunks;

use crate::runs::change::Change;

impl Change<'_> {
    /// Supersedes the chunks of the steps after entry `at`, in the turn that the run was in `then`.
    pub(crate) async fn supersede_undone(&mut self, then: &Run, at: Seq) -> Result<()> {
        let (engine, id, turn) = (self.engine, &self.id, then.present_turn_entry());
        if turn.is_none() {
            return Ok(());
        }
        let mut undone = HashSet::new();
        let see = |entry: Entry, _: &_| {
            let step = entry.event.call().filter(|call| call.key.kind == CallKind::Step);
            undone.extend(step.map(|call| call.key.in_streams()));
            Ok(true)
        };
        engine.reader(id).await?.scan(at.next()..self.run.stored(), see).await?;

        let mut batch = engine.stream_end(id).await?;
        // A step that never returned has no entry.
        undone.extend(batch.unfinished.iter().filter(|key| then.may_execute(key)).map(|key| key.in_streams()));
        let (mut cursor, end) = (0, batch.end);
        while let page = engine.chunks(id, cursor, end).await?
            && let Some(last) = page.last().map(|chunk| chunk.cursor)
        {
            cursor = last;
            for Chunk { call, name, .. } in page.into_iter().filter(|it| it.turn == turn && undone.remove(&it.call)) {
                batch.end += 1;
                let (cursor, value) = (batch.end, Value::default());
                batch.chunks.push(Fields::<Chunk> { cursor, call, name, value, superseded: true, turn }.build());
            }
        }
        if batch.end > end {
            self.chunks = Some(Chunks { end: batch.end, data: serde_json::to_vec(&batch).map_err(Error::internal)? });
        }
        Ok(())
    }
}
