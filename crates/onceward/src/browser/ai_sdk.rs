//! The AI SDK's UI message stream, which `useChat` reads.
//!
//! A reply is one assistant message. `reset-step` makes the client drop all its parts since the last `start-step`. We
//! never send that, so a reset empties the whole message.

use onceward_core::{Error, Json, Result, Seq};
use serde_json::json;

use super::request::{Answering, Asked, Message, items, reply_id, reply_in};
use super::tools::{End, Tool, is_approval, reason_for};
use super::transcript::Part;
use super::{Ending, Events};

pub(super) fn decode(body: Json) -> Result<Asked> {
    let messages = items(&body["messages"]);
    let Some(last) = messages.last() else { return Ok(Asked::default()) };
    let message = match last["role"].as_str() {
        Some("user") => Some(Message::read(&last["id"], &last["parts"])?),
        Some("assistant") => None,
        _ => return Err(Error::Invalid("the role of the last message must be `user` or `assistant`".to_owned())),
    };
    // An approval may be in a reply before the last message. The client then names that reply, and goes on with it.
    let is_named = |it: &&Json| it["id"].is_string() && it["id"] == body["messageId"];
    let reply = messages.iter().rfind(is_named).or(Some(last)).filter(|it| it["role"] == "assistant");
    let parts = reply.map_or(&[][..], |it| items(&it["parts"]));
    let answers = parts.iter().filter_map(answer_in).collect::<Result<_>>()?;
    Ok(Asked { answers, message, reply: reply.and_then(|it| reply_in(&it["id"])) })
}

fn answer_in(part: &Json) -> Option<Result<Answering>> {
    match part["state"].as_str()? {
        "approval-responded" => Some(Answering::approval(part["approval"]["id"].as_str()?, &part["approval"])),
        "output-available" if part["providerExecuted"] == false => {
            Some(Ok(Answering::question(part["toolCallId"].as_str()?, &part["output"])))
        }
        _ => None,
    }
}

#[derive(Default)]
pub(super) struct Encoder {
    shown: Vec<Part>,
}

impl super::Encoder for Encoder {
    fn start(&mut self, message: Option<Seq>, out: &mut Events) {
        let Some(message) = message else { return };
        out.add(json!({"type": "start", "messageId": reply_id(message)}));
        // The client may be going on with its copy of this message.
        out.add(json!({"type": "reset-step"}));
    }

    fn show(&mut self, parts: Vec<Part>, out: &mut Events) {
        if !Part::all_grow_into(&self.shown, &parts) {
            out.add(json!({"type": "reset-step"}));
            self.shown.clear();
        }
        for (at, part) in parts.iter().enumerate() {
            match (part, self.shown.get(at)) {
                (part, Some(shown)) if part == shown => {}
                (Part::Text { id, text }, shown) => {
                    if shown.is_none() {
                        out.add(json!({"type": "text-start", "id": id}));
                    }
                    let delta = &text[shown.and_then(Part::text).map_or(0, str::len)..];
                    out.add(json!({"type": "text-delta", "id": id, "delta": delta}));
                }
                (Part::Data { id, name, value }, _) => {
                    out.add(json!({"type": format!("data-{name}"), "id": id, "data": value}));
                }
                (Part::Tool(tool), Some(Part::Tool(shown))) => show_tool(tool, Some(shown), out),
                (Part::Tool(tool), _) => show_tool(tool, None, out),
            }
        }
        self.shown = parts;
    }

    fn waiting(&mut self, kinds: &[String], out: &mut Events) {
        out.add(json!({"type": "data-waiting", "data": kinds, "transient": true}));
    }

    fn end(&mut self, ending: Ending, out: &mut Events) {
        for part in &self.shown {
            if let Part::Text { id, .. } = part {
                out.add(json!({"type": "text-end", "id": id}));
            }
        }
        out.add(match ending {
            Ending::Replied => json!({"type": "finish", "finishReason": "stop"}),
            Ending::Asking => json!({"type": "finish", "finishReason": "tool-calls"}),
            Ending::Interrupted => json!({"type": "abort", "reason": "The reply was interrupted."}),
            Ending::Failed { message, .. } => json!({"type": "error", "errorText": message}),
        });
        out.0.push_str("data: [DONE]\n\n");
    }
}

fn show_tool(tool: &Tool, shown: Option<&Tool>, out: &mut Events) {
    let Tool { id, name, input, question, decided, end } = tool;
    // Any other question is a tool that the client runs, and whose output is the answer.
    let is_ours = question.as_ref().is_none_or(is_approval);
    if shown.is_none() || !is_ours {
        out.add(json!({
            "type": "tool-input-available", "toolCallId": id, "toolName": name, "input": input,
            "providerExecuted": is_ours,
        }));
    }
    if let Some((approval, approved)) = decided.as_ref().filter(|_| shown.is_none_or(|it| it.decided != *decided)) {
        out.add(json!({"type": "tool-approval-request", "toolCallId": id, "approvalId": approval}));
        out.add(json!({"type": "tool-approval-response", "approvalId": approval, "approved": approved}));
    }
    if let Some(wait) = question.as_ref().filter(|_| is_ours) {
        let reason = reason_for(wait);
        out.add(json!({"type": "tool-approval-request", "toolCallId": id, "approvalId": wait.id, "reason": reason}));
    }
    let error = |text: &str| json!({"type": "tool-output-error", "toolCallId": id, "errorText": text});
    match end {
        Some(End::Output(it)) => out.add(json!({"type": "tool-output-available", "toolCallId": id, "output": it})),
        Some(End::Denied) if decided.is_some() => out.add(json!({"type": "tool-output-denied", "toolCallId": id})),
        // The client's types have no denial without its approval.
        Some(End::Denied) => out.add(error("The call was denied.")),
        Some(End::Failed(text)) => out.add(error(text)),
        None => {}
    }
}
