//! Results that must not depend on how fast the machine is, or on which tasks were awaited.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use onceward::{Agent, Context, Error, Options, Result, Runtime, WaitKind};
use tempfile::TempDir;
use tokio::time::sleep;

async fn runtime() -> (Runtime, TempDir) {
    let folder = tempfile::tempdir().expect("there is room");
    let mut options = Options::new(folder.path().join("ledger.db").to_str()).expect("the settings are valid");
    options.grace = Duration::from_millis(100);
    (Runtime::with(options).await.expect("the store opens"), folder)
}

async fn nap(cx: &Context, name: &str, ms: u64) -> Result<String> {
    cx.step(name, ()).run(async |()| Ok((sleep(Duration::from_millis(ms)).await, name.to_owned()).1)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_that_is_slower_than_the_grace_is_tried_again_and_keeps_its_order() {
    let ((runtime, _folder), delay) = (runtime().await, AtomicU64::new(0));
    let agent = Agent::new("race", async |cx: Context, ()| {
        let hare = async {
            sleep(Duration::from_millis(delay.load(Ordering::SeqCst))).await;
            nap(&cx, "hare", 0).await
        };
        let order = parking_lot::Mutex::new(Vec::new());
        let arrive = |name: Result<String>| name.map(|name| order.lock().push(name));
        tokio::try_join!(async { arrive(hare.await) }, async { arrive(nap(&cx, "tortoise", 1000).await) })?;
        cx.receive::<()>("go", None).await?;
        Ok(order.into_inner())
    });
    assert!(matches!(runtime.run("r", &agent, ()).await, Err(Error::Waiting { .. })));
    runtime.get("r").await.unwrap().signal("go", (), None).await.unwrap();

    delay.store(700, Ordering::SeqCst);
    let mut tries = 0;
    let order = loop {
        match runtime.run("r", &agent, ()).await {
            Err(Error::Waiting { waits, .. }) => {
                tries += 1;
                assert_eq!((waits[0].kind, waits[0].detail["tries"].as_u64()), (WaitKind::Diverged, Some(tries)));
            }
            ended => break ended.unwrap(),
        }
    };
    assert_eq!(order, ["hare", "tortoise"]);
    assert!(tries > 0, "the replay was meant to outlast its first grace");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_calls_of_a_task_that_nobody_awaits_are_all_made() {
    let ((runtime, _folder), sent) = (runtime().await, Arc::new(AtomicU64::new(0)));
    let agent = Agent::new("mailer", async |cx: Context, ()| {
        let sent = Arc::clone(&sent);
        tokio::spawn(async move {
            nap(&cx, "look", 50).await?;
            let send = move |_, ()| std::future::ready(Ok(sent.fetch_add(1, Ordering::SeqCst)));
            cx.effect("mail", ()).approval(true).run(send).await
        });
        Ok(())
    });
    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &agent, ()).await else { panic!("it should wait") };
    runtime.get("r").await.unwrap().answer(&waits[0].id, true).await.unwrap();
    assert_eq!((runtime.run("r", &agent, ()).await, sent.load(Ordering::SeqCst)), (Ok(()), 1));
}

/// Waits for approval, and then counts a payment.
async fn pay(cx: &Context, paid: &Arc<AtomicU64>) -> Result<u64> {
    let paid = Arc::clone(paid);
    cx.effect("pay", ())
        .approval(true)
        .run(move |_, ()| std::future::ready(Ok(paid.fetch_add(1, Ordering::SeqCst))))
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tokio_timeout_round_a_wait_is_refused_before_anybody_is_asked() {
    let ((runtime, _folder), paid) = (runtime().await, Arc::default());
    let agent = Agent::new("payer", async |cx: Context, what: String| {
        let waiting = async {
            match what.as_str() {
                "approval" => pay(&cx, &paid).await,
                "question" => cx.ask("how much", (), None).await,
                _ => cx.map("each", vec![()], 1, async |cx, ()| pay(&cx, &paid).await).await.map(|all| all[0]),
            }
        };
        tokio::time::timeout(Duration::from_secs(1), waiting).await.unwrap_or(Ok(0))
    });
    let refuses = async |what: &str| {
        let error = runtime.run(what, &agent, what.to_owned()).await.unwrap_err();
        assert!(matches!(&error, Error::Invalid(why) if why.contains("cx.first")), "{what}: {error}");
    };
    tokio::join!(refuses("approval"), refuses("question"), refuses("item"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_may_be_joined_with_steps_and_with_other_work_that_ends() {
    let ((runtime, _folder), paid) = (runtime().await, Arc::default());
    let agent = Agent::new("payer", async |cx: Context, ()| {
        let (paid, napped, ()) = tokio::join!(pay(&cx, &paid), nap(&cx, "look", 50), sleep(Duration::from_millis(30)));
        Ok((paid?, napped?))
    });
    let Err(Error::Waiting { waits, .. }) = runtime.run("r", &agent, ()).await else { panic!("it should wait") };
    runtime.get("r").await.unwrap().answer(&waits[0].id, true).await.unwrap();
    assert_eq!((runtime.run("r", &agent, ()).await, paid.load(Ordering::SeqCst)), (Ok((0, "look".to_owned())), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_runs_itself_is_refused() {
    let (runtime, _folder) = runtime().await;
    let inner = Agent::new("selfish", async |_: Context, ()| Ok(()));
    let outer = Agent::new("selfish", async |_: Context, ()| runtime.run("r", &inner, ()).await);
    let error = runtime.run("r", &outer, ()).await.unwrap_err();
    assert!(error.to_string().contains("from inside itself"), "{error}");
}
