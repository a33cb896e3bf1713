//! Waits, pauses, edits and forks.

use std::sync::Arc;
use std::time::Duration;

use onceward::testing::Harness;
use onceward::{Agent, Approval, Branch, Context, Error, Flow, Moment, Result, Runtime, Seq, Status, Wait, WaitKind};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

const DAY: Duration = Duration::from_secs(86_400);

type World = Arc<Mutex<Vec<String>>>;

async fn open() -> (Runtime, World, TempDir) {
    let folder = TempDir::new().expect("there is a temporary folder");
    let runtime = Runtime::open(&folder.path().join("store").display().to_string()).await.expect("the store opens");
    (runtime, World::default(), folder)
}

fn waits<T: std::fmt::Debug>(outcome: Result<T>) -> Vec<Wait> {
    match outcome {
        Err(Error::Waiting { waits, .. }) => waits,
        other => panic!("the run is not waiting: {other:?}"),
    }
}

async fn act(cx: &Context, world: &World, name: &'static str, what: String, approval: bool) -> Result<()> {
    let world = Arc::clone(world);
    let function = move |_, what| {
        world.lock().push(format!("{name} {what}"));
        async { Ok(()) }
    };
    cx.effect(name, what).approval(approval).run(function).await
}

async fn trip(cx: Context, world: World) -> Result<String> {
    let city: String = cx.ask("city", "Where to?", None).await?;
    act(&cx, &world, "email", "booking".to_owned(), false).await?;
    act(&cx, &world, "book", city.clone(), city == "Tokyo").await?;
    Ok(city)
}

#[tokio::test]
async fn a_question_takes_one_answer_of_its_type_and_an_approval_can_be_denied() {
    let (runtime, world, _folder) = open().await;
    let agent = Agent::new("trip", |cx, ()| trip(cx, world.clone()));
    let question = waits(runtime.run("r", &agent, ()).await).remove(0);
    let run = runtime.get("r").await.unwrap();
    assert!(matches!(run.answer(&question.id, 7).await, Err(Error::Invalid(_))));
    run.answer(&question.id, "Tokyo").await.unwrap();
    assert!(matches!(run.answer(&question.id, "Oslo").await, Err(Error::Conflict(who)) if who.contains("Tokyo")));

    let approval = waits(runtime.run("r", &agent, ()).await).remove(0);
    run.answer(&approval.id, false).await.unwrap();
    assert!(matches!(runtime.run("r", &agent, ()).await, Err(Error::Denied(_))));
    assert_eq!(*world.lock(), ["email booking"]);
}

#[tokio::test]
async fn a_revert_undoes_what_it_can_and_a_fork_repeats_nothing() {
    let (runtime, world, _folder) = open().await;
    let undoing = world.clone();
    let agent = Agent::new("trip", |cx, ()| trip(cx, world.clone())).undo("book", move |cx, city: String, ()| {
        let world = undoing.clone();
        async move { act(&cx, &world, "unbook", city, false).await }
    });
    let question = waits(runtime.run("r", &agent, ()).await).remove(0);
    let run = runtime.get("r").await.unwrap();
    run.answer(&question.id, "Paris").await.unwrap();
    runtime.run("r", &agent, ()).await.unwrap();

    let (fork, rewound) = run.fork("f").at(question.seq).answer("Rome").undoing().live().create().await.unwrap();
    assert_eq!(rewound.left_behind.iter().map(|it| it.undo).collect::<Vec<_>>(), [false, true]);
    assert_eq!(runtime.run("f", &agent, ()).await, Ok("Rome".to_owned()));
    assert_eq!(*world.lock(), ["email booking", "book Paris", "unbook Paris", "book Rome"]);

    let differences = run.diff(None, &fork, None).await.unwrap();
    assert!(differences.iter().any(|it| it.path == "/result" && it.after == Some(json!("Rome"))));
    assert_eq!(run.snapshot(Some(Moment::Seq(question.seq))).await.unwrap().waits, [question]);
    assert_eq!((runtime.replay("r", &agent).await, runtime.replay("f", &agent).await), (Ok(()), Ok(())));
}

async fn adder(cx: Context, step: u32) -> Result<u32> {
    let turn = |cx: Context, sum: u32| async move {
        let next = cx.receive::<Option<u32>>("next", None).await?;
        Ok(next.map_or(Flow::Done(sum), |number| Flow::Continue(sum + number * step)))
    };
    cx.loop_("sum", 0).run(turn).await
}

#[tokio::test]
async fn a_paused_run_is_edited_and_resumed_and_a_replay_finds_changed_code() {
    let (runtime, _, _folder) = open().await;
    let agent = Agent::new("adder", adder);
    let run = runtime.start("r", &agent, 1).await.unwrap();
    run.signal("next", 5, None).await.unwrap();
    assert_eq!(waits(runtime.run("r", &agent, 1).await)[0].kind, WaitKind::Signal);
    run.pause(None).await.unwrap();
    for value in [Some(1), None] {
        run.signal("next", value, None).await.unwrap();
    }
    assert!(matches!(
        run.edit(None, json!([{"op": "replace", "path": "", "value": -1}])).await,
        Err(Error::Invalid(_))
    ));
    run.edit(None, json!([{"op": "replace", "path": "", "value": 100}])).await.unwrap();
    assert_eq!(waits(runtime.run("r", &agent, 1).await)[0].kind, WaitKind::Paused);
    run.resume().await.unwrap();
    assert_eq!(runtime.run("r", &agent, 1).await, Ok(101));

    assert_eq!(runtime.replay("r", &agent).await, Ok(()));
    let doubled = Agent::new("adder", |cx, _: u32| adder(cx, 2));
    assert!(matches!(runtime.replay("r", &doubled).await, Err(Error::Diverged(why)) if why.contains("turn 0")));
}

