//! Conversations. The simulation puts them through crashes; these tests are about what their users are told.

use std::future::ready;

use onceward::{Context, Conversation, Error, Result, Seq, WaitKind, WhenBusy, emit};
use serde_json::json;

use crate::runs::{Bench, World};

type Chat = Conversation<Vec<String>, String, String>;

/// A message is a list of orders: `pay-N`, `ask` or `fail`. The reply says what the turn was told.
async fn turn(cx: Context, world: World, mut said: Vec<String>, text: String) -> Result<(Vec<String>, String)> {
    cx.step("speak", text.clone()).run(|text| async move { Ok(emit(text)?) }).await?;
    for order in text.split(' ') {
        let world = world.clone();
        match order {
            "ask" => cx.ask("go on", "Shall I?", None).await?,
            "fail" => return Err(Error::Invalid("it was told to".to_owned())),
            _ if order.starts_with("pay") => {
                let _: usize = cx.effect("pay", order.to_owned()).run(move |_, it| ready(Ok(world.note(it)))).await?;
            }
            _ => {}
        }
    }
    let left_behind: Vec<_> = cx.left_behind()?.into_iter().map(|it| json!([it.name, it.args, it.result])).collect();
    said.push(text);
    Ok((said, json!([cx.unanswered::<String>()?, left_behind]).to_string()))
}

fn chat(world: &World) -> Chat {
    let world = world.clone();
    Conversation::new("chat", move |cx, said, text| turn(cx, world.clone(), said, text))
}

fn wait_kind<T: std::fmt::Debug>(outcome: Result<T>) -> (WaitKind, String) {
    match outcome {
        Err(Error::Waiting { waits, .. }) => (waits[0].kind, waits[0].id.clone()),
        other => panic!("it is not waiting: {other:?}"),
    }
}

#[tokio::test]
async fn a_turn_that_fails_or_is_interrupted_keeps_the_state_and_its_effects_are_not_repeated() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let handle = runtime.conversation("c", &chat(world)).unwrap();
    assert_eq!(handle.state().await.unwrap(), [""; 0]);
    let failed = handle.send("pay-1 fail").await.unwrap();
    assert_eq!(failed.result().await, Err(Error::Invalid("it was told to".to_owned())));
    let asking = handle.send("pay-1 ask").await.unwrap();
    assert_eq!(wait_kind(asking.result().await).0, WaitKind::Question);
    assert!(matches!(handle.send("hello").busy(WhenBusy::Reject).await, Err(Error::Busy(_))));

    let last = handle.send("pay-1").busy(WhenBusy::Interrupt).await.unwrap();
    assert!(matches!(asking.result().await, Err(Error::Cancelled(_))));
    assert_eq!(last.result().await.unwrap(), r#"[["pay-1 fail","pay-1 ask"],[["pay","pay-1",1]]]"#);
    assert_eq!(handle.reply(last.id()).result().await, last.result().await);
    assert_eq!((handle.state().await.unwrap(), world.events()), (vec!["pay-1".to_owned()], vec!["pay-1".to_owned()]));
    runtime.replay_conversation("c", &chat(world)).await.unwrap();

    let changed: Chat = Conversation::new("chat", |_, said, _| ready(Ok((said, String::new()))));
    assert!(matches!(runtime.replay_conversation("c", &changed).await, Err(Error::Diverged(_))));
}

#[tokio::test]
async fn a_key_sends_one_message_and_bad_input_is_refused() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let handle = runtime.conversation("c", &chat(world)).unwrap();
    let first = handle.send("hello").key("k").await.unwrap();
    assert_eq!(handle.send("hello").key("k").await.unwrap().id(), first.id());
    assert!(matches!(handle.send("another").key("k").await, Err(Error::Conflict(_))));
    assert!(matches!(handle.send("hello").key("").await, Err(Error::Invalid(_))));
    assert!(matches!(handle.reply(first.id() + 100).result().await, Err(Error::NotFound(_))));
    first.result().await.unwrap();
    assert_eq!(handle.state().await.unwrap(), ["hello"]);

    let outside = onceward::Agent::new("outside", |cx: Context, ()| ready(cx.unanswered::<String>()));
    assert!(matches!(runtime.run("r", &outside, ()).await, Err(Error::Invalid(why)) if why.contains("outside")));
    let namesake: Chat = Conversation::new("chat", |_, said, text| ready(Ok((said, text))));
    let worker = runtime.worker().conversation(&chat(world)).conversation(&namesake);
    assert!(matches!(worker.run_until(ready(())).await, Err(Error::Invalid(why)) if why.contains("second agent")));
}

