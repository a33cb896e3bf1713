//! JSON-RPC over HTTP. A node's URL often holds a key, so no message here has it.

use std::time::Duration;

use onceward::{Error, Json, Result};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::refusal::Refusal;

/// How long one request may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REPLY_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Node {
    http: reqwest::Client,
    url: Url,
}

/// Why a request has no result.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Trouble {
    #[error("the node could not be asked for {0}: {1}")]
    Silent(&'static str, String),
    #[error("the node refused {0}: {message:.300}", message = .1.message)]
    Refused(&'static str, Refusal),
}

#[derive(Deserialize)]
struct Reply {
    error: Option<Refusal>,
    #[serde(flatten)]
    rest: serde_json::Map<String, Json>,
}

impl Node {
    pub(crate) fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::Invalid("a node's URL must begin with http:// or https://".to_owned()))?;
        let http = reqwest::Client::builder().redirect(redirect::Policy::none()).timeout(PATIENCE);
        let http = onceward::http::suited(http, &url).build();
        Ok(Self { http: http.map_err(|error| Error::Invalid(onceward::http::cause(&error.without_url())))?, url })
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, method: &'static str, params: Json) -> Result<T, Trouble> {
        let silent = |why: &dyn std::fmt::Display| Trouble::Silent(method, why.to_string());
        let lost = |error: reqwest::Error| silent(&onceward::http::cause(&error.without_url()));
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();
        let post = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(request);
        let (mut response, mut body) = (post.send().await.map_err(lost)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(lost)? {
            body.extend(chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(silent(&"its reply is too long"));
            }
        }
        let (status, reply) = (response.status(), serde_json::from_slice::<Reply>(&body));
        match reply {
            Ok(Reply { error: Some(refusal), .. }) => Err(Trouble::Refused(method, self.discreet(refusal))),
            // A null result says that there is no such thing, so a reply that merely lacks one must not pass for it.
            Ok(Reply { rest, .. }) if status.is_success() && rest.contains_key("result") => {
                T::deserialize(&rest["result"]).map_err(|_| silent(&"its result is not of the expected form"))
            }
            _ => Err(silent(&format_args!("it answered {status}, and not in JSON-RPC"))),
        }
    }

    /// Some providers quote the key that they were given.
    fn discreet(&self, Refusal { code, mut message }: Refusal) -> Refusal {
        let parts = self.url.path().split('/').chain(self.url.query().unwrap_or_default().split(['&', '=']));
        let others =
            [self.url.path(), self.url.username()].into_iter().chain(self.url.password()).chain(self.url.domain());
        for secret in others.chain(parts).filter(|part| part.len() >= 8) {
            message = message.replace(secret, "…");
        }
        Refusal { code, message }
    }
}
