//! The OpenAPI document, made from the routes and the types that they read and write.

use onceward::Json;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::json;

use crate::feeds;
use crate::problem::Problem;
use crate::request::{IDEMPOTENCY_KEY, REPLAYED};
use crate::routes::Route;

const REFUSALS: [(&str, &str); 11] = [
    ("400", "The Idempotency-Key was first used for another request."),
    ("401", "The API key or token is missing, unknown, expired or revoked."),
    ("403", "This is for another role or party."),
    ("404", "There is no such thing, as far as this key can see."),
    ("408", "The body did not arrive."),
    ("409", "It is out of turn, or contradicts what is recorded."),
    ("410", "It has been erased."),
    ("413", "The body is too large."),
    ("422", "The input is malformed. Nothing was stored."),
    ("429", "The key or token has made too many requests."),
    ("5XX", "The store is in trouble. A write may have been made: send it again with its Idempotency-Key."),
];

pub(crate) fn document(routes: &[Route]) -> Json {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let (mut generator, mut paths) = (settings.into_generator(), json!({}));
    for route in routes {
        paths[&route.path][if route.body.is_some() { "post" } else { "get" }] = operation(route, &mut generator);
    }
    for (path, id, summary) in [
        (
            feeds::STREAM,
            "stream",
            "Follows a run's stream: a `chunk` or `superseded` event for each chunk, and then `end`.",
        ),
        (feeds::EVENTS, "events", "Follows lifecycle events, each under its type."),
    ] {
        let mut responses = refusals();
        responses["200"] = json!({"description": "Server-sent events.", "content": {"text/event-stream": {}}});
        let parameters = parameters(path, Some(feeds::Query::json_schema(&mut generator)));
        paths[path]["get"] = json!({"operationId": id, "summary": summary, "tags": ["feeds"], "parameters": parameters, "responses": responses});
    }
    let problem = json!({"application/problem+json": {"schema": generator.subschema_for::<Problem>()}});
    let refusal = |(status, why): (&str, &str)| (status.to_owned(), json!({"description": why, "content": problem}));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Onceward",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Signed intent, and durable runs. /llms.txt is the short way in.",
        },
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "responses": REFUSALS.map(refusal).into_iter().collect::<Json>(),
            "schemas": generator.take_definitions(true),
        },
    })
}

fn refusals() -> Json {
    REFUSALS.iter().map(|(status, _)| (*status, json!({"$ref": format!("#/components/responses/{status}")}))).collect()
}

fn parameters(path: &str, query: Option<Schema>) -> Vec<Json> {
    let names = path.split('/').filter_map(|step| step.strip_prefix('{')?.strip_suffix('}'));
    let named = names.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
    let query = query.map(Schema::to_value).unwrap_or_default();
    let fields = query["properties"].as_object().into_iter().flatten();
    let is_required = |name: &str| query["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
    let field = |(name, schema): (&String, _)| json!({"name": name, "in": "query", "required": is_required(name), "schema": never_null(schema)});
    named.chain(fields.map(field)).collect()
}

fn operation(route: &Route, generator: &mut SchemaGenerator) -> Json {
    let mut responses = refusals();
    let mut success =
        json!({"description": "Done.", "content": {"application/json": {"schema": (route.row.reply)(generator)}}});
    let mut parameters = parameters(&route.path, route.query.as_ref().map(|query| query(generator)));
    if route.row.writes {
        parameters.push(json!({
            "name": IDEMPOTENCY_KEY, "in": "header", "schema": {"type": "string"},
            "description": "For 30 days, the same request with the same key gets the first reply, and writes nothing.",
        }));
        success["headers"] =
            json!({REPLAYED: {"description": "Set if this is that first reply.", "schema": {"const": "true"}}});
    }
    responses[route.success.as_str()] = success;
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.row.summary,
        "tags": [route.path.split('/').nth(2)],
        "parameters": parameters,
        "responses": responses,
    });
    if let Some(body) = route.body.as_ref().map(|body| body(generator).to_value()) {
        let required = body.get("required").or(body.get("$ref")).is_some();
        operation["requestBody"] = json!({"required": required, "content": {"application/json": {"schema": body}}});
    }
    operation
}

/// A query cannot say null: an optional parameter is left out.
fn never_null(schema: &Json) -> Json {
    let mut schema = schema.clone();
    if let Some(kind) = schema["type"].get(0).cloned() {
        schema["type"] = kind;
    }
    if let Some(choices) = schema.get_mut("anyOf").and_then(Json::as_array_mut) {
        choices.retain(|choice| choice["type"] != "null");
    }
    schema
}
