//! Reading entries back. Nothing leaves here that has not been checked against the notary's signature.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use onceward_core::erasure::Erasure;
use onceward_core::{Entry, Error, Event, JournaledHistories, Rebuilding, Result, Seq};
use onceward_ledger::{Checked, Envelope, Packer, Stored, Unpacking};
use onceward_store::Row;

use super::lineage::Lineage;
use crate::Engine;

/// A page of entries or notes for a caller stops once it has come to this much.
pub(crate) const MAX_PAGE_BYTES: usize = 16 << 20;
const PAGE_ENTRIES: u64 = 512;
/// A splice mostly borrows from its neighbours, so its sources are fetched this many at a time.
const SOURCE_PAGE_ENTRIES: u64 = 32;

/// Rows that have been fetched, unchecked, because a later entry is built on them or on their neighbours.
type Sources = BTreeMap<Seq, Source>;

struct Source {
    row: Row,
    parsed: OnceLock<Option<Stored>>,
}

impl Source {
    fn stored(&self) -> Option<&Stored> {
        self.parsed.get_or_init(|| Stored::parse(self.row.payload.as_deref()?)).as_ref()
    }
}

/// Reads one journal, forwards.
pub(crate) struct Reader<'a> {
    engine: &'a Engine,
    pub(crate) lineage: Lineage,
    /// The texts just read: the likeliest sources of the next ones.
    pub(crate) packer: Packer,
    /// The histories just read, which the next entries are likely to continue.
    pub(crate) histories: JournaledHistories,
    /// If set, entries of other kinds are checked and passed over.
    pub(crate) only: Option<&'static [&'static str]>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(engine: &'a Engine, lineage: Lineage) -> Self {
        Self { engine, lineage, packer: Packer::default(), histories: JournaledHistories::default(), only: None }
    }

    /// Hands each entry in `range` to `each`, for as long as that returns `true`.
    pub(crate) async fn scan(
        &mut self,
        range: Range<Seq>,
        each: impl FnMut(Entry, &Checked) -> Result<bool> + Send,
    ) -> Result<()> {
        match self.scan_payloads(range, each).await {
            // It may have been erased before it was read, or meanwhile.
            Err(damage @ Error::Tampered { .. }) => Err(Box::pin(self.erasure()).await.unwrap_or(damage)),
            scanned => scanned,
        }
    }

    /// The refusal that the journal's last entry makes, if that is an erasure.
    async fn erasure(&self) -> Option<Error> {
        let journal = &self.lineage.own().journal;
        let head = self.engine.store.head(journal).await.ok()?.filter(|head| head.erased)?;
        let mut reader = Self::new(self.engine, Lineage::trace(self.engine, journal.clone(), &head).await.ok()?);
        let (last, mut found) = (Seq(head.len.0.checked_sub(1)?), None);
        reader.scan_payloads(last..head.len, |entry, _| Ok(found.replace(entry).is_some())).await.ok()?;
        Some(Erasure::of(&found?)?.refusal(journal))
    }

    async fn scan_payloads(
        &mut self,
        range: Range<Seq>,
        mut each: impl FnMut(Entry, &Checked) -> Result<bool> + Send,
    ) -> Result<()> {
        let (mut next, mut prev) = (range.start, None);
        while next < range.end {
            let (chain, stored_until) = self.lineage.holder_of(next);
            let end = range.end.min(stored_until).min(Seq(next.0.saturating_add(PAGE_ENTRIES)));
            let rows = self.engine.store.read(&chain.journal, next..end).await?;
            let present = rows.iter().zip(next.0..).take_while(|(row, seq)| row.seq.0 == *seq);
            let page: Vec<_> = present.map(|(row, _)| (row.envelope.as_slice(), row.payload.as_deref())).collect();
            if page.is_empty() {
                return Err(Error::tampered(&chain.journal, next, "it is missing"));
            }
            let checked = chain.check(self.engine.notary.term().ring.keys(), next, prev, &page, false)?;
            for (checked, row) in checked.iter().zip(&rows) {
                (next, prev) = (row.seq.next(), Some(checked.hash));
                if self.only.is_some_and(|kinds| !kinds.contains(&checked.header.kind.as_str())) {
                    continue;
                }
                let damaged = || {
                    let reason = "an earlier payload that it is built on has changed";
                    Error::tampered(&checked.header.journal, row.seq, reason)
                };
                let (stored, text) = self.unpack(row, &mut Sources::new()).await?.ok_or_else(damaged)?;
                let mut entry = checked.entry(&text)?;
                for missing in self.histories.missing(&mut entry.event, row.seq)? {
                    Box::pin(self.rebuild(missing)).await?.ok_or_else(damaged)?;
                }
                self.histories.restore(&mut entry.event, row.seq).map_err(|_| damaged())?;
                if !each(entry, checked)? {
                    return Ok(());
                }
                self.packer.remember(row.seq, &stored, text.into_bytes());
            }
        }
        Ok(())
    }

    /// Reads one entry.
    pub(crate) async fn entry(mut self, seq: Seq) -> Result<Entry> {
        let mut found = None;
        self.scan(seq..seq.next(), |entry, _| Ok(found.replace(entry).is_some())).await?;
        found.ok_or_else(|| Error::tampered(&self.lineage.own().journal, seq, "it is missing"))
    }

    /// The last bookmark at `seq` or before it. This is only a hint, which is checked when it is followed.
    pub(crate) async fn bookmark_before(&self, seq: Seq) -> Result<Option<Seq>> {
        let is_bookmark = |row: &&Row| {
            let header = Envelope::parse(&row.envelope).and_then(|envelope| envelope.header());
            header.is_some_and(|header| Event::BOOKMARKS.contains(&header.kind.as_str()))
        };
        let mut last = Some(seq);
        while let Some(end) = last {
            let rows = self.rows_up_to(end).await?;
            if let Some(row) = rows.iter().rfind(is_bookmark) {
                return Ok(Some(row.seq));
            }
            last = rows.first().and_then(|row| row.seq.0.checked_sub(1)).map(Seq);
        }
        Ok(None)
    }

    /// Entry `last`, and some of those just before it, unchecked.
    async fn rows_up_to(&self, last: Seq) -> Result<Vec<Row>> {
        let read = |first| self.engine.store.read(&self.lineage.holder_of(last).0.journal, Seq(first)..last.next());
        let rows = read(last.0.saturating_sub(SOURCE_PAGE_ENTRIES)).await?;
        // A page of large payloads may stop short.
        if rows.last().is_some_and(|row| row.seq == last) { Ok(rows) } else { read(last.0).await }
    }

    /// Entry `wanted`. Sources are wanted newest first, so only a few of those after it are kept.
    async fn source<'s>(&self, wanted: Seq, sources: &'s mut Sources) -> Result<Option<&'s Source>> {
        if !sources.contains_key(&wanted) {
            sources.split_off(&Seq(wanted.0.saturating_add(2 * SOURCE_PAGE_ENTRIES)));
            let rows = self.rows_up_to(wanted).await?.into_iter();
            sources.extend(rows.map(|row| (row.seq, Source { row, parsed: OnceLock::new() })));
        }
        Ok(sources.get(&wanted))
    }

    /// Follows a history back through the entries that added to it. Here and below, `None` means that one is damaged.
    async fn rebuild(&mut self, mut history: Rebuilding) -> Result<Option<()>> {
        let mut sources = Sources::new();
        while let Some(wanted) = history.wanted() {
            let Some(row) = self.source(wanted, &mut sources).await?.map(|it| it.row.clone()) else { return Ok(None) };
            let header = Envelope::parse(&row.envelope).and_then(|envelope| envelope.header());
            let Some((header, (_, text))) = header.zip(self.unpack(&row, &mut sources).await?) else { return Ok(None) };
            if Event::parse(&header.kind, &text).ok().and_then(|event| history.supply(event)).is_none() {
                return Ok(None);
            }
        }
        Ok(history.finish(&mut self.histories))
    }

    async fn unpack(&self, row: &Row, sources: &mut Sources) -> Result<Option<(Stored, String)>> {
        let Some(mut stored) = row.payload.as_deref().and_then(Stored::parse) else { return Ok(None) };
        if let Some(text) = stored.take_whole() {
            return Ok(String::from_utf8(text).ok().map(|text| (stored, text)));
        }
        let Some(mut unpacking) = Unpacking::new(row.seq, &stored) else { return Ok(None) };
        while let Some(wanted) = unpacking.wanted() {
            let supplied = match self.packer.text(wanted) {
                Some(text) => unpacking.supply_text(text),
                None => self.source(wanted, sources).await?.and_then(|it| unpacking.supply(it.stored()?)),
            };
            if supplied.is_none() {
                return Ok(None);
            }
        }
        Ok(unpacking.finish().map(|text| (stored, text)))
    }
}
