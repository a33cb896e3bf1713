//! Conversations: what a turn is given, and what a sender reads.

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, LOOK_FOR_WORKERS};
use onceward::operation::{CheckpointView, ReadReply, ReplyStanding, ShowConversation, Start};
use onceward::{Client, Error, Seq};
use onceward_core::RunId;

use crate::history::{Items, outline_of};
use crate::op::{Abort, Op, spawn};
use crate::values::{Task, text};
use crate::worker::Runner;

#[napi(object, object_from_js = false)]
pub struct LeftBehind {
    pub name: String,
    pub args: String,
    pub result: String,
}

#[napi(object, object_from_js = false)]
pub struct Message {
    pub value: String,
    pub unanswered: Vec<String>,
    pub left_behind: Vec<LeftBehind>,
}

impl From<driver::Message> for Message {
    fn from(driver::Message { value, missed }: driver::Message) -> Self {
        let effects = missed.left_behind.into_iter();
        Self {
            value: text(&value),
            unanswered: missed.unanswered.iter().map(text).collect(),
            left_behind: effects
                .map(|it| LeftBehind { args: text(&it.args), result: text(&it.result), name: it.name })
                .collect(),
        }
    }
}

#[napi(object, object_from_js = false)]
pub struct Checkpoint {
    pub state: String,
    pub histories: Vec<Items>,
    pub version: u32,
    pub by_hand: bool,
}

#[napi(object, object_from_js = false)]
pub struct ReplyPage {
    pub chunks: String,
    pub cursor: i64,
    pub standing: String,
    pub is_unattended: bool,
}

#[napi]
pub struct Conversation(pub(crate) Client, pub(crate) RunId);

#[napi]
impl Conversation {
    #[napi]
    pub fn checkpoint<'e>(&self, env: &'e Env) -> Result<Op<'e, Option<Checkpoint>>> {
        let (client, run) = (self.0.clone(), self.1.clone());
        let read = |CheckpointView { state, version, by_hand }| {
            let (state, histories) = outline_of(&state);
            Checkpoint { state, histories, version, by_hand }
        };
        spawn(env, async move { Ok(client.execute(ShowConversation { run }).await?.checkpoint.map(read)) })
    }

    #[napi]
    pub fn runner(&self, task: Task, message: i64) -> Result<Runner> {
        let start = Start::of(self.1.clone(), task.read()?);
        Ok(driver::Runner::for_reply(&self.0, start, Seq(message as u64)).into())
    }

    #[napi]
    pub fn read<'e>(
        &self,
        env: &'e Env,
        message: i64,
        cursor: i64,
        follow: bool,
        drives: bool,
        abort: &Abort,
    ) -> Result<Op<'e, ReplyPage>> {
        let (client, run) = (self.0.clone(), self.1.clone());
        let (message, cursor, follow, drives) = (Seq(message as u64), Some(cursor as u64), Some(follow), Some(drives));
        let reading = async move {
            let page =
                client.read_reply(ReadReply { run, message, cursor, wait: LOOK_FOR_WORKERS, follow, drives }).await?;
            let standing = match page.standing {
                ReplyStanding::Pending => "pending",
                ReplyStanding::Waiting(_) => "waiting",
                ReplyStanding::Ended(_) => "ended",
            };
            Ok(ReplyPage {
                chunks: serde_json::to_string(&page.chunks).map_err(Error::internal)?,
                cursor: page.cursor as i64,
                standing: standing.to_owned(),
                is_unattended: page.is_unattended,
            })
        };
        spawn(env, abort.guard(reading))
    }
}
