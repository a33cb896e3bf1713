//! The scenarios that every SDK plays. `sdks/scenarios/README.md` describes them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use onceward::{Agent, Branch, Context, Error, Fault, Finding, Flow, Json, Options, Result, Runtime, Wait};
use parking_lot::Mutex;
use serde_json::json;

/// How often each function has executed.
#[derive(Clone, Default)]
struct World(Arc<Mutex<BTreeMap<String, u64>>>);

fn millis(json: &Json) -> Option<Duration> {
    json.as_u64().map(Duration::from_millis)
}

impl World {
    async fn execute(self, name: String, node: Json) -> Result<String, Fault> {
        let number = *self.0.lock().entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        tokio::time::sleep(millis(&node["takes"]).unwrap_or_default()).await;
        match Some(number) <= node["fails"].as_u64() {
            true => Err(std::io::Error::other(format!("{name} failed")).into()),
            false => Ok(format!("{name} {number}")),
        }
    }

    fn child(&self) -> Agent<'static, impl Fn(Context, Json) -> BoxFuture<'static, Result<Json>> + use<>> {
        let world = self.clone();
        Agent::new("child", move |cx, code| world.clone().play(cx, code))
    }

    fn play(self, cx: Context, node: Json) -> BoxFuture<'static, Result<Json>> {
        async move {
            if let Json::Array(nodes) = node {
                let mut results = Vec::new();
                for node in nodes {
                    results.push(self.clone().play(cx.clone(), node).await?);
                }
                return Ok(results.into());
            }
            let (kind, subject) = node.as_object().and_then(|it| it.iter().next()).expect("code has a kind");
            let (name, args) = (subject.as_str().unwrap_or_default(), node["args"].clone());
            let (world, owned_name, declared) = (self.clone(), name.to_owned(), node.clone());
            let execute = move || world.clone().execute(owned_name.clone(), declared.clone());
            let parts = subject.as_array().cloned().unwrap_or_default();
            Ok(match kind.as_str() {
                "step" => {
                    let step = cx.step(name, args).retries(node["retries"].as_u64().unwrap_or(0) as u32);
                    step.backoff(Duration::from_millis(1)).run(|_| execute()).await?.into()
                }
                "effect" => {
                    let mut effect = cx.effect(name, args).approval(node["approval"] == true);
                    if node["keyed"] == true {
                        effect = effect.keyed(Duration::from_secs(3600));
                    }
                    if let Some(key) = node["once"].as_str() {
                        effect = effect.once(key);
                    }
                    effect.backoff(Duration::from_millis(1)).run(move |_, _| execute()).await?.into()
                }
                "ask" => cx.ask(name, (), millis(&node["timeout"])).await?,
                "receive" => cx.receive(name, None).await?,
                "sleep" => cx.sleep(millis(subject).expect("it is a number")).await?.into(),
                "try" => self.play(cx, subject.clone()).await.unwrap_or("caught".into()),
                "map" => {
                    let limit = node["limit"].as_u64().expect("it has a limit") as usize;
                    let item = |cx, index: usize| self.clone().play(cx, parts[index].clone());
                    cx.map("map", (0..parts.len()).collect(), limit, item).await?.into()
                }
                "first" => {
                    let branch =
                        |(code, world): (Json, Self)| Branch::new(move |cx| world.clone().play(cx, code.clone()));
                    json!(cx.first(parts.into_iter().zip(std::iter::repeat(self)).map(branch).collect()).await?)
                }
                "loop" => {
                    let turn = |cx, mut results: Vec<Json>| {
                        let (is_done, next) = (node["turns"] == results.len(), self.clone().play(cx, subject.clone()));
                        async move {
                            if is_done {
                                return Ok(Flow::Done(Json::from(results)));
                            }
                            results.push(next.await?);
                            Ok(Flow::Continue(results))
                        }
                    };
                    cx.loop_("loop", Vec::new()).run(turn).await?
                }
                "child" => cx.spawn(&self.child(), subject.clone()).await?.result(&cx).await?,
                other => panic!("{other} is not code"),
            })
        }
        .boxed()
    }
}

async fn tell(scenario: Json) -> Result<()> {
    let (folder, world) = (tempfile::tempdir().expect("there is room"), World::default());
    let mut options = Options::new(folder.path().join("ledger.db").to_str())?;
    options.grace = Duration::from_millis(500);
    let runtime = Runtime::with(options).await?.knowing(world.child());
    let (mut code, mut waits) = (&scenario["code"], Vec::<Wait>::new());
    for event in scenario["story"].as_array().expect("it has a story") {
        let (kind, subject) = event.as_object().and_then(|it| it.iter().next()).expect("an event has a kind");
        let wait = || &waits.iter().find(|wait| wait.name == *subject).expect("the run has that wait").id;
        let (run, given) = (runtime.get("r").await, event["with"].clone());
        match kind.as_str() {
            "answer" => run?.answer(wait(), given).await?,
            "signal" => drop(run?.signal(subject.as_str().unwrap_or_default(), given, None).await?),
            "settle" if given.is_null() => run?.settle(wait(), Finding::<Json>::NotHappened).await?,
            "settle" => run?.settle(wait(), Finding::Happened(given)).await?,
            "order" if subject == "pause" => run?.pause(None).await?,
            "order" => run?.resume().await?,
            "deploy" => code = subject,
            "pass" => tokio::time::sleep(millis(subject).expect("it is a number")).await,
            "executed" => assert_eq!(json!(*world.0.lock()), *subject, "{}", scenario["name"]),
            _ => {
                let root = Agent::new("root", |cx, ()| world.clone().play(cx, code.clone()));
                let ending = match runtime.run("r", &root, ()).await {
                    Ok(result) => json!({"result": result}),
                    Err(Error::Failed(_)) => json!({"fails": true}),
                    Err(Error::Waiting { waits: now, .. }) => {
                        let mut kinds: Vec<_> = now.iter().map(|wait| wait.kind.to_string()).collect();
                        kinds.sort_unstable();
                        waits = now;
                        json!({"waits": kinds})
                    }
                    Err(error) => return Err(error),
                };
                assert_eq!(ending, *event, "{}", scenario["name"]);
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn every_shared_scenario_comes_out_as_written() {
    let scenarios: Vec<Json> = serde_json::from_str(include_str!("../../../../sdks/scenarios/scenarios.json")).unwrap();
    for some in scenarios.chunks(4) {
        for (scenario, told) in some.iter().zip(join_all(some.iter().cloned().map(tell)).await) {
            assert_eq!(told, Ok(()), "{}", scenario["name"]);
        }
    }
}
