//! Memory across runs. The simulation has concurrent updates.

use std::future::ready;

use onceward::{Agent, Context, Embedder, Error, Result};

use crate::runs::Bench;

#[tokio::test]
async fn a_replay_sees_what_was_first_read_and_an_erasure_lists_the_run() {
    async fn visit(cx: Context, (): ()) -> Result<(Option<String>, u32)> {
        let memory = cx.memory(["customer", "7"]);
        let seen = (memory.get("name").await?, memory.update("visits", |it: Option<u32>| it.unwrap_or(0) + 1).await?);
        cx.receive::<()>("go", None).await.map(|()| seen)
    }
    let (bench, agent) = (Bench::new().await, Agent::new("visit", visit));
    let (runtime, memory) = (&bench.runtime, bench.runtime.memory(["customer", "7"]));
    memory.put("name", "Ada").await.unwrap();
    assert!(matches!(runtime.run("r", &agent, ()).await, Err(Error::Waiting { .. })));
    memory.delete("name").await.unwrap();
    runtime.get("r").await.unwrap().signal("go", (), None).await.unwrap();
    assert_eq!(runtime.run("r", &agent, ()).await, Ok((Some("Ada".to_owned()), 1)));
    assert_eq!(Vec::from_iter(memory.list::<u32>("").await.unwrap()), [("visits".to_owned(), 1)]);

    assert_eq!(memory.erase("they asked").await.unwrap()[0].as_str(), "r");
    assert_eq!(memory.get::<u32>("visits").await, Ok(None));
}

#[tokio::test]
async fn an_update_through_the_runtime_is_refused_inside_a_step() {
    let bench = Bench::new().await;
    let runtime = bench.runtime.clone();
    let agent = Agent::new("tally", move |cx: Context, ()| {
        let runtime = runtime.clone();
        async move {
            let tally = |()| async { Ok(runtime.memory([7]).update("n", |_: Option<u32>| 1).await.is_err()) };
            cx.step("tally", ()).run(tally).await
        }
    });
    assert_eq!(bench.runtime.run("r", &agent, ()).await, Ok(true));
    assert_eq!(bench.runtime.memory([7]).get::<u32>("n").await, Ok(None));
}

#[tokio::test]
async fn misuse_is_refused_and_changes_nothing() {
    let bench = Bench::new().await;
    let (runtime, memory) = (&bench.runtime, bench.runtime.memory([7]));
    memory.put("name", "Ada").await.unwrap();
    let agent = Agent::new("misuse", |cx: Context, ()| async move {
        let in_a_step = |()| async { Ok(cx.memory([7]).put("name", "Bo").await.err().map(|it| it.to_string())) };
        let errors = [
            cx.memory([7]).update("name", |_: Option<u32>| 1).await.err(),
            cx.memory([7]).erase("no").await.err(),
            cx.memory([""; 0]).get::<u32>("name").await.err(),
            runtime.memory([7]).put("name", "Bo").await.err(),
        ];
        let errors = errors.map(|error| error.map(|it| it.to_string()));
        Ok([errors.to_vec(), vec![cx.step("write", ()).run(in_a_step).await?]].concat())
    });
    let causes = ["\"name\" cannot be read", "cannot erase", "from 1 to 16 parts", "Context::memory", "inside a step"];
    for (error, cause) in runtime.run("r", &agent, ()).await.unwrap().into_iter().zip(causes) {
        assert!(error.as_ref().is_some_and(|error| error.contains(cause)), "{error:?} does not say {cause:?}");
    }
    assert_eq!(memory.get("name").await, Ok(Some("Ada".to_owned())));
}

#[tokio::test]
async fn a_search_in_a_run_embeds_each_text_once() {
    let Bench { runtime, world, .. } = &Bench::new().await;
    let embedding = world.clone();
    let embedder = &Embedder::new(move |texts| {
        embedding.note(texts.join(", "));
        ready(Ok(texts.iter().map(|text| vec![text.matches("tea").count() as f32, 1.0]).collect()))
    });
    for (key, note) in [("note/1", "trains"), ("note/2", "green tea"), ("other", "tea")] {
        runtime.memory(["notes"]).put(key, note).await.unwrap();
    }
    let agent = Agent::new("recall", |cx: Context, text: String| async move {
        Ok(cx.memory(["notes"]).search::<String>(&text, "note/", 1, embedder).await?.remove(0).value)
    });
    for text in ["tea", "more tea"] {
        assert_eq!(runtime.run(text, &agent, text.to_owned()).await.unwrap(), "green tea");
    }
    assert_eq!(world.events(), ["trains, green tea, tea", "more tea"]);
}
