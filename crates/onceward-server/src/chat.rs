//! Conversations, for browsers' chat clients. [`onceward::browser`] reads their requests and writes the responses.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{RawPathParams, Request};
use axum::http::{Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::future::BoxFuture;
use onceward::browser::{Answerer, Chat, MAX_REQUEST_BYTES, Protocol, Relay, Source};
use onceward::host::{Reader, Session};
use onceward::operation::{Operation, ReadReply, Reply, Request as _};
use onceward::{Error, Result};
use onceward_core::RunId;

use crate::body::Limit;
use crate::first_of;
use crate::problem::{Problem, log};
use crate::request::{Shared, api_key, refusal};

pub(crate) fn router(shared: &Arc<Shared>) -> Router {
    let speaking = |protocol| {
        let shared = Arc::clone(shared);
        async move |params: Result<RawPathParams, _>, request: Request| {
            let answered = answer(&shared, protocol, first_of(params), request).await;
            shared.stamp(answered.unwrap_or_else(|problem| problem.guided(None).into_response()))
        }
    };
    Router::new()
        .route("/v1/conversations/{id}/ai-sdk", post(speaking(Protocol::AiSdk)))
        // To resume, `useChat` adds its own id for the chat to the path. That may be anything.
        .route("/v1/conversations/{id}/ai-sdk/{chat}/stream", get(speaking(Protocol::AiSdk)))
        .route("/v1/conversations/{id}/ag-ui", post(speaking(Protocol::AgUi)))
}

/// The store, as the bearer of a key or a token has it.
struct Bearer {
    session: Session,
    /// Its key is checked while it waits, so a revocation or an expiry ends the response.
    reader: Reader,
    /// A token may read a reply but not the journal, which is where the reply's tool calls are.
    journal: Session,
}

impl Source for Bearer {
    fn execute(&self, operation: Operation) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            match operation {
                Operation::ReadReply(_) => self.reader.execute(operation).await,
                Operation::Entries(_) => Ok(self.journal.execute(operation, None).await?.0),
                _ => Ok(self.session.execute(operation, None).await?.0),
            }
        })
    }
}

async fn answer(shared: &Shared, protocol: Protocol, id: String, request: Request) -> Result<Response, Box<Problem>> {
    let (head, body) = request.into_parts();
    let session = shared.admit(&head.headers).await?;
    let reader = shared.host.reader(api_key(&head.headers)?).await.map_err(refusal)?;
    let limits = *shared.host.limits();
    let run = RunId::new(&id, &limits).map_err(refusal)?;
    // Before anything is sent, so that a request whose reply cannot be read is refused whole.
    session.check(ReadReply::ROW).map_err(refusal)?;
    let place = shared.readers.enter()?;
    let (body, _room) = shared.bodies.read(&head.headers, body, Limit(MAX_REQUEST_BYTES, "which is fixed")).await?;

    let only = session.claims().and_then(|it| it.wait.clone());
    let answerer = session.answers_as().map(|name| Answerer { name: name.to_owned(), is_represented: false, only });
    let source = Box::new(Bearer { session, reader, journal: shared.host.owner() });
    let chat = Chat { source, limits, run, opening: None, answerer };
    let body = (head.method == Method::POST).then_some(body.as_str());
    let Some(relay) = Relay::open(chat, protocol, body).await.map_err(refusal)? else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };

    // An error cuts the connection, which is what makes a client come back.
    let pieces = futures_util::stream::try_unfold((relay, shared.stopping.subscribe(), place), async |mut state| {
        let (relay, stopping, _) = &mut state;
        let piece = tokio::select! {
            piece = relay.next(false) => piece.inspect_err(log),
            _ = stopping.wait_for(|is_stopping| *is_stopping) => Err(Error::Stopped),
        };
        piece.map(|piece| piece.map(|piece| (piece, state)))
    });
    Ok((AppendHeaders(protocol.headers()), Body::from_stream(pieces)).into_response())
}