#[tokio::test]
async fn a_worker_takes_the_turns_and_each_stream_has_only_its_own_chunks() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let code = chat(world).queue("chats");
    let (handle, (stop, stopping)) = (runtime.conversation("c", &code).unwrap(), tokio::sync::oneshot::channel());
    let replies = [handle.send("pay-1").await.unwrap(), handle.send("pay-2").await.unwrap()];
    let worker = tokio::spawn(runtime.worker().conversation(&code).run_until(stopping));
    // Reading a run's own stream never drives it.
    let run = runtime.get("c").await.unwrap();
    run.chunks(0, true).await.unwrap();
    for (reply, text) in replies.iter().zip(["pay-1", "pay-2"]).rev() {
        let mut stream = reply.stream(0);
        let chunk = stream.next().await.unwrap().unwrap();
        assert_eq!((chunk.value.plain().unwrap(), stream.next().await.unwrap()), (json!(text), None));
        assert_eq!(reply.stream(chunk.cursor).next().await.unwrap(), None);
    }
    stop.send(()).unwrap();
    worker.await.unwrap().unwrap();
    assert_eq!(world.events(), ["pay-1", "pay-2"]);
}

#[tokio::test]
async fn a_stream_that_follows_goes_on_after_an_answer() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let reply = runtime.conversation("c", &chat(world)).unwrap().send("ask pay-1").await.unwrap();
    let (mut stream, mut following) = (reply.stream(0), reply.stream(1).follow());
    assert!(stream.next().await.unwrap().is_some() && stream.next().await.unwrap().is_none());
    let (_, question) = wait_kind(reply.result().await);
    let reader = tokio::spawn(async move { following.next().await });
    runtime.get("c").await.unwrap().answer(&question, ()).await.unwrap();
    assert_eq!((reader.await.unwrap().unwrap(), world.events()), (None, vec!["pay-1".to_owned()]));
}

#[tokio::test]
async fn a_new_version_upgrades_the_state_and_waits_for_other_code_if_it_cannot() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    runtime.conversation("c", &chat(world)).unwrap().send("hello").await.unwrap().result().await.unwrap();
    let counting = Conversation::new("chat", |_, count: usize, _: String| ready(Ok((count + 1, count + 1))));
    let broken = counting.clone().version(2, |_, _| Err(Error::Invalid("not written yet".to_owned())));
    let broken = runtime.conversation("c", &broken).unwrap();
    let reply = broken.send("again").await.unwrap();
    assert_eq!(wait_kind(reply.result().await).0, WaitKind::Diverged);
    assert!(matches!(broken.state().await, Err(Error::Invalid(why)) if why.contains("not written yet")));

    let mended = counting.version(2, |old, _| Ok(old.as_array().map_or(0, Vec::len)));
    let mended = runtime.conversation("c", &mended).unwrap();
    assert_eq!((mended.state().await, mended.reply(reply.id()).result().await), (Ok(1), Ok(2)));
}

#[tokio::test]
async fn a_fork_at_any_entry_goes_on_and_repeats_no_effect() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let handle = runtime.conversation("c", &chat(world)).unwrap();
    for text in ["pay-1 fail", "pay-1"] {
        handle.send(text).await.unwrap().result().await.ok();
    }
    let run = runtime.get("c").await.unwrap();
    for entry in run.entries(Seq(0), usize::MAX).await.unwrap() {
        let id = format!("fork-{}", entry.seq);
        run.fork(&id).at(entry.seq).live().create().await.unwrap();
        let reply = runtime.conversation(&id, &chat(world)).unwrap().send("hello").await.unwrap();
        assert!(reply.result().await.is_ok(), "after {}: {:?}", entry.kind(), reply.result().await);
        assert_eq!(world.events(), ["pay-1"], "after {}", entry.kind());
    }
}
