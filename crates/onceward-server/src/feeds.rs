//! Runs' streams and lifecycle events, as server-sent events. Each event's id is the cursor to go on from, so a browser
//! that reconnects misses nothing and sees nothing twice.

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use onceward::host::Reader;
use onceward::operation::{Events, ReadStream, Reply};
use onceward::{Error, Millis};
use onceward_core::RunId;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use crate::problem::Problem;
use crate::request::{Shared, refusal};
use crate::routes::read_query;

pub(crate) const STREAM: &str = "/v1/runs/{id}/stream";
pub(crate) const EVENTS: &str = "/v1/events";
/// How long a feed may be silent. Proxies cut a connection that is so for much longer.
const KEEP_ALIVE: Millis = Millis(15_000);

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
    /// Its key is checked while it waits, so a revocation ends the feed.
    reader: Reader,
    _place: OwnedSemaphorePermit,
    run: Option<RunId>,
    cursor: Option<u64>,
    follow: bool,
    is_over: bool,
}

/// Answers with the stream of `run`, or else with lifecycle events.
pub(crate) async fn open(shared: Arc<Shared>, run: Option<String>, head: Parts) -> Response {
    let opened = async {
        let reader = shared.admit_reader(&head.headers).await?;
        let Query { cursor, follow } = read_query(head.uri.query().unwrap_or_default()).map_err(refusal)?;
        let last = head.headers.get("last-event-id").map(|id| id.to_str().ok()?.parse().ok());
        let last =
            last.map(|id| id.ok_or_else(|| refusal(Error::Invalid("the Last-Event-ID is not a cursor".to_owned()))));
        let run = run.map(|id| RunId::new(&id, shared.host.limits())).transpose().map_err(refusal)?;
        let (cursor, follow) = (last.transpose()?.or(cursor), follow == Some(true));
        let _place = shared.readers.enter()?;
        let mut feed = Feed { shared: Arc::clone(&shared), reader, _place, run, cursor, follow, is_over: false };
        let first = feed.next(Millis(0)).await?;
        let more = futures_util::stream::unfold((feed, Some(first)), async |(mut feed, ready)| {
            let text = match ready {
                Some(text) => text,
                None if feed.is_over => return None,
                // The client comes back by itself, and then hears what is wrong.
                None => feed.next(KEEP_ALIVE).await.ok()?,
            };
            Some((Ok::<_, Infallible>(text), (feed, None)))
        });
        let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
        Ok::<_, Box<Problem>>((headers, Body::from_stream(more)).into_response())
    };
    let opened = shared.unless_revoked(&head.headers, opened.await).await;
    shared.stamp(opened.unwrap_or_else(|problem| problem.guided(None).into_response()))
}

/// JSON has no line break outside its strings, and escapes those inside.
fn add_event(text: &mut String, kind: &str, cursor: u64, data: impl Display) {
    write!(text, "event: {kind}\nid: {cursor}\ndata: {data}\n\n").ok();
}

impl Feed {
    async fn next(&mut self, wait: Millis) -> Result<String, Box<Problem>> {
        let operation = match self.run.clone() {
            Some(run) => ReadStream { run, cursor: self.cursor.unwrap_or(0), wait, follow: Some(self.follow) }.into(),
            None => Events { cursor: self.cursor, wait }.into(),
        };
        let mut text = String::new();
        let cursor = match self.shared.wait(&self.reader, operation).await? {
            Reply::ReadStream(page) => {
                for chunk in &page.chunks {
                    let kind = if chunk.superseded { "superseded" } else { "chunk" };
                    add_event(&mut text, kind, chunk.cursor, chunk.plain_line().map_err(refusal)?);
                }
                self.is_over = page.ended || (page.resting && !self.follow);
                if self.is_over {
                    add_event(&mut text, "end", page.cursor, json!({"ended": page.ended}));
                }
                page.cursor
            }
            Reply::Events(page) => {
                page.events.iter().for_each(|it| add_event(&mut text, &it.notice.kind, it.cursor, json!(it)));
                page.cursor
            }
            _ => return Err(refusal(Error::internal("the engine replied to another operation"))),
        };
        self.cursor = Some(cursor);
        // This keeps the connection alive, and gives a client that has seen no event yet a place to come back to.
        Ok(if text.is_empty() { format!("id: {cursor}\n\n") } else { text })
    }
}
