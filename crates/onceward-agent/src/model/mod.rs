//! Asking a model, over one of three APIs.
//!
//! A history is kept in the API's own form, exactly as it was first sent. Nothing is translated on the way out, so a
//! resumed or forked run sends the same bytes, signatures included, and a prompt cache still knows them.
//!
//! What a reply cost, and whether it is complete, is judged by [`onceward::model`], as it is for every adapter.

mod anthropic;
mod chat;
mod extra;
mod request;
mod responses;
mod schema;

use onceward::model::{Ending, Reading, Request};
use onceward::{Json, Result};
use reqwest::Url;
use reqwest::header::HeaderValue;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::extra::Extra;
pub(crate) use self::request::{Outlook, Stream, Trouble};

/// A cautious guess, for text that the model has not counted.
pub(crate) const BYTES_PER_TOKEN: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    #[serde(rename = "openai")]
    Chat,
    Responses,
    Anthropic,
}

pub(crate) struct Model {
    pub(crate) name: String,
    /// The one that the file names.
    pub(crate) api: Option<Api>,
    pub(crate) url: Url,
    /// Whether it is served by the makers of its API.
    pub(crate) is_official: bool,
    pub(crate) key: Option<HeaderValue>,
    /// The tokens that a request and its reply may have together.
    pub(crate) context: u64,
    pub(crate) max_tokens: u64,
    pub(crate) retries: u32,
    pub(crate) extra: Extra,
    pub(crate) http: reqwest::Client,
}

/// A tool, as a model is told of it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) schema: Json,
}

pub(crate) struct Prompt<'a> {
    pub(crate) instructions: &'a str,
    pub(crate) offers: Vec<&'a Offer>,
    pub(crate) messages: &'a [Json],
    pub(crate) may_call: bool,
    /// The sandbox of the paused reply that is to be continued.
    pub(crate) container: Option<&'a str>,
}

/// A reply whose stream has ended.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    /// What goes into the history: one message, or a list of the Responses API's items.
    pub(crate) message: Json,
    pub(crate) text: String,
    pub(crate) calls: Vec<Call>,
    /// The tokens of the request and of this, together.
    pub(crate) tokens: u64,
    /// Whether the provider has more to say, once this is sent back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_paused: bool,
    /// The provider's sandbox in which it ran code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) container: Option<String>,
}

/// A request to call a tool. It has no `arguments` if its reply was cut off, or they were not a JSON object.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: Option<Json>,
}

/// What came of a call, for the model.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) text: String,
    pub(crate) is_error: bool,
}

impl Answer {
    /// For the APIs that cannot mark an error.
    fn into_text(self) -> String {
        if self.is_error { format!("Error: {}", self.text) } else { self.text }
    }
}

impl Api {
    pub(crate) fn url(self) -> &'static str {
        match self {
            Self::Chat | Self::Responses => "https://api.openai.com/v1",
            Self::Anthropic => "https://api.anthropic.com/v1",
        }
    }

    pub(crate) fn key_variable(self) -> &'static str {
        match self {
            Self::Chat | Self::Responses => "OPENAI_API_KEY",
            Self::Anthropic => "ANTHROPIC_API_KEY",
        }
    }

    /// The text that an event of a stream adds to the reply.
    fn text(self, event: &Json) -> Option<&str> {
        match self {
            Self::Chat => event["choices"][0]["delta"]["content"].as_str(),
            Self::Responses => event["delta"].as_str().filter(|_| event["type"] == "response.output_text.delta"),
            Self::Anthropic => event["delta"]["text"].as_str(),
        }
    }

    /// The messages that answer a reply's calls.
    pub(crate) fn answers<'a>(self, answers: impl Iterator<Item = (&'a Call, Answer)>) -> Vec<Json> {
        match self {
            Self::Chat => answers.map(chat::answer).collect(),
            Self::Responses => answers.map(responses::answer).collect(),
            Self::Anthropic => {
                vec![json!({"role": "user", "content": answers.map(anthropic::answer).collect::<Json>()})]
            }
        }
    }
}

pub(crate) fn from_user(text: &str) -> Json {
    json!({"role": "user", "content": text})
}

/// Whether a history has anything that a summary could replace.
pub(crate) fn has_work(messages: &[Json]) -> bool {
    messages.iter().any(|message| message["role"] != "user")
}

/// The parts so far of a reply that Anthropic has paused, with which the history then ends.
pub(crate) fn paused_part(api: Api, messages: &[Json]) -> &[Json] {
    let parts = messages.iter().rev().take_while(|message| api == Api::Anthropic && message["role"] == "assistant");
    &messages[messages.len() - parts.count()..]
}

