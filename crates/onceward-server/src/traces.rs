//! OpenTelemetry spans, by the GenAI conventions. `collector` sends them.
//!
//! They are made from a run's entries when it ends, and not by its code, so a replay adds none. A span's id follows from
//! its entry. The cursor moves once a collector has them, so after a crash it may be sent the same spans again.
//!
//! A conversation and a framework's thread never end, so each turn, and each invocation, is sent as a run would be.

use onceward::host::{Host, Session};
use onceward::operation::{Entries, EventView, Events, Hello, List};
use onceward::{Entry, Error, Event, Json, Millis, Outcome, Result, Seq};
use onceward_core::exchange::Exchange;
use onceward_core::run::{CallKind, Run};
use onceward_core::{Digest, RunId, Timestamp};
use serde_json::json;

use crate::calls::{Call, Calls};
use crate::collector::Collector;
use crate::problem::log;

const CURSOR: &str = "traces";
const PAYLOAD_CHARACTERS: usize = 8192;

impl Collector {
    /// Has the runs that end from now on be sent, unless an earlier server has left off somewhere.
    pub(crate) async fn begin(&self, host: &Host) -> Result<()> {
        let now = host.owner().ask(Events { cursor: None, wait: Millis(0) }).await?.cursor;
        host.advance(CURSOR, None, now).await.map(drop)
    }

    /// Sends them, for ever.
    pub(crate) async fn follow(&self, host: &Host) {
        let mut failures = 0;
        loop {
            let Err(error) = self.send_next(host).await else {
                failures = 0;
                continue;
            };
            failures += 1;
            log(&error);
            tokio::time::sleep(Millis(500).backoff(failures).into()).await;
        }
    }

    async fn send_next(&self, host: &Host) -> Result<()> {
        let mut cursor = host.cursor(CURSOR).await?;
        let page = match host.owner().ask(Events { cursor, wait: Millis(2_000) }).await {
            Err(gone @ Error::NotFound(_)) => return host.advance(CURSOR, cursor, 0).await.and(Err(gone)),
            page => page?,
        };
        for event in page.events {
            match self.send_run(host, &event).await {
                Ok(()) | Err(Error::Erased(_) | Error::NotFound(_)) => {}
                // Trying again would not help, and would keep all later runs back.
                Err(damage @ Error::Tampered { .. }) => log(&damage),
                Err(error) => return Err(error),
            }
            if !host.advance(CURSOR, cursor, event.cursor).await? {
                break;
            }
            cursor = Some(event.cursor);
        }
        Ok(())
    }

    async fn send_run(&self, host: &Host, EventView { notice, .. }: &EventView) -> Result<()> {
        let kind = notice.kind.as_str();
        let Some(id) = notice.data["run"].as_str().filter(|_| ENDINGS.contains(&kind) || RESTS.contains(&kind)) else {
            return Ok(());
        };
        let (session, run) = (host.owner(), RunId::new(id, &onceward::Limits::CEILING)?);
        let Some(summary) = session.ask(List { id: Some(run.clone()), ..List::newest(1) }).await?.runs.pop() else {
            return Ok(());
        };
        let ledger = session.ask(Hello {}).await?.ledger;
        let mut trace = Trace::new(ledger, summary.root.unwrap_or(run.clone()), run.clone(), self.payloads);
        let rest = notice.data["seq"].as_u64().map(Seq);
        let mut from = match rest {
            Some(rest) => start_of(&session, &run, rest).await?,
            None => Seq(0),
        };
        while let page @ [.., last] = &session.ask(Entries { run: run.clone(), from, limit: 500 }).await?[..] {
            for entry in page {
                if Some(entry.seq) == rest || (entry.event.kind() == kind && entry.time >= notice.timestamp.0) {
                    self.post(&trace.finish(&summary.agent, entry)).await;
                    return Ok(());
                }
                trace.see(entry);
            }
            from = last.seq.next();
        }
        Ok(())
    }
}

