//! The operations that read records. Each reply also says what is left for the caller to do.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use onceward_core::access::Right;
use onceward_core::record::{Data, Record};
use onceward_core::{Entry, Error, RecordId, Result, Seq, Time};
use onceward_ledger::Checked;
use onceward_protocol::{
    Fields, ListRecords, Outlook, RecordEntries, RecordPage, RecordQuery, RecordView, ShowRecord, SignedEntry,
    SignedPage,
};
use onceward_store::{RecordFilter, Turn};

use super::guidance;
use crate::Engine;
use crate::journal::Journal;
use crate::journal::lineage::Lineage;
use crate::journal::reader::Reader;

const DEFAULT_PAGE: usize = 20;
const MAX_PAGE: usize = 100;
/// A page stops once it holds this much.
const MAX_PAGE_BYTES: usize = 4 << 20;

fn page_size(limit: Option<usize>) -> Result<usize> {
    let size = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| Error::field("/limit", format!("it must be from 1 to {MAX_PAGE}")))
}

impl Engine {
    fn visible(&self) -> RecordFilter {
        let party = self.caller.confined_to(Right::ReadRecords).map(str::to_owned);
        RecordFilter { now: self.clock.now(), party, ..RecordFilter::default() }
    }

    /// How many records wait for the caller, leaving out `except`, and the oldest of them.
    async fn due(&self, except: Option<&RecordId>) -> Result<(u64, Option<RecordId>)> {
        let turn = Some(Turn::Of(self.caller.name.clone()));
        let filter = RecordFilter { turn, party: None, except: except.cloned(), ..self.visible() };
        // Most callers have few, which one query both counts and finds.
        let oldest = self.store.records(filter.clone(), MAX_PAGE).await?;
        let count =
            if oldest.len() < MAX_PAGE { oldest.len() as u64 } else { self.store.count_records(filter).await?.max(1) };
        Ok((count, oldest.into_iter().next().map(|(_, first)| first)))
    }

    /// What is left for the caller, beginning with `record` if it can see that.
    pub(crate) async fn outlook(&self, record: Option<&RecordId>) -> Result<Outlook> {
        if let Some(record) = record.cloned()
            && let Ok(view) = self.show_record(ShowRecord { record }).await
        {
            return Ok(Outlook { remaining: view.remaining, next_steps: view.next_steps });
        }
        let (remaining, first) = self.due(None).await?;
        Ok(Outlook { remaining, next_steps: first.iter().map(guidance::go_to).collect() })
    }

    pub(crate) async fn show_record(&self, ShowRecord { record }: ShowRecord) -> Result<Box<RecordView>> {
        self.view_alone(&record, &self.visible_record(&record).await?).await
    }

    /// The record itself is counted by its journal, which may be ahead of the index.
    pub(crate) async fn view_alone(&self, id: &RecordId, journal: &Journal<Record>) -> Result<Box<RecordView>> {
        let (others, next) = self.due(Some(id)).await?;
        let is_due = journal.state.waiting_on().contains(&self.caller.name.as_str());
        Ok(Box::new(self.view(id, journal, others + u64::from(is_due), next.as_ref())))
    }

    fn view(&self, id: &RecordId, journal: &Journal<Record>, remaining: u64, next: Option<&RecordId>) -> RecordView {
        let (record, caller) = (&journal.state, &self.caller);
        let stalled = record.standing().stalls.is_some_and(|time| time <= journal.now(self));
        Fields::<RecordView> {
            id: id.clone(),
            status: record.status,
            revision: record.revision(),
            message: guidance::message(id, record, caller, stalled, remaining),
            intent: record.declaration.intent.clone(),
            principal: record.principal.clone(),
            owner: record.owner.clone(),
            performer: record.performer.clone(),
            contract: record.terms.as_ref().map(|terms| terms.contract.name.clone()),
            contract_version: record.terms.as_ref().map(|terms| terms.version),
            gate: record.gate(),
            criteria: record.criteria.clone(),
            progress: record.progress.iter().cloned().collect(),
            completion: record.completion.clone(),
            verdict: record.verdict.clone(),
            cancel_request: record.cancel_request.clone(),
            given_up: record.given_up.clone(),
            reference: record.declaration.reference.clone(),
            parent: record.declaration.parent.clone(),
            children: record.children.clone(),
            runs: record.runs.clone(),
            created: Time(journal.began),
            deadline: record.deadline.map(Time),
            stalled,
            waiting_on: record.waiting_on().into_iter().map(str::to_owned).collect(),
            next_steps: guidance::next_steps(id, record, caller, stalled, next),
            remaining,
        }
        .build()
    }

