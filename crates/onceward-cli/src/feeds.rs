//! `onceward stream`, `events` and `webhooks`

use std::io::{Write, stdout};

use onceward::operation::{AddWebhook, Events, ListWebhooks, RemoveWebhook, WebhookView};
use onceward::{Client, Json, Millis};
use serde_json::json;

use crate::output::{Done, Output, inert, inert_lines};

#[derive(clap::Args)]
pub(crate) struct Stream {
    /// The run's id
    run: String,
    /// Where to go on from
    #[arg(long, default_value_t = 0)]
    cursor: u64,
    /// Stay while the run waits for somebody
    #[arg(long, short)]
    follow: bool,
}

pub(crate) async fn stream(Stream { run, mut cursor, follow }: Stream, client: &Client, out: Output) -> Done {
    let run = client.run_id(&run)?;
    while let chunks @ [.., last] = client.chunks(&run, cursor, follow).await?.as_slice() {
        for chunk in chunks {
            match chunk.value.plain()? {
                _ if out.json => out.object(&chunk.plain()?)?,
                _ if chunk.superseded => writeln!(stdout(), "\n[{} starts again]", inert(&chunk.name))?,
                Json::String(text) => write!(stdout(), "{}", inert_lines(&text))?,
                other => out.say(other)?,
            }
        }
        stdout().flush()?;
        cursor = last.cursor;
    }
    out.say("")
}

#[derive(clap::Args)]
pub(crate) struct EventArgs {
    /// Where to go on from
    #[arg(long, default_value_t = 0)]
    cursor: u64,
    /// Stay, and print events as they come
    #[arg(long, short)]
    follow: bool,
}

pub(crate) async fn events(EventArgs { mut cursor, follow }: EventArgs, client: &Client, out: Output) -> Done {
    loop {
        let events = match follow {
            true => client.events(Some(cursor)).await?,
            false => client.execute(Events { cursor: Some(cursor), wait: Millis(0) }).await?.events,
        };
        let Some(last) = events.last() else { return Ok(()) };
        cursor = last.cursor;
        for event in &events {
            let it = &event.notice;
            out.report(event, format_args!("{:>6}  {}  {:24} {}", event.cursor, it.timestamp, it.kind, it.data))?;
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Webhooks {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List them, which is the default
    Ls,
    /// Have servers send events to a URL from now on
    Add {
        /// A name for it
        name: String,
        /// Where to send them
        url: String,
        /// Only events of this type, such as run.question. It may be given more than once
        #[arg(long = "type", value_name = "TYPE")]
        types: Vec<String>,
        /// Put links in questions and reminders, with which people answer. Give the address at which they reach the
        /// server. Whoever has a link can answer with it
        #[arg(long, value_name = "URL")]
        links: Option<String>,
    },
    /// Stop that
    Remove {
        /// Its name
        name: String,
    },
}

pub(crate) async fn webhooks(Webhooks { command }: Webhooks, client: &Client, out: Output) -> Done {
    match command.unwrap_or(Command::Ls) {
        Command::Add { name, url, types, links } => {
            let added = client.execute(AddWebhook { name, url, types: Some(types), links }).await?;
            let secret = added.secret.as_deref().unwrap_or("The reply was lost. Remove it, and add it again.");
            out.report(&added, format_args!("The secret that signs the events of {} is shown only now:", added.name))?;
            out.say(secret)
        }
        Command::Remove { name } => {
            client.execute(RemoveWebhook { name: name.clone() }).await?;
            out.report(json!({"name": name}), format_args!("The webhook {name} is removed."))
        }
        Command::Ls => {
            let webhooks = client.execute(ListWebhooks {}).await?;
            if out.json || webhooks.is_empty() {
                return out.report(json!({"webhooks": webhooks}), "There are no webhooks.");
            }
            let row = |WebhookView { name, url, behind, error, .. }| {
                [name, url, format!("{behind}"), error.unwrap_or_default()]
            };
            out.table(
                [["NAME", "URL", "BEHIND", "ERROR"].map(String::from)].into_iter().chain(webhooks.into_iter().map(row)),
            )
        }
    }
}
