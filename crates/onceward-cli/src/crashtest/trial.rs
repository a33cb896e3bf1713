//! One trial: the command is run in a scratch store, killed if that is asked for, and run again until it rests.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use onceward::operation::{Answer, Describe, Entries, RunView};
use onceward::{Client, Entry, Error, Options, Seq, Value, WaitKind};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::Args;
use super::point::{Commit, Point};
use crate::output::{Done, Problem, clipped};

/// An agent that is answered more often than this would ask for ever.
const MOST_ROUNDS: usize = 1_000;
const OUTPUT_LINES: usize = 6;

pub(super) struct Trial {
    folder: TempDir,
    pub(super) commits: Vec<Commit>,
    /// How the command last ended.
    pub(super) command: Exit,
    pub(super) check: Option<Exit>,
    /// Whether the command went on waiting for the process that was killed.
    pub(super) outlasted_kill: bool,
    pub(super) runs: Vec<Recorded>,
}

#[derive(Default)]
pub(super) struct Exit {
    /// There is none if it took too long.
    pub(super) status: Option<ExitStatus>,
    /// The end of what it printed.
    pub(super) output: Vec<String>,
}

pub(super) struct Recorded {
    pub(super) view: RunView,
    pub(super) entries: Vec<Entry>,
}

/// A command and all that it has started, which are killed if it is given up on.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process_group(Pid::from_child(&self.0), Signal::KILL).ok();
            self.0.wait().ok();
        }
    }
}

impl Exit {
    pub(super) fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    pub(super) fn how(&self) -> String {
        self.status.map_or("ran past --timeout".to_owned(), |status| format!("ended with {status}"))
    }

    /// The error for a command without which there can be no test.
    pub(super) fn refusal(&self, what: &str) -> Problem {
        let output: String = self.output.iter().map(|line| format!("\n  | {line}")).collect();
        Problem::invalid(format!("{what}: it {}{output}", self.how()))
    }
}

impl Recorded {
    /// The name of the call that `entry` is about.
    pub(super) fn call_of(&self, entry: &Entry) -> Option<&str> {
        let opened = self.entries.get(usize::try_from(entry.settles.unwrap_or(entry.seq).0).ok()?)?;
        Some(&opened.event.call()?.key.site.name)
    }
}

impl Trial {
    pub(super) async fn run(args: &Args, options: &Options, kill: Option<Point>) -> Result<Self, Problem> {
        let folder = tempfile::Builder::new().prefix("onceward-crashtest-").tempdir()?;
        let mut trial = Self {
            folder,
            commits: Vec::new(),
            command: Exit::default(),
            check: None,
            outlasted_kill: false,
            runs: Vec::new(),
        };
        if let Some(reset) = trial.shell(args, args.reset.as_deref()).await?.filter(|exit| !exit.succeeded()) {
            return Err(reset.refusal("--reset failed"));
        }
        let log = trial.folder.path().join("commits");
        File::create(&log)?;
        for round in 0.. {
            let mut command = trial.command(&args.command);
            command.env("ONCEWARD_CRASH_LOG", &log).envs(kill.map(|point| ("ONCEWARD_CRASH", point.to_string())));
            trial.command = trial.finish(args, command).await?;
            let before = trial.commits.len();
            trial.commits =
                fs::read_to_string(&log)?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
            if kill.is_some_and(|point| (before + 1..=trial.commits.len()).contains(&point.commit)) {
                trial.outlasted_kill = trial.command.status.is_none();
                continue;
            }
            let Some(client) = trial.open(options).await? else { break };
            trial.runs = read_runs(&client).await?;
            if trial.command.status.is_none() || !trial.answer(args, &client).await? {
                break;
            }
            if round == MOST_ROUNDS {
                return Err(Problem::invalid(format!("the agent still asks after {MOST_ROUNDS} answers")));
            }
        }
        trial.check = trial.shell(args, args.check.as_deref()).await?;
        Ok(trial)
    }

    /// A commit in words, with the name of its call if this trial has the same entry.
    pub(super) fn describe(&self, commit: &Commit) -> String {
        let name = || {
            let run = self.runs.iter().find(|run| run.view.id.journal().0 == commit.journal)?;
            run.call_of(
                run.entries.get(usize::try_from(commit.seq.0).ok()?).filter(|it| it.event.kind() == commit.kind)?,
            )
        };
        name().map_or(commit.kind.clone(), |name| format!("{} of {name}", commit.kind))
    }

