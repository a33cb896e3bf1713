//! Telling a caller what to do next, on the assumption that it remembers nothing and reads only what is in front of it.

use std::sync::LazyLock;

use onceward_core::access::Caller;
use onceward_core::record::{Decision, Record, RecordStatus, Verb};
use onceward_core::{Json, RecordId};
use onceward_protocol::{Fields, NextStep};
use schemars::generate::SchemaSettings;
use serde_json::json;

/// The schema of each action's body.
static BODIES: LazyLock<Vec<(Verb, Json)>> = LazyLock::new(|| {
    let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
    Verb::ALL.iter().map(|verb| (*verb, verb.schema(&mut settings.clone().into_generator()).to_value())).collect()
});

pub(crate) fn href(id: &RecordId) -> String {
    format!("/v1/records/{id}")
}

pub(crate) fn get(action: &str, href: String, description: &str) -> NextStep {
    let (action, method, description) = (action.to_owned(), "GET".to_owned(), description.to_owned());
    Fields::<NextStep> { action, method, href, description, body_schema: None, criteria: None, must: Vec::new() }
        .build()
}

pub(crate) fn go_to(id: &RecordId) -> NextStep {
    get("next", href(id), "Read the next record that waits for you.")
}

/// What `caller` may do to the record now, the way forward first. `next` is another that waits for it.
pub(crate) fn next_steps(
    id: &RecordId,
    record: &Record,
    caller: &Caller,
    stalled: bool,
    next: Option<&RecordId>,
) -> Vec<NextStep> {
    let is_due = record.waiting_on().contains(&caller.name.as_str());
    let mut verbs: Vec<_> = Verb::ALL.iter().filter(|verb| record.may(id, caller, **verb).is_ok()).collect();
    let rescues = stalled && !is_due && verbs.contains(&&Verb::Reassign);
    let needs_run = record.reads_effects() && record.runs.is_empty();
    verbs.sort_by_key(|verb| !(rescues && **verb == Verb::Reassign || needs_run && **verb == Verb::Tie));
    let mut steps: Vec<_> = verbs.into_iter().map(|verb| step(id, record, caller, *verb)).collect();
    // When it is somebody else's turn, the first step must not be one that gives the work up.
    let wait = || (!steps.is_empty()).then(|| get("wait", href(id), "Nothing waits for you. Look again later."));
    if let Some(first) = next.map(go_to).or_else(wait).filter(|_| !is_due) {
        steps.insert(usize::from(rescues), first);
    }
    steps
}

fn step(id: &RecordId, record: &Record, caller: &Caller, verb: Verb) -> NextStep {
    let mut body = BODIES.iter().find(|(of, _)| *of == verb).map(|(_, body)| body.clone()).unwrap_or_default();
    let evidence = record.terms.as_ref().and_then(|terms| terms.contract.evidence_schema.as_ref());
    match verb {
        Verb::Verdict => body["properties"]["completion"]["const"] = json!(record.completion.as_ref().map(|it| it.seq)),
        Verb::Accept | Verb::Activate | Verb::Reassign => {
            body["properties"]["revision"]["const"] = json!(record.revision());
            if record.changed_for(caller, verb).is_some() {
                let required = body["required"].as_array().into_iter().flatten().cloned();
                body["required"] = required.chain([json!("revision")]).collect();
            }
        }
        Verb::Completion => {
            body["required"] = json!(["evidence"]);
            evidence.into_iter().for_each(|schema| body["properties"]["evidence"] = embedded(schema.json()));
        }
        _ => {}
    }
    let shows_criteria = matches!(verb, Verb::Accept | Verb::Completion | Verb::Verdict | Verb::Tie);
    Fields::<NextStep> {
        action: verb.word().to_owned(),
        method: "POST".to_owned(),
        href: format!("{}/{verb}", href(id)),
        description: verb.summary().to_owned(),
        body_schema: Some(body),
        criteria: Some(record.criteria.clone()).filter(|it| shows_criteria && *it != Default::default()),
        must: if shows_criteria { record.demands() } else { Vec::new() },
    }
    .build()
}

/// A schema whose references to its own parts still hold inside another.
fn embedded(mut schema: Json) -> Json {
    if schema.to_string().contains("\"$ref\"")
        && let Some(fields) = schema.as_object_mut()
    {
        fields.entry("$id").or_insert("urn:onceward:evidence".into());
    }
    schema
}

/// How the record stands for `caller`, in words.
pub(crate) fn message(id: &RecordId, record: &Record, caller: &Caller, stalled: bool, remaining: u64) -> String {
    let mut sentences = vec![record.whose_turn(id)];
    if let Some(statement) = &record.given_up {
        let verb = if record.status == RecordStatus::Declined { "declined" } else { "cancelled" };
        sentences.push(format!("It was {verb} by {}.", statement.by));
    }
    if let Some(verdict) =
        record.verdict.as_ref().filter(|it| it.decision == Decision::Revise && record.status.is_open())
    {
        let failed: Vec<_> = verdict.checks.iter().filter(|check| !check.passed).map(ToString::to_string).collect();
        let why = match &verdict.reason {
            _ if failed.is_empty() => "see its verdict".to_owned(),
            Some(reason) => reason.clone(),
            None => failed.join("; "),
        };
        sentences.push(format!("The last completion was NOT accepted: {why}."));
    }
    sentences.extend(stalled.then(|| "It has stalled, with no recent progress.".to_owned()));
    sentences.extend(record.waiting_on().contains(&caller.name.as_str()).then(|| "It waits for you.".to_owned()));
    sentences.push(left(remaining));
    sentences.join(" ")
}

pub(crate) fn left(remaining: u64) -> String {
    match remaining {
        0 => "No record waits for you.".to_owned(),
        1 => "You have 1 record left to act on.".to_owned(),
        many => format!("You have {many} records left to act on."),
    }
}
