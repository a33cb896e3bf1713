//! Ordinary changes to code and data between two drives of a run.

use std::collections::BTreeMap;
use std::future::ready;

use onceward::{Agent, Budget, Context, Error, Finding, Flow, Result, Seq, WaitKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::runs::{Bench, World, wait_kinds};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
struct Order {
    id: u32,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
struct NewerOrder {
    id: u32,
    #[serde(default)]
    gift: bool,
    note: Option<String>,
}

fn newer(id: u32) -> NewerOrder {
    NewerOrder { id, ..NewerOrder::default() }
}

async fn say_yes<T>(bench: &Bench, parked: Result<T>) {
    let Err(Error::Waiting { waits, .. }) = parked else { panic!("the run does not wait") };
    bench.runtime.get("r").await.expect("it exists").answer(&waits[0].id, true).await.expect("it is answered");
}

async fn journal(bench: &Bench) -> String {
    let entries = bench.runtime.get("r").await.expect("it exists").entries(Seq(0), 100).await.expect("it is read");
    serde_json::to_string(&entries).expect("entries are JSON")
}

#[tokio::test]
async fn a_new_field_with_a_default_lets_an_open_run_go_on() {
    async fn ship<O>(cx: Context, world: World, order: O) -> Result<usize>
    where
        O: Clone + Serialize + for<'a> Deserialize<'a> + JsonSchema + Send + 'static,
    {
        cx.step("weigh", vec![order.clone()]).run(|_| ready(Ok(world.note("weigh")))).await?;
        let turn = |cx: Context, order: O| {
            let world = world.clone();
            async move {
                let ship = cx.effect("ship", order).approval(true);
                ship.run(move |_, _| ready(Ok(world.note("ship")))).await.map(Flow::Done)
            }
        };
        cx.loop_("shipping", order).run(turn).await
    }
    let bench = Bench::new().await;
    let old = Agent::new("ship", |cx, order: Order| ship(cx, bench.world.clone(), order));
    say_yes(&bench, bench.runtime.run("r", &old, Order { id: 7 }).await).await;

    let new = Agent::new("ship", |cx, order: NewerOrder| ship(cx, bench.world.clone(), order));
    let gift = NewerOrder { gift: true, ..newer(7) };
    assert!(matches!(bench.runtime.start("r", &new, gift).await, Err(Error::Conflict(_))));
    bench.runtime.start("r", &new, newer(7)).await.unwrap();
    assert_eq!(bench.runtime.run("r", &new, newer(7)).await, Ok(2));
    assert_eq!(bench.world.events(), ["weigh", "ship"]);
    assert_eq!(bench.runtime.replay("r", &new).await, Ok(()));
}

#[tokio::test]
async fn a_new_field_does_not_repeat_an_effect_under_its_business_key_or_in_a_fork() {
    async fn pay<O: Clone + Serialize + Send + 'static>(
        cx: Context,
        world: World,
        order: O,
        once: bool,
    ) -> Result<usize> {
        let effect = cx.effect("pay", order);
        let effect = if once { effect.once("pay:7") } else { effect };
        effect.run(move |_, _| ready(Ok(world.note("pay")))).await
    }
    for once in [true, false] {
        let bench = Bench::new().await;
        assert_eq!(bench.run(|cx, world| pay(cx, world, Order { id: 7 }, once)).await, Ok(1));
        if !once {
            bench.runtime.get("r").await.unwrap().fork("again").at(Seq(0)).live().create().await.unwrap();
        }
        let new = Agent::new("agent", |cx, ()| pay(cx, bench.world.clone(), newer(7), once));
        assert_eq!(bench.runtime.run("again", &new, ()).await, Ok(1));
        assert_eq!(bench.world.events(), ["pay"]);
    }
}

#[tokio::test]
async fn a_map_with_one_more_entry_is_another_call() {
    async fn agent(cx: Context, stock: BTreeMap<&'static str, u32>) -> Result<bool> {
        cx.step("count", stock).run(|stock| ready(Ok(stock.len()))).await?;
        cx.ask("go on", (), None).await
    }
    let bench = Bench::new().await;
    say_yes(&bench, bench.run(|cx, _| agent(cx, [("a", 1)].into())).await).await;
    assert_eq!(wait_kinds(bench.run(|cx, _| agent(cx, [("a", 1), ("b", 0)].into())).await), [WaitKind::Diverged]);
}

#[tokio::test]
async fn a_zero_that_is_given_is_not_taken_for_a_field_that_was_left_out() {
    #[derive(Serialize)]
    struct Refund {
        #[serde(skip_serializing_if = "Option::is_none")]
        cents: Option<u32>,
    }
    let (bench, agent) = (Bench::new().await, Agent::new("refund", |_, _: Refund| ready(Ok::<_, Error>(()))));
    bench.runtime.start("r", &agent, Refund { cents: None }).await.unwrap();
    assert!(matches!(bench.runtime.start("r", &agent, Refund { cents: Some(0) }).await, Err(Error::Conflict(_))));
}

struct Crm;
struct Billing;

impl Crm {
    async fn get(cx: &Context) -> Result<String> {
        cx.step("get", 7).run(|_| ready(Ok("from the CRM".to_owned()))).await
    }
}

impl Billing {
    async fn get(cx: &Context) -> Result<String> {
        cx.step("get", 7).run(|_| ready(Ok("from billing".to_owned()))).await
    }
}

#[tokio::test]
async fn steps_of_one_name_keep_their_own_results_when_they_are_reordered() {
    let bench = Bench::new().await;
    let old = |cx: Context, _| async move {
        let _ = (Crm::get(&cx).await?, Billing::get(&cx).await?);
        cx.ask::<bool>("go on", (), None).await
    };
    say_yes(&bench, bench.run(old).await).await;
    let new = |cx: Context, _| async move {
        let both = [Billing::get(&cx).await?, Crm::get(&cx).await?];
        cx.ask::<bool>("go on", (), None).await.map(|_| both)
    };
    assert_eq!(bench.run(new).await.unwrap(), ["from billing", "from the CRM"]);
}

#[tokio::test]
async fn a_step_that_has_moved_keeps_its_result_and_a_wrong_guess_at_that_stops_the_run() {
    async fn old(cx: Context, _: World) -> Result<bool> {
        Crm::get(&cx).await?;
        cx.ask("go on", (), None).await
    }
    async fn both(cx: Context, _: World) -> Result<[String; 2]> {
        Ok([Billing::get(&cx).await?, Crm::get(&cx).await?])
    }
    async fn moved(cx: Context, _: World) -> Result<String> {
        let found = Billing::get(&cx).await?;
        cx.ask::<bool>("go on", (), None).await.map(|_| found)
    }
    let bench = Bench::new().await;
    say_yes(&bench, bench.run(old).await).await;
    assert_eq!(wait_kinds(bench.run(both).await), [WaitKind::Diverged]);
    assert_eq!(bench.run(moved).await.unwrap(), "from the CRM");
}

#[tokio::test]
async fn a_worker_refuses_two_agents_of_one_name() {
    let bench = Bench::new().await;
    let worker = bench.runtime.worker().agent(Agent::new("handle", |_, ()| ready(Ok("invoices".to_owned()))));
    let worker = worker.agent(Agent::new("handle", |_, ()| ready(Ok("parcels".to_owned()))));
    assert!(worker.run_until(ready(())).await.unwrap_err().to_string().contains("second agent that is called handle"));
}

#[tokio::test]
async fn the_password_of_a_url_is_compared_and_not_stored() {
    async fn agent(cx: Context, password: &str) -> Result<bool> {
        let url = format!("postgres://shop:{password}@db/orders");
        let refused = |url| ready(Err::<(), _>(std::io::Error::other(format!("cannot reach {url}")).into()));
        cx.step("connect", url).run(refused).await.ok();
        cx.ask("go on", (), None).await
    }
    let bench = Bench::new().await;
    say_yes(&bench, bench.run(|cx, _| agent(cx, "hunter2")).await).await;
    assert_eq!(wait_kinds(bench.run(|cx, _| agent(cx, "hunter3")).await), [WaitKind::Diverged]);
    assert_eq!(bench.run(|cx, _| agent(cx, "hunter2")).await, Ok(true));
    let journal = journal(&bench).await;
    assert!(journal.contains("postgres://shop:***@db/orders") && !journal.contains("hunter"), "{journal}");
}

#[tokio::test]
async fn an_effect_whose_result_cannot_be_recorded_stops_the_run_until_a_person_gives_one_of_its_type() {
    async fn agent(cx: Context, world: World) -> Result<f64> {
        loop {
            let world = world.clone();
            let post = cx.effect("post", ()).keyed(std::time::Duration::MAX);
            if let Ok(rate) = post.run(move |_, ()| ready(Ok(world.note("post") as f64 / 0.0))).await {
                return Ok(rate);
            }
            tokio::task::yield_now().await;
        }
    }
    let bench = Bench::new().await;
    for _ in 0..2 {
        assert_eq!(wait_kinds(bench.run(agent).await), [WaitKind::Doubt]);
    }
    let run = bench.runtime.get("r").await.unwrap();
    assert!(matches!(run.settle("doubt-2", Finding::<()>::NotHappened).await, Err(Error::Conflict(_))));
    assert!(matches!(run.settle("doubt-2", Finding::Happened("it went through")).await, Err(Error::Invalid(_))));
    run.settle("doubt-2", Finding::Happened(1.5)).await.unwrap();
    assert_eq!((bench.run(agent).await, bench.world.events().len()), (Ok(1.5), 1));
}

#[tokio::test]
async fn a_result_given_by_hand_that_the_agent_cannot_use_can_be_corrected() {
    async fn agent(cx: Context, _: World) -> Result<u32> {
        let lost = |_, ()| ready(Err::<Order, _>(std::io::Error::other("no reply").into()));
        Ok(cx.effect("order", ()).once("order:7").run(lost).await?.id)
    }
    let bench = Bench::new().await;
    assert_eq!(wait_kinds(bench.run(agent).await), [WaitKind::Doubt]);
    let run = bench.runtime.get("r").await.unwrap();
    run.settle("doubt-2", Finding::Happened(serde_json::json!({"id": "seven"}))).await.unwrap();
    assert!(matches!(run.settle("doubt-2", Finding::Happened(Order { id: 8 })).await, Err(Error::Conflict(_))));
    assert!(bench.run(agent).await.unwrap_err().to_string().contains("onceward settle r diverged-2"));
    run.settle("diverged-2", Finding::Happened(Order { id: 7 })).await.unwrap();
    assert_eq!(bench.run(agent).await, Ok(7));
    let again = Agent::new("agent", |cx, ()| agent(cx, World::default()));
    run.fork("fork").at(Seq(0)).create().await.unwrap();
    for id in ["with the same business key", "fork"] {
        assert_eq!(bench.runtime.run(id, &again, ()).await, Ok(7), "{id}");
    }
}

#[tokio::test]
async fn no_name_gets_a_step_round_the_budget() {
    let bench = Bench::new().await;
    let agent = Agent::new("agent", async |cx: Context, ()| {
        for n in 0..5 {
            cx.uuid().await?;
            cx.step("onceward.now", n).run(|n| ready(Ok(bench.world.note(n)))).await?;
        }
        Ok(())
    });
    let mut budget = Budget::default();
    budget.calls = Some(2);
    assert_eq!(wait_kinds(bench.runtime.run("r", &agent.budget(budget), ()).await), [WaitKind::Budget]);
    assert_eq!(bench.world.events(), ["0", "1"]);
}

#[tokio::test]
async fn an_agent_cannot_send_a_signal_in_a_way_that_each_replay_would_repeat() {
    let bench = Bench::new().await;
    let other = bench.runtime.start("other", &Agent::new("idle", |_, ()| ready(Ok::<_, Error>(()))), ()).await.unwrap();
    let refusal = bench.run(async |_, _| other.signal("ping", 1, None).await.map(drop)).await.unwrap_err();
    assert!(refusal.to_string().contains("Context::signal"), "{refusal}");
    other.signal("ping", 2, None).await.unwrap();
    assert_eq!(other.describe().await.unwrap().unread_signals.len(), 1);
}
