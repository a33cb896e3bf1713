//! The commands.

use clap::{Parser, Subcommand};

use crate::{demo, log, ls, settle, show};

/// A durable runtime and signed ledger for AI agents.
#[derive(Parser)]
#[command(name = "onceward", bin_name = "onceward", version)]
pub(crate) struct Args {
    /// The store's file [default: $ONCEWARD_STORE, or else .onceward/ledger.db]
    #[arg(long, global = true)]
    pub(crate) store: Option<String>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Kill a refund agent in the middle of a payment, resume it, and count what was paid
    Demo(demo::Args),
    /// List runs, newest first
    Ls(ls::Args),
    /// Show how a run stands, and what it waits for
    Show(show::Args),
    /// Print a run's entries
    Log(log::Args),
    /// Say whether an effect in doubt happened
    Settle(settle::Args),
    /// Check every signature, chain and commitment in the store
    Verify,
    #[command(subcommand, hide = true)]
    DemoPart(demo::Part),
}
