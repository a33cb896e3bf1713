//! One request, from its key to its reply.

use std::num::NonZeroU32;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use governor::RateLimiter;
use governor::clock::DefaultClock;
use governor::state::keyed::HashMapStateStore;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use onceward::Error;
use onceward::host::{Host, Session};
use onceward::operation::wire;
use onceward_core::RecordId;
use onceward_core::record::MAX_BYTES;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::problem::Problem;
use crate::routes::Route;

pub(crate) const IDEMPOTENCY_KEY: &str = "Idempotency-Key";
pub(crate) const REPLAYED: &str = "x-idempotency-replayed";
/// How long a body may take to arrive.
const UPLOAD: Duration = Duration::from_secs(120);
/// How long a health check waits for the store.
const PROBE: Duration = Duration::from_secs(2);

pub(crate) type Labels = Vec<(&'static str, String)>;

/// How long requests have taken.
pub(crate) struct Timings(pub(crate) Family<Labels, Histogram>);

impl Default for Timings {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))))
    }
}

pub(crate) struct Shared {
    pub(crate) host: Host,
    pub(crate) rate: NonZeroU32,
    pub(crate) stopping: tokio::sync::watch::Sender<bool>,
    pub(crate) timings: Timings,
    pub(crate) throttle: RateLimiter<String, HashMapStateStore<String>, DefaultClock>,
}

impl Shared {
    /// `name` is the one in the path, if there is one.
    pub(crate) async fn answer(&self, route: &Route, name: String, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let session = self.admit(&head.headers).await;
        let (session, outcome) = match session {
            Ok(session) => (Some(session.clone()), self.carry_out(&session, route, name, &head, body).await),
            Err(problem) => (None, Err(problem)),
        };
        self.stamp(match outcome {
            Ok(response) => response,
            Err(problem) if route.is_raw() => problem.into_response(),
            Err(problem) => guide(*problem, session, &head).await,
        })
    }

    /// Answers a request that has no route, or a route with no such method.
    pub(crate) async fn lost(&self, request: Request, has_route: bool) -> Response {
        let (head, _) = request.into_parts();
        let problem = match has_route {
            true => Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "invalid",
                format!("this path takes no {:.16}", head.method.as_str()),
            ),
            false => Problem::new(StatusCode::NOT_FOUND, "not_found", "there is no such path"),
        };
        self.stamp(guide(problem, self.admit(&head.headers).await.ok(), &head).await)
    }

    /// Whether the store answers.
    pub(crate) async fn health(&self) -> Response {
        match tokio::time::timeout(PROBE, self.host.authenticate("")).await {
            Ok(Ok(_) | Err(Error::Unauthorized(_))) => "ok\n".into_response(),
            _ => Problem::new(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", "the store does not answer")
                .into_response(),
        }
    }

    pub(crate) async fn authenticate(&self, headers: &HeaderMap) -> Result<Session, Box<Problem>> {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let key = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let missing = Error::Unauthorized("send your API key in the header `Authorization: Bearer KEY`".to_owned());
        self.host.authenticate(key.ok_or(missing).map_err(refusal)?).await.map_err(refusal)
    }

    pub(crate) async fn admit(&self, headers: &HeaderMap) -> Result<Session, Box<Problem>> {
        let session = self.authenticate(headers).await?;
        if self.throttle.check_key(&session.caller().name).is_err() {
            let detail =
                format!("this key is over its limit of {} requests a second; try again in a second", self.rate);
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", detail).into());
        }
        Ok(session)
    }

    async fn carry_out(
        &self,
        session: &Session,
        route: &Route,
        name: String,
        head: &Parts,
        body: Body,
    ) -> Result<Response, Box<Problem>> {
        // Before the body is read, so that only a caller who may send a large one can.
        session.caller().check(route.row.right, route.row.name).map_err(refusal)?;
        let limit = if route.is_raw() { self.host.limits().entry_bytes() } else { MAX_BYTES };
        let input = match route.body {
            Some(_) => read(&head.headers, body, limit).await?,
            None => head.uri.query().unwrap_or_default().to_owned(),
        };
        let operation = (route.parse)(name, &input).map_err(refusal)?;
        let key = head.headers.get(IDEMPOTENCY_KEY).map(|key| key.to_str());
        let unreadable = |_| refusal(Error::Invalid(format!("the {IDEMPOTENCY_KEY} must be printable ASCII")));
        let key = key.transpose().map_err(unreadable)?;
        let (reply, replayed) = session.execute(operation, key).await.map_err(refusal)?;
        let text = wire::body(&reply).map_err(refusal)?;
        let mut response = (route.success, [(CONTENT_TYPE, "application/json")], text).into_response();
        if replayed {
            response.headers_mut().insert(REPLAYED, HeaderValue::from_static("true"));
        }
        Ok(response)
    }

    pub(crate) fn stamp(&self, mut response: Response) -> Response {
        let headers = response.headers_mut();
        headers.insert(wire::TIME_HEADER, self.host.now().0.into());
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

pub(crate) fn refusal(error: Error) -> Box<Problem> {
    Box::new(error.into())
}

async fn guide(problem: Problem, session: Option<Session>, head: &Parts) -> Response {
    let record = head.uri.path().strip_prefix("/v1/records/").and_then(|rest| rest.split('/').next());
    let outlook = match session {
        Some(session) => session.outlook(record.map(|id| RecordId(id.to_owned())).as_ref()).await.ok(),
        None => None,
    };
    problem.guided(outlook).into_response()
}

/// Reads a JSON object. No body at all is an empty one, and the stated content type is not minded.
async fn read(headers: &HeaderMap, body: Body, limit: usize) -> Result<String, Box<Problem>> {
    let too_large = || {
        let detail = format!("the body is over the limit of {limit} bytes; keep large data elsewhere, and refer to it");
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
    };
    if headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<u64>().ok()) > Some(limit as u64) {
        return Err(too_large().into());
    }
    let bytes = match tokio::time::timeout(UPLOAD, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large().into()),
        _ => return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "invalid", "the body did not arrive whole").into()),
    };
    let invalid = |why: &str| refusal(Error::Invalid(format!("the body must be {why}")));
    let text = str::from_utf8(&bytes).map_err(|_| invalid("UTF-8"))?.trim_start_matches('\u{feff}').trim_ascii();
    match text.chars().next() {
        None => Ok("{}".to_owned()),
        Some('{') => Ok(text.to_owned()),
        Some(_) => Err(invalid("a JSON object")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read_up_to_16(headers: &HeaderMap, bytes: &'static [u8]) -> Result<String, u16> {
        read(headers, Body::from(bytes), 16).await.map_err(|problem| problem.status().as_u16())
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
}
