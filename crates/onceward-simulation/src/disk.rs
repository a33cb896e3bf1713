//! The simulated store: journals in memory, which outlive every process.

use std::collections::BTreeMap;
use std::ops::Range;

use onceward_core::notice::Notice;
use onceward_core::{Epoch, JournalId, Millis, RunId, Seq, Timestamp};
use onceward_ledger::{Envelope, Header};
use onceward_store::{Chunks, Claim, Derived, Head, Leaf, Listing, Progress, Row, Write};

/// A lease, as the agent that runs under it knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) run: RunId,
    pub(crate) epoch: Epoch,
    /// How many times the run had been edited.
    pub(crate) edits: usize,
}

/// The time, journal and kind of every entry, in the order of their commits.
pub(crate) type Log = Vec<(Timestamp, JournalId, String)>;

struct Lease {
    grant: Grant,
    process: usize,
    until: Timestamp,
    /// Whether anybody has ever been told that nobody drives the run.
    lapsed: bool,
}

#[derive(Default)]
pub(crate) struct Disk {
    journals: BTreeMap<JournalId, (Head, Vec<Row>)>,
    /// The journals, in the order in which they were made.
    pub(crate) made: Vec<JournalId>,
    pub(crate) leaves: Vec<Leaf>,
    pub(crate) note: Option<String>,
    /// What has been written to the indexes, which `verify` checks.
    pub(crate) indexed: BTreeMap<JournalId, Derived>,
    leases: BTreeMap<RunId, Lease>,
    due: BTreeMap<RunId, Option<Timestamp>>,
    /// The latest lease that each process took.
    pub(crate) grants: BTreeMap<usize, Grant>,
    pub(crate) log: Log,
    /// The batches of each run's stream, by their ends.
    streams: BTreeMap<JournalId, BTreeMap<u64, Chunks>>,
    /// The lifecycle events.
    pub(crate) notices: Vec<Notice>,
    /// Whether a process has written under a lease that was not its own.
    pub(crate) trespassed: bool,
}

fn headers(write: &Write) -> impl Iterator<Item = Header> {
    write.entries.iter().filter_map(|(envelope, _)| Envelope::parse(envelope)?.header())
}

pub(crate) fn kinds(write: &Write) -> impl Iterator<Item = String> {
    headers(write).map(|header| header.kind)
}

impl Disk {
    pub(crate) fn append(&mut self, process: usize, writes: Vec<Write>, now: Timestamp) -> bool {
        let expected = |write: &Write| (write.at > Seq(0) && write.parent.is_none()).then_some(write.at);
        if writes.iter().any(|write| self.head(&write.journal).map(|head| head.len) != expected(write))
            || writes.iter().any(|write| write.term.is_some_and(|term| term != self.term()))
        {
            return false;
        }
        for write in writes {
            self.log.extend(kinds(&write).map(|kind| (now, write.journal.clone(), kind)));
            if let Some(run) = write.journal.run() {
                self.index(process, run, &write, now);
            }
            let indexed = self.indexed.entry(write.journal.clone()).or_default();
            (indexed.listing, indexed.updated) = (write.listing.clone().or(indexed.listing.take()), write.time);
            indexed.incidents.extend(&write.incidents);
            for batch in &write.chunks {
                self.streams
                    .entry(write.journal.clone())
                    .or_default()
                    .entry(batch.end)
                    .or_insert_with(|| batch.clone());
            }
            self.notices
                .extend(write.notices.iter().map(|it| serde_json::from_str::<Notice>(it).expect("it is a notice")));
            let Write { journal, at, secret, parent, entries, bookmark, .. } = write;
            let parent = parent.map(|parent| (parent, at));
            let new = Head { parent, len: at, bookmark: None, secret, erased: false, term: Seq(0) };
            self.made.extend((!self.journals.contains_key(&journal)).then(|| journal.clone()));
            let (head, rows) = self.journals.entry(journal).or_insert((new, Vec::new()));
            for (envelope, payload) in entries {
                rows.push(Row { seq: head.len, envelope, payload: Some(payload) });
                head.len = head.len.next();
            }
            head.bookmark = bookmark.or(head.bookmark);
        }
        true
    }

