//! One request, from its key to its reply.

use std::num::NonZeroU32;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use governor::RateLimiter;
use governor::clock::DefaultClock;
use governor::state::keyed::HashMapStateStore;
use onceward::Error;
use onceward::host::{Host, Requester, Session};
use onceward::operation::{Edit, Fork, Reply, Request as _, wire};
use onceward_core::RecordId;
use onceward_core::access::Right;
use onceward_core::record::MAX_BYTES;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::body::{Bodies, Limit};
use crate::problem::Problem;
use crate::readers::Readers;
use crate::routes::Route;

pub(crate) const IDEMPOTENCY_KEY: &str = "Idempotency-Key";
pub(crate) const REPLAYED: &str = "x-idempotency-replayed";
/// The limit on a body that holds none of a run's values.
pub(crate) const FIXED_LIMIT: Limit = Limit(MAX_BYTES, "which is fixed");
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
    pub(crate) readers: Readers,
    pub(crate) bodies: Bodies,
    pub(crate) stopping: tokio::sync::watch::Sender<bool>,
    pub(crate) timings: Timings,
    pub(crate) throttle: RateLimiter<Requester, HashMapStateStore<Requester>, DefaultClock>,
}

impl Shared {
    /// `name` is the one in the path, if there is one.
    pub(crate) async fn answer(&self, route: &Route, name: String, request: Request) -> Response {
        let (head, body) = request.into_parts();
        if route.row.is_for_readers() {
            let answered = self.answer_reader(route, &head.headers, body).await;
            return self.stamp(answered.unwrap_or_else(|problem| problem.into_response()));
        }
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

    pub(crate) async fn admit(&self, headers: &HeaderMap) -> Result<Session, Box<Problem>> {
        let session = self.host.authenticate(api_key(headers)?).await.map_err(refusal)?;
        let requester = session.requester();
        self.count_request(&requester)?;
        Ok(match self.readers.enter_as(&requester)? {
            Some(place) => session.keeping(place),
            None => session,
        })
    }

    pub(crate) fn count_request(&self, requester: &Requester) -> Result<(), Box<Problem>> {
        self.throttle.check_key(requester).map_err(|_| {
            let what = if matches!(requester, Requester::Key(_)) { "key" } else { "token" };
            let detail =
                format!("this {what} is over its limit of {} requests a second; try again in a second", self.rate);
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", detail).into()
        })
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
        session.check(route.row).map_err(refusal)?;
        let limit = match route.row.right {
            _ if !route.is_raw() || matches!(session.requester(), Requester::Token(_)) => FIXED_LIMIT,
            // The engine holds these to the limit of a record, but only once it has parsed them.
            Right::Work | Right::ReadRecords => Limit(4 * MAX_BYTES, FIXED_LIMIT.1),
            _ => Limit(self.host.limits().entry_bytes(), "three times ONCEWARD_MAX_PAYLOAD_BYTES, and 1 MiB"),
        };
        let (input, _room) = match route.body {
            Some(_) => self.bodies.read(&head.headers, body, limit).await?,
            None => (head.uri.query().unwrap_or_default().to_owned(), None),
        };
        // Their patches are parsed with the request.
        if [Edit::ROW.name, Fork::ROW.name].contains(&route.row.name) {
            self.host.limits().check_parts_of_text("the request", &input).map_err(refusal)?;
        }
        let operation = (route.parse)(name, &input).map_err(refusal)?;
        drop(input);
        let key = head.headers.get(IDEMPOTENCY_KEY).map(|key| key.to_str());
        let unreadable = |_| refusal(Error::Invalid(format!("the {IDEMPOTENCY_KEY} must be printable ASCII")));
        let key = key.transpose().map_err(unreadable)?;
        let (reply, replayed) = session.execute(operation, key).await.map_err(refusal)?;
        let mut response = success(route, &reply)?;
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

pub(crate) fn api_key(headers: &HeaderMap) -> Result<&str, Box<Problem>> {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let key = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    let missing =
        || Error::Unauthorized("send your API key or token in the header `Authorization: Bearer KEY`".to_owned());
    key.ok_or_else(|| refusal(missing()))
}

pub(crate) fn success(route: &Route, reply: &Reply) -> Result<Response, Box<Problem>> {
    Ok((route.success, [(CONTENT_TYPE, "application/json")], wire::body(reply).map_err(refusal)?).into_response())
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
