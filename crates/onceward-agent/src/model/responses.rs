//! OpenAI's Responses API, used so that the provider keeps nothing: each request has the whole history.

use onceward::Json;
use serde_json::json;

use super::{Answer, Call, Model, Offer, Prompt, Reply, arguments, schema, sendable};

/// Encrypted reasoning comes unasked. Asking for it with `include` is refused by the models that do not reason.
pub(super) fn body(model: &Model, prompt: &Prompt<'_>) -> Json {
    // The newest models leave the field `instructions` out of their prompt cache.
    let system = (!prompt.instructions.is_empty()).then(|| json!({"role": "system", "content": prompt.instructions}));
    let mut body = json!({"model": model.name, "stream": true, "store": false, "max_output_tokens": model.max_tokens});
    // A strict tool must require all its properties, which few MCP tools do.
    let tool = |Offer { name, description, schema }: &&Offer| {
        let parameters = schema::for_openai(schema);
        json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": false})
    };
    if !prompt.offers.is_empty() {
        body["tools"] = prompt.offers.iter().map(tool).collect();
    }
    body["input"] = system.iter().chain(prompt.messages).cloned().collect();
    body
}

pub(super) fn answer((call, answer): (&Call, Answer)) -> Json {
    json!({"type": "function_call_output", "call_id": call.id, "output": answer.into_text()})
}

pub(super) fn reply(events: &[Json]) -> Reply {
    // Only when an item is done is its encrypted reasoning whole. Some servers give the items only at the end.
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    let mut items: Vec<_> = done.map(|event| event["item"].clone()).collect();
    if items.is_empty() {
        items.extend(
            events.iter().rev().find_map(|it| it["response"]["output"].as_array()).into_iter().flatten().cloned(),
        );
    }
    items.retain(Json::is_object);
    // The API refuses reasoning that led to nothing, as the end of a cut-off reply may be.
    items.truncate(items.iter().rposition(|item| item["type"] != "reasoning").map_or(0, |last| last + 1));
    drop_stored_reasoning(&mut items);
    let (mut calls, mut text) = (Vec::new(), String::new());
    for item in &mut items {
        if item["type"] == "message" {
            let parts = item["content"].as_array().into_iter().flatten();
            let said: String = parts.filter_map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect();
            // What a model says on its way to the answer is not part of that.
            text = if item["phase"] == "final_answer" { said } else { text + &said };
        } else if item["type"] == "function_call" {
            let [id, name, written] =
                ["call_id", "name", "arguments"].map(|field| item[field].as_str().unwrap_or_default().to_owned());
            calls.push(Call { id, name, arguments: arguments(&written) });
            item["arguments"] = sendable(written).into();
        }
    }
    Reply { message: items.into(), text, calls, ..Reply::default() }
}

/// Reasoning that has only an id cannot be sent back, as nothing is stored under that id. The provider would look for it
/// through the ids of the other items too.
fn drop_stored_reasoning(items: &mut Vec<Json>) {
    let has_content = |item: &Json| {
        item["encrypted_content"].as_str().is_some_and(|it| !it.is_empty()) || item["content"].get(0).is_some()
    };
    let count = items.len();
    items.retain(|item| item["type"] != "reasoning" || has_content(item));
    if items.len() < count {
        let ours = items.iter_mut().filter(|item| item["type"] == "message" || item["type"] == "function_call");
        ours.filter_map(Json::as_object_mut).for_each(|item| drop(item.shift_remove("id")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply_of(items: &[&Json]) -> Reply {
        reply(&items.iter().map(|item| json!({"type": "response.output_item.done", "item": item})).collect::<Vec<_>>())
    }

    fn message(phase: &str, text: &str) -> Json {
        json!({"type": "message", "id": "m", "phase": phase, "content": [{"text": text}]})
    }

    #[test]
    fn the_answer_leaves_out_what_was_said_on_the_way() {
        assert_eq!(reply_of(&[&message("commentary", "Looking."), &message("final_answer", "42")]).text, "42");
    }

    #[test]
    fn only_reasoning_that_can_be_sent_back_is_kept() {
        let (stored, said) = (json!({"type": "reasoning", "id": "r"}), message("final_answer", "42"));
        let encrypted = json!({"type": "reasoning", "encrypted_content": "AAAA"});
        assert_eq!(reply_of(&[&encrypted, &said, &encrypted]).message, json!([encrypted, said]));
        let without_id = json!({"type": "message", "phase": "final_answer", "content": [{"text": "42"}]});
        assert_eq!(reply_of(&[&stored, &said]).message, json!([without_id]));
    }

    #[test]
    fn items_that_come_only_at_the_end_are_found() {
        let call = json!({"type": "function_call", "call_id": "a", "name": "ping", "arguments": ""});
        let reply = reply(&[json!({"type": "response.completed", "response": {"output": [call]}})]);
        assert_eq!((reply.calls[0].id.as_str(), &reply.calls[0].arguments), ("a", &Some(json!({}))));
    }
}
