//! What one reader of a run has found out, kept for the others, so that a thousand cost the store as much as one.

use std::sync::{Arc, Weak};

use onceward_core::access::Caller;
use onceward_core::run::{Phase, Run, Status};
use onceward_core::{Millis, Result, RunId, Timestamp, Wait, WaitKind};
use onceward_protocol::{Awaited, Chunk, EventPage, Survey, Surveyed};
use onceward_store::Progress;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Engine;

/// How long it is believed that a run's descendants all rest. Time alone may make one of them due.
const DESCENDANTS_REST_FOR: Millis = Millis(1_000);

#[derive(Default)]
pub(super) struct Findings {
    verdict: tokio::sync::Mutex<Option<Verdict>>,
    pub(super) chunks: Shared<Vec<Chunk>>,
    pub(super) events: Shared<EventPage>,
    pub(super) outcomes: Shared<Awaited>,
}

/// How a run stands, as far as its readers care.
#[derive(Clone)]
pub(super) struct Verdict {
    /// What it was worked out for.
    basis: Progress,
    /// Who started the run, unless it is absent or erased.
    pub(super) starter: Option<String>,
    /// Whether its stream is over.
    pub(super) has_ended: bool,
    /// Whether nothing more will come in its stream until somebody acts.
    pub(super) is_resting: bool,
    /// When it may stop resting by itself.
    rests_until: Option<Timestamp>,
    /// Whether one who waits for its result may have something to hear.
    pub(super) may_have_outcome: bool,
}

/// What a verdict depends on. The steps of a running run, and chunks, change none.
fn basis(progress: Progress) -> Progress {
    match progress.is_running {
        true => Progress { is_running: true, ..Progress::default() },
        false => Progress { stream: 0, ..progress },
    }
}

pub(super) fn needs_somebody(kind: WaitKind) -> bool {
    !kind.passes() && kind != WaitKind::Child
}

impl Findings {
    /// The verdict for `progress`, if that is at hand.
    pub(super) fn known(&self, progress: Progress) -> Option<Verdict> {
        self.verdict.try_lock().ok()?.clone().filter(|verdict| verdict.basis == basis(progress))
    }

    /// The verdict for `progress`. Unless `minds_rest` is set, it may say that the run rests when that is no longer so.
    pub(super) async fn verdict(
        &self,
        engine: &Engine,
        run: &RunId,
        progress: Progress,
        minds_rest: bool,
    ) -> Result<Verdict> {
        let mut kept = self.verdict.lock().await;
        let has_lapsed = |it: &Verdict| minds_rest && it.rests_until.is_some_and(|until| until <= engine.clock.now());
        if let Some(verdict) = kept.as_ref().filter(|it| it.basis == basis(progress) && !has_lapsed(it)) {
            return Ok(verdict.clone());
        }
        // It serves all readers, so it does not depend on what this one may see.
        let engine = Engine { caller: Caller::local(&engine.caller.name), ..engine.clone() };
        Ok(kept.insert(Box::pin(engine.judge(run, progress)).await?).clone())
    }
}

impl Engine {
    async fn judge(&self, id: &RunId, progress: Progress) -> Result<Verdict> {
        let (journal, mut guard) = self.runs.fetch(self, id.journal()).await?;
        // If the run has moved on, its stream may have too. The next round will say so, and until then it is not at rest.
        let is_settled = !progress.is_running && journal.tip.next.0 == progress.len;
        let run: &Run = &guard.insert(journal).state;
        let (standing, now) = (run.standing().given(false), self.clock.now());
        let (is_parked, is_needy) =
            (is_settled && run.phase != Phase::Leased, standing.waits.iter().copied().any(needs_somebody));
        let rests = is_parked && (run.is_over() || is_needy && run.next_move().is_none_or(|due| due > now));
        let mut verdict = Verdict {
            basis: basis(progress),
            starter: (run.phase != Phase::Absent && run.erased.is_none()).then(|| run.starter.clone()),
            has_ended: is_parked && run.is_over(),
            is_resting: rests,
            rests_until: run.next_move().filter(|_| rests),
            may_have_outcome: is_settled && (run.is_over() || standing.status == Status::Waiting && is_needy),
        };
        let awaits_children = is_parked && !rests && run.awaited().next().is_some();
        drop(guard);
        if awaits_children {
            let waits = self.waits_below(id).await?;
            let has_moved = self.store.head(&id.journal()).await?.is_none_or(|head| head.len.0 != progress.len);
            verdict.may_have_outcome |= !waits.is_empty();
            verdict.is_resting = !has_moved && waits.iter().any(|wait| wait.kind != WaitKind::Child);
            verdict.rests_until = verdict.is_resting.then(|| now + DESCENDANTS_REST_FOR);
        }
        Ok(verdict)
    }

    /// What the tree of `run` waits for, if nothing in it can go on.
    pub(super) async fn waits_below(&self, run: &RunId) -> Result<Vec<Wait>> {
        let survey = || self.survey(Survey { run: run.clone(), takes: None });
        let first = survey().await?;
        match &first {
            Surveyed::Still { waits, .. } if survey().await? == first => Ok(waits.clone()),
            _ => Ok(Vec::new()),
        }
    }
}

/// Reads that are under way, by the progress and the cursor that they are for. Nothing is kept once one is over.
pub(super) struct Shared<T>(Mutex<Vec<UnderWay<T>>>);

type UnderWay<T> = ((Progress, u64), Weak<OnceCell<Result<T>>>);

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Shared<T> {
    /// What `read` gives, or the same read of another reader.
    pub(super) async fn get(&self, key: (Progress, u64), read: impl Future<Output = Result<T>>) -> Result<T> {
        let cell = {
            let mut under_way = self.0.lock();
            under_way.retain(|(_, cell)| cell.strong_count() > 0);
            under_way.iter().find(|(its, _)| *its == key).and_then(|(_, cell)| cell.upgrade()).unwrap_or_else(|| {
                let cell = Arc::default();
                under_way.push((key, Arc::downgrade(&cell)));
                cell
            })
        };
        cell.get_or_init(|| read).await.clone()
    }
}
