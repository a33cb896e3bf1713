//! What people do to a run: help it along, or meddle.

use onceward::{Entry, Error, Event, Finding, Result, Run, Seq, WaitKind};
use onceward_core::RunId;
use serde_json::json;

use crate::world::World;

/// Ends each of the run's waits that a person can end.
pub(crate) async fn help(world: &World, run: &Run, id: &RunId, by_workers: bool) -> Result<()> {
    help_with(world, run, id, by_workers, |_| true).await
}

/// The same, for only some kinds of wait.
pub(crate) async fn help_with(
    world: &World,
    run: &Run,
    id: &RunId,
    by_workers: bool,
    kinds: fn(WaitKind) -> bool,
) -> Result<()> {
    let timeline = || (id.clone(), world.disk.lock().edits(id));
    let before = timeline();
    for wait in run.describe().await?.waits.into_iter().filter(|wait| kinds(wait.kind)) {
        let helped = match wait.kind {
            WaitKind::Question if wait.name == "ask" => {
                let answer = world.below(1_000_000);
                run.answer(&wait.id, answer).await.map(|()| {
                    let args = serde_json::from_value(wait.detail["question"].clone()).expect("the agent asked this");
                    if timeline() == before {
                        world.witness.lock().returned(&before, &args, answer);
                    }
                })
            }
            WaitKind::Question => run.answer(&wait.id, wait.name == "refund" || !world.one_in(4)).await,
            WaitKind::Signal => run.signal("news", world.below(1_000_000), None).await.map(drop),
            WaitKind::Paused => run.resume().await,
            WaitKind::Doubt => {
                let key = wait.detail["key"].as_str().expect("a doubt gives its key");
                let finding = world.bank.lock().receipt(key).map_or(Finding::NotHappened, Finding::Happened);
                if finding == Finding::NotHappened && world.bank.lock().is_expecting(key) {
                    continue;
                }
                run.settle(&wait.id, finding).await
            }
            // One that waits for a business key must go on by itself.
            WaitKind::Held if by_workers && wait.detail.get("holder").is_none() => run.resume().await,
            WaitKind::Diverged => Err(Error::Diverged(format!("run {id}: {}", wait.reason()))),
            _ => Ok(()),
        };
        helped.or_else(overtaken)?;
    }
    Ok(())
}

/// Pauses, signals, cancels, edits, forks or reverts the run. A fork is called `spare`.
pub(crate) async fn meddle(world: &World, run: &Run, id: &RunId, spare: &RunId) -> Result<()> {
    let entries = run.entries(Seq(0), usize::MAX).await?;
    let pick = |entries: &[Entry]| entries.get(world.below(entries.len().max(1) as u64) as usize).cloned();
    let editable = ["step.completed", "loop.started", "loop.checkpoint"];
    let editable: Vec<_> = entries.iter().filter(|entry| editable.contains(&entry.event.kind())).cloned().collect();
    let from = (id.clone(), world.disk.lock().edits(id));
    let rewinding = |to| world.witness.lock().rewinding(&from, to, &world.bank.lock());
    let meddled = match world.below(12) {
        0..3 => run.pause(None).await,
        3..5 => run.signal("news", world.below(1_000_000), None).await.map(drop),
        5 if world.one_in(2) => run.cancel(None).await.map(drop),
        5..9 => {
            let Some(entry) = pick(&editable) else { return Ok(()) };
            rewinding((id.clone(), from.1 + 1));
            // A step's whole result, or what a loop knows.
            let path = if entry.event.kind() == "step.completed" { "" } else { "/2" };
            run.edit(Some(entry.seq), json!([{"op": "replace", "path": path, "value": world.below(1_000_000)}]))
                .await
                .map(drop)
        }
        _ if world.disk.lock().head(&spare.journal()).is_some() => Ok(()),
        _ => {
            rewinding((spare.clone(), 0));
            // Just after an approval is where a fork is likeliest to repeat an effect.
            let approves =
                |it: &&Entry| matches!(&it.event, Event::QuestionAnswered { answer, .. } if answer.text() == "true");
            let approvals: Vec<_> = entries.iter().filter(approves).cloned().collect();
            let at =
                pick(&approvals).filter(|_| !world.one_in(4)).or_else(|| pick(&entries)).expect("a run has entries");
            let fork = run.fork(spare.as_str()).at(at.seq);
            let fork = if world.one_in(2) { fork.live() } else { fork };
            if world.one_in(2) { fork.undoing() } else { fork }.create().await.map(drop)
        }
    };
    meddled.or_else(overtaken)
}

/// Others act at the same time, so a refusal is no failure.
pub(crate) fn overtaken(error: Error) -> Result<()> {
    if matches!(error, Error::Conflict(_) | Error::NotFound(_) | Error::Failed(_)) { Ok(()) } else { Err(error) }
}
