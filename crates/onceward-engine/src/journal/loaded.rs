//! A journal in memory: its folded state, the end of its chain, and the entries that wait to be appended.
//!
//! Most entries of a long run belong to turns that have ended. Now and then the engine writes a *bookmark*, which lists
//! the earlier entries that the fold still needs. A load reads those, and whatever follows the bookmark. The list is
//! signed like any entry, so nothing can be hidden from a load by editing it; and it holds no state of its own, so the
//! shape of the fold never becomes a stored format.

use std::collections::BTreeMap;
use std::sync::Arc;

use onceward_core::run::LeftoverCalls;
use onceward_core::{
    Digest, Draft, Entry, Error, Event, Fold, JournalId, JournaledHistories, Result, RunId, Seq, Span, Timestamp,
};
use onceward_ledger::{Chain, Checked, Packer, Secret, Signed, Tip};
use onceward_store::Write;

use super::cache::Share;
use super::footprint::Footprint;
use super::lineage::Lineage;
use super::reader::Reader;
use crate::Engine;
use crate::notary::Term;
use crate::random;

/// A bookmark must spare a load this many entries, and `SPAN_COST` more for each separate read that it asks for.
const BOOKMARK_COST: usize = 32;
const SPAN_COST: usize = 8;

pub(crate) struct Journal<S> {
    pub(crate) state: S,
    pub(crate) tip: Tip,
    /// The time of the first entry.
    pub(crate) began: Timestamp,
    /// The term in which it was read, and so in which its new entries are decided and signed.
    pub(crate) term: Arc<Term>,
    /// For a run, what has been read of the effects that it left behind. Each of its new effects is compared with them.
    pub(crate) leftover_calls: LeftoverCalls,
    /// For a run, the histories that its next entries and reports may continue.
    pub(crate) histories: JournaledHistories,
    /// For a run that is leased, its share of the cache, which goes by who last wrote under a lease.
    pub(super) share_if_leased: Share,
    footprint: Footprint,
    chain: Chain,
    packer: Packer,
    /// The hashes of the entries that a load would read.
    live: BTreeMap<Seq, Digest>,
    /// How many those must be before a bookmark is thought about again.
    review_at: usize,
    staged: Vec<Signed>,
    staged_bookmark: Option<Seq>,
    last_kind: &'static str,
    /// For a fork that is not stored yet, the journal that it is forked from.
    parent: Option<JournalId>,
}

impl<S: Fold + Send> Journal<S> {
    /// A journal that has no entries yet.
    pub(crate) fn new(engine: &Engine, journal: JournalId) -> Result<Self> {
        Ok(Self::on(engine, Chain { ledger: engine.ledger, journal, secret: Secret(random::bytes()?) }))
    }

    fn on(engine: &Engine, chain: Chain) -> Self {
        Self {
            state: S::default(),
            tip: Tip::default(),
            began: Timestamp::default(),
            term: engine.notary.term(),
            leftover_calls: LeftoverCalls::default(),
            histories: JournaledHistories::default(),
            share_if_leased: Share::Resting,
            footprint: Footprint::default(),
            chain,
            packer: Packer::default(),
            live: BTreeMap::new(),
            review_at: BOOKMARK_COST,
            staged: Vec::new(),
            staged_bookmark: None,
            last_kind: "",
            parent: None,
        }
    }

    /// Reads what the fold needs of a journal.
    pub(crate) async fn load(engine: &Engine, id: JournalId) -> Result<Self> {
        let Some(head) = engine.store.head(&id).await? else { return Self::new(engine, id) };
        Self::read(engine, &Lineage::trace(engine, id, &head).await?, head.bookmark, head.len).await
    }

    /// Reads what others have appended since. It must have nothing staged.
    pub(crate) async fn catch_up(mut self, engine: &Engine) -> Result<Self> {
        let (id, from) = (self.chain.journal.clone(), self.tip.next);
        let head = engine.store.head(&id).await?;
        let Some(head) = head.filter(|head| from > Seq(0) && head.len >= from) else {
            return Self::load(engine, id).await;
        };
        self.term = engine.notary.term_from(head.term).await?;
        if head.len == from {
            return Ok(self);
        }
        let mut reader = Reader::new(engine, Lineage::trace(engine, id.clone(), &head).await?);
        (reader.packer, reader.histories) = (std::mem::take(&mut self.packer), std::mem::take(&mut self.histories));
        let onwards = |entry: Entry, checked: &Checked| {
            let follows = entry.event.rewind().is_none() && checked.header.prev == self.tip.hash;
            if follows { self.fold(&entry, checked) } else { Ok(false) }
        };
        reader.scan(from..head.len, onwards).await?;
        if self.tip.next == head.len {
            Ok(Self { packer: reader.packer, histories: reader.histories, ..self })
        } else {
            Self::load(engine, id).await
        }
    }

