//! `onceward status`

use onceward::operation::ShowStability;
use onceward::{Client, Millis};
use onceward_core::stability::{Discrepancies, Doubts, Interruption, Interruptions, Stability};

use crate::output::{Done, Output};

/// How many interruptions people are shown.
const SHOWN: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How far back to look
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    days: u32,
}

fn span(span: Millis) -> String {
    format!("{:#}", jiff::SignedDuration::from_millis(span.0.try_into().unwrap_or(i64::MAX)))
}

pub(crate) async fn run(Args { days }: Args, client: &Client, out: Output) -> Done {
    let record = client.execute(ShowStability { days: Some(days) }).await?;
    out.report(&record, format_args!("From {} to {}", record.since, record.until))?;
    let Stability { interruptions, recoveries, doubts, discrepancies, .. } = record;
    let Interruptions { count, clean, unclean, duration_ms, items, .. } = interruptions;
    let Doubts { by_key, by_lookup, by_person, open, .. } = doubts;
    let Discrepancies { of_state, of_effects, .. } = discrepancies;
    let speed = recoveries.median_ms.zip(recoveries.max_ms);
    let speed = speed.map(|(median, max)| format!("after {} (median), and at most {}", span(median), span(max)));
    let rows = [
        (
            "interruptions",
            count,
            format!("{clean} clean, {unclean} not; work had nobody to do it for {}", span(duration_ms)),
        ),
        ("runs recovered", recoveries.count, speed.unwrap_or_default()),
        (
            "doubts",
            doubts.count,
            format!("settled by a key {by_key}, a lookup {by_lookup}, a person {by_person}; open {open}"),
        ),
        ("discrepancies", discrepancies.count, format!("in states {of_state}, in effects {of_effects}")),
    ];
    out.table(rows.map(|(what, count, more)| {
        [what.to_owned(), count.to_string(), if count > 0 { more } else { String::new() }]
    }))?;
    if items.is_empty() {
        return Ok(());
    }
    let row = |Interruption { process, at, clean, duration_ms, ongoing, .. }| {
        let lasted = format!("{}{}", span(duration_ms), if ongoing { " so far" } else { "" });
        [at.to_string(), process, if clean { "stopped" } else { "lost" }.to_owned(), lasted]
    };
    out.say("")?;
    out.table(
        [["AT", "PROCESS", "HOW", "UNATTENDED"].map(String::from)]
            .into_iter()
            .chain(items.into_iter().take(SHOWN).map(row)),
    )
}
