//! `first`: a map whose items, the branches, race. Only the winner is completed.
//!
//! The first branch to return or raise wins. The others are closed, and once their effects have ended one entry records
//! the winner and stands for the cancellation of all their calls.
//!
//! Suppose a run has parked in `first(ask, sleep)`, and by the time it is resumed both waits have ended. The branch whose
//! wait ended first must win, however slow its code is to replay. So the branches get a *head start*, one by one, in the
//! order in which their waits ended. The next begins only when the last has to wait, or to execute something.

use std::collections::VecDeque;

use onceward_core::run::{Fact, Frame};
use onceward_core::{Seq, Value};

use super::{Activity, Stalled};
use crate::tasks::{Flow, Pause, bug};
use crate::{CallId, Driver, Reply};

/// How a branch has ended whose code may still be running.
pub(crate) const LOST: &str = "another branch won";

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) enum Race {
    /// No branch has ended. The first of `head_starts` is the last that may begin for now. Unless all `must_play`, none
    /// of them has an effect on record.
    Open { head_starts: VecDeque<u64>, must_play: bool },
    /// This branch has ended first, with this result. The others are closing.
    Won { winner: u64, result: Option<Value>, is_reported: bool },
    /// The winner is on record.
    Decided(u64),
}

impl Driver {
    pub(super) fn advance_first(&mut self, id: CallId, len: u64) -> Flow<Reply> {
        let seq = self.start_batch(id, len, usize::MAX)?;
        let race = match self.batch_mut(seq)?.race.clone() {
            Some(race) => race,
            None => self.start_race(id, seq, len)?,
        };
        let leader = if let Race::Open { head_starts, .. } = &race { head_starts.front() } else { None };
        let batch = self.batch_mut(seq)?;
        if !batch.pending.is_empty() && leader.is_some_and(|leader| batch.items.contains_key(leader)) {
            return Err(Pause::Until(Activity::Stalled(Stalled::Deferred)));
        }
        if let Some(branch) = self.next_item(id, seq)? {
            return Ok(branch);
        }
        let winner = match race {
            Race::Open { .. } => return self.wait_for_items(id, seq),
            Race::Won { winner, result, is_reported } => {
                self.decide(id, Frame { of: seq, index: winner }, is_reported)?;
                self.close_item(Frame { of: seq, index: winner }, result);
                winner
            }
            Race::Decided(winner) => winner,
        };
        let batch = self.batch_mut(seq)?;
        match (batch.results.get(&winner).cloned(), batch.raised.contains(&winner)) {
            (Some(result), _) => self.complete_batch(id).map(|()| Reply::Winner(winner, result)),
            (None, true) => self.raise(id).map(|()| Reply::Raise(vec![winner])),
            (None, false) => self.wait_for_items(id, seq),
        }
    }

    fn start_race(&mut self, id: CallId, seq: Seq, len: u64) -> Flow<Race> {
        let record = self.calls.get(id)?.record.as_ref();
        let winner = (0..len).find(|index| record.is_some_and(|it| it.has_won(*index)));
        let ready = if winner.is_none() { self.replay.ready_branches(seq) } else { Vec::new() };
        let must_play = winner.is_none() && (ready.is_empty() || self.replay.has_begun_effects(seq));
        let batch = self.batch_mut(seq)?;
        batch.recorded.extend(0..len);
        batch.pending.retain(|index| winner.is_none_or(|winner| winner == *index));
        batch
            .pending
            .make_contiguous()
            .sort_by_key(|index| ready.iter().position(|it| it == index).unwrap_or(usize::MAX));
        let race = winner.map_or(Race::Open { head_starts: ready.into(), must_play }, Race::Decided);
        Ok(batch.race.insert(race).clone())
    }

    /// Ends the head starts of the branches round a call, as that call is new or has to wait.
    pub(super) fn end_head_starts(&mut self, id: CallId) {
        let frames = self.calls.find(id).map(|call| call.place.frames.clone()).unwrap_or_default();
        frames.iter().for_each(|branch| self.end_head_start(branch.of, Some(branch.index)));
    }

    /// Lets the next branch of a race begin, if `branch` has the head start. With none, whichever has it.
    pub(crate) fn end_head_start(&mut self, first: Seq, branch: Option<u64>) {
        if let Some(Race::Open { head_starts, .. }) = self.find_batch(first).and_then(|batch| batch.race.as_mut())
            && head_starts.front().is_some_and(|leader| branch.is_none_or(|branch| branch == *leader))
        {
            head_starts.pop_front();
            self.tasks.wake_calls(self.calls.opened_by(first));
        }
    }

    pub(super) fn branch_ended(&mut self, branch: Frame, result: Option<Value>) {
        let Some(batch) = self.find_batch(branch.of) else { return };
        match batch.race {
            Some(Race::Decided(winner)) if winner == branch.index => return self.close_item(branch, result),
            // Those that have not begun still have to, so as to make the effects that they have on record.
            Some(Race::Open { must_play: true, .. }) => {}
            Some(Race::Open { .. }) => batch.pending.clear(),
            _ => return drop(batch.items.remove(&branch.index)),
        }
        batch.race = Some(Race::Won { winner: branch.index, result, is_reported: false });
        batch.items.remove(&branch.index);
        for loser in self.losers(branch) {
            self.replay.withdraw(loser);
            self.begin_closing(Some(loser), LOST.to_owned());
        }
        self.wake_after_claim();
    }

    fn losers(&mut self, winner: Frame) -> Vec<Frame> {
        let branches = self.find_batch(winner.of).into_iter().flat_map(|batch| &batch.recorded);
        branches.filter(|index| **index != winner.index).map(|index| Frame { of: winner.of, index: *index }).collect()
    }

    /// Waits for the losers' effects, records the winner, and ends the losers.
    fn decide(&mut self, id: CallId, winner: Frame, is_reported: bool) -> Flow {
        let losers = self.losers(winner);
        if !is_reported {
            if losers.iter().any(|loser| self.replay.unclaimed_effect(Some(*loser)).is_some()) {
                self.order.awaiting_claims.insert(id);
                return Err(Pause::Until(Activity::Idle));
            }
            let inside = losers.iter().flat_map(|loser| self.calls.inside(Some(*loser)));
            let wanted: Vec<_> = inside.filter(|id| self.calls.find(*id).is_some_and(|it| !it.is_cancelled)).collect();
            wanted.into_iter().for_each(|id| self.withdraw(id));
            if !losers.iter().all(|loser| self.is_drained(Some(*loser))) {
                return Err(Pause::Until(Activity::Idle));
            }
            match &mut self.batch_mut(winner.of)?.race {
                Some(Race::Won { is_reported, .. }) => *is_reported = true,
                _ => return Err(bug("a decision on a race that nobody has won").into()),
            }
            return self.report(id, Fact::Decided { index: winner.index });
        }
        for loser in losers {
            self.end_frame(loser);
            self.vacate(loser);
        }
        let batch = self.batch_mut(winner.of)?;
        batch.race = Some(Race::Decided(winner.index));
        batch.pending.clear();
        batch.items.clear();
        Ok(())
    }
}
