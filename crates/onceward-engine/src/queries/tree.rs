//! Looking at a run together with its descendants.

use onceward_core::run::{Assignment, Phase, Run, Status};
use onceward_core::{Error, Millis, Result, RunId, Seq, Wait, WaitKind};
use onceward_protocol::{Fields, Moment, Survey, Surveyed, Tree, TreeNode};
use onceward_store::{RunFilter, RunRow};
use serde_json::json;

use crate::Engine;
use crate::fleet::workers::{HIDDEN_FOR, is_unattended};
use crate::journal::Journal;
use crate::runs::change::Change;

const MAX_BRANCHES: usize = 20_000;
const PAGE: usize = 256;
/// How many descendants' waits are looked up.
const MAX_STUCK: usize = 100;

impl Engine {
    pub(crate) async fn tree(&self, Tree { run, at }: Tree) -> Result<Vec<TreeNode>> {
        let root = self.existing(&run).await?;
        let time = match at {
            Some(Moment::Seq(seq)) => Some(Moment::Time(Journal::<Run>::load_at(self, &run, seq).await?.tip.time)),
            time => time,
        };
        let (mut branches, mut left) = (Vec::new(), vec![(0, root.id)]);
        while let Some((depth, id)) = left.pop() {
            if branches.len() == MAX_BRANCHES {
                return Err(Error::Invalid(format!(
                    "run {run} has over {MAX_BRANCHES} descendants; ask about one of its children"
                )));
            }
            let change = Change::unseen(self, &id).await?;
            if change.run.state.erased.is_some() {
                continue;
            }
            let (children, mut driven) = (change.children().await?, change.is_driven().await?);
            let mut journal = match if depth == 0 { at } else { time } {
                None => change.run,
                Some(moment) => match self.resolve(&change, moment).await {
                    Err(Error::NotFound(_)) if depth > 0 => continue,
                    seq => Journal::<Run>::load_at(self, &id, seq?).await.inspect(|_| driven = true)?,
                },
            };
            let begun = children.into_iter().rev().filter(|(seq, _)| *seq < journal.tip.next);
            left.extend(begun.map(|(_, child)| (depth + 1, child)));
            let state = &mut journal.state;
            let standing = state.standing().given(driven);
            let latest = state.calls().next_back().map(|call| format!("{} {}", call.key.kind, call.key.site.name));
            let (agent, status, waits) = (std::mem::take(&mut state.agent), standing.status, standing.waits);
            branches.push(Fields::<TreeNode> { depth, id, agent, status, waits, latest, spent: state.spent }.build());
        }
        Ok(branches)
    }

    /// The unfinished descendants of `root`, a page at a time.
    async fn descendants(&self, root: &RunId, before: Option<u64>) -> Result<Vec<RunRow>> {
        let statuses = vec![Status::Queued, Status::Running, Status::Waiting];
        self.store.runs(RunFilter { statuses, root: Some(root.clone()), before, ..RunFilter::default() }, PAGE).await
    }

    /// Refuses to let go of a run that has an unfinished descendant, since that is found only through it.
    pub(crate) async fn check_nothing_below(&self, id: &RunId, run: &Run) -> Result<()> {
        let (root, mut before) = (run.ancestors.first().unwrap_or(id), None);
        while let rows @ [.., last] = self.descendants(root, before).await?.as_slice() {
            for RunRow { id: other, .. } in rows {
                if Journal::<Run>::load(self, other.journal()).await?.state.ancestors.contains(id) {
                    return Err(Error::Conflict(format!(
                        "run {other}, below {id}, has not ended; let it finish, or cancel it, first"
                    )));
                }
            }
            before = Some(last.number);
        }
        Ok(())
    }

