//! The loop. A turn is one request to the model and the calls that its reply asks for, or else a summary.
//!
//! A checkpoint is taken only between turns, so a stored history never has a call without its answer.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward::operation::Act;
use onceward::records::{Action, RecordStatus};
use onceward::{Agent, Context, Error, Fault, Flow, Json, Result, Runtime, Usage, Usd};
use onceward_core::RecordId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::Activity;
use crate::calls::{self, Tool};
use crate::file::{AgentFile, Role};
use crate::model::{Answer, Api, Model, Prompt, Reply, from_user};

const CALLS_AT_ONCE: usize = 8;
/// How many replies in a row may have only calls that cannot be made.
const MAX_FUMBLES: u32 = 5;
/// A cautious guess, for text that the model has not counted yet.
const BYTES_PER_TOKEN: u64 = 3;

const SUMMARISE: &str = "This conversation is about to be replaced by your summary of it. Call no tool. Write down all \
    that you need in order to finish the task: what is done and must not be done again, what you found, and what is next.";
const FOR_A_SUB_AGENT: &str = "Another agent gave you this task, and will see only your last message. Make that a \
    summary of what you did and found.";

/// The agents of one file, and what they share.
pub(crate) struct Troupe {
    pub(crate) file: AgentFile,
    pub(crate) show: Box<dyn Fn(Activity<'_>) + Send + Sync>,
    pub(crate) record: (Runtime, RecordId),
    /// Where the workspace is, once the main agent has opened it.
    pub(crate) workspace: watch::Sender<Option<PathBuf>>,
    /// Each effect holds a receiver of this until its outcome is on record.
    pub(crate) effects: watch::Sender<()>,
}

/// What is fixed when a run begins.
#[derive(Serialize, Deserialize)]
struct Setup {
    api: Api,
    instructions: String,
    tools: Vec<Tool>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct State {
    messages: Vec<Json>,
    /// About how much of the context they take.
    tokens: u64,
    /// Where the model believes the workspace to be.
    workspace: Option<String>,
    fumbles: u32,
}

/// One run of a role.
struct Conversation<'a> {
    troupe: &'a Arc<Troupe>,
    model: &'a Model,
    is_main: bool,
    task: &'a str,
    setup: Setup,
}

/// What a reply is wanted for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Work { fumbles: u32 },
    Summary,
}

type Function = Box<dyn Fn(Context, String) -> BoxFuture<'static, Result<String>> + Send + Sync>;

impl Troupe {
    /// The main agent, or the sub-agent that is called through `tool`.
    pub(crate) fn agent<'a>(self: &Arc<Self>, role: &'a Role, tool: Option<&str>) -> Agent<'a, Function> {
        let (troupe, tool) = (Arc::clone(self), tool.map(str::to_owned));
        let function: Function =
            Box::new(move |cx, task| Box::pin(Arc::clone(&troupe).converse(cx, tool.clone(), task)));
        Agent::new(&role.name, function)
    }

    pub(crate) async fn folder(&self) -> PathBuf {
        self.workspace.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| it.clone()).unwrap_or_default()
    }

    async fn converse(self: Arc<Self>, cx: Context, tool: Option<String>, task: String) -> Result<String> {
        let is_main = tool.is_none();
        let role = tool.and_then(|tool| self.file.sub_agents.get(&tool)).unwrap_or(&self.file.main);
        if let Some((folder, ignore)) = self.file.workspace.as_ref().filter(|_| is_main) {
            let now = cx.workspace(folder, ignore).await?;
            let is_news = self.workspace.send_replace(Some(now.clone())).as_ref() != Some(&now);
            if is_news && folder.canonicalize().ok().as_ref() != Some(&now) {
                (self.show)(Activity::Moved(&now));
            }
        }
        let set_up = async |()| {
            let tools = self.list_tools(role, is_main).await.map_err(|why| failed(self.file.secrets.hide(why)))?;
            let instructions = [role.instructions.trim(), if is_main { "" } else { FOR_A_SUB_AGENT }].join("\n\n");
            Ok(Setup { api: role.model.api, instructions: instructions.trim().to_owned(), tools })
        };
        let setup: Setup = cx.step("setup", ()).run(|()| set_up(())).await?;
        if setup.api != role.model.api {
            return Err(Error::Invalid("this run began on another api, which its history is written for".to_owned()));
        }
        self.check_rules(role, &setup.tools)?;
        let first = State { messages: vec![from_user(&task)], tokens: 0, workspace: None, fumbles: 0 };
        let conversation = Conversation { troupe: &self, model: &role.model, is_main, task: &task, setup };
        cx.loop_("conversation", first).run(|cx, state| conversation.turn(cx, state)).await
    }
}

