//! A model check of the real driver and core: every order of every action, within the bounds of each scenario.
//!
//! Announcing an effect, sending its request, the request's arrival, and recording the outcome are four actions, and
//! anything can come between them. `docs/guarantees.md` gives the assumptions.
//!
//! A `worker` is a [`Driver`](onceward_driver::Driver) with a small `sdk` round it, which runs the `agent`. Its writes go
//! through the `engine` to the `ledger`, and its requests to the `target`. `people` intervene. The `system` puts these
//! together, and the `witness` and `liveness` judge what happens.
//!
//! `ONCEWARD_MODEL_DEPTH=N` allows each scenario N more crashes.

mod agent;
mod engine;
mod ledger;
mod liveness;
mod people;
mod reality;
mod scenario;
mod sdk;
mod swarm;
mod system;
mod target;
mod witness;
mod worker;

use std::collections::{BTreeSet, HashSet};

use onceward_core::Millis;
use stateright::{Checker, HasDiscoveries, Model};

use crate::scenario::Line::{Ask, Both, Dawdle, Either, First, Loop, Map, Pay, Raise, Receive, Sleep, Step, Timer};
use crate::scenario::{Allowance, Flaw, Line, Scenario};
use crate::system::Check;

const HARE: Line = Step("hare", "");
const TORTOISE: Line = Step("tortoise", "");
/// A driver sleeps through the first in place, and parks the run for the second.
const SECOND: Millis = Millis(1000);
const HOUR: Millis = Millis(3_600_000);

fn allowing(allowance: Allowance) -> Scenario {
    Scenario { code: &[&[Pay]], workers: 2, allowance, ..Scenario::default() }
}

macro_rules! allow {
    ($($what:ident: $times:literal),*) => { allowing(Allowance { $($what: $times,)* ..Allowance::default() }) };
}

fn expiring_keys() -> Scenario {
    let reaches = &["effect.retried", "effect.failed", "run.parked", "run.completed"];
    Scenario { keyed: Some(Millis(3)), reaches, ..allow!(freezes: 1, errors: 1, ticks: 3, delays: 1) }
}

fn lookups() -> Scenario {
    let reaches = &["effect.cleared", "effect.retried", "run.completed"];
    Scenario { lookup: true, reaches, ..allow!(crashes: 1, freezes: 1, errors: 1, ticks: 1) }
}

fn settling_by_hand() -> Scenario {
    let reaches = &["effect.cleared", "run.released", "run.paused", "run.cancelled", "run.completed"];
    Scenario { reaches, ..allow!(crashes: 1, freezes: 1, errors: 1, meddlers: 1, orders: 1) }
}

fn three_workers() -> Scenario {
    let (code, reaches): (&[&[_]], _) = (&[&[Step("plan", ""), Pay]], &["effect.retried", "run.completed"]);
    Scenario { code, workers: 3, keyed: Some(Millis(100)), overdue: true, reaches, ..allow!(crashes: 2, freezes: 2) }
}

fn business_keys() -> Scenario {
    let reaches = &["effect.skipped", "effect.failed", "run.parked"];
    Scenario { once: true, other_runs: 1, reaches, ..allow!(crashes: 1, freezes: 1, errors: 1, reruns: 1) }
}

fn racing_answers() -> Scenario {
    let (code, reaches): (&[&[_]], _) = (&[&[Ask, Pay]], &["question.answered", "effect.begun", "run.completed"]);
    Scenario { code, approval: true, reaches, ..allow!(crashes: 1, freezes: 1, rivals: 2) }
}

fn racing_steps() -> Scenario {
    let (code, reaches): (&[&[_]], _) =
        (&[&[Both(&[HARE], &[TORTOISE]), Loop, Step("turn", ""), Pay]], &["loop.completed", "run.completed"]);
    Scenario { code, keyed: Some(Millis(100)), reaches, ..allow!(crashes: 1, freezes: 1) }
}

fn forks() -> Scenario {
    let (code, reaches): (&[&[_]], _) =
        (&[&[Step("plan", ""), Ask, Pay]], &["run.forked", "step.edited", "leftover.claimed"]);
    Scenario { code, reaches, ..allow!(crashes: 1, forks: 1) }
}

