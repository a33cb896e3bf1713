//! Writing a bundle, a page at a time.
//!
//! All that a page leaves for the next is in its cursor, so any server can give the next. The notary will sign what the
//! cursor says has gone before, so a cursor carries a MAC. Entries go out as they are stored: it is for the verifier to
//! judge them.

use std::collections::{BTreeMap, HashMap};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use onceward_core::{Error, Event, JournalId, Result, Seq};
use onceward_ledger::Envelope;
use onceward_ledger::bundle::{self, Frame, Manifest, Writer};
use onceward_ledger::tree::{self, Query};
use onceward_protocol::{Export, ExportPage};
use onceward_store::{Head, Order, Row};
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::notary::sealer::altered_tree;

/// A page ends once it has this many bytes.
const PAGE_BYTES: usize = 2 << 20;
/// How many journals, entries or leaves are fetched together.
const JOURNALS: usize = 256;
const ROWS: u64 = 1024;

#[derive(Serialize, Deserialize)]
struct Cursor {
    writer: Writer,
    /// The size of the bundle's seal.
    size: u64,
    /// The length of the ledger's own journal in it, and how many keys that names.
    term: (Seq, usize),
    whole: bool,
    /// The journal that is being written, and its next entry.
    open: Option<(Opened, Seq)>,
    /// The journals to come, the next one last.
    queue: Vec<JournalId>,
    /// In a whole bundle, those with lower numbers than this come after them.
    before: Option<u64>,
    /// The next leaf to list.
    leaf: u64,
    entries: u64,
    total: u64,
}

#[derive(Serialize, Deserialize)]
struct Opened {
    journal: JournalId,
    len: Seq,
    bookmark: Option<Seq>,
    erased: bool,
}

fn first_of(head: &Head) -> Seq {
    head.parent.as_ref().map_or(Seq(0), |(_, first)| *first)
}

fn overtaken(what: impl std::fmt::Display) -> Error {
    Error::Conflict(format!("{what} while the ledger was being read; begin again"))
}

impl Engine {
    pub(crate) async fn export(&self, Export { ids, since, cursor }: Export) -> Result<ExportPage> {
        let mut out = Vec::new();
        let mut cursor = match cursor {
            Some(text) => self.read_cursor(&text).ok_or(Error::field("/cursor", "it is not one that a page gave"))?,
            None => self.begin_export(ids.as_deref(), since, &mut out).await?,
        };
        let mut has_more = true;
        while has_more && out.len() < PAGE_BYTES {
            has_more = self.write_more(&mut cursor, &mut out).await?;
        }
        let term = self.notary.refresh().await?;
        if term.ring.keys().len() != cursor.term.1 {
            return Err(overtaken("the notary key was rotated"));
        } else if !has_more {
            cursor.writer.end(&mut out, &term.key);
        }
        let next_cursor = has_more.then(|| self.show_cursor(&serde_json::json!(cursor).to_string()));
        Ok(ExportPage { data: STANDARD.encode(out), entries: cursor.entries, total: cursor.total, next_cursor })
    }

    fn show_cursor(&self, text: &str) -> String {
        format!("{}{text}", self.key.hash_key("export", &[&self.ledger.to_string(), text]))
    }

    fn read_cursor(&self, shown: &str) -> Option<Cursor> {
        // Compared by their hashes, so that the time taken tells nothing of the MAC.
        let hash = |text: &str| self.key.hash_key("compare", &[text]);
        serde_json::from_str(shown.get(64..).filter(|text| hash(&self.show_cursor(text)) == hash(shown))?).ok()
    }

    async fn begin_export(&self, ids: Option<&[String]>, since: Option<u64>, out: &mut Vec<u8>) -> Result<Cursor> {
        let (mut queue, total) = match ids {
            Some(ids) => self.with_ancestors(self.journals_named(ids).await?).await?,
            None => (Vec::new(), self.store.count_entries().await?),
        };
        queue.push(JournalId::ledger());
        let sealed = match self.notary.seal_if_writable().await {
            // The verifier can say more of what is wrong with the tree.
            Err(Error::Unverified(_)) => self.notary.latest_seal().await?,
            sealed => sealed?,
        };
        // A rotation may have ended just after that seal was read.
        let term = self.notary.term();
        let is_behind = term.ring.charter.retired_at.last().is_some_and(|(leaves, _)| *leaves > sealed.seal.size);
        let sealed = if is_behind { self.notary.latest_seal().await? } else { sealed };
        let (size, whole, mut retirements) = (sealed.seal.size, ids.is_none(), Vec::new());
        for (from, _) in term.ring.charter.retired_at.iter().copied().filter(|(from, _)| !whole && *from <= size) {
            retirements.push(tree::pack(&self.notary.hashes(Query::Consistency { from, size }).await?).into());
        }
        let since = since.filter(|since| !whole && *since <= size);
        let proof = match since {
            Some(from) => Some(tree::pack(&self.notary.hashes(Query::Consistency { from, size }).await?)),
            None => None,
        };
        let mut writer = Writer::begin(out);
        writer.write(out, &Frame::Manifest(Manifest { seal: sealed.note, whole, since, proof, retirements }));
        let (term, before) = ((term.number(), term.ring.keys().len()), whole.then_some(u64::MAX));
        Ok(Cursor { writer, size, term, whole, open: None, queue, before, leaf: 0, entries: 0, total })
    }

