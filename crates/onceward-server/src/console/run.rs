//! One run. Its page opens from the index and its last entries alone, so a long run opens as quickly as a short one.

use maud::{Markup, html};
use onceward::operation::{Cancel, Describe, Fork, List, Pause, ReadStream, RunSummary, Tree};
use onceward::{Json, Millis, Result, Status, WaitKind};
use serde::Deserialize;

use super::context::{PageContext, link, local_path, run_link};
use super::layout::{self, Page, cost, facts, number, run_name, standing, text, time};
use super::{conversation, inbox, moments, timeline};

const BRANCHES_SHOWN: usize = 500;
const FORKS_SHOWN: usize = 50;

#[derive(Deserialize)]
pub(super) struct Query {
    id: String,
    #[serde(default)]
    view: String,
    /// An entry, or in the stream a cursor.
    at: Option<u64>,
    /// The page that its waits are being loaded into.
    back: Option<String>,
}

/// The signals that a run which has ended was sent, and never received.
async fn unread_signals(cx: &PageContext, run: &RunSummary) -> Result<Markup> {
    let unread = cx.ask(Describe { run: run.id.clone(), at: None, calls: 0 }).await?.unread_signals;
    Ok(html! {
        @if !unread.is_empty() {
            p.complaint {
                "It ended without reading these signals (" (unread.len()) "):"
                @for it in unread.iter().take(20) {
                    " " a href=(run_link(&run.id, "state", Some(it.seq.0))) { (text(&it.name)) }
                }
            }
        }
    })
}

pub(super) async fn page(cx: PageContext, Query { id, view, at, back }: Query) -> Result<Page> {
    let run = cx.summary(&cx.run_id(&id)?).await?;
    let is_over = matches!(run.status, Status::Completed | Status::Failed | Status::Cancelled);
    let part = match view.as_str() {
        "conversation" => conversation::view(&cx, &run).await?,
        "state" => moments::view(&cx, &run, at).await?,
        "stream" => stream(&cx, &run, at).await?,
        "family" => family(&cx, &run).await?,
        "unread" => html! { div #part { (unread_signals(&cx, &run).await?) } },
        "waits" => {
            let path = back.as_deref().map_or(cx.path.as_str(), local_path).to_owned();
            html! { div.stack #part { (inbox::cards(&PageContext { path, ..cx.clone() }, &run, true).await?) } }
        }
        _ => timeline::view(&cx, &run, at).await?,
    };
    let waits = if view.is_empty() {
        inbox::waits(&cx, &run, true).await?
    } else {
        html! {}
    };
    let unread = match view.as_str() {
        "" if is_over && run.entries > inbox::SHORT => {
            layout::later(&run_link(&run.id, "unread", None), "Look for unread signals")
        }
        "" if is_over => unread_signals(&cx, &run).await?,
        _ => html! {},
    };
    let tabs = [
        ("Timeline", ""),
        ("Conversation", "conversation"),
        ("State", "state"),
        ("Stream", "stream"),
        ("Family", "family"),
    ];
    let about = [("run", run.id.as_str())];
    let body = html! {
        div #head data-live {
            header.title {
                h1.id { (text(&run.id)) }
                span { (standing(&run)) }
                div.row {
                    @if cx.may::<Pause>() {
                        @if run.waits.contains(&WaitKind::Paused) || run.status == Status::Failed {
                            (cx.form("resume", &about, html! { button { "Resume" } }))
                        } @else if !is_over {
                            (cx.form("pause", &about, html! { button { "Pause" } }))
                        }
                    }
                    @if cx.may::<Fork>() { a.button href={ (run_link(&run.id, "state", None)) "#change" } { "Edit or fork" } }
                    @if cx.may::<Cancel>() && !is_over {
                        details.menu {
                            summary.button { "Cancel…" }
                            div.card { (cx.form("cancel", &about, html! {
                                p { "This ends the run and its descendants for good. What it has done stays done." }
                                label { span { "Reason " small { "optional" } } input name="reason"; }
                                button.danger { "Cancel the run" }
                            })) }
                        }
                    }
                }
            }
            (facts([
                ("Agent", Some(html! { (text(&run.agent)) })),
                ("Queue", Some(html! { (text(&run.queue)) })),
                ("Spent", Some(cost(&run.spent)).filter(|it| !it.is_empty()).map(|it| html! { (it) })),
                ("Entries", Some(html! { (number(run.entries)) })),
                ("Changed", Some(time(run.updated))),
                ("Part of", run.root.as_ref().map(run_name)),
                ("Fork of", run.forked_from.as_ref().map(|it| html! { (run_name(&it.run)) " at entry " (it.seq) " · " (compared(it.run.as_str(), &id)) })),
            ]))
        }
        div.stack #waits data-live="gently" { (waits) }
        (unread)
        nav.tabs aria-label="Views" {
            @for (name, tab) in tabs { a href=(run_link(&run.id, tab, None)) aria-current=[(tab == view).then_some("page")] { (name) } }
        }
        (part)
    };
    Ok(Page::new("Runs", &run.id, body))
}

fn compared(before: &str, after: &str) -> Markup {
    html! { a href=(link("/ui/compare", &[("before", before), ("after", after)])) { "Compare" } }
}

/// A page of the stream ends in a link to the next, which waits for it.
async fn stream(cx: &PageContext, run: &RunSummary, cursor: Option<u64>) -> Result<Markup> {
    let wait = Millis(if cursor.is_some() { 1_500 } else { 0 });
    let page =
        cx.ask(ReadStream { run: run.id.clone(), cursor: cursor.unwrap_or(0), wait, follow: Some(true) }).await?;
    if page.ended && page.cursor == 0 && cursor.is_none() {
        return Ok(layout::empty(
            "It emitted nothing",
            html! { "What a run passes to " code { "emit" } " is shown here as it comes." },
        ));
    }
    Ok(html! {
        div.card.stream #part role="log" {
            @for chunk in &page.chunks {
                @match chunk.value.shown()? {
                    _ if chunk.superseded => p.void { (text(&chunk.name)) " is being attempted again, and what it emitted above is void." },
                    Json::String(words) => span { (text(words)) },
                    other => p.code { (text(other)) },
                }
            }
            @if !page.ended { (layout::later(&run_link(&run.id, "stream", Some(page.cursor)), "Waiting for more…")) }
        }
    })
}

