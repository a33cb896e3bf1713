//! `onceward show`

use onceward::operation::{Describe, EffectView, RunView, Tree, TreeNode};
use onceward::{Client, Cost, Json, Moment, Outcome, Result, Wait};
use onceward_core::run::MESSAGE;
use onceward_core::{RunId, Timestamp};

use crate::output::{Done, Output, clipped, time};
use crate::{budget, executing, words};

/// Longer values are cut short for people. `--json` has them whole.
const WIDTH: usize = 400;
const CELL_WIDTH: usize = 60;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id
    run: String,
    /// Show it as it stood just after this entry, or at this time
    #[arg(long, value_parser = words::moment, value_name = "SEQ-or-TIME")]
    at: Option<Moment>,
    /// How many of its latest calls to show. Those of turns and items that had ended are only in the log
    #[arg(long, default_value_t = 20, value_name = "N")]
    calls: usize,
    /// Show it with all its descendants, a line for each
    #[arg(long, conflicts_with = "calls")]
    tree: bool,
}

pub(crate) async fn run(args: Args, client: &Client, out: Output) -> Done {
    if args.tree {
        return tree(&client.execute(Tree { run: client.run_id(&args.run)?, at: args.at }).await?, out);
    }
    let run = client.execute(Describe { run: client.run_id(&args.run)?, at: args.at, calls: args.calls }).await?;
    if out.json {
        let mut plain = run.plain()?;
        (plain["started"], plain["updated"]) = (time(run.started).into(), time(run.updated).into());
        plain["executing"] = executing::plain(&run.executing, client.now());
        return out.object(&plain);
    }
    let mut facts = vec![
        ("id", run.id.to_string()),
        ("agent", run.agent.clone()),
        ("queue", run.queue.clone()),
        ("status", run.status.to_string()),
    ];
    facts.extend(run.executing.iter().map(|call| ("executing", executing::words(call, client.now()))));
    facts.extend(lineage(&run, client).await?.map(|lineage| ("fork of", lineage)));
    facts.extend([
        ("started", time(run.started)),
        ("updated", time(run.updated)),
        ("entries", run.entries.to_string()),
    ]);
    facts.extend(run.parent.as_ref().map(|parent| ("parent", parent.to_string())));
    facts.extend((run.spent != Cost::default()).then(|| ("spent", run.spent.to_string())));
    facts.extend(run.budgets.iter().map(|it| ("budget", budget::words(it))));
    facts.push(("input", clipped(run.input.plain()?, WIDTH)));
    if let Some(state) = &run.state {
        facts.push(("state", clipped(state.plain()?, WIDTH)));
    }
    if let Some(ended) = &run.outcome {
        facts.push((if matches!(ended, Outcome::Result(_)) { "result" } else { "error" }, outcome(ended, WIDTH)?));
    }
    facts.extend(run.unread_signals.iter().map(|it| match it.name == MESSAGE {
        true => ("unread", format!("message {}, which waits for its turn", it.seq)),
        false => ("unread", format!("the signal {}, in entry {}", it.name, it.seq)),
    }));
    out.table(facts.into_iter().map(|(name, fact)| [name.to_owned(), fact]))?;

    let mut calls = vec![["SEQ", "CALL", "ARGUMENTS", "OUTCOME"].map(String::from)];
    for call in &run.calls {
        let ended = call.outcome.as_ref().map(|ended| outcome(ended, CELL_WIDTH)).transpose()?.unwrap_or_default();
        calls.push([
            call.seq.to_string(),
            if call.name == MESSAGE { "message".to_owned() } else { format!("{} {}", call.kind, call.name) },
            clipped(call.args.plain()?, CELL_WIDTH),
            ended,
        ]);
    }
    if calls.len() > 1 {
        out.say("")?;
        out.table(calls)?;
    }
    if run.unattended {
        out.say("")?;
        out.say(format_args!(
            "No worker takes {} from the queue {}. Start one that does, or run it.",
            run.agent, run.queue
        ))?;
    }
    waits(&run.waits, &run.id, client, out)
}

fn tree(branches: &[TreeNode], out: Output) -> Done {
    let spent = branches.iter().fold(Cost::default(), |sum, branch| sum + branch.spent);
    if out.json {
        return out.object(&serde_json::json!({"runs": branches, "spent": spent}));
    }
    let row = |it: &TreeNode| {
        let waits: Vec<_> = it.waits.iter().map(ToString::to_string).collect();
        let (id, latest) = (format!("{}{}", "  ".repeat(it.depth), it.id), it.latest.clone().unwrap_or_default());
        [id, it.agent.clone(), it.status.to_string(), waits.join(", "), latest, it.spent.to_string()]
    };
    let heading = ["RUN", "AGENT", "STATUS", "WAITS", "LATEST CALL", "SPENT"].map(String::from);
    out.table([heading].into_iter().chain(branches.iter().map(row)))?;
    if spent == Cost::default() { Ok(()) } else { out.say(format_args!("In all, they have spent {spent}.")) }
}

/// The run's ancestors, nearest first.
async fn lineage(run: &RunView, client: &Client) -> Result<Option<String>> {
    let (mut ancestors, mut next) = (Vec::new(), run.forked_from.clone());
    while let Some(parent) = next {
        ancestors.push(format!("{} at entry {}", parent.run, parent.seq));
        next = client.execute(Describe { run: parent.run, at: None, calls: 0 }).await?.forked_from;
    }
    Ok((!ancestors.is_empty()).then(|| ancestors.join(", a fork of ")))
}

fn outcome(outcome: &Outcome, width: usize) -> Result<String> {
    Ok(match outcome {
        Outcome::Result(result) => clipped(result.plain()?, width),
        Outcome::Error(error) => clipped(error, width),
    })
}

pub(crate) fn waits(waits: &[Wait], run: &RunId, client: &Client, out: Output) -> Done {
    let shown = |(name, detail): (&String, &Json)| match detail.as_u64().filter(|_| name == "deadline") {
        Some(deadline) => [format!("  {name}"), time(Timestamp(deadline))],
        None => [format!("  {name}"), clipped(detail, WIDTH)],
    };
    for wait in waits {
        out.say("")?;
        out.say(format_args!("{}: {}", wait.id, wait.reason()))?;
        // Its only detail is the schema of the conversation's messages.
        if wait.name == MESSAGE {
            continue;
        }
        out.table(wait.detail.as_object().into_iter().flatten().filter(|(name, _)| *name != "reason").map(shown))?;
        for remedy in wait.remedies(run, client.options().store_flag().as_deref()) {
            out.say(format_args!("  {remedy}"))?;
        }
    }
    Ok(())
}

/// Lists effects under a heading, if there are any.
pub(crate) fn effects<'a>(heading: &str, effects: impl Iterator<Item = &'a EffectView>, out: Output) -> Done {
    let row = |effect: &EffectView| {
        let place = format!("  {} entry {}", effect.completed.run, effect.completed.seq);
        Ok([
            place,
            effect.name.clone(),
            clipped(effect.args.plain()?, CELL_WIDTH),
            outcome(&effect.outcome, CELL_WIDTH)?,
        ])
    };
    let rows = effects.map(row).collect::<Result<Vec<_>>>()?;
    if !rows.is_empty() {
        out.say(heading)?;
    }
    out.table(rows)
}