    fn index(&mut self, process: usize, run: RunId, write: &Write, now: Timestamp) {
        let owned = self.leases.get(&run).filter(|lease| lease.process == process).map(|lease| lease.grant.epoch);
        let owned = write.lease.map(|lease| lease.epoch).or(owned);
        let needs_lease = |it: &Header| it.epoch.is_some() && !["run.edited", "run.forked"].contains(&it.kind.as_str());
        self.trespassed |= headers(write).filter(needs_lease).any(|header| header.epoch != owned);
        if let Some(Listing::Run(listing)) = &write.listing {
            self.due.insert(run.clone(), listing.due);
            self.leases.retain(|of, _| listing.leased || *of != run);
        }
        if let Some(onceward_store::Lease { epoch, ttl, .. }) = write.lease {
            let grant = Grant { run: run.clone(), epoch, edits: self.edits(&run) };
            self.grants.insert(process, grant.clone());
            self.leases.insert(run, Lease { grant, process, until: now + ttl.into(), lapsed: false });
        }
    }

    pub(crate) fn claim(&mut self, Claim { limit, now, until, .. }: &Claim) -> Vec<RunId> {
        let is_free = |run: &RunId| self.leases.get(run).is_none_or(|lease| lease.until <= *now);
        let mut found: Vec<_> = self
            .due
            .iter()
            .filter_map(|(run, due)| Some((due.filter(|due| due <= now && is_free(run))?, run.clone())))
            .collect();
        found.sort_unstable();
        found.truncate(*limit);
        self.due.extend(found.iter().map(|(_, run)| (run.clone(), Some(*until))));
        found.into_iter().map(|(_, run)| run).collect()
    }

    pub(crate) fn began_an_effect_while_held(&self) -> bool {
        let kinds: Vec<_> = self.log.iter().map(|(_, _, kind)| kind.as_str()).collect();
        let mut held = kinds
            .split(|kind| *kind == "ledger.released")
            .flat_map(|it| it.iter().skip_while(|kind| **kind != "ledger.held"));
        held.any(|kind| ["effect.begun", "effect.retried"].contains(kind))
    }

    pub(crate) fn edits(&self, run: &RunId) -> usize {
        self.log.iter().filter(|(_, of, kind)| kind == "run.edited" && *of == run.journal()).count()
    }

    pub(crate) fn head(&self, journal: &JournalId) -> Option<Head> {
        self.journals.get(journal).map(|(head, _)| Head { term: self.term(), ..head.clone() })
    }

    fn term(&self) -> Seq {
        self.journals.get(&JournalId::ledger()).map_or(Seq(0), |(head, _)| head.len)
    }

    pub(crate) fn read(&self, journal: &JournalId, range: &Range<Seq>) -> Vec<Row> {
        let rows = self.journals.get(journal).into_iter().flat_map(|(_, rows)| rows);
        rows.filter(|row| range.contains(&row.seq)).cloned().collect()
    }

    pub(crate) fn journals(&self, after: Option<&JournalId>, limit: usize) -> Vec<JournalId> {
        self.journals.keys().filter(|journal| Some(*journal) > after).take(limit).cloned().collect()
    }

    pub(crate) fn stream(&self, journal: &JournalId) -> impl DoubleEndedIterator<Item = &Chunks> {
        self.streams.get(journal).into_iter().flat_map(BTreeMap::values)
    }

    /// What a reader is told of a journal. Nobody takes a run over for that, so no lease counts as lapsed by it.
    pub(crate) fn progress(&self, journal: &JournalId, now: Timestamp, is_dead: impl Fn(usize) -> bool) -> Progress {
        let lease = journal.run().and_then(|run| self.leases.get(&run));
        Progress {
            len: self.head(journal).map_or(0, |head| head.len.0),
            stream: self.stream(journal).next_back().map_or(0, |batch| batch.end),
            is_running: lease.is_some_and(|lease| now < lease.until && !is_dead(lease.process)),
            ..Progress::default()
        }
    }

    /// `is_dead` tells which processes are known to have died.
    pub(crate) fn is_driven(&mut self, run: &RunId, now: Timestamp, is_dead: impl Fn(usize) -> bool) -> bool {
        self.leases.get_mut(run).is_some_and(|lease| {
            let driven = now < lease.until && !is_dead(lease.process);
            lease.lapsed |= !driven;
            driven
        })
    }

    pub(crate) fn renew(&mut self, run: &RunId, epoch: Epoch, ttl: Millis, now: Timestamp) -> bool {
        self.leases.get_mut(run).filter(|lease| lease.grant.epoch == epoch).map(|it| it.until = now + ttl).is_some()
    }

    /// Whether `grant` has been its run's lease without a break.
    pub(crate) fn has_kept(&self, grant: &Grant) -> bool {
        self.leases.get(&grant.run).is_some_and(|lease| lease.grant == *grant && !lease.lapsed)
    }
}