    pub(crate) async fn survey(&self, Survey { run, takes }: Survey) -> Result<Surveyed> {
        self.check_visible(&run).await?;
        let look =
            |it: &Run| (it.phase == Phase::Absent, it.next_move(), it.standing().waits, it.ancestors.first().cloned());
        let (is_absent, due, kinds, root) = self.runs.read(self, run.journal(), look).await?;
        let now = self.clock.now();
        if is_absent {
            return Err(self.no_such_run(&run).await);
        } else if due.is_some_and(|due| due <= now) {
            return Ok(Surveyed::Due);
        }
        let only_sleeps = |kinds: &[WaitKind]| kinds.iter().all(|kind| kind.passes() || *kind == WaitKind::Child);
        let (mut next, mut stuck, mut seen, mut before) = (due.filter(|_| only_sleeps(&kinds)), Vec::new(), 0u64, None);
        let workers = self.store.workers().await?;
        // Runs are listed by the top of their tree. A caller who `takes` runs finds them only below such a top.
        let root = root.filter(|_| takes.is_none());
        while let rows @ [.., last] = self.descendants(root.as_ref().unwrap_or(&run), before).await?.as_slice() {
            for row in rows {
                if root.is_some() && !self.runs.read(self, row.id.journal(), |it| it.ancestors.contains(&run)).await? {
                    continue;
                }
                let is_ours = |it: &Assignment| it.agent == row.agent && it.queue == row.queue;
                let is_left = takes.as_ref().is_some_and(|takes| !takes.iter().any(is_ours))
                    && is_unattended(&workers, Status::Queued, &row.agent, &row.queue, &row.starter);
                // One that waits for a business key is always about to be looked at.
                let soon = now + HIDDEN_FOR + Millis(1_000);
                let is_due = row.due.is_some_and(|due| due <= soon) && !row.standing.waits.contains(&WaitKind::Held);
                let sleeps = row.standing.status == Status::Waiting && only_sleeps(&row.standing.waits);
                if !is_left && sleeps && row.due.is_some_and(|due| due > now) {
                    next = next.into_iter().chain(row.due).min();
                } else if row.driven || (!is_left && (is_due || row.standing.status != Status::Waiting)) {
                    return Ok(Surveyed::Moving(None));
                } else if row.standing.waits != [WaitKind::Child] {
                    stuck.push((row.id.clone(), is_left && row.due.is_some()));
                }
                seen += row.entries;
            }
            before = Some(last.number);
        }
        if next.is_some() {
            return Ok(Surveyed::Moving(next));
        }
        let (mut waits, len) =
            self.runs.read(self, run.journal(), |it| (it.waits(false), it.awaited().count())).await?;
        waits.retain(|wait| stuck.is_empty() || wait.kind != WaitKind::Child);
        for (id, is_left) in stuck.into_iter().rev().take(MAX_STUCK) {
            let state = Change::unseen(self, &id).await?.run.state;
            let reason = format!("no worker takes {} from the queue {}, as run {id} needs", state.agent, state.queue());
            let left =
                is_left.then(|| Wait::new(WaitKind::Child, &state.agent, Seq(0), json!({"reason": reason, "run": id})));
            let own = state.waits(false).into_iter().filter(|wait| wait.kind != WaitKind::Child);
            waits.extend(own.chain(left).map(|wait| wait.of_descendant(&id)));
        }
        Ok(Surveyed::Still { waits, seen: seen + len as u64 })
    }

    /// Running a run again tries its descendants again too, where they have parked for what another try may mend.
    pub(crate) async fn requeue_descendants(&self, root: &RunId) -> Result<()> {
        let (mendable, mut before) = ([WaitKind::Doubt, WaitKind::Diverged, WaitKind::Held], None);
        while let rows @ [.., last] = self.descendants(root, before).await?.as_slice() {
            for row in rows.iter().filter(|row| row.standing.waits.iter().any(|kind| mendable.contains(kind))) {
                let mut change = Change::unseen(self, &row.id).await?;
                if !change.run.state.is_over() {
                    change.push(change.run.state.requeue(&row.id)?).await?;
                    // If that is overtaken, somebody else is seeing to it.
                    change.commit_aside().await?;
                }
            }
            before = Some(last.number);
        }
        Ok(())
    }
}
