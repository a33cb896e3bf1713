//! Steps, effects, maps and loops. An agent is interrupted by dropping its run, as a caller's timeout would.

use std::sync::Arc;
use std::time::Duration;

use onceward::{Agent, Context, Error, Fault, Finding, Flow, Options, Result, Runtime, Status, WaitKind};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::Notify;

/// What happened outside the store.
#[derive(Clone, Default)]
pub(crate) struct World {
    events: Arc<Mutex<Vec<String>>>,
    interrupt: Arc<Notify>,
}

impl World {
    pub(crate) fn note(&self, event: impl ToString) -> usize {
        let mut events = self.events.lock();
        events.push(event.to_string());
        events.len()
    }

    pub(crate) fn events(&self) -> Vec<String> {
        self.events.lock().clone()
    }

    /// Never returns, the first time.
    async fn stop_once(&self) {
        if !self.events().contains(&"stop".to_owned()) {
            self.note("stop");
            self.interrupt.notify_one();
            std::future::pending::<()>().await;
        }
    }
}

pub(crate) struct Bench {
    pub(crate) runtime: Runtime,
    pub(crate) world: World,
    _folder: TempDir,
}

impl Bench {
    pub(crate) async fn new() -> Self {
        let folder = TempDir::new().expect("there is a temporary folder");
        let mut options = Options::new(folder.path().join("store").to_str()).expect("the options are valid");
        options.grace = Duration::from_millis(300);
        Self {
            runtime: Runtime::with(options).await.expect("the store opens"),
            world: World::default(),
            _folder: folder,
        }
    }

    /// Runs the agent until it ends, or until it stops itself.
    pub(crate) async fn run<T, F>(&self, agent: impl Fn(Context, World) -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        let agent = Agent::new("agent", |cx, ()| agent(cx, self.world.clone()));
        tokio::select! {
            result = self.runtime.run("r", &agent, ()) => result,
            () = self.world.interrupt.notified() => Err(Error::Stopped),
        }
    }

    async fn resumed<T, F>(&self, agent: impl Fn(Context, World) -> F + Copy) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        assert_eq!(self.run(agent).await.err(), Some(Error::Stopped));
        self.run(agent).await
    }
}

fn io_error() -> std::io::Error {
    std::io::ErrorKind::TimedOut.into()
}

pub(crate) fn wait_kinds<T>(result: Result<T>) -> Vec<WaitKind> {
    if let Err(Error::Waiting { waits, .. }) = result {
        waits.iter().map(|wait| wait.kind).collect()
    } else {
        Vec::new()
    }
}

#[tokio::test]
async fn recorded_calls_do_not_execute_again() {
    async fn agent(cx: Context, world: World) -> Result<(usize, usize)> {
        let thought = cx.step("think", u64::MAX).run(|_| async { Ok(world.note("think")) }).await?;
        let target = world.clone();
        let paid = cx.effect("pay", thought).run(move |_, _| std::future::ready(Ok(target.note("pay")))).await?;
        world.note(format!("{:?} {} {}", cx.now().await?, cx.uuid().await?, cx.random().await?));
        world.stop_once().await;
        Ok((thought, paid))
    }
    let bench = Bench::new().await;
    assert_eq!(bench.resumed(agent).await, Ok((1, 2)));
    let events = bench.world.events();
    assert_eq!((events.len(), &events[2]), (5, &events[4]));
    assert_eq!(bench.runtime.get("r").await.unwrap().result().await, Ok((1, 2)));
}

#[tokio::test]
async fn a_run_can_move_to_another_thread() {
    async fn agent(cx: Context, count: u32) -> Result<Vec<u32>> {
        let item =
            |cx: Context, n| async move { cx.loop_("loop", n).run(|_, n| async move { Ok(Flow::Done(n * 2)) }).await };
        cx.map("double", (0..count).collect(), 2, item).await
    }
    let bench = Bench::new().await;
    let runtime = bench.runtime.clone();
    let run = tokio::spawn(async move { runtime.run("r", &Agent::new("agent", agent), 3).await });
    assert_eq!(run.await.unwrap(), Ok(vec![0, 2, 4]));
}

#[tokio::test]
async fn an_error_in_an_effect_is_a_doubt_until_a_person_settles_it() {
    async fn agent(cx: Context, world: World) -> Result<String> {
        let pay = move |_, ()| {
            world.note("pay");
            async { Err(io_error().into()) }
        };
        cx.effect("pay", ()).run(pay).await
    }
    let bench = Bench::new().await;
    assert_eq!(wait_kinds(bench.run(agent).await), [WaitKind::Doubt]);
    let run = bench.runtime.get("r").await.unwrap();
    let view = run.describe().await.unwrap();
    assert_eq!(view.status, Status::Waiting);
    run.settle(&view.waits[0].id, Finding::Happened("by hand")).await.unwrap();
    assert_eq!(bench.run(agent).await, Ok("by hand".to_owned()));
    assert_eq!(bench.world.events(), ["pay"]);
}

#[tokio::test]
async fn a_keyed_effect_is_retried_with_its_key_and_then_looked_up() {
    async fn agent(cx: Context, world: World) -> Result<String> {
        let pay = move |key, ()| {
            world.note(key);
            async { Err(io_error().into()) }
        };
        let effect = cx.effect("pay", ()).keyed(Duration::from_secs(3600)).retries(1).backoff(Duration::ZERO);
        effect.lookup(|key, ()| async { Ok(Finding::Happened(key)) }).run(pay).await
    }
    let bench = Bench::new().await;
    let key = bench.run(agent).await.unwrap();
    assert_eq!(bench.world.events(), [key.as_str(); 2]);
}