impl Model {
    /// The API of a new run. OpenAI's newest models cannot use tools over chat completions, which other servers know best.
    pub(crate) fn usual_api(&self) -> Api {
        self.api.unwrap_or(if self.is_official { Api::Responses } else { Api::Chat })
    }

    /// Whether a run that began on `api` can go on. If the file names none, it keeps whichever of OpenAI's it began on.
    pub(crate) fn speaks(&self, api: Api) -> bool {
        self.api.map_or(api != Api::Anthropic, |named| named == api)
    }

    pub(crate) fn body(&self, api: Api, prompt: &Prompt<'_>) -> Json {
        let mut body = match api {
            Api::Chat => chat::body(self, prompt),
            Api::Responses => responses::body(self, prompt),
            Api::Anthropic => anthropic::body(self, prompt),
        };
        self.extra.add_to(&mut body);
        if !prompt.may_call && body.get("tools").is_some() {
            body["tool_choice"] = if api == Api::Anthropic { json!({"type": "none"}) } else { "none".into() };
        } else if let Some(fields) = body.as_object_mut().filter(|fields| !fields.contains_key("tools")) {
            // These are refused in a request with no tools.
            fields.retain(|field, _| field != "tool_choice" && field != "parallel_tool_calls");
        }
        if let Some(container) = prompt.container {
            body["container"] = container.into();
        }
        body
    }

    /// Who serves it, as far as its price goes.
    pub(crate) fn provider(&self) -> Option<&'static str> {
        self.is_official.then_some(if self.api == Some(Api::Anthropic) { "anthropic" } else { "openai" })
    }

    /// What the ceiling on the cost of `body` follows from, besides the `messages` in it.
    pub(crate) fn request(&self, body: &Json, messages: &[Json]) -> Request {
        let limits = ["max_tokens", "max_completion_tokens", "max_output_tokens"].map(|field| body[field].as_u64());
        let counted: usize = messages.iter().map(|message| message.to_string().len()).sum();
        Request {
            model: Some(self.name.clone()),
            provider: self.provider().map(str::to_owned),
            max_output_tokens: limits.into_iter().flatten().max(),
            more_bytes: body.to_string().len().saturating_sub(counted) as u64,
            ..Request::default()
        }
    }

    /// Inside the step: puts a reply together from its `events`, charges it, and says how it ended.
    pub(crate) fn answered(&self, api: Api, body: &Json, events: Vec<Json>) -> Result<(Reply, Reading)> {
        let answer = onceward::model::Answer {
            api: match api {
                Api::Chat => onceward::model::Api::Chat,
                Api::Responses => onceward::model::Api::Responses,
                Api::Anthropic => onceward::model::Api::Anthropic,
            },
            request: body.clone(),
            reply: Json::Null,
            events: Some(events),
            provider: self.provider().map(str::to_owned),
            whole: true,
        };
        let (reading, events) = (onceward::model::answered(&answer)?, answer.events.unwrap_or_default());
        let is_paused = api == Api::Anthropic && reading.ending == Ending::Paused;
        let reply = match api {
            Api::Chat => chat::reply(&events),
            Api::Responses => responses::reply(&events),
            Api::Anthropic => anthropic::reply(&events, is_paused),
        };
        let guess = || (body.to_string().len() + reply.message.to_string().len()) as u64 / BYTES_PER_TOKEN;
        let tokens = reading.usage.and_then(|usage| usage.tokens).unwrap_or_else(guess);
        Ok((Reply { tokens, is_paused, ..reply }, reading))
    }
}

/// A call's arguments from their text. A tool that takes none may be sent no text.
fn arguments(text: &str) -> Option<Json> {
    if text.trim().is_empty() { Some(json!({})) } else { serde_json::from_str(text).ok().filter(Json::is_object) }
}

/// The text of a call's arguments, for the history. Servers refuse one that has broken arguments in it.
fn sendable(text: String) -> String {
    if arguments(&text).is_some() && !text.trim().is_empty() { text } else { "{}".to_owned() }
}

/// Adds to a string that comes in parts.
fn extend(whole: &mut Json, part: &Json) {
    match (whole, part) {
        (Json::String(whole), Json::String(part)) => *whole += part,
        (Json::Array(whole), Json::Array(part)) => whole.extend(part.iter().cloned()),
        (_, Json::Null) => {}
        (whole, part) => *whole = part.clone(),
    }
}
