//! Runs' streams and lifecycle events, as server-sent events. Each event's id is the cursor to go on from, so a browser
//! that reconnects misses nothing and sees nothing twice.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use onceward::operation::{Events, ReadStream, Reply};
use onceward::{Error, Json, Millis};
use onceward_core::RunId;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::problem::Problem;
use crate::request::{Shared, refusal};
use crate::routes::read_query;

pub(crate) const STREAM: &str = "/v1/runs/{id}/stream";
pub(crate) const EVENTS: &str = "/v1/events";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Query {
    /// Where to go on from, unless `Last-Event-ID` says. By default a stream's start, or the latest lifecycle event.
    cursor: Option<u64>,
    /// Whether a stream stays open while its run waits for somebody.
    follow: Option<bool>,
}

struct Feed {
    shared: Arc<Shared>,
    head: Parts,
    run: Option<RunId>,
    cursor: Option<u64>,
    follow: bool,
    is_over: bool,
}

/// Answers with the stream of `run`, or else with lifecycle events.
pub(crate) async fn open(shared: Arc<Shared>, run: Option<String>, head: Parts) -> Response {
    let opened = async {
        shared.admit(&head.headers).await?;
        let Query { cursor, follow } = read_query(head.uri.query().unwrap_or_default()).map_err(refusal)?;
        let last = head.headers.get("last-event-id").map(|id| id.to_str().ok()?.parse().ok());
        let last =
            last.map(|id| id.ok_or_else(|| refusal(Error::Invalid("the Last-Event-ID is not a cursor".to_owned()))));
        let run = run.map(|id| RunId::new(&id, shared.host.limits())).transpose().map_err(refusal)?;
        let (cursor, follow) = (last.transpose()?.or(cursor), follow == Some(true));
        let mut feed = Feed { shared: Arc::clone(&shared), head, run, cursor, follow, is_over: false };
        let first = feed.next(Millis(0)).await?;
        let more = futures_util::stream::unfold((feed, Some(first)), async |(mut feed, ready)| {
            let text = match ready {
                Some(text) => text,
                None if feed.is_over || *feed.shared.stopping.borrow() => return None,
                // The client comes back by itself, and then hears what is wrong.
                None => feed.next(Millis(1_000)).await.ok()?,
            };
            Some((Ok::<_, Infallible>(text), (feed, None)))
        });
        let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
        Ok::<_, Box<Problem>>((headers, Body::from_stream(more)).into_response())
    };
    shared.stamp(opened.await.unwrap_or_else(|problem| problem.guided(None).into_response()))
}

/// JSON has no line break outside its strings, and escapes those inside.
fn event(kind: &str, cursor: u64, data: &Json) -> String {
    format!("event: {kind}\nid: {cursor}\ndata: {data}\n\n")
}

impl Feed {
    /// The key is checked each time, so that a revocation ends the feed.
    async fn next(&mut self, wait: Millis) -> Result<String, Box<Problem>> {
        let session = self.shared.authenticate(&self.head.headers).await?;
        let operation = match self.run.clone() {
            Some(run) => ReadStream { run, cursor: self.cursor.unwrap_or(0), wait }.into(),
            None => Events { cursor: self.cursor, wait }.into(),
        };
        let mut text = String::new();
        let cursor = match session.execute(operation, None).await.map_err(refusal)?.0 {
            Reply::ReadStream(page) => {
                for chunk in &page.chunks {
                    let kind = if chunk.superseded { "superseded" } else { "chunk" };
                    text += &event(kind, chunk.cursor, &chunk.plain().map_err(refusal)?);
                }
                self.is_over = page.ended || (page.resting && !self.follow);
                if self.is_over {
                    text += &event("end", page.cursor, &json!({"ended": page.ended}));
                } else if page.resting {
                    tokio::time::sleep(Millis(100).min(wait).into()).await;
                }
                page.cursor
            }
            Reply::Events(page) => {
                text.extend(page.events.iter().map(|it| event(&it.notice.kind, it.cursor, &json!(it))));
                page.cursor
            }
            _ => return Err(refusal(Error::internal("the engine replied to another operation"))),
        };
        self.cursor = Some(cursor);
        // This keeps the connection alive, and gives a client that has seen no event yet a place to come back to.
        Ok(if text.is_empty() { format!("id: {cursor}\n\n") } else { text })
    }
}