const ENDINGS: [&str; 3] = ["run.completed", "run.failed", "run.cancelled"];
/// The lifecycle events for the end of a turn and of an invocation. Each has the `seq` of its entry.
const RESTS: [&str; 2] = ["run.turn_ended", "run.idle"];

fn is_rest(entry: &Entry) -> bool {
    matches!(entry.event, Event::TurnEnded { taken: Some(_), .. }) || Run::goes_idle(entry)
}

/// Where to read from for the turn or the invocation that entry `rest` ends, so that a long run is not read whole.
async fn start_of(session: &Session, run: &RunId, rest: Seq) -> Result<Seq> {
    const STRIDE: u64 = 16;
    let read = |from, limit| session.ask(Entries { run: run.clone(), from, limit });
    if let [Entry { event: Event::TurnEnded { taken: Some(taken), .. }, .. }] = read(rest, 1).await?[..] {
        return Ok(taken);
    }
    let mut end = rest.0;
    while end > 0 {
        let from = end.saturating_sub(STRIDE);
        // A page of large entries may stop short. Reading from an earlier rest is only slower.
        if let Some(earlier) = read(Seq(from), (end - from) as usize).await?.iter().rfind(|entry| is_rest(entry)) {
            return Ok(earlier.seq);
        }
        end = from;
    }
    Ok(Seq(0))
}