    /// Reads a run's journal as it stood just after entry `at`.
    pub(crate) async fn load_at(engine: &Engine, run: &RunId, at: Seq) -> Result<Self> {
        let head = engine.store.head(&run.journal()).await?;
        let Some(head) = head.as_ref().filter(|head| at < head.len) else {
            let last = head.map_or(0, |head| head.len.0.saturating_sub(1));
            return Err(Error::NotFound(format!("run {run} has no entry {at}; its last is {last}")));
        };
        let lineage = Lineage::trace(engine, run.journal(), head).await?;
        let bookmark = match head.bookmark {
            Some(latest) if latest > at => Reader::new(engine, lineage.clone()).bookmark_before(at).await?,
            latest => latest,
        };
        Self::read(engine, &lineage, bookmark, at.next()).await
    }

    /// Folds the entries that `bookmark` lists, and then those from it up to `end`.
    async fn read(engine: &Engine, lineage: &Lineage, mut bookmark: Option<Seq>, end: Seq) -> Result<Self> {
        let bad = |seq, reason| Error::tampered(&lineage.own().journal, seq, reason);
        loop {
            let (mut journal, mut reader) =
                (Self::on(engine, lineage.own().clone()), Reader::new(engine, lineage.clone()));
            let start = bookmark.unwrap_or_default();
            if end <= start {
                return Err(bad(start, "the journal has been cut short"));
            }
            if bookmark.is_some() {
                let listing = Reader::new(engine, lineage.clone()).entry(start).await?.event;
                for span in listing.spans().ok_or_else(|| bad(start, "the store takes it for a bookmark"))? {
                    reader.scan(span.first..span.last.next(), |entry, checked| journal.fold(&entry, checked)).await?;
                    if journal.tip.hash != Some(span.hash) {
                        return Err(bad(span.last, "a bookmark names another entry here"));
                    }
                }
            }
            // An edit or a fork on the way sends the fold back, so it starts again from there.
            let mut rewind = None;
            let onwards = |entry: Entry, checked: &Checked| {
                rewind = entry.event.rewind().and(Some(entry.seq)).filter(|seq| bookmark != Some(*seq));
                if rewind.is_some() { Ok(false) } else { journal.fold(&entry, checked) }
            };
            reader.scan(start..end, onwards).await?;
            if rewind.is_none() {
                return Ok(Self { packer: reader.packer, histories: reader.histories, ..journal });
            }
            bookmark = rewind;
        }
    }

    fn fold(&mut self, entry: &Entry, checked: &Checked) -> Result<bool> {
        self.state.apply(entry).map_err(|reason| Error::tampered(&self.chain.journal, entry.seq, reason))?;
        self.tip = checked.tip();
        if entry.epoch.is_some() {
            self.share_if_leased = Share::Resting;
        }
        self.note(entry);
        Ok(true)
    }

    /// The entries that fold to the present state.
    pub(crate) fn spans(&self) -> Result<Vec<Span>> {
        self.spans_of(&self.needed())
            .ok_or_else(|| Error::tampered(&self.chain.journal, Seq(0), "an entry that it needs is missing"))
    }

    fn needed(&self) -> Vec<Seq> {
        self.state.needed().unwrap_or_else(|| self.live.keys().copied().collect())
    }

    fn spans_of(&self, entries: &[Seq]) -> Option<Vec<Span>> {
        let span = |run: &[Seq]| {
            let (first, last) = (*run.first()?, *run.last()?);
            Some(Span { first, last, hash: *self.live.get(&last)? })
        };
        entries.chunk_by(|a, b| a.next() == *b).map(span).collect()
    }

    /// Takes on an earlier state. The next entry must be the edit that says so.
    pub(crate) fn go_back_to(&mut self, then: Self) {
        (self.state, self.live, self.review_at) = (then.state, then.live, then.review_at);
        (self.footprint, self.histories) = (then.footprint, then.histories);
    }

    /// Becomes a new journal that shares the entries so far. The next entry must be the fork that says so.
    pub(crate) fn into_fork(mut self, id: JournalId) -> Result<Self> {
        self.parent = Some(std::mem::replace(&mut self.chain.journal, id));
        // A secret of its own, so that it can be erased and its parent kept.
        self.chain.secret = Secret(random::bytes()?);
        Ok(self)
    }

