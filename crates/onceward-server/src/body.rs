//! Reading requests' bodies, with a bound on each and on all of them together.
//!
//! A large body needs room in a budget of bytes, and keeps it until its request has been carried out. One that finds no
//! room waits its turn, unread. Small bodies need none, so a lease is renewed however full the server is. The
//! bearers of tokens are strangers, so they have a budget of their own, and cannot keep a worker's reports waiting.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use onceward::Error;
use onceward::host::is_token;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

use crate::problem::Problem;
use crate::request::{api_key, refusal};

/// A body up to this size needs no room.
const SMALL_BYTES: usize = 64 << 10;
/// How long a body may take to arrive.
const UPLOAD: Duration = Duration::from_secs(120);
/// How long a request waits for room before it is told to try again.
const TURN: Duration = Duration::from_secs(20);

/// The most bytes that a route takes, and what its caller is told about that limit.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub(crate) usize, pub(crate) &'static str);

pub(crate) struct Bodies {
    for_keys: Budget,
    for_tokens: Budget,
}

struct Budget {
    room: Semaphore,
    bytes: u32,
}

/// A body's room in the budget, until this is dropped.
pub(crate) type Room<'a> = Option<SemaphorePermit<'a>>;

impl Bodies {
    pub(crate) fn new(bytes: u32) -> Self {
        let budget = |bytes: u32| Budget { room: Semaphore::new(bytes as usize), bytes };
        Self { for_keys: budget(bytes), for_tokens: budget(bytes.div_ceil(4)) }
    }

    /// Reads a JSON object. No body at all is an empty one, and the stated content type is not minded.
    pub(crate) async fn read(
        &self,
        headers: &HeaderMap,
        mut body: Body,
        limit: Limit,
    ) -> Result<(String, Room<'_>), Box<Problem>> {
        let stated = headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<u64>().ok());
        let stated = stated.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let budget = if api_key(headers).is_ok_and(is_token) { &self.for_tokens } else { &self.for_keys };
        match budget.collect(&mut body, stated, limit).await {
            Ok((bytes, room)) => Ok((as_object(bytes)?, room)),
            Err(problem) => {
                // A client that is still sending would otherwise find its connection cut, and never hear why.
                tokio::spawn(timeout(TURN, async move { while let Some(Ok(_)) = body.frame().await {} }));
                Err(problem)
            }
        }
    }
}

impl Budget {
    async fn collect(
        &self,
        body: &mut Body,
        stated: Option<usize>,
        Limit(limit, setting): Limit,
    ) -> Result<(Vec<u8>, Room<'_>), Box<Problem>> {
        let (mut bytes, mut room, mut deadline) = (Vec::new(), None, Instant::now() + UPLOAD);
        loop {
            let expected = stated.unwrap_or(0).max(bytes.len());
            if expected > limit {
                let detail = format!(
                    "the body is over the limit of {limit} bytes ({setting}); keep large data elsewhere, and refer to it"
                );
                return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail).into());
            }
            if expected > SMALL_BYTES && room.is_none() {
                room = Some(self.wait_for_room(stated.unwrap_or(limit)).await?);
                bytes.reserve_exact(expected - bytes.len());
                deadline = Instant::now() + UPLOAD;
            }
            match timeout_at(deadline, body.frame()).await {
                Ok(Some(Ok(frame))) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Ok(None) => return Ok((bytes, room)),
                Ok(Some(Err(_))) | Err(_) => {
                    let detail = "the body did not arrive whole";
                    return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "invalid", detail).into());
                }
            }
        }
    }

    /// A body that is larger than the whole budget takes all of it, and so is handled alone.
    async fn wait_for_room(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Box<Problem>> {
        let wanted = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.bytes);
        timeout(TURN, self.room.acquire_many(wanted)).await.ok().and_then(Result::ok).ok_or_else(|| {
            let detail = format!(
                "the server is busy with {} bytes of other requests (--body-bytes); try again in a second",
                self.bytes
            );
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, "busy", detail).into()
        })
    }
}

