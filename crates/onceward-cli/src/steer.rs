//! `onceward answer`, `signal`, `pause`, `resume` and `cancel`

use onceward::{Client, Json, Status, WaitKind, operation};
use serde_json::json;

use crate::output::{Done, Output, Problem};
use crate::{show, words};

#[derive(clap::Args)]
pub(crate) struct Answer {
    /// The run's id
    run: String,
    /// The question's id, as `show` gives it
    wait: String,
    /// JSON, @FILE, or bare text. An approval takes true or false
    #[arg(value_parser = words::json_or_text, allow_negative_numbers = true)]
    answer: Json,
    /// The person on whose behalf you answer
    #[arg(long)]
    by: Option<String>,
    /// Why, for the record. The agent is told the reason for a denial
    #[arg(long)]
    reason: Option<String>,
}

pub(crate) async fn answer(Answer { run, wait, answer, by, reason }: Answer, client: &Client, out: Output) -> Done {
    let answer = words::value(client, answer)?;
    client
        .execute(operation::Answer {
            run: client.run_id(&run)?,
            wait: wait.clone(),
            answer,
            by,
            reason,
            from_chat: None,
        })
        .await?;
    out.report(
        json!({"run": run, "wait": wait}),
        format_args!("Answered {wait}. Run {run} goes on when its agent next runs."),
    )
}

#[derive(clap::Args)]
pub(crate) struct Signal {
    /// The run's id
    run: String,
    /// The signal's name
    name: String,
    /// JSON, @FILE, or bare text
    #[arg(value_parser = words::json_or_text, default_value = "null", allow_negative_numbers = true)]
    value: Json,
    /// Sending the signal again with this key does nothing
    #[arg(long)]
    key: Option<String>,
}

pub(crate) async fn signal(Signal { run, name, value, key }: Signal, client: &Client, out: Output) -> Done {
    let value = words::value(client, value)?;
    let operation::Signalled { seq, cursor, .. } =
        client.execute(operation::Signal { run: client.run_id(&run)?, name: name.clone(), value, key }).await?;
    out.report(
        json!({"run": run, "seq": seq, "cursor": cursor}),
        format_args!("Run {run} has the signal {name}, in entry {seq}."),
    )
}

#[derive(clap::Args)]
pub(crate) struct Stop {
    /// The run's id
    run: String,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

pub(crate) async fn pause(Stop { run, reason }: Stop, client: &Client, out: Output) -> Done {
    client.execute(operation::Pause { run: client.run_id(&run)?, reason }).await?;
    out.report(json!({"run": run}), format_args!("Run {run} is paused. Calls that are executing will finish."))
}

pub(crate) async fn cancel(Stop { run, reason }: Stop, client: &Client, out: Output) -> Done {
    let id = client.run_id(&run)?;
    let cancellation = client.execute(operation::Cancel { run: id.clone(), reason }).await?;
    out.report(cancellation.plain()?, format_args!("Run {run} is cancelled, and no effect of it will begin."))?;
    if cancellation.descendants > 0 {
        out.say(format_args!("So are the unfinished runs below it ({}).", cancellation.descendants))?;
    }
    show::effects("These effects had happened:", cancellation.happened.iter(), out)?;
    for executing in &cancellation.in_flight {
        out.say(format_args!(
            "{} (entry {}) is still executing; its outcome will be recorded.",
            executing.name, executing.seq
        ))?;
    }
    show::waits(&cancellation.in_doubt, &id, client, out)
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    /// The runs' ids
    #[arg(required_unless_present = "diverged", value_name = "RUN")]
    runs: Vec<String>,
    /// Let the steps recorded so far keep their results, though the code now gives them other arguments
    #[arg(long)]
    keep_recorded: bool,
    /// Do that for every run that has diverged
    #[arg(long, requires = "keep_recorded")]
    diverged: bool,
}

pub(crate) async fn resume(Resume { mut runs, keep_recorded, diverged }: Resume, client: &Client, out: Output) -> Done {
    if diverged {
        let waiting = client.list(Some(Status::Waiting), usize::MAX).await?;
        runs.extend(waiting.iter().filter(|run| run.waits.contains(&WaitKind::Diverged)).map(|run| run.id.to_string()));
    }
    let (mut resumed, mut refusals) = (Vec::new(), Vec::new());
    for run in runs {
        match async { client.execute(operation::Resume { run: client.run_id(&run)?, keep_recorded }).await }.await {
            Ok(()) => {
                out.say(format_args!(
                    "Run {run} is not paused now. Unless it has other waits, it goes on when it is next run, or a worker takes it."
                ))?;
                resumed.push(run);
            }
            Err(refusal) => refusals.push(refusal),
        }
    }
    match refusals.as_slice() {
        [] if out.json => out.object(&json!({"resumed": resumed})),
        [] if resumed.is_empty() => out.say("No run has diverged."),
        [] => Ok(()),
        [only] => Err(only.clone().into()),
        many => Err(Problem::invalid(many.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))),
    }
}