impl Conversation<'_> {
    async fn turn(&self, cx: Context, mut state: State) -> Result<Flow<State, String>> {
        // What is left after this must hold one more reply and its answers, and then the summary.
        let room = (self.model.context / 4 * 3).saturating_sub(2 * self.model.max_tokens);
        if state.tokens > room && state.messages.len() > 1 {
            return self.summarise(&cx, state).await.map(Flow::Continue);
        }
        if self.troupe.file.workspace.is_some() {
            self.locate_workspace(&cx, &mut state).await?;
        }
        let Reply { message, text, calls, tokens, .. } =
            self.ask(&cx, &state.messages, Purpose::Work { fumbles: state.fumbles }).await?;
        if calls.is_empty() {
            return Ok(Flow::Done(text));
        }
        let (tools, workspace) = (&self.setup.tools, state.workspace.as_deref());
        let answers = cx
            .map("tools", calls.clone(), CALLS_AT_ONCE, |cx, call| self.troupe.answer(cx, call, tools, workspace))
            .await?;
        let share = self.model.context / 5 * BYTES_PER_TOKEN / calls.len() as u64;
        let answers = self
            .setup
            .api
            .answers(calls.iter().zip(answers.into_iter().map(|answer| shortened(answer, share as usize))));
        state.tokens =
            tokens.saturating_add(answers.iter().map(|it| it.to_string().len() as u64).sum::<u64>() / BYTES_PER_TOKEN);
        state.fumbles = if calls.iter().any(|call| calls::check(call, tools).is_ok()) { 0 } else { state.fumbles + 1 };
        state.messages.extend([message].into_iter().chain(answers));
        if self.is_main {
            let names: Vec<_> = calls.iter().map(|call| call.name.as_str()).collect();
            let note = format!("{:.500}\nCalled {:.500}.", text.trim(), names.join(", ")).trim().to_owned();
            self.report(note).await?;
        }
        Ok(Flow::Continue(state))
    }

    /// The run's own journal has all that a note says, so the work stops only if the record has been given up.
    async fn report(&self, note: String) -> Result<()> {
        let (runtime, id) = &self.troupe.record;
        // `Records::act` is refused in an agent's own code. This ends a turn, so only a crash just here repeats a note.
        let progress = Act { record: id.clone(), action: Action::Progress { note, data: None } };
        let refused = runtime.client().execute(progress).await.is_err();
        match if refused { runtime.records().get(id).await.ok() } else { None } {
            Some(record) if !record.status.is_open() && record.status != RecordStatus::Fulfilled => {
                Err(Error::Conflict(record.message))
            }
            _ => Ok(()),
        }
    }

    /// Tells the model if the workspace is no longer where its history says.
    async fn locate_workspace(&self, cx: &Context, state: &mut State) -> Result<()> {
        let locate = |()| async { Ok(self.troupe.folder().await.display().to_string()) };
        let folder: String = cx.step("workspace", ()).max_repeats(None).run(locate).await?;
        if let Some(old) = state.workspace.replace(folder.clone()).filter(|old| *old != folder) {
            state.messages.push(from_user(&format!("Your files are now in {folder}. Do not use {old} any more.")));
        }
        Ok(())
    }

    async fn summarise(&self, cx: &Context, mut state: State) -> Result<State> {
        state.messages.push(from_user(SUMMARISE));
        let summary = self.ask(cx, &state.messages, Purpose::Summary).await?.text;
        let message = format!(
            "{}\n\nYou have already begun this. Here is your own summary of the work so far:\n\n{summary}",
            self.task
        );
        Ok(State { messages: vec![from_user(&message)], tokens: 0, ..state })
    }

    async fn ask(&self, cx: &Context, messages: &[Json], purpose: Purpose) -> Result<Reply> {
        let (offers, may_call) = (
            self.setup.tools.iter().filter(|tool| !tool.hidden).map(|tool| &tool.offer).collect(),
            purpose != Purpose::Summary,
        );
        let body = self.model.body(&Prompt { instructions: &self.setup.instructions, offers, messages, may_call });
        let step = cx.step(if may_call { "model" } else { "summarise" }, messages).retries(self.model.retries);
        let step = if self.troupe.file.budget.is_some() { step.cost(self.model.ceiling(&body)) } else { step };
        step.run(|_| self.attempt(&body, purpose)).await
    }

    async fn attempt(&self, body: &str, purpose: Purpose) -> Result<Reply, Fault> {
        let show = &self.troupe.show;
        if purpose == Purpose::Summary {
            show(Activity::Summarising);
        }
        let stream = |text: &str| {
            if purpose != Purpose::Summary {
                onceward::emit(text).ok();
                self.is_main.then(|| show(Activity::Text(text)));
            }
        };
        let (reply, usage) = match self.model.ask(body, stream).await {
            Ok(replied) => replied,
            Err(trouble) => {
                let why = self.troupe.file.secrets.hide(trouble.why);
                trouble.is_free.then(|| onceward::spend(Usage::new(Some(Usd::ZERO), Some(0)))).transpose()?;
                trouble.may_pass.then(|| show(Activity::Setback(&why)));
                return Err(if trouble.may_pass {
                    Fault::retry_because(why).after(trouble.retry_after)
                } else {
                    failed(why)
                });
            }
        };
        onceward::spend(usage)?;
        show(Activity::Replied(usage));
        // These fail the step, so that running the agent again asks again.
        let is_fumble =
            !reply.calls.is_empty() && reply.calls.iter().all(|call| calls::check(call, &self.setup.tools).is_err());
        match purpose {
            Purpose::Summary if reply.text.trim().is_empty() => Err(Fault::retry_because("the model wrote no summary")),
            Purpose::Work { .. } if reply.cut_off && reply.calls.is_empty() => {
                Err(failed("the model's reply was cut off or refused; if it was too long, raise max_tokens"))
            }
            Purpose::Work { .. } if reply.calls.is_empty() && reply.text.trim().is_empty() => {
                Err(Fault::retry_because("the model's reply was empty"))
            }
            Purpose::Work { fumbles: MAX_FUMBLES.. } if is_fumble => {
                Err(failed("the model keeps making calls that are broken, or of no tool"))
            }
            _ => Ok(reply),
        }
    }
}

fn shortened(mut answer: Answer, most: usize) -> Answer {
    if let Some(end) =
        (0..=most).rev().find(|end| answer.text.is_char_boundary(*end)).filter(|_| answer.text.len() > most)
    {
        let lost = answer.text.split_off(end).len();
        answer.text += &format!("\n[{lost} more bytes are left out, for lack of room]");
    }
    answer
}

fn failed(why: impl Into<String>) -> Fault {
    #[derive(Serialize, thiserror::Error, Debug)]
    #[error("{0}")]
    struct AgentError(String);

    Fault::failed(AgentError(why.into()))
}