/// The flaws in forking need no crash, and are found much sooner without one.
fn forks_alone() -> Scenario {
    Scenario { allowance: Allowance { forks: 1, ..Allowance::default() }, ..forks() }
}

fn edits() -> Scenario {
    let (code, reaches): (&[&[_]], _) = (&[&[Loop, Pay]], &["loop.edited", "leftover.claimed", "question.answered"]);
    Scenario { code, reaches, ..allow!(crashes: 1, freezes: 1, edits: 1) }
}

fn code_changes() -> Scenario {
    let code: &[&[_]] = &[&[Step("plan", "old"), Pay], &[Step("plan", "new"), Pay], &[Step("other", ""), Pay], &[]];
    let reaches = &["call.kept", "run.excused", "run.completed"];
    Scenario { code, keyed: Some(Millis(100)), reaches, ..allow!(crashes: 1, reruns: 1, orders: 1) }
}

fn drifting_reality() -> Scenario {
    let (code, keyed): (&[&[_]], _) = (&[&[Loop, Step("plan", ""), Pay]], Some(Millis(100)));
    let reaches = &["loop.confirmed", "loop.discrepancy", "effect.retried", "run.completed"];
    Scenario { code, keyed, reconciles: true, approval: true, reaches, ..allow!(crashes: 1, freezes: 1, drifts: 1) }
}

fn aging_readings() -> Scenario {
    let (code, keyed): (&[&[_]], _) = (&[&[Loop, Step("plan", ""), Pay, Pay]], Some(Millis(100)));
    let (max_age, reaches) =
        (Some(Millis(0)), &["effect.stale", "loop.confirmed", "loop.discrepancy", "run.completed"]);
    Scenario { code, keyed, reconciles: true, max_age, reaches, ..allow!(crashes: 2, ticks: 1, drifts: 1) }
}

fn slow_receipts() -> Scenario {
    let reaches = &["effect.cleared", "effect.retried", "run.cancelled", "run.completed"];
    Scenario { reaches, ..allow!(delays: 1, freezes: 1, errors: 1, orders: 1) }
}

fn maps() -> Scenario {
    let code: &[&[_]] = &[&[Map { limit: 1, items: &[&[Ask, HARE], &[Pay], &[TORTOISE]] }]];
    let reaches = &["map.item", "map.completed", "run.parked", "run.completed"];
    Scenario { code, keyed: Some(Millis(100)), reaches, ..allow!(crashes: 1) }
}

fn raising_items() -> Scenario {
    let code: &[&[_]] = &[&[Map { limit: 2, items: &[&[HARE, Raise], &[Pay], &[TORTOISE]] }]];
    Scenario { code, reaches: &["map.item", "run.failed"], ..allow!(crashes: 1, reruns: 1) }
}

fn effects_that_lose_races() -> Scenario {
    let code: &[&[_]] = &[&[First(&[&[HARE], &[Pay, TORTOISE]]), Step("after", "")]];
    let reaches = &["first.decided", "effect.doubted", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 1, errors: 1, delays: 1) }
}

fn racing_waits() -> Scenario {
    let code: &[&[_]] = &[&[First(&[&[Ask, Dawdle], &[Sleep(HOUR), Dawdle]]), HARE]];
    let reaches = &["question.answered", "wait.expired", "first.decided", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 1, freezes: 1, delays: 1) }
}

fn signals() -> Scenario {
    let code: &[&[_]] = &[&[Either(&[Receive], &[HARE]), Receive]];
    let reaches = &["signal.received", "signal.returned", "call.cancelled", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 1, delays: 1, signals: 2) }
}

fn sleeps() -> Scenario {
    let code: &[&[_]] = &[&[Both(&[Sleep(SECOND), HARE], &[Sleep(HOUR)]), TORTOISE]];
    let reaches = &["wait.expired", "run.parked", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 1, freezes: 1, delays: 1) }
}

fn failing_steps() -> Scenario {
    let code: &[&[_]] = &[&[Both(&[HARE], &[TORTOISE]), Pay]];
    let reaches = &["step.retrying", "step.failed", "run.failed", "run.retried", "run.completed"];
    Scenario { code, keyed: Some(Millis(100)), reaches, ..allow!(crashes: 1, failures: 3, reruns: 1) }
}

