//! Showing how today's code differs from the run's record.

use onceward_core::run::{Call, CallKind, Frame};
use onceward_core::{Json, Seq, Timestamp, Wait, WaitKind, brief, first_difference, hide_passwords};
use serde_json::json;

use crate::Driver;
use crate::call::{Activity, LOST, OpenCall, Stalled};

/// A recorded call that the agent has not made, and what it did instead.
#[derive(Clone, Debug)]
pub(crate) struct Mismatch {
    /// The entry that opened the recorded call.
    pub(super) recorded: Seq,
    instead: Instead,
    /// Set if the agent may only be slow: how many tries that has now taken, and when the next is due.
    retry: Option<(u32, Timestamp)>,
}

#[derive(Clone, Debug)]
enum Instead {
    Called(Box<Call>),
    /// It still waits for this call, which it gave up on the first time.
    StillAwaits(Box<Call>),
    /// Its code has ended in this way.
    Ended(String),
}

impl Driver {
    /// What would be wrong if the replay never moved again.
    pub(super) fn find_mismatch(&self) -> Option<Mismatch> {
        let of_call = |call: &OpenCall| {
            let Activity::Stalled(how) = call.activity else { return None };
            let (recorded, instead): (_, fn(_) -> _) = match how {
                Stalled::Unmatched => (self.replay.obstacle(&call.call.key), Instead::Called),
                Stalled::Deferred if call.kind() == CallKind::First => return None,
                Stalled::Behind(frame, _) => (self.replay.blocker(frame), Instead::Called),
                Stalled::Deferred => (self.replay.blocker(call.frame()), Instead::Called),
                Stalled::Lingering => {
                    (self.replay.first_unclaimed().or(self.replay.blocker(call.frame())), Instead::StillAwaits)
                }
            };
            Some(Mismatch { recorded: recorded?, instead: instead(Box::new(call.call.clone())), retry: None })
        };
        let of_frame = |(frame, how): (&Option<Frame>, &String)| {
            let recorded = self.replay.unclaimed_effect(*frame)?;
            Some(Mismatch { recorded, instead: Instead::Ended(how.clone()), retry: None })
        };
        let unmatched = self.calls.unmatched().iter().filter_map(|id| self.calls.find(*id));
        let calls = unmatched.chain(self.calls.iter().map(|(_, call)| call));
        calls.filter_map(of_call).chain(self.frames.closing.iter().filter_map(of_frame)).next()
    }
}

impl Mismatch {
    /// Whether the code that should have made the call has ended, so that waiting longer cannot help.
    pub(super) fn is_conclusive(&self) -> bool {
        matches!(&self.instead, Instead::Ended(how) if how != LOST)
    }

    pub(super) fn with_retry(self, tries: u32, due: Timestamp) -> Self {
        Self { retry: Some((tries, due)), ..self }
    }

    /// The wait that shows it. `recorded` is the recorded call, with its arguments.
    pub(super) fn describe(&self, recorded: &Call) -> Wait {
        let (seq, name, recorded) = (self.recorded, &recorded.key.site.name, view(recorded));
        let (attempted, what) = match &self.instead {
            Instead::Ended(how) => (Json::Null, format!("{how} without making it")),
            Instead::StillAwaits(call) => {
                (view(call), format!("the code still waits for {}, which it had given up", describe_call(&view(call))))
            }
            Instead::Called(call) => {
                let attempted = view(call);
                let what =
                    format!("the code called {}{}", describe_call(&attempted), difference(&recorded, &attempted));
                (attempted, what)
            }
        };
        let reason = format!("entry {seq} records {}, but {what}", describe_call(&recorded));
        let mut detail = json!({"reason": reason, "recorded": recorded, "attempted": attempted});
        if let Some((tries, due)) = self.retry {
            let why = "The agent may only be slow to get there, so it will be tried again with a longer grace";
            (detail["reason"], detail["tries"]) = (format!("{reason}. {why}").into(), tries.into());
            detail["deadline"] = due.0.into();
        }
        Wait::new(WaitKind::Diverged, name, seq, detail)
    }
}

/// How two calls of one name differ, as the end of a sentence about the `attempted` one.
fn difference(recorded: &Json, attempted: &Json) -> String {
    if attempted["name"] != recorded["name"] {
        return String::new();
    }
    match first_difference(&recorded["args"], &attempted["args"]).filter(|path| !path.is_empty()) {
        Some(path) => format!(", which differs at {path}"),
        None if attempted["args"] != recorded["args"] => String::new(),
        None => match recorded["qualified"].as_str().zip(attempted["qualified"].as_str()) {
            Some((old, new)) if old != new => format!(", which is {new} and not {old}"),
            _ => ", which differs in a secret, a type or how often it has been called".to_owned(),
        },
    }
}

/// The wait for a call that matches its record, but whose record the code cannot use.
pub(crate) fn unusable(call: &OpenCall, why: &str) -> Wait {
    let (key, seq) = (&call.call.key, call.record.as_ref().map_or(Seq(0), |record| record.seq));
    let recorded =
        call.record.as_ref().map(|_| format!("entry {seq} records the {} {}, but ", key.kind, key.site.name));
    let reason = recorded.unwrap_or_default() + &hide_passwords(why);
    let mut detail = json!({"reason": reason});
    let is_by_hand = call.record.as_ref().and_then(|record| record.ended.as_ref()).is_some_and(|ended| ended.by_hand);
    if is_by_hand && key.kind == CallKind::Effect {
        detail["given_by_hand"] = true.into();
    }
    Wait::new(WaitKind::Diverged, &key.site.name, seq, detail)
}

/// The wait for an effect with no outcome, one of whose arguments means something else today, at `path`.
pub(crate) fn drifted(seq: Seq, recorded: &Call, today: &Call, path: &str) -> Wait {
    let (name, recorded, attempted) = (&recorded.key.site.name, view(recorded), view(today));
    let [was, is] = [&recorded, &attempted].map(|it| it["args"].pointer(path).map_or("nothing".to_owned(), brief));
    let reason = format!(
        "entry {seq} records the effect {name} with {was} at {path}, but a default or an enum has changed, and the code \
         would now make it with {is}; pass the recorded value, or put the old one back"
    );
    Wait::new(WaitKind::Diverged, name, seq, json!({"reason": reason, "recorded": recorded, "attempted": attempted}))
}

/// The wait for a call whose record, which entry `seq` opened, has been given to another call.
pub(crate) fn contested(seq: Seq, call: &Call) -> Wait {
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
