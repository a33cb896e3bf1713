//! Whether a reply is complete. Providers keep adding finish reasons, so only those that are known to be good count.

use onceward_core::Usage;
use serde::Serialize;

use super::Reply;

/// How a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The model had finished.
    Complete,
    /// The provider stopped on the way, and goes on when it is asked again.
    Paused,
    /// It reached a limit on its length.
    CutOff,
    /// The model or a filter refused.
    Refused,
    /// It stopped for a reason that is not known to be good. Asking again may help.
    Broken,
}

impl Ending {
    /// What a provider's or a framework's finish `reason` means.
    pub fn of(reason: &str) -> Self {
        match reason.to_ascii_lowercase().replace('-', "_").as_str() {
            "stop" | "end_turn" | "stop_sequence" | "complete" | "completed" | "eos" | "eos_token" | "tool_call"
            | "tool_calls" | "tool_use" | "function_call" => Self::Complete,
            "pause_turn" | "compaction" | "background" => Self::Paused,
            "length"
            | "max_tokens"
            | "max_output_tokens"
            | "model_length"
            | "model_context_window_exceeded"
            | "incomplete" => Self::CutOff,
            "refusal"
            | "content_filter"
            | "content_filtered"
            | "guardrail_intervened"
            | "sensitive"
            | "safety"
            | "recitation"
            | "blocklist"
            | "prohibited_content"
            | "spii" => Self::Refused,
            _ => Self::Broken,
        }
    }
}

/// What is to be made of a reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reading {
    /// How it ended.
    pub ending: Ending,
    /// Why it must not be used, if it must not.
    pub objection: Option<String>,
    /// The provider's word for how it ended.
    pub finish_reason: Option<String>,
    /// What it says, if there is an objection.
    pub text: String,
    /// What it was charged, if the provider said what it used.
    #[serde(skip)]
    pub usage: Option<Usage>,
}

impl Reading {
    /// A reply that came in one piece with no reason is complete, as stand-ins for models give none.
    pub(super) fn of(reply: &Reply, must_be_whole: bool) -> Self {
        let unstated = if reply.is_streamed { Ending::Broken } else { Ending::Complete };
        let ending = reply.finish_reason.as_deref().map_or(unstated, Ending::of);
        let has_calls = !reply.message.tool_calls.is_empty();
        let fault = match ending {
            Ending::Broken if reply.finish_reason.is_none() => Some("stopped before its end"),
            Ending::Broken => Some("did not end well"),
            Ending::CutOff if has_calls || must_be_whole => Some("was cut off at its limit on length"),
            Ending::Refused if has_calls || must_be_whole => Some("was refused"),
            _ => None,
        };
        let objection = fault.map(|fault| {
            let reason = reply.finish_reason.as_ref().map(|it| format!(" ({it:.64})")).unwrap_or_default();
            let outcome = if has_calls { "none of the tools that it asks for was called" } else { "it was not used" };
            let remedy = if ending == Ending::CutOff { "; raise the limit on output tokens" } else { "" };
            format!("the model's reply {fault}{reason}, so {outcome}{remedy}")
        });
        let text = objection.as_ref().map(|_| reply.message.text.clone()).unwrap_or_default();
        Self { ending, objection, finish_reason: reply.finish_reason.clone(), text, usage: None }
    }
}
