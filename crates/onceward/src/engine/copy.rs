//! Moving a ledger from SQLite to PostgreSQL.
//!
//! The source is frozen, the target is filled while it is closed, the source is retired, and only then is the target
//! opened. A death before the third step leaves a freeze that the next copy takes over, to whichever target. A death
//! after it leaves a target that only needs opening. Each copy has a random number, which both stores keep, so that no
//! other target can be taken for the one that the source was retired for.

use std::sync::Arc;

use onceward_core::record::Record;
use onceward_core::run::{Run, Status};
use onceward_core::{Error, JournalId, Result, RunId, Seq};
use onceward_ledger::Envelope;
use onceward_store::{Head, Listing, Postgres, RunFilter, Sqlite, Store, Write};

use super::journal::Journal;
use super::{Engine, KeyPlace, connect, notary};
use crate::host::Copied;
use crate::operation::{ListWebhooks, WebhookView};
use crate::options::Database;
use crate::{Options, random};

/// How many journals or memos are sent together, and how many bytes.
const PAGE: usize = 256;
const PAGE_BYTES: usize = 8 << 20;

struct Move {
    /// The engine on the source.
    old: Engine,
    source: Arc<Sqlite>,
    /// The same ledger and key, on the target.
    new: Engine,
    target: Arc<Postgres>,
    shown: String,
    attempt: i64,
}

pub(crate) async fn copy(from: &Options, to: &str) -> Result<Copied> {
    let mut to = Options { store: to.to_owned(), create: true, ..from.clone() };
    // A key file that is named and not there yet is where the target's is to go.
    let from = Options { create: false, key_file: from.key_file.clone().filter(|file| file.exists()), ..from.clone() };
    let (Database::Sqlite(file), Database::Postgres(address)) = (from.database()?, to.database()?) else {
        return Err(Error::Invalid("a ledger is copied from a SQLite file to a postgres:// URL".to_owned()));
    };
    let (old, source) = Engine::on_sqlite(file, &from).await?;
    let (target, place) = (connect(*address, &mut to).await?, KeyPlace::for_database(&to)?);
    let new = Engine { store: Arc::clone(&target) as _, ..old.clone() };
    let job = Move { old, source, new, target, shown: to.shown_store(), attempt: i64::from_le_bytes(random::bytes()?) };

    let is_open = job.check_target().await?;
    job.check_idle().await?;
    job.check_webhooks().await?;
    place.keep(job.old.ledger, Some(&job.old.key))?;
    let verified = match job.source.freeze(job.attempt, job.shown.clone()).await? {
        None => match job.fill().await {
            Ok(verified) => job.target.finish_import(job.attempt).await.map(|()| verified)?,
            Err(error) => return job.source.thaw(Some(job.attempt)).await.and(Err(error)),
        },
        Some(retired) if is_open || job.target.importing().await? == Some(retired.attempt) => {
            job.target.finish_import(retired.attempt).await?;
            job.new.verify().await?
        }
        Some(retired) => return Err(retired.refusal()),
    };
    Ok(Copied { verified, store: job.shown, key_file: place.file(job.old.ledger) })
}

pub(crate) async fn abort_copy(from: &Options) -> Result<()> {
    let Database::Sqlite(file) = from.database()? else {
        return Err(Error::Invalid("only a SQLite file is ever copied".to_owned()));
    };
    let source =
        tokio::task::spawn_blocking(move || Sqlite::open(&file, false)).await.map_err(|_| Error::Stopped)??;
    source.thaw(None).await
}

impl Move {
    fn occupied(&self) -> Error {
        Error::Conflict(format!("{} already holds a ledger; name an empty schema with ?schema=", self.shown))
    }

    /// Refuses a target with another ledger in it. Returns whether this one is already in use there.
    async fn check_target(&self) -> Result<bool> {
        if self.target.journals(None, 1).await?.is_empty() {
            return Ok(false);
        }
        match notary::first_entry(&*self.target).await?.0 == self.old.ledger {
            true => Ok(self.target.importing().await?.is_none()),
            false => Err(self.occupied()),
        }
    }

    /// A run that is being driven could not record its effects' outcomes.
    async fn check_idle(&self) -> Result<()> {
        let mut filter = RunFilter { statuses: vec![Status::Running, Status::Cancelled], ..RunFilter::default() };
        loop {
            let rows = self.source.runs(filter.clone(), PAGE).await?;
            if let Some(row) = rows.iter().find(|row| row.driven) {
                return Err(Error::Conflict(format!(
                    "run {} is being driven; stop whatever drives runs first",
                    row.id
                )));
            }
            let Some(last) = rows.last() else { return Ok(()) };
            filter.before = Some(last.number);
        }
    }

