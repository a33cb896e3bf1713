//! Calls that a budget delays until other attempts have ended.
//!
//! Those of one name stand in a line, and only the first keeps asking. Otherwise each attempt that ended would have all
//! of them ask again.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward_core::Result;

use super::call::Call;
use super::state::{Activity, Slot, SlotId, State};
use crate::client::poll_pause;

/// How often a call asks though it is not first. It is woken when it becomes so.
const ASK_ANYWAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Line {
    waiting: BTreeSet<SlotId>,
    /// Whether the user has been told that calls of this name are delayed.
    is_told: bool,
}

impl State {
    fn line(&self, id: SlotId) -> Option<&Line> {
        self.lines.get(&self.slots.get(&id)?.call.key.site.name)
    }

    fn is_first_in_line(&self, id: SlotId) -> bool {
        self.line(id).is_some_and(|line| line.waiting.first() == Some(&id))
    }

    /// Whether any call is executing or will go on by itself. One that is in line will not, once an attempt ahead of it
    /// has stopped half way to wait for somebody.
    pub(super) fn has_working_call(&self) -> bool {
        let is_stopped = |slot: &Slot| slot.meter.attempt().is_some() && matches!(slot.activity, Activity::Waiting(_));
        let is_jammed = !self.lines.is_empty() && self.slots.values().any(is_stopped);
        let is_stuck = |id: &SlotId| is_jammed && self.line(*id).is_some_and(|line| line.waiting.contains(id));
        self.slots.iter().any(|(id, it)| matches!(it.activity, Activity::Busy | Activity::Affecting) && !is_stuck(id))
    }

    pub(super) fn leave_line(&mut self, id: SlotId) {
        let line = self.slots.get(&id).and_then(|slot| self.lines.get_mut(&slot.call.key.site.name));
        if line.is_some_and(|line| line.waiting.remove(&id)) {
            self.wake_lines();
        }
    }

    /// Has the first call of each line ask again.
    pub(super) fn wake_lines(&self) {
        let firsts = self.lines.values().filter_map(|line| self.slots.get(line.waiting.first()?));
        firsts.for_each(|slot| slot.bell.notify_waiters());
    }
}

impl Call {
    /// Waits until the call is to ask again. The first of its name returns at once, with a notice.
    pub(super) async fn wait_in_line(&self, round: u32) -> Result<Option<String>> {
        let (name, has_ceiling) = self.slot(|it| (it.call.key.site.name.clone(), it.meter.tolls.has_ceiling()))?;
        let was_first = {
            let mut state = self.shared.state.lock();
            state.set(self.id, Activity::Busy);
            let line = state.lines.entry(name.clone()).or_default();
            if !std::mem::replace(&mut line.is_told, true) {
                let remedy = match has_ceiling {
                    true => "",
                    false => ". To have more go at once, declare its cost (0 if it is free), or limit a model's output",
                };
                let run = &self.shared.run;
                return Ok(Some(format!(
                    "in run {run}, {name} waits for other calls to end, to stay within a budget{remedy}"
                )));
            }
            line.waiting.insert(self.id);
            state.is_first_in_line(self.id)
        };
        let mut rung = false;
        let woken = self.until(|state, id| {
            (std::mem::replace(&mut rung, true) || (!was_first && state.is_first_in_line(id))).then_some(())
        });
        let pause = if was_first { poll_pause(round) } else { ASK_ANYWAY };
        tokio::time::timeout(pause, woken).await.unwrap_or(Ok(())).map(|()| None)
    }
}
