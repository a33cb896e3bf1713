//! The tools. Their schemas are those of the operations, and the next steps in a reply name tools in place of routes.

use onceward::operation::{Act, Declare, ListRecords, Operation, RecordQuery, Reply, ShowRecord, wire};
use onceward::{Error, Json, Result};
use onceward_core::RecordId;
use onceward_core::record::{Data, Declaration, Verb};
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::json;

const DECLARE: &str = "declare_intent";
const LIST: &str = "list_work";
const SHOW: &str = "show_record";
const PROGRESS: &str = "note_progress";
const COMPLETE: &str = "complete_work";
const ACT: &str = "act_on_record";

fn schema(of: impl FnOnce(&mut SchemaGenerator) -> Schema) -> Json {
    of(&mut SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true).into_generator()).to_value()
}

/// The same arguments, after the id of a record.
fn about_a_record(rest: &Json) -> Json {
    let mut properties = json!({"record": {"type": "string", "description": "The record's id."}});
    rest["properties"].as_object().into_iter().flatten().for_each(|(name, it)| properties[name] = it.clone());
    let required: Json =
        [json!("record")].iter().chain(rest["required"].as_array().into_iter().flatten()).cloned().collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn other_verbs() -> impl Iterator<Item = Verb> {
    Verb::ALL.iter().copied().filter(|verb| !matches!(verb, Verb::Progress | Verb::Completion))
}

pub(super) fn all() -> Vec<Tool> {
    let body = |verb: Verb| about_a_record(&schema(|generator| verb.schema(generator)));
    let action = json!({"type": "string", "enum": other_verbs().map(Verb::word).collect::<Json>()});
    let details = json!({"type": "object", "description": "What the step's `schema` in `next_steps` asks for."});
    let act = about_a_record(&json!({"properties": {"action": action, "body": details}, "required": ["action"]}));
    let verbs: Vec<_> = other_verbs().map(|verb| format!("{verb}: {}", verb.summary())).collect();
    let tools = [
        (LIST, "List your records, those that wait for you first. Call this with no arguments when you start, or are unsure what is left.".to_owned(), schema(RecordQuery::json_schema)),
        (DECLARE, "Put on record what you are about to do, so that you can find it again. Give a `ref`, and repeating this is harmless.".to_owned(), schema(Declaration::json_schema)),
        (PROGRESS, Verb::Progress.summary().to_owned(), body(Verb::Progress)),
        (COMPLETE, format!("{} Check the status in the reply.", Verb::Completion.summary()), body(Verb::Completion)),
        (SHOW, "Read one record: its intent, criteria, progress and next steps.".to_owned(), about_a_record(&json!({}))),
        (ACT, format!("Take one of a record's other next steps.\n{}", verbs.join("\n")), act),
    ];
    let tool = |(name, description, schema): (&'static str, String, Json)| {
        let hints =
            ToolAnnotations::new().read_only([LIST, SHOW].contains(&name)).destructive(name == ACT).open_world(false);
        Tool::new(name, description, schema.as_object().cloned().unwrap_or_default()).with_annotations(hints)
    };
    tools.into_iter().map(tool).collect()
}

/// What a call asks for, if there is such a tool.
pub(super) fn operation(tool: &str, mut arguments: JsonObject) -> Option<Result<Operation>> {
    let (whole, exact) = (Json::from(arguments.clone()).to_string(), arguments.values().try_for_each(check_exact));
    let mut text = |name: &str| match arguments.shift_remove(name) {
        Some(Json::String(text)) => Ok(text),
        _ => Err(Error::field(&format!("/{name}"), "it must be given, as a string")),
    };
    let (record, verb) = (text("record").map(RecordId), if tool == ACT { text("action") } else { Ok(String::new()) });
    let act = |verb: &str, body: Json| {
        Ok(Act { record: record.clone()?, action: wire::named(verb, &body.to_string())? }.into())
    };
    let operation = match tool {
        DECLARE => wire::parse(&whole).map(|declaration| Declare { declaration }.into()),
        LIST => wire::parse(&whole).map(|query| ListRecords { query }.into()),
        SHOW => record.clone().map(|record| ShowRecord { record }.into()),
        PROGRESS => act(Verb::Progress.word(), arguments.into()),
        COMPLETE => act(Verb::Completion.word(), arguments.into()),
        ACT => verb.and_then(|word| {
            let verb = Verb::ALL.iter().find(|verb| verb.word() == word);
            // A model may as well put the body's fields beside the action.
            let body = arguments.shift_remove("body").unwrap_or_else(|| arguments.into());
            act(verb.ok_or_else(|| Error::field("/action", "there is no such action"))?.word(), body)
        }),
        _ => return None,
    };
    Some(exact.and(operation))
}

/// The protocol's library has read the numbers already, and one that is too large has lost its last digits by now.
fn check_exact(json: &Json) -> Result<()> {
    match json {
        Json::Number(number) if number.is_f64() && number.as_f64().is_some_and(|it| it.abs() >= 2f64.powi(53)) => Err(
            Error::Invalid(format!("a number near {number} may have been rounded on its way; write it as a string")),
        ),
        Json::Array(items) => items.iter().try_for_each(check_exact),
        Json::Object(fields) => fields.values().try_for_each(check_exact),
        _ => Ok(()),
    }
}

pub(super) fn reply(reply: &Reply) -> Result<Json> {
    let mut reply = Data::parse(&wire::body(reply)?)?.exact();
    name_tools(&mut reply);
    reply.get_mut("items").and_then(Json::as_array_mut).into_iter().flatten().for_each(name_tools);
    Ok(reply)
}

pub(super) fn refusal(error: &Error) -> Json {
    json!({"code": error.code(), "detail": error.to_string(), "next_steps": [{"tool": LIST, "arguments": {}}]})
}

fn name_tools(view: &mut Json) {
    for step in view.get_mut("next_steps").and_then(Json::as_array_mut).into_iter().flatten() {
        let Some(fields) = step.as_object_mut() else { continue };
        let [action, _, href, schema] =
            ["action", "method", "href", "body_schema"].map(|it| fields.shift_remove(it).unwrap_or_default());
        let (path, query) = href.as_str().map(|href| href.split_once('?').unwrap_or((href, ""))).unwrap_or_default();
        let (tool, arguments) = match path.split('/').skip(3).collect::<Vec<_>>()[..] {
            [record, "progress"] => (PROGRESS, json!({"record": record})),
            [record, "completion"] => (COMPLETE, json!({"record": record})),
            [record, _] => (ACT, json!({"record": record, "action": action})),
            [record] => (SHOW, json!({"record": record})),
            _ if !schema.is_null() => (DECLARE, json!({})),
            _ => (LIST, json!(crate::routes::read_query::<RecordQuery>(query).unwrap_or_default())),
        };
        let given = arguments.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null());
        let arguments: Json = given.map(|(name, it)| (name.clone(), it.clone())).collect();
        let start = [("tool", tool.into()), ("arguments", arguments)].map(|(name, it)| (name.to_owned(), it));
        *step = start
            .into_iter()
            .chain(std::mem::take(fields))
            .chain(Some(("schema".to_owned(), schema)).filter(|it| !it.1.is_null()))
            .collect();
    }
}
