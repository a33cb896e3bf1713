//! A run's calls, and what else happened to it, a page of entries at a time.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use onceward::operation::{Entries, RunSummary};
use onceward::{Entry, Event, Failure, Json, Outcome, Result, Seq};
use onceward_core::Timestamp;
use onceward_core::run::CallKind;
use onceward_core::text::clipped;

use super::context::{PageContext, run_link};
use super::layout::{BRIEFLY, cost, number, pill, span, text, time, value};
use crate::calls::{Call, Calls};

pub(super) const AT_ONCE: u64 = 80;

/// The entries from `from`, or else the last ones.
pub(super) async fn entries(cx: &PageContext, run: &RunSummary, from: Option<u64>) -> Result<Vec<Entry>> {
    let from = Seq(from.unwrap_or(run.entries.saturating_sub(AT_ONCE)));
    cx.ask(Entries { run: run.id.clone(), from, limit: AT_ONCE as usize }).await
}

pub(super) async fn view(cx: &PageContext, run: &RunSummary, from: Option<u64>) -> Result<Markup> {
    let entries = entries(cx, run, from).await?;
    let (first, next) =
        (entries.first().map_or(run.entries, |it| it.seq.0), entries.last().map_or(run.entries, |it| it.seq.0 + 1));
    let (mut calls, mut others) = (Calls::default(), BTreeMap::new());
    let earlier: BTreeSet<_> = entries.iter().filter_map(|entry| entry.settles).filter(|seq| seq.0 < first).collect();
    // The entry before the page may be the charge for its first call.
    let charge = first.checked_sub(1).map(Seq).filter(|seq| !earlier.contains(seq));
    for from in earlier.iter().copied().chain(charge) {
        for opening in cx.ask(Entries { run: run.id.clone(), from, limit: 1 }).await? {
            if earlier.contains(&from) || matches!(opening.event, Event::CostCharged { .. }) {
                calls.see(&opening);
            }
        }
    }
    for entry in &entries {
        let is_upkeep = ["cost.", "model.", "journal.", "workspace.piece", "note.attached"]
            .iter()
            .any(|it| entry.event.kind().starts_with(it));
        let is_notable = entry.settles.is_some()
            && (entry.event.kind().starts_with("loop.") || matches!(entry.event, Event::QuestionAnswered { .. }));
        let is_routine = matches!(entry.event, Event::RunLeased { recovers: false, .. });
        if !(calls.see(entry) || is_upkeep || is_routine) || is_notable {
            others.insert(entry.seq, entry);
        }
    }
    let edits: Vec<_> = entries.iter().filter_map(|it| Some((it.event.rewind()?.at, it.seq))).collect();
    let is_behind = |seq| edits.iter().any(|(to, from)| *to < seq && seq < *from);
    // The bars are of work. A person's hour would make all of that look like nothing.
    let is_work = |call: &&Call| matches!(call.kind(), CallKind::Step | CallKind::Effect);
    let longest = calls.all.values().filter(is_work).map(took).max().unwrap_or(0).max(1);
    let mut rows: BTreeMap<_, _> = others.into_iter().map(|(seq, entry)| (seq, happening(run, entry))).collect();
    rows.extend(calls.all.iter().map(|(seq, call)| (*seq, row(run, *seq, call, is_work(&call).then_some(longest)))));
    Ok(html! {
        div #timeline data-live {
            @if first > 0 || next < run.entries {
                nav.row.pages aria-label="Pages" {
                    span.quiet { "Entries " (number(first)) " to " (number(next.saturating_sub(1))) }
                    @if first > 0 {
                        a.button href=(run_link(&run.id, "", Some(0))) { "First" }
                        a.button href=(run_link(&run.id, "", Some(first.saturating_sub(AT_ONCE)))) { "Earlier" }
                    }
                    @if next < run.entries {
                        a.button href=(run_link(&run.id, "", Some(next))) { "Later" }
                        a.button href=(run_link(&run.id, "", None)) { "Latest" }
                    }
                }
            }
            div.timeline { @for (seq, row) in &rows { div.behind[is_behind(*seq)] { (row) } } }
        }
    })
}

