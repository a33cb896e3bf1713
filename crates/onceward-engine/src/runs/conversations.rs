//! Opening conversations, sending them messages, and telling a turn what it has missed.

use onceward_core::run::{LeftBehind, MESSAGE, Missed, Run};
use onceward_core::{Draft, Error, Event, Outcome, Result, RunId};
use onceward_protocol::{
    CheckpointView, ConversationView, OpenConversation, Opening, SendMessage, ShowConversation, Signalled,
};

use super::change::Change;
use super::lifecycle::unavailable;
use crate::Engine;
use crate::schema::validate;

impl Engine {
    pub(crate) async fn open_conversation(&self, OpenConversation { run, opening }: OpenConversation) -> Result<()> {
        while !self.opened(&run, Some(&opening)).await?.commit(&()).await? {}
        Ok(())
    }

    pub(crate) async fn send_message(&self, request: SendMessage) -> Result<Signalled> {
        let SendMessage { run, opening, message, key, busy } = request;
        loop {
            let mut change = self.opened(&run, opening.as_ref()).await?;
            let send = |state: &Run, cursor| state.send(&run, &message, busy, cursor, validate);
            let sent = change.send_once(MESSAGE, &message, key.as_deref(), send).await?;
            if change.commit(&sent).await? {
                return Ok(sent);
            }
        }
    }

    /// Starts a change to a conversation, which begins by starting that if need be.
    async fn opened(&self, run: &RunId, opening: Option<&Opening>) -> Result<Change<'_>> {
        let Some(Opening { task, busy, schema }) = opening else { return self.existing_in_cache(run).await };
        let mut change = Change::cached(self, run).await?.unless_hidden().await.map_err(|it| unavailable(run, it))?;
        change.start(task).await?;
        change.check_may_interrupt()?;
        change.push(change.run.state.declare(*busy, schema)).await?;
        Ok(change)
    }

    pub(crate) async fn show_conversation(
        &self,
        ShowConversation { run }: ShowConversation,
    ) -> Result<ConversationView> {
        let change = self.existing_in_cache(&run).await?;
        let state = &change.run.state;
        if !state.is_conversation() {
            return Err(Error::Conflict(format!("run {run} is not a conversation")));
        }
        let checkpoint = state.conversation_state().map(|it| CheckpointView {
            state: it.state.clone(),
            version: it.version,
            by_hand: it.by_hand,
        });
        let view = ConversationView {
            checkpoint,
            open: state.open_messages().collect(),
            last_ended: state.last_ended_message(),
        };
        change.commit_aside().await.map(|_| view)
    }
}

impl Change<'_> {
    /// Adds to a `draft` that begins a turn what that turn has missed.
    pub(super) async fn add_missed(&self, draft: &mut Draft) -> Result<()> {
        let Some((messages, effects)) = self.run.state.missed_by(draft) else { return Ok(()) };
        let mut found = Missed::default();
        for message in messages {
            if let Event::SignalSent { value, .. } = self.engine.entry(&self.id, *message).await?.event {
                found.unanswered.push(value);
            }
        }
        for effect in self.engine.effect_views(effects).await? {
            if let Outcome::Result(result) = effect.outcome {
                found.left_behind.push(LeftBehind::new(effect.name, effect.args, result));
            }
        }
        if let Event::SignalReceived { missed, .. } = &mut draft.event {
            *missed = found.fitted(self.engine.limits.payload_bytes);
        }
        Ok(())
    }
}
