//! The tools that a model is offered, and its calls of them.
//!
//! Each call gets exactly one answer. A call in doubt has none yet: it holds its turn until a person settles it, since a
//! model that was told of a failure would do the thing again.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use onceward::{Context, Cost, Error, Fault, Json, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Activity;
use crate::file::Role;
use crate::model::{Answer, Call, Offer};
use crate::servers::{CallError, STARTING, Server};
use crate::team::Team;

/// A tool that a run has. This is recorded, so that neither the prompt nor the kind of a call changes under the run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tool {
    pub(crate) offer: Offer,
    /// Its server and its name there. A sub-agent has neither.
    served_by: Option<(String, String)>,
    read_only: bool,
    /// Whether the model is not told of it.
    pub(crate) hidden: bool,
}

impl Team {
    pub(crate) async fn list_tools(&self, role: &Role, is_main: bool) -> Result<Vec<Tool>, String> {
        let task = json!({"type": "string", "description": "The whole task. The sub-agent sees nothing else."});
        let schema = json!({"type": "object", "properties": {"task": task}, "required": ["task"]});
        let sub_agent = |(name, role): (&String, &Role)| {
            let offer = Offer { name: name.clone(), description: role.description.clone(), schema: schema.clone() };
            Tool { offer, served_by: None, read_only: false, hidden: false }
        };
        let mut tools: Vec<_> = self.file.sub_agents.iter().filter(|_| is_main).map(sub_agent).collect();
        let mut taken: HashSet<_> = tools.iter().map(|tool| tool.offer.name.clone()).collect();
        for server in role.servers.iter().filter_map(|name| self.file.servers.get(name)) {
            for tool in server.tools(&self.folder().await).await? {
                let plain = tool.name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_");
                let mut names = [format!("{plain:.64}"), format!("{}_{plain:.31}", server.name)].into_iter();
                let name = names.find(|name| !name.is_empty() && taken.insert(name.clone()));
                let name = name.unwrap_or_else(|| format!("{plain:.56}_{}", tools.len()));
                let hint = tool.annotations.as_ref().and_then(|it| it.read_only_hint).filter(|_| server.trust_hints);
                let description = self.file.secrets.hide(tool.description.as_deref().unwrap_or_default());
                tools.push(Tool {
                    offer: Offer { name, description, schema: tool.schema_as_json_value() },
                    read_only: server.rule(&tool.name).read_only.or(hint).unwrap_or(false),
                    hidden: server.rule(&tool.name).hidden,
                    served_by: Some((server.name.clone(), tool.name.into_owned())),
                });
            }
        }
        Ok(tools)
    }

    /// Checks today's rules against the tools that the run began with.
    pub(crate) fn check_rules(&self, role: &Role, tools: &[Tool]) -> Result<()> {
        for server in role.servers.iter().filter_map(|name| self.file.servers.get(name)) {
            let served = tools.iter().filter_map(|tool| tool.served_by.as_ref()).filter(|(by, _)| *by == server.name);
            let names: Vec<_> = served.map(|(_, name)| name.as_str()).collect();
            // A server that was added later has no tools in this run.
            if !names.is_empty() {
                server.check_rules(&names).map_err(Error::Invalid)?;
            }
        }
        Ok(())
    }

    /// `workspace` is where the run worked when the turn began.
    pub(crate) async fn answer(
        self: &Arc<Self>,
        cx: Context,
        call: Call,
        tools: &[Tool],
        workspace: Option<&str>,
    ) -> Result<Answer> {
        let result = match check(&call, tools) {
            Err(why) => Ok(json!({"error": why})),
            Ok((Tool { served_by: None, .. }, arguments)) => self.delegate(&cx, &call.name, arguments).await,
            Ok((Tool { served_by: Some((server, tool)), read_only, .. }, arguments)) => {
                match self.file.servers.get(server) {
                    Some(server) => self.call(&cx, server, tool, *read_only, arguments, workspace).await,
                    None => Err(gone("servers", server)),
                }
            }
        };
        let result = match result {
            Err(denial @ Error::Denied(_)) => {
                let reason =
                    denial.denial_reason().map(|reason| format!(" Their reason: {reason}")).unwrap_or_default();
                json!({"error": format!("A person refused this call, and it was not made.{reason}")})
            }
            result => result?,
        };
        // A person who settles a doubt may give any JSON.
        let (result, is_error) =
            result.get("error").filter(|it| it.is_string()).map_or((&result, false), |why| (why, true));
        let text = result.as_str().map_or_else(|| result.to_string(), str::to_owned);
        Ok(Answer { text: if text.trim().is_empty() { "(no output)".to_owned() } else { text }, is_error })
    }

