//! Children, hand-offs, budgets and streams.

use onceward::{Agent, Budget, Context, Error, Fault, Result, Runtime, WaitKind, emit};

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
