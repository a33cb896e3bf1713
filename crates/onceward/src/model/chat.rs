//! OpenAI's chat completions.

use std::collections::BTreeMap;

use onceward_core::Json;
use onceward_core::exchange::{Message, ToolCall};

use super::content::{self, count, items, string};
use super::{Ending, Reply};

/// This reads neutral messages too, which differ only in having `text` and flat tool calls.
pub(super) fn messages(request: &Json) -> Vec<Message> {
    items(&request["messages"]).iter().map(message).collect()
}

pub(super) fn message(json: &Json) -> Message {
    let said = [&json["content"], &json["text"], &json["refusal"]].into_iter().find(|it| !it.is_null());
    let legacy = json.get("function_call").filter(|call| call.is_object());
    Message {
        tool_calls: items(&json["tool_calls"]).iter().chain(legacy).map(tool_call).collect(),
        tool_call_id: string(&json["tool_call_id"]),
        ..content::message(&json["role"], said.unwrap_or(&Json::Null))
    }
}

fn tool_call(call: &Json) -> ToolCall {
    let called = [&call["function"], &call["custom"]].into_iter().find(|it| it.is_object()).unwrap_or(call);
    content::tool_call(&call["id"], &called["name"], called.get("arguments").unwrap_or(&called["input"]))
}

/// A refusal has a field of its own, and ends in `stop`.
fn finish_reason(choice: &Json, has_refused: bool) -> Option<String> {
    string(&choice["finish_reason"]).map(|reason| if has_refused { "refusal".to_owned() } else { reason })
}

/// Of several choices, the reason of the one that ended worst.
fn worst(reasons: impl Iterator<Item = String>) -> Option<String> {
    reasons.max_by_key(|reason| Ending::of(reason))
}

fn usage(part: &Json) -> Option<crate::Tokens> {
    let usage = [&part["usage"], &part["x_groq"]["usage"]].into_iter().find(|it| it.is_object())?;
    Some(content::openai_usage(usage, "prompt_tokens", "completion_tokens"))
}

pub(super) fn whole(reply: &Json) -> Reply {
    let choices = items(&reply["choices"]);
    let mut said = message(&reply["choices"][0]["message"]);
    said.tool_calls = choices.iter().flat_map(|choice| message(&choice["message"]).tool_calls).collect();
    let reasons = choices.iter().filter_map(|it| finish_reason(it, string(&it["message"]["refusal"]).is_some()));
    // Some gateways answer 200 with an error in place of the choices.
    let failed = choices.is_empty().then(|| "error".to_owned());
    Reply {
        model: string(&reply["model"]),
        message: said,
        finish_reason: worst(reasons).or(failed),
        is_streamed: false,
        usage: usage(reply).map(|tokens| (None, tokens)).into_iter().collect(),
    }
}

pub(super) fn streamed(events: &[Json]) -> Reply {
    let (mut text, mut calls, mut has_refused) = (String::new(), BTreeMap::<_, ToolCall>::new(), false);
    let mut reasons = Vec::new();
    for choice in events.iter().flat_map(|event| items(&event["choices"])) {
        let (delta, index) = (&choice["delta"], count(&choice["index"]));
        let piece = message(delta);
        if index == 0 {
            text += &piece.text;
        }
        for (at, part) in piece.tool_calls.into_iter().enumerate() {
            let place = delta["tool_calls"][at]["index"].as_u64().unwrap_or(at as u64);
            let call = calls.entry((index, place)).or_default();
            call.arguments += &part.arguments;
            for (known, given) in [(&mut call.id, part.id), (&mut call.name, part.name)] {
                if known.is_empty() {
                    *known = given;
                }
            }
        }
        has_refused |= string(&delta["refusal"]).is_some();
        reasons.extend(finish_reason(choice, has_refused));
    }
    Reply {
        model: events.iter().find_map(|event| string(&event["model"])),
        message: Message { text, tool_calls: calls.into_values().collect(), ..Message::default() },
        finish_reason: worst(reasons.into_iter()),
        is_streamed: true,
        usage: events.iter().rev().find_map(usage).map(|tokens| (None, tokens)).into_iter().collect(),
    }
}
