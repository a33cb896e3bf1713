//! Corners that random seeds reach only rarely, each as a small story.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select, try_join};
use onceward::{Agent, Context, Error, Fault};
use tokio::time::sleep;

use crate::agent::Code::{self, Ask, First, InOrder, Loop, Map, Pay, Receive, Select, Sleep, Step, Together};
use crate::agent::{Terms, agent};
use crate::world::{Stall, World};
use crate::{Simulation, in_virtual_time, run_id};

const fn ms(span: u64) -> Duration {
    Duration::from_millis(span)
}

/// Tells `story` about the run `r` of `code`, in a calm world. Then the run must finish, and pass its audit.
fn tell(code: Code, story: impl AsyncFnOnce(&Simulation)) {
    let folder = tempfile::tempdir().unwrap();
    in_virtual_time(async {
        let simulation = Simulation {
            world: World::new(0, &folder.path().join("key")),
            code,
            runs: vec![run_id("r")],
            by_workers: false,
        };
        story(&simulation).await;
        let unused = simulation.world.stall_after.lock().take();
        assert!(unused.is_none(), "the commit to hold up never came: {}", simulation.story().await);
        simulation.calm().await;
        simulation.audit().await;
        let complaints = simulation.world.witness.lock().complaints.clone();
        assert_eq!(complaints, [""; 0], "{}", simulation.story().await);
    });
}

impl Simulation {
    async fn go(&self) {
        self.drive(&self.runs[0]).await;
    }

    fn stall(&self, kind: &'static str, stall: Stall) {
        *self.world.stall_after.lock() = Some((kind, stall));
    }

    async fn request_is_sent(&self) {
        while self.world.bank.lock().on_the_way.is_empty() {
            sleep(ms(1)).await;
        }
    }

    async fn help_and_cancel(&self) {
        self.help(&self.runs[0]).await;
        self.in_process(async |runtime, _| runtime.get("r").await?.cancel(None).await).await;
    }
}

#[test]
fn a_process_that_froze_while_syncing_an_intent_does_not_act_on_it() {
    tell(Pay(Terms { lookup: true, ..Terms::default() }), async |it| {
        it.stall("effect.begun", Stall::Frozen(ms(60_000)));
        tokio::join!(biased; it.go(), it.go());
        assert_eq!(it.world.bank.lock().payments.len(), 1);
    });
}

#[test]
fn a_retry_whose_key_ran_out_while_it_was_being_synced_is_not_sent() {
    tell(Pay(Terms { keyed: true, ..Terms::default() }), async |it| {
        it.stall("effect.retried", Stall::Slow(ms(60_000)));
        tokio::select! { biased; () = it.request_is_sent() => it.world.bury(1), () = it.go() => {} }
        it.go().await;
        assert_eq!(it.world.bank.lock().payments.len(), 1);
    });
}

#[test]
fn a_process_that_wakes_to_find_its_business_key_used_gets_the_outcome() {
    tell(Pay(Terms { lookup: true, invoice: Some(1), ..Terms::default() }), async |it| {
        let frozen = it.in_process(async |runtime, process| {
            let agent = agent(process, &it.code);
            let freeze = async {
                it.request_is_sent().await;
                process.freeze(ms(4_500));
                it.go().await;
            };
            tokio::join!(biased; runtime.run::<_, u64, _, _>("r", &agent, ()), freeze).0
        });
        assert!(frozen.await.is_some());
    });
}

#[test]
fn a_run_stops_when_an_outcome_cannot_be_written() {
    tell(Pay(Terms::default()), async |it| {
        it.stall("effect.completed", Stall::Refused);
        it.go().await;
    });
}

#[test]
fn a_run_stops_when_a_write_fails_while_a_timer_is_due() {
    tell(Together(vec![Sleep(ms(500)), InOrder(vec![Sleep(ms(100)), Ask(None)])]), async |it| {
        it.stall("question.asked", Stall::Lost(ms(2_000)));
        it.go().await;
    });
}

#[test]
fn a_run_stops_though_it_hears_later_that_a_failed_write_began_an_effect() {
    tell(Ask(None), async |it| {
        it.stall("effect.retried", Stall::Lost(ms(0)));
        let both = async |cx: Context, ()| {
            let slow = cx.effect("slow", ()).run(|_, ()| sleep(ms(900)).map(Ok));
            let retried = cx.effect("retried", ()).run(|_, ()| async { Err::<(), _>(Fault::retry(Some(ms(100)))) });
            try_join(slow, retried).await
        };
        let ended = it.in_process(async |runtime, _| Ok(runtime.run("own", &Agent::new("both", both), ()).await));
        assert!(matches!(ended.await, Some(Err(Error::Store { .. }))));
    });
}

