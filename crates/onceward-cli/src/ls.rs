//! `onceward ls`

use onceward::operation::{List, RunSummary};
use onceward::{Client, Status};
use serde_json::json;

use crate::executing;
use crate::output::{Done, Output, time};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only runs that are queued, running, waiting, completed, failed or cancelled
    #[arg(long)]
    status: Option<Status>,
    /// Only runs that have found the world to be other than they believed
    #[arg(long)]
    discrepancies: bool,
    /// Only runs whose id or agent has this in it
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// How many to list at most
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

pub(crate) async fn run(args: Args, client: &Client, out: Output) -> Done {
    let limit = args.limit as usize;
    let (status, discrepancies) = (args.status, Some(args.discrepancies));
    let mut runs =
        client.gather(List { status, discrepancies, search: args.search, ..List::newest(limit + 1) }).await?;
    let more = runs.len() > limit;
    runs.truncate(limit);
    if out.json {
        let runs: Vec<_> = runs
            .iter()
            .map(
                |RunSummary {
                     id, agent, queue, status, unattended, waits, spent, entries, updated, executing, ..
                 }| {
                    json!({
                        "id": id, "agent": agent, "queue": queue, "status": status, "unattended": unattended,
                        "waits": waits, "spent": spent, "entries": entries, "updated": time(*updated),
                        "executing": executing::plain(executing, client.now()),
                    })
                },
            )
            .collect();
        return out.object(&json!({"runs": runs, "more": more}));
    }
    if runs.is_empty() {
        let status = args.status.map(|it| format!("{it} ")).unwrap_or_default();
        return out.say(format_args!(
            "There are no {status}runs{}.",
            if args.discrepancies { " with a discrepancy" } else { "" }
        ));
    }
    let row = |run: &RunSummary| {
        let oldest = run.executing.first().map(|call| executing::words(call, client.now()));
        let waits: Vec<_> = run.waits.iter().map(ToString::to_string).chain(oldest).collect();
        [
            run.id.to_string(),
            run.agent.clone(),
            run.status.to_string(),
            if run.unattended { "no worker".to_owned() } else { waits.join(", ") },
            run.spent.to_string(),
            run.entries.to_string(),
            time(run.updated),
        ]
    };
    let heading = ["RUN", "AGENT", "STATUS", "WAITS", "SPENT", "ENTRIES", "UPDATED"].map(String::from);
    out.table([heading].into_iter().chain(runs.iter().map(row)))?;
    if more { out.say("There are more: raise --limit to see them.") } else { Ok(()) }
}
