//! The loop. A turn is one request to the model and the calls that its reply asks for, or else a summary.
//!
//! A checkpoint is taken only between turns, so a stored history never has a call without its answer.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use onceward::operation::Act;
use onceward::records::{Action, RecordStatus};
use onceward::{Agent, Context, Error, Flow, History, Json, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Activity;
use crate::asking::{Heard, Purpose};
use crate::calls;
use crate::conversation::{Conversation, Setup, failed};
use crate::file::Role;
use crate::model::{Answer, BYTES_PER_TOKEN, Reply, from_user, has_work, paused_part};
use crate::team::Team;

const CALLS_AT_ONCE: usize = 8;

const FOR_A_SUB_AGENT: &str = "Another agent gave you this task, and will see only your last message. Make that a \
    summary of what you did and found.";

#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct State {
    messages: History<Json>,
    /// About how much of the context they take.
    tokens: u64,
    /// Where the model believes the workspace to be.
    workspace: Option<String>,
    fumbles: u32,
    /// The provider's sandbox in which a paused reply was running code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    container: Option<String>,
}

type Function = Box<dyn Fn(Context, String) -> BoxFuture<'static, Result<String>> + Send + Sync>;

impl Team {
    /// The main agent, or the sub-agent that is called through `tool`.
    pub(crate) fn agent<'a>(self: &Arc<Self>, role: &'a Role, tool: Option<&str>) -> Agent<'a, Function> {
        let (team, tool) = (Arc::clone(self), tool.map(str::to_owned));
        let function: Function = Box::new(move |cx, task| Box::pin(Arc::clone(&team).converse(cx, tool.clone(), task)));
        Agent::new(&role.name, function)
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
            Ok(Setup { api: role.model.usual_api(), instructions: instructions.trim().to_owned(), tools })
        };
        let setup: Setup = cx.step("setup", ()).run(|()| set_up(())).await?;
        if !role.model.speaks(setup.api) {
            return Err(Error::Invalid(format!(
                "this run's history is written for api = {}; put that in the file, or begin again with another --id",
                serde_json::json!(setup.api)
            )));
        }
        self.check_rules(role, &setup.tools)?;
        let first = State { messages: History::of(&[from_user(&task)])?, ..State::default() };
        let conversation = Conversation { team: &self, model: &role.model, is_main, task: &task, setup };
        cx.loop_("conversation", first).run(|cx, state| conversation.turn(cx, state)).await
    }
}

impl Conversation<'_> {
    async fn turn(&self, cx: Context, mut state: State) -> Result<Flow<State, String>> {
        let messages = state.messages.to_vec()?;
        // A paused reply must stay the last message until it has been continued.
        if paused_part(self.setup.api, &messages).is_empty() {
            // What is left after this must hold one more reply and its answers, and then the summary.
            let room = (self.model.context / 4 * 3).saturating_sub(2 * self.model.max_tokens);
            if state.tokens > room && has_work(&messages) {
                return state.restarted(self.summarise(&cx, &state.messages).await?).map(Flow::Continue);
            }
            if self.team.file.workspace.is_some() {
                self.locate_workspace(&cx, &mut state).await?;
            }
        }
        let purpose = Purpose::Work { fumbles: state.fumbles, container: state.container.as_deref() };
        let Heard::Reply(reply) = self.ask(&cx, &state.messages, purpose).await? else {
            return state.restarted(self.summarise_in_pieces(&cx, &state.messages).await?).map(Flow::Continue);
        };
        let Reply { message, text, calls, tokens, is_paused, container } = reply;
        state.container = container.or(state.container).filter(|_| is_paused);
        if is_paused {
            state.messages.push(&message)?;
            return Ok(Flow::Continue(State { tokens, ..state }));
        }
        if calls.is_empty() {
            return Ok(Flow::Done(text));
        }
        let (tools, workspace) = (&self.setup.tools, state.workspace.as_deref());
        let answers = cx
            .map("tools", calls.clone(), CALLS_AT_ONCE, |cx, call| self.team.answer(cx, call, tools, workspace))
            .await?;
        let share = self.model.context / 5 * BYTES_PER_TOKEN / calls.len() as u64;
        let answers = self
            .setup
            .api
            .answers(calls.iter().zip(answers.into_iter().map(|answer| shortened(answer, share as usize))));
        state.tokens =
            tokens.saturating_add(answers.iter().map(|it| it.to_string().len() as u64).sum::<u64>() / BYTES_PER_TOKEN);
        state.fumbles = if calls.iter().any(|call| calls::check(call, tools).is_ok()) { 0 } else { state.fumbles + 1 };
        match message {
            Json::Array(items) => state.messages.extend(&items)?,
            message => state.messages.push(&message)?,
        }
        state.messages.extend(&answers)?;
        if self.is_main {
            let names: Vec<_> = calls.iter().map(|call| call.name.as_str()).collect();
            let note = format!("{:.500}\nCalled {:.500}.", text.trim(), names.join(", ")).trim().to_owned();
            self.report(note).await?;
        }
        Ok(Flow::Continue(state))
    }

    /// The run's own journal has all that a note says, so the work stops only if the record has been given up.
    async fn report(&self, note: String) -> Result<()> {
        let (runtime, id) = &self.team.record;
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
        let locate = |()| async { Ok(self.team.folder().await.display().to_string()) };
        let folder: String = cx.step("workspace", ()).max_repeats(None).run(locate).await?;
        if let Some(old) = state.workspace.replace(folder.clone()).filter(|old| *old != folder) {
            state.messages.push(&from_user(&format!("Your files are now in {folder}. Do not use {old} any more.")))?;
        }
        Ok(())
    }
}

impl State {
    fn restarted(&self, summary: Json) -> Result<Self> {
        let messages = History::of(&[summary])?;
        Ok(Self { messages, workspace: self.workspace.clone(), fumbles: self.fumbles, ..Self::default() })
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
