//! `onceward edit`, `retry`, `fork` and `revert`

use std::process::Command;

use onceward::operation::{self, Rewound};
use onceward::{Client, Json, Moment, Seq};
use onceward_core::RunId;
use onceward_core::run::{Amendment, ForkEffects};
use serde_json::json;

use crate::output::{Done, Output, Problem};
use crate::{show, words};

#[derive(clap::Args)]
struct Patch {
    /// A JSON Patch (RFC 6902), or @FILE
    #[arg(long, value_parser = words::json, value_name = "JSON", group = "change")]
    patch: Option<Json>,
    /// Replace one part, as in --set /city=Lyon, or append, as in --set /notes/-=done. May be repeated
    #[arg(long, value_parser = assignment, value_name = "/PATH=VALUE", group = "change")]
    set: Vec<Json>,
}

impl Patch {
    fn amendment(self) -> Option<Amendment> {
        self.patch.or_else(|| (!self.set.is_empty()).then(|| self.set.into())).map(Amendment::Patch)
    }
}

fn assignment(text: &str) -> Result<Json, String> {
    let (path, value) = text.split_once('=').ok_or("it needs the form /PATH=VALUE")?;
    if !path.is_empty() && !path.starts_with('/') {
        return Err(format!("a path starts with a slash, as in /{path}"));
    }
    Ok(
        json!({"op": if path.ends_with("/-") { "add" } else { "replace" }, "path": path, "value": words::json_or_text(value)?}),
    )
}

#[derive(clap::Args)]
pub(crate) struct Edit {
    /// The run's id
    run: String,
    /// The entry of the step or checkpoint to change [default: the latest checkpoint]
    #[arg(long, value_name = "SEQ")]
    at: Option<u64>,
    #[command(flatten)]
    change: Patch,
}

pub(crate) async fn edit(Edit { run, at, change }: Edit, client: &Client, out: Output) -> Done {
    let (id, at) = (client.run_id(&run)?, at.map(Seq));
    let rewound = match change.amendment() {
        Some(amendment) => client.execute(operation::Edit { run: id, at, amendment }).await?,
        None => edit_in_editor(client, id, at).await?,
    };
    out.report(rewound.plain()?, format_args!("Edited entry {}. Run {run} goes on from there.", rewound.at))?;
    left_behind(&rewound, out)
}

