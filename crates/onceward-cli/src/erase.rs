//! `onceward erase` and `prune`

use onceward::operation as op;
use onceward::{Client, Millis};

use crate::output::{Done, Output};
use crate::words;

#[derive(clap::Args)]
pub(crate) struct Erase {
    /// Each must have ended
    #[arg(value_name = "RUN-or-RECORD", required = true)]
    ids: Vec<String>,
    /// Why. This is signed and kept for ever, so put nothing personal in it
    #[arg(long)]
    reason: String,
    /// Erase the runs' forks too. Without this, a run that has any is refused
    #[arg(long)]
    forks: bool,
}

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// How long the work must have been unchanged, such as 90d or 12h
    #[arg(long, value_name = "AGE", value_parser = words::age)]
    older_than: Millis,
    /// Only list what would be erased
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn erase(Erase { ids, reason, forks }: Erase, client: &Client, out: Output) -> Done {
    let done = client.execute(op::Erase { ids, reason, forks: Some(forks) }).await?;
    let line = if done.erased.is_empty() { "That had been erased already." } else { "Erased:" };
    out.report(&done, line)?;
    list(&done.erased, out)?;
    if !done.relatives.is_empty() {
        out.say("These parents, children and origins of forks are not erased, and hold what they shared:")?;
    }
    list(&done.relatives, out)
}

pub(crate) async fn prune(Prune { older_than, dry_run }: Prune, client: &Client, out: Output) -> Done {
    let pruned = client.execute(op::Prune { older_than, dry_run: Some(dry_run) }).await?;
    out.report(
        &pruned,
        format_args!("{}: {}", if dry_run { "Would be erased" } else { "Erased" }, pruned.erased.len()),
    )?;
    list(&pruned.erased, out)?;
    if !pruned.spared.is_empty() {
        out.say(format_args!("Spared, as other work needs them: {}", pruned.spared.len()))?;
    }
    list(&pruned.spared, out)
}

fn list(names: &[impl std::fmt::Display], out: Output) -> Done {
    names.iter().try_for_each(|name| out.say(format_args!("  {name}")))
}
