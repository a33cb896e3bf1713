//! Anthropic's messages.

use std::collections::BTreeMap;

use onceward::Json;
use serde_json::json;

use super::{Answer, Call, Model, Offer, Prompt, Reply, arguments, extend, schema};

pub(super) const VERSION: &str = "2023-06-01";

pub(super) fn body(model: &Model, prompt: &Prompt<'_>) -> Json {
    let mut body = json!({"model": model.name, "stream": true, "max_tokens": model.max_tokens});
    // Up here it follows the end of the history, and so no message has to change.
    body["cache_control"] = json!({"type": "ephemeral"});
    let tool = |Offer { name, description, schema }: &&Offer| json!({"name": name, "description": description, "input_schema": schema::flattened(schema)});
    if !prompt.offers.is_empty() {
        body["tools"] = prompt.offers.iter().map(tool).collect();
    }
    if !prompt.instructions.is_empty() {
        body["system"] = prompt.instructions.into();
    }
    body["messages"] = prompt.messages.into();
    body
}

pub(super) fn answer((call, Answer { text, is_error }): (&Call, Answer)) -> Json {
    json!({"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": is_error})
}

pub(super) fn reply(events: &[Json], is_paused: bool) -> Reply {
    let mut parts = Parts::default();
    events.iter().for_each(|event| parts.take(event));
    // No call of a paused reply is made, and the API refuses a call that has no result.
    parts.blocks.retain(|_, (block, _)| !is_paused || block["type"] != "tool_use");
    parts.finish()
}

#[derive(Default)]
struct Parts {
    /// By index, each with the text of its input.
    blocks: BTreeMap<u64, (Json, String)>,
    container: Option<String>,
}

impl Parts {
    fn take(&mut self, event: &Json) {
        let (index, delta) = (event["index"].as_u64().unwrap_or(0), &event["delta"]);
        let container = [delta, &event["message"]].into_iter().find_map(|it| it["container"]["id"].as_str());
        self.container = container.map(str::to_owned).or(self.container.take());
        match (event["type"].as_str().unwrap_or_default(), self.blocks.get_mut(&index)) {
            ("content_block_start", _) if event["content_block"].is_object() => {
                self.blocks.insert(index, (event["content_block"].clone(), String::new()));
            }
            ("content_block_delta", Some((block, input))) => {
                *input += delta["partial_json"].as_str().unwrap_or_default();
                for field in ["text", "thinking", "signature", "content", "encrypted_content"]
                    .into_iter()
                    .filter(|field| delta[field].is_string())
                {
                    extend(&mut block[field], &delta[field]);
                }
                if delta["citation"].is_object() {
                    extend(&mut block["citations"], &json!([delta["citation"]]));
                }
            }
            ("content_block_stop", _) if event["incomplete"] == true => drop(self.blocks.remove(&index)),
            _ => {}
        }
    }

    fn finish(self) -> Reply {
        let (mut content, mut calls, mut text) = (Vec::new(), Vec::new(), String::new());
        for (mut block, input) in self.blocks.into_values() {
            // llama.cpp begins a call with no `input`.
            if block.get("input").is_some() || block["type"] == "tool_use" {
                let arguments = if input.is_empty() {
                    Some(block.get("input").cloned().unwrap_or_else(|| json!({}))).filter(Json::is_object)
                } else {
                    arguments(&input)
                };
                block["input"] = arguments.clone().unwrap_or_else(|| json!({}));
                let [id, name] = ["id", "name"].map(|field| block[field].as_str().unwrap_or_default().to_owned());
                calls.extend((block["type"] == "tool_use").then_some(Call { id, name, arguments }));
            }
            text += block["text"].as_str().unwrap_or_default();
            // The API refuses an empty text that it has itself sent.
            content
                .extend(Some(block).filter(|block| block["text"].as_str().is_none_or(|text| !text.trim().is_empty())));
        }
        let message = json!({"role": "assistant", "content": content});
        Reply { message, text, calls, container: self.container, ..Reply::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(index: u64, block: Json) -> Json {
        json!({"type": "content_block_start", "index": index, "content_block": block})
    }

    fn delta(index: u64, delta: Json) -> Json {
        json!({"type": "content_block_delta", "index": index, "delta": delta})
    }

    fn events() -> Vec<Json> {
        vec![
            start(0, json!({"type": "thinking", "thinking": "h"})),
            delta(0, json!({"thinking": "m"})),
            delta(0, json!({"signature": "signed"})),
            start(1, json!({"type": "text", "text": ""})),
            start(2, json!({"type": "tool_use", "id": "a", "name": "pay", "input": {}})),
            delta(2, json!({"partial_json": "{\"cents\":"})),
            delta(2, json!({"partial_json": "5}"})),
        ]
    }

    #[test]
    fn signed_reasoning_and_calls_are_put_together_and_empty_text_is_left_out() {
        let reply = reply(&events(), false);
        let thinking = json!({"type": "thinking", "thinking": "hm", "signature": "signed"});
        let call = json!({"type": "tool_use", "id": "a", "name": "pay", "input": {"cents": 5}});
        assert_eq!(reply.message["content"], json!([thinking, call]));
        assert_eq!(reply.calls[0].arguments, Some(json!({"cents": 5})));
    }

    #[test]
    fn a_call_that_was_cut_off_has_no_arguments_and_a_paused_reply_has_no_calls() {
        assert_eq!(reply(&events()[..6], false).calls[0].arguments, None);
        assert!(reply(&events(), true).calls.is_empty());
    }
}
