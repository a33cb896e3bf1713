//! Workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use onceward::{Agent, Context, Result, Run, Runtime, Status};
use tokio::sync::Notify;

async fn until(run: &Run, status: Status) {
    let reached = async {
        while run.describe().await.expect("the run can be read").status != status {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), reached).await.expect("the run gets there");
}

async fn divide(cx: Context, by: u32, calls: Arc<AtomicU32>) -> Result<u32> {
    let total: u32 = cx.ask("total", (), None).await?;
    calls.fetch_add(1, Ordering::SeqCst);
    Ok(total / by)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_takes_its_queue_and_holds_a_run_that_panics() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = Runtime::open(&folder.path().join("store").display().to_string()).await.unwrap();
    let calls = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&calls);
    let agent = Agent::new("divide", move |cx, by| divide(cx, by, Arc::clone(&counted)));
    let elsewhere = runtime.start("elsewhere", &agent, 1).await.unwrap();
    let agent = agent.queue("sums");
    let (good, bad) = (runtime.start("good", &agent, 4).await.unwrap(), runtime.start("bad", &agent, 0).await.unwrap());
    let test = async {
        for run in [&bad, &good] {
            until(run, Status::Waiting).await;
            run.answer(&run.describe().await.unwrap().waits[0].id, 12).await.unwrap();
        }
        until(&good, Status::Completed).await;
        until(&bad, Status::Waiting).await;
    };
    runtime.worker().agent(agent).run_until(test).await.unwrap();
    assert_eq!((good.result::<u32>().await, calls.load(Ordering::SeqCst)), (Ok(3), 2));
    assert!(bad.describe().await.unwrap().waits[0].reason().contains("panicked: attempt to divide by zero"));
    assert!(elsewhere.describe().await.unwrap().unattended);
}

#[tokio::test]
async fn a_drain_records_the_step_that_is_executing_and_begins_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = Runtime::open(&folder.path().join("store").display().to_string()).await.unwrap();
    let (begun, calls) = (Arc::new(Notify::new()), Arc::new(AtomicU32::new(0)));
    let shared = (Arc::clone(&begun), Arc::clone(&calls));
    let agent = Agent::new("two steps", move |cx: Context, ()| {
        let (begun, calls) = shared.clone();
        async move {
            for number in 0..2 {
                let work = |_| async {
                    calls.fetch_add(1, Ordering::SeqCst);
                    begun.notify_one();
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    Ok(())
                };
                cx.step("work", number).run(work).await?;
            }
            Ok(())
        }
    });
    let run = runtime.start("r", &agent, ()).await.unwrap();
    runtime.worker().agent(agent.clone()).run_until(begun.notified()).await.unwrap();
    assert_eq!((run.describe().await.unwrap().status, calls.load(Ordering::SeqCst)), (Status::Queued, 1));
    runtime.run::<_, (), _, _>("r", &agent, ()).await.unwrap();
    assert_eq!(calls.load(Ordering::SeqCst), 2);
}
