//! The checks that need entries in their order: links, erasures, forks, retired keys and the guarantees.

use std::collections::{BTreeMap, HashSet};

use onceward_core::audit::{Audit, Outline};
use onceward_core::{Digest, Entry, Error, Event, JournalId, Result, Seq};

use super::Journal;
use super::cutter::malformed;
use crate::Checked;

/// How many unfinished journals are named.
const NAMED: usize = 5;

/// An entry whose signature, commitment and proof hold.
pub(super) struct Opened {
    pub(super) checked: Checked,
    /// If a retired key signed it, the number of leaves that it must be under.
    pub(super) retired_at: Option<u64>,
    pub(super) has_payload: bool,
    /// The leaf that it is, and the hash of that.
    pub(super) leaf: Option<(u64, Digest)>,
}

/// What has been seen of the journals.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) journals: u64,
    pub(super) entries: u64,
    pub(super) erased: u64,
    /// Entries that no leaf covers.
    pub(super) unsealed: u64,
    /// Verdicts that rest on what effects returned.
    pub(super) verdicts_on_effects: u64,
    /// How many runs and records have not ended, and the first few.
    pub(super) unfinished: (u64, Vec<JournalId>),
}

#[derive(Default)]
pub(super) struct Journals {
    open: Option<Open>,
    /// The hashes of their names.
    seen: HashSet<Digest>,
    /// For each journal that is yet to come, the entries that forks go on from.
    links: BTreeMap<JournalId, Links>,
    /// A retired key's entry that no leaf covers. It waits for the list of leaves, which may show that one was cut off.
    late: Option<Error>,
    tally: Tally,
}

/// By the first entry of each fork: the fork, and the hash that it gives the entry before.
type Links = BTreeMap<Seq, Vec<(JournalId, Option<Digest>)>>;

struct Open {
    head: Journal,
    next: Seq,
    prev: Option<Digest>,
    links: Links,
    audit: Audit,
    /// The first entry with no payload.
    bare: Option<Seq>,
    /// The first entry that no leaf covers yet.
    unsealed: Seq,
    /// Of those from there on that a retired key signed, the one that must be under the fewest leaves.
    owed: Option<(u64, Seq)>,
}

fn orphan(fork: &JournalId, first: Seq) -> Error {
    Error::tampered(fork, first, "it does not follow the run that it was forked from")
}

fn signed_too_late(journal: &JournalId, seq: Seq) -> Error {
    Error::tampered(journal, seq, "it is signed by a retired key, and was not in the ledger when that key was retired")
}

impl Journals {
    pub(super) fn begin(&mut self, head: Journal) -> Result<()> {
        self.close()?;
        let name = &head.name;
        if !self.seen.insert(Digest::of(name.0.as_bytes())) {
            return Err(malformed(format_args!("it has {name} twice")));
        } else if head.len <= head.first || head.parent.is_some() != (head.first > Seq(0)) {
            return Err(Error::tampered(name, Seq(0), "it is missing"));
        }
        // A fork of a fork may go on from an entry that both have from further up.
        let mut inherited = self.links.remove(name).unwrap_or_default();
        let links = inherited.split_off(&head.first.next());
        for (first, forks) in inherited {
            let parent = head.parent.clone().ok_or_else(|| orphan(name, first))?;
            self.links.entry(parent).or_default().entry(first).or_default().extend(forks);
        }
        let (next, audit) = (head.first, Audit::default());
        self.open = Some(Open { head, next, prev: None, links, audit, bare: None, unsealed: next, owed: None });
        Ok(())
    }

    /// `content` is what the entry says, if it is a record's.
    pub(super) fn see(&mut self, entry: Opened, content: Option<Entry>) -> Result<()> {
        let Opened { checked, retired_at, has_payload, leaf } = entry;
        let open = self.open.as_mut().ok_or_else(|| malformed("it has an entry of no journal"))?;
        let (header, seq, journal) = (&checked.header, checked.header.seq, &open.head.name);
        match &open.head.parent {
            _ if seq >= open.head.len => return Err(Error::tampered(journal, seq, "its journal ends before it")),
            Some(parent) if seq == open.head.first && header.kind == "run.forked" => {
                let forks = self.links.entry(parent.clone()).or_default().entry(seq).or_default();
                forks.push((journal.clone(), header.prev));
            }
            Some(_) if seq == open.head.first => return Err(Error::tampered(journal, Seq(0), "it is missing")),
            _ => checked.check_link(open.prev)?,
        }
        (open.next, open.prev) = (seq.next(), Some(checked.hash));
        if let Some((fork, _)) = open.links.remove(&open.next).iter().flatten().find(|(_, hash)| *hash != open.prev) {
            return Err(orphan(fork, open.next));
        }
        open.bare = open.bare.or((!has_payload).then_some(seq));
        if !has_payload && open.next == open.head.len {
            return Err(Error::tampered(journal, open.bare.unwrap_or(seq), "its payload is missing"));
        }

        open.owed = open.owed.into_iter().chain(retired_at.map(|leaves| (leaves, seq))).min();
        if let Some((number, _)) = leaf {
            if let Some((_, seq)) = open.owed.take().filter(|(leaves, _)| number >= *leaves) {
                return Err(signed_too_late(journal, seq));
            }
            open.unsealed = open.next;
        }

        if !Event::KINDS.contains(&header.kind.as_str()) {
            return Err(Error::newer_format(format_args!("entry {seq} of {journal} is of kind {:?}", header.kind)));
        }
        let broken = |reason: &str| Error::Violation { journal: journal.clone(), seq, reason: reason.to_owned() };
        let outline = Outline { seq, kind: &header.kind, epoch: header.epoch, settles: header.settles };
        open.audit.see(outline).map_err(broken)?;
        if let Some(entry) = content.filter(|_| open.bare.is_none()) {
            open.audit.see_record(&entry).map_err(broken)?;
            if let Event::RecordJudged { checks, .. } = &entry.event {
                self.tally.verdicts_on_effects += u64::from(checks.iter().any(|check| check.rule.effect.is_some()));
            }
        }
        self.tally.entries += 1;
        Ok(())
    }

    /// Ends the journal that is being read.
    pub(super) fn close(&mut self) -> Result<()> {
        let Some(Open { head, next, links, audit, bare, unsealed, owed, .. }) = self.open.take() else { return Ok(()) };
        let journal = head.name;
        if next < head.len || !links.is_empty() {
            return Err(Error::tampered(&journal, next, "it is missing"));
        } else if let Some(seq) = bare.filter(|_| !audit.is_erased()) {
            return Err(Error::tampered(&journal, seq, "its payload is missing, and no entry says that it was erased"));
        }
        self.late = self.late.take().or(owed.map(|(_, seq)| signed_too_late(&journal, seq)));
        let tally = &mut self.tally;
        tally.journals += 1;
        tally.erased += u64::from(audit.is_erased());
        tally.unsealed += next.0 - unsealed.0;
        if matches!(journal.parts().0, "run" | "record") && !audit.is_finished() {
            let (count, named) = &mut tally.unfinished;
            *count += 1;
            named.extend((named.len() < NAMED).then_some(journal));
        }
        Ok(())
    }

    pub(super) fn has(&self, journal: &JournalId) -> bool {
        self.seen.contains(&Digest::of(journal.0.as_bytes()))
    }

    pub(super) fn finish(mut self) -> Result<Tally> {
        self.close()?;
        match self.links.keys().next() {
            Some(parent) => Err(Error::tampered(parent, Seq(0), "it is missing, though a fork goes on from it")),
            None => self.late.map_or(Ok(self.tally), Err),
        }
    }
}