fn took(call: &Call) -> u64 {
    Timestamp::until(call.began, call.latest.0).0
}

fn row(run: &RunSummary, seq: Seq, call: &Call, longest: Option<u64>) -> Markup {
    let args = call.args();
    let (result, error) = match &call.outcome {
        Some(Outcome::Result(result)) => (result.shown().ok(), None),
        Some(Outcome::Error(error)) => (None, Some(error)),
        None => (None, None),
    };
    let stage = match call.latest.1 {
        _ if error.is_some_and(|it| it.class == Failure::DENIED) => Some("denied"),
        _ if error.is_some() => Some("failed"),
        "effect.doubted" => Some("doubt"),
        "effect.skipped" => Some("already done"),
        "wait.expired" if call.kind() != CallKind::Timer => Some("expired"),
        kind @ ("call.cancelled" | "call.withdrawn" | "step.edited" | "step.retrying" | "effect.stale") => {
            kind.split('.').nth(1)
        }
        _ => (!call.has_ended).then_some("open"),
    };
    html! {
        details id={ "entry-" (seq) } {
            summary {
                span.seq { (seq) }
                span.kind { (pill(call.kind())) }
                span.what {
                    b { (text(call.name())) } " "
                    @if let Some(stage) = stage { (pill(stage)) " " }
                    @if call.attempts > 1 { span.pill.warn { (call.attempts) " attempts" } " " }
                    span.quiet { @if let Some(result) = &result { "→ " (gist(result)) } @else { (gist(&args)) } }
                }
                span.end.quiet.cost { (cost(&call.cost)) }
                span.end.took { @if call.has_ended { (span(onceward::Millis(took(call)))) } }
                span.bar { @if let Some(longest) = longest { progress max=(longest) value=(took(call)) aria-hidden="true" {} } }
            }
            div.sides {
                div { h3 { "Arguments" } (value(&args, BRIEFLY)) }
                div {
                    @if let Some(result) = &result { h3 { "Result" } (value(result, BRIEFLY)) }
                    @if let Some(error) = error { h3 { "Error" } pre { (text(clipped(error, BRIEFLY))) } }
                }
            }
            (footer(run, seq, call.began))
        }
    }
}

fn happening(run: &RunSummary, entry: &Entry) -> Markup {
    let data = entry.shown_data().unwrap_or_default();
    let words = match &entry.event {
        Event::RunLeased { .. } => "taken over from a process that had died".to_owned(),
        Event::RunEdited { rewind } => format!("edited, and goes on from entry {}", rewind.at),
        Event::LoopCheckpoint { turn, .. } => format!("checkpoint for turn {turn}"),
        event => event.kind().trim_start_matches("run.").replace(['.', '_'], " "),
    };
    let error = &data["error"]["message"];
    let told =
        ["result", "input", "reason", "state", "observed", "value", "answer"].iter().find_map(|field| data.get(field));
    html! {
        details.happening id={ "entry-" (entry.seq) } {
            summary {
                span.seq { (entry.seq) }
                span.kind {}
                span.what { (words) " " span.quiet { @if let Some(told) = told.or(Some(error).filter(|it| !it.is_null())) { (gist(told)) } } }
                span.end.quiet.by { (text(&entry.actor)) }
            }
            div { (value(&data, BRIEFLY)) }
            (footer(run, entry.seq, entry.time))
        }
    }
}

fn gist(json: &Json) -> String {
    text(clipped(json, 140))
}

fn footer(run: &RunSummary, seq: Seq, at: Timestamp) -> Markup {
    html! { p.quiet { (time(at)) " · " a href=(run_link(&run.id, "state", Some(seq.0))) { "See the run at this entry" } } }
}
