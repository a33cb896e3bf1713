//! The store as a user's own route has it, with all the rights of the route's process.

use futures_util::future::BoxFuture;
use onceward_core::{Error, Result};
use onceward_protocol::{Operation, Reply};

use super::Source;
use crate::Client;

pub(super) struct OwnRoute(pub(super) Client);

impl Source for OwnRoute {
    fn execute(&self, operation: Operation) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let is_answer = matches!(operation, Operation::Answer(_));
            let replied = match operation {
                Operation::ReadReply(request) => self.0.read_reply(request).await.map(Reply::ReadReply),
                operation => self.0.send(operation).await,
            };
            replied.map_err(|error| for_browser(error, is_answer))
        })
    }
}

/// The engine's refusals are written for the developer. They may quote an earlier answer, the names of approvers, the ids
/// of similar runs, or why a run was cancelled or erased. A browser gets the same kind of error without those.
fn for_browser(error: Error, is_answer: bool) -> Error {
    let (kind, text): (fn(String) -> Error, _) = match error {
        Error::Conflict(_) if is_answer => (
            Error::Conflict,
            "it is too late: that question was already answered, or its deadline has passed, or it was withdrawn",
        ),
        Error::Conflict(_) => (
            Error::Conflict,
            "the conversation has ended, or its id is that of another run, or the message's id was already used for \
             another message",
        ),
        Error::Cancelled(_) => (Error::Cancelled, "the conversation has been cancelled"),
        Error::Erased(_) => (Error::Erased, "the conversation has been erased"),
        Error::NotFound(_) if is_answer => (Error::NotFound, "the conversation has no such question"),
        Error::NotFound(_) => (Error::NotFound, "there is no such conversation, or it has no such message"),
        Error::Forbidden(_) if is_answer => (Error::Forbidden, "that question is not for this user to answer"),
        Error::Forbidden(_) => (Error::Forbidden, "the route's own key may not do this"),
        error => return error,
    };
    kind(text.to_owned())
}
