//! `onceward erase` and `prune`

use onceward::operation as op;
use onceward::{Client, Millis};
use onceward_core::memory::Namespace;

use crate::output::{Done, Output};
use crate::words;

#[derive(clap::Args)]
pub(crate) struct Erase {
    /// Each must have ended
    #[arg(value_name = "RUN-or-RECORD", required_unless_present = "memory")]
    ids: Vec<String>,
    /// Erase the memory namespace that has these parts instead, as in --memory customer 7
    #[arg(long, value_name = "PART", num_args = 1.., conflicts_with_all = ["ids", "forks"])]
    memory: Vec<String>,
    /// The owner of the keys whose runs use that memory [default: your own]
    #[arg(long, value_name = "WHO", requires = "memory", conflicts_with = "ids")]
    owner: Option<String>,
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

pub(crate) async fn erase(Erase { ids, memory, owner, reason, forks }: Erase, client: &Client, out: Output) -> Done {
    if !memory.is_empty() {
        return erase_memory(op::EraseMemory { namespace: Namespace(memory), reason, owner }, client, out).await;
    }
    let done = client.execute(op::Erase { ids, reason, forks: Some(forks) }).await?;
    let line = if done.erased.is_empty() { "That had been erased already." } else { "Erased:" };
    out.report(&done, line)?;
    list(&done.erased, out)?;
    if !done.relatives.is_empty() {
        out.say("These parents, children and origins of forks are not erased, and hold what they shared:")?;
    }
    list(&done.relatives, out)
}

async fn erase_memory(request: op::EraseMemory, client: &Client, out: Output) -> Done {
    let name = format!("{:?}", request.namespace.0);
    let done = client.execute(request).await?;
    let line = match done.erased.is_empty() {
        true => format!("Nothing is stored in the memory {name}. If it is another owner's, name them with --owner."),
        false => format!("The memory {name} is erased."),
    };
    out.report(&done, line)?;
    if !done.relatives.is_empty() {
        out.say("These runs read or wrote it, and hold what they saw until they are erased too:")?;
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