async fn edit_in_editor(client: &Client, run: RunId, at: Option<Seq>) -> Result<Rewound, Problem> {
    let editor =
        ["VISUAL", "EDITOR"].iter().find_map(|name| std::env::var(name).ok().filter(|editor| !editor.is_empty()));
    let editor = editor.ok_or_else(|| Problem::invalid("give --set or --patch, or name an editor in EDITOR"))?;
    let operation::Original { at, value, .. } = client.execute(operation::Amendable { run: run.clone(), at }).await?;
    let (before, mut file) =
        (value.editable()?, tempfile::Builder::new().prefix("onceward-").suffix(".json").tempfile()?);
    std::fs::write(&file, format!("{before:#}\n"))?;
    // As for git, the variable is a piece of a shell command, which may have arguments.
    let status = Command::new("sh").args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(file.path()).status()?;
    if !status.success() {
        return Err(Problem::invalid(format!("the editor ended with {status}; nothing was changed")));
    }
    let edited = async {
        let after = words::json(&format!("@{}", file.path().display())).map_err(Problem::invalid)?;
        let amendment = Amendment::Patch(json!(json_patch::diff(&before, &after)));
        Ok(match after == before {
            true => None,
            false => Some(client.execute(operation::Edit { run, at: Some(at), amendment }).await?),
        })
    };
    let edited: Result<_, Problem> = edited.await;
    file.disable_cleanup(edited.is_err());
    let edited =
        edited.map_err(|why| Problem::invalid(format!("{why}\nYour text is kept in {}", file.path().display())))?;
    edited.ok_or_else(|| Problem::invalid("the value is as it was, so nothing was changed"))
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Effects {
    /// Each new effect asks for approval first
    Ask,
    /// New effects fire as they would in any run
    Live,
}

#[derive(clap::Args)]
struct Making {
    /// What the fork does about effects that its parent did not make
    #[arg(long, value_enum, default_value = "ask")]
    effects: Effects,
    /// Only say what would be left behind
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub(crate) struct Retry {
    /// The run's id
    run: String,
}

pub(crate) async fn retry(Retry { run }: Retry, client: &Client, out: Output) -> Done {
    let rewound = client.execute(operation::Retry { run: client.run_id(&run)? }).await?;
    out.report(rewound.plain()?, format_args!("Run {run} is queued, and goes on from entry {}.", rewound.at))?;
    left_behind(&rewound, out)
}

#[derive(clap::Args)]
pub(crate) struct Fork {
    /// The run's id
    run: String,
    /// The id of the fork
    new: String,
    /// The entry or time to go on from [default: the last entry, or the latest checkpoint if that is changed]
    #[arg(long, value_parser = words::moment, value_name = "SEQ-or-TIME")]
    at: Option<Moment>,
    /// Give the question at that entry this answer
    #[arg(long, value_parser = words::json_or_text, group = "change", requires = "at", allow_negative_numbers = true)]
    answer: Option<Json>,
    /// Give the step at that entry this result
    #[arg(long, value_parser = words::json_or_text, group = "change", requires = "at", allow_negative_numbers = true)]
    result: Option<Json>,
    /// Replace the checkpoint in force at that entry with this JSON, or @FILE
    #[arg(long, value_parser = words::json, group = "change")]
    state: Option<Json>,
    #[command(flatten)]
    change: Patch,
    #[command(flatten)]
    making: Making,
}

pub(crate) async fn fork(args: Fork, client: &Client, out: Output) -> Done {
    let value = |json: Option<Json>| json.map(|json| words::value(client, json)).transpose();
    let amendment = (value(args.answer)?.map(Amendment::Answer))
        .or(value(args.result)?.map(Amendment::Result))
        .or(value(args.state)?.map(Amendment::State))
        .or(args.change.amendment());
    args.making.make(Ids { run: &args.run, new: &args.new }, args.at, amendment, false, client, out).await
}

#[derive(clap::Args)]
pub(crate) struct Revert {
    /// The run's id
    run: String,
    /// The id of the fork [default: RUN-revert]
    new: Option<String>,
    /// The entry or time to go back to
    #[arg(long, value_parser = words::moment, value_name = "SEQ-or-TIME")]
    to: Moment,
    #[command(flatten)]
    making: Making,
}

pub(crate) async fn revert(Revert { run, new, to, making }: Revert, client: &Client, out: Output) -> Done {
    let new = new.unwrap_or_else(|| format!("{run}-revert"));
    making.make(Ids { run: &run, new: &new }, Some(to), None, true, client, out).await
}

/// The run that is forked, and the fork.
struct Ids<'a> {
    run: &'a str,
    new: &'a str,
}

impl Making {
    async fn make(
        self,
        Ids { run, new }: Ids<'_>,
        at: Option<Moment>,
        amendment: Option<Amendment>,
        undo: bool,
        client: &Client,
        out: Output,
    ) -> Done {
        let (effects, dry_run) = (ForkEffects { live: self.effects == Effects::Live, undo }, self.dry_run);
        let fork =
            operation::Fork { run: client.run_id(run)?, new: client.run_id(new)?, at, amendment, effects, dry_run };
        let rewound = client.execute(fork).await?;
        let (mut report, goes) = (rewound.plain()?, if dry_run { "would go" } else { "goes" });
        report["run"] = new.into();
        out.report(
            report,
            format_args!(
                "Run {new} {goes} on from entry {} of {run}, when its agent is run under that id.",
                rewound.at
            ),
        )?;
        if !undo {
            return left_behind(&rewound, out);
        }
        let effects = rewound.left_behind.iter();
        show::effects("It first undoes these, in this order:", effects.clone().rev().filter(|it| it.undo), out)?;
        show::effects("These have no undo, and stay as they are:", effects.filter(|it| !it.undo), out)
    }
}

fn left_behind(rewound: &Rewound, out: Output) -> Done {
    show::effects(
        "These effects are left behind. A call that repeats one gets its result, and does not fire:",
        rewound.left_behind.iter(),
        out,
    )
}