fn attributes(all: impl IntoIterator<Item = (&'static str, Json)>) -> Json {
    let attribute = |(key, value): (_, Json)| match value {
        Json::Null => None,
        Json::Number(number) if number.is_u64() => Some(json!({"key": key, "value": {"intValue": number.to_string()}})),
        Json::Number(number) => Some(json!({"key": key, "value": {"doubleValue": number}})),
        Json::Array(texts) => {
            let values: Vec<_> = texts.iter().map(|text| json!({"stringValue": text})).collect();
            Some(json!({"key": key, "value": {"arrayValue": {"values": values}}}))
        }
        text => Some(json!({"key": key, "value": {"stringValue": text}})),
    };
    all.into_iter().filter_map(attribute).collect()
}

/// The title and the attributes of a call that asked a model. If it did so more than once, the tokens are added up.
fn of_exchanges(name: &str, exchanges: &[Exchange]) -> (String, Vec<(&'static str, Json)>) {
    let last = |field: fn(&Exchange) -> &Option<String>| exchanges.iter().rev().find_map(|it| field(it).as_deref());
    let sum = |count: fn(&Exchange) -> Option<u64>| exchanges.iter().filter_map(count).reduce(u64::saturating_add);
    let about = vec![
        ("gen_ai.operation.name", "chat".into()),
        ("gen_ai.provider.name", last(|it| &it.provider).into()),
        ("gen_ai.request.model", last(|it| &it.model).into()),
        ("gen_ai.response.model", last(|it| &it.answered_by).into()),
        ("gen_ai.response.finish_reasons", last(|it| &it.finish_reason).map(|reason| vec![reason]).into()),
        ("gen_ai.usage.input_tokens", sum(|it| it.input_tokens).into()),
        ("gen_ai.usage.output_tokens", sum(|it| it.output_tokens).into()),
    ];
    (format!("chat {}", last(|it| &it.model).unwrap_or(name)), about)
}

/// The spans of one stretch of a run: from its start, its fork, or its last ending or rest, to the next of those.
struct Trace {
    ledger: String,
    root: RunId,
    run: RunId,
    payloads: bool,
    parent: Option<RunId>,
    /// Whether an earlier stretch has had the run's own span.
    has_ended: bool,
    /// The entry that the stretch began with, and its time.
    began: (Seq, Timestamp),
    /// Whether the run has been idle since then. That time belongs to no invocation.
    is_idle: bool,
    calls: Calls,
}

impl Trace {
    fn new(ledger: String, root: RunId, run: RunId, payloads: bool) -> Self {
        let (parent, has_ended, began, is_idle, calls) = Default::default();
        Self { ledger, root, run, payloads, parent, has_ended, began, is_idle, calls }
    }

    fn see(&mut self, entry: &Entry) {
        match &entry.event {
            Event::RunStarted { descent, .. } => {
                self.parent = descent.as_ref().and_then(|it| it.ancestors.last().cloned())
            }
            Event::RunForked { .. } => (self.parent, self.has_ended) = (None, false),
            Event::RunRetried { .. } => return self.began.1 = entry.time,
            ending if ENDINGS.contains(&ending.kind()) => self.has_ended = true,
            _ if is_rest(entry) => {
                (self.has_ended, self.is_idle, self.calls) = (true, Run::goes_idle(entry), Calls::default());
            }
            Event::RunLeased { .. } if std::mem::take(&mut self.is_idle) => return self.began.1 = entry.time,
            // A turn is read from the entry in which it takes its message, and so without the call that waited for that.
            Event::SignalReceived { .. } if entry.settles.is_some_and(|call| !self.calls.all.contains_key(&call)) => {
                self.has_ended = true;
            }
            _ => {
                self.calls.see(entry);
                return;
            }
        }
        self.began = (entry.seq, entry.time);
        for call in self.calls.all.values_mut() {
            (call.began, call.latest.1, call.attempts, call.cost) = (entry.time, "", 0, Default::default());
            call.exchanges.clear();
        }
    }

    fn id(&self, run: &RunId, part: impl std::fmt::Display, digits: usize) -> String {
        format!("{:.digits$}", Digest::of(format!("{} {part} {run}", self.ledger).as_bytes()).to_string())
    }

    fn finish(&self, agent: &str, ending: &Entry) -> Vec<Json> {
        let own = self.id(&self.run, if self.has_ended { self.began.0.to_string() } else { "run".to_owned() }, 16);
        let error = match &ending.event {
            Event::RunFailed { error } => Some(error.class.as_str()),
            Event::RunCancelled { .. } => Some("cancelled"),
            Event::TurnEnded { outcome: Outcome::Error(_), .. } if ending.epoch.is_none() => Some("cancelled"),
            Event::TurnEnded { outcome: Outcome::Error(error), .. } => Some(error.class.as_str()),
            _ => None,
        };
        let about = vec![("gen_ai.operation.name", "invoke_agent".into()), ("gen_ai.agent.name", agent.into())];
        let mut whole = self.span(&format!("invoke_agent {agent}"), self.began.1, ending.time, error, about);
        whole["spanId"] = own.as_str().into();
        whole["parentSpanId"] = self.parent.as_ref().map(|it| self.id(it, "run", 16)).unwrap_or_default().into();
        // The loop that takes a thread's inputs outlasts each invocation.
        let outlasts =
            |call: &Call| is_rest(ending) && call.kind() == CallKind::Loop && call.opened.key.site.frame.is_none();
        let calls = self.calls.all.iter().filter(|(_, call)| !call.latest.1.is_empty() && !outlasts(call)).map(
            |(seq, call)| {
                let mut span = self.of_call(call);
                span["spanId"] = self.id(&self.run, format_args!("{}/{seq}", self.began.0), 16).into();
                span["parentSpanId"] = own.as_str().into();
                span
            },
        );
        calls.chain([whole]).collect()
    }

    fn of_call(&self, call: &Call) -> Json {
        let (args, name) = (call.args(), call.name());
        let (result, error) = match &call.outcome {
            Some(Outcome::Error(error)) => (None, Some(error.class.as_str())),
            Some(Outcome::Result(result)) => (result.shown().ok(), None),
            None => (
                None,
                (call.kind() == CallKind::Effect).then_some(if call.attempts > 0 { "in_doubt" } else { "not_begun" }),
            ),
        };
        let shown = |json: Option<&Json>| -> Json {
            json.filter(|_| self.payloads).map(|json| onceward_core::text::clipped(json, PAYLOAD_CHARACTERS)).into()
        };
        let (given, got) = (shown(Some(&args)), shown(result.as_ref()));
        let (title, mut about) = match call.kind() {
            _ if !call.exchanges.is_empty() => of_exchanges(name, &call.exchanges),
            CallKind::Step | CallKind::Effect => {
                let about = vec![("gen_ai.operation.name", "execute_tool".into()), ("gen_ai.tool.name", name.into())];
                (format!("execute_tool {name}"), about)
            }
            kind => (format!("{kind} {name}"), Vec::new()),
        };
        about.extend(match title.starts_with("execute_tool") {
            true => [("gen_ai.tool.call.arguments", given), ("gen_ai.tool.call.result", got)],
            false => [("onceward.args", given), ("onceward.result", got)],
        });
        about.extend([
            ("onceward.kind", call.kind().to_string().into()),
            ("onceward.attempts", call.attempts.into()),
            ("onceward.cost.tokens", call.cost.tokens.into()),
            ("onceward.cost.usd", call.cost.usd.to_string().parse::<f64>().ok().into()),
        ]);
        self.span(&title, call.began, call.latest.0, error, about)
    }

    fn span(
        &self,
        name: &str,
        began: Timestamp,
        ended: Timestamp,
        error: Option<&str>,
        mut about: Vec<(&'static str, Json)>,
    ) -> Json {
        const INTERNAL: u8 = 1;
        const CLIENT: u8 = 3;
        const ERROR: u8 = 2;
        about.extend([("gen_ai.conversation.id", self.run.as_str().into()), ("error.type", error.into())]);
        json!({
            "traceId": self.id(&self.root, "trace", 32), "name": name, "kind": if name.starts_with("chat ") { CLIENT } else { INTERNAL },
            "startTimeUnixNano": format!("{}000000", began.0), "endTimeUnixNano": format!("{}000000", ended.0),
            "attributes": attributes(about), "status": {"code": error.map_or(0, |_| ERROR)},
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(ledger: &str, run: &str, error: Option<&str>) -> Json {
        let id = |id| RunId::new(id, &onceward::Limits::CEILING).unwrap();
        let trace = Trace::new(ledger.to_owned(), id("root"), id(run), false);
        trace.span("execute_tool pay", Timestamp(1), Timestamp(2), error, Vec::new())
    }

    #[test]
    fn a_swarm_is_one_trace_and_the_same_id_in_another_ledger_is_not_part_of_it() {
        let [root, child, other] = [("a", "root"), ("a", "child"), ("b", "root")].map(|(it, run)| span(it, run, None));
        assert_eq!(root["traceId"].as_str().map(str::len), Some(32));
        assert_eq!(root["traceId"], child["traceId"]);
        assert_ne!(root["traceId"], other["traceId"]);
    }

    #[test]
    fn a_span_has_its_times_in_nanoseconds_and_an_error_status_only_if_it_failed() {
        let (good, bad) = (span("a", "root", None), span("a", "root", Some("in_doubt")));
        assert_eq!([&good["startTimeUnixNano"], &good["endTimeUnixNano"]], ["1000000", "2000000"]);
        assert_eq!([&good["status"]["code"], &bad["status"]["code"]], [0, 2]);
    }

    #[test]
    fn attributes_have_the_types_that_otlp_asks_for_and_unknown_ones_are_left_out() {
        let given = [("count", json!(3)), ("usd", json!(0.5)), ("model", Json::Null), ("reasons", json!(["stop"]))];
        let expected = json!([
            {"key": "count", "value": {"intValue": "3"}},
            {"key": "usd", "value": {"doubleValue": 0.5}},
            {"key": "reasons", "value": {"arrayValue": {"values": [{"stringValue": "stop"}]}}},
        ]);
        assert_eq!(attributes(given), expected);
    }
}
