//! Driving maps and loops.

use onceward_core::run::{Fact, Frame, Loop, Progress};
use onceward_core::{Error, Result, Seq, Value};

use super::Place;
use super::call::{Call, Delivery};
use super::state::{Activity, Batch, Slot};

/// Where a loop stands.
#[derive(Clone, Debug)]
pub enum LoopAt {
    /// A turn is to be run.
    Turn(Turn),
    /// It is done.
    Done(Delivery),
}

/// One pass of a loop.
#[derive(Clone, Debug)]
pub struct Turn {
    /// Where its calls are made.
    pub place: Place,
    /// The checkpoint that it starts from.
    pub state: Value,
    /// The version of that checkpoint. If the code's is higher, the state must first be upgraded.
    pub version: u32,
}

impl Call {
    /// Begins or resumes a map of `len` items, `limit` at a time. Returns the results that are already on record.
    pub async fn open_map(&self, len: u64, limit: usize) -> Result<Vec<(u64, Value)>> {
        if limit == 0 {
            return Err(Error::Invalid("the limit of a map must be at least 1".to_owned()));
        }
        let seq = self.open_frames(Fact::MapStarted).await?;
        let mut state = self.shared.state.lock();
        let done = match state.slots.get(&self.id).and_then(|slot| slot.record.as_ref()).map(|it| &it.progress) {
            Some(Progress::Map(map)) => map.items.clone(),
            _ => return Err(Error::Stopped),
        };
        let unfinished = state.replay.unfinished_items(seq);
        let fresh = (0..len).filter(|index| !done.contains_key(index) && !unfinished.contains(index));
        let pending = unfinished.iter().copied().chain(fresh).collect();
        state.batches.insert(seq, Batch { slot: self.id, limit, pending, unfinished, running: Default::default() });
        Ok(done.into_iter().map(|(index, (_, result))| (index, result)).collect())
    }

    /// Waits for room, and hands out the next item to run. Each must come back through [`end_item`](Self::end_item).
    pub async fn next_item(&self) -> Result<Option<(u64, Place)>> {
        let seq = self.seq()?;
        self.until(|state, _| {
            let batch = state.batches.get_mut(&seq)?;
            let Some(&index) = batch.pending.front() else { return Some(None) };
            // While anything is held, a fresh item could only join it.
            if batch.running.len() >= batch.limit || (state.held > 0 && !batch.unfinished.contains(&index)) {
                return None;
            }
            batch.pending.pop_front();
            batch.running.insert(index);
            let item = Frame { of: seq, index };
            state.frames.insert(item);
            state.stir();
            Some(Some((index, self.place.enter(item))))
        })
        .await
    }

    /// Records an item's result. An item that raised has none: it stays unfinished, and a replay runs it again.
    pub async fn end_item(&self, index: u64, result: Option<Value>) -> Result<()> {
        let item = Frame { of: self.seq()?, index };
        let ended = match result {
            Some(result) => self.end_frame(item, "an item returned", Fact::Item { index, result }).await,
            None => Ok(()),
        };
        self.shared.state.lock().vacate(item);
        ended
    }

    /// Records that every item has returned, and waits for the map's turn to be delivered.
    pub async fn finish_map(&self) -> Result<()> {
        if self.slot(|slot| slot.outcome_at().is_none())? {
            self.report(Fact::MapCompleted).await?;
        }
        self.deliver().await.map(drop)
    }

    /// Begins or resumes a loop whose state is at `version`.
    pub async fn open_loop(&self, version: u32, schema: Value, can_upgrade: bool) -> Result<LoopAt> {
        self.open_frames(Fact::LoopStarted { version, schema }).await?;
        let mismatch =
            |slot: &mut Slot| turns(slot).filter(|_| slot.outcome_at().is_none())?.mismatch(version, can_upgrade);
        match self.slot(mismatch)? {
            Some(why) => Err(self.diverge(&why).await),
            None => self.loop_at().await,
        }
    }

    /// Ends the turn with a new state.
    pub async fn checkpoint(&self, state: Value, version: u32, schema: Value) -> Result<LoopAt> {
        let turn = self.turn()?;
        self.end_frame(turn, "the turn ended", Fact::Checkpoint { turn: turn.index, state, version, schema }).await?;
        self.loop_at().await
    }

    /// Ends the turn, and the loop with it.
    pub async fn finish_loop(&self, result: Value) -> Result<LoopAt> {
        let turn = self.turn()?;
        self.end_frame(turn, "the loop ended", Fact::LoopCompleted { turn: turn.index, result }).await?;
        self.loop_at().await
    }

    async fn loop_at(&self) -> Result<LoopAt> {
        let next = |slot: &mut Slot| {
            turns(slot).filter(|_| slot.outcome_at().is_none()).map(|it| (it.state.clone(), it.version))
        };
        let Some((state, version)) = self.slot(next)? else { return self.deliver().await.map(LoopAt::Done) };
        let turn = self.turn()?;
        self.until(|state, _| Some(state.frames.insert(turn))).await?;
        Ok(LoopAt::Turn(Turn { place: self.place.enter(turn), state, version }))
    }

    async fn open_frames(&self, start: Fact) -> Result<Seq> {
        self.admit().await?;
        if self.slot(|slot| slot.record.as_ref().is_none_or(|record| record.progress == Progress::None))? {
            self.may_begin()?;
            self.report(start).await?;
        }
        self.set(Activity::Idle);
        self.seq()
    }

    async fn end_frame(&self, frame: Frame, how: &str, fact: Fact) -> Result<()> {
        self.shared.drain(&self.place.enter(frame), how.to_owned()).await?;
        self.report(fact).await?;
        self.shared.state.lock().end_frame(frame);
        Ok(())
    }

    fn seq(&self) -> Result<Seq> {
        self.slot(|slot| slot.record.as_ref().map(|record| record.seq))?.ok_or(Error::Stopped)
    }

    fn turn(&self) -> Result<Frame> {
        let index = self.slot(|slot| turns(slot).map(|turns| turns.turn))?.ok_or(Error::Stopped)?;
        Ok(Frame { of: self.seq()?, index })
    }
}

fn turns(slot: &Slot) -> Option<&Loop> {
    match &slot.record.as_ref()?.progress {
        Progress::Loop(turns) => Some(turns),
        _ => None,
    }
}
