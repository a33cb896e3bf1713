//! The sites whose pages may call the API from a browser (CORS).

use std::str::FromStr;
use std::time::Duration;

use axum::http::header::RETRY_AFTER;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method};
use onceward::Error;
use onceward::operation::wire::TIME_HEADER;
use reqwest::Url;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::request::REPLAYED;

/// How long a browser may keep the answer to a preflight request.
const PREFLIGHT_KEPT: Duration = Duration::from_secs(600);

/// A site, as browsers name it: `https://app.example` or `http://localhost:3000`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refusal = |why: &str| Error::Invalid(format!("{why}; name each site, as in https://app.example"));
        if text.contains('*') {
            return Err(refusal("an origin cannot have a wildcard"));
        }
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && !text.contains(','));
        let url = url.ok_or_else(|| refusal("an origin is http:// or https://, one host, and perhaps a port"))?;
        let origin = url.origin().ascii_serialization();
        match url.as_str().strip_prefix(&origin) {
            Some("/") => Ok(Self(origin)),
            _ => Err(refusal("an origin has no path, query or password, as browsers trust a site as a whole")),
        }
    }
}

/// Opens the API to `origins`, and nothing else: the console goes by a cookie, which no other site may use.
pub(crate) fn layer(origins: Vec<Origin>) -> CorsLayer {
    let is_allowed = move |origin: &HeaderValue, head: &Parts| {
        head.uri.path().starts_with("/v1/") && origins.iter().any(|allowed| allowed.0.as_bytes() == origin.as_bytes())
    };
    let own = [REPLAYED, TIME_HEADER, "x-vercel-ai-ui-message-stream"].map(HeaderName::from_static);
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST])
        // Clients add headers of their own, such as `user-agent` and `traceparent`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(own.into_iter().chain([RETRY_AFTER]).collect::<Vec<_>>())
        .max_age(PREFLIGHT_KEPT)
}
