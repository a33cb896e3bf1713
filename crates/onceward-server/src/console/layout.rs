//! The frame of every page, and the small parts that pages share. All that users wrote goes through [`text`].

use std::fmt::Display;

use maud::{DOCTYPE, Markup, html};
use onceward::operation::{LatestSeal, RunSummary};
use onceward::{Cost, Json, Millis, WaitKind};
use onceward_core::text::{clipped, inert_lines};
use onceward_core::{RunId, Time, Timestamp};

use super::context::{PageContext, run_link};

/// How many characters of a value a page shows: among many, and by itself.
pub(super) const BRIEFLY: usize = 2_000;
pub(super) const IN_FULL: usize = 200_000;

pub(super) struct Page {
    section: &'static str,
    title: String,
    body: Markup,
}

impl Page {
    pub(super) fn new(section: &'static str, title: impl Display, body: Markup) -> Self {
        Self { section, title: text(title), body }
    }
}

pub(super) fn shell(cx: Option<&PageContext>, flash: Option<String>, page: &Page) -> Markup {
    let sections = [
        ("Inbox", "/ui"),
        ("Runs", "/ui/runs"),
        ("Records", "/ui/records"),
        ("Ledger", "/ui/ledger"),
        ("Stability", "/ui/stability"),
    ];
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · Onceward" }
                link rel="icon" href="/ui/icon.svg";
                link rel="stylesheet" href="/ui/console.css";
                script src="/ui/console.js" defer {}
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                header.top {
                    a.brand href="/ui" { img src="/ui/icon.svg" alt="" width="22" height="22"; "Onceward" }
                    @if let Some(cx) = cx {
                        nav aria-label="Sections" {
                            @for (name, href) in &sections[..if cx.may::<LatestSeal>() { 5 } else { 3 }] {
                                a href=(href) aria-current=[(*name == page.section).then_some("page")] { (name) }
                            }
                        }
                        div.who {
                            span { (text(&cx.session.caller().name)) " " (pill(cx.session.caller().role)) }
                            (cx.form("sign-out", &[], html! { button.plain { "Sign out" } }))
                        }
                    }
                }
                main #main {
                    @if let Some(flash) = flash { p.flash role="status" { (text(flash)) } }
                    (page.body)
                }
            }
        }
    }
}

pub(super) fn problem(is_missing: bool, message: &str) -> Page {
    let title = if is_missing { "Not found" } else { "That did not work" };
    let body = html! {
        div.empty { h1 { (title) } p #problem { (text(sentence(message))) } a href="/ui" { "Go to the inbox" } }
    };
    Page::new("", title, body)
}

/// Shows the characters that could hide or reorder what a person is about to approve. Maud escapes the markup.
pub(super) fn text(given: impl Display) -> String {
    inert_lines(&given.to_string())
}

/// One of the engine's messages, which begin in lower case.
pub(super) fn sentence(message: &str) -> String {
    let mut letters = message.trim_end_matches('.').chars();
    letters.next().map(|first| format!("{}{}.", first.to_ascii_uppercase(), letters.as_str())).unwrap_or_default()
}

pub(super) fn value(json: &Json, room: usize) -> Markup {
    let flat = json.to_string();
    let shown = if flat.len() <= 48 { flat } else { format!("{json:#}") };
    let is_cut = shown.chars().nth(room).is_some();
    html! {
        pre tabindex="0" { (text(clipped(shown, room))) }
        @if is_cut { p.quiet { "This is cut short. " code { "onceward log --json" } " has all of it." } }
    }
}

pub(super) fn pill(word: impl Display) -> Markup {
    let word = word.to_string().to_lowercase();
    let tone = match word.as_str() {
        "completed" | "fulfilled" | "passed" | "clean" | "accept" => "good",
        "failed" | "doubt" | "diverged" | "rejected" | "expired" | "lost" | "reject" => "bad",
        "waiting" | "question" | "approval" | "budget" | "held" | "paused" | "submitted" | "stalled" | "unattended" => {
            "warn"
        }
        "running" | "active" | "effect" => "busy",
        _ => "",
    };
    html! { span.pill.(tone) { (word) } }
}

pub(super) fn status(status: impl Display, waits: &[WaitKind]) -> Markup {
    html! { (pill(status)) @for kind in waits { " " (pill(kind)) } }
}

pub(super) fn standing(run: &RunSummary) -> Markup {
    html! { (status(run.status, &run.waits)) @if run.unattended { " " (pill("unattended")) } }
}

pub(super) fn run_name(run: &RunId) -> Markup {
    html! { a.id href=(run_link(run, "", None)) { (text(run)) } }
}

/// The script rewrites it as an age.
pub(super) fn time(at: Timestamp) -> Markup {
    let written = Time(at).to_string();
    html! { time datetime=(written) { (format!("{written:.19}").replace('T', " ")) " UTC" } }
}

pub(super) fn span(Millis(ms): Millis) -> String {
    match ms {
        ..1_000 => format!("{ms} ms"),
        1_000..120_000 => format!("{:.1} s", ms as f64 / 1e3),
        120_000..7_200_000 => format!("{} min", ms / 60_000),
        _ => format!("{:.1} h", ms as f64 / 3.6e6),
    }
}

/// With commas between its thousands.
pub(super) fn number(number: u64) -> String {
    if number < 1_000 { number.to_string() } else { format!("{},{:03}", self::number(number / 1_000), number % 1_000) }
}

pub(super) fn cost(cost: &Cost) -> String {
    let usd = (cost.usd != Default::default()).then(|| format!("${}", cost.usd));
    let tokens = (cost.tokens > 0).then(|| format!("{} tokens", number(cost.tokens)));
    usd.into_iter().chain(tokens).collect::<Vec<_>>().join(" · ")
}

pub(super) fn empty(title: &str, advice: Markup) -> Markup {
    html! { div.empty { h2 { (title) } p { (advice) } } }
}

pub(super) fn facts<const N: usize>(facts: [(&str, Option<Markup>); N]) -> Markup {
    html! { dl.facts { @for (name, fact) in facts { @if let Some(fact) = fact { div { dt { (name) } dd { (fact) } } } } } }
}

/// A link that the script replaces with the `#part` of the page that it leads to.
pub(super) fn later(href: &str, words: &str) -> Markup {
    html! { a.later href=(href) { (words) } }
}
