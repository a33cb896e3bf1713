//! Histories.

use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering};

use onceward::{Agent, Context, Error, Flow, History, Result, Runtime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;

async fn open() -> (Runtime, TempDir) {
    let folder = TempDir::new().expect("there is a temporary folder");
    (Runtime::open(&folder.path().join("store").display().to_string()).await.expect("the store opens"), folder)
}

static DECODED: AtomicUsize = AtomicUsize::new(0);

/// It counts how often it is decoded.
#[derive(Debug, PartialEq, Serialize, JsonSchema)]
struct Message(usize);

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DECODED.fetch_add(1, Ordering::Relaxed);
        usize::deserialize(deserializer).map(Self)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct Chat {
    messages: History<Message>,
}

const TURNS: usize = 100;

async fn turn(cx: Context, Chat { mut messages }: Chat) -> Result<Flow<Chat, History<Message>>> {
    if messages.len() == TURNS {
        cx.effect("send", messages.clone()).approval(true).run(|_, _| ready(Ok(()))).await?;
        return Ok(Flow::Done(messages));
    }
    let reply = cx.step("reply", &messages).run(|so_far| ready(Ok(Message(so_far.len())))).await?;
    messages.push(&reply).map(|()| Flow::Continue(Chat { messages }))
}

#[tokio::test]
async fn a_turn_reads_only_the_new_items_and_the_approver_sees_them_all() {
    let (runtime, _folder) = open().await;
    let agent = Agent::new("chat", async |cx: Context, ()| cx.loop_("chat", Chat::default()).run(turn).await);
    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &agent, ()).await else { panic!("it did not wait") };
    assert!(DECODED.load(Ordering::Relaxed) < 10 * TURNS);
    assert_eq!(waits[0].detail["args"], json!((0..TURNS).collect::<Vec<_>>()));

    runtime.get("r").await.unwrap().answer(&waits[0].id, true).await.unwrap();
    let messages = runtime.run("r", &agent, ()).await.unwrap();
    assert_eq!(messages.to_vec().unwrap(), (0..TURNS).map(Message).collect::<Vec<_>>());
    assert_eq!((messages.get(7), messages.get(TURNS)), (Ok(Some(Message(7))), Ok(None)));
}

/// Waits in its first turn, after a step.
async fn counting<S>(cx: Context, first: S, executed: &AtomicUsize) -> Result<serde_json::Value>
where
    S: Serialize + serde::de::DeserializeOwned + JsonSchema + Sync,
{
    let turn = async |cx: Context, state: S| {
        cx.step("count", &state).run(|_| ready(Ok(executed.fetch_add(1, Ordering::Relaxed)))).await?;
        cx.ask::<bool>("go", (), None).await?;
        Ok(Flow::<S, S>::Done(state))
    };
    let state = cx.loop_("count", first).run(turn).await?;
    Ok(json!(state))
}

#[tokio::test]
async fn a_run_that_began_with_a_vec_goes_on_with_a_history() {
    let ((runtime, _folder), executed) = (open().await, AtomicUsize::new(0));
    let old = Agent::new("agent", |cx, ()| counting(cx, vec![1, 2], &executed));
    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &old, ()).await else { panic!("it did not wait") };
    runtime.get("r").await.unwrap().answer(&waits[0].id, true).await.unwrap();

    let new = Agent::new("agent", |cx, ()| counting(cx, History::of(&[1, 2]).unwrap(), &executed));
    assert_eq!((runtime.run("r", &new, ()).await, executed.load(Ordering::Relaxed)), (Ok(json!([1, 2])), 1));
}
