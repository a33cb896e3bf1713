//! The fields that a file's `model.extra` adds to each request.

use onceward::Json;
use serde_json::Map;

/// The agent could not read the reply, keep the history or tell the price if these were changed.
const OURS: [&str; 5] = ["model", "messages", "input", "stream", "previous_response_id"];

pub(crate) struct Extra(Map<String, Json>);

fn holds_secrets(tool: &Json) -> bool {
    ["container", "environment"].iter().any(|place| tool[place]["network_policy"]["domain_secrets"].get(0).is_some())
}

impl Extra {
    /// A request is sent again after a failure or a crash, so it must not make the provider act on the world.
    pub(crate) fn new(fields: Map<String, Json>) -> Result<Self, String> {
        if let Some(field) = OURS.iter().find(|field| fields.contains_key(**field)) {
            return Err(format!("the agent sets {field} itself; take it out of extra"));
        }
        let fields = Json::Object(fields);
        if fields.get("tools").is_some_and(|tools| !tools.is_array()) {
            return Err("extra.tools must be a list".to_owned());
        }
        let is_hosted = |tool: &Json| tool["type"] == "mcp" || tool["type"] == "mcp_toolset";
        let harm = "and a request that is sent again after a crash would do that twice";
        if fields["mcp_servers"].get(0).is_some()
            || fields["tools"].as_array().is_some_and(|it| it.iter().any(is_hosted))
        {
            return Err(format!(
                "extra has the provider call a hosted MCP server, {harm}; give the server's url under [servers] instead"
            ));
        }
        if fields["tools"].as_array().into_iter().flatten().any(holds_secrets) {
            return Err(format!("extra lets the provider's container sign in to other sites, {harm}; take that out"));
        }
        if fields["tools"].as_array().into_iter().flatten().any(|tool| tool["type"] == "image_generation") {
            return Err("extra has the provider make images, which the agent can neither show nor charge".to_owned());
        }
        match ["background", "conversation"]
            .into_iter()
            .find(|it| !matches!(fields[it], Json::Null | Json::Bool(false)))
        {
            Some(field) => Err(format!("extra.{field} has the provider keep work of its own, {harm}; take it out")),
            None => Ok(Self(fields.as_object().cloned().unwrap_or_default())),
        }
    }

    pub(super) fn has(&self, field: &str) -> bool {
        self.0.contains_key(field)
    }

    /// Its `tools`, which the provider runs, come after the agent's own. Any other field replaces the agent's.
    pub(super) fn add_to(&self, body: &mut Json) {
        for (field, value) in &self.0 {
            match field.as_str() {
                "tools" => super::extend(&mut body[field], value),
                _ => body[field] = value.clone(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn extra(fields: &Json) -> Result<Extra, String> {
        Extra::new(fields.as_object().cloned().unwrap())
    }

    #[test]
    fn what_would_act_on_the_world_again_after_a_crash_is_refused() {
        for fields in [json!({"tools": [{"type": "mcp"}]}), json!({"mcp_servers": [{}]}), json!({"background": true})] {
            assert!(extra(&fields).is_err_and(|why| why.contains("twice")), "{fields}");
        }
        assert!(extra(&json!({"background": false, "mcp_servers": []})).is_ok());
    }

    #[test]
    fn its_tools_follow_the_agents_own_and_its_other_fields_replace() {
        let mut body = json!({"tools": ["own"], "max_tokens": 1});
        extra(&json!({"tools": [{"type": "web_search"}], "max_tokens": 2})).unwrap().add_to(&mut body);
        assert_eq!(body, json!({"tools": ["own", {"type": "web_search"}], "max_tokens": 2}));
    }
}