    pub(super) fn keep(&self, to: &Path) -> Done {
        let copy = || {
            fs::create_dir_all(to)?;
            let files = fs::read_dir(self.folder.path())?.flatten().filter(|file| file.path().is_file());
            files.into_iter().try_for_each(|file| fs::copy(file.path(), to.join(file.file_name())).map(drop))
        };
        copy().map_err(|error| Problem::invalid(format!("{} cannot be written: {error}", to.display())))
    }

    fn store(&self) -> PathBuf {
        self.folder.path().join("ledger.db")
    }

    /// Opens the scratch store, if the command has made it.
    async fn open(&self, options: &Options) -> Result<Option<Client>, Problem> {
        let mut options = options.clone();
        (options.store, options.key_file) = (self.store().display().to_string(), None);
        match Client::open(options).await {
            Err(Error::NotFound(_)) => Ok(None),
            client => Ok(Some(client?)),
        }
    }

    /// Gives the prepared answers, and returns whether any was wanted.
    async fn answer(&self, args: &Args, client: &Client) -> Result<bool, Problem> {
        let mut answered = false;
        for Recorded { view, .. } in &self.runs {
            for wait in view.waits.iter().filter(|wait| wait.kind == WaitKind::Question) {
                let Some((_, answer)) = args.answer.iter().find(|(name, _)| *name == wait.name) else { continue };
                if let Some(why) = wait.detail["rejected"].as_str() {
                    return Err(Problem::invalid(format!("the agent refuses the answer to {}: {why}", wait.name)));
                }
                let answer = Value::from_plain(answer.clone(), &client.options().limits)?;
                client
                    .execute(Answer {
                        run: view.id.clone(),
                        wait: wait.id.clone(),
                        answer,
                        by: None,
                        reason: None,
                        from_chat: None,
                    })
                    .await?;
                answered = true;
            }
        }
        Ok(answered)
    }

    fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::null()).process_group(0);
        command.envs(["ONCEWARD_STORE", "ONCEWARD_SCRATCH_STORE"].map(|name| (name, self.store())));
        command.env_remove("ONCEWARD_KEY_FILE").env_remove("ONCEWARD_CRASH");
        command
    }

    async fn shell(&self, args: &Args, script: Option<&OsStr>) -> Result<Option<Exit>, Problem> {
        let Some(script) = script else { return Ok(None) };
        self.finish(args, self.command(&["sh".into(), "-c".into(), script.into()])).await.map(Some)
    }

    async fn finish(&self, args: &Args, mut command: Command) -> Result<Exit, Problem> {
        let path = self.folder.path().join("output");
        let output = File::options().create(true).append(true).open(&path)?;
        let printed_before = usize::try_from(output.metadata()?.len()).map_err(io::Error::other)?;
        let child = command.stdout(output.try_clone()?).stderr(output).spawn().map_err(|error| {
            Problem::invalid(format!("{} cannot be started: {error}", command.get_program().display()))
        })?;
        let mut group = Group(child);
        let deadline = Instant::now() + Duration::from_secs(args.timeout.into());
        let status = loop {
            match group.0.try_wait()? {
                None if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(5)).await,
                ended => break ended,
            }
        };
        drop(group);
        let printed = fs::read(&path)?;
        let printed = String::from_utf8_lossy(printed.get(printed_before..).unwrap_or_default());
        let mut output: Vec<_> = printed.lines().rev().take(OUTPUT_LINES).map(|line| clipped(line, 200)).collect();
        output.reverse();
        Ok(Exit { status, output })
    }
}

/// Every run in the store, oldest first.
async fn read_runs(client: &Client) -> Result<Vec<Recorded>, Problem> {
    let mut runs = Vec::new();
    for run in client.list(None, usize::MAX).await?.into_iter().rev().map(|summary| summary.id) {
        let view = *client.execute(Describe { run: run.clone(), at: None, calls: 0 }).await?;
        let mut entries = Vec::new();
        while (entries.len() as u64) < view.entries {
            let from = Seq(entries.len() as u64);
            entries.extend(client.execute(Entries { run: run.clone(), from, limit: usize::MAX }).await?);
        }
        runs.push(Recorded { view, entries });
    }
    Ok(runs)
}