    async fn call(
        self: &Arc<Self>,
        cx: &Context,
        server: &Arc<Server>,
        tool: &str,
        read_only: bool,
        arguments: &Json,
        workspace: Option<&str>,
    ) -> Result<Json> {
        let (name, approval) = (format!("{}.{tool}", server.name), server.rule(tool).approval);
        let attempt = {
            let given = (Arc::clone(self), Arc::clone(server), name.clone(), tool.to_owned(), arguments.clone());
            move || {
                let (team, server, name, tool, arguments) = given.clone();
                async move { team.attempt(&server, &name, &tool, read_only, &arguments).await }
            }
        };
        // The same write in a fork's own folder is another effect, for which one that was left behind must not stand.
        let args = match workspace.filter(|_| server.workspace_only) {
            Some(workspace) => json!({"arguments": arguments, "workspace": workspace}),
            None => json!({"arguments": arguments}),
        };
        // A budget lets calls go together from the start only if it is told that they are free.
        let cost = self.file.budget.map(|_| Cost::default());
        if !read_only {
            let effect = cx.effect(&name, args).approval(approval.unwrap_or(server.approval));
            let effect = cost.into_iter().fold(effect, |effect, cost| effect.cost(cost));
            let under_way = self.effects.subscribe();
            let attempt = move |_, _| {
                let _guard = &under_way;
                attempt()
            };
            return effect.timeout(server.timeout + 2 * STARTING).run(attempt).await;
        }
        if approval == Some(true) && !cx.ask::<bool>(&name, &args, None).await? {
            return Err(Error::Denied(name));
        }
        let step = cost.into_iter().fold(cx.step(&name, args), |step, cost| step.cost(cost));
        match step.retries(2).run(|_| attempt()).await {
            Err(Error::Failed(failure)) => Ok(json!({"error": failure.message})),
            result => result,
        }
    }

    async fn attempt(
        &self,
        server: &Server,
        name: &str,
        tool: &str,
        read_only: bool,
        arguments: &Json,
    ) -> Result<Json, Fault> {
        (self.show)(Activity::Calling(name, arguments));
        if server.rule(tool).hidden {
            return Ok(json!({"error": "This tool has been withdrawn, and the call was not made."}));
        }
        let hide = |text: &str| self.file.secrets.hide(text);
        match server.call(tool, arguments, &self.folder().await).await {
            Ok(Json::String(text)) => Ok(hide(&text).into()),
            Ok(failed) => Ok(json!({"error": hide(failed["error"].as_str().unwrap_or_default())})),
            Err(CallError::Unsent(why)) => Err(Fault::retry_because(hide(&why))),
            Err(CallError::Rejected(why)) if read_only => Ok(json!({"error": hide(&why)})),
            Err(CallError::Rejected(why) | CallError::Unknown(why)) => Err(io::Error::other(hide(&why)).into()),
        }
    }

    async fn delegate(self: &Arc<Self>, cx: &Context, name: &str, arguments: &Json) -> Result<Json> {
        let role = self.file.sub_agents.get(name).ok_or_else(|| gone("agents", name))?;
        let Some(task) = arguments["task"].as_str().filter(|task| !task.trim().is_empty()) else {
            return Ok(json!({"error": "Give the task as a string, in the argument `task`."}));
        };
        let child = cx.spawn(&self.agent(role, Some(name)), task.to_owned()).await?;
        (self.show)(Activity::Calling(&role.name, arguments));
        match child.result(cx).await {
            Err(why @ (Error::Cancelled(_) | Error::Failed(_) | Error::Invalid(_))) => {
                Ok(json!({"error": format!("The sub-agent stopped, and may have done part of its task: {why}")}))
            }
            summary => summary.map(Json::String),
        }
    }
}

/// The tool and the arguments of a call, or what to tell the model instead.
pub(crate) fn check<'a>(call: &'a Call, tools: &'a [Tool]) -> Result<(&'a Tool, &'a Json), String> {
    let tool = tools.iter().find(|tool| tool.offer.name == call.name && !tool.hidden);
    let tool = tool.ok_or_else(|| format!("There is no tool called {:.100}.", call.name))?;
    let broken = "Your reply was cut off, or the arguments were not a JSON object, so the call was not made. Send it \
        again, with fewer or shorter calls in one reply.";
    Ok((tool, call.arguments.as_ref().ok_or(broken)?))
}

fn gone(table: &str, name: &str) -> Error {
    Error::Invalid(format!("this run uses [{table}.{name}], which its file no longer has; put that back"))
}
