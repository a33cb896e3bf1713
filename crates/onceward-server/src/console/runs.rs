//! The list of runs.

use maud::html;
use onceward::operation::List;
use onceward::{Result, Status, WaitKind};
use serde::Deserialize;

use super::context::{PageContext, link};
use super::layout::{self, Page, cost, number, run_name, standing, text, time};

const AT_ONCE: usize = 50;

#[derive(Deserialize)]
pub(super) struct Query {
    search: Option<String>,
    status: Option<Status>,
    wait: Option<WaitKind>,
    before: Option<u64>,
}

pub(super) async fn page(cx: PageContext, Query { search, status, wait, before }: Query) -> Result<Page> {
    use WaitKind::*;
    let (search, waits) = (search.map(|text| text.trim().to_owned()), wait.map(|kind| vec![kind]));
    let page = cx.ask(List { status, before, search: search.clone(), waits, ..List::newest(AT_ONCE) }).await?;
    let chosen =
        [search, status.map(|it| it.to_string()), wait.map(|it| it.to_string())].map(Option::unwrap_or_default);
    let paged = |before: &str| {
        link("/ui/runs", &[("search", &chosen[0]), ("status", &chosen[1]), ("wait", &chosen[2]), ("before", before)])
    };
    let body = html! {
        h1 { "Runs" }
        form.filters role="search" {
            input type="search" name="search" value=(chosen[0]) placeholder="Id or agent" aria-label="Id or agent";
            select name="status" aria-label="Status" {
                option value="" { "Any status" }
                @for it in Status::ALL { option selected[status == Some(it)] { (it) } }
            }
            select name="wait" aria-label="Wait" {
                option value="" { "Any wait" }
                @for it in WaitKind::FOR_PEOPLE.into_iter().chain([Paused, Signal, Timer, Child, Breaker, Idle]) {
                    option selected[wait == Some(it)] { (it) }
                }
            }
            button { "Filter" }
        }
        div #runs data-live {
            @if !page.runs.is_empty() {
                table.list {
                    thead { tr { th { "Run" } th { "Agent" } th { "Status" } th.end { "Spent" } th.end { "Entries" } th.end { "Changed" } } }
                    tbody {
                        @for run in &page.runs {
                            tr {
                                td.lead { (run_name(&run.id)) }
                                td { (text(&run.agent)) }
                                td { (standing(run)) }
                                td.end { (cost(&run.spent)) }
                                td.end.wide { (number(run.entries)) }
                                td.end.quiet { (time(run.updated)) }
                            }
                        }
                    }
                }
            } @else if chosen.iter().all(String::is_empty) && before.is_none() {
                (layout::empty("No runs yet", html! {
                    "Run an agent on this store, and it appears here. To see some now, try " code { "onceward demo" } "."
                }))
            } @else {
                (layout::empty("No run matches", html! { a href="/ui/runs" { "Show them all" } }))
            }
            nav.row.pages aria-label="Pages" {
                @if before.is_some() { a.button href=(paged("")) { "Newest" } }
                @if let Some(next) = page.next { a.button href=(paged(&next.to_string())) { "Older" } }
            }
        }
    };
    Ok(Page::new("Runs", "Runs", body))
}
