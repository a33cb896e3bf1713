//! AG-UI's events.
//!
//! Each text and each tool call of a reply is a message of its own, and a question is an interrupt. Only a
//! `MESSAGES_SNAPSHOT` takes a message back, and it replaces the client's whole list. So it hands the client's earlier
//! messages back to it, as they came.

use std::collections::HashSet;

use onceward_core::{Error, Json, Result, Seq, Time, Timestamp, Wait};
use serde_json::json;

use super::request::{Answering, Asked, Message, items, reply_id, reply_in};
use super::tools::{End, Tool, is_approval, reason_for};
use super::transcript::Part;
use super::{Ending, Events};

/// What the id of an interrupt begins with if it is an approval. Any other's payload is the answer itself.
const APPROVAL: &str = "approve:";

pub(super) fn decode(mut body: Json) -> Result<(Asked, Encoder)> {
    let text = |name: &str| {
        let missing = || Error::Invalid(format!("the body needs a `{name}`, as AG-UI's RunAgentInput has"));
        body[name].as_str().map(str::to_owned).ok_or_else(missing)
    };
    let (thread, run) = (text("threadId")?, text("runId")?);
    let answers = items(&body["resume"]).iter().filter_map(|it| answer_in(it).transpose()).collect::<Result<_>>()?;
    let history = body["messages"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let last = history.last().filter(|it| it["role"] == "user");
    let message = last.map(|it| Message::read(&it["id"], &it["content"])).transpose()?;
    let reply = history.iter().rev().take_while(|it| it["role"] != "user").find_map(|it| reply_in(&it["id"]));
    Ok((Asked { answers, message, reply }, Encoder { thread, run, history, ..Encoder::default() }))
}

fn answer_in(entry: &Json) -> Result<Option<Answering>> {
    let unclear = || Error::Invalid("each entry of `resume` needs an `interruptId` and a `status`".to_owned());
    let (id, payload) = (entry["interruptId"].as_str().ok_or_else(unclear)?, &entry["payload"]);
    Ok(match (id.strip_prefix(APPROVAL), entry["status"].as_str()) {
        (Some(wait), Some("resolved")) if !payload.is_boolean() => Some(Answering::approval(wait, payload)?),
        (wait, Some("resolved")) => Some(Answering::question(wait.unwrap_or(id), payload)),
        (Some(wait), Some("cancelled")) => {
            Some(Answering { is_dismissal: true, ..Answering::question(wait, &false.into()) })
        }
        // A question has no answer that means "none". If it is still open, it is asked again.
        (None, Some("cancelled")) => None,
        _ => return Err(unclear()),
    })
}

#[derive(Default)]
pub(super) struct Encoder {
    thread: String,
    run: String,
    reply: String,
    /// The client's messages, until the response starts.
    history: Vec<Json>,
    /// From then on, those that are not of this reply, each followed by a comma. As text, they take far less memory.
    earlier: String,
    /// The ids of the messages of this reply that the client came with, until they have been put right.
    brought: Vec<String>,
    shown: Vec<Part>,
    /// The text messages that have been started and not ended.
    open: Vec<String>,
    /// The custom events that have been sent. They are not messages, and cannot be taken back.
    told: HashSet<String>,
}

impl Encoder {
    /// The id of a part's message, if it has one.
    fn id_of(&self, part: &Part) -> Option<String> {
        match part {
            Part::Text { id, .. } => Some(format!("{}-{id}", self.reply)),
            Part::Tool(tool) => Some(format!("{}-{}", self.reply, tool.id)),
            Part::Data { .. } => None,
        }
    }

    fn close_texts(&mut self, out: &mut Events) {
        self.open.drain(..).for_each(|id| out.add(json!({"type": "TEXT_MESSAGE_END", "messageId": id})));
    }

    /// Leaves the client with only those of the first `parts` that it already has, in their present form.
    fn take_back(&mut self, parts: &[Part], out: &mut Events) {
        self.close_texts(out);
        let shown: Vec<_> = self.shown.iter().filter_map(|part| self.id_of(part)).collect();
        let mut had = std::mem::take(&mut self.brought).into_iter().chain(shown);
        let (mut messages, mut kept) = (Vec::new(), Vec::new());
        for part in parts {
            let Some(id) = self.id_of(part) else {
                kept.push(part.clone());
                continue;
            };
            // A snapshot does not reorder the messages that a client has.
            if had.next().as_ref() != Some(&id) {
                break;
            }
            if let Part::Tool(tool) = part {
                let function = json!({"name": tool.name, "arguments": tool.input.to_string()});
                let call = json!({"id": tool.id, "type": "function", "function": function});
                messages.push(json!({"id": id, "role": "assistant", "toolCalls": [call]}));
                kept.push(Part::Tool(Box::new(Tool { end: None, ..(**tool).clone() })));
            } else {
                messages.push(json!({"id": id, "role": "assistant", "content": part.text()}));
                kept.push(part.clone());
            }
        }
        let all = self.earlier.clone() + &with_commas(&messages);
        out.add(format_args!(r#"{{"type":"MESSAGES_SNAPSHOT","messages":[{}]}}"#, all.trim_end_matches(',')));
        self.shown = kept;
    }
}

impl super::Encoder for Encoder {
    fn start(&mut self, message: Option<Seq>, out: &mut Events) {
        out.add(json!({"type": "RUN_STARTED", "threadId": self.thread, "runId": self.run}));
        let Some(message) = message else { return };
        let is_earlier = |it: &Json| reply_in(&it["id"]) != Some(message);
        let (history, brought): (Vec<_>, Vec<_>) = std::mem::take(&mut self.history).into_iter().partition(is_earlier);
        let ids = brought.iter().filter(|it| it["role"] != "tool").filter_map(|it| it["id"].as_str());
        (self.reply, self.earlier, self.brought) =
            (reply_id(message), with_commas(&history), ids.map(str::to_owned).collect());
    }

    fn show(&mut self, parts: Vec<Part>, out: &mut Events) {
        if !self.brought.is_empty() || !Part::all_grow_into(&self.shown, &parts) {
            self.take_back(&parts, out);
        }
        let before = std::mem::take(&mut self.shown);
        for (at, part) in parts.iter().enumerate() {
            let message = self.id_of(part).unwrap_or_default();
            match (part, before.get(at)) {
                (Part::Data { id, name, value }, _) => {
                    if self.told.insert(id.clone()) {
                        let metadata = json!({"id": format!("{}-{id}", self.reply)});
                        out.add(json!({"type": "CUSTOM", "name": name, "value": value, "metadata": metadata}));
                    }
                }
                (part, Some(shown)) if part == shown => {}
                (Part::Text { text, .. }, shown) => {
                    if !self.open.contains(&message) {
                        out.add(json!({"type": "TEXT_MESSAGE_START", "messageId": message, "role": "assistant"}));
                        self.open.push(message.clone());
                    }
                    let delta = &text[shown.and_then(Part::text).map_or(0, str::len)..];
                    out.add(json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": message, "delta": delta}));
                }
                (Part::Tool(tool), shown) => {
                    if shown.is_none() {
                        self.close_texts(out);
                        start_tool(tool, &message, out);
                    }
                    end_tool(tool, &message, out);
                }
            }
        }
        self.shown = parts;
    }

    fn waiting(&mut self, kinds: &[String], out: &mut Events) {
        out.add(json!({"type": "CUSTOM", "name": "waiting", "value": kinds}));
    }

    fn end(&mut self, ending: Ending, out: &mut Events) {
        self.close_texts(out);
        let outcome = match ending {
            Ending::Replied => json!({"type": "success"}),
            Ending::Asking => {
                let asked = |part: &Part| match part {
                    Part::Tool(tool) => tool.question.as_ref().map(|wait| interrupt(&tool.id, wait)),
                    _ => None,
                };
                json!({"type": "interrupt", "interrupts": self.shown.iter().filter_map(asked).collect::<Json>()})
            }
            Ending::Interrupted => json!({"type": "cancelled"}),
            Ending::Failed { code, message } => {
                return out.add(json!({"type": "RUN_ERROR", "message": message, "code": code}));
            }
        };
        out.add(json!({"type": "RUN_FINISHED", "threadId": self.thread, "runId": self.run, "outcome": outcome}));
    }
}

fn with_commas(messages: &[Json]) -> String {
    messages.iter().flat_map(|message| [message.to_string(), ",".to_owned()]).collect()
}

fn start_tool(Tool { id, name, input, .. }: &Tool, message: &str, out: &mut Events) {
    out.add(json!({"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name, "parentMessageId": message}));
    out.add(json!({"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": input.to_string()}));
    out.add(json!({"type": "TOOL_CALL_END", "toolCallId": id}));
}

fn end_tool(Tool { id, end, .. }: &Tool, message: &str, out: &mut Events) {
    let content = match end {
        Some(End::Output(Json::String(text))) => text.clone(),
        Some(End::Output(output)) => output.to_string(),
        Some(End::Denied) => "The call was denied.".to_owned(),
        Some(End::Failed(text)) => (*text).to_owned(),
        None => return,
    };
    let message = format!("{message}-result");
    out.add(json!({"type": "TOOL_CALL_RESULT", "messageId": message, "toolCallId": id, "content": content}));
}

fn interrupt(tool: &str, wait: &Wait) -> Json {
    let (id, reason, schema) = if is_approval(wait) {
        let fields = json!({"approved": {"type": "boolean"}, "reason": {"type": "string"}});
        let schema = json!({"type": "object", "properties": fields, "required": ["approved"]});
        (format!("{APPROVAL}{}", wait.id), "tool_call", schema)
    } else {
        (wait.id.clone(), "input_required", wait.detail["schema"].clone())
    };
    let mut interrupt = json!({"id": id, "reason": reason, "message": reason_for(wait), "toolCallId": tool});
    if schema.is_object() {
        interrupt["responseSchema"] = schema;
    }
    if let Some(deadline) = wait.detail["deadline"].as_u64() {
        interrupt["expiresAt"] = Time(Timestamp(deadline)).to_string().into();
    }
    interrupt
}
