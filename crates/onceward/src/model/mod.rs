//! What every adapter needs to know about a call to a model: the most that it may cost, what it did cost, whether its
//! reply is complete, and what was said.
//!
//! An adapter describes a [`Request`] before the call, and gives its [`Answer`] afterwards. An answer is in the JSON of
//! one of three providers' APIs, or else in a neutral shape into which a framework's own messages are easily put.

mod anthropic;
mod chat;
mod content;
mod ending;
mod neutral;
mod responses;
#[cfg(test)]
mod tests;

use onceward_core::exchange::{Exchange, Message};
use onceward_core::{Cost, Json, Result, Usage, Usd, Value};
use onceward_driver::{Estimate, ModelRequest};
use serde::{Deserialize, Deserializer};

pub use self::ending::{Ending, Reading};
use crate::driver::Execution;
use crate::prices::{Tokens, how_to_give, price_by_any_name};

/// What is reserved for the output of a request that sets no limit on it.
const OUTPUT_TOKENS: u64 = 4096;
/// What is reserved for an image that is sent inline, however many bytes it has.
const IMAGE_TOKENS: u64 = 8192;

/// What is known of a request before it is sent.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// The model that is asked.
    pub model: Option<String>,
    /// Who serves it, if that is known.
    pub provider: Option<String>,
    /// The limit on its output. Anything but a positive number sets none, as -1 does for llama.cpp and Ollama.
    #[serde(deserialize_with = "limit")]
    pub max_output_tokens: Option<u64>,
    /// How much is sent besides the call's arguments.
    pub more_bytes: u64,
    /// What in it makes the provider act on the world, such as "the hosted MCP server bank".
    pub acts: Option<String>,
    /// Whether it offers the provider's tool that makes images. No reply says what those cost.
    pub makes_images: bool,
}

fn limit<'de, D: Deserializer<'de>>(given: D) -> Result<Option<u64>, D::Error> {
    Ok(Some(content::count(&Json::deserialize(given)?)).filter(|limit| *limit > 0))
}

impl ModelRequest for Request {
    fn acts(&self) -> Option<&str> {
        self.acts.as_deref()
    }

    fn estimate(&self, args: &Value, declared: Option<Cost>) -> Result<Estimate> {
        let (ceiling, unpriced) = self.ceiling(args)?;
        let has_dollars = declared.is_some_and(|cost| cost.usd != Usd::ZERO);
        let unanswered = Exchange { model: self.model.clone(), provider: self.provider.clone(), ..Exchange::default() };
        Ok(Estimate {
            ceiling: declared.or(Some(ceiling)),
            is_a_guess: declared.is_none() && self.max_output_tokens.is_none(),
            unpriced: unpriced.filter(|_| !has_dollars && declared != Some(Cost::default())),
            keeps_dollars: self.makes_images && has_dollars,
            unanswered: Some(unanswered.shortened()),
        })
    }
}

impl Request {
    /// The most that it may cost to send `args`, and why that has no dollars if it has none.
    fn ceiling(&self, args: &Value) -> Result<(Cost, Option<String>)> {
        let sent = most_tokens(&args.plain()?).saturating_add(self.more_bytes);
        let tokens = Tokens::new(sent, self.max_output_tokens.unwrap_or(OUTPUT_TOKENS));
        let usd = price_by_any_name(self.model.as_deref().as_slice(), self.provider.as_deref(), tokens)?;
        let unpriced = usd.is_none().then(|| match &self.model {
            Some(model) => format!("the model {model:.64} has no known price. {}", how_to_give(model)),
            None => "its model has no name to find a price by. Declare a cost for the model's requests".to_owned(),
        });
        let images =
            "no reply says what the images of the provider's tool cost. Declare a cost for the model's requests";
        let unpriced = self.makes_images.then(|| images.to_owned()).or(unpriced);
        Ok((Cost::new(usd.unwrap_or_default(), tokens.total()), unpriced))
    }
}

/// No token of text is shorter than a byte.
fn most_tokens(json: &Json) -> u64 {
    let is_image = |kind: &Json| kind.as_str().is_some_and(|kind| kind.starts_with("image/"));
    // Anywhere else, as in a tool's result, such an address is read as text.
    let is_inline_image = |name: &str, it: &Json| {
        ["url", "image_url"].contains(&name) && it.as_str().is_some_and(|it| it.starts_with("data:image/"))
    };
    let of_field = |(name, it): (&String, &Json)| {
        name.len() as u64 + 1 + if is_inline_image(name, it) { IMAGE_TOKENS } else { most_tokens(it) }
    };
    match json {
        Json::Object(_) if ["media_type", "mediaType", "mime_type"].iter().any(|key| is_image(&json[key])) => {
            IMAGE_TOKENS
        }
        Json::Object(fields) => fields.iter().map(of_field).sum(),
        Json::Array(items) => items.iter().map(most_tokens).sum(),
        Json::String(text) => text.len() as u64 + 1,
        other => other.to_string().len() as u64 + 1,
    }
}

