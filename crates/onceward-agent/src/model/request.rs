//! One attempt at one streamed request.

use std::time::Duration;

use futures_util::StreamExt;
use onceward::{Json, Tokens, Usage, http};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, RETRY_AFTER};
use reqwest::{Response, Url, redirect};
use sse_stream::SseStream;

use super::{Api, Assembly, Finish, Model, Reply, anthropic, chat, responses};

/// How long a model may send nothing.
const SILENCE: Duration = Duration::from_secs(600);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_STREAM_BYTES: usize = 256 << 20;
const MAX_ERROR_BYTES: usize = 16 << 10;
/// How providers say that a request does not fit in the model's context. They share no code for it.
const OVERFLOWS: [&str; 14] = [
    "context_length_exceeded",
    "maximum context length",
    "exceeds the context window",
    "input tokens exceed",
    "prompt is too long",
    "exceed context limit",
    "input is too long",
    "reduce the length of the messages",
    "exceeded max context length",
    "maximum prompt length",
    "maximum number of tokens allowed",
    "exceeds the available context size",
    "contextwindowexceedederror",
    "request_too_large",
];

/// Why there is no reply.
pub(crate) struct Trouble {
    pub(crate) why: String,
    pub(crate) outlook: Outlook,
    /// Whether the provider has certainly not charged for it.
    pub(crate) is_free: bool,
}

/// What would come of sending the same request again.
pub(crate) enum Outlook {
    /// It may succeed, perhaps only after the time that the provider gave.
    MayPass(Option<Duration>),
    /// It would fail, but a shorter one may not.
    TooLong,
    Final,
}

impl Outlook {
    fn unless_too_long(self, said: &str) -> Self {
        let said = said.to_lowercase();
        if OVERFLOWS.iter().any(|words| said.contains(words)) { Self::TooLong } else { self }
    }
}

impl Trouble {
    pub(crate) fn overflow(why: &str) -> Self {
        Self { why: why.to_owned(), outlook: Outlook::TooLong, is_free: false }
    }

    fn broken(why: impl ToString) -> Self {
        let why = why.to_string();
        let outlook = Outlook::MayPass(None).unless_too_long(&why);
        Self { why: format!("the model's reply broke off: {why:.1000}"), outlook, is_free: false }
    }

    async fn refused(mut response: Response) -> Self {
        let (status, retry_after, mut said) = (response.status(), retry_after(response.headers()), Vec::new());
        while said.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            said.extend(chunk);
        }
        let said = String::from_utf8_lossy(&said);
        let outlook = match status.as_u16() {
            408 | 409 | 429 => Outlook::MayPass(retry_after),
            413 => Outlook::TooLong,
            500.. => Outlook::MayPass(retry_after).unless_too_long(&said),
            _ => Outlook::Final.unless_too_long(&said),
        };
        Self { why: format!("the model's server answered {status}: {:.1000}", said.trim()), outlook, is_free: true }
    }
}

impl Model {
    /// A redirect is not followed, as that could take the key to another host.
    pub(crate) fn client(url: &Url) -> reqwest::Result<reqwest::Client> {
        let client = reqwest::Client::builder().redirect(redirect::Policy::none());
        http::suited(client.connect_timeout(Duration::from_secs(30)).read_timeout(SILENCE), url).build()
    }

    /// Sends `body`, and hands `show` the text as it comes. Only a stream that has properly ended makes a reply.
    pub(crate) async fn ask(
        &self,
        api: Api,
        body: &Json,
        mut show: impl FnMut(&str),
    ) -> Result<(Reply, Finish, Usage), Trouble> {
        let body = &body.to_string();
        let mut assembly: Box<dyn Assembly> = match api {
            Api::Chat => Box::<chat::Parts>::default(),
            Api::Responses => Box::<responses::Parts>::default(),
            Api::Anthropic => Box::<anthropic::Parts>::default(),
        };
        let mut received = 0;
        let bytes = self.send(api, body).await?.bytes_stream().take_while(|chunk| {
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
            let errors = [&event["error"], &event["response"]["error"]];
            if let Some(error) =
                errors.into_iter().find(|it| !it.is_null()).or((event["type"] == "error").then_some(&event))
            {
                return Err(Trouble::broken(error));
            }
            Some(assembly.take(&event)).filter(|text| !text.is_empty()).inspect(|text| show(text));
        }
        let (reply, finish, mut tokens) =
            assembly.finish().ok_or_else(|| Trouble::broken("its stream has no proper end"))?;
        if tokens == Tokens::default() {
            // A server that does not count must not be free.
            (tokens.input, tokens.output) = (body.len() as u64 / 3, reply.message.to_string().len() as u64 / 3);
        }
        Ok((Reply { tokens: tokens.input.saturating_add(tokens.output), ..reply }, finish, self.usage(tokens)))
    }

    async fn send(&self, api: Api, body: &str) -> Result<Response, Trouble> {
        let (route, key_header) = match api {
            Api::Chat => ("chat/completions", AUTHORIZATION.as_str()),
            Api::Responses => ("responses", AUTHORIZATION.as_str()),
            Api::Anthropic => ("messages", "x-api-key"),
        };
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/')));
        let mut request = self.http.post(url).header(CONTENT_TYPE, "application/json").body(body.to_owned());
        if api == Api::Anthropic {
            request = request.header("anthropic-version", anthropic::VERSION);
        }
        match self.key.iter().fold(request, |request, key| request.header(key_header, key)).send().await {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(Trouble::refused(response).await),
            Err(error) => {
                let (is_free, place) = (error.is_connect(), self.url.origin().ascii_serialization());
                let why = format!("the model at {place} did not answer: {}", http::cause(&error.without_url()));
                Err(Trouble { why, outlook: Outlook::MayPass(None), is_free })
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
