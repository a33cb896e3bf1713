//! Forms from JSON Schemas, and reading what they send.
//!
//! A control's name says how to read it: as `text` or `json`; then what a blank is, with `?` for nothing and `!` for null;
//! and then `.` and a key, if it is one field of an object. What no control fits is written as JSON. The engine judges it.

use axum::body::Body;
use maud::{Markup, html};
use onceward::operation::wire;
use onceward::{Error, Json, Result};
use onceward_core::record::Data;
use onceward_core::text::{escaped, in_json};

use super::layout::text;

pub(super) struct Form(Vec<(String, String)>);

impl Form {
    pub(super) async fn read(body: Body, limit: usize) -> Result<Self> {
        let too_large = |_| Error::Invalid(format!("the form is over {limit} bytes; use the command line for this"));
        let bytes = axum::body::to_bytes(body, limit).await.map_err(too_large)?;
        // Browsers send every line break as two characters.
        Ok(Self(form_urlencoded::parse(&bytes).map(|(name, it)| (name.into(), it.replace("\r\n", "\n"))).collect()))
    }

    pub(super) fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(it, _)| it == name).map_or("", |(_, value)| value)
    }

    pub(super) fn optional(&self, name: &str) -> Option<String> {
        Some(self.text(name).trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub(super) fn json(&self, name: &str) -> Result<Option<Json>> {
        self.optional(name).map(|text| parse(&text, "the value")).transpose()
    }

    /// What the controls of [`fields`] add up to.
    pub(super) fn value(&self) -> Result<Json> {
        let mut object = serde_json::Map::new();
        for (name, given) in &self.0 {
            let (how, key) = name.split_once('.').map_or((name.as_str(), None), |(how, key)| (how, Some(key)));
            let value = match (how, given.trim().is_empty()) {
                ("text?" | "json?", true) => continue,
                ("text!" | "json!", true) => Json::Null,
                ("text" | "text?" | "text!", _) => given.as_str().into(),
                ("json" | "json?" | "json!", _) => parse(given, key.unwrap_or("the value"))?,
                _ => continue,
            };
            let Some(key) = key else { return Ok(value) };
            object.insert(key.to_owned(), value);
        }
        Ok(object.into())
    }
}

fn parse(text: &str, what: &str) -> Result<Json> {
    Data::parse(text).iter().try_for_each(Data::check_whole_numbers)?;
    wire::parse(text).map_err(|why| Error::Invalid(format!("{what} must be JSON, with text in double quotes: {why}")))
}

/// JSON for a person to change. It reads back the same, though nothing in it can reorder the line.
pub(super) fn editable(json: &Json) -> String {
    escaped(&format!("{json:#}"), |unit| if unit == '\n' { unit.into() } else { in_json(unit) })
}

/// Follows a reference within `root`, and looks through "or null".
fn resolved<'a>(mut schema: &'a Json, root: &'a Json) -> &'a Json {
    for _ in 0..4 {
        let named = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        schema = match (named, schema["anyOf"].as_array().map(Vec::as_slice)) {
            (Some(named), _) => named,
            (_, Some([one, other])) if other["type"] == "null" => one,
            _ => break,
        };
    }
    schema
}

pub(super) fn is_yes_or_no(schema: &Json) -> bool {
    schema["type"] == "boolean"
}

pub(super) fn fields(root: &Json, label: &str) -> Markup {
    let schema = resolved(root, root);
    let Some(properties) = schema["properties"].as_object() else { return control(root, root, None, label, true) };
    let is_required = |key: &String| schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == key));
    html! { @for (key, field) in properties { (control(field, root, Some(key), key, is_required(key))) } }
}

fn control(given: &Json, root: &Json, key: Option<&str>, label: &str, is_required: bool) -> Markup {
    let schema = resolved(given, root);
    let takes_null = given["anyOf"][1]["type"] == "null" || schema["type"][1] == "null";
    let blank = if !is_required {
        "?"
    } else if takes_null {
        "!"
    } else {
        ""
    };
    let name = |how: &str| format!("{how}{blank}{}", key.map(|key| format!(".{key}")).unwrap_or_default());
    let is_required = blank.is_empty();
    let kind = schema["type"].as_str().or(schema["type"][0].as_str().filter(|_| schema["type"][1] == "null"));
    let yes_or_no = [true.into(), false.into()];
    let choices = schema["enum"].as_array().map(Vec::as_slice).or((kind == Some("boolean")).then_some(&yes_or_no));
    let words = |choice: &Json| match choice {
        Json::String(word) => text(word),
        Json::Bool(truth) => if *truth { "yes" } else { "no" }.to_owned(),
        other => text(other),
    };
    let hint = Some(&given["default"]).filter(|it| !it.is_null()).map(words);
    html! {
        label {
            span { (text(label)) @if !is_required { " " small { "optional" } } }
            @if let Some(about) = given["description"].as_str() { small { (text(about)) } }
            @if let Some(choices) = choices {
                select name=(name("json")) required[is_required] {
                    option value="" { (hint.unwrap_or_default()) }
                    @for choice in choices { option value=(choice) { (words(choice)) } }
                }
            } @else if matches!(kind, Some("integer" | "number")) {
                input name=(name("json")) inputmode="decimal" required[is_required] placeholder=[hint];
            } @else if kind == Some("string") {
                textarea name=(name("text")) rows="1" required[is_required] placeholder=[hint] {}
            } @else {
                textarea.code name=(name("json")) rows="2" required[is_required] placeholder="JSON" spellcheck="false" {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    async fn value(sent: &'static str) -> Result<Json> {
        Form::read(Body::from(sent), 200).await?.value()
    }

    #[tokio::test]
    async fn a_blank_is_left_out_or_null_or_empty_as_its_control_says() {
        let sent = "token=x&text?.a=&json!.b=+&text.c=&json.d=7&text.e=7&text.f.g=one%0D%0Atwo";
        assert_eq!(value(sent).await, Ok(json!({"b": null, "c": "", "d": 7, "e": "7", "f.g": "one\ntwo"})));
        assert_eq!(value("token=x&json=true").await, Ok(json!(true)));
    }

    #[tokio::test]
    async fn what_is_not_json_is_refused_by_its_name_and_no_whole_number_is_rounded() {
        assert!(value("json.amount=ten").await.unwrap_err().to_string().contains("amount must be JSON"));
        assert!(value("json.id=123456789012345678901234567890").await.is_err());
    }

    #[test]
    fn each_property_gets_the_control_that_reads_back_as_its_type() {
        let schema = json!({
            "$defs": {"Size": {"enum": ["S", "M"]}},
            "required": ["size", "count", "note"],
            "properties": {
                "size": {"$ref": "#/$defs/Size"},
                "count": {"type": "integer"},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                "tags": {"type": "array", "description": "<b>any</b>"},
            },
        });
        let page = fields(&schema, "answer").into_string();
        let controls = [r#"<select name="json.size" required"#, r#"<input name="json.count""#, r#"name="text!.note""#];
        for part in controls.into_iter().chain([r#"name="json?.tags""#, "&lt;b&gt;any"]) {
            assert!(page.contains(part), "{part} is not in {page}");
        }
    }

    #[test]
    fn json_to_edit_reads_back_the_same_and_cannot_reorder_its_line() {
        let json = json!({"to": "a\u{202e}b\nc"});
        assert!(!editable(&json).contains('\u{202e}'));
        assert_eq!(parse(&editable(&json), "it"), Ok(json));
    }
}
