//! OpenAI's responses.

use onceward_core::Json;
use onceward_core::exchange::{Message, ToolCall};

use super::Reply;
use super::content::{self, items, string};
use crate::Tokens;

pub(super) fn messages(request: &Json) -> Vec<Message> {
    let mut messages = content::instructions(&request["instructions"]);
    messages.extend(request["input"].is_string().then(|| content::message(&Json::Null, &request["input"])));
    for item in items(&request["input"]) {
        if let Some(call) = tool_call(item) {
            // A reply's text and each of its calls are separate items.
            match messages.last_mut().filter(|last| last.role == "assistant") {
                Some(last) => last.tool_calls.push(call),
                None => messages.push(Message {
                    role: "assistant".to_owned(),
                    tool_calls: vec![call],
                    ..Message::default()
                }),
            }
        } else if item["call_id"].is_string() {
            messages.push(content::tool_result(&item["call_id"], &item["output"]));
        } else if item["role"].is_string() {
            messages.push(content::message(&item["role"], &item["content"]));
        }
    }
    messages
}

/// The calls that the client is to make have a `call_id`. Those that the provider has made do not.
fn tool_call(item: &Json) -> Option<ToolCall> {
    item["type"].as_str().filter(|kind| kind.ends_with("_call") && item["call_id"].is_string())?;
    let arguments = ["arguments", "input", "action", "operation"].iter().find_map(|field| item.get(field));
    Some(content::tool_call(
        &item["call_id"],
        item.get("name").unwrap_or(&item["type"]),
        arguments.unwrap_or(&Json::Null),
    ))
}

pub(super) fn whole(reply: &Json, request: &Json) -> Reply {
    read(reply, items(&reply["output"]).iter().collect(), request)
}

pub(super) fn streamed(events: &[Json], request: &Json) -> Reply {
    const ENDINGS: [&str; 3] = ["response.completed", "response.incomplete", "response.failed"];
    let is = |event: &Json, kinds: &[&str]| event["type"].as_str().is_some_and(|kind| kinds.contains(&kind));
    let ending = events.iter().rev().find(|event| is(event, &ENDINGS));
    let response = ending.map_or(&Json::Null, |event| &event["response"]);
    // Some servers leave the output out of the last event.
    let done = events.iter().filter(|event| is(event, &["response.output_item.done"])).map(|event| &event["item"]);
    let output = if items(&response["output"]).is_empty() {
        done.collect()
    } else {
        items(&response["output"]).iter().collect()
    };
    let mut reply = Reply { is_streamed: true, ..read(response, output, request) };
    let ended_as = ending.and_then(|event| event["type"].as_str()?.strip_prefix("response.")).map(str::to_owned);
    reply.finish_reason = ended_as.map(|ended_as| reply.finish_reason.take().unwrap_or(ended_as));
    reply
}

fn read(reply: &Json, output: Vec<&Json>, request: &Json) -> Reply {
    let of_type = |kind: &'static str| output.iter().filter(move |item| item["type"] == kind);
    let has_refused = of_type("message").flat_map(|it| items(&it["content"])).any(|part| part["type"] == "refusal");
    let finish_reason = match reply["status"].as_str() {
        Some("queued" | "in_progress") if request["background"] == true => Some("background".to_owned()),
        Some("incomplete") => string(&reply["incomplete_details"]["reason"]).or(Some("incomplete".to_owned())),
        Some("completed") | None if has_refused => Some("refusal".to_owned()),
        Some("completed") | None if output.iter().any(|it| it["status"] == "incomplete" && tool_call(it).is_some()) => {
            Some("incomplete".to_owned())
        }
        _ => string(&reply["status"]),
    };
    let tokens = Tokens {
        web_searches: of_type("web_search_call").count() as u64,
        file_searches: of_type("file_search_call").count() as u64,
        code_executions: of_type("code_interpreter_call").count() as u64,
        ..content::openai_usage(&reply["usage"], "input_tokens", "output_tokens")
    };
    let text: Vec<_> = of_type("message").map(|item| content::text(&item["content"])).collect();
    let tool_calls = output.iter().filter_map(|item| tool_call(item)).collect();
    let message = Message { text: text.join("\n"), tool_calls, ..Message::default() };
    Reply { model: string(&reply["model"]), message, finish_reason, is_streamed: false, usage: vec![(None, tokens)] }
}
