//! A run's latest exchange with a model.

use maud::{Markup, html};
use onceward::operation::{Entries, RunSummary};
use onceward::{Event, Json, Result, Seq};
use onceward_core::exchange::{Exchange, Message};
use onceward_core::{SHOWN_PARTS, has_more_parts};

use super::context::{PageContext, run_link};
use super::layout::{self, BRIEFLY, text, value};

const ENTRIES_AT_ONCE: u64 = 50;
/// How far back an exchange is looked for.
const ENTRIES_SEARCHED: u64 = 2000;

pub(super) async fn view(cx: &PageContext, run: &RunSummary) -> Result<Markup> {
    let Some((seq, exchange)) = latest(cx, run).await? else {
        let advice = html! {
            "Calls to a model are shown here when they go through one of Onceward's adapters. "
            @if run.entries > ENTRIES_SEARCHED { "There is none in the last " (ENTRIES_SEARCHED) " entries." }
        };
        return Ok(layout::empty("No conversation", advice));
    };
    Ok(html! {
        div.talk #talk data-live {
            p.quiet {
                "As it stood at " a href=(run_link(&run.id, "state", Some(seq.0))) { "entry " (seq) }
                @if exchange.omitted > 0 { ", without the first " (exchange.omitted) " messages" } "."
            }
            @for it in exchange.messages.iter().chain(&exchange.reply) { (message(it)) }
            p.quiet {
                (text(exchange.answered_by.as_deref().or(exchange.model.as_deref()).unwrap_or("The model")))
                @if let Some((sent, received)) = exchange.input_tokens.zip(exchange.output_tokens) {
                    " · " (sent) " tokens in, " (received) " out"
                }
                @if let Some(reason) = &exchange.finish_reason { " · ended with " (text(reason)) }
            }
        }
    })
}

/// The latest exchange whose messages were kept, and that no edit has gone back past.
async fn latest(cx: &PageContext, run: &RunSummary) -> Result<Option<(Seq, Exchange)>> {
    let mut end = run.entries;
    for _ in 0..ENTRIES_SEARCHED / ENTRIES_AT_ONCE {
        let (from, mut entries) = (end.saturating_sub(ENTRIES_AT_ONCE), Vec::new());
        // A page of large entries may be shorter than was asked for.
        while from + (entries.len() as u64) < end {
            let next = from + entries.len() as u64;
            let page = cx.ask(Entries { run: run.id.clone(), from: Seq(next), limit: (end - next) as usize }).await?;
            if page.is_empty() {
                break;
            }
            entries.extend(page);
        }
        end = from;
        for entry in entries.into_iter().rev() {
            if let Some(rewind) = entry.event.rewind() {
                end = rewind.at.next().0;
                break;
            }
            if let Event::ModelAnswered { exchange: exchange @ Exchange { reply: Some(_), .. }, .. } = entry.event {
                return Ok(Some((entry.seq, exchange)));
            }
        }
    }
    Ok(None)
}

/// A tool call's arguments as JSON, or else as the text that the model wrote.
fn arguments(text: &str) -> Json {
    let parsed = (!has_more_parts(text, SHOWN_PARTS)).then(|| serde_json::from_str(text).ok());
    parsed.flatten().unwrap_or_else(|| text.into())
}

fn message(message: &Message) -> Markup {
    html! {
        article.message.mine[message.role == "user"] {
            h3 { (text(&message.role)) }
            @if !message.text.is_empty() { p { (text(&message.text)) } }
            @for call in &message.tool_calls {
                p.quiet { "Calls " b { (text(&call.name)) } }
                (value(&arguments(&call.arguments), BRIEFLY))
            }
        }
    }
}