async fn family(cx: &PageContext, run: &RunSummary) -> Result<Markup> {
    let swarm = cx.ask(Tree { run: run.root.clone().unwrap_or(run.id.clone()), at: None }).await?;
    let (mut top, mut forks) = (run.clone(), Vec::new());
    for _ in 0..FORKS_SHOWN {
        let Some(parent) = &top.forked_from else { break };
        let Ok(parent) = cx.summary(&parent.run).await else { break };
        top = parent;
    }
    let mut left = vec![(0, top)];
    while let Some((depth, next)) = left.pop().filter(|_| forks.len() < FORKS_SHOWN) {
        let own = cx.ask(List { forks_of: Some(next.id.clone()), ..List::newest(FORKS_SHOWN) }).await?.runs;
        left.extend(own.into_iter().map(|fork| (depth + 1, fork)));
        forks.push((depth, next));
    }
    let branch = |depth: usize, id| {
        html! {
            td.lead.branch aria-current=[(id == &run.id).then_some("true")] { @for _ in 0..depth.min(12) { i {} } (run_name(id)) }
        }
    };
    Ok(html! {
        h2 { "Swarm" }
        @if swarm.len() > 1 {
            table.list { tbody {
                @for it in swarm.iter().take(BRANCHES_SHOWN) {
                    tr {
                        (branch(it.depth, &it.id))
                        td { (text(&it.agent)) }
                        td { (layout::status(it.status, &it.waits)) }
                        td.quiet { (text(it.latest.as_deref().unwrap_or_default())) }
                        td.end { (cost(&it.spent)) }
                    }
                }
            } }
            @if swarm.len() > BRANCHES_SHOWN { p.quiet { code { "onceward show --tree" } " lists all " (swarm.len()) "." } }
        } @else { p.quiet { "It has no parent, and has spawned no children." } }
        h2 { "Forks" }
        @if forks.len() > 1 {
            table.list { tbody {
                @for (depth, it) in &forks {
                    tr {
                        (branch(*depth, &it.id))
                        td { (standing(it)) }
                        td.end { @if it.id != run.id { (compared(run.id.as_str(), it.id.as_str())) } }
                    }
                }
            } }
            @if forks.len() == FORKS_SHOWN { p.quiet { "There may be more than these." } }
        } @else { p.quiet { "It has not been forked. You can fork it from any entry, under State." } }
    })
}
