//! The parts of messages and of usage that the APIs write alike.

use onceward_core::Json;
use onceward_core::exchange::{Message, ToolCall};

use crate::prices::Tokens;

pub(super) fn string(json: &Json) -> Option<String> {
    json.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

pub(super) fn items(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn count(json: &Json) -> u64 {
    json.as_f64().unwrap_or_default() as u64
}

/// The text of a message's content, which is text or a list of parts. Reasoning and tools' parts are left out.
pub(super) fn text(content: &Json) -> String {
    let part = |part: &Json| match (part["type"].as_str(), part["text"].as_str().or(part["refusal"].as_str())) {
        (Some(kind), _) if ["thinking", "reasoning", "tool_use", "tool_result"].iter().any(|it| kind.ends_with(it)) => {
            None
        }
        (_, Some(text)) => Some(text.to_owned()),
        (Some(kind), None) => Some(format!("[{}]", kind.trim_start_matches("input_").trim_end_matches("_url"))),
        (None, None) => Some(text(part)),
    };
    match content {
        Json::Null => String::new(),
        Json::String(text) => text.clone(),
        Json::Array(parts) => parts.iter().filter_map(part).filter(|it| !it.is_empty()).collect::<Vec<_>>().join("\n"),
        other => other.to_string(),
    }
}

pub(super) fn message(role: &Json, content: &Json) -> Message {
    let role = match role.as_str().unwrap_or("user") {
        "developer" => "system",
        "function" => "tool",
        role => role,
    };
    Message { role: role.to_owned(), text: text(content), ..Message::default() }
}

/// The message for instructions that a request has beside its messages, if it has any.
pub(super) fn instructions(content: &Json) -> Vec<Message> {
    Some(message(&"system".into(), content)).filter(|it| !it.text.is_empty()).into_iter().collect()
}

pub(super) fn tool_result(id: &Json, content: &Json) -> Message {
    Message { tool_call_id: string(id), ..message(&"tool".into(), content) }
}

/// `arguments` may be JSON, or JSON's text.
pub(super) fn tool_call(id: &Json, name: &Json, arguments: &Json) -> ToolCall {
    let arguments = match arguments {
        Json::Null => String::new(),
        Json::String(text) => text.clone(),
        other => other.to_string(),
    };
    ToolCall { id: string(id).unwrap_or_default(), name: string(name).unwrap_or_default(), arguments }
}

/// Some providers count reasoning only in the `total`, and bill it as output.
pub(super) fn tokens(input: &Json, output: &Json, total: &Json) -> Tokens {
    Tokens::new(count(input), count(output).max(count(total).saturating_sub(count(input))))
}

/// Usage as OpenAI's two APIs write it, with their names for what is `sent` and `received`.
pub(super) fn openai_usage(usage: &Json, sent: &str, received: &str) -> Tokens {
    let details = &usage[format!("{sent}_details")];
    let read = count(&details["cached_tokens"]).max(count(&usage["prompt_cache_hit_tokens"]));
    let all = tokens(&usage[sent], &usage[received], &usage["total_tokens"]);
    Tokens {
        input_audio: count(&details["audio_tokens"]),
        output_audio: count(&usage[format!("{received}_details")]["audio_tokens"]),
        ..all.cached(read, count(&details["cache_write_tokens"]))
    }
}
