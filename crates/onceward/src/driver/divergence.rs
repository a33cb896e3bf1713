//! Showing how today's code differs from the run's record.

use onceward_core::run::Call;
use onceward_core::{Json, Result, RunId, Seq, Wait, WaitKind, brief, first_difference};
use serde_json::json;

use super::state::{Activity, Slot, State};
use crate::Client;
use crate::operation::Entries;

/// A recorded call that the agent has not made, and what it did instead.
pub(super) struct Mismatch {
    recorded: Seq,
    instead: Instead,
}

enum Instead {
    Called(Call),
    Ended(String),
}

/// What would be wrong if the replay never moved again.
pub(super) fn find(state: &State) -> Option<Mismatch> {
    let stuck = |slot: &Slot| {
        let recorded = match slot.activity {
            Activity::Held => state.replay.obstacle(&slot.call.key),
            Activity::Queued => state.replay.blocker(slot.frame()),
            _ => None,
        };
        recorded.map(|recorded| Mismatch { recorded, instead: Instead::Called(slot.call.clone()) })
    };
    let ended = |(frame, how): (&_, &String)| {
        state
            .replay
            .unclaimed_effect(*frame)
            .map(|recorded| Mismatch { recorded, instead: Instead::Ended(how.clone()) })
    };
    let held = || state.slots.values().filter(|slot| slot.activity == Activity::Held).find_map(stuck);
    held().or_else(|| state.slots.values().find_map(stuck)).or_else(|| state.endings.iter().find_map(ended))
}

pub(super) async fn describe(
    client: &Client,
    run: &RunId,
    Mismatch { recorded: seq, instead }: Mismatch,
) -> Result<Wait> {
    let entries = client.execute(Entries { run: run.clone(), from: seq, limit: 1 }).await?;
    let recorded = entries.first().and_then(|entry| entry.event.call()).map(view).unwrap_or_default();
    let (attempted, what) = match instead {
        Instead::Ended(how) => (Json::Null, format!("{how} without making it")),
        Instead::Called(call) => {
            let attempted = view(&call);
            let mut what = format!("the code called {}", describe_call(&attempted));
            if attempted["name"] == recorded["name"]
                && let Some(path) =
                    first_difference(&recorded["args"], &attempted["args"]).filter(|path| !path.is_empty())
            {
                what += &format!(", which differs at {path}");
            }
            (attempted, what)
        }
    };
    let name = recorded["name"].as_str().unwrap_or_default().to_owned();
    let reason = format!("entry {seq} records {}, but {what}", describe_call(&recorded));
    Ok(Wait::new(
        WaitKind::Diverged,
        &name,
        seq,
        json!({"reason": reason, "recorded": recorded, "attempted": attempted}),
    ))
}

/// The wait for a call that matches its record, but whose record the code cannot use.
pub(super) fn unusable(slot: &Slot, why: &str) -> Wait {
    let (key, seq) = (&slot.call.key, slot.record.as_ref().map_or(Seq(0), |record| record.seq));
    let reason = format!("entry {seq} records the {} {}, but {why}", key.kind, key.site.name);
    Wait::new(WaitKind::Diverged, &key.site.name, seq, json!({"reason": reason}))
}

fn view(call: &Call) -> Json {
    let site = &call.key.site;
    json!({"kind": call.key.kind, "name": site.name, "scope": site.scope, "args": call.args.plain().ok()})
}

fn describe_call(view: &Json) -> String {
    let text = |field: &str| view[field].as_str().unwrap_or_default();
    format!("the {} {} with {}", text("kind"), text("name"), brief(&view["args"]))
}
