//! OpenAI's chat completions, as llama.cpp, Ollama, vLLM and many others also serve them.

use std::collections::HashSet;

use onceward::Json;
use serde_json::{Map, json};

use super::{Answer, Call, Model, Offer, Prompt, Reply, arguments, extend, schema, sendable};

/// The fields of the API itself, in a model's message and in its calls.
const STANDARD: [&str; 6] = ["role", "content", "tool_calls", "id", "type", "function"];
/// The fields in which providers put reasoning and its signatures. They need these back.
const REASONING: [&str; 10] = [
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "reasoning_opaque",
    "reasoning_text",
    "encrypted_content",
    "extra_content",
    "thought_signature",
    "thinking_blocks",
    "provider_specific_fields",
];

pub(super) fn body(model: &Model, prompt: &Prompt<'_>) -> Json {
    let system = (!prompt.instructions.is_empty()).then(|| json!({"role": "system", "content": prompt.instructions}));
    let mut body = json!({"model": model.name, "stream": true, "stream_options": {"include_usage": true}});
    // OpenAI's own reasoning models refuse the older name, which is the only one that some servers know.
    if !model.extra.has("max_completion_tokens") {
        body[if model.is_official { "max_completion_tokens" } else { "max_tokens" }] = model.max_tokens.into();
    }
    let tool = |Offer { name, description, schema }: &&Offer| json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema::for_openai(schema)}});
    if !prompt.offers.is_empty() {
        body["tools"] = prompt.offers.iter().map(tool).collect();
    }
    body["messages"] = system.iter().chain(prompt.messages).cloned().map(accepted).collect();
    body
}

/// A message without the fields that a provider streams but refuses in a request, such as Groq's `channel`.
fn accepted(mut message: Json) -> Json {
    let trim = |it: &mut Json| {
        let is_accepted = |field: &str| STANDARD.contains(&field) || REASONING.contains(&field);
        it.as_object_mut().into_iter().for_each(|fields| fields.retain(|field, _| is_accepted(field)));
    };
    if message["role"] == "assistant" {
        trim(&mut message);
        message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten().for_each(trim);
    }
    message
}

pub(super) fn answer((call, answer): (&Call, Answer)) -> Json {
    json!({"role": "tool", "tool_call_id": call.id, "content": answer.into_text()})
}

pub(super) fn reply(events: &[Json]) -> Reply {
    let mut parts = Parts::default();
    events.iter().for_each(|event| parts.take(&event["choices"][0]["delta"]));
    parts.finish()
}

#[derive(Default)]
struct Parts {
    /// All the fields that were streamed. Which are sent back is decided for each request.
    message: Map<String, Json>,
    calls: Vec<PartialCall>,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    opaque: Map<String, Json>,
}

impl Parts {
    /// OpenRouter streams a block of reasoning in parts, and its signature holds only for the whole.
    fn take_reasoning(&mut self, part: &Json) {
        let Json::Array(blocks) = self.message.entry("reasoning_details").or_insert(json!([])) else { return };
        let is_same = |block: &&mut Json| ["type", "index"].iter().all(|field| block[field] == part[field]);
        match (blocks.last_mut().filter(is_same), part["type"].as_str(), part.as_object()) {
            (Some(block), Some("reasoning.text" | "reasoning.summary"), Some(fields)) => {
                for (field, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
                    match field.as_str() {
                        "text" | "summary" | "signature" => extend(&mut block[field], value),
                        _ => block[field] = value.clone(),
                    }
                }
            }
            _ => blocks.push(part.clone()),
        }
    }

