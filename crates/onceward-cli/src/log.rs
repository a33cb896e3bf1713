//! `onceward log`

use std::collections::HashMap;
use std::time::Duration;

use onceward::operation::{Describe, Entries};
use onceward::{Client, Entry, Event, Json, Outcome, Seq, Status};
use onceward_core::run::MESSAGE;

use crate::output::{Done, Output, clipped, time};

/// Longer values are cut short for people. `--json` has them whole.
const WIDTH: usize = 60;
const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id
    run: String,
    /// The first entry to print
    #[arg(long, default_value_t = 0, value_name = "SEQ")]
    from: u64,
    /// Go on printing entries as they are written, until the run ends
    #[arg(long, short)]
    follow: bool,
}

pub(crate) async fn run(args: Args, client: &Client, out: Output) -> Done {
    let (run, mut from) = (client.run_id(&args.run)?, Seq(args.from));
    let (mut names, mut headed, mut following) = (HashMap::new(), false, args.follow);
    loop {
        let page = client.execute(Entries { run: run.clone(), from, limit: 500 }).await?;
        if !std::mem::replace(&mut headed, true) {
            out.say(format_args!("{:>5}  {:24}  {:18}  DETAIL", "SEQ", "TIME", "KIND"))?;
        }
        let Some(last) = page.last() else {
            if !following {
                return Ok(());
            }
            let view = client.execute(Describe { run: run.clone(), at: None, calls: 0 }).await?;
            following = !matches!(view.status, Status::Completed | Status::Failed | Status::Cancelled);
            while following && client.execute(Entries { run: run.clone(), from, limit: 1 }).await?.is_empty() {
                tokio::time::sleep(FOLLOW_EVERY).await;
            }
            continue;
        };
        from = last.seq.next();
        for entry in &page {
            let Entry { seq, event, .. } = entry;
            let (kind, at, mut plain) = (event.kind(), time(entry.time), entry.plain()?);
            if out.json {
                plain["time"] = at.into();
                out.object(&plain)?;
            } else {
                names.extend(event.call().map(|call| (*seq, call.key.site.name.clone())));
                out.say(format!("{seq:>5}  {at}  {kind:18}  {}", detail(entry, &plain["data"], &names)).trim_end())?;
            }
        }
    }
}

/// The detail of the entries that only a conversation has. A message is known by the entry that sent it.
fn about_messages(entry: &Entry, data: &Json) -> Option<String> {
    Some(match &entry.event {
        Event::ConversationDeclared { busy, .. } => format!("when busy: {busy}"),
        Event::SignalSent { name, .. } if name == MESSAGE => {
            format!("message {}  {}  by {}", entry.seq, clipped(&data["value"], WIDTH), entry.actor)
        }
        Event::SignalAwaited { call: Some(call), .. } if call.key.site.name == MESSAGE => "the next message".to_owned(),
        Event::TurnInterrupted { messages } => {
            messages.iter().map(|message| format!("message {message}")).collect::<Vec<_>>().join(", ")
        }
        Event::TurnEnded { message, outcome, left_behind, .. } => {
            let reply = match outcome {
                Outcome::Result(_) => format!("→ {}", clipped(&data["outcome"]["result"], WIDTH)),
                Outcome::Error(error) => clipped(error, 2 * WIDTH),
            };
            let names: Vec<_> = left_behind.iter().map(|effect| effect.name.as_str()).collect();
            match names.is_empty() {
                true => format!("message {message}  {reply}"),
                false => format!("message {message}  {reply}  left behind: {}", clipped(names.join(", "), WIDTH)),
            }
        }
        _ => return None,
    })
}

/// The call that an entry is about, then those of its fields that a person would ask for.
fn detail(entry: &Entry, data: &Json, names: &HashMap<Seq, String>) -> String {
    let mut parts = Vec::new();
    if let Some(words) = about_messages(entry, data) {
        return words;
    } else if let Some(call) = entry.event.call() {
        parts.push(format!("{} {}", call.key.site.name, clipped(&data["call"]["args"], WIDTH)));
    } else if let Event::SignalReceived { sent, .. } = &entry.event
        && entry.settles.and_then(|call| names.get(&call)).is_some_and(|name| name == MESSAGE)
    {
        parts.push(format!("the turn for message {sent} begins"));
    } else if let Some(opened) = entry.settles {
        parts.push(format!("{} (entry {opened})", names.get(&opened).map_or("the call", String::as_str)));
    } else if let Some(rewind) = entry.event.rewind() {
        let parent =
            rewind.parent.as_ref().filter(|_| entry.event.kind() == "run.forked").map(|it| format!(" of {}", it.run));
        parts.push(format!(
            "from entry {}{}, effects left behind: {}",
            rewind.at,
            parent.unwrap_or_default(),
            rewind.left_behind.len()
        ));
    } else if let Event::LeftoverClaimed { completed } = &entry.event {
        parts.push(format!("entry {} of {}", completed.seq, completed.run));
    } else if let Event::NoteAttached { topic, .. } = &entry.event {
        parts.push(clipped(topic, WIDTH));
    } else if let (Event::NoteWritten { .. }, Some(operation)) = (&entry.event, data["note"]["op"].as_str()) {
        parts.push(clipped(operation, WIDTH));
    } else if entry.event.kind() == "run.leased" {
        parts.extend(entry.epoch.map(|epoch| format!("epoch {epoch}, by {}", entry.actor)));
    }
    let data_or_outcome = |field: &str| data.get(field).or_else(|| data["outcome"].get(field));
    for field in [
        "agent", "name", "input", "answer", "value", "index", "turn", "state", "believed", "observed", "age_ms",
        "result", "error", "reason", "witness", "run", "steps", "waits", "cost",
    ] {
        let Some(value) = data_or_outcome(field) else { continue };
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        parts.push(match field {
            "result" => format!("→ {}", clipped(value, WIDTH)),
            "error" => clipped(format_args!("{}: {}", text(&value["class"]), text(&value["message"])), 2 * WIDTH),
            "agent" | "name" | "reason" => clipped(text(value), 2 * WIDTH),
            "witness" if value == "function" => continue,
            "witness" if value == "person" => format!("says {}", entry.actor),
            "witness" => format!("says the {}", text(value)),
            "waits" => {
                value.as_array().into_iter().flatten().map(|wait| text(&wait["id"])).collect::<Vec<_>>().join(", ")
            }
            _ => format!("{field} {}", clipped(value, WIDTH)),
        });
    }
    if ["answered", "edited", "forked", "sent", "paused", "resumed", "run.cancelled"]
        .iter()
        .any(|it| entry.event.kind().ends_with(it))
    {
        parts.push(format!("by {}", data["by"].as_str().unwrap_or(&entry.actor)));
    }
    parts.join("  ")
}
