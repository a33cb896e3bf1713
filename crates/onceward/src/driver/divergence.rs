//! Showing how today's code differs from the run's record.

use onceward_core::run::{Call, CallKind};
use onceward_core::{Json, Result, RunId, Seq, Wait, WaitKind, brief, first_difference, hide_passwords};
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
    Called(Box<Call>),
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
        recorded.map(|recorded| Mismatch { recorded, instead: Instead::Called(Box::new(slot.call.clone())) })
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
            } else if attempted["name"] == recorded["name"] && attempted["args"] == recorded["args"] {
                what += &match recorded["qualified"].as_str().zip(attempted["qualified"].as_str()) {
                    Some((old, new)) if old != new => format!(", which is {new} and not {old}"),
                    _ => ", which differs in a secret, a type or how often it has been called".to_owned(),
                };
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
    let recorded =
        slot.record.as_ref().map(|_| format!("entry {seq} records the {} {}, but ", key.kind, key.site.name));
    let reason = recorded.unwrap_or_default() + &hide_passwords(why);
    let mut detail = json!({"reason": reason});
    let is_by_hand = slot.record.as_ref().and_then(|record| record.ended.as_ref()).is_some_and(|ended| ended.by_hand);
    if is_by_hand && key.kind == CallKind::Effect {
        detail["given_by_hand"] = true.into();
    }
    Wait::new(WaitKind::Diverged, &key.site.name, seq, detail)
}

/// The wait for an effect with no outcome, one of whose arguments means something else today, at `path`.
pub(super) fn drifted(seq: Seq, recorded: &Call, today: &Call, path: &str) -> Wait {
    let (name, recorded, attempted) = (&recorded.key.site.name, view(recorded), view(today));
    let [was, is] = [&recorded, &attempted].map(|it| it["args"].pointer(path).map_or("nothing".to_owned(), brief));
    let reason = format!(
        "entry {seq} records the effect {name} with {was} at {path}, but a default or an enum has changed, and the code \
         would now make it with {is}; pass the recorded value, or put the old one back"
    );
    Wait::new(WaitKind::Diverged, name, seq, json!({"reason": reason, "recorded": recorded, "attempted": attempted}))
}

/// The wait for a call whose record, which entry `seq` opened, has been given to another call.
pub(super) fn contested(seq: Seq, call: &Call) -> Wait {
    let (name, recorded) = (&call.key.site.name, view(call));
    let reason = format!(
        "entry {seq} records {}, but the code has made two calls that could be that one; give their functions \
         different names, and let the one that was recorded keep {name}",
        describe_call(&recorded)
    );
    Wait::new(WaitKind::Diverged, name, seq, json!({"reason": reason, "recorded": recorded}))
}

fn view(call: &Call) -> Json {
    let site = &call.key.site;
    let mut view =
        json!({"kind": call.key.kind, "name": site.name, "scope": site.scope, "args": call.args.plain().ok()});
    if let Some(qualified) = &call.key.qualified {
        view["qualified"] = qualified.as_str().into();
    }
    view
}

fn describe_call(view: &Json) -> String {
    let text = |field: &str| view[field].as_str().unwrap_or_default();
    format!("the {} {} with {}", text("kind"), text("name"), brief(&view["args"]))
}
