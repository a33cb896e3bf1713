//! Records, their verdicts and their signed history.

use maud::{Markup, html};
use onceward::operation::{ListRecords, NextStep, RecordEntries, RecordQuery, RecordView, ShowRecord};
use onceward::{Result, Seq};
use onceward_core::RecordId;
use onceward_core::text::clipped;
use serde::Deserialize;

use super::context::{PageContext, link};
use super::forms;
use super::layout::{self, BRIEFLY, IN_FULL, Page, facts, pill, run_name, text, time, value};

const STATUSES: [&str; 9] =
    ["proposed", "accepted", "active", "submitted", "fulfilled", "rejected", "declined", "cancelled", "expired"];

fn name(id: &RecordId, words: &str) -> Markup {
    html! { a href=(link("/ui/record", &[("id", &id.0)])) { (text(clipped(words, 160))) } }
}

fn standing(record: &RecordView) -> Markup {
    html! { (pill(record.status)) @if record.stalled { " " (pill("stalled")) } }
}

pub(super) async fn list(cx: PageContext, query: RecordQuery) -> Result<Page> {
    let (status, is_first) = (query.status.clone().unwrap_or_default(), query.cursor.is_none());
    let page = cx.ask(ListRecords { query }).await?;
    let paged = |cursor: &str| link("/ui/records", &[("status", &status), ("cursor", cursor)]);
    let body = html! {
        h1 { "Records" }
        form.filters {
            select name="status" aria-label="Status" {
                option value="" { "Any status" }
                @for it in STATUSES { option selected[it == status] { (it) } }
            }
            button { "Filter" }
        }
        div #records data-live {
            @if page.items.is_empty() {
                (layout::empty(if status.is_empty() { "No records yet" } else { "No record matches" }, html! {
                    "A record is a signed statement of what an agent will do, and for whom. Make one with "
                    code { "onceward records declare" } "."
                }))
            } @else {
                table.list {
                    thead { tr { th { "Intent" } th { "Status" } th { "Principal" } th { "Performer" } th.end { "Made" } } }
                    tbody {
                        @for it in &page.items {
                            tr {
                                td.lead { (name(&it.id, &it.intent)) }
                                td { (standing(it)) }
                                td.wide { (text(&it.principal)) }
                                td { (text(&it.performer)) }
                                td.end.quiet { (time(it.created.0)) }
                            }
                        }
                    }
                }
            }
            nav.row.pages aria-label="Pages" {
                @if !is_first { a.button href=(paged("")) { "First" } }
                @if let Some(next) = &page.next_cursor { a.button href=(paged(next)) { "More" } }
            }
        }
    };
    Ok(Page::new("Records", "Records", body))
}

/// How it stands, with the forms for what the visitor may do.
pub(super) fn card(cx: &PageContext, record: &RecordView) -> Markup {
    let steps: Vec<_> =
        record.next_steps.iter().filter(|step| step.href.starts_with(&format!("/v1/records/{}/", record.id))).collect();
    html! {
        article.card.wait {
            header {
                (standing(record))
                h2 { (name(&record.id, &record.intent)) }
                span.quiet { (text(&record.performer)) @if record.performer != record.principal { " for " (text(&record.principal)) } }
            }
            div.sides {
                div {
                    @if record.intent.chars().count() > 160 { blockquote { (text(&record.intent)) } }
                    @if let Some(request) = &record.cancel_request {
                        p { (text(&request.by)) " asks to cancel it: " (text(request.reason.as_deref().unwrap_or_default())) }
                    }
                    @if !record.criteria.json().is_null() { h3 { "Criteria" } (value(&record.criteria.exact(), IN_FULL)) }
                    @if let Some(evidence) = record.completion.as_ref().and_then(|it| it.evidence.as_ref()) {
                        h3 { "Evidence" } (value(&evidence.exact(), IN_FULL))
                    }
                    @if let Some(latest) = record.progress.last() {
                        h3 { "Latest progress, " (time(latest.at.0)) } blockquote { (text(&latest.note)) }
                    }
                }
                div.stack.tight {
                    @if !record.waiting_on.is_empty() { p.quiet { "It waits for " (text(record.waiting_on.join(" and "))) "." } }
                    @for step in steps.iter().filter(|step| step.method == "POST") { (form(cx, record, step)) }
                }
            }
        }
    }
}

