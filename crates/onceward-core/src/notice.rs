//! Lifecycle events: what somebody outside may want to be told. They follow from entries, and are not entries
//! themselves.
//!
//! They name things, and give a wait's reason. Whoever may read arguments, questions and results can ask for those.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::record::Record;
use crate::run::Run;
use crate::{Entry, Event, Json, Outcome, RecordId, RunId, Time, Timestamp, Wait, WaitKind};

/// How many unread signals one event names.
const MAX_SIGNALS: usize = 100;

/// One event, in the shape that Standard Webhooks advises.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Notice {
    /// What happened, such as `run.question`.
    #[serde(rename = "type")]
    pub kind: String,
    /// When.
    pub timestamp: Time,
    /// To what.
    pub data: Json,
}

impl Notice {
    /// Every type that there is.
    pub const KINDS: &[&str] = &[
        "run.completed",
        "run.failed",
        "run.cancelled",
        "run.idle",
        "run.turn_ended",
        "run.turn_failed",
        "run.question",
        "run.reminder",
        "run.doubt",
        "run.diverged",
        "run.held",
        "run.discrepancy",
        "run.unread_signals",
        "run.budget",
        "run.breaker",
        "record.proposed",
        "record.accepted",
        "record.active",
        "record.submitted",
        "record.fulfilled",
        "record.rejected",
        "record.declined",
        "record.cancelled",
        "record.expired",
        "record.cancel_requested",
        "record.stalled",
    ];

    /// Those that follow from `entry`, which has been folded into `run`. What the `earlier` park had is not told again.
    pub fn of_run(id: &RunId, run: &Run, entry: &Entry, earlier: Option<&Entry>) -> Vec<Self> {
        let notice = |kind: String, data| Self { kind, timestamp: Time(entry.time), data };
        let about = |wait: Wait| {
            let about = json!({"id": wait.id, "name": wait.name, "reason": wait.reason()});
            notice(format!("run.{}", wait.kind), json!({"run": id, "agent": run.agent, "wait": about}))
        };
        match entry.event {
            Event::RunCompleted { .. } | Event::RunFailed { .. } | Event::RunCancelled { .. } => {
                let (ended, unread) = (json!({"run": id, "agent": run.agent}), run.unread_signals());
                let dropped = (!unread.is_empty()).then(|| {
                    let (count, first) = (unread.len(), &unread[..unread.len().min(MAX_SIGNALS)]);
                    let data = json!({"run": id, "agent": run.agent, "count": count, "signals": first});
                    notice("run.unread_signals".to_owned(), data)
                });
                // Before the end, at which a reader may stop.
                dropped.into_iter().chain([notice(entry.event.kind().to_owned(), ended)]).collect()
            }
            Event::LoopDiscrepancy { .. } | Event::EffectDiscrepancy { .. } => {
                vec![notice("run.discrepancy".to_owned(), json!({"run": id, "agent": run.agent, "seq": entry.seq}))]
            }
            Event::QuestionAsked { .. } | Event::WaitReopened { .. } => {
                let wait = run.wait_at(entry.settles.unwrap_or(entry.seq)).filter(|it| it.kind == WaitKind::Question);
                wait.into_iter().map(about).collect()
            }
            Event::QuestionReminded {} => {
                let reminder = |wait| Self { kind: "run.reminder".to_owned(), ..about(wait) };
                entry.settles.and_then(|question| run.wait_at(question)).into_iter().map(reminder).collect()
            }
            Event::TurnEnded { message, ref outcome, taken: Some(_), .. } => {
                // An interruption is no failure, and is not reported under a lease.
                let has_failed = matches!(outcome, Outcome::Error(_)) && entry.epoch.is_some();
                let data = json!({"run": id, "agent": run.agent, "message": message, "seq": entry.seq});
                let kinds = has_failed.then_some("run.turn_failed").into_iter().chain(["run.turn_ended"]);
                kinds.map(|kind| notice(kind.to_owned(), data.clone())).collect()
            }
            _ if Run::goes_idle(entry) => {
                vec![notice("run.idle".to_owned(), json!({"run": id, "agent": run.agent, "seq": entry.seq}))]
            }
            // Until it parks, a run may yet settle its own doubt.
            Event::RunParked { .. } => {
                use WaitKind::*;
                let needs_somebody = |wait: &Wait| matches!(wait.kind, Doubt | Diverged | Held | Budget | Breaker);
                let was_told = |wait: &Wait| match earlier.map(|it| (it.seq, &it.event)) {
                    Some((seq, _)) if wait.kind == Doubt => wait.seq < seq,
                    Some((_, Event::RunParked { waits })) => waits.iter().any(|it| it.id == wait.id),
                    _ => false,
                };
                run.stuck_on().filter(|wait| needs_somebody(wait) && !was_told(wait)).map(about).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The one that follows from a change to `record` whose last entry is of the kind `entry`.
    pub fn of_record(id: &RecordId, record: &Record, entry: &str, now: Timestamp) -> Option<Self> {
        let kind = match entry {
            "record.stalled" | "record.cancel_requested" => entry.to_owned(),
            "record.amended" | "record.progressed" | "record.tied" | "record.delegated" | "record.kept" => return None,
            _ => format!("record.{}", record.status.to_string().to_lowercase()),
        };
        let (principal, performer) = (&record.principal, &record.performer);
        let data =
            json!({"record": id, "principal": principal, "performer": performer, "waiting_on": record.waiting_on()});
        Some(Self { kind, timestamp: Time(now), data })
    }
}
