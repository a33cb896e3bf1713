//! `onceward top-up`

use std::time::Duration;

use onceward::operation::{Balance, TopUp};
use onceward::{Budget, Client, Cost, Usd};
use serde_json::json;

use crate::output::{Done, Output};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("amount").required(true).multiple(true))]
pub(crate) struct Args {
    /// The run's id, or that of any run that shares its budget
    run: String,
    /// Dollars to add
    #[arg(long, group = "amount", value_name = "AMOUNT")]
    usd: Option<Usd>,
    /// Tokens to add
    #[arg(long, group = "amount", value_name = "N")]
    tokens: Option<u64>,
    /// Calls to add
    #[arg(long, group = "amount", value_name = "N")]
    calls: Option<u64>,
    /// Seconds of execution to add
    #[arg(long, group = "amount", value_name = "N")]
    seconds: Option<u64>,
}

pub(crate) async fn run(Args { run, usd, tokens, calls, seconds }: Args, client: &Client, out: Output) -> Done {
    let more = Budget::default()
        .with_usd(usd)
        .with_tokens(tokens)
        .with_calls(calls)
        .with_time(seconds.map(Duration::from_secs));
    let budget = client.execute(TopUp { run: client.run_id(&run)?, more }).await?;
    out.report(json!(budget), format_args!("The budget is now {}.", words(&budget)))
}

pub(crate) fn words(Balance { run, limit, spent, .. }: &Balance) -> String {
    let spent = if *spent == Cost::default() { "nothing".to_owned() } else { spent.to_string() };
    format!("{limit} for run {run} and those below it, which have spent {spent}")
}
