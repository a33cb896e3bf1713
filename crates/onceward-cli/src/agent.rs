//! `onceward agent`

use std::io::{self, IsTerminal, Write, stderr, stdin, stdout};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use onceward::{Client, Cost, Error, Failure, Runtime, Usage, Wait, WaitKind};
use onceward_agent::{Activity, AgentFile, Task};
use serde_json::json;

use crate::output::{Done, Output, Problem, clipped, inert, inert_lines};
use crate::signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The agent's TOML file
    #[arg(value_parser = crate::words::path)]
    pub(crate) file: PathBuf,
    /// What it is to do. It may be left out to resume a run by its id
    #[arg(required_unless_present = "id")]
    task: Option<String>,
    /// The run's id [default: one that follows from the agent's name and the task]
    #[arg(long)]
    id: Option<String>,
}

pub(crate) async fn run(Args { task, id, .. }: Args, file: AgentFile, client: &Client, out: Output) -> Done {
    let screen = Arc::new(Mutex::new(Screen { is_watched: stdout().is_terminal() && !out.json, ..Screen::default() }));
    let its_screen = Arc::clone(&screen);
    let show =
        move |activity: Activity<'_>| drop(its_screen.lock().unwrap_or_else(PoisonError::into_inner).show(activity));
    let task = Task::open(Runtime::over(client.clone()), file, id.as_deref(), task.as_deref(), show).await?;
    let screen = || screen.lock().unwrap_or_else(PoisonError::into_inner);
    let spent = spent(&task).await?;
    screen().spent = spent;
    screen().aside(format_args!("run {}, record {}", task.id(), task.record()))?;

    let (stop, is_watched) = (signals::stop_requested()?, screen().is_watched);
    let answer = tokio::select! {
        answer = see_through(&task, is_watched && stdin().is_terminal()) => answer,
        signal = stop => Err(Problem::invalid(format!("stopped by {signal}; the same command resumes run {}", task.id()))),
    };
    let again = signals::stop_requested()?;
    tokio::select! {
        () = task.close() => {}
        _ = again => {}
    }
    let answer = answer?;
    if out.json {
        return out.object(
            &json!({"run": task.id(), "record": task.record(), "answer": answer, "spent": self::spent(&task).await?}),
        );
    }
    if screen().reply != answer {
        writeln!(stdout(), "{}", inert_lines(&answer))?;
    }
    Ok(())
}

async fn see_through(task: &Task, can_ask: bool) -> Result<String, Problem> {
    let is_approval = |wait: &&Wait| wait.kind == WaitKind::Question && wait.detail["schema"]["type"] == "boolean";
    loop {
        match task.work().await {
            Err(Error::Waiting { waits, message }) if can_ask && waits.iter().any(|wait| is_approval(&wait)) => {
                for wait in waits.iter().filter(is_approval) {
                    let Some(answer) = ask(wait).await? else { return Err(Error::Waiting { waits, message }.into()) };
                    match task.run().answer(&wait.id, answer).await {
                        Err(Error::Conflict(why)) => writeln!(stderr(), "{}", inert(&why))?,
                        answered => answered?,
                    }
                }
            }
            Err(Error::Failed(failure)) => {
                let failed = Failure::new(
                    format!("run {} has failed", task.id()),
                    format!("{}\nThe same command tries again from there.", failure.message),
                );
                return Err(match Error::Failed(Box::new(failed)) {
                    error if failure.class == "IncompleteReply" => Problem::IncompleteReply(error.to_string()),
                    error => error.into(),
                });
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Shows all of what is to be approved. There is no answer if the input has ended.
async fn ask(wait: &Wait) -> io::Result<Option<bool>> {
    let subject = [&wait.detail["args"], &wait.detail["question"]].into_iter().find(|it| !it.is_null());
    writeln!(stderr(), "{} {}", inert(&wait.name), inert_lines(&format!("{:#}", subject.unwrap_or(&wait.detail))))?;
    loop {
        write!(stderr(), "Allow this? [y/n] ")?;
        // Not one of the runtime's threads, which it would wait for at the end.
        let (typed, line) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || typed.send(stdin().lines().next()));
        match line.await.ok().flatten().transpose()?.map(|line| line.trim().to_lowercase()).as_deref() {
            None => return Ok(None),
            Some("y" | "yes") => return Ok(Some(true)),
            Some("n" | "no") => return Ok(Some(false)),
            Some(_) => {}
        }
    }
}

async fn spent(task: &Task) -> Result<Cost, Error> {
    Ok(task.run().tree(None).await?.iter().fold(Cost::default(), |sum, run| sum + run.spent))
}

/// The reply goes to standard output, and the rest to standard error.
#[derive(Default)]
struct Screen {
    is_watched: bool,
    /// The text of the latest reply that has been shown.
    reply: String,
    is_replying: bool,
    spent: Cost,
}

impl Screen {
    fn show(&mut self, activity: Activity<'_>) -> io::Result<()> {
        match activity {
            Activity::Text(text) if self.is_watched => {
                if !std::mem::replace(&mut self.is_replying, true) {
                    self.reply.clear();
                }
                self.reply += text;
                write!(stdout(), "{}", inert_lines(text)).and_then(|()| stdout().flush())
            }
            Activity::Setback(why) => self.aside(format_args!("{why}; trying again")),
            Activity::Replied(Usage { usd, tokens, .. }) => {
                self.spent = self.spent + Cost::new(usd.unwrap_or_default(), tokens.unwrap_or(0));
                let Cost { usd, tokens, .. } = self.spent;
                self.aside(format_args!("spent {}", Cost::new(usd, tokens)))
            }
            Activity::Calling(name, arguments) => self.aside(format_args!("{name} {}", clipped(arguments, 160))),
            Activity::Moved(folder) => {
                writeln!(stderr(), "note: this run works in {}", inert(&folder.to_string_lossy()))
            }
            Activity::Summarising => self.aside("summarising the history"),
            _ => Ok(()),
        }
    }

    fn aside(&mut self, line: impl std::fmt::Display) -> io::Result<()> {
        if std::mem::take(&mut self.is_replying) {
            writeln!(stdout())?;
        }
        if self.is_watched { writeln!(stderr(), "· {}", inert(&line.to_string())) } else { Ok(()) }
    }
}
