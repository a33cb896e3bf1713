//! Children, hand-offs, budgets and streams.

use std::sync::atomic::{AtomicU64, Ordering};

use onceward::{Agent, Budget, Context, Cost, Error, Fault, Result, Runtime, Usd, WaitKind, emit};

async fn square(cx: Context, number: u64) -> Result<u64> {
    cx.step("square", number).run(async |number| Ok::<_, Fault>(number * number)).await
}

async fn announce(cx: Context, sum: u64) -> Result<u64> {
    let say = async |sum: u64| {
        sum.to_string().chars().try_for_each(emit)?;
        Ok::<_, Fault>(sum)
    };
    cx.step("say", sum).run(say).await
}

async fn plan(cx: Context, count: u64) -> Result<u64> {
    let (mut children, mut sum) = (Vec::new(), 0);
    for number in 1..=count {
        children.push(cx.spawn(&Agent::new("square", square), number).await?);
    }
    for child in children {
        sum += child.result(&cx).await?;
    }
    cx.handoff(&Agent::new("announce", announce), sum).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_swarm_waits_for_a_top_up_and_then_hands_off_to_an_agent_that_streams() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = Runtime::open(&folder.path().join("store").display().to_string()).await.unwrap();
    let runtime = runtime.knowing(Agent::new("square", square)).knowing(Agent::new("announce", announce));
    let calls = |calls| Budget::default().with_calls(calls);
    let planner = Agent::new("plan", plan).budget(calls(2));

    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &planner, 4).await else { panic!("it should wait") };
    assert_eq!(waits.iter().filter(|wait| wait.kind == WaitKind::Budget).count(), 2);
    let run = runtime.get("r").await.unwrap();
    assert_eq!(run.top_up(calls(3)).await.unwrap().spent.calls, 2);

    assert_eq!(runtime.run("r", &planner, 4).await, Ok(30));
    assert_eq!(run.tree(None).await.unwrap().len(), 5);
    let chunks = run.chunks(0, false).await.unwrap();
    assert_eq!(chunks.iter().map(|chunk| chunk.value.text()).collect::<String>(), r#""3""0""#);
    assert_eq!(run.chunks(chunks[0].cursor, false).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn costs_inside_steps_that_are_made_together_stay_within_a_budget() {
    static BILLS: AtomicU64 = AtomicU64::new(0);

    async fn summarise(cx: Context, _: ()) -> Result<()> {
        let complete = async |()| Ok::<_, Fault>(BILLS.fetch_add(30, Ordering::Relaxed));
        let inner =
            async |_: u64| Ok::<_, Fault>(cx.step("complete", ()).cost(Cost::new(Usd::ZERO, 30)).run(complete).await?);
        futures_util::future::try_join_all((0..20).map(|page| cx.step("summarise", page).run(inner))).await.map(drop)
    }

    let folder = tempfile::tempdir().unwrap();
    let runtime = Runtime::open(&folder.path().join("store").display().to_string()).await.unwrap();
    let agent = Agent::new("summarise", summarise).budget(Budget::default().with_tokens(100));
    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &agent, ()).await else { panic!("it should wait") };
    assert_eq!((waits.len(), waits[0].kind, BILLS.load(Ordering::Relaxed)), (1, WaitKind::Budget, 90));
}
