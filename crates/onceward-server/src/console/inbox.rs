//! What needs a person, and the forms that deal with it.

use maud::{Markup, html};
use onceward::operation::{
    Act, Answer, Describe, Hello, List, ListRecords, RecordQuery, RecordView, Release, Resume, RunSummary, Settle,
    Signal, TopUp,
};
use onceward::{Result, Status, Wait, WaitKind};
use onceward_core::shell_word;
use serde::Deserialize;

use super::context::{PageContext, link, run_link};
use super::layout::{self, Page, pill, run_name, sentence, text};
use super::question::Question;
use super::{forms, records};

const RUNS_AT_ONCE: usize = 20;
const WAITS_AT_ONCE: usize = 50;
/// A run's waits are found by reading its journal. Those of a longer one than this come after the page has.
pub(super) const SHORT: u64 = 500;

#[derive(Deserialize)]
pub(super) struct Query {
    before: Option<u64>,
}

pub(super) async fn page(cx: PageContext, Query { before }: Query) -> Result<Page> {
    let waiting = List { before, waits: Some(WaitKind::FOR_PEOPLE.into()), ..List::newest(RUNS_AT_ONCE) };
    let (page, mut cards) = (cx.ask(waiting).await?, Vec::new());
    for run in &page.runs {
        // One run that cannot be read must not hide the others.
        let found = waits(&cx, run, false).await;
        cards.push(found.unwrap_or_else(|error| html! { p.card.complaint { (text(sentence(&error.to_string()))) } }));
    }
    let (records, more) = if before.is_none() { records_due(&cx).await? } else { Default::default() };
    let hold = cx.ask(Hello {}).await?.hold;
    let body = html! {
        h1 { "Inbox" }
        div.stack #inbox data-live="gently" {
            @if let Some(hold) = &hold {
                p.card { (pill("held")) " " (text(sentence(hold))) " " a href="/ui/ledger" { "See the ledger" } }
            }
            @for card in &cards { (card) }
            @if let Some(next) = page.next { a.button href=(link("/ui", &[("before", &next.to_string())])) { "Older runs that wait" } }
            @for record in &records { (records::card(&cx, record)) }
            @if more { a.button href="/ui/records" { "More records wait" } }
            @if cards.is_empty() && records.is_empty() && hold.is_none() {
                (layout::empty("Nothing needs you", html! {
                    "Questions, approvals, doubts, divergences, empty budgets and verdicts appear here as they come. "
                    a href="/ui/runs" { "See the runs" } "."
                }))
            }
        }
    };
    Ok(Page::new("Inbox", "Inbox", body))
}

/// Also says whether there are more.
async fn records_due(cx: &PageContext) -> Result<(Vec<RecordView>, bool)> {
    let [mut own, mut submitted, mut stalled] = [(); 3].map(|()| RecordQuery::default());
    (own.actionable, submitted.status, stalled.stalled) = (Some(true), Some("submitted".to_owned()), Some(true));
    let (mut due, mut more) = (Vec::<RecordView>::new(), false);
    for query in [submitted, stalled].into_iter().chain(cx.may::<Act>().then_some(own)) {
        let page = cx.ask(ListRecords { query }).await?;
        more |= page.next_cursor.is_some();
        for record in page.items {
            // Work that is merely under way needs nobody.
            let is_due = record.stalled || record.cancel_request.is_some() || record.status.to_string() != "ACTIVE";
            due.extend((is_due && due.iter().all(|it| it.id != record.id)).then_some(record));
        }
    }
    Ok((due, more))
}

/// The cards for a run's waits: `all` of them, or those for people.
pub(super) async fn waits(cx: &PageContext, run: &RunSummary, all: bool) -> Result<Markup> {
    if run.waits.is_empty() {
        return Ok(html! {});
    } else if run.entries > SHORT {
        // With its length in it, the link changes when the waits may have.
        let length = run.entries.to_string();
        let href = link("/ui/run", &[("id", run.id.as_str()), ("view", "waits"), ("at", &length), ("back", &cx.path)]);
        return Ok(layout::later(&href, &text(format_args!("Show what {} waits for", run.id))));
    }
    cards(cx, run, all).await
}

pub(super) async fn cards(cx: &PageContext, run: &RunSummary, all: bool) -> Result<Markup> {
    let mut waits = cx.ask(Describe { run: run.id.clone(), at: None, calls: 0 }).await?.waits;
    waits.retain(|wait| all || WaitKind::FOR_PEOPLE.contains(&wait.kind));
    Ok(html! {
        @for wait in waits.iter().take(WAITS_AT_ONCE) { (card(cx, run, wait)?) }
        @if waits.len() > WAITS_AT_ONCE { p.quiet { (text(&run.id)) " has " (waits.len() - WAITS_AT_ONCE) " more waits, which follow these." } }
    })
}

