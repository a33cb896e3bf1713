//! One attempt at one streamed request.

use std::time::Duration;

use futures_util::StreamExt;
use onceward::{Json, Tokens, Usage, http};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, RETRY_AFTER};
use reqwest::{Response, Url, redirect};
use sse_stream::SseStream;

use super::{Api, Assembly, Model, Reply, anthropic, openai};

/// How long a model may send nothing.
const SILENCE: Duration = Duration::from_secs(600);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_STREAM_BYTES: usize = 256 << 20;

/// Why there is no reply.
pub(crate) struct Trouble {
    pub(crate) why: String,
    /// Whether the same request may yet succeed.
    pub(crate) may_pass: bool,
    pub(crate) retry_after: Option<Duration>,
    /// Whether the provider has certainly not charged for it.
    pub(crate) is_free: bool,
}

impl Trouble {
    fn broken(why: impl std::fmt::Display) -> Self {
        Self {
            why: format!("the model's reply broke off: {why:.1000}"),
            may_pass: true,
            retry_after: None,
            is_free: false,
        }
    }

    async fn refused(mut response: Response) -> Self {
        let (status, retry_after) = (response.status(), retry_after(response.headers()));
        let start = response.chunk().await.ok().flatten().unwrap_or_default();
        let why = format!("the model's server answered {status}: {:.1000}", String::from_utf8_lossy(&start).trim());
        Self {
            why,
            may_pass: status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429),
            retry_after,
            is_free: true,
        }
    }
}

impl Model {
    /// A redirect is not followed, as that could take the key to another host.
    pub(crate) fn client(url: &Url) -> reqwest::Result<reqwest::Client> {
        let client = reqwest::Client::builder().redirect(redirect::Policy::none());
        http::suited(client.connect_timeout(Duration::from_secs(30)).read_timeout(SILENCE), url).build()
    }

    /// Sends `body`, and hands `show` the text as it comes. Only a stream that has properly ended makes a reply.
    pub(crate) async fn ask(&self, body: &str, mut show: impl FnMut(&str)) -> Result<(Reply, Usage), Trouble> {
        let mut assembly: Box<dyn Assembly> = match self.api {
            Api::OpenAi => Box::<openai::Parts>::default(),
            Api::Anthropic => Box::<anthropic::Parts>::default(),
        };
        let mut received = 0;
        let bytes = self.send(body).await?.bytes_stream().take_while(|chunk| {
            received += chunk.as_ref().map_or(0, |chunk| chunk.len());
            std::future::ready(received <= MAX_STREAM_BYTES)
        });
        let mut events =
            std::pin::pin!(SseStream::from_bytes_stream(bytes.map(|it| it.map_err(reqwest::Error::without_url))));
        while let Some(event) = events.next().await {
            let Some(data) = event.map_err(Trouble::broken)?.data.filter(|data| !data.trim().is_empty()) else {
                continue;
            };
            if data.trim() == "[DONE]" {
                break;
            }
            let event: Json = serde_json::from_str(&data).map_err(Trouble::broken)?;
            if !event["error"].is_null() {
                return Err(Trouble::broken(event["error"].to_string()));
            }
            Some(assembly.take(&event)).filter(|text| !text.is_empty()).inspect(|text| show(text));
        }
        let (reply, mut tokens) = assembly.finish().ok_or_else(|| Trouble::broken("its stream has no proper end"))?;
        if tokens == Tokens::default() {
            // A server that does not count must not be free.
            (tokens.input, tokens.output) = (body.len() as u64 / 3, reply.message.to_string().len() as u64 / 3);
        }
        Ok((Reply { tokens: tokens.input.saturating_add(tokens.output), ..reply }, self.usage(tokens)))
    }

    async fn send(&self, body: &str) -> Result<Response, Trouble> {
        let (route, key_header) = match self.api {
            Api::OpenAi => ("chat/completions", AUTHORIZATION.as_str()),
            Api::Anthropic => ("messages", "x-api-key"),
        };
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/')));
        let mut request = self.http.post(url).header(CONTENT_TYPE, "application/json").body(body.to_owned());
        if self.api == Api::Anthropic {
            request = request.header("anthropic-version", anthropic::VERSION);
        }
        match self.key.iter().fold(request, |request, key| request.header(key_header, key)).send().await {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(Trouble::refused(response).await),
            Err(error) => {
                let (is_free, place) = (error.is_connect(), self.url.origin().ascii_serialization());
                let why = format!("the model at {place} did not answer: {}", http::cause(&error.without_url()));
                Err(Trouble { why, may_pass: true, retry_after: None, is_free })
            }
        }
    }
}

/// It is a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until =
        || Some(jiff::fmt::rfc2822::parse(text).ok()?.timestamp().duration_since(jiff::Timestamp::now()).as_secs_f64());
    Duration::try_from_secs_f64(text.parse().ok().or_else(until)?).ok().map(|span| span.min(MAX_RETRY_AFTER))
}