    pub(crate) async fn list_records(&self, ListRecords { query }: ListRecords) -> Result<RecordPage> {
        let (size, name) = (page_size(query.limit)?, &self.caller.name);
        let status = query.status.as_deref().map(str::parse).transpose().map_err(|why| Error::field("/status", why))?;
        let (stalled, parent) = (query.stalled == Some(true), query.parent.clone());
        let filter = RecordFilter { status, stalled, parent, ..self.visible() };
        // A cursor says which of the two parts of the list it is in, and where.
        let cursor = query
            .cursor
            .as_deref()
            .map(|text| text.split_once('-').and_then(|(part, at)| part.parse().ok().zip(at.parse().ok())));
        let cursor: Option<(u8, u64)> =
            cursor.map(|it| it.ok_or(Error::field("/cursor", "it is not one that a page gave"))).transpose()?;

        let mut found = Vec::new();
        for (part, turn) in [(0, Turn::Of(name.clone())), (1, Turn::NotOf(name.clone()))] {
            if query.actionable.is_none_or(|only| only == (part == 0))
                && cursor.is_none_or(|(at, _)| at <= part)
                && found.len() <= size
            {
                let after = cursor.filter(|(at, _)| *at == part).map(|(_, number)| number);
                let rows =
                    self.store.records(RecordFilter { turn: Some(turn), after, ..filter.clone() }, size + 1).await?;
                found.extend(rows.into_iter().map(|(number, id)| (format!("{part}-{number}"), id)));
            }
        }
        let ((remaining, first), mut items, mut bytes, mut read) = (self.due(None).await?, Vec::new(), 0, 0);
        for (_, id) in found.iter().take(size) {
            let journal = self.load_record(id).await?;
            read += 1;
            if journal.state.erased.is_none() && journal.state.is_visible_to(&self.caller) {
                items.push(self.view(id, &journal, remaining, first.as_ref()));
                bytes += serde_json::to_string(&items.last()).map_or(0, |text| text.len());
            }
            if bytes > MAX_PAGE_BYTES {
                break;
            }
        }
        let next_cursor = (read < found.len()).then(|| found[read - 1].0.clone());
        let overseen = RecordFilter { stalled: true, ..self.visible() };
        Ok(page(items, next_cursor, remaining, first, self.store.count_records(overseen).await?, &query))
    }

    pub(crate) async fn record_entries(
        &self,
        RecordEntries { record, from, limit }: RecordEntries,
    ) -> Result<SignedPage> {
        let (len, id, from) =
            (self.visible_record(&record).await?.stored(), record.journal(), from.unwrap_or_default());
        let end = len.min(Seq(from.0.saturating_add(page_size(limit.or(Some(MAX_PAGE)))? as u64)));
        let head = self.head_of(&id).await?;
        let (lineage, rows) = (Lineage::trace(self, id.clone(), &head).await?, self.store.read(&id, from..end).await?);
        let (secret, mut items) = (lineage.own().secret, Vec::new());
        let keep = |entry: Entry, _: &Checked| {
            let Some(row) = rows.get(items.len()) else { return Ok(false) };
            items.push(
                Fields::<SignedEntry> {
                    seq: entry.seq,
                    kind: entry.event.kind().to_owned(),
                    time: Time(entry.time),
                    data: Data::parse(&entry.event.payload()?)?,
                    actor: entry.actor,
                    principal: entry.principal,
                    envelope: STANDARD.encode(&row.envelope),
                    payload: STANDARD.encode(row.payload.as_deref().unwrap_or_default()),
                    salt: secret.salt(&id, row.seq),
                }
                .build(),
            );
            Ok(true)
        };
        Reader::new(self, lineage).scan(from..end, keep).await?;
        let next_from = items.last().map(|last| last.seq.next()).filter(|next| *next < len);
        let Outlook { remaining, next_steps } = self.outlook(Some(&record)).await?;
        let term = self.notary.term();
        let (public_key, earlier_keys) = (term.ring.current().to_string(), term.ring.earlier());
        Ok(Fields::<SignedPage> { public_key, earlier_keys, items, next_from, remaining, next_steps }.build())
    }
}

fn page(
    items: Vec<RecordView>,
    next_cursor: Option<String>,
    remaining: u64,
    first: Option<RecordId>,
    stalled: u64,
    query: &RecordQuery,
) -> RecordPage {
    let listed =
        first.as_ref().and_then(|first| items.iter().find(|item| item.id == *first)?.next_steps.first().cloned());
    let mut next_steps = Vec::from_iter(listed.or(first.as_ref().map(guidance::go_to)));
    let mut sentences = Vec::new();
    if items.is_empty() && *query != RecordQuery::default() {
        sentences.push("No record matches this filter.".to_owned());
    }
    sentences.push(guidance::left(remaining));
    if remaining > 0 && items.is_empty() {
        sentences.push("GET /v1/records?actionable=true lists them.".to_owned());
    }
    if stalled > 0 {
        sentences.push(format!("Stalled: {stalled}, which GET /v1/records?stalled=true lists."));
        if query.stalled != Some(true) {
            next_steps.push(guidance::get(
                "stalled",
                "/v1/records?stalled=true".to_owned(),
                "Read those that have stalled.",
            ));
        }
    }
    if let Some(cursor) = next_cursor.clone() {
        let mut query = query.clone();
        query.cursor = Some(cursor);
        let more = serde_urlencoded::to_string(query).unwrap_or_default();
        next_steps.push(guidance::get("more", format!("/v1/records?{more}"), "Read the next page."));
    }
    Fields::<RecordPage> { message: sentences.join(" "), items, remaining, stalled, next_cursor, next_steps }.build()
}
