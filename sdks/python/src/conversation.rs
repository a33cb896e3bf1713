//! Conversations, as their senders see them.

use onceward::browser::{Chat, respond};
use onceward::driver::{self, LOOK_FOR_WORKERS};
use onceward::operation::{
    CheckpointView, OpenConversation, Opening, ReadReply, ReplyStanding, SendMessage, ShowConversation,
};
use onceward::{Client, Error, Result, Seq};
use onceward_core::RunId;
use onceward_core::run::WhenBusy;
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::op::{Op, Shared};
use crate::store::{Store, chunk_fields};
use crate::values::{Task, Value, raise};
use crate::worker::Runner;

#[pyclass(frozen)]
pub(crate) struct Conversation(Shared<(Client, RunId, Opening)>);

fn when_busy(word: &str) -> Result<WhenBusy> {
    word.parse()
        .map_err(|_| Error::Invalid(format!(r#"busy must be "queue", "interrupt" or "reject"; it is {word:?}"#)))
}

#[pymethods]
impl Conversation {
    #[new]
    fn new(store: &Store, run: &str, task: Task, busy: &str, schema: Value) -> PyResult<Self> {
        let (client, tasks): (_, Handle) = (store.client()?.clone(), store.tasks.clone());
        let opening = Opening { task: task.0, busy: when_busy(busy).map_err(raise)?, schema: schema.0 };
        let run = client.run_id(run).map_err(raise)?;
        Ok(Self(Shared::new((client, run, opening), tasks)))
    }

    fn open(&self) -> PyResult<Op> {
        self.0.op(|it| async move { it.0.execute(OpenConversation { run: it.1.clone(), opening: it.2.clone() }).await })
    }

    fn send(&self, message: Value, key: Option<String>, busy: Option<&str>) -> PyResult<Op> {
        let busy = busy.map(when_busy).transpose().map_err(raise)?;
        self.0.op(|it| async move {
            let (client, run, opening) = (*it).clone();
            let request = SendMessage { run, opening: Some(opening), message: message.0, key, busy };
            Ok(client.execute(request).await?.seq.0)
        })
    }

    fn respond(&self, protocol: &str, body: Option<&[u8]>, by: Option<String>) -> PyResult<Op> {
        let (protocol, body, tasks) = (protocol.parse().map_err(raise)?, body.map(Vec::from), self.0.tasks.clone());
        self.0.op(|it| async move {
            let chat = Chat::of(&it.0, it.1.clone(), it.2.clone(), by);
            Ok(crate::browser::fields(respond(chat, protocol, body.as_deref()).await?, tasks))
        })
    }

    fn checkpoint(&self) -> PyResult<Op> {
        self.0.op(|it| async move {
            let checkpoint = it.0.execute(ShowConversation { run: it.1.clone() }).await?.checkpoint;
            Ok(checkpoint.map(|CheckpointView { state, version, by_hand }| (Value(state), version, by_hand)))
        })
    }

    fn runner(&self, message: u64) -> PyResult<Runner> {
        let (client, run, opening) = &**self.0.get()?;
        let start = onceward::operation::Start::of(run.clone(), opening.task.clone());
        Ok(Runner(Shared::new(driver::Runner::for_reply(client, start, Seq(message)), self.0.tasks.clone())))
    }

    fn read(&self, message: u64, cursor: u64, follow: bool, drives: bool) -> PyResult<Op> {
        self.0.op(|it| async move {
            let (run, message, cursor) = (it.1.clone(), Seq(message), Some(cursor));
            let request =
                ReadReply { run, message, cursor, wait: LOOK_FOR_WORKERS, follow: Some(follow), drives: Some(drives) };
            let page = it.0.read_reply(request).await?;
            let standing = match page.standing {
                ReplyStanding::Pending => "pending",
                ReplyStanding::Waiting(_) => "waiting",
                ReplyStanding::Ended(_) => "ended",
            };
            let chunks: Vec<_> = page.chunks.into_iter().map(chunk_fields).collect();
            Ok((chunks, page.cursor, standing, page.is_unattended))
        })
    }
}