fn as_object(bytes: Vec<u8>) -> Result<String, Box<Problem>> {
    let invalid = |why: &str| refusal(Error::Invalid(format!("the body must be {why}")));
    let mut text = String::from_utf8(bytes).map_err(|_| invalid("UTF-8"))?;
    text.truncate(text.trim_ascii_end().len());
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').trim_ascii_start().len());
    match text.chars().next() {
        None => Ok("{}".to_owned()),
        Some('{') => Ok(text),
        Some(_) => Err(invalid("a JSON object")),
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderValue;
    use axum::http::header::AUTHORIZATION;
    use futures_util::FutureExt;

    use super::*;

    async fn read_up_to_16(headers: &HeaderMap, bytes: &'static [u8]) -> Result<String, u16> {
        let bodies = Bodies::new(1);
        let read = bodies.read(headers, Body::from(bytes), Limit(16, "")).await;
        read.map(|(text, _)| text).map_err(|problem| problem.status().as_u16())
    }

    #[tokio::test]
    async fn no_body_is_an_empty_object_and_a_byte_order_mark_is_not_minded() {
        assert_eq!(read_up_to_16(&HeaderMap::new(), b" \n").await.as_deref(), Ok("{}"));
        assert_eq!(read_up_to_16(&HeaderMap::new(), b"\xef\xbb\xbf {\"a\":1}\n").await.as_deref(), Ok(r#"{"a":1}"#));
    }

    #[tokio::test]
    async fn a_body_that_is_not_an_object_in_utf8_is_refused() {
        for body in [b"[1]".as_slice(), b"a=1", b"{\"a\":\"\xff\"}"] {
            assert_eq!(read_up_to_16(&HeaderMap::new(), body).await, Err(422));
        }
    }

    #[tokio::test]
    async fn a_body_is_too_large_whether_it_says_so_or_only_turns_out_to_be() {
        let stated = HeaderMap::from_iter([(CONTENT_LENGTH, HeaderValue::from(17))]);
        assert_eq!(read_up_to_16(&stated, b"{}").await, Err(413));
        assert_eq!(read_up_to_16(&HeaderMap::new(), br#"{"a":"123456789"}"#).await, Err(413));
        assert!(read_up_to_16(&HeaderMap::new(), br#"{"a":"12345678"}"#).await.is_ok());
    }

    #[tokio::test]
    async fn a_large_body_waits_for_room_and_a_small_one_does_not() {
        let bodies = Bodies::new(250_000);
        let read = async |bytes: usize| {
            let stated = HeaderMap::from_iter([(CONTENT_LENGTH, HeaderValue::from(bytes))]);
            let body = Body::from(format!("{{{}}}", " ".repeat(bytes - 2)));
            bodies.read(&stated, body, Limit(1_000_000, "")).await.ok().unwrap()
        };
        let (first, second) = (read(100_000).await, read(100_000).await);
        let mut larger_than_the_budget = Box::pin(read(900_000));
        drop(first);
        assert!((&mut larger_than_the_budget).now_or_never().is_none());
        assert!(read(SMALL_BYTES).now_or_never().is_some());
        drop(second);
        assert_eq!(larger_than_the_budget.await.0.len(), 900_000);
    }

    #[tokio::test]
    async fn the_bodies_of_tokens_take_no_room_from_those_of_keys() {
        let bodies = Bodies::new(100_000);
        let read = async |credential: &'static str| {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, HeaderValue::from_static(credential))]);
            let body = Body::from(format!("{{{}}}", " ".repeat(90_000)));
            bodies.read(&headers, body, Limit(100_000, "")).await.ok().unwrap()
        };
        let _kept = read("Bearer owt_one").await;
        assert!(read("Bearer owt_two").now_or_never().is_none());
        assert!(read("Bearer owk_worker").now_or_never().is_some());
    }
}
