//! What all our HTTP clients have in common.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use reqwest::Url;
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// Sets a client up for requests to `url`.
pub fn suited(mut http: reqwest::ClientBuilder, url: &Url) -> reqwest::ClientBuilder {
    if url.scheme() == "http" {
        // Reading the system's certificates is slow, and fails where there are none.
        http = http.tls_certs_only([]);
    }
    if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) { http.no_proxy() } else { http }
}

/// The innermost reason, which is the one that says something.
pub fn cause(error: &reqwest::Error) -> String {
    std::iter::successors(error.source(), |error| (*error).source())
        .last()
        .map_or(error.to_string(), ToString::to_string)
}

/// How long a reply's `Retry-After` asks us to wait, up to `most`. The header is a number of seconds, or a date.
pub fn retry_after(headers: &HeaderMap, most: Duration) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let asked = match text.parse::<f64>() {
        Ok(seconds) if seconds.is_finite() && seconds >= 0.0 => Duration::try_from_secs_f64(seconds).unwrap_or(most),
        _ => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default(),
    };
    Some(asked.min(most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_any_of_https_three_forms_of_date() {
        for (text, seconds) in [
            ("7", Some(7.0)),
            ("0.5", Some(0.5)),
            ("99999999999999999999999", Some(60.0)),
            ("Fri, 31 Dec 2100 23:59:59 GMT", Some(60.0)),
            ("Sunday, 06-Nov-94 08:49:37 GMT", Some(0.0)),
            ("Sun Nov  6 08:49:37 1994", Some(0.0)),
            ("-1", None),
            ("NaN", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, reqwest::header::HeaderValue::from_static(text))]);
            assert_eq!(retry_after(&headers, Duration::from_secs(60)), seconds.map(Duration::from_secs_f64), "{text}");
        }
    }
}
