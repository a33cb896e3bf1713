//! The ledger's seal and verification, and the stability record.

use maud::{Markup, html};
use onceward::operation::{Hello, LatestSeal, ListWorkers, Release, ShowStability, Tally, TallyView, Verify};
use onceward::{Error, Millis, Result, Status, StoreFault};
use onceward_core::Timestamp;
use serde::Deserialize;

use super::context::{PageContext, link};
use super::layout::{Page, facts, number, pill, sentence, span, text, time};

const HOUR: u64 = 3_600_000;

#[derive(Deserialize)]
pub(super) struct Query {
    #[serde(default)]
    verify: bool,
}

pub(super) async fn page(cx: PageContext, Query { verify }: Query) -> Result<Page> {
    let (seal, hold) = (cx.ask(LatestSeal {}).await?, cx.ask(Hello {}).await?.hold);
    let verified = if verify { Some(cx.ask(Verify {}).await) } else { None };
    let list = |sentences: &[String]| html! { ul { @for it in sentences { li { (text(it)) } } } };
    let body = html! {
        h1 { "Ledger" }
        (facts([
            ("Id", Some(html! { code { (seal.ledger) } })),
            ("Leaves", Some(html! { (number(seal.size)) })),
            ("Notary's key", Some(html! { code { (seal.public_key) } })),
        ]))
        div.stack {
            @if let Some(hold) = hold {
                section.card {
                    h2 { (pill("held")) " No effect may begin" }
                    p { (text(sentence(&hold))) }
                    @if cx.may::<Release>() { (cx.form("release", &[("hold", &hold)], html! { button.danger { "Let effects begin again" } })) }
                }
            }
            section.card {
                h2 { "The latest seal" }
                p.quiet { "Keep a copy somewhere else. With it, anybody can tell if history up to here is ever rewritten or cut short." }
                pre tabindex="0" { (seal.note) }
            }
            section.card #verification {
                @match verified {
                    None => {
                        h2 { "Verification" }
                        p.quiet { "This checks every signature, chain and proof, and so takes a while for a large ledger." }
                        form { button.primary name="verify" value="true" { "Verify now" } }
                    },
                    Some(Ok(found)) => {
                        h2 { "Verification " (pill("passed")) }
                        p { (number(found.entries)) " entries in " (number(found.journals)) " journals." }
                        div.sides { div { h3 { "Proved" } (list(&found.proved)) } div { h3 { "Not proved" } (list(&found.unproved)) } }
                    },
                    Some(Err(error)) => {
                        h2 { "Verification " (pill(if matches!(error, Error::Store { fault: StoreFault::Unavailable, .. }) { "not finished" } else { "failed" })) }
                        p.complaint { (text(sentence(&error.to_string()))) }
                    },
                }
                p.quiet {
                    "Here the server checks itself. An auditor runs " code { "onceward export" } ", and then "
                    code { "onceward verify" } " on a machine of their own."
                }
            }
        }
    };
    Ok(Page::new("Ledger", "Ledger", body))
}

#[derive(Deserialize)]
pub(super) struct Period {
    days: Option<u32>,
}