    /// Events are not copied, so any that a webhook is owed would be lost.
    async fn check_webhooks(&self) -> Result<()> {
        match self.old.list_webhooks(ListWebhooks {}).await?.iter().find(|webhook| webhook.behind > 0) {
            Some(WebhookView { name, .. }) => Err(Error::Conflict(format!(
                "webhook {name} is behind, and events are not copied; let a server send them, or remove it"
            ))),
            None => Ok(()),
        }
    }

    /// Fills the target from the frozen source, checks it, and retires the source.
    async fn fill(&self) -> Result<crate::operation::Verified> {
        self.check_idle().await?;
        self.check_webhooks().await?;
        if !self.target.begin_import(self.attempt).await? {
            return Err(self.occupied());
        }
        let journals = self.copy_journals().await?;
        let mut after = 0;
        while let memos @ [.., (last, _)] = self.source.memos(after, PAGE).await?.as_slice() {
            let copies = memos.iter().map(|(_, memo)| self.target.append(Vec::new(), Some(memo.clone())));
            futures_util::future::try_join_all(copies).await?;
            after = *last;
        }
        let verified = self.new.verify().await?;
        match (verified.journals, verified.entries) == journals && self.source.retire(self.attempt).await? {
            true => Ok(verified),
            false => Err(overtaken()),
        }
    }

    /// Keeps their order, which is that of lists. Returns how many journals and entries there are.
    async fn copy_journals(&self) -> Result<(u64, u64)> {
        let (mut after, mut copied) = (0, (0, 0));
        while let journals @ [.., (last, _)] = self.source.journals_by_age(after, PAGE).await?.as_slice() {
            let (mut writes, mut bytes) = (Vec::new(), 0);
            for (_, id) in journals {
                let head = self.source.head(id).await?.ok_or_else(|| Error::tampered(id, Seq(0), "it is missing"))?;
                let mut at = head.parent.as_ref().map_or(Seq(0), |(_, first)| *first);
                copied = (copied.0 + 1, copied.1 + head.len.0.saturating_sub(at.0));
                while at < head.len {
                    let write = self.page(id, &head, at).await?;
                    at.0 += write.entries.len() as u64;
                    bytes +=
                        write.entries.iter().map(|(envelope, payload)| envelope.len() + payload.len()).sum::<usize>();
                    writes.push(write);
                    // One append takes one write for each journal.
                    if at < head.len || bytes > PAGE_BYTES {
                        self.send(std::mem::take(&mut writes)).await?;
                        bytes = 0;
                    }
                }
            }
            self.send(writes).await?;
            for run in journals.iter().filter_map(|(_, id)| id.run()) {
                self.copy_stream(&run).await?;
            }
            after = *last;
        }
        Ok(copied)
    }

    async fn copy_stream(&self, run: &RunId) -> Result<()> {
        let mut cursor = 0;
        while let chunks @ [.., last] = self.source.chunks(run, cursor).await?.as_slice() {
            let write = Journal::<Run>::load(&self.old, run.journal()).await?.hand_over();
            self.send(vec![Write { chunks: chunks.to_vec(), ..write }]).await?;
            cursor = last.end;
        }
        Ok(())
    }

    /// Some entries from `at`, exactly as they are stored. The index is made afresh, from the fold.
    async fn page(&self, id: &JournalId, head: &Head, at: Seq) -> Result<Write> {
        let rows = self.source.read(id, at..head.len).await?;
        let last = rows.last().filter(|last| last.seq.0 + 1 == at.0 + rows.len() as u64);
        let header = last.and_then(|last| Envelope::parse(&last.envelope)?.header());
        let time =
            header.ok_or_else(|| Error::tampered(id, at, "it or one after it is missing or cannot be read"))?.time;
        let listing = match id.parts().0 {
            _ if at.0 + (rows.len() as u64) < head.len.0 => None,
            "run" => Some(Listing::Run((&Journal::<Run>::load(&self.old, id.clone()).await?.state).into())),
            "record" => Some(Listing::Record(Journal::<Record>::load(&self.old, id.clone()).await?.state.standing())),
            _ => None,
        };
        Ok(Write {
            journal: id.clone(),
            at,
            secret: head.secret,
            parent: head.parent.clone().filter(|(_, first)| *first == at).map(|(parent, _)| parent),
            entries: rows.into_iter().map(|row| (row.envelope, row.payload.unwrap_or_default())).collect(),
            time,
            bookmark: head.bookmark,
            listing,
            lease: None,
            chunks: Vec::new(),
            notices: Vec::new(),
        })
    }

    async fn send(&self, writes: Vec<Write>) -> Result<()> {
        if self.new.append(writes, None).await? { Ok(()) } else { Err(overtaken()) }
    }
}

fn overtaken() -> Error {
    Error::Conflict("another copy of this store has taken over".to_owned())
}
