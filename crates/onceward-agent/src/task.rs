//! A task from its signed intent to its completion. Each part may be done again, so opening it again resumes it.

use std::sync::Arc;

use onceward::records::{Action, Declaration, RecordStatus, RecordView};
use onceward::{Error, Json, Result, Run, Runtime, Status};
use onceward_core::{Digest, RecordId};
use serde_json::json;
use tokio::sync::watch;

use crate::team::Team;
use crate::{Activity, AgentFile};

/// A run of an agent's file, with the record that declares it.
pub struct Task {
    runtime: Runtime,
    team: Arc<Team>,
    id: String,
    text: String,
    run: Run,
}

impl Task {
    /// Declares the task and queues its run, unless that has been done. The `id` follows by default from the agent's name
    /// and the `text`, which may be left out if the run exists. `show` is told what goes on.
    pub async fn open(
        runtime: Runtime,
        file: AgentFile,
        id: Option<&str>,
        text: Option<&str>,
        show: impl Fn(Activity<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let derived =
            || format!("{}-{:.8}", file.main.name, Digest::of(text.unwrap_or_default().as_bytes()).to_string());
        let id = id.map_or_else(derived, str::to_owned);
        let team = |file: AgentFile, record| {
            Arc::new(Team {
                workspace: watch::Sender::new(file.workspace.is_none().then(Default::default)),
                file,
                show: Box::new(show),
                record: (runtime.clone(), record),
                effects: watch::Sender::new(()),
            })
        };
        if runtime.client().options().is_replay_check() {
            // A check writes nothing, so it has no record. It takes the recorded task, and ends the process.
            let team = team(file, RecordId(String::new()));
            runtime.run(&id, &team.agent(&team.file.main, None), String::new()).await?;
            return Err(Error::Stopped);
        }
        let known = match runtime.get(&id).await {
            Err(Error::NotFound(_)) if text.is_some() => None,
            run => Some(run?.describe().await?),
        };
        let recorded = known.as_ref().map(|run| run.input.revealed()).transpose()?;
        let text = text.or(recorded.as_ref().and_then(Json::as_str)).unwrap_or_default().to_owned();
        if known.as_ref().is_some_and(|run| run.agent != file.main.name || recorded != Some(text.as_str().into())) {
            return Err(Error::Conflict(format!("run {id} is of another agent or task; choose another id")));
        }
        let mut declaration = Declaration::new(&text);
        declaration.reference = Some(format!("agent:{:.32}", Digest::of(id.as_bytes()).to_string()));
        let RecordView { id: record, status, message, runs, .. } = runtime.records().declare(declaration).await?;
        if !matches!(status, RecordStatus::Active | RecordStatus::Fulfilled) {
            return Err(Error::Conflict(format!("run {id} is not to go on. {message}")));
        }
        let (budget, team) = (file.budget, team(file, record.clone()));
        let agent = team.agent(&team.file.main, None);
        let run = match budget {
            _ if known.is_some() => runtime.get(&id).await?,
            Some(budget) => runtime.start(&id, &agent.budget(budget), text.clone()).await?,
            None => runtime.start(&id, &agent, text.clone()).await?,
        };
        if runs.is_empty() && status == RecordStatus::Active {
            match runtime.records().tie(&record, &id).await {
                // A fork cannot be tied, and its record's completion names it instead.
                Err(Error::InvalidField { .. }) if known.is_some() => {}
                tied => drop(tied?),
            }
        }
        let know = |runtime: Runtime, (tool, role): (&String, _)| runtime.knowing(team.agent(role, Some(tool)));
        Ok(Self { runtime: team.file.sub_agents.iter().fold(runtime, know), team, id, text, run })
    }

    /// The id of its run.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The id of its record.
    pub fn record(&self) -> &str {
        &self.team.record.1.0
    }

    /// A handle on its run.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Works until the model gives its answer, or until the run needs somebody, which is [`Error::Waiting`].
    pub async fn work(&self) -> Result<String> {
        // A paused run's sub-agents would wait for ever for it to open the workspace.
        let view = self.run.describe().await?;
        if view.status == Status::Waiting && view.waits.iter().any(|wait| wait.kind == onceward::WaitKind::Paused) {
            return Err(self.runtime.client().waiting(&view.id, view.waits));
        }
        let (records, record) = (self.team.record.0.records(), &self.team.record.1);
        let outcome = self.runtime.run(&self.id, &self.team.agent(&self.team.file.main, None), self.text.clone()).await;
        let outcome = match outcome {
            // It may have been cancelled while it waited for a sub-agent.
            Err(Error::Waiting { .. }) if self.run.describe().await?.status == Status::Cancelled => {
                self.run.result().await
            }
            outcome => outcome,
        };
        let ending = match &outcome {
            Ok(answer) => Action::Completion {
                evidence: Some(json!({"run": self.id, "answer": format!("{answer:.20000}")}).into()),
            },
            Err(Error::Cancelled(reason)) => Action::Cancel { reason: format!("{reason:.1000}") },
            Err(_) => return outcome,
        };
        match records.act(record, ending).await {
            // It had ended already.
            Ok(_) | Err(Error::Conflict(_)) => outcome,
            Err(error) => Err(error),
        }
    }

    /// Lets the effects that are under way record their outcomes, so that stopping leaves no doubt, and then stops the
    /// tool servers.
    pub async fn close(&self) {
        self.team.effects.closed().await;
        futures_util::future::join_all(self.team.file.servers.values().map(|server| server.close())).await;
    }
}