    /// `journals` and those that they were forked from, each after its parent, and how many entries they have.
    async fn with_ancestors(&self, journals: Vec<JournalId>) -> Result<(Vec<JournalId>, u64)> {
        let (mut ordered, mut seen) = (Vec::new(), HashMap::new());
        for journal in journals {
            let (mut next, known) = (Some(journal), ordered.len());
            while let Some(journal) = next.filter(|journal| !seen.contains_key(journal)) {
                let head = self.head_of(&journal).await?;
                seen.insert(journal.clone(), head.len.0.saturating_sub(first_of(&head).0));
                ordered.insert(known, journal);
                next = head.parent.map(|(parent, _)| parent);
            }
        }
        Ok((ordered, seen.values().fold(self.notary.term().number().0, |sum, len| sum.saturating_add(*len))))
    }

    /// Returns `false` once there is nothing left to write.
    async fn write_more(&self, cursor: &mut Cursor, out: &mut Vec<u8>) -> Result<bool> {
        if let Some((opened, next)) = cursor.open.take() {
            let next = self.write_entries(cursor, &opened, next, out).await?;
            cursor.open = next.map(|next| (opened, next));
        } else if let Some(journal) = cursor.queue.pop() {
            let head = self.head_of(&journal).await?;
            let (first, Head { parent, len, bookmark, secret, erased, .. }) = (first_of(&head), head);
            let (name, parent) = (journal.clone(), parent.map(|(parent, _)| parent));
            let len = if journal == JournalId::ledger() { cursor.term.0 } else { len };
            cursor.writer.write(out, &Frame::Journal(bundle::Journal { name, secret, parent, first, len }));
            cursor.open = Some((Opened { journal, len, bookmark, erased }, first));
        } else if let Some(before) = cursor.before {
            let older = self.store.journals_by_age(Order::Before(before), JOURNALS).await?;
            cursor.before = older.last().map(|(number, _)| *number);
            cursor.queue = older.into_iter().rev().map(|(_, it)| it).filter(|it| *it != JournalId::ledger()).collect();
        } else if cursor.whole && cursor.leaf < cursor.size {
            let numbers = cursor.leaf..cursor.size.min(cursor.leaf + ROWS);
            cursor.leaf = numbers.end;
            for (leaf, number) in self.store.leaves(numbers.clone().collect()).await?.into_iter().zip(numbers) {
                let hash = leaf.hashes.first_chunk().filter(|_| leaf.number == number).ok_or_else(altered_tree)?;
                cursor
                    .writer
                    .write(out, &Frame::Leaf(bundle::Leaf { hash: *hash, journal: leaf.journal, seq: leaf.seq }));
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Writes some entries from `from`. Returns the next, unless the journal has no more.
    async fn write_entries(
        &self,
        cursor: &mut Cursor,
        opened: &Opened,
        from: Seq,
        out: &mut Vec<u8>,
    ) -> Result<Option<Seq>> {
        let Opened { journal, len, .. } = opened;
        let mut rows = self.store.read(journal, from..len.next().min(Seq(from.0.saturating_add(ROWS)))).await?;
        self.check_head(opened, &rows).await?;
        rows.retain(|row| row.seq < *len);
        let Some(end) = rows.last().map(|last| last.seq.next()) else { return Ok(None) };
        let mut leaves: BTreeMap<_, _> = self.store.leaves_of(journal, from..end).await?.into_iter().collect();
        leaves.retain(|_, leaf| *leaf < cursor.size);
        if !cursor.whole {
            // A leaf covers all before it. So only the last is proved, and the last that each retired key had.
            let (term, mut later) =
                (self.notary.term(), leaves.values().copied().skip(1).collect::<Vec<_>>().into_iter());
            let ends =
                |leaf: u64, next: u64| term.ring.charter.retired_at.iter().any(|(at, _)| leaf < *at && *at <= next);
            leaves.retain(|_, leaf| later.next().is_none_or(|next| ends(*leaf, next)));
        }
        for Row { seq, envelope, payload } in rows {
            let leaf = leaves.get(&seq).copied();
            let proof = match leaf.filter(|_| !cursor.whole) {
                Some(leaf) => {
                    Some(tree::pack(&self.notary.hashes(Query::Inclusion { leaf, size: cursor.size }).await?))
                }
                None => None,
            };
            cursor.writer.write(out, &Frame::Entry(bundle::Entry { envelope, payload, leaf, proof }));
            cursor.entries += 1;
        }
        Ok((end < *len).then_some(end))
    }

    /// Checks `rows` against what the store says of their journal, which no bundle carries.
    async fn check_head(&self, Opened { journal, len, bookmark, erased }: &Opened, rows: &[Row]) -> Result<()> {
        let kind = |row: &Row| Envelope::parse(&row.envelope)?.header().map(|header| header.kind);
        let marked = rows.iter().find(|row| Some(row.seq) == *bookmark).and_then(kind);
        if let Some(seq) =
            bookmark.filter(|seq| seq >= len || marked.is_some_and(|it| !Event::BOOKMARKS.contains(&&*it)))
        {
            return Err(Error::tampered(journal, seq, "the store takes it for a bookmark"));
        }
        let (is_longer, is_bare) =
            (rows.iter().any(|row| row.seq == *len), rows.iter().any(|row| row.payload.is_none()));
        if is_longer || (is_bare && !erased) {
            let now = self.head_of(journal).await?;
            if now.erased != *erased {
                return Err(overtaken(format_args!("{journal} was erased")));
            } else if is_longer && now.len == *len {
                return Err(Error::tampered(journal, *len, "the store no longer counts it"));
            }
        }
        Ok(())
    }
}
