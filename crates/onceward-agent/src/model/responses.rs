//! OpenAI's Responses API, used so that the provider keeps nothing: each request has the whole history.

use onceward::{Json, Tokens};
use serde_json::json;

use super::{Answer, Assembly, Call, Finish, Model, Offer, Prompt, Reply, arguments, schema};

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

#[derive(Default)]
pub(super) struct Parts {
    /// The items as each ended. Some servers leave them out of the last event.
    items: Vec<Json>,
    /// The response, as the last event has it.
    response: Option<Json>,
}

impl Assembly for Parts {
    fn take(&mut self, event: &Json) -> String {
        match event["type"].as_str().unwrap_or_default() {
            "response.output_text.delta" => return event["delta"].as_str().unwrap_or_default().to_owned(),
            "response.output_item.done" => self.items.push(event["item"].clone()),
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.response = Some(event["response"].clone());
            }
            _ => {}
        }
        String::new()
    }

    fn finish(self: Box<Self>) -> Option<(Reply, Finish, Tokens)> {
        let response = self.response?;
        let mut items = if self.items.is_empty() { response["output"].as_array()?.clone() } else { self.items };
        items.retain(Json::is_object);
        drop_stored_reasoning(&mut items);
        let (mut calls, mut text) = (Vec::new(), String::new());
        let parts = items.iter().filter_map(|item| item["content"].as_array()).flatten();
        let finish = match response["incomplete_details"]["reason"].as_str().or(response["status"].as_str())? {
            _ if parts.clone().any(|part| part["type"] == "refusal") => Finish::Refused,
            "completed" => Finish::Complete,
            "max_output_tokens" => Finish::CutOff,
            "content_filter" => Finish::Refused,
            _ => return None,
        };
        for item in &mut items {
            if item["type"] == "message" {
                let parts = item["content"].as_array().into_iter().flatten();
                let said: String =
                    parts.filter_map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect();
                // What a model says on its way to the answer is not part of that.
                text = if item["phase"] == "final_answer" { said } else { text + &said };
            } else if item["type"] == "function_call" {
                let [id, name, written] =
                    ["call_id", "name", "arguments"].map(|field| item[field].as_str().unwrap_or_default().to_owned());
                let arguments = arguments(&written);
                item["arguments"] = super::sendable(written).into();
                calls.push(Call { id, name, arguments: arguments.filter(|_| item["status"] != "incomplete") });
            }
        }
        let count = |pointer| response["usage"].pointer(pointer).and_then(Json::as_u64).unwrap_or(0);
        let tokens = Tokens::new(count("/input_tokens"), count("/output_tokens"))
            .cached(count("/input_tokens_details/cached_tokens"), 0);
        Some((Reply { message: items.into(), text, calls, ..Reply::default() }, finish, tokens))
    }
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
