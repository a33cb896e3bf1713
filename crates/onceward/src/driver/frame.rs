//! Driving maps and loops.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward_core::run::{Attempt, Fact, Frame, Loop, MaxAge, Progress, Replay, StepPolicy};
use onceward_core::{Error, Result, Seq, Value};

use super::call::Call;
use super::spec::{Action, CallSpec, Delivery, Policy};
use super::state::{Activity, Batch, Slot, State};
use super::{Place, Realism, Tolls};

/// How long the favourite of a `first` has to itself.
const HEAD_START: Duration = Duration::from_millis(250);

/// Where a loop stands.
#[derive(Clone, Debug)]
pub enum LoopAt {
    /// A turn is to be run.
    Turn(Turn),
    /// Reality is to be read for this turn, which makes no call yet. Pass what came of that to [`Call::observed`] or to
    /// [`Call::unobserved`].
    Reconcile(Turn),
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
    /// Whether a person wrote it, in which case parts of it may lack the tags of their types.
    pub by_hand: bool,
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
        let first = state.replay.unfinished_items(seq);
        let unfinished: BTreeSet<_> = first.iter().copied().collect();
        let fresh = (0..len).filter(|index| !done.contains_key(index) && !unfinished.contains(index));
        let pending = first.into_iter().chain(fresh).collect();
        state.batches.insert(
            seq,
            Batch {
                slot: self.id,
                limit,
                pending,
                unfinished,
                running: Default::default(),
                winner: None,
                favourite: None,
            },
        );
        Ok(done.into_iter().map(|(index, (_, result))| (index, result)).collect())
    }

    /// Waits for room, and hands out the next item to run. Each must come back through [`end_item`](Self::end_item).
    pub async fn next_item(&self) -> Result<Option<(u64, Place)>> {
        let seq = self.seq()?;
        let decided = |state: &mut State, _| {
            let batch = state.batches.get(&seq)?;
            (batch.favourite.is_none_or(|it| batch.pending.front() == Some(&it) || batch.running.len() > 1)
                || batch.winner.is_some())
            .then_some(())
        };
        if decided(&mut self.shared.state.lock(), self.id).is_none() {
            tokio::time::timeout(HEAD_START, self.until(decided)).await.unwrap_or(Ok(()))?;
        }
        self.until(|state, _| {
            let batch = state.batches.get_mut(&seq)?;
            let Some(&index) = batch.pending.front() else { return Some(None) };
            // While anything is held, a fresh item could only join it.
            if batch.running.len() >= batch.limit || (state.held > 0 && !batch.unfinished.contains(&index)) {
                return None;
            }
            let item = Frame { of: seq, index };
            if matches!(self.policy, Policy::Map) && !batch.running.is_empty() && state.replay.is_early(item) {
                return None;
            }
            batch.pending.pop_front();
            batch.running.insert(index);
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

    /// Waits for the turn of an error that is about to come out of this map or loop. The error itself is not recorded,
    /// as a replay makes it again, but a race must see it come at the same point.
    pub async fn raising(&self) -> Result<()> {
        if !self.slot(|slot| slot.call.ordered && slot.record.is_some())? {
            return Ok(());
        }
        let spec = CallSpec::new(Replay::RAISED, Value::default(), true, Policy::Step(StepPolicy::default()));
        let spec = CallSpec { tolls: Tolls::builtin(), ..spec };
        let marker = Self::open(&self.shared, &self.place.scope(&self.seq()?.to_string()), spec)?;
        if let Action::Execute(_) = marker.start().await? {
            marker.attempted(Attempt::Returned(Value::default())).await?;
        }
        *self.marker.lock() = Some(Box::new(marker));
        Ok(())
    }

    /// Begins or resumes a loop whose state is at `version`.
    pub async fn open_loop(&self, version: u32, schema: Value, can_upgrade: bool, realism: Realism) -> Result<LoopAt> {
        self.slot(|slot| slot.realism = realism)?;
        self.open_frames(Fact::LoopStarted { version, schema }).await?;
        if let (true, Ok(opened)) = (realism.reconciles, self.seq()) {
            self.shared.state.lock().inherited.note_loop(opened);
        }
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

    pub(super) async fn loop_at(&self) -> Result<LoopAt> {
        let next = |slot: &mut Slot| {
            turns(slot).filter(|_| slot.outcome_at().is_none()).map(|it| (it.state.clone(), it.version, it.by_hand))
        };
        let Some((state, version, by_hand)) = self.slot(next)? else { return self.deliver().await.map(LoopAt::Done) };
        let turn = self.turn()?;
        self.may_begin().await?;
        let mut place = self.place.enter(turn);
        if self.ready_to_reconcile(turn).await? {
            return Ok(LoopAt::Reconcile(Turn { place, state, version, by_hand }));
        }
        place.max_ages.extend(self.slot(|slot| slot.realism.max_age)?.map(|age| MaxAge { turn, ms: age.into() }));
        self.set(Activity::Idle);
        self.shared.state.lock().frames.insert(turn);
        Ok(LoopAt::Turn(Turn { place, state, version, by_hand }))
    }

    async fn open_frames(&self, start: Fact) -> Result<Seq> {
        self.admit().await?;
        if self.slot(|slot| slot.record.as_ref().is_none_or(|record| record.progress == Progress::None))? {
            self.stay_on_record(|_| false).await?;
            self.may_begin().await?;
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

    pub(super) fn seq(&self) -> Result<Seq> {
        self.slot(|slot| slot.record.as_ref().map(|record| record.seq))?.ok_or(Error::Stopped)
    }

    pub(super) fn turn(&self) -> Result<Frame> {
        let index = self.slot(|slot| turns(slot).map(|turns| turns.turn))?.ok_or(Error::Stopped)?;
        Ok(Frame { of: self.seq()?, index })
    }
}

pub(super) fn turns(slot: &Slot) -> Option<&Loop> {
    match &slot.record.as_ref()?.progress {
        Progress::Loop(turns) => Some(turns),
        _ => None,
    }
}
