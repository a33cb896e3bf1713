//! `onceward token`

use onceward::operation::MakeToken;
use onceward::{Client, Millis};
use serde_json::json;

use crate::output::{Done, Output, time};
use crate::words;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id
    run: String,
    /// Some of read, send and answer, with commas between them
    #[arg(long, value_name = "WHAT", value_delimiter = ',', required = true)]
    can: Vec<String>,
    /// How long it lasts, such as 5m or 2h, and 24h at most [default: 15m]
    #[arg(long, value_name = "SPAN", value_parser = words::age)]
    expires: Option<Millis>,
    /// The one question that it can answer [default: any of the run's]
    #[arg(long)]
    wait: Option<String>,
    /// The person on whose behalf it answers
    #[arg(long, value_name = "WHO")]
    by: Option<String>,
}

/// It prints the token alone, for `$(onceward token ...)`.
pub(crate) async fn run(Args { run, can, expires, wait, by }: Args, client: &Client, out: Output) -> Done {
    let can = can.iter().map(|word| word.trim().to_owned()).collect();
    let made = client.execute(MakeToken { run: client.run_id(&run)?, can, expires, wait, by }).await?;
    out.report(json!({"token": made.token, "expires": time(made.expires)}), &made.token)
}
