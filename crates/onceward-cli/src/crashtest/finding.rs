//! What went wrong in a trial, and what to change.

use onceward::{Event, Outcome, Status, Value, Wait, WaitKind};
use onceward_core::run::Witness;
use serde::Serialize;

use super::point::{Commit, Point};
use super::trial::{Recorded, Trial};
use crate::output::{Done, Problem};

const OUTSIDE: &str = "something changes the world from outside any effect. Steps and plain code run again after a \
                       crash, so move it into an effect.";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Diverged,
    Failed,
    Doubt,
    CheckFailed,
}

impl Kind {
    pub(super) fn heading(self) -> &'static str {
        match self {
            Self::Diverged => "Diverged",
            Self::Failed => "Failed",
            Self::Doubt => "Left in doubt",
            Self::CheckFailed => "Check failed",
        }
    }
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) point: Point,
    pub(super) commit: String,
    pub(super) kind: Kind,
    pub(super) problem: String,
    pub(super) advice: String,
    /// The end of what the command or the check printed, if that bears on it.
    pub(super) output: Vec<String>,
}

/// Refuses a command that goes wrong without being killed.
pub(super) fn check_baseline(baseline: &Trial) -> Done {
    let unkilled = |what: &str| format!("even without a kill, {what}");
    if baseline.runs.is_empty() {
        return Err(baseline.command.refusal("the command ran no agent, or kept the ONCEWARD_ variables from it"));
    }
    if let Some(wait) = waits(baseline).find(|wait| matches!(wait.kind, WaitKind::Diverged | WaitKind::Doubt)) {
        return Err(Problem::invalid(unkilled(wait.reason())));
    }
    // A program may well exit with an error when its run has to wait.
    if !baseline.command.succeeded() && (baseline.command.status.is_none() || waits(baseline).next().is_none()) {
        return Err(baseline.command.refusal(&unkilled("the command fails")));
    }
    match baseline.check.as_ref().filter(|check| !check.succeeded()) {
        Some(check) => Err(check.refusal(&unkilled("--check fails"))),
        None => Ok(()),
    }
}

fn waits(trial: &Trial) -> impl Iterator<Item = &Wait> {
    trial.runs.iter().flat_map(|run| &run.view.waits)
}

impl Finding {
    /// Compares a trial that was killed at `point` with the one that was left alone.
    pub(super) fn of(trial: &Trial, baseline: &Trial, point: Point, commit: &Commit) -> Option<Self> {
        let found = |kind, problem: String, advice: String, output: &[String]| {
            Some(Self { point, commit: baseline.describe(commit), kind, problem, advice, output: output.to_vec() })
        };
        if trial.runs.len() > baseline.runs.len() {
            let problem =
                format!("the command made {} runs where it had made {}", trial.runs.len(), baseline.runs.len());
            let advice = "give the run the same id each time, or a restart begins again and does not resume.";
            return found(Kind::Failed, problem, advice.to_owned(), &[]);
        }
        if let Some(wait) = waits(trial).find(|wait| wait.kind == WaitKind::Diverged) {
            let advice = format!(
                "the agent must come to {} in the same way each time. Read clocks, random numbers, files and the like \
                 inside steps, or through Onceward's now, uuid and random.",
                wait.name
            );
            return found(Kind::Diverged, wait.reason().to_owned(), advice, &[]);
        }
        if let Some(wait) = waits(trial).find(|wait| wait.kind == WaitKind::Doubt) {
            let advice = format!(
                "give {} a lookup, or, if its target honours a key, a keyed window that is longer than its timeout. If \
                 a person is meant to settle it, pass --allow-doubts.",
                wait.name
            );
            return found(Kind::Doubt, wait.reason().to_owned(), advice, &[]);
        }
        if let Some((problem, advice)) = failure(trial, baseline) {
            return found(Kind::Failed, problem, advice.to_owned(), &trial.command.output);
        }
        let check = trial.check.as_ref().filter(|check| !check.succeeded())?;
        let advice = trial.runs.iter().find_map(blame_effect).unwrap_or(OUTSIDE.to_owned());
        found(Kind::CheckFailed, format!("it {}", check.how()), advice, &check.output)
    }
}