fn cancelled_calls() -> Scenario {
    let code: &[&[_]] = &[&[Either(&[HARE], &[Pay]), TORTOISE]];
    let reaches = &["call.cancelled", "effect.doubted", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 1, errors: 1, delays: 1) }
}

fn steps_with_timeouts() -> Scenario {
    let code: &[&[_]] = &[&[Either(&[Timer(SECOND)], &[TORTOISE]), Pay]];
    let reaches = &["timer.started", "wait.expired", "call.cancelled", "run.completed"];
    Scenario { code, reaches, ..allow!(crashes: 2, delays: 1) }
}

fn late_approvals() -> Scenario {
    let code: &[&[_]] = &[&[Either(&[Timer(HOUR)], &[Pay]), HARE]];
    let reaches = &["wait.expired", "question.answered", "effect.begun", "run.parked", "run.completed"];
    Scenario { code, approval: true, reaches, ..allow!(crashes: 1, delays: 1) }
}

fn short_timeouts() -> Scenario {
    let code: &[&[_]] = &[&[Either(&[Pay], &[Timer(SECOND)]), HARE]];
    let reaches = &["wait.expired", "question.answered", "effect.begun", "run.completed"];
    Scenario { code, approval: true, reaches, ..allow!(crashes: 1, delays: 1) }
}

fn slow_agents() -> Scenario {
    let code: &[&[_]] = &[&[Both(&[Dawdle, Step("look", "here")], &[Step("look", "there")]), Pay]];
    Scenario {
        code,
        keyed: Some(Millis(100)),
        reaches: &["run.parked", "run.completed"],
        ..allow!(crashes: 2, overruns: 2)
    }
}

/// Explores `scenario` `until` it has found enough, and returns the guarantees that it breaks with a way to break each.
fn explore(scenario: &Scenario, until: &HasDiscoveries) -> Vec<(&'static str, String)> {
    let began = std::time::Instant::now();
    let checker = Check::new(scenario, HashSet::new()).checker().finish_when(until.clone()).spawn_dfs().join();
    if until.matches(&checker.discoveries().into_keys().collect(), &checker.model().properties()) {
        return ways(&checker);
    }
    let notes = std::mem::take(&mut *checker.model().notes());
    let stuck = notes.graph.stuck();
    if !stuck.is_empty() {
        return ways(&Check::new(scenario, stuck).checker().finish_when(until.clone()).spawn_bfs().join());
    }
    let unreached = Vec::from_iter(scenario.reaches.iter().filter(|it| !notes.reached.contains(*it)));
    assert_eq!(unreached, [&""; 0], "never written");
    let (test, states) = (std::thread::current(), checker.unique_state_count());
    println!("{}: {states} states in {:.1?}", test.name().unwrap_or_default(), began.elapsed());
    ways(&checker)
}

fn ways(checker: &impl Checker<Check>) -> Vec<(&'static str, String)> {
    let found = checker.discoveries().into_iter();
    found
        .map(|(guarantee, path)| (guarantee, format!("{:?}\n{:?}", path.last_state(), path.clone().into_actions())))
        .collect()
}

fn depth() -> u8 {
    std::env::var("ONCEWARD_MODEL_DEPTH").map_or(0, |text| text.parse().expect("the depth is a number"))
}

fn holds(mut scenario: Scenario) {
    scenario.allowance.crashes += depth();
    let until = HasDiscoveries::AnyFailures;
    if let Some(found) = explore(&scenario, &until).pop() {
        // A shorter way is easier to read, if one can be found soon.
        let shorter = Check::new(&scenario, HashSet::new()).checker().finish_when(until).target_state_count(200_000);
        let (guarantee, how) = ways(&shorter.spawn_bfs().join()).pop().unwrap_or(found);
        panic!("{guarantee} is broken:\n{how}");
    }
}

fn breaks(guarantee: &'static str, scenario: Scenario) {
    let found = explore(&scenario, &HasDiscoveries::AnyOf(BTreeSet::from([guarantee])));
    assert!(found.iter().any(|(broken, _)| *broken == guarantee), "the checker found only {found:?}");
}

