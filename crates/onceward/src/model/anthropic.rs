//! Anthropic's messages.

use std::collections::BTreeMap;

use onceward_core::Json;
use onceward_core::exchange::Message;
use serde_json::json;

use super::Reply;
use super::content::{self, count, items, string};
use crate::Tokens;

pub(super) fn messages(request: &Json) -> Vec<Message> {
    let mut messages = content::instructions(&request["system"]);
    for sent in items(&request["messages"]) {
        // Tools' results come as blocks of a user's message.
        let results = items(&sent["content"]).iter().filter(|block| block["type"] == "tool_result");
        let before = messages.len();
        messages.extend(results.map(|block| content::tool_result(&block["tool_use_id"], &block["content"])));
        let rest = message(sent);
        if messages.len() == before || !rest.text.is_empty() {
            messages.push(rest);
        }
    }
    messages
}

fn message(json: &Json) -> Message {
    let calls = items(&json["content"]).iter().filter(|block| block["type"] == "tool_use");
    Message {
        tool_calls: calls.map(|block| content::tool_call(&block["id"], &block["name"], &block["input"])).collect(),
        ..content::message(&json["role"], &json["content"])
    }
}

/// Here `input_tokens` leaves out the cached ones.
fn tokens(usage: &Json) -> Tokens {
    let (read, written) = (count(&usage["cache_read_input_tokens"]), count(&usage["cache_creation_input_tokens"]));
    let input = count(&usage["input_tokens"]).saturating_add(read).saturating_add(written);
    Tokens {
        cache_write_1h: count(&usage["cache_creation"]["ephemeral_1h_input_tokens"]),
        web_searches: count(&usage["server_tool_use"]["web_search_requests"]),
        ..Tokens::new(input, count(&usage["output_tokens"])).cached(read, written)
    }
}

pub(super) fn whole(reply: &Json) -> Reply {
    // The totals are those of the model that answered. Compaction, an advisor, and a model that gave way to a fallback
    // are only among the iterations.
    let iterations = items(&reply["usage"]["iterations"]);
    let fallback = iterations.iter().find(|it| it["type"] == "fallback_message");
    let is_extra = |iteration: &&Json| match iteration["type"].as_str() {
        Some("message") => {
            fallback.is_some_and(|it| iteration["model"].is_string() && iteration["model"] != it["model"])
        }
        kind => kind != Some("fallback_message"),
    };
    let extra = iterations.iter().filter(is_extra).map(|iteration| (string(&iteration["model"]), tokens(iteration)));
    Reply {
        model: string(&reply["model"]),
        message: message(reply),
        finish_reason: string(&reply["stop_reason"]),
        is_streamed: false,
        usage: [(None, tokens(&reply["usage"]))].into_iter().chain(extra).collect(),
    }
}

pub(super) fn streamed(events: &[Json]) -> Reply {
    let (mut model, mut stop_reason, mut has_stopped) = (&Json::Null, &Json::Null, false);
    let (mut usage, mut blocks) = (serde_json::Map::new(), BTreeMap::<u64, (&Json, String)>::new());
    for event in events {
        match event["type"].as_str().unwrap_or_default() {
            "message_start" => model = &event["message"]["model"],
            "content_block_start" => {
                drop(blocks.insert(count(&event["index"]), (&event["content_block"], String::new())))
            }
            "content_block_delta" => {
                let piece = event["delta"]["text"].as_str().or(event["delta"]["partial_json"].as_str());
                blocks.entry(count(&event["index"])).or_insert((&Json::Null, String::new())).1 +=
                    piece.unwrap_or_default();
            }
            "message_delta" => stop_reason = &event["delta"]["stop_reason"],
            "message_stop" => has_stopped = true,
            _ => {}
        }
        // A stream gives running totals, and leaves out those that have not moved.
        let given = event.get("message").unwrap_or(event)["usage"].as_object().into_iter().flatten();
        usage.extend(given.filter(|(_, it)| !it.is_null()).map(|(name, it)| (name.clone(), it.clone())));
    }
    let block = |(start, streamed): (&Json, String)| match start["type"].as_str() {
        Some("tool_use") if !streamed.is_empty() => {
            json!({"type": "tool_use", "id": start["id"], "name": start["name"], "input": streamed})
        }
        Some("text") | None => json!({"type": "text", "text": string(&start["text"]).unwrap_or_default() + &streamed}),
        _ => start.clone(),
    };
    let content: Vec<_> = blocks.into_values().map(block).collect();
    let stop_reason = has_stopped.then_some(stop_reason);
    let reply = json!({"model": model, "content": content, "stop_reason": stop_reason, "usage": usage});
    Reply { is_streamed: true, ..whole(&reply) }
}