/// The shape of a request or a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    /// OpenAI's chat completions, which many other servers speak too.
    Chat,
    /// OpenAI's responses.
    Responses,
    /// Anthropic's messages.
    Anthropic,
    /// Our own. Its request may name another shape for itself, as its `api`.
    Neutral,
}

/// A request, with what came back.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    /// Their shape.
    pub api: Api,
    /// The body that was sent.
    pub request: Json,
    /// The whole reply, unless it was streamed.
    #[serde(default)]
    pub reply: Json,
    /// All the events of its stream, if it was.
    #[serde(default)]
    pub events: Option<Vec<Json>>,
    /// Who serves the model, if that is known.
    #[serde(default)]
    pub provider: Option<String>,
    /// Whether its text will be taken as an answer or a summary, by code that does not look at why it ended.
    #[serde(default)]
    pub whole: bool,
}

/// A reply, in whichever shape it came.
#[derive(Default)]
struct Reply {
    model: Option<String>,
    message: Message,
    finish_reason: Option<String>,
    is_streamed: bool,
    /// What it used. A part that another model produced has that one's name.
    usage: Vec<(Option<String>, Tokens)>,
}

impl Answer {
    /// How the reply ended, what is recorded of it, and what it cost if the provider said.
    pub(crate) fn read(&self) -> (Reading, Exchange, Option<Usage>) {
        let mut reply = match (self.api, &self.events) {
            (Api::Chat, None) => chat::whole(&self.reply),
            (Api::Chat, Some(events)) => chat::streamed(events),
            (Api::Responses, None) => responses::whole(&self.reply, &self.request),
            (Api::Responses, Some(events)) => responses::streamed(events, &self.request),
            (Api::Anthropic, None) => anthropic::whole(&self.reply),
            (Api::Anthropic, Some(events)) => anthropic::streamed(events),
            (Api::Neutral, _) => neutral::reply(&self.reply),
        };
        reply.message.role = "assistant".to_owned();
        let messages = match Api::deserialize(&self.request["api"]).unwrap_or(self.api) {
            Api::Chat | Api::Neutral => chat::messages(&self.request),
            Api::Responses => responses::messages(&self.request),
            Api::Anthropic => anthropic::messages(&self.request),
        };
        // Where a provider gives no usage, frameworks make up zeros. And a stream that just stops has told only part.
        let is_told = reply.usage.iter().any(|(_, tokens)| tokens.total() > 0)
            && (reply.finish_reason.is_some() || !reply.is_streamed);
        let sum = |count: fn(&Tokens) -> u64| {
            is_told.then(|| reply.usage.iter().fold(0, |sum: u64, (_, tokens)| sum.saturating_add(count(tokens))))
        };
        let exchange = Exchange {
            model: content::string(&self.request["model"]),
            answered_by: reply.model.clone(),
            provider: self.provider.clone(),
            finish_reason: reply.finish_reason.clone(),
            input_tokens: sum(|it| it.input),
            output_tokens: sum(|it| it.output),
            omitted: 0,
            messages,
            reply: Some(reply.message.clone()),
        };
        (Reading::of(&reply, self.whole), exchange, is_told.then(|| self.cost(&reply)))
    }

    /// If any part has no price, the dollars are left unsaid, so that those which were declared stand.
    fn cost(&self, reply: &Reply) -> Usage {
        let own = [reply.model.as_deref(), self.request["model"].as_str()];
        let cost = |(model, tokens): &(Option<String>, Tokens)| {
            let names: Vec<_> =
                model.as_deref().map_or(own, |other| [Some(other), None]).into_iter().flatten().collect();
            let price = |names: &[&str]| price_by_any_name(names, self.provider.as_deref(), possible(*tokens)).ok()?;
            let usd = price(&names).or_else(|| price(&own.into_iter().flatten().collect::<Vec<_>>()));
            Usage::new(usd, Some(possible(*tokens).total()))
        };
        let parts: Vec<_> = reply.usage.iter().map(cost).collect();
        let sum = parts.iter().fold(Usage::NOTHING, |sum, part| sum + *part);
        Usage::new(sum.usd.filter(|_| parts.iter().all(|part| part.usd.is_some())), sum.tokens)
    }
}

/// Some servers leave cached tokens out of a total that should include them, and such counts could not be priced.
fn possible(mut tokens: Tokens) -> Tokens {
    tokens.cache_write = tokens.cache_write.max(tokens.cache_write_1h);
    let cached = tokens.cache_read.saturating_add(tokens.cache_write);
    if cached > tokens.input {
        tokens.input = tokens.input.saturating_add(cached);
    }
    // Nor do they say how much of the audio was cached.
    tokens.input_audio = tokens.input_audio.min(tokens.input - cached);
    tokens.output_audio = tokens.output_audio.min(tokens.output);
    tokens
}

/// Inside a step that is [asking](crate::Step::asking) a model: charges its reply, and records what was said.
pub fn answered(answer: &Answer) -> Result<Reading> {
    Ok(Execution::current()?.answered(answer, true))
}
