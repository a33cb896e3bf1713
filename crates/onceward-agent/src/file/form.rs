//! The file as it is written. `docs/agent.md` describes each key.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use onceward::{Json, Price};
use serde::Deserialize;
use toml::Spanned;

use crate::model::Api;
use crate::servers::Rule;

/// Text in which `${NAME}` stands for an environment variable.
pub(super) type Template = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) name: Option<Spanned<String>>,
    #[serde(default)]
    pub(super) instructions: String,
    pub(super) model: Spanned<Model>,
    pub(super) budget: Option<Spanned<Budget>>,
    pub(super) workspace: Option<Workspace>,
    #[serde(default)]
    pub(super) servers: BTreeMap<Spanned<String>, Server>,
    #[serde(default)]
    pub(super) agents: BTreeMap<Spanned<String>, SubAgent>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub(super) name: Template,
    pub(super) api: Option<Api>,
    pub(super) url: Option<Template>,
    pub(super) key: Option<Template>,
    pub(super) context: Option<NonZeroU64>,
    pub(super) max_tokens: Option<Spanned<NonZeroU64>>,
    pub(super) retries: Option<u32>,
    pub(super) price: Option<Spanned<Price>>,
    #[serde(default)]
    pub(super) extra: serde_json::Map<String, Json>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Budget {
    pub(super) usd: Option<Spanned<f64>>,
    pub(super) tokens: Option<u64>,
    pub(super) calls: Option<u64>,
    pub(super) seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Workspace {
    pub(super) folder: Template,
    #[serde(default)]
    pub(super) ignore: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Server {
    #[serde(default)]
    pub(super) command: Vec<Template>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, Template>,
    pub(super) url: Option<Template>,
    #[serde(default)]
    pub(super) headers: BTreeMap<String, Template>,
    #[serde(default)]
    pub(super) trust_hints: bool,
    #[serde(default)]
    pub(super) workspace_only: bool,
    #[serde(default)]
    pub(super) approval: bool,
    pub(super) timeout: Option<NonZeroU32>,
    #[serde(default)]
    pub(super) tools: BTreeMap<Spanned<String>, Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SubAgent {
    pub(super) description: String,
    #[serde(default)]
    pub(super) instructions: String,
    pub(super) model: Option<Spanned<Model>>,
    #[serde(default)]
    pub(super) servers: Vec<Spanned<String>>,
}
