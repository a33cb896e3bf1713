//! What a turn that fails, an edit or a retry leaves behind: effects, writes to memory, signals and chunks.

use std::future::ready;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use onceward::{Agent, Branch, Context, Conversation, ConversationHandle, Error, Flow, Result, Seq, emit};
use serde_json::json;

use crate::runs::{Bench, World};

/// The state says whether a person has edited it since the last turn that completed.
type Chat = ConversationHandle<bool, String, Vec<String>>;

async fn pay(cx: &Context, world: &World, order: &str) -> Result<usize> {
    let world = world.clone();
    cx.effect("pay", order.to_owned()).run(move |_, order| ready(Ok(world.note(order)))).await
}

fn broken<T>() -> Result<T> {
    Err(Error::Invalid("it broke".to_owned()))
}

async fn obey(cx: &Context, world: &World, order: &str) -> Result<String> {
    let memory = cx.memory(["n"]);
    Ok(match order.split_once('=').unwrap_or((order, "")) {
        ("pay", order) => pay(cx, world, order).await?.to_string(),
        ("race", order) => {
            let pays = Branch::new(|cx| async move {
                pay(&cx, world, order).await?;
                cx.receive("never", None).await
            });
            let raises =
                Branch::new(|cx| async move { cx.sleep(Duration::from_millis(200)).await.and(broken::<()>()) });
            cx.first(vec![pays, raises]).await?.0.to_string()
        }
        ("item", order) => {
            let item = |cx: Context, order| async move { pay(&cx, world, order).await.and(broken::<String>()) };
            cx.map("each", vec![order], 1, item).await?.concat()
        }
        ("put", text) => memory.put("key", text).await.map(|()| String::new())?,
        ("add", text) => memory.update("key", |old: Option<String>| old.unwrap_or_default() + text).await?,
        ("receive", name) => cx.receive(name, None).await?,
        ("each", name) => {
            cx.map("each", vec![name], 1, |cx, it| async move { cx.receive::<String>(it, None).await }).await?.concat()
        }
        ("say", text) => {
            let plan: String = cx.step("plan", text.to_owned()).run(|text| ready(Ok(text))).await?;
            cx.step("say", plan).run(|text| async move { Ok(emit(&text).map(|()| text)?) }).await?
        }
        ("left", _) => cx.left_behind()?.len().to_string(),
        ("fail", _) => broken()?,
        _ => String::new(),
    })
}

/// A message is a list of orders. In an edited state, `fragile` fails its turn, and `idle` ends it.
fn code(world: &World) -> Conversation<bool, String, Vec<String>> {
    let world = world.clone();
    Conversation::new("chat", move |cx, is_edited: bool, text: String| {
        let world = world.clone();
        async move {
            let mut results = Vec::new();
            for order in text.split(' ') {
                match order {
                    "fragile" if is_edited => return broken(),
                    "idle" if is_edited => break,
                    _ => results.push(obey(&cx, &world, order).await?),
                }
            }
            Ok((false, results))
        }
    })
}

fn chat(bench: &Bench) -> Chat {
    bench.runtime.conversation("c", &code(&bench.world)).expect("the id is valid")
}

async fn say(chat: &Chat, text: &str) -> Result<Vec<String>> {
    chat.send(text).await?.result().await
}

/// Replaces what the first entry of this kind holds.
async fn edit(bench: &Bench, kind: &str, value: serde_json::Value) {
    let run = bench.runtime.get("c").await.expect("it has started");
    let at = run
        .entries(Seq(0), 1_000)
        .await
        .expect("it can be read")
        .iter()
        .find(|it| it.kind() == kind)
        .expect("it has such an entry")
        .seq;
    run.edit(Some(at), json!([{"op": "replace", "path": "", "value": value}])).await.expect("it can be edited");
}

#[tokio::test]
async fn an_effect_in_a_race_whose_winner_raised_or_in_an_item_that_never_ended_is_left_behind() {
    for failing in ["race=1", "item=1"] {
        let bench = Bench::new().await;
        assert_eq!(say(&chat(&bench), failing).await, broken());
        assert_eq!(say(&chat(&bench), "left pay=1").await.unwrap(), ["1", "1"]);
        assert_eq!(bench.world.events(), ["1"]);
    }
}

#[tokio::test]
async fn an_update_that_was_left_behind_is_made_again_only_if_its_run_has_overwritten_it() {
    let bench = Bench::new().await;
    let (chat, memory) = (chat(&bench), bench.runtime.memory(["n"]));
    assert_eq!(say(&chat, "put=a add=b fail").await, broken());
    assert_eq!(say(&chat, "put=a add=b").await.unwrap(), ["", "ab"]);
    assert_eq!(memory.get("key").await, Ok(Some("ab".to_owned())));
    assert_eq!(say(&chat, "add=c add=d fail").await, broken());
    assert_eq!(say(&chat, "add=c add=d").await.unwrap(), ["abc", "abcd"]);
    assert_eq!(memory.get("key").await, Ok(Some("abcd".to_owned())));
}

