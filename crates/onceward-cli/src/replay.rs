//! `onceward replay`
//!
//! The command is started once for each run, with variables that every SDK honours: its first attempt to run an agent
//! becomes a replay check of that run, which leaves its verdict in a file and ends the process.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use onceward::operation::Describe;
use onceward::{Client, Error, Result};
use serde_json::json;

use crate::output::{Done, Output, Problem};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The runs' ids
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    /// A program that runs the agent, under any id and with any arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) async fn run(Args { runs, command }: Args, client: &Client, out: Output) -> Done {
    for run in &runs {
        let agent = client.execute(Describe { run: client.run_id(run)?, at: None, calls: 0 }).await?.agent;
        let verdict = tempfile::NamedTempFile::new()?;
        let status = Command::new(&command[0])
            .args(&command[1..])
            .envs([
                ("ONCEWARD_STORE", &client.options().store),
                ("ONCEWARD_REPLAY", run),
                ("ONCEWARD_REPLAY_AGENT", &agent),
            ])
            .env("ONCEWARD_REPLAY_VERDICT", verdict.path())
            .stdout(Stdio::from(std::io::stderr()))
            .status()
            .map_err(|error| Problem::invalid(format!("{} cannot be started: {error}", command[0].display())))?;
        let silent =
            |_| Error::Invalid(format!("the command ended ({status}) without running the agent {agent} of run {run}"));
        serde_json::from_slice::<Result<()>>(&std::fs::read(&verdict)?).map_err(silent)??;
        out.say(format_args!("Run {run} replays as recorded."))?;
    }
    if out.json { out.object(&json!({"replayed": runs})) } else { Ok(()) }
}
