//! The commands.

use clap::{Parser, Subcommand};

use crate::{crashtest, demo, diff, log, ls, replay, rewind, settle, show, steer};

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
    /// Answer a question, or approve or deny an effect
    Answer(steer::Answer),
    /// Send a run a signal
    Signal(steer::Signal),
    /// Let a run's calls finish, and start no new one
    Pause(steer::Stop),
    /// End a pause, or let changed steps keep their recorded results
    Resume(steer::Resume),
    /// End a run for good, and report what it had done
    Cancel(steer::Stop),
    /// Change a checkpoint or a step's result; with no --set or --patch, in $EDITOR
    Edit(rewind::Edit),
    /// Make a new run that goes on from one of a run's entries
    Fork(Box<rewind::Fork>),
    /// Make a fork that first undoes the later effects
    Revert(rewind::Revert),
    /// Compare two runs, or two moments of one
    Diff(diff::Args),
    /// Check today's code against recorded runs, executing and writing nothing
    Replay(replay::Args),
    /// Kill a program before and after each of its commits, and check that it recovers. Its effects really fire
    Crashtest(crashtest::Args),
    /// Check every signature, chain and commitment in the store
    Verify,
    #[command(subcommand, hide = true)]
    DemoPart(demo::Part),
}
