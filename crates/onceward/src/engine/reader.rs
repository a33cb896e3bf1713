//! Reading entries back. Nothing leaves here that has not been checked against the notary's signature.

use std::ops::Range;

use onceward_core::{Entry, Error, JournalId, Result, Seq};
use onceward_ledger::{Chain, Checked, Packer, Secret, Stored, Unpacking};
use onceward_store::{Head, Row};

use super::Engine;

const PAGE_ENTRIES: u64 = 512;
/// A splice mostly borrows from its neighbours, so its sources are fetched this many at a time.
const SOURCE_PAGE_ENTRIES: u64 = 32;

/// Reads one journal, forwards.
pub(super) struct Reader<'a> {
    engine: &'a Engine,
    pub(super) chain: Chain,
    /// The texts just read: the likeliest sources of the next ones.
    pub(super) packer: Packer,
    pub(super) every_signature: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(engine: &'a Engine, journal: JournalId, head: &Head) -> Self {
        let chain = Chain { ledger: engine.ledger, journal, secret: Secret(head.secret) };
        Self { engine, chain, packer: Packer::default(), every_signature: false }
    }

    /// Hands each entry in `range` to `each`, for as long as that returns `true`.
    pub(super) async fn scan(
        &mut self,
        range: Range<Seq>,
        mut each: impl FnMut(Entry, &Checked) -> Result<bool> + Send,
    ) -> Result<()> {
        let (mut next, mut prev) = (range.start, None);
        while next < range.end {
            let end = range.end.min(Seq(next.0.saturating_add(PAGE_ENTRIES)));
            let rows = self.engine.store.read(&self.chain.journal, next..end).await?;
            let present = rows.iter().zip(next.0..).take_while(|(row, seq)| row.seq.0 == *seq);
            let page: Vec<_> = present.map(|(row, _)| (row.envelope.as_slice(), row.payload.as_deref())).collect();
            if page.is_empty() {
                return Err(Error::tampered(&self.chain.journal, next, "it is missing"));
            }
            let checked = self.chain.check(self.engine.key.public(), (next, prev), &page, self.every_signature)?;
            for (checked, row) in checked.iter().zip(&rows) {
                let (stored, text) = self.unpack(row).await?.ok_or_else(|| {
                    Error::tampered(&self.chain.journal, row.seq, "an earlier payload that it is built on has changed")
                })?;
                if !each(checked.entry(&text)?, checked)? {
                    return Ok(());
                }
                self.packer.remember(row.seq, &stored, text.into_bytes());
                (next, prev) = (row.seq.next(), Some(checked.hash));
            }
        }
        Ok(())
    }

    /// Reads one entry.
    pub(super) async fn entry(mut self, seq: Seq) -> Result<Entry> {
        let mut found = None;
        self.scan(seq..seq.next(), |entry, _| Ok(found.replace(entry).is_some())).await?;
        found.ok_or_else(|| Error::tampered(&self.chain.journal, seq, "it is missing"))
    }

    async fn unpack(&self, row: &Row) -> Result<Option<(Stored, String)>> {
        let parse = |row: &Row| Stored::parse(row.payload.as_deref()?);
        let Some(stored) = parse(row) else { return Ok(None) };
        let Some(mut unpacking) = Unpacking::new(row.seq, &stored) else { return Ok(None) };
        let mut sources: Vec<Row> = Vec::new();
        while let Some(wanted) = unpacking.wanted() {
            let supplied = if let Some(text) = self.packer.text(wanted) {
                unpacking.supply_text(text)
            } else {
                let has_wanted = |rows: &[Row]| rows.iter().any(|row| row.seq == wanted);
                // A page of large payloads may stop short of the one that is wanted.
                for first in [wanted.0.saturating_sub(SOURCE_PAGE_ENTRIES), wanted.0] {
                    if !has_wanted(&sources) {
                        sources = self.engine.store.read(&self.chain.journal, Seq(first)..wanted.next()).await?;
                    }
                }
                sources
                    .iter()
                    .find(|row| row.seq == wanted)
                    .and_then(parse)
                    .and_then(|source| unpacking.supply(&source))
            };
            if supplied.is_none() {
                return Ok(None);
            }
        }
        Ok(unpacking.finish().map(|text| (stored, text)))
    }
}
