//! One attempt at one streamed request.

use std::time::Duration;

use futures_util::StreamExt;
use onceward::{Json, http};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Response, Url, redirect};
use sse_stream::SseStream;

use super::{Api, Model, anthropic};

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

/// What a server sent, once it had taken a request.
pub(crate) struct Stream {
    pub(crate) events: Vec<Json>,
    /// The error that ended it early.
    pub(crate) trouble: Option<Trouble>,
}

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
    /// The same, for a reply that had begun.
    BrokeOff,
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
    fn broken(why: impl ToString) -> Self {
        let why = why.to_string();
        let outlook = Outlook::BrokeOff.unless_too_long(&why);
        Self { why: format!("the model's reply broke off: {why:.1000}"), outlook, is_free: false }
    }

    async fn refused(mut response: Response) -> Self {
        let (status, retry_after, mut said) =
            (response.status(), http::retry_after(response.headers(), MAX_RETRY_AFTER), Vec::new());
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

    /// Sends `body`, and hands `show` the text as it comes.
    pub(crate) async fn ask(&self, api: Api, body: &Json, mut show: impl FnMut(&str)) -> Result<Stream, Trouble> {
        let (response, mut events) = (self.send(api, body.to_string()).await?, Vec::new());
        let take = |event: Json| {
            api.text(&event).filter(|text| !text.is_empty()).into_iter().for_each(&mut show);
            events.push(event);
        };
        let trouble = read_events(response, take).await.err();
        Ok(Stream { events, trouble })
    }

    async fn send(&self, api: Api, body: String) -> Result<Response, Trouble> {
        let (route, key_header) = match api {
            Api::Chat => ("chat/completions", AUTHORIZATION.as_str()),
            Api::Responses => ("responses", AUTHORIZATION.as_str()),
            Api::Anthropic => ("messages", "x-api-key"),
        };
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/')));
        let mut request = self.http.post(url).header(CONTENT_TYPE, "application/json").body(body);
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

async fn read_events(response: Response, mut take: impl FnMut(Json)) -> Result<(), Trouble> {
    let mut received = 0;
    let bytes = response.bytes_stream().take_while(|chunk| {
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
        let error = [&event["error"], &event["response"]["error"]].into_iter().find(|it| !it.is_null());
        let trouble = error.or((event["type"] == "error").then_some(&event)).map(Trouble::broken);
        // An error may come with the usage.
        take(event);
        trouble.map_or(Ok(()), Err)?;
    }
    Ok(())
}