fn form(cx: &PageContext, record: &RecordView, step: &NextStep) -> Markup {
    let revision = record.revision.to_string();
    let about = [("record", record.id.0.as_str()), ("verb", &step.action), ("revision", &revision)];
    let title = layout::sentence(&step.action);
    let title = title.trim_end_matches('.');
    if let Some(completion) = record.completion.as_ref().filter(|_| step.action == "verdict") {
        return cx.form(
            "record",
            &about,
            html! {
                input type="hidden" name="json.completion" value=(completion.seq);
                label { span { "Reason " small { "optional" } } textarea name="text?.reason" rows="1" {} }
                div.row {
                    button.primary name="text.decision" value="accept" { "Accept" }
                    button name="text.decision" value="revise" { "Send back" }
                    button name="text.decision" value="reject" { "Reject" }
                }
            },
        );
    }
    let mut schema = step.body_schema.clone().unwrap_or_default();
    let is_bound = schema["properties"].as_object_mut().and_then(|fields| fields.shift_remove("revision")).is_some();
    let controls = html! {
        p.quiet { (text(&step.description)) }
        @if !step.must.is_empty() { ul { @for rule in &step.must { li { (text(rule)) } } } }
        @if is_bound { input type="hidden" name="json.revision" value=(revision); }
        @if schema["properties"].is_object() { (forms::fields(&schema, "")) }
        button { (title) }
    };
    html! { details.fold { summary { (title) "…" } (cx.form("record", &about, controls)) } }
}

#[derive(Deserialize)]
pub(super) struct Query {
    id: RecordId,
    from: Option<Seq>,
}

pub(super) async fn page(cx: PageContext, Query { id, from }: Query) -> Result<Page> {
    let record = cx.ask(ShowRecord { record: id.clone() }).await?;
    let history = cx.ask(RecordEntries { record: id.clone(), from, limit: Some(100) }).await?;
    let some = |is_some: bool, fact: Markup| is_some.then_some(fact);
    let body = html! {
        h1.id { (text(&id)) }
        (facts([
            ("Accountable", Some(html! { (text(&record.owner)) })),
            ("Contract", record.contract.as_ref().map(|it| html! { (text(it)) ", version " (record.contract_version.unwrap_or(1)) })),
            ("Gate", Some(html! { (serde_json::json!(record.gate).as_str().unwrap_or_default()) })),
            ("Made", Some(time(record.created.0))),
            ("Deadline", record.deadline.map(|it| time(it.0))),
            ("Part of", record.parent.as_ref().map(|it| name(it, &it.0))),
            ("Parts", some(!record.children.is_empty(), html! { @for it in &record.children { (name(it, &it.0)) " " } })),
            ("Runs", some(!record.runs.is_empty(), html! { @for it in &record.runs { (run_name(it)) " " } })),
        ]))
        (card(&cx, &record))
        @if let Some(verdict) = &record.verdict {
            h2 { "Verdict " (pill(verdict.decision)) }
            p.quiet {
                "By " (text(verdict.by.as_deref().unwrap_or("the contract's rules"))) ", " (time(verdict.at.0)) ". "
                @if verdict.checks.is_empty() { (text(verdict.reason.as_deref().unwrap_or_default())) }
            }
            @if !verdict.checks.is_empty() {
                table.list { tbody {
                    @for check in &verdict.checks {
                        tr { td.lead { (text(clipped(check, BRIEFLY))) } td.end { (pill(if check.passed { "passed" } else { "failed" })) } }
                    }
                } }
            }
        }
        h2 { "Signed history" }
        div.timeline {
            @for entry in &history.items {
                details.happening {
                    summary {
                        span.seq { (entry.seq) }
                        span.what { b { (entry.kind.trim_start_matches("record.").replace('_', " ")) } " by " (text(&entry.actor)) }
                        span.end.quiet.by { (time(entry.time.0)) }
                    }
                    div.sides {
                        div { h3 { "What it says" } (value(&entry.data.exact(), IN_FULL)) }
                        div { h3 { "Its COSE envelope" } pre { (entry.envelope) } }
                    }
                }
            }
        }
        @if let Some(next) = history.next_from {
            nav.row.pages { a.button href=(link("/ui/record", &[("id", &id.0), ("from", &next.to_string())])) { "Later" } }
        }
        p.quiet { "The notary's key is " code { (history.public_key) } "." }
    };
    Ok(Page::new("Records", &id, body))
}