#[test]
fn calls_that_outlive_a_retry_keep_their_order() {
    tell(Ask(None), async |it| {
        let has_failed = &AtomicBool::new(false);
        let racing = Agent::new("racing", async |cx: Context, ()| {
            let flaky = cx.step("flaky", ()).run(async |()| match has_failed.swap(true, Ordering::SeqCst) {
                true => sleep(ms(100)).map(Ok).await,
                false => Err(Fault::retry(None)),
            });
            let steady = cx.step("steady", ()).run(|()| sleep(ms(50)).map(Ok));
            let (winner, outcomes) = match select(Box::pin(flaky), Box::pin(steady)).await {
                Either::Left((flaky, steady)) => ("flaky", (flaky, steady.await)),
                Either::Right((steady, flaky)) => ("steady", (flaky.await, steady)),
            };
            outcomes.0.and(outcomes.1).map(|()| winner.to_owned())
        });
        let told = it.in_process(async |runtime, _| {
            assert!(runtime.run("own", &racing, ()).await.is_err());
            assert_eq!(runtime.run("own", &racing, ()).await?, "steady");
            runtime.replay("own", &racing).await
        });
        told.await;
    });
}

fn naps(turns: u64, each: Duration) -> Code {
    Loop { turns, turn: Box::new(Sleep(each)), reconciles: false, max_age: None }
}

#[test]
fn a_replay_check_gives_a_loop_its_place_in_a_race() {
    let race = Together(vec![naps(3, ms(10)), Sleep(ms(1_000))]);
    tell(InOrder(vec![race, Step { retries: 0, caught: false }]), async |it| it.go().await);
}

#[test]
fn a_replay_check_does_not_ask_for_the_turns_of_a_cancelled_loop() {
    tell(Select(vec![naps(9, ms(300)), Sleep(ms(1_000))]), async |it| it.go().await);
}

#[test]
fn a_replay_check_plays_every_item_that_the_record_leaves_unfinished() {
    tell(Map { items: 3, limit: 2, each: Box::new(Receive(None)) }, async |it| {
        it.go().await;
        it.help_and_cancel().await;
    });
}

#[test]
fn a_replay_check_ends_where_the_run_was_cancelled() {
    tell(Pay(Terms::default()), async |it| {
        it.stall("effect.begun", Stall::Lost(ms(0)));
        it.go().await;
        it.help_and_cancel().await;
    });
}

#[test]
fn a_fork_of_a_cancelled_run_makes_the_effect_that_was_given_up() {
    tell(Pay(Terms::default()), async |it| {
        it.stall("effect.begun", Stall::Lost(ms(0)));
        it.go().await;
        it.help_and_cancel().await;
        it.in_process(async |runtime, _| runtime.get("r").await?.fork("fork").live().create().await).await;
        it.drive(&run_id("fork")).await;
        assert_eq!(it.world.bank.lock().payments.len(), 1);
    });
}

#[test]
fn a_call_that_was_blocked_by_a_branch_goes_on_when_the_branch_loses() {
    let race = First(vec![Sleep(ms(3_000)), Pay(Terms { approval: true, ..Terms::default() })]);
    tell(Together(vec![race, InOrder(vec![Sleep(ms(2_500)), Pay(Terms::default())])]), async |it| {
        it.go().await;
        sleep(ms(5_000)).await;
        it.go().await;
    });
}

#[test]
fn a_replay_check_lets_either_branch_win_a_race_that_was_never_decided() {
    let steps = Loop { turns: 2, turn: Box::new(Step { retries: 0, caught: true }), reconciles: false, max_age: None };
    tell(InOrder(vec![First(vec![steps, Sleep(ms(20_000))])]), async |it| {
        it.stall("first.decided", Stall::Refused);
        it.go().await;
        sleep(ms(30_000)).await;
        it.in_process(async |runtime, _| runtime.get("r").await?.pause(None).await).await;
        it.in_process(async |runtime, _| runtime.get("r").await?.cancel(None).await).await;
    });
}
