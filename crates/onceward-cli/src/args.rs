//! The commands.

use clap::{Parser, Subcommand};

#[cfg(feature = "agent")]
use crate::agent;
use crate::{
    audit, budget, contracts, copy, crashtest, demo, diff, erase, feeds, keys, log, ls, records, replay, rewind,
    settle, show, status, steer, token, upkeep,
};
#[cfg(feature = "server")]
use crate::{serve, ui};

/// A durable runtime and signed ledger for AI agents.
#[derive(Parser)]
#[command(name = "onceward", bin_name = "onceward", version)]
pub(crate) struct Args {
    /// The store's file, a postgres:// URL, or a server's URL with its key in $ONCEWARD_API_KEY [default:
    /// $ONCEWARD_STORE, or else the project's .onceward/ledger.db]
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
    /// Have the agent that a file describes do a task. The same command resumes it
    #[cfg(feature = "agent")]
    Agent(agent::Args),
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
    /// End a pause, hand a stuck or failed run back to workers, or let changed steps keep their recorded results
    Resume(steer::Resume),
    /// Try a failed run again even though it made effects after its failure, and list those. They are not repeated
    Retry(rewind::Retry),
    /// End a run and its descendants for good, and report what it had done
    Cancel(steer::Stop),
    /// Add to a run's budget
    TopUp(budget::Args),
    /// Print what a run emits, as it comes
    Stream(feeds::Stream),
    /// Print lifecycle events
    Events(feeds::EventArgs),
    /// List, add and remove the webhooks that servers send events to
    Webhooks(feeds::Webhooks),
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
    /// Open the console in a browser: what needs a person, and what each run did
    #[cfg(feature = "server")]
    Ui(ui::Args),
    /// Serve the store and its console over HTTP, to the bearers of API keys
    #[cfg(feature = "server")]
    Serve(serve::Args),
    /// Serve records as MCP tools on standard input and output, as the bearer of $ONCEWARD_API_KEY if that is set
    #[cfg(feature = "server")]
    Mcp,
    /// List the workers that are present
    Workers,
    /// Give the stability record: interruptions, recoveries, doubts and discrepancies
    Status(status::Args),
    /// Move a ledger from SQLite to PostgreSQL, and retire the source
    Copy(copy::Args),
    /// List, make, replace and revoke API keys
    Keys(keys::Args),
    /// Make a short-lived token for one run, which a browser may hold
    Token(token::Args),
    /// Declare intent, and take records from there to their verdicts
    Records(records::Args),
    /// List, publish and show the contracts that records are judged by
    Contracts(contracts::Args),
    /// Print the latest seal, to keep somewhere else
    Seal,
    /// Write a bundle of the whole ledger, or of some runs and records, that can be verified offline
    Export(audit::Export),
    /// Check a bundle, or else the store: signatures, chains, proofs and guarantees
    Verify(audit::Verify),
    /// Remove what finished runs, records or a memory namespace hold, for good. The ledger still verifies
    Erase(erase::Erase),
    /// Erase all finished work of some age, unless other work needs it
    Prune(erase::Prune),
    /// Copy the store to a SQLite file while it is in use. The copy holds all effects until it is released
    Backup(upkeep::Backup),
    /// Let no effect begin, in any run
    Hold(upkeep::Hold),
    /// Let effects begin again, after a hold or a restore
    Release,
    /// Bring a store that an older release made up to date. That release can then no longer write to it
    Migrate,
    /// Make a new, empty ledger where one has been lost. Effects that the lost one knew of can happen again
    StartAfresh,
    /// Have the notary sign with a new key. Old entries still verify
    Rotate(upkeep::Rotate),
    /// Print the completions for a shell, as in `source <(onceward completions bash)`
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(subcommand, hide = true)]
    DemoPart(demo::Part),
}

impl Command {
    /// Whether it only looks at the store, and so leaves one of an older release usable by that release.
    pub(crate) fn only_looks(&self) -> bool {
        matches!(
            self,
            Self::Ls(_)
                | Self::Show(_)
                | Self::Log(_)
                | Self::Stream(_)
                | Self::Diff(_)
                | Self::Replay(_)
                | Self::Workers
                | Self::Seal
                | Self::Export(_)
                | Self::Verify(_)
                | Self::Backup(_)
        )
    }

    /// Whether it may be the first thing that is done with a store.
    pub(crate) fn makes_a_store(&self) -> bool {
        match self {
            #[cfg(feature = "agent")]
            Self::Agent(_) => true,
            #[cfg(feature = "server")]
            Self::Mcp | Self::Serve(_) => true,
            Self::Demo(_)
            | Self::Keys(keys::Args { command: Some(keys::Command::Create { .. }) })
            | Self::Records(records::Args { command: Some(records::Command::Declare(_)) })
            | Self::Contracts(contracts::Args { command: Some(contracts::Command::Publish { .. }) }) => true,
            _ => false,
        }
    }
}