pub(super) async fn stability(cx: PageContext, Period { days }: Period) -> Result<Page> {
    let days = days.unwrap_or(1).clamp(1, 366);
    let (bars, period) = if days == 1 { (24, HOUR) } else { (u64::from(days), 24 * HOUR) };
    let since = Timestamp((cx.now.0 / period + 1).saturating_sub(bars) * period);
    let tally = cx.ask(Tally { since: Some(since), period: Some(Millis(period)) }).await?;
    let (record, workers) = (cx.ask(ShowStability { days: Some(days) }).await?, cx.ask(ListWorkers {}).await?);
    let series = |measure: fn(&TallyView) -> f64| {
        let sum = |at| tally.iter().filter(|row| row.since == at).map(measure).fold(0.0, |sum, it| sum + it);
        (0..bars).map(|bar| Timestamp(since.0 + bar * period)).map(|at| (at, sum(at))).collect::<Vec<_>>()
    };
    let ended =
        series(|row| if matches!(row.status, Status::Completed | Status::Failed) { row.runs as f64 } else { 0.0 });
    let (stops, recoveries, doubts) = (&record.interruptions, &record.recoveries, &record.doubts);
    let times = recoveries.median_ms.zip(recoveries.max_ms);
    let figures = [
        (
            "Interruptions",
            stops.count,
            format!("{} unclean · {} with nobody at work", stops.unclean, span(stops.duration_ms)),
        ),
        (
            "Recoveries",
            recoveries.count,
            times.map_or("no run was taken over".to_owned(), |(median, most)| {
                format!("median {} · longest {}", span(median), span(most))
            }),
        ),
        (
            "Doubts",
            doubts.count,
            format!(
                "{} by key · {} by lookup · {} by a person · {} open",
                doubts.by_key, doubts.by_lookup, doubts.by_person, doubts.open
            ),
        ),
        ("Discrepancies", record.discrepancies.count, "times that the world was not as a run believed".to_owned()),
    ];
    let body = html! {
        h1 { "Stability" }
        nav.tabs aria-label="Period" {
            @for (length, name) in [(1, "24 hours"), (7, "7 days"), (30, "30 days")] {
                a href=(link("/ui/stability", &[("days", &length.to_string())])) aria-current=[(length == days).then_some("page")] { (name) }
            }
        }
        div.figures { @for (name, count, more) in figures { div.card { h3 { (name) } strong { (number(count)) } p.quiet { (more) } } } }
        div.sides {
            (chart("Runs finished", &ended, |runs| number(runs as u64)))
            (chart("Spend, by when each run last changed", &series(|row| row.usd), |usd| format!("${usd:.2}")))
        }
        h2 { "Workers" }
        @if workers.is_empty() { p.quiet { "None is present. Queued runs wait for one, or for their program to run them." } } @else {
            table.list { tbody { @for it in &workers { tr {
                td.lead { (text(&it.name)) }
                td { (text(it.takes.iter().map(|it| it.agent.as_str()).collect::<Vec<_>>().join(", "))) }
                td.end.quiet { "started " (time(it.since.0)) }
            } } } }
        }
        @if !stops.items.is_empty() {
            h2 { "Interruptions" }
            table.list { tbody { @for it in &stops.items { tr {
                td.lead { "A " (it.process) " " (pill(if it.clean { "clean" } else { "lost" })) }
                td { (if it.ongoing { "not replaced yet, after " } else { "replaced after " }) (span(it.duration_ms)) }
                td.end.quiet { (time(it.at.0)) }
            } } } }
        }
    };
    Ok(Page::new("Stability", "Stability", body))
}

fn chart(title: &str, bars: &[(Timestamp, f64)], write: fn(f64) -> String) -> Markup {
    let (most, total) = bars.iter().fold((0.0, 0.0), |(most, total): (f64, f64), (_, it)| (most.max(*it), total + it));
    html! {
        figure.card.chart {
            figcaption { h3 { (title) } strong { (write(total)) } }
            svg viewBox={ "0 0 " (bars.len() * 10) " 100" } preserveAspectRatio="none" role="img" aria-label={ "At most " (write(most)) " in one period" } {
                @for (index, (at, amount)) in bars.iter().enumerate() {
                    @let height = if *amount > 0.0 { (100.0 * amount / most).max(2.0) } else { 1.0 };
                    rect.none[*amount == 0.0] x=(index * 10 + 1) y=(100.0 - height) width="8" height=(height) {
                        title { (format!("{:.16}", onceward_core::Time(*at).to_string()).replace('T', " ")) " UTC: " (write(*amount)) }
                    }
                }
            }
            p.quiet.axis { @if let Some((at, _)) = bars.first() { (time(*at)) } span { "peak " (write(most)) } span { "now" } }
        }
    }
}
