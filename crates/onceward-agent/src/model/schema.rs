//! Turning an MCP tool's schema into one that providers accept.
//!
//! MCP allows any JSON Schema for a tool's arguments, and one schema that a provider refuses fails the whole request.
//! So what is refused is loosened here. That is safe, because the tool's server still checks each call.

use onceward::Json;
use serde_json::{Map, json};

/// OpenAI refuses all of these at the top of a schema, and Anthropic the first three.
const REFUSED_AT_THE_TOP: [&str; 7] = ["anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref"];
/// How many schemas one may be merged from. References can go round in a circle.
const MAX_PARTS: usize = 256;

/// A plain object with the properties of all the schema's alternatives. The model reads the rest in its description.
pub(super) fn flattened(schema: &Json) -> Json {
    let mut top = schema.as_object().cloned().unwrap_or_default();
    top.insert("type".to_owned(), "object".into());
    let refused: Map<_, _> = REFUSED_AT_THE_TOP.iter().filter_map(|word| top.shift_remove_entry(*word)).collect();
    let mut flat = Json::Object(top);
    if refused.is_empty() {
        return flat;
    }
    let Fields { variants, required } = Fields::of(schema, schema, &mut { MAX_PARTS });
    let property = |(name, mut all): (String, Vec<Json>)| match all.len() {
        1 => (name, all.remove(0)),
        _ => (name, json!({"anyOf": all})),
    };
    flat["properties"] = Json::Object(variants.into_iter().map(property).collect());
    flat["required"] = required.into();
    let (said, refused) = (schema["description"].as_str().unwrap_or_default(), Json::Object(refused));
    flat["description"] = format!("{said}\nThe arguments must also satisfy this schema: {refused}").trim().into();
    if keep_references(&mut flat) {
        let mut whole = refused;
        keep_references(&mut whole);
        flat["$defs"] = flat["$defs"].as_object().cloned().unwrap_or_default().into();
        flat["$defs"]["all_arguments"] = whole;
    }
    flat
}

/// OpenAI also needs `properties` at the top, and `items` in each array.
pub(super) fn for_openai(schema: &Json) -> Json {
    let mut schema = flattened(schema);
    if !schema["properties"].is_object() {
        schema["properties"] = json!({});
    }
    each_schema(&mut schema, &mut |it| {
        let kinds = it.get("type").map(|kind| kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice));
        if kinds.is_some_and(|kinds| kinds.contains(&"array".into())) {
            it.entry("items").or_insert(json!({}));
        }
    });
    schema
}

/// The properties that a schema allows, each with its different schemas, and those that it always requires.
#[derive(Default)]
struct Fields {
    variants: Vec<(String, Vec<Json>)>,
    required: Vec<Json>,
}

impl Fields {
    fn of(schema: &Json, root: &Json, parts_left: &mut usize) -> Self {
        let Some(left) = parts_left.checked_sub(1) else { return Self::default() };
        *parts_left = left;
        let list = |word: &str| schema[word].as_array().into_iter().flatten();
        let own = schema["properties"].as_object().into_iter().flatten();
        let mut fields = Self {
            variants: own.map(|(name, it)| (name.clone(), vec![it.clone()])).collect(),
            required: list("required").cloned().collect(),
        };
        let referred = schema["$ref"].as_str().and_then(|place| root.pointer(place.strip_prefix('#')?));
        for part in list("allOf").chain(referred) {
            fields.add(Self::of(part, root, parts_left));
        }
        for word in ["anyOf", "oneOf"] {
            let choices = list(word).map(|choice| Self::of(choice, root, parts_left));
            fields.add(choices.reduce(Self::or).unwrap_or_default());
        }
        fields
    }

    fn add(&mut self, other: Self) {
        for (name, schemas) in other.variants {
            match self.variants.iter_mut().find(|(known, _)| *known == name) {
                Some((_, known)) => add_new(known, schemas),
                None => self.variants.push((name, schemas)),
            }
        }
        add_new(&mut self.required, other.required);
    }

    /// Of two alternatives, only what both require is required.
    fn or(mut self, other: Self) -> Self {
        self.required.retain(|name| other.required.contains(name));
        self.add(Self { required: Vec::new(), ..other });
        self
    }
}

fn add_new(known: &mut Vec<Json>, more: Vec<Json>) {
    for it in more {
        if !known.contains(&it) {
            known.push(it);
        }
    }
}

/// Points references into what was taken from the top at its new place in `$defs`. Returns whether there were any.
fn keep_references(schema: &mut Json) -> bool {
    let mut has_any = false;
    each_schema(schema, &mut |it| {
        if let Some(Json::String(place)) = it.get_mut("$ref")
            && place.split('/').nth(1).is_some_and(|word| REFUSED_AT_THE_TOP.contains(&word))
            && place.starts_with("#/")
        {
            place.insert_str(1, "/$defs/all_arguments");
            has_any = true;
        }
    });
    has_any
}

/// Visits a schema and those inside it, but not data such as a `default`.
fn each_schema(schema: &mut Json, visit: &mut impl FnMut(&mut Map<String, Json>)) {
    match schema {
        Json::Array(schemas) => schemas.iter_mut().for_each(|it| each_schema(it, visit)),
        Json::Object(schema) => {
            visit(schema);
            for (word, inner) in schema {
                match (word.as_str(), inner) {
                    ("properties" | "patternProperties" | "$defs" | "definitions", Json::Object(named)) => {
                        named.values_mut().for_each(|it| each_schema(it, visit));
                    }
                    ("items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf" | "not", inner) => {
                        each_schema(inner, visit);
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternatives_become_one_object_that_requires_only_what_all_of_them_do() {
        let by = |field: &str, kind: &str| json!({"properties": {"to": {"type": kind}, field: {}}, "required": ["to", field]});
        let flat = flattened(&json!({"oneOf": [by("iban", "string"), by("card", "integer")]}));
        let to = json!({"anyOf": [{"type": "string"}, {"type": "integer"}]});
        assert_eq!(flat["properties"], json!({"to": to, "iban": {}, "card": {}}));
        assert_eq!((&flat["required"], flat.get("oneOf")), (&json!(["to"]), None));
        assert!(flat["description"].as_str().unwrap().contains("oneOf"));
    }

    #[test]
    fn a_reference_into_what_was_moved_still_leads_there_and_a_circle_ends() {
        let properties = json!({"from": {"type": "string"}, "to": {"$ref": "#/anyOf/0/properties/from"}});
        let flat = flattened(&json!({"anyOf": [{"properties": properties}, {"$ref": "#"}]}));
        let place = flat["properties"]["to"]["$ref"].as_str().unwrap();
        assert_eq!(flat.pointer(&place[1..]), Some(&json!({"type": "string"})));
    }

    #[test]
    fn openai_gets_items_in_every_array_and_a_default_is_left_alone() {
        let (list, other) = (json!({"type": ["array", "null"]}), json!({"default": {"type": "array"}}));
        let schema = for_openai(&json!({"properties": {"list": list, "other": other}}));
        assert_eq!(schema["properties"], json!({"list": {"type": ["array", "null"], "items": {}}, "other": other}));
        assert_eq!(for_openai(&json!({})), json!({"type": "object", "properties": {}}));
    }
}