    /// The write that ends the journal with `erasure`. Its old secret goes too, so that no guess at a payload can be
    /// tested against a commitment.
    pub(crate) fn erase(mut self, engine: &Engine, erasure: Event) -> Result<Write> {
        (self.chain.secret, self.packer) = (Secret(random::bytes()?), Packer::default());
        self.push(engine, erasure.into(), self.now(engine))?;
        Ok(Write { erases: true, ..self.hand_over() })
    }

    /// Folds in, signs and stages a new entry. After an error the journal must be loaded again.
    pub(crate) fn push(&mut self, engine: &Engine, draft: Draft, now: Timestamp) -> Result<Entry> {
        let mut entry = draft.stamp(self.tip.next, now.max(self.tip.time), &engine.caller.name, &engine.caller.owner);
        self.state.apply(&entry).map_err(|reason| {
            Error::Conflict(format!("{} cannot take a {} entry: {reason}", self.chain.journal, entry.event.kind()))
        })?;
        let abridged = self.histories.abridge(&mut entry.event, entry.seq)?;
        let whole = abridged.map(|event| std::mem::replace(&mut entry.event, event));
        self.staged.push(self.chain.extend(&mut self.tip, &entry, &mut self.packer, &self.term.key)?);
        entry.event = whole.unwrap_or(entry.event);
        self.note(&entry);
        if entry.epoch.is_some() {
            self.share_if_leased = if engine.is_remote { Share::DrivenByClient } else { Share::DrivenHere };
        }
        self.last_kind = entry.event.kind();
        self.staged_bookmark = entry.event.spans().and(Some(entry.seq)).or(self.staged_bookmark);
        Ok(entry)
    }

    /// About how much memory it takes.
    pub(super) fn bytes(&mut self) -> usize {
        self.footprint.bytes(&self.state, self.live.len()) + self.histories.bytes()
    }

    fn note(&mut self, entry: &Entry) {
        self.footprint.add(entry);
        self.live.extend(self.tip.hash.map(|hash| (entry.seq, hash)));
        if entry.seq == Seq(0) || matches!(entry.event, Event::RunForked { .. }) {
            self.began = entry.time;
        }
    }

    /// Stages a bookmark with the other new entries, if it would pay. Reviews get rarer as the state grows, so their
    /// cost per entry stays constant.
    pub(crate) fn bookmark(&mut self, engine: &Engine) -> Result<()> {
        if self.staged.is_empty() || self.live.len() < self.review_at {
            return Ok(());
        }
        let needed = self.needed();
        let spans = self.spans_of(&needed);
        let pays = |spans: &Vec<Span>| needed.len() + BOOKMARK_COST + SPAN_COST * spans.len() <= self.live.len();
        if let Some(spans) = spans.filter(pays) {
            self.live.retain(|seq, _| needed.binary_search(seq).is_ok());
            self.push(engine, Event::Bookmarked { spans }.into(), self.tip.time)?;
        }
        self.review_at = self.live.len() + BOOKMARK_COST.max(needed.len() / 2);
        Ok(())
    }

    /// The time at which new entries are decided.
    pub(crate) fn now(&self, engine: &Engine) -> Timestamp {
        engine.clock.now().max(self.tip.time)
    }

    /// Stages entries at the present time, and hands them over.
    pub(crate) fn write(&mut self, engine: &Engine, drafts: impl IntoIterator<Item = Draft>) -> Result<Vec<Write>> {
        let now = self.now(engine);
        drafts.into_iter().try_for_each(|draft| self.push(engine, draft, now).map(drop))?;
        self.bookmark(engine)?;
        Ok(self.take_write().into_iter().collect())
    }

    /// The length of the journal without its staged entries.
    pub(crate) fn stored(&self) -> Seq {
        Seq(self.tip.next.0 - self.staged.len() as u64)
    }

    /// Hands over the staged entries, if there are any.
    pub(crate) fn take_write(&mut self) -> Option<Write> {
        self.has_staged().then(|| self.hand_over())
    }

    /// The kind of the last entry that is staged.
    pub(crate) fn last_staged(&self) -> Option<&'static str> {
        self.has_staged().then_some(self.last_kind)
    }

    pub(crate) fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// The same, though with no entries it only holds the journal to its length.
    pub(crate) fn hand_over(&mut self) -> Write {
        let (journal, at) = (self.chain.journal.clone(), self.stored());
        let entries = self.staged.drain(..).map(|signed| (signed.envelope, signed.payload)).collect();
        Write {
            parent: self.parent.take(),
            term: Some(self.term.number()),
            bookmark: self.staged_bookmark.take(),
            ..Write::new(journal, at, self.chain.secret.0, entries, self.tip.time)
        }
    }
}