#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("declined with code {0}")]
struct Declined(u8);

#[tokio::test]
async fn a_declared_failure_replays_with_its_type() {
    async fn agent(cx: Context, world: World) -> Result<Option<Declined>> {
        let paid: Result<()> = cx.effect("pay", ()).run(|_, ()| async { Err(Fault::failed(Declined(51))) }).await;
        world.stop_once().await;
        Ok(paid.err().and_then(|error| Fault::declared(&error)))
    }
    assert_eq!(Bench::new().await.resumed(agent).await, Ok(Some(Declined(51))));
}

#[tokio::test]
async fn running_again_retries_the_failed_steps_of_every_item() {
    async fn agent(cx: Context, world: World) -> Result<Vec<u8>> {
        let world = &world;
        let fetch =
            move |n: u8| async move { if world.note(n) <= 4 && n % 2 == 1 { Err(io_error().into()) } else { Ok(n) } };
        cx.map("fetch", vec![0, 1, 2, 3], 1, |cx, n| async move { cx.step("fetch", n).run(fetch).await }).await
    }
    let bench = Bench::new().await;
    assert!(matches!(bench.run(agent).await, Err(Error::Failed(_))));
    assert_eq!(bench.run(agent).await, Ok(vec![0, 1, 2, 3]));
    assert_eq!(bench.world.events().concat(), "012313");
}

#[tokio::test]
async fn the_loser_of_a_select_loses_again_without_executing() {
    async fn agent(cx: Context, world: World) -> Result<u8> {
        let racer = |n: u8| {
            let world = &world;
            cx.step("racer", n).run(move |n| async move {
                if world.note(n) == 1 {
                    std::future::pending::<()>().await;
                }
                Ok(n)
            })
        };
        let winner = tokio::select! { biased; a = racer(0) => a, b = racer(1) => b }?;
        cx.random().await?;
        world.stop_once().await;
        Ok(winner)
    }
    let bench = Bench::new().await;
    assert_eq!(bench.resumed(agent).await, Ok(1));
    assert_eq!(bench.world.events(), ["0", "1", "stop"]);
}

#[tokio::test]
async fn changed_arguments_diverge_unless_the_step_keeps_its_result() {
    async fn ask(cx: Context, world: World, prompt: &str, keep: bool) -> Result<String> {
        let step = cx.step("ask", prompt);
        let reply =
            (if keep { step.keep_on_change() } else { step }).run(|prompt| async { Ok(prompt.to_owned()) }).await;
        world.stop_once().await;
        reply
    }
    let bench = Bench::new().await;
    assert_eq!(bench.run(|cx, world| ask(cx, world, "old", false)).await, Err(Error::Stopped));
    assert_eq!(wait_kinds(bench.run(|cx, world| ask(cx, world, "new", false)).await), [WaitKind::Diverged]);
    assert_eq!(bench.run(|cx, world| ask(cx, world, "new", true)).await, Ok("old".to_owned()));
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Counter {
    #[schemars(range(max = 4))]
    count: u32,
}

#[tokio::test]
async fn a_loop_is_upgraded_at_its_last_checkpoint_and_stores_no_invalid_state() {
    async fn old(cx: Context, world: World) -> Result<()> {
        let world = &world;
        let turn = |_, count: u32| async move {
            if count == 2 {
                world.stop_once().await;
            }
            Ok(Flow::Continue(count + 1))
        };
        cx.loop_("count", 0).run(turn).await
    }
    async fn new(cx: Context, world: World) -> Result<()> {
        let upgrade = |old: onceward::Json, _| Ok(Counter { count: old.as_u64().unwrap_or(0) as u32 });
        let turn = |_, Counter { count }| {
            world.note(count);
            async move { Ok(Flow::Continue(Counter { count: count + 1 })) }
        };
        cx.loop_("count", Counter { count: 0 }).version(2, upgrade).run(turn).await
    }
    let bench = Bench::new().await;
    assert_eq!(bench.run(old).await, Err(Error::Stopped));
    assert!(matches!(bench.run(new).await, Err(Error::Invalid(why)) if why.contains("/count")));
    assert_eq!(bench.world.events(), ["stop", "2", "3", "4"]);
    assert_eq!(bench.runtime.get("r").await.unwrap().describe().await.unwrap().state.unwrap().text(), r#"{"count":4}"#);
}

#[tokio::test]
async fn a_number_that_json_would_lose_is_refused_with_its_path() {
    let agent =
        |cx: Context, _| async move { cx.step("score", ()).run(|()| async { Ok(vec![None, Some(f64::NAN)]) }).await };
    assert!(matches!(Bench::new().await.run(agent).await, Err(Error::Invalid(why)) if why.contains("value[1]")));
}

#[tokio::test]
async fn a_resumed_loop_decides_again_from_what_it_finds() {
    let bench = Bench::new().await;
    let trader = |cx: Context, world: World| async move {
        let turn = |cx: Context, balance: u64| {
            let world = world.clone();
            async move {
                let amount = cx.step("decide", balance).run(|balance| async move { Ok(balance / 2) }).await?;
                world.stop_once().await;
                let order = move |_, amount: u64| std::future::ready(Ok(world.note(amount)));
                cx.effect("order", amount).run(order).await.map(|_| Flow::Done(amount))
            }
        };
        cx.loop_("trade", 100).reconcile(|_| async { Ok(40) }).run(turn).await
    };
    assert_eq!(bench.resumed(trader).await, Ok(20));
    assert_eq!(bench.world.events(), ["stop", "20"]);
}
