//! The tree of the simulated store. Processes seal it through the same faults as they meet in all else.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use onceward_core::{JournalId, Result, Seq, Timestamp};
use onceward_store::{
    Archive, IdempotencyRecord, IncidentRow, Indexed, LEAF_EVERY, Leaf, Order, SealRow, Store, Unsealed,
};

use crate::disk::Disk;
use crate::process::{Process, unsimulated};

impl Disk {
    fn numbered(&self) -> impl DoubleEndedIterator<Item = (u64, JournalId)> {
        self.made.iter().enumerate().map(|(at, journal)| (at as u64 + 1, journal.clone()))
    }

    fn unsealed(&self, number: u64, journal: JournalId) -> Vec<Unsealed> {
        let from = self.leaves.iter().rfind(|leaf| leaf.journal == journal).map_or(Seq(0), |leaf| leaf.seq.next());
        let len = self.head(&journal).map_or(from, |head| head.len);
        let rows = self.read(&journal, &(from..len)).into_iter();
        rows.filter(|row| row.seq.next() == len || row.seq.next().0 % LEAF_EVERY == 0)
            .map(|row| Unsealed { number, journal: journal.clone(), seq: row.seq, envelope: row.envelope })
            .collect()
    }
}

impl Process {
    async fn at_disk<T>(&self, work: impl FnOnce(&mut Disk) -> T) -> Result<T> {
        self.round_trip(|| work(&mut self.world.disk.lock())).await
    }
}

#[async_trait]
impl Archive for Process {
    async fn seal(&self) -> Result<Option<SealRow>> {
        self.at_disk(|disk| disk.note.clone().map(|note| SealRow { size: disk.leaves.len() as u64, note })).await
    }

    async fn unsealed(&self, after: u64, limit: usize) -> Result<Vec<Unsealed>> {
        self.at_disk(|disk| {
            let journals = disk.numbered().filter(|(number, _)| *number > after);
            journals.flat_map(|(number, journal)| disk.unsealed(number, journal)).take(limit).collect()
        })
        .await
    }

    async fn extend(&self, leaves: Vec<Leaf>, note: String) -> Result<bool> {
        self.at_disk(|disk| {
            let follows = leaves.first().is_some_and(|first| first.number == disk.leaves.len() as u64);
            if follows {
                disk.leaves.extend(leaves);
                disk.note = Some(note);
            }
            follows
        })
        .await
    }

    async fn leaves(&self, numbers: Vec<u64>) -> Result<Vec<Leaf>> {
        self.at_disk(|disk| disk.leaves.iter().filter(|leaf| numbers.contains(&leaf.number)).cloned().collect()).await
    }

    async fn leaves_of(&self, journal: &JournalId, range: Range<Seq>) -> Result<Vec<(Seq, u64)>> {
        let is_wanted = |leaf: &&Leaf| leaf.journal == *journal && range.contains(&leaf.seq);
        self.at_disk(|disk| disk.leaves.iter().filter(is_wanted).map(|leaf| (leaf.seq, leaf.number)).collect()).await
    }

    async fn journals_by_age(&self, order: Order, limit: usize) -> Result<Vec<(u64, JournalId)>> {
        let Order::Before(before) = order else { return Err(unsimulated()) };
        self.at_disk(|disk| disk.numbered().rev().filter(|(number, _)| *number < before).take(limit).collect()).await
    }

    async fn indexed(&self, after: i64, limit: usize) -> Result<Vec<Indexed>> {
        self.at_disk(|disk| {
            let indexed = |(number, journal): (u64, JournalId)| {
                let (len, written) = (disk.head(&journal)?.len, disk.indexed.get(&journal)?);
                Some(Indexed::of(number as i64, journal, len, written))
            };
            disk.numbered().filter(|(number, _)| *number as i64 > after).filter_map(indexed).take(limit).collect()
        })
        .await
    }

    async fn count_entries(&self) -> Result<u64> {
        self.at_disk(|disk| disk.log.len() as u64).await
    }

    async fn forks(&self, _: &JournalId) -> Result<Vec<JournalId>> {
        Err(unsimulated())
    }

    async fn incidents(&self, _: Timestamp, _: u64, _: usize) -> Result<Vec<IncidentRow>> {
        Err(unsimulated())
    }

    async fn idempotency_records(&self, _: Option<&IdempotencyRecord>, _: usize) -> Result<Vec<IdempotencyRecord>> {
        Err(unsimulated())
    }

    async fn scrub(&self) -> Result<()> {
        Err(unsimulated())
    }

    async fn snapshot(&self) -> Result<Arc<dyn Store>> {
        Err(unsimulated())
    }
}
