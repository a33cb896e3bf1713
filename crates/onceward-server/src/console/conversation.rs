//! A run's latest messages, in whichever provider's or framework's shape they are.

use maud::{Markup, html};
use onceward::operation::RunSummary;
use onceward::{Json, Outcome, Result};
use onceward_core::text::clipped;

use super::layout::{self, BRIEFLY, text, value};
use super::timeline;
use super::visit::{Visit, run_link};
use crate::calls::{Calls, messages_in};

const MESSAGES_SHOWN: usize = 200;
const CHARACTERS_SHOWN: usize = 20_000;

pub(super) async fn view(visit: &Visit, run: &RunSummary) -> Result<Markup> {
    let (entries, mut calls) = (timeline::entries(visit, run, None).await?, Calls::default());
    for entry in &entries {
        calls.see(entry);
    }
    for entry in entries.iter().rev() {
        let data = entry.plain()?["data"].take();
        let places = [&data["call"]["args"], &data["state"], &data["result"], &data["input"]];
        let Some(messages) = places.into_iter().find_map(|place| messages_in(place, 2)) else { continue };
        // A call that was retried has its result in a later entry.
        let result = &match calls.all.get(&entry.seq).and_then(|call| call.outcome.as_ref()) {
            Some(Outcome::Result(result)) => result.plain()?,
            _ => Json::Null,
        };
        let replies = [
            &result["reply"]["choices"][0]["message"],
            &result["choices"][0]["message"],
            &result["reply"],
            &result["message"],
            result,
        ];
        let reply = replies.into_iter().find(|it| it["role"].is_string());
        let hidden = messages.len().saturating_sub(MESSAGES_SHOWN);
        return Ok(html! {
            div.talk #talk data-live {
                p.quiet {
                    "As it stood at " a href=(run_link(&run.id, "state", Some(entry.seq.0))) { "entry " (entry.seq) }
                    @if hidden > 0 { ", less its first " (hidden) " messages" } "."
                }
                @for it in messages[hidden..].iter().chain(reply) { (message(it)) }
                @if let Some(words) = result.as_str() { (message(&serde_json::json!({"role": "assistant", "content": words}))) }
            }
        });
    }
    let advice =
        html! { "When its latest calls or its state hold a list of messages with roles, they are shown here." };
    Ok(layout::empty("No conversation", advice))
}

fn message(message: &Json) -> Markup {
    let role = message["role"].as_str().or(message["type"].as_str()).unwrap_or("message");
    let calls = message["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
    html! {
        article.message.mine[matches!(role, "user" | "human")] {
            h3 { (text(clipped(role, 40))) }
            @match &message["content"] {
                Json::Array(parts) => { @for it in parts { (part(it)) } },
                Json::Null if calls.is_empty() => (part(message)),
                Json::Null => {},
                words => (part(words)),
            }
            @for call in calls { (part(call.get("function").unwrap_or(call))) }
        }
    }
}

fn part(part: &Json) -> Markup {
    let field = |names: [&str; 3]| names.iter().find_map(|name| part.get(name));
    let words = part.as_str().or(field(["text", "thinking", "content"]).and_then(Json::as_str));
    html! {
        @if let Some(words) = words {
            @if !words.is_empty() { p { (text(clipped(words, CHARACTERS_SHOWN))) } }
        } @else if let Some(args) = field(["arguments", "input", "args"]) {
            p.quiet { "Calls " b { (text(part["name"].as_str().or(part["toolName"].as_str()).unwrap_or_default())) } }
            (value(&args.as_str().and_then(|it| serde_json::from_str(it).ok()).unwrap_or(args.clone()), BRIEFLY))
        } @else {
            (value(part, BRIEFLY))
        }
    }
}
