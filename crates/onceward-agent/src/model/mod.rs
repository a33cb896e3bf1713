//! Asking a model, over either of two APIs.
//!
//! A history is kept in the API's own form, exactly as it was first sent. Nothing is translated on the way out, so a
//! resumed or forked run sends the same bytes, signatures included, and a prompt cache still knows them.

mod anthropic;
mod openai;
mod request;

use onceward::{Cost, Json, Tokens, Usage};
use reqwest::Url;
use reqwest::header::HeaderValue;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    #[default]
    OpenAi,
    Anthropic,
}

pub(crate) struct Model {
    pub(crate) name: String,
    pub(crate) api: Api,
    pub(crate) url: Url,
    /// Whether it is served by the makers of its API.
    pub(crate) is_official: bool,
    pub(crate) key: Option<HeaderValue>,
    /// The tokens that a request and its reply may have together.
    pub(crate) context: u64,
    pub(crate) max_tokens: u64,
    pub(crate) retries: u32,
    pub(crate) tariff: Tariff,
    /// More fields for each request.
    pub(crate) extra: serde_json::Map<String, Json>,
    pub(crate) http: reqwest::Client,
}

pub(crate) enum Tariff {
    Published,
    /// Dollars for a million tokens.
    Given {
        input: f64,
        output: f64,
    },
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
}

/// A reply that has come whole.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reply {
    /// What goes into the history.
    pub(crate) message: Json,
    pub(crate) text: String,
    pub(crate) calls: Vec<Call>,
    /// Whether it stopped at the limit on its length.
    pub(crate) cut_off: bool,
    /// The tokens of the request and of this, together.
    pub(crate) tokens: u64,
}

/// A request to call a tool. It has no `arguments` if they were cut off, or were not a JSON object.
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

/// Puts a reply together from its events.
trait Assembly: Send {
    /// Takes in one event, and returns the text that it adds.
    fn take(&mut self, event: &Json) -> String;

    /// The reply and its tokens, if the stream has said why it stopped.
    fn finish(self: Box<Self>) -> Option<(Reply, Tokens)>;
}

impl Api {
    pub(crate) fn url(self) -> &'static str {
        match self {
            Self::OpenAi => "https://api.openai.com/v1",
            Self::Anthropic => "https://api.anthropic.com/v1",
        }
    }

    pub(crate) fn key_variable(self) -> &'static str {
        match self {
            Self::OpenAi => "OPENAI_API_KEY",
            Self::Anthropic => "ANTHROPIC_API_KEY",
        }
    }

    /// The messages that answer a reply's calls.
    pub(crate) fn answers<'a>(self, answers: impl Iterator<Item = (&'a Call, Answer)>) -> Vec<Json> {
        match self {
            Self::OpenAi => answers.map(openai::answer).collect(),
            Self::Anthropic => {
                vec![json!({"role": "user", "content": answers.map(anthropic::answer).collect::<Json>()})]
            }
        }
    }
}

pub(crate) fn from_user(text: &str) -> Json {
    json!({"role": "user", "content": text})
}

impl Model {
    pub(crate) fn body(&self, prompt: &Prompt<'_>) -> String {
        let mut body = match self.api {
            Api::OpenAi => openai::body(self, prompt),
            Api::Anthropic => anthropic::body(self, prompt),
        };
        self.extra.iter().for_each(|(field, value)| body[field] = value.clone());
        body.to_string()
    }

    pub(crate) fn usage(&self, tokens: Tokens) -> Usage {
        let usd = match self.tariff {
            Tariff::Published => onceward::price(&self.name, None, tokens).ok().and_then(|usage| usage.usd),
            Tariff::Given { input, output } => {
                format!("{:.12}", (input * tokens.input as f64 + output * tokens.output as f64) / 1e6).parse().ok()
            }
        };
        Usage::new(usd, Some(tokens.input.saturating_add(tokens.output)))
    }

    /// The most that a request should cost. Few texts have a token for every two bytes.
    pub(crate) fn ceiling(&self, body: &str) -> Cost {
        let input = (body.len() as u64 / 2).min(self.context);
        let Usage { usd, tokens, .. } = self.usage(Tokens::new(input, self.max_tokens));
        Cost::new(usd.unwrap_or_default(), tokens.unwrap_or(0))
    }
}

/// A call's arguments from their text. A tool that takes none may be sent no text.
fn arguments(text: &str) -> Option<Json> {
    if text.trim().is_empty() { Some(json!({})) } else { serde_json::from_str(text).ok().filter(Json::is_object) }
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
