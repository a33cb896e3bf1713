//! `onceward backup`, `hold`, `release`, `migrate`, `start-afresh` and `rotate`

use std::path::PathBuf;

use onceward::host::{self, BackedUp, Host};
use onceward::{Client, Options, operation as op};
use serde_json::json;

use crate::output::{Done, Output};

#[derive(clap::Args)]
pub(crate) struct Backup {
    /// The backup. It must not exist
    #[arg(long, value_name = "FILE", value_parser = crate::words::path)]
    out: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct Hold {
    /// Why. Waiting runs show it, and it is kept for ever
    #[arg(long)]
    reason: String,
}

#[derive(clap::Args)]
pub(crate) struct Rotate {
    /// Only add the new key to the key file, so that the file can first go to every machine that opens the store
    #[arg(long)]
    prepare: bool,
}

pub(crate) async fn backup(Backup { out: file }: Backup, options: &Options, out: Output) -> Done {
    let BackedUp { verified, key_file, .. } = Host::open(options).await?.backup(&file).await?;
    let (file, key_file, entries) = (file.display().to_string(), key_file.display().to_string(), verified.entries);
    out.report(
        json!({"file": file, "key_file": key_file, "verified": verified}),
        format_args!("{file} is written, and verifies (entries: {entries})."),
    )?;
    out.say(format_args!("It opens only with the notary key, which is not in it. Keep {key_file} somewhere else."))
}

pub(crate) async fn hold(Hold { reason }: Hold, client: &Client, out: Output) -> Done {
    client.execute(op::Hold { reason }).await?;
    out.report(json!({"held": true}), "No effect will begin until `onceward release`. Those in flight will finish.")
}

pub(crate) async fn release(client: &Client, out: Output) -> Done {
    let requeued = client.execute(op::Release {}).await?;
    out.report(
        json!({"held": false, "requeued": requeued}),
        format_args!("Effects may begin (runs requeued: {requeued})."),
    )
}

pub(crate) async fn migrate(options: &Options, out: Output) -> Done {
    Host::open(options).await?.wind_up().await;
    out.report(json!({"migrated": true}), "The store is in this release's format.")
}

pub(crate) async fn start_afresh(options: &Options, out: Output) -> Done {
    let store = host::start_afresh(options).await?;
    out.report(json!({"store": store}), format_args!("{store} has a new ledger, which knows of no earlier effect."))
}

pub(crate) async fn rotate(Rotate { prepare }: Rotate, options: &Options, out: Output) -> Done {
    let host = Host::open(options).await?;
    let rotated = if prepare { host.prepare_rotation().await? } else { host.rotate().await? };
    let (key, file) = (&rotated.public_key, rotated.key_file.display());
    out.report(
        &rotated,
        format_args!("The notary {} with {key}", if prepare { "will next sign" } else { "now signs" }),
    )?;
    match prepare {
        true => out.say(format_args!("Copy {file} to every machine that opens the store, then run `onceward rotate`.")),
        false => {
            out.say(format_args!("Every machine that opens the store needs {file} as it is now. Back it up again."))
        }
    }
}
