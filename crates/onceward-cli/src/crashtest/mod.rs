//! `onceward crashtest`
//!
//! The command is run once undisturbed, which lists its commits (`point`). Then, for each side of each, it is killed
//! there and run again (`trial`), and how that ends is compared with the undisturbed run (`finding`). The killing is
//! done by the engine, on a variable's orders, so every SDK can be tested.

mod finding;
mod point;
mod trial;

use std::ffi::OsString;
use std::io::{BufRead, IsTerminal, Write, stderr, stdin};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use onceward::{Error, Json, Options, Outcome, WaitKind};
use serde_json::json;

use self::finding::{Finding, Kind};
use self::point::Point;
use self::trial::Trial;
use crate::output::{Done, Output, Problem};

/// How many points of one finding are listed for people.
const SHOWN: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A shell command that fails if the outside world is wrong. It is run after each recovery
    #[arg(long, value_name = "CMD")]
    check: Option<OsString>,
    /// A shell command that puts the outside world back. It is run before each trial
    #[arg(long, value_name = "CMD")]
    reset: Option<OsString>,
    /// Give this answer to each question or approval of this name, and run the command again
    #[arg(long, value_name = "NAME=JSON", value_parser = named_answer)]
    answer: Vec<(String, Json)>,
    /// Try at most this many points, covering each kind of commit first
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    sample: u32,
    /// Try only this point, such as after:4
    #[arg(long, conflicts_with = "sample")]
    point: Vec<Point>,
    /// Report effects left in doubt, but do not fail because of them
    #[arg(long)]
    allow_doubts: bool,
    /// How long any one command may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Keep the store and output of each point that has a finding, in this folder
    #[arg(long, value_name = "FOLDER", value_parser = crate::words::path)]
    keep: Option<PathBuf>,
    /// Do not ask before starting
    #[arg(long, short)]
    yes: bool,
    /// A program that runs the agent, under the same id each time
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn named_answer(text: &str) -> Result<(String, Json), &'static str> {
    let (name, answer) = text.split_once('=').ok_or("write it as NAME=JSON, such as refund=true")?;
    Ok((name.to_owned(), serde_json::from_str(answer).unwrap_or_else(|_| answer.into())))
}

pub(crate) async fn run(args: Args, options: &Options, out: Output) -> Done {
    warn(args.yes)?;
    // Dropping the test kills its command and removes its stores.
    tokio::select! {
    biased;
    stop = crate::signals::stop_requested()? => Err(Error::Cancelled(format!("the test was stopped by {stop}")).into()),
    tested = test(args, options, out) => tested,
    }
}

async fn test(args: Args, options: &Options, out: Output) -> Done {
    let baseline = Trial::run(&args, options, None).await?;
    finding::check_baseline(&baseline)?;
    let all = 2 * baseline.commits.len();
    if let Some(point) = args.point.iter().find(|point| point.commit > baseline.commits.len()) {
        return Err(Problem::invalid(format!("there is no point {point}: the command makes {} commits", all / 2)));
    }
    let points =
        if args.point.is_empty() { point::sample(&baseline, args.sample as usize) } else { args.point.clone() };

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} points, {eta} left  {wide_msg}");
    let bar = ProgressBar::new(points.len() as u64).with_finish(ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let (mut findings, mut missed, mut outlasted) = (Vec::new(), 0, 0);
    for point in &points {
        bar.set_message(point.to_string());
        let trial = Trial::run(&args, options, Some(*point)).await?;
        match trial.commits.get(point.commit - 1).map(|commit| Finding::of(&trial, &baseline, *point, commit)) {
            None => missed += 1,
            Some(None) => {}
            Some(Some(finding)) => {
                args.keep
                    .as_ref()
                    .map(|folder| trial.keep(&folder.join(point.to_string().replace(':', "-"))))
                    .transpose()?;
                findings.push(finding);
            }
        }
        outlasted += usize::from(trial.outlasted_kill);
        bar.inc(1);
    }
    drop(bar);
    finding::acquit_effects(&mut findings);

    let tried = points.len() - missed;
    let failed = findings.iter().filter(|it| !(args.allow_doubts && it.kind == Kind::Doubt)).count();
    let notes = notes(&args, &baseline, missed, outlasted);
    if out.json {
        let passed = failed == 0 && tried > 0;
        out.object(&json!({"passed": passed, "points": all, "tried": tried, "findings": findings, "notes": notes}))?;
    }
    show(&findings, out)?;
    notes.iter().try_for_each(|note| out.say(format_args!("Note: {note}.")))?;
    let recovered = tried - findings.len();
    out.say(format_args!("Killed at {tried} of {all} points, and recovered at {recovered}."))?;
    if failed == 0 && tried > 0 { Ok(()) } else { Err(Problem::Reported) }
}

fn warn(yes: bool) -> Done {
    writeln!(
        stderr(),
        "warning: the command is run many times, and its effects really fire. Point it at test systems."
    )?;
    if yes || !stdin().is_terminal() || !stderr().is_terminal() {
        return Ok(());
    }
    write!(stderr(), "Go on? [y/N] ")?;
    let reply = stdin().lock().lines().next().transpose()?.unwrap_or_default();
    match reply.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::Cancelled("nothing was run".to_owned()).into()),
    }
}

/// What was not tested.
fn notes(args: &Args, baseline: &Trial, missed: usize, outlasted: usize) -> Vec<String> {
    let mut notes = Vec::new();
    for wait in baseline.runs.iter().flat_map(|run| &run.view.waits) {
        let hint =
            if wait.kind == WaitKind::Question { format!("; use --answer {}=JSON", wait.name) } else { String::new() };
        notes.push(format!("nothing after the {} {} was tested{hint}", wait.kind, wait.name));
    }
    notes.extend(
        (missed > 0).then(|| format!("{missed} points were not reached, as the command then made fewer commits")),
    );
    notes.extend(
        (outlasted > 0)
            .then(|| format!("at {outlasted} points the command waited for its killed process until --timeout")),
    );
    for run in baseline.runs.iter().map(|run| &run.view) {
        if let Some(Outcome::Error(error)) = &run.outcome {
            notes.push(format!("run {} fails even without a kill, with {error}", run.id));
        }
    }
    notes.extend(args.check.is_none().then(|| "without --check, a repeat in the outside world goes unseen".to_owned()));
    notes
}

/// Prints the findings, those with the same advice together.
fn show(findings: &[Finding], out: Output) -> Done {
    for (at, first) in findings.iter().enumerate() {
        if findings[..at].iter().any(|earlier| earlier.advice == first.advice) {
            continue;
        }
        let alike: Vec<_> = findings.iter().filter(|it| it.advice == first.advice).collect();
        out.say(format_args!("{}: {}", first.kind.heading(), first.problem))?;
        first.output.iter().try_for_each(|line| out.say(format_args!("  | {line}")))?;
        alike.iter().take(SHOWN).try_for_each(|it| out.say(format_args!("  killed {} ({})", it.point, it.commit)))?;
        if alike.len() > SHOWN {
            out.say(format_args!("  and at {} more points", alike.len() - SHOWN))?;
        }
        out.say(format_args!("  What to change: {}", first.advice))?;
        out.say("")?;
    }
    Ok(())
}
