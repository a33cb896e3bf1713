//! Driving a `first`: a map whose items race, and of which only the winner is completed.

use onceward_core::run::{Fact, Frame};
use onceward_core::{Error, Result, Value};

use super::call::Call;
use super::state::{Activity, State};

impl Call {
    /// Begins or resumes a race of `len` branches, which [`next_item`](Self::next_item) then hands out. Returns the
    /// winner and its result if those are on record.
    pub async fn open_first(&self, len: u64) -> Result<Option<(u64, Value)>> {
        let done = self.open_map(len, usize::MAX).await?.pop();
        let seq = self.seq()?;
        let winner =
            self.slot(|slot| (0..len).find(|index| slot.record.as_ref().is_some_and(|it| it.has_won(*index))))?;
        let mut state = self.shared.state.lock();
        let favourite = state.replay.favourite(seq).filter(|_| winner.is_none());
        let batch = state.batches.get_mut(&seq).ok_or(Error::Stopped)?;
        batch.unfinished.extend(0..len);
        batch.pending.retain(|index| winner.is_none_or(|winner| winner == *index));
        batch.pending.make_contiguous().sort_by_key(|index| Some(*index) != favourite);
        (batch.winner, batch.favourite) = (winner, favourite);
        Ok(done)
    }

    /// Says that branch `index` has returned or raised. If it is the first to, the others are withdrawn, and this
    /// returns `true`: the branch must then come back through [`end_item`](Self::end_item).
    pub async fn win(&self, index: u64) -> Result<bool> {
        let seq = self.seq()?;
        let losers: Vec<Frame> = {
            let mut state = self.shared.state.lock();
            let batch = state.batches.get_mut(&seq).ok_or(Error::Stopped)?;
            if let Some(winner) = batch.winner {
                return Ok(winner == index);
            }
            batch.winner = Some(index);
            // With a favourite, no branch has an effect to replay. Otherwise all must be played, to claim theirs.
            batch.pending.retain(|_| batch.favourite.is_none());
            let losers =
                batch.unfinished.iter().filter(|other| **other != index).map(|index| Frame { of: seq, index: *index });
            let losers: Vec<_> = losers.collect();
            for loser in &losers {
                state.replay.withdraw(*loser);
                state.begin_ending(Some(*loser), "another branch won".to_owned());
            }
            state.ring(|slot| {
                slot.activity == Activity::Held || slot.record.as_ref().is_some_and(|record| record.seq == seq)
            });
            losers
        };
        let all = |test: fn(&State, Option<Frame>) -> bool| {
            let losers = &losers;
            self.shared.until(move |state| match state.halted {
                Some(_) => Some(Err(Error::Stopped)),
                None => losers.iter().all(|loser| test(state, Some(*loser))).then_some(Ok(())),
            })
        };
        all(|state, loser| state.replay.unclaimed_effect(loser).is_none()).await?;
        self.shared.state.lock().withdraw(&losers);
        all(State::is_drained).await?;
        self.report(Fact::Decided { index }).await?;
        let mut state = self.shared.state.lock();
        for loser in losers {
            state.end_frame(loser);
            state.vacate(loser);
        }
        Ok(true)
    }
}
