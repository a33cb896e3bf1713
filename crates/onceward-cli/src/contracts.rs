//! `onceward contracts`

use std::path::PathBuf;

use onceward::Client;
use onceward::operation::{ListContracts, Publish, ShowContract, wire};
use serde_json::json;

use crate::output::{Done, Output, Problem};
use crate::words;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the contracts' names. This is the default
    Ls,
    /// Publish a contract, or a new version of one
    Publish {
        /// The contract, as JSON
        #[arg(value_parser = crate::words::path)]
        file: PathBuf,
    },
    /// Print a contract
    Show {
        /// Its name
        name: String,
        /// Which version [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
    },
}

pub(crate) async fn run(Args { command }: Args, client: &Client, out: Output) -> Done {
    match command.unwrap_or(Command::Ls) {
        Command::Ls => {
            let mut page = client.execute(ListContracts { cursor: None }).await?;
            let mut names = std::mem::take(&mut page.items);
            while let Some(cursor) = page.next_cursor {
                page = client.execute(ListContracts { cursor: Some(cursor) }).await?;
                names.append(&mut page.items);
            }
            match out.json || names.is_empty() {
                true => out.report(json!({"contracts": names}), "There are no contracts."),
                false => names.iter().try_for_each(|name| out.say(name)),
            }
        }
        Command::Publish { file } => {
            let contract = wire::parse(&words::file(&file).map_err(Problem::invalid)?);
            let contract = contract.map_err(|why| Problem::invalid(format!("{}: {why}", file.display())))?;
            let view = client.execute(Publish { contract }).await?;
            out.report(&view, format_args!("The contract {} is at version {}.", view.name, view.version))
        }
        Command::Show { name, version } => {
            let view = client.execute(ShowContract { name, version }).await?;
            out.report(&view, format_args!("{}, version {}, by {}", view.name, view.version, view.author))?;
            let schema = view.evidence_schema.iter().map(|schema| ["evidence".to_owned(), schema.json().to_string()]);
            let rules =
                view.rules.iter().map(|rule| ["rule".to_owned(), serde_json::to_string(rule).unwrap_or_default()]);
            out.table([["gate".to_owned(), view.gate.to_string()]].into_iter().chain(schema).chain(rules))
        }
    }
}
