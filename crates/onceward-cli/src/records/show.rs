//! Records, for people.

use onceward::Client;
use onceward::records::{NextStep, RecordPage, RecordView};
use onceward_core::shell_word;

use crate::output::{Done, Output, clipped};

pub(super) fn page(page: &RecordPage, out: Output) -> Done {
    if out.json {
        return out.object(page);
    }
    let row = |it: &RecordView| {
        let status = format!("{}{}", it.status, if it.stalled { ", stalled" } else { "" });
        [
            it.id.to_string(),
            status,
            it.principal.clone(),
            it.performer.clone(),
            it.waiting_on.join(", "),
            clipped(&it.intent, 60),
        ]
    };
    let heading = ["RECORD", "STATUS", "PRINCIPAL", "PERFORMER", "WAITS FOR", "INTENT"].map(String::from);
    match page.items.is_empty() {
        true => out.say("There are no such records.")?,
        false => out.table([heading].into_iter().chain(page.items.iter().map(row)))?,
    }
    page.next_cursor.iter().try_for_each(|cursor| out.say(format_args!("There are more: add --cursor {cursor}")))?;
    out.say(format_args!("Waiting for you: {}. Stalled: {}.", page.remaining, page.stalled))
}

pub(super) fn record(it: &RecordView, client: &Client, out: Output) -> Done {
    out.report(it, &it.message)?;
    let mut rows = Vec::new();
    let mut add = |label: &str, text: String| rows.push([label.to_owned(), text]);
    add("intent", it.intent.clone());
    add("principal", format!("{}, for {}", it.principal, it.owner));
    add("performer", it.performer.clone());
    it.contract
        .iter()
        .zip(it.contract_version)
        .for_each(|(name, version)| add("contract", format!("{name}, version {version}")));
    Some(it.criteria.json()).filter(|json| !json.is_null()).inspect(|_| add("criteria", it.criteria.text().to_owned()));
    it.next_steps
        .iter()
        .find(|step| !step.must.is_empty())
        .iter()
        .flat_map(|step| &step.must)
        .for_each(|rule| add("must", rule.clone()));
    it.deadline.iter().for_each(|deadline| add("deadline", deadline.to_string()));
    it.parent.iter().for_each(|parent| add("part of", parent.to_string()));
    it.children.iter().for_each(|child| add("delegated", child.to_string()));
    it.runs.iter().for_each(|run| add("run", run.to_string()));
    it.progress.iter().for_each(|note| add("progress", format!("{}  {}", note.at, note.note)));
    if let Some(done) = &it.completion {
        add(
            "completion",
            format!("entry {}, with {}", done.seq, done.evidence.as_ref().map_or("no evidence", |it| it.text())),
        );
    }
    if let Some(verdict) = &it.verdict {
        let (by, reason) =
            (verdict.by.as_deref().unwrap_or("the rules"), verdict.reason.as_deref().unwrap_or_default());
        add("verdict", format!("{}, by {by}  {reason}", verdict.decision));
        verdict
            .checks
            .iter()
            .for_each(|check| add(if check.passed { "  passed" } else { "  failed" }, check.to_string()));
    }
    for (label, statement) in [("asks to cancel", &it.cancel_request), ("given up", &it.given_up)] {
        statement.iter().for_each(|it| add(label, format!("{}: {}", it.by, it.reason.as_deref().unwrap_or_default())));
    }
    let store =
        client.options().store_flag().map(|store| format!(" --store={}", shell_word(&store))).unwrap_or_default();
    for step in it.next_steps.iter().filter(|step| step.body_schema.is_some()) {
        add("you can", format!("onceward records {} {}{}{store}", step.action, it.id, operands(step, it)));
    }
    out.table(rows)
}

fn operands(step: &NextStep, record: &RecordView) -> String {
    match step.action.as_str() {
        "progress" => " NOTE",
        "tie" => " RUN",
        "completion" => " --evidence JSON",
        "amend" => " --criteria JSON",
        "accept" | "activate" => return format!(" --revision {}", record.revision),
        "reassign" => return format!(" PERFORMER --revision {}", record.revision),
        "cancel" => " --reason WHY",
        "verdict" => return format!(" DECISION --completion {}", record.completion.as_ref().map_or(0, |it| it.seq.0)),
        _ => "",
    }
    .to_owned()
}
