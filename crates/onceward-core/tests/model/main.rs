//! A model check of the real core: every order of every action, within the bounds of each scenario.
//!
//! Announcing an effect, sending its request, the request's arrival, and recording the outcome are four actions, and
//! anything can come between them. `docs/guarantees.md` gives the assumptions.
//!
//! `ONCEWARD_MODEL_DEPTH=N` allows each scenario N more crashes.

mod ledger;
mod people;
mod reality;
mod scenario;
mod swarm;
mod system;
mod target;
mod witness;
mod worker;

use std::collections::BTreeSet;

use onceward_core::Millis;
use stateright::{Checker, HasDiscoveries, Model};

use crate::scenario::Line::{Ask, Loop, Pay, Race, Step};
use crate::scenario::{Allowance, Flaw, Scenario};
use crate::system::Check;

fn allowing(allowance: Allowance) -> Scenario {
    Scenario { code: &[&[Pay]], workers: 2, allowance, ..Scenario::default() }
}

macro_rules! allow {
    ($($what:ident: $times:literal),*) => { allowing(Allowance { $($what: $times,)* ..Allowance::default() }) };
}

fn expiring_keys() -> Scenario {
    let reaches = &["effect.retried", "effect.failed", "run.parked", "run.completed"];
    Scenario { keyed: Some(Millis(3)), reaches, ..allow!(freezes: 1, errors: 1, ticks: 3) }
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
    let (code, reaches): (&[&[_]], _) = (&[&[Race, Loop, Step("turn", ""), Pay]], &["loop.completed", "run.completed"]);
    Scenario { code, keyed: Some(Millis(100)), reaches, ..allow!(crashes: 1, freezes: 1) }
}

fn forks() -> Scenario {
    let (code, reaches): (&[&[_]], _) =
        (&[&[Step("plan", ""), Ask, Pay]], &["run.forked", "step.edited", "leftover.claimed"]);
    Scenario { code, reaches, ..allow!(crashes: 1, forks: 1) }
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

/// Explores `scenario`, and returns the guarantees that it breaks with a way to break each.
fn explore(scenario: Scenario, until: HasDiscoveries) -> Vec<(&'static str, String)> {
    let began = std::time::Instant::now();
    let checker = Check { scenario, reached: Default::default() }.checker().finish_when(until).spawn_dfs().join();
    let found: Vec<_> = checker
        .discoveries()
        .into_iter()
        .map(|(guarantee, path)| (guarantee, format!("{:?}\n{:?}", path.last_state(), path.clone().into_actions())))
        .collect();
    if found.is_empty() {
        let Check { scenario, reached } = checker.model();
        let reached = reached.lock().expect("no thread has panicked");
        assert_eq!(
            Vec::from_iter(scenario.reaches.iter().filter(|it| !reached.contains(*it))),
            [&""; 0],
            "never written"
        );
        println!(
            "{}: {} states in {:.1?}",
            std::thread::current().name().unwrap_or_default(),
            checker.unique_state_count(),
            began.elapsed()
        );
    }
    found
}

fn depth() -> u8 {
    std::env::var("ONCEWARD_MODEL_DEPTH").map_or(0, |text| text.parse().expect("the depth is a number"))
}

fn holds(mut scenario: Scenario) {
    scenario.allowance.crashes += depth();
    if let Some((guarantee, how)) = explore(scenario, HasDiscoveries::AnyFailures).pop() {
        panic!("{guarantee} is broken:\n{how}");
    }
}

fn breaks(guarantee: &'static str, scenario: Scenario) {
    let found = explore(scenario, HasDiscoveries::AnyOf(BTreeSet::from([guarantee])));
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
    aging_readings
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
    forgets_effects_left_behind: ForgetsEffectsLeftBehind in forks breaks "G3";
    takes_changed_calls_as_new: TakesChangedCallsAsNew in code_changes breaks "G3";
    lets_the_last_answer_win: LetsTheLastAnswerWin in racing_answers breaks "G4";
    forks_after_the_old_answer: ForksAfterTheOldAnswer in forks breaks "G5";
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
}

/// The limit that the docs state. With a key that the target still honours, `three_workers` shows that it is closed.
#[test]
fn a_lookup_cannot_stop_a_frozen_worker_from_acting_late() {
    breaks("G3", Scenario { overdue: true, ..lookups() });
}