fn card(cx: &PageContext, run: &RunSummary, wait: &Wait) -> Result<Markup> {
    let question = Question::of(wait)?;
    let Question { detail, is_whole, .. } = &question;
    let differences = (!detail["attempted"].is_null())
        .then(|| onceward::operation::differences(detail["recorded"].clone(), &detail["attempted"]));
    Ok(html! {
        article.card.wait {
            header {
                (question.pill())
                h2 { @if question.is_for_a_message() { "Conversation" } @else { (text(&wait.name)) } }
                span.quiet {
                    (run_name(&run.id)) " · " (text(&run.agent))
                    @if matches!(wait.kind, WaitKind::Question | WaitKind::Doubt | WaitKind::Diverged) {
                        " · " a href=(run_link(&run.id, "state", Some(wait.seq.0))) { "entry " (wait.seq) }
                    }
                }
            }
            div.sides {
                div {
                    p { (text(wait.reason())) }
                    @if !is_whole {
                        p.complaint {
                            "This is too large to show in full. Read all of it with "
                            code { "onceward show --json " (text(shell_word(run.id.as_str()))) } " before you decide."
                        }
                    }
                    (question.terms(Some(&run.id)))
                    @if let Some(differences) = &differences {
                        (super::moments::table(differences, "Recorded", "Attempted"))
                    } @else {
                        (question.subject())
                    }
                }
                div { (remedy(cx, run, wait, &question)) }
            }
        }
    })
}

fn remedy(cx: &PageContext, run: &RunSummary, wait: &Wait, question: &Question<'_>) -> Markup {
    let schema = &question.detail["schema"];
    let (about, facts) = ([("run", run.id.as_str()), ("wait", &wait.id)], wait.detail.outline());
    let (may, form) = match wait.kind {
        WaitKind::Question => {
            let (caller, approvers) = (cx.session.caller(), question.approvers());
            let is_stand_in = !approvers.is_empty() && !approvers.contains(&caller.name.as_str());
            if is_stand_in && !approvers.iter().any(|name| caller.answers_as(Some(name)) == *name) {
                return html! { p.quiet { "Your key is not one of its approvers." } };
            }
            let controls = html! {
                @if is_stand_in {
                    label {
                        span { "On behalf of" }
                        select name="by" required {
                            option value="" {}
                            @for name in &approvers { option value=(name) { (text(name)) } }
                        }
                    }
                }
                (question.controls("", true))
            };
            (cx.may::<Answer>(), cx.form("answer", &about, controls))
        }
        WaitKind::Signal => {
            let (label, verb) =
                if question.is_for_a_message() { ("A message", "Send") } else { ("Its value", "Send the signal") };
            let controls = html! { (forms::fields(schema, label)) button { (verb) } };
            // So that a form which is sent twice signals once.
            let once = format!("console {} {}", wait.id, run.entries);
            (
                cx.may::<Signal>(),
                cx.form("signal", &[about[0], about[1], ("name", &wait.name), ("once", &once)], controls),
            )
        }
        WaitKind::Doubt if facts["keyed_for_ever"] == true && run.status != Status::Cancelled => {
            (cx.may::<Resume>(), cx.form("resume", &about, html! { button.primary { "Ask its target again" } }))
        }
        WaitKind::Doubt => {
            let controls = html! {
                p.quiet {
                    "Look at its target first. "
                    @if run.status != Status::Cancelled { "If you say that it did not happen, it is attempted again." }
                }
                label {
                    span { "Its result " small { "if it happened; a blank is null" } }
                    textarea.code name="result" rows="2" placeholder="JSON" spellcheck="false" {}
                }
                div.row {
                    button name="happened" value="yes" { "It happened" }
                    button name="happened" value="no" { "It did not happen" }
                }
            };
            (cx.may::<Settle>(), cx.form("settle", &about, controls))
        }
        WaitKind::Budget => {
            let lacks = facts["lacks"].as_str().unwrap_or_default();
            let unit =
                [("money", "Dollars"), ("tokens", "Tokens"), ("calls", "Calls")].into_iter().find(|it| it.0 == lacks);
            let controls = html! {
                label { span { (unit.map_or("Seconds", |it| it.1)) " to add" } input name="amount" inputmode="decimal" required; }
                button.primary { "Top up" }
            };
            (
                cx.may::<TopUp>(),
                cx.form("top-up", &[about[0], about[1], ("budget", &wait.name), ("lacks", lacks)], controls),
            )
        }
        WaitKind::Diverged => {
            let controls = html! {
                p.quiet { "Run the code that recorded it, and it goes on." }
                div.row {
                    button { "Try again" }
                    @if facts["recorded"]["kind"] == "step" { button name="keep" value="yes" { "Keep the recorded results" } }
                }
            };
            (cx.may::<Resume>(), cx.form("resume", &about, controls))
        }
        WaitKind::Held if onceward_core::charter::is_hold(wait) => {
            (cx.may::<Release>(), html! { a.button href="/ui/ledger" { "See the ledger's hold" } })
        }
        WaitKind::Held | WaitKind::Paused => {
            (cx.may::<Resume>(), cx.form("resume", &about, html! { button.primary { "Resume" } }))
        }
        _ => return html! {},
    };
    if may {
        form
    } else {
        html! { p.quiet { "Your key's role cannot deal with this." } }
    }
}
