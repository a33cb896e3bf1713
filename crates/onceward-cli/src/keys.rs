//! `onceward keys`

use onceward::Client;
use onceward::operation::{CreateKey, KeyView, ListKeys, ReplaceKey, RevokeKey};
use onceward_core::access::Role;
use serde_json::json;

use crate::output::{Done, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the keys. This is the default
    Ls,
    /// Make a key, and show it once
    Create {
        /// The name under which its bearer acts
        name: String,
        /// agent, worker, approver, auditor or operator
        #[arg(long, default_value_t = Role::Agent)]
        role: Role,
        /// Who is accountable for it. This goes into every entry that it writes [default: you]
        #[arg(long, value_name = "WHO")]
        owner: Option<String>,
    },
    /// Give a name a new key and end its old one. Its runs and records stay its own
    Replace {
        /// The key's name
        name: String,
    },
    /// End a key at once
    Revoke {
        /// The key's name
        name: String,
    },
}

pub(crate) async fn run(Args { command }: Args, client: &Client, out: Output) -> Done {
    let view = match command.unwrap_or(Command::Ls) {
        Command::Ls => return list(client, out).await,
        Command::Create { name, role, owner } => client.execute(CreateKey { name, role: Some(role), owner }).await?,
        Command::Replace { name } => client.execute(ReplaceKey { name }).await?,
        Command::Revoke { name } => client.execute(RevokeKey { name }).await?,
    };
    let KeyView { name, role, owner, .. } = &view;
    let sentence = match &view.key {
        Some(_) => format!("The key of {name} ({role}, owned by {owner}) is shown only now:"),
        None if view.revoked => format!("The key of {name} is revoked."),
        None => format!("The key of {name} was made, but its reply was lost. Replace it."),
    };
    out.report(json!(view), sentence)?;
    view.key.iter().try_for_each(|key| out.say(key))
}

async fn list(client: &Client, out: Output) -> Done {
    let mut page = client.execute(ListKeys { cursor: None }).await?;
    let mut keys = std::mem::take(&mut page.items);
    while let Some(cursor) = page.next_cursor {
        page = client.execute(ListKeys { cursor: Some(cursor) }).await?;
        keys.append(&mut page.items);
    }
    if out.json || keys.is_empty() {
        return out.report(json!({"keys": keys}), "There are no keys. `onceward keys create NAME` makes one.");
    }
    let row = |key: KeyView| {
        let state = if key.revoked { "revoked" } else { "live" };
        [key.name, key.role.to_string(), key.owner, key.issued.to_string(), state.to_owned()]
    };
    out.table(
        [["NAME", "ROLE", "OWNER", "ISSUED", "STATE"].map(String::from)].into_iter().chain(keys.into_iter().map(row)),
    )
}
