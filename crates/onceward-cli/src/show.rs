//! `onceward show`

use onceward::operation::Describe;
use onceward::{Client, Json, Outcome, Result, Value};
use serde_json::json;

use crate::output::{Done, Output, clipped, time};

/// Longer values are cut short for people. `--json` has them whole.
const WIDTH: usize = 400;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id
    run: String,
}

pub(crate) async fn run(args: Args, client: &Client, out: Output) -> Done {
    let run = client.execute(Describe { run: client.run_id(&args.run)? }).await?;
    let mut facts = vec![
        ("id", json!(run.id)),
        ("agent", json!(run.agent)),
        ("status", json!(run.status)),
        ("started", json!(time(run.started))),
        ("updated", json!(time(run.updated))),
        ("entries", json!(run.entries)),
    ];
    let described = facts.len();
    facts.push(("input", run.input.plain()?));
    facts.extend(run.state.as_ref().map(Value::plain).transpose()?.map(|state| ("state", state)));
    facts.extend(run.outcome.as_ref().map(outcome).transpose()?);
    if out.json {
        return out.object(&facts.into_iter().chain([("waits", json!(run.waits))]).collect());
    }
    out.table(facts.iter().enumerate().map(|(at, (name, fact))| match (fact.as_str(), &run.outcome) {
        (Some(text), _) if at < described => [name.to_string(), text.to_owned()],
        (_, Some(Outcome::Error(error))) if *name == "error" => [name.to_string(), clipped(error, WIDTH)],
        _ => [name.to_string(), clipped(fact, WIDTH)],
    }))?;
    for wait in &run.waits {
        out.say("")?;
        out.say(format_args!("{}: {}", wait.id, wait.reason()))?;
        let details = wait.detail.as_object().into_iter().flatten().filter(|(name, _)| *name != "reason");
        out.table(details.map(|(name, detail)| [format!("  {name}"), clipped(detail, WIDTH)]))?;
        for remedy in wait.remedies(&run.id, client.options().store_flag()) {
            out.say(format_args!("  {remedy}"))?;
        }
    }
    Ok(())
}

fn outcome(outcome: &Outcome) -> Result<(&'static str, Json)> {
    Ok(match outcome {
        Outcome::Result(result) => ("result", result.plain()?),
        Outcome::Error(error) => ("error", json!({"class": error.class, "message": error.message})),
    })
}
