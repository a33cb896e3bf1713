//! One request to a model and its reply, in the same shape whichever provider or framework made it.
//!
//! This is for people and for tracing. A replay uses the call's own arguments and result, which are kept in full, so an
//! exchange keeps only the end of a long conversation.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::text::clipped;

const MAX_MESSAGES: usize = 200;
const MAX_BYTES: usize = 128 << 10;
const MAX_TEXT_CHARACTERS: usize = 20_000;
const MAX_NAME_CHARACTERS: usize = 200;

/// What a model was asked, and what it answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Exchange {
    /// The model that was asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub model: Option<String>,
    /// The model that answered, as the provider named it.
    #[serde(skip_serializing_if = "is_default")]
    pub answered_by: Option<String>,
    /// Who serves it, if the caller knew.
    #[serde(skip_serializing_if = "is_default")]
    pub provider: Option<String>,
    /// The provider's word for why the reply ended.
    #[serde(skip_serializing_if = "is_default")]
    pub finish_reason: Option<String>,
    /// The tokens that were sent, cached ones included, if the provider said.
    #[serde(skip_serializing_if = "is_default")]
    pub input_tokens: Option<u64>,
    /// The tokens that came back, reasoning included.
    #[serde(skip_serializing_if = "is_default")]
    pub output_tokens: Option<u64>,
    /// How many messages were sent before the first that is kept here.
    #[serde(skip_serializing_if = "is_default")]
    pub omitted: u64,
    /// The messages that were sent.
    pub messages: Vec<Message>,
    /// The reply. There is none, and there are no messages, if none came or if the request is not stored either.
    #[serde(skip_serializing_if = "is_default")]
    pub reply: Option<Message>,
}

/// One message of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "ModelMessage")]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What it says. A part that is not text is named in brackets, as in `[image]`.
    #[serde(skip_serializing_if = "is_default")]
    pub text: String,
    /// The tools that an assistant asks for.
    #[serde(skip_serializing_if = "is_default")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    #[serde(skip_serializing_if = "is_default")]
    pub tool_call_id: Option<String>,
}

/// A model's request for a tool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ToolCall {
    /// The model's id for it.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// JSON, as text, since a model may send broken JSON.
    pub arguments: String,
}

impl Exchange {
    /// The same, with only as many of the latest messages, and as much of each, as are kept.
    pub fn shortened(mut self) -> Self {
        let names = [&mut self.model, &mut self.answered_by, &mut self.provider, &mut self.finish_reason];
        names.into_iter().flatten().for_each(|name| *name = clipped(&name, MAX_NAME_CHARACTERS));
        self.reply = self.reply.map(Message::shortened);
        let (sent, mut bytes) = (self.messages.len(), 0);
        let fits = |message: &Message| {
            bytes += message.bytes();
            bytes <= MAX_BYTES
        };
        self.messages =
            self.messages.into_iter().rev().take(MAX_MESSAGES).map(Message::shortened).take_while(fits).collect();
        self.messages.reverse();
        Self { omitted: self.omitted.saturating_add((sent - self.messages.len()) as u64), ..self }
    }

    /// The same, with nothing that was said.
    pub fn without_messages(self) -> Self {
        Self { omitted: 0, messages: Vec::new(), reply: None, ..self }
    }

    /// Roughly how long it is.
    pub fn bytes(&self) -> usize {
        self.messages.iter().chain(&self.reply).map(Message::bytes).sum()
    }
}

impl Message {
    fn shortened(self) -> Self {
        let name = |name: &str| clipped(name, MAX_NAME_CHARACTERS);
        let share = MAX_TEXT_CHARACTERS / self.tool_calls.len().clamp(1, MAX_MESSAGES);
        let call = |it: &ToolCall| ToolCall {
            id: name(&it.id),
            name: name(&it.name),
            arguments: clipped(&it.arguments, share),
        };
        Self {
            role: name(&self.role),
            text: clipped(&self.text, MAX_TEXT_CHARACTERS),
            tool_calls: self.tool_calls.iter().take(MAX_MESSAGES).map(call).collect(),
            tool_call_id: self.tool_call_id.as_deref().map(name),
        }
    }

    fn bytes(&self) -> usize {
        const PUNCTUATION: usize = 64;
        let call = |it: &ToolCall| PUNCTUATION + it.id.len() + it.name.len() + it.arguments.len();
        PUNCTUATION + self.text.len() + self.tool_calls.iter().map(call).sum::<usize>()
    }
}
