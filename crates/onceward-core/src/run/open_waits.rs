//! An index of a run's open waits. A run may wait for thousands of children or answers at once, and each change to it
//! asks which wait is due or concerned, so that must not take a look at them all.

use std::collections::{BTreeMap, BTreeSet};

use super::CallRecord;
use crate::{RunId, Seq, Timestamp, WaitKind};

/// Each wait is known by the entry that opened its call.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct OpenWaits {
    all: BTreeMap<Seq, (WaitKind, Option<Timestamp>, Option<RunId>)>,
    by_kind: BTreeMap<WaitKind, BTreeSet<Seq>>,
    by_deadline: BTreeSet<(Timestamp, Seq)>,
    by_child: BTreeSet<(RunId, Seq)>,
}

impl OpenWaits {
    /// Brings the index up to date with a call that has changed.
    pub(super) fn update(&mut self, record: &CallRecord) {
        let seq = record.seq;
        self.remove(seq);
        let Some(pending) = record.open_wait() else { return };
        self.all.insert(seq, (record.wait_kind(), pending.next_due(), pending.child.clone()));
        self.by_kind.entry(record.wait_kind()).or_default().insert(seq);
        self.by_deadline.extend(pending.next_due().map(|deadline| (deadline, seq)));
        self.by_child.extend(pending.child.clone().map(|child| (child, seq)));
    }

    pub(super) fn remove(&mut self, seq: Seq) {
        let Some((kind, deadline, child)) = self.all.remove(&seq) else { return };
        if self.by_kind.get_mut(&kind).is_some_and(|waits| waits.remove(&seq) && waits.is_empty()) {
            self.by_kind.remove(&kind);
        }
        deadline.map(|deadline| self.by_deadline.remove(&(deadline, seq)));
        child.map(|child| self.by_child.remove(&(child, seq)));
    }

    /// All of them, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = Seq> {
        self.all.keys().copied()
    }

    pub(super) fn kinds(&self) -> impl Iterator<Item = WaitKind> {
        self.by_kind.keys().copied()
    }

    pub(super) fn of_kind(&self, kind: WaitKind) -> impl Iterator<Item = Seq> {
        self.by_kind.get(&kind).into_iter().flatten().copied()
    }

    pub(super) fn for_child(&self, child: &RunId) -> impl Iterator<Item = Seq> {
        self.by_child.range((child.clone(), Seq(0))..=(child.clone(), Seq(u64::MAX))).map(|(_, seq)| *seq)
    }

    /// The earliest deadline or reminder, and the wait that has it.
    pub(super) fn first_due(&self) -> Option<(Timestamp, Seq)> {
        self.by_deadline.first().copied()
    }
}
