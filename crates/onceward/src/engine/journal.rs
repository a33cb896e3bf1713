//! A journal in memory: its folded state, the end of its chain, and the entries that wait to be appended.
//!
//! Most entries of a long run belong to turns that have ended. Now and then the engine writes a *bookmark*, which lists
//! the earlier entries that the fold still needs. A load reads those, and whatever follows the bookmark. The list is
//! signed like any entry, so nothing can be hidden from a load by editing it; and it holds no state of its own, so the
//! shape of the fold never becomes a stored format.

use std::collections::BTreeMap;

use onceward_core::{Digest, Draft, Entry, Error, Event, Fold, JournalId, Result, Seq, Span, Timestamp};
use onceward_ledger::{Chain, Packer, Secret, Signed, Tip};
use onceward_store::Write;

use super::reader::Reader;
use super::{Engine, LOCAL_PRINCIPAL};
use crate::random;

/// A bookmark must spare a load this many entries, and `SPAN_COST` more for each separate read that it asks for.
const BOOKMARK_COST: usize = 32;
const SPAN_COST: usize = 8;

pub(super) struct Journal<S> {
    pub(super) state: S,
    pub(super) tip: Tip,
    /// The time of the first entry.
    pub(super) began: Timestamp,
    chain: Chain,
    packer: Packer,
    /// The hashes of the entries that a load would read.
    live: BTreeMap<Seq, Digest>,
    /// How many those must be before a bookmark is thought about again.
    review_at: usize,
    staged: Vec<Signed>,
    staged_bookmark: Option<Seq>,
}

impl<S: Fold + Send> Journal<S> {
    /// A journal that has no entries yet.
    pub(super) fn new(engine: &Engine, journal: JournalId) -> Result<Self> {
        Ok(Self::on(Chain { ledger: engine.ledger, journal, secret: Secret(random::bytes()?) }))
    }

    fn on(chain: Chain) -> Self {
        Self {
            state: S::default(),
            tip: Tip::default(),
            began: Timestamp::default(),
            chain,
            packer: Packer::default(),
            live: BTreeMap::new(),
            review_at: BOOKMARK_COST,
            staged: Vec::new(),
            staged_bookmark: None,
        }
    }

    /// Reads what the fold needs of a journal.
    pub(super) async fn load(engine: &Engine, id: JournalId) -> Result<Self> {
        let Some(head) = engine.store.head(&id).await? else { return Self::new(engine, id) };
        let (spans, rest) = match head.bookmark {
            None => (Vec::new(), Seq(0)),
            Some(at) => match Reader::new(engine, id.clone(), &head).entry(at).await?.event {
                Event::Bookmarked { spans } => (spans, at),
                _ => return Err(Error::tampered(&id, at, "the store takes it for a bookmark")),
            },
        };
        if head.len <= rest {
            return Err(Error::tampered(&id, rest, "the journal has been cut short"));
        }
        let mut reader = Reader::new(engine, id, &head);
        let mut journal = Self::on(reader.chain.clone());
        for span in spans {
            journal.fold(&mut reader, span.first..span.last.next()).await?;
            if journal.tip.hash != Some(span.hash) {
                return Err(Error::tampered(&journal.chain.journal, span.last, "a bookmark names another entry here"));
            }
        }
        journal.fold(&mut reader, rest..head.len).await?;
        journal.packer = reader.packer;
        Ok(journal)
    }

    /// Reads all of a journal, checking every signature, and returns its length.
    pub(super) async fn audit(engine: &Engine, id: JournalId) -> Result<Seq> {
        let missing = || Error::tampered(&id, Seq(0), "it is missing");
        let head = engine.store.head(&id).await?.filter(|head| head.len > Seq(0)).ok_or_else(missing)?;
        let mut reader = Reader::new(engine, id.clone(), &head);
        reader.every_signature = true;
        Self::on(reader.chain.clone()).fold(&mut reader, Seq(0)..head.len).await?;
        if head.bookmark.is_some() {
            Self::load(engine, id.clone()).await?;
        }
        let beyond = engine.store.read(&id, head.len..head.len.next()).await?;
        if !beyond.is_empty() && engine.store.head(&id).await?.is_some_and(|now| now.len == head.len) {
            return Err(Error::tampered(&id, head.len, "the store no longer counts it"));
        }
        Ok(head.len)
    }

    async fn fold(&mut self, reader: &mut Reader<'_>, range: std::ops::Range<Seq>) -> Result<()> {
        reader
            .scan(range, |entry, checked| {
                self.state.apply(&entry).map_err(|reason| Error::tampered(&self.chain.journal, entry.seq, reason))?;
                self.tip = checked.tip();
                self.note(&entry);
                Ok(true)
            })
            .await
    }

    /// Folds in, signs and stages a new entry. After an error the journal must be loaded again.
    pub(super) fn push(&mut self, engine: &Engine, draft: Draft, now: Timestamp) -> Result<Entry> {
        let entry = draft.stamp(self.tip.next, now.max(self.tip.time), &engine.actor, LOCAL_PRINCIPAL);
        self.state.apply(&entry).map_err(|reason| {
            Error::Conflict(format!("{} cannot take a {} entry: {reason}", self.chain.journal, entry.event.kind()))
        })?;
        self.staged.push(self.chain.extend(&mut self.tip, &entry, &mut self.packer, &engine.key)?);
        self.note(&entry);
        Ok(entry)
    }

    fn note(&mut self, entry: &Entry) {
        self.live.extend(self.tip.hash.map(|hash| (entry.seq, hash)));
        if entry.seq == Seq(0) {
            self.began = entry.time;
        }
    }

    /// Stages a bookmark with the other new entries, if it would pay. Reviews get rarer as the state grows, so their
    /// cost per entry stays constant.
    pub(super) fn bookmark(&mut self, engine: &Engine) -> Result<()> {
        if self.staged.is_empty() || self.live.len() < self.review_at {
            return Ok(());
        }
        let needed = self.state.needed().unwrap_or_else(|| self.live.keys().copied().collect());
        let span = |run: &[Seq]| {
            let (first, last) = (*run.first()?, *run.last()?);
            Some(Span { first, last, hash: *self.live.get(&last)? })
        };
        let spans: Option<Vec<_>> = needed.chunk_by(|a, b| a.next() == *b).map(span).collect();
        let pays = |spans: &Vec<Span>| needed.len() + BOOKMARK_COST + SPAN_COST * spans.len() <= self.live.len();
        if let Some(spans) = spans.filter(pays) {
            self.live.retain(|seq, _| needed.binary_search(seq).is_ok());
            self.staged_bookmark = Some(self.push(engine, Event::Bookmarked { spans }.into(), self.tip.time)?.seq);
        }
        self.review_at = self.live.len() + BOOKMARK_COST.max(needed.len() / 2);
        Ok(())
    }

    /// The length of the journal without its staged entries.
    pub(super) fn stored(&self) -> Seq {
        Seq(self.tip.next.0 - self.staged.len() as u64)
    }

    /// Hands over the staged entries, if there are any.
    pub(super) fn take_write(&mut self) -> Option<Write> {
        (!self.staged.is_empty()).then(|| Write {
            journal: self.chain.journal.clone(),
            at: self.stored(),
            secret: self.chain.secret.0,
            entries: self.staged.drain(..).map(|signed| (signed.envelope, signed.payload)).collect(),
            time: self.tip.time,
            bookmark: self.staged_bookmark.take(),
            run: None,
            lease: None,
        })
    }
}