#[tokio::test]
async fn what_an_edit_left_behind_does_not_stand_for_the_calls_of_much_later_turns() {
    let bench = Bench::new().await;
    let chat = chat(&bench);
    say(&chat, "nothing").await.unwrap();
    say(&chat, "idle put=fr pay=1").await.unwrap();
    edit(&bench, "loop.checkpoint", json!(true)).await;
    for text in ["nothing", "put=de", "put=fr pay=1"] {
        say(&chat, text).await.unwrap();
    }
    assert_eq!(bench.runtime.memory(["n"]).get("key").await, Ok(Some("fr".to_owned())));
    assert_eq!(bench.world.events(), ["1", "1"]);
}

#[tokio::test]
async fn what_an_edit_left_behind_is_still_guarded_after_its_turn_fails() {
    let bench = Bench::new().await;
    let chat = chat(&bench);
    say(&chat, "nothing").await.unwrap();
    assert!(matches!(say(&chat, "fragile pay=1 receive=never").await, Err(Error::Waiting { .. })));
    edit(&bench, "loop.checkpoint", json!(true)).await;
    let reply = chat.send("left pay=#1").await.unwrap();
    let Err(Error::Waiting { waits, .. }) = reply.result().await else { panic!("it needs approval") };
    assert_eq!(bench.world.events(), ["1"]);
    bench.runtime.get("c").await.unwrap().answer(&waits[0].id, true).await.unwrap();
    assert_eq!(reply.result().await.unwrap(), ["1", "2"]);
}

#[tokio::test]
async fn a_turn_that_does_not_complete_gives_its_signals_back() {
    let bench = Bench::new().await;
    let chat = chat(&bench);
    chat.open().await.unwrap();
    for name in ["a", "b"] {
        bench.runtime.get("c").await.unwrap().signal(name, name, None).await.unwrap();
    }
    assert_eq!(say(&chat, "receive=a each=b fail").await, broken());
    assert!(matches!(say(&chat, "receive=a each=b receive=never").await, Err(Error::Waiting { .. })));
    let reply = chat.send("receive=a each=b").busy(onceward::WhenBusy::Interrupt).await.unwrap();
    assert_eq!(reply.result().await.unwrap(), ["a", "b"]);
    assert!(matches!(say(&chat, "receive=a").await, Err(Error::Waiting { .. })));
    bench.runtime.replay_conversation("c", &code(&bench.world)).await.unwrap();
}

#[tokio::test]
async fn a_turn_cannot_take_the_next_message_for_itself() {
    let bench = Bench::new().await;
    let chat = chat(&bench);
    let (greedy, next) = (chat.send("receive=onceward.message").await.unwrap(), chat.send("say=hello").await.unwrap());
    assert!(matches!(greedy.result().await, Err(Error::Invalid(why)) if why.contains("onceward.message")));
    assert_eq!(next.result().await.unwrap(), ["hello"]);
}

#[tokio::test]
async fn after_an_edit_inside_a_turn_its_stream_has_the_new_text_in_place_of_the_old() {
    let bench = Bench::new().await;
    let chat = chat(&bench);
    let (first, second) = (chat.send("say=a").await.unwrap(), chat.send("say=b").await.unwrap());
    second.result().await.unwrap();
    edit(&bench, "step.completed", json!("edited")).await;
    for (reply, text) in [(first, "edited"), (second, "b")] {
        let (mut stream, mut standing) = (reply.stream(0), Vec::<onceward::views::Chunk>::new());
        while let Some(chunk) = stream.next().await.unwrap() {
            standing.retain(|it| !chunk.superseded || it.call != chunk.call);
            standing.extend((!chunk.superseded).then_some(chunk));
        }
        assert_eq!(Vec::from_iter(standing.iter().map(|chunk| chunk.value.plain().unwrap())), [text]);
    }
}

#[tokio::test]
async fn a_retry_does_not_go_back_over_a_loop_to_an_earlier_effect() {
    let (bench, has_bug) = (Bench::new().await, &AtomicBool::new(true));
    let world = &bench.world;
    let agent = Agent::new("agent", |cx: Context, ()| async move {
        pay(&cx, world, "welcome").await?;
        let turn = |cx: Context, turn: u32| async move {
            if turn == 2 {
                return if has_bug.swap(false, Ordering::SeqCst) { broken() } else { Ok(Flow::Done(())) };
            }
            cx.step("think", ()).run(|()| ready(Ok(world.note("think")))).await?;
            Ok(Flow::Continue(turn + 1))
        };
        cx.loop_("turns", 0).run(turn).await
    });
    assert_eq!(bench.runtime.run("r", &agent, ()).await, broken());
    assert!(bench.runtime.get("r").await.unwrap().retry().await.unwrap().left_behind.is_empty());
    bench.runtime.run("r", &agent, ()).await.unwrap();
    assert_eq!(world.events(), ["welcome", "think", "think"]);
}