macro_rules! scenarios {
    ($($scenario:ident),*) => {
        mod every_guarantee_holds_with {
            $(#[test] fn $scenario() { super::holds(super::$scenario()) })*
        }
    };
}

scenarios!(
    expiring_keys,
    lookups,
    settling_by_hand,
    three_workers,
    business_keys,
    racing_answers,
    racing_steps,
    forks,
    edits,
    code_changes,
    drifting_reality,
    aging_readings,
    slow_receipts,
    maps,
    raising_items,
    effects_that_lose_races,
    racing_waits,
    signals,
    sleeps,
    failing_steps,
    cancelled_calls,
    steps_with_timeouts,
    late_approvals,
    short_timeouts,
    slow_agents
);

macro_rules! flaws {
    ($($test:ident: $flaw:ident in $scenario:ident breaks $guarantee:literal;)*) => {
        mod the_checker_catches_code_that {
            use super::*;
            $(#[test] fn $test() { breaks($guarantee, Scenario { flaw: Some(Flaw::$flaw), ..$scenario() }) })*
        }
    };
}

flaws! {
    forgets_steps: ForgetsSteps in racing_steps breaks "G2";
    executes_orphaned_attempts: ExecutesOrphanedAttempts in settling_by_hand breaks "G3";
    believes_lookups_at_once: BelievesLookupsAtOnce in lookups breaks "G3";
    outlives_the_key: OutlivesTheKey in expiring_keys breaks "G3";
    ignores_business_keys: IgnoresBusinessKeys in business_keys breaks "G3";
    forgets_effects_left_behind: ForgetsEffectsLeftBehind in forks_alone breaks "G3";
    takes_changed_calls_as_new: TakesChangedCallsAsNew in code_changes breaks "G3";
    lets_the_last_answer_win: LetsTheLastAnswerWin in racing_answers breaks "G4";
    forks_after_the_old_answer: ForksAfterTheOldAnswer in forks_alone breaks "G5";
    stores_invalid_answers: SkipsValidation in racing_answers breaks "G6";
    stores_invalid_edits: SkipsValidation in edits breaks "G6";
    delivers_in_any_order: DeliversInAnyOrder in racing_steps breaks "G7";
    skips_the_lease_check: SkipsTheLeaseCheck in three_workers breaks "G8";
    matches_by_position: MatchesByPosition in code_changes breaks "G9";
    waits_for_the_dead: WaitsForTheDead in racing_steps breaks "G13";
    hides_divergence: HidesDivergence in code_changes breaks "G13";
    trusts_its_own_notes: SkipsReconciling in drifting_reality breaks "reality";
    restarts_turns_that_acted: RestartsTurnsThatActed in aging_readings breaks "G3";
    acts_on_old_readings: IgnoresAge in aging_readings breaks "freshness";
    overlooks_its_own_freeze: OverlooksItsOwnFreeze in slow_receipts breaks "G3";
    answers_only_the_first_report: AnswersOnlyTheFirstReport in racing_steps breaks "no bug";
    overfills_maps: OverfillsMaps in maps breaks "limits";
    mixes_up_items: MixesUpItems in maps breaks "G9";
    forgets_the_steps_of_items: ForgetsSteps in raising_items breaks "G2";
    repeats_the_effects_of_losers: ExecutesOrphanedAttempts in effects_that_lose_races breaks "G3";
    favours_the_later_wait: FavoursTheLaterWait in racing_waits breaks "races";
    never_cancels: NeverCancels in signals breaks "signals";
    cuts_sleeps_short: CutsSleepsShort in sleeps breaks "timeouts";
    withholds_news: WithholdsNews in sleeps breaks "G13";
    forgets_failures: ForgetsFailures in failing_steps breaks "G2";
    lets_cancelled_calls_win: DeliversInAnyOrder in cancelled_calls breaks "G7";
    forgets_timers: ForgetsTimers in steps_with_timeouts breaks "G7";
    ignores_yield: IgnoresYield in late_approvals breaks "timeouts";
    claims_to_be_idle_and_is_reordered: ClaimsToBeIdle in slow_agents breaks "G7";
    claims_to_be_idle_and_diverges: ClaimsToBeIdle in slow_agents breaks "patience";
    never_lengthens_the_grace: NeverLengthensTheGrace in slow_agents breaks "patience";
}

/// The limit that the docs state. With a key that the target still honours, `three_workers` shows that it is closed.
#[test]
fn a_lookup_cannot_stop_a_frozen_worker_from_acting_late() {
    breaks("G3", Scenario { overdue: true, ..lookups() });
}
