//! The `onceward` command line. It is a library so that the Python package can offer the same program.

#[cfg(feature = "agent")]
mod agent;
mod args;
mod audit;
mod budget;
mod contracts;
mod copy;
mod crashtest;
mod demo;
mod diff;
mod erase;
mod executing;
mod feeds;
mod keys;
mod log;
mod ls;
mod output;
mod records;
mod replay;
mod rewind;
#[cfg(feature = "server")]
mod serve;
mod settle;
mod show;
mod signals;
mod status;
mod steer;
mod token;
#[cfg(feature = "server")]
mod ui;
mod upkeep;
mod words;
mod workers;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use clap::{CommandFactory, Parser};
use onceward::host::may_contain_password;
use onceward::{Client, Options};

use self::args::{Args, Command};
use self::output::{Output, Problem};

/// Runs the program with `args`, and returns its exit code. `this_program` is the command that starts it again.
pub fn main(args: Vec<OsString>, this_program: Vec<OsString>) -> u8 {
    let args = match Args::try_parse_from(&args) {
        Ok(args) => args,
        Err(usage) => {
            match usage.use_stderr() && args.iter().any(|arg| may_contain_password(&arg.to_string_lossy())) {
                true => writeln!(
                    std::io::stderr(),
                    "error: {}; see --help. The arguments are not shown, as one may hold a password",
                    usage.kind()
                )
                .ok(),
                false => usage.print().ok(),
            };
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let out = Output { json: args.json };
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
    let problem =
        match runtime.map_err(Problem::from).and_then(|runtime| runtime.block_on(run(args, out, &this_program))) {
            Ok(()) => return 0,
            // Whoever reads our output has seen enough.
            Err(Problem::Io(error)) if error.kind() == ErrorKind::BrokenPipe => return 0,
            Err(Problem::Reported) => return 1,
            Err(problem) => problem,
        };
    if out.json {
        out.object(&serde_json::json!({"error": {"code": problem.code(), "message": problem.to_string()}})).ok();
    }
    writeln!(std::io::stderr(), "error: {}", output::inert_lines(problem.to_string().trim_end())).ok();
    1
}

async fn run(args: Args, out: Output, this_program: &[OsString]) -> Result<(), Problem> {
    let mut options = Options::new(args.store.as_deref())?;
    (options.create, options.migrate) = (args.command.makes_a_store(), !args.command.only_looks());
    let opened = OnceLock::new();
    let done = carry_out(args.command, options, &opened, out, this_program).await;
    if let Some(client) = opened.get() {
        client.wind_up().await;
    }
    done
}

/// The client is left in `opened`, if the command needs one.
async fn carry_out(
    command: Command,
    options: Options,
    opened: &OnceLock<Client>,
    out: Output,
    this_program: &[OsString],
) -> Result<(), Problem> {
    let client = async || Client::open(options.clone()).await.map(|client| opened.get_or_init(|| client));
    match command {
        Command::Demo(args) => demo::run(args, options, this_program, out).await,
        Command::Ls(args) => ls::run(args, client().await?, out).await,
        Command::Show(args) => show::run(args, client().await?, out).await,
        Command::Log(args) => log::run(args, client().await?, out).await,
        Command::Settle(args) => settle::run(args, client().await?, out).await,
        Command::Answer(args) => steer::answer(args, client().await?, out).await,
        Command::Signal(args) => steer::signal(args, client().await?, out).await,
        Command::Pause(args) => steer::pause(args, client().await?, out).await,
        Command::Resume(args) => steer::resume(args, client().await?, out).await,
        Command::Retry(args) => rewind::retry(args, client().await?, out).await,
        Command::Cancel(args) => steer::cancel(args, client().await?, out).await,
        Command::TopUp(args) => budget::run(args, client().await?, out).await,
        Command::Stream(args) => feeds::stream(args, client().await?, out).await,
        Command::Events(args) => feeds::events(args, client().await?, out).await,
        Command::Webhooks(args) => feeds::webhooks(args, client().await?, out).await,
        Command::Edit(args) => rewind::edit(args, client().await?, out).await,
        Command::Fork(args) => rewind::fork(*args, client().await?, out).await,
        Command::Revert(args) => rewind::revert(args, client().await?, out).await,
        Command::Diff(args) => diff::run(args, client().await?, out).await,
        Command::Replay(args) => replay::run(args, client().await?, out).await,
        Command::Crashtest(args) => crashtest::run(args, &options, out).await,
        #[cfg(feature = "server")]
        Command::Serve(args) => serve::run(args, &options, out).await,
        #[cfg(feature = "server")]
        Command::Ui(args) => ui::run(args, &options, out).await,
        #[cfg(feature = "server")]
        Command::Mcp => Ok(onceward_server::serve_mcp_on_stdio(options.clone()).await?),
        #[cfg(feature = "agent")]
        Command::Agent(args) => {
            // First, so that a faulty file makes no store.
            let file = onceward_agent::AgentFile::read(&args.file)?;
            agent::run(args, file, client().await?, out).await
        }
        Command::Workers => workers::run(client().await?, out).await,
        Command::Status(args) => status::run(args, client().await?, out).await,
        Command::Copy(args) => copy::run(args, out).await,
        Command::Keys(args) => keys::run(args, client().await?, out).await,
        Command::Token(args) => token::run(args, client().await?, out).await,
        Command::Records(args) => records::run(args, client().await?, out).await,
        Command::Contracts(args) => contracts::run(args, client().await?, out).await,
        Command::Seal => audit::seal(client().await?, out).await,
        Command::Export(args) => audit::export(args, client().await?, out).await,
        Command::Verify(args) => audit::verify(args, &options, out).await,
        Command::Erase(args) => erase::erase(args, client().await?, out).await,
        Command::Prune(args) => erase::prune(args, client().await?, out).await,
        Command::Backup(args) => upkeep::backup(args, &options, out).await,
        Command::Hold(args) => upkeep::hold(args, client().await?, out).await,
        Command::Release => upkeep::release(client().await?, out).await,
        Command::Migrate => upkeep::migrate(&options, out).await,
        Command::StartAfresh => upkeep::start_afresh(&options, out).await,
        Command::Rotate(args) => upkeep::rotate(args, &options, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "onceward", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::DemoPart(part) => demo::play(part, options).await,
    }
}
