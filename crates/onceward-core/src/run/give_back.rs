//! Giving back the signals that were taken deep inside work that is thrown away.
//!
//! A branch that loses a `first`, or a turn that starts again or does not complete, gives back the signals that it took. The fold knows of
//! most. It has forgotten those in an item or a turn that had already ended there, so they are found in the journal.

use std::collections::{BTreeMap, HashMap};

use super::{CallKind, Frame, Progress, Run, Site};
use crate::{Draft, Entry, Event, Outcome, Seq};

/// A search for such signals.
pub struct ForgottenSignals {
    /// The frames that are thrown away, each with its last effect. A signal that an effect followed has been used.
    discarded: HashMap<Frame, Option<Seq>>,
    /// Whether a signal counts as used once a loop has checkpointed the turn that took it.
    turns_use_them: bool,
    /// The entry to read from.
    pub from: Seq,
    /// The calls that have been seen, by the entries that opened them.
    calls: HashMap<Seq, (CallKind, Site)>,
    /// By the entry that sent each, the signals that are taken, with the entry by which each was.
    taken: BTreeMap<Seq, Entry>,
}

impl Run {
    /// The search that `draft` calls for, if it throws away a frame in which items or turns may have ended.
    pub fn forgotten_signals(&self, draft: &Draft) -> Option<ForgottenSignals> {
        let of = draft.settles?;
        let (frames, turns_use_them) = match draft.event {
            Event::FirstDecided { index, .. } => (self.losers(of, index), true),
            Event::LoopDiscrepancy { turn, .. } => (vec![Frame { of, index: turn }], false),
            _ => return None,
        };
        let last_effect = |frame| self.within(frame).iter().filter_map(|record| record.last_effect()).max();
        self.search_for_signals(frames.into_iter().map(|frame| (frame, last_effect(frame))).collect(), turns_use_them)
    }

    /// The same for a `draft` that ends a conversation's turn with an error. That gives back even a signal that an effect
    /// followed, as the effect is left behind.
    pub fn signals_of_failed_turn(&self, draft: &Draft) -> Option<ForgottenSignals> {
        let has_failed = matches!(draft.event, Event::TurnEnded { outcome: Outcome::Error(_), .. });
        self.search_for_signals([(self.present_turn_frame().filter(|_| has_failed)?, None)].into(), false)
    }

    fn search_for_signals(
        &self,
        discarded: HashMap<Frame, Option<Seq>>,
        turns_use_them: bool,
    ) -> Option<ForgottenSignals> {
        let inside = discarded.keys().flat_map(|frame| self.within(*frame));
        let holders = inside.filter(|it| matches!(it.progress, Progress::Map(_) | Progress::Loop(_)));
        let from = holders.map(|record| record.seq).min()?;
        Some(ForgottenSignals { discarded, turns_use_them, from, calls: HashMap::new(), taken: BTreeMap::new() })
    }
}

impl ForgottenSignals {
    /// The kinds of entry that it needs to see.
    pub const KINDS: &[&str] = &["map.started", "loop.started", "signal.awaited", "signal.received", "signal.returned"];

    /// Takes in the next entry.
    pub fn see(&mut self, entry: Entry) {
        if let Some(call) = entry.event.call() {
            self.calls.insert(entry.settles.unwrap_or(entry.seq), (call.key.kind, call.key.site.clone()));
        }
        match entry.event {
            Event::SignalReceived { sent, .. } => drop(self.taken.insert(sent, entry)),
            Event::SignalReturned { sent, .. } => drop(self.taken.remove(&sent)),
            _ => {}
        }
    }

    /// The entries that put the signals back, given the `run` as it stands before the frames are thrown away.
    pub fn give_back(&self, run: &Run) -> Vec<Draft> {
        let returned = |entry: &Entry| {
            let call = entry.settles.filter(|call| run.call(*call).is_none())?;
            let ((_, site), Event::SignalReceived { sent, value, .. }) = (self.calls.get(&call)?, &entry.event) else {
                return None;
            };
            let mut frame = site.frame?;
            while !self.discarded.contains_key(&frame) {
                let (kind, outer) = self.calls.get(&frame.of)?;
                let is_a_finished_turn = *kind == CallKind::Loop && !run.is_open(frame);
                frame = outer.frame.filter(|_| !(is_a_finished_turn && self.turns_use_them))?;
            }
            let event = Event::SignalReturned { sent: *sent, name: site.name.clone(), value: value.clone() };
            (Some(entry.seq) > *self.discarded.get(&frame)?).then(|| run.draft(None, event))
        };
        self.taken.values().filter_map(returned).collect()
    }
}
