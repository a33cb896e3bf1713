//! `onceward settle`

use onceward::operation::Settle;
use onceward::{Client, Finding, Json};
use serde_json::json;

use crate::output::{Done, Output};
use crate::words;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("finding").required(true))]
pub(crate) struct Args {
    /// The run's id
    run: String,
    /// The doubt's id, as `show` gives it
    wait: String,
    /// It happened, and this JSON is the result that the agent gets
    #[arg(long, group = "finding", value_name = "RESULT_JSON", value_parser = words::json, allow_hyphen_values = true)]
    happened: Option<Json>,
    /// It did not happen and no longer can, so the agent may attempt it again
    #[arg(long, group = "finding")]
    not_happened: bool,
}

pub(crate) async fn run(args: Args, client: &Client, out: Output) -> Done {
    let (finding, said) = match args.happened {
        Some(result) => (Finding::Happened(words::value(client, result)?), "happened"),
        None => (Finding::NotHappened, "not happened"),
    };
    client.execute(Settle { run: client.run_id(&args.run)?, wait: args.wait.clone(), finding }).await?;
    if out.json {
        return out.object(&json!({"run": args.run, "wait": args.wait, "happened": !args.not_happened}));
    }
    out.say(format_args!(
        "Settled {} as {said}. Run {} goes on from there when its agent next runs.",
        args.wait, args.run
    ))
}