fn failure(trial: &Trial, baseline: &Trial) -> Option<(String, &'static str)> {
    let replayable = "a resumed agent starts from the top in a new process, and its recorded calls do not execute. It \
                      must not need anything from them but their results.";
    let count = |trial: &Trial, status| trial.runs.iter().filter(|run| run.view.status == status).count();
    let is_extra = |run: &&Recorded| count(trial, run.view.status) > count(baseline, run.view.status);
    if trial.command.status.is_none() {
        let advice = "see what the resumed command waits for, such as a lock that the dead process left behind.";
        return Some((format!("the command {}", trial.command.how()), advice));
    }
    let differs = |(now, then): &(&Recorded, &Recorded)| {
        let results = [now, then].map(|run| run.view.outcome.as_ref().filter(|it| matches!(it, Outcome::Result(_))));
        results[0].zip(results[1]).is_some_and(|(now, then)| now != then) && outcomes(now) == outcomes(then)
    };
    if let Some((run, _)) = trial.runs.iter().zip(&baseline.runs).find(differs) {
        return Some((
            format!("run {} returned something else, though its calls all returned the same", run.view.id),
            replayable,
        ));
    }
    let same_exit = trial.command.status == baseline.command.status;
    match trial.runs.iter().find(is_extra).map(|run| (&run.view, &run.view.outcome)) {
        Some((run, Some(Outcome::Error(error)))) => Some((format!("run {} failed with {error}", run.id), replayable)),
        Some((run, _)) if run.status != Status::Completed || same_exit => {
            let advice = "the command must resume the run, under the same id and with the same arguments.";
            let why = run.waits.first().map(|wait| format!(": {}", wait.reason())).unwrap_or_default();
            Some((format!("run {} was left {}{why}", run.id, run.status), advice))
        }
        _ => (!same_exit).then(|| {
            let advice =
                "the command must be able to start again, with the same id and arguments, wherever it stopped.";
            (format!("the command {}", trial.command.how()), advice)
        }),
    }
}

/// What the run's calls returned, in order.
fn outcomes(run: &Recorded) -> Vec<&Value> {
    fn result(event: &Event) -> Option<&Value> {
        match event {
            Event::StepCompleted { result, .. }
            | Event::EffectCompleted { outcome: Outcome::Result(result), .. }
            | Event::SignalReceived { value: result, .. } => Some(result),
            _ => None,
        }
    }
    run.entries.iter().filter_map(|entry| result(&entry.event)).collect()
}

/// A change from outside any effect fails the check at points where an effect was repeated too, through no fault of
/// that effect's.
pub(super) fn acquit_effects(findings: &mut [Finding]) {
    if findings.iter().any(|finding| finding.advice == OUTSIDE) {
        findings.iter_mut().filter(|it| it.kind == Kind::CheckFailed).for_each(|it| it.advice = OUTSIDE.to_owned());
    }
}

/// What to change about the effect that the kill left in doubt, if it left one.
fn blame_effect(run: &Recorded) -> Option<String> {
    let doubted = run.entries.iter().rposition(|entry| matches!(entry.event, Event::EffectDoubted { .. }))?;
    let (doubt, later) = run.entries[doubted..].split_first()?;
    let name = run.call_of(doubt)?;
    let ends_doubt = |event: &&Event| event.kind().starts_with("effect.");
    match later.iter().filter(|entry| entry.settles == doubt.settles).map(|entry| &entry.event).find(ends_doubt)? {
        Event::EffectRetried {} => Some(format!(
            "{name} is declared keyed, and was sent again with its key. Pass the key to the target, and make sure that \
             the target honours it; or else drop keyed and give it a lookup."
        )),
        Event::EffectCleared { witness: Witness::Lookup, .. } => Some(format!(
            "the lookup of {name} said that it had not happened, so it was made again. Make sure that the lookup finds \
             every attempt by its key."
        )),
        _ => None,
    }
}
