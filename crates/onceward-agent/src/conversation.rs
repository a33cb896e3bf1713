//! What stays the same through one run of an agent, and how the run fails.

use std::sync::Arc;

use onceward::Fault;
use serde::{Deserialize, Serialize};

use crate::calls::Tool;
use crate::model::{Api, Model};
use crate::team::Team;

/// What is fixed when a run begins.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) api: Api,
    pub(crate) instructions: String,
    pub(crate) tools: Vec<Tool>,
}

/// One run of a role.
pub(crate) struct Conversation<'a> {
    pub(crate) team: &'a Arc<Team>,
    pub(crate) model: &'a Model,
    pub(crate) is_main: bool,
    pub(crate) task: &'a str,
    pub(crate) setup: Setup,
}

pub(crate) fn failed(why: impl Into<String>) -> Fault {
    #[derive(Serialize, thiserror::Error, Debug)]
    #[error("{0}")]
    struct AgentError(String);

    Fault::failed(AgentError(why.into()))
}
