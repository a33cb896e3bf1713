//! What all our HTTP clients have in common.

use std::error::Error as _;

use reqwest::Url;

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
