//! A run at any entry, changing it from there, and comparing two runs.

use maud::{Markup, html};
use onceward::operation::{Amendable, Describe, Diff, Difference, Entries, Fork, Moment, RunSummary};
use onceward::{Entry, Error, Event, Json, Result, Seq, Status};
use serde::Deserialize;

use super::context::{PageContext, run_link};
use super::forms::editable;
use super::layout::{self, BRIEFLY, IN_FULL, Page, number, run_name, text, time, value};

const DIFFERENCES_SHOWN: usize = 200;

pub(super) async fn view(cx: &PageContext, run: &RunSummary, at: Option<u64>) -> Result<Markup> {
    let last = run.entries.saturating_sub(1);
    let at = at.unwrap_or(last).min(last);
    let then = |at| cx.ask(Describe { run: run.id.clone(), at: Some(Moment::Seq(Seq(at))), calls: 0 });
    let entry = cx.ask(Entries { run: run.id.clone(), from: Seq(at), limit: 1 }).await?.pop();
    let entry = entry.ok_or_else(|| Error::NotFound(format!("run {} has no entry {at}", run.id)))?;
    let (before, now) = tokio::try_join!(then(at.saturating_sub(1)), then(at))?;
    let changes = before.changes_by(&now)?;
    Ok(html! {
        form.scrubber {
            input type="hidden" name="id" value=(run.id);
            input type="hidden" name="view" value="state";
            input type="range" name="at" min="0" max=(last) value=(at) aria-label="Entry";
            noscript { button { "Go" } }
        }
        div #moment {
            header.title {
                h2 { "Entry " (number(at)) " of " (number(last)) }
                span.quiet { code { (entry.event.kind()) } " by " (text(&entry.actor)) ", " (time(entry.time)) }
                div.row {
                    @if at > 0 { a.button href=(run_link(&run.id, "state", Some(at - 1))) { "Previous" } }
                    @if at < last { a.button href=(run_link(&run.id, "state", Some(at + 1))) { "Next" } }
                }
            }
            div.sides {
                section.card #state {
                    @if let Some(state) = &now.state {
                        h3 { "State" } (value(&state.shown()?, IN_FULL))
                    } @else {
                        h3 { "Input" } (value(&now.input.shown()?, IN_FULL))
                        p.quiet { "It is in no loop here, and so has no state." }
                    }
                }
                section.card #changes {
                    h3 { "What this entry changed" }
                    @if changes.is_empty() { p.quiet { "Neither its state nor its status." } } @else { (table(&changes, "Before", "After")) }
                    h3 { "What it says" } (value(&entry.shown_data()?, IN_FULL))
                }
            }
            @if cx.may::<Fork>() { (change(cx, run, &entry).await?) }
        }
    })
}

async fn change(cx: &PageContext, run: &RunSummary, entry: &Entry) -> Result<Markup> {
    let is_question = matches!(entry.event, Event::QuestionAsked { .. } | Event::QuestionAnswered { .. });
    let original = match cx.ask(Amendable { run: run.id.clone(), at: Some(entry.seq) }).await {
        Ok(original) if original.value.has_more_parts(cx.limits.parts) => None,
        Ok(original) => {
            Some((original.at, editable(&original.value.editable()?))).filter(|(_, it)| it.len() <= IN_FULL)
        }
        Err(Error::Invalid(_)) => None,
        Err(error) => return Err(error),
    };
    let at = entry.seq.to_string();
    let about = [("run", run.id.as_str()), ("at", &at)];
    let editor = |written: &str| {
        html! {
            textarea.code name="value" rows=(written.lines().count().clamp(2, 14)) spellcheck="false" { (written) }
        }
    };
    let fork = html! {
        h2 { "Fork" }
        p.quiet { "A new run goes on from here, and this one stays as it is. It repeats none of this one's effects." }
        label { span { "Its id" } input name="new" value={ (run.id) "-fork" } required; }
        @if is_question {
            label { span { "Another answer " small { "optional" } } textarea.code name="answer" rows="2" placeholder="JSON" {} }
        } @else if let Some((seq, written)) = &original {
            label { span { "Its value " small { "if you change this, it goes on from entry " (seq) } } (editor(written)) }
        }
        label.check { input type="checkbox" name="live" value="yes"; "Let it make new effects without asking" }
        button { "Fork" }
    };
    Ok(html! {
        div.sides #change {
            section.card {
                @if matches!(run.status, Status::Completed | Status::Cancelled) {
                    h2 { "Edit" }
                    p.quiet { "A run that is " (run.status) " cannot be edited. Fork it instead." }
                } @else if let Some((seq, written)) = &original {
                    (cx.form("edit", &about, html! {
                        h2 { "Edit" }
                        p.quiet { "This run goes back to entry " (seq) ", and on from your change. Pause it first if it is running." }
                        label { span { "The value there" } (editor(written)) }
                        button { "Save the edit" }
                    }))
                } @else {
                    h2 { "Edit" }
                    p.quiet { "Move to a checkpoint or to a step's result. A large one is edited with " code { "onceward edit" } "." }
                }
            }
            section.card { (cx.form("fork", &about, fork)) }
        }
    })
}

pub(super) fn table(differences: &[Difference], before: &str, after: &str) -> Markup {
    let side = |json: &Option<Json>| json.as_ref().map_or(html! { span.quiet { "nothing" } }, |it| value(it, BRIEFLY));
    html! {
        table.diff {
            thead { tr { th { "Where" } th { (before) } th { (after) } } }
            tbody {
                @for it in differences.iter().take(DIFFERENCES_SHOWN) {
                    tr { th scope="row" { code { (text(&it.path)) } @if let Some(note) = &it.note { p.quiet { (layout::sentence(note)) } } } td.old { (side(&it.before)) } td.new { (side(&it.after)) } }
                }
            }
        }
        @if differences.len() > DIFFERENCES_SHOWN { p.quiet { code { "onceward diff" } " lists all " (differences.len()) "." } }
    }
}

#[derive(Deserialize)]
pub(super) struct Pair {
    before: String,
    after: String,
}

pub(super) async fn compare(cx: PageContext, Pair { before, after }: Pair) -> Result<Page> {
    let (before, after) = (cx.run_id(&before)?, cx.run_id(&after)?);
    let differences = cx.ask(Diff { run: before.clone(), at: None, other: after.clone(), to: None }).await?;
    let body = html! {
        h1 { (run_name(&before)) " and " (run_name(&after)) }
        @if differences.is_empty() {
            (layout::empty("They are alike", html! { "Their status, state, calls and results are the same, in every turn and item." }))
        } @else {
            div.card { (table(&differences, &text(&before), &text(&after))) }
        }
    };
    Ok(Page::new("Runs", "Compare", body))
}
