//! What the bearer of a token may ask for, and what it is shown of the reply.
//!
//! An operation that is not named here is refused, so a new row of the table is closed to tokens.

use onceward_core::access::token::{Ability, Claims};
use onceward_core::run::Run;
use onceward_core::{Error, Failure, Json, Limits, Outcome, Result, RunId, Value, Wait, WaitKind};
use onceward_protocol::{
    Answer, Chunk, Operation, ReadReply, ReadStream, Reply, ReplyPage, ReplyStanding, Request, Row, SendMessage,
    ShowConversation, StreamPage, wire,
};
use serde_json::json;

use crate::Engine;

/// What a token needs for the operation of `row`, if any token may use it.
pub(super) fn ability_for(row: Row) -> Option<Ability> {
    let open = [
        (ReadReply::ROW, Ability::Read),
        (ReadStream::ROW, Ability::Read),
        (ShowConversation::ROW, Ability::Read),
        (SendMessage::ROW, Ability::Send),
        (Answer::ROW, Ability::Answer),
    ];
    open.into_iter().find(|(it, _)| it.name == row.name).map(|(_, ability)| ability)
}

/// Refuses a request that goes beyond the token's run or question.
pub(super) fn check_request(claims: &Claims, operation: &Operation) -> Result<()> {
    match operation {
        Operation::ReadReply(ReadReply { run, .. })
        | Operation::ReadStream(ReadStream { run, .. })
        | Operation::ShowConversation(ShowConversation { run }) => claims.check_run(run),
        Operation::SendMessage(SendMessage { run, opening: None, message, .. }) => {
            claims.check_run(run).and_then(|()| check_is_plain("message", message))
        }
        Operation::SendMessage(_) => {
            Err(Error::Forbidden("a token cannot open a conversation; leave out `opening`".to_owned()))
        }
        Operation::Answer(Answer { run, wait, answer, .. }) => {
            claims.check_question(run, wait).and_then(|()| check_is_plain("answer", answer))
        }
        other => claims.check_ability(other.row().name, None),
    }
}

/// An SDK rebuilds a tagged object as it was recorded, without running its class's validators. So a token's bearer may
/// send only what has to pass them.
fn check_is_plain(what: &str, value: &Value) -> Result<()> {
    let json = |value: &Value| wire::parse::<Json>(value.text());
    let given = json(value)?;
    if given == value.plain()? || given == json(&without_tags(value)?)? {
        return Ok(());
    }
    Err(Error::Invalid(format!("a token's {what} must be plain JSON, with no tags; the key \"$\" begins a tag")))
}

/// The value as people are shown it, without its secrets or the private fields of its objects.
fn without_tags(value: &Value) -> Result<Value> {
    Value::from_plain(value.plain()?, &Limits::CEILING)
}

fn shown(mut chunks: Vec<Chunk>) -> Result<Vec<Chunk>> {
    for chunk in &mut chunks {
        chunk.value = without_tags(&chunk.value)?;
    }
    Ok(chunks)
}

impl Engine {
    /// Takes out of an operation's outcome whatever is not for the token's bearer.
    pub(crate) async fn shown_to_bearer(&self, claims: &Claims, outcome: Result<Reply>) -> Result<Reply> {
        match outcome {
            Ok(Reply::ShowConversation(mut view)) => {
                view.checkpoint = None;
                Ok(Reply::ShowConversation(view))
            }
            Ok(Reply::ReadReply(page)) => {
                let standing = self.standing_for(claims, page.standing).await?;
                Ok(Reply::ReadReply(ReplyPage { standing, chunks: shown(page.chunks)?, ..page }))
            }
            Ok(Reply::ReadStream(page)) => Ok(Reply::ReadStream(StreamPage { chunks: shown(page.chunks)?, ..page })),
            // The refusal of a run that has ended quotes its error, or the reason why it was cancelled.
            Err(Error::Conflict(why)) if claims.since.is_none() => {
                let run = Wait::locate(claims.run.clone(), claims.wait.as_deref().unwrap_or_default()).0;
                for run in [&claims.run, &run] {
                    if self.look_at(run, |state| state.check_unfinished(run).is_err()).await? {
                        return Err(Error::Conflict(format!("run {run} has ended")));
                    }
                }
                Err(Error::Conflict(why))
            }
            // These quote the ids of similar runs, or the reason for an erasure.
            Err(error @ (Error::NotFound(_) | Error::Erased(_))) => match self.look_at(&claims.run, |_| ()).await {
                Ok(()) => Err(error),
                Err(Error::Erased(_)) => Err(Error::Erased(format!("run {} has been erased", claims.run))),
                Err(Error::NotFound(_)) => Err(Error::NotFound(format!("there is no run {}", claims.run))),
                Err(other) => Err(other),
            },
            // This names the approvers.
            Err(Error::Forbidden(_)) => Err(Error::Forbidden(
                "that is for staff or for its named approvers, and the token is not for one".to_owned(),
            )),
            outcome => outcome,
        }
    }

    async fn standing_for(&self, claims: &Claims, standing: ReplyStanding) -> Result<ReplyStanding> {
        Ok(match standing {
            ReplyStanding::Ended(Outcome::Error(error)) => {
                ReplyStanding::Ended(Outcome::Error(Failure::new(error.class, "")))
            }
            ReplyStanding::Ended(Outcome::Result(reply)) => {
                ReplyStanding::Ended(Outcome::Result(without_tags(&reply)?))
            }
            ReplyStanding::Waiting(waits) => {
                let mut told = Vec::with_capacity(waits.len());
                for wait in waits {
                    told.push(if self.can_answer(claims, &claims.run, &wait).await? { wait } else { outline(wait) });
                }
                ReplyStanding::Waiting(told)
            }
            standing => standing,
        })
    }

    async fn can_answer(&self, claims: &Claims, run: &RunId, wait: &Wait) -> Result<bool> {
        if !claims.can.contains(&Ability::Answer) || claims.check_question(run, &wait.id).is_err() {
            return Ok(false);
        }
        let (run, id) = Wait::locate(run.clone(), &wait.id);
        let is_theirs = |state: &Run| {
            let is_for_others = claims.is_for_a_chat() && state.check_is_for_users(&id).is_err();
            !is_for_others && self.would_take_answer(state, &id, claims.by.as_deref()) == Ok(true)
        };
        self.look_at(&run, is_theirs).await
    }
}

/// That there is such a wait, and no more. The name of a wait of another kind may be another run's id.
fn outline(mut wait: Wait) -> Wait {
    if !matches!(wait.kind, WaitKind::Question | WaitKind::Signal) {
        wait.name.clear();
    }
    wait.detail = json!({"reason": "it waits for somebody else"}).into();
    wait
}
