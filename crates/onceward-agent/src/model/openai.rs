//! OpenAI's chat completions, as llama.cpp, Ollama, vLLM and many others also serve them.

use std::collections::HashSet;

use onceward::{Json, Tokens};
use serde_json::{Map, json};

use super::{Answer, Assembly, Call, Model, Offer, Prompt, Reply, arguments, extend};

pub(super) fn body(model: &Model, prompt: &Prompt<'_>) -> Json {
    let system = (!prompt.instructions.is_empty()).then(|| json!({"role": "system", "content": prompt.instructions}));
    let mut body = json!({"model": model.name, "stream": true, "stream_options": {"include_usage": true}});
    // OpenAI's own reasoning models refuse the older name, which is the only one that some servers know.
    if !model.extra.contains_key("max_completion_tokens") {
        body[if model.is_official { "max_completion_tokens" } else { "max_tokens" }] = model.max_tokens.into();
    }
    let tool = |Offer { name, description, schema }: &&Offer| json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}});
    if !prompt.offers.is_empty() {
        body["tools"] = prompt.offers.iter().map(tool).collect();
    }
    body["messages"] = system.iter().chain(prompt.messages).cloned().collect();
    if !prompt.offers.is_empty() && !prompt.may_call {
        body["tool_choice"] = "none".into();
    }
    body
}

pub(super) fn answer((call, Answer { text, is_error }): (&Call, Answer)) -> Json {
    json!({"role": "tool", "tool_call_id": call.id, "content": if is_error { format!("Error: {text}") } else { text }})
}

#[derive(Default)]
pub(super) struct Parts {
    /// Fields that are not known here, such as a provider's reasoning, are kept too.
    message: Map<String, Json>,
    calls: Vec<PartialCall>,
    reason: Option<String>,
    usage: Json,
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
}

impl Assembly for Parts {
    fn take(&mut self, event: &Json) -> String {
        let choice = &event["choices"][0];
        for (field, part) in choice["delta"].as_object().into_iter().flatten().filter(|(_, part)| !part.is_null()) {
            match field.as_str() {
                "role" => {}
                "tool_calls" => part.as_array().into_iter().flatten().for_each(|part| self.take_call(part)),
                _ => extend(self.message.entry(field).or_insert(Json::Null), part),
            }
        }
        self.reason =
            choice["finish_reason"].as_str().filter(|it| !it.is_empty()).map(str::to_owned).or(self.reason.take());
        extend(&mut self.usage, &event["usage"]);
        choice["delta"]["content"].as_str().unwrap_or_default().to_owned()
    }

    fn finish(self: Box<Self>) -> Option<(Reply, Tokens)> {
        let cut_off = matches!(self.reason?.as_str(), "length" | "content_filter");
        let mut message = json!({"role": "assistant", "content": ""});
        self.message.into_iter().for_each(|(field, value)| message[field] = value);
        let (mut calls, mut sent, mut ids, count) = (Vec::new(), Vec::new(), HashSet::new(), self.calls.len());
        for (number, PartialCall { mut id, name, arguments: text, opaque, .. }) in (1..).zip(self.calls) {
            while id.is_empty() || !ids.insert(id.clone()) {
                id = format!("call_{number}{id}");
            }
            let arguments = arguments(&text).filter(|_| !(cut_off && number == count));
            // Servers refuse a history that has broken arguments in it.
            let text = if arguments.is_some() && !text.trim().is_empty() { text } else { "{}".to_owned() };
            let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": text}});
            opaque.into_iter().for_each(|(field, value)| call[field] = value);
            sent.push(call);
            calls.push(Call { id, name, arguments });
        }
        if !sent.is_empty() {
            message["tool_calls"] = sent.into();
        }
        let count = |pointer| self.usage.pointer(pointer).and_then(Json::as_u64).unwrap_or(0);
        let (input, output) = (count("/prompt_tokens"), count("/completion_tokens"));
        let tokens = Tokens::new(input, output).cached(count("/prompt_tokens_details/cached_tokens"), 0);
        let text = ["content", "refusal"].iter().filter_map(|field| message[field].as_str()).collect();
        Some((Reply { message, text, calls, cut_off, tokens: 0 }, tokens))
    }
}
