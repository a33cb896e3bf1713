//! Waiting for the reply to a conversation's message, and reading the chunks of its turn.
//!
//! A conversation has one stream. Each chunk names the turn that emitted it, and a reply's stream is those of its turn.

use onceward_core::run::{MESSAGE, MessageStage, Run, Status};
use onceward_core::{Entry, Error, Event, Outcome, Result, RunId, Seq, WaitKind};
use onceward_protocol::{Awaited, ReadReply, ReplyPage, ReplyStanding};

use crate::Engine;
use crate::fleet::workers::is_unattended;

/// How far the turn of a message has come.
struct ReplySoFar {
    /// The entries in which it began and ended.
    taken: Option<Seq>,
    ended: Option<Seq>,
    /// An interrupted turn has one before it has ended.
    outcome: Option<Outcome>,
}

impl Engine {
    pub(crate) async fn read_reply(&self, request: ReadReply) -> Result<ReplyPage> {
        let ReadReply { run, message, cursor, wait, follow, drives } = request;
        let (mut watch, deadline) = self.watch(Some(run.journal()), wait);
        watch.hurry();
        let (standing, (chunks, is_unattended, began, ended)) = (ReplyStanding::Pending, Default::default());
        let mut page = ReplyPage { chunks, cursor: cursor.unwrap_or(0), standing, is_unattended, began, ended };
        let mut is_placed = cursor != Some(0);
        while let Some(progress) = self.next(&mut watch, deadline).await? {
            let verdict = self.verdict(&watch, &run, progress, true).await?;
            let ReplySoFar { taken, ended, outcome } = self.reply_so_far(&run, message).await?;
            (page.began, page.ended) = (taken, ended);
            if !std::mem::replace(&mut is_placed, true) {
                page.cursor = self.stream_when_sent(&run, message).await?;
            }
            if cursor.is_some() {
                // The chunks of a turn that has just ended may be newer than the watcher's reading.
                let end = if outcome.is_some() { self.stream_cursor(&run).await? } else { progress.stream };
                self.add_chunks_of_turn(&run, taken, end, &mut page).await?;
            }
            if !page.chunks.is_empty() {
                break;
            }
            page.standing = match outcome {
                Some(outcome) => return Ok(ReplyPage { standing: ReplyStanding::Ended(outcome), ..page }),
                None if verdict.is_resting => self.standing_at_rest(&run).await?,
                // A run whose holder has died is not at rest, but if it is paused, nobody will take it over.
                None if verdict.may_have_outcome => match self.standing_at_rest(&run).await? {
                    ReplyStanding::Waiting(waits) if waits.iter().any(|wait| wait.kind == WaitKind::Paused) => {
                        ReplyStanding::Waiting(waits)
                    }
                    _ => ReplyStanding::Pending,
                },
                None => ReplyStanding::Pending,
            };
            page.is_unattended = drives == Some(true) && !progress.is_running && self.has_no_worker(&run).await?;
            let is_waiting = page.standing != ReplyStanding::Pending;
            if (is_waiting && follow != Some(true)) || (page.is_unattended && !is_waiting) {
                break;
            }
        }
        if !page.chunks.is_empty() {
            page.standing = ReplyStanding::Pending;
        }
        Ok(page)
    }

    async fn reply_so_far(&self, id: &RunId, message: Seq) -> Result<ReplySoFar> {
        let unended = |taken, outcome| Ok(ReplySoFar { taken, ended: None, outcome });
        let look = |run: &Run| (run.message_stage(id, message), run.went_back_since(message));
        let may_have_ended_again = match self.runs.read(self, id.journal(), look).await? {
            (MessageStage::Open(taken), _) => return unended(taken, None),
            (MessageStage::Doomed(taken, error), _) => return unended(taken, Some(Outcome::Error(error))),
            (MessageStage::Ended, went_back) => went_back,
        };
        let (mut reader, len, mut found) = (self.reader(id).await?, self.head_of(&id.journal()).await?.len, None);
        reader.only = Some(&["turn.ended"]);
        let see = |entry: Entry, _: &_| match entry.event {
            Event::TurnEnded { message: ended, outcome, taken, .. } if ended >= message => {
                let reply = ReplySoFar { taken, ended: Some(entry.seq), outcome: Some(outcome) };
                found = (ended == message).then_some(reply).or(found.take());
                Ok(may_have_ended_again)
            }
            _ => Ok(true),
        };
        reader.scan(message.min(len)..len, see).await?;
        found.ok_or_else(|| Error::NotFound(format!("conversation {id} has no message {message}")))
    }

    /// Where the stream stood when `message` was sent. A fork has a stream of its own.
    async fn stream_when_sent(&self, id: &RunId, message: Seq) -> Result<u64> {
        let reader = self.reader(id).await?;
        if message < reader.lineage.first() {
            return Ok(0);
        }
        Ok(if let Event::SignalSent { cursor, .. } = reader.entry(message).await?.event { cursor } else { 0 })
    }

    /// Reads on, up to `end` at most, until it has some chunks of the turn that began in entry `taken`.
    async fn add_chunks_of_turn(&self, id: &RunId, taken: Option<Seq>, end: u64, page: &mut ReplyPage) -> Result<()> {
        if page.cursor > end && page.cursor > self.stream_cursor(id).await? {
            return Err(Error::field("/cursor", format!("the stream of conversation {id} goes only to {end}")));
        }
        let mut skips_later_turns = false;
        while taken.is_some() && page.chunks.is_empty() && page.cursor < end {
            let before = page.cursor;
            let chunks = self.chunks(id, before, end).await?;
            for chunk in chunks.into_iter().take_while(|chunk| skips_later_turns || chunk.turn <= taken) {
                page.cursor = chunk.cursor;
                page.chunks.extend((chunk.turn == taken).then_some(chunk));
            }
            if page.cursor == before {
                // After an edit inside the turn, it goes on behind the chunks that later turns had emitted.
                let went_back = |run: &Run| taken.is_some_and(|taken| run.went_back_since(taken));
                if skips_later_turns || !self.runs.read(self, id.journal(), went_back).await? {
                    break;
                }
                skips_later_turns = true;
            }
        }
        Ok(())
    }

    async fn standing_at_rest(&self, id: &RunId) -> Result<ReplyStanding> {
        let Awaited::Waiting(mut waits) = self.outcome_so_far(id).await? else { return Ok(ReplyStanding::Pending) };
        // If it waits for its next message, it has replied since it was last looked at.
        waits.retain(|wait| wait.name != MESSAGE);
        Ok(if waits.is_empty() { ReplyStanding::Pending } else { ReplyStanding::Waiting(waits) })
    }

    async fn has_no_worker(&self, id: &RunId) -> Result<bool> {
        let workers = self.store.workers().await?;
        let look = |run: &Run| is_unattended(&workers, Status::Queued, &run.agent, run.queue(), &run.starter);
        self.runs.read(self, id.journal(), look).await
    }
}