    fn take_call(&mut self, part: &Json) {
        let (index, id) = (part["index"].as_u64(), part["id"].as_str().unwrap_or_default());
        // Some servers give all calls the same index, or none.
        let is_same =
            |call: &PartialCall| call.index == index && (id.is_empty() || call.id.is_empty() || call.id == id);
        let at = self.calls.iter().rposition(is_same).unwrap_or_else(|| {
            self.calls.push(PartialCall { index, ..PartialCall::default() });
            self.calls.len() - 1
        });
        let (call, function) = (&mut self.calls[at], &part["function"]);
        for (field, given) in [(&mut call.id, id), (&mut call.name, function["name"].as_str().unwrap_or_default())] {
            if field.is_empty() {
                given.clone_into(field);
            }
        }
        match &function["arguments"] {
            Json::Null => {}
            Json::String(text) => call.arguments += text,
            whole => call.arguments = whole.to_string(),
        }
        let is_opaque = |field: &str| !["index", "id", "type", "function"].contains(&field);
        let opaque = part.as_object().into_iter().flatten().filter(|(field, it)| is_opaque(field) && !it.is_null());
        call.opaque.extend(opaque.map(|(field, it)| (field.clone(), it.clone())));
    }

    fn take(&mut self, delta: &Json) {
        for (field, part) in delta.as_object().into_iter().flatten().filter(|(_, part)| !part.is_null()) {
            match field.as_str() {
                "role" => {}
                "tool_calls" => part.as_array().into_iter().flatten().for_each(|part| self.take_call(part)),
                "reasoning_details" => part.as_array().into_iter().flatten().for_each(|part| self.take_reasoning(part)),
                _ => extend(self.message.entry(field).or_insert(Json::Null), part),
            }
        }
    }

    fn finish(self) -> Reply {
        let mut message = json!({"role": "assistant", "content": ""});
        self.message.into_iter().for_each(|(field, value)| message[field] = value);
        let (mut calls, mut sent, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
        for (number, PartialCall { mut id, name, arguments: text, opaque, .. }) in (1..).zip(self.calls) {
            while id.is_empty() || !ids.insert(id.clone()) {
                id = format!("call_{number}{id}");
            }
            let (arguments, text) = (arguments(&text), sendable(text));
            let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": text}});
            opaque.into_iter().for_each(|(field, value)| call[field] = value);
            sent.push(call);
            calls.push(Call { id, name, arguments });
        }
        if !sent.is_empty() {
            message["tool_calls"] = sent.into();
        }
        let text = ["content", "refusal"].iter().filter_map(|field| message[field].as_str()).collect();
        Reply { message, text, calls, ..Reply::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply_of(deltas: &[Json]) -> Reply {
        reply(&deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]})).collect::<Vec<_>>())
    }

    fn part(index: u64, id: &str, arguments: &str) -> Json {
        json!({"tool_calls": [{"index": index, "id": id, "function": {"name": "pay", "arguments": arguments}}]})
    }

    #[test]
    fn calls_are_told_apart_by_index_or_by_id_and_each_gets_an_id_of_its_own() {
        let interleaved = [part(0, "", r#"{"n":"#), part(1, "", r#"{"n":2}"#), part(0, "", "1}")];
        let at_one_index = [part(0, "a", r#"{"n":"#), part(0, "", "1}"), part(0, "b", r#"{"n":2}"#)];
        for parts in [interleaved, at_one_index] {
            let calls = reply_of(&parts).calls;
            assert_eq!(calls.iter().map(|call| json!(call.arguments)).collect::<Json>(), json!([{"n": 1}, {"n": 2}]));
            assert_ne!(calls[0].id, calls[1].id);
        }
    }

    #[test]
    fn broken_arguments_are_neither_used_nor_sent_back() {
        let reply = reply_of(&[part(0, "a", r#"{"cents":5"#)]);
        assert_eq!(reply.calls[0].arguments, None);
        assert_eq!(reply.message["tool_calls"][0]["function"]["arguments"], "{}");
    }

    #[test]
    fn reasoning_is_sent_back_whole_and_a_providers_other_fields_are_not() {
        let detail = |text| json!({"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": text}]});
        let reply = reply_of(&[detail("h"), detail("m"), json!({"content": "Yes", "channel": "final"})]);
        let whole = &detail("hm")["reasoning_details"];
        assert_eq!(accepted(reply.message), json!({"role": "assistant", "content": "Yes", "reasoning_details": whole}));
    }
}