#[tokio::test]
async fn a_cancelled_run_does_not_run_again() {
    let (runtime, world, _folder) = open().await;
    let agent = Agent::new("trip", |cx, ()| trip(cx, world.clone()));
    let run = runtime.start("r", &agent, ()).await.unwrap();
    run.cancel(Some("a mistake")).await.unwrap();
    assert_eq!(run.describe().await.unwrap().status, Status::Cancelled);
    assert!(matches!(runtime.run("r", &agent, ()).await, Err(Error::Cancelled(why)) if why.contains("a mistake")));
    assert_eq!(run.entries(Seq(0), 10).await.unwrap().len(), 2);
}

#[tokio::test]
async fn the_first_wait_to_end_wins() {
    async fn agent(cx: Context, (): ()) -> Result<(usize, Option<String>)> {
        let message = Branch::new(|cx| async move { cx.receive("message", None).await.map(Some) });
        cx.first(vec![message, Branch::new(|cx| async move { cx.sleep(DAY).await.map(|()| None) })]).await
    }
    for (late, expected) in [(false, (0, Some("hi".to_owned()))), (true, (1, None))] {
        let (mut harness, agent) = (Harness::new().await.unwrap(), Agent::new("agent", agent));
        assert_eq!(waits(harness.run(&agent, ()).await).len(), 2);
        harness.advance(if late { DAY } else { DAY / 2 });
        harness.handle().await.unwrap().signal("message", "hi", None).await.unwrap();
        harness.advance(DAY);
        assert_eq!(harness.run(&agent, ()).await, Ok(expected));
    }
}

#[tokio::test]
async fn a_signal_that_wins_an_inner_race_in_time_wins_the_outer_one_though_nobody_drove_the_run() {
    fn receive(name: &'static str) -> Branch<'static, String> {
        Branch::new(move |cx| async move { cx.receive(name, None).await })
    }
    async fn agent(cx: Context, (): ()) -> Result<String> {
        let either = Branch::new(|cx| async move { Ok(cx.first(vec![receive("yes"), receive("no")]).await?.1) });
        let timeout = Branch::new(|cx| async move { cx.sleep(DAY).await.map(|()| "too late".to_owned()) });
        Ok(cx.first(vec![timeout, either]).await?.1)
    }
    for (delay, expected) in [(DAY / 2, "refused"), (DAY, "too late")] {
        let (mut harness, agent) = (Harness::new().await.unwrap(), Agent::new("agent", agent));
        assert_eq!(waits(harness.run(&agent, ()).await).len(), 3);
        harness.advance(delay);
        harness.handle().await.unwrap().signal("no", "refused", None).await.unwrap();
        harness.advance(DAY);
        assert_eq!(harness.run(&agent, ()).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_harness_crashes_a_run_between_an_effect_and_its_record() {
    let world = World::default();
    let (mut harness, agent) = (Harness::new().await.unwrap(), Agent::new("trip", |cx, ()| trip(cx, world.clone())));
    harness.answer("city", json!("Paris"));
    harness.crash_after("book");
    assert_eq!(harness.run(&agent, ()).await, Err(Error::Stopped));
    assert_eq!(waits(harness.run(&agent, ()).await)[0].kind, WaitKind::Doubt);
    assert_eq!(*world.lock(), ["email booking", "book Paris"]);
}

#[tokio::test]
async fn an_approval_takes_only_its_approvers_and_terms_that_make_sense() {
    let (runtime, _, _folder) = open().await;
    let agent = Agent::new("pay", |cx: Context, approvers: Vec<String>| async move {
        let approval = Approval::always().timeout(DAY).approvers(approvers);
        cx.effect("pay", ()).approval(approval).run(|_, ()| async { Ok(()) }).await
    });
    assert!(
        matches!(runtime.run("nobody", &agent, Vec::new()).await, Err(Error::Invalid(why)) if why.contains("empty"))
    );
    let wait = waits(runtime.run("r", &agent, vec!["ann".to_owned()]).await).remove(0).id;
    let run = runtime.get("r").await.unwrap();
    assert!(matches!(run.answer(&wait, true).await, Err(Error::Forbidden(_))));
    assert!(matches!(run.answering(&wait, true).by("bob").await, Err(Error::Forbidden(_))));
    run.answering(&wait, false).by("ann").reason("too much").await.unwrap();
    assert_eq!(runtime.run("r", &agent, vec!["ann".to_owned()]).await.unwrap_err().denial_reason(), Some("too much"));
}

#[tokio::test]
async fn a_run_that_apologised_is_retried_on_a_persons_word_and_does_not_apologise_twice() {
    let (runtime, world, _folder) = open().await;
    let (world, attempts) = (&world, &Mutex::new(0));
    let agent = Agent::new("book", |cx: Context, ()| async move {
        let book = |()| async {
            *attempts.lock() += 1;
            if *attempts.lock() < 3 { Err(std::io::Error::other("the site is down").into()) } else { Ok(()) }
        };
        let booked = cx.step("book", ()).run(book).await;
        if booked.is_err() {
            act(&cx, world, "email", "sorry".to_owned(), false).await?;
        }
        booked
    });
    for _ in 0..2 {
        assert!(matches!(runtime.run("r", &agent, ()).await, Err(Error::Failed(_))));
        assert_eq!(runtime.get("r").await.unwrap().retry().await.unwrap().left_behind[0].name, "email");
    }
    runtime.run("r", &agent, ()).await.unwrap();
    assert_eq!(*world.lock(), ["email sorry"]);
}
