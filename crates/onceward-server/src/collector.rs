//! Sending spans to an OpenTelemetry collector, as OTLP's JSON over HTTP.
//!
//! | The collector | So, as OTLP's specification says |
//! |---|---|
//! | Answers 2xx | The batch is done, even if the reply says that some of its spans were rejected |
//! | Answers 429, 502, 503 or 504, or does not answer | The batch is sent again, no sooner than `Retry-After` says |
//! | Answers anything else | The batch is dropped |

use std::time::Duration;

use onceward::{Error, Json, Millis, Result, http};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Response, Url};
use serde_json::json;

use crate::problem::log;

const SPANS_AT_ONCE: usize = 256;
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Where to send spans.
#[derive(Clone)]
pub struct Collector {
    url: Url,
    http: reqwest::Client,
    /// What the headers hold, which a collector may quote when it refuses them.
    secrets: Vec<String>,
    pub(crate) payloads: bool,
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Collector").finish_non_exhaustive()
    }
}

impl Collector {
    /// `headers` is written as in `OTEL_EXPORTER_OTLP_HEADERS`. With `payloads`, spans have arguments and results.
    pub fn new(endpoint: &str, headers: &str, payloads: bool) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(why.to_owned());
        let base = endpoint.trim_end_matches('/').trim_end_matches("/v1/traces");
        let url = Url::parse(&format!("{base}/v1/traces")).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| invalid("the collector's address must be like http://127.0.0.1:4318"))?;
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let value: Vec<u8> = percent_encoding::percent_decode_str(value.trim()).collect();
            Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value).ok()?))
        };
        let headers: Option<HeaderMap> = headers.split(',').filter(|it| !it.trim().is_empty()).map(header).collect();
        let headers =
            headers.ok_or_else(|| invalid("OTEL_EXPORTER_OTLP_HEADERS must be like name=value,name=value"))?;
        let words = headers.values().filter_map(|value| value.to_str().ok()).flat_map(str::split_whitespace);
        let secrets = words.filter(|word| word.len() >= 8).map(str::to_owned).collect();
        let http = reqwest::Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
        let http = http::suited(http.timeout(Duration::from_secs(10)), &url).build();
        Ok(Self { url, http: http.map_err(|error| invalid(&http::cause(&error)))?, secrets, payloads })
    }

    /// Returns once the collector has taken each span, or has refused it for good. Each batch is retried by itself, so
    /// that one which was answered is not sent again.
    pub(crate) async fn post(&self, spans: &[Json]) {
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or("onceward".to_owned());
        let resource = json!({"attributes": [{"key": "service.name", "value": {"stringValue": service}}]});
        for spans in spans.chunks(SPANS_AT_ONCE) {
            let scope = json!({"scope": {"name": "onceward", "version": env!("CARGO_PKG_VERSION")}, "spans": spans});
            let body = json!({"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}).to_string();
            let mut failures = 0;
            while let Err(asked) = self.attempt(&body, spans.len()).await {
                failures += 1;
                let pause = Duration::from(Millis(500).backoff(failures));
                // OTLP asks for jitter, so that a collector's clients do not all come back at once.
                let jitter = pause.mul_f64(f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX) / 4.0);
                tokio::time::sleep(pause.max(asked) + jitter).await;
            }
        }
    }

    /// Sends a batch of `count` spans once. If it is to be sent again, the error is how long the collector asks us to wait.
    async fn attempt(&self, body: &str, count: usize) -> Result<(), Duration> {
        let request = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(body.to_owned());
        let response = request.send().await.map_err(|error| {
            self.report("did not answer, and will be asked again", &http::cause(&error.without_url()));
            Duration::ZERO
        })?;
        let (status, asked) = (response.status(), http::retry_after(response.headers(), MAX_RETRY_AFTER));
        let reply = read(response).await;
        let why = reply["message"].as_str().unwrap_or_default();
        if matches!(status.as_u16(), 429 | 502 | 503 | 504) {
            self.report(&format!("answered {status}, and will be asked again"), why);
            return Err(asked.unwrap_or_default());
        } else if !status.is_success() {
            self.report(&format!("answered {status}, so {count} spans are dropped"), why);
            return Ok(());
        }
        // Protobuf's JSON may have a 64-bit number as a string.
        let (rejected, why) = (&reply["partialSuccess"]["rejectedSpans"], &reply["partialSuccess"]["errorMessage"]);
        match (rejected.as_u64().or_else(|| rejected.as_str()?.parse().ok()), why.as_str().unwrap_or_default()) {
            (None | Some(0), "") => {}
            (None | Some(0), advice) => self.report("took every span, with a remark", advice),
            (Some(rejected), why) => self.report(&format!("rejected {rejected} of {count} spans"), why),
        }
        Ok(())
    }

    fn report(&self, what: &str, why: &str) {
        let why = self.secrets.iter().fold(why.to_owned(), |why, secret| why.replace(secret, "***"));
        let colon = if why.is_empty() { "" } else { ": " };
        log(&Error::Invalid(format!("the collector {what}{colon}{why:.500}")));
    }
}

/// The reply's JSON, or null if it has none. The status alone decides what is done.
async fn read(mut response: Response) -> Json {
    let mut body = Vec::new();
    while body.len() <= MAX_REPLY_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend(chunk);
    }
    serde_json::from_slice(&body).unwrap_or_default()
}
